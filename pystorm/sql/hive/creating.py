"""CREATE TABLE and CREATE DATABASE."""

import re
from dataclasses import replace

from pystorm.sql.cursor import Cursor
from pystorm.sql.errors import SqlError
from pystorm.sql.hive.context import Context
from pystorm.sql.hive.files import system
from pystorm.sql.hive.queries import Queries
from pystorm.sql.hive.row_formats import open_serde, properties, row_format
from pystorm.sql.hive.settings import WAREHOUSE
from pystorm.sql.hive.tables import DEFAULT_DATABASE, Table
from pystorm.sql.hive.writing import Target, write
from pystorm.sql.plan import Field, Plan
from pystorm.sql.types import BINARY, SqlType

MAX_NAME = 100
_UNSTORABLE = ("NULL", "ANY", "TIME", "INTERVAL", "INTERVAL MONTHS")


def create_database(context: Context, cursor: Cursor) -> None:
    may_exist = cursor.accept("IF", "NOT", "EXISTS")
    with cursor.place():
        name = _checked(cursor.name())
        if cursor.accept("COMMENT"):
            cursor.string()
        cursor.end()
        with context.catalogue.change():
            if name not in context.catalogue.databases():
                context.catalogue.add_database(name)
            elif not may_exist:
                raise SqlError(f"Database {name} already exists.")


def create_managed_table(context: Context, cursor: Cursor) -> None:
    _create_table(context, cursor, external=False)


def create_external_table(context: Context, cursor: Cursor) -> None:
    _create_table(context, cursor, external=True)


def _create_table(context: Context, cursor: Cursor, external: bool) -> None:
    may_exist = cursor.accept("IF", "NOT", "EXISTS")
    with cursor.place():
        parts = cursor.names()
        _checked(parts[-1])
        table = _definition(context, cursor, context.full_name(parts), external)
        queries, plan = Queries(context), None
        if cursor.accept("AS"):
            if table.fields:
                raise SqlError("AS SELECT gives the columns: list none, and no PARTITIONED BY.")
            plan = queries.bind(cursor.query())
            table = replace(table, columns=tuple(Field(c.name, c.type) for c in plan.columns))
        cursor.end()
        _check(table)
        transaction = context.begin([table.name])
        if context.catalogue.table(table.name):
            if may_exist:
                return
            raise SqlError(f"Table {table} already exists. Drop it, or write IF NOT EXISTS.")
        files = system(table.location)
        if plan and next(files.data_files(table.location), None):
            raise SqlError(f"AS SELECT needs an empty folder, but {table.location} has files.")
    if not files.exists(table.location):
        files.make_folder(table.location)
        if external and not plan:
            context.job.notice(f"Made the empty folder {table.location} for {table}")
    written = plan and write(context, transaction, queries, _whole(table, plan))
    transaction.commit(lambda: context.catalogue.save(table))
    if written:
        context.job.notice(f"{written.rows} Rows loaded to {table}")


def _whole(table: Table, plan: Plan) -> Target:
    return Target(table, plan, [column.name for column in table.columns], {}, overwrite=False)


def _definition(context: Context, cursor: Cursor, name: str, external: bool) -> Table:
    comments: dict[str, str] = {}

    def column() -> Field:
        found = Field(cursor.name(), cursor.type())
        if cursor.accept("COMMENT"):
            comments[found.name] = cursor.string()
        if cursor.peek() in ("NOT", "PRIMARY", "UNIQUE", "DEFAULT", "CHECK", "REFERENCES"):
            raise cursor.error("Constraints and defaults are not supported.")
        return found

    if cursor.accept("LIKE"):
        table = replace(context.named_table(cursor), name=name, external=external)
    else:
        columns = cursor.listed(column) if cursor.at("(") else []
        remark = {"comment": cursor.string()} if cursor.accept("COMMENT") else {}
        partitioned = cursor.listed(column) if cursor.accept("PARTITIONED", "BY") else []
        if cursor.peek() in ("CLUSTERED", "SKEWED"):
            raise cursor.error(f"{cursor.peek()} BY is not supported. Use PARTITIONED BY.")
        serde, given = row_format(cursor)
        table = Table(
            name, tuple(columns), "", serde, remark | given, tuple(partitioned), external, comments
        )
    with cursor.place():
        path = cursor.string() if cursor.accept("LOCATION") else _default_location(context, name)
        location = context.place(path)
    more = properties(cursor) if cursor.accept("TBLPROPERTIES") else {}
    return replace(table, location=location).with_properties(more)


def _default_location(context: Context, name: str) -> str:
    database, table = name.split(".")
    warehouse = context.settings[WAREHOUSE]
    if not warehouse:
        local = context.settings["fs.defaultFS"].startswith("file:")
        warehouse = f"{context.catalogue.folder}/warehouse" if local else "/user/hive/warehouse"
    return f"{warehouse}/{f'{database}.db/' * (database != DEFAULT_DATABASE)}{table}"


def _checked(name: str) -> str:
    """It becomes a folder's name."""
    if not re.fullmatch(rf"[a-z0-9_]{{1,{MAX_NAME}}}", name):
        raise SqlError(
            f"A name has up to {MAX_NAME} letters, digits and _, which {name!r} has not."
        )
    return name


def _check(table: Table) -> None:
    if not table.columns:
        raise SqlError(f"{table} has no columns. List them, or write AS SELECT.")
    _check_members([(column.name, column.type) for column in table.fields])
    for column in table.partition_columns:
        if column.type.is_nested or column.type == BINARY:
            raise SqlError(f"The partition column {column.name} cannot be {column.type}.")
    open_serde(table)


def _check_members(members: list[tuple[str, SqlType]]) -> None:
    seen = set()
    for name, kind in members:
        if name in seen:
            raise SqlError(f"Two columns or fields are named {name}.")
        seen.add(name)
        if kind.kind in _UNSTORABLE:
            raise SqlError(f"{name} is of the type {kind.kind}, which a table cannot hold.")
        for part in () if kind.fields else kind.parts:
            _check_members([(name, part)])
        _check_members(list(kind.fields))
