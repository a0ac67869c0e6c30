"""The entries of a table that has outgrown memory, in a scratch database.

A write to a random place of a large B-tree costs a page read and a page written. So changes are
appended to `arrivals`, and are merged into `entries` in the order of their ids before the next
read. A bit for each key's hash answers for most keys that were never stored, with no query.

Integers and text are stored as they are, which takes half the time. Anything else is encoded.
"""

from collections.abc import Iterator, Sequence
from itertools import starmap
from math import inf
from operator import length_hint
from typing import Any

from pystorm.engine.values import pack_each, unpack
from pystorm.state.chain import Chunk
from pystorm.state.row_ids import are_plain, row_id
from pystorm.state.scratch import Fatal, Scratch

_DRIFT = 1.3
_SEEN_BITS = (1 << 26) - 5
"""A prime, as integers are their own hashes."""
_MOST_UNMERGED_BYTES = 256 << 20
_ROW_BYTES = 40
_LARGE_ENTRY_BYTES = 1000
"""Larger ones go straight to `entries`, as copying them costs more than a random place does."""
# A sort takes as much memory again as the cache.
_CACHE_KB = 16_000
# A row has no key if its id is the key.
_SCHEMA = """
CREATE TABLE entries (id BLOB PRIMARY KEY, key BLOB, value BLOB, stamp REAL);
CREATE INDEX by_stamp ON entries (stamp) WHERE stamp IS NOT NULL;
CREATE TABLE arrivals (id BLOB, key BLOB, value BLOB, stamp REAL);
"""
# An arrival with no value is a deletion. Without a WHERE, SQLite would read ON as part of a join.
_MERGE = (
    "INSERT INTO entries SELECT * FROM arrivals WHERE true ORDER BY id, rowid "
    "ON CONFLICT (id) DO UPDATE "
    "SET key = excluded.key, value = excluded.value, stamp = excluded.stamp",
    "DELETE FROM entries WHERE value IS NULL "
    "AND id IN (SELECT id FROM arrivals WHERE value IS NULL)",
    "DELETE FROM arrivals",
)


class Spill:
    def __init__(self, fatal: Fatal) -> None:
        self._counted = self._counted_pages = 0
        self._unmerged_bytes = 0
        self._seen = bytearray(_SEEN_BITS // 8 + 1)
        self._db = Scratch(_SCHEMA, _CACHE_KB, fatal)

    def get(self, key: Any, default: Any) -> Any:
        bit = hash(key) % _SEEN_BITS
        if not self._seen[bit >> 3] >> (bit & 7) & 1:
            return default
        rows = self._ask("SELECT value FROM entries WHERE id = ?", row_id(key))
        return _decoded(rows[0][0]) if rows else default

    def apply(self, chunk: Chunk) -> None:
        keys, values, seen = chunk.keys, chunk.values, self._seen
        for key in keys:
            bit = hash(key) % _SEEN_BITS
            seen[bit >> 3] |= 1 << (bit & 7)
        columns = {"id": keys, "value": values if are_plain(values) else _encoded(values)}
        if not are_plain(keys):
            columns.update(id=list(map(row_id, keys)), key=_encoded(keys))
        size = sum(sum(map(length_hint, column)) for column in columns.values())
        if chunk.stamps:
            columns["stamp"] = chunk.stamps
        if large := size > _LARGE_ENTRY_BYTES * len(keys):
            self.merge()
        self._db.insert("entries" if large else "arrivals", columns)
        self._db.insert("arrivals", {"id": list(map(row_id, chunk.gone))})
        self._unmerged_bytes += _ROW_BYTES * len(chunk.gone)
        if not large:
            self._unmerged_bytes += size + _ROW_BYTES * len(keys)
        if self._unmerged_bytes >= _MOST_UNMERGED_BYTES:
            self.merge()

    def merge(self) -> None:
        if self._unmerged_bytes:
            self._unmerged_bytes = 0
            for statement in _MERGE:
                self._db.run(statement)

    def pages(self, size: int) -> Iterator[Chunk]:
        """Each is read when it is asked for, so the entries may change in between."""
        after: Any = -inf
        query = "SELECT id, key, value, stamp FROM entries WHERE id > ? ORDER BY id LIMIT ?"
        while rows := self._ask(query, after, size):
            after = rows[-1][0]
            ids, keys, values, stamps = zip(*rows, strict=True)
            yield Chunk(
                list(map(_key, ids, keys)),
                list(map(_decoded, values)),
                None if stamps[0] is None else stamps,
            )

    def changed_by(self, stamp: float, limit: int) -> Sequence[Any]:
        rows = self._ask("SELECT id, key FROM entries WHERE stamp <= ? LIMIT ?", stamp, limit)
        return list(starmap(_key, rows))

    def count(self) -> int:
        return int(self._ask("SELECT count(*) FROM entries")[0][0])

    def estimate(self) -> int:
        """About how many it has. Counting reads all, so that waits until its size has changed."""
        pages = self._ask("PRAGMA page_count")[0][0] - self._ask("PRAGMA freelist_count")[0][0]
        if not self._counted_pages / _DRIFT < pages < self._counted_pages * _DRIFT:
            self._counted, self._counted_pages = self.count(), pages
        return self._counted

    def close(self) -> None:
        self._db.close()

    def _ask(self, query: str, *arguments: Any) -> list[Any]:
        self.merge()
        return self._db.run(query, *arguments)


def _encoded(column: Sequence[Any]) -> list[bytearray]:
    """`sqlite3` looks for an adapter for each `bytes`, which costs more than this copy."""
    return list(map(bytearray, pack_each(column)))


def _decoded(cell: Any) -> Any:
    return unpack(cell) if type(cell) is bytes else cell


def _key(id: Any, encoded: bytes | None) -> Any:
    return id if encoded is None else unpack(encoded)
