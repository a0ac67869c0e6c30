"""One worker: its executors, a thread that receives, and the thread that talks to the supervisor.

The worker needs its supervisor only for orders. While none come, the last ones stand.
"""

import faulthandler
import os
import resource
import sys
import threading
from collections import deque
from contextlib import suppress
from time import monotonic, process_time, time

import msgspec
import zmq

from pystorm.cluster.messages import Launch, Orders, Phase, WorkerStatus
from pystorm.cluster.records import Failure
from pystorm.cluster.wakeup import Wakeup
from pystorm.storage.store import local_path
from pystorm.topology.builder import Topology
from pystorm.worker.crew import Crew
from pystorm.worker.errors import describe
from pystorm.worker.host import FLUSH_SECS_WHEN_BEHIND, Host, Observer
from pystorm.worker.inspector import Inspector
from pystorm.worker.links import Links
from pystorm.worker.logs import LogLevels
from pystorm.worker.meter import Meter
from pystorm.worker.stalls import StallWatch

STATUS_SECS = 0.25
_FAREWELL_SECS = 1.0
_BEHIND_SECS = 0.1
_ABANDON_SECS = 5.0
_REMOTE_REPLAYS_SECS = 5.0
_RECURSION_LIMIT = 2000
"""Before Python 3.12, each level of a value counts when it is decoded, and emit allows 1,000."""
_STDERR = 2
_RSS_UNIT = 1 if sys.platform == "darwin" else 1024
_encode = msgspec.msgpack.Encoder().encode
_decode_orders = msgspec.msgpack.Decoder(Orders).decode


class Surroundings:
    """What a worker asks of the process around it. On a thread, that process is not its own."""

    def load(self) -> Topology:
        raise NotImplementedError

    def pace(self, behind: bool) -> None:
        """Called every few milliseconds, with whether bolts have more input than they clear."""

    def note(self, status: WorkerStatus) -> None:
        """Called with each status."""


def run_worker(launch: Launch, around: Surroundings, observer: Observer | None = None) -> None:
    """Run until told to exit."""
    sys.setrecursionlimit(max(sys.getrecursionlimit(), _RECURSION_LIMIT))
    wakeup = Wakeup()
    with zmq.Context() as context, context.socket(zmq.DEALER) as control:
        control.setsockopt(zmq.LINGER, 0)
        control.setsockopt(zmq.ROUTING_ID, launch.identity)
        control.setsockopt(zmq.SNDHWM, 2)
        control.connect(f"ipc://{launch.sockets}/supervisor")
        try:
            worker = Worker(context, Host(launch, around.load(), wakeup.set, observer), around)
        except Exception as error:
            described, assignment = describe(error), launch.orders.assignment
            message = f"A worker could not start: {described.error}"
            version = assignment.version if assignment else 0
            failure = Failure(message, described.traceback, version, at_start=True)
            status = WorkerStatus(os.getpid(), 0, 0, False, False, True, failure, [])
            around.note(status)
            control.send(_encode(status))
            control.poll(round(_FAREWELL_SECS * 1000))
        else:
            worker.serve(control, wakeup)
        finally:
            # Left to itself, the context would close other threads' sockets under them, which
            # aborts the process.
            control.close()
            context.term()
    wakeup.close()


class Worker:
    def __init__(
        self, context: zmq.Context[zmq.Socket[bytes]], host: Host, around: Surroundings
    ) -> None:
        self._host = host
        self._around = around
        # A missing secret stops the start, and not some call hours later.
        for secret in host.topology.secrets({host.plan.owners[task].id for task in host.nearby}):
            secret.reveal()
        self._crew = Crew(host)
        self._executors, self._tasks = self._crew.executors, self._crew.tasks
        self._watches = list(map(StallWatch, self._executors))
        self._orders = host.launch.orders
        self._from_nimbus = deque[bytes]()
        self._links = Links(context, host, self._crew, self._from_nimbus.append)
        if self._orders.assignment:
            self._links.route(self._orders.assignment)
        host.post = self._links.post
        self._levels = LogLevels()
        self._meter = Meter(self._executors, monotonic())
        Inspector(context, host, self._crew)
        self._leave_at = float("inf")
        self._abandoned = False
        self._closing = threading.Event()

    def serve(self, control: zmq.Socket[bytes], wakeup: Wakeup) -> None:
        receiver = threading.Thread(target=self._receive, name="receiver", daemon=True)
        try:
            self._chores()
            receiver.start()
            threading.Thread(target=self._look_for_replays, name="replays", daemon=True).start()
            self._follow_orders(control, wakeup)
        except BaseException:
            self._host.phase = Phase.EXIT
            self._crew.ring()
            raise
        finally:
            self._closing.set()
            if receiver.is_alive():
                receiver.join()
            self._links.close()

    def _follow_orders(self, control: zmq.Socket[bytes], wakeup: Wakeup) -> None:
        host, poller = self._host, zmq.Poller()
        poller.register(control, zmq.POLLIN)
        poller.register(wakeup.fileno(), zmq.POLLIN)
        chores_at = monotonic() + STATUS_SECS
        while host.phase is not Phase.EXIT and (now := monotonic()) < self._leave_at:
            if now >= chores_at:
                chores_at = now + STATUS_SECS
                self._chores()
            status = self._status(now)
            self._around.note(status)
            if status.ready:
                self._links.announce_ready()
            if status.stopped and host.phase is Phase.STOP:
                self._leave_at = min(self._leave_at, now + _FAREWELL_SECS)
            with suppress(zmq.Again):
                control.send(_encode(status), zmq.NOBLOCK)
            poller.poll(int(max(chores_at - monotonic(), 0) * 1000) + 1)
            wakeup.clear()
            phase = host.phase
            while control.poll(0):
                self._obey(_decode_orders(control.recv()))
            while self._from_nimbus:
                self._obey(_decode_orders(self._from_nimbus.popleft()))
                if host.phase is Phase.STOP and not self._abandoned:
                    # No supervisor is there to kill a worker that a call or a thread keeps alive.
                    self._abandoned = True
                    faulthandler.dump_traceback_later(_ABANDON_SECS, exit=True, file=_STDERR)
            if host.phase is not phase or host.failure:
                self._crew.ring()

    def _obey(self, orders: Orders) -> None:
        """Orders from the supervisor and from Nimbus may cross, so older ones change nothing."""
        host, assignment = self._host, orders.assignment
        if orders.phase is Phase.EXIT or host.phase is Phase.STOP:
            host.phase = Phase.EXIT if orders.phase is Phase.EXIT else Phase.STOP
            return
        if orders.phase is Phase.STOP or orders.revision >= self._orders.revision:
            self._orders, host.phase, host.savepoint = orders, orders.phase, orders.savepoint
            self._crew.ring()
        if assignment and assignment.version > host.version:
            host.version = assignment.version
            if any(place.id == host.launch.place.id for place in assignment.workers):
                self._links.route(assignment)
            else:
                host.phase = Phase.STOP

    def _chores(self) -> None:
        self._links.heartbeat()
        self._crew.free_retired()
        self._host.desk.chores(self._host.phase)
        self._levels.apply(self._orders.log_levels, time())

    def _status(self, now: float) -> WorkerStatus:
        executors, tasks = self._executors, self._tasks.values()
        # In this order: a task records its failure before it is done or stopped.
        stopped = all(executor.stopped for executor in executors)
        done = all(task.done for task in tasks)
        return WorkerStatus(
            pid=os.getpid(),
            revision=self._orders.revision,
            version=self._host.version,
            ready=all(executor.ready for executor in executors),
            done=done,
            stopped=stopped,
            failure=self._host.failure,
            tasks=self._meter.read(now),
            cpu_secs=process_time(),
            memory_bytes=resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * _RSS_UNIT,
            stalls=[stall for watch in self._watches if (stall := watch.look(now))],
            replace_after_secs=max(watch.limit_secs for watch in self._watches),
            checkpointing=coordinator.status if (coordinator := self._crew.coordinator) else None,
        )

    def _receive(self) -> None:
        """Also the timer that flushes for tasks that are inside user code."""
        host, links, nudge_at = self._host, self._links, 0.0
        links.set_patience(usual_secs := host.flush_secs)
        try:
            while not self._closing.is_set():
                links.receive()
                if (now := monotonic()) >= nudge_at:
                    behind = now - host.behind_at < _BEHIND_SECS
                    self._around.pace(behind)
                    host.flush_secs = max(usual_secs, FLUSH_SECS_WHEN_BEHIND * behind)
                    links.set_patience(host.flush_secs)
                    nudge_at = now + host.flush_secs / 2
                    for task in self._tasks.values():
                        task.nudge(now)
        except Exception as error:
            described = describe(error)
            message = f"A worker could not pass tuples on: {described.error}"
            self._host.fail(message, described.traceback)

    def _look_for_replays(self) -> None:
        """On a thread of its own, as a remote store may be slow to answer."""
        try:
            # A finite run could otherwise end before it had seen what waits for it.
            self._crew.find_replays()
        finally:
            self._crew.start()
        secs = STATUS_SECS if local_path(self._host.state.url) else _REMOTE_REPLAYS_SECS
        while not self._closing.wait(secs):
            self._crew.find_replays()
