"""Mends header names that are not UTF-8. Brokers accept them, and aiokafka refuses their batch."""

import struct

from aiokafka import codec
from aiokafka.record.util import decode_varint

_CODECS = bytes, codec.gzip_decode, codec.snappy_decode, codec.lz4_decode, codec.zstd_decode
_LENGTH_AT, _CODEC_AT, _RECORDS_AT = 8, 22, 61
_CODEC_BITS = 7


def mended(batch: bytes) -> bytes:
    """Uncompressed, and with a question mark for each bad byte. Its checksum is not kept up."""
    data = bytearray(batch[:_RECORDS_AT])
    data += _CODECS[batch[_CODEC_AT] & _CODEC_BITS](batch[_RECORDS_AT:])
    data[_CODEC_AT] &= ~_CODEC_BITS
    struct.pack_into(">i", data, _LENGTH_AT, len(data) - _LENGTH_AT - 4)
    at = _RECORDS_AT

    def number() -> int:
        nonlocal at
        value, at = decode_varint(data, at)
        return int(value)

    def field() -> slice:
        nonlocal at
        size = max(number(), 0)
        return slice(at, at := at + size)

    while at < len(data):
        number(), number(), number(), number()  # Its length, attributes, time and offset.
        field(), field()  # Its key and value.
        for _ in range(number()):
            name, _ = field(), field()
            data[name] = data[name].decode(errors="surrogateescape").encode(errors="replace")
    return bytes(data)
