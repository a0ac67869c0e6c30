"""Runs a finite topology to its end on the real engine, and records what it did."""

import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pystorm.local.cluster import LocalCluster
from pystorm.state.collection import Collection
from pystorm.state.dead_letters import DeadLetter, DeadLetters
from pystorm.topology.builder import Topology, check_topology
from pystorm.topology.components import DEFAULT_STREAM, Spout
from pystorm.topology.context import Context
from pystorm.topology.errors import InvalidTopology, TopologyFailed, did_you_mean
from pystorm.topology.plan import Plan

_NAME = "test"


class Result:
    """`result["bolt"]` and `result["bolt", "stream"]` list the values that were emitted."""

    def __init__(self, plan: Plan) -> None:
        components = plan.components.values()
        self._rows: dict[tuple[str, str], list[Any]] = {
            (component.id, stream): [] for component in components for stream in component.streams
        }
        self.acked: dict[str, list[Any]] = {each.id: [] for each in components if each.is_spout}
        self.failed: dict[str, list[Any]] = {id: [] for id in self.acked}
        self.errors: list[BaseException] = []
        self.dead_letters: list[DeadLetter] = []
        self.metrics: dict[str, dict[str, Any]] = {}

    def __getitem__(self, key: str | tuple[str, str]) -> list[Any]:
        stream = (key, DEFAULT_STREAM) if isinstance(key, str) else key
        if stream not in self._rows:
            raise KeyError(f"{stream} is not a declared stream. These are: {list(self._rows)}")
        return self._rows[stream]


class _Recorder:
    def __init__(self, result: Result, stops_at_error: bool) -> None:
        self._result = result
        self.stops_at_error = stops_at_error

    def emitted(self, component: str, stream: str, rows: Iterable[Any]) -> None:
        self._result[component, stream].extend(rows)

    def decided(self, spout: str, tup_ids: Iterable[Any], acked: bool) -> None:
        (self._result.acked if acked else self._result.failed)[spout].extend(tup_ids)

    def raised(self, component: str, error: BaseException) -> None:
        error.add_note(f"Raised in component {component!r}.")
        self._result.errors.append(error)


class _Inputs(Spout):
    """Emits given rows once, with their indexes as ids. Its tasks share them out."""

    def __init__(self, outputs: Any, rows: Sequence[Any]) -> None:
        self.outputs = outputs
        # Each task copies its template, and a function is not copied.
        self._rows: Callable[[], Sequence[Any]] = lambda: rows

    def initialize(self, conf: Mapping[str, Any], context: Context) -> None:
        self._indexes = iter(range(context.task_index, len(self._rows()), context.task_count))
        streams = context["streams"]
        self._stream = streams[0] if len(streams) == 1 else None

    def next_tuple(self) -> None:
        if (index := next(self._indexes, None)) is None:
            self.finish()
        else:
            self.emit(self._rows()[index], tup_id=index, stream=self._stream)

    def fail(self, tup_id: Any) -> None:
        """Defined so that nothing is replayed."""


def run(
    topology: Topology,
    inputs: Mapping[str, Iterable[Sequence[Any]]] | None = None,
    config: Mapping[str, Any] | None = None,
    raise_errors: bool = True,
    timeout: float | None = None,
) -> Result:
    """Run until all input is processed. `inputs` replaces spouts, by name, with lists of rows.

    With `raise_errors`, the first exception of any component is raised here.
    """
    topology = _with_inputs(check_topology(topology), inputs or {})
    result = Result(topology.plan())
    failure = None
    with tempfile.TemporaryDirectory(prefix="pystorm-") as state:
        with LocalCluster(_observer=_Recorder(result, raise_errors)) as cluster:
            cluster.submit(_NAME, topology, {**(config or {}), "storm.state.url": state})
            try:
                described = cluster.wait(_NAME, timeout)
            except TopologyFailed as error:
                failure, described = error, cluster.describe(_NAME)
        result.dead_letters = [
            letter for letter, _ in Collection([DeadLetters(Path(state), _NAME)]).read_all()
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
        stand_in = _Inputs(declarations[id].template.outputs, list(rows))
        declarations[id] = replace(declarations[id], template=stand_in)
    return Topology(declarations, topology.config)
