"""Avro records: bare, behind a schema registry's five-byte header, or in container files."""

import json
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from io import BytesIO
from typing import Any

from fastavro import parse_schema, reader, schemaless_reader, schemaless_writer, writer
from fastavro.validation import validate

from pystorm.formats.encoder import Encoder
from pystorm.formats.records import FormatError
from pystorm.formats.schema_registry import SchemaRegistry, split_url
from pystorm.topology.errors import Halt, InvalidTopology
from pystorm.topology.secret import Secret

_MAGIC = b"\0"
_HEADER_BYTES = 5
_SYNC = bytes.fromhex("9d1c7be04a6f52c3e8b5017fd2a46c39")
"""Ends each block. Any 16 bytes will do, and with fixed ones a block needs no file to go by."""
_MOST_HEADER_BYTES = 1 << 20


class AvroMessages:
    def __init__(self, schema: Any, registry: str | Secret | None) -> None:
        """`schema` is JSON text, or what that would parse to. With a registry it is optional."""
        self._registry = registry
        self._text: str | None = None
        if isinstance(registry, str):
            split_url(registry)
        if schema is not None:
            try:
                is_json = isinstance(schema, str) and not schema.isidentifier()
                self._text = schema if is_json else json.dumps(schema)
                _parse([self._text])
            except Exception as error:
                raise InvalidTopology(
                    f"The Avro schema is not valid: {error}. Give it as a dict or as JSON text."
                ) from None

    def fields(self) -> list[dict[str, Any]]:
        """Of its own schema. Raises `FormatError` unless that is a record's."""
        return _fields(_parse([self._text or ""]))

    def decoder(self) -> Callable[[bytes], Any]:
        """With both a registry and a schema, records are resolved to that schema."""
        own = self._text and _parse([self._text])
        if self._registry is None:
            return lambda data: _read(data, 0, own, None)
        registry = SchemaRegistry(self._registry)

        @lru_cache(maxsize=4096)
        def schema_of(id: int) -> Any:
            texts = registry.by_id(id)
            return texts and _parse(texts)

        def decode(data: bytes) -> Any:
            if len(data) < _HEADER_BYTES or not data.startswith(_MAGIC):
                raise ValueError("it lacks a schema registry's header")
            id = int.from_bytes(data[1:_HEADER_BYTES])
            if (written_with := schema_of(id)) is None:
                raise ValueError(f"the registry has no Avro schema {id}")
            return _read(data, _HEADER_BYTES, written_with, own)

        return decode

    def encoder(self, subject: str) -> Callable[[Any], bytes]:
        """A schema is registered under `subject`. With none, the subject's latest is used."""
        header, texts = b"", [self._text or ""]
        if self._registry is not None:
            registry = SchemaRegistry(self._registry)
            if self._text:
                id = registry.register(subject, self._text)
            elif latest := registry.latest(subject):
                id, texts = latest
            else:
                raise Halt(f"The schema registry has no Avro subject {subject!r}. Give a schema.")
            header = _MAGIC + id.to_bytes(_HEADER_BYTES - 1)
        schema = _parse(texts)

        def encode(value: Any) -> bytes:
            # The writer alone would take any value for a boolean, and any long for an int.
            validate(value, schema)
            buffer = BytesIO()
            schemaless_writer(buffer, schema, value, strict_allow_default=True)
            return header + buffer.getvalue()

        return encode


class AvroFile(Encoder):
    """A container file, as `file_header` and `file_block` make it."""

    suffix = ".avro"

    def whole(self, chunks: Iterable[bytes]) -> int:
        start = end = marks = 0
        rest = b""
        for chunk in chunks:
            data, start = rest + chunk, start + len(chunk)
            if count := data.count(_SYNC):
                end, marks = start - len(data) + data.rfind(_SYNC) + len(_SYNC), marks + count
            rest = data[1 - len(_SYNC) :]
        return end if marks > 1 else 0


def file_header(schema: str) -> bytes:
    writer(buffer := BytesIO(), json.loads(schema), [], sync_marker=_SYNC)
    return buffer.getvalue()


def file_block(records: Sequence[bytes]) -> bytes:
    schemaless_writer(buffer := BytesIO(), "long", len(records))
    schemaless_writer(buffer, "bytes", b"".join(records))
    return buffer.getvalue() + _SYNC


def blocks(read: Callable[[int, int], bytes]) -> tuple[bytes, list[str], list[tuple[range, int]]]:
    """A container file's header, its fields' names, and each block's bytes and record count."""
    head = BytesIO(read(0, _MOST_HEADER_BYTES))
    try:
        schema = reader(head).writer_schema
    except Exception:
        raise FormatError("is not an Avro container file.") from None
    at, found = head.tell(), []
    header = head.getvalue()[:at]
    while start := read(at, 20):
        numbers = BytesIO(start + bytes(2))
        count, size = (schemaless_reader(numbers, "long") for _ in range(2))
        assert isinstance(count, int) and isinstance(size, int)
        span = range(at, at := at + numbers.tell() + max(size, 0) + len(_SYNC))
        if read(at - len(_SYNC), len(_SYNC)) != header[-len(_SYNC) :]:
            raise FormatError(f"is cut short or damaged, in the block at byte {span.start:,}.")
        found.append((span, count))
    return header, [field["name"] for field in _fields(schema)], found


def _fields(schema: Any) -> list[dict[str, Any]]:
    if not isinstance(schema, dict) or schema["type"] != "record":
        raise FormatError("does not describe a record.")
    return schema["fields"]  # type: ignore[no-any-return]


def _parse(texts: list[str]) -> Any:
    """The last of these schemas, which may use the names that the others define."""
    named: dict[str, Any] = {}
    return [parse_schema(json.loads(text), named) for text in texts][-1]


def _read(data: bytes, start: int, written_with: Any, wanted: Any) -> Any:
    buffer = BytesIO(data)
    buffer.seek(start)
    value = schemaless_reader(buffer, written_with, wanted)
    # Bare Avro describes nothing, so this is often the only sign of a wrong schema.
    if buffer.tell() != len(data):
        raise ValueError(f"{len(data) - buffer.tell()} bytes are left over")
    return value
