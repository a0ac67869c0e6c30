"""The JSON SerDes: an object on each line. They differ in what a malformed line does.

DuckDB parses. A nested value comes out as JSON text, which is then taken apart in the same way.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pystorm.sql.errors import EvaluationError
from pystorm.sql.expr import quote_text
from pystorm.sql.hive import serde
from pystorm.sql.hive.spans import Spans, flags
from pystorm.sql.hive.values import Values, show
from pystorm.sql.plan import Field
from pystorm.sql.types import BOOLEAN, SqlType

_BRACE = ord("{")
_ESCAPED = "".join(map(chr, range(32))) + '"\\'
_BEYOND_A_DOUBLE = r"[\d.]{17}"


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
        odd = np.flatnonzero(lines.data.take(lines.starts) != _BRACE)
        if not len(odd):
            return lines
        blank = flags(pc.equal(pc.ascii_trim(lines[odd].texts(), " \t"), ""))
        return lines[np.delete(np.arange(len(lines)), odd[blank])]

    def read(self, rows: Spans, wanted: Sequence[int], values: Values) -> list[Any]:
        columns = [self.columns[at] for at in wanted]
        keys = [self._keys[at] for at in wanted]
        objects = _framed(rows)
        try:
            found = self._members(_exact(objects, columns), keys, columns, values)
        except EvaluationError:
            (objects,) = values.query("SELECT if(json_valid(x), x, NULL) FROM given", objects)
            found = self._members(_exact(objects, columns), keys, columns, values)
        if objects.null_count:
            line = rows[flags(objects.is_null())][:1].texts()[0].as_py()
            if self._fails:
                raise serde.BadLine(line.encode(), f"{show(line)} is not one JSON object.")
            values.tally.add("malformed lines became rows of NULLs", objects.null_count, line)
        return [
            self._value(texts, column.type, column.name, values)
            for texts, column in zip(found, columns, strict=True)
        ]

    def _members(
        self, objects: Any, keys: Sequence[str], fields: Sequence[Field], values: Values
    ) -> list[Any]:
        """For each key, its JSON if the field is nested, else its text."""
        if not keys:
            values.query("SELECT count(json_type(x)) FROM given", objects)
            return []
        known = [self._spellings.get(key, frozenset([key])) for key in keys]
        types = [each.type for each in fields]
        *found, others = values.query(_extraction(known, types), objects)
        used = others.flatten().unique()
        folded = pc.utf8_lower(used)
        spelled = [
            each.union(used.filter(pc.equal(folded, key.lower())).to_pylist())
            for key, each in zip(keys, known, strict=True)
        ]
        if spelled != known:
            self._spellings.update(zip(keys, spelled, strict=True))
            *found, _ = values.query(_extraction(spelled, types), objects)
        return found

    def _value(self, texts: Any, of: SqlType, name: str, values: Values) -> Any:
        if not of.is_nested:
            return values.parse(texts, of, name)
        fitting = _starting(texts, "[" if of.kind == "ARRAY" else "{")
        values.misfits(pc.and_(fitting.is_null(), pc.not_equal(texts, "null")), texts, of, name)
        if of.kind == "STRUCT":
            fields = [Field(*each) for each in of.fields]
            found = self._members(fitting, [each.name for each in fields], fields, values)
            parts = [
                self._value(member, each.type, f"{name}.{each.name}", values)
                for member, each in zip(found, fields, strict=True)
            ]
            return pa.StructArray.from_arrays(parts, type=of.arrow, mask=fitting.is_null())
        extract = "json_extract" if of.parts[-1].is_nested else "json_extract_string"
        lists = f"json_keys(x), {extract}(x, '$.*')" if of.key else f"{extract}(x, '$[*]')"
        found = values.query(f"SELECT {lists} FROM given", fitting)
        flat = [each.flatten() for each in found]
        if of.key and self._folds_map_keys:
            flat[0] = pc.utf8_lower(flat[0])
        parts = [self._value(*each, name, values) for each in zip(flat, of.parts, strict=True)]
        counts = found[0].value_lengths().fill_null(0).to_numpy()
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
    first, before_last, last = (
        rows.data.take(at) for at in (rows.starts, rows.ends - 2, rows.ends - 1)
    )
    odd = (
        (first != _BRACE)
        | (last != ord("}"))
        | (before_last == ord(","))
        | (before_last <= ord(" "))
    )
    lines = rows.texts_and_gaps()
    if not odd.any():
        return lines
    odd[odd] = flags(pc.match_substring_regex(rows[odd].texts(), r"^\s*[^{\s]|,\s*\}\s*$"))
    return pc.if_else(odd, None, lines)


def _starting(texts: Any, bracket: str) -> Any:
    return pc.if_else(pc.starts_with(texts, bracket), texts, None)


def _extraction(spellings: Sequence[frozenset[str]], types: Sequence[SqlType]) -> str:
    """A query for the values and, where one is lacking, for all of the object's keys."""
    keys = sorted(frozenset().union(*spellings), reverse=True)
    pointers = (quote_text("/" + key.replace("~", "~0").replace("/", "~1")) for key in keys)
    as_json = any(each.is_nested for each in types)
    items = []
    for spelled, kind in zip(spellings, types, strict=True):
        unquote = " ->> '$'" * (as_json and not kind.is_nested)
        choices = (f"(found[{at}]{unquote})" for at, key in enumerate(keys, 1) if key in spelled)
        items.append(f"coalesce({', '.join(choices)})")
    found = f"json_extract{'' if as_json else '_string'}(x, [{', '.join(pointers)}])"
    named = ", ".join(f"{item} AS v{at}" for at, item in enumerate(items))
    lacking = " OR ".join(f"v{at} IS NULL" for at in range(len(items)))
    return (
        f"SELECT * EXCLUDE (x), CASE WHEN {lacking} THEN json_keys(x) END "
        f"FROM (SELECT x, {named} FROM (SELECT x, {found} AS found FROM given))"
    )


def _exact(objects: Any, columns: Sequence[Field]) -> Any:
    """DuckDB reads a fraction as a double. For a DECIMAL, long ones are put in quotes first."""
    if not any("DECIMAL" in str(column.type) for column in columns):
        return objects
    long = pc.match_substring_regex(objects, _BEYOND_A_DOUBLE).fill_null(False)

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
