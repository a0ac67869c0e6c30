"""Which parts of its topics' messages a plan looks at. The others are not kept."""

from collections.abc import Iterable, Iterator
from typing import Any

from pystorm.sql import plan as p
from pystorm.sql.analysis import subqueries
from pystorm.sql.drill.shapes import ITEM, Path
from pystorm.sql.expr import Column, Expr
from pystorm.sql.types import NULL

Place = tuple[Any, Path]
"""A table's `source`, and a path in its rows."""


def used_paths(plan: p.Plan) -> list[Place]:
    """What lies below a path that is used, is used too."""
    return list(_Tracer().result(plan))


class _Tracer:
    def __init__(self) -> None:
        self._origins: dict[Column, Place] = {}

    def result(self, plan: p.Plan) -> Iterator[Place]:
        yield from self._step(plan)
        yield from self._whole(plan.columns)

    def _step(self, step: p.Plan) -> Iterator[Place]:
        for source in step.inputs:
            yield from (
                self.result(source) if isinstance(step, p.SetOperation) else self._step(source)
            )
        for inner in subqueries(step):
            yield from self.result(inner)
        match step:
            case p.Scan(table, fields, columns):
                for field, column in zip(fields, columns, strict=True):
                    self._origins[column] = table.source, (field.name.lower(),)
            case p.Project(_, expressions, columns):
                yield from self._pass_on(expressions, columns, ())
            case p.Unnest(_, arrays, _, added):
                yield from self._pass_on(arrays, added, (ITEM,))
            case _:
                for expression in step.own_expressions():
                    yield from self._uses(expression)

    def _pass_on(
        self, values: Iterable[Expr], columns: Iterable[Column], further: Path
    ) -> Iterator[Place]:
        """A value that is only renamed or spread out has not been looked at yet."""
        for value, column in zip(values, columns, strict=True):
            if (origin := self._origin(value)) and _may_have_parts(value):
                self._origins[column] = origin[0], origin[1] + further
            else:
                yield from self._uses(value)

    def _whole(self, columns: Iterable[Column]) -> Iterator[Place]:
        return filter(None, map(self._origins.get, columns))

    def _uses(self, value: Expr) -> Iterator[Place]:
        if origin := self._origin(value):
            yield origin
        else:
            for part in value.args:
                yield from self._uses(part)

    def _origin(self, value: Expr) -> Place | None:
        if value.op == "column":
            return self._origins.get(value.value)
        if value.op != "item" or len(value.args) != 2 or value.args[1].columns:
            return None
        whole, key = value.args
        if not (_may_have_parts(whole) and (origin := self._origin(whole))):
            return None
        if key.type.is_integer and "subquery" not in key.ops:
            return origin[0], (*origin[1], ITEM)
        is_name = key.op == "literal" and isinstance(key.value, str)
        return (origin[0], (*origin[1], key.value.lower())) if is_name else None


def _may_have_parts(value: Expr) -> bool:
    """Before the scan, every field has the type of NULL."""
    return value.type.is_nested or value.type == NULL
