"""Puts a script's sources, stateless steps and sinks into a topology."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from pystorm.sql.storm.select import Environment, Select
from pystorm.sql.storm.select_bolt import SelectBolt
from pystorm.sql.storm.tables import Table
from pystorm.topology.builder import Topology, TopologyBuilder
from pystorm.topology.components import DEFAULT_STREAM
from pystorm.topology.event_time import EventTime

DELETED = "$deleted"
"""The last field of upserts that can be withdrawn. It is true when the row's key has no value."""


class Rows(NamedTuple):
    """A component's Arrow batches, and the steps that have yet to be applied to them."""

    component: str
    tasks: int
    fields: tuple[str, ...]
    """After the pending steps."""
    pending: tuple[Select, ...] = ()
    stream: str = DEFAULT_STREAM
    schema: Any = None
    """Before them, for a bolt's `schema`: a test may put plain rows in the place of a source."""

    def then(self, select: Select) -> "Rows":
        return self._replace(fields=tuple(select.columns), pending=(*self.pending, select))


class Wiring:
    def __init__(self, environment: Environment, tasks: int) -> None:
        self.environment = environment
        self.tasks = tasks
        self.builder = TopologyBuilder()
        self._sources: dict[str, Rows] = {}
        self._names = Counter[str]()

    def name(self, stem: str) -> str:
        """An id for a component. The same script gives the same ones, so state finds its owner."""
        stem = re.sub(r"[^A-Za-z0-9_-]", "-", stem).lstrip("_-")[:80] or "table"
        while True:
            self._names[stem] += 1
            if self._names[stem] == 1:
                return stem
            stem = f"{stem}-{self._names[stem]}"

    def source(self, table: Table) -> Rows:
        """All its columns, by their declared names. One spout serves every statement."""
        if table.name not in self._sources:
            id, tasks = self.name(table.name), table.parallelism
            time = EventTime(*table.watermark, table.idle_secs) if table.watermark else None
            self.builder.set_spout(id, table.spout(), tasks, event_time=time)
            self._sources[table.name] = Rows(id, tasks, tuple(table.columns), schema=table.schema)
        return self._sources[table.name]

    def settle(self, rows: Rows, stem: str = "select") -> Rows:
        """Apply the pending steps, in the worker that has the rows."""
        if not rows.pending:
            return rows
        id, bolt = self.name(stem), SelectBolt(rows.pending, self.environment, rows.schema)
        inputs = self.builder.set_bolt(id, bolt, rows.tasks, colocate_with=rows.component)
        inputs.forward_grouping(rows.component, rows.stream)
        return Rows(id, rows.tasks, rows.fields)

    def sink(self, table: Table, branches: Sequence[Rows]) -> None:
        """Their fields are the table's columns, and perhaps `DELETED`."""
        settled = [self.settle(rows, f"select-{table.name}") for rows in branches]
        widest = max(settled, key=lambda rows: rows.tasks)
        inputs = self.builder.set_bolt(
            self.name(f"insert-{table.name}"),
            table.sink(),
            widest.tasks,
            colocate_with=widest.component,
        )
        for rows in settled:
            inputs.forward_grouping(rows.component, rows.stream)

    def topology(self, config: Mapping[str, Any]) -> Topology:
        return self.builder.create_topology(config)
