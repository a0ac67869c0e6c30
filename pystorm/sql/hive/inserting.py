"""Queries, and the INSERTs that may go with them. All of a statement's INSERTs commit together."""

from pystorm.sql.casts import assign
from pystorm.sql.cursor import Cursor, Source
from pystorm.sql.errors import SqlError
from pystorm.sql.expr import ref
from pystorm.sql.hive import partitions
from pystorm.sql.hive.context import Context
from pystorm.sql.hive.queries import Queries
from pystorm.sql.hive.writing import Target, write
from pystorm.sql.session import Result
from pystorm.topology.errors import did_you_mean

OPENING_WORDS = ("SELECT", "FROM", "WITH", "INSERT", "MAP", "REDUCE", "VALUES", "(")


def run(context: Context, cursor: Cursor) -> Result | None:
    queries = Queries(context)
    source = cursor.source()
    if not cursor.at("INSERT"):
        whole = Cursor(cursor.statement)
        query = whole.query()
        whole.end()
        plan = queries.bind(query)
        context.begin()
        return queries.run(plan)
    targets = []
    while cursor.accept("INSERT"):
        targets.append(_target(context, cursor, queries, source))
    cursor.end()
    transaction = context.begin(target.table.name for target in targets)
    outcomes = [(each.table, write(context, transaction, queries, each)) for each in targets]

    def register() -> None:
        for table, written in outcomes:
            context.catalogue.add_partitions(table, written.partitions)

    transaction.commit(register)
    for table, written in outcomes:
        context.job.notice(f"{written.rows} Rows loaded to {table}")
    return None


def _target(context: Context, cursor: Cursor, queries: Queries, source: Source | None) -> Target:
    overwrite = cursor.choice(("OVERWRITE", "INTO"), "OVERWRITE or INTO") == "OVERWRITE"
    if cursor.at("DIRECTORY") or cursor.at("LOCAL", "DIRECTORY"):
        raise cursor.error(
            "DIRECTORY is not supported. Insert into an external table at that path."
        )
    if not cursor.accept("TABLE") and overwrite:
        raise cursor.unexpected("TABLE")
    with cursor.place():
        table = context.named_table(cursor)
        spec = partitions.read_spec(cursor, table, context.values(), dynamic=True)
        static = {name: value for name, value in spec.items() if value is not None}
        types = {each.name: each.type for each in table.fields if each.name not in static}
        names = list(types)
        if cursor.at("(") and cursor.peek(1) not in OPENING_WORDS:
            names = cursor.listed(cursor.name)
        for name in names:
            if name not in types or names.count(name) > 1:
                hint = "" if name in types else did_you_mean(name, types)
                raise SqlError(f"{name} is listed twice, or is no column of {table} to fill.{hint}")
        plan = queries.bind(cursor.query(source))
        if len(plan.columns) != len(names):
            raise SqlError(
                f"The query has {len(plan.columns)} columns, but {table} takes {len(names)} here: "
                f"{', '.join(names)}."
            )
        for column, name in zip(plan.columns, names, strict=True):
            try:
                assign(ref(column), types[name], context.dialect)
            except SqlError as error:
                raise SqlError(f"For {table}.{name}, {error.message}") from None
        target = Target(table, plan, names, static, overwrite)
        target.check(context.values())
    return target
