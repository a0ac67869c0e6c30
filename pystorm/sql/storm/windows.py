"""The bounds of TUMBLE, HOP and SESSION windows, and the rows that carry them."""

from collections.abc import Sequence
from dataclasses import replace
from math import gcd

from pystorm.sql import plan as p
from pystorm.sql.expr import Column, Expr, call, ref
from pystorm.sql.storm.feeds import ROWS
from pystorm.sql.storm.flows import (
    BUCKET_SQL,
    DUE_SQL,
    Flow,
    Input,
    Stages,
    listed,
    refusal,
    same,
    shelf_schema,
)
from pystorm.sql.storm.operator import NOW, Program, Rule
from pystorm.sql.storm.shelves import DUE, Layout
from pystorm.sql.storm.times import Time, micros
from pystorm.sql.types import BIGINT, TIMESTAMP


class Windows:
    def __init__(self, step: p.Windowed, flow: Flow) -> None:
        self.step = step
        self.size, self.slide, self.offset = map(micros, (step.size, step.slide, step.offset))
        if step.time not in flow.times and not flow.finite:
            raise refusal(
                step,
                f"{step.time.name} has no watermark, so no window would ever close. Use a column "
                "that its table declares as in WATERMARK FOR ts AS ts - INTERVAL '4' SECOND, or "
                "the window_time of an earlier window.",
            )
        self.time = time = flow.times.get(step.time, Time(timed=False))
        if step.kind == "SESSION":
            self.end = replace(time, window=step.end.id, grain=1)
            self.times = {step.end: self.end}
            return
        grain = gcd(self.size, self.slide, self.offset)
        # The last time in a window is a whole step of both grains before its end.
        self.end = Time(time.slack - gcd(time.grain, grain), time.timed, step.end.id, grain)
        self.times = {step.end: self.end, step.start: self.end.later(self.size)}

    def __str__(self) -> str:
        step = self.step
        keys = "".join(f", {column.name}" for column in step.partition)
        return f"{step.kind}({step.time.name}, {step.size}, {step.slide}, {step.offset}{keys})"

    def first_end(self, delay: int = 0) -> Expr:
        """Of a row's windows, in microseconds."""
        return self._floor(self.offset + self.size, self.slide + delay)

    def last_end(self, delay: int = 0) -> Expr:
        return self._floor(self.offset, self.size + delay)

    def _floor(self, offset: int, added: int) -> Expr:
        template = f"({floor('epoch_us($0)', self.slide, offset)} + {added})"
        return call("window", BIGINT, template, ref(self.step.time))

    def assign(self, stages: Stages, flow: Flow, kept: Sequence[Column]) -> Flow:
        """Each row with the bounds of each of its windows."""
        step = self.step
        if step.kind == "SESSION":
            return self._sessions(stages, flow, kept)
        end = self.last_end()
        if step.kind == "HOP":
            flow = flow.select(same(kept) | {"w0": self.first_end(), "w1": end})
            ends = f"CASE WHEN w0 IS NULL THEN [NULL] ELSE range(w0, w1 + 1, {self.slide}) END"
            sql = f"SELECT {listed(*same(kept), f'unnest({ends}) AS w1')}{{carried}} FROM {ROWS}"
            flow = stages.spread(flow, "hop", sql, [*same(kept), "w1"])
            end = ref(Column("w1", "window_end", BIGINT))
        bounds = {step.start.id: timestamp(end, -self.size), step.end.id: timestamp(end)}
        return replace(flow.select(same(kept) | bounds), times={**flow.times, **self.times})

    def sessions(self, partition: Sequence[str]) -> str:
        """A query of the shelf `pieces`, whose rows reach from `first` to `last`. It adds the
        `start` and `stop` of each one's session, and whether that is `closed`."""
        keys = listed(BUCKET_SQL, *partition)
        order = f"PARTITION BY {keys} ORDER BY first"
        before = f"max(last) OVER ({order} ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING)"
        opens = f"SELECT *, first > {before} + {self.size} AS opens FROM pieces"
        runs = f"SELECT *, count(*) FILTER (opens) OVER ({order}) AS run FROM ({opens})"
        return (
            f"SELECT *, min(first) OVER one AS start, max(last) OVER one + {self.size} AS stop, "
            f"max(last) OVER one + {self.size + self.time.slack} <= {NOW} AS closed "
            f"FROM ({runs}) WINDOW one AS (PARTITION BY {keys}, run)"
        )

    def piece(self) -> dict[str, Expr]:
        """A row's columns as a piece of a session."""
        at = call("time", BIGINT, "epoch_us($0)", ref(self.step.time))
        return {"first": at, "last": at, DUE: self.time.due(self.step.time)}

    def session_program(
        self, meaning: str, pieces: Layout, rules: Sequence[Rule], fields: Sequence[str]
    ) -> Program:
        reach = self.size + self.time.slack
        return Program("session", meaning, [pieces], rules, fields, self.time.timed, reach)

    def _sessions(self, stages: Stages, flow: Flow, kept: Sequence[Column]) -> Flow:
        step = self.step
        stored = list(dict.fromkeys([*kept, *step.partition]))
        types = {column.id: column.type for column in stored} | {"first": BIGINT, "last": BIGINT}
        partition = [column.id for column in step.partition]
        bounds = f"make_timestamp(start) AS {step.start.id}, make_timestamp(stop) AS {step.end.id}"
        sessions = self.sessions(partition)
        rules = [
            Rule(f"SELECT {listed(*same(kept), bounds)} FROM ({sessions}) WHERE closed"),
            Rule(
                f"SELECT {listed(*types, DUE_SQL, BUCKET_SQL)} FROM ({sessions}) WHERE NOT closed",
                into="pieces",
            ),
        ]
        program = self.session_program(
            f"{self} of {listed(*(column.name for column in stored))}",
            Layout("pieces", shelf_schema(types), last="last"),
            rules,
            [*same(kept), step.start.id, step.end.id],
        )
        rows = flow.select(same(stored) | self.piece())
        return stages.operate(program, [Input(rows, partition)], self.times)


def floor(value: str, step: int, offset: int = 0) -> str:
    """SQL for the last multiple of `step`, plus `offset`, that is not above the value."""
    return f"({value} - (({value} - {offset % step}) % {step} + {step}) % {step})"


def timestamp(at: Expr, added: int = 0) -> Expr:
    return call("window", TIMESTAMP, f"make_timestamp($0 + {added})", at)
