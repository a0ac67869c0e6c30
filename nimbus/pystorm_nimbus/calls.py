"""Passes clients' DRPC requests and signals on, so that a laptop needs to reach only Nimbus."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from itertools import count
from typing import TYPE_CHECKING

from pystorm.cluster import routes
from pystorm.cluster.calls import Addressee, Route, shut_down
from pystorm.topology.errors import DRPCError, NotAlive, PystormError, did_you_mean
from pystorm.topology.settings import Settings
from pystorm_nimbus import lifecycle
from pystorm_nimbus.master import Master

if TYPE_CHECKING:
    from pystorm.cluster.caller import Caller
    from pystorm.cluster.keys import Keys

_USUAL_PORT = 3772


class Calls:
    """It listens for answers only from its first call on. No method waits for a task."""

    def __init__(
        self,
        leading: Callable[[], AbstractContextManager[Master]],
        settings: Settings,
        keys: "Keys | None" = None,
        sockets: str = "",
    ) -> None:
        self._leading = leading
        self._settings, self._keys, self._sockets = settings, keys, sockets
        self._lock = threading.Lock()
        self._caller: Caller | None = None
        self._closed = False

    def locate(self, wanted: list[Addressee]) -> list[Route]:
        with self._leading() as master:
            return routes.locate(master.tables, wanted)

    def drpc(self, function: str, argument: str, secs: float | None) -> Future[str]:
        return self._open().request(function, argument, secs)

    def signal(self, name: str, component: str, payload: bytes, secs: float) -> Future[int]:
        with self._leading() as master:
            record = master.find(name)
        known = record.plan.components
        if record.status in lifecycle.ENDED:
            raise NotAlive(f"Topology {name!r} is {record.status}, and takes no signals.")
        if component not in known:
            hint = did_you_mean(component, known) or f" It has {', '.join(map(repr, known))}."
            raise PystormError(f"{name!r} has no component {component!r}.{hint}")
        if not known[component].hears_signals:
            raise PystormError(
                f"{component!r} takes no signals. Define on_signal(self, payload) in its class."
            )
        tasks = [(record.id, component, index) for index in range(known[component].task_count)]
        return _all_of(self._open().call_all(tasks, payload, secs), component)

    def reroute(self) -> None:
        """To be called when the store has changed."""
        if self._caller:
            self._caller.reroute()

    def close(self) -> None:
        with self._lock:
            self._closed = True
        if self._caller:
            self._caller.close()

    def _open(self) -> "Caller":
        with self._lock:
            if self._closed:
                raise shut_down()
            if self._caller is None:
                from pystorm.cluster.caller import Caller

                port = self._settings.drpc_port
                ports = [port] if port else [_USUAL_PORT, 0]
                self._caller = Caller(self._settings, self.locate, self._keys, ports, self._sockets)
            return self._caller


def _all_of(parts: Sequence[Future[str]], component: str) -> Future[int]:
    whole, settled = Future[int](), count(1)

    def settle(_: Future[str]) -> None:
        if next(settled) < len(parts):
            return
        errors = [error for part in parts if isinstance(error := part.exception(), DRPCError)]
        if errors:
            message = f"The signal may not have reached {len(errors)} of the {len(parts)} tasks"
            whole.set_exception(PystormError(f"{message} of {component!r}. {errors[0].message}"))
        else:
            whole.set_result(len(parts))

    for part in parts:
        part.add_done_callback(settle)
    return whole
