"""A sink that sends its events to an Avro source, ours or Flume's."""

import socket
from time import monotonic
from typing import Literal, NamedTuple

from pystorm.flume import keys
from pystorm.flume.avro.calls import Requester
from pystorm.flume.avro.frames import MAX_FRAME_BYTES, Framer, ProtocolError
from pystorm.flume.events import Events
from pystorm.flume.inlet import Inlet
from pystorm.flume.keys import Key, Keys
from pystorm.flume.sink import Sink

_MAX_REPLY_BYTES = 1 << 20


def _timeout(text: str) -> float:
    return keys.positive(text) / 1000


class _Request(NamedTuple):
    events: Events
    serial: int
    frame: bytes


class AvroSink(Sink):
    """Times are in seconds. It connects with its first batch, and again after any failure.

    In an agent it encodes the next batch while it awaits an answer. That batch is sent only after
    an OK, as it would overtake one that is refused.
    """

    keys = Keys(
        hostname="hostname",
        port=Key("port", keys.whole(1, 65535)),
        batch_size=Key("batch-size", keys.positive),
        connect_timeout=Key("connect-timeout", _timeout),
        request_timeout=Key("request-timeout", _timeout),
        compression_type="compression-type",
        compression_level=Key("compression-level", keys.whole(0, 9)),
        reset_connection_interval="reset-connection-interval",
        tuning="maxIoWorkers",
        unsupported="ssl trust* *-protocols *-cipher-suites",
    )

    def __init__(
        self,
        hostname: str,
        port: int,
        batch_size: int = 100,
        connect_timeout: float = 20.0,
        request_timeout: float = 20.0,
        compression_type: Literal["none", "deflate"] = "none",
        compression_level: int = 6,
        reset_connection_interval: float = 0,
    ) -> None:
        self.batch_size = batch_size
        self._address = hostname, port
        self._connect_secs = connect_timeout
        self._request_secs = request_timeout
        self._level = compression_level if compression_type == "deflate" else None
        self._lifetime_secs = reset_connection_interval or float("inf")
        self._socket: socket.socket | None = None
        self._expires_at = 0.0
        self._ahead: _Request | None = None

    def deliver(self, events: Events) -> None:
        try:
            self._send(events, self.inlet)
        except OSError as error:
            self.close()
            where = "{}:{}".format(*self._address)
            reason = error.strerror or error
            raise ConnectionError(f"Sending to {where} failed: {reason}") from None

    def close(self) -> None:
        if self._socket:
            self._socket.close()
        self._socket = self._ahead = None

    def _send(self, events: Events, inlet: Inlet | None = None) -> None:
        if self._ahead and self._ahead.events is not events:
            self.close()  # The zlib stream cannot leave a frame out.
        sock = self._connected()
        request, self._ahead = self._ahead or self._request(events), None
        if request:
            began = monotonic()
            sock.settimeout(self._request_secs)
            sock.sendall(request.frame)
            left_secs = self._request_secs - (monotonic() - began)
            if inlet and self._requester.greeted and (following := inlet.take_ahead()):
                self._ahead = self._request(following)
            if (status := self._status(sock, request.serial, left_secs)) != "OK":
                hint = " It is stopping, or its channel is full or takes less than batch-size."
                raise ConnectionError(f"It answered {status}.{hint * (status == 'FAILED')}")
        elif len(events) > 1:
            self._send(events[: len(events) // 2])
            self._send(events[len(events) // 2 :])
        else:
            [(headers, body)] = events
            self.reject(headers, body, f"An Avro frame may have {MAX_FRAME_BYTES >> 20} MiB.")

    def _connected(self) -> socket.socket:
        if self._socket is None or monotonic() >= self._expires_at:
            self.close()
            self._socket = socket.create_connection(self._address, self._connect_secs)
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            self._framer, self._requester, self._serial = Framer(self._level), Requester(), 0
            self._expires_at = monotonic() + self._lifetime_secs
        return self._socket

    def _request(self, events: Events) -> _Request | None:
        """None if they are too large for one."""
        if len(payload := self._requester.request(events)) > MAX_FRAME_BYTES:
            return None
        self._serial = (self._serial + 1) % (1 << 31)
        return _Request(events, self._serial, self._framer.pack(self._serial, payload))

    def _status(self, sock: socket.socket, serial: int, secs: float) -> str:
        framer, deadline = self._framer, monotonic() + secs
        while not (reply := framer.take(_limit_reply)):
            if (left := deadline - monotonic()) <= 0:
                raise TimeoutError("timed out")
            sock.settimeout(left)
            if not (data := sock.recv(1 << 16)):
                raise ConnectionError(
                    "It closed the connection, as it also does if compression-type differs."
                )
            framer.feed(data)
            _limit_reply(framer.held)
        if reply[0] != serial:
            raise ProtocolError("It answered a request that was not made.")
        return self._requester.status(reply[1], _limit_reply)


def _limit_reply(size: int) -> None:
    if size > _MAX_REPLY_BYTES:
        raise ProtocolError("Its answer is too long to be an Avro source's.")
