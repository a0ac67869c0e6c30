"""A step that reads a stream and finite tables: a join to one, or a sub-query on one."""

from collections.abc import Callable, Iterator, Sequence, Set
from dataclasses import replace

import pyarrow as pa

from pystorm.sql import plan as p
from pystorm.sql.analysis import subqueries
from pystorm.sql.expr import TRUE, Column, quote_name, ref
from pystorm.sql.lowering import to_sql
from pystorm.sql.storm.clocks import WATERMARK
from pystorm.sql.storm.feeds import ROWS, Lookup
from pystorm.sql.storm.flows import Flow, Stages, listed, project, same
from pystorm.sql.types import BIGINT

_CARRIED = Column(quote_name(WATERMARK), WATERMARK, BIGINT)


def look_up(
    stages: Stages,
    step: p.Plan,
    stream: p.Plan,
    flow: Flow,
    needed: Set[Column],
    load: Callable[[p.Plan], Flow],
) -> Flow:
    """`stream` is the input of `step` whose rows are `flow`. Each task gets all the other rows."""
    others = [*(each for each in step.inputs if each is not stream), *subqueries(step)]
    names = {table: f"$table{number}" for number, table in enumerate(_tables(others))}
    schemas, sources = {}, []
    for table, name in names.items():
        # A batch's first field tells whose it is.
        own = [(column.id, column.type.arrow) for column in table.columns]
        schemas[name] = pa.schema([(name, pa.bool_()), *own])
        loaded = load(table).select({name: TRUE} | same(table.columns))
        sources += [stages.wiring.settle(each, stages.name("table")) for each in loaded.branches]
    relations = {table: quote_name(name) for table, name in names.items()}
    branches = []
    for rows in flow.branches:
        carried = [_CARRIED] * (WATERMARK in rows.fields)
        given = p.Values((), (*(c for c in stream.columns if c.id in rows.fields), *carried))
        own_step = step.with_inputs(*(given if each is stream else each for each in step.inputs))
        if isinstance(own_step, p.Project):
            values = dict(zip(own_step.columns, own_step.expressions, strict=True))
            own_step = project(given, values | {column: ref(column) for column in carried})
        fields = [column.id for column in step.columns if column in needed]
        items = listed(*fields, *(column.id for column in carried), "TRUE AS present")
        sql = f"SELECT {items} FROM ({to_sql(own_step, {**relations, given: ROWS}.get)})"
        fields += [*(column.name for column in carried), "present"]
        how = {"tables": schemas, "fails": _can_fail(own_step)}
        joined, inputs = stages.after(rows, "lookup", Lookup, sql=sql, fields=fields, **how)
        for source in sources:
            inputs.all_grouping(source.component, source.stream, bootstrap=True)
        branches.append(joined)
    return replace(flow, branches=tuple(branches))


def _can_fail(plan: p.Plan) -> bool:
    """A sub-query can, by giving several rows for one value."""
    expressions = (each for step in plan.walk() for each in step.own_expressions())
    return any(each.fails or each.ops & {"subquery", "python"} for each in expressions)


def _tables(plans: Sequence[p.Plan]) -> Iterator[p.Plan]:
    """The largest parts that go row by row. There, a bad row is a dead letter of its own."""
    for plan in plans:
        if all(map(_goes_row_by_row, plan.walk())):
            yield plan
        else:
            yield from _tables([*plan.inputs, *subqueries(plan)])


def _goes_row_by_row(step: p.Plan) -> bool:
    if not isinstance(step, p.Project | p.Filter):
        return isinstance(step, p.Scan)
    own = set(step.input.columns)
    return all(
        e.columns <= own and not e.ops & {"subquery", "over"} for e in step.own_expressions()
    )
