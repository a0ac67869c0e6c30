"""The one hash that routes keys. It is the same in every process, and equal keys share it.

A key's digest is XXH3-64 of its canonical bytes. The first two bytes of the digest, read little
endian, are its key group, and each task owns a contiguous range of groups. Stored state will
depend on all of this, so test vectors freeze it.

Whole columns are hashed at once, with no Python call per string or integer. That is as quick as
looking keys up in a memo, and it needs no memory however many distinct keys there are.
"""

import dataclasses
from collections import deque
from collections.abc import Iterable, Sequence
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import lru_cache
from operator import itemgetter
from typing import Any
from uuid import UUID

from msgspec import Raw
from xxhash import xxh3_64_digest

from pystorm.engine.values import is_numpy, unpack
from pystorm.topology.serializers import SERIALIZERS
from pystorm.topology.stand_in import StandIn

KEY_GROUPS = 1 << 16
DIGEST_BYTES = 8
# Up to here, ranges of whole high bytes are even enough, and bytes translate without making ints.
_FEW_TASKS = 16
_LARGEST_EXACT_EXPONENT = 400


def digests(columns: Sequence[Sequence[Any]]) -> bytes:
    """The digest of each row's key, end to end. Several columns hash like one column of tuples."""
    if len(columns) == 1:
        return b"".join(_column_digests(columns[0]))
    rows = zip(*map(_column_digests, columns), strict=True)
    return b"".join(map(xxh3_64_digest, map(b"".join, rows)))


def key_groups(digested: bytes, choice: int = 0) -> Sequence[int]:
    """Each row's key group. Other `choice`s, up to 3, give independent ones."""
    return memoryview(digested).cast("H")[choice :: DIGEST_BYTES // 2]


def task_index_of(key: Sequence[Any], tasks: int) -> int:
    """Which of a bolt's tasks gets the row with these values in its grouping fields."""
    return task_indexes(digests([[value] for value in key]), tasks)[0]


def task_indexes(digested: bytes, tasks: int) -> Sequence[int]:
    table = owners(tasks)
    if tasks <= _FEW_TASKS:
        return digested[1::DIGEST_BYTES].translate(table)  # type: ignore[arg-type]
    return lookup(table, key_groups(digested))


@lru_cache(maxsize=64)
def owners(tasks: int) -> Sequence[int]:
    """The task index of each key group or, for few tasks, of each value of its high byte."""
    if tasks <= _FEW_TASKS:
        return bytes(high * tasks // 256 for high in range(256))
    return [group * tasks // KEY_GROUPS for group in range(KEY_GROUPS)]


def lookup(table: Sequence[Any], indexes: Sequence[int]) -> Sequence[Any]:
    return itemgetter(*indexes)(table) if len(indexes) > 1 else [table[indexes[0]]]


def _column_digests(column: Sequence[Any]) -> list[bytes]:
    try:
        texts = column if type(column[0]) is str else map(hex, column)
        return list(map(xxh3_64_digest, map(str.encode, texts)))
    except (TypeError, UnicodeEncodeError):
        return [_digest(key) for key in column]


def _digest(key: Any) -> bytes:
    return xxh3_64_digest(canonical(key))


def _sequence(keys: Iterable[Any]) -> bytes:
    return b"".join(map(_digest, keys))


def canonical(key: Any) -> bytes:
    """Unequal keys of different types may share their bytes: they only meet on one task."""
    if isinstance(key, Raw):
        key = unpack(key)
    # `_column_digests` cannot tell a subclass of these two from its base.
    if type(key) in SERIALIZERS and not isinstance(key, str | int):
        return canonical(SERIALIZERS[type(key)].encode(key))
    match key:
        case str():
            return key.encode("utf-8", "surrogatepass")
        case int():
            return hex(key).encode()
        case bytes():
            return key
        case None:
            return b""
        case tuple() | list() | deque():
            return _sequence(key)
        case float() | Decimal():
            return _number(key)
        case complex():
            return _sequence([key.real, key.imag]) if key.imag else _number(key.real)
        case set() | frozenset():
            return b"".join(sorted(map(_digest, key)))
        case dict():
            return b"".join(sorted(map(_digest, key.items())))
        case UUID():
            return key.bytes
        case StandIn():
            return canonical(key.text)
        case Enum():
            return canonical(key.value if isinstance(key.value, str | int) else key.name)
        case timedelta():
            return canonical(key // timedelta.resolution)
        case datetime():
            naive = key.utcoffset() is None
            return canonical(key - datetime(1970, 1, 1, tzinfo=None if naive else UTC))
        case date():
            return canonical(key.toordinal())
        case time():
            clock = datetime.combine(date(1970, 1, 1), key, None) - datetime(1970, 1, 1)
            return canonical(clock - (key.utcoffset() or timedelta()))
    if is_numpy(key):
        plain = key.tolist()
        return canonical(complex(plain) if is_numpy(plain) else plain)
    return _sequence(getattr(key, f.name) for f in dataclasses.fields(key) if f.compare)


def _number(number: float | Decimal) -> bytes:
    if isinstance(number, Decimal) and number and abs(number.adjusted()) > _LARGEST_EXACT_EXPONENT:
        return canonical(number.adjusted())
    try:
        numerator, denominator = number.as_integer_ratio()
    except OverflowError:
        return b"inf" if number > 0 else b"-inf"
    except ValueError:
        return b"nan"
    return canonical(numerator if denominator == 1 else (numerator, denominator))
