"""What users may ask of Nimbus, on a cluster and in local mode alike.

Only supervisors touch state stores, and they are never asked while the master is held.
"""

import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from msgspec.structs import replace as changed

from pystorm.cluster.describe import with_age
from pystorm.cluster.records import (
    Home,
    LogLevel,
    NimbusRecord,
    Patience,
    SupervisorRecord,
    TopologyRecord,
)
from pystorm.cluster.store import Unavailable
from pystorm.engine.checkpoints import Holding, Start, check_fit
from pystorm.state.checkpoints import new_savepoint_id
from pystorm.topology.errors import (
    AlreadyAlive,
    InvalidTopology,
    NotAlive,
    PystormError,
    did_you_mean,
)
from pystorm.topology.validation import check_name
from pystorm_nimbus import lifecycle, upgrades
from pystorm_nimbus.homes import out_of_sight
from pystorm_nimbus.master import Master

_NO_SUPERVISOR = "No supervisor is running. Start one with `pystorm supervisor`."
_JAVA_LEVELS = {"TRACE": "DEBUG", "ALL": "DEBUG", "OFF": "CRITICAL"}


class Operations(ABC):
    @abstractmethod
    def _leading(self) -> AbstractContextManager[Master]:
        """The master, for one thread at a time."""

    @abstractmethod
    def _ask(
        self, daemon: SupervisorRecord | NimbusRecord, method: str, result: Any, **arguments: Any
    ) -> Any:
        """Call a method of a supervisor's `HostService`, or of a Nimbus's `LogFolder`."""

    @abstractmethod
    def _homes(self, draft: TopologyRecord) -> Sequence[Home]:
        """The stores that a checkpointed topology may use; none if any host will do."""

    def submit(
        self, draft: TopologyRecord, note: str = "", replace: Patience | None = None
    ) -> tuple[str, bool]:
        """Returns its id, and whether an upgrade has begun."""
        with self._leading() as master:
            old = master.tables.topologies.get(draft.name) if replace else None
            if old is None:
                master.check_free(draft.name)
        if old and replace:
            return self._upgrade(old, draft, replace, note), True
        if draft.start.drop and not draft.plan.checkpointed:
            raise InvalidTopology(f"{draft.name!r} makes no checkpoints, and has no state to drop.")
        homes = self._homes(draft) if draft.plan.checkpointed else ()
        with self._leading() as master:
            return master.submit(changed(draft, submitted_at=time.time()), note, homes).id, False

    def rollback(self, name: str, patience: Patience) -> str:
        with self._leading() as master:
            old = master.find(name)
        upgrades.check_replaceable(old)
        return self._upgrade(old, upgrades.way_back(old), patience, "(a rollback)")

    def summaries(self) -> list[dict[str, Any]]:
        with self._leading() as master:
            return master.summaries(time.time())

    def describe(self, name: str) -> dict[str, Any]:
        with self._leading() as master:
            return master.describe(master.find(name), time.time())

    def past(self, name: str) -> dict[str, Any] | None:
        """What is known under a name, whether or not it runs."""
        with self._leading() as master:
            history = master.tables.history.get(name) if name else None
        if history is None:
            return None
        known = {"state_url": history.state_url, "history": history.events}
        return with_age(history.ending, time.time()) | known

    def kill(self, name: str, wait_secs: float | None) -> str:
        with self._leading() as master:
            self._update(name, "killed", lambda old: lifecycle.kill(old, wait_secs, time.time()))
            return master.find(name).id

    def set_active(self, name: str, active: bool) -> None:
        what = "activated" if active else "deactivated"
        self._update(name, what, lambda record: lifecycle.set_active(record, active))

    def rebalance(
        self, name: str, workers: int | None, executors: dict[str, int], wait_secs: float | None
    ) -> None:
        with self._leading() as master:
            record = master.find(name)
        holdings = self._holdings(record, Start()) if executors and record.plan.checkpointed else {}

        def change(old: TopologyRecord) -> TopologyRecord:
            return lifecycle.rebalance(old, workers, executors, wait_secs, time.time(), holdings)

        self._update(name, "rebalanced", change)

    def set_log_levels(self, name: str, levels: dict[str, tuple[str | None, float | None]]) -> None:
        """A level and its seconds, by logger: `ROOT` is the root. No level puts a logger back."""
        now = time.time()
        timed = {
            logger: LogLevel(_level(level), now + secs if secs else None) if level else None
            for logger, (level, secs) in levels.items()
        }
        self._update(name, "log levels set", lambda record: lifecycle.set_log_levels(record, timed))

    def savepoint(self, name: str, state_url: str | None) -> str:
        """Returns its id. A running topology makes it with its next checkpoint."""
        with self._leading() as master:
            record = master.tables.topologies.get(name) if name else None
            if record and not record.plan.checkpointed:
                raise PystormError(
                    f"{name!r} has no state and makes no checkpoints, so there is nothing to save. "
                    "For checkpoints, set topology.guarantee to exactly-once."
                )
            if record and master.tables.assignments.get(name):
                id = record.savepoint or new_savepoint_id(time.time())
                self._update(name, "savepoint asked for", lambda old: changed(old, savepoint=id))
                return id
        return self._ask_keeper(name, state_url, "keep_latest", str)  # type: ignore[no-any-return]

    def savepoints(self, name: str, state_url: str | None) -> list[dict[str, Any]]:
        return self._ask_keeper(name, state_url, "savepoints", Any)  # type: ignore[no-any-return]

    def delete_savepoint(self, name: str, id: str, state_url: str | None) -> None:
        self._ask_keeper(name, state_url, "delete_savepoint", Any, id=id)

    def purge(self, name: str, state_url: str | None) -> None:
        """On every host, as an acked topology's dead letters are wherever its tasks have run."""
        state_url, home, supervisors = self._whereabouts(name, state_url)
        with self._leading() as master:
            if master.tables.topologies.get(name):
                raise AlreadyAlive(f"{name!r} has been submitted again, so nothing was deleted.")
            names = master.tables.history.all()
        found, problems = name in names, []
        if home and not any(each.sees(state_url, home) for each in supervisors):
            problems.append(out_of_sight(name, home))
        for supervisor in supervisors:
            try:
                found |= self._ask(supervisor, "purge", bool, name=name, state_url=state_url)
            except PystormError as error:
                problems.append(f"On {supervisor.host}: {error}")
        if problems:
            raise PystormError("\n".join([*problems, "Not all was deleted. Purge again later."]))
        if not found:
            raise NotAlive(f"Nothing is kept under the name {name!r}.{did_you_mean(name, names)}")
        with self._leading() as master:
            master.forget_state(name, state_url, time.time())

    def _upgrade(
        self, old: TopologyRecord, draft: TopologyRecord, patience: Patience, note: str
    ) -> str:
        upgrades.check_replaceable(old)
        try:
            if not draft.start.undoes:
                upgrades.check_heir(old, draft)
            homes: Sequence[Home] = ()
            if draft.plan.checkpointed:
                homes = [draft.home] if draft.home else self._homes(draft)
            if not draft.start.fresh and (draft.plan.checkpointed or draft.start.drop):
                keeper = changed(draft, home=homes[0]) if homes else old if old.home else draft
                check_fit(self._holdings(keeper, draft.start), draft.plan, draft.start.drop)
        except PystormError as error:
            if isinstance(error, Unavailable):
                raise
            raise type(error)(f"{error}\n{old.id} was left as it is.") from None
        with self._leading() as master:
            return master.upgrade(old.id, draft, patience, note, homes, time.time()).id

    def _holdings(self, record: TopologyRecord, start: Start) -> dict[str, Holding]:
        """From the store, which also knows of a topology that has halted or finished."""
        with self._leading() as master:
            supervisors = list(master.tables.supervisors.all().values())
        where = record.name, record.state_url, record.home, supervisors
        return self._ask_one(*where, "holdings", dict[str, Holding], start=start)  # type: ignore[no-any-return]

    def _whereabouts(
        self, name: str, state_url: str | None
    ) -> tuple[str | None, Home | None, list[SupervisorRecord]]:
        check_name(name)
        with self._leading() as master:
            history, supervisors = master.history(name), master.tables.supervisors.all()
            if master.tables.topologies.get(name) or state_url is None:
                state_url = history.state_url
        if not supervisors:
            raise PystormError(_NO_SUPERVISOR)
        return state_url, history.homes.get(state_url or ""), list(supervisors.values())

    def _ask_keeper(
        self, name: str, state_url: str | None, method: str, result: Any, **arguments: Any
    ) -> Any:
        return self._ask_one(name, *self._whereabouts(name, state_url), method, result, **arguments)

    def _ask_one(
        self,
        name: str,
        state_url: str | None,
        home: Home | None,
        supervisors: Sequence[SupervisorRecord],
        method: str,
        result: Any,
        **arguments: Any,
    ) -> Any:
        """The first to answer, of those that see the store and find the name in it."""
        problem = PystormError(out_of_sight(name, home) if home else _NO_SUPERVISOR)
        for each in supervisors:
            if each.sees(state_url, home):
                try:
                    return self._ask(
                        each, method, result, name=name, state_url=state_url, **arguments
                    )
                except (Unavailable, NotAlive) as error:
                    problem = error
        raise problem

    def _update(
        self, name: str, what: str, change: Callable[[TopologyRecord], TopologyRecord]
    ) -> None:
        with self._leading() as master:
            master.update(name, change, what, time.time())


def _level(given: str) -> str:
    level = _JAVA_LEVELS.get(given.upper(), given.upper())
    if level not in logging.getLevelNamesMapping():
        raise PystormError(f"{given!r} is no log level. Use DEBUG, INFO, WARNING or ERROR.")
    return level
