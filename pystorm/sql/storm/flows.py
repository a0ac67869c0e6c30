"""The rows of a step of a plan, and the ways to add components that they pass through."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import pyarrow as pa

from pystorm.sql import plan as p
from pystorm.sql.errors import SqlError
from pystorm.sql.explain import explain
from pystorm.sql.expr import TRUE, Column, Expr, quote_name, ref
from pystorm.sql.storm import select
from pystorm.sql.storm.buckets import BUCKET
from pystorm.sql.storm.clocks import WATERMARK
from pystorm.sql.storm.feeds import Feed, Once, Query
from pystorm.sql.storm.operator import BATCH_WAIT, Operator, Program
from pystorm.sql.storm.shelves import DUE
from pystorm.sql.storm.times import Times
from pystorm.sql.storm.wiring import Rows, Wiring
from pystorm.sql.types import SqlType
from pystorm.topology.builder import BoltInputs

DUE_SQL, BUCKET_SQL = quote_name(DUE), quote_name(BUCKET)


@dataclass(frozen=True)
class Flow:
    """Fields are named by the ids of columns. A branch may also have `WATERMARK`."""

    branches: tuple[Rows, ...]
    times: Times
    finite: bool

    def select(self, values: Mapping[str, Expr], where: Iterable[Expr] = ()) -> "Flow":
        columns = {name: _step(value) for name, value in values.items()}
        columns = columns or {"present": _step(TRUE)}
        conditions = list(map(_step, where))
        branches = (
            rows.then(select.Select(columns | _carried(rows), conditions)) for rows in self.branches
        )
        return replace(self, branches=tuple(branches))

    def renamed(self, old: Sequence[Column], new: Sequence[Column]) -> "Flow":
        pairs = list(zip(old, new, strict=True))
        times = {column: self.times[was] for was, column in pairs if was in self.times}
        return replace(self.select({column.id: ref(was) for was, column in pairs}), times=times)


class Input(NamedTuple):
    """What goes on one shelf of an operator."""

    flow: Flow
    keys: Sequence[str]
    combine: str | None = None
    shelf: int = 0


class Stages:
    """Components are named after the statement's sink, so other statements may come and go."""

    def __init__(self, wiring: Wiring, sink: str) -> None:
        self.wiring, self._sink = wiring, sink
        self._queries: dict[str, Query] = {}

    def name(self, kind: str) -> str:
        return self.wiring.name(f"{kind.replace(' ', '-')}-{self._sink}")

    def once(self) -> Flow:
        self.wiring.builder.set_spout(id := self.name("once"), Once())
        return Flow((Rows(id, 1, tuple(Once.outputs)),), {}, finite=True)

    def after(self, rows: Rows, kind: str, bolt: Any, **own: Any) -> tuple[Rows, BoltInputs]:
        """Add a bolt that runs the pending steps first, in the worker that has the rows."""
        if not rows.pending:
            rows = rows.then(select.Select({name: _field(name) for name in rows.fields}))
        id, made = self.name(kind), bolt(rows.pending, self.wiring.environment, rows.schema, **own)
        if isinstance(made, Query):
            self._queries[id] = made
        inputs = self.wiring.builder.set_bolt(id, made, rows.tasks, colocate_with=rows.component)
        inputs.forward_grouping(rows.component, rows.stream)
        return Rows(id, rows.tasks, tuple(made.outputs)), inputs

    def spread(self, flow: Flow, kind: str, sql: str, fields: Sequence[str]) -> Flow:
        """Through a query that may give several rows for one. `{carried}` ends its select list."""
        branches = []
        for rows in flow.branches:
            carried = _carried(rows)
            own = sql.replace("{carried}", "".join(f", {each.sql}" for each in carried.values()))
            branches.append(self.after(rows, kind, Query, sql=own, fields=[*fields, *carried])[0])
        return replace(flow, branches=tuple(branches))

    def operate(self, program: Program, inputs: Sequence[Input], times: Times) -> Flow:
        id = self.name(program.kind)
        tasks = self.wiring.tasks if any(each.keys for each in inputs) else 1
        subscriptions = self.wiring.builder.set_bolt(id, Operator(program), tasks)
        for flow, keys, combine, shelf in inputs:
            fields = program.shelves[shelf].schema.names[:-1]
            how = {"keys": keys, "shelf": shelf, "timed": program.timed, "combine": combine}
            for rows in flow.branches:
                # Its rows will wait in the operator anyway, so it may gather as long as a feed.
                if query := self._queries.get(rows.component):
                    query.batch_wait = BATCH_WAIT
                feed, _ = self.after(rows, f"to {program.kind}", Feed, fields=fields, **how)
                subscriptions.fields_grouping(feed.component, BUCKET)
        finite = all(each.flow.finite for each in inputs)
        return Flow((Rows(id, tasks, tuple(program.fields)),), times, finite)


def refusal(what: p.Plan | Expr, reason: str) -> SqlError:
    return what.at.error(reason) if what.at else SqlError(reason)


def headline(step: p.Plan) -> str:
    """The step in words, with the windows below it, whose bounds it may keep in its state."""
    steps = [step, *(each for each in step.walk() if isinstance(each, p.Windowed))]
    return " over ".join(explain(each).partition("\n")[0] for each in steps)


def shelf_schema(types: Mapping[str, SqlType]) -> pa.Schema:
    own = [(name, kind.arrow) for name, kind in types.items()]
    return pa.schema([*own, (DUE, pa.int64()), (BUCKET, pa.uint8())])


def same(columns: Iterable[Column]) -> dict[str, Expr]:
    return {column.id: ref(column) for column in columns}


def project(source: p.Plan, values: Mapping[Column, Expr]) -> p.Project:
    return p.Project(source, tuple(values.values()), tuple(values))


def listed(*items: str) -> str:
    return ", ".join(items)


def _carried(rows: Rows) -> dict[str, select.Expr]:
    return {WATERMARK: _field(WATERMARK)} if WATERMARK in rows.fields else {}


def _field(name: str) -> select.Expr:
    return select.Expr(quote_name(name), name)


def _step(value: Expr) -> select.Expr:
    return _field(value.value.id) if value.op == "column" else select.Expr(value.sql, str(value))
