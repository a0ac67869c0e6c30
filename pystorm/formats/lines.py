"""Formats with one record to a line."""

from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

import msgspec

from pystorm.formats.encoder import Columns, Encoder, utf8
from pystorm.topology.retry import Reject

_ESCAPES = str.maketrans({"\\": "\\\\", "\t": "\\t", "\n": "\\n", "\r": "\\r"})


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"JSON has no form for a {type(value).__name__}")


json_encoder = msgspec.json.Encoder(enc_hook=_plain)


def json_lines(values: Any) -> bytes:
    try:
        return json_encoder.encode_lines(values)
    except (TypeError, ValueError, RecursionError, msgspec.EncodeError) as error:
        raise Reject(f"Cannot be written as JSON: {error}") from None


class JsonLinesEncoder(Encoder):
    suffix = ".jsonl"

    def encode(self, fields: tuple[str, ...], columns: Columns) -> bytes:
        return json_lines(map(object_maker(fields), *columns))


@cache
def object_maker(fields: tuple[str, ...]) -> Any:
    """A struct takes a third of a dict's time, but cannot have a name that JSON must escape."""
    if any(b"\\" in json_encoder.encode(field) for field in fields):
        return lambda *values: dict(zip(fields, values, strict=True))
    names = {f"f{index}": field for index, field in enumerate(fields)}
    return msgspec.defstruct("Row", list(names), rename=names, gc=False)


class TextEncoder(Encoder):
    """One field is written as it is. Several are joined by tabs, so theirs are escaped."""

    suffix = ".txt"

    def encode(self, fields: tuple[str, ...], columns: Columns) -> bytes:
        if len(columns) == 1:
            lines: Iterable[str] = _texts(columns[0])
        else:
            escaped = [_escaped(_texts(column)) for column in columns]
            lines = map("\t".join, zip(*escaped, strict=True))
        return utf8("\n".join([*lines, ""]), "surrogateescape")

    def _arrow_lines(self, batch: Any) -> bytes | None:
        from pystorm.formats import arrow_lines

        return arrow_lines.text_lines(batch)


def _texts(column: Sequence[Any]) -> Sequence[str]:
    classes = set(map(type, column))
    return column if classes == {str} else list(map(_text if bytes in classes else str, column))


def _escaped(texts: Sequence[str]) -> Sequence[str]:
    joined = "".join(texts)
    if any(chr(code) in joined for code in _ESCAPES):
        return [text.translate(_ESCAPES) for text in texts]
    return texts


def _text(value: Any) -> str:
    return value.decode("utf-8", "surrogateescape") if type(value) is bytes else str(value)
