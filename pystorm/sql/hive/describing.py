"""USE, SHOW and DESCRIBE."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

import pyarrow as pa

from pystorm.sql.cursor import Cursor
from pystorm.sql.hive import partitions
from pystorm.sql.hive.context import Context
from pystorm.sql.session import Result


def use(context: Context, cursor: Cursor) -> None:
    database = context.named_database(cursor)
    cursor.end()
    context.state.database = database


def show_databases(context: Context, cursor: Cursor) -> Result:
    return _listing("database_name", _like(cursor, context.catalogue.databases()))


def show_tables(context: Context, cursor: Cursor) -> Result:
    named = cursor.accept("IN") or cursor.accept("FROM")
    database = context.named_database(cursor) if named else context.state.database
    return _listing("tab_name", _like(cursor, context.catalogue.table_names(database)))


def show_partitions(context: Context, cursor: Cursor) -> Result:
    table = context.named_table(cursor, partitioned=True)
    spec = partitions.read_spec(cursor, table, context.values())
    cursor.end()
    known = context.catalogue.partitions(table)
    return _listing("partition", partitions.matching(table, known, spec))


def describe(context: Context, cursor: Cursor) -> Result:
    detailed = cursor.peek(1) != "." and (cursor.accept("FORMATTED") or cursor.accept("EXTENDED"))
    table = context.named_table(cursor)
    cursor.end()
    rows = [
        (each.name, context.dialect.type_name(each.type), table.comments.get(each.name, ""))
        for each in table.fields
    ]
    if detailed:
        details = {
            "# Location": table.location,
            "# Table Type": "EXTERNAL_TABLE" if table.external else "MANAGED_TABLE",
            "# Partitioned By": ", ".join(column.name for column in table.partition_columns),
            "# SerDe Library": table.serde,
        } | {f"# {key}": value for key, value in table.properties.items()}
        rows += [(key, value, "") for key, value in details.items() if value]
    return Result.of(
        dict(zip(("col_name", "data_type", "comment"), zip(*rows, strict=True), strict=True))
    )


def _like(cursor: Cursor, names: Iterable[str]) -> list[str]:
    """Hive has had both `*` with `|`, and SQL's `%` with `_`."""
    pattern = cursor.string() if cursor.accept("LIKE") or not cursor.done else "*"
    cursor.end()
    choices = pattern.lower().replace("%", "*").replace("_", "?").split("|")
    return [name for name in names if any(fnmatchcase(name, choice) for choice in choices)]


def _listing(column: str, names: Iterable[str]) -> Result:
    return Result.of({column: pa.array(list(names), pa.string())})
