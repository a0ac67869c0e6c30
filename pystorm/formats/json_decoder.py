"""Decodes JSON lines: one object to a line."""

import gc
import re
from collections.abc import Sequence
from itertools import repeat
from typing import Any

import msgspec

from pystorm.formats.records import (
    BadRecord,
    Decoded,
    Decoder,
    Fields,
    FormatError,
    Warn,
    not_text,
    plain_name,
)
from pystorm.formats.text_decoder import split_lines
from pystorm.topology.errors import did_you_mean

_MAX_REMEMBERED_KEYS = 1000
_MAX_DEPTH = 1000
"""Python may decode more, but no tuple could hold it."""
_SHALLOW_BYTES = 2 * _MAX_DEPTH
_decode_object = msgspec.json.Decoder(dict).decode
_BROKEN = (msgspec.DecodeError, UnicodeError, RecursionError)
# An array of objects, or an object whose brace has a line to itself.
_DOCUMENT = re.compile(rb"\s*(\[\s*\{|\{[ \t]*[\r\n]\s+\")")


def check_json_lines(head: bytes) -> None:
    if _DOCUMENT.match(head):
        raise FormatError(
            "is one JSON document, not an object on each line. Convert it, as with "
            "jq -c '.[]' for an array or jq -c . for objects."
        )


def json_keys(data: bytes, encoding: str) -> list[str]:
    """The keys of the objects, in the order of their first use."""
    objects, _, _ = _decode_each(split_lines(data, lone_cr=True), encoding)
    return list({key: None for each in objects for key in each})


class JsonDecoder(Decoder):
    def __init__(self, fields: Fields, encoding: str, lone_cr: bool, warn: Warn) -> None:
        self._fields = fields
        self._encoding = encoding
        self._lone_cr = lone_cr
        self._warn = warn
        self._by_plain_name = {plain_name(name): name for name in fields.names}
        self._known = set(fields.names)

    def decode(self, data: bytes, last: bool = True, one: bool = False) -> Decoded:
        lines = split_lines(data, self._lone_cr)
        objects, numbers, bad = self._objects(lines)
        self._respell(objects)
        names = self._fields.names
        columns, faults = self._fields.convert(
            [list(map(dict.get, objects, repeat(name))) for name in names]
        )
        for row, reason in faults.items():
            bad.append(BadRecord(numbers[row], lines[numbers[row]].decode(self._encoding), reason))
        return Decoded(columns, bad, len(data))

    def _objects(self, lines: list[bytes]) -> tuple[list[Any], Sequence[int], list[BadRecord]]:
        if self._encoding == "utf-8":
            try:
                objects = list(map(_decode_object, lines))
                if max(map(len, lines), default=0) > _SHALLOW_BYTES:
                    _check_depth(objects)
                return objects, range(len(lines)), []
            except _BROKEN:
                pass
        return _decode_each(lines, self._encoding)

    def _respell(self, objects: list[dict[str, Any]]) -> None:
        """Let "UserID" stand for the field "user_id", and speak of keys that stand for none."""
        others, keys = set(), set().union(*objects)
        for key in keys - self._known:
            if name := self._by_plain_name.get(plain_name(key)):
                for each in objects:
                    if key in each:
                        each.setdefault(name, each[key])
            elif len(self._known) < len(self._fields.names) + _MAX_REMEMBERED_KEYS:
                self._known.add(key)
                others.add(key)
        self._fields.left_out(others, self._warn)
        for name in self._fields.names if others and self._fields.given else ():
            if not any(name in each for each in objects) and (hint := did_you_mean(name, others)):
                self._warn(f"has objects without {name!r}, which is None for them.{hint}")


def _check_depth(level: list[Any]) -> None:
    for _ in range(_MAX_DEPTH + 1):
        # The members of all the lists and dicts, with no Python call for each.
        if not (level := gc.get_referents(*level)):
            return
    raise RecursionError


def _decode_each(lines: list[bytes], encoding: str) -> tuple[list[Any], list[int], list[BadRecord]]:
    objects, numbers, bad = [], [], []
    for number, line in enumerate(lines):
        try:
            # Files that were joined have a byte-order mark at each seam.
            text = line.decode(encoding).removeprefix("\ufeff")
            if text.strip():
                decoded = _decode_object(text)
                if len(line) > _SHALLOW_BYTES:
                    _check_depth([decoded])
                objects.append(decoded)
                numbers.append(number)
        except UnicodeError:
            bad.append(BadRecord(number, line, not_text(encoding)))
        except RecursionError:
            bad.append(BadRecord(number, text, f"is nested more than {_MAX_DEPTH:,} deep"))
        except _BROKEN as error:
            bad.append(BadRecord(number, text, f"is not a JSON object: {error}"))
    return objects, numbers, bad
