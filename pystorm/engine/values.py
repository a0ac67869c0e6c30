"""Encodes values as msgpack so that each comes back equal and of the same type.

Lists, dicts and scalars are plain msgpack. Every other type is an extension whose payload is,
again, an encoded value. Nothing is pickled, and decoding builds only the types named here and
those that the user registered. Dead letters and checkpoints store this format, so the codes
never change.
"""

import dataclasses
import sys
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from enum import Enum
from functools import cached_property, lru_cache, partial
from typing import Any
from uuid import UUID

import msgpack
import msgspec

from pystorm.topology.errors import EmitError
from pystorm.topology.serializers import SERIALIZERS, find_class, name_class
from pystorm.topology.stand_in import StandIn
from pystorm.topology.tuples import Values, make_values

_REGISTERED, _ENUM, _DATACLASS, _NAMED_TUPLE, _VALUES, _NUMPY = range(32, 38)
# A frame nests a value four levels further, and msgpack refuses to decode past a fixed depth.
# Encoding it inside more lists than that makes sure that whatever was emitted can be read.
_HEADROOM = 6
# Every level of nesting takes a byte or more.
SHALLOW_BYTES = 500
_FEW = 4

# Each extension inside another takes about 40 kB of C stack to decode.
MAX_EXTENSION_DEPTH = 64
_TOO_DEEP = "it contains itself or is nested too deeply. Flatten it"

# A packer is costly to make, and can serve neither two threads nor a nested value.
_spare_packers: list[list[Any]] = [[] for _ in range(MAX_EXTENSION_DEPTH + 1)]


def pack(value: Any) -> bytes:
    try:
        return _pack([[[[[[value]]]]]], 0)[_HEADROOM:]
    except ValueError as error:
        if "recursion limit" in str(error):
            raise EmitError(_TOO_DEEP) from None
        raise


def pack_each(values: Sequence[Any]) -> list[bytes]:
    """As `pack` for each value. Short ones, which cannot be deep, are spared its Python calls."""
    if len(values) > _FEW and len(pack(values[0])) < SHALLOW_BYTES:
        with suppress(ValueError):
            packed = list(map(new_packer().pack, values))
            if max(map(len, packed)) < SHALLOW_BYTES:
                return packed
            pairs = zip(values, packed, strict=True)
            return [data if len(data) < SHALLOW_BYTES else pack(value) for value, data in pairs]
    return list(map(pack, values))


def pack_column(values: list[Any]) -> bytes | None:
    """As `pack`, in two thirds of the time. None if it takes `pack` to tell what comes of it."""
    try:
        return new_packer(surrogates=False).pack([[[[[[values]]]]]])[_HEADROOM:]  # type: ignore[no-any-return]
    except ValueError:
        return None


def _pack(value: Any, depth: int) -> bytes:
    spares = _spare_packers[depth]
    try:
        packer = spares.pop()
    except IndexError:
        packer = new_packer(depth)
    data: bytes = packer.pack(value)
    if len(data) < 1 << 20:
        spares.append(packer)
    return data


def new_packer(depth: int = 0, surrogates: bool = True) -> Any:
    return msgpack.Packer(
        default=partial(_to_extension, depth + 1),
        strict_types=True,
        unicode_errors="surrogatepass" if surrogates else None,
        buf_size=4096,
    )


def _to_extension(depth: int, value: Any) -> Any:
    cls = type(value)
    if depth > MAX_EXTENSION_DEPTH:
        raise EmitError(_TOO_DEEP)
    if cls in _BUILT_IN:
        code, take_apart, _ = _BUILT_IN[cls]
        parts = take_apart(value)
    else:
        code, parts = _take_apart(value, cls)
    return tuple.__new__(msgpack.ExtType, (code, _pack(parts, depth)))


def _take_apart(value: Any, cls: Any) -> tuple[int, list[Any]]:
    if cls in SERIALIZERS:
        return _REGISTERED, [name_class(cls), SERIALIZERS[cls].encode(value)]
    if isinstance(value, Enum):
        # A combination of flags has no name of its own.
        named = value.name in cls.__members__
        return _ENUM, [name_class(cls), named, value.name if named else value.value]
    if isinstance(value, Values):
        return _VALUES, [list(value._fields), list(value)]
    if isinstance(value, tuple) and hasattr(cls, "_fields"):
        return _NAMED_TUPLE, [name_class(cls), list(value)]
    if dataclasses.is_dataclass(cls):
        return _DATACLASS, [name_class(cls), _attributes(value, cls)]  # type: ignore[arg-type]
    if is_numpy(value):
        descr = sys.modules["numpy"].lib.format.dtype_to_descr(value.dtype)
        data = value.ravel().tolist() if value.dtype.hasobject else value.tobytes()
        return _NUMPY, [descr, list(value.shape) if cls.__name__ == "ndarray" else None, data]
    if isinstance(value, Coroutine):
        raise EmitError("it is a coroutine. Put await before the call")
    raise EmitError(
        f"a {cls.__qualname__} cannot travel between workers. Convert it, or call "
        f"pystorm.register_serializer({cls.__name__}, encode, decode)"
    )


def is_numpy(value: Any) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and (type(value) is numpy.ndarray or isinstance(value, numpy.generic))


def _attributes(value: Any, cls: Any) -> dict[str, Any]:
    """The fields, and what `__post_init__` has set besides: it does not run again on arrival."""
    found = {name: getattr(value, name) for name in _names(cls)}
    if hasattr(cls, "__post_init__"):
        for name, extra in getattr(value, "__dict__", {}).items():
            if not name.startswith("__") and not isinstance(
                getattr(cls, name, None), cached_property
            ):
                found.setdefault(name, extra)
    return found


@lru_cache(maxsize=1024)
def _names(cls: type) -> tuple[str, ...]:
    return tuple(field.name for field in dataclasses.fields(cls))


def _from_extension(code: int, data: bytes | memoryview) -> Any:
    return _REBUILD[code](unpack(data))


unpack: Callable[[Any], Any] = partial(
    msgpack.unpackb, ext_hook=_from_extension, strict_map_key=False, unicode_errors="surrogatepass"
)


_decode = msgspec.msgpack.Decoder(ext_hook=_from_extension).decode


def unpack_much(data: Any) -> Any:
    """As `unpack`. msgspec is quicker with dicts and text, but refuses lone surrogates."""
    try:
        return _decode(data)
    except (UnicodeDecodeError, RecursionError, msgspec.DecodeError):
        return unpack(data)


def _class(name: str, is_expected: Callable[[type], bool]) -> Any:
    cls = find_class(name)
    if cls is None or not is_expected(cls):
        raise EmitError(
            f"A value of class {name!r} arrived, and this worker does not know that class. "
            "Define it at the top level of a module or of the topology file."
        )
    return cls


def _registered(name: str, encoded: Any) -> Any:
    return SERIALIZERS[_class(name, SERIALIZERS.__contains__)].decode(encoded)


def _enum(name: str, named: bool, key: Any) -> Any:
    cls = _class(name, lambda found: issubclass(found, Enum))
    return cls[key] if named else cls(key)


def _dataclass(name: str, fields: dict[str, Any]) -> Any:
    # Not through __init__: __post_init__ has already had its effect on these values.
    instance = object.__new__(_class(name, dataclasses.is_dataclass))
    for field, value in fields.items():
        object.__setattr__(instance, field, value)
    return instance


def _named_tuple(name: str, values: list[Any]) -> Any:
    return tuple.__new__(find_class(name) or _stand_in(name), values)


@lru_cache(maxsize=1024)
def _stand_in(name: str) -> Any:
    """For a named tuple that another worker defined while it ran."""
    _, path, fields = name.split(":")
    return namedtuple(path.rpartition(".")[2], fields.replace(",", " "), rename=True)


def _numpy(descr: Any, shape: list[int] | None, data: Any) -> Any:
    import numpy

    dtype = numpy.lib.format.descr_to_dtype(descr)
    if dtype.hasobject:
        array = numpy.fromiter(data, dtype).reshape(shape or ())
    else:
        array = numpy.ndarray(shape or (), dtype, bytearray(data) if dtype.itemsize else None)
    return array[()] if shape is None else array


def _zone_apart(value: datetime | time) -> Any:
    if value.tzinfo is None:
        return None
    if type(value.tzinfo).__name__ == "ZoneInfo" and (key := getattr(value.tzinfo, "key", None)):
        return key
    return value.utcoffset()


def _zone(parts: Any) -> Any:
    if isinstance(parts, str):
        from zoneinfo import ZoneInfo

        return ZoneInfo(parts)
    return None if parts is None else timezone(parts)


def _clock_apart(value: datetime | time) -> list[Any]:
    clock = [value.hour, value.minute, value.second, value.microsecond]
    return [*clock, _zone_apart(value), value.fold]


def _with_clock(cls: Any, parts: list[Any]) -> Any:
    *numbers, zone, fold = parts
    return cls(*numbers, _zone(zone), fold=fold)


_FACTORIES: dict[str, Any] = {
    cls.__name__: cls for cls in (int, float, str, list, set, dict, Counter, deque, Decimal)
}


def _defaultdict_apart(value: defaultdict[Any, Any]) -> list[Any]:
    name = getattr(value.default_factory, "__name__", "")
    if name not in _FACTORIES or _FACTORIES[name] is not value.default_factory:
        raise EmitError(f"a defaultdict's factory must be one of {', '.join(_FACTORIES)}")
    return [name, dict(value)]


_BUILT_IN: dict[type, tuple[int, Callable[[Any], Any], Callable[[Any], Any]]] = {
    tuple: (0, list, tuple),
    set: (1, list, set),
    frozenset: (2, list, frozenset),
    int: (3, hex, partial(int, base=16)),
    complex: (4, lambda z: [z.real, z.imag], lambda parts: complex(*parts)),
    datetime: (
        5,
        lambda at: [at.year, at.month, at.day, *_clock_apart(at)],
        partial(_with_clock, datetime),
    ),
    date: (6, date.toordinal, date.fromordinal),
    time: (7, _clock_apart, partial(_with_clock, time)),
    timedelta: (8, lambda d: [d.days, d.seconds, d.microseconds], lambda parts: timedelta(*parts)),
    Decimal: (9, str, Decimal),
    UUID: (10, lambda uuid: uuid.bytes, lambda data: UUID(bytes=data)),
    Counter: (11, dict, Counter),
    OrderedDict: (12, dict, OrderedDict),
    deque: (13, lambda queue: [list(queue), queue.maxlen], lambda parts: deque(*parts)),
    defaultdict: (
        14,
        _defaultdict_apart,
        lambda parts: defaultdict(_FACTORIES[parts[0]], parts[1]),
    ),
    StandIn: (15, lambda value: value.text, StandIn),
}
_REBUILD: dict[int, Callable[[Any], Any]] = {
    **{code: rebuild for code, _, rebuild in _BUILT_IN.values()},
    _REGISTERED: lambda parts: _registered(*parts),
    _ENUM: lambda parts: _enum(*parts),
    _DATACLASS: lambda parts: _dataclass(*parts),
    _NAMED_TUPLE: lambda parts: _named_tuple(*parts),
    _VALUES: lambda parts: make_values(tuple(parts[0]), parts[1]),
    _NUMPY: lambda parts: _numpy(*parts),
}
