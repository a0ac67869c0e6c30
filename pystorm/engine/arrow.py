"""Arrow batches on the data path. Only a worker that meets one imports this."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import date, datetime, time, timedelta
from itertools import chain
from typing import Any
from uuid import UUID

import pyarrow as pa
import pyarrow.compute as pc

from pystorm.engine.keyhash import digests
from pystorm.topology.arrow_values import retyped, with_stand_ins
from pystorm.topology.errors import EmitError
from pystorm.topology.limits import MAX_TUPLE_BYTES

_BLOCK_BYTES = 4 << 20
_LOSSY_MIXES = {str, bytes}, {bool, float}
_NEVER_MIXED = {date, datetime, time, timedelta, UUID}
_LISTS = list, tuple, set
_FOR_VIEWS = {pa.string_view().id: pa.large_string(), pa.binary_view().id: pa.large_binary()}


def capture(given: Any, fields: Sequence[str]) -> Any:
    """A batch of these fields that shares no memory with the emitter, who may reuse a buffer."""
    if not isinstance(given, pa.RecordBatch | pa.Table | Mapping):
        raise EmitError(f"a {type(given).__name__} is no pyarrow.RecordBatch, Table or dict")
    table = pa.table(given)
    if sorted(table.column_names) != sorted(fields):
        raise EmitError(f"its columns are {table.column_names}, and the fields are {list(fields)}")
    batches = _without_views(table.select(list(fields))).to_batches()
    if not batches:
        return None
    batch = pa.concat_batches(batches)  # This copies all but dictionaries.
    return decode(encode(batch)) if any(map(_has_dictionary, batch.schema.types)) else batch


def _without_views(table: Any) -> Any:
    """Arrow cannot take rows from views, and each slice would carry the text of all."""
    row = pa.struct(table.schema)
    plain = retyped(row, lambda kind: _FOR_VIEWS.get(kind.id, kind))
    return table if plain == row else table.cast(pa.schema(plain, table.schema.metadata))


def pieces(batch: Any, start: int = 0) -> Iterator[tuple[int, Any]]:
    """Slices that are fit to be frames, each with its first row."""
    if (size := batch.nbytes) <= _BLOCK_BYTES or len(batch) == 1:
        if size > MAX_TUPLE_BYTES:
            raise EmitError(f"a row has {size:,} bytes, and the limit is {MAX_TUPLE_BYTES:,}")
        yield start, batch
        return
    first = batch.slice(0, len(batch) // 2)
    if first.nbytes > size * 0.9 and any(map(_has_dictionary, batch.schema.types)):
        yield start, batch  # Each slice would carry the whole dictionary.
    else:
        yield from pieces(first, start)
        yield from pieces(batch.slice(len(first)), start + len(first))


def encode(batch: Any) -> memoryview:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema) as writer:
        writer.write_batch(batch)
    return memoryview(sink.getvalue())


def decode(data: bytes | memoryview) -> Any:
    return pa.ipc.open_stream(data).read_next_batch()


def select(batch: Any, rows: Sequence[int] | slice) -> Any:
    return batch[rows] if isinstance(rows, slice) else batch.take(pa.array(rows, pa.int32()))


def join(batches: Sequence[Any]) -> Any:
    """They have one schema."""
    return batches[0] if len(batches) == 1 else pa.concat_batches(batches)


def to_columns(batch: Any) -> list[list[Any]]:
    return list(map(with_stand_ins, batch.columns))


def from_columns(columns: Sequence[Sequence[Any]], fields: Sequence[str], like: Any) -> Any:
    """The types are those of the schema `like`, where that changes no value."""
    arrays = []
    for name, column in zip(fields, columns, strict=True):
        _check_one_type(name, column)
        array = pa.array(column)
        if (
            like is not None
            and name in like.names
            and (kind := like.field(name).type) != array.type
        ):
            try:
                if (cast := array.cast(kind)).to_pylist() == array.to_pylist():
                    array = cast
            except (pa.ArrowException, ValueError):
                pass
        arrays.append(array)
    return pa.record_batch(arrays, names=list(fields))


def conform(batch: Any, schema: Any) -> Any:
    """Raises if a value does not fit."""
    return batch.select(schema.names).cast(schema)


def scatter(
    batch: Any, keys: Sequence[int], choose: Callable[[bytes], Sequence[int]], tasks: int
) -> list[Any] | None:
    """For each task, the numbers of its rows. Only the distinct keys are hashed.

    None if Arrow cannot tell the distinct keys of that type.
    """
    try:
        numbers, distinct = _distinct([batch.column(key) for key in keys])
    except pa.ArrowNotImplementedError:
        return None
    chosen = choose(digests(list(map(with_stand_ins, distinct))))
    if isinstance(chosen, bytes):
        by_key = pa.Array.from_buffers(pa.uint8(), len(chosen), [None, pa.py_buffer(chosen)])
    else:
        by_key = pa.array(chosen, pa.uint16())
    by_row = by_key.take(numbers)
    masks = (pc.equal(by_row, pa.scalar(index, by_key.type)) for index in range(tasks))
    return list(map(pc.indices_nonzero, masks))


def _distinct(columns: Sequence[Any]) -> tuple[Any, list[Any]]:
    """The number of each row's key, and the columns of the keys in the order of those numbers."""
    *others, last = columns
    if pa.types.is_dictionary(last.type):
        last = last.dictionary_decode()
    own = pc.dictionary_encode(last, null_encoding="encode")
    if not others:
        return own.indices, [own.dictionary]
    numbers, distinct = _distinct(others)
    count = pa.scalar(len(own.dictionary), pa.int64())
    pairs = pc.dictionary_encode(pc.add(pc.multiply(numbers, count), own.indices))
    firsts = pc.divide(pairs.dictionary, count)
    seconds = pc.subtract(pairs.dictionary, pc.multiply(firsts, count))
    return pairs.indices, [*(each.take(firsts) for each in distinct), own.dictionary.take(seconds)]


def _check_one_type(name: str, column: Sequence[Any]) -> None:
    """pyarrow would cut a datetime to a date, take a number for a time, and make text bytes."""
    classes = set(map(type, column)) - {type(None)}
    zones = {v.tzinfo is None for v in column if type(v) is datetime} if datetime in classes else ()
    mixed = len(classes) > 1 and not classes.isdisjoint(_NEVER_MIXED)
    if mixed or len(zones) > 1 or any(mix <= classes for mix in _LOSSY_MIXES):
        kinds = sorted(cls.__name__ for cls in classes)
        what = "times with and without a zone" if len(zones) > 1 else " and ".join(kinds)
        raise TypeError(f"Field {name!r} has {what}, and an Arrow column has one type.")
    if time in classes and any(v is not None and v.tzinfo for v in column):
        raise TypeError(f"Field {name!r} has a time of day with a zone, which Arrow would drop.")
    if any(issubclass(cls, _LISTS) for cls in classes):
        _check_one_type(name, [item for v in column if isinstance(v, _LISTS) for item in v])
    if any(issubclass(cls, dict) for cls in classes):
        members = defaultdict[Any, list[Any]](list)
        for key, value in chain.from_iterable(v.items() for v in column if isinstance(v, dict)):
            members[key].append(value)
        for key, values in members.items():
            _check_one_type(f"{name}.{key}", values)


def _has_dictionary(kind: Any) -> bool:
    inner = (kind.field(index).type for index in range(kind.num_fields))
    return pa.types.is_dictionary(kind) or any(map(_has_dictionary, inner))
