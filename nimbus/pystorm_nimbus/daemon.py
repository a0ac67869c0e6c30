"""A Nimbus instance: its loops and its server."""

import secrets
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from pystorm.cluster.code_store import CodeStore
from pystorm.cluster.daemon import Loop
from pystorm.cluster.keys import Keys
from pystorm.cluster.network import advertised_host, bind_address
from pystorm.cluster.records import NimbusRecord, own_version
from pystorm.cluster.rpc import NotLeader, Server
from pystorm.cluster.store import Store
from pystorm.cluster.tables import Tables
from pystorm.topology.errors import PystormError
from pystorm.topology.settings import read_settings
from pystorm_nimbus.calls import Calls
from pystorm_nimbus.election import Election
from pystorm_nimbus.master import Master
from pystorm_nimbus.monitor import SAMPLE_SECS
from pystorm_nimbus.service import Lead, Reports, Service
from pystorm_nimbus.strays import Strays

_PASS_SECS = 0.25
_PROBE_SECS = 0.5
_DISMISS_SECS = 1.0
_SYNC_SECS = 2.0
# Without some code it gives way to any instance that has it. But a cluster with no leader at all
# could not even kill that topology.
_DEFER_SECS = 5.0


class Nimbus:
    def __init__(self, config: Mapping[str, Any], store: Store, keys: Keys) -> None:
        settings = self._settings = read_settings(config)
        self._store = store
        self._keys = keys
        self._server = Server(keys, bind_address(settings), [settings.nimbus_port])
        self.address = f"{advertised_host(settings)}:{self._server.port}"
        self._code = CodeStore(settings.local_folder / "nimbus" / f"code-{settings.nimbus_port}")
        me = NimbusRecord(secrets.token_hex(8), self.address, own_version(), time.time())
        self._election = Election(store, me)
        reports = Reports()
        self._master = Master(store, reports.observe)
        self._main = Loop("Nimbus", self._step, _PASS_SECS)
        self._strays = Strays(keys, store, self._main.wake)
        self._sync_tables = Tables(store)
        self._loops = [
            self._main,
            Loop("Probing workers", self._probe, _PROBE_SECS),
            Loop("Stopping workers", self._dismiss, _DISMISS_SECS),
            Loop("Copying code", self._sync_code, _SYNC_SECS),
        ]
        self._lead = Lead(self._master, self._election)
        self._calls = Calls(self._lead.master, settings, keys)
        store.watch(self._calls.reroute)
        self._service = Service(
            keys, config, self._lead, reports, self._code, self._main.wake, self._calls
        )
        self._leads = False
        self._leaderless_since: float | None = None
        self._serving = threading.Thread(
            target=self._server.serve, args=(self._service,), daemon=True
        )
        for loop in self._loops:
            store.watch(loop.wake)
            loop.start()
        self._loops.append(Loop("Sampling figures", self._sample, SAMPLE_SECS))
        self._loops[-1].start()
        self._serving.start()

    def close(self) -> None:
        self._calls.close()
        self._server.close()
        for loop in self._loops:
            loop.close()
        self._serving.join()
        self._store.close()

    def _step(self) -> None:
        with self._lead.lock:
            now = time.monotonic()
            leaderless = (
                leader := self._election.leader()
            ) is None or leader.address == self.address
            self._leaderless_since = (self._leaderless_since or now) if leaderless else None
            has_all = all(map(self._code.has, self._master.tables.codes()))
            self._election.stand(has_all or now - (self._leaderless_since or now) > _DEFER_SECS)
            self._leads = self._election.fence() is not None
            with suppress(NotLeader), self._lead.master() as master:
                master.reconcile(time.time(), self._strays.silent)

    def _sample(self) -> None:
        with suppress(NotLeader):
            self._service.monitor.sample()

    def _probe(self) -> None:
        if self._leads:
            self._strays.probe()
        else:
            self._strays.silent = set()

    def _dismiss(self) -> None:
        if self._leads:
            self._strays.dismiss()

    def _sync_code(self) -> None:
        tables = self._sync_tables
        wanted = tables.codes()
        self._code.keep_only(wanted, self._settings.code_keep_ms / 1000)
        for code in wanted:
            if not self._code.has(code):
                holders = [*tables.nimbuses.all().values(), *tables.supervisors.all().values()]
                with suppress(PystormError):
                    self._code.fetch(code, self._keys, [each.address for each in holders])  # type: ignore[attr-defined]
