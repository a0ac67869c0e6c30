"""Delimited text: Hive's LazySimpleSerDe. Each level of nesting has a separator of its own."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pystorm.sql.errors import SqlError
from pystorm.sql.hive import serde
from pystorm.sql.hive.spans import LF, Flags, Offsets, Spans, positions
from pystorm.sql.hive.values import Values
from pystorm.sql.plan import Field
from pystorm.sql.types import SqlType

SEPARATOR_KEYS = ("field.delim", "collection.delim", "mapkey.delim")
ESCAPE_KEY, NULL_KEY = "escape.delim", "serialization.null.format"
LAST_TAKES_REST = "serialization.last.column.takes.rest"
_SEPARATORS = "".join(map(chr, [*range(1, 9), 11, *range(14, 27), 28, 29]))
_UNUSED_BYTE = 0xFF
"""UTF-8 never has it."""


class Delimited(serde.SerDe):
    def __init__(self, columns: Sequence[Field], properties: Mapping[str, str]) -> None:
        super().__init__(columns, properties)
        levels = 1 + max(_levels(column.type) for column in columns)
        if levels > len(_SEPARATORS):
            raise SqlError(f"Delimited text nests {len(_SEPARATORS)} deep at most. Use JSON.")
        given = {"field.delim": properties.get("serialization.format", "\1"), **properties}
        chosen = map(given.get, SEPARATOR_KEYS, _SEPARATORS)
        self.separators = ("".join(map(_character, chosen)) + _SEPARATORS[3:])[:levels]
        self.escape = _character(given[ESCAPE_KEY]) if ESCAPE_KEY in given else ""
        if len(set(self.separators + self.escape)) < levels + len(self.escape):
            raise SqlError("Fields, items and map keys need different delimiters, and escapes too.")
        self.null = given.get(NULL_KEY, "\\N")
        self._last_takes_rest = serde.is_true(given, LAST_TAKES_REST)

    def read(self, rows: Spans, wanted: Sequence[int], values: Values) -> list[Any]:
        reader = _Reader(self, rows, values)
        fields = reader.split(rows, 0)
        last = len(self.columns) - 1
        if not self._last_takes_rest:
            short = fields.counts <= max(wanted, default=0)
            reader.count(fields, short, "lines whose missing fields became NULL")
            reader.count(fields, fields.counts > last + 1, "lines that lost extra fields")
        return [
            reader.value(
                fields.field(at, at == last and self._last_takes_rest),
                self.columns[at].type,
                self.columns[at].name,
                1,
            )
            for at in wanted
        ]

    def write(self, arrays: Sequence[Any], values: Values) -> Any:
        texts = (
            self._text(array, column.type, column.name, 1, values)
            for array, column in zip(arrays, self.columns, strict=True)
        )
        return serde.joined(*texts, separator=self.separators[0])

    def _text(self, array: Any, of: SqlType, name: str, level: int, values: Values) -> Any:
        def part(items: Any, kind: SqlType, down: int = 1) -> Any:
            return self._text(items, kind, name, level + down, values)

        separator = self.separators[level : level + 1]
        if of.kind == "STRUCT":
            texts = serde.joined(*map(part, array.flatten(), of.parts), separator=separator)
            texts = pc.if_else(array.is_valid(), texts, None)
        elif of.kind == "MAP":
            pair = part(array.keys, of.parts[0], 2), part(array.items, of.parts[1], 2)
            entries = serde.joined(*pair, separator=self.separators[level + 1])
            texts = serde.join_items(array, entries, separator)
        elif of.kind == "ARRAY":
            texts = serde.join_items(array, part(array.values, of.parts[0]), separator)
            lone = pc.and_(pc.equal(texts, ""), pc.greater(array.value_lengths(), 0))
            serde.refuse(lone, array, name, "as an empty array. Use a JSON table.")
        else:
            texts = self._escaped(values.format(array, of, name), name, self.separators[:level])
        reason = "as NULL. Choose another mark with NULL DEFINED AS."
        serde.refuse(pc.equal(texts, self.null), texts, name, reason)
        return texts.fill_null(self.null)

    def _escaped(self, texts: Any, name: str, separators: str) -> Any:
        reason = "it holds a line end. Replace that, or use a JSON table."
        serde.refuse(serde.holding(texts, "\n\r"), texts, name, reason)
        if (special := serde.holding(texts, separators + self.escape)) is None:
            return texts
        if not self.escape:
            serde.refuse(special, texts, name, "it holds a delimiter. Add ESCAPED BY '\\\\'.")
        escaped = self.escape.replace("\\", "\\\\") + "\\0"
        return pc.replace_substring_regex(texts, serde.one_of(separators + self.escape), escaped)


def _levels(of: SqlType) -> int:
    return (1 + (of.kind == "MAP") + max(map(_levels, of.parts))) if of.is_nested else 0


def _character(written: str) -> str:
    """Hive takes a number for a byte's code."""
    found = chr(int(written)) if written.isdecimal() and len(written) < 4 else written
    if len(found) != 1 or not found.isascii() or found in "\n\r":
        raise SqlError(
            f"A delimiter is one ASCII character other than a line end, not {written!r}. "
            "Use RegexSerDe for this one."
        )
    return found


class _Split:
    """Spans, each cut at a separator."""

    def __init__(self, whole: Spans, separators: Offsets) -> None:
        self.whole = whole
        self._separators = np.append(separators, 0)
        self._first = separators.searchsorted(whole.starts)
        if whole.present is None:  # They are lines, and no separator is between two of those.
            self.counts = np.diff(self._first, append=len(separators)) + 1
        else:
            self.counts = (separators.searchsorted(whole.ends) - self._first + 1) * whole.present

    def field(self, at: int, takes_rest: bool = False) -> Spans:
        return self._part(slice(None), at, takes_rest)

    def items(self) -> tuple[Offsets, Spans]:
        """How many each span has, and all of them in order. An empty span has none."""
        counts = self.counts * (self.whole.ends > self.whole.starts)
        owners = np.arange(len(counts)).repeat(counts)
        return counts, self._part(
            owners, np.arange(len(owners)) - (counts.cumsum() - counts)[owners]
        )

    def _part(self, rows: Any, at: Any, takes_rest: bool = False) -> Spans:
        whole, counts, index = self.whole[rows], self.counts[rows], self._first[rows] + at
        starts = np.where(at, self._separators.take(index - 1, mode="clip") + 1, whole.starts)
        ends = np.where(at + 1 < counts, self._separators.take(index, mode="clip"), whole.ends)
        return Spans(whole.data, starts, whole.ends if takes_rest else ends, at < counts)


class _Reader:
    """Of one piece."""

    def __init__(self, format: Delimited, lines: Spans, values: Values) -> None:
        self._format, self._values = format, values
        self._data = lines.data
        self._separators: dict[int, Offsets] = {}
        self._unescaped = None
        if format.escape and len(escapes := positions(self._data, ord(format.escape))):
            # In a run of escapes, every other one is itself escaped.
            order = np.arange(len(escapes))
            run_starts = np.maximum.accumulate(order * (np.diff(escapes, prepend=-2) > 1))
            escapes = escapes[((order - run_starts) % 2 == 0) & (self._data[escapes + 1] != LF)]
            self._unescaped = data = self._data.copy()
            data[escapes] = _UNUSED_BYTE
            for letter, control in (b"n\n", b"r\r"):
                data[escapes[data[escapes + 1] == letter] + 1] = control

    def split(self, spans: Spans, level: int) -> _Split:
        if level not in self._separators:
            found = positions(self._data, ord(self._format.separators[level]))
            if self._unescaped is not None:
                found = found[self._unescaped[found - 1] != _UNUSED_BYTE]
            self._separators[level] = found
        return _Split(spans, self._separators[level])

    def count(self, split: _Split, where: Flags, what: str) -> None:
        if len(rows := np.flatnonzero(where)):
            self._values.tally.add(what, len(rows), split.whole[rows[:1]].texts()[0].as_py())

    def value(self, spans: Spans, of: SqlType, name: str, level: int) -> Any:
        given = spans.present
        assert given is not None
        # Few fields even have the length of the mark for NULL.
        alike = np.flatnonzero(
            given & (spans.ends - spans.starts == len(self._format.null.encode()))
        )
        for offset, byte in enumerate(self._format.null.encode()):
            alike = alike[self._data.take(spans.starts[alike] + offset) == byte]
        given[alike] = False
        if not of.is_nested:
            if self._unescaped is None:
                return self._values.read(spans, of, name)
            marked = replace(spans, data=self._unescaped).binary()
            texts = pc.replace_substring(marked, bytes([_UNUSED_BYTE]), b"").view(pa.string())
            return self._values.parse(texts, of, name)
        split = self.split(spans, level)
        if of.kind == "STRUCT":
            what = f"values of {name} that lost extra fields"
            self.count(split, split.counts > len(of.fields), what)
            parts = [
                self.value(split.field(at), kind, f"{name}.{member}", level + 1)
                for at, (member, kind) in enumerate(of.fields)
            ]
            return pa.StructArray.from_arrays(parts, type=of.arrow, mask=pa.array(~given))
        counts, items = split.items()
        if of.kind == "ARRAY":
            return serde.nested(
                of, counts, [self.value(items, of.parts[0], name, level + 1)], given
            )
        pairs = self.split(items, level + 1)
        parts = [
            self.value(pairs.field(at, at == 1), of.parts[at], name, level + 2) for at in (0, 1)
        ]
        return serde.nested(of, counts, parts, given)
