"""A topic as the planner and DuckDB see it."""

from collections.abc import Iterator, Sequence
from types import NoneType
from typing import Any

import pyarrow as pa

from pystorm.sql import types
from pystorm.sql.drill.pieces import FIELDS, KEY, METADATA, OFFSET, PARTITION, TIMESTAMP, TOPIC
from pystorm.sql.drill.scan import Scan
from pystorm.sql.drill.shapes import ITEM, Shape, member
from pystorm.sql.expr import quote_text
from pystorm.sql.plan import Field
from pystorm.sql.types import SqlType

_TAKEN = set(map(str.lower, METADATA))
_SCALARS = {
    NoneType: types.NULL,
    bool: types.BOOLEAN,
    int: types.BIGINT,
    float: types.DOUBLE,
    str: types.VARCHAR,
}


def metadata_fields(topic: str) -> list[Field]:
    numbers = (Field(name, types.BIGINT) for name in (PARTITION, OFFSET, TIMESTAMP))
    return [Field(TOPIC, types.VARCHAR, quote_text(topic)), *numbers, Field(KEY, types.VARCHAR)]


def is_metadata(name: str) -> bool:
    return name.lower() in _TAKEN


def fields(scan: Scan, unions: bool) -> tuple[Field, ...]:
    """DuckDB knows the messages' fields by number, as a JSON key can be any text."""
    own = [
        Field(each.name, sql_type_of(each, unions), f"f{index}")
        for index, each in enumerate(scan.shape.members())
        if not is_metadata(each.name)
    ]
    return (*own, *(each for each in metadata_fields(scan.topic) if scan.keyed or each.name != KEY))


def sql_type_of(shape: Shape, unions: bool) -> SqlType:
    kind = shape.kind(unions)
    if kind is list:
        return types.array(sql_type_of(shape.parts[ITEM], unions))
    if kind is dict and shape.parts:
        return types.struct((each.name, sql_type_of(each, unions)) for each in shape.members())
    return types.ANY if shape.as_json or kind not in _SCALARS else _SCALARS[kind]


class Rows:
    """An Arrow stream that can be read again, as a join of a topic with itself does."""

    def __init__(self, scan: Scan, used: Sequence[Field]) -> None:
        self._pieces = list(scan.pieces)
        self._fields = [each for each in used if each.name not in (TOPIC, PARTITION)]
        self._schema = pa.schema(
            [(PARTITION, pa.int64()), *((f.sql or f.name, f.type.arrow) for f in self._fields)]
        )

    def __arrow_c_schema__(self) -> Any:
        return self._schema.__arrow_c_schema__()

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any:
        return pa.RecordBatchReader.from_batches(self._schema, self._batches()).__arrow_c_stream__()

    def _batches(self) -> Iterator[pa.RecordBatch]:
        kinds = self._schema.types[1:]
        for piece in self._pieces:
            if batch := piece.load():
                arrays = [
                    member(batch[FIELDS], each.name.lower(), kind) if each.sql else batch[each.name]
                    for each, kind in zip(self._fields, kinds, strict=True)
                ]
                yield pa.record_batch(
                    [pa.repeat(piece.partition, len(batch)), *arrays], self._schema
                )
