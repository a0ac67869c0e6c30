"""The protocol's bytes: each message is JSON, followed by a line `end`."""

import json
import logging
from collections.abc import Iterable
from typing import Any, Generic, TypeVar

import msgspec
from msgspec import Struct

from pystorm.topology.errors import PystormError

T = TypeVar("T")

END = b"\nend\n"
MAX_MESSAGE_BYTES = 64 << 20
LEVELS = (logging.DEBUG, logging.DEBUG, logging.INFO, logging.WARNING, logging.ERROR)
"""Python's level for each of Storm's."""
FINISH_KEY = "pystorm.finish"
"""In the context of a host that knows the command `finish`. Storm would die of it."""
_QUOTED_BYTES = 200
_encoder = msgspec.json.Encoder()


class StormWentAwayError(Exception):
    """The host has closed the pipe."""


class Garbage(PystormError):
    """Bytes that are no message."""


class Input(Struct, gc=False):
    """A tuple on its way to a bolt."""

    id: str
    comp: str | None
    stream: str
    task: int
    tuple: Any


class Message(Struct, gc=False):
    """Anything that a hosted program says."""

    command: str = ""
    id: Any = None
    tuple: list[Any] | None = None
    anchors: list[str | int] | None = None
    stream: str | None = None
    task: int | None = None
    need_task_ids: bool | None = None
    msg: Any = ""
    level: int | None = None
    name: str = ""
    params: Any = None
    pid: Any = None


def encode(messages: Iterable[Any]) -> bytes:
    return _encoder.encode_lines(messages).replace(b"\n", END)


class Reader(Generic[T]):
    """Turns bytes, in pieces of any size, into messages."""

    def __init__(self, kind: type[T]) -> None:
        self._kind = kind
        self._decoder = msgspec.json.Decoder(list[kind])  # type: ignore[valid-type]
        self.unread = bytearray()
        self.garbage: Garbage | None = None
        """Set by the first bad message. `feed` still returns those before it."""

    def feed(self, data: bytes) -> list[T]:
        unread = self.unread
        searched = max(len(unread) - len(END), 0)
        unread += data
        if (last := unread.rfind(END, searched)) < 0:
            if len(unread) > MAX_MESSAGE_BYTES:
                self.garbage = Garbage(f"over {MAX_MESSAGE_BYTES >> 20} MiB with no line `end`")
            return []
        whole = bytes(unread[:last])
        del unread[: last + len(END)]
        try:
            items = whole.replace(END, b",")
            messages = self._decoder.decode(b"[%b]" % items)
            if len(messages) - 1 == (len(whole) - len(items)) // (len(END) - 1):
                return messages
        except (ValueError, RecursionError):
            pass
        *texts, rest = (whole + END).split(END)
        unread[:0] = rest  # Two ends in a row share a line break.
        return self._one_by_one(texts)

    def _one_by_one(self, texts: list[bytes]) -> list[T]:
        """The standard parser also takes NaN and lone surrogates, which libraries do write."""
        messages = []
        for text in texts:
            try:
                messages.append(msgspec.convert(json.loads(text), self._kind))
            except (ValueError, RecursionError) as error:
                self.garbage = Garbage(f"{quote(text)} ({error})")
                break
        return messages


def quote(text: bytes | bytearray) -> str:
    return repr(text[:_QUOTED_BYTES].decode(errors="replace"))
