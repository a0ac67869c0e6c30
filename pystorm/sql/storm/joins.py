"""Joins of two streams as programs for the operator: by window, by interval, or at their end."""

from collections.abc import Sequence, Set
from dataclasses import dataclass

from pystorm.sql import plan as p
from pystorm.sql.expr import Column, Expr, conjuncts
from pystorm.sql.storm.conditions import Comparison, comparison
from pystorm.sql.storm.flows import (
    DUE_SQL,
    Flow,
    Input,
    Stages,
    headline,
    listed,
    refusal,
    same,
    shelf_schema,
)
from pystorm.sql.storm.operator import NOW, Program, Rule
from pystorm.sql.storm.shelves import DUE, END, Layout, Use
from pystorm.sql.storm.times import Time, Times, constant


@dataclass(frozen=True)
class _Side:
    name: str
    flow: Flow
    columns: Sequence[Column]
    kept: bool
    """Its rows appear also without a match."""

    def layout(self, prefix: str, use: Use) -> Layout:
        schema = shelf_schema({column.id: column.type for column in self.columns})
        return Layout(f"{prefix}_{self.name}", schema, use)


class Joining:
    def __init__(self, step: p.Join, left: Flow, right: Flow, needed: Set[Column]) -> None:
        self._step = step
        self._outputs = [column for column in step.columns if column in needed]
        stored = needed | step.condition.columns
        self._sides = [
            _Side(name, flow, [c for c in plan.columns if c in stored], step.kind in (name, "full"))
            for name, flow, plan in [("left", left, step.left), ("right", right, step.right)]
        ]
        found = (comparison(part, step.left.columns) for part in conjuncts(step.condition))
        compared = list(filter(None, found))
        self._keys = [each for each in compared if _is_key(each)]
        self._on_time = [c for c in compared if c.left in left.times and c.right in right.times]

    def wire(self, stages: Stages) -> Flow:
        for each in filter(_is_key, self._on_time):
            if all(time.window for time in self._times(each)):
                return self._by_window(stages, each)
        for each in self._on_time:
            pair = [c for c in self._on_time if (c.left, c.right) == (each.left, each.right)]
            lows = [c.offset for c in pair if c.op in ("=", ">", ">=")]
            highs = [c.offset for c in pair if c.op in ("=", "<", "<=")]
            if lows and highs and all(time.timed for time in self._times(each)):
                return self._by_interval(stages, each, max(lows), max(*lows, min(highs)))
        if not all(side.flow.finite for side in self._sides):
            raise refusal(
                self._step,
                "This join would have to keep every row of an endless stream. Bound it by time, "
                "with columns that have a WATERMARK: either b.ts BETWEEN a.ts - INTERVAL '5' "
                "MINUTE AND a.ts, or a.window_end = b.window_end over two windows.",
            )
        return self._all_at_once(stages, "join", [constant(END)] * 2, False, {})

    def _times(self, pair: Comparison) -> tuple[Time, Time]:
        left, right = self._sides
        return left.flow.times[pair.left], right.flow.times[pair.right]

    def _by_window(self, stages: Stages, pair: Comparison) -> Flow:
        both = self._times(pair)
        slack, timed = max(time.slack for time in both), all(time.timed for time in both)
        dues, times = [], {}
        for side, other, column, own in zip(
            self._sides, self._sides[::-1], (pair.left, pair.right), both, strict=True
        ):
            dues.append(own.due(column, slack - own.slack))
            for each, time in side.flow.times.items():
                if time.window == own.window and timed and not other.kept:
                    times[each] = time.later(slack - own.slack)
        return self._all_at_once(stages, "window join", dues, timed, times)

    def _all_at_once(
        self, stages: Stages, kind: str, dues: Sequence[Expr], timed: bool, times: Times
    ) -> Flow:
        """Rows that can match are due together."""
        step = self._step
        source = f"due_left {step.kind.upper()} JOIN due_right ON {step.condition.sql}"
        shelves = [side.layout("due", Use.WHEN_DUE) for side in self._sides]
        rules = [Rule(self._select(source))]
        program = Program(kind, self._meaning(), shelves, rules, self._fields(), timed)
        return stages.operate(program, self._inputs(dues), times)

    def _by_interval(self, stages: Stages, pair: Comparison, low: int, high: int) -> Flow:
        """The right row's time is from `low` to `high` after the left's.

        New rows meet at once. A row without a match waits, if its side is kept, until the other
        side is complete for it, and so the other side's rows stay that much longer.
        """
        left, right = self._sides
        left_time, right_time = self._times(pair)
        width = max(high - low, 1)
        rules, times, waits = [], {}, []
        shelves = [side.layout("new", Use.AT_ONCE) for side in self._sides]
        for side, other, own, theirs, time, their_time, first, last in [
            (left, right, pair.left, pair.right, left_time, right_time, low, high),
            (right, left, pair.right, pair.left, right_time, left_time, -high, -low),
        ]:
            new, old, waiting = (f"{prefix}_{side.name}" for prefix in ("new", "old", "waiting"))
            everything = f"(FROM old_{other.name} UNION ALL FROM new_{other.name})"
            # Without bands of time, all rows of a key would be compared with one another.
            band = f"(epoch_us({own.id}) + {first}) // {width}"
            on = f"epoch_us({theirs.id}) // {width} = {{}} AND {self._step.condition.sql}"
            banded = f"(SELECT *, {band} + step AS band FROM {new}, (VALUES (0), (1)) steps(step))"
            met = everything if side is left else f"old_{other.name}"
            rules.append(
                Rule(self._select(f"{banded} JOIN {met} ON {on.replace('{}', 'band', 1)}"))
            )
            complete = last + their_time.slack - time.slack
            stays = max(complete, last - first) if other.kept else complete
            rules.append(Rule(_delayed(new, stays), into=old))
            shelves.append(side.layout("old", Use.UNTIL_DUE))
            waits.append(max(complete, 0))
            if not other.kept:
                times[own] = Time(time.slack + waits[-1], grain=time.grain)
            if side.kept:
                unmatched = " ".join(
                    f"ANTI JOIN {everything} ON {on.replace('{}', f'{band} + {step}', 1)}"
                    for step in (0, 1)
                )
                rows = f"({_delayed(new, complete)} UNION ALL FROM {waiting})"
                due = f"(FROM {rows} WHERE {DUE_SQL} <= {NOW}) {unmatched}"
                rules.append(Rule(self._select(due, without=other.columns)))
                rest = f"FROM (FROM {rows} WHERE {DUE_SQL} > {NOW}) {unmatched}"
                rules.append(Rule(rest, into=waiting))
                shelves.append(side.layout("waiting", Use.WHEN_DUE))
        reach = max(waits) if left.kept or right.kept else None
        fields = self._fields()
        program = Program("interval join", self._meaning(), shelves, rules, fields, True, reach)
        dues = left_time.due(pair.left), right_time.due(pair.right)
        return stages.operate(program, self._inputs(dues), times)

    def _inputs(self, dues: Sequence[Expr]) -> list[Input]:
        keys = [each.left.id for each in self._keys], [each.right.id for each in self._keys]
        return [
            Input(side.flow.select(same(side.columns) | {DUE: due}), own, shelf=number)
            for number, (side, due, own) in enumerate(zip(self._sides, dues, keys, strict=True))
        ]

    def _fields(self) -> list[str]:
        return [column.id for column in self._outputs] or ["present"]

    def _select(self, source: str, without: Sequence[Column] = ()) -> str:
        items = [
            f"CAST(NULL AS {c.type.duckdb}) AS {c.id}" if c in without else c.id
            for c in self._outputs
        ]
        return f"SELECT {listed(*items) or 'TRUE AS present'} FROM {source}"

    def _meaning(self) -> str:
        columns = listed(*(column.name for side in self._sides for column in side.columns))
        return f"{headline(self._step)} of {columns}"


def _is_key(each: Comparison) -> bool:
    """Equal values of these two columns have the same bucket."""
    left, right = each.left.type, each.right.type
    alike = left.arrow == right.arrow or (left.is_integer and right.is_integer)
    return each.op == "=" and not each.offset and alike


def _delayed(shelf: str, delay: int) -> str:
    return f"SELECT * REPLACE ({DUE_SQL} + {delay} AS {DUE_SQL}) FROM {shelf}"
