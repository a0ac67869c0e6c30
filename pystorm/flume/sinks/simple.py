"""The sinks that keep nothing."""

from pystorm.flume.events import Events
from pystorm.flume.keys import Key, Keys, positive
from pystorm.flume.sink import Sink

_PRINTABLE = bytes(byte if 32 <= byte < 127 else ord(".") for byte in range(256))


class LoggerSink(Sink):
    """Logs each event's headers and the start of its body."""

    keys = Keys(max_bytes="maxBytesToLog")

    def __init__(self, max_bytes: int = 16) -> None:
        self._max_bytes = max_bytes

    def deliver(self, events: Events) -> None:
        for headers, bodies in events.runs():
            listed = ", ".join(f"{key}={value}" for key, value in headers.items())
            # A line break in a header would pass for another entry of the log.
            listed = "".join(char if char.isprintable() else "." for char in listed)
            for body in bodies:
                start = body[: self._max_bytes]
                digits, text = start.hex(" ").upper(), start.translate(_PRINTABLE).decode()
                self.logger.info("Event: { headers:{%s} body: %-47s %s }", listed, digits, text)


class NullSink(Sink):
    """Discards events."""

    keys = Keys(batch_size=Key("batchSize", positive), tuning="logEveryNEvents")

    def __init__(self, batch_size: int = 10_000) -> None:
        self.batch_size = batch_size

    def deliver(self, events: Events) -> None:
        pass
