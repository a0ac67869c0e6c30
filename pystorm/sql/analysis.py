"""What a plan needs of its tables: which columns, and which rows."""

from collections.abc import Iterable, Iterator, Set
from dataclasses import replace
from itertools import compress

from pystorm.sql import plan as p
from pystorm.sql.expr import Column, Expr, conjuncts, ref

_OPAQUE = {"subquery", "over", "now", "rand", "python"}


def prune(step: p.Plan, needed: Set[Column]) -> p.Plan:
    """The same plan without the columns that nothing reads."""
    keep = [column in needed for column in step.columns]
    kept = tuple(compress(step.columns, keep))
    match step:
        case p.Scan():
            return replace(step, fields=tuple(compress(step.fields, keep)), columns=kept)
        case p.SetOperation(left, right, "UNION ALL"):
            sides = (prune(side, set(compress(side.columns, keep))) for side in (left, right))
            return replace(step.with_inputs(*sides), columns=kept)
        case p.SetOperation() | p.Transform():
            return step.with_inputs(*(prune(side, set(side.columns)) for side in step.inputs))
        case p.Project(_, expressions):
            step = replace(step, expressions=tuple(compress(expressions, keep)), columns=kept)
            needed = set()
        case p.Aggregate(_, keys, calls, columns):
            keep[: len(keys)] = [True] * len(keys)
            calls = tuple(compress(calls, keep[len(keys) :]))
            step = replace(step, calls=calls, columns=tuple(compress(columns, keep)))
            needed = set()
        case p.Windowed():
            needed = {*needed, step.time, *step.partition}
    needed = set(needed).union(*(e.columns for e in step.own_expressions()))
    return step.with_inputs(*(prune(source, needed) for source in step.inputs))


def subqueries(step: p.Plan) -> Iterator[p.Plan]:
    """The plans inside one step's expressions."""
    for expression in step.own_expressions():
        if "subquery" in expression.ops:
            yield from (part.value for part in expression.walk() if part.op == "subquery")


def free_columns(plan: p.Plan) -> set[Column]:
    """The columns that a sub-query takes from the query around it."""
    steps = list(plan.walk())
    used = {c for step in steps for e in step.own_expressions() for c in e.columns}
    return used.difference(*(step.columns for step in steps))


def scans(plan: p.Plan) -> list[tuple[p.Scan, list[Expr]]]:
    """Each scan, with conditions on its own columns that every row that matters meets."""
    return list(_scans(plan, []))


def _scans(step: p.Plan, conditions: list[Expr]) -> Iterator[tuple[p.Scan, list[Expr]]]:
    own = set(step.columns)
    conditions = [c for c in conditions if c.columns <= own and not c.ops & _OPAQUE]
    below: list[list[Expr]] = [[] for _ in step.inputs]
    match step:
        case p.Scan():
            yield step, conditions
        case p.Filter(_, condition):
            below = [conditions + conjuncts(condition)]
        case p.Sort() | p.Unnest():
            below = [conditions]
        case p.Project(_, expressions, columns) if not any("over" in e.ops for e in expressions):
            below = [_through(conditions, columns, expressions)]
        case p.Aggregate(_, keys, _, columns) if keys:
            below = [_through(conditions, columns, keys)]
        case p.SetOperation(left, right, _, columns):
            below = [_through(conditions, columns, map(ref, s.columns)) for s in (left, right)]
        case p.Join(_, _, kind, condition):
            on = conjuncts(condition)
            inner = kind in ("inner", "semi")
            # A side that is padded with NULLs heeds ON, and a side that is kept heeds WHERE.
            below = [
                conditions * (kind not in ("right", "full")) + on * (inner or kind == "right"),
                conditions * (inner or kind == "right") + on * (kind not in ("right", "full")),
            ]
    for source, passed in zip(step.inputs, below, strict=True):
        yield from _scans(source, passed)
    for inner_plan in subqueries(step):
        yield from _scans(inner_plan, [])


def _through(conditions: list[Expr], columns: Iterable[Column], of: Iterable[Expr]) -> list[Expr]:
    """The conditions in terms of a step's input, where its columns are only renamed."""
    renamed = {c: e for c, e in zip(columns, of, strict=False) if e.op in ("column", "literal")}
    return [c.substitute(renamed) for c in conditions if c.columns <= renamed.keys()]
