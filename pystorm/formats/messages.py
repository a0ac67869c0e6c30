"""The formats of records that arrive one by one, each with a key and a value, as Kafka's do.

In every format a missing key or value is None, both ways. A missing value is a tombstone.
"""

from collections.abc import Callable, Mapping, Sequence
from numbers import Number
from types import NoneType
from typing import Any, NamedTuple
from uuid import UUID

import msgspec

from pystorm.formats.lines import json_encoder
from pystorm.topology.errors import Halt, InvalidTopology
from pystorm.topology.retry import Reject
from pystorm.topology.secret import Secret
from pystorm.topology.vouched import Vouched

Schema = str | Mapping[str, Any] | Sequence[Any]
Convert = Callable[[Any], Any]
Undecodable = dict[int, str]
"""The reason for each record that could not be decoded, by its index."""


class Codec(NamedTuple):
    decode: Convert
    encode: Convert


def _encode_bytes(value: Any) -> bytes:
    if not isinstance(value, bytes | bytearray):
        raise TypeError(f"it is a {type(value).__name__}. Emit bytes, or choose another format")
    return bytes(value)


def _encode_text(value: Any) -> bytes:
    if isinstance(value, str):
        return value.encode()
    if isinstance(value, bytes):
        return value
    if isinstance(value, Number | UUID):
        return str(value).encode()
    raise TypeError(f"it is a {type(value).__name__}. Emit text, or choose the format 'json'")


_CODECS = {
    "text": Codec(bytes.decode, _encode_text),
    "bytes": Codec(bytes, _encode_bytes),
    "json": Codec(msgspec.json.Decoder().decode, json_encoder.encode),
}
_ARROW_TYPES = {"text": "string", "bytes": "binary"}


def _each(convert: Convert, column: Sequence[Any]) -> list[Any]:
    """None stays None. Mostly all are, or none is, and then no loop runs in Python."""
    kinds = set(map(type, column))
    if NoneType not in kinds:
        return list(map(convert, column))
    if len(kinds) == 1:
        return list(column)
    return [None if value is None else convert(value) for value in column]


class _Part:
    """The format of the key, or of the value."""

    def __init__(
        self, part: str, format: str, schema: Schema | None, registry: str | Secret | None
    ) -> None:
        prefix = "key_" * (part == "key")
        self.part, self.format, self.option = part, format, f"{prefix}format"
        if format not in (names := [*_CODECS, "avro"]):
            raise InvalidTopology(f"{self.option} must be one of {names}, not {format!r}.")
        if format != "avro" and schema is not None:
            raise InvalidTopology(f"{prefix}schema is only for {self.option}='avro'.")
        self.avro = None
        if format == "avro":
            from pystorm.formats.avro import AvroMessages

            if schema is None and registry is None:
                raise InvalidTopology(
                    f"{self.option}='avro' needs a {prefix}schema, or a schema_registry."
                )
            self.avro = AvroMessages(schema, registry)

    def decoder(self) -> Callable[[Sequence[Any], Undecodable], list[Any]]:
        decode = self.avro.decoder() if self.avro else _CODECS[self.format].decode

        def decode_one(at: int, data: bytes | None, undecodable: Undecodable) -> Any:
            try:
                return None if data is None else decode(data)
            except (ConnectionError, Halt):
                raise
            except Exception as error:
                reason = f"the {self.part} is not in the {self.option} {self.format!r}"
                undecodable[at] = f"{reason}: {str(error) or type(error).__name__}"
                return None

        def decode_all(column: Sequence[Any], undecodable: Undecodable) -> list[Any]:
            try:
                return self._decoded(decode, column)
            except (ConnectionError, Halt):
                raise
            except Exception:
                return [decode_one(at, data, undecodable) for at, data in enumerate(column)]

        return decode_all

    def _decoded(self, decode: Convert, column: Sequence[Any]) -> list[Any]:
        if self.avro:
            return _each(decode, column)
        try:
            size = sum(map(len, column))
        except TypeError:
            return Vouched(column) if column.count(None) == len(column) else _each(decode, column)
        if self.format == "bytes":
            return Vouched(column, size)
        return Vouched(map(decode, column), size, column if self.format == "json" else None)

    def encoder(self, topic: str) -> Callable[[Sequence[Any]], list[Any]]:
        subject = f"{topic}-{self.part}"
        encode = self.avro.encoder(subject) if self.avro else _CODECS[self.format].encode
        own_type = _ARROW_TYPES.get(self.format)

        def encode_all(column: Any) -> list[Any]:
            """It is a list, or else an Arrow array."""
            try:
                if not isinstance(column, list):
                    from pystorm.topology.arrow_values import to_list

                    if own_type and str(column.type) in (own_type, "binary"):
                        return to_list(column.cast("binary"))
                    column = to_list(column)
                if own_type and (kinds := set(map(type, column))) <= {bytes, NoneType}:
                    return list(column)
                if self.format == "text" and kinds == {str}:
                    return list(map(str.encode, column))
                return _each(encode, column)
            except Exception as error:
                raise Reject(
                    f"The {self.part} cannot be written as {self.format}: {error}"
                ) from None

        return encode_all


class RecordFormat:
    """Checked when it is made. Only `decoder` and `encoder` may reach for a schema registry."""

    def __init__(
        self,
        format: str,
        key_format: str | None = None,
        schema: Schema | None = None,
        key_schema: Schema | None = None,
        registry: str | Secret | None = None,
    ) -> None:
        key_format = key_format or ("bytes" if format == "bytes" else "text")
        self._value = _Part("value", format, schema, registry)
        self._key = _Part("key", key_format, key_schema, registry)
        if registry is not None and "avro" not in (format, key_format):
            raise InvalidTopology("schema_registry is only for format='avro'.")

    @property
    def arrow_types(self) -> tuple[str, str] | None:
        """Of the key and the value, if their formats have only one each."""
        key, value = (_ARROW_TYPES.get(part.format) for part in (self._key, self._value))
        return (key, value) if key and value else None

    def decoder(
        self,
    ) -> Callable[[Sequence[Any], Sequence[Any]], tuple[list[Any], list[Any], Undecodable]]:
        """Of a column of keys and one of values. It raises ConnectionError for want of a schema."""
        decode_keys, decode_values = self._key.decoder(), self._value.decoder()

        def decode(keys: Sequence[Any], values: Sequence[Any]) -> Any:
            undecodable: Undecodable = {}
            return decode_keys(keys, undecodable), decode_values(values, undecodable), undecodable

        return decode

    def encoder(
        self, topic: str
    ) -> Callable[[Sequence[Any], Sequence[Any]], tuple[list[Any], list[Any]]]:
        """Of a column of keys and one of values. It raises `Reject` if one cannot be written."""
        encode_keys, encode_values = self._key.encoder(topic), self._value.encoder(topic)
        return lambda keys, values: (encode_keys(keys), encode_values(values))
