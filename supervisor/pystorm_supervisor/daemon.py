"""A supervisor on a cluster: the slot core, and the loops that feed it.

The loop that tends workers never waits for the network. Others read the store, fetch code and
report to Nimbus, so with ZooKeeper and Nimbus both down, a dead worker is still restarted.
"""

import logging
import os
import threading
import time
from collections.abc import Callable, Collection, Mapping
from typing import Any

import psutil
from msgspec.structs import replace

from pystorm.cluster.daemon import Complaints, Loop
from pystorm.cluster.keys import Keys
from pystorm.cluster.messages import Launch, Observation
from pystorm.cluster.network import advertised_host, bind_address
from pystorm.cluster.records import PYTHON, SupervisorRecord, TopologyRecord, own_version
from pystorm.cluster.rpc import Connection, Server
from pystorm.cluster.store import Store
from pystorm.cluster.tables import LEADER, Tables
from pystorm.topology.settings import read_settings
from pystorm_supervisor.environments import Environments
from pystorm_supervisor.processes import Handle
from pystorm_supervisor.service import Service
from pystorm_supervisor.sight import Sight
from pystorm_supervisor.site import Gone, WorkerSite
from pystorm_supervisor.supervisor import Assigned, Supervisor
from pystorm_supervisor.watchdog import Watchdog

logger = logging.getLogger("pystorm")

_USUAL_PORT = 6628
_PASS_SECS = 0.1
_REPORT_SECS = 0.5
_CLEAN_SECS = 1.0
_LOOK_SECS = 1.0


class SupervisorDaemon:
    def __init__(
        self, config: Mapping[str, Any], store: Store, keys: Keys, tied: bool = False
    ) -> None:
        """Its workers outlive it, unless they are `tied`."""
        settings = self._settings = read_settings(config)
        self._store, self._keys, self._tied = store, keys, tied
        host = advertised_host(settings)
        site = self._site = WorkerSite(settings, tied)
        ports = [settings.supervisor_port] if settings.supervisor_port else [_USUAL_PORT, 0]
        self._server = Server(keys, bind_address(settings), ports)
        self._me = SupervisorRecord(
            site.id,
            host,
            tuple(sorted(set(settings.slot_ports))),
            f"{host}:{self._server.port}",
            PYTHON,
            _capacity(settings.capacity_mb, psutil.virtual_memory().total >> 20),
            _capacity(settings.capacity_cpu, 100 * (os.cpu_count() or 1)),
            version=own_version(),
            started_at=time.time(),
        )
        self._core = Supervisor(self._me, site.sockets, self._launch)
        self._environments = Environments(site.folder, self._fetch, self._core.wakeup.set)
        self._watchdog = Watchdog(site.stack_file)
        self._tables = Tables(store)
        self.joined = threading.Event()
        self._versions: dict[str, TopologyRecord] = {}
        """By id: those that run here, and those that are to replace them."""
        self._assigned: Assigned | None = None
        self._topology_ids: Collection[str] = ()
        self._state_urls: Collection[str] = ()
        self._nimbuses: list[str] = []
        self._leader: str | None = None
        self._connection: Connection | None = None
        self._seen: dict[str, Observation] = {}
        self._reported: object = None
        self._closing = False
        self._reporter = Loop("Reporting to Nimbus", self._report, _REPORT_SECS)
        self._reader = Loop("Reading assignments", self._read, 1.0)
        store.watch(self._reader.wake)
        state_url = settings.state_url_in_full
        self._sight = Sight(state_url, self._reader.wake)
        self._looker = Loop(
            "Looking at state folders", lambda: self._sight.refresh(self._state_urls), _LOOK_SECS
        )
        service = Service(settings, site, self._environments.bundles, self._sight)
        self._threads = [
            threading.Thread(target=self._tend, name="supervisor", daemon=True),
            threading.Thread(target=self._server.serve, args=(service,), daemon=True),
        ]
        self._looker.start()
        self._reader.start()
        self._reporter.start()
        for thread in self._threads:
            thread.start()

    def close(self) -> None:
        self._reader.close()
        self._looker.close()
        self._reporter.close()
        self._closing = True
        self._server.close()
        for thread in self._threads:
            thread.join()
        if self._connection:
            self._connection.close()
        self._core.close()
        self._store.close()

    def _read(self) -> None:
        tables, me = self._tables, replace(self._me, stores=self._sight.stores)
        known = tables.supervisors.get(me.id)
        # A predecessor's record would vanish with its session, so it is replaced even if equal.
        if known is None or not self.joined.is_set():
            tables.commit(*tables.supervisors.claim(me.id, me))
            self.joined.set()
            logger.info("Supervisor %s has joined, with the slots %s.", me.id, list(me.ports))
        elif known != me:
            tables.commit(tables.supervisors.put(me.id, me))
        leader = tables.leader.get(LEADER)
        self._leader = leader.address if leader else None
        self._nimbuses = sorted(tables.nimbuses.all(), key=lambda address: address != self._leader)
        assigned = tables.assigned()
        self._topology_ids = {record.id for record in tables.topologies.all().values()}
        # Also those of topologies that were killed, whose savepoints may be asked for.
        urls = {url for history in tables.history.all().values() for url in history.homes}
        if urls != self._state_urls:
            self._state_urls = urls
            self._looker.wake()
        self._assigned = {
            name: pair
            for name, pair in assigned.items()
            if any(place.slot.supervisor == me.id for place in pair[1].workers)
        }
        self._core.wakeup.set()

    def _tend(self) -> None:
        core, complaints, clean_at = self._core, Complaints("Tending workers"), 0.0
        for launch, handle in self._site.predecessors(core.wakeup.set):
            core.adopt(launch, handle, time.monotonic())
        while not self._closing or (self._tied and core.workers):
            core.wait(_PASS_SECS)
            # Until the store has been read, an empty view would stop the workers that were adopted.
            if self._assigned is not None:
                try:
                    now, assigned = (
                        time.monotonic(),
                        {} if self._closing and self._tied else self._assigned,
                    )
                    self._step(assigned, now)
                    if now >= clean_at and not self._closing:
                        clean_at = now + _CLEAN_SECS
                        self._clean()
                    complaints.clear()
                except Exception as error:
                    complaints.make(error)
            elif self._closing:
                return
            else:
                time.sleep(_PASS_SECS)  # Their unread statuses would end each wait at once.

    def _step(self, assigned: Assigned, now: float) -> None:
        core, environments = self._core, self._environments
        records = [record for record, _ in assigned.values()]
        heirs = [each.successor for each in records if each.successor]
        versions = self._versions = {record.id: record for record in (*records, *heirs)}
        unprepared = {id for id, each in versions.items() if environments.get(each.code) is None}
        # A worker that found another folder at the state's path would start empty.
        me = replace(self._me, stores=self._sight.stores)
        unseen = {each.id for each in records if not me.sees(each.state_url, each.home)}
        before = set(core.workers)
        core.reconcile(assigned, now, unprepared | unseen)
        self._watchdog.check(core.workers.values(), now)
        wanted = {
            p.slot.port
            for _, each in assigned.values()
            for p in each.workers
            if p.slot.supervisor == self._me.id
        }
        for port in before - core.workers.keys() - wanted:
            self._site.forget(port)
        seen = {id: core.observe(id) for id in core.topology_ids() | versions.keys()}
        for id in unprepared:
            if problem := environments.problems.get(versions[id].code):
                seen[id].problems = [f"On {self._me.host}: {problem}"]
        self._seen = seen
        if _news(seen) != self._reported:
            self._reporter.wake()

    def _clean(self) -> None:
        settings, core = self._settings, self._core
        core.remember_only(self._topology_ids)
        self._site.logs.keep_only(
            {*self._topology_ids, *core.topology_ids()}, settings.log_keep_mins * 60
        )
        # A worker that is stopping still has its code for a working directory.
        if not any(worker.stopping for worker in core.workers.values()):
            codes = {each.code for each in self._versions.values()}
            self._environments.keep_only(codes, settings.code_keep_ms / 1000)

    def _launch(self, launch: Launch, on_exit: Callable[[], None]) -> Handle:
        record = self._versions[launch.topology_id]
        if record.python != PYTHON:
            # Its pickle holds bytecode, which another version would misread.
            return Gone(
                f"not started, as it was packed with Python {record.python} and this supervisor "
                f"runs {PYTHON}. Submit it again from that version, with --replace"
            )
        prepared = self._environments.get(record.code)
        assert prepared is not None
        logger.info("Starting a worker of %r on port %d.", launch.name, launch.place.slot.port)
        return self._site.start(launch, prepared, on_exit)

    def _fetch(self, code: str) -> None:
        self._environments.bundles.fetch(code, self._keys, self._nimbuses)

    def _report(self) -> None:
        seen, leader = self._seen, self._leader
        urgent, self._reported = _news(seen) != self._reported, _news(seen)
        if leader is None:
            return
        if self._connection and self._connection.address != leader:
            self._connection.close()
            self._connection = None
        self._connection = self._connection or Connection(self._keys, leader)
        self._connection.call("report", supervisor=self._me.id, seen=seen, urgent=urgent, timeout=2)


def _capacity(setting: float | None, default: float) -> float | None:
    """Infinity would come back from the store as None, and the record be rewritten for ever."""
    return default if setting is None else None if setting == float("inf") else setting


def _news(seen: Mapping[str, Observation]) -> object:
    """What Nimbus should hear of at once. Counts can wait."""
    return {
        id: (
            {
                place: each and (each.ready, each.done, each.version)
                for place, each in one.running.items()
            },
            one.failure,
            one.deaths[-1:],
            one.problems,
            one.prepared,
            one.checkpointing and one.checkpointing.savepoint,
        )
        for id, one in seen.items()
    }
