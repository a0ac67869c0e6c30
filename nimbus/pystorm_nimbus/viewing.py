"""What the UI asks of Nimbus, on a cluster and in local mode alike."""

import re
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice
from typing import Any, TypeVar

from pystorm.cluster.inspection import MAX_SECS, MAX_TUPLES, Inspection, Look
from pystorm.cluster.records import (
    NimbusRecord,
    Placement,
    SupervisorRecord,
    TopologyRecord,
    own_version,
)
from pystorm.cluster.store import Unavailable
from pystorm.cluster.tables import LEADER
from pystorm.cluster.views import (
    ClusterView,
    ComponentDetail,
    Figures,
    HostLogs,
    Letter,
    Letters,
    LogFile,
    LogPage,
    LogSearch,
    NimbusView,
    Point,
    Profile,
    SampledTuple,
    SupervisorView,
    TopologyView,
    WorkerView,
)
from pystorm.state.collection import Collection, HostOf, RemoteShelf
from pystorm.state.dead_letters import FileName, Shelf
from pystorm.topology.errors import NotAlive, PystormError
from pystorm.topology.settings import hide_secrets, with_defaults
from pystorm_nimbus.monitor import Monitor, check_component
from pystorm_nimbus.operations import Operations

T = TypeVar("T")
R = TypeVar("R")

_ASKED_AT_ONCE = 32
_MAX_LETTERS = 1000
_LOG_METHODS: dict[str, Any] = {
    "log_page": LogPage,
    "search_log": LogSearch,
    "log_bytes": tuple[bytes, int, int],
}


class Viewing(Operations):
    monitor: Monitor
    _config: Mapping[str, Any]

    def view_cluster(self) -> ClusterView:
        topologies, workers = self.monitor.overview()
        with self._leading() as master:
            tables = master.tables
            leader, nimbuses = tables.leader.get(LEADER), tables.nimbuses.all().values()
            supervisors = tables.supervisors.all().values()
        by_supervisor: dict[str, list[WorkerView]] = {}
        for worker in sorted(workers, key=lambda each: each.port):
            by_supervisor.setdefault(worker.supervisor, []).append(worker)
        return ClusterView(
            own_version(),
            [
                NimbusView(host, int(port), each == leader, each.version, _age(each), each.address)
                for each in nimbuses
                for host, _, port in [each.address.rpartition(":")]
            ],
            [
                SupervisorView(
                    id=each.id,
                    host=each.host,
                    version=each.version,
                    python=each.python,
                    uptime_secs=_age(each),
                    slots=len(each.ports),
                    memory_mb=each.memory_mb,
                    cpu_percent=each.cpu_percent,
                    workers=by_supervisor.get(each.id, []),
                )
                for each in sorted(supervisors, key=lambda each: (each.host, each.id))
            ],
            topologies,
        )

    def view_configuration(self) -> dict[str, Any]:
        return hide_secrets(with_defaults(self._config))

    def view_topology(self, name: str, window: int | None) -> TopologyView:
        return self.monitor.topology(name, window)

    def view_component(self, name: str, component: str, window: int | None) -> ComponentDetail:
        return self.monitor.component(name, component, window)

    def view_history(self, name: str, component: str | None) -> list[Point]:
        return self.monitor.history(name, component)

    def view_figures(self) -> list[Figures]:
        return self.monitor.figures()

    def known_ids(self) -> list[str]:
        with self._leading() as master:
            records, histories = master.tables.topologies.all(), master.tables.history.all()
        past = {
            id
            for name, history in histories.items()
            for event in history.events
            for id in re.findall(rf"{re.escape(name)}-\d+-\d{{10}}", event.detail)
        }
        return sorted(past | {each.id for each in records.values()})

    def list_logs(self, host: str | None) -> list[HostLogs]:
        def look(id: str) -> HostLogs:
            daemon = daemons[id]
            name = daemon.host if isinstance(daemon, SupervisorRecord) else f"Nimbus at {id}"
            try:
                return HostLogs(id, name, self._ask(daemon, "log_files", list[LogFile]))
            except Unavailable as error:
                return HostLogs(id, name, [], str(error))

        return _at_once(look, daemons := self._daemons(host))

    def ask_host(self, host: str, method: str, arguments: dict[str, Any]) -> Any:
        return self._ask(self._daemons(host)[host], method, _LOG_METHODS[method], **arguments)

    def dead_letters(self, name: str, skip: int, limit: int) -> Letters:
        if skip < 0 or not 0 < limit <= _MAX_LETTERS:
            raise PystormError(f"Ask for 1 to {_MAX_LETTERS} dead letters, from number 0 or later.")
        found, _, problems = self._letters(name)
        letters = [
            Letter(
                *(each.time, each.component, each.source, each.stream, each.shown),
                *(each.error, each.traceback, each.attempts, queued),
            )
            for each, queued in islice(found.read_all(skip), limit)
        ]
        return Letters(found.count(), letters, problems)

    def replay_dead_letters(self, name: str) -> int:
        found, host_of, problems = self._letters(name)
        return _unless(problems, found.request_replay(host_of), "will be replayed")

    def replaying_supervisor(self, name: str, file: str) -> str:
        """For the command, which also has letters of its own machine and so moves them itself."""
        if (parsed := FileName.parse(file)) is None:
            raise PystormError(f"{file!r} is not the name of a file of dead letters.")
        return _replaying_supervisor(*self._places(name), parsed)

    def purge_dead_letters(self, name: str) -> int:
        found, _, problems = self._letters(name)
        return _unless(problems, found.purge(), "were deleted")

    def sample(self, name: str, component: str, secs: float, limit: int) -> list[SampledTuple]:
        if not 0 < limit <= MAX_TUPLES:
            raise PystormError(f"A sample has 1 to {MAX_TUPLES} tuples.")
        record, places = self._places(name)
        check_component(record, component)
        plan, streams = record.plan, dict[str, list[str]]()
        if plan.subscribers(component) or plan.components[component].is_spout:
            streams[component] = list(plan.components[component].streams)
        else:
            for edge in plan.components[component].inputs:
                streams.setdefault(edge.source, []).append(edge.stream)
        wanted: dict[Placement, dict[int, list[str]]] = {}
        for task, place in places.items():
            if (id := plan.owners[task].id) in streams:
                wanted.setdefault(place, {})[task] = streams[id]
        problems = []

        def look(place: Placement) -> list[SampledTuple]:
            asked = Inspection(Look.SAMPLE, wanted[place], secs, limit)
            try:
                return self._inspect(place, asked, list[SampledTuple])
            except Unavailable as error:
                problems.append(error)
                return []

        found = [each for part in _at_once(look, wanted) for each in part]
        if problems and not found:
            raise problems[0]
        return sorted(found, key=lambda each: each.at)[:limit]

    def stack(self, name: str, task: int) -> str:
        return self._inspect(self._place(name, task), Inspection(Look.STACK, {task: []}), str)

    def profile(self, name: str, task: int, secs: float) -> Profile:
        asked = Inspection(Look.PROFILE, {task: []}, secs)
        return self._inspect(self._place(name, task), asked, Profile)

    def _inspect(self, place: Placement, asked: Inspection, result: type[T]) -> T:
        if not 0 <= asked.secs <= MAX_SECS:
            raise PystormError(f"A sample or a profile takes from 0 to {MAX_SECS} seconds.")
        if (supervisor := self._daemons(None).get(place.slot.supervisor)) is None:
            raise Unavailable(f"The supervisor on {place.host} has left the cluster.")
        return self._ask(supervisor, "inspect", result, port=place.slot.port, asked=asked)  # type: ignore[no-any-return]

    def _places(self, name: str) -> tuple[TopologyRecord, dict[int, Placement]]:
        with self._leading() as master:
            record, assignment = master.find(name), master.tables.assignments.get(name)
        return record, {
            task: place
            for place in (assignment.workers if assignment else ())
            for first, last in place.executors
            for task in range(first, last + 1)
        }

    def _place(self, name: str, task: int) -> Placement:
        if (place := self._places(name)[1].get(task)) is None:
            raise NotAlive(f"No task {task} of {name!r} is running.")
        return place

    def _daemons(self, only: str | None) -> dict[str, SupervisorRecord | NimbusRecord]:
        with self._leading() as master:
            found = master.tables.supervisors.all() | master.tables.nimbuses.all()
        if only is not None and only not in found:
            raise NotAlive(f"No supervisor or Nimbus of this cluster is known as {only!r}.")
        return {id: each for id, each in found.items() if only in (None, id)}

    def _letters(self, name: str) -> tuple[Collection, HostOf, list[str]]:
        record, places = self._places(name)
        state_url, _, supervisors = self._whereabouts(name, None)
        problems: list[str] = []

        def reach(supervisor: SupervisorRecord) -> RemoteShelf | None:
            shelf = RemoteShelf(partial(self._ask, supervisor, result=Any), name, state_url)
            try:
                shelf.files()
            except Unavailable as error:
                problems.append(f"On {supervisor.host}: {error}")
                return None
            return shelf

        reached = zip(supervisors, _at_once(reach, supervisors), strict=True)
        shelves = {supervisor.id: shelf for supervisor, shelf in reached if shelf}

        def host_of(file: FileName) -> Shelf | None:
            return shelves.get(_replaying_supervisor(record, places, file))

        return Collection(list(shelves.values())), host_of, problems


def _replaying_supervisor(
    record: TopologyRecord, places: Mapping[int, Placement], file: FileName
) -> str:
    """The id of the one that runs the task for these letters; empty if none does."""
    for id, component in record.plan.components.items():
        task = component.first_task + file.task_index % component.task_count
        if file.is_for(id) and task in places:
            return places[task].slot.supervisor
    return ""


def _age(daemon: SupervisorRecord | NimbusRecord) -> int:
    return max(int(time.time() - daemon.started_at), 0)


def _at_once(work: Callable[[T], R], items: Iterable[T]) -> list[R]:
    with ThreadPoolExecutor(_ASKED_AT_ONCE) as pool:
        return list(pool.map(work, items))


def _unless(problems: list[str], count: int, fate: str) -> int:
    if problems:
        raise Unavailable("\n".join([*problems, f"Only the other hosts' {count} {fate}."]))
    return count
