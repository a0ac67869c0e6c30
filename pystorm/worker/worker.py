"""One worker: its executors, a thread that receives, and the thread that talks to the supervisor.

The worker needs its supervisor only for orders. While none answers, the last one stands.
"""

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from time import monotonic

import msgspec
import zmq

from pystorm.cluster.messages import Launch, Phase, WorkerStatus
from pystorm.cluster.records import Failure
from pystorm.cluster.wakeup import Wakeup
from pystorm.state.dead_letters import FileName
from pystorm.topology.builder import Topology
from pystorm.topology.secret import Secret
from pystorm.worker.errors import describe
from pystorm.worker.executor import Executor
from pystorm.worker.host import Host, Observer
from pystorm.worker.links import Links
from pystorm.worker.task import FLUSH_SECS

STATUS_SECS = 0.25
_FAREWELL_SECS = 1.0
_BEHIND_SECS = 0.05
_encode = msgspec.msgpack.Encoder().encode


def identity(launch: Launch) -> bytes:
    return f"{launch.assignment.workers[launch.index].slot.port}:{launch.generation}".encode()


def run_worker(
    launch: Launch,
    load: Callable[[], Topology],
    observer: Observer | None = None,
    pace: Callable[[bool], None] = lambda behind: None,
) -> None:
    """Run until the supervisor says to exit.

    `load` gives the topology's code. `pace` is told, again and again, whether bolts are behind.
    """
    wakeup = Wakeup()
    with zmq.Context() as context, context.socket(zmq.DEALER) as control:
        control.setsockopt(zmq.LINGER, 0)
        control.setsockopt(zmq.ROUTING_ID, identity(launch))
        control.setsockopt(zmq.SNDHWM, 16)
        control.connect(launch.control)
        try:
            worker = Worker(context, Host(launch, load(), wakeup.set, observer), pace)
        except Exception as error:
            described = describe(error)
            failure = Failure(f"A worker could not start: {described.error}", described.traceback)
            control.send(
                _encode(WorkerStatus(os.getpid(), Phase.STOP, False, False, True, failure, []))
            )
            control.poll(round(_FAREWELL_SECS * 1000))
        else:
            worker.serve(control, wakeup)
    wakeup.close()


class Worker:
    def __init__(
        self, context: zmq.Context[zmq.Socket[bytes]], host: Host, pace: Callable[[bool], None]
    ) -> None:
        self._host = host
        self._pace = pace
        _check_secrets(host)
        self._executors = [Executor(host, tasks) for tasks in host.executors]
        self._tasks = {task.id: task for executor in self._executors for task in executor.tasks}
        self._links = Links(context, host, self._tasks)
        host.post = self._links.post
        self._replaying: set[FileName] = set()
        self._closing = False

    def serve(self, control: zmq.Socket[bytes], wakeup: Wakeup) -> None:
        host, poller = self._host, zmq.Poller()
        poller.register(control, zmq.POLLIN)
        poller.register(wakeup.fileno(), zmq.POLLIN)
        receiver = threading.Thread(target=self._receive, name="receiver", daemon=True)
        self._find_replays()
        receiver.start()
        for executor in self._executors:
            executor.thread.start()
        chores_at, leave_at = 0.0, float("inf")
        while host.phase is not Phase.EXIT and (now := monotonic()) < leave_at:
            if now >= chores_at:
                chores_at = now + STATUS_SECS
                self._links.heartbeat()
                self._find_replays()
            status = self._status()
            if status.ready:
                self._links.announce_ready()
            if status.stopped:
                leave_at = min(leave_at, now + _FAREWELL_SECS)
            with suppress(zmq.Again):
                control.send(_encode(status), zmq.NOBLOCK)
            poller.poll(int(max(chores_at - monotonic(), 0) * 1000) + 1)
            wakeup.clear()
            phase = host.phase
            while control.poll(0):
                host.phase = Phase(control.recv().decode())
            if host.phase is not phase or host.failure:
                for executor in self._executors:
                    executor.bell.ring()
        self._closing = True
        receiver.join()
        self._links.close()

    def _status(self) -> WorkerStatus:
        executors, tasks = self._executors, self._tasks.values()
        # In this order: a task records its failure before it is done or stopped.
        stopped = all(executor.stopped for executor in executors)
        done = all(task.done for task in tasks)
        return WorkerStatus(
            pid=os.getpid(),
            phase=self._host.phase,
            ready=all(executor.ready for executor in executors),
            done=done,
            stopped=stopped,
            failure=self._host.failure,
            tasks=[task.snapshot() for task in tasks],
        )

    def _receive(self) -> None:
        """Also the timer that flushes for tasks that are inside user code."""
        links, nudge_at = self._links, 0.0
        links.set_patience(FLUSH_SECS)
        try:
            while not self._closing:
                links.receive()
                if (now := monotonic()) >= nudge_at:
                    nudge_at = now + FLUSH_SECS / 2
                    self._pace(now - self._host.behind_at < _BEHIND_SECS)
                    for task in self._tasks.values():
                        task.nudge(now)
        except Exception as error:
            described = describe(error)
            self._host.fail(
                f"A worker could not pass tuples on: {described.error}", described.traceback
            )

    def _find_replays(self) -> None:
        try:
            waiting = set(self._host.dead_letters.awaiting_replay())
        except OSError:
            return  # A task that has a letter to write will say what is wrong with the folder.
        readdressing = set()
        for name in sorted(waiting):
            for task in self._tasks.values():
                me = task.me
                if name.is_for(me.id) and name.task_count != me.task_count:
                    readdressing.add(me.id)
                mine = name.is_for(me.id) and name.task_index % me.task_count == task.index
                if mine and name not in self._replaying:
                    task.deliver(name)
        self._host.readdressing = readdressing
        self._replaying = waiting


def _check_secrets(host: Host) -> None:
    """A missing secret stops the start, and not some call hours later."""
    settings = list(host.topology.config.values())
    for component in {host.plan.owners[task].id for task in host.nearby}:
        declared = host.topology.declarations[component]
        settings += [*declared.config.values(), *vars(declared.template).values()]
    for value in settings:
        if isinstance(value, Secret):
            value.reveal()
