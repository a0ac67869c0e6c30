"""Turns a graph of operations into components.

Stateless steps that follow each other become one bolt, together with whatever prepares their items
for the next shuffle. Task n of that bolt takes the items of task n before it, in the same worker,
so items keep their order and cross to another process only when they have to.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from pystorm.drpc import DRPCSpout, ReturnResults
from pystorm.streams import outlets
from pystorm.streams.checks import check
from pystorm.streams.folds import ANSWERS, QUERIES, CellBolt, FoldedWindows, TableBolt
from pystorm.streams.fused import CombiningBolt, FusedBolt
from pystorm.streams.graph import FUSIBLE, Graph, Node
from pystorm.streams.items import ROUTED, VALUE, Fields
from pystorm.streams.joins import SIDES, IntervalJoin
from pystorm.streams.names import Names
from pystorm.streams.requests import ASKED, RESULTS, UNASKED, Operation, RequestStage
from pystorm.streams.sessions import SessionBolt
from pystorm.streams.single_steps import ArrowStep, AsyncStep
from pystorm.topology.builder import BoltInputs, TopologyBuilder
from pystorm.topology.components import DEFAULT_STREAM, Bolt
from pystorm.topology.errors import InvalidTopology
from pystorm.topology.retry import Retry
from pystorm.windows.kinds import CountWindow, Session, Sliding, goes_by_event_time

_CHANGELOG_SECS = 0.05
_ONLY_WIRING = "merge", "arm", "repartition", "state_query", "updates", "final"
"""These get a component of their own only if they are given a name or a parallelism."""


class Port(NamedTuple):
    """A component's stream, and how the next one is to take it."""

    component: str
    tasks: int
    fields: Fields
    stream: str = DEFAULT_STREAM
    grouping: str | None = None
    """On the first field, if it is "fields". None keeps the order, if it can."""


class Compiler:
    def __init__(
        self, graph: Graph, replies: Mapping[str, Sequence[Operation]], tasks: int, retry: Retry
    ) -> None:
        self._nodes = [node for node in graph.nodes if node.kind != "key_by"]
        self._replies, self._tasks, self._retry = replies, tasks, retry
        self._queried = {each.table for operations in replies.values() for each in operations}
        self._builder = TopologyBuilder()
        self._ports: dict[Node, list[Port]] = {}
        self._tables: dict[Node, tuple[TableBolt, BoltInputs, Port]] = {}
        self._names = Names(self._nodes)

    def compile(self) -> TopologyBuilder:
        for node in self._nodes:
            check(node)
        for node in self._nodes:
            if not node.consumers:
                self._ports_of(node)
        for function, operations in self._replies.items():
            self._serve(function, operations)
        for id, likeness in self._names.likenesses.items():
            self._builder._set_likeness(id, likeness)
        return self._builder

    def _ports_of(self, node: Node) -> list[Port]:
        if node not in self._ports:
            make = self._fusible if node.kind in FUSIBLE else getattr(self, f"_{node.kind}")
            made = make(node)
            ports = made if isinstance(made, list) else [made]
            deals = node.kind == "repartition"
            if node.kind in _ONLY_WIRING and (node.name or (node.parallelism and not deals)):
                ports = [self._relay(ports, node, node.parallelism, node.name)]
            self._ports[node] = ports
        return self._ports[node]

    def _source(self, node: Node) -> Port:
        spout, id = node.options["spout"], self._names.lasting[node]
        in_order = any(_needs_order(each) and node in each.upstream() for each in self._nodes)
        tasks = node.parallelism or (self._tasks if spout.partitioned and not in_order else 1)
        self._builder.set_spout(id, spout, tasks, event_time=node.options["event_time"])
        return Port(id, tasks, node.fields, node.options["stream"])

    def _fusible(self, node: Node) -> Port:
        step = replace(node.step, label="emit")
        ends = node.kind in ("peek", "print") and not node.consumers and not node.name
        outlet = outlets.Outlet(step) if ends else outlets.AsFields(step, node.fields)
        return self._fuse(node, outlet, own=True)

    def _project(self, node: Node) -> Port:
        return self._fuse(
            node.inputs[0], outlets.AsFields(node.step, node.fields, known=False), node
        )

    def _branch(self, node: Node) -> Port:
        outlet = outlets.Branches(node.step, node.options["count"], node.fields)
        return self._fuse(node.inputs[0], outlet, node)._replace(fields=node.fields)

    def _arm(self, node: Node) -> Port:
        [port] = self._ports_of(node.inputs[0])
        return port._replace(stream=outlets.branch_stream(node.options["number"]))

    def _merge(self, node: Node) -> list[Port]:
        ports: list[Port] = []
        for each in node.inputs:
            for port in self._ports_of(each):
                # A bolt subscribes to a stream only once.
                twice = any(port[::3] == other[::3] for other in ports)
                ports.append(self._relay([port], each) if twice else port)
        return ports

    def _repartition(self, node: Node) -> list[Port]:
        grouping, source = node.options["grouping"], node.inputs[0]
        if grouping == "fields":
            ports = [self._fuse(source, outlets.Keyed(node.step, ROUTED))]
        else:
            ports = self._ports_of(source)
        tasks = 1 if grouping == "global" else node.parallelism or self._tasks
        return [port._replace(grouping=grouping, tasks=tasks) for port in ports]

    def _map_async(self, node: Node) -> Port:
        return self._single(node, AsyncStep(node.step, *node.options["limits"]))

    def _map_arrow(self, node: Node) -> Port:
        return self._single(node, ArrowStep(node.step, node.options["named"], _windows_after(node)))

    def _table(self, node: Node) -> Port:
        aggregation, keyed = node.options["aggregation"], node.fields != VALUE
        kinds = {each.kind for each in node.consumers} | (
            {"query"} if node in self._queried else set()
        )
        if aggregation.merge:
            outlet: outlets.Outlet = outlets.Combined(node.step, aggregation)
        else:
            outlet = outlets.Keyed(node.step, of=aggregation.of)
        delay = None if kinds == {"final"} else _CHANGELOG_SECS
        port = self._fuse(node.inputs[0], outlet, gather_secs=delay)
        bolt = TableBolt(node.step, aggregation, keyed)
        if "updates" in kinds or not kinds:
            bolt.updates_on = bolt.add_stream("updates")
        if "final" in kinds:
            bolt.final_on = bolt.add_stream("final")
        made, inputs = self._stateful(node, bolt, [port], keyed)
        self._tables[node] = bolt, inputs, made
        return made

    def _updates(self, node: Node) -> Port:
        bolt, _, port = self._table_of(node.inputs[0])
        return port._replace(stream=getattr(bolt, f"{node.kind}_on"))

    _final = _updates

    def _state_query(self, node: Node) -> Port:
        bolt, inputs, table = self._table_of(node.inputs[1])
        stream = bolt.add_stream(f"answers-{len(bolt.outputs)}", ANSWERS)
        asker = self._fuse(node.inputs[0], outlets.Keyed(node.step, QUERIES, between=[stream]))
        inputs.fields_grouping(asker.component, "key")
        return table._replace(stream=stream, fields=ANSWERS)

    def _window(self, node: Node) -> Port:
        aggregation, window = node.options["aggregation"], node.options["window"]
        bolt: Bolt
        if aggregation.merge and isinstance(window, Sliding) and not window.processing_time:
            outlet: outlets.Outlet = outlets.CombinedByWindow(node.step, aggregation, window)
            bolt = CellBolt(node.step, aggregation, window)
        else:
            kind = outlets.KeyedOnTime if goes_by_event_time(window) else outlets.Keyed
            outlet = kind(node.step, of=aggregation.of)
            if aggregation.merge and isinstance(window, Session) and not window.processing_time:
                bolt = SessionBolt(node.step, aggregation, window)
            else:
                bolt = FoldedWindows(node.step, aggregation, window)
        keyed = node.step.function is not outlets.no_key
        return self._stateful(node, bolt, [self._fuse(node.inputs[0], outlet)], keyed)[0]

    def _join(self, node: Node) -> Port:
        sides = zip(node.inputs, node.options["keys"], strict=True)
        ports = [
            self._fuse(source, outlets.Keyed(key, SIDES, between=[side]))
            for side, (source, key) in enumerate(sides)
        ]
        return self._stateful(node, IntervalJoin(*node.options["rule"]), ports, True)[0]

    def _to(self, node: Node) -> Port:
        bolt, key, source = node.options["bolt"], node.options["key"], node.inputs[0]
        if key:
            ports = [self._fuse(source, outlets.Keyed(key))._replace(grouping="fields")]
            tasks = self._tasks
        else:
            ports = self._ports_of(source)
            if any(port.fields != source.fields for port in ports):
                # With as many tasks as the bolt, it passes a repartition on as it was dealt.
                ports = [self._relay(ports, source, node.parallelism)]
            dealt = bolt.partitioned or source.kind == "repartition"
            tasks = max(port.tasks for port in ports) if dealt else 1
        return self._add(
            self._names.lasting[node], bolt, ports, node.parallelism or tasks, node.fields
        )[0]

    def _serve(self, function: str, operations: Sequence[Operation]) -> None:
        spout = self._names.new(f"drpc-{function}")
        self._builder.set_spout(spout, DRPCSpout(function))
        results = self._builder.set_bolt(
            self._names.new(f"{spout}-reply"), ReturnResults(), colocate_with=spout
        )
        ports, waiting = [Port(spout, 1, ())], []
        for operation in [*operations, None]:
            if operation and not operation.table:
                waiting.append(operation)
                continue
            stream = ""
            if operation and operation.table:
                table, inputs, port = self._table_of(operation.table)
                stream = table.add_stream(f"answers-{len(table.outputs)}", ANSWERS)
            id = self._names.new(f"{spout}-stage")
            self._add(id, RequestStage(waiting, operation and operation.step, stream), ports, 1, ())
            results.shuffle_grouping(id, RESULTS)
            if operation:
                inputs.fields_grouping(id, "key", stream=ASKED)
                ports, waiting = [Port(id, 1, (), UNASKED), port._replace(stream=stream)], []

    def _table_of(self, node: Node) -> tuple[TableBolt, BoltInputs, Port]:
        if node not in self._nodes:
            raise InvalidTopology("state_query names a table of another StreamBuilder.")
        self._ports_of(node)
        return self._tables[node]

    def _fuse(
        self,
        node: Node,
        outlet: outlets.Outlet,
        of: Node | None = None,
        own: bool = False,
        gather_secs: float | None = None,
    ) -> Port:
        """A bolt that gives `node`'s items to the outlet. Steps that nothing else needs run in it,
        and with `own`, `node` does in any case. The outlet may be the work `of` a further node."""
        run: list[Node] = []
        while node.kind in FUSIBLE and (len(node.consumers) == 1 or (own and not run)):
            run.insert(0, node)
            node = node.inputs[0]
        steps = [replace(each.step) for each in run]
        outlet.step = replace(outlet.step)
        seen = Counter[str]()
        for step in (*steps, outlet.step):
            seen[step.label] += 1
            step.label += f" {seen[step.label]}" * (seen[step.label] > 1)
        combines = isinstance(outlet, outlets.Combined)
        bolt = (CombiningBolt if combines else FusedBolt)(steps, outlet)
        bolt.gather_secs, bolt.retry = gather_secs, self._retry
        members = [*run, of][::-1] if of else run[::-1]
        name = next((each.name for each in members if each.name), None)
        id = name or self._names.new(members[0].kind if members else "key_by")
        tasks = next((each.parallelism for each in members if each.parallelism), None)
        fields = tuple(each for each in outlet.outputs if isinstance(each, str))
        return self._add(id, bolt, self._ports_of(node), tasks, fields)[0]

    def _relay(
        self, ports: list[Port], node: Node, tasks: int | None = None, name: str | None = None
    ) -> Port:
        bolt = FusedBolt([], outlets.AsFields(node.step, node.fields))
        return self._add(name or self._names.new("relay"), bolt, ports, tasks, node.fields)[0]

    def _single(self, node: Node, bolt: Bolt) -> Port:
        id, bolt.retry = node.name or self._names.new(node.kind), self._retry
        return self._add(id, bolt, self._ports_of(node.inputs[0]), node.parallelism, node.fields)[0]

    def _stateful(
        self, node: Node, bolt: Bolt, ports: list[Port], keyed: bool
    ) -> tuple[Port, BoltInputs]:
        bolt.retry = self._retry
        tasks = (node.parallelism or self._tasks) if keyed else 1
        by_key = [port._replace(grouping="fields") for port in ports]
        return self._add(self._names.lasting[node], bolt, by_key, tasks, node.fields)

    def _add(
        self, id: str, bolt: Bolt, ports: list[Port], tasks: int | None, fields: Fields
    ) -> tuple[Port, BoltInputs]:
        widest = max(ports, key=lambda port: port.tasks)
        tasks = tasks or widest.tasks
        beside = widest.component if widest.grouping is None and tasks <= widest.tasks else None
        inputs = self._builder.set_bolt(id, bolt, tasks, colocate_with=beside)
        for port in ports:
            if port.grouping == "fields":
                inputs.fields_grouping(port.component, port.fields[0], stream=port.stream)
            else:
                usual = "forward" if tasks <= widest.tasks else "shuffle"
                getattr(inputs, f"{port.grouping or usual}_grouping")(port.component, port.stream)
        return Port(id, tasks, fields), inputs


def _needs_order(node: Node) -> bool:
    aggregation: Any = node.options.get("aggregation")
    counts = isinstance(node.options.get("window"), CountWindow)
    return aggregation is not None and (not aggregation.merge or counts)


def _windows_after(node: Node) -> list[Sliding] | None:
    """Those that will look at its items' event times; or None if anything may need them exactly."""
    windows: list[Sliding] = []
    for each in node.consumers:
        window = each.options.get("window")
        if (
            each.kind == "window"
            and isinstance(window, Sliding)
            and each.options["aggregation"].merge
        ):
            windows += [] if window.processing_time else [window]
        elif each.kind in ("window", "join", "to"):
            return None
        elif each.kind != "table":
            if (later := _windows_after(each)) is None:
                return None
            windows += later
    return windows
