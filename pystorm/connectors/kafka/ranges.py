"""Reads given ranges of offsets, once. It joins no group and commits nothing."""

import threading
from collections.abc import Iterator, Mapping
from time import monotonic

from pystorm.connectors.kafka.cluster import Leaders, Partition, describe
from pystorm.connectors.kafka.config import Address, ClientConfig
from pystorm.connectors.kafka.reader import Reader
from pystorm.connectors.kafka.records import Fetched, Records
from pystorm.connectors.kafka.topics import Topics
from pystorm.topology.errors import Halt

Ranges = Mapping[Partition, range]
# A range ends within a batch. If that is larger, the broker sends it when it is asked for first.
_BATCH_BYTES = 300_000
_MOST_RECORDS = 32_768


class RangeReader(Reader):
    def __init__(self, config: ClientConfig, leaders: Leaders, ranges: Ranges) -> None:
        super().__init__(config, Topics([topic for topic, _ in ranges]), until_end=True)
        self._bytes_an_offset = 100
        self._arrived = threading.Event()
        self._leaders = {partition: leaders[partition] for partition in ranges}
        self.ends = {partition: offsets.stop for partition, offsets in ranges.items()}
        self.begin({partition: offsets.start for partition, offsets in ranges.items()})

    def read(self, poll_secs: float, patience_secs: float) -> Iterator[Records | None]:
        """Each partition's in order, and None for each poll that brings nothing."""
        heard_at = monotonic()
        while not self.at_end:
            self._arrived.clear()
            if records := self.take(_MOST_RECORDS):
                yield records
                heard_at = monotonic()
            elif monotonic() - heard_at > patience_secs:
                silence = f"Kafka has sent no message for {patience_secs:g} s."
                raise ConnectionError(f"{silence} {self.trouble or ''}".strip())
            elif not self._arrived.wait(poll_secs):
                yield None

    def _bytes_left(self, partition: Partition) -> float:
        offsets = self.ends[partition] - self._wanted[partition]
        return offsets * self._bytes_an_offset + _BATCH_BYTES

    def _add(self, fetched: Fetched) -> None:
        if offsets := fetched.next_offset - fetched.first:
            self._bytes_an_offset = fetched.size // offsets + 1
        super()._add(fetched)
        self._arrived.set()

    async def _cross_gap(self, partition: Partition, leader: Address, offset: int) -> None:
        raise Halt(
            f"Kafka has removed offset {offset} of {describe(partition)} before it was read. Try "
            "again, leaving out the oldest messages if they keep expiring."
        )
