"""Gives a tuple back the values that it arrived with.

A call may change a dict or a list of its input, and then raise. Its retry, its dead letter and a
checkpoint must not have that change. Nothing is copied before a call: the frame is kept, and
decoded a second time when one of its tuples first needs it.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from pystorm.engine.blocks import decode_body
from pystorm.engine.capture import FIXED, TEXT
from pystorm.engine.values import pack, unpack
from pystorm.topology.errors import EmitError
from pystorm.topology.tuples import Tuple

_IMMUTABLE = FIXED | TEXT


class Originals:
    """Rows that no bolt is given, for each part of a frame."""

    def __init__(self, read: Callable[[], list[list[Sequence[Any]]]]) -> None:
        self._read = read

    @classmethod
    def of_frame(cls, body: Any) -> "Originals":
        return cls(lambda: [list(part.rows()) for part in decode_body(body)])

    @classmethod
    def of_row(cls, values: Sequence[Any]) -> "Originals":
        row = list(map(copy_of, values))
        return cls(lambda: [[row]])

    @cached_property
    def parts(self) -> list[list[Sequence[Any]]]:
        return self._read()


def as_arrived(tup: Tuple) -> Sequence[Any]:
    """To be read, and not changed."""
    delivery: Any = tup._origin
    if delivery.originals is None or _IMMUTABLE.issuperset(map(type, tup.values)):
        return tup.values  # type: ignore[no-any-return]
    return delivery.originals.parts[delivery.place][delivery.rows.start + tup._index]  # type: ignore[no-any-return]


def restore(tup: Tuple) -> None:
    if (values := as_arrived(tup)) is not tup.values:
        tup.values = type(tup.values)(map(copy_of, values))


def copy_of(value: Any) -> Any:
    try:
        return value if type(value) in _IMMUTABLE else unpack(pack(value))
    except EmitError:
        return value  # Only what came in an Arrow batch has never been packed.
