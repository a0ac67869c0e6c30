"""A result's values as people and other programs read them: as text, and as JSON."""

import math
from collections.abc import Callable, Iterable
from datetime import timedelta
from itertools import count, pairwise
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from pystorm.formats.arrow_lines import NOT_FINITE, as_double, exact_float_texts
from pystorm.formats.lines import json_encoder
from pystorm.sql.types import from_arrow


def texts(array: pa.Array) -> pa.StringArray:
    """NULL stays NULL. What is nested becomes JSON."""
    kind = array.type
    if types.is_floating(kind):
        return exact_float_texts(array)
    if types.is_nested(kind):
        return _each(json_values(array), json_encoder.encode)
    if types.is_binary(kind) or types.is_large_binary(kind):
        return _each(array.to_pylist(), lambda each: each.decode(errors="backslashreplace"))
    if types.is_decimal(kind) and kind.scale > 6:
        # Arrow would write a small one with an exponent.
        return _each(array.to_pylist(), "{:f}".format)
    if types.is_interval(kind) or types.is_duration(kind):
        return _each(array.to_pylist(), _interval)
    spelled = array.cast(pa.string())
    if types.is_timestamp(kind) or types.is_time(kind):
        return pc.replace_substring_regex(spelled, r"(?:\.0+|(\.\d*[1-9])0*)$", r"\1")
    return spelled


def json_values(array: pa.Array, strict: bool = False) -> list[Any]:
    """Values for msgspec to encode. With `strict`, NaN and the infinities are text."""
    kind = array.type
    if types.is_integer(kind) or kind in (pa.string(), pa.bool_(), pa.null()):
        return array.to_pylist()  # type: ignore[no-any-return]
    if types.is_floating(kind):
        numbers: list[Any] = as_double(array).to_pylist()
        if not pc.is_finite(array).false_count:
            return numbers
        words = {key: text if strict else msgspec.Raw(text) for key, text in NOT_FINITE.items()}
        return [each if math.isfinite(each or 0) else words[repr(each)] for each in numbers]
    if not types.is_nested(kind):
        spelled: list[Any] = texts(array).to_pylist()
        if types.is_decimal(kind) or isinstance(kind, pa.JsonType):
            return [each and msgspec.Raw(each) for each in spelled]
        return spelled
    whole: Iterable[Any]
    if types.is_struct(kind):
        members = zip(*(json_values(each, strict) for each in array.flatten()), strict=True)
        names = kind.names
        whole = (dict(zip(names, each, strict=True)) for each in members)
    else:
        ends = array.offsets.to_pylist()
        spans = [slice(start - ends[0], stop - ends[0]) for start, stop in pairwise(ends)]
        parts = array.values[ends[0] : ends[-1]]
        if types.is_map(kind):
            keys, items = texts(parts.field(0)).to_pylist(), json_values(parts.field(1), strict)
            whole = (dict(zip(keys[span], items[span], strict=True)) for span in spans)
        else:
            whole = map(json_values(parts, strict).__getitem__, spans)
    valid = array.is_valid().to_pylist()
    return [each if present else None for each, present in zip(whole, valid, strict=True)]


def sql_type(field: pa.Field) -> str:
    """Its name, without lengths or parts."""
    return field.metadata[b"type"].decode() if field.metadata else from_arrow(field.type).kind


def distinct(names: Iterable[str]) -> tuple[str, ...]:
    """For an object's keys. As in Drill, a second `a` is `a0`."""
    given, found = list(names), dict[str, None]()
    for name in given:
        others = (f"{name}{number}" for number in count())
        spare = (each for each in others if each not in found and each not in given)
        found[next(spare) if name in found else name] = None
    return tuple(found)


def _each(values: list[Any], spell: Callable[[Any], str | bytes]) -> pa.StringArray:
    return pa.array([None if each is None else spell(each) for each in values], pa.string())


def _interval(value: Any) -> str:
    """As in ISO 8601."""
    months = 0
    if isinstance(value, pa.MonthDayNano):
        months, value = value.months, timedelta(value.days, 0, value.nanoseconds // 1000)
    rest = json_encoder.encode(value).decode().strip('"')
    return f"P{months}M{rest.replace('P', '') if value else ''}" if months else rest
