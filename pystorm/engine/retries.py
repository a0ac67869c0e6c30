"""Failed tuples that wait for their next try."""

import heapq
from collections.abc import Iterator
from itertools import count
from math import inf
from typing import Generic, NamedTuple, TypeVar

from pystorm.engine.frames import Cause

T = TypeVar("T")

MAX_BACKOFF_SECS = 10.0
_LAST_DOUBLING = 30
_NARROWING = 8


class History(NamedTuple):
    """What has happened to one tuple so far."""

    failures: int = 0
    spent: int = 0
    """The failures that were its own fault."""
    timeouts: int = 0
    company: int | None = None
    """The most tuples that may be retried together with it."""
    watermark: float = inf
    """Its task's, when a checkpoint stored it."""

    def after(self, cause: Cause) -> "History | None":
        """The history with one more failure, or None if that was the tuple's last attempt."""
        if cause.attempts is None:
            return self._replace(failures=self.failures + 1)
        if cause.among > 1 and self.company != 1:
            # Some tuple of the group is at fault. Smaller and smaller groups will show which.
            return self._replace(
                company=max(min(cause.among, self.company or cause.among) // _NARROWING, 1)
            )
        if self.spent + 1 >= cause.attempts:
            return None
        return self._replace(failures=self.failures + 1, spent=self.spent + 1)

    def delay(self, backoff_secs: float) -> float:
        doubled = backoff_secs * (1 << min(max(self.failures - 1, 0), _LAST_DOUBLING))
        return min(doubled, max(backoff_secs, MAX_BACKOFF_SECS))


class RetryQueue(Generic[T]):
    def __init__(self) -> None:
        self._heap: list[tuple[float, int, T]] = []
        self._order = count()

    def __len__(self) -> int:
        return len(self._heap)

    def __iter__(self) -> Iterator[T]:
        return (item for _, _, item in sorted(self._heap))

    @property
    def next_at(self) -> float:
        return self._heap[0][0] if self._heap else inf

    def add(self, item: T, at: float) -> None:
        heapq.heappush(self._heap, (at, next(self._order), item))

    def due(self, now: float) -> Iterator[T]:
        while self._heap and self._heap[0][0] <= now:
            yield heapq.heappop(self._heap)[2]
