"""Writes to PostgreSQL, with COPY. Importing this loads psycopg."""

import os
import re
import socket
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from functools import partial
from typing import Any, NamedTuple
from uuid import UUID

import psycopg
from psycopg.conninfo import conninfo_to_dict

from pystorm.connectors.database.base import MARKERS, Column, Database, Fields, quote, quote_all
from pystorm.connectors.database.values import Adapter, Row, adapt, as_json, unwrapped
from pystorm.topology.errors import Halt
from pystorm.topology.retry import Reject

_ANSWER_SECS = 30.0
_DEFAULTS = {"connect_timeout": 3, "application_name": "pystorm"}
# A writer that is frozen inside a transaction would keep its successor from the marker for ever.
_BEGIN = (
    "BEGIN ISOLATION LEVEL READ COMMITTED; SET CONSTRAINTS ALL IMMEDIATE; "
    "SET LOCAL lock_timeout = '2500ms'; SET LOCAL idle_in_transaction_session_timeout = '30s'"
)
_COLUMNS = """
    SELECT attname, format_type(atttypid, NULL),
        attnotnull AND NOT atthasdef AND attidentity = ''
        AND NOT EXISTS (SELECT FROM pg_trigger WHERE tgrelid = attrelid AND NOT tgisinternal)
    FROM pg_attribute WHERE attrelid = to_regclass(%s) AND attnum > 0 AND NOT attisdropped
    ORDER BY attnum"""
_TAKES_COPY = """
    SELECT relkind IN ('r', 'p') AND NOT relrowsecurity AND NOT relhasrules
    FROM pg_class WHERE oid = to_regclass(%s)"""

# By the start of the SQLSTATE. 25006 is a primary that has become a standby.
_PASSING = ("08", "25006", "25P03", "40", "53", "55P03", "57", "58")
_FATAL = ("0A", "25", "26", "28", "3", "42", "55", "XX")
# An error in connecting has no SQLSTATE.
_TURNED_AWAY = re.compile(
    r"authentication failed|no password supplied|pg_hba\.conf|permission denied for database"
    r"|(role|database) .* does not exist|not permitted to log in|invalid .*value|certificate"
)
_SCALARS = frozenset(
    {type(None), bool, int, float, str, bytes, Decimal, UUID, date, datetime, time, timedelta}
)


class _Route(NamedTuple):
    copy: str
    then: str | None
    """Moves the rows on, if they were copied to a temporary table."""
    adapters: list[Adapter]


class Postgres(Database):
    _parameter = "%s"

    def __init__(
        self, url: str, password: str | None, table: str, schema: str | None, key: Fields
    ) -> None:
        super().__init__(table, schema, key)
        settings: dict[str, Any] = _DEFAULTS | _parse(url)
        settings |= {"password": password} if password else {}
        self._password = settings.get("password")
        place = ":".join(filter(None, map(settings.get, ("host", "port"))))
        self.where = f"PostgreSQL at {place or 'its default address'}"
        self.where += f" (database {settings['dbname']!r})" if "dbname" in settings else ""
        self._routes: dict[Fields, _Route] = {}
        try:
            self._db = psycopg.connect(**settings, autocommit=True, client_encoding="utf8")
        except psycopg.Error as error:
            why = self._plain(error)
            if _TURNED_AWAY.search(why) or not isinstance(error, psycopg.OperationalError):
                raise Halt(f"{self.where} cannot be used: {why}. Check the URL.") from None
            raise ConnectionError(f"{self.where} cannot be reached: {why}") from None
        self._socket = socket.socket(fileno=os.dup(self._db.fileno()))
        self._silent = False

    def close(self) -> None:
        self._db.close()
        self._socket.close()

    @contextmanager
    def transaction(self) -> Iterator[None]:
        self._execute(_BEGIN)
        try:
            yield
        except Reject:
            self._execute("ROLLBACK")
            raise
        self._execute("COMMIT")

    def create_markers(self) -> None:
        # IF NOT EXISTS alone would need the right to create, and can fail against another task.
        with self.transaction():
            self._query("SELECT pg_advisory_xact_lock(hashtext(%s))", MARKERS)
            if not self._query(_COLUMNS, self._prefix + MARKERS):
                try:
                    self._execute(self._create_markers)
                except Halt as error:
                    raise Halt(
                        f"{error} Exactly once needs this table: {self._create_markers}"
                    ) from None

    def _literal(self, sql: str) -> str:
        return sql.replace("%", "%%")

    def _execute(self, statement: str, *parameters: object) -> int:
        with self._explained():
            return self._db.execute(statement.encode(), parameters or None, prepare=False).rowcount

    def _query(self, statement: str, *parameters: object) -> list[Any]:
        with self._explained():
            return self._db.execute(statement.encode(), parameters, prepare=False).fetchall()

    def _columns(self, fields: Fields) -> list[Column]:
        if columns := self._query(_COLUMNS, self._table):
            return list(map(Column._make, columns))
        parts = [f"{quote(field)} text" for field in fields]
        parts += [f"PRIMARY KEY ({quote_all(self._key)})"] if self._key else []
        hint = " A schema goes in schema=." if "." in self._name else ""
        raise Halt(
            f"{self.where} has no table {self._table}.{hint} Create it, with the types that you "
            f"want: CREATE TABLE {self._table} ({', '.join(parts)})"
        )

    def _prepare(self, fields: Fields, columns: list[Column], on_conflict: str) -> None:
        names, adapters = quote_all([each.name for each in columns]), list(map(_adapter, columns))
        if not on_conflict and self._query(_TAKES_COPY, self._table)[0][0]:
            self._routes[fields] = _Route(
                f"COPY {self._table} ({names}) FROM STDIN", None, adapters
            )
            return
        stage = f"pg_temp.pystorm_stage_{len(self._routes)}"
        self._execute(
            f"CREATE TEMP TABLE {stage} ON COMMIT DELETE ROWS "
            f"AS SELECT {names} FROM {self._table} WITH NO DATA"
        )
        # In the key's order, or tasks that share keys would deadlock.
        order = ", ".join(str(fields.index(name) + 1) for name in self._key)
        then = (
            f"INSERT INTO {self._table} AS target ({names}) SELECT * FROM {stage}"
            f"{order and ' ORDER BY '}{order}{on_conflict}; DELETE FROM {stage}"
        )
        self._routes[fields] = _Route(f"COPY {stage} FROM STDIN", then, adapters)

    def _insert(self, fields: Fields, rows: Sequence[Row]) -> None:
        route = self._routes[fields]
        with self._explained():
            ready = adapt(rows, route.adapters)
            with self._db.cursor().copy(route.copy.encode()) as copy:
                for row in ready:
                    copy.write_row(row)
            if route.then:
                self._db.execute(route.then.encode(), prepare=False)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        # No setting bounds the wait for a server that is frozen, while its host still answers.
        deadline = threading.Timer(_ANSWER_SECS, self._hang_up)
        deadline.daemon = True
        deadline.start()
        try:
            yield
        except (OverflowError, TypeError, ValueError) as error:
            raise Reject(f"PostgreSQL cannot store it: {error}") from None
        except psycopg.Error as error:
            raise self._meaning(error) from None
        finally:
            deadline.cancel()

    def _hang_up(self) -> None:
        self._silent = True
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def _meaning(self, error: psycopg.Error) -> Exception:
        state, why = error.sqlstate or "", self._plain(error)
        if self._silent:
            return TimeoutError(f"{self.where} has not answered for {_ANSWER_SECS:g} s.")
        lost = not state and isinstance(error, psycopg.OperationalError)
        if lost or self._db.closed or state.startswith(_PASSING):
            return ConnectionError(f"{self.where} cannot be written now: {why}")
        if state == "42P10":
            return self._no_index()
        if state.startswith(_FATAL) and "row-level security" not in why:
            return Halt(f"{self.where} cannot be written: {why}.")
        return Reject(f"Table {self._name!r} refused it: {why}")

    def _plain(self, error: psycopg.Error) -> str:
        parts = error.diag.message_primary or str(error), error.diag.message_detail
        text = " ".join(". ".join(filter(None, parts)).split()).rstrip(".")
        return text.replace(self._password, "[secret]") if self._password else text


def _parse(url: str) -> dict[str, Any]:
    """libpq's own errors quote the URL, and it takes part of a password for a host or a port."""
    login = url.partition("://")[2].rpartition("@")[0]
    in_query = re.search(r"\?\w+=", login)
    with suppress(psycopg.Error, UnicodeError):
        if in_query or not re.search("[/@]", login):
            settings = conninfo_to_dict(url)
            settings.pop("client_encoding", None)
            if re.fullmatch(r"[\d,]*", str(settings.get("port", ""))):
                return settings
    raise Halt(
        "DatabaseSink's URL is malformed. Write postgresql://user:password@host:5432/database, "
        "with @, / and % in the password as %40, %2F and %25; or give password=."
    )


def _adapter(column: Column) -> Adapter:
    if column.type in ("json", "jsonb"):
        return frozenset({type(None), str}), as_json
    if column.type in ("smallint", "integer", "bigint"):
        return _SCALARS - {float, bool}, _for_integer
    timed = column.type.startswith("timestamp")
    ready, convert = (_SCALARS - {datetime}, _in_utc) if timed else (_SCALARS, _scalar)
    return ready, partial(_array, convert) if column.type.endswith("[]") else convert


def _scalar(value: Any) -> Any:
    value = unwrapped(value)
    return value if isinstance(value, tuple(_SCALARS)) else as_json(value)


def _for_integer(value: Any) -> Any:
    """The server takes neither "t" nor "1.0" for an integer. It judges all else itself."""
    value = _scalar(value)
    whole = isinstance(value, bool) or (isinstance(value, float) and value.is_integer())
    return int(value) if whole else value


def _in_utc(value: Any) -> Any:
    """COPY would drop a time's offset in a column with no zone, and in one with a zone take a
    time that has none for the server's local time."""
    if type(value) is not datetime and not isinstance(value := _scalar(value), datetime):
        return value
    return value.replace(tzinfo=UTC) if value.utcoffset() is None else value.astimezone(UTC)


def _array(convert: Callable[[Any], Any], value: Any) -> Any:
    value = unwrapped(value)
    if isinstance(value, list | tuple | set):
        return [_array(convert, each) for each in value]
    # psycopg refuses a list of mixed types, so the server gets numbers as text.
    return str(value) if isinstance(value, int | float | Decimal) else convert(value)
