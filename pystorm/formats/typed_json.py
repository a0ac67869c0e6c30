"""JSON objects as columns of declared types. Importing this loads Arrow.

Objects are decoded into a struct that knows every key of the data so far, and checks the types as
it goes. An object that it refuses gets a closer look, which alone decides what is bad, and which
teaches the struct: a new key, another spelling, a number that comes as text.

While every object has each column's exact name, no other key can matter, and a quicker struct
passes over them.
"""

import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from decimal import Decimal
from functools import partial
from typing import Annotated, Any

import msgspec
import numpy as np
import pyarrow as pa
from msgspec import Raw

from pystorm.formats.typed import Column, Faults, convert

_MOST_KEYS = 500
_MOST_LESSONS = 3
"""For each batch. Making a struct takes as long as a hundred closer looks."""
_CACHED_BYTES, _CACHED_MESSAGES = 256 << 10, 1024
"""The objects of more would have left the processor's cache by the time they are read."""
_BROKEN = (msgspec.DecodeError, UnicodeError, RecursionError, ArithmeticError)
_PACKED = {pa.int32(): "i", pa.int64(): "q", pa.float64(): "d"}
_PLAIN: dict[type, Any] = {str: pa.string(), int: pa.int64()}
_NULL = Raw(b"null")
_members = msgspec.json.Decoder(dict[str, Raw]).decode
_value = msgspec.json.Decoder(float_hook=Decimal).decode


class JsonRows:
    def __init__(self, columns: Sequence[Column]) -> None:
        self._columns = columns
        self._getters = list(map(_getter, range(len(columns))))
        self._keys = [column.name for column in columns]
        """How the data spells each column."""
        self._guesses = list(map(_guesses, columns))
        self._checked = [next(each, None) for each in self._guesses]
        """The class that the struct insists on, if any."""
        self._order: dict[str, None] = dict.fromkeys(self._keys)
        self._quick: Any = None
        self._compile()

    def decode(self, messages: Sequence[bytes], faults: Faults) -> list[Any]:
        """The arrays have a row for each message, bad or not."""
        starts = range(0, len(messages) or 1, _CACHED_MESSAGES)
        pieces = [messages[at : at + _CACHED_MESSAGES] for at in starts]
        if arrays := self._at_once(lambda d: (list(map(d.decode, p)) for p in pieces), faults):
            return arrays
        rows, lessons = [], 0
        for at, message in enumerate(messages):
            try:
                rows.append(self._decoder.decode(message))
                continue
            except _BROKEN:
                pass
            try:
                members = _members(message)
                keys = [_key_of(column, members) for column in self._columns]
                rows.append(row := self._row(*map(partial(_pick, members), self._columns, keys)))
            except (*_BROKEN, LookupError) as error:
                rows.append(self._row())
                ambiguous = isinstance(error, LookupError)
                faults[at] = str(error) if ambiguous else f"is not a JSON object: {error}."
                continue
            if lessons < _MOST_LESSONS and self._learn(members, keys, row):
                lessons += 1
        return self._arrays([rows], [None] * len(self._columns), faults)

    def decode_lines(self, data: bytes) -> list[Any] | None:
        """None unless each line is an object that the struct knows, and fits."""
        faults: Faults = {}
        arrays = self._at_once(lambda decoder: map(decoder.decode_lines, _in_pieces(data)), faults)
        return arrays if arrays and not faults and len(arrays[0]) == _count_lines(data) else None

    def _at_once(
        self, groups: Callable[[Any], Iterable[list[Any]]], faults: Faults
    ) -> list[Any] | None:
        if self._quick:
            try:
                return self._arrays(groups(self._quick), self._checked, faults)
            except _BROKEN:
                self._quick = None
        with suppress(*_BROKEN):
            return self._arrays(groups(self._decoder), self._checked, faults)
        return None

    def _arrays(
        self, groups: Iterable[list[Any]], checked: Sequence[type | None], faults: Faults
    ) -> list[Any]:
        columns = [(*each, list[Any]()) for each in zip(self._columns, checked, strict=True)]
        for rows in groups:
            for (column, sure, found), get in zip(columns, self._getters, strict=True):
                found += [_array(get(rows), column, sure)] if sure else get(rows)
        return [_joined(found, column, sure, faults) for column, sure, found in columns]

    def _learn(self, members: dict[str, Raw], keys: list[str | None], row: Any) -> bool:
        before = list(self._keys), list(self._checked), set(self._order)
        for at, key in enumerate(keys):
            self._keys[at] = key or self._keys[at]
            [value] = self._getters[at]([row])
            if _disproves(value, self._columns[at], self._checked[at]):
                self._checked[at] = next(self._guesses[at], None)
        if len(self._order) + len(members) <= _MOST_KEYS:
            self._order = dict.fromkeys([*members, *self._order])
        if changed := before != (self._keys, self._checked, set(self._order)):
            self._compile()
        return changed

    def _compile(self) -> None:
        """Other spellings of a column stay unknown to it, as they may have the better claim."""
        exact = {column.name for column in self._columns}
        folded = {column.name.upper() for column in self._columns if column.any_case}
        names = {f"f{at}": key for at, key in enumerate(self._keys)}
        fields: list[Any] = [
            (name, Raw, _NULL) if column.is_json else (name, _annotation(column, sure), None)
            for name, column, sure in zip(names, self._columns, self._checked, strict=True)
        ]
        self._row = msgspec.defstruct("Row", fields, gc=False)
        required, self._quick = [field[:2] for field in fields], None
        for key in self._order:
            if key not in exact and key.upper() not in folded and _is_plain(key):
                names[name := f"x{len(names)}"] = key
                fields.append((name, Raw, _NULL))
        if not all(map(_is_plain, self._keys)) or len(set(self._keys)) < len(self._keys):
            self._decoder: Any = _Refuser
            return
        # A key is found quickest if it follows the one before it.
        places = {key: at for at, key in enumerate(self._order)}
        fields.sort(key=lambda field: places.get(names[field[0]], -1))
        made = msgspec.defstruct("Row", fields, rename=names, forbid_unknown_fields=True, gc=False)
        self._decoder = msgspec.json.Decoder(made, float_hook=Decimal)
        if len(fields) > len(required) and self._keys == [each.name for each in self._columns]:
            made = msgspec.defstruct("Row", required, rename=names, gc=False)
            self._quick = msgspec.json.Decoder(made, float_hook=Decimal)


class _Refuser:
    """For columns that no struct can have."""

    @staticmethod
    def decode(data: bytes) -> Any:
        raise msgspec.DecodeError

    decode_lines = decode


def _getter(at: int) -> Any:
    """Of one field of many rows. The interpreter reads a slot in half of `attrgetter`'s time."""
    return eval(f"lambda rows: [row.f{at} for row in rows]")


def _guesses(column: Column) -> Iterator[type]:
    """The classes that all of its values may have, the likeliest first."""
    if column.is_json or pa.types.is_decimal(column.type):
        return
    if column.natural not in (None, str):
        yield column.natural
    yield str
    if pa.types.is_timestamp(column.type):
        yield int


def _disproves(value: Any, column: Column, guess: type | None) -> bool:
    """A value that could never fit the column says nothing of the others."""
    if value is None or type(value) is guess:
        return False
    if guess is str or guess is not column.natural or type(value) is str:
        return True
    return guess is int and type(value) is Decimal and value == value.to_integral_value()


def _joined(found: list[Any], column: Column, checked: type | None, faults: Faults) -> Any:
    if not checked:
        return (_json_texts if column.is_json else convert)(found, column, faults)
    array = pa.concat_arrays(found)
    return array if checked is column.natural else convert(array, column, faults)


def _array(values: list[Any], column: Column, checked: type) -> Any:
    kind = column.type if checked is column.natural else _PLAIN[checked]
    if code := _PACKED.get(kind):
        with suppress(struct.error):  # There is a None.
            data = pa.py_buffer(struct.pack(f"{len(values)}{code}", *values))
            return pa.Array.from_buffers(kind, len(values), [None, data])
    return pa.array(values, kind)


def _key_of(column: Column, members: dict[str, Raw]) -> str | None:
    if column.name in members:
        return column.name
    alike = [key for key in members if key.upper() == column.name] if column.any_case else []
    if len(alike) > 1:
        raise LookupError(f"has the keys {alike}, and it is unclear which is {column.name}.")
    return alike[0] if alike else None


def _pick(members: dict[str, Raw], column: Column, key: str | None) -> Any:
    raw = _NULL if key is None else members[key]
    return raw if column.is_json else _value(raw)


def _annotation(column: Column, checked: type | None) -> Any:
    if checked is int:
        low, high = column.bounds
        return Annotated[int, msgspec.Meta(ge=low, le=high)] | None
    return checked | None if checked else Any


def _is_plain(key: str) -> bool:
    return key.isprintable() and '"' not in key and "\\" not in key


def _json_texts(raws: list[Raw], column: Column, faults: Faults) -> Any:
    texts = [None if raw == _NULL else bytes(raw) for raw in raws]
    try:
        return pa.array(texts, pa.binary()).cast(pa.string())
    except pa.ArrowInvalid:
        return convert(texts, column._replace(is_json=False), faults)


def _in_pieces(data: bytes) -> Iterator[memoryview]:
    """At least one, of whole lines."""
    start, view = 0, memoryview(data)
    while end := data.find(b"\n", start + _CACHED_BYTES) + 1:
        yield view[start:end]
        start = end
    yield view[start:]


def _count_lines(data: bytes) -> int:
    # Several times as quick as `bytes.count`.
    return int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n"))) + (data[-1:] != b"\n")
