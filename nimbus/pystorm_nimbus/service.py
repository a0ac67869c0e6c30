"""What clients, supervisors and other Nimbus instances may ask of this one."""

import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import msgspec
from msgspec import Raw

from pystorm.cluster.code_store import CodeStore
from pystorm.cluster.keys import Keys
from pystorm.cluster.messages import Observation
from pystorm.cluster.records import History, LogLevel, SupervisorRecord, TopologyRecord
from pystorm.cluster.rpc import Connection, NotLeader
from pystorm.cluster.store import Conflict, Unavailable
from pystorm.cluster.tables import LEADER
from pystorm.topology.errors import PystormError
from pystorm.topology.settings import without_secrets
from pystorm_nimbus import lifecycle
from pystorm_nimbus.election import Election
from pystorm_nimbus.master import Master

_REPORT_LIFE_SECS = 10.0


class Reports:
    """The supervisors' latest. They are sent again every second, so a new leader soon has all."""

    def __init__(self) -> None:
        self._latest: dict[str, tuple[float, Mapping[str, Observation]]] = {}

    def add(self, supervisor: str, seen: Mapping[str, Observation]) -> None:
        self._latest[supervisor] = time.monotonic(), seen

    def observe(self, topology_id: str) -> Observation:
        oldest = time.monotonic() - _REPORT_LIFE_SECS
        latest = self._latest.copy()
        fresh = (seen for at, seen in latest.values() if at > oldest)
        return Observation.merged(seen[topology_id] for seen in fresh if topology_id in seen)


class Lead:
    """The way to the master: one thread at a time, and only on the leader."""

    def __init__(self, master: Master, election: Election) -> None:
        self._master = master
        self._election = election
        self.lock = threading.RLock()

    @contextmanager
    def master(self) -> Iterator[Master]:
        with self.lock:
            try:
                fence, leader = self._election.fence(), self._election.leader()
            except Unavailable:
                # Another instance may still reach the store, and the client should try it.
                raise NotLeader("") from None
            if fence is None:
                raise NotLeader(leader.address if leader else "")
            self._master.fence = [fence]
            try:
                yield self._master
            except Conflict:
                raise NotLeader("") from None


class Service:
    def __init__(
        self,
        keys: Keys,
        config: Mapping[str, Any],
        lead: Lead,
        reports: Reports,
        code: CodeStore,
        wake: Callable[[], None],
    ) -> None:
        self._keys = keys
        self._config = config
        self._leading = lead.master
        self._reports = reports
        self._code = code
        self._wake = wake

    def submit(self, draft: TopologyRecord, bundle: bytes, replicas: int, note: str) -> str:
        with self._leading() as master:
            leader = master.tables.leader.get(LEADER)
            standbys = [each for each in master.tables.nimbuses.all().values() if each != leader]
        code, copies = self._code.add(bundle), 1
        for standby in standbys:
            try:
                with Connection(self._keys, standby.address) as connection:
                    connection.call("put_code", bundle=bundle, timeout=60)
                copies += 1
            except PystormError:
                pass  # It fetches what it lacks when it is back, and before it can lead.
        if copies < replicas:
            raise PystormError(
                f"topology.min.replication.count is {replicas}, and only {copies} Nimbus "
                "instances could take the code. Start another, or lower it."
            )
        with self._leading() as master:
            return master.submit(
                msgspec.structs.replace(draft, code=code, submitted_at=time.time()), note
            ).id

    def summaries(self) -> list[dict[str, Any]]:
        with self._leading() as master:
            return master.summaries(time.time())

    def describe(self, name: str) -> dict[str, Any]:
        with self._leading() as master:
            return master.describe(master.find(name), time.time())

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
        self._update(
            name,
            "rebalanced",
            lambda old: lifecycle.rebalance(old, workers, executors, wait_secs, time.time()),
        )

    def set_log_levels(self, name: str, levels: dict[str, tuple[str, float | None] | None]) -> None:
        now = time.time()
        timed = {
            logger: each and LogLevel(each[0], now + each[1] if each[1] else None)
            for logger, each in levels.items()
        }
        self._update(name, "log levels set", lambda record: lifecycle.set_log_levels(record, timed))

    def history(self, name: str) -> History | None:
        with self._leading() as master:
            return master.tables.history.get(name) if name else None

    def configuration(self) -> Mapping[str, Any]:
        return without_secrets(self._config)

    def supervisors(self) -> list[SupervisorRecord]:
        with self._leading() as master:
            return list(master.tables.supervisors.all().values())

    def relay(self, supervisor: str, method: str, arguments: dict[str, Any]) -> Any:
        """So that a laptop needs to reach only Nimbus."""
        with self._leading() as master:
            record = master.tables.supervisors.get(supervisor)
        if record is None:
            raise Unavailable(f"Supervisor {supervisor} has left the cluster.")
        with Connection(self._keys, record.address) as connection:
            return connection.call(method, Raw, timeout=10, **arguments)

    def report(self, supervisor: str, seen: dict[str, Observation], urgent: bool) -> None:
        self._reports.add(supervisor, seen)
        if urgent:
            self._wake()

    def put_code(self, bundle: bytes) -> None:
        self._code.add(bundle)

    def get_code(self, code: str) -> bytes:
        return self._code.read(code)

    def _update(
        self, name: str, what: str, change: Callable[[TopologyRecord], TopologyRecord]
    ) -> None:
        with self._leading() as master:
            master.update(name, change, what, time.time())
