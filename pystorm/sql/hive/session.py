"""Sends each statement to the code that runs it."""

import os
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import pyarrow as pa

from pystorm.sql.cursor import Cursor
from pystorm.sql.dialects import HIVE
from pystorm.sql.errors import SqlError
from pystorm.sql.hive import altering, creating, describing, inserting, loading
from pystorm.sql.hive.context import Context, State
from pystorm.sql.hive.files import LOCAL, resolve, system
from pystorm.sql.hive.tables import DEFAULT_DATABASE
from pystorm.sql.running import private_folder
from pystorm.sql.script import Place, Statement, statements
from pystorm.sql.session import Job, Result, Session
from pystorm.topology.errors import nearest

Handler = Callable[[Context, Cursor], Result | None]


class HiveSession(Session):
    """`config` has the settings that SET would change. The tables are those of `$PYSTORM_HOME`."""

    def __init__(self, config: Mapping[str, Any] | None = None) -> None:
        with _as_sql_errors():
            self._state = State(config or {})

    def statements(self, script: str) -> Sequence[Statement]:
        return statements(script, HIVE)

    def execute(self, statement: Statement, job: Job) -> Result | None:
        with _as_sql_errors():
            result = _execute(Context(self._state, job), statement)
        return result and Result(result.schema, _guarded(result.batches))

    def names(self) -> Iterable[str]:
        catalogue, database = self._state.catalogue, self._state.database
        yield from (*catalogue.databases(), *self._state.settings)
        for name in catalogue.table_names(database):
            if table := catalogue.table(f"{database}.{name}"):
                yield from (name, *(column.name for column in table.fields))

    @property
    def prompt(self) -> str:
        database = self._state.database
        return "hive" if database == DEFAULT_DATABASE else f"hive ({database})"

    def close(self) -> None:
        self._state.close()


@contextmanager
def _as_sql_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        named = error.filename and error.strerror
        raise SqlError(f"{error.filename}: {error.strerror}." if named else str(error)) from error


def _guarded(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    with _as_sql_errors():
        yield from batches


def _execute(context: Context, statement: Statement) -> Result | None:
    statement = context.settings.substituted(statement)
    statement = replace(statement, dialect=context.dialect)
    # What follows these words is plain text, which need not even have its quotes in pairs.
    word, *rest = statement.text.split(maxsplit=1) or [""]
    if word.upper() in ("SET", "ADD"):
        with Place(statement, 0):
            return (_set if word.upper() == "SET" else _add)(context, "".join(rest))
    cursor = Cursor(statement)
    if cursor.peek() in inserting.OPENING_WORDS:
        return inserting.run(context, cursor)
    for words, handler in _HANDLERS.items():
        if cursor.accept(*words.split()):
            return handler(context, cursor)
    known = [*_HANDLERS, *inserting.OPENING_WORDS, "SET", "ADD"]
    begun = any(each.startswith(f"{cursor.peek()} ") for each in known)
    written = f"{cursor.peek()} {cursor.peek(1)}".strip() if begun else cursor.peek() or word
    hint = f" Did you mean {near}?" if (near := nearest(written, known, 0.8)) else ""
    raise cursor.error(f"{written} is not a supported statement.{hint}")


def _set(context: Context, text: str) -> Result | None:
    settings = context.settings
    key, equals, value = (part.strip() for part in text.partition("="))
    if equals:
        if warning := settings.set(key, value):
            context.job.warn(warning)
        return None
    found = {
        each: settings.look_up(each) for each in (sorted(settings) if key in ("", "-v") else [key])
    }
    lines = [f"{k} is undefined" if v is None else f"{k}={v}" for k, v in found.items()]
    return Result.of({"set": lines})


def _add(context: Context, text: str) -> None:
    try:
        kind, *paths = shlex.split(text)
    except ValueError:
        kind, paths = "", []
    if kind.upper() not in ("FILE", "FILES", "JAR", "JARS") or not paths:
        raise SqlError("Write ADD FILE and a path. ADD ARCHIVE is not supported.")
    if kind.upper().startswith("JAR"):
        context.job.notice(f"ADD JAR is ignored: no Java runs here ({' '.join(paths)}).")
        return
    for place in map(resolve, paths):
        if (entry := system(place).find(place)) is None:
            raise SqlError(f"{place} does not exist.")
        if system(place) is not LOCAL:
            place = f"{context.state.enter_context(private_folder(context.settings))}/{entry.name}"
            context.copy(entry, place)
            os.chmod(place, 0o700)
        context.state.added_files[entry.name] = place


_HANDLERS: dict[str, Handler] = {
    "CREATE TABLE": creating.create_managed_table,
    "CREATE EXTERNAL TABLE": creating.create_external_table,
    "CREATE DATABASE": creating.create_database,
    "CREATE SCHEMA": creating.create_database,
    "DROP TABLE": altering.drop_table,
    "DROP DATABASE": altering.drop_database,
    "DROP SCHEMA": altering.drop_database,
    "TRUNCATE": altering.truncate,
    "ALTER TABLE": altering.alter_table,
    "MSCK REPAIR TABLE": altering.repair,
    "LOAD DATA": loading.load,
    "USE": describing.use,
    "SHOW DATABASES": describing.show_databases,
    "SHOW SCHEMAS": describing.show_databases,
    "SHOW TABLES": describing.show_tables,
    "SHOW PARTITIONS": describing.show_partitions,
    "DESCRIBE": describing.describe,
    "DESC": describing.describe,
}
