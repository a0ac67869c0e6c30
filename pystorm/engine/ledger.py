"""Tells a spout task when everything derived from one of its tuples is done.

This is Storm's XOR ledger with one entry per batch of roots instead of one per root. Every frame
has a random 64-bit edge, which is XORed into each batch that it carries rows of: once when it is
made and once when it has been processed. Zero means that no frame is outstanding, wrongly so once
in 2**64.

A tuple that a bolt keeps past the end of its frame is XORed, likewise twice, into an entry for its
own root, so that it holds up no other. A root is acked when both its entries are zero.

Reports may come in any order. Nothing here survives the spout's worker.
"""

from collections.abc import Collection, Iterator
from enum import Enum, auto
from typing import Generic, NamedTuple, TypeVar

from pystorm.engine.frames import Cause, Report
from pystorm.engine.roots import INDEX_BITS, MAX_BATCH

T = TypeVar("T")


class Batch(Generic[T]):
    def __init__(self, id: int, rows: Collection[int], payload: T, now: float, patience: float):
        self.id = id
        self.payload = payload
        self.opened_at = now
        self.deadline = now + patience
        self.moved_at = float("-inf")
        self.checksum = 0
        self.undecided = rows
        """A range until single roots need attention, and then a set."""
        self.free = rows
        """The undecided roots that no bolt holds."""
        self.held: dict[int, int] = {}
        self.parked: dict[int, int] = {}
        """Like `held`, for bolts that may be waiting for the end of input."""
        self.extended: dict[int, float] = {}

    def as_sets(self) -> tuple[set[int], set[int]]:
        if not isinstance(self.undecided, set) or not isinstance(self.free, set):
            self.undecided, self.free = set(self.undecided), set(self.free)
        return self.undecided, self.free


class Lateness(Enum):
    QUEUED = auto()
    """Older tuples are still being cleared, so this one is waiting its turn."""
    STUCK = auto()
    """Its batch is in flight and not moving, perhaps because of another tuple."""
    IGNORED = auto()
    """A bolt has kept it and not answered."""


class Outcome(NamedTuple, Generic[T]):
    acked: list[tuple[Batch[T], Collection[int]]]
    failed: list[tuple[Batch[T], int, Cause]]


class Ledger(Generic[T]):
    def __init__(self, timeout_secs: float) -> None:
        self._timeout_secs = timeout_secs
        self._batches: dict[int, Batch[T]] = {}
        self._progress = (0, float("-inf"))
        self.pending = 0

    def open(self, id: int, rows: Collection[int], payload: T, now: float, patience: float) -> None:
        """Apply the spout's own report for the batch before any other."""
        rows = rows if isinstance(rows, range) else list(rows)
        self._batches[id] = Batch(id, rows, payload, now, patience)
        self.pending += len(rows)

    @property
    def in_flight(self) -> bool:
        """Whether any tuple is queued or being processed, rather than held."""
        return any(batch.checksum for batch in self._batches.values())

    @property
    def only_parked(self) -> bool:
        return not any(batch.checksum or batch.held for batch in self._batches.values())

    def apply(self, report: Report, now: float) -> Outcome[T]:
        batches, touched = self._batches, {}
        outcome: Outcome[T] = Outcome([], [])
        for root, cause in report.failures:
            index = root % MAX_BATCH
            if (batch := batches.get(root >> INDEX_BITS)) and index in batch.undecided:
                self.decide(batch, [index])
                outcome.failed.append((batch, index, cause))
        for root, hold in report.holds.items():
            if batch := batches.get(root >> INDEX_BITS):
                self._toggle_hold(batch, root % MAX_BATCH, hold, report.parks)
                touched[batch.id] = batch
        for id, edge in report.edges.items():
            if batch := batches.get(id):
                batch.checksum ^= edge
                batch.moved_at = now
                touched[id] = batch
        for root in report.resets:
            if batch := batches.get(root >> INDEX_BITS):
                batch.extended[root % MAX_BATCH] = now + self._timeout_secs
                if batch.checksum:
                    # The rest of its frame cannot be reported before it.
                    batch.deadline = max(batch.deadline, now + self._timeout_secs)
        for batch in touched.values():
            if not batch.checksum and batch.free:
                rows = batch.free if isinstance(batch.free, range) else sorted(batch.free)
                self.decide(batch, rows)
                outcome.acked.append((batch, rows))
        if oldest := next(iter(report.edges), 0) or next(iter(report.holds), 0) >> INDEX_BITS:
            self._progress = oldest, now
        return outcome

    def overdue(
        self, now: float, parked_until: float = float("-inf")
    ) -> Iterator[tuple[Batch[T], list[int], Lateness]]:
        """The caller either decides these roots or leaves them to be offered again.

        Roots that are only parked are not overdue before `parked_until`.
        """
        moved, moved_at = self._progress
        lately, queue_moves = now - self._timeout_secs / 2, False
        for batch in list(self._batches.values()):
            # With several tasks at work, the latest report need not be of the oldest batch.
            queue_moves = queue_moves or batch.moved_at > lately
            if batch.deadline > now:
                continue
            late: Collection[int] = batch.undecided
            if parked_until > now and not batch.checksum and not (late := batch.held):
                batch.deadline = parked_until
                continue
            rows = [row for row in sorted(late) if batch.extended.get(row, now) <= now]
            if (moved <= batch.id and moved_at > lately) or (batch.checksum and queue_moves):
                yield batch, rows, Lateness.QUEUED
            else:
                yield batch, rows, Lateness.STUCK if batch.checksum else Lateness.IGNORED

    def abandon(self) -> list[tuple[Batch[T], list[int]]]:
        """Give up on every undecided root."""
        rest = [(batch, sorted(batch.undecided)) for batch in self._batches.values()]
        self._batches.clear()
        self.pending = 0
        return rest

    def decide(self, batch: Batch[T], rows: Collection[int]) -> None:
        """Forget these undecided roots. Whatever is reported of them later is dropped."""
        self.pending -= len(rows)
        if len(rows) == len(batch.undecided):
            del self._batches[batch.id]
            return
        undecided, free = batch.as_sets()
        undecided.difference_update(rows)
        free.difference_update(rows)
        if batch.held or batch.parked:
            for row in rows:
                batch.held.pop(row, None)
                batch.parked.pop(row, None)

    @staticmethod
    def _toggle_hold(batch: Batch[T], row: int, hold: int, parks: bool) -> None:
        undecided, free = batch.as_sets()
        if row not in undecided:
            return
        entries = batch.parked if parks else batch.held
        if checksum := entries.pop(row, 0) ^ hold:
            entries[row] = checksum
            free.discard(row)
        elif row not in batch.held and row not in batch.parked:
            free.add(row)
