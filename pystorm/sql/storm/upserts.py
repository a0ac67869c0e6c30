"""What follows a GROUP BY with no window: each change to a group replaces or deletes one row."""

from collections.abc import Mapping

from pystorm.sql import plan as p
from pystorm.sql.expr import Column, Expr, call, conjunction, ref
from pystorm.sql.storm.aggregates import EXISTED, Grouping
from pystorm.sql.storm.flows import Flow, listed, same
from pystorm.sql.storm.partials import only_if
from pystorm.sql.storm.wiring import DELETED
from pystorm.sql.types import BOOLEAN

_SHOWN = Column("shown", "HAVING", BOOLEAN)


class Upserts:
    """A query's result and conditions, in terms of the step below its filters and projections."""

    def __init__(self, plan: p.Plan, key: int | None) -> None:
        self._results = {column.id: ref(column) for column in plan.columns}
        self._key = None if key is None else plan.columns[key].id
        self._conditions: list[Expr] = []
        while isinstance(plan, p.Project | p.Filter):
            if any(each.ops & {"subquery", "over"} for each in plan.own_expressions()):
                break
            if isinstance(plan, p.Filter):
                self._conditions.insert(0, plan.condition)
            else:
                values = dict(zip(plan.columns, plan.expressions, strict=True))
                self._results = {id: e.substitute(values) for id, e in self._results.items()}
                self._conditions = [each.substitute(values) for each in self._conditions]
            plan = plan.input
        self._base = plan

    def obstacle(self, step: p.Aggregate) -> str | None:
        """Why the step's results cannot be written as they change."""
        if step is not self._base:
            return "only the outermost query can have one, as what is built on it could not change"
        keys = listed(*map(str, step.keys))
        needed = (
            f"made of all the GROUP BY keys ({keys}) and no aggregate" if keys else "a constant"
        )
        if self._key is None:
            return f"its sink needs a PRIMARY KEY to replace rows by, and that must be {needed}"
        key = self._results[self._key]
        if key.volatile or key.columns != set(step.columns[: len(step.keys)]):
            return f"what goes into the sink's PRIMARY KEY must be {needed}"
        return None

    @property
    def has_conditions(self) -> bool:
        return bool(self._conditions)

    def finish(self, grouping: Grouping, changes: Flow) -> Flow:
        values = grouping.values()
        results = {id: value.substitute(values) for id, value in self._results.items()}
        if not self._conditions:
            return changes.select(results)
        was = call("having", BOOLEAN, "TRY($0)", self._passes(grouping.values(old=True)))
        used = frozenset([EXISTED]).union(was.columns, *(e.columns for e in results.values()))
        judged = changes.select(
            same(sorted(used, key=lambda column: column.id)) | {_SHOWN.id: self._passes(values)}
        )
        shown = ref(_SHOWN)
        results = {id: e if id == self._key else only_if(shown, e) for id, e in results.items()}
        results[DELETED] = call("not", BOOLEAN, "(NOT $0)", shown)
        template = "($0 OR $1 AND $2 IS NOT FALSE)"
        return judged.select(results, [call("having", BOOLEAN, template, shown, ref(EXISTED), was)])

    def _passes(self, values: Mapping[Column, Expr]) -> Expr:
        condition = conjunction(self._conditions).substitute(values)
        return call("having", BOOLEAN, "($0 IS TRUE)", condition)
