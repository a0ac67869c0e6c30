"""Topics as tables of declared types, in Arrow batches. Importing this loads Arrow."""

from collections.abc import Mapping, Sequence
from itertools import compress
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from pystorm.connectors.kafka.bolt import KafkaBolt
from pystorm.connectors.kafka.cluster import describe
from pystorm.connectors.kafka.records import Records
from pystorm.connectors.kafka.spout import KafkaSpout
from pystorm.connectors.sizing import ArrowSpout
from pystorm.formats.typed import Column, Faults, convert, without
from pystorm.formats.typed_decoders import readable
from pystorm.formats.typed_encoders import Unfit, sifted, texts
from pystorm.formats.typed_formats import Format
from pystorm.topology.context import Context
from pystorm.topology.errors import Halt
from pystorm.topology.limits import MAX_TUPLE_BYTES

_MOST_MESSAGE_BYTES = MAX_TUPLE_BYTES // 2


class TopicSpout(KafkaSpout, ArrowSpout):
    """A message's value is a row."""

    def __init__(self, columns: Sequence[Column], rows: Format, **options: Any) -> None:
        super().__init__(format="bytes", **options)
        self.outputs = [column.name for column in columns]
        self._columns, self._rows_format = columns, rows

    def initialize(self, conf: Mapping[str, Any], context: Context) -> None:
        super().initialize(conf, context)
        self._rows = self._rows_format.decoder(self._columns)

    def next_tuple(self) -> None:
        if not self._begun:
            self._begin()
        if (records := self._reader.take(self.rows_wanted(self._checkpointed), bare=True)) is None:
            if self.finite and self._reader.at_end:
                self.finish()
            return
        try:
            if records.values:
                self._emit_messages(records)
        except Halt:
            raise
        except Exception as error:
            # Going on with the next records would pass over these.
            raise Halt(f"Reading {describe(records.partition)} failed: {error!r}") from error
        self._positions[records.partition] = records.next_offset

    def _emit_messages(self, records: Records) -> None:
        ids, faults = self._track(records), Faults()
        batch = self._decode_values(records, faults)
        self.emit_arrow(batch, ids and [id for at, id in enumerate(ids) if at not in faults])
        for at in sorted(faults):
            offset, value = records.offsets[at], records.values[at]
            self.dead_letter(
                [*records.partition, offset, value and readable(value[: MAX_TUPLE_BYTES // 4])],
                f"Offset {offset} in {describe(records.partition)} {faults[at]}",
                ids[at] if ids else None,
            )

    def _decode_values(self, records: Records, faults: Faults) -> Any:
        messages: list[Any] = records.values
        own = Faults()
        if records.size > _MOST_MESSAGE_BYTES or records.has_tombstones:
            messages = list(messages)
            for at, message in enumerate(messages):
                if message is None or len(message) > _MOST_MESSAGE_BYTES:
                    own[at] = "has no value." if message is None else "is too large for a row."
                    messages[at] = b""
        arrays = self._rows.decode(messages, faults)
        faults |= own
        return pa.record_batch(without(arrays, faults), names=[c.name for c in self._columns])


class Key(NamedTuple):
    column: Column
    written_as: Column
    """Text or bytes, or else a number, which is written big-endian."""

    def encode(self, batch: Any) -> list[bytes | None]:
        array, kind = batch[self.column.name], self.written_as.type
        if pa.types.is_string(kind):
            array = texts(array, self.column)
        elif pa.types.is_binary(kind):
            array = array if array.type == kind else texts(array, self.column)
        else:
            faults: Faults = {}
            given = array if pa.types.is_integer(array.type) else texts(array, self.column)
            array = convert(given, self.written_as, faults)
            if faults:
                raise Unfit({at: f"The row {reason}" for at, reason in faults.items()})
            swapped = pa.py_buffer(array.fill_null(0).to_numpy().byteswap())
            keys = pa.Array.from_buffers(pa.binary(kind.byte_width), len(array), [None, swapped])
            array = pc.if_else(array.is_valid(), keys, None) if array.null_count else keys
        return array.cast(pa.binary()).to_pylist()  # type: ignore[no-any-return]


class TopicSink(KafkaBolt):
    """A row is a message's value. Where the field `deleted` is true, the message has none."""

    batch_size = 16_384

    def __init__(
        self, columns: Sequence[Column], rows: Format, key: Key, deleted: str, **options: Any
    ) -> None:
        super().__init__(format="bytes", **options)
        self._columns, self._rows_format, self._key, self._deleted = columns, rows, key, deleted

    def initialize(self, conf: Mapping[str, Any], context: Context) -> None:
        self._encoder = self._rows_format.encoder(self._columns)
        self._open(conf, context)

    def process_arrow(self, batch: Any) -> None:
        records, bad = sifted(self._records, batch)
        if records:
            self._write_encoded(*records)
        for values, reason in bad:
            self.dead_letter(values, reason)

    def _records(self, batch: Any) -> tuple[list[bytes | None], Sequence[bytes | None]]:
        keys = self._key.encode(batch)
        if self._deleted not in batch.schema.names or not batch[self._deleted].true_count:
            return keys, self._encoder.messages(batch)
        live = pc.invert(batch[self._deleted]).to_pylist()
        places = list(compress(range(len(live)), live))
        try:
            values = iter(self._encoder.messages(batch.take(places)) if places else ())
        except Unfit as error:
            raise Unfit({places[at]: reason for at, reason in error.faults.items()}) from None
        return keys, [next(values) if each else None for each in live]
