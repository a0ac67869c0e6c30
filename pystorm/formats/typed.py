"""Values as columns of declared types. A value converts only if nothing of it is lost.

The functions for single values are the rule. Arrow stands in for them where it is known to agree.
Importing this loads Arrow.
"""

import math
import re
import struct
from base64 import b64decode
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Context, Decimal
from types import NoneType
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from pystorm.formats.arrow_decoders import Irregular, converted
from pystorm.formats.records import truth, whole_number

Faults = dict[int, str]
"""What is wrong with some rows, by their index. Each reason continues a sentence about its row."""

exact_json = msgspec.json.Encoder(decimal_format="number")

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,4})?", re.ASCII)
_NOT_FINITE = re.compile(r"[-+]?(inf|infinity|nan)", re.IGNORECASE)
_YEAR_FIRST = re.compile(r"(\d{4})[-/.](\d\d?)[-/.](\d\d?)(?!\d)")
_FINER_THAN_MICROS = re.compile(r"[.,]\d{6}0*[1-9]")
_EPOCH = datetime(1970, 1, 1)
_WIDE = Context(prec=80)
_CONVERSION_ERRORS = (ValueError, ArithmeticError, TypeError, RecursionError)


class Column(NamedTuple):
    name: str
    type: Any
    """Arrow's."""
    label: str
    """The type, as the user knows it."""
    length: int | None = None
    """The most characters or bytes."""
    is_json: bool = False
    """It takes any JSON value, and holds its text."""
    any_case: bool = False
    """Failing an exact match, a key may differ from the name in case."""
    zone: str = "UTC"
    """A timestamp that has an offset becomes the time in this zone."""

    @property
    def natural(self) -> type | None:
        """The class whose values need no conversion, as long as they are in range."""
        if self.is_json or self.length is not None:
            return None
        classes = {pa.bool_(): bool, pa.float64(): float, pa.string(): str}
        return int if types.is_integer(self.type) else classes.get(self.type)

    @property
    def bounds(self) -> tuple[int, int]:
        """Of an integer type."""
        return -(top := 1 << self.type.bit_width - 1), top - 1


def convert(values: Any, column: Column, faults: Faults) -> Any:
    """An array of Python's values, or of an Arrow array. A value that does not fit becomes NULL,
    and is noted in `faults`. Empty text is NULL, except in a column of text."""
    with suppress(Irregular, pa.ArrowException, OverflowError, UnicodeError):
        return _at_once(values, column)
    one, results = fitter(column), []
    keeps_empty = types.is_string(column.type)
    for at, value in enumerate(values.to_pylist() if isinstance(values, pa.Array) else values):
        try:
            empty = value is None or (value == "" and not keeps_empty)
            results.append(None if empty else one(value))
        except ValueError as error:
            results.append(None)
            shown = value if isinstance(value, Decimal) else repr(value)
            faults.setdefault(at, f"has {shown!s:.80} as {column.name}, which {error}")
    return pa.array(results, column.type)


def fitter(column: Column) -> Callable[[Any], Any]:
    """Converts one value other than None, or raises a ValueError that continues "which"."""
    rule = _json if column.is_json else next(f for is_of, f in _CONVERTERS if is_of(column.type))

    def fit(value: Any) -> Any:
        try:
            return rule(value, column)
        except _CONVERSION_ERRORS as error:
            why = f": {error}" if type(error) is ValueError else ""
            raise ValueError(f"does not fit {column.label}{why}.") from None

    return fit


def from_texts(texts: Any, column: Column, faults: Faults) -> Any:
    """As `convert`, for the cells of CSV and the like, in which JSON has to be spelled out."""
    if not column.is_json:
        return convert(texts, column, faults)
    texts = texts.to_pylist() if isinstance(texts, pa.Array) else texts
    return pa.array(list(map(_cell_as_json, texts)), pa.string())


def without(arrays: Sequence[Any], faults: Faults) -> list[Any]:
    if not faults:
        return list(arrays)
    kept = pa.array([at not in faults for at in range(len(arrays[0]))])
    return [array.filter(kept) for array in arrays]


def _cell_as_json(text: str) -> str | None:
    try:
        return msgspec.json.format(text, indent=-1) if text else None
    except (msgspec.DecodeError, RecursionError):
        return exact_json.encode(text).decode()


def _at_once(values: Any, column: Column) -> Any:
    kind = column.type
    if column.is_json:
        raise Irregular
    if not isinstance(values, pa.Array):
        classes = set(map(type, values)) - {NoneType}
        if classes <= {column.natural}:
            return pa.array(values, kind)
        if classes not in ({str}, {int}):
            raise Irregular
        values = pa.array(values, pa.string() if str in classes else pa.int64())
    if types.is_string(values.type):
        return _of_texts(values, column)
    if not types.is_integer(values.type):
        raise Irregular
    if types.is_timestamp(kind) and column.zone == "UTC":
        return _within_years(values.cast(pa.int64()).cast(pa.timestamp("ms")).cast(kind))
    if types.is_integer(kind) or types.is_floating(kind) or types.is_decimal(kind):
        return values.cast(kind)
    raise Irregular


def _of_texts(texts: Any, column: Column) -> Any:
    kind = column.type
    if types.is_string(kind):
        if (
            column.length is not None
            and (pc.max(pc.utf8_length(texts)).as_py() or 0) > column.length
        ):
            raise Irregular
        return texts
    if texts.null_count == len(texts):
        return pa.nulls(len(texts), kind)
    if types.is_integer(kind):
        return converted(texts, int).cast(kind)
    if types.is_boolean(kind):
        return converted(texts, truth)
    if types.is_float64(kind) and not pc.is_inf(numbers := converted(texts, float)).true_count:
        return numbers
    if types.is_decimal(kind) and _all_match(texts, r"-?[0-9]{1,18}(\.[0-9]{1,18})?"):
        return texts.cast(pa.decimal128(38, 18)).cast(kind)
    if types.is_date(kind):
        return _within_years(texts.cast(kind))
    if types.is_timestamp(kind):
        # Arrow is slow to refuse text, so the first value says which way to try.
        first = texts.drop_null()[0].as_py()
        if first.isdigit():
            return _at_once(converted(texts, int), column)
        if not re.search(r":.*[-+Z]", first):
            return _within_years(texts.cast(kind))
        if column.zone == "UTC":
            return _within_years(texts.cast(pa.timestamp(kind.unit, "UTC")).cast(kind))
    raise Irregular


def _all_match(texts: Any, pattern: str) -> bool:
    return not pc.match_substring_regex(texts, rf"\A(?:{pattern})\z").false_count


def _within_years(times: Any) -> Any:
    """Raises OverflowError for one that Python cannot hold."""
    pc.min_max(times).as_py()
    return times


def _json(value: Any, column: Column) -> str:
    return exact_json.encode(value).decode()


def _number(value: Any) -> Decimal:
    if type(value) is str and not _NUMBER.fullmatch(value := value.strip()):
        raise ValueError("it is no number")
    if type(value) not in (str, int, float, Decimal):
        raise ValueError("it is no number")
    # A float's shortest digits are those that its writer meant.
    number = Decimal(repr(value) if type(value) is float else value)
    if not number.is_finite() or (number and number.adjusted() > 308):
        raise ValueError("it is out of range")
    return number


def _whole(value: Any) -> int:
    return value if type(value) is int else whole_number(_number(value))


def _integer(value: Any, column: Column) -> int:
    low, high = column.bounds
    if not low <= (number := _whole(value)) <= high:
        raise ValueError("it is out of range")
    return number


def _float(value: Any, column: Column) -> float:
    if type(value) is float or (type(value) is str and _NOT_FINITE.fullmatch(value.strip())):
        number = float(value)
    elif math.isinf(number := float(_number(value))):
        raise ValueError("it is out of range")
    if types.is_float32(column.type):
        struct.pack("<f", number)  # It raises if the number is too large.
    return number


def _decimal(value: Any, column: Column) -> Decimal:
    number, kind = _number(value), column.type
    if number and number.adjusted() >= kind.precision - kind.scale:
        raise ValueError("it is out of range")
    if (scaled := number.quantize(Decimal(1).scaleb(-kind.scale), context=_WIDE)) != number:
        raise ValueError("some of its fraction would be lost")
    return scaled


def _text(value: Any, column: Column) -> str:
    if isinstance(value, bytes):
        value = value.decode()
    elif not isinstance(value, str):
        value = exact_json.encode(value).decode()
        value = value[1:-1] if value.startswith('"') else value
    value.encode()  # Half of a surrogate pair is no text.
    return _short(value, column)  # type: ignore[no-any-return]


def _binary(value: Any, column: Column) -> bytes:
    try:
        data = value if isinstance(value, bytes) else b64decode(value, validate=True)
    except ValueError:
        raise ValueError("it is not base64") from None
    return _short(data, column)  # type: ignore[no-any-return]


def _short(value: Any, column: Column) -> Any:
    if column.length is not None and len(value) > column.length:
        raise ValueError("it is too long")
    return value


def _timestamp(value: Any, column: Column) -> datetime:
    """A number is epoch milliseconds."""
    if type(value) is str and not _NUMBER.fullmatch(value.strip()):
        value = _parsed(value, datetime, "2024-03-31 23:59:59")
    elif type(value) is date:
        value = datetime.combine(value, time())
    elif not isinstance(value, datetime):
        since = timedelta(microseconds=_whole(_number(value).scaleb(3, _WIDE)))
        value = (_EPOCH + since).replace(tzinfo=ZoneInfo("UTC"))
    return value.astimezone(ZoneInfo(column.zone)).replace(tzinfo=None) if value.tzinfo else value  # type: ignore[no-any-return]


def _date(value: Any, column: Column) -> date:
    if type(value) is str:
        value = _parsed(value, datetime, "2024-03-31")
    if type(value) is datetime:
        if value.time() != time():
            raise ValueError("its time of day would be lost")
        return value.date()
    return value if type(value) is date else _EPOCH.date() + timedelta(days=_whole(value))


def _time(value: Any, column: Column) -> time:
    if type(value) is str:
        value = _parsed(value, time, "23:59:59")
    if type(value) is not time or value.tzinfo:
        raise ValueError("write it like 23:59:59")
    return value


def _parsed(text: str, cls: Any, example: str) -> Any:
    text = text.strip().upper().removesuffix(" UTC") + "Z" * text.upper().endswith(" UTC")
    if _FINER_THAN_MICROS.search(text):
        raise ValueError("what is finer than a microsecond would be lost")
    if found := _YEAR_FIRST.match(text):
        text = "{}-{:0>2}-{:0>2}".format(*found.groups()) + text[found.end() :]
    try:
        return cls.fromisoformat(text)
    except ValueError:
        raise ValueError(f"write it like {example}, or declare it as text and parse that") from None


_CONVERTERS: list[tuple[Callable[[Any], bool], Callable[[Any, Column], Any]]] = [
    (types.is_boolean, lambda value, _: truth(value)),
    (types.is_integer, _integer),
    (types.is_floating, _float),
    (types.is_decimal, _decimal),
    (types.is_string, _text),
    (types.is_binary, _binary),
    (types.is_timestamp, _timestamp),
    (types.is_date, _date),
    (types.is_time, _time),
]
