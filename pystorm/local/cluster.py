"""Nimbus and a supervisor on an embedded store, driven by one background thread."""

import atexit
import os
import shutil
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

import msgspec

from pystorm.cluster.control import Control, draft_record, patience
from pystorm.cluster.daemon import Loop
from pystorm.cluster.log_folder import local_logs, worker_log
from pystorm.cluster.messages import Launch, Observation
from pystorm.cluster.records import Failure, SupervisorRecord, TopologyRecord
from pystorm.cluster.store import EmbeddedStore
from pystorm.local.journal import Journal
from pystorm.local.logs import LocalLog
from pystorm.local.operations import SUPERVISOR, LocalOperations
from pystorm.local.threads import WorkerThread
from pystorm.state.dead_letters import DeadLetters
from pystorm.storage.urls import open_store
from pystorm.topology.builder import Topology, check_topology
from pystorm.topology.errors import InvalidTopology, NotAlive, PystormError, TopologyFailed
from pystorm.topology.settings import check_config, read_settings
from pystorm.worker.host import Observer
from pystorm_nimbus import lifecycle
from pystorm_nimbus.master import Master
from pystorm_nimbus.monitor import SAMPLE_SECS
from pystorm_supervisor.processes import Handle, WorkerProcess
from pystorm_supervisor.supervisor import Supervisor

MAX_WORKERS = 256
_FIRST_PORT = 6700
_PASS_SECS = 0.1
# An ipc address holds about 100 bytes.
_LONGEST_TEMP_PATH = 60


@dataclass
class _Run:
    """What runs under one name, through all its upgrades."""

    record: TopologyRecord
    journal: Journal | None
    over: bool = False
    outcome: dict[str, Any] | None = None
    """Its last description, once its workers have gone."""


class LocalCluster(Control):
    """Runs topologies on this machine. Workers are threads, or with `processes` real processes.

    `config` holds settings that a topology's own override.
    """

    def __init__(
        self,
        processes: bool = False,
        config: Mapping[str, Any] | None = None,
        *,
        _observer: Observer | None = None,
        _output: tuple[int, int] | None = None,
    ) -> None:
        self._processes = processes
        self._config = check_config(config, "the cluster's configuration")
        self._observer = _observer
        self._output = _output
        parent = None if len(tempfile.gettempdir()) <= _LONGEST_TEMP_PATH else "/tmp"
        self._folder = Path(tempfile.mkdtemp(prefix="pystorm-", dir=parent))
        store = EmbeddedStore()
        me = SupervisorRecord(
            SUPERVISOR,
            "127.0.0.1",
            tuple(range(_FIRST_PORT, _FIRST_PORT + MAX_WORKERS)),
            started_at=time.time(),
        )
        self._supervisor = Supervisor(me, self._folder, self._launch)
        self._master = Master(store, self._supervisor.observe)
        store.commit(self._master.tables.supervisors.put(me.id, me))
        store.watch(self._supervisor.wakeup.set)
        self._runs: dict[str, _Run] = {}
        self._topologies: dict[str, Topology] = {}
        self._submitting: set[str] = set()
        self._changed = threading.Condition()
        settings = read_settings(self._config, reveal=False)
        self._operations = LocalOperations(
            self._master, self._changed, self._config, self._folder, self._supervisor.observe
        )
        store.watch(self._operations.calls.reroute)
        self._log = LocalLog(local_logs(self._folder), settings)
        self._sampler = Loop("Sampling figures", self._operations.monitor.sample, SAMPLE_SECS)
        self._sampler.start()
        self._closed = False
        self._crash: BaseException | None = None
        self._thread = threading.Thread(target=self._control, name="pystorm control", daemon=True)
        self._thread.start()
        atexit.register(self.shutdown)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

    def submit(
        self,
        name: str,
        topology: Topology | type[Topology],
        config: Mapping[str, Any] | None = None,
        *,
        replace: bool = False,
        wait_secs: float | None = None,
        fresh: bool = False,
        from_savepoint: str | None = None,
        drop_state: Iterable[str] = (),
    ) -> str:
        """Start the topology, and return its id without waiting for it to initialize.

        With `replace`, a topology of that name drains for at most `wait_secs` and hands over its
        state. Then this does wait, and if it raises, the old version has been kept.
        """
        above = check_config(config, "the submitted configuration") | {"topology.name": name}
        topology = check_topology(topology).with_config(self._config, above)
        settings = read_settings(topology.config)
        if (settings.workers or 1) > MAX_WORKERS:
            raise InvalidTopology(f"topology.workers is limited to {MAX_WORKERS} on one machine.")
        draft = msgspec.structs.replace(
            draft_record(name, topology, fresh, from_savepoint, drop_state, reveal=True),
            code=os.urandom(8).hex(),
            state_url=settings.state_url_in_full,
        )
        _letters(draft)  # A name or a URL that cannot work is refused here.
        if self._closed:
            raise PystormError("This LocalCluster has been shut down. Make a new one.")
        self._submitting.add(draft.code)
        try:
            self._topologies[draft.code] = topology
            if self._processes:
                from pystorm.cluster import pickling

                self._code_file(draft.code).write_bytes(pickling.dump(topology, sys.path))
            waits = patience(wait_secs) if replace else None
            id, upgrades = self._operations.submit(draft, replace=waits)
        finally:
            self._submitting.remove(draft.code)
        if upgrades:
            self._await_upgrade(name, id)
        else:
            with self._changed:
                self._track()
                self._until(partial(self._has_begun, self._runs[name]))
        return id

    def call(
        self, method: str, result: Any = Any, /, *, timeout: float = 0, **arguments: Any
    ) -> Any:
        with self._changed:
            self._until(lambda: True)
        return getattr(self._operations, method)(**arguments)

    def _call_tasks(self, method: str, secs: float | None, **arguments: Any) -> Any:
        # Not through `call`, whose lock the control thread holds for whole passes.
        return getattr(self._operations.calls, method)(secs=secs, **arguments).result()

    def wait(self, name: str, timeout: float | None = None) -> dict[str, Any]:
        """Describe the topology once it has ended, or raise `TopologyFailed`."""
        outcome = self._outcome(name, timeout)
        if failure := outcome["failure"]:
            raise TopologyFailed(str(Failure(**failure)))
        return outcome

    def describe(self, name: str) -> dict[str, Any]:
        with self._changed:
            record = self._master.find(name)
            self._track()
            if outcome := self._runs[name].outcome:
                return outcome
            described = self._master.describe(record, time.time())
        return described | {"dead_letters": _count_letters(record)}

    def activate(self, name: str) -> None:
        with self._changed:
            if self._master.find(name).status in lifecycle.ENDED:
                raise NotAlive(f"Topology {name!r} has ended. Submit it again.")
            super().activate(name)

    def shutdown(self) -> None:
        """Stop every topology without draining it. Each task's `cleanup` runs."""
        atexit.unregister(self.shutdown)
        with self._changed:
            if self._closed:
                return
            try:
                self._track()
                for name in self._master.tables.topologies.all():
                    self._operations.kill(name, 0)
                self._until(lambda: all(run.outcome for run in self._runs.values()))
            finally:
                self._closed = True
                self._supervisor.wakeup.set()
        self._thread.join()

    def _await_removal(self, name: str, id: str) -> None:
        with self._changed:
            run = self._runs[name]
            self._until(lambda: run.outcome is not None and not self._is_listed(run))

    def _outcome(self, name: str, timeout: float | None) -> dict[str, Any]:
        with self._changed:
            self._track()
            if name not in self._runs:
                self._master.find(name)
            run = self._runs[name]
            self._until(lambda: run.outcome is not None, timeout)
            if run.outcome is None:
                raise TimeoutError(f"Topology {name!r} is still running after {timeout} s.")
            return run.outcome

    def _until(self, condition: Callable[[], bool], timeout: float | None = None) -> None:
        self._changed.wait_for(lambda: self._crash or condition(), timeout)
        if self._crash:
            raise TopologyFailed(f"The local cluster has stopped: {self._crash}") from self._crash

    def _has_begun(self, run: _Run) -> bool:
        unplaced = self._master.tables.assignments.get(run.record.name) is None
        return bool(run.outcome or unplaced or self._supervisor.observe(run.record.id).running)

    def _is_listed(self, run: _Run) -> bool:
        listed = self._master.tables.topologies.get(run.record.name)
        return listed is not None and listed.id == run.record.id

    def _code_file(self, code: str) -> Path:
        return self._folder / f"{code}.code"

    def _launch(self, launch: Launch, on_exit: Callable[[], None]) -> Handle:
        code = self._master.find(launch.name).code
        log = local_logs(self._folder) / worker_log(launch.topology_id, launch.place.slot.port)
        log.parent.mkdir(parents=True, exist_ok=True)
        if not self._processes and not log.exists():
            log.write_text("This worker is a thread, so its lines are in local.log.\n")
        if self._processes:
            launch_file = self._folder / f"{launch.place.slot.port}.json"
            code_file = self._code_file(code)
            return WorkerProcess(launch, launch_file, code_file, on_exit, output=self._output)
        return WorkerThread(launch, self._topologies[code], on_exit, self._observer)

    def _control(self) -> None:
        try:
            while not self._closed:
                self._supervisor.wait(_PASS_SECS)
                with self._changed:
                    self._track()
                    self._supervisor.reconcile(self._master.tables.assigned(), time.monotonic())
                    self._master.reconcile(time.time())
                    for run in self._runs.values():
                        if not run.over:
                            self._follow(run)
                    self._forget_code()
                    self._changed.notify_all()
        except BaseException as error:
            with self._changed:
                self._crash = error
                self._changed.notify_all()
        finally:
            self._operations.calls.close()
            self._sampler.close()
            self._log.close()
            self._supervisor.kill_workers()
            self._supervisor.close()
            shutil.rmtree(self._folder, ignore_errors=True)

    def _track(self) -> None:
        """Open a run for each topology that has been submitted, or brought back to life."""
        for name, record in self._master.tables.topologies.all().items():
            run = self._runs.get(name)
            if run is None or (run.over and (record.id != run.record.id or record.stage)):
                journal = None if self._observer else Journal(_letters(record))
                self._runs[name] = _Run(record, journal)

    def _follow(self, run: _Run) -> None:
        listed = self._master.tables.topologies.get(run.record.name)
        record = run.record = listed or run.record
        seen = self._master.observe(record)
        ended = listed is None or (record.status in lifecycle.ENDED and not record.stage)
        if run.journal:
            run.journal.follow(record, seen, time.monotonic())
        if ended and not seen.running:
            run.over = True
            arguments = run, seen, self._master.describe(record, time.time())
            threading.Thread(target=self._close_run, args=arguments, daemon=True).start()

    def _close_run(self, run: _Run, seen: Observation, described: dict[str, Any]) -> None:
        """On a thread of its own, as a remote store may be slow to answer."""
        try:
            letters = described["dead_letters"] = _count_letters(run.record)
            if run.journal:
                run.journal.close(run.record, seen, letters["count"], time.monotonic())
        finally:
            with self._changed:
                run.outcome = described
                self._changed.notify_all()

    def _forget_code(self) -> None:
        # In this order: a code is being submitted from before it is known until a record has it.
        unused = self._topologies.copy().keys() - self._submitting.copy()
        for code in unused - self._master.tables.codes():
            del self._topologies[code]
            self._code_file(code).unlink(missing_ok=True)


def _letters(record: TopologyRecord) -> DeadLetters:
    assert record.state_url
    return DeadLetters(open_store(record.state_url), record.name)


def _count_letters(record: TopologyRecord) -> dict[str, Any]:
    letters, count = _letters(record), None
    with suppress(OSError):
        count = letters.count()
    return {"count": count, "path": letters.url}
