"""Which events of a file channel are delivered."""

import os
from collections.abc import Iterator
from pathlib import Path

import msgspec

from pystorm.flume.channels import records

_SLOT_BYTES = 4096
_MOST_SPANS = 200
"""What fits a slot. Sinks that commit out of turn leave a gap each."""

Span = tuple[int, int]


class Progress:
    """Spans of places. The file has two slots, written in turn and in place: so a torn write
    costs one commit, and a full disk cannot keep a channel from emptying."""

    def __init__(self, path: Path) -> None:
        self._file = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        if os.fstat(self._file).st_size < 2 * _SLOT_BYTES:
            os.pwrite(self._file, bytes(2 * _SLOT_BYTES), 0)
        slots = (records.read(self._file, at, at + _SLOT_BYTES) for at in (0, _SLOT_BYTES))
        latest = max(filter(None, slots), default=None)
        self._serial = latest.first if latest else 0
        self.spans = msgspec.msgpack.decode(latest.payload, type=list[Span]) if latest else []

    def add(self, start: int, end: int) -> None:
        apart = []
        for span in self.spans:
            if span[1] < start or end < span[0]:
                apart.append(span)
            else:
                start, end = min(start, span[0]), max(end, span[1])
        self.spans = sorted([*apart, (start, end)])

    def missing(self, start: int, end: int) -> Iterator[Span]:
        for low, high in self.spans:
            if start < (until := min(low, end)):
                yield start, until
            start = max(start, high)
        if start < end:
            yield start, end

    def forget_below(self, place: int) -> None:
        self.spans = [span for span in self.spans if span[1] > place]

    def save(self) -> None:
        """Not synced: what a power cut undoes here is only delivered again."""
        self._serial += 1
        payload = msgspec.msgpack.encode(self.spans[:_MOST_SPANS])
        record = records.head(self._serial, payload) + payload
        os.pwrite(self._file, record, self._serial % 2 * _SLOT_BYTES)

    def close(self) -> None:
        try:
            os.fsync(self._file)
        finally:
            os.close(self._file)
