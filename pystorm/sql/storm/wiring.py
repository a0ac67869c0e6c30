"""Puts a script's sources, stateless steps and sinks into a topology."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import pyarrow as pa

from pystorm.connectors.sizing import ArrowSpout
from pystorm.sql.errors import SqlError
from pystorm.sql.storm.clocks import WATERMARK
from pystorm.sql.storm.locations import DELETED as DELETED
from pystorm.sql.storm.locations import Files
from pystorm.sql.storm.select import Environment, Select
from pystorm.sql.storm.select_bolt import Relay, SelectBolt
from pystorm.sql.storm.tables import Table
from pystorm.topology.builder import Topology, TopologyBuilder
from pystorm.topology.components import DEFAULT_STREAM, Bolt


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
    def __init__(
        self,
        environment: Environment,
        tasks: int,
        idle_secs: float,
        inputs: Mapping[str, Iterable[Any]] | None,
    ) -> None:
        """With a test's `inputs`, those tables read them, and sinks only emit their rows."""
        self.environment = environment
        self.tasks, self._idle_secs = tasks, idle_secs
        self.builder = TopologyBuilder()
        self.sinks: dict[Table, tuple[str, Bolt, list[Rows]]] = {}
        self._inputs = None if inputs is None else {k: list(rows) for k, rows in inputs.items()}
        self.sources: dict[tuple[Table, bool], Rows] = {}
        self._spouts: list[ArrowSpout] = []
        self._names = Counter[str]()

    def name(self, stem: str) -> str:
        """An id for a component. The same script gives the same ones, so state finds its owner."""
        stem = re.sub(r"[^A-Za-z0-9_-]", "-", stem).lstrip("_-")[:80] or "table"
        while True:
            self._names[stem] += 1
            if self._names[stem] == 1:
                return stem
            stem = f"{stem}-{self._names[stem]}"

    def source(self, table: Table, lookup: bool = False) -> Rows:
        """All its columns, by their declared names. One spout serves every statement, but for
        another with no watermark for those that `lookup` rows in it."""
        if (table, lookup) not in self.sources:
            given = (self._inputs or {}).get(table.name)
            if self._inputs is not None and given is None and not isinstance(table.location, Files):
                raise SqlError(f"inputs has no rows for {table.name}, which the script reads.")
            id = self.name(f"lookup-{table.name}" if lookup else table.name)
            tasks = table.parallelism if given is None else 1
            watermark, schema = None if lookup else table.watermark, table.schema
            self._spouts.append(spout := table.spout(watermark, given))
            spout.resumes = not lookup
            self.builder.set_spout(id, spout, tasks)
            schema = schema.append(pa.field(WATERMARK, pa.int64())) if watermark else schema
            self.sources[table, lookup] = Rows(id, tasks, tuple(schema.names), schema=schema)
        return self.sources[table, lookup]

    def settle(self, rows: Rows, stem: str = "select") -> Rows:
        """Apply the pending steps, in the worker that has the rows."""
        if not rows.pending:
            return rows
        id, bolt = self.name(stem), SelectBolt(rows.pending, self.environment, rows.schema)
        inputs = self.builder.set_bolt(id, bolt, rows.tasks, colocate_with=rows.component)
        inputs.forward_grouping(rows.component, rows.stream)
        return Rows(id, rows.tasks, rows.fields)

    def sink(self, table: Table, rows: Rows) -> None:
        """Their fields are the table's columns, and perhaps `DELETED`."""
        if table not in self.sinks:
            self.sinks[table] = self.name(f"insert-{table.name}"), table.sink(), []
        self.sinks[table][2].append(self.settle(rows, f"select-{table.name}"))

    def topology(self, config: Mapping[str, Any]) -> Topology:
        """It can be asked for once."""
        for spout in self._spouts:
            spout.partition_idle_secs = self._idle_secs
            spout.cheap_rows = not self.environment.functions
        for table, (id, bolt, branches) in self.sinks.items():
            if self._inputs is not None:
                id, bolt = self.name(table.name), Relay(list(table.columns))
            widest = max(branches, key=lambda rows: rows.tasks)
            inputs = self.builder.set_bolt(id, bolt, widest.tasks, colocate_with=widest.component)
            for rows in branches:
                inputs.forward_grouping(rows.component, rows.stream)
        return self.builder.create_topology(config)
