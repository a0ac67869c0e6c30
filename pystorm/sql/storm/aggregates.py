"""GROUP BY as a program for the operator: by window, at the end of the input, or as upserts."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from pystorm.sql import plan as p
from pystorm.sql.expr import Column, Expr, literal, ref
from pystorm.sql.storm.feeds import ROWS
from pystorm.sql.storm.flows import (
    BUCKET_SQL,
    DUE_SQL,
    Flow,
    Input,
    Stages,
    headline,
    listed,
    project,
    refusal,
    same,
    shelf_schema,
)
from pystorm.sql.storm.operator import NOW, Program, Rule
from pystorm.sql.storm.partials import FUNCTIONS, Partials
from pystorm.sql.storm.shelves import DUE, END, NEVER, Layout, Use
from pystorm.sql.storm.times import Time, Times, constant, shifted, time_of
from pystorm.sql.storm.windows import Windows, floor, timestamp
from pystorm.sql.types import BIGINT, BOOLEAN

EXISTED = Column("existed", "existed", BOOLEAN)
"""Of an upsert: its key has had a row before."""
_OLD = "old_"


class Grouping:
    """`source` is the plan of the rows that it takes.

    Straight over HOP or SESSION, it makes the windows itself: a row is then in one partial result,
    however many windows share it, and an open session keeps no rows.
    """

    def __init__(self, step: p.Aggregate) -> None:
        for each in step.calls:
            if each.function not in FUNCTIONS or len(each.args) > 1:
                raise refusal(
                    step,
                    f"{each.function.upper()} cannot be kept up row by row. A stream has "
                    f"{listed(*map(str.upper, FUNCTIONS))}, each of one value.",
                )
        self._meaning = headline(step)
        step, window = _over_windows(step)
        self._step, self.windowed = step, window
        bounds = {window.start, window.end} if window else set()
        self._keys = {
            key: Column(f"k{number}", str(key), key.type)
            for number, key in enumerate(dict.fromkeys(step.keys))
            if not key.columns & bounds
        }
        self._names = [column.id for column in self._keys.values()]
        self._partials = Partials(step.calls)
        values = {c: value for value, c in [*self._keys.items(), *self._partials.arguments.items()]}
        self._columns = list(values)
        if window:
            values[window.time] = ref(window.time)
        self.source = project(step.input, values)

    def closing_key(self, flow: Flow) -> tuple[Column, Time] | None:
        """The bound of a window, if that is among the keys."""
        times = ((key, flow.times.get(key)) for key in self._keys.values())
        return next(((key, time) for key, time in times if time and time.window), None)

    def closing(self, stages: Stages, flow: Flow) -> Flow:
        """Each group once: when its window closes, or else at the end of the input."""
        key, time = self.closing_key(flow) or (None, None)
        due = time.due(key) if time and key else constant(END)
        inputs = self._inputs(stages, flow, due)
        results = self._partials.results()
        program = Program(
            "window" if time else "aggregate",
            self._meaning,
            [self._layout("groups")],
            [Rule(self._query(results, "groups", BUCKET_SQL))],
            [*self._names, *results],
            timed=bool(time and time.timed),
        )
        times = {c: t for c, t in flow.times.items() if time and t.window == time.window}
        return self._finish(stages.operate(program, inputs, times))

    def by_window(self, stages: Stages, flow: Flow) -> Flow:
        assert self.windowed
        windows = Windows(self.windowed, flow)
        start, stop = (ref(Column(name, name, BIGINT)) for name in ("start", "stop"))
        if self.windowed.kind == "SESSION":
            done, bounds = self._sessions(stages, flow, windows), [timestamp(start)]
        else:
            done, bounds = self._hops(stages, flow, windows), [timestamp(stop, -windows.size)]
        columns = self.windowed.start, self.windowed.end
        return self._finish(done, dict(zip(columns, [*bounds, timestamp(stop)], strict=True)))

    def updating(self, stages: Stages, flow: Flow) -> Flow:
        """The groups whose results have changed, with `values()` and `values(old=True)`."""
        new, old = self._partials.results(), self._partials.results(_OLD, "FILTER (known)")
        equal = " AND ".join(f"groups.{k} IS NOT DISTINCT FROM fresh.{k}" for k in self._names)
        both = (
            f"(SELECT *, TRUE AS known FROM groups SEMI JOIN fresh ON {equal or 'TRUE'} "
            "UNION ALL SELECT *, FALSE FROM fresh)"
        )
        results = new | old | {EXISTED.id: "bool_or(known)"}
        changes = [f"NOT {EXISTED.id}", *(f"{name} IS DISTINCT FROM {_OLD}{name}" for name in new)]
        rules = [
            Rule(f"FROM ({self._query(results, both, BUCKET_SQL)}) WHERE {' OR '.join(changes)}"),
            Rule(f"SELECT * REPLACE ({NEVER} AS {DUE_SQL}) FROM fresh", into="groups"),
        ]
        shelves = [
            self._layout("fresh", use=Use.WHEN_DUE if flow.finite else Use.AT_ONCE),
            self._layout("groups", use=Use.UNTIL_DUE),
        ]
        fields = [*self._names, *results]
        program = Program("aggregate", self._meaning, shelves, rules, fields, False, reach=None)
        return stages.operate(program, self._inputs(stages, flow, constant(END)), {})

    def distinct(self, stages: Stages, flow: Flow) -> Flow:
        """With no aggregates, a group's first row is its last."""
        return self._finish(self.updating(stages, flow))

    def values(self, old: bool = False) -> dict[Column, Expr]:
        """The step's columns, over the fields that its operator emits."""
        keys = [ref(self._keys[key]) if key in self._keys else key for key in self._step.keys]
        finished = self._partials.finished(_OLD if old else "")
        return dict(zip(self._step.columns, [*keys, *finished], strict=True))

    def _finish(self, flow: Flow, bounds: Mapping[Column, Expr] = {}) -> Flow:
        values = self.values()
        times: Times = {c: t for c, value in values.items() if (t := time_of(value, flow.times))}
        done = flow.select({c.id: value.substitute(bounds) for c, value in values.items()})
        return replace(done, times=times)

    def _hops(self, stages: Stages, flow: Flow, windows: Windows) -> Flow:
        slack, slide = windows.end.slack, windows.slide
        ends = f"unnest(range({DUE_SQL}, least(last, {NOW}) + 1, {slide})) - {slack} AS stop"
        following = f"{DUE_SQL} + (({NOW} - {DUE_SQL}) // {slide} + 1) * {slide}"
        results = {"stop": "stop"} | self._partials.results()
        rules = [
            Rule(self._query(results, f"(SELECT *, {ends} FROM slices)", "stop")),
            Rule(
                f"SELECT * REPLACE ({following} AS {DUE_SQL}) FROM slices WHERE last > {NOW}",
                into="slices",
            ),
        ]
        program = Program(
            "window",
            f"{self._meaning} by {windows}",
            [self._layout("slices", "last")],
            rules,
            [*self._names, *results],
            windows.time.timed,
            swelling=-(-windows.size // slide),
        )
        own = {"last": windows.last_end(slack), DUE: windows.first_end(slack)}
        rows = flow.select(same(self._columns) | own)
        feed = Input(rows, self._names, self._combine("last"))
        return stages.operate(program, [feed], windows.times)

    def _sessions(self, stages: Stages, flow: Flow, windows: Windows) -> Flow:
        partition = [self._keys[ref(column)].id for column in windows.step.partition]
        sessions = windows.sessions(partition)
        extent = f"min(first) AS first, max(last) AS last, min({DUE_SQL}) AS {DUE_SQL}"
        # Rows within one gap of each other are in one session, whatever else comes.
        cell = floor("first", windows.size)

        def pieces(partials: Sequence[str], source: str, by: str, *more: str) -> str:
            items = listed(*self._names, *partials, extent, *more)
            return f"SELECT {items} FROM {source} GROUP BY {listed(*self._names, by, *more)}"

        merged = self._partials.merged()
        results = {"start": "start", "stop": "stop"} | self._partials.results()
        rules = [
            Rule(self._query(results, f"({sessions}) WHERE closed", "start", "stop")),
            Rule(pieces(merged, f"({sessions}) WHERE NOT closed", "start", BUCKET_SQL), "pieces"),
        ]
        layout = self._layout("pieces", "first", "last")
        layout = replace(layout, merge=pieces(merged, "pieces", cell, BUCKET_SQL))
        fields = [*self._names, *results]
        program = windows.session_program(f"{self._meaning} by {windows}", layout, rules, fields)
        rows = flow.select(same(self._columns) | windows.piece())
        feed = Input(rows, partition, pieces(self._partials.begun(), ROWS, cell))
        return stages.operate(program, [feed], windows.times)

    def _inputs(self, stages: Stages, flow: Flow, due: Expr) -> list[Input]:
        rows = flow.select(same(self._columns) | {DUE: due})
        inputs = [Input(rows, self._names, self._combine())]
        if flow.finite and not self._step.keys:
            # It has a row also when no row comes.
            nulls = {column.id: literal(None, column.type) for column in self._columns}
            begun = listed(*self._partials.begun(), f"{END} AS {DUE_SQL}")
            nothing = stages.once().select(nulls | {DUE: due})
            inputs.append(Input(nothing, [], f"SELECT {begun} FROM {ROWS} WHERE FALSE"))
        return inputs

    def _combine(self, *more: str) -> str:
        groups = listed(*self._names, *more, DUE_SQL)
        return f"SELECT {listed(groups, *self._partials.begun())} FROM {ROWS} GROUP BY {groups}"

    def _layout(self, name: str, *more: str, use: Use = Use.WHEN_DUE) -> Layout:
        """`more` are columns of microseconds. The last of them is the shelf's `last`."""
        types = {key.id: key.type for key in self._keys.values()} | self._partials.types
        after = [*more, DUE_SQL, BUCKET_SQL]
        items = listed(*self._names, *self._partials.merged(), *after)
        merge = f"SELECT {items} FROM {name} GROUP BY {listed(*self._names, *after)}"
        schema = shelf_schema(types | dict.fromkeys(more, BIGINT))
        return Layout(name, schema, use, merge, more[-1] if more else DUE)

    def _query(self, results: Mapping[str, str], source: str, *by: str) -> str:
        items = listed(*self._names, *(f"{sql} AS {name}" for name, sql in results.items()))
        return f"SELECT {items} FROM {source} GROUP BY {listed(*self._names, *by)}"


def _over_windows(given: p.Aggregate) -> tuple[p.Aggregate, p.Windowed | None]:
    """The same step without the HOP or SESSION below it, if only its keys use the bounds."""
    step, below, conditions = given, given.input, list[Expr]()
    while not isinstance(below, p.Windowed):
        if isinstance(below, p.Filter):
            conditions.insert(0, below.condition)
        elif isinstance(below, p.Project) and all(map(shifted, below.expressions)):
            values = dict(zip(below.columns, below.expressions, strict=True))
            step = step.with_expressions(lambda e, values=values: e.substitute(values))  # type: ignore[misc]
            conditions = [condition.substitute(values) for condition in conditions]
        else:
            return given, None
        below = below.input
    bounds = {below.start, below.end}
    on_bounds = [key for key in step.keys if key.columns & bounds]
    others = [*conditions, *replace(step, keys=()).own_expressions()]
    if below.kind == "TUMBLE" or not on_bounds or not all(map(shifted, on_bounds)):
        return given, None
    if any(each.columns & bounds or "subquery" in each.ops for each in others):
        return given, None
    if below.kind == "SESSION" and (conditions or {*map(ref, below.partition)} - {*step.keys}):
        return given, None
    source = below.input
    for condition in conditions:
        source = p.Filter(source, condition)
    return step.with_inputs(source), below
