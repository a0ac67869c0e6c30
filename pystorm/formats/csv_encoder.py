"""CSV as RFC 4180 has it, with a header."""

import codecs
import csv
import io
import json
import re
from collections.abc import Iterable, Sequence
from decimal import Decimal
from itertools import groupby
from types import NoneType
from typing import Any

from pystorm.formats.encoder import Columns, Encoder, utf8
from pystorm.formats.lines import json_lines
from pystorm.topology.retry import Reject

# A cell with a line break is quoted anyway.
_SPACES = re.compile(r"[^\S\r\n]*")
_PLAIN = {str, int, float, Decimal, NoneType}
# The apostrophe is among them so that dropping one from the front always gives the text back.
_FORMULA_STARTS = tuple("=+-@\t\r\n'\uff1d\uff0b\uff0d\uff20")


class CsvEncoder(Encoder):
    """No bytes are the same text to a program and to a spreadsheet, which runs `"=1+1"` however it
    is quoted. So the writer has to say which of the two will read the file."""

    suffix = ".csv"
    tabular = True
    _header_lines = 1

    def __init__(self, spreadsheet: bool = False) -> None:
        self._spreadsheet = spreadsheet

    def header(self, fields: Sequence[str]) -> bytes:
        # Without the mark, Excel takes the file for the system's code page.
        mark = codecs.BOM_UTF8 if self._spreadsheet else b""
        return mark + self.encode(tuple(fields), [[field] for field in fields])

    def encode(self, fields: tuple[str, ...], columns: Columns) -> bytes:
        rows = zip(*(cells := list(map(self._cells, columns))), strict=True)
        text = io.StringIO()
        try:
            if not all(map(_has_blank, cells)):
                csv.writer(text).writerows(rows)
            else:
                # A reader takes a line of only separators and spaces for no row.
                for blank, run in groupby(rows, _is_blank):
                    writer = csv.writer(text, quoting=csv.QUOTE_ALL) if blank else csv.writer(text)
                    writer.writerows(run)
        except (csv.Error, ValueError) as error:
            raise Reject(f"Cannot be written as CSV: {error}") from None
        return utf8(text.getvalue())

    def whole(self, chunks: Iterable[bytes]) -> int:
        """A line break ends a record only after an even number of quotes."""
        start = end = quotes = records = 0
        for chunk in chunks:
            for line in io.BytesIO(chunk):
                start += len(line)
                quotes += line.count(b'"')
                if line.endswith(b"\n") and quotes % 2 == 0:
                    end, records = start, records + 1
        return end if records > self._header_lines else 0

    def _arrow_lines(self, batch: Any) -> bytes | None:
        from pystorm.formats import arrow_lines

        return None if self._spreadsheet else arrow_lines.csv_lines(batch)

    def _cells(self, column: Sequence[Any]) -> Sequence[Any]:
        if not _PLAIN.issuperset(map(type, column)):
            column = [value if type(value) in _PLAIN else _cell(value) for value in column]
        return list(map(_defused, column)) if self._spreadsheet else column


class CsvRows(CsvEncoder):
    """Of a file with no header."""

    _header_lines = 0


def _has_blank(column: Sequence[Any]) -> bool:
    return not all(column) or any(type(cell) is str and cell.isspace() for cell in column)


def _is_blank(row: Sequence[Any]) -> bool:
    return all(cell is None or (type(cell) is str and _SPACES.fullmatch(cell)) for cell in row)


def _cell(value: Any) -> Any:
    """As in JSON, but a date or the like has no quotes, and a NumPy NaN stays one."""
    if hasattr(value, "tolist") and type(plain := value.tolist()) in _PLAIN:
        return plain
    text = json_lines([value])[:-1].decode()
    return text if text[0] in "[{tf" else json.loads(text)


def _defused(value: Any) -> Any:
    if type(value) is str and (value[:1] in _FORMULA_STARTS or value.lstrip().startswith("=")):
        return f"'{value}"
    return value
