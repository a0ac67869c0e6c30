"""The types of JSON values, as a whole scan decides them.

Each piece of a scan becomes Arrow arrays of the types that it alone suggests, and a `Shape` of what
it held. The shapes are merged, in any order, and the pieces are then widened to the common types.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import accumulate, chain, repeat
from types import NoneType
from typing import Any

import pyarrow as pa

from pystorm.formats.lines import json_encoder
from pystorm.sql.drill.options import Options

MOST_MEMBERS = 2000
MOST_DEPTH = 20
ITEM = None
Path = tuple[str | None, ...]
"""Members' names in lower case, with ITEM for the items of an array."""

_SCALARS = {bool: pa.bool_(), int: pa.int64(), float: pa.float64(), str: pa.string()}
_WORDS = {
    bool: "booleans",
    int: "integers",
    float: "fractions",
    str: "text",
    list: "arrays",
    dict: "objects",
}
_EXACT = 1 << 53


@dataclass(slots=True)
class Shape:
    name: str = ""
    seen: tuple[int, ...] = ()
    """Sorts members in the order of their first appearance."""
    classes: set[type] = field(default_factory=set)
    parts: dict[str | None, "Shape"] = field(default_factory=dict)
    huge: bool = False
    """An integer does not fit in a BIGINT."""
    inexact: bool = False
    """An integer has no equal among the DOUBLEs."""
    sprawling: bool = False
    """It lies too deep for columns, or its keys are too many or differ only in case."""
    as_json: bool = False
    """The arrays hold each value's JSON text."""

    def merge(self, other: "Shape") -> None:
        if other.seen < self.seen:
            self.name, self.seen = other.name, other.seen
        self.classes |= other.classes
        self.huge |= other.huge
        self.inexact |= other.inexact
        self.as_json |= other.as_json
        for key, part in other.parts.items():
            if self.parts.setdefault(key, part) is not part:
                self.parts[key].merge(part)
        self.sprawling |= other.sprawling or len(self.parts) > MOST_MEMBERS
        if self.sprawling:
            self.parts = {}

    def members(self) -> list["Shape"]:
        return sorted(self.parts.values(), key=lambda each: each.seen)

    def kind(self, unions: bool) -> type | None:
        """The one class that holds all the values. None if there is no such class."""
        if self.sprawling:
            return None
        if self.classes == {int, float} or (self.classes == {int} and self.huge):
            return None if self.inexact or unions else float
        return None if len(self.classes) > 1 else next(iter(self.classes), NoneType)

    def misfits(self, unions: bool, path: Path = ()) -> Iterator[tuple[Path, "Shape"]]:
        """The parts that have no one type. Their columns hold nothing."""
        if self.kind(unions) is None:
            yield path, self
        else:
            for key, part in self.parts.items():
                yield from part.misfits(unions, (*path, key))

    def contents(self) -> str:
        if self.classes <= {int, float}:
            return (
                "integers that neither a BIGINT nor a DOUBLE holds exactly beside its other numbers"
            )
        return " and ".join(word for cls, word in _WORDS.items() if cls in self.classes)


@dataclass(frozen=True)
class Builder:
    """Makes the arrays of one piece."""

    options: Options
    as_json: frozenset[Path]
    paths: frozenset[Path]
    """What is used, with all that lies below it."""
    place: tuple[int, ...]
    """Where the piece is in the scan."""

    def members(
        self, columns: Mapping[str, Sequence[Any]], shape: Shape, path: Path, absent: Any
    ) -> pa.Array:
        """The columns' names must differ in more than case. `absent` marks the NULL objects."""
        arrays = []
        for index, (name, values) in enumerate(columns.items()):
            part = shape.parts[name.lower()] = Shape(name, (*self.place, index))
            arrays.append(self._array(values, part, (*path, name.lower())))
        return pa.StructArray.from_arrays(arrays, list(map(str.lower, columns)), mask=absent)

    def _array(self, values: Sequence[Any], shape: Shape, path: Path) -> pa.Array:
        present = set(map(type, values))
        classes = {list if cls is tuple else cls for cls in present} - {NoneType}
        if path in self.as_json:
            shape.as_json, classes = True, {str}
            values = [None if each is None else _json(each) for each in values]
        elif self.options.all_text and classes & {bool, int, float}:
            values, classes = list(map(_text, values)), classes - {bool, int, float} | {str}
        elif self.options.doubles and int in classes:
            values = [_double(each) if type(each) is int else each for each in values]
            classes = classes - {int} | {float}
        shape.classes = classes
        shape.sprawling = len(path) > MOST_DEPTH and bool(classes & {list, dict})
        if int in classes:
            whole = values if present == {int} else [each for each in values if type(each) is int]
            least, most = min(whole), max(whole)
            if max(-least, most) > _EXACT:
                shape.huge = not -(1 << 63) <= least <= most < 1 << 63
                shape.inexact = any(_double(each) != each for each in whole)
                if shape.kind(self.options.unions) is float:
                    values = [each and float(each) for each in values]
        kind = shape.kind(self.options.unions)
        if kind in _SCALARS:
            return pa.array(values, _SCALARS[kind])
        if kind not in (list, dict):
            return pa.nulls(len(values))
        absent = pa.array([each is None for each in values])
        if kind is list:
            arrays = [each or () for each in values]
            item = shape.parts[ITEM] = Shape()
            items = self._array(list(chain.from_iterable(arrays)), item, (*path, ITEM))
            ends = pa.array([0, *accumulate(map(len, arrays))], pa.int32())
            return pa.ListArray.from_arrays(ends, items, mask=absent)
        objects = [each or {} for each in values]
        keys = dict.fromkeys(chain.from_iterable(objects))
        if not any(path[: len(each)] == each for each in self.paths):
            # Every path leads somewhere, if only to NULL.
            ahead = {each[len(path)] or "" for each in self.paths if each[: len(path)] == path}
            keys = dict.fromkeys([*(key for key in keys if key.lower() in ahead), *sorted(ahead)])
        if len(set(map(str.lower, keys))) <= MOST_MEMBERS:
            with suppress(Clash):
                return self.members(by_key(objects, list(keys)), shape, path, absent)
        shape.sprawling = True
        return pa.nulls(len(values))


class Clash(Exception):
    """One object has this key in two spellings."""


def by_key(
    objects: Sequence[dict[str, Any]], keys: Sequence[str], exact: frozenset[str] = frozenset()
) -> dict[str, Sequence[Any]]:
    """A column for each key, under its first spelling. One in `exact` wins over the others."""
    spellings: dict[str, list[str]] = {}
    for key in keys:
        spellings.setdefault(key.lower(), []).append(key)
    columns: dict[str, Sequence[Any]] = {}
    for group in spellings.values():
        best, *others = sorted(group, key=lambda key: key not in exact)
        columns[group[0]] = column = list(map(dict.get, objects, repeat(best)))
        for other in others:
            for index, value in enumerate(map(dict.get, objects, repeat(other))):
                if value is None:
                    continue
                if column[index] is None:
                    column[index] = value
                elif best not in exact or objects[index].get(best) is None:
                    raise Clash(group[0])
    return columns


def widened(array: pa.Array, kind: pa.DataType) -> pa.Array:
    """A piece's array, as the type that the whole scan has decided."""
    if array.type == kind:
        return array
    if pa.null() in (array.type, kind):
        return pa.nulls(len(array), kind)
    if pa.types.is_list(kind):
        items = widened(array.values, kind.value_type)
        return pa.ListArray.from_arrays(array.offsets, items, kind, mask=array.is_null())
    if pa.types.is_struct(kind):
        parts = [member(array, each.name.lower(), each.type) for each in kind]
        return pa.StructArray.from_arrays(parts, fields=list(kind), mask=array.is_null())
    if pa.types.is_struct(array.type):
        # SQL has no structure without members, so that is JSON text.
        return pa.array([None if each is None else "{}" for each in array.to_pylist()], kind)
    return array.cast(kind, safe=False)


def member(objects: pa.StructArray, key: str, kind: pa.DataType) -> pa.Array:
    index = objects.type.get_field_index(key)
    return pa.nulls(len(objects), kind) if index < 0 else widened(objects.field(index), kind)


def _json(value: Any) -> bytes:
    """NaN and the infinities become text, where msgspec alone would write null."""
    if b"null" in (text := json_encoder.encode(value)):
        return json_encoder.encode(json.loads(json.dumps(value), parse_constant=str))
    return text


def _text(value: Any) -> Any:
    if type(value) is bool:
        return "true" if value else "false"
    return str(value) if type(value) in (int, float) else value


def _double(whole: int) -> float:
    """By way of text, a number past the greatest DOUBLE is infinite instead of an error."""
    return float(whole if abs(whole) <= _EXACT else str(whole))
