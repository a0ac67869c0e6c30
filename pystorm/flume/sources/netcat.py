"""A source of the lines that clients write to a TCP port."""

from pystorm.flume import keys
from pystorm.flume.events import Events
from pystorm.flume.keys import Key, Keys
from pystorm.flume.sources.listener import Listener, Overlong, lines_from
from pystorm.flume.sources.server import Connection
from pystorm.topology.limits import MAX_TUPLE_BYTES


class NetcatSource(Listener):
    """Answers each line with OK or FAILED. Without `ack_every_event`, clients wait for room."""

    keys = Keys(
        port=Key("port", keys.port),
        bind="bind",
        max_line_length=Key("max-line-length", keys.whole(1, MAX_TUPLE_BYTES)),
        ack_every_event="ack-every-event",
        encoding=Key("encoding", keys.utf8),
    )

    def __init__(
        self,
        port: int,
        bind: str | None = None,
        max_line_length: int = 512,
        ack_every_event: bool = True,
        encoding: str = "utf-8",
    ) -> None:
        super().__init__(port, bind)
        self._most = max_line_length
        self._acks = ack_every_event
        self._encoding = encoding

    def serve(self, connection: Connection) -> None:
        try:
            for lines in lines_from(connection, self._most, self._characters):
                if self._acks:
                    self._answer(lines, connection)
                else:
                    self.post(Events(lines))
        except Overlong:
            limit = f"{self._most} chars, including newline"
            connection.send(f"FAILED: Event exceeds the maximum length ({limit})\n".encode())
            raise

    def _answer(self, lines: list[bytes], connection: Connection) -> None:
        for at in range(0, len(lines), self.put_limit):
            events = Events(lines[at : at + self.put_limit])
            refusal = self.commit(events, connection)
            connection.send((f"FAILED: {refusal}\n" if refusal else "OK\n").encode() * len(events))

    def _characters(self, line: bytes) -> int:
        return len(line.decode(self._encoding, "replace"))
