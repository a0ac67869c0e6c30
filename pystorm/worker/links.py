"""Carries mail between tasks: by reference inside this worker, and over ZeroMQ to the others."""

import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress

import zmq

from pystorm.engine.frames import Envelope, Mail, decode_envelope, encode_envelope
from pystorm.engine.links import Arrival, LinkWatch
from pystorm.worker.host import Host
from pystorm.worker.task import LOSS, Task

# Credits bound what is queued. This only stops heartbeats to a dead peer from piling up for ever.
_MAX_QUEUED_MESSAGES = 100_000


class _Link:
    """The way to one other worker. Senders use it from their own threads, under its lock."""

    def __init__(self, context: zmq.Context[zmq.Socket[bytes]], address: str) -> None:
        self.lock = threading.Lock()
        self.number = 0
        self.socket = context.socket(zmq.PUSH)
        self.socket.setsockopt(zmq.LINGER, 0)
        self.socket.setsockopt(zmq.SNDHWM, _MAX_QUEUED_MESSAGES)
        self.socket.setsockopt(zmq.RECONNECT_IVL, 5)
        self.socket.setsockopt(zmq.RECONNECT_IVL_MAX, 50)
        self.socket.connect(address)


class Links:
    def __init__(
        self, context: zmq.Context[zmq.Socket[bytes]], host: Host, tasks: Mapping[int, Task]
    ) -> None:
        launch = host.launch
        self._host = host
        self._tasks = tasks
        self._index = launch.index
        self._generation = launch.generation
        self._watch = LinkWatch()
        self._inbox = context.socket(zmq.PULL)
        self._inbox.setsockopt(zmq.LINGER, 0)
        self._inbox.bind(launch.addresses[launch.index])
        self._links: dict[int, _Link] = {}
        self._link_to: dict[int, _Link] = {}
        for index, placement in enumerate(launch.assignment.workers):
            if index != launch.index:
                link = self._links[index] = _Link(context, launch.addresses[index])
                for first, last in placement.executors:
                    self._link_to |= dict.fromkeys(range(first, last + 1), link)
        self._unready = {launch.index, *self._links}
        self._ready = False

    def post(self, mail: Sequence[Mail]) -> None:
        near = []
        far: dict[_Link, list[Mail]] = {}
        for item in mail:
            if link := self._link_to.get(item.target):
                far.setdefault(link, []).append(item)
            else:
                near.append(item)
        for link, items in far.items():
            self._send(link, items)
        for item in near:
            self._tasks[item.target].deliver(item)

    def heartbeat(self, loss: bool = False) -> None:
        """Its number shows a peer whether the message before it was lost."""
        for link in self._links.values():
            self._send(link, [], loss)

    def announce_ready(self) -> None:
        if not self._ready:
            self._ready = True
            self.heartbeat()
            self._is_ready(self._index)

    def set_patience(self, secs: float) -> None:
        self._inbox.setsockopt(zmq.RCVTIMEO, round(secs * 1000))

    def receive(self) -> None:
        """Deliver one message, or give up after the time of `set_patience`."""
        try:
            envelope: Envelope = decode_envelope(self._inbox.recv())
        except zmq.Again:
            return
        arrival = self._watch.check(envelope)
        if arrival is Arrival.STALE:
            return
        if arrival is Arrival.AFTER_LOSS:
            self.heartbeat(loss=True)
        if arrival is Arrival.AFTER_LOSS or envelope.loss:
            for task in self._tasks.values():
                task.deliver(LOSS)
        if self._unready and envelope.ready:
            self._is_ready(envelope.worker)
        for item in envelope.mail:
            self._tasks[item.target].deliver(item)

    def close(self) -> None:
        self._inbox.close()
        for link in self._links.values():
            with link.lock:
                link.socket.close()

    def _is_ready(self, worker: int) -> None:
        self._unready.discard(worker)
        if not self._unready:
            self._host.all_ready = True
            for task in self._tasks.values():
                task.bell.ring()

    def _send(self, link: _Link, mail: list[Mail], loss: bool = False) -> None:
        with link.lock:
            link.number += 1
            envelope = Envelope(self._index, self._generation, link.number, self._ready, loss, mail)
            # A refused message leaves a gap in the numbers, and is recovered from like a lost one.
            with suppress(zmq.Again):
                if not link.socket.closed:
                    link.socket.send(encode_envelope(envelope), zmq.NOBLOCK)
