"""What the sinks that write files share: one open file for each place, rolled by rules.

A batch is all or nothing, however many files it reaches. It is planned first, then its files are
written side by side, and only then do their committed sizes grow. If one write fails, each file
that the batch touched is published at its committed size, so that a retry repeats no event.
"""

import itertools
import math
import posixpath
import resource
import time
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from xxhash import xxh3_64_hexdigest

from pystorm.flume.events import Events
from pystorm.flume.sink import Sink
from pystorm.flume.sinks.escapes import Places, Unplaceable
from pystorm.flume.sinks.in_use import MAX_CLOSING, InUse, Name
from pystorm.flume.sinks.layouts import Layout
from pystorm.storage.folder_volume import FolderVolume
from pystorm.storage.store import local_path
from pystorm.storage.volume import Growing, Volume
from pystorm.topology.errors import PystormError
from pystorm.topology.settings import home

_THREADS = 16
_SCAN_SECS = 0.1


@dataclass(frozen=True)
class Rules:
    """When a file is closed, where 0 switches a rule off; and how long that may take."""

    secs: float = 0
    size: int = 0
    count: int = 0
    idle_secs: float = 0
    open_files: int = 5000
    call_secs: float = 30
    close_tries: int = 0
    retry_secs: float = 180


@dataclass(eq=False)
class _File:
    place: str
    name: Name
    opened: float
    used: float = 0
    count: int = 0
    body_bytes: int = 0
    committed: int = 0
    growing: Growing | None = None
    closed: bool = False
    last: bool = False
    """It takes nothing after this batch."""


@dataclass
class _Write:
    file: _File
    events: Events
    size: int = 0
    error: Exception | None = None
    tried: bool = False


@dataclass
class _Bucket:
    numbers: Iterator[int]
    file: _File | None = None


@dataclass
class _Batch:
    now_millis: int
    writes: list[_Write] = field(default_factory=list)
    failed: bool = False


class BucketSink(Sink):
    """A subclass sets `root`, `rules` and `layout`, and says how files are named."""

    root: str
    rules: Rules
    layout: Layout
    in_use_prefix = in_use_suffix = ""

    def places(self) -> Places:
        raise NotImplementedError

    def first_number(self, now_millis: int) -> int:
        """Of a bucket that is created now."""
        return now_millis + 1

    def name_parts(self, place: str, now_millis: int) -> tuple[str, str]:
        """What stands before and after a file's number."""
        raise NotImplementedError

    def open(self) -> None:
        self._places, self._volume = self.places(), self._volume_at(self.root)
        self._buckets = OrderedDict[str, _Bucket]()
        self._most_open = self.rules.open_files
        if local_path(self.root):
            spare = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4
            self._most_open = min(self._most_open, spare if spare > 0 else self._most_open)
        self._due, self._failing = math.inf, False
        self._pool = ThreadPoolExecutor(_THREADS, "write")
        owner = xxh3_64_hexdigest(f"{self.topology_name}\0{self.component_name}".encode())
        state, rules = home() / "flume" / ".in-use", self.rules
        try:
            self._in_use = InUse(
                state, owner, self._volume_at, self.logger, rules.retry_secs, rules.close_tries
            )
        except OSError as error:
            raise PystormError(f"In-use files cannot be recorded in {state}: {error}") from None
        self._in_use.tick()

    def deliver(self, events: Events) -> None:
        now_millis = round(self.now() * 1000)
        placed: dict[str, Events] = {}
        for place, some in self._places.sort(events, now_millis).items():
            if isinstance(place, Unplaceable):
                self.reject_all(some, place.value)
            elif some:
                placed[place] = some
        while failed := self._write(placed, _Batch(now_millis)):
            place, error = failed
            if not (isinstance(error, NotADirectoryError) and self._steered(place)):
                self._failing = True
                raise error
            self.reject_all(placed.pop(place), "Its headers make a folder's name of a file's.")
        if self._failing:
            self._failing = False
            self._in_use.retry_now()

    def tick(self) -> float | None:
        now = time.monotonic()
        if now >= self._due:
            self._due = math.inf
            for bucket in self._buckets.values():
                if bucket.file and (due := self._due_at(bucket.file)) > now:
                    self._due = min(self._due, max(due, now + _SCAN_SECS))
                elif bucket.file:
                    self._finish(bucket.file)
        secs = self._in_use.tick()
        secs = min(self._due - now, math.inf if secs is None else secs)
        return None if secs == math.inf else secs

    def close(self) -> None:
        for bucket in self._buckets.values():
            if bucket.file:
                self._finish(bucket.file)
        self._pool.shutdown()
        self._in_use.close(self.rules.call_secs)

    def _volume_at(self, root: str) -> Volume:
        if path := local_path(root):
            return FolderVolume(path)
        from pystorm.storage.hdfs_volume import HdfsVolume

        return HdfsVolume(root, self.rules.call_secs)

    def _steered(self, place: str) -> bool:
        """Whether a header is at fault, which no retry would change, rather than the root."""
        return bool(self._places.headers and "/" in place and self._volume.names(""))

    def _due_at(self, file: _File) -> float:
        rules = self.rules
        return min(
            file.opened + (rules.secs or math.inf), file.used + (rules.idle_secs or math.inf)
        )

    def _write(self, placed: dict[str, Events], batch: _Batch) -> tuple[str, Exception] | None:
        """Returns a place that has failed, and why. Then nothing is committed."""
        names: dict[str, Name] = {}
        for place in placed:
            try:
                if not self._bucket(place, batch.now_millis).file:
                    names[place] = self._free_name(place, batch.now_millis)
            except OSError as error:
                return place, error
        replaced = [
            file for place, some in placed.items() for file in self._plan(place, some, names, batch)
        ]
        try:
            if new := [write.file.name for write in batch.writes if not write.file.growing]:
                self._in_use.record(new)
            excess = itertools.islice(self._buckets.values(), self._excess())
            for file in filter(None, (bucket.file for bucket in excess)):
                file.last = True
            each = self._pool.map if len(batch.writes) > 1 else map
            list(each(self._append, batch.writes, itertools.repeat(batch)))
        except OSError as error:
            batch.writes[0].error, batch.failed = error, True
        for write in batch.writes:
            self._settle(write, batch.failed)
        for file in replaced:
            self._finish(file)
        for _ in range(self._excess()):
            if oldest := next(iter(self._buckets.values())).file:
                self._finish(oldest)
            self._buckets.popitem(last=False)
        return next(((each.file.place, each.error) for each in batch.writes if each.error), None)

    def _excess(self) -> int:
        return max(len(self._buckets) - self._most_open, 0)

    def _bucket(self, place: str, now_millis: int) -> _Bucket:
        if place not in self._buckets:
            self._buckets[place] = _Bucket(itertools.count(self.first_number(now_millis)))
        self._buckets.move_to_end(place)
        return self._buckets[place]

    def _next_name(self, place: str, now_millis: int) -> Name:
        number = next(self._buckets[place].numbers)
        stem, suffix = self.name_parts(place, now_millis)
        folder, base = posixpath.split(f"{stem}{number}{suffix}")
        draft = posixpath.join(folder, f"{self.in_use_prefix}{base}{self.in_use_suffix}")
        return Name(self.root, draft, stem, number, suffix, self.layout.framing)

    def _free_name(self, place: str, now_millis: int) -> Name:
        """Asked before anything is recorded, so an outage leaves no names to clear up."""
        while True:
            name = self._next_name(place, now_millis)
            if not self._volume.exists(name.final):
                return name

    def _plan(
        self, place: str, events: Events, names: dict[str, Name], batch: _Batch
    ) -> Iterator[_File]:
        """Share the events out over files. Yields an open file that is too full for any of them."""
        bucket, rules, now = self._buckets[place], self.rules, time.monotonic()
        ends = list(itertools.accumulate(map(len, events.bodies), initial=0)) if rules.size else []
        at = 0
        while at < len(events):
            file = bucket.file
            if file and (0 < rules.count <= file.count or 0 < rules.size <= file.body_bytes):
                if not at:
                    yield file
                file.last, file = True, None
            if not file:
                name = names.pop(place, None) or self._next_name(place, batch.now_millis)
                file = bucket.file = _File(place, name, opened=now)
            end = min(len(events), at + rules.count - file.count if rules.count else len(events))
            if rules.size:
                end = bisect_left(ends, ends[at] + rules.size - file.body_bytes, at + 1, end)
                file.body_bytes += ends[end] - ends[at]
            file.count += end - at
            file.used = now
            batch.writes.append(_Write(file, events if end - at == len(events) else events[at:end]))
            at = end

    def _append(self, write: _Write, batch: _Batch) -> None:
        """On any thread."""
        if batch.failed:
            return
        file, write.tried = write.file, True
        try:
            data = self.layout.encode(write.events, batch.now_millis)
            if new := not file.growing:
                data = self.layout.header + data
            while not file.growing:
                try:
                    file.growing = self._volume.start(file.name.draft)
                except FileExistsError:
                    self._in_use.forget(file.name)
                    file.name = self._free_name(file.place, batch.now_millis)
                    self._in_use.record([file.name])
            file.growing.append(data)
            write.size = len(data)
            # One batch may make more files than can be open at once.
            if new and file.last and len(batch.writes) > MAX_CLOSING:
                file.growing.close()
                file.closed = True
        except Exception as error:
            write.error, batch.failed = error, True

    def _settle(self, write: _Write, failed: bool) -> None:
        file = write.file
        if not failed:
            file.committed += write.size
        if failed or file.last:
            unsure = isinstance(write.error, ConnectionError | TimeoutError)
            self._finish(file, exact=not (failed and write.tried), maybe_created=unsure)
        else:
            self._due = min(self._due, self._due_at(file))

    def _finish(self, file: _File, exact: bool = True, maybe_created: bool = False) -> None:
        if (bucket := self._buckets[file.place]).file is file:
            bucket.file = None
        if file.growing:
            growing = None if file.closed else file.growing
            self._in_use.publish(file.name, file.committed, growing, exact)
        elif maybe_created:
            self._in_use.publish(file.name, None, None, exact=False)
        else:
            self._in_use.forget(file.name)
