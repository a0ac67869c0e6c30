"""Messages and files as Arrow columns of declared types. Importing this loads Arrow."""

import csv
from collections.abc import Callable, Iterator, Sequence
from io import BytesIO
from itertools import repeat
from typing import Any, Protocol

import pyarrow as pa
import pyarrow.compute as pc

from pystorm.formats.arrow_decoders import ArrowCsvDecoder, Irregular
from pystorm.formats.avro import AvroMessages, blocks
from pystorm.formats.csv_header import Header
from pystorm.formats.records import BadRecord, Decoded, Decoder, Fields, FormatError, Warn, in_parts
from pystorm.formats.typed import Column, Faults, convert, from_texts, without
from pystorm.formats.typed_json import JsonRows

_GROUP_BYTES = 1 << 20


class Rows(Protocol):
    def decode(self, messages: Sequence[bytes], faults: Faults) -> list[Any]:
        """An array for each column, with a row for each message, bad or not."""


class DelimitedRows:
    """CSV if it is `quoted`. A message is one record, and may end in a line break."""

    def __init__(self, columns: Sequence[Column], separator: str, quoted: bool) -> None:
        self._columns, self._separator, self._quoted = columns, separator, quoted

    def decode(self, messages: Sequence[bytes], faults: Faults) -> list[Any]:
        cells: Sequence[Any]
        if not (cells := self._at_once(messages)):
            rows = [self._cells(at, message, faults) for at, message in enumerate(messages)]
            cells = list(zip(*rows, strict=True))
        return list(map(from_texts, cells, self._columns, repeat(faults)))

    def _at_once(self, messages: Sequence[bytes]) -> list[Any]:
        joined = b"".join(messages)
        if any(each in joined for each in (b"\n", b"\r", b"\xef\xbb\xbf", *[b'"'] * self._quoted)):
            return []
        try:
            rows = pc.split_pattern(pa.array(messages, pa.binary()).cast("string"), self._separator)
        except pa.ArrowInvalid:
            return []
        width = len(self._columns)
        if pc.not_equal(rows.value_lengths(), width).true_count:
            return []
        return [pc.list_element(rows, at) for at in range(width)]

    def _cells(self, at: int, message: bytes, faults: Faults) -> list[str]:
        width = len(self._columns)
        try:
            text = message.decode("utf-8-sig").removesuffix("\n").removesuffix("\r")
            if self._quoted and text:
                cells = next(csv.reader([text], delimiter=self._separator, strict=True))
            else:
                cells = text.split(self._separator)
            if len(cells) == width:
                return cells
            faults[at] = f"should have {width} fields, and has {len(cells)}."
        except UnicodeError:
            faults[at] = "is not UTF-8 text."
        except csv.Error as error:
            faults[at] = f"is not CSV: {str(error).partition(' - ')[0]}."
        return [""] * width


class AvroRows:
    def __init__(self, columns: Sequence[Column], schema: str) -> None:
        avro = AvroMessages(schema, None)
        self._columns, self._decode = columns, avro.decoder()
        self._names = match_fields(columns, [field["name"] for field in avro.fields()])

    def decode(self, messages: Sequence[bytes], faults: Faults) -> list[Any]:
        records = []
        for at, message in enumerate(messages):
            try:
                records.append(self._decode(message))
            except Exception as error:
                faults[at] = (
                    f"is not a record of the Avro schema: {str(error) or 'it is too short'}."
                )
                records.append({})
        return _of_records(records, self._names, self._columns, faults)


def match_fields(columns: Sequence[Column], names: Sequence[str]) -> list[str]:
    """The name that an Avro schema has for each column."""
    found = []
    for column in columns:
        alike = [name for name in names if column.any_case and name.upper() == column.name]
        if column.name not in names and len(alike) != 1:
            raise FormatError(f"has no field {column.name!r}, only {list(names)}.")
        found.append(column.name if column.name in names else alike[0])
    return found


def _of_records(
    records: list[dict[str, Any]], names: list[str], columns: Sequence[Column], faults: Faults
) -> list[Any]:
    values = (list(map(dict.get, records, repeat(name))) for name in names)
    return list(map(convert, values, columns, repeat(faults)))


class JsonFileDecoder(Decoder):
    def __init__(self, rows: JsonRows) -> None:
        self._rows = rows

    def decode(self, data: bytes, last: bool = True, one: bool = False) -> Decoded:
        if arrays := self._rows.decode_lines(data):
            return Decoded(arrays, [], len(data))
        lines = data.splitlines()
        if b"\xef\xbb\xbf" in data:
            # Files that were joined have a byte-order mark at each seam.
            lines = [line.removeprefix(b"\xef\xbb\xbf") for line in lines]
        numbers = [number for number, line in enumerate(lines) if line.strip()]
        faults: Faults = {}
        arrays = self._rows.decode(list(map(lines.__getitem__, numbers)), faults)
        bad = [
            BadRecord(numbers[at], readable(lines[numbers[at]]), faults[at])
            for at in sorted(faults)
        ]
        return Decoded(without(arrays, faults), bad, len(data))


class TypedFields(Fields):
    def __init__(self, columns: Sequence[Column]) -> None:
        super().__init__([column.name for column in columns], given=True)
        self.columns = columns

    def convert(self, columns: list[Sequence[Any]]) -> tuple[list[Sequence[Any]], Faults]:
        faults: Faults = {}
        arrays = list(map(from_texts, columns, self.columns, repeat(faults)))
        return without(arrays, faults), faults


class CsvFileDecoder(ArrowCsvDecoder):
    def __init__(self, header: Header, fields: TypedFields, warn: Warn) -> None:
        super().__init__(header, fields, "utf-8", warn)

    def _arrays(self, data: bytes) -> list[Any]:
        arrays, faults = self._fields.convert(super()._arrays(data))
        if faults:
            raise Irregular
        return arrays


class AvroFileDecoder:
    """Of a container file, in groups of blocks. Its own schema counts."""

    def __init__(self, read: Callable[[int, int], bytes], columns: Sequence[Column]) -> None:
        self._read, self._columns = read, columns
        self._header, fields, self._blocks = blocks(read)
        self._names = match_fields(columns, fields)
        self._groups: list[range] = []
        self.group_rows: list[int] = []
        for span, count in self._blocks:
            # A file that has grown keeps its groups, but for the last.
            if self._groups and len(self._groups[-1]) < _GROUP_BYTES:
                span, count = (
                    range(self._groups.pop().start, span.stop),
                    count + self.group_rows.pop(),
                )
            self._groups.append(span)
            self.group_rows.append(count)

    def decode(self, group: int, skip: int) -> Iterator[Decoded]:
        """The group's rows after the first `skip`."""
        from fastavro import reader

        span = self._groups[group]
        try:
            records: Any = list(reader(BytesIO(self._header + self._read(span.start, len(span)))))
        except (ConnectionError, TimeoutError):
            raise
        except Exception as error:
            raise FormatError(f"cannot be read as Avro: {error}") from None
        del records[:skip]
        faults: Faults = {}
        arrays = without(_of_records(records, self._names, self._columns, faults), faults)
        bad = {row: (repr(records[row]), faults[row]) for row in faults}
        return in_parts(arrays, bad, len(records))

    def rows_within(self, group: int, size: int) -> int:
        """How many rows the group had when the file had this size."""
        start = self._groups[group].start
        return sum(count for span, count in self._blocks if start < span.stop <= size)


def readable(data: bytes) -> str | bytes:
    try:
        return data.decode()
    except UnicodeError:
        return data
