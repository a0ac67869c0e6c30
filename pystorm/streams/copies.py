"""Keeps items as they are before a step, which may change one and then raise."""

from collections import deque
from collections.abc import Callable
from dataclasses import is_dataclass
from datetime import date
from functools import cache, lru_cache
from io import BytesIO
from numbers import Number
from pickle import HIGHEST_PROTOCOL, Pickler, Unpickler
from types import NoneType
from typing import Any

from pystorm.topology.serializers import SERIALIZERS

Copies = Callable[[int], Any]
"""Gives the item that was at an index."""

_FIXED = str, bytes, Number, date, NoneType


def can_change(item: Any) -> bool:
    parts = item if isinstance(item, tuple) else [item]
    return not all(isinstance(part, _FIXED) for part in parts)


def copies_of(items: list[Any]) -> Copies | None:
    """Pickling is far quicker than `deepcopy`, and loading waits until an item fails."""
    if all(issubclass(kind, _FIXED) for kind in set(map(type, items))):
        return None
    pickler = _Pickler(file := BytesIO())
    try:
        pickler.dump(items)
    except Exception:
        return None  # No retry or dead letter could hold such an item either.

    file.seek(0)
    loaded = cache(_Unpickler(file, pickler.shared).load)
    return lambda index: loaded()[index]


class _Pickler(Pickler):
    """Copies data. Anything else, such as a class or a model, is only referred to."""

    def __init__(self, file: BytesIO) -> None:
        super().__init__(file, HIGHEST_PROTOCOL)
        self.shared: list[Any] = []

    def reducer_override(self, value: Any) -> Any:
        kind: type = type(value)
        if _is_data(kind) or value is _shared:
            return NotImplemented
        self.shared.append(value)
        return _shared, (len(self.shared) - 1,)


class _Unpickler(Unpickler):
    def __init__(self, file: BytesIO, shared: list[Any]) -> None:
        super().__init__(file)
        self._shared = shared

    def find_class(self, module: str, name: str) -> Any:
        return self._shared.__getitem__


def _shared(index: int) -> None:
    """The only name in a pickle. `_Unpickler` gives it its meaning."""


@lru_cache(maxsize=1024)
def _is_data(kind: type) -> bool:
    return (
        issubclass(kind, tuple | list | dict | set | deque)
        or is_dataclass(kind)
        or kind in SERIALIZERS
        or (kind.__module__, kind.__name__) == ("numpy", "ndarray")
    )
