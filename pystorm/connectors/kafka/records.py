"""Turns the bytes of a fetch into the records that a reader may see, in columns. No I/O."""

import struct
from bisect import bisect_left
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, reduce
from itertools import chain, islice
from operator import attrgetter, iconcat
from typing import Any

import google_crc32c
from aiokafka.record.memory_records import MemoryRecords

from pystorm.connectors.kafka.cluster import Partition, describe
from pystorm.connectors.kafka.header_names import mended
from pystorm.topology.errors import Halt

_OFFSET = attrgetter("offset")
# A batch's length, which counts from its own end, its format version, and its checksum.
_ENVELOPE = struct.Struct(">8xi4xbI")
_BEFORE_LENGTH_ENDS = 12
_MOST_UNPACKED_BYTES = 4 << 20


class Records:
    """Neighbouring records of one partition, not yet decoded. There may be none.

    A column is made when it is first asked for.
    """

    def __init__(self, partition: Partition, next_offset: int) -> None:
        self.partition, self.next_offset = partition, next_offset
        """Where to go on after them. Offsets have gaps, so it may be well past the last."""
        self.values: list[bytes | None] = []
        self.has_tombstones = False
        """Some value is None."""
        self.size = 0
        """The bytes of the values, and about those of the keys and headers that are kept."""
        self._spans: list[Sequence[int]] = []
        self._taken: list[Any] = []

    def add(self, run: list[Any], bare: bool) -> None:
        """Some of aiokafka's records. If `bare`, only their values and offsets are kept, which lets
        the rest be freed while it is in the cache."""
        values = [record.value for record in run]
        self.values += values
        try:
            self.size += sum(map(len, values))
        except TypeError:
            self.size += sum(map(len, filter(None, values)))
            self.has_tombstones = True
        self.next_offset = run[-1].offset + 1
        span = range(run[0].offset, self.next_offset)
        self._spans.append(span if len(span) == len(run) else list(map(_OFFSET, run)))
        if not bare:
            self._taken += run
            first = run[0]
            if first.key:
                self.size += len(run) * len(first.key)
            for _, value in first.headers:
                self.size += len(run) * len(value or b"")

    @cached_property
    def offsets(self) -> list[int]:
        return reduce(iconcat, self._spans, [])

    @cached_property
    def millis(self) -> list[int | None]:
        return [record.timestamp for record in self._taken]

    @cached_property
    def timestamps(self) -> list[float | None]:
        """In epoch seconds."""
        return [None if (ms := record.timestamp) is None else ms / 1000 for record in self._taken]

    @cached_property
    def keys(self) -> list[bytes | None]:
        return [record.key for record in self._taken]

    @cached_property
    def headers(self) -> list[list[tuple[str, bytes | None]]]:
        return [record.headers for record in self._taken]


class Fetched:
    """One partition's part of a fetch. Its batches stay compressed until they are taken."""

    def __init__(
        self,
        partition: Partition,
        offset: int,
        data: bytes,
        aborted: Iterable[tuple[int, int]] = (),
        stop: int | None = None,
    ) -> None:
        """`aborted` has the producer and first offset of each transaction to leave out. Records
        before `offset`, and from `stop` on, are left out too."""
        self.partition = partition
        self.size = len(data)
        self.next_offset = self.first = offset
        self.batches: deque[tuple[Any, slice]] = deque()
        """With where each lies in the data."""
        self._data, self._due = data, offset
        self._rest: Iterator[Any] | None = None
        self._ahead: list[Any] = []
        """The next record of the first batch, which shows that it has more."""
        upcoming = sorted(aborted, key=lambda each: each[1], reverse=True)
        aborting, at = set(), 0
        # The broker may cut the last batch short, and then it is not returned here.
        for batch in iter(MemoryRecords(data).next_batch, None):
            length, version, crc = _ENVELOPE.unpack_from(data, at)
            place = slice(at, at := at + _BEFORE_LENGTH_ENDS + length)
            covered = data[place.start + _ENVELOPE.size : at]
            # aiokafka's own CRC-32C takes ten times as long.
            if not (google_crc32c.value(covered) == crc if version == 2 else batch.validate_crc()):
                raise ConnectionError(
                    f"Kafka sent damaged data for {describe(partition)}, "
                    f"at offset {self.next_offset}."
                )
            while upcoming and upcoming[-1][1] < batch.next_offset:
                aborting.add(upcoming.pop()[0])
            if batch.is_control_batch:
                aborting.discard(batch.producer_id)
            elif not (batch.is_transactional and batch.producer_id in aborting):
                self.batches.append((batch, place))
            self.next_offset = max(batch.next_offset, offset)
        if stop is not None:
            self.next_offset = min(self.next_offset, stop)

    @property
    def exhausted(self) -> bool:
        return not self.batches

    def take(self, most: int, bare: bool = False) -> Records:
        """Only these are made into objects, so that they are still in the cache when used."""
        records = Records(self.partition, self.next_offset)
        try:
            # A few compressed bytes can hold many large records.
            while self.batches and records.size < _MOST_UNPACKED_BYTES:
                if not (room := most - len(records.values)):
                    break
                if run := self._next_run(room):
                    records.add(run, bare)
        except Exception as error:
            raise Halt(
                f"A batch of {describe(self.partition)} before offset {self.next_offset} "
                f"breaks Kafka's record format: {error}"
            ) from error
        if self.exhausted:
            records.next_offset = self.next_offset
        return records

    def _next_run(self, most: int) -> list[Any]:
        # Asking a batch for an iterator a second time would start it again.
        rest = self._rest = self._rest or chain(self.batches[0][0])
        run = self._ahead
        try:
            run += islice(rest, most - len(run))
            self._ahead = list(islice(rest, 1))
        except UnicodeDecodeError:
            again = MemoryRecords(mended(self._data[self.batches[0][1]])).next_batch()
            self._rest, self._ahead = chain(again), []
            return []
        if not self._ahead:
            self.batches.popleft()
            self._rest = None
        if run and not self._due <= run[0].offset <= run[-1].offset < self.next_offset:
            first = bisect_left(run, self._due, key=_OFFSET)
            run = run[first : bisect_left(run, self.next_offset, key=_OFFSET)]
        if run:
            self._due = run[-1].offset + 1
        return run
