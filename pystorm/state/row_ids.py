"""What a key is found by in SQLite: the same for keys that a dict takes to be the same, and for no
others. No checkpoint has these, so they may change."""

import dataclasses
import re
from collections.abc import Sequence
from datetime import datetime, time
from decimal import Decimal
from typing import Any

from xxhash import xxh3_128_digest

from pystorm.engine.keyhash import canonical
from pystorm.engine.values import is_numpy

_INTEGER_BOUND = 1 << 63
_SURROGATE = re.compile("[\ud800-\udfff]")


def are_plain(column: Sequence[Any]) -> bool:
    """Whether SQLite gives each of these back as it is. A key that is plain is its own id."""
    kinds = set(map(type, column))
    if kinds == {int}:
        return _fits(min(column)) and _fits(max(column))
    return kinds == {str} and _is_text("".join(column))


def row_id(key: Any) -> str | int | bytearray:
    if not isinstance(key, str | tuple):
        key = _simplest(key)
    if _is_text(key) if isinstance(key, str) else isinstance(key, int) and _fits(key):
        return key  # type: ignore[no-any-return]
    return bytearray(identity(key))


def identity(key: Any) -> bytes:
    if isinstance(key, str):
        return b"s" + key.encode("utf-8", "surrogatepass")
    if isinstance(key, int):
        return b"n%#x" % key
    if isinstance(key, tuple):
        return b"t" + b"".join([b"%d:%b" % (len(each), each) for each in map(identity, key)])
    if (simplest := _simplest(key)) is not key:
        return identity(simplest)
    if isinstance(key, float):
        return b"r" + key.hex().encode()
    if isinstance(key, Decimal | complex):
        return b"n" + canonical(key)
    if isinstance(key, frozenset):
        return b"f" + b"".join(sorted(map(xxh3_128_digest, map(identity, key))))
    kind = type(key).__qualname__.encode()
    if dataclasses.is_dataclass(key):
        compared = (each.name for each in dataclasses.fields(key) if each.compare)
        return b"d%b:%b" % (kind, identity(tuple(getattr(key, name) for name in compared)))
    aware = isinstance(key, datetime | time) and key.utcoffset() is not None
    return b"o%b:%d%b" % (kind, aware, canonical(key))


def _simplest(key: Any) -> Any:
    """One form for all the equal numbers that a float or SQLite can hold."""
    if isinstance(key, float):
        return int(key) if key.is_integer() else key
    if isinstance(key, complex) and not key.imag:
        return _simplest(key.real)
    if isinstance(key, Decimal) and not key.is_nan():
        if _fits(key) and key == int(key):
            return int(key)
        return _simplest(float(key)) if Decimal.from_float(float(key)) == key else key
    return _simplest(key.tolist()) if is_numpy(key) and not is_numpy(key.tolist()) else key


def _fits(number: int | Decimal) -> bool:
    return -_INTEGER_BOUND <= number < _INTEGER_BOUND


def _is_text(text: str) -> bool:
    return text.isascii() or not _SURROGATE.search(text)
