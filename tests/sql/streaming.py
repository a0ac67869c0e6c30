"""Runs a query on streams, batch by batch, and as plain DuckDB on the finished data."""

import re
from collections import Counter
from dataclasses import replace
from datetime import datetime, timedelta
from math import inf

import duckdb
import pyarrow as pa

from pystorm import Spout, Topology
from pystorm.sql.storm import compile_script
from pystorm.sql.storm.clocks import WATERMARK, Clocks
from pystorm.sql.storm.operator import Operator
from pystorm.testing import Harness

LAG_SECS = 4
EVENTS = "ID INT PRIMARY KEY, K VARCHAR, V INT, TS TIMESTAMP"
_TIMED = f"{EVENTS}, WATERMARK FOR TS AS TS - INTERVAL '{LAG_SECS}' SECOND"
_ENDLESS = "kafka://{}?bootstrap-servers=127.0.0.1:1"
_SCHEMA = pa.schema({"ID": pa.int32(), "K": pa.string(), "V": pa.int32(), "TS": pa.timestamp("us")})
_WINDOW = re.compile(
    r"(TUMBLE|HOP|SESSION)\(TABLE (\w+)(?: PARTITION BY (\w+))?, DESCRIPTOR\((\w+)\), ([^()]*)\)"
)


def at(secs):
    return datetime(1970, 1, 1) + timedelta(seconds=secs)


def events(random, count):
    """Out of order but never late, with ties, NULLs, long gaps, and times on both sides of 1970."""
    rows, now = [], -30
    for id in range(count):
        now += random.choice([0, 0, 0.5, 0.5, 1, 1, 2, 13 * (random.random() < 0.2)])
        key, value = random.choice(["a", "b", "c", "", None]), random.choice([*range(-3, 6), None])
        rows.append((id, key, value, at(now - random.randrange(2 * LAG_SECS + 1) / 2)))
    return rows


def script(query, sink, folder=None):
    """A and B are streams, and D is a file. With a `folder`, all are files there."""
    places = {
        name: f"file://{folder}/{name}" if folder else _ENDLESS.format(name) for name in "ABO"
    }
    return f"""CREATE EXTERNAL TABLE A ({_TIMED}) LOCATION '{places["A"]}'
CREATE EXTERNAL TABLE B ({_TIMED}) LOCATION '{places["B"]}'
CREATE EXTERNAL TABLE D ({EVENTS}) LOCATION 'file://{folder or "/nowhere"}/D'
CREATE EXTERNAL TABLE O ({sink}) LOCATION '{places["O"] if "KEY" in sink or folder else "file:///nowhere/O"}'
INSERT INTO O {query}"""


def table(rows):
    return pa.Table.from_pylist(
        [dict(zip(_SCHEMA.names, row, strict=True)) for row in rows], _SCHEMA
    )


def batch_result(query, tables):
    with duckdb.connect(config={"threads": 1}) as database:
        for name, rows in tables.items():
            database.register(name, table(rows))
        plain = re.sub(r"TABLE\(\s*<(.*?)>\s*\)", r"(\1)", _WINDOW.sub(_plain_window, query))
        return Counter(database.execute(plain.replace("FLATTEN", "unnest")).fetchall())


def _plain_window(match):
    kind, source, key, time, spans = match.groups()
    secs = [int(each) for each in re.findall(r"'(-?\d+)'", spans)]
    if kind == "SESSION":
        near = f"x.{key} IS NOT DISTINCT FROM y.{key}" if key else "TRUE"
        gap = f"to_seconds({secs[0]})"
        edge = (
            f"(SELECT {{}}(x.{time}) FROM {source} x, (SELECT r.*) y WHERE {near} AND {{}} AND NOT "
            f"EXISTS (FROM {source} y WHERE {near} AND y.{time} != x.{time} AND {{}}))"
        )
        first = edge.format(
            "max",
            f"r.{time} BETWEEN x.{time} AND 'infinity'",
            f"y.{time} BETWEEN x.{time} - {gap} AND x.{time}",
        )
        last = edge.format(
            "min",
            f"x.{time} BETWEEN r.{time} AND 'infinity'",
            f"y.{time} BETWEEN x.{time} AND x.{time} + {gap}",
        )
        return f"<SELECT *, {first} AS window_start, {last} + {gap} AS window_end FROM {source} r>"
    slide, size, offset = [*secs[:1] * (kind == "TUMBLE"), *secs, 0][:3]
    start = f"TIMESTAMP '1970-01-01' + to_seconds(n * {slide} + {offset})"
    windows = (
        f"SELECT {start} AS window_start, window_start + to_seconds({size}) AS window_end, "
        "window_end - to_milliseconds(1) AS window_time FROM range(-99, 999) numbers(n)"
    )
    within = f"{time} BETWEEN window_start AND window_end AND {time} != window_end"
    return f"<FROM {source} JOIN ({windows}) ON {within}>"


class _Source(Spout):
    def __init__(self, outputs):
        self.outputs = outputs

    def next_tuple(self): ...


class _TimedSource(_Source):
    def next_tuple(self):
        self.emit_watermark(0)


class Streams(Harness):
    """Each call of `feed` is one batch, and ends with a checkpoint. The result is `rows()`."""

    def __init__(self, query, sink, tasks=2, config=None):
        empty = {name: [] for name in "ABD"}
        topology = compile_script(script(query, sink), {"topology.workers": tasks}, empty)
        declared = dict(topology.declarations)
        for id, each in declared.items():
            if isinstance(each.template, Spout):
                outputs = each.template.declare_outputs()
                source = _TimedSource if WATERMARK in outputs else _Source
                declared[id] = replace(each, template=source(outputs))
        super().__init__(Topology(declared, topology.config), config)
        self.ids = list(declared)
        self.operators = [id for id, each in declared.items() if type(each.template) is Operator]
        self._clocks = {name: Clocks("TS", LAG_SECS) for name in "AB" if name in declared}

    def feed(self, name, rows, crash=False):
        id = "lookup-D" if name == "D" else name
        if id not in self.ids:
            return
        (task,) = self._tasks(id, "spout")
        if clocks := self._clocks.get(name):
            marks = clocks.stamp(table(rows).to_batches()[0], None)[WATERMARK].to_pylist()
            rows = [(*row, mark) for row, mark in zip(rows, marks, strict=True)]
        task.component.queue.extend((list(row), None, None) for row in rows)
        self.crash() if crash else self._settle()
        if clocks:
            task.emit_watermark(clocks.watermark(None), None)
            self.advance_time(0.3)

    def close_all_windows(self):
        self.advance_watermark(inf)
        self.advance_time(0.1)

    def rows(self):
        return [tuple(row) for row in self.output("O")]
