"""Decodes CSV. Cells are strings, unless their field has a converter."""

import csv
import re
from collections.abc import Iterator, Sequence
from typing import Any

from pystorm.formats.csv_header import Header
from pystorm.formats.records import BadRecord, Decoded, Decoder, Fields, Warn, misencoded
from pystorm.topology.limits import MAX_TUPLE_BYTES

# The module has one limit for the whole process, and its 128 KiB would refuse good files.
csv.field_size_limit(max(csv.field_size_limit(), MAX_TUPLE_BYTES))
_ESCAPED = re.compile("[\udc80-\udcff]")
_ONLY_SEPARATORS = "has rows of only separators. They are skipped, as a spreadsheet's empty rows."

_Record = tuple[int, int, list[str] | str]
"""Its first line, the line after its last, and its cells or why it has none."""


class CsvDecoder(Decoder):
    def __init__(self, header: Header, fields: Fields, encoding: str, warn: Warn) -> None:
        self._header = header
        self.spans_lines = header.quoted
        self._fields = fields
        self._encoding = encoding
        self._warn = warn
        self._places = fields.locate(header.names, warn, header.unused)
        self._width = len(header.names)
        # In a single column, a value may well equal the name.
        self._repeat = header.cells if self._width > 1 else None
        unused = {at for at, name in enumerate(header.names) if name in header.unused}
        self._must_be_empty = [] if fields.given else sorted(unused - {*self._places})
        self._least_width = max({*range(self._width)} - unused | {*self._places}) + 1

    def skim(self, data: bytes, last: bool = True, one: bool = False) -> Decoded:
        if b'"' not in data and not one:
            return Decoded([], [], len(data))
        raw = data.splitlines(keepends=True)
        lines = self._text(raw, "surrogateescape")
        end = max((end for _, end, _ in self._records(lines, last, one)), default=0)
        return Decoded([], [], sum(map(len, raw[:end])))

    def decode(self, data: bytes, last: bool = True, one: bool = False) -> Decoded:
        raw = data.splitlines(keepends=True)
        if not one and (columns := self._regular(raw)):
            return Decoded(columns, [], len(data))
        lines = self._text(raw, "surrogateescape")
        rows, spans, bad, end = [], [], [], 0
        for first, end, cells in self._records(lines, last, one):
            text = "".join(lines[first:end])
            if not text.isascii() and _ESCAPED.search(text):
                bad.append(misencoded(first, b"".join(raw[first:end]), self._encoding))
            elif isinstance(cells, str):
                bad.append(BadRecord(first, text.rstrip("\r\n"), cells))
            elif not "".join(cells).strip() and '"' not in text:
                if len(cells) == self._width > 1:
                    self._warn(_ONLY_SEPARATORS)
            elif fault := self._misfit(cells):
                bad.append(BadRecord(first, text.rstrip("\r\n"), fault))
            else:
                rows.append(cells)
                spans.append((first, text))
        columns, faults = self._fields.convert([[row[at] for row in rows] for at in self._places])
        for row, reason in faults.items():
            bad.append(BadRecord(spans[row][0], spans[row][1].rstrip("\r\n"), reason))
        return Decoded(columns, bad, sum(map(len, raw[:end])))

    def _regular(self, raw: list[bytes]) -> list[Sequence[Any]] | None:
        """The columns, with no loop in Python, if no row needs a closer look."""
        try:
            rows = list(self._reader(self._text(raw, "strict")))
        except (UnicodeError, csv.Error):
            return None
        if set(map(len, rows)) != {self._width} or self._repeat in rows:
            return None
        columns = list(zip(*rows, strict=True))
        some_blank = not any(all(map(str.strip, column)) for column in columns)
        if some_blank or any(any(columns[at]) for at in self._must_be_empty):
            return None
        converted, faults = self._fields.convert([columns[at] for at in self._places])
        return None if faults else converted

    def _text(self, raw: list[bytes], errors: str) -> list[str]:
        encoding = self._encoding
        return [line.decode(encoding, errors) for line in raw]

    def _reader(self, lines: Any) -> Any:
        header = self._header
        return csv.reader(
            lines,
            delimiter=header.separator,
            skipinitialspace=header.padded,
            strict=True,
            quoting=csv.QUOTE_MINIMAL if header.quoted else csv.QUOTE_NONE,
        )

    def _records(self, lines: list[str], last: bool, one: bool) -> Iterator[_Record]:
        """Where the data is cut must not change what is a record: tasks cut it differently.

        So a quote that is never closed, or closed wrongly, spoils its own line and no other.
        """
        first = 0
        while first < len(lines) and not (one and first):
            top, ran_out = first, list[bool]()
            reader = self._reader(_feed(lines, top, ran_out))
            try:
                for cells in reader:
                    yield first, top + reader.line_num, cells
                    first = top + reader.line_num
                    if one:
                        return
            except csv.Error as error:
                if ran_out and not last:
                    return
                why = "a quote is never closed" if ran_out else str(error)
                yield first, first + 1, f"is not CSV: {why}."
                first += 1

    def _misfit(self, cells: list[str]) -> str | None:
        if cells == self._repeat:
            return "repeats the header."
        if len(cells) < self._least_width or "".join(cells[self._width :]).strip():
            hint = " If the first line is a title, give header=." * (self._width == 1)
            return f"should have {self._least_width} cells, and has {len(cells)}.{hint}"
        if any(cells[at].strip() for at in self._must_be_empty if at < len(cells)):
            return "has a value in a column with no name. Choose the columns with fields=."
        return None


def _feed(lines: list[str], top: int, ran_out: list[bool]) -> Iterator[str]:
    yield from map(lines.__getitem__, range(top, len(lines)))
    ran_out.append(True)
