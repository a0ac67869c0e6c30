"""Arrow's values as Python's, for the engine and the connectors. Importing this loads Arrow."""

from collections.abc import Callable
from typing import Any

import pyarrow as pa

from pystorm.topology.stand_in import StandIn


def to_list(column: Any) -> list[Any]:
    column = in_microseconds(column)
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    return column.to_pylist()  # type: ignore[no-any-return]


def with_stand_ins(column: Any) -> list[Any]:
    """As `to_list`, but this does not raise for a value that Python has no form for."""
    try:
        return to_list(column)
    except (OverflowError, ValueError) as error:
        if (half := len(column) // 2) == 0:
            return [StandIn(f"{column.type} {column.to_string(skip_new_lines=True)}: {error}")]
    return with_stand_ins(column[:half]) + with_stand_ins(column[half:])


def to_columns(batch: Any) -> list[list[Any]]:
    return list(map(to_list, batch.columns))


def in_microseconds(column: Any) -> Any:
    """Python's times have no nanoseconds. Arrow would raise, or make objects of pandas."""
    wanted = retyped(column.type, _coarse)
    return column if wanted == column.type else column.cast(wanted, safe=False)


def retyped(kind: Any, change: Callable[[Any], Any]) -> Any:
    """The type, with `change` applied to the plain types in it, however deep."""

    def inner(field: Any) -> Any:
        return field.with_type(retyped(field.type, change))

    if pa.types.is_struct(kind):
        return pa.struct(list(map(inner, kind)))
    if pa.types.is_map(kind):
        return pa.map_(inner(kind.key_field), inner(kind.item_field), kind.keys_sorted)
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        make = pa.list_ if pa.types.is_list(kind) else pa.large_list
        return make(inner(kind.value_field))
    if pa.types.is_dictionary(kind):
        return pa.dictionary(kind.index_type, retyped(kind.value_type, change), kind.ordered)
    return change(kind)


def _coarse(kind: Any) -> Any:
    if pa.types.is_timestamp(kind) and kind.unit == "ns":
        return pa.timestamp("us", kind.tz)
    if pa.types.is_duration(kind) and kind.unit == "ns":
        return pa.duration("us")
    return pa.time64("us") if pa.types.is_time64(kind) else kind
