"""The base of sources that listen on a port."""

from collections.abc import Callable, Iterator

from pystorm.flume.events import Events
from pystorm.flume.outlet import Refused
from pystorm.flume.sources.inbox import InboxSource
from pystorm.flume.sources.server import Connection, Server, TcpServer

TLS_KEYS = "ssl keystore* truststore* exclude-protocols include-protocols *-cipher-suites"
_LOOPBACK = "127.0.0.1"


class Overlong(ConnectionError):
    """A client has sent a line that is over the limit."""


class Listener(InboxSource):
    """A subclass defines `serve`, which answers by `commit`, or has no answers and calls `post`."""

    address_key = "bind"

    def __init__(self, port: int, bind: str | None = None) -> None:
        self.port = port
        self.bind = bind

    def serve(self, connection: Connection) -> None:
        """On the connection's own thread, until the client ends. Raise `OSError` to refuse it."""
        raise NotImplementedError

    def listen(self, host: str) -> Server:
        return TcpServer(host, self.port, self.serve, self.logger)

    def open(self) -> None:
        super().open()
        self.server = self.listen(self.bind or _LOOPBACK)
        hint = f" only. For other hosts to reach it, set {self.address_key}."
        where = f"{self.bind or _LOOPBACK}:{self.server.port}"
        self.logger.info("Listening on %s%s", where, "." if self.bind else hint)

    def end_input(self) -> None:
        self.server.stop()

    def commit(self, events: Events, connection: Connection) -> str | None:
        """Put them all, or return why not."""
        try:
            if events:
                self.put(events)
        except Refused as refusal:
            self.server.complain(f"Events from {connection.peer} are refused. {refusal}")
            return str(refusal)
        return None


def lines_from(
    connection: Connection, most: int, size: Callable[[bytes], int] = len, first: bytes = b""
) -> Iterator[list[bytes]]:
    """Lines as they arrive, less their LF. The client's last needs none.

    Those before one whose `size`, with its LF, is over `most` are given, and then it raises.
    """
    rest = bytearray()
    data = first or connection.receive_lines()
    while data:
        lines = data.split(b"\n")
        rest += lines[0]
        if len(lines) > 1:
            lines[0], rest = bytes(rest), bytearray(lines[-1])
        lines.pop()
        fitting = len(lines)
        if max(map(len, lines), default=0) >= most:
            fitting = next((at for at, line in enumerate(lines) if size(line) >= most), fitting)
        if fitting:
            yield lines[:fitting]
            connection.done(connection.held)
        if fitting < len(lines) or (len(rest) >= most and size(bytes(rest)) >= most):
            raise Overlong(f"It sent a line that is longer than {most:,}.")
        connection.hold(len(rest))
        data = connection.receive_lines()
    if rest:
        yield [bytes(rest)]
