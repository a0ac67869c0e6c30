"""Writes to a SQLite file."""

import re
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import date, time, timedelta
from decimal import Decimal
from operator import length_hint
from pathlib import Path
from typing import Any
from uuid import UUID

from pystorm.connectors.database.base import Column, Database, Fields, Undone, quote_all
from pystorm.connectors.database.values import Row, adapt, as_json, unwrapped
from pystorm.topology.errors import Halt
from pystorm.topology.retry import Reject

_LOCK_SECS = 2.5
_NATIVE = frozenset({type(None), bool, int, float, str, bytes})
_REFUSED = {sqlite3.SQLITE_CONSTRAINT, sqlite3.SQLITE_MISMATCH, sqlite3.SQLITE_TOOBIG}
_PASSING = {
    sqlite3.SQLITE_BUSY,
    sqlite3.SQLITE_LOCKED,
    sqlite3.SQLITE_PROTOCOL,
    sqlite3.SQLITE_FULL,
    sqlite3.SQLITE_IOERR,
}


class Sqlite(Database):
    _parameter = "?"

    def __init__(self, path: Path, table: str, key: Fields) -> None:
        super().__init__(table, None, key)
        self.where = str(path)
        self._statements: dict[Fields, str] = {}
        if not path.parent.is_dir():
            raise Halt(
                f"The folder of {path.absolute()} does not exist. Make it, or check the URL: "
                "an absolute path takes four slashes, as in sqlite:////data/out.db."
            )
        with self._explained():
            self._db = sqlite3.connect(path, timeout=_LOCK_SECS, isolation_level=None)
            self._db.execute("PRAGMA synchronous = FULL")
            # WAL lets readers in while we write. It is a lasting change, so only to a new file.
            if not self._db.execute("SELECT 1 FROM sqlite_master").fetchall():
                self._db.execute("PRAGMA journal_mode = WAL")

    def close(self) -> None:
        self._db.close()

    @contextmanager
    def transaction(self) -> Iterator[None]:
        self._execute("BEGIN IMMEDIATE")
        try:
            yield
            self._execute("COMMIT")
        finally:
            with self._explained():
                self._db.rollback()

    def create_markers(self) -> None:
        self._execute(self._create_markers)

    def _execute(self, statement: str, *parameters: object) -> int:
        with self._explained():
            return self._db.execute(statement, parameters).rowcount

    def _columns(self, fields: Fields) -> list[Column]:
        # A column with no type keeps each value as it is given.
        key = f", PRIMARY KEY ({quote_all(self._key)})" if self._key else ""
        self._execute(f"CREATE TABLE IF NOT EXISTS {self._table} ({quote_all(fields)}{key})")
        with self._explained():
            found = self._db.execute(
                """SELECT name, type, "notnull" AND dflt_value IS NULL
                AND NOT (pk AND upper(type) = 'INTEGER') FROM pragma_table_info(?)""",
                [self._name],
            )
            return list(map(Column._make, found))

    def _prepare(self, fields: Fields, columns: list[Column], on_conflict: str) -> None:
        names, values = quote_all([each.name for each in columns]), ", ".join("?" * len(columns))
        # The alias keeps a table that is named "excluded" apart from the new row.
        self._statements[fields] = (
            f"INSERT {self._policy()} INTO {self._table} AS target ({names}) VALUES ({values})"
            + on_conflict
        )

    def _policy(self) -> str:
        """Each ROLLBACK has the transaction begun again. ABORT spares that, but it would also
        take the place of the other policies, those in triggers too."""
        query = (
            "SELECT sql FROM sqlite_master WHERE tbl_name = ? COLLATE NOCASE OR type = 'trigger'"
        )
        with self._explained():
            schema = " ".join(sql or "" for (sql,) in self._db.execute(query, [self._name]))
        policies = set(re.findall(r"\b(ROLLBACK|IGNORE|REPLACE)\b", schema.upper()))
        return "OR ABORT" if policies == {"ROLLBACK"} else ""

    def _insert(self, fields: Fields, rows: Sequence[Row]) -> None:
        with self._explained():
            remaining = iter(adapt(rows, [(_NATIVE, _stored)] * len(fields)))
        try:
            with self._explained():
                self._db.executemany(self._statements[fields], remaining)
        except Reject as refusal:
            if self._db.in_transaction:
                raise
            raise Undone(str(refusal), rows[-1 - length_hint(remaining)]) from None

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (OverflowError, TypeError, ValueError) as error:
            raise Reject(f"SQLite cannot store it: {error}") from None
        except sqlite3.Error as error:
            code = getattr(error, "sqlite_errorcode", 0) & 0xFF
            if code in _REFUSED:
                raise Reject(f"Table {self._name!r} refused it: {error}") from None
            if code in _PASSING:
                raise TimeoutError(f"{self.where} cannot be written now: {error}") from None
            if "ON CONFLICT clause does not match" in str(error):
                raise self._no_index() from None
            raise Halt(f"{self.where} cannot be written: {error}.") from None


def _stored(value: Any) -> Any:
    value = unwrapped(value)
    if value is None or isinstance(value, int | float | str | bytes):
        return value
    if isinstance(value, date | time | Decimal | UUID):
        return str(value)
    return value.total_seconds() if isinstance(value, timedelta) else as_json(value)
