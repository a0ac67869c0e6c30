"""A sink that sends its events to an Avro source, ours or Flume's."""

import socket
from time import monotonic
from typing import Literal

from pystorm.flume import keys
from pystorm.flume.avro.calls import Requester
from pystorm.flume.avro.frames import MAX_FRAME_BYTES, Framer, ProtocolError
from pystorm.flume.events import Events
from pystorm.flume.keys import Key, Keys
from pystorm.flume.sink import Sink

_MAX_REPLY_BYTES = 1 << 20


def _timeout(text: str) -> float:
    return keys.positive(text) / 1000


class AvroSink(Sink):
    """Times are in seconds. It connects with its first batch, and again after any failure."""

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

    def deliver(self, events: Events) -> None:
        try:
            self._send(events)
        except OSError as error:
            self.close()
            where = "{}:{}".format(*self._address)
            reason = error.strerror or error
            raise ConnectionError(f"Sending to {where} failed: {reason}") from None

    def close(self) -> None:
        if self._socket:
            self._socket.close()
        self._socket = None

    def _send(self, events: Events) -> None:
        sock = self._connected()
        request = self._requester.request(events)
        if len(request) <= MAX_FRAME_BYTES:
            if (status := self._call(sock, request)) != "OK":
                hint = " It is stopping, or its channel is full or takes less than batch-size."
                raise ConnectionError(f"It answered {status}.{hint * (status == 'FAILED')}")
        elif len(events) > 1:
            del request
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

    def _call(self, sock: socket.socket, request: bytes) -> str:
        self._serial = (self._serial + 1) % (1 << 31)
        framer, deadline = self._framer, monotonic() + self._request_secs
        sock.settimeout(self._request_secs)
        sock.sendall(framer.pack(self._serial, request))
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
        if reply[0] != self._serial:
            raise ProtocolError("It answered a request that was not made.")
        return self._requester.status(reply[1], _limit_reply)


def _limit_reply(size: int) -> None:
    if size > _MAX_REPLY_BYTES:
        raise ProtocolError("Its answer is too long to be an Avro source's.")
