"""Runs queries of any dialect over Arrow tables, through the planner alone."""

from functools import cache

import pyarrow as pa

from pystorm.sql.binder import bind
from pystorm.sql.cursor import Cursor
from pystorm.sql.database import Database
from pystorm.sql.errors import SqlError
from pystorm.sql.lowering import to_sql
from pystorm.sql.plan import Field, Table
from pystorm.sql.recursion import deep_recursion
from pystorm.sql.script import statements
from pystorm.sql.types import ANY, from_arrow, quote_name

database = cache(Database)


@deep_recursion()
def plan_of(dialect, text, functions=None, **tables):
    """A table is Arrow's, a `Table` or a `View`. A column named `json...` has the type ANY."""

    def table(path):
        name = path[-1].lower()
        if name not in tables:
            raise SqlError(f"Table {path[-1]!r} does not exist.")
        if not isinstance(tables[name], pa.Table):
            return tables[name]
        fields = (
            Field(
                dialect.fold(f.name, False),
                ANY if f.name[:4] == "json" else from_arrow(f.type),
                quote_name(f.name),
            )
            for f in tables[name].schema
        )
        return Table(name, tuple(fields), name)

    [statement] = statements(text, dialect)
    cursor = Cursor(statement)
    query = cursor.query()
    cursor.end()
    return bind(query, table, functions)


@deep_recursion()
def run(dialect, text, functions=None, **tables):
    """The result, having checked that it has exactly the types that the plan promises."""
    plan = plan_of(dialect, text, functions, **tables)
    data = {name: rows for name, rows in tables.items() if isinstance(rows, pa.Table)}
    result = database().query(to_sql(plan), **data).rename_columns(plan.schema.names)
    assert result.schema.types == plan.schema.types, text
    return result


def rows(dialect, text, **tables):
    return list(zip(*(column.to_pylist() for column in run(dialect, text, **tables)), strict=True))


def value(dialect, expression, **columns):
    """The expression over one row that has the given columns."""
    row = pa.table(
        {"one": [1], **{n: v if isinstance(v, pa.Array) else [v] for n, v in columns.items()}}
    )
    [(found,)] = rows(dialect, f"SELECT {expression} FROM t", t=row)
    return found
