"""A channel that keeps its events in memory."""

from pystorm.flume.channels.channel import Channel
from pystorm.flume.events import Events
from pystorm.flume.keys import Key, Keys, positive, whole


class MemoryChannel(Channel):
    keys = Keys(
        capacity=Key("capacity", positive),
        transaction_capacity=Key("transactionCapacity", positive),
        keep_alive="keep-alive",
        byte_capacity="byteCapacity",
        header_percent=Key("byteCapacityBufferPercentage", whole(0, 99)),
    )
    transaction_capacity = 100
    in_memory = True

    def __init__(
        self,
        capacity: int = 100,
        transaction_capacity: int | None = None,
        keep_alive: float = 3,
        byte_capacity: int = 0,
        header_percent: int = 20,
    ) -> None:
        """Only bodies count against `byte_capacity`, so a part of it is set aside for headers."""
        super().__init__(capacity, transaction_capacity, keep_alive)
        self._most_bytes = byte_capacity * (100 - header_percent) / 100
        self._bytes = 0

    def _fits(self, events: Events) -> bool:
        # An empty channel takes any put, which would otherwise block its source for ever.
        return super()._fits(events) and not (
            self._most_bytes and self.size and self._bytes + _bytes(events) > self._most_bytes
        )

    def _occupy(self, events: Events, sign: int) -> None:
        super()._occupy(events, sign)
        if self._most_bytes:
            self._bytes += sign * _bytes(events)


def _bytes(events: Events) -> int:
    return sum(map(len, events.bodies))
