"""Writes a result batch by batch, so that its size does not matter."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from pystorm.formats import arrow_lines
from pystorm.formats.csv_encoder import CsvEncoder
from pystorm.formats.lines import json_lines, object_maker
from pystorm.sql.session import Result
from pystorm.sql.spelling import distinct, json_values, texts

_FIRST_ROWS = 10_000
_MOST_ROWS = 32_768
_WIDEST = 120
"""A longer value juts out of its column, or else one would pad every row."""
_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
_NOT_PLAIN = "[^ -~]"


def _batches(result: Result) -> Iterator[pa.RecordBatch]:
    for batch in result.batches:
        yield from (batch[start : start + _MOST_ROWS] for start in range(0, len(batch), _MOST_ROWS))


def _delimited(lines: Callable[[Any], Any], result: Result) -> Iterator[bytes]:
    names = result.schema.names
    header = lines(pa.record_batch([[name] for name in names], names))
    for batch in _batches(result):
        # A query that fails before its first row prints nothing.
        yield header + lines(pa.record_batch(list(map(texts, batch.columns)), names))
        header = b""
    yield header


def _spreadsheet(result: Result) -> Iterator[bytes]:
    encoder, names = CsvEncoder(spreadsheet=True), tuple(result.schema.names)
    header = encoder.header(names)
    for batch in _batches(result):
        numbers = [_is_number(each.type) and each.type != pa.float32() for each in batch.columns]
        cells = (
            each if plain else texts(each)
            for each, plain in zip(batch.columns, numbers, strict=True)
        )
        yield header + encoder.encode(names, [each.to_pylist() for each in cells])
        header = b""
    yield header


def _jsonl(result: Result) -> Iterator[bytes]:
    make = object_maker(distinct(result.schema.names))
    for batch in _batches(result):
        yield json_lines(map(make, *map(json_values, batch.columns)))


def _table(result: Result) -> Iterator[bytes]:
    """The first rows set the widths. If later ones need more, the heading is repeated."""
    batches, first = _batches(result), []
    for batch in batches:
        first.append(batch)
        if sum(map(len, first)) >= _FIRST_ROWS:
            break
    start = pa.concat_batches(first) if first else pa.RecordBatch.from_pylist([], result.schema)
    heads = [_Cells(pa.array([name])) for name in result.schema.names]
    right = [_is_number(kind) for kind in result.schema.types]
    widths, rule = [0] * len(heads), b""
    for batch in chain([start], batches):
        cells = [_Cells(texts(column).fill_null("NULL")) for column in batch.columns]
        needed = [
            max(width, head.width, each.width)
            for width, head, each in zip(widths, heads, cells, strict=True)
        ]
        if needed != widths or not rule:
            widths = needed
            rule = f"+{'+'.join('-' * (width + 2) for width in widths)}+\n".encode()
            yield rule + _rows(heads, widths, [False] * len(heads)) + rule
        if len(batch):
            yield _rows(cells, widths, right)
    yield rule if first else b""


class _Cells:
    """A column as a terminal shows it. Control codes are spelled out, and so stay text."""

    def __init__(self, column: pa.StringArray) -> None:
        self.texts, self.lengths = column, pc.binary_length(column)
        if pc.match_substring_regex(column, _NOT_PLAIN).true_count:
            from rich.cells import cell_len

            shown = list(map(printable, column.to_pylist()))
            self.texts, self.lengths = pa.array(shown), pa.array(map(cell_len, shown))
        self.width = min(pc.max(self.lengths).as_py() or 0, _WIDEST)


def printable(text: str) -> str:
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def _rows(columns: Sequence[_Cells], widths: Sequence[int], right: Sequence[bool]) -> bytes:
    parts: list[Any] = ["| "]
    for cells, width, flush_right in zip(columns, widths, right, strict=True):
        gaps = pc.binary_repeat(" ", pc.max_element_wise(pc.subtract(width, cells.lengths), 0))
        parts += [gaps, cells.texts, " | "] if flush_right else [cells.texts, gaps, " | "]
    lines = pc.binary_join_element_wise(*parts[:-1], " |", "")
    return arrow_lines.text_lines(pa.record_batch([lines], ["line"])) or b""


def _is_number(kind: pa.DataType) -> bool:
    return bool(
        pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)
    )


FORMATS: dict[str, Callable[[Result], Iterator[bytes]]] = {
    "table": _table,
    "csv": partial(_delimited, partial(arrow_lines.csv_lines, end="\n")),
    "tsv": partial(_delimited, arrow_lines.tsv_lines),
    "jsonl": _jsonl,
    "spreadsheet": _spreadsheet,
}
