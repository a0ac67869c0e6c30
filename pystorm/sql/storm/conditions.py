"""Rearranges a join, so that whatever can fail on a row is evaluated before or after it."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import count
from typing import NamedTuple

from pystorm.sql import plan as p
from pystorm.sql.expr import Column, Expr, conjunction, conjuncts, ref
from pystorm.sql.storm.flows import project
from pystorm.sql.storm.times import shifted

_MIRRORED = {"<": ">", "<=": ">=", "=": "=", ">=": "<=", ">": "<"}
_UNMOVABLE = {"subquery", "over", "python"}


class Comparison(NamedTuple):
    """`right op left + offset`, the offset being microseconds."""

    right: Column
    op: str
    left: Column
    offset: int


class Arranged(NamedTuple):
    join: p.Join
    after: list[Expr]
    """What its rows are then filtered by."""
    unsafe: list[Expr]
    """Parts of an outer join's condition that can still fail."""


def arrange(step: p.Join, where: Sequence[Expr], ids: "count[int]") -> Arranged:
    sides = [set(step.left.columns), set(step.right.columns)]
    kept = [step.kind in ("left", "full"), step.kind in ("right", "full")]
    inner = not any(kept)
    on, after = conjuncts(step.condition), list(where)
    if inner:
        on, after = on + after, []
    inputs = list(step.inputs)
    for index, own in enumerate(sides):
        early = [] if kept[index] else _take(on, own)
        early += [] if kept[1 - index] else _take(after, own)
        if early:
            inputs[index] = p.Filter(inputs[index], conjunction(early))
    computed: list[dict[Column, Expr]] = [{}, {}]

    def compute(part: Expr) -> Expr | None:
        if part.op == "column" or not part.columns:
            return part
        for own, values in zip(sides, computed, strict=True):
            if part.columns <= own:
                values[column := Column(f"j{next(ids)}", "operand", part.type)] = part
                return ref(column)
        return None

    safe, unsafe = list[Expr](), list[Expr]()
    for part in on:
        if comparison(part, sides[0]):
            safe.append(part)
        elif inner and not _is_equality(part, sides) and not _is_harmless(part):
            after.append(part)
        else:
            part = part if _is_harmless(part) and part.op != "=" else part.rewrite(compute)
            (safe if _is_harmless(part) else unsafe).append(part)
    for index, values in enumerate(computed):
        if values:
            passed = {column: ref(column) for column in inputs[index].columns}
            inputs[index] = project(inputs[index], passed | values)
    join = replace(step.with_inputs(*inputs), condition=conjunction(safe + unsafe))
    return Arranged(join, after, unsafe)


def comparison(part: Expr, left: Iterable[Column]) -> Comparison | None:
    """If it compares a column of each side, perhaps shifted by an interval."""
    if part.op not in _MIRRORED:
        return None
    first, second = map(shifted, part.args)
    if not first or not second or (first[0] in left) == (second[0] in left):
        return None
    if first[0] in left:
        return Comparison(second[0], _MIRRORED[part.op], first[0], first[1] - second[1])
    return Comparison(first[0], part.op, second[0], second[1] - first[1])


def _take(parts: list[Expr], own: set[Column]) -> list[Expr]:
    """Remove and return those that one side can apply, early and to all of its rows."""
    taken = [part for part in parts if part.columns <= own and _is_harmless(part)]
    parts[:] = [part for part in parts if part not in taken]
    return taken


def _is_harmless(part: Expr) -> bool:
    return not (part.fails or part.volatile or part.ops & _UNMOVABLE)


def _is_equality(part: Expr, sides: Sequence[set[Column]]) -> bool:
    if part.op != "=" or not all(operand.columns for operand in part.args):
        return False
    first, second = (operand.columns for operand in part.args)
    return any(first <= one and second <= other for one, other in (sides, sides[::-1]))
