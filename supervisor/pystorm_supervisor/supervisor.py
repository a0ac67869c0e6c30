"""Carries out the slots' decisions, gives workers their orders and collects what they report."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import msgspec
import zmq
from xxhash import xxh32_hexdigest

from pystorm.cluster.messages import Death, Launch, Observation, Phase, WorkerStatus, add_up
from pystorm.cluster.records import (
    Assignment,
    Failure,
    Records,
    Status,
    SupervisorRecord,
    TopologyRecord,
)
from pystorm.cluster.store import Store
from pystorm.cluster.wakeup import Wakeup
from pystorm.worker.worker import identity
from pystorm_supervisor.processes import Handle
from pystorm_supervisor.slots import Job, Slots, Start, Stop

Launcher = Callable[[Launch, Callable[[], None]], Handle]

_GRACE_SECS = 3.0
_DRAINED_GRACE_SECS = 60.0
_DEATHS_KEPT = 100
_PHASES = {Status.ACTIVE: Phase.ACTIVE, Status.INACTIVE: Phase.INACTIVE}
_decode_status = msgspec.msgpack.Decoder(WorkerStatus).decode


@dataclass
class _Worker:
    launch: Launch
    handle: Handle
    status: WorkerStatus | None = None
    stopping: bool = False
    ordered: Phase | None = None

    @property
    def failure(self) -> Failure | None:
        return self.status.failure if self.status else None


class Supervisor:
    """One thread at a time may call in. Only `wait` may run beside the others."""

    def __init__(
        self, store: Store, me: SupervisorRecord, folder: Path, launcher: Launcher
    ) -> None:
        """`folder` holds the sockets, so its path must be short and only its owner may enter."""
        self._me = me
        self._folder = folder
        self._launcher = launcher
        self._records = Records(store)
        self._slots = Slots()
        self._workers: dict[int, _Worker] = {}
        self._past: dict[str, Observation] = {}
        self._generation = 0
        self.wakeup = Wakeup()
        self._context = zmq.Context()
        self._control = self._context.socket(zmq.ROUTER)
        self._control.setsockopt(zmq.LINGER, 0)
        self._address = f"ipc://{folder}/supervisor"
        self._control.bind(self._address)
        store.watch(self.wakeup.set)
        self._records.commit(self._records.supervisors.put(me.id, me))

    def wait(self, secs: float) -> None:
        zmq.select([self._control, self.wakeup], [], [], secs)
        self.wakeup.clear()

    def reconcile(self, now: float) -> None:
        self._read_statuses()
        for port, worker in list(self._workers.items()):
            if worker.handle.ending is not None:
                self._bury(port, now)
        topologies = self._records.topologies.all()
        jobs = {
            placement.slot.port: (
                Job(assignment.topology_id, assignment.version, index),
                name,
                assignment,
            )
            for name, assignment in self._records.assignments.all().items()
            for index, placement in enumerate(assignment.workers)
            if placement.slot.supervisor == self._me.id and name in topologies
        }
        wanted = {port: job for port, (job, _, _) in jobs.items()}
        # A worker with nothing left to do but `cleanup` is not hurried.
        grace = {
            port: _DRAINED_GRACE_SECS if worker.status and worker.status.done else _GRACE_SECS
            for port, worker in self._workers.items()
        }
        for step in self._slots.steps(wanted, grace, now):
            if isinstance(step, Start):
                _, name, assignment = jobs[step.port]
                self._start(step, topologies[name], assignment)
            elif isinstance(step, Stop):
                self._workers[step.port].stopping = True
            else:
                self._workers[step.port].handle.kill()
        for worker in self._workers.values():
            self._give_orders(worker, topologies.get(worker.launch.name))

    def observe(self, topology_id: str) -> Observation:
        past = self._past.get(topology_id) or Observation()
        deaths = self._slots.quick_deaths(topology_id, time.monotonic())
        seen = Observation(
            ended=past.ended, deaths=past.deaths, failure=past.failure, quick_deaths=deaths
        )
        for worker in self._workers.values():
            if worker.launch.assignment.topology_id == topology_id:
                seen.version = worker.launch.assignment.version
                seen.running[worker.launch.index] = worker.status
                seen.pids[worker.launch.index] = worker.handle.pid
                seen.failure = seen.failure or worker.failure
        return seen

    def kill_workers(self) -> None:
        for worker in self._workers.values():
            worker.stopping = True
            self._give_orders(worker, None)
            worker.handle.kill()

    def close(self) -> None:
        self._control.close()
        self._context.term()
        self.wakeup.close()

    def _start(self, step: Start, record: TopologyRecord, assignment: Assignment) -> None:
        self._generation = max(self._generation + 1, time.time_ns() // 1000)
        # Workers of different assignments must never hear each other.
        prefix = (
            f"ipc://{self._folder}/{xxh32_hexdigest(f'{record.id}/{assignment.version}'.encode())}"
        )
        launch = Launch(
            name=record.name,
            plan=record.plan,
            assignment=assignment,
            index=step.job.worker,
            addresses=tuple(f"{prefix}-{index}" for index in range(len(assignment.workers))),
            control=self._address,
            generation=self._generation,
            resumed=step.again or assignment.version > 1,
            phase=_PHASES.get(record.status, Phase.DRAIN),
        )
        self._workers[step.port] = _Worker(launch, self._launcher(launch, self.wakeup.set))

    def _read_statuses(self) -> None:
        workers = {identity(worker.launch): worker for worker in self._workers.values()}
        while self._control.poll(0):
            sender, message = self._control.recv_multipart()
            if worker := workers.get(sender):
                worker.status = _decode_status(message)
                worker.ordered = worker.status.phase

    def _give_orders(self, worker: _Worker, record: TopologyRecord | None) -> None:
        if worker.status is None:
            return  # It has not connected yet, and ZeroMQ would drop the message.
        if worker.status.stopped:
            phase = Phase.EXIT
        elif worker.stopping or record is None or record.status in (Status.FINISHED, Status.FAILED):
            phase = Phase.STOP
        else:
            phase = _PHASES.get(record.status, Phase.DRAIN)
        if phase is not worker.ordered:
            worker.ordered = phase
            self._control.send_multipart([identity(worker.launch), phase.encode()])

    def _bury(self, port: int, now: float) -> None:
        worker = self._workers.pop(port)
        expected, status = self._slots.exited(port, now), worker.status
        past = self._past.setdefault(worker.launch.assignment.topology_id, Observation())
        totals = {stats.task: stats for stats in past.ended}
        for stats in status.tasks if status else ():
            total = add_up(stats.task, filter(None, [stats, totals.get(stats.task)]))
            last = {"gauges": stats.gauges, "progress": stats.progress, "pending": stats.pending}
            totals[stats.task] = msgspec.structs.replace(total, **last) if expected else total
        past.ended = list(totals.values())
        past.failure = past.failure or worker.failure
        if status and status.stopped:
            return
        ending = worker.handle.ending or ""
        if not expected:
            past.deaths = [*past.deaths, Death(port, time.time(), ending)][-_DEATHS_KEPT:]
        elif status and status.done:
            past.failure = past.failure or Failure(
                f"A worker ended before its cleanup did: {ending}."
            )
