"""A source of the events that clients POST as JSON."""

import io
import re
from collections.abc import Callable
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any

import msgspec

from pystorm.flume import keys
from pystorm.flume.events import Events, Headers
from pystorm.flume.keys import BadArgument, Key, Keys
from pystorm.flume.sources.listener import TLS_KEYS, Listener
from pystorm.flume.sources.server import Connection

MAX_BODY_BYTES = 16 << 20
_JSON_HANDLER = "org.apache.flume.source.http.JSONHandler"
_FORM = 'Send a JSON array of {"headers": {"name": "value"}, "body": "text"}.'
_CHUNK = re.compile(rb"([0-9A-Fa-f]{1,16})(?:[; \t][^\n]*)?\r?\n")
_OBJECT_BYTES, _MEMBER_BYTES = 200, 80


class _Event(msgspec.Struct, gc=False):
    body: str
    headers: dict[str, str | int | float | bool] | None = None


_decode = msgspec.json.Decoder(list[_Event]).decode


class HttpSource(Listener):
    """A request is one transaction: 200 if committed, 400 if malformed and 503 if refused."""

    keys = Keys(
        port=Key("port", keys.port),
        bind="bind",
        handler="handler",
        tuning="QueuedThreadPool.* HttpConfiguration.* ServerConnector.*",
        unsupported=f"{TLS_KEYS} enableSSL excludeProtocols SslContextFactory.*",
    )

    def __init__(self, port: int, bind: str | None = None, handler: str = _JSON_HANDLER) -> None:
        super().__init__(port, bind)
        if handler != _JSON_HANDLER:
            raise BadArgument("handler", f"can only be {_JSON_HANDLER}. Remove it.")

    def serve(self, connection: Connection) -> None:
        _Requests(connection, self.commit).handle()


class _Refusal(Exception):
    """Has a status and a reason."""


class _Input(io.RawIOBase):
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._connection.receive(len(buffer))
        buffer[: len(data)] = data
        return len(data)


class _Output(io.BytesIO):
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def flush(self) -> None:
        if data := self.getvalue():
            self.seek(0)
            self.truncate()
            self._connection.send(data)


class _Requests(BaseHTTPRequestHandler):
    protocol_version = default_request_version = "HTTP/1.1"
    error_message_format, error_content_type = "%(message)s\n", "text/plain"

    def __init__(
        self, connection: Connection, commit: Callable[[Events, Connection], str | None]
    ) -> None:
        self._connection = connection
        self._commit = commit
        self.rfile, self.wfile = io.BufferedReader(_Input(connection)), _Output(connection)

    def handle(self) -> None:
        super().handle()
        self.wfile.flush()

    def log_message(self, format: str, *args: Any) -> None:
        """The client is told what was wrong."""

    def handle_expect_100(self) -> bool:
        """Left to `do_POST`, which may refuse instead."""
        return True

    def do_POST(self) -> None:
        try:
            events = self._events(self._body())
        except _Refusal as refusal:
            self.close_connection = True
            self._reply(*refusal.args)
            return
        reason = self._commit(events, self._connection)
        self._reply(HTTPStatus.SERVICE_UNAVAILABLE if reason else HTTPStatus.OK, reason)
        self._connection.done()

    def _reply(self, status: HTTPStatus, reason: str | None) -> None:
        text = f"{reason}\n".encode() if reason else b""
        self.send_response_only(status)
        self.send_header("Content-Type", "text/plain; charset=utf-8")
        self.send_header("Content-Length", str(len(text)))
        self.send_header("Connection", "close" if self.close_connection else "keep-alive")
        self.end_headers()
        self.wfile.write(text)
        self.wfile.flush()

    def _body(self) -> bytes:
        coding = self.headers.get("Transfer-Encoding", "").lower()
        length = ",".join(self.headers.get_all("Content-Length", ["0"])).strip()
        if coding not in ("", "chunked") or not re.fullmatch("[0-9]{1,18}", length):
            raise _Refusal(HTTPStatus.BAD_REQUEST, "Give one Content-Length, or send chunks.")
        _check_size(int(length))
        if self.headers.get("Expect", "").lower() == "100-continue":
            self.wfile.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            self.wfile.flush()
        return self._chunks() if coding else self._exactly(int(length))

    def _chunks(self) -> bytes:
        body = bytearray()
        while line := _CHUNK.fullmatch(self.rfile.readline(1024)):
            _check_size(len(body) + (size := int(line[1], 16)))
            if not size:
                while self.rfile.readline(1024).strip():
                    pass
                return bytes(body)
            body += self._exactly(size)
            if self.rfile.readline(2).strip():
                break
        raise _Refusal(HTTPStatus.BAD_REQUEST, "A chunk is malformed.")

    def _exactly(self, size: int) -> bytes:
        if len(data := self.rfile.read(size)) < size:
            raise _Refusal(HTTPStatus.BAD_REQUEST, "The body is shorter than was declared.")
        return data

    def _events(self, body: bytes) -> Events:
        objects = _OBJECT_BYTES * body.count(b"{") + _MEMBER_BYTES * body.count(b":")
        self._connection.hold(3 * len(body) + objects)
        charset = self.headers.get_content_charset("utf-8")
        if not re.fullmatch("utf-?(8|16|32)(-?[bl]e)?|us-ascii|iso-8859-1", charset):
            raise _Refusal(HTTPStatus.BAD_REQUEST, "The charset is not supported. Use UTF-8.")
        try:
            given = _decode(body.decode(charset).removeprefix("\ufeff"))
        except (ValueError, LookupError, RecursionError, msgspec.DecodeError) as error:
            raise _Refusal(HTTPStatus.BAD_REQUEST, f"{error}. {_FORM}") from None
        bodies = [event.body.encode() for event in given]
        if not any(event.headers for event in given):
            return Events(bodies)
        return Events(bodies, [_as_text(event.headers or {}) for event in given])


def _as_text(headers: dict[str, Any]) -> Headers:
    """Flume takes `"timestamp": 1340459193234` too."""
    for name, value in headers.items():
        if type(value) is not str:
            headers[name] = msgspec.json.encode(value).decode()
    return headers


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        limit = f"A request may have {MAX_BODY_BYTES >> 20} MiB. Send fewer events in each."
        raise _Refusal(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, limit)
