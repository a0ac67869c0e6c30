"""The two RegexSerDes: group n of a match of the whole line is column n.

A line goes to the first engine that can decide it: the `Matcher`, then RE2, then the `regex`
package. Only the last can backtrack without end, and it has a time limit.
"""

import re
from collections.abc import Mapping, Sequence
from itertools import count
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pystorm.formats.java_regex import JavaRegex, RegexError
from pystorm.sql.errors import SqlError
from pystorm.sql.hive import serde
from pystorm.sql.hive.matcher import FEWEST_LINES, Matcher
from pystorm.sql.hive.spans import Flags, Offsets, Spans, flags
from pystorm.sql.hive.values import Values
from pystorm.sql.plan import Field
from pystorm.sql.types import VARCHAR

_PIECES_AFTER_A_MISS = 15
_FORMAT = re.compile(r"%(?:([1-9]\d*)\$)?(.?)|([^%]+)", re.DOTALL)


class _RegexSerDe(serde.SerDe):
    def __init__(self, columns: Sequence[Field], properties: Mapping[str, str]) -> None:
        super().__init__(columns, properties)
        if "input.regex" not in properties:
            raise SqlError("RegexSerDe needs WITH SERDEPROPERTIES ('input.regex' = '...').")
        any_case = serde.is_true(properties, "input.regex.case.insensitive")
        try:
            self.regex = JavaRegex(properties["input.regex"], "is" if any_case else "s")
        except RegexError as error:
            raise SqlError(str(error)) from None
        self._has_matched = self._has_missed = False
        self._rest = 0
        """For how many more pieces the matcher is not worth trying."""

    def read(self, rows: Spans, wanted: Sequence[int], values: Values) -> list[Any]:
        groups = [at + 1 for at in wanted if at < self.regex.groups]
        matched, texts = self._match(rows, groups, values)
        if matched.any():
            self._has_matched = True
        if len(misses := np.flatnonzero(~matched)):
            self._has_missed = True
            what = "lines that input.regex does not match became rows of NULLs"
            values.tally.add(what, len(misses), rows[misses[:1]].texts()[0].as_py())
        nothing = pa.nulls(len(rows), pa.string())
        return [
            values.parse(texts.get(at + 1, nothing), column.type, column.name, fractions=False)
            for at, column in ((at, self.columns[at]) for at in wanted)
        ]

    def advice(self) -> str | None:
        if self._has_matched or not self._has_missed:
            return None
        return (
            f"No line matches input.regex, which reads {self.regex}. It must match the whole "
            "line, and its backslashes are doubled in SQL, as in \\\\d."
        )

    def _match(
        self, rows: Spans, groups: list[int], values: Values
    ) -> tuple[Flags, dict[int, Any]]:
        self._rest -= 1
        worthwhile = len(rows) >= FEWEST_LINES and self._rest < 0
        found = Matcher(self.regex.tree if worthwhile else None, groups, rows)
        left = np.flatnonzero(found.undecided)
        if worthwhile and len(left) > len(rows) / 2:
            self._rest = _PIECES_AFTER_A_MISS
        if len(left) and self.regex.re2 is not None:
            rare = np.zeros(len(left), bool)
            if self.regex.re2_unless:
                rare = flags(pc.match_substring_regex(rows[left].texts(), self.regex.re2_unless))
            self._by_re2(rows, left[~rare], found)
            left = left[rare]
        if len(left):
            self._by_backtracking(rows, left, found, values)
        return found.matched, {number: spans.texts() for number, spans in found.groups.items()}

    def _by_re2(self, rows: Spans, chosen: Offsets, found: Matcher) -> None:
        numbers = count(1)

        def opening(_: object) -> str:
            return f"(?P<g{number}>" if (number := next(numbers)) in found.groups else "(?:"

        # In the translation, a bracket that is not syntax is written by its code.
        pattern = re.sub(r"\((?!\?)", opening, str(self.regex.re2))
        lines = rows[chosen]
        spans = pc.extract_regex_span(lines.texts(), f"^(?:{pattern})$")
        found.matched[chosen] = flags(spans.is_valid())
        for number in found.groups:
            group = pc.struct_field(spans, f"g{number}")
            used = flags(group.is_valid())
            starts, sizes = group.flatten().to_numpy().reshape(-1, 2).T
            starts = starts + lines.starts[used]
            found.record(number, chosen[used], starts, starts + sizes)

    def _by_backtracking(
        self, rows: Spans, chosen: Offsets, found: Matcher, values: Values
    ) -> None:
        lines = rows[chosen]
        matches = self.regex.fullmatch_all(values.until_cancelled(lines.texts().to_pylist()))
        used = np.array([match is not None for match in matches], bool)
        found.matched[chosen] = used
        # Matches count characters, and spans count bytes.
        characters = np.flatnonzero(rows.data & 0xC0 != 0x80)
        firsts, chosen = characters.searchsorted(lines.starts[used]), chosen[used]
        for number in found.groups:
            pairs = [match.span(number) for match in matches if match]
            spans = np.array(pairs, np.int64).reshape(-1, 2)
            used = spans[:, 0] >= 0
            starts, ends = characters[firsts[used] + spans[used].T]
            found.record(number, chosen[used], starts, ends)


class TypedRegex(_RegexSerDe):
    def __init__(self, columns: Sequence[Field], properties: Mapping[str, str]) -> None:
        super().__init__(columns, properties)
        for column in columns:
            if column.type.is_nested:
                raise SqlError(f"RegexSerDe has only primitive types, but {column.name} is nested.")

    def read(self, rows: Spans, wanted: Sequence[int], values: Values) -> list[Any]:
        if self.regex.groups != len(self.columns):
            raise SqlError(
                f"input.regex has {self.regex.groups} groups, but the table has "
                f"{len(self.columns)} columns. Write (?:...) for a group that is no column."
            )
        return super().read(rows, wanted, values)

    def write(self, arrays: Sequence[Any], values: Values) -> Any:
        raise SqlError("This RegexSerDe can only read. Fill the table with LOAD DATA.")


class TextRegex(_RegexSerDe):
    """The one from Hive's contrib package."""

    def __init__(self, columns: Sequence[Field], properties: Mapping[str, str]) -> None:
        super().__init__(columns, properties)
        for column in columns:
            if column.type != VARCHAR:
                raise SqlError(
                    f"The contrib RegexSerDe has only STRING columns, but {column.name} is "
                    f"{column.type}. org.apache.hadoop.hive.serde2.RegexSerDe takes other types."
                )
        self._format = properties.get("output.format.string")

    def _layout(self) -> list[str | int]:
        """Literal text and the positions of columns."""
        if self._format is None:
            raise SqlError("Writing through RegexSerDe needs the property output.format.string.")
        layout: list[str | int] = []
        unnumbered = count(1)
        for found in _FORMAT.finditer(self._format):
            number, kind, text = found.groups()
            if text or found[0] == "%%":
                layout.append(text or "%")
            elif kind == "s" and (at := int(number or next(unnumbered))) <= len(self.columns):
                layout.append(at - 1)
            else:
                raise SqlError(
                    f"output.format.string has {found[0]}. Use %1$s to %{len(self.columns)}$s."
                )
        return layout

    def write(self, arrays: Sequence[Any], values: Values) -> Any:
        parts = []
        for part in self._layout():
            if isinstance(part, int):
                name, texts = self.columns[part].name, arrays[part]
                values.tally.add(f"NULLs of {name} that became the text null", texts.null_count)
                serde.refuse(serde.holding(texts, "\n\r"), texts, name, "it holds a line end.")
            parts.append(texts.fill_null("null") if isinstance(part, int) else part)
        return serde.joined(pa.repeat("", len(arrays[0])), *parts)
