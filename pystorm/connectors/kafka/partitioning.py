"""Which partition a keyed record goes to: the one that Kafka's Java client would choose."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from aiokafka.partitioner import murmur2

_FEW = 200
"""Up to this many keys are hashed one by one, which needs no NumPy."""
_LONGEST_SHORT_KEY = 256
_SEED, _FACTOR, _POSITIVE = 0x9747B28C, 0x5BD1E995, 0x7FFFFFFF
_cached: Callable[[bytes], int] = lru_cache(maxsize=1 << 16)(murmur2)

Column = Sequence[bytes | None]


def shares(keys: Column, values: Column, width: int) -> dict[int | None, tuple[Column, Column]]:
    """The keys and values for each of `width` partitions, in their order. None is for any."""
    if width == 1 or (keyless := keys.count(None)) == len(keys):
        return {None: (keys, values)}
    if len(keys) <= _FEW or keyless:
        found: dict[int | None, Any] = {}
        for key, value in zip(keys, values, strict=True):
            index = None if key is None else _hash(key) % width
            own_keys, own_values = found.get(index) or found.setdefault(index, ([], []))
            own_keys.append(key)
            own_values.append(value)
        return found
    import numpy as np

    chosen = _hashes(keys) % width  # type: ignore[arg-type]
    both = [np.fromiter(column, object, len(keys)) for column in (keys, values)]
    order = chosen.astype(np.min_scalar_type(width)).argsort(kind="stable")
    parts = np.split(order, np.bincount(chosen).cumsum()[:-1])
    return {
        index: (both[0][rows].tolist(), both[1][rows].tolist())
        for index, rows in enumerate(parts)
        if len(rows)
    }


def _hash(key: bytes) -> int:
    return (_cached(key) if len(key) <= _LONGEST_SHORT_KEY else murmur2(key)) & _POSITIVE


def _hashes(keys: Sequence[bytes]) -> Any:
    """The same, of all the keys of each length side by side."""
    import numpy as np

    lengths = np.fromiter(map(len, keys), np.int64, len(keys))
    data, starts = np.frombuffer(b"".join(keys), np.uint8), lengths.cumsum() - lengths
    hashes = np.empty(len(keys), np.int64)
    for length in np.unique(lengths).tolist():
        [rows] = (lengths == length).nonzero()
        if length > _LONGEST_SHORT_KEY:
            hashes[rows] = [_hash(keys[row]) for row in rows.tolist()]
            continue
        padded = np.zeros((len(rows), length // 4 * 4 + 4), np.uint8)
        padded[:, :length] = data[starts[rows, None] + np.arange(length)]
        *words, tail = padded.view("<u4").T
        mixed = np.full(len(rows), _SEED ^ length, np.uint32)
        for word in words:
            word = word * _FACTOR
            mixed = mixed * _FACTOR ^ (word ^ word >> 24) * _FACTOR
        if length % 4:
            mixed = (mixed ^ tail) * _FACTOR
        mixed = (mixed ^ mixed >> 13) * _FACTOR
        hashes[rows] = (mixed ^ mixed >> 15) & _POSITIVE
    return hashes
