"""Gives a tuple back the values that it arrived with.

A call may change a dict or a list of its input, and then raise. Its retry, its dead letter and a
checkpoint must not have that change. Nothing is copied before a call: the frame is kept, and
decoded a second time when one of its tuples first needs it.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any

from pystorm.engine.blocks import Part, decode_body
from pystorm.engine.capture import FIXED, TEXT
from pystorm.engine.values import pack, unpack
from pystorm.topology.errors import EmitError
from pystorm.topology.tuples import Tuple

_IMMUTABLE = FIXED | TEXT


class Originals:
    """Rows that no bolt is given."""

    def __init__(self, read: Callable[[], Iterable[Sequence[Any]]]) -> None:
        self._read = read

    @classmethod
    def of_part(cls, body: Any, place: int) -> "Originals":
        return cls(lambda: decode_body(body)[place].rows())

    @classmethod
    def of_row(cls, values: Sequence[Any]) -> "Originals":
        row = list(map(copy_of, values))
        return cls(lambda: [row])

    @cached_property
    def rows(self) -> list[Sequence[Any]]:
        return list(self._read())


class OriginalParts:
    """The same for all the parts of a frame."""

    def __init__(self, body: Any) -> None:
        self._body = body

    @cached_property
    def _parts(self) -> list[Part]:
        return decode_body(self._body)

    def copy(self, place: int, row: int) -> list[Any]:
        return [copy_of(column[row]) for column in self._parts[place].columns]


def as_arrived(tup: Tuple) -> Sequence[Any]:
    """To be read, and not changed."""
    delivery: Any = tup._origin
    if delivery.originals is None or _IMMUTABLE.issuperset(map(type, tup.values)):
        return tup.values  # type: ignore[no-any-return]
    return delivery.originals.rows[delivery.rows.start + tup._index]  # type: ignore[no-any-return]


def restore(tup: Tuple) -> None:
    if (values := as_arrived(tup)) is not tup.values:
        tup.values = type(tup.values)(map(copy_of, values))


def copy_of(value: Any) -> Any:
    try:
        return value if type(value) in _IMMUTABLE else unpack(pack(value))
    except EmitError:
        return value  # Only what came in an Arrow batch has never been packed.
