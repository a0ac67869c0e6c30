"""Decodes text, CSV and JSON lines into Arrow arrays, with no Python object per record.

pyarrow's readers differ from the row decoders in what they accept and in the types that they
choose. So each piece of data is first checked to be of a kind on which the two agree. Any other
piece goes to the row decoder, which alone makes dead letters. Importing this loads Arrow.
"""

import codecs
import struct
from contextlib import suppress
from functools import cached_property
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from pystorm.formats.arrow_lines import in_all, is_blank
from pystorm.formats.csv_decoder import CsvDecoder
from pystorm.formats.json_decoder import JsonDecoder
from pystorm.formats.records import FALSE_WORDS, TRUE_WORDS, Decoded, Decoder, truth
from pystorm.formats.text_decoder import TextDecoder

TYPES: dict[Any, Any] = {str: pa.string(), int: pa.int64(), float: pa.float64(), truth: pa.bool_()}
"""The converters that Arrow can stand in for. Each leaves a column of its type as it is."""

# pyarrow also reads "0x1F" and "nan(1)" as numbers.
_NUMBER_BYTES = {int: b"0123456789-", float: b"0123456789-+.eE"}
_LONGEST_NUMBER = 100

_SAMPLE_BYTES = 4096
_MOST_KEYS = 100
_HEX = "[0-9a-fA-F]"
_ESCAPE = (
    rf'\\(?:["\\/bfnrt]|u[0-9a-ceA-CEfF]{_HEX}{{3}}|u[dD][0-7]{_HEX}{{2}}'
    rf"|u[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}})"
)
_WHOLE = "-?(?:0|[1-9][0-9]{0,17})"
_EXPONENT = "[eE][-+]?[0-9]{1,2}"
_JSON: dict[type, tuple[Any, str]] = {
    type(None): (pa.null(), "null"),
    bool: (pa.bool_(), "true|false"),
    int: (pa.int64(), _WHOLE),
    float: (pa.float64(), rf"{_WHOLE}(?:\.[0-9]+(?:{_EXPONENT})?|{_EXPONENT})"),
    str: (pa.string(), rf'"(?:[^"\\\x00-\x1f]|{_ESCAPE})*"'),
}


class Irregular(Exception):
    """The data needs the row decoder."""


class _ArrowFirst(Decoder):
    """For UTF-8. It goes before a row decoder among a class's bases."""

    def decode(self, data: bytes, last: bool = True, one: bool = False) -> Decoded:
        if data and not one:
            with suppress(Irregular, pa.ArrowInvalid):
                _as_array(data, pa.string()).validate(full=True)
                return Decoded(self._arrays(data), [], len(data))
        return super().decode(data, last, one)

    def _arrays(self, data: bytes) -> list[Any]:
        raise NotImplementedError


class ArrowTextDecoder(_ArrowFirst, TextDecoder):
    def _arrays(self, data: bytes) -> list[Any]:
        if b"\r" in data:
            data = data.replace(b"\r\n", b"\n")
            data = data.replace(b"\r", b"\n") if self._lone_cr else data
        lines = pc.split_pattern(_as_array(data, pa.string()), "\n").values
        return [lines[:-1] if data.endswith(b"\n") else lines]


class ArrowCsvDecoder(_ArrowFirst, CsvDecoder):
    def skim(self, data: bytes, last: bool = True, one: bool = False) -> Decoded:
        if b'"' in data and not one and _matches(data, self._well_quoted):
            return Decoded([], [], len(data))
        return super().skim(data, last, one)

    def _arrays(self, data: bytes) -> list[Any]:
        from pyarrow import csv

        separator, converters = self._header.separator, self._fields.converters
        _require(separator.isascii() and separator != "\0" and not self._header.padded)
        _require(not data.startswith(codecs.BOM_UTF8) and all(c in TYPES for _, c in converters))
        quoted = self._header.quoted and b'"' in data
        _require(not quoted or _matches(data, self._well_quoted))
        names = list(map(str, range(self._width)))
        table = csv.read_csv(
            pa.BufferReader(data),
            csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=names),
            csv.ParseOptions(
                delimiter=separator, quote_char=quoted and '"', newlines_in_values=quoted
            ),
            csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
        )
        cells = [_in_one(column) for column in table.columns]
        _require(len(table) > 0 and in_all(map(is_blank, cells)) is None)
        _require(not self._repeat or in_all(map(pc.equal, cells, self._repeat)) is None)
        _require(not any(_longest(cells[at]) for at in self._must_be_empty))
        columns = [cells[at] for at in self._places]
        for at, convert in converters:
            columns[at] = converted(columns[at], convert)
        return columns

    @cached_property
    def _well_quoted(self) -> str:
        """pyarrow takes a quote that is never closed, or that has text after it."""
        ends = _literal(self._header.separator.encode()) + r"\r\n"
        cell = f'(?:"(?:[^"]|"")*"|[^"{ends}][^{ends}]*)?'
        return f"{cell}(?:[{ends}]{cell})*"


class ArrowJsonDecoder(_ArrowFirst, JsonDecoder):
    """For flat objects in which each key keeps to one type: pyarrow would make `1` a float beside
    `1.5`, fill in a nested object's missing keys, and take two objects on a line."""

    def _arrays(self, data: bytes) -> list[Any]:
        from pyarrow import json

        classes = self._learn(data)
        types = [_JSON[classes.get(name, type(None))][0] for name in self._fields.names]
        for at, convert in self._fields.converters:
            _require(types[at] in (TYPES.get(convert), pa.null()))
        _require(_matches(data, _objects_of(classes)))
        schema = pa.schema(zip(self._fields.names, types, strict=True))
        table = json.read_json(
            pa.BufferReader(data),
            json.ReadOptions(use_threads=False, block_size=len(data) + 1),
            json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="ignore"),
        )
        return [_in_one(column) for column in table.columns]

    def _learn(self, data: bytes) -> dict[str, type]:
        """The class of each key's values, going by the first lines of the data so far."""
        sample, _, _ = self._objects(
            data[: data.find(b"\n", _SAMPLE_BYTES) + 1 or None].splitlines()
        )
        classes = self._classes
        for key, cls in {(key, type(value)) for each in sample for key, value in each.items()}:
            _require(cls in _JSON and len(classes) <= _MOST_KEYS)
            if cls is not type(None) or key not in classes:
                classes[key] = cls
        keys = set(classes)
        self._respell([dict.fromkeys(keys)])
        _require(bool(keys) and keys <= self._known)
        return classes

    @cached_property
    def _classes(self) -> dict[str, type]:
        return {}


def _objects_of(classes: dict[str, type]) -> str:
    keys: dict[type, list[str]] = {}
    for key, cls in classes.items():
        keys.setdefault(cls, []).append(_literal(msgspec.json.encode(key)))
    members = (f"(?:{'|'.join(keys[cls])}) *: *(?:null|{_JSON[cls][1]})" for cls in keys)
    # This lets a comma be missing or spare, which the reader itself refuses.
    line = rf"\{{ *(?:(?:{'|'.join(members)})[ ,]*)*\}} *"
    return rf"{line}(?:\r?\n{line})*(?:\r?\n)?"


def converted(cells: Any, convert: Any) -> Any:
    """Text as one of `TYPES`. Raises `Irregular` or Arrow's error unless it is plainly written."""
    if convert is str:
        return cells
    values = pc.if_else(pc.equal(cells, ""), None, cells)
    if convert is truth:
        words = pc.index_in(pc.ascii_lower(values), pa.array([*TRUE_WORDS, *FALSE_WORDS]))
        _require(words.null_count == values.null_count)
        return pc.less(words, len(TRUE_WORDS))
    _require(not bytes(cells.buffers()[2] or b"").translate(None, _NUMBER_BYTES[convert]))
    _require(_longest(cells) <= _LONGEST_NUMBER)
    return values.cast(TYPES[convert])


def _longest(cells: Any) -> int:
    return int(pc.max(pc.binary_length(cells)).as_py())


def _in_one(column: Any) -> Any:
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def _as_array(data: bytes, kind: Any) -> Any:
    """One value that is all the data, which is not copied."""
    offsets = struct.pack("2i", 0, len(data))
    return pa.Array.from_buffers(kind, 1, [None, pa.py_buffer(offsets), pa.py_buffer(data)])


def _matches(data: bytes, pattern: str) -> bool:
    """Arrow's expressions take time in proportion to the data, whatever it is."""
    found = pc.match_substring_regex(_as_array(data, pa.binary()), rf"\A(?:{pattern})\z")
    return bool(found.true_count)


def _literal(data: bytes) -> str:
    return "".join(rf"\x{byte:02x}" for byte in data)


def _require(condition: bool) -> None:
    if not condition:
        raise Irregular
