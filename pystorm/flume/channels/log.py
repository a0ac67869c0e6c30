"""A file channel's events, in segments that are appended to once and deleted when delivered.

Every event has a place, one above that of the event before. A segment is named after its first.
"""

import errno
import logging
import os
import shutil
import threading
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from pystorm.flume.channels import records
from pystorm.flume.channels.progress import Progress
from pystorm.flume.events import Events
from pystorm.storage.folder import sync_folder
from pystorm.topology.errors import PystormError

logger = logging.getLogger("pystorm.flume")

SEGMENT_BYTES = 32 << 20
_RESERVE_BYTES = 64 << 20


class Batch(NamedTuple):
    first: int
    events: Events
    size: int
    lost: int
    """How many events before it were lost to damage."""


@dataclass(eq=False)
class _Segment:
    path: Path
    first: int
    end: int
    """The place after its last event."""
    size: int = 0
    sealed: bool = False
    read_to: int = 0


@dataclass(eq=False)
class _Put:
    payload: bytes
    count: int
    done: bool = False
    error: OSError | None = None


class Log:
    """Any threads may `append`. The other calls need one lock between them."""

    def __init__(self, folders: Sequence[Path], progress: Progress, reserve: int | None) -> None:
        self._folders = deque(folders)
        self._progress = progress
        self._reserve = reserve
        paths = [path for folder in folders for path in folder.glob(f"{'[0-9]' * 20}.events")]
        found = map(_inspect, sorted(paths, key=lambda path: path.name))
        self._segments = [segment for segment in found if segment.size]
        # From the clock, so that no older record of progress can cover a new log's events.
        ends = [each.end for each in self._segments] + [end for _, end in progress.spans]
        self._end = max(ends) if self._segments else max([time.time_ns(), *ends])
        self._unread = deque(self._segments)
        self._read_place = 0
        self._reading: tuple[_Segment, int] | None = None
        self._writing: tuple[_Segment, int] | None = None
        self._puts = deque[_Put]()
        self._write_lock = threading.Lock()
        self._closed = False
        self.reclaim()

    def undelivered(self) -> int:
        return sum(self._count_missing(each.first, each.end) for each in self._segments)

    def append(self, events: Events) -> None:
        """Returns once they are on the disk. Whoever writes does so for all who wait."""
        mine = _Put(records.encode(events), len(events))
        self._puts.append(mine)
        with self._write_lock:
            if not mine.done:
                puts = [self._puts.popleft() for _ in range(len(self._puts))]
                error = None
                try:
                    self._write(puts)
                except OSError as caught:
                    error = caught
                    self._seal()
                for put in puts:
                    put.done, put.error = True, error
        if mine.error:
            raise mine.error

    def read(self) -> Batch | None:
        while self._unread:
            segment = self._unread[0]
            # In this order, as an append changes them in the other.
            sealed, size = segment.sealed, segment.size
            if segment.read_to < size:
                return self._read(segment, size)
            if not sealed:
                break
            self._unread.popleft()
        return None

    def delivered(self, spans: Sequence[tuple[int, int]]) -> None:
        for span in spans:
            self._progress.add(*span)
        try:
            self._progress.save()
            self._delete_delivered()
        except OSError as error:
            logger.warning("Delivered events may come again after a restart: %s", error)

    def reclaim(self) -> None:
        """A segment that has just been sealed may hold nothing but delivered events."""
        self.delivered([])

    def close(self) -> None:
        with self._write_lock:
            self._closed = True
            self._seal()
        self.reclaim()
        self._stop_reading()

    def _write(self, puts: list[_Put]) -> None:
        if self._closed:
            raise OSError(errno.EBADF, "The channel is closed")
        parts: list[bytes] = []
        end = self._end
        for put in puts:
            parts += records.head(end, put.payload), put.payload
            end += put.count
        data = memoryview(b"".join(parts))
        if self._writing and self._writing[0].size >= SEGMENT_BYTES:
            self._seal()
        if not self._writing:
            self._folders.rotate(-1)
        self._check_room(len(data))
        segment, file = self._writing or self._begin_segment()
        # Places are never used again, as a write that fails may still have reached the disk.
        self._end = end
        try:
            written = 0
            while written < len(data):
                written += os.write(file, data[written:])
            os.fsync(file)
        except OSError:
            os.ftruncate(file, segment.size)
            raise
        segment.end = end
        segment.size += len(data)
        if segment.size == len(data):
            self._segments.append(segment)
            self._unread.append(segment)

    def _check_room(self, size: int) -> None:
        """Sinks and position files often share the disk, and a full one would stop them too."""
        folder = self._folders[-1]
        disk = shutil.disk_usage(folder)
        reserve = min(_RESERVE_BYTES, disk.total // 10) if self._reserve is None else self._reserve
        if disk.free - size < reserve:
            message = f"No space left on device, but for a reserve of {reserve:,} bytes"
            raise OSError(errno.ENOSPC, message, str(folder))

    def _begin_segment(self) -> tuple[_Segment, int]:
        segment = _Segment(self._folders[-1] / f"{self._end:020}.events", self._end, self._end)
        file = os.open(segment.path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
        self._writing = segment, file
        sync_folder(segment.path.parent)
        return self._writing

    def _seal(self) -> None:
        if self._writing:
            (segment, file), self._writing = self._writing, None
            segment.sealed = True
            with suppress(OSError):
                os.close(file)
                if not segment.size:
                    segment.path.unlink()

    def _read(self, segment: _Segment, size: int) -> Batch:
        if not self._reading or self._reading[0] is not segment:
            self._stop_reading()
            self._reading = segment, os.open(segment.path, os.O_RDONLY)
            self._read_place = segment.first
        file = self._reading[1]
        record = records.read(file, segment.read_to, size)
        if record is None:
            _keep_damaged(segment.path, segment.read_to)
            record = records.search(file, segment.read_to, size)
        if record is None:
            with self._write_lock:
                first, events, segment.read_to = segment.end, Events([]), segment.size
        else:
            first, events = record.first, records.decode(record.payload)
            segment.read_to = record.end
        if lost := self._count_missing(self._read_place, first):
            self.delivered([(self._read_place, first)])
        self._read_place = first + len(events)
        return Batch(first, events, len(record.payload) if record else 0, lost)

    def _stop_reading(self) -> None:
        if self._reading:
            os.close(self._reading[1])
            self._reading = None

    def _count_missing(self, start: int, end: int) -> int:
        return sum(high - low for low, high in self._progress.missing(start, end))

    def _delete_delivered(self) -> None:
        segments = self._segments
        while segments and (oldest := segments[0]).sealed:
            if self._count_missing(oldest.first, oldest.end):
                break
            oldest.path.unlink(missing_ok=True)
            oldest.read_to = oldest.size
            if self._reading and self._reading[0] is oldest:
                self._stop_reading()
            del segments[0]
            self._progress.forget_below(oldest.end)


def _inspect(path: Path) -> _Segment:
    """Find where its last sound record ends. A torn one after it was never acknowledged."""
    first = int(path.stem)
    segment, last = _Segment(path, first, first, sealed=True), None
    with open(path, "rb") as opened:
        file, size = opened.fileno(), path.stat().st_size
        try:
            while not records.is_torn(file, segment.size, size):
                at = segment.size
                if not (record := records.read(file, at, size) or records.search(file, at, size)):
                    _keep_damaged(path, at)
                    break
                last, segment.size = record, record.end
        except PystormError as error:
            raise PystormError(f"{path} cannot be read. {error}") from None
    if last:
        segment.end = last.first + len(records.decode(last.payload))
    else:
        path.unlink()
    return segment


def _keep_damaged(path: Path, at: int) -> None:
    copy = path.with_suffix(".damaged")
    with suppress(OSError):
        os.link(path, copy)
    logger.error(
        "%s is damaged at byte %d. That batch is skipped, and stays in %s.", path, at, copy
    )
