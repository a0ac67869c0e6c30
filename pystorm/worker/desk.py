"""Where a worker keeps DRPC requests and signals for its tasks, and sends their answers from.

The queues are the worker's and not a task's, so what no task has taken outlasts a rollback.
"""

import re
import threading
from collections import defaultdict, deque
from collections.abc import Container, Iterable, Mapping
from contextlib import suppress
from time import monotonic
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec
import zmq

from pystorm.cluster.calls import (
    TICKET_PREFIX,
    Answer,
    Call,
    Verdict,
    address_of,
    local_answers,
    origin_of,
)
from pystorm.cluster.messages import Launch, Phase
from pystorm.engine.frames import Cause
from pystorm.topology.errors import PystormError
from pystorm.topology.limits import MAX_TUPLE_BYTES

if TYPE_CHECKING:
    from pystorm.cluster.keys import Keys
    from pystorm.worker.task import Task

_MAX_SIGNALS = 1000
_MAX_CALLERS = 32
_MAX_QUEUED_ANSWERS = 100_000
_LINGER_MS = 200
_TICKET = re.compile(re.escape(TICKET_PREFIX) + r"[^/\s]*/\w*/\w*/\d+")
_decode_call = msgspec.msgpack.Decoder(Call).decode


class _Request(NamedTuple):
    argument: str
    ticket: str
    deadline: float


class Desk:
    """Any thread may call."""

    def __init__(self, launch: Launch) -> None:
        self._place, self._sockets = launch.place.id, launch.sockets
        self._serves = any(each.drpc_function for each in launch.plan.components.values())
        self._lock = threading.RLock()
        self._requests = defaultdict[int, deque[_Request]](deque)
        self.signals = defaultdict[int, deque[bytes]](deque)
        self._last_taken: dict[tuple[str, int], str] = {}
        """The latest ticket, by its origin and by task."""
        self._last_heard: dict[str, str] = {}
        """The latest ticket that was sent to this place, by its origin."""
        self._callers: dict[str, zmq.Socket[bytes]] = {}
        """By origin, the longest unused first."""
        self._context: zmq.Context[zmq.Socket[bytes]] | None = None
        self._keys: Keys | None = None

    def open(self, context: zmq.Context[zmq.Socket[bytes]], keys: "Keys | None") -> None:
        self._context, self._keys = context, keys

    def close(self) -> None:
        with self._lock:
            self.chores(Phase.STOP)
            for ticket in self._last_heard.values():
                self._send(Answer(ticket, Verdict.LEFT, place=self._place))
            self._context = None
            while self._callers:
                self._callers.popitem()[1].close()

    def receive(self, message: bytes, place: int, tasks: Mapping[int, "Task"]) -> None:
        call = _decode_call(message)
        task = tasks.get(call.task) if place == self._place else None
        with self._lock:
            if place == self._place:
                self._last_heard[origin_of(call.ticket)] = call.ticket
            is_signal = isinstance(call.payload, bytes)
            if call.payload is None and place == self._place:
                self._send(Answer(call.ticket, Verdict.HERE, place=place))
            elif task and is_signal and not task.host.stopping and len(task.signals) < _MAX_SIGNALS:
                task.signals.append(call.payload)
                self._send(Answer(call.ticket, Verdict.DONE))
            elif task and not is_signal and task.host.phase is Phase.ACTIVE:
                request = _Request(call.payload, call.ticket, monotonic() + call.secs)
                self._requests[task.id].append(request)
            else:
                self._send(Answer(call.ticket, Verdict.NOT_HERE))
        if task:
            task.bell.ring()

    def take(self, task: "Task", most: int) -> list[tuple[str, str]]:
        queue, taken = self._requests.get(task.id), list[tuple[str, str]]()
        if queue:
            with self._lock:
                now = monotonic()
                while queue and len(taken) < most and not task.stopping:
                    argument, ticket, deadline = queue.popleft()
                    if deadline > now:
                        self._last_taken[origin_of(ticket), task.id] = ticket
                        taken.append((argument, ticket))
        return taken

    def answer(self, task: "Task", ticket: Any, text: str, failed: bool) -> None:
        verdict = Verdict.FAILED if failed else Verdict.DONE
        if not isinstance(text, str):
            raise PystormError(f"A DRPC answer is a string, not {type(text).__name__}.")
        if len(encoded := text.encode(errors="replace")) > MAX_TUPLE_BYTES:
            verdict, encoded = Verdict.FAILED, b"The result is over %d bytes." % MAX_TUPLE_BYTES
        sent = isinstance(ticket, str) and self._send(Answer(ticket, verdict, encoded.decode()))
        # A test's stand-in for the spout has no caller behind it.
        if not sent and not task.host.observer:
            raise PystormError(
                f"{task.me.id!r} got {ticket!r:.100} where a return-info belongs. Pass on the "
                "second field of the DRPCSpout's tuple as it is."
            )

    def fail_carried(self, values: Iterable[Any], cause: Cause) -> bool:
        """Fail the requests whose tickets are anywhere in a failed tuple's values or ids. Unlike a
        spout's `fail`, this tells the caller why, and works for tuples that are not tracked.

        Returns whether there were any.
        """
        told = False
        for ticket in set(_TICKET.findall(repr(list(values)))) if self._serves else ():
            reason = f"{cause.component!r}: {cause.error}".encode(errors="replace").decode()
            told |= self._send(Answer(ticket, Verdict.FAILED, reason))
        return told

    def lost(self, tasks: Container[int]) -> None:
        """Requests that these tasks have taken, or their answers, may be gone."""
        with self._lock:
            for origin, task in [key for key in self._last_taken if key[1] in tasks]:
                ticket = self._last_taken.pop((origin, task))
                self._send(Answer(ticket, Verdict.LOST, target=(self._place, task)))

    def chores(self, phase: Phase) -> None:
        with self._lock:
            now = monotonic()
            for queue in self._requests.values():
                alive = [request for request in queue if request.deadline > now]
                queue.clear()
                for request in alive:
                    if phase is Phase.ACTIVE:
                        queue.append(request)
                    else:
                        self._send(Answer(request.ticket, Verdict.NOT_HERE))

    def _send(self, answer: Answer) -> bool:
        """Returns whether the ticket is real."""
        origin = origin_of(answer.ticket)
        with self._lock:
            if self._context is None:
                return True
            socket = self._callers.pop(origin, None) or self._connect(self._context, origin)
            if socket is None:
                return False
            self._callers[origin] = socket
            if len(self._callers) > _MAX_CALLERS:
                self._callers.pop(next(iter(self._callers))).close()
            with suppress(zmq.Again):
                socket.send(msgspec.msgpack.encode(answer), zmq.NOBLOCK)
        return True

    def _connect(
        self, context: zmq.Context[zmq.Socket[bytes]], origin: str
    ) -> zmq.Socket[bytes] | None:
        if (address := address_of(origin, self._keys)) is None:
            return None
        socket = context.socket(zmq.PUSH)
        socket.linger, socket.sndhwm = _LINGER_MS, _MAX_QUEUED_ANSWERS
        socket.reconnect_ivl_max = 2000
        if self._keys:
            self._keys.as_client(socket)
        socket.connect(f"tcp://{address}" if self._keys else local_answers(self._sockets))
        return socket
