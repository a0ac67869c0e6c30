"""Batches of events in a file, each checked by its own digest.

A record is a mark with the format's version, the place of its first event, the length of its
payload, an XXH3 digest of those two and the payload, and the payload: msgpack `[bodies, headers]`.
"""

import os
import struct
from typing import NamedTuple

import msgspec
from xxhash import xxh3_64_intdigest

from pystorm.flume.events import Events
from pystorm.topology.errors import PystormError

_VERSION = 1
_MARK = b"\xffpystorm"
_HEAD = struct.Struct(f"<{len(_MARK)}sBQQQ")
_SEARCH_BYTES = 1 << 20


class Record(NamedTuple):
    first: int
    payload: bytes
    end: int
    """Its end in the file."""


def encode(events: Events) -> bytes:
    return msgspec.msgpack.encode([events.bodies, events.headers])


def decode(payload: bytes) -> Events:
    return Events(*msgspec.msgpack.decode(payload))


def head(first: int, payload: bytes) -> bytes:
    return _HEAD.pack(_MARK, _VERSION, first, len(payload), xxh3_64_intdigest(payload, first))


def read(file: int, at: int, size: int) -> Record | None:
    """The record at this offset, if a whole and sound one is there."""
    if at + _HEAD.size > size or len(data := os.pread(file, _HEAD.size, at)) < _HEAD.size:
        return None
    mark, version, first, length, digest = _HEAD.unpack(data)
    end = at + _HEAD.size + length
    if mark != _MARK or end > size:
        return None
    payload = os.pread(file, length, at + _HEAD.size)
    if xxh3_64_intdigest(payload, first) != digest:
        return None
    if version != _VERSION:
        raise PystormError(f"It holds events in format {version}. Upgrade pystorm to read them.")
    return Record(first, payload, end)


def search(file: int, at: int, size: int) -> Record | None:
    """The first sound record from this offset on."""
    while at < size:
        data, found = os.pread(file, _SEARCH_BYTES + len(_MARK), at), -1
        while (found := data.find(_MARK, found + 1)) >= 0:
            if record := read(file, at + found, size):
                return record
        at += _SEARCH_BYTES
    return None


def is_torn(file: int, at: int, size: int) -> bool:
    """Whether the file ends inside the record at this offset, as a crash in a write leaves it."""
    data = os.pread(file, _HEAD.size, at)
    if len(data) < _HEAD.size:
        return True
    mark, _, _, length, _ = _HEAD.unpack(data)
    return bool(mark == _MARK and at + _HEAD.size + length > size)
