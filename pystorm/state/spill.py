"""The entries of a table that has outgrown memory, in a scratch SQLite database.

Checkpoints do not depend on it. SQLite unlinks its file at once, so no crash leaves one behind.

A write to a random place of a large B-tree costs a page read and a page written. So changes are
appended to `arrivals`, and are merged into `entries` in the order of their ids before the next
read. A bit for each key's hash answers for most keys that were never stored, with no query.
"""

import dataclasses
import sqlite3
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime, time
from decimal import Decimal
from itertools import chain, islice
from typing import Any, NoReturn

from xxhash import xxh3_128_digest

from pystorm.engine.keyhash import canonical
from pystorm.engine.values import is_numpy, pack_each, unpack
from pystorm.state.chain import Chunk

_DRIFT = 1.3
_SEEN_BITS = (1 << 26) - 5
"""A prime, as integers are their own hashes."""
_MOST_UNMERGED_BYTES = 256 << 20
_ROW_BYTES = 40
_LARGE_ENTRY_BYTES = 1000
"""Larger ones go straight to `entries`, as copying them costs more than a random place does."""
# Older versions of SQLite take 999 parameters.
_ROWS_PER_INSERT = 300
# A sort takes as much memory again as the cache.
_SETUP = """
PRAGMA journal_mode = OFF;
PRAGMA cache_size = -16000;
CREATE TABLE entries (id BLOB PRIMARY KEY, entry BLOB, stamp REAL);
CREATE INDEX by_stamp ON entries (stamp) WHERE stamp IS NOT NULL;
CREATE TABLE arrivals (id BLOB, entry BLOB, stamp REAL);
"""
# An arrival with no entry is a deletion. Without a WHERE, SQLite would read ON as part of a join.
_MERGE = (
    "INSERT INTO entries SELECT * FROM arrivals WHERE true ORDER BY id, rowid "
    "ON CONFLICT (id) DO UPDATE SET entry = excluded.entry, stamp = excluded.stamp",
    "DELETE FROM entries WHERE entry IS NULL "
    "AND id IN (SELECT id FROM arrivals WHERE entry IS NULL)",
    "DELETE FROM arrivals",
)


def identity(key: Any) -> bytes:
    """The same for keys that a dict takes to be the same, and for no others."""
    if isinstance(key, str):
        return b"s" + key.encode("utf-8", "surrogatepass")
    if is_numpy(key):
        return identity(key.tolist())
    if isinstance(key, int | float | Decimal | complex):
        return b"n" + canonical(key)
    if isinstance(key, tuple):
        return b"t" + b"".join([b"%d:%b" % (len(each), each) for each in map(identity, key)])
    if isinstance(key, frozenset):
        return b"f" + b"".join(sorted(map(xxh3_128_digest, map(identity, key))))
    kind = type(key).__qualname__.encode()
    if dataclasses.is_dataclass(key):
        compared = (each.name for each in dataclasses.fields(key) if each.compare)
        return b"d%b:%b" % (kind, identity(tuple(getattr(key, name) for name in compared)))
    aware = isinstance(key, datetime | time) and key.utcoffset() is not None
    return b"o%b:%d%b" % (kind, aware, canonical(key))


class Spill:
    def __init__(self, fatal: Callable[[str], NoReturn]) -> None:
        self._fatal = fatal
        self._counted = self._counted_pages = 0
        self._unmerged_bytes = 0
        self._seen = bytearray(_SEEN_BITS // 8 + 1)
        self._db = sqlite3.connect("", isolation_level=None, check_same_thread=False)
        self._db.executescript(_SETUP)

    def get(self, key: Any, default: Any) -> Any:
        bit = hash(key) % _SEEN_BITS
        if not self._seen[bit >> 3] >> (bit & 7) & 1:
            return default
        rows = self._ask("SELECT entry FROM entries WHERE id = ?", identity(key))
        return unpack(rows[0][0])[1] if rows else default

    def apply(self, chunk: Chunk) -> None:
        seen = self._seen
        for bit in map(_SEEN_BITS.__rmod__, map(hash, chunk.keys)):
            seen[bit >> 3] |= 1 << (bit & 7)
        entries = pack_each(list(map(list, zip(chunk.keys, chunk.values, strict=True))))
        columns: dict[str, Sequence[Any]] = {"id": [*map(identity, chunk.keys)], "entry": entries}
        if chunk.stamps:
            columns["stamp"] = chunk.stamps
        size = sum(map(len, entries))
        if large := size > _LARGE_ENTRY_BYTES * len(entries):
            self.merge()
        with self._writing():
            self._insert("entries" if large else "arrivals", columns)
            self._insert("arrivals", {"id": list(map(identity, chunk.gone))})
        self._unmerged_bytes += _ROW_BYTES * len(chunk.gone)
        if not large:
            self._unmerged_bytes += size + _ROW_BYTES * len(entries)
        if self._unmerged_bytes >= _MOST_UNMERGED_BYTES:
            self.merge()

    def merge(self) -> None:
        if self._unmerged_bytes:
            self._unmerged_bytes = 0
            with self._writing():
                for statement in _MERGE:
                    self._db.execute(statement)

    def pages(self, size: int) -> Iterator[Chunk]:
        """Each is read when it is asked for, so the entries may change in between."""
        after = b""
        query = "SELECT id, entry, stamp FROM entries WHERE id > ? ORDER BY id LIMIT ?"
        while rows := self._ask(query, after, size):
            after = rows[-1][0]
            _, entries, stamps = zip(*rows, strict=True)
            keys, values = zip(*map(unpack, entries), strict=True)
            yield Chunk(keys, values, None if stamps[0] is None else stamps)

    def changed_by(self, stamp: float, limit: int) -> Sequence[Any]:
        rows = self._ask("SELECT entry FROM entries WHERE stamp <= ? LIMIT ?", stamp, limit)
        return [unpack(entry)[0] for (entry,) in rows]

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

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            self._db.execute("BEGIN")
            yield
            self._db.execute("COMMIT")
        except sqlite3.Error as error:
            self._broken(error)

    def _insert(self, table: str, columns: Mapping[str, Sequence[Any]]) -> None:
        """Many rows to a statement take half the time of one. It has one length, as each length
        would be compiled anew."""
        insert = f"INSERT OR REPLACE INTO {table} ({','.join(columns)}) VALUES "
        row, rows = f"({','.join('?' * len(columns))})", zip(*columns.values(), strict=True)
        for _ in range(len(columns["id"]) // _ROWS_PER_INSERT):
            cells = list(chain.from_iterable(islice(rows, _ROWS_PER_INSERT)))
            self._db.execute(insert + ",".join([row] * _ROWS_PER_INSERT), cells)
        self._db.executemany(insert + row, rows)

    def _ask(self, query: str, *arguments: Any) -> list[Any]:
        self.merge()
        try:
            return self._db.execute(query, arguments).fetchall()
        except sqlite3.Error as error:
            self._broken(error)

    def _broken(self, error: sqlite3.Error) -> NoReturn:
        self._fatal(
            f"its state does not fit in memory, and cannot go to disk: {error}. Free some space in "
            "the folder that SQLITE_TMPDIR names, by default /var/tmp"
        )
