"""Divides rows by key into a fixed number of buckets, which are what tasks own and trade.

Stored state depends on this hash, so it is our own: DuckDB's changes between its versions.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from xxhash import xxh3_64_intdigest

BUCKET = "$bucket"
_BITS = 7
BUCKETS = 1 << _BITS
_ODD = np.uint64(0x9E3779B97F4A7C15)


def with_buckets(table: pa.Table, keys: Sequence[str]) -> pa.Table:
    mixed = np.zeros(len(table), np.uint64)
    for key in keys:
        # Leaving a column out only spreads the rows less.
        if not pa.types.is_nested(table[key].type):
            mixed = (mixed ^ _words(table[key].combine_chunks())) * _ODD
            mixed ^= mixed >> np.uint64(32)
    buckets = (mixed * _ODD) >> np.uint64(64 - _BITS)
    return table.append_column(BUCKET, pa.array(buckets.astype(np.uint8)))


def _words(column: Any) -> Any:
    """64 bits for each value, the same for those that SQL holds equal."""
    kind = column.type
    if pa.types.is_floating(kind):
        numbers = column.cast(pa.float64()).fill_null(0).to_numpy()
        return np.nan_to_num(numbers + 0.0).view(np.uint64)
    if pa.types.is_date32(kind):
        column = column.cast(pa.int32())
    if pa.types.is_primitive(kind) or pa.types.is_null(kind):
        return column.cast(pa.int64()).fill_null(0).to_numpy().view(np.uint64)
    if pa.types.is_decimal(kind):
        column = column.cast(pa.string())
    coded = pc.dictionary_encode(column.cast(pa.binary()).fill_null(b""))
    distinct = np.fromiter(map(xxh3_64_intdigest, coded.dictionary.to_pylist()), np.uint64)
    return distinct[coded.indices.to_numpy()]
