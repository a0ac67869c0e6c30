"""Formats with one record to a line."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import msgspec

from pystorm.topology.retry import Reject

_ESCAPES = str.maketrans({"\\": "\\\\", "\t": "\\t", "\n": "\\n", "\r": "\\r"})


class LineFormat(NamedTuple):
    suffix: str
    encode: Callable[[Sequence[Any]], bytes]
    """Takes named tuples of one stream. Raises `Reject` if one cannot be written."""


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"JSON has no form for a {type(value).__name__}")


_json = msgspec.json.Encoder(enc_hook=_plain)


def _encode_jsonl(rows: Sequence[Any]) -> bytes:
    fields = rows[0]._fields
    try:
        return _json.encode_lines([dict(zip(fields, row, strict=False)) for row in rows])
    except (TypeError, ValueError, msgspec.EncodeError) as error:
        raise Reject(f"Cannot be written as JSON: {error}") from None


def _encode_text(rows: Sequence[Any]) -> bytes:
    """One field is written as it is. Several are joined by tabs, so theirs are escaped."""
    if len(rows[0]) == 1:
        lines = [_text(value) for (value,) in rows]
    else:
        lines = ["\t".join([_text(value).translate(_ESCAPES) for value in row]) for row in rows]
    try:
        return "\n".join([*lines, ""]).encode("utf-8", "surrogateescape")
    except UnicodeEncodeError as error:
        raise Reject(f"Cannot be written as UTF-8: {error.reason}") from None


def _text(value: Any) -> str:
    return value.decode("utf-8", "surrogateescape") if type(value) is bytes else str(value)


FORMATS = {"jsonl": LineFormat(".jsonl", _encode_jsonl), "text": LineFormat(".txt", _encode_text)}
