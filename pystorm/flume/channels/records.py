"""Batches of events in a file, each checked by its own digests.

A record is a mark, the format's version, the place of its first event, the length and the XXH3
digest of its payload, a digest of all that, and the payload: msgpack `[bodies, headers]`.
"""

import json
import os
import struct
from typing import NamedTuple

import msgspec
from xxhash import xxh3_64_digest, xxh3_64_intdigest

from pystorm.flume.events import Events
from pystorm.topology.errors import PystormError

_VERSION = 1
_MARK = b"\xffpystorm"
_HEAD = struct.Struct(f"<{len(_MARK)}sBQQQ")
_HEAD_BYTES = _HEAD.size + 8
_SEARCH_BYTES = 1 << 20


class Record(NamedTuple):
    first: int
    payload: bytes
    end: int
    """Its end in the file."""


def encode(events: Events) -> bytes:
    try:
        return msgspec.msgpack.encode([events.bodies, events.headers])
    except UnicodeEncodeError:
        # A header may hold a file's name that is not UTF-8. JSON can escape that.
        return msgspec.msgpack.encode([events.bodies, json.dumps(events.headers)])


def decode(payload: bytes) -> Events:
    bodies, headers = msgspec.msgpack.decode(payload)
    return Events(bodies, json.loads(headers) if isinstance(headers, str) else headers)


def head(first: int, payload: bytes) -> bytes:
    fields = _HEAD.pack(_MARK, _VERSION, first, len(payload), xxh3_64_intdigest(payload))
    return fields + xxh3_64_digest(fields)


def read(file: int, at: int, size: int) -> Record | None:
    """The record at this offset, if a whole and sound one is there."""
    if found := _read_head(file, at):
        first, length, digest = found
        if (end := at + _HEAD_BYTES + length) <= size:
            payload = os.pread(file, length, at + _HEAD_BYTES)
            if xxh3_64_intdigest(payload) == digest:
                return Record(first, payload, end)
    return None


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
    """Whether the file ends before the record at this offset does, as after a crash in a write."""
    found = _read_head(file, at)
    return at + _HEAD_BYTES + (found[1] if found else 0) > size


def _read_head(file: int, at: int) -> tuple[int, int, int] | None:
    data = os.pread(file, _HEAD_BYTES, at)
    if xxh3_64_digest(data[: _HEAD.size]) != data[_HEAD.size :]:
        return None
    _, version, first, length, digest = _HEAD.unpack_from(data)
    if version != _VERSION:
        raise PystormError(f"It holds events in format {version}. Upgrade pystorm to read them.")
    return first, length, digest
