"""A plan as an indented tree, in Calcite's words."""

from collections.abc import Iterable, Iterator

from pystorm.sql import plan as p
from pystorm.sql.analysis import subqueries
from pystorm.sql.expr import Expr


def explain(plan: p.Plan) -> str:
    return "\n".join(_lines(plan, ""))


def _listed(expressions: Iterable[Expr]) -> str:
    return ", ".join(map(str, expressions))


def _lines(step: p.Plan, indent: str) -> Iterator[str]:
    name, details = _step(step)
    yield f"{indent}{name}({', '.join(f'{key}=[{value}]' for key, value in details)})"
    for source in (*step.inputs, *subqueries(step)):
        yield from _lines(source, indent + "  ")


def _step(step: p.Plan) -> tuple[str, list[tuple[str, object]]]:
    names = [column.name for column in step.columns]
    details: list[tuple[str, object]]
    match step:
        case p.Scan(table):
            return "EnumerableTableScan", [("table", table.name), ("fields", ", ".join(names))]
        case p.Values(rows):
            details = [("rows", len(rows))]
        case p.Filter(_, condition):
            details = [("condition", str(condition))]
        case p.Project(_, expressions):
            details = list(zip(names, map(str, expressions), strict=True))
        case p.Aggregate(_, keys, calls):
            shown = (
                f"{c.function.upper()}({'DISTINCT ' * c.distinct}{_listed(c.args)})" for c in calls
            )
            details = [("group", _listed(keys)), *zip(names[len(keys) :], shown, strict=True)]
        case p.Join(_, _, kind, condition):
            details = [("condition", str(condition)), ("joinType", kind)]
        case p.Sort(_, order):
            details = [("sort", f"{key.value} {key.order}") for key in order]
        case p.Limit(_, count, offset):
            details = [("fetch", "ALL" if count is None else count), ("offset", offset)]
        case p.Unnest(_, arrays, outer):
            details = [("arrays", _listed(arrays)), ("outer", outer)]
        case p.Windowed(_, kind, time, size, slide):
            details = [("kind", kind), ("time", time.name), ("size", size), ("slide", slide)]
        case p.SetOperation(_, _, kind):
            details = [("kind", kind)]
        case p.Transform(_, command):
            details = [("command", command)]
    return f"Logical{type(step).__name__}", details
