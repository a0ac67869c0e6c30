"""Both ends of AvroSourceProtocol, from payload to payload."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from hashlib import md5

from pystorm.flume.avro.binary import Reader, event_array, sized, string
from pystorm.flume.avro.frames import Hold, ProtocolError
from pystorm.flume.events import Events

_STATUSES = ["OK", "FAILED", "UNKNOWN"]
_EVENT = "AvroFlumeEvent"
_FIELDS = [
    {"name": "headers", "type": {"type": "map", "values": "string"}},
    {"name": "body", "type": "bytes"},
]
_PARAMETERS = {
    "append": {"name": "event", "type": _EVENT},
    "appendBatch": {"name": "events", "type": {"type": "array", "items": _EVENT}},
}
PROTOCOL = json.dumps(
    {
        "protocol": "AvroSourceProtocol",
        "namespace": "org.apache.flume.source.avro",
        "types": [
            {"type": "enum", "name": "Status", "symbols": _STATUSES},
            {"type": "record", "name": _EVENT, "fields": _FIELDS},
        ],
        "messages": {
            name: {"request": [parameter], "response": "Status"}
            for name, parameter in _PARAMETERS.items()
        },
    },
    separators=(",", ":"),
).encode()
HASH = md5(PROTOCOL, usedforsecurity=False).digest()

_OURS = b"\2" + sized(PROTOCOL) + b"\2" + HASH + b"\0"
_MATCH_BOTH, _MATCH_CLIENT, _MATCH_NONE = b"\0\0\0\0", b"\2" + _OURS, b"\4" + _OURS
_OK, _FAILED, _ERROR = b"\0\0\0", b"\0\0\2", b"\0\1\0"
_GREETING = HASH + b"\2" + sized(PROTOCOL) + HASH + b"\0"
_APPEND_BATCH = b"\0" + string("appendBatch")
_MOST_KNOWN_CLIENTS = 256


class Responder:
    """The server's end of one connection.

    `known` has the hashes of clients' protocols, and is shared by all connections. `commit` says
    whether it has taken the events.
    """

    def __init__(self, known: set[bytes], commit: Callable[[Events], bool], hold: Hold) -> None:
        self._known = known
        self._commit = commit
        self._hold = hold
        self._greeted = False

    def answer(self, payload: bytes) -> bytes:
        with _reading(payload, self._hold) as request:
            greeting = b"" if self._greeted else self._greet(request)
            if not self._greeted:
                return greeting
            request.map()
            if not (name := request.string()):
                return greeting
            if name not in _PARAMETERS:
                return greeting + _ERROR + string(f"There is no message {name[:100]!r}.")
            events = request.event() if name == "append" else request.event_array()
            if not request.at_end:
                raise ProtocolError("A request goes on after its events.")
        return greeting + (_OK if self._commit(events) else _FAILED)

    def _greet(self, request: Reader) -> bytes:
        client = request.fixed(len(HASH))
        described = request.is_present() and request.sized()
        server = request.fixed(len(HASH))
        if request.is_present():
            request.map()
        if not described and client != HASH and client not in self._known:
            return _MATCH_NONE
        if len(self._known) < _MOST_KNOWN_CLIENTS:
            self._known.add(client)
        self._greeted = True
        return _MATCH_BOTH if server == HASH else _MATCH_CLIENT


class Requester:
    """The client's end of one connection. It sends its protocol unasked, to save a round trip."""

    def __init__(self) -> None:
        self.greeted = False

    def request(self, events: Events) -> bytes:
        return event_array(events, after=(b"" if self.greeted else _GREETING) + _APPEND_BATCH)

    def status(self, payload: bytes, hold: Hold) -> str:
        """OK, FAILED or UNKNOWN, or the text of the server's error."""
        with _reading(payload, hold) as reply:
            if not self.greeted:
                if reply.long() not in (0, 1):
                    raise ProtocolError("The server does not accept Flume's protocol.")
                if reply.is_present():
                    reply.sized()
                if reply.is_present():
                    reply.fixed(len(HASH))
                if reply.is_present():
                    reply.map()
                self.greeted = True
            reply.map()
            if reply.fixed(1) != b"\0":
                reply.long()
                return f"with the error {reply.string()[:1000]!r}"
            return dict(enumerate(_STATUSES)).get(reply.long(), "UNKNOWN")


@contextmanager
def _reading(payload: bytes, hold: Hold) -> Iterator[Reader]:
    try:
        yield Reader(payload, hold)
    except IndexError:
        raise ProtocolError("A payload has less than its counts and lengths declare.") from None
