"""Arrow batches of declared types as messages and as files. Importing this loads Arrow.

An encoder raises `Unfit` for the rows that it cannot write just as they are.
"""

from base64 import b64encode
from collections.abc import Callable, Sequence
from datetime import date, datetime, time, timedelta
from functools import partial
from typing import Any, TypeVar
from zoneinfo import ZoneInfo

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from pystorm.formats import arrow_lines, avro
from pystorm.formats.encoder import Encoder
from pystorm.formats.records import FormatError
from pystorm.formats.typed import Column, Faults, exact_json, without
from pystorm.formats.typed_decoders import match_fields
from pystorm.topology.arrow_values import to_list

T = TypeVar("T")
_EPOCH = datetime(1970, 1, 1, tzinfo=ZoneInfo("UTC"))
_UNESCAPED = bytes(range(32, 256)).translate(None, b'"\\')
_MILLISECOND = timedelta(milliseconds=1)


class Unfit(Exception):
    def __init__(self, faults: Faults) -> None:
        self.faults = faults


def sifted(encode: Callable[[Any], T], batch: Any) -> tuple[T | None, list[tuple[Any, str]]]:
    """What `encode` makes of the rows that fit, if any do; and each other row with its reason."""
    bad: list[tuple[Any, str]] = []
    while len(batch):
        try:
            return encode(batch), bad
        except Unfit as error:
            unfit = batch.take(list(error.faults))
            # As text, since Python cannot hold every time.
            shown = [c.cast(pa.string()) if _is_dated(c.type) else c for c in unfit.columns]
            rows = zip(*map(to_list, shown), strict=True)
            bad += zip(rows, error.faults.values(), strict=True)
            batch = pa.record_batch(without(batch.columns, error.faults), schema=batch.schema)
    return None, bad


def _refuse(mask: Any, column: Column, why: str) -> None:
    if mask.true_count:
        rows = pc.indices_nonzero(mask).to_pylist()
        raise Unfit(dict.fromkeys(rows, f"{column.name} cannot be written: {why}."))


def _is_dated(kind: Any) -> bool:
    return bool(types.is_timestamp(kind) or types.is_date(kind))


def _check_years(array: Any, column: Column) -> None:
    if _is_dated(array.type):
        cls = date if types.is_date(array.type) else datetime
        outside = pc.or_(pc.less(array, cls.min), pc.greater(array, cls.max))
        _refuse(outside, column, "its year is not one from 1 to 9999")


class RowsEncoder(Encoder):
    def __init__(self, columns: Sequence[Column]) -> None:
        self._columns = columns

    def messages(self, batch: Any) -> list[bytes]:
        raise NotImplementedError

    def _values(self, batch: Any, spell: Callable[[Any, Column], Any]) -> list[Any]:
        return [spell(batch[column.name], column) for column in self._columns]


class JsonRowsEncoder(RowsEncoder):
    def messages(self, batch: Any) -> list[bytes]:
        return self._objects(batch, "}").cast(pa.binary()).to_pylist()  # type: ignore[no-any-return]

    def encode_arrow(self, batch: Any) -> bytes:
        return arrow_lines.bytes_of(self._objects(batch, "}\n"))

    def _objects(self, batch: Any, end: str) -> Any:
        parts, before = [], "{"
        for column in self._columns:
            values, quote = _for_json(batch[column.name], column)
            parts += [f"{before}{_json(column.name)}:{quote}", values]
            before = f"{quote},"
        return arrow_lines.concatenated([*parts, quote + end])


def _for_json(array: Any, column: Column) -> tuple[Any, str]:
    """The values as JSON, but for a quote that they all need on either side."""
    kind, quote = array.type, ""
    if types.is_floating(kind):
        _refuse(pc.invert(pc.is_finite(array)), column, "JSON has no NaN or infinity")
    spelled = texts(array, column)
    if column.is_json:
        if arrow_lines.has_any(spelled, b" \t\r\n"):
            spelled = _each(spelled, partial(msgspec.json.format, indent=-1))
    elif types.is_string(kind) and arrow_lines.bytes_of(spelled).translate(None, _UNESCAPED):
        spelled = _each(spelled, exact_json.encode)
    elif types.is_string(kind) or types.is_binary(kind) or types.is_temporal(kind):
        quote = '"'
    if not spelled.null_count:
        return spelled, quote
    return arrow_lines.concatenated([quote, spelled, quote]).fill_null("null"), ""


def _json(text: str) -> str:
    return exact_json.encode(text).decode()


def texts(array: Any, column: Column) -> Any:
    """Each value as text that reads back as the same value. Times are those of ISO 8601."""
    kind = array.type
    if types.is_floating(kind):
        return arrow_lines.exact_float_texts(array)
    if types.is_binary(kind):
        return _each(array, lambda data: b64encode(data).decode())
    _check_years(array, column)
    if types.is_timestamp(kind) or types.is_time(kind):
        return _times(array)
    spelled = array.cast(pa.string())
    if types.is_decimal(kind) and arrow_lines.has_any(spelled, b"E"):
        return _each(array, "{:f}".format)
    return spelled


def _times(array: Any) -> Any:
    """With no fraction, or with three or six digits of it."""
    spelled = array.cast(pa.string())
    if types.is_timestamp(array.type):
        spelled = pc.binary_replace_slice(spelled, 10, 11, "T")
    micros = array.cast(pa.int64()).fill_null(0).to_numpy()
    data = spelled.cast(pa.binary())
    for unit, digits in (1000, 3), (1_000_000, 4):
        if (even := micros % unit == 0).any():
            shorter = pc.binary_slice(data, 0, -digits)
            data = shorter if even.all() else pc.if_else(pa.array(even), shorter, data)
    return data.view(pa.string())


def _each(array: Any, spell: Callable[[Any], str | bytes]) -> Any:
    values = array.to_pylist()
    return pa.array([None if value is None else spell(value) for value in values], pa.string())


class DelimitedEncoder(RowsEncoder):
    """CSV if it is `quoted`. NULL is an empty field."""

    tabular = True

    def __init__(
        self, columns: Sequence[Column], separator: str, quoted: bool, titled: bool = False
    ) -> None:
        super().__init__(columns)
        self._separator, self._quoted, self._titled = separator, quoted, titled

    def header(self, fields: Sequence[str]) -> bytes:
        if not self._titled:
            return b""
        return self._lines([self._cells(pa.array([each.name]), each) for each in self._columns])

    def messages(self, batch: Any) -> list[bytes]:
        records = pc.binary_join_element_wise(*self._row_cells(batch), self._separator)
        return records.cast(pa.binary()).to_pylist()  # type: ignore[no-any-return]

    def encode_arrow(self, batch: Any) -> bytes:
        return self._lines(self._row_cells(batch))

    def _row_cells(self, batch: Any) -> list[Any]:
        return self._values(batch, lambda array, column: self._cells(texts(array, column), column))

    def _lines(self, cells: list[Any]) -> bytes:
        cells = arrow_lines.blank_rows_quoted(cells) if self._quoted else cells
        return arrow_lines.joined(cells, self._separator, "\r\n" if self._quoted else "\n")

    def _cells(self, spelled: Any, column: Column) -> Any:
        spelled = spelled.fill_null("") if spelled.null_count else spelled
        if self._quoted:
            return arrow_lines.csv_quoted(spelled)
        if arrow_lines.has_any(spelled, f"{self._separator}\n\r".encode()):
            mask = pc.match_substring_regex(spelled, rf"[\n\r\x{{{ord(self._separator):x}}}]")
            _refuse(mask, column, "it holds the delimiter or a line end, and TSV has no quoting")
        return spelled


class AvroEncoder(RowsEncoder):
    """Raises `FormatError` if the schema is not of these columns."""

    def __init__(self, columns: Sequence[Column], schema: str) -> None:
        super().__init__(columns)
        self._schema, messages = schema, avro.AvroMessages(schema, None)
        fields = {field["name"]: field for field in messages.fields()}
        self._names = match_fields(columns, list(fields))
        for name, field in fields.items():
            if name not in self._names and "default" not in field:
                raise FormatError(f"has the field {name!r}, which is no column and has no default.")
        self._kinds = {
            column.name: _avro_kinds(fields[name]["type"])
            for column, name in zip(columns, self._names, strict=True)
        }
        self._encode = messages.encoder("")

    def header(self, fields: Sequence[str]) -> bytes:
        return avro.file_header(self._schema)

    def messages(self, batch: Any) -> list[bytes]:
        rows = zip(*self._values(batch, self._for_avro), strict=True)
        records, faults = [], {}
        for at, row in enumerate(rows):
            try:
                records.append(self._encode(dict(zip(self._names, row, strict=True))))
            except Exception as error:
                faults[at] = f"It does not fit the Avro schema: {' '.join(str(error).split())}"
        if faults:
            raise Unfit(faults)
        return records

    def encode_arrow(self, batch: Any) -> bytes:
        return avro.file_block(self.messages(batch))

    def _for_avro(self, array: Any, column: Column) -> list[Any]:
        kinds, kind = self._kinds[column.name], array.type
        if kinds == {"string"}:
            return texts(array, column).to_pylist()  # type: ignore[no-any-return]
        _check_years(array, column)
        spell: Callable[[Any], Any]
        if column.is_json:
            spell = msgspec.json.decode
        elif types.is_timestamp(kind) or types.is_time(kind):
            if not any("micros" in each for each in kinds):
                finer = pc.not_equal(pc.microsecond(array), 0)
                _refuse(finer, column, "the Avro schema has only milliseconds for it")
            spell = partial(_avro_time, kinds, ZoneInfo(column.zone))
        elif types.is_date(kind) and "date" not in kinds:
            return array.cast(pa.int32()).to_pylist()  # type: ignore[no-any-return]
        elif types.is_decimal(kind) and "decimal" not in kinds:
            spell = float
        else:
            array = arrow_lines.as_double(array) if types.is_floating(kind) else array
            return array.to_pylist()  # type: ignore[no-any-return]
        return [None if value is None else spell(value) for value in array.to_pylist()]


def _avro_kinds(kind: Any) -> set[str]:
    """The logical types, or else the plain ones, of a field's branches."""
    if isinstance(kind, list):
        return set().union(*map(_avro_kinds, kind)) - {"null"}
    return {kind.get("logicalType") or kind["type"]} if isinstance(kind, dict) else {kind}


def _avro_time(kinds: set[str], zone: ZoneInfo, value: datetime | time) -> Any:
    """A plain long takes epoch milliseconds."""
    if isinstance(value, time) or any(kind.startswith("local-") for kind in kinds):
        return value
    # Given no zone, fastavro would take the host's.
    zoned = value.replace(tzinfo=zone)
    return (zoned - _EPOCH) // _MILLISECOND if "long" in kinds else zoned
