"""Sources of syslog messages, over TCP and UDP."""

import re
from collections.abc import Iterator, Sequence

from pystorm.flume import keys
from pystorm.flume.keys import Key, Keys
from pystorm.flume.sources.listener import TLS_KEYS, Listener, Overlong, lines_from
from pystorm.flume.sources.server import Connection, Server, UdpServer
from pystorm.flume.sources.syslog_format import FIELDS, SyslogParser

MAX_MESSAGE_BYTES = 1 << 20
_COUNT = re.compile(rb"\n?([1-9]\d{0,9}) (?=<)")
_PART_OF_COUNT = re.compile(rb"\n?(?:\d{1,10} ?)?")


def _fields(text: str) -> Sequence[str]:
    words = text.lower().replace(",", " ").split()
    if words in (["none"], ["false"], ["all"], ["true"]):
        return FIELDS if words[0] in ("all", "true") else ()
    if not set(words) <= set(FIELDS):
        raise ValueError(f"must be none, all, or some of {' '.join(FIELDS)}")
    return words


class _SyslogSource(Listener):
    """The `keep_fields` stay in the body, as well as becoming headers."""

    address_key = "host"
    keys = Keys(
        port=Key("port", keys.port),
        host="host",
        keep_fields=Key("keepFields", _fields),
        tuning="eventSize",
        unsupported=f"{TLS_KEYS} format.* clientIPHeader clientHostnameHeader",
    )

    def __init__(self, port: int, host: str | None = None, keep_fields: Sequence[str] = ()) -> None:
        super().__init__(port, host)
        self._parser = SyslogParser(keep_fields)

    def _post(self, messages: list[bytes]) -> None:
        with self.turn:
            self.post(self._parser.parse(filter(None, messages)))


class SyslogUdpSource(_SyslogSource):
    inbox_bytes = 16 << 20
    """Senders cannot be made to wait, and the system drops what is not read in time."""

    def listen(self, host: str) -> Server:
        return UdpServer(host, self.port, self._serve_datagrams, self.logger)

    def _serve_datagrams(self, datagrams: list[bytes]) -> None:
        self._post([each.removesuffix(b"\n") for each in datagrams])


class SyslogTcpSource(_SyslogSource):
    """A connection has a message to a line, or else each after its length, as in RFC 6587."""

    def serve(self, connection: Connection) -> None:
        first = b""
        while _PART_OF_COUNT.fullmatch(first) and (data := connection.receive_lines()):
            first += data
        if _COUNT.match(first):
            batches = _counted(connection, first)
        else:
            batches = lines_from(connection, MAX_MESSAGE_BYTES, first=first)
        for messages in batches:
            self._post(messages)


def _counted(connection: Connection, data: bytes) -> Iterator[list[bytes]]:
    unread = bytearray()
    while data:
        unread += data
        messages, at = [], 0
        while (count := _COUNT.match(unread, at)) and (size := int(count[1])) <= MAX_MESSAGE_BYTES:
            if count.end() + size > len(unread):
                break
            at = count.end() + size
            messages.append(bytes(unread[at - size : at]).removesuffix(b"\n"))
        if messages:
            yield messages
            connection.done(connection.held)
        if count and size > MAX_MESSAGE_BYTES:
            raise Overlong(f"It announced a message of more than {MAX_MESSAGE_BYTES:,} bytes.")
        if not count and not _PART_OF_COUNT.fullmatch(unread, at):
            raise ConnectionError("It began by sending each message's length, and then did not.")
        del unread[:at]
        connection.hold(len(unread))
        data = connection.receive_lines()
    if unread.strip():
        raise ConnectionError("It ended in the middle of a message.")
