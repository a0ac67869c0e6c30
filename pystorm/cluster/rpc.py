"""Calls between clients and daemons: msgpack over encrypted ZeroMQ. Nothing is unpickled."""

import inspect
import logging
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, get_type_hints

import msgspec
import zmq
from msgspec import Raw, Struct
from zmq.utils.monitor import recv_monitor_message

from pystorm.cluster.keys import Keys, WrongSecret
from pystorm.cluster.store import Unavailable
from pystorm.cluster.wakeup import Wakeup
from pystorm.topology.errors import AlreadyAlive, DRPCError, InvalidTopology, NotAlive, PystormError

logger = logging.getLogger("pystorm")

MAX_MESSAGE_BYTES = 256 << 20
CONNECT_SECS = 2.0
_HANDLERS = 16
_UNREADABLE = msgspec.DecodeError, ValueError, TypeError, AttributeError, KeyError, RecursionError
_REFUSALS = (
    zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_AUTH
)


class NotLeader(Unavailable):
    """Its message is the leader's address, or empty while there is none."""


class Unreachable(Unavailable):
    """The call was not sent."""


_ERRORS: dict[str, Callable[[str], PystormError]] = {
    cls.__name__: cls for cls in (AlreadyAlive, InvalidTopology, NotAlive, NotLeader, Unavailable)
}
_ERRORS["DRPCError"] = lambda text: DRPCError(*text.split(": ", 1))


class _Request(Struct):
    method: str
    arguments: dict[str, Raw]


class _Reply(Struct):
    result: Raw = Raw(b"\xc0")
    error: tuple[str, str] | None = None


def listen(keys: Keys, socket: zmq.Socket[bytes], address: str, ports: Iterable[int]) -> int:
    """Admit holders of the secret on the first free port, or end the socket's context."""
    keys.guard(socket.context)
    socket.linger = 0
    socket.maxmsgsize = MAX_MESSAGE_BYTES
    keys.as_server(socket)
    for port in ports:
        try:
            socket.bind(f"tcp://{address}:{port}")
            return int(socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])
        except zmq.ZMQError as error:
            problem = f"Cannot listen on {address}:{port}: {zmq.strerror(error.errno or 0)}."
    socket.close()
    socket.context.term()
    raise PystormError(
        f"{problem} Is another daemon running? Check the port and storm.local.hostname."
    )


class Server:
    """Answers with the public methods of `service`, whose annotations check the arguments."""

    def __init__(self, keys: Keys, address: str, ports: Iterable[int]) -> None:
        """Listens on the first of the `ports` that is free. Port 0 is any."""
        self._context = zmq.Context()
        self._socket = self._context.socket(zmq.ROUTER)
        self.port = listen(keys, self._socket, address, ports)
        self._replies: deque[list[bytes]] = deque()
        self._wakeup = Wakeup()
        self._closed = False

    def serve(self, service: object) -> None:
        with ThreadPoolExecutor(_HANDLERS, "rpc") as pool:
            while not self._closed:
                zmq.select([self._socket, self._wakeup], [], [])
                self._wakeup.clear()
                while self._replies:
                    self._socket.send_multipart(self._replies.popleft())
                while self._socket.poll(0):
                    pool.submit(self._answer, service, *self._socket.recv_multipart()[:2])
        self._socket.close()
        self._context.term()

    def close(self) -> None:
        self._closed = True
        self._wakeup.set()

    def _answer(self, service: object, caller: bytes, message: bytes) -> None:
        self._reply(caller, lambda: _dispatch(service, message))

    def _reply(self, caller: bytes, compute: Callable[[], Any]) -> None:
        try:
            if isinstance(result := compute(), Future):
                # What takes long must not keep one of the few handlers.
                result.add_done_callback(lambda done: self._reply(caller, done.result))
                return
            reply = _Reply(Raw(msgspec.msgpack.encode(result)))
        except PystormError as error:
            reply = _Reply(error=(type(error).__name__, str(error)))
        except Exception as error:
            logger.exception("A request failed")
            reply = _Reply(error=("", f"The daemon failed: {error!r}. See its log."))
        self._replies.append([caller, msgspec.msgpack.encode(reply)])
        self._wakeup.set()


def _dispatch(service: object, message: bytes) -> Any:
    try:
        request = msgspec.msgpack.decode(message, type=_Request)
        if request.method.startswith("_"):
            raise AttributeError(request.method)
        method: Callable[..., Any] = getattr(service, request.method)
        hints = get_type_hints(method)
        arguments = {
            name: msgspec.msgpack.decode(value, type=hints[name])
            for name, value in request.arguments.items()
        }
        inspect.signature(method).bind(**arguments)
    except _UNREADABLE as error:
        raise PystormError(
            f"The daemon cannot read the request ({error}). Is its pystorm older?"
        ) from None
    return method(**arguments)


class Connection:
    """To one daemon, for one thread at a time."""

    def __init__(self, keys: Keys, address: str) -> None:
        self.address = address
        self._keys = keys
        self._sockets: tuple[zmq.Socket[bytes], zmq.Socket[bytes]] | None = None

    def __enter__(self) -> "Connection":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def call(
        self, method: str, result: Any = Any, /, *, timeout: float | None = 15, **arguments: Any
    ) -> Any:
        if self._sockets and self._sockets[1].poll(0):
            self.close()  # The daemon has gone since the last call.
        socket, monitor = self._sockets = self._sockets or dial(
            self._keys, self.address, zmq.DEALER
        )
        encoded = {name: Raw(msgspec.msgpack.encode(value)) for name, value in arguments.items()}
        try:
            socket.send(msgspec.msgpack.encode(_Request(method, encoded)))
            if socket not in zmq.select([socket, monitor], [], [], timeout)[0]:
                raise Unavailable(f"{self.address} did not answer.")
            reply = msgspec.msgpack.decode(socket.recv(), type=_Reply)
        except BaseException:
            # After a timeout or Ctrl-C, a late answer would be taken for that of the next call.
            self.close()
            raise
        if reply.error:
            raise _ERRORS.get(reply.error[0], PystormError)(reply.error[1])
        return msgspec.msgpack.decode(reply.result, type=result)

    def close(self) -> None:
        if self._sockets:
            hang_up(*self._sockets)
        self._sockets = None


def dial(
    keys: Keys, address: str, kind: int, secs: float = CONNECT_SECS
) -> tuple[zmq.Socket[bytes], zmq.Socket[bytes]]:
    """A socket whose handshake has succeeded, and one that becomes readable if it is cut."""
    # A daemon that dies during the handshake looks like one that refuses it, but only once.
    with suppress(WrongSecret):
        return _shake_hands(keys, address, kind, secs)
    return _shake_hands(keys, address, kind, secs)


def _shake_hands(
    keys: Keys, address: str, kind: int, secs: float
) -> tuple[zmq.Socket[bytes], zmq.Socket[bytes]]:
    socket: zmq.Socket[bytes] = zmq.Context.instance().socket(kind)
    socket.linger = 0
    keys.as_client(socket)
    refused = zmq.EVENT_CONNECT_RETRIED | zmq.EVENT_CLOSED
    monitor = socket.get_monitor_socket(
        zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED | _REFUSALS | refused
    )
    event = 0
    try:
        socket.connect(f"tcp://{address}")
        if monitor.poll(round(secs * 1000)):
            event = recv_monitor_message(monitor)["event"]
    except zmq.ZMQError:
        pass  # The address is malformed, which the message below shows.
    if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
        return socket, monitor
    hang_up(socket, monitor)
    if event & (_REFUSALS | zmq.EVENT_DISCONNECTED):
        raise WrongSecret(address)
    raise Unreachable(f"Nothing answers at {address}.")


def hang_up(socket: zmq.Socket[bytes], monitor: zmq.Socket[bytes], linger_ms: int = 0) -> None:
    socket.disable_monitor()
    monitor.close(0)
    socket.close(linger_ms)
