"""How events lie in a file: as text, as compressed text, or as Hadoop's SequenceFile.

Each batch is complete by itself, so a file can be cut after any of them and needs no trailer.
"""

import bz2
import json
import os
import struct
import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

from pystorm.flume import host
from pystorm.flume.events import Events
from pystorm.flume.sinks.escapes import millis_in
from pystorm.formats.encoder import Encoder

_SYNC_BYTES = 16
_BLOCK_EVENTS = 2000


class Codec(NamedTuple):
    suffix: str
    java: str
    compress: Callable[[bytes], bytes]
    decompressor: Callable[[], Any]


CODECS = {
    "gzip": Codec(
        ".gz", "GzipCodec", partial(zlib.compress, wbits=31), partial(zlib.decompressobj, 31)
    ),
    "bzip2": Codec(".bz2", "BZip2Codec", bz2.compress, bz2.BZ2Decompressor),
    "deflate": Codec(".deflate", "DeflateCodec", zlib.compress, zlib.decompressobj),
}


class Layout:
    """`framing` is the key, in `WHOLE`, of the way to find where the last whole record ends."""

    framing = "lines"
    header = b""

    def encode(self, events: Events, now_millis: int) -> bytes:
        raise NotImplementedError


class Text(Layout):
    def __init__(self, newline: bool = True, codec: str | None = None) -> None:
        self._end, self._codec = b"\n" * newline, codec
        self.framing = codec or ("lines" if newline else "none")

    def encode(self, events: Events, now_millis: int) -> bytes:
        text = self._end.join([*events.bodies, b""])
        return CODECS[self._codec].compress(text) if self._codec else text


class Wrapped(Layout):
    """Flume 0.9's JSON. With `bytewise`, each byte of a body is one character."""

    def __init__(self, bytewise: bool) -> None:
        self._charset = "latin-1" if bytewise else "utf-8"

    def encode(self, events: Events, now_millis: int) -> bytes:
        dumps = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode
        lines = []
        for headers, bodies in events.runs():
            fields = dict(headers)
            millis = millis_in(fields.get("timestamp"))
            if millis is not None:
                del fields["timestamp"]
            rest = {
                "timestamp": now_millis if millis is None else millis,
                "pri": "INFO",
                "nanos": 0,
                "host": fields.pop("host", host.name()),
                "fields": fields,
            }
            end = dumps(rest)[1:]
            texts = (dumps(body.decode(self._charset, "surrogateescape")) for body in bodies)
            lines += [f'{{"body":{text},{end}\n' for text in texts]
        # A byte that is not UTF-8 becomes \udcXX, which is valid JSON and can be undone.
        return "".join(lines).encode(errors="backslashreplace")


class SequenceFile(Layout):
    """Version 6. The key is the event's time. With a codec, records are compressed by block."""

    framing = "sequence"

    def __init__(self, text: bool, codec: str | None) -> None:
        self._text, self._codec = text, codec
        sync = os.urandom(_SYNC_BYTES)
        self._sync = b"\xff\xff\xff\xff" + sync
        value = _java_class("Text" if text else "BytesWritable")
        packing = b"\1\1" + _java_class(f"compress.{CODECS[codec].java}") if codec else b"\0\0"
        self.header = b"SEQ\6" + _java_class("LongWritable") + value + packing + bytes(4) + sync

    def encode(self, events: Events, now_millis: int) -> bytes:
        starts = range(0, len(events), _BLOCK_EVENTS)
        return b"".join(self._block(events[at : at + _BLOCK_EVENTS], now_millis) for at in starts)

    def _block(self, events: Events, now_millis: int) -> bytes:
        keys: list[bytes] = []
        for headers, bodies in events.runs():
            millis = millis_in(headers.get("timestamp"))
            keys += [(now_millis if millis is None else millis).to_bytes(8)] * len(bodies)
        sizes = list(map(len, events.bodies))
        marks = {size: _vint(size) if self._text else size.to_bytes(4) for size in set(sizes)}
        values = list(map(marks.__getitem__, sizes)), events.bodies
        if not self._codec:
            heads = {n: struct.pack(">ii", 8 + len(mark) + n, 8) for n, mark in marks.items()}
            records = zip(map(heads.__getitem__, sizes), keys, *values, strict=True)
            return b"".join(chain([self._sync], chain.from_iterable(records)))
        lengths = {size: _vint(len(mark) + size) for size, mark in marks.items()}
        buffers = (
            [b"\x08" * len(keys)],
            keys,
            map(lengths.__getitem__, sizes),
            chain.from_iterable(zip(*values, strict=True)),
        )
        packed = [CODECS[self._codec].compress(b"".join(buffer)) for buffer in buffers]
        return b"".join([self._sync, _vint(len(keys)), *(_vint(len(p)) + p for p in packed)])


def _java_class(name: str) -> bytes:
    full = f"org.apache.hadoop.io.{name}".encode()
    return _vint(len(full)) + full


def _vint(number: int) -> bytes:
    """Hadoop's variable-length form of a number that is not negative."""
    if number < 128:
        return bytes([number])
    size = (number.bit_length() + 7) // 8
    return bytes([0x90 - size]) + number.to_bytes(size)


class _Cursor:
    """Reads across chunks. Raises `StopIteration` at their end."""

    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._chunks, self._chunk = iter(chunks), memoryview(b"")
        self.position = 0

    def skip(self, size: int) -> None:
        self.position += size
        while size > len(self._chunk):
            size -= len(self._chunk)
            self._chunk = memoryview(next(self._chunks))
        self._chunk = self._chunk[size:]

    def number(self, size: int) -> int:
        while len(self._chunk) < size:
            self._chunk = memoryview(bytes(self._chunk) + next(self._chunks))
        number = int.from_bytes(self._chunk[:size])
        self.skip(size)
        return number

    def vint(self) -> int:
        first = self.number(1)
        return first if first < 128 else self.number(max(0x90 - first, 0))


def _whole_sequence(chunks: Iterable[bytes]) -> int:
    file, end = _Cursor(chunks), 0
    with suppress(StopIteration):
        file.skip(4)
        for _ in ("key", "value"):
            file.skip(file.vint())
        if blocks := file.number(2):
            file.skip(file.vint())
        file.skip(4 + _SYNC_BYTES)
        # After a power cut, what was never synced can read as zeros.
        while size := file.number(4):
            if size != 0xFFFFFFFF:
                file.skip(4 + size)
            else:
                file.skip(_SYNC_BYTES)
                if not blocks:
                    continue
                file.vint()
                for _ in range(4):
                    file.skip(file.vint())
            end = file.position
    return end


def _whole_members(codec: Codec, chunks: Iterable[bytes]) -> int:
    position, end, member = 0, 0, codec.decompressor()
    step = 4096  # It can inflate a thousandfold.
    for chunk in chunks:
        for at in range(0, len(chunk), step):
            piece = chunk[at : at + step]
            position += len(piece)
            while piece:
                try:
                    member.decompress(piece)
                except (zlib.error, OSError):
                    return end
                piece = member.unused_data
                if member.eof:
                    end, member = position - len(piece), codec.decompressor()
    return end


WHOLE: dict[str, Callable[[Iterable[bytes]], int]] = {
    "none": lambda chunks: sum(map(len, chunks)),
    "lines": Encoder().whole,
    "sequence": _whole_sequence,
    **{name: partial(_whole_members, codec) for name, codec in CODECS.items()},
}
