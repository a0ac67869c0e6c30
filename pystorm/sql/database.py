"""DuckDB, shut off from files, the network and extensions."""

import re
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager
from copy import copy
from os import PathLike
from pathlib import Path
from threading import Lock
from typing import Any

import duckdb
import pyarrow as pa

from pystorm.sql.errors import Cancelled, EvaluationError
from pystorm.sql.expr import FAILURE_MARK, quote_text

BATCH_ROWS = 65_536
_INTEGERS = {"8": "TINYINT", "16": "SMALLINT", "32": "INT", "64": "BIGINT"}


class _Slot:
    """Stays registered while its rows change."""

    def __init__(self, rows: pa.Table) -> None:
        self.rows, self.schema = rows, rows.schema
        self.relations: dict[str, duckdb.DuckDBPyRelation] = {}

    def __arrow_c_schema__(self) -> Any:
        return self.schema.__arrow_c_schema__()

    def __arrow_c_stream__(self, requested_schema: object = None) -> Any:
        return self.rows.__arrow_c_stream__()


class Database:
    """One connection, for one thread at a time. Any thread may interrupt it.

    It can open only the files and folders in `readable`, and spills only to `spill_folder`.
    """

    def __init__(
        self,
        threads: int | None = 1,
        memory_limit: int | str | None = None,
        spill_folder: str | PathLike[str] | None = None,
        readable: Iterable[str | PathLike[str]] = (),
        disabled_optimizers: str = "",
    ) -> None:
        config: dict[str, Any] = {
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
            "python_enable_replacements": False,
            # Each arm of a UNION takes several levels, and a query may have 400.
            "max_expression_depth": 2000,
            "temp_directory": str(spill_folder or ""),
        }
        if disabled_optimizers:
            config["disabled_optimizers"] = disabled_optimizers
        if threads:
            config["threads"] = threads
        if memory_limit:
            config["memory_limit"] = f"{memory_limit}{'B' * isinstance(memory_limit, int)}"
        self._lock = Lock()
        self._added: set[str] = set()
        self._slots: dict[str, _Slot] = {}
        paths = [Path(path).absolute() for path in readable]
        folders = ", ".join(quote_text(str(path)) for path in paths if path.is_dir())
        files = ", ".join(quote_text(str(path)) for path in paths if not path.is_dir())
        with evaluating():
            self.connection = self._first = duckdb.connect(config=config)
            self.connection.execute(
                f"""SET allowed_directories = [{folders}]; SET allowed_paths = [{files}];
                SET GLOBAL TimeZone = 'UTC'; SET enable_external_access = false;
                SET enable_progress_bar = true; SET enable_progress_bar_print = false;
                SET lock_configuration = true"""
            )

    def cursor(self) -> "Database":
        """Another connection under the same limits, for another thread."""
        other = copy(self)
        other.connection, other._slots = self.connection.cursor(), {}
        return other

    def register(self, name: str, rows: Any) -> None:
        """Make an Arrow table, batch or reader readable under `name`."""
        self.connection.register(name, rows)

    def query(self, sql: str, /, **tables: Any) -> pa.Table:
        """Run a query, with `tables` registered while it lasts."""
        with evaluating():
            for name, rows in tables.items():
                self.register(name, rows)
            try:
                return self._relation(sql).to_arrow_table()
            finally:
                for name in tables:
                    self.connection.unregister(name)

    def again(self, sql: str, name: str, rows: pa.Table) -> pa.Table:
        """As `query`, in half the time, for one that is run on batch after batch of one schema."""
        slot = self._slots.get(name)
        with evaluating():
            if slot is None or slot.schema != rows.schema:
                slot = self._slots[name] = _Slot(rows)
                self.register(name, slot)
            slot.rows = rows
            if sql not in slot.relations:
                slot.relations[sql] = self._relation(sql)
            return slot.relations[sql].to_arrow_table()

    def batches(self, sql: str) -> Generator[pa.RecordBatch, None, None]:
        """Run a query as far as its rows are taken. Finish or close it before the next."""
        with evaluating(), self._relation(sql).to_arrow_reader(BATCH_ROWS) as reader:
            yield from reader

    def _relation(self, sql: str) -> duckdb.DuckDBPyRelation:
        if "java_regex_" in sql:
            self._add_regex_functions()
        return self.connection.sql(sql)

    def _add_regex_functions(self) -> None:
        from pystorm.sql.backtracking import FUNCTIONS

        with self._lock:
            for name in FUNCTIONS.keys() - self._added:
                function, parameters, result = FUNCTIONS[name]
                self._first.create_function(name, function, parameters, result)
                self._added.add(name)

    def interrupt(self) -> None:
        self.connection.interrupt()

    def progress(self) -> float | None:
        """How much of the running query is done, from 0 to 1, if that is known."""
        percent = self.connection.query_progress()
        return percent / 100 if percent >= 0 else None

    def close(self) -> None:
        self.connection.close()


@contextmanager
def evaluating() -> Iterator[None]:
    """Turn DuckDB's errors into ours, without its generated SQL and its advice."""
    try:
        yield
    # A failure while streaming comes through Arrow's reader.
    except (duckdb.Error, OSError, pa.ArrowException) as error:
        if isinstance(error, duckdb.InterruptException) or str(error).startswith("INTERRUPT"):
            raise Cancelled("The query was cancelled.") from None
        if ours := re.search(f"{FAILURE_MARK}(.*?){FAILURE_MARK}", str(error), re.DOTALL):
            raise EvaluationError(ours[1]) from error
        message = re.sub(r"^(?:[A-Z][\w ]{1,20} Error: )+", "", str(error))
        message = re.sub(r"^Python exception occurred.*?: (Regex\w+|Failure): ", "", message)
        message = re.split(
            r"\n\nLINE \d|\n\nUse |\n+At:\n| Use TRY\(| when casting from source", message
        )[0]
        message = re.sub(r"(?<=^Division by zero) in expression.*", ".", message, flags=re.DOTALL)
        message = re.sub(r"\bINT(8|16|32|64)\b", lambda m: _INTEGERS[m[1]], message)
        raise EvaluationError(message) from error
