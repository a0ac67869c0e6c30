"""Runs a finite topology to its end on the real engine, and records what it did."""

import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from pystorm.local.cluster import LocalCluster
from pystorm.state.collection import Collection
from pystorm.state.dead_letters import DeadLetters
from pystorm.storage.urls import open_store
from pystorm.testing.recording import Recorder, Result
from pystorm.topology.builder import Topology, check_topology
from pystorm.topology.components import Spout
from pystorm.topology.context import Context
from pystorm.topology.errors import InvalidTopology, TopologyFailed, did_you_mean

_NAME = "test"


class _Inputs(Spout):
    """Emits given rows once, with their indexes as ids. Its tasks share them out."""

    def __init__(self, outputs: Any, rows: Sequence[Any]) -> None:
        self.outputs = outputs
        # Each task copies its template, and a function is not copied.
        self._rows: Callable[[], Sequence[Any]] = lambda: rows

    def initialize(self, conf: Mapping[str, Any], context: Context) -> None:
        self._first = self._next = context.task_index
        self._step = context.task_count
        streams = context["streams"]
        self._stream = streams[0] if len(streams) == 1 else None

    def next_tuple(self) -> None:
        if (index := self._next) >= len(self._rows()):
            self.finish()
        else:
            self._next += self._step
            self.emit(self._rows()[index], tup_id=index, stream=self._stream)

    def snapshot(self) -> dict[int, int]:
        return {self._first: self._next}

    def restore(self, positions: Mapping[int, int]) -> None:
        self._next = positions[self._first]

    def fail(self, tup_id: Any) -> None:
        """Defined so that nothing is replayed."""


def run(
    topology: Topology | type[Topology],
    inputs: Mapping[str, Iterable[Sequence[Any]]] | None = None,
    config: Mapping[str, Any] | None = None,
    raise_errors: bool = True,
    timeout: float | None = None,
) -> Result:
    """Run until all input is processed. `inputs` replaces spouts, by name, with lists of rows.

    With `raise_errors`, the first exception of any component is raised here.
    """
    topology = check_topology(topology)
    templates = {id: each.template for id, each in topology.declarations.items()}
    # No request will come, and a spout that waits for them would never finish.
    idle = {id: () for id, each in templates.items() if isinstance(each, Spout) and each.transient}
    topology = _with_inputs(topology, {**idle, **(inputs or {})})
    result = Result(topology.plan())
    failure = None
    with tempfile.TemporaryDirectory(prefix="pystorm-") as state:
        with LocalCluster(_observer=Recorder(result, raise_errors)) as cluster:
            cluster.submit(_NAME, topology, {**(config or {}), "storm.state.url": state})
            try:
                described = cluster.wait(_NAME, timeout)
            except TopologyFailed as error:
                failure, described = error, cluster.describe(_NAME)
        result.dead_letters = [
            letter for letter, _ in Collection([DeadLetters(open_store(state), _NAME)]).read_all()
        ]
    if raise_errors and result.errors:
        raise result.errors[0]
    if failure and (raise_errors or not result.errors):
        raise failure
    result.metrics = {id: each["metrics"] for id, each in described["components"].items()}
    for spout in inputs or ():
        result.acked[spout].sort()
        result.failed[spout].sort()
    return result


def _with_inputs(topology: Topology, inputs: Mapping[str, Iterable[Sequence[Any]]]) -> Topology:
    declarations = dict(topology.declarations)
    spouts = [id for id, each in declarations.items() if isinstance(each.template, Spout)]
    for id, rows in inputs.items():
        if id not in spouts:
            raise InvalidTopology(
                f"inputs names {id!r}, but the spouts are {spouts}.{did_you_mean(id, spouts)}"
            )
        stand_in = _Inputs(declarations[id].template.declare_outputs(), list(rows))
        stand_in.transient = declarations[id].template.transient
        declarations[id] = replace(declarations[id], template=stand_in)
    return Topology(declarations, topology.config)
