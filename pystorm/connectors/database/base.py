"""What is the same for every database: checking the table, and writing in transactions."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from numbers import Real
from operator import itemgetter
from typing import NamedTuple

from pystorm.connectors.database.values import Row
from pystorm.topology.errors import Halt, did_you_mean
from pystorm.topology.retry import Reject

MARKERS = "pystorm_commits"
_STATEMENT_ROWS = 20_000

Fields = tuple[str, ...]


class Column(NamedTuple):
    name: str
    type: str
    required: bool
    """It refuses NULL and has no default."""


class Undone(Reject):
    """The database answered this row by rolling the whole transaction back."""

    def __init__(self, reason: str, row: Row) -> None:
        super().__init__(reason)
        self.row = row


def quote(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def quote_all(names: Sequence[str]) -> str:
    return ", ".join(map(quote, names))


class Database(ABC):
    """One connection, and one table.

    Methods raise `Reject` if a row is at fault, `ConnectionError` or `TimeoutError` if waiting may
    help, and otherwise `Halt`. No message has the password.
    """

    where: str
    _parameter: str

    def __init__(self, table: str, schema: str | None, key: Fields) -> None:
        self._prefix = f"{quote(schema)}." if schema else ""
        self._name = table
        self._table = self._prefix + quote(table)
        self._key = key
        self._create_markers = (
            f"CREATE TABLE IF NOT EXISTS {self._prefix}{MARKERS} "
            "(writer text PRIMARY KEY, txid bigint NOT NULL)"
        )

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def transaction(self) -> AbstractContextManager[None]: ...

    @abstractmethod
    def _execute(self, statement: str, *parameters: object) -> int:
        """Returns how many rows it changed."""

    @abstractmethod
    def _columns(self, fields: Fields) -> list[Column]:
        """The table's. It is made for these fields if it is missing and that is possible."""

    @abstractmethod
    def _prepare(self, fields: Fields, columns: list[Column], on_conflict: str) -> None:
        """Get ready for `_insert`. `columns` has one for each field."""

    @abstractmethod
    def _insert(self, fields: Fields, rows: Sequence[Row]) -> None: ...

    @abstractmethod
    def create_markers(self) -> None: ...

    def open(self, streams: Sequence[Fields]) -> None:
        """Check that rows with each of these lists of fields can be written."""
        columns = self._columns(tuple(dict.fromkeys(name for each in streams for name in each)))
        for fields in streams:
            mine = [self._column(field, columns) for field in fields]
            if len(set(mine)) < len(mine):
                raise Halt(f"Two of the fields {list(fields)} mean one column. Rename one.")
            if unfilled := [c.name for c in columns if c.required and c not in mine]:
                raise Halt(
                    f"Table {self._name!r} in {self.where} needs a value for {unfilled[0]!r}, but "
                    f"the tuples have only {list(fields)}. Emit it, or give the column a default."
                )
            self._prepare(fields, mine, self._on_conflict(fields, mine))
            with self.transaction():
                self._insert(fields, [])

    def write(self, fields: Fields, rows: Sequence[Row]) -> None:
        if self._key:
            rows = self._last_of_each_key(fields, rows)
        for at in range(0, len(rows), _STATEMENT_ROWS):
            self._insert(fields, rows[at : at + _STATEMENT_ROWS])

    def write_most(self, fields: Fields, rows: Sequence[Row]) -> Iterator[tuple[Row, str]]:
        """Write all but the rows that are refused, and yield those, each with the reason."""
        try:
            with self._savepoint():
                self.write(fields, rows)
            return
        except Undone:
            raise
        except Reject as refusal:
            reason = str(refusal)
        if len(rows) == 1:
            yield rows[0], reason
        else:
            yield from self.write_most(fields, rows[: len(rows) // 2])
            yield from self.write_most(fields, rows[len(rows) // 2 :])

    def claim(self, writer: str, txid: int) -> bool:
        """Whether the writer has yet to commit this. A rival waits for this transaction's end."""
        table, value = self._literal(self._prefix + MARKERS), self._parameter
        statement = (
            f"INSERT INTO {table} AS m (writer, txid) VALUES ({value}, {value}) "
            "ON CONFLICT (writer) DO UPDATE SET txid = excluded.txid WHERE m.txid < excluded.txid"
        )
        return self._execute(statement, writer, txid) == 1

    def _literal(self, sql: str) -> str:
        """For a part of a statement that has parameters."""
        return sql

    @contextmanager
    def _savepoint(self) -> Iterator[None]:
        self._execute("SAVEPOINT part")
        try:
            yield
        except Undone:
            raise
        except Reject:
            self._execute("ROLLBACK TO part")
            self._execute("RELEASE part")
            raise
        self._execute("RELEASE part")

    def _column(self, field: str, columns: list[Column]) -> Column:
        """A name that was created without quotes has lost its case."""
        found = [each for each in columns if each.name == field]
        found = found or [each for each in columns if each.name.lower() == field.lower()]
        if len(found) != 1:
            names = [each.name for each in columns]
            raise Halt(
                f"Table {self._name!r} in {self.where} has no column {field!r}, only {names}."
                f"{did_you_mean(field, names)} Add the column, or do not emit the field."
            )
        return found[0]

    def _on_conflict(self, fields: Fields, columns: list[Column]) -> str:
        if not self._key:
            return ""
        key = [columns[fields.index(name)].name for name in self._key]
        others = [quote(each.name) for each in columns if each.name not in key]
        changes = ", ".join(f"{name} = excluded.{name}" for name in others)
        return f" ON CONFLICT ({quote_all(key)}) DO " + (
            f"UPDATE SET {changes}" if changes else "NOTHING"
        )

    def _no_index(self) -> Halt:
        return Halt(
            f"Table {self._name!r} in {self.where} has no unique index on the key, which an upsert "
            f"needs. Run: CREATE UNIQUE INDEX {quote(self._name + '_key')} ON {self._table} "
            f"({quote_all(self._key)})"
        )

    def _last_of_each_key(self, fields: Fields, rows: Sequence[Row]) -> Sequence[Row]:
        places = list(map(fields.index, self._key))
        try:
            last = list(dict(zip(map(itemgetter(*places), rows), rows, strict=True)).values())
        except TypeError:
            last = list({repr([row[at] for at in places]): row for row in rows}.values())
        for name, at in zip(self._key, places, strict=True):
            # NULL equals nothing, so each replay would add a row.
            keys = list(map(itemgetter(at), last))
            kinds = set(map(type, keys))
            if type(None) in kinds:
                raise Reject(f"Its key {name!r} is None.")
            # SQLite takes NaN for NULL.
            inexact = any(issubclass(kind, Real) for kind in kinds - {int})
            if inexact and any(isinstance(k, Real) and k != k for k in keys):
                raise Reject(f"Its key {name!r} is NaN.")
        return last
