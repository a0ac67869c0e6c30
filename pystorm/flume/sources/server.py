"""Listening sockets, for all the sources that have clients.

Each connection has a thread, so a client that is slow, or whose put waits, holds up no other, and
a batch goes from the socket to the channel with no hand-over. When connections or memory run out,
the client most to blame is dropped: turning the newest away would let a few lock all others out.
"""

import logging
import resource
import select
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from pystorm.topology.errors import PystormError

MAX_CONNECTIONS = 4096
MAX_HELD_BYTES = 256 << 20
STALL_SECS = 30.0
_RECEIVE_BYTES = 1 << 18
_FILES_WANTED = 1 << 15
_LINGER_SECS = 1.0
_STOP_SECS = 2.0
_COMPLAINT_SECS = 1.0


class Connection:
    """Whatever goes wrong with it is an `OSError`, which ends its thread."""

    def __init__(self, sock: socket.socket, peer: str, server: "TcpServer") -> None:
        self.peer = peer
        self.held = 0
        self.standing = False, time.monotonic()
        """Whether it has ever sent anything whole, and when it last did, or else connected."""
        self._socket = sock
        self._server = server
        self._dropped: str | None = None
        self._last_bytes: int | None = None
        """Once the source is stopping: how much more may be read."""

    def receive(self, most: int = _RECEIVE_BYTES) -> bytes:
        """Empty once the client has ended. It counts as held until `hold` or `done` says less.
        A client may be silent for long only while nothing is held."""
        return self._receive(min(most, _RECEIVE_BYTES), patient=False)

    def receive_lines(self) -> bytes:
        """The same for a stream, whose writer may pause within a line for any time. Little is
        taken, so that all clients can wait for a full channel and none need be dropped."""
        share = MAX_HELD_BYTES // 16 // max(self._server.clients, 1)
        return self._receive(min(share, _RECEIVE_BYTES), patient=True)

    def _receive(self, most: int, patient: bool) -> bytes:
        while True:
            try:
                data = self._socket.recv(most)
                break
            except TimeoutError:
                if self.held and not patient:
                    raise TimeoutError(f"It sent no more for {STALL_SECS:g} s.") from None
        if self._last_bytes is not None:
            if not data or self._last_bytes <= 0:
                raise ConnectionAbortedError("The source has stopped.")
            self._last_bytes -= len(data)
        self.hold(self.held + len(data))
        return data

    def send(self, data: bytes) -> None:
        self._socket.sendall(data)

    def hold(self, size: int) -> None:
        """Say how much memory the client's unfinished requests take."""
        self._server.account(self, size)
        if self._dropped:
            raise ConnectionAbortedError(self._dropped)

    def done(self, held: int = 0) -> None:
        """A request is dealt with."""
        self.standing = True, time.monotonic()
        self.hold(held)

    def drop(self, reason: str) -> None:
        self._dropped = reason
        self._shut(socket.SHUT_RDWR)

    def wind_up(self) -> None:
        """What has arrived is still read."""
        with suppress(OSError):
            self._last_bytes = self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF)
        self._shut(socket.SHUT_RD)

    def close(self) -> None:
        # Closing with input unread sends a reset, which can overtake our refusal.
        with self._socket as sock, suppress(OSError):
            sock.shutdown(socket.SHUT_WR)
            sock.settimeout(_LINGER_SECS)
            until = time.monotonic() + _LINGER_SECS
            while sock.recv(1 << 16) and time.monotonic() < until and self._last_bytes is None:
                pass

    def _shut(self, how: int) -> None:
        with suppress(OSError):
            self._socket.shutdown(how)


class Server:
    """A bound socket, and a thread that calls `_take` whenever something has come."""

    _last_takes = socket.SOMAXCONN
    """Enough to empty the system's queue at a stop."""

    def __init__(self, host: str, port: int, kind: int, logger: logging.Logger) -> None:
        self._logger = logger
        self._complain_at = 0.0
        self._socket = _bound(host, port, kind)
        self.port: int = self._socket.getsockname()[1]
        self._stopping, self._stopper = socket.socketpair()
        self._thread = threading.Thread(target=self._run, name=f"port {port}", daemon=True)
        self._thread.start()

    def complain(self, text: str) -> None:
        """Clients cannot flood the log."""
        if (now := time.monotonic()) >= self._complain_at:
            self._complain_at = now + _COMPLAINT_SECS
            self._logger.warning("%s", text)

    def stop(self) -> None:
        self._stopper.close()
        self._thread.join()
        self._stopping.close()
        self._socket.close()

    def _take(self) -> None:
        """Raises `BlockingIOError` if there is nothing."""
        raise NotImplementedError

    def _run(self) -> None:
        poll = select.poll()
        for each in self._socket, self._stopping:
            poll.register(each, select.POLLIN)
        while self._stopping.fileno() not in dict(poll.poll()):
            try:
                self._take()
            except BlockingIOError:
                pass
            except (OSError, RuntimeError) as error:
                self.complain(f"Port {self.port} cannot take a client: {error}")
                time.sleep(0.05)
        with suppress(OSError, RuntimeError):
            for _ in range(self._last_takes):
                self._take()


class UdpServer(Server):
    _last_takes = 100

    def __init__(
        self, host: str, port: int, serve: Callable[[list[bytes]], None], logger: logging.Logger
    ) -> None:
        self._serve = serve
        super().__init__(host, port, socket.SOCK_DGRAM, logger)

    def _take(self) -> None:
        datagrams = [self._socket.recv(1 << 16)]
        with suppress(BlockingIOError):
            for _ in range(255):
                datagrams.append(self._socket.recv(1 << 16))
        self._serve(datagrams)


class TcpServer(Server):
    def __init__(
        self, host: str, port: int, serve: Callable[[Connection], None], logger: logging.Logger
    ) -> None:
        self._serve = serve
        self._lock = threading.Lock()
        self._connections: dict[Connection, threading.Thread] = {}
        self._held = 0
        self._moved_at = 0.0
        self._most = min(MAX_CONNECTIONS, _allow_many_files() // 2)
        super().__init__(host, port, socket.SOCK_STREAM, logger)

    @property
    def clients(self) -> int:
        return len(self._connections)

    def account(self, connection: Connection, size: int) -> None:
        with self._lock:
            self._moved_at = time.monotonic()
            if connection in self._connections:
                self._held += size - connection.held
                connection.held = size
            while self._held > MAX_HELD_BYTES:
                self._drop(
                    max(self._connections, key=lambda each: each.held),
                    f"Requests may take {MAX_HELD_BYTES >> 20} MiB in all, and its took most.",
                )

    def stop(self) -> None:
        """Requests under way get their answers, or their senders would repeat them."""
        super().stop()
        with self._lock:
            running = dict(self._connections)
        for connection in running:
            connection.wind_up()
        self._moved_at = time.monotonic()
        for connection, thread in running.items():
            # Each has only so much left to read, so wait as long as any gets on.
            while thread.is_alive() and time.monotonic() < self._moved_at + _STOP_SECS:
                thread.join(0.1)
            connection.drop("The source has stopped.")

    def _take(self) -> None:
        sock, address = self._socket.accept()
        connection = Connection(sock, "{}:{}".format(*address), self)
        thread = threading.Thread(target=self._attend, args=[connection], daemon=True)
        sock.settimeout(STALL_SECS)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, True)
        with self._lock:
            if len(self._connections) >= self._most:
                self._drop(
                    min(self._connections, key=lambda each: each.standing),
                    f"There may be {self._most:,} clients, and it was the longest silent.",
                )
            thread.start()
            self._connections[connection] = thread

    def _attend(self, connection: Connection) -> None:
        try:
            self._serve(connection)
        except OSError as error:
            if connection.held or connection not in self._connections:
                self.complain(f"The connection from {connection.peer} is closed. {error}")
        finally:
            # It stays counted while it lingers, but its memory is free.
            self.account(connection, 0)
            connection.close()
            with self._lock:
                self._connections.pop(connection, None)

    def _drop(self, connection: Connection, reason: str) -> None:
        del self._connections[connection]
        self._held -= connection.held
        connection.drop(reason)


def _bound(host: str, port: int, kind: int) -> socket.socket:
    sock = None
    try:
        # IPv4 first, as Java has it: that is where clients of "localhost" look.
        family, *_, address = min(socket.getaddrinfo(host, port, type=kind))
        sock = socket.socket(family, kind)
        sock.setblocking(False)
        if kind == socket.SOCK_STREAM:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
            sock.bind(address)
            sock.listen(socket.SOMAXCONN)
        else:
            with suppress(OSError):  # Linux gives as much as it may, and macOS refuses.
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4 << 20)
            sock.bind(address)
    except (OSError, UnicodeError) as error:
        if sock:
            sock.close()
        raise PystormError(
            f"Cannot listen on {host}:{port}: {getattr(error, 'strerror', error)}. "
            "Give an address of this host, and a port that is free."
        ) from None
    return sock


def _allow_many_files() -> int:
    """The usual limit of 1,024 is too few for a collector. Returns the limit."""
    soft, hard = (
        _FILES_WANTED if each == resource.RLIM_INFINITY else each
        for each in resource.getrlimit(resource.RLIMIT_NOFILE)
    )
    if soft < (wanted := min(hard, _FILES_WANTED)):
        with suppress(ValueError, OSError):
            limits = wanted, resource.getrlimit(resource.RLIMIT_NOFILE)[1]
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
            return wanted
    return soft
