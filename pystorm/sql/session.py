"""What Drill and Hive have in common: a session runs statements one by one, and streams rows.

The commands, the shell and the web pages know a dialect only through this module.
"""

import contextlib
import logging
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import pyarrow as pa

from pystorm.sql.recursion import deep_recursion
from pystorm.topology.errors import PystormError

log = logging.getLogger("pystorm.sql")


class Cancelled(PystormError):
    """The statement was stopped before its end."""


@dataclass(frozen=True)
class Progress:
    doing: str
    """Such as "Reading clicks"."""
    share: float | None = None
    """From 0 to 1, if it is known."""


class Job(contextlib.ExitStack):
    """One statement's run, until its last row is read. What it enters is closed after that.

    `cancel` and `progress` are for other threads than the one that runs the statement.
    """

    def __init__(
        self, warn: Callable[[str], None] = log.warning, notice: Callable[[str], None] = log.info
    ) -> None:
        super().__init__()
        self.warn, self.notice = warn, notice
        self.progress: Callable[[], Progress | None] = lambda: None
        """The statement replaces this as it goes from step to step."""
        self._reason: str | None = None
        self._stops: list[Callable[[], object]] = []
        self._stopping = threading.RLock()

    def __enter__(self) -> Self:
        self.enter_context(deep_recursion())
        return self

    def cancel(self, reason: str = "The statement was cancelled.") -> None:
        with self._stopping:
            self._reason = self._reason or reason
            for stop in self._stops:
                stop()

    def check(self) -> None:
        """Raises `Cancelled` after a `cancel`. Call it between steps, and before a commit."""
        if self._reason:
            raise Cancelled(self._reason)

    @contextlib.contextmanager
    def stopped_by(self, stop: Callable[[], object]) -> Iterator[None]:
        """Around a call that blocks: `cancel` calls `stop`, and what fails then is `Cancelled`."""
        with self._stopping:
            self.check()
            self._stops.append(stop)
        try:
            yield
        except Exception:
            self.check()
            raise
        finally:
            with self._stopping:
                self._stops.remove(stop)


@dataclass(frozen=True)
class Result:
    schema: pa.Schema
    batches: Iterable[pa.RecordBatch]
    """Read once, while the job is open. Reading may still warn, or fail."""

    @classmethod
    def of(cls, columns: Mapping[str, Any]) -> Self:
        """A small result, from lists or Arrow arrays."""
        table = pa.table(columns)
        return cls(table.schema, table.to_batches())


class Session(ABC):
    """Not for two threads at once, except that `names` may run beside a statement."""

    @abstractmethod
    def statements(self, script: str) -> Sequence[Any]:
        """The script's statements, for `execute`."""

    @abstractmethod
    def execute(self, statement: Any, job: Job) -> Result | None:
        """Returns None for a statement that has no rows. A mistake raises a `PystormError`."""

    @abstractmethod
    def names(self) -> Iterable[str]:
        """Schemas, tables, columns and options, as they would be typed, for completion."""

    @property
    @abstractmethod
    def prompt(self) -> str:
        """Such as "drill (kafka)"."""

    @abstractmethod
    def close(self) -> None: ...

    def query(self, script: str) -> pa.Table:
        """Runs the statements, and returns the rows of the last one. Warnings are logged."""
        table = pa.table({})
        for statement in self.statements(script):
            with Job() as job:
                result = self.execute(statement, job) or Result.of({})
                table = pa.Table.from_batches(result.batches, result.schema)
        return table

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
