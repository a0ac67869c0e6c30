"""Keys in the order of their times, and of their arrival among equals. The later may be on disk."""

from heapq import heappop, heappush
from itertools import count
from math import inf
from typing import Any

from pystorm.engine.values import pack_each, unpack
from pystorm.state.scratch import Fatal, Scratch

_SCHEMA = """
CREATE TABLE later (at REAL, number INTEGER, entry BLOB, PRIMARY KEY (at, number)) WITHOUT ROWID
"""
_CACHE_KB = 4000
_MOST_PER_PAGE = 4096
_NEVER = inf, inf


class Agenda:
    def __init__(self, fatal: Fatal) -> None:
        self._fatal = fatal
        self._numbers = count()
        self.heap: list[tuple[float, int, Any]] = []
        self._disk: Scratch | None = None
        self._first_on_disk: tuple[float, float] = _NEVER
        self._on_disk = self._per_page = 0

    def __len__(self) -> int:
        return len(self.heap) + self._on_disk

    def add(self, at: float, key: Any) -> None:
        heappush(self.heap, (at, next(self._numbers), key))

    def next_at(self) -> float:
        if self._on_disk:
            self._fetch()
        return self.heap[0][0] if self.heap else inf

    def take(self, until: float) -> tuple[float, int, Any] | None:
        """The first, if it is due."""
        return heappop(self.heap) if self.next_at() <= until and self.heap else None

    def shed(self, keep: int) -> None:
        """Move all but the earliest to disk."""
        heap, self._per_page = self.heap, min(keep // 2 + 1, _MOST_PER_PAGE)
        self._disk = self._disk or Scratch(_SCHEMA, _CACHE_KB, self._fatal)
        heap.sort()
        for start in range(keep, len(heap), _MOST_PER_PAGE):
            page = heap[start : start + _MOST_PER_PAGE]
            times, numbers, _ = zip(*page, strict=True)
            entries = pack_each(list(map(list, page)))
            self._disk.insert(
                "later", {"at": list(map(float, times)), "number": numbers, "entry": entries}
            )
        self._first_on_disk = min(self._first_on_disk, heap[keep][:2])
        self._on_disk += len(heap) - keep
        del heap[keep:]

    def clear(self) -> None:
        self.heap.clear()
        if self._disk:
            self._disk.close()
        self._disk, self._first_on_disk, self._on_disk = None, _NEVER, 0

    def _fetch(self) -> None:
        heap, disk = self.heap, self._disk
        if disk is None or (heap and heap[0] < self._first_on_disk):
            return
        rows = disk.run("SELECT * FROM later ORDER BY at, number LIMIT ?", self._per_page + 1)
        self._first_on_disk = rows.pop()[:2] if len(rows) > self._per_page else _NEVER
        disk.run("DELETE FROM later WHERE (at, number) <= (?, ?)", *rows[-1][:2])
        self._on_disk -= len(rows)
        for *_, entry in rows:
            heappush(heap, tuple(unpack(entry)))
