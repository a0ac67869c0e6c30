"""What a session keeps between statements, and what each statement is given of it."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cached_property
from itertools import count
from typing import Any, TypeVar

from pystorm.sql.cursor import Cursor
from pystorm.sql.dialects import HIVE, Dialect
from pystorm.sql.errors import SqlError
from pystorm.sql.hive.catalogue import Catalogue
from pystorm.sql.hive.files import Entry, resolve, system
from pystorm.sql.hive.settings import Settings
from pystorm.sql.hive.spans import keep_freed_memory
from pystorm.sql.hive.tables import DEFAULT_DATABASE, Table
from pystorm.sql.hive.transaction import Transaction
from pystorm.sql.hive.values import Helper, Tally, Values
from pystorm.sql.resources import cores
from pystorm.sql.running import private_folder
from pystorm.sql.session import Job, Progress
from pystorm.topology.errors import did_you_mean
from pystorm.topology.settings import home

T = TypeVar("T")


class State(ExitStack):
    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__()
        self.settings = Settings(config)
        self.catalogue = self.enter_context(closing(Catalogue(home() / "hive")))
        self.database = DEFAULT_DATABASE
        self.added_files: dict[str, str] = {}
        """For scripts, by name."""
        self.threads = cores()
        self.pool = self.enter_context(ThreadPoolExecutor(self.threads, "hive"))
        self.helper = Helper()
        keep_freed_memory()


class Context:
    def __init__(self, state: State, job: Job) -> None:
        self.state, self.job = state, job
        self.catalogue, self.settings = state.catalogue, state.settings
        self.dialect: Dialect = replace(
            HIVE,
            nulls_last=self.settings.flag("hive.default.nulls.last"),
            time_zone=self.settings["sql.time.zone"],
        )
        self._seen: dict[str, Table | None] = {}

    def _database(self, name: str) -> str:
        if name not in (known := self.catalogue.databases()):
            raise SqlError(f"Database not found: {name}.{did_you_mean(name, known)}")
        return name

    def named_database(self, cursor: Cursor) -> str:
        with cursor.place():
            return self._database(cursor.name())

    def full_name(self, parts: tuple[str, ...]) -> str:
        return f"{self._database('.'.join(parts[:-1]) or self.state.database)}.{parts[-1]}"

    def find(self, parts: tuple[str, ...]) -> Table | None:
        if (name := self.full_name(parts)) not in self._seen:
            self._seen[name] = self.catalogue.table(name)
        return self._seen[name]

    def table(self, parts: tuple[str, ...]) -> Table:
        if table := self.find(parts):
            return table
        known = self.catalogue.table_names(self.full_name(parts).partition(".")[0])
        raise SqlError(f"Table not found: {'.'.join(parts)}.{did_you_mean(parts[-1], known)}")

    def named_table(self, cursor: Cursor, partitioned: bool = False) -> Table:
        with cursor.place():
            table = self.table(cursor.names())
            if partitioned and not table.partition_columns:
                raise SqlError(f"{table} is not a partitioned table.")
        return table

    def begin(self, writes: Iterable[str] = ()) -> Transaction:
        """Lock the tables that have been looked up. Nothing may touch their files before this."""
        transaction = Transaction(self.catalogue, self.job, self._seen, set(writes))
        for name, table in self._seen.items():
            if self.catalogue.table(name) != table:
                raise SqlError(f"Another session has just changed {name}. Run this again.")
        return transaction

    def place(self, path: str) -> str:
        return resolve(path, self.settings["fs.defaultFS"])

    def scratch(self) -> str:
        """A free local path. What is put there is deleted after the statement."""
        return next(self._scratch_paths)

    @cached_property
    def _scratch_paths(self) -> Iterator[str]:
        folder = self.job.enter_context(private_folder(self.settings))
        return (f"{folder}/{number}" for number in count())

    def copy(self, file: Entry, target: str) -> None:
        done = 0

        def chunks() -> Iterator[bytes]:
            nonlocal done
            for chunk in system(file.place).chunks(file):
                self.job.check()
                done += len(chunk)
                yield chunk

        self.job.progress = lambda: Progress(f"Copying {file.name}", done / (file.size or 1))
        system(target).write(target, chunks())

    def values(self) -> Values:
        return Values(self.dialect, self.state.helper, self.job)

    def in_parallel(
        self, tasks: Iterable[Callable[[Values], T]], tally: Tally
    ) -> Generator[T, None, None]:
        """The tasks' results, in order. Only a few are worked out ahead of their turn."""
        threads = self.state.threads
        running: deque[tuple[Future[T], Values]] = deque()

        def finish() -> T:
            future, values = running.popleft()
            result = future.result()
            tally.merge(values.tally)
            return result

        try:
            for number, task in enumerate(tasks):
                self.job.check()
                values = self.values()
                running.append((self.state.pool.submit(task, values), values))
                # The lead grows slowly, as a LIMIT may need only the first result.
                if len(running) >= threads + min(number // 4, threads):
                    yield finish()
            while running:
                yield finish()
        finally:
            wait(future for future, _ in running)
