"""What can be done to a topology, in the same way on a cluster and in local mode."""

import builtins
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from pystorm.cluster.calls import check_request, check_timeout, signal_bytes
from pystorm.cluster.records import Patience, Stage, Status, TopologyRecord
from pystorm.cluster.starts import StartWatch
from pystorm.cluster.store import Unavailable
from pystorm.engine.checkpoints import Start
from pystorm.topology.builder import Topology
from pystorm.topology.errors import InvalidTopology, NotAlive, PystormError, TopologyFailed
from pystorm.topology.event_time import seconds
from pystorm.topology.limits import MAX_REQUEST_BYTES
from pystorm.topology.settings import hide_secrets, read_settings

logger = logging.getLogger("pystorm")

STORE_SECS = 120
"""How long a call may take that has a supervisor work in a state store."""
_FIRST_POLL_SECS = 0.025
_SLOW_START_SECS = 5.0
_SAVEPOINT_TRIES = 3
# Stands for infinity, which a record's JSON cannot hold.
_LONGEST_SECS = 1e9


class Control(ABC):
    """Where a method takes `state_url`, it is needed only for a name that the cluster has not run,
    or whose latest run kept its state elsewhere."""

    _outage_secs = 0.0
    """How long a wait goes on while nothing answers."""

    @abstractmethod
    def call(self, method: str, result: Any = Any, /, **arguments: Any) -> Any:
        """Have Nimbus carry out one of its operations."""

    def call_aside(self, method: str, result: Any, timeout: float, /, **arguments: Any) -> Any:
        """Like `call`, but it neither waits for other threads' calls nor holds them up."""
        return self.call(method, result, timeout=timeout, **arguments)

    @abstractmethod
    def _call_tasks(self, method: str, secs: float | None, **arguments: Any) -> Any:
        """Like `call`, for what waits on tasks for at most `secs`. It holds up no other call."""

    def drpc(self, function: str, argument: str = "", timeout: float | None = None) -> str:
        """The result from a topology that serves the function; or raises `DRPCError`."""
        check_request(function, argument, timeout, MAX_REQUEST_BYTES)
        return self._call_tasks("drpc", timeout, function=function, argument=argument)  # type: ignore[no-any-return]

    def signal(self, name: str, component: str, payload: bytes | str, timeout: float = 30) -> int:
        """Queue a call of `on_signal` for every task of the component. Returns how many."""
        check_timeout(timeout)
        sent = {"name": name, "component": component, "payload": signal_bytes(payload)}
        return self._call_tasks("signal", timeout, **sent)  # type: ignore[no-any-return]

    def list(self) -> builtins.list[dict[str, Any]]:
        return self.call("summaries")  # type: ignore[no-any-return]

    def describe(self, name: str) -> dict[str, Any]:
        return self.call("describe", name=name)  # type: ignore[no-any-return]

    def kill(
        self,
        name: str,
        wait_secs: float | None = None,
        block: bool = True,
        *,
        purge: bool = False,
        state_url: str | None = None,
    ) -> None:
        """Drain for at most `wait_secs`, by default the message timeout, and then stop.

        `purge` then deletes its state, savepoints and dead letters, also if it no longer runs.
        """
        with suppress(*[NotAlive] * purge):
            id = self.call("kill", name=name, wait_secs=_drain_secs(wait_secs))
            if block or purge:
                self._await_removal(name, id)
        if purge:
            self._in_store("purge", name=name, state_url=state_url)

    def activate(self, name: str) -> None:
        """Resume a paused topology, or start a halted one again."""
        self.call("set_active", name=name, active=True)

    def deactivate(self, name: str) -> None:
        """Pause the spouts. Bolts go on, and spouts still get acks."""
        self.call("set_active", name=name, active=False)

    def rebalance(
        self,
        name: str,
        workers: int | None = None,
        executors: Mapping[str, int] | None = None,
        wait_secs: float | None = None,
    ) -> None:
        """Drain, and start again on other numbers of workers and executors."""
        counts, wait_secs = dict(executors or {}), _drain_secs(wait_secs)
        self._in_store(
            "rebalance", name=name, workers=workers, executors=counts, wait_secs=wait_secs
        )

    def savepoint(self, name: str, timeout: float = 600, *, state_url: str | None = None) -> str:
        """Keep a checkpoint until it is deleted: a new one if the topology runs, else its last."""
        for _ in range(_SAVEPOINT_TRIES):
            id: str = self._in_store("savepoint", name=name, state_url=state_url)
            with suppress(NotAlive):
                for described in self._watch(name, timeout):
                    if described["savepoint_requested"] != id:
                        break
                else:
                    raise PystormError(
                        f"{name!r} has completed no checkpoint in {timeout:g} s. The next will "
                        f"be kept as {id}. {described['cause']}".strip()
                    )
            # If it is missing, the topology has stopped first, and its last checkpoint will do.
            if any(each["id"] == id for each in self.savepoints(name, state_url=state_url)):
                return id
        raise PystormError(f"{name!r} stopped each time before its savepoint was made. Try again.")

    def savepoints(
        self, name: str, *, state_url: str | None = None
    ) -> builtins.list[dict[str, Any]]:
        """Oldest first."""
        return self._in_store("savepoints", name=name, state_url=state_url)  # type: ignore[no-any-return]

    def delete_savepoint(self, name: str, id: str, *, state_url: str | None = None) -> None:
        self._in_store("delete_savepoint", name=name, id=id, state_url=state_url)

    def rollback(self, name: str, wait_secs: float | None = None, timeout: float = 900) -> str:
        """Bring back the code, state and positions from before the last replace. Returns the id."""
        id: str = self._in_store("rollback", name=name, patience=patience(wait_secs, timeout))
        self._await_upgrade(name, id)
        return id

    def _in_store(self, method: str, **arguments: Any) -> Any:
        return self.call(method, timeout=STORE_SECS, **arguments)

    def _watch(self, name: str, timeout: float | None) -> Iterator[dict[str, Any]]:
        """Descriptions until the timeout, and at least one, riding out a change of leader."""
        began = answered_at = time.monotonic()
        while True:
            try:
                yield self.call("describe", name=name)
                answered_at = time.monotonic()
                if timeout is not None and answered_at - began >= timeout:
                    return
            except Unavailable:
                if time.monotonic() - answered_at > self._outage_secs:
                    raise
            time.sleep(min(max((time.monotonic() - began) / 10, _FIRST_POLL_SECS), 0.5))

    def _await_removal(self, name: str, id: str) -> None:
        with suppress(NotAlive):
            next(each for each in self._watch(name, None) if each["id"] != id)

    def _await_start(self, name: str, timeout: float) -> str | None:
        """What kept the topology from starting, if anything."""
        watch = StartWatch(time.monotonic(), timeout)
        next(each for each in self._starting(name) if watch.settled(each, time.monotonic()))
        return watch.problem

    def _await_upgrade(self, name: str, id: str) -> None:
        """Nimbus sees it through, whether or not anyone waits."""
        for described in self._starting(name):
            upgrade = described["upgrade"]
            if upgrade is None or upgrade["id"] != id:
                raise TopologyFailed(f"{name!r} was killed or replaced again meanwhile.")
            if upgrade["stage"] == Stage.DONE:
                return
            if upgrade["stage"] == Stage.FAILED:
                break
        if described["status"] in (Status.FINISHED, Status.FAILED) and not (
            (failure := described["failure"]) and failure["at_start"]
        ):
            fate = f"is {described['status']}"
        elif problem := self._await_start(name, Patience().start_secs):
            fate = f"cannot start either: {problem}"
        else:
            fate = "is running"
        raise TopologyFailed(
            f"{upgrade['error']}\nThat version could not start. The one before it {fate}"
            + "." * (not fate.endswith("."))
        )

    def _starting(self, name: str) -> Iterator[dict[str, Any]]:
        tell_at = time.monotonic() + _SLOW_START_SECS
        for described in self._watch(name, None):
            yield described
            if time.monotonic() > tell_at:
                tell_at = float("inf")
                logger.info("Waiting for environments to be built and for initialize() to return.")


def patience(wait_secs: float | None, timeout: float = Patience().start_secs) -> Patience:
    start_secs = min(seconds(timeout, "timeout", zero=True), _LONGEST_SECS)
    return Patience(_drain_secs(wait_secs), start_secs)


def _drain_secs(wait_secs: float | None) -> float | None:
    if wait_secs is None:
        return None
    return min(seconds(wait_secs, "wait_secs", zero=True), _LONGEST_SECS)


def draft_record(
    name: str,
    topology: Topology,
    fresh: bool,
    from_savepoint: str | None,
    drop_state: Iterable[str],
    reveal: bool = False,
) -> TopologyRecord:
    """Nimbus gives it its id. `reveal` is for where the workers run on this machine."""
    settings, plan = read_settings(topology.config, reveal), topology.plan()
    drop = (drop_state,) if isinstance(drop_state, str) else tuple(drop_state)
    if fresh and (from_savepoint is not None or drop):
        raise InvalidTopology(
            "--fresh starts with no state, so it cannot go with --from-savepoint or --drop-state."
        )
    if from_savepoint == "":
        raise InvalidTopology("The savepoint's id is empty. See `pystorm savepoint NAME --list`.")
    if from_savepoint and not plan.checkpointed:
        raise InvalidTopology(
            f"{name!r} has no state and makes no checkpoints, so it cannot start from a savepoint."
        )
    return TopologyRecord(
        name,
        "",
        Status.ACTIVE,
        plan,
        settings.workers or 1,
        min(settings.timeout_secs, _LONGEST_SECS),
        0,
        state_url=settings.state_url,
        config=hide_secrets(topology.config),
        # What a mistaken id or component sets aside can be had back.
        start=Start(
            fresh=fresh, savepoint=from_savepoint, drop=drop, replaces=bool(from_savepoint or drop)
        ),
    )
