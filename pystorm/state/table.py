"""One table of a task's state, below the mapping that user code sees.

All entries are in `hot` until they outgrow it. From then on all are in the spill, as of the last
`settle`, and `hot` is a cache. Changes since then are also in `changed`, as live objects.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import filterfalse, islice
from sys import getsizeof
from typing import Any, Final

from pystorm.engine.checkpoints import Segment
from pystorm.engine.values import pack
from pystorm.state.chain import Chain, Chunk
from pystorm.state.scratch import Fatal
from pystorm.state.spill import Spill
from pystorm.topology.errors import EmitError

GONE: Final = object()
"""In place of the value of a key that is absent or deleted."""

# About what an entry takes in memory: its places in dicts, and its key and value. Python tells the
# size of a flat object. Others are taken to be a multiple of their encoded size.
_PLACES_BYTES, _SWELLING = 140, 5
_FLAT = frozenset([str, bytes, int, float, bool, type(None)])
_SAMPLE = 100
_CHUNK_BYTES = 1 << 20
_MOST_PER_CHUNK = 10_000
# Entries are taken to be large until some have been measured.
_FIRST_ENTRY_BYTES = 1e6


class Table:
    def __init__(self, chain: Chain, memory_bytes: float, ttl: float | None, fatal: Fatal) -> None:
        self._chain = chain
        self._memory_bytes = memory_bytes
        self._ttl = ttl
        self._fatal = fatal
        self.hot: dict[Any, Any] = {}
        self.changed: dict[Any, Any] = {}
        self._stamps = OrderedDict[Any, float]()
        """Oldest first. Of every entry, or once spilled of those changed."""
        self._spill: Spill | None = None
        self._count: int | None = None
        """Once spilled, this is kept up only if someone has asked."""
        self._sweep: Iterator[Chunk] | None = None
        self._settled = 0
        self._measured = 0.0
        self._entry_bytes = _FIRST_ENTRY_BYTES
        self._objects_bytes = _SWELLING * _FIRST_ENTRY_BYTES
        self.room = 0
        """How many entries fit in memory. A quarter of that may be changed and not yet encoded."""
        self._size_up(Chunk((), (), None), 0)

    @property
    def spilled(self) -> bool:
        return self._spill is not None

    def get(self, key: Any) -> Any:
        value = self.hot.get(key, GONE)
        if value is not GONE or self._spill is None:
            return value
        if key in self.changed:
            return self.changed[key]
        if (value := self._spill.get(key, GONE)) is not GONE:
            self._evict()
            self.hot[key] = value
        return value

    def count(self, with_changes: Mapping[Any, Any]) -> int:
        if (spill := self._spill) is None:
            return len(self.hot) + _growth(with_changes, self.get)
        if self._count is None:
            self._count = spill.count() + _growth(self.changed, lambda key: spill.get(key, GONE))
        return self._count + _growth(with_changes, self.get)

    def keys(self, with_changes: Mapping[Any, Any]) -> Iterator[Sequence[Any]]:
        """In pages. Entries may be changed and settled in between."""
        if self._spill is None:
            keys = [*self.hot, *filterfalse(self.hot.__contains__, with_changes)]
            gone = {key for key, value in with_changes.items() if value is GONE}
            yield list(filterfalse(gone.__contains__, keys)) if gone else keys
            return
        newer = {**self.changed, **with_changes}
        yield [key for key, value in newer.items() if value is not GONE]
        for page in self._spill.pages(self._per_chunk):
            self._evict()
            pairs = zip(page.keys, page.values, strict=True)
            self.hot.update([pair for pair in pairs if pair[0] not in self.changed])
            yield [key for key in page.keys if key not in newer]

    def change(self, changes: Mapping[Any, Any], deleted: Sequence[Any], now: float) -> None:
        """`deleted` has, at least, every key whose new value is `GONE`."""
        hot, changed = self.hot, self.changed
        if self._count is not None:
            self._count += _growth(changes, self.get)
        gone = {key: key in hot for key in deleted if changes.get(key) is GONE}
        unheard_of = [
            key for key, was in gone.items() if not (was or self._spill or key in changed)
        ]
        hot.update(changes)
        changed.update(changes)
        if self._ttl is not None:
            self._stamp(changes, [now] * len(changes))
        for key in gone:
            del hot[key]
            self._stamps.pop(key, None)
        for key in unheard_of:
            del changed[key]

    def is_full(self, more: int) -> bool:
        return len(self.changed) + more > self.room // 4

    def settle(self) -> None:
        """Encode the changes. An object that someone still refers to is no longer followed."""
        changed, self.changed = self.changed, {}
        self._settled += len(changed)
        keys, values = list(changed), list(changed.values())
        gone = [key for key, value in changed.items() if value is GONE]
        if gone:
            keys = [key for key in keys if changed[key] is not GONE]
            values = [value for value in values if value is not GONE]
        start = 0
        while start < len(keys) or gone:
            rows = slice(start, start := start + self._per_chunk)
            chunk = Chunk(keys[rows], values[rows], self._stamps_of(keys[rows]), gone)
            self._journal(chunk)
            if self._spill:
                self._spill.apply(chunk)
            gone = []
        self._fit()

    def expire(self, now: float) -> None:
        if self._ttl is None:
            return
        cutoff, stamps, due = now - self._ttl, self._stamps, []
        for key, stamp in stamps.items():
            if stamp > cutoff:
                break
            due.append(key)
        self.change(dict.fromkeys(due, GONE), due, now)
        while self._spill and self._spill.changed_by(cutoff, 1):
            self.settle()
            old = self._spill.changed_by(cutoff, self._per_chunk)
            self.change(dict.fromkeys(old, GONE), old, now)
            self.settle()

    def checkpoint(self) -> list[Segment]:
        self.settle()
        budget, self._settled = max(2 * self._settled, self._per_chunk), 0
        live = len(self.hot) if self._spill is None else self._count or self._spill.estimate()
        if self._sweep is None and self._chain.is_wasteful(live, live * self._entry_bytes):
            at_once = self._spill is None and live <= budget
            self._chain.begin_sweep(at_once)
            self._sweep = self._all()
            budget += at_once
        while self._sweep and budget > 0:
            if (chunk := next(self._sweep, None)) is None:
                self._chain.end_sweep()
                self._sweep = None
            elif chunk.keys:
                self._journal(chunk)
                budget -= len(chunk.keys)
        self._chain.cut()
        return list(self._chain.segments)

    def load(self, chunk: Chunk, size: int | None, now: float) -> None:
        """Take in a chunk of a checkpoint. One without a `size` is in no file of this table."""
        stamps = None if self._ttl is None else chunk.stamps or [now] * len(chunk.keys)
        chunk = chunk._replace(stamps=stamps)
        if size is None:
            self._journal(chunk)
        else:
            self._size_up(chunk, size)
        if self._spill:
            self._spill.apply(chunk)
            return
        self.hot.update(zip(chunk.keys, chunk.values, strict=True))
        if stamps:
            self._stamps.update(zip(chunk.keys, stamps, strict=True))
        for key in chunk.gone:
            self.hot.pop(key, None)
            self._stamps.pop(key, None)
        self._fit()

    def loaded(self) -> None:
        self._stamps = OrderedDict(sorted(self._stamps.items(), key=lambda pair: pair[1]))
        if self._spill:
            self.hot.clear()
            self._spill.merge()

    def close(self) -> None:
        self.hot.clear()
        if self._spill:
            self._spill.close()

    def _all(self) -> Iterator[Chunk]:
        """Each chunk is as the table is when it is asked for, which must be when it is settled."""
        if self._spill:
            yield from self._spill.pages(self._per_chunk)
            return
        remaining = iter(list(self.hot))
        while keys := list(islice(remaining, self._per_chunk)):
            keys = list(filter(self.hot.__contains__, keys))
            yield Chunk(keys, list(map(self.hot.__getitem__, keys)), self._stamps_of(keys))

    def _fit(self) -> None:
        if self._spill is None and len(self.hot) > self.room:
            spill = Spill(self._fatal)
            for chunk in self._all():
                spill.apply(chunk)
            self._spill, self._sweep = spill, None
        if self._spill:
            self._stamps.clear()
            self._evict()

    def _evict(self) -> None:
        if len(self.hot) > self.room:
            newest = list(islice(reversed(self.hot.items()), self.room // 4))
            self.hot.clear()
            self.hot.update(reversed(newest))

    def _stamp(self, keys: Any, stamps: Sequence[float]) -> None:
        self._stamps.update(zip(keys, stamps, strict=True))
        for key in keys:
            self._stamps.move_to_end(key)

    def _stamps_of(self, keys: Sequence[Any]) -> list[float] | None:
        return None if self._ttl is None else list(map(self._stamps.__getitem__, keys))

    def _journal(self, chunk: Chunk) -> None:
        try:
            data = chunk.encode()
        except EmitError as error:
            pairs = zip(chunk.keys, chunk.values, strict=True)
            key = next((pair[0] for pair in pairs if not _can_travel(list(pair))), None)
            self._fatal(f"its state under the key {key!r} cannot be saved: {error}")
        self._chain.add(data, len(chunk.keys) + len(chunk.gone))
        self._size_up(chunk, len(data))

    def _size_up(self, chunk: Chunk, size: int) -> None:
        """The mean sizes are over about as many entries as there are, the latest counting most."""
        if entries := len(chunk.keys):
            keep = min(1.0, len(self.hot) / (self._measured + entries))
            self._measured = self._measured * keep + entries
            weight, encoded = entries / self._measured, size / entries
            self._entry_bytes += weight * (encoded - self._entry_bytes)
            self._objects_bytes += weight * (_in_memory(chunk, encoded) - self._objects_bytes)
        self.room = int(self._memory_bytes / (_PLACES_BYTES + self._objects_bytes)) + 1
        self._per_chunk = min(int(_CHUNK_BYTES / self._entry_bytes) + 1, _MOST_PER_CHUNK)


def _in_memory(chunk: Chunk, encoded: float) -> float:
    """The mean size of a key with its value."""
    if not _FLAT.issuperset(map(type, [*chunk.keys, *chunk.values])):
        return _SWELLING * encoded
    step = len(chunk.keys) // _SAMPLE + 1
    keys, values = chunk.keys[::step], chunk.values[::step]
    # The sample may miss a few large ones.
    return max(sum(map(getsizeof, [*keys, *values])) / len(keys), encoded)


def _growth(changes: Mapping[Any, Any], before: Callable[[Any], Any]) -> int:
    return sum((value is not GONE) - (before(key) is not GONE) for key, value in changes.items())


def _can_travel(value: Any) -> bool:
    try:
        pack(value)
    except EmitError:
        return False
    return True
