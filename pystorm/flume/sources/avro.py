"""A source of the events that Avro sinks and Flume's clients send."""

from typing import Literal

from pystorm.flume import keys
from pystorm.flume.avro.calls import Responder
from pystorm.flume.avro.frames import Framer
from pystorm.flume.keys import Key, Keys
from pystorm.flume.sources.listener import TLS_KEYS, Listener
from pystorm.flume.sources.server import Connection


class AvroSource(Listener):
    keys = Keys(
        port=Key("port", keys.port),
        bind="bind",
        compression_type="compression-type",
        tuning="threads",
        unsupported=f"{TLS_KEYS} ipFilter ipFilterRules",
    )

    def __init__(
        self,
        port: int,
        bind: str | None = None,
        compression_type: Literal["none", "deflate"] = "none",
    ) -> None:
        super().__init__(port, bind)
        self._level = 1 if compression_type == "deflate" else None
        self._known: set[bytes] = set()

    def serve(self, connection: Connection) -> None:
        framer = Framer(self._level)
        responder = Responder(
            self._known, lambda events: not self.commit(events, connection), connection.hold
        )
        while data := connection.receive():
            framer.feed(data)
            while frame := framer.take(connection.hold):
                connection.send(framer.pack(frame[0], responder.answer(frame[1])))
                connection.done(framer.held)
