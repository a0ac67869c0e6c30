"""The classes that values may have, by a name that means the same in every worker."""

import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple, TypeVar

from pystorm.topology.errors import PystormError

T = TypeVar("T")


class Serializer(NamedTuple):
    encode: Callable[[Any], Any]
    decode: Callable[[Any], Any]


SERIALIZERS: dict[type, Serializer] = {}
_classes: dict[str, type] = {}


def register_serializer(
    cls: type[T], encode: Callable[[T], Any], decode: Callable[[Any], T]
) -> None:
    """Let instances of `cls` travel in tuples. `encode` returns any value that already can."""
    if not isinstance(cls, type) or not callable(encode) or not callable(decode):
        raise PystormError("register_serializer takes a class and two functions.")
    SERIALIZERS[cls] = Serializer(encode, decode)
    name_class(cls)


def name_class(cls: type) -> str:
    """The name under which `find_class` returns this class."""
    name = f"{cls.__module__}:{cls.__qualname__}"
    # Factories such as namedtuple() give one name to classes that differ.
    if issubclass(cls, tuple):
        name += ":" + ",".join(getattr(cls, "_fields", ()))
    _classes[name] = cls
    return name


def find_class(name: str) -> type | None:
    """Classes of the topology file are known by name alone; all others can be imported."""
    if name not in _classes:
        module, path, *_ = name.split(":")
        try:
            found: Any = sys.modules.get(module) or import_module(module)
            for part in path.split("."):
                found = getattr(found, part)
        except (ImportError, AttributeError):
            return None
        if isinstance(found, type):
            name_class(found)
    return _classes.get(name)
