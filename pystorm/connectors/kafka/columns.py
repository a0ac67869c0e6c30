"""The bytes of a fetch as Arrow columns, with no object per record. Importing this loads Arrow.

A record is its length, then attributes, timestamp, offset, key and value, with zigzag varints for
all numbers. Only the hop from one record to the next has to be made in turn. The fields of all
the records are then read side by side.
"""

import struct
from collections.abc import Iterator
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from aiokafka import codec

from pystorm.connectors.kafka.cluster import Partition
from pystorm.connectors.kafka.records import BEFORE_LENGTH_ENDS, MOST_UNPACKED_BYTES, Fetched

# Base offset, length, format version, attributes, first and greatest timestamp, record count.
_HEADER = struct.Struct(">qi4xb4xh4xqq14xi")
_CODECS: list[Any] = [
    memoryview,
    codec.gzip_decode,
    codec.snappy_decode,
    codec.lz4_decode,
    codec.zstd_decode,
]
_CODEC_BITS, _LOG_APPEND_TIME = 7, 8
# A record's size, by its first two bytes. It is 0 where the length takes more than those.
_SIZES = [[1 + (low >> 1)] * 256 for low in range(128)] + [
    [*range(2 + (low >> 1), 2 + (low >> 1) + (128 << 6), 64), *[0] * 128] for low in range(128)
]


class Columns(NamedTuple):
    """Neighbouring records of one partition: at least one."""

    partition: Partition
    offsets: pa.Int64Array
    timestamps: pa.Int64Array
    """In epoch milliseconds."""
    keys: pa.BinaryArray
    values: pa.BinaryArray


def columns(fetched: Fetched) -> Iterator[Columns]:
    """The records that `fetched.take` would give, but for their headers."""
    try:
        for headers, data in _unpacked(fetched):
            offsets, timestamps, keys, values = _records(np.array(headers), data)
            first, stop = offsets.searchsorted([fetched.first, fetched.next_offset])
            if first < stop:
                parts = pa.array(offsets), pa.array(timestamps, mask=timestamps == -1), keys, values
                yield Columns(fetched.partition, *(each[first:stop] for each in parts))
    except Exception as error:
        raise fetched.broken(error) from error


def _unpacked(fetched: Fetched) -> Iterator[tuple[list[tuple[int, ...]], bytes]]:
    """Some batches' headers, and their records end to end."""
    wanted = {batch.base_offset for batch in fetched.batches}
    data, at, size = memoryview(fetched.data), 0, 0
    headers, bodies = [], []
    while wanted:
        header = base, length, version, attributes, _, _, count = _HEADER.unpack_from(data, at)
        if version != 2:
            raise ValueError("it has the format of Kafka 0.10 or older")
        body = data[at + _HEADER.size : (at := at + BEFORE_LENGTH_ENDS + length)]
        if base in wanted and base < fetched.next_offset and count:
            headers.append(header)
            bodies.append(_CODECS[attributes & _CODEC_BITS](body))
            size += len(bodies[-1])
        wanted.discard(base)
        if headers and (size >= MOST_UNPACKED_BYTES or not wanted):
            yield headers, b"".join(bodies)
            headers, bodies, size = [], [], 0


def _records(headers: Any, data: bytes) -> tuple[Any, Any, Any, Any]:
    bases, _, _, attributes, first_times, last_times, counts = headers.T
    at, sizes = 0, _SIZES
    ends = [
        at := at + (sizes[data[at]][data[at + 1]] or _large_size(data, at))
        for _ in repeat(None, counts.sum())
    ]
    if at != len(data):
        raise ValueError("its records' lengths do not add up")
    raw, places = np.frombuffer(data, np.uint8), np.zeros(len(ends), np.int64)
    places[1:] = np.fromiter(ends, np.int64, len(ends) - 1)
    _varints(raw, places)
    places += 1
    times = _varints(raw, places) + first_times.repeat(counts)
    if (stamped := attributes & _LOG_APPEND_TIME).any():
        times = np.where(stamped.repeat(counts), last_times.repeat(counts), times)
    offsets = _varints(raw, places) + bases.repeat(counts)
    return offsets, times, _byte_strings(raw, places), _byte_strings(raw, places)


def _large_size(data: bytes, at: int) -> int:
    number = width = 0
    while data[at + width] > 127:
        number |= (data[at + width] & 127) << 7 * width
        width += 1
    return width + 1 + ((number | data[at + width] << 7 * width) >> 1)


def _varints(raw: Any, places: Any) -> Any:
    """The number at each of the places, which are moved past it."""
    byte = raw.take(places)
    places += 1
    numbers, more, shift = (byte & 127).astype(np.int64), byte > 127, 0
    while more.any():
        byte = raw.take(places, mode="clip") * more
        places += more
        numbers |= (byte & 127).astype(np.int64) << (shift := shift + 7)
        more = byte > 127
        if shift > 63:
            raise ValueError("a number has no end")
    return (numbers >> 1) ^ -(numbers & 1)


def _byte_strings(raw: Any, places: Any) -> Any:
    """Likewise. They are every other value of an array that also has what lies between them."""
    lengths = _varints(raw, places)
    absent = lengths < 0
    if absent.all():
        return pa.nulls(len(places), pa.binary())
    bounds = np.empty(2 * len(places), np.int32)
    bounds[::2] = places
    places += lengths * ~absent
    bounds[1::2] = places
    buffers = [None, pa.py_buffer(bounds), pa.py_buffer(raw)]
    spread = pa.Array.from_buffers(pa.binary(), len(bounds) - 1, buffers)
    spread.validate(full=True)
    return spread.take(
        pa.array(np.arange(0, len(bounds), 2), mask=absent if absent.any() else None)
    )
