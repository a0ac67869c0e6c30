"""Reads ranges of a topic into a file of Arrow pieces. Several processes do so side by side."""

import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import NamedTuple

import pyarrow as pa

from pystorm.connectors.kafka.cluster import Leaders, Partition
from pystorm.connectors.kafka.config import ClientConfig
from pystorm.connectors.kafka.ranges import RangeReader, Ranges
from pystorm.connectors.kafka.records import Records
from pystorm.sql.drill.messages import Decoder
from pystorm.sql.drill.options import Options
from pystorm.sql.drill.shapes import Builder, Path, Shape
from pystorm.topology.errors import PystormError

TOPIC, PARTITION, OFFSET = "kafkaTopic", "kafkaPartitionId", "kafkaMsgOffset"
TIMESTAMP, KEY = "kafkaMsgTimestamp", "kafkaMsgKey"
METADATA = TOPIC, PARTITION, OFFSET, TIMESTAMP, KEY
FIELDS = "fields"
EVERYTHING = frozenset[Path]([()])
PATIENCE_SECS = 30
_LONGEST_POLL_SECS = 0.2
_MOST_NAMES = 200
_LARGE_BLOCK_BYTES = 30 << 20


@dataclass(frozen=True)
class Order:
    """What to read, and how."""

    config: ClientConfig
    leaders: Leaders
    options: Options
    paths: frozenset[Path] = EVERYTHING
    """What is used of the fields and the metadata."""
    as_json: frozenset[Path] = frozenset()
    exact: frozenset[str] = frozenset()
    """The names that the query spells in one way only."""

    @cached_property
    def fields(self) -> frozenset[str] | None:
        """In lower case. None is all of them."""
        names = frozenset(str(path[0]) for path in self.paths if path)
        return None if () in self.paths else names.difference(map(str.lower, METADATA))

    def wants(self, metadata: str) -> bool:
        return any(path[:1] in ((), (metadata.lower(),)) for path in self.paths)


class Piece(NamedTuple):
    """Where some rows of one partition are kept."""

    partition: int
    first_offset: int
    descriptor: int
    position: int
    size: int

    def load(self) -> pa.RecordBatch:
        # A mapped file would count as the process's memory.
        data = os.pread(self.descriptor, self.size, self.position)
        return pa.ipc.open_stream(data).read_next_batch()


class Report(NamedTuple):
    piece: Piece
    shape: Shape
    messages: int
    skipped: int
    keyed: bool
    names: list[str]
    """Of some fields, wanted or not, for suggestions."""


def read(order: Order, ranges: Ranges, descriptor: int) -> Iterator[Report | None]:
    """Appends to the open file. Yields None while it waits, so that the caller can give up."""
    # Having freed a block this large, glibc stops giving each fetch's memory back to the system.
    bytes(_LARGE_BLOCK_BYTES)
    decoders = defaultdict[Partition, Decoder](
        lambda: Decoder(order.options, order.fields, order.exact)
    )
    poll_secs = min(order.options.poll_ms / 1000, _LONGEST_POLL_SECS)
    patience_secs = max(order.options.poll_ms / 1000, PATIENCE_SECS)
    with closing(RangeReader(order.config, order.leaders, ranges)) as reader:
        for messages in reader.read(poll_secs, patience_secs):
            if messages and messages.values:
                yield _keep(order, decoders[messages.partition], messages, descriptor)
            yield None


def _keep(order: Order, decoder: Decoder, messages: Records, descriptor: int) -> Report:
    place = messages.partition[1], messages.offsets[0]
    found, rows, skipped = decoder.decode(messages)
    shape, builder = (
        Shape(classes={dict}),
        Builder(order.options, order.as_json, order.paths, place),
    )
    arrays = {FIELDS: builder.members(found, shape, (), pa.repeat(False, rows.true_count))}
    if order.wants(OFFSET):
        arrays[OFFSET] = pa.array(messages.offsets, pa.int64()).filter(rows)
    if order.wants(TIMESTAMP):
        arrays[TIMESTAMP] = pa.array(messages.millis, pa.int64()).filter(rows)
    if order.wants(KEY):
        arrays[KEY] = _as_text(pa.array(messages.keys, pa.binary()).filter(rows))
    batch, sink = pa.record_batch(arrays), pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema) as writer:
        writer.write(batch)
    try:
        with open(descriptor, "ab", closefd=False) as file:
            piece = Piece(*place, descriptor, file.tell(), file.write(sink.getvalue()))
    except OSError as error:
        raise PystormError(
            f"The scan cannot be kept on disk: {error.strerror}. Narrow it, or set sql.spill.dir."
        ) from None
    keyed = messages.keys.count(None) < len(messages.keys)
    return Report(
        piece, shape, len(messages.offsets), skipped, keyed, list(islice(decoder.keys, _MOST_NAMES))
    )


def _as_text(keys: pa.BinaryArray) -> pa.Array:
    try:
        return keys.cast(pa.string())
    except pa.ArrowInvalid:
        texts = [
            key if key is None else key.decode(errors="backslashreplace")
            for key in keys.to_pylist()
        ]
        return pa.array(texts, pa.string())
