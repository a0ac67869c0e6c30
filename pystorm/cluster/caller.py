"""Sends DRPC requests and signals straight to workers, and hears their answers.

Routes are remembered, so a call to a connected worker involves neither Nimbus nor the store. Any
other call waits here for the next look-up. A call is never sent twice unless a worker has handed it
back unseen, or has said on leaving that it never read it. So one that was in flight at a crash is
failed.
"""

import os
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from math import inf
from time import monotonic

import msgspec
import zmq
from zmq.utils.monitor import recv_monitor_message

from pystorm.cluster.calls import (
    Addressee,
    Answer,
    Call,
    Route,
    Target,
    Verdict,
    check_request,
    local_answers,
    make_origin,
    shut_down,
)
from pystorm.cluster.daemon import Loop
from pystorm.cluster.keys import Keys
from pystorm.cluster.network import advertised_host, bind_address
from pystorm.cluster.rpc import hang_up, listen
from pystorm.cluster.wakeup import Wakeup
from pystorm.engine.frames import Envelope, encode_envelope
from pystorm.topology.errors import DRPCError, PystormError
from pystorm.topology.settings import Settings

Locate = Callable[[list[Addressee]], Sequence[Route]]

_CHORES_SECS = 0.1
_ROUTE_SECS = 1.0
# Answers come on another connection, so a worker's last ones may follow the news that it has gone.
_LAST_WORDS_SECS = 0.25
_LOST = "A worker or a connection was lost, or the topology stopped or rolled back, meanwhile."
_decode_answer = msgspec.msgpack.Decoder(Answer).decode


@dataclass
class _Line:
    """The way to one worker."""

    socket: zmq.Socket[bytes]
    monitor: zmq.Socket[bytes]
    connected: bool = False
    known: bool = False
    """The worker has answered a greeting. Only then does it get calls."""
    cut: bool = False


@dataclass(eq=False)
class _Pending:
    addressee: Addressee
    payload: str | bytes
    secs: float
    began: float = field(default_factory=monotonic)
    future: Future[str] = field(default_factory=Future)
    target: Target | None = None
    number: int = 0
    lost_at: float = inf


class Caller:
    """Any thread may call. With `keys` it serves a cluster, and listens on the first of the `ports`
    that is free; with `sockets`, the workers of that folder."""

    def __init__(
        self,
        settings: Settings,
        locate: Locate,
        keys: Keys | None = None,
        ports: Iterable[int] = (),
        sockets: str = "",
    ) -> None:
        self._settings, self._locate, self._keys, self._sockets = settings, locate, keys, sockets
        self._context = zmq.Context()
        self._inbox = self._context.socket(zmq.PULL)
        self._inbox.linger = 0
        address = ""
        if keys:
            port = listen(keys, self._inbox, bind_address(settings), ports)
            address = f"{advertised_host(settings)}:{port}"
        else:
            self._inbox.bind(local_answers(sockets))
        self._origin = make_origin(address, os.urandom(8).hex(), keys)
        self._lock = threading.RLock()
        self._numbers = count(1)
        self._routes: dict[Addressee, deque[Target]] = {}
        self._lines: dict[int, _Line] = {}
        self._waiting: dict[_Pending, None] = {}
        self._sent: dict[str, _Pending] = {}
        self._load = Counter[Addressee]()
        self._called_at = self._located_at = -inf
        self._stale = self._rewire = self._closed = False
        self._wakeup = Wakeup()
        self._finder = Loop("Finding tasks", self._find, _CHORES_SECS)
        self._thread = threading.Thread(target=self._listen, name="answers", daemon=True)
        self._finder.start()
        self._thread.start()

    def call_all(
        self, addressees: Iterable[Addressee], payload: bytes, secs: float
    ) -> list[Future[str]]:
        """No other call comes between these."""
        with self._lock:
            return [self._call(each, payload, secs) for each in addressees]

    def request(self, function: str, argument: str, timeout: float | None = None) -> Future[str]:
        """The future, which cannot be cancelled, gives the result or a `DRPCError`."""
        check_request(function, argument, timeout, self._settings.drpc_max_bytes)
        with self._lock:
            if self._load[function] >= (limit := self._settings.drpc_queue_size):
                raise DRPCError(
                    DRPCError.QUEUE_FULL,
                    f"{limit:,} requests for {function!r} await their answers. Try again later, "
                    "or raise drpc.queue.size.",
                )
            return self._call(function, argument, timeout or self._settings.drpc_timeout_secs)

    def _call(self, addressee: Addressee, payload: str | bytes, secs: float) -> Future[str]:
        pending = _Pending(addressee, payload, secs)
        pending.future.set_running_or_notify_cancel()
        if self._closed:
            raise shut_down()
        self._load[addressee] += 1
        self._called_at = pending.began
        if not self._send(pending):
            self._waiting[pending] = None
            self._finder.wake()
        return pending.future

    def reroute(self) -> None:
        """Look again now, so that calls do not go to workers that are about to exit."""
        self._stale = True
        self._finder.wake()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            everything = [*self._waiting, *self._sent.values()]
            self._fail(everything, DRPCError.SERVER_SHUTDOWN, "The server is shutting down.")
        self._wakeup.set()
        self._thread.join()
        self._finder.close()
        self._wakeup.close()

    def _send(self, pending: _Pending) -> bool:
        targets, number = self._routes.get(pending.addressee, deque()), next(self._numbers)
        for _ in range(len(targets)):
            targets.rotate(-1)
            target = targets[0]
            if (line := self._lines.get(target.place)) and line.known:
                left = pending.began + pending.secs - monotonic()
                call = Call(f"{self._origin}/{number}", target.task, pending.payload, left)
                if _post(line, target.place, call):
                    pending.target, pending.number = target, number
                    self._sent[call.ticket] = pending
                    return True
        return False

    def _send_waiting(self) -> None:
        self._waiting = {each: None for each in self._waiting if not self._send(each)}

    def _forget(self, pending: _Pending) -> Future[str]:
        self._waiting.pop(pending, None)
        self._sent.pop(f"{self._origin}/{pending.number}", None)
        self._load[pending.addressee] -= 1
        if not self._load[pending.addressee]:
            del self._load[pending.addressee]
        return pending.future

    def _fail(self, which: Iterable[_Pending], error: str, message: str) -> None:
        for pending in list(which):
            self._forget(pending).set_exception(DRPCError(error, message))

    def _find(self) -> None:
        """On a thread of its own, as Nimbus may be slow to answer."""
        with self._lock:
            # A refusal may be older than a call that comes during the look-up.
            asking = list(self._waiting)
            if not (asking or self._stale) and self._called_at < self._located_at + _ROUTE_SECS:
                return
            self._stale = False
            wanted = list({*self._routes, *(each.addressee for each in asking)})
            self._located_at = monotonic()
        try:
            routes = dict(zip(wanted, self._locate(wanted), strict=True))
        except PystormError as error:
            refusal = DRPCError.SERVER_SHUTDOWN, str(error)
            routes = {each: Route(refusal=refusal) for each in wanted if each not in self._routes}
        with self._lock:
            for addressee, route in routes.items():
                self._routes[addressee] = deque(route.targets)
                if route.refusal:
                    del self._routes[addressee]
            for pending in asking:
                why = routes.get(pending.addressee, Route()).refusal
                if why and pending in self._waiting:
                    self._fail([pending], *why)
            self._rewire = True
        self._wakeup.set()

    def _listen(self) -> None:
        poller, chores_at = zmq.Poller(), 0.0
        poller.register(self._inbox, zmq.POLLIN)
        poller.register(self._wakeup.fileno(), zmq.POLLIN)
        while not self._closed:
            ready = dict(poller.poll(round(_CHORES_SECS * 1000)))
            with self._lock:
                if self._inbox in ready:
                    self._hear(_decode_answer(self._inbox.recv()))
                    del ready[self._inbox]
                if ready:
                    self._wakeup.clear()
                    self._tend_lines(poller)
                if (now := monotonic()) >= chores_at:
                    chores_at = now + _CHORES_SECS
                    self._expire(now)
        for line in self._lines.values():
            hang_up(line.socket, line.monitor)
        self._inbox.close()
        self._context.term()

    def _hear(self, answer: Answer) -> None:
        origin, _, last = answer.ticket.rpartition("/")
        if origin != self._origin:
            return  # It is for an earlier server on this port.
        if answer.verdict is Verdict.LEFT:
            self._part_with(answer.place, int(last))
        elif answer.verdict is Verdict.HERE:
            if line := self._lines.get(answer.place):
                line.known = line.connected
                self._send_waiting()
        elif answer.verdict is Verdict.LOST:
            lost = (
                each
                for each in self._sent.values()
                if each.target and (each.target.place, each.target.task) == answer.target
                if each.number <= int(last)
            )
            self._fail(lost, DRPCError.FAILED_REQUEST, _LOST)
        elif pending := self._sent.pop(answer.ticket, None):
            if answer.verdict is Verdict.DONE:
                self._forget(pending).set_result(answer.text)
            elif answer.verdict is Verdict.FAILED:
                self._fail([pending], DRPCError.FAILED_REQUEST, answer.text)
            else:
                pending.lost_at, self._waiting[pending] = inf, None
                # It may be about to exit, so it gets no more calls unless a look-up names it again.
                with suppress(KeyError, ValueError):
                    self._routes[pending.addressee].remove(pending.target)  # type: ignore[arg-type]

    def _part_with(self, place: int, last_read: int) -> None:
        if line := self._lines.get(place):
            line.connected, line.known, line.cut = False, False, True
        for ticket, pending in list(self._sent.items()):
            if pending.target and pending.target.place == place and pending.number > last_read:
                del self._sent[ticket]
                pending.lost_at, self._waiting[pending] = inf, None
        self._wakeup.set()

    def _tend_lines(self, poller: zmq.Poller) -> None:
        targets = {each.place: each for route in self._routes.values() for each in route}
        for place, line in list(self._lines.items()):
            while not line.cut and line.monitor.poll(0):
                line.cut = recv_monitor_message(line.monitor)["event"] == zmq.EVENT_DISCONNECTED
                line.connected = not line.cut
            if line.cut or not (line.connected or place in targets):
                poller.unregister(line.monitor)
                hang_up(line.socket, line.monitor)
                del self._lines[place]
                for each in self._sent.values():
                    if each.target and each.target.place == place:
                        each.lost_at = min(each.lost_at, monotonic() + _LAST_WORDS_SECS)
            elif line.connected and not line.known:
                _post(line, place, Call(f"{self._origin}/{next(self._numbers)}", 0, None, 0))
        if self._rewire:
            self._rewire = False
            for place in targets.keys() - self._lines.keys():
                self._lines[place] = self._connect(targets[place])
                poller.register(self._lines[place].monitor, zmq.POLLIN)
        self._send_waiting()

    def _connect(self, target: Target) -> _Line:
        socket = self._context.socket(zmq.PUSH)
        socket.linger, socket.reconnect_ivl, socket.reconnect_ivl_max = 0, 5, 200
        monitor = socket.get_monitor_socket(zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED)
        if self._keys:
            self._keys.as_client(socket)
            socket.connect(f"tcp://{target.host}:{target.port}")
        else:
            socket.connect(f"ipc://{self._sockets}/{target.port}")
        return _Line(socket, monitor)

    def _expire(self, now: float) -> None:
        for pending in [*self._waiting, *self._sent.values()]:
            if now >= pending.lost_at:
                self._fail([pending], DRPCError.FAILED_REQUEST, _LOST)
            elif now >= pending.began + pending.secs:
                what = "No worker took it" if pending in self._waiting else "No answer came"
                message = f"{what} within {pending.secs:g} s."
                self._fail([pending], DRPCError.SERVER_TIMEOUT, message)


def _post(line: _Line, place: int, call: Call) -> bool:
    envelope = Envelope(0, place, 0, 0, False, False, [], call=msgspec.msgpack.encode(call))
    try:
        line.socket.send(encode_envelope(envelope), zmq.NOBLOCK)
    except zmq.Again:
        return False
    return True
