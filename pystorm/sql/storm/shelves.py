"""An operator's rows, kept in a bolt's state as chunks of Arrow.

New rows stay loose in memory until a checkpoint needs them saved, so those that fall due before
one are never written. A chunk has rows of one bucket, and is never changed: it is merged with
newer ones of about its size, so each row is written a logarithmic number of times.
"""

from collections.abc import Collection, Iterator, Mapping, MutableMapping
from dataclasses import dataclass
from enum import Enum, auto
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pystorm.sql.storm.buckets import BUCKET, BUCKETS

if TYPE_CHECKING:
    from pystorm.sql.database import Database

DUE = "$due"
"""A column: the watermark, in microseconds, at which the row's turn comes."""
END = 2**62
"""The watermark once a finite input has ended."""
NEVER = END + 1

PART_BYTES = 16 << 20
_CHUNK_BYTES = 128 << 10


class Use(Enum):
    WHEN_DUE = auto()
    """A row is given to the first step from its due time on, and removed."""
    AT_ONCE = auto()
    """It is given to the next step, and removed."""
    UNTIL_DUE = auto()
    """It is shown to each step, and removed after the first from its due time on."""


@dataclass(frozen=True)
class Layout:
    name: str
    schema: pa.Schema
    """It ends with `DUE` and `BUCKET`."""
    use: Use = Use.WHEN_DUE
    merge: str | None = None
    """A query that makes fewer rows of the same meaning."""
    last: str = DUE
    """The column that says when a row can have no further effect."""


class Chunk(NamedTuple):
    """Its key in state."""

    bucket: int
    shelf: str
    serial: int
    first: int
    last: int
    size: int


class Shelf:
    def __init__(self, layout: Layout, state: MutableMapping[Any, Any], database: "Database"):
        self.layout, self._state, self._database = layout, state, database
        self._chunks: list[list[Chunk]] = [[] for _ in range(BUCKETS)]
        self._loose: list[pa.Table] = []
        self.loose_bytes = 0
        self._loose_first = NEVER

    def adopt(self, chunk: Chunk) -> None:
        """Oldest first."""
        self._chunks[chunk.bucket].append(chunk)

    def add(self, table: pa.Table) -> None:
        if len(table):
            self._loose.append(table.cast(self.layout.schema))
            self.loose_bytes += table.get_total_buffer_size()
            self._loose_first = min(self._loose_first, pc.min(table[DUE]).as_py())

    def first_due(self) -> int:
        return min([self._loose_first, *(c.first for each in self._chunks for c in each)])

    def last_effects(self) -> Iterator[int]:
        """Of the rows that are waiting for their turn."""
        if self.layout.use is not Use.UNTIL_DUE:
            yield from (pc.max(table[self.layout.last]).as_py() for table in self._loose)
            yield from (chunk.last for each in self._chunks for chunk in each)

    def ready(self, watermark: int) -> set[int]:
        """The buckets that have work for a step."""
        if self.layout.use is Use.UNTIL_DUE:
            return set()
        limit = self._limit(watermark)
        found = {c.bucket for each in self._chunks for c in each if c.first <= limit}
        for table in self._loose if self._loose_first <= limit else ():
            found.update(table[BUCKET].filter(pc.less_equal(table[DUE], limit)).unique().tolist())
        return found

    def size(self, bucket: int, watermark: int) -> int:
        limit = self._limit(watermark)
        return sum(chunk.size for chunk in self._chunks[bucket] if chunk.first <= limit)

    def give(self, buckets: Collection[int], watermark: int) -> pa.Table:
        """The rows of these buckets for a step."""
        limit = self._limit(watermark)
        chunks = [c for bucket in buckets for c in self._chunks[bucket] if c.first <= limit]
        rows = pa.concat_tables([self._read(chunks), *self._loose])
        chosen = pc.is_in(rows[BUCKET], pa.array(buckets, pa.uint8()))
        chosen = pc.and_(chosen, pc.less_equal(rows[DUE], limit))
        if self.layout.use is not Use.UNTIL_DUE:
            self._remove(chunks)
            self._take_loose()
            self.add(rows.filter(pc.invert(chosen)))
        return rows if pc.all(chosen).as_py() else rows.filter(chosen)

    def expire(self, watermark: int) -> None:
        if self.layout.use is Use.UNTIL_DUE:
            self._remove([c for each in self._chunks for c in each if c.last <= watermark])
            if self._loose_first <= watermark:
                loose = self._take_loose()
                self.add(loose.filter(pc.greater(loose[DUE], watermark)))

    def save(self) -> None:
        if not self._loose:
            return
        new = self._by_bucket(self._merged(self._take_loose()))
        old = {bucket: self._to_absorb(bucket, rows) for bucket, rows in new.items()}
        for part in parts(
            {bucket: sum(c.size for c in each) for bucket, each in old.items()}, PART_BYTES
        ):
            if chunks := [chunk for bucket in part for chunk in old[bucket]]:
                added = pa.Table.from_batches([new[bucket] for bucket in part])
                both = self._merged(pa.concat_tables([self._read(chunks), added]))
                self._remove(chunks)
                self._write(self._by_bucket(both))
            else:
                self._write({bucket: new[bucket] for bucket in part})

    def _limit(self, watermark: int) -> int:
        return watermark if self.layout.use is Use.WHEN_DUE else NEVER

    def _take_loose(self) -> pa.Table:
        loose = pa.concat_tables([self.layout.schema.empty_table(), *self._loose])
        self._loose, self.loose_bytes, self._loose_first = [], 0, NEVER
        return loose

    def _merged(self, table: pa.Table) -> pa.Table:
        if self.layout.merge is None:
            return table
        merged = self._database.query(self.layout.merge, **{self.layout.name: table})
        return merged.cast(self.layout.schema)

    def _to_absorb(self, bucket: int, rows: pa.RecordBatch) -> list[Chunk]:
        size, chosen = pa.ipc.get_record_batch_size(rows), []
        for chunk in reversed(self._chunks[bucket]):
            if chunk.size > 2 * size or (
                size + chunk.size > _CHUNK_BYTES and not self.layout.merge
            ):
                break
            size += chunk.size
            chosen.append(chunk)
        return chosen

    def _by_bucket(self, table: pa.Table) -> dict[int, pa.RecordBatch]:
        whole = pa.concat_batches(table.to_batches())
        buckets = whole[BUCKET].to_numpy()
        whole = whole.take(np.argsort(buckets, kind="stable"))
        edges = pairwise([0, *np.cumsum(np.bincount(buckets)).tolist()])
        return {
            bucket: whole[start:end] for bucket, (start, end) in enumerate(edges) if end > start
        }

    def _read(self, chunks: list[Chunk]) -> pa.Table:
        schema = self.layout.schema
        batches = [pa.ipc.read_record_batch(self._state[tuple(c)], schema) for c in chunks]
        # DuckDB pays for each batch, and most chunks are small.
        return pa.Table.from_batches(batches, schema).combine_chunks()

    def _write(self, batches: Mapping[int, pa.RecordBatch]) -> None:
        for bucket, rows in batches.items():
            chunks, data = self._chunks[bucket], rows.serialize().to_pybytes()
            first, last = rows[DUE].to_numpy().min(), rows[self.layout.last].to_numpy().max()
            serial = chunks[-1].serial + 1 if chunks else 0
            chunks.append(Chunk(bucket, self.layout.name, serial, int(first), int(last), len(data)))
            self._state[tuple(chunks[-1])] = data

    def _remove(self, chunks: list[Chunk]) -> None:
        for chunk in chunks:
            del self._state[tuple(chunk)]
        gone = set(chunks)
        for bucket in {chunk.bucket for chunk in chunks}:
            self._chunks[bucket] = [chunk for chunk in self._chunks[bucket] if chunk not in gone]


def parts(sizes: Mapping[int, int], most: int) -> Iterator[list[int]]:
    """Groups of buckets, each small enough to be worked on in memory."""
    part: list[int] = []
    total = 0
    for bucket, size in sizes.items():
        if part and total + size > most:
            yield part
            part, total = [], 0
        part.append(bucket)
        total += size
    if part:
        yield part
