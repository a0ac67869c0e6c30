"""The JSON SerDes: an object on each line. They differ in what a malformed line does.

DuckDB parses. Each value comes out as JSON text; a nested one is then taken apart in the same way.
"""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pystorm.sql.errors import EvaluationError, SqlError
from pystorm.sql.expr import quote_text
from pystorm.sql.hive import serde
from pystorm.sql.hive.spans import Flags, Spans, flags
from pystorm.sql.hive.values import Values, show
from pystorm.sql.plan import Field
from pystorm.sql.types import BOOLEAN, SqlType

_BRACE, _QUOTE = b'}"'
_ESCAPED = "".join(map(chr, range(32))) + '"\\'
_BEYOND_A_DOUBLE = r"[\d.]{17}"
_SURROGATE = re.compile(r"\\(?:ud[89ab]\w\w\\ud[c-f]\w\w|(ud[89a-f][\da-f]{2})|\\)", re.IGNORECASE)


class StrictJson(serde.SerDe):
    """A malformed line fails the query."""

    piece_scale = 4
    _fails = True
    _folds_map_keys = False

    def __init__(self, columns: Sequence[Field], properties: Mapping[str, str]) -> None:
        super().__init__(columns, properties)
        self._keys = [column.name for column in columns]
        self._spellings: dict[str, frozenset[str]] = {}
        """Each key as the data has spelled it so far. Threads only replace the sets."""

    def rows(self, lines: Spans) -> Spans:
        odd = np.flatnonzero(lines.data.take(lines.ends - 1) != _BRACE)
        if not len(odd):
            return lines
        blank = flags(pc.equal(pc.ascii_trim(lines[odd].texts(), " \t"), ""))
        return lines[np.delete(np.arange(len(lines)), odd[blank])]

    def read(self, rows: Spans, wanted: Sequence[int], values: Values) -> list[Any]:
        objects = _framed(rows)
        try:
            found = self._columns(objects, wanted, values)
        except EvaluationError:
            objects = _valid(objects, values)
            found = self._columns(objects, wanted, values)
        if objects.null_count:
            line = rows[flags(objects.is_null())][:1].texts()[0].as_py()
            if self._fails:
                raise serde.BadLine(line.encode(), f"{show(line)} is not one JSON object.")
            values.tally.add("malformed lines became rows of NULLs", objects.null_count, line)
        return [
            self._value(found[at], self.columns[at].type, self.columns[at].name, values)
            for at in wanted
        ]

    def _columns(self, objects: Any, wanted: Sequence[int], values: Values) -> dict[int, Spans]:
        if not wanted:
            values.query("SELECT count(json_type(x)) FROM given", objects)
        decimals = [at for at in wanted if "DECIMAL" in str(self.columns[at].type)]
        exact = _exact(objects) if decimals else objects
        parts = [(objects, wanted)]
        if exact is not objects:
            parts = [(objects, [at for at in wanted if at not in decimals]), (exact, decimals)]
        found: dict[int, Spans] = {}
        for texts, places in parts:
            keys = [self._keys[at] for at in places]
            found |= zip(places, self._members(texts, keys, values), strict=True)
        return found

    def lose_line(self, reason: str) -> None:
        if self._fails:
            raise SqlError(reason)

    def _members(self, objects: Any, keys: Sequence[str], values: Values) -> list[Spans]:
        """For each key, its value as JSON."""
        if not keys:
            return []
        known = [self._spellings.get(key, frozenset([key])) for key in keys]
        found = _extract(objects, known, values)
        gaps = [~each.present for each in found if each.present is not None]
        if gaps and (lacking := np.any(gaps, axis=0) & flags(objects.is_valid())).any():
            (others,) = values.query("SELECT json_keys(x) FROM given", objects.filter(lacking))
            used = others.flatten().unique()
            folded = pc.utf8_lower(used)
            spelled = [
                each.union(used.filter(pc.equal(folded, key.lower())).to_pylist())
                for key, each in zip(keys, known, strict=True)
            ]
            if spelled != known:
                self._spellings.update(zip(keys, spelled, strict=True))
                found = _extract(objects, spelled, values)
        return found

    def _value(self, value: Spans, of: SqlType, name: str, values: Values) -> Any:
        first = value.data.take(value.starts, mode="clip")
        given = (first != ord("n")) | (value.ends - value.starts != len("null"))
        if value.present is not None:
            given &= value.present
        if not of.is_nested:
            quoted = given & (first == _QUOTE)
            return _scalar(replace(value, present=given), quoted, of, name, values)
        fits = given & (first == ord("[" if of.kind == "ARRAY" else "{"))
        fitting = replace(value, present=fits).texts()
        if (misfits := given & ~fits).any():
            values.misfits(pa.array(misfits), value.texts(), of, name)
        if of.kind == "STRUCT":
            fields = [Field(*each) for each in of.fields]
            found = self._members(fitting, [each.name for each in fields], values)
            parts = [
                self._value(member, each.type, f"{name}.{each.name}", values)
                for member, each in zip(found, fields, strict=True)
            ]
            return pa.StructArray.from_arrays(parts, type=of.arrow, mask=fitting.is_null())
        lists = "json_keys(x), json_extract(x, '$.*')" if of.key else "json_extract(x, '$[*]')"
        items = values.query(f"SELECT {lists} FROM given", fitting)
        parts = [self._value(Spans.of(items[-1].flatten()), of.parts[-1], name, values)]
        if of.key:
            keys = items[0].flatten()
            keys = pc.utf8_lower(keys) if self._folds_map_keys else keys
            parts.insert(0, values.parse(keys, of.parts[0], name))
        counts = items[0].value_lengths().fill_null(0).to_numpy()
        return serde.nested(of, counts, parts, flags(fitting.is_valid()))

    def write(self, arrays: Sequence[Any], values: Values) -> Any:
        members = zip(arrays, self.columns, strict=True)
        return _object(self._keys, [json_text(a, c.type, c.name, values) for a, c in members])


class LenientJson(StrictJson):
    """The one from Hive's contrib package."""

    _fails = False


class OpenxJson(StrictJson):
    _folds_map_keys = True

    def __init__(self, columns: Sequence[Field], properties: Mapping[str, str]) -> None:
        super().__init__(columns, properties)
        self._fails = not serde.is_true(properties, "ignore.malformed.json")
        folded = {key.lower(): value for key, value in properties.items()}
        self._keys = [folded.get(f"mapping.{name}", name) for name in self._keys]


def _framed(rows: Spans) -> Any:
    """The lines; NULL for those that DuckDB would take but are no object, or end in `,}`."""
    before_last, last = rows.data.take(rows.ends - 2), rows.data.take(rows.ends - 1)
    odd = (last != _BRACE) | (before_last == ord(",")) | (before_last <= ord(" "))
    lines = rows.texts_and_gaps()
    if not odd.any():
        return lines
    odd[odd] = flags(pc.match_substring_regex(rows[odd].texts(), r"^\s*[^{\s]|,\s*\}\s*$"))
    return pc.if_else(odd, None, lines)


def _extract(objects: Any, spellings: Sequence[frozenset[str]], values: Values) -> list[Spans]:
    """For each set of spellings, the JSON of that member. Only a missing one is not present."""
    keys = sorted(frozenset().union(*spellings), reverse=True)
    pointers = (quote_text("/" + key.replace("~", "~0").replace("/", "~1")) for key in keys)
    (lists,) = values.query(f"SELECT json_extract(x, [{', '.join(pointers)}]) FROM given", objects)
    if lists.null_count:
        lists = lists.fill_null([None] * len(keys))
    flat = Spans.of(lists.flatten())
    found = {key: flat[at :: len(keys)] for at, key in enumerate(keys)}
    return [_first([found[key] for key in keys if key in each]) for each in spellings]


def _first(choices: Sequence[Spans]) -> Spans:
    if len(choices) == 1:
        return choices[0]
    return Spans.of(pc.coalesce(*(each.texts() for each in choices)))


def _scalar(value: Spans, quoted: Flags, of: SqlType, name: str, values: Values) -> Any:
    """Without its quotes, it is read like a delimited file's field."""
    if not quoted.any():
        return values.read(value, of, name)
    bare = replace(value, starts=value.starts + quoted, ends=value.ends - quoted).texts()
    if (escaped := serde.holding(bare, "\\")) is not None:
        escaped = flags(escaped)
        (texts,) = values.query("SELECT x ->> '$' FROM given", value[escaped].texts())
        bare = pc.replace_with_mask(bare, escaped, texts)
    return values.parse(bare, of, name)


def _valid(objects: Any, values: Values) -> Any:
    """NULL for what is not JSON. Half of a surrogate pair is, though DuckDB refuses it."""
    if (paired := pc.match_substring_regex(objects, r"\\u[dD]").fill_null(False)).true_count:
        texts = objects.filter(paired).to_pylist()
        mended = [_SURROGATE.sub(lambda m: "\ufffd" if m[1] else m[0], each) for each in texts]
        count = sum(map(str.__ne__, texts, mended))
        values.tally.add("lines in which half of a surrogate pair became U+FFFD", count)
        objects = pc.replace_with_mask(objects, paired, pa.array(mended, pa.string()))
    return values.query("SELECT if(json_valid(x), x, NULL) FROM given", objects)[0]


def _exact(objects: Any) -> Any:
    """DuckDB reads a fraction as a double. For a DECIMAL, long ones are put in quotes first."""
    long = pc.match_substring_regex(objects, _BEYOND_A_DOUBLE).fill_null(False)
    if not long.true_count:
        return objects

    def quoted(text: str) -> str:
        try:
            return json.dumps(json.loads(text, parse_float=_long_as_text))
        except (ValueError, RecursionError):
            return text

    mended = pa.array(map(quoted, objects.filter(long).to_pylist()), pa.string())
    return pc.replace_with_mask(objects, long, mended)


def _long_as_text(number: str) -> str | float:
    return number if len(number) > 16 else float(number)


def json_text(array: Any, of: SqlType, name: str, values: Values) -> Any:
    """Each value as compact JSON."""
    if of.kind == "STRUCT":
        members = zip(array.flatten(), of.parts, strict=True)
        parts = [json_text(member, kind, name, values) for member, kind in members]
        texts = pc.if_else(array.is_valid(), _object([key for key, _ in of.fields], parts), None)
    elif of.kind == "MAP":
        keys = _quoted(values.format(array.keys, of.parts[0], name), values)
        entries = serde.joined(keys, ":", json_text(array.items, of.parts[1], name, values))
        texts = serde.joined("{", serde.join_items(array, entries, ","), "}")
    elif of.kind == "ARRAY":
        items = json_text(array.values, of.parts[0], name, values)
        texts = serde.joined("[", serde.join_items(array, items, ","), "]")
    else:
        texts = values.format(array, of, name)
        if of.is_float:
            texts = pc.if_else(pc.is_finite(array), texts, _quoted(texts, values))
        elif not (of.is_numeric or of == BOOLEAN):
            texts = _quoted(texts, values)
    return texts.fill_null("null")


def _object(keys: Sequence[str], texts: Sequence[Any]) -> Any:
    parts: list[Any] = []
    for key, member in zip(keys, texts, strict=True):
        parts += ("," if parts else "{") + json.dumps(key, ensure_ascii=False) + ":", member
    return serde.joined(*parts, "}")


def _quoted(texts: Any, values: Values) -> Any:
    if serde.holding(texts, _ESCAPED) is None:
        return serde.joined('"', texts, '"')
    return values.query("SELECT to_json(x)::VARCHAR FROM given", texts)[0]
