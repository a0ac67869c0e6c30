"""Everything that pages, the REST API and /metrics read and do."""

import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from pystorm.cluster.control import Control
from pystorm.cluster.store import Unavailable
from pystorm.cluster.views import (
    WINDOWS,
    ClusterView,
    ComponentDetail,
    Figures,
    HostLogs,
    Letters,
    LogPage,
    LogSearch,
    Point,
    Profile,
    SampledTuple,
    TopologyView,
)
from pystorm.topology.errors import PystormError

T = TypeVar("T")

PAGE_BYTES = 51_200
_READINGS_KEPT = 256
_READ_SECS = 5.0
_SLOW_SECS = 60.0


@dataclass(frozen=True)
class Reading(Generic[T]):
    value: T
    at: float
    """When Nimbus gave it."""
    problem: str | None = None
    """Why Nimbus gives no newer one. If this is set, the whole value is old."""


class Source:
    """Works on a `Client` or a `LocalCluster`. Methods block, and any thread may call them.

    They raise `NotAlive` for a topology, component, task, host or file that does not exist,
    `Unavailable` if Nimbus, a host or a worker does not answer, and `PystormError` for a bad
    request. Those that return a `Reading` give their last one instead while Nimbus is away.

    `name` is a topology's name, and `window` one of `WINDOWS`.
    """

    def __init__(self, control: Control) -> None:
        self._control = control
        self._readings: dict[object, Reading[Any]] = {}
        self._lock = threading.Lock()

    def cluster(self) -> Reading[ClusterView]:
        """Nimbus instances, supervisors with their workers, and topologies."""
        return self._read("view_cluster", ClusterView)

    def configuration(self) -> Reading[dict[str, Any]]:
        """Nimbus's, with defaults filled in and secrets hidden."""
        return self._read("view_configuration", dict[str, Any])

    def topology(self, name: str, window: int | None = None) -> Reading[TopologyView]:
        return self._read("view_topology", TopologyView, name=name, window=_checked(window))

    def component(
        self, name: str, component: str, window: int | None = None
    ) -> Reading[ComponentDetail]:
        wanted = {"name": name, "component": component, "window": _checked(window)}
        return self._read("view_component", ComponentDetail, **wanted)

    def history(self, name: str, component: str | None = None) -> Reading[list[Point]]:
        """The last hour, oldest first. There are no points for times when nothing reported."""
        return self._read("view_history", list[Point], name=name, component=component)

    def figures(self) -> Reading[list[Figures]]:
        """Of all topologies at once."""
        return self._read("view_figures", list[Figures])

    def known_ids(self) -> list[str]:
        """Of the runs that Nimbus's history still has, present ones too."""
        return self._ask("known_ids", list[str])

    def dead_letters(self, name: str, skip: int = 0, limit: int = 50) -> Letters:
        """Oldest first."""
        return self._ask("dead_letters", Letters, name=name, skip=skip, limit=limit)

    def replay_dead_letters(self, name: str) -> int:
        """Returns how many will be replayed."""
        return self._ask("replay_dead_letters", int, name=name)

    def purge_dead_letters(self, name: str) -> int:
        """Returns how many were deleted."""
        return self._ask("purge_dead_letters", int, name=name)

    def logs(self, host: str | None = None) -> list[HostLogs]:
        """The files of one host, or of all."""
        return self._ask("list_logs", list[HostLogs], host=host)

    def log_page(self, host: str, file: str, start: int | None = None) -> LogPage:
        """Without `start`, the end of the file."""
        return self._ask_host(host, "log_page", LogPage, file=file, start=start, length=PAGE_BYTES)

    def search_log(
        self, host: str, file: str, text: str, start: int = 0, limit: int = 100
    ) -> LogSearch:
        """For the exact text. One call reads a bounded part of the file: see `LogSearch.next`."""
        wanted = {"file": file, "text": text, "start": start, "limit": limit}
        return self._ask_host(host, "search_log", LogSearch, **wanted)

    def log_bytes(
        self, host: str, file: str, start: int, inode: int | None
    ) -> tuple[bytes, int, int]:
        """A piece of the file, with its size and inode."""
        wanted = {"file": file, "start": start, "inode": inode}
        return self._ask_host(host, "log_bytes", tuple[bytes, int, int], **wanted)

    def sample(
        self, name: str, component: str, secs: float = 2, limit: int = 20
    ) -> list[SampledTuple]:
        """Tuples that it emits within `secs`; or, if none subscribes to it, those on its inputs."""
        wanted = {"name": name, "component": component, "secs": secs, "limit": limit}
        return self._ask("sample", list[SampledTuple], **wanted)

    def stack(self, name: str, task: int) -> str:
        """Where the task's thread is now, in the form of a traceback."""
        return self._ask("stack", str, name=name, task=task)

    def profile(self, name: str, task: int, secs: float = 3) -> Profile:
        """Takes `secs`, which is at most 10."""
        return self._ask("profile", Profile, name=name, task=task, secs=secs)

    def activate(self, name: str) -> None:
        self._control.activate(name)

    def deactivate(self, name: str) -> None:
        self._control.deactivate(name)

    def rebalance(
        self,
        name: str,
        workers: int | None = None,
        executors: Mapping[str, int] | None = None,
        wait_secs: float | None = None,
    ) -> None:
        self._control.rebalance(name, workers, executors, wait_secs)

    def kill(self, name: str, wait_secs: float | None = None) -> None:
        """Returns at once, while the topology drains."""
        self._control.kill(name, wait_secs, block=False)

    def savepoint(self, name: str) -> str:
        """Waits for the next checkpoint, and returns the savepoint's id."""
        return self._control.savepoint(name, _SLOW_SECS)

    def savepoints(self, name: str) -> list[dict[str, Any]]:
        """Oldest first, each with `id`, `number`, `at`, `size`, `positions` and `damaged`."""
        return self._control.savepoints(name)

    def set_log_levels(
        self, name: str, levels: Mapping[str, tuple[str | None, float | None]]
    ) -> None:
        self._control.call("set_log_levels", name=name, levels=levels)

    def _read(self, method: str, result: type[T], **arguments: Any) -> Reading[T]:
        key = method, *arguments.values()
        try:
            value = self._control.call_aside(method, result, _READ_SECS, **arguments)
        except Unavailable as error:
            if (last := self._readings.get(key)) is None:
                raise
            return Reading(last.value, last.at, str(error))
        with self._lock:
            self._readings.pop(key, None)
            reading = self._readings[key] = Reading(value, time.time())
            if len(self._readings) > _READINGS_KEPT:
                del self._readings[next(iter(self._readings))]
        return reading

    def _ask(self, method: str, result: type[T], /, **arguments: Any) -> T:
        return self._control.call_aside(method, result, _SLOW_SECS, **arguments)  # type: ignore[no-any-return]

    def _ask_host(self, host: str, method: str, result: type[T], **arguments: Any) -> T:
        return self._ask("ask_host", result, host=host, method=method, arguments=arguments)


def _checked(window: int | None) -> int | None:
    if window not in WINDOWS:
        raise PystormError(f"The window is 600, 10800 or 86400 seconds, or all time, not {window}.")
    return window
