"""Turns a bound query into components, or says why it cannot stream."""

import re
from collections.abc import Sequence, Set
from dataclasses import replace
from itertools import count
from typing import Any

from pystorm.sql import plan as p
from pystorm.sql.analysis import scans, subqueries
from pystorm.sql.expr import Column, Expr, conjunction, conjuncts, quote_name, raw, ref
from pystorm.sql.lowering import elements, to_sql
from pystorm.sql.storm.aggregates import Grouping
from pystorm.sql.storm.clocks import WATERMARK
from pystorm.sql.storm.conditions import arrange
from pystorm.sql.storm.feeds import ROWS
from pystorm.sql.storm.flows import Flow, Stages, listed, refusal, same
from pystorm.sql.storm.joins import Joining
from pystorm.sql.storm.lookups import look_up
from pystorm.sql.storm.times import Time, common, time_of
from pystorm.sql.storm.upserts import Upserts
from pystorm.sql.storm.windows import Windows
from pystorm.sql.storm.wiring import Rows, Wiring

_UNSUPPORTED = {
    p.Sort: "ORDER BY cannot stream: a sink keeps no order. Sort when you read the result.",
    p.Limit: "LIMIT cannot stream: which rows come first would depend on timing. Use WHERE.",
}


def wire_query(plan: p.Plan, wiring: Wiring, sink: str, key: int | None) -> list[Rows]:
    """The result's rows. Their fields include the ids of the plan's columns.

    `key` is the place of the column that is the sink's primary key. Upserts that can be withdrawn
    have a last field, `DELETED`.
    """
    compiler = _Compiler(Stages(wiring, sink), Upserts(plan, key))
    flow = compiler.flow(plan, set(plan.columns))
    return list((compiler.upserted or flow).branches)


class _Compiler:
    def __init__(self, stages: Stages, upserts: Upserts | None = None) -> None:
        """Without `upserts`, it reads the tables of a lookup."""
        self._stages, self._upserts = stages, upserts
        self._ids = count()
        self._made: dict[str, tuple[p.Plan, Flow]] = {}
        self.upserted: Flow | None = None
        """The whole result, if that is upserts."""

    def flow(self, step: p.Plan, needed: Set[Column]) -> Flow:
        """Rows that have at least the step's columns among `needed`."""
        _check_expressions(step)
        kept = [column for column in step.columns if column in needed]
        needed = {*needed}.union(*(each.columns for each in step.own_expressions()))
        match step:
            case p.Scan():
                return self._scan(step)
            case p.Values():
                fields = [column.id for column in step.columns] or ["present"]
                return self._stages.spread(self._stages.once(), "values", to_sql(step), fields)
            case p.Filter():
                return self._filter(step, kept, needed)
            case p.Project():
                return self._project(step, needed)
            case p.Windowed():
                flow = self.flow(step.input, {*needed, step.time, *step.partition})
                passed = [column for column in kept if column in step.input.columns]
                return Windows(step, flow).assign(self._stages, flow, passed)
            case p.Unnest():
                return self._unnest(step, kept, needed)
            case p.Aggregate():
                return self._shared(step)
            case p.Join(kind="inner" | "left" | "right" | "full"):
                return self._join(step, [], needed)
            case p.SetOperation(kind="UNION ALL"):
                return self._union(step)
            case p.SetOperation(kind="UNION"):
                both, columns = replace(step, kind="UNION ALL"), step.columns
                return self._aggregate(p.Aggregate(both, tuple(map(ref, columns)), (), columns))
        what = getattr(step, "kind", type(step).__name__).upper()
        raise refusal(step, _UNSUPPORTED.get(type(step), f"{what} cannot stream. Use a JOIN."))

    def _scan(self, step: p.Scan) -> Flow:
        table = step.table.source
        rows = self._stages.wiring.source(table, lookup=self._upserts is None)
        named = dict(zip((field.name for field in step.fields), step.columns, strict=True))
        time = table.watermark and WATERMARK in rows.fields and named.get(table.watermark.column)
        flow = Flow((rows,), {time: Time()} if time else {}, table.finite)
        return flow.select({c.id: raw(quote_name(name), c.type) for name, c in named.items()})

    def _filter(self, step: p.Filter, kept: Sequence[Column], needed: Set[Column]) -> Flow:
        below, where = step.input, conjuncts(step.condition)
        while isinstance(below, p.Filter):
            _check_expressions(below)
            where = conjuncts(below.condition) + where
            below = below.input
        needed = {*needed}.union(*(each.columns for each in where))
        if isinstance(below, p.Join):
            return self._join(below, where, needed)
        return self._where(below, self.flow(below, needed), where, kept)

    def _where(
        self, source: p.Plan, flow: Flow, where: Sequence[Expr], kept: Sequence[Column]
    ) -> Flow:
        # Those that come first guard the others, so only they can run before a lookup.
        plain = next((n for n, e in enumerate(where) if "subquery" in e.ops), len(where))
        if plain == len(where):
            return flow.select(same(kept), where) if where else flow
        used = {*kept}.union(*(each.columns for each in where[plain:]))
        flow = flow.select(same(c for c in source.columns if c in used), where[:plain])
        return self._look_up(p.Filter(source, conjunction(where[plain:])), source, flow, {*kept})

    def _project(self, step: p.Project, needed: Set[Column]) -> Flow:
        used = set[Column]().union(*(each.columns for each in step.expressions))
        flow = self.flow(step.input, used)
        values = dict(zip(step.columns, step.expressions, strict=True))
        times = {c: time for c, value in values.items() if (time := time_of(value, flow.times))}
        if any(subqueries(step)):
            flow = self._look_up(step, step.input, flow, needed)
        else:
            flow = flow.select({column.id: value for column, value in values.items()})
        return replace(flow, times=times)

    def _unnest(self, step: p.Unnest, kept: Sequence[Column], needed: Set[Column]) -> Flow:
        """The arrays are computed first, where a failure is one row's alone."""
        if any(subqueries(step)):
            raise refusal(step, "A sub-query cannot stream inside FLATTEN or EXPLODE. Use a JOIN.")
        passed = same(column for column in kept if column not in step.added)
        arrays = {column.id: array for column, array in zip(step.added, step.arrays, strict=True)}
        flow = self.flow(step.input, needed).select(passed | arrays)
        spread = (
            f"{elements(raw(id, a.type), step.outer).sql} AS {id}" for id, a in arrays.items()
        )
        sql = f"SELECT {listed(*passed, *spread)}{{carried}} FROM {ROWS}"
        return self._stages.spread(flow, "flatten", sql, [*passed, *arrays])

    def _union(self, step: p.SetOperation) -> Flow:
        left, right = (
            self.flow(side, set(side.columns)).renamed(side.columns, step.columns)
            for side in step.inputs
        )
        both = {
            c: common(time, right.times[c]) for c, time in left.times.items() if c in right.times
        }
        finite = left.finite and right.finite
        usable = {column: time for column, time in both.items() if time.timed or finite}
        return Flow(left.branches + right.branches, usable, finite)

    def _shared(self, step: p.Aggregate) -> Flow:
        """A view or a WITH query that is used twice is computed once."""
        if (shape := _shape(step)) not in self._made:
            self._made[shape] = step, self._aggregate(step)
        first, flow = self._made[shape]
        return flow if first is step else flow.renamed(first.columns, step.columns)

    def _aggregate(self, step: p.Aggregate) -> Flow:
        assert self._upserts
        grouping, stages = Grouping(step), self._stages
        flow = self.flow(grouping.source, set(grouping.source.columns))
        if grouping.windowed:
            return grouping.by_window(stages, flow)
        obstacle = self._upserts.obstacle(step)
        at_end = flow.finite and (obstacle or self._upserts.has_conditions)
        if grouping.closing_key(flow) or at_end:
            return grouping.closing(stages, flow)
        if not step.calls:
            return grouping.distinct(stages, flow)
        if obstacle:
            raise refusal(
                step,
                "On an endless stream, an aggregate without a window changes for ever. So "
                f"{obstacle}. Or else GROUP BY window_start, window_end of a TUMBLE.",
            )
        self.upserted = self._upserts.finish(grouping, grouping.updating(stages, flow))
        return Flow((), {}, flow.finite)

    def _join(self, step: p.Join, where: Sequence[Expr], needed: Set[Column]) -> Flow:
        _check_expressions(step)
        kept = [column for column in step.columns if column in needed]
        join, after, unsafe = arrange(step, where, self._ids)
        needed = {*needed}.union(*(each.columns for each in after))
        inputs = needed | join.condition.columns
        if stream := _stream_of(join):
            flow = self._look_up(join, stream, self.flow(stream, inputs), needed)
        elif unsafe:
            raise refusal(
                step,
                "In an outer join of two streams, ON can only compare a value of one side with a "
                "value of the other. Write a.x > 5 - b.y for a.x + b.y > 5.",
            )
        else:
            left, right = (self.flow(side, inputs) for side in join.inputs)
            flow = Joining(join, left, right, needed).wire(self._stages)
        return self._where(join, flow, after, kept)

    def _look_up(self, step: p.Plan, stream: p.Plan, flow: Flow, needed: Set[Column]) -> Flow:
        def load(table: p.Plan) -> Flow:
            return _Compiler(self._stages).flow(table, set(table.columns))

        return look_up(self._stages, step, stream, flow, needed, load)


def _stream_of(join: p.Join) -> p.Plan | None:
    """The side whose rows look the other up, if that is a finite table and this is more."""
    for name, stream, table in [("left", join.left, join.right), ("right", join.right, join.left)]:
        if not _is_finite(table):
            continue
        can = join.kind in ("inner", name)
        if not _is_finite(stream) and not can:
            raise refusal(
                join,
                "This join would give a row of the finite table that the stream never matches, "
                "and an endless stream may yet match any. Keep the stream's side instead.",
            )
        if can and (not _is_finite(stream) or _has_watermark(stream) > _has_watermark(table)):
            return stream
    return None


def _check_expressions(step: p.Plan) -> None:
    for expression in step.own_expressions():
        for part in expression.walk() if expression.ops & {"over", "subquery"} else ():
            if part.op == "over":
                raise refusal(part, "OVER cannot stream. GROUP BY a TUMBLE, HOP or SESSION window.")
            if part.op == "subquery" and not _is_finite(part.value):
                raise refusal(
                    part,
                    "This sub-query reads an endless stream, so its value would keep changing. "
                    "Use a JOIN that is bounded by an interval or a window.",
                )


def _shape(plan: p.Plan) -> str:
    """The same for plans that differ only in their columns' ids."""
    numbers: dict[str, int] = {}

    def renumber(match: re.Match[str]) -> str:
        return f"#{numbers.setdefault(match[1], len(numbers))}" if match[1] else match[0]

    return re.sub(r"""'[^']*'|"[^"]*"|\b(c\d+)\b""", renumber, to_sql(plan))


def _tables(plan: p.Plan) -> list[Any]:
    return [scan.table.source for scan, _ in scans(plan)]


def _is_finite(plan: p.Plan) -> bool:
    return all(table.finite for table in _tables(plan))


def _has_watermark(plan: p.Plan) -> bool:
    return any(table.watermark for table in _tables(plan))
