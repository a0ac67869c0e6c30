"""When things happened, as opposed to when their tuples arrive."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from itertools import repeat
from math import isfinite
from operator import attrgetter, itemgetter, sub
from typing import Any

from pystorm.topology.errors import InvalidTopology, PystormError, did_you_mean

IDLE_SECS = 60
# The year 5138 in seconds, and 1973 in milliseconds.
_TOO_LATE = 1e11
_EPOCH = datetime(1970, 1, 1)
_PER_SEC = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}


def seconds(duration: object, what: str, zero: bool = False) -> float:
    """Check a duration that a user gave, in seconds or as a `timedelta`."""
    secs = duration.total_seconds() if isinstance(duration, timedelta) else duration
    if (
        type(secs) is bool
        or not isinstance(secs, int | float)
        or not (secs >= 0 if zero else secs > 0)
    ):
        raise InvalidTopology(
            f"{what} must be a number of seconds or a timedelta, "
            f"{'from 0 up' if zero else 'above 0'}, not {duration!r}."
        )
    return secs


def epoch_secs(value: Any, unit: str = "s") -> float:
    """A time without a zone is in UTC, so that no result depends on a host's settings."""
    if isinstance(value, str):
        try:
            value = float(value)
        except ValueError:
            value = datetime.fromisoformat(value)
    if isinstance(value, datetime):
        return (value if value.tzinfo else value.replace(tzinfo=UTC)).timestamp()
    if value is None or type(value) is bool or not isfinite(secs := float(value) / _PER_SEC[unit]):
        raise ValueError(f"{value!r} is not a time")
    if secs > _TOO_LATE:
        raise ValueError(f"{value!r} is too large for unit={unit!r}. Give EventTime a finer unit")
    return secs


def all_epoch_secs(values: Sequence[Any], unit: str = "s") -> list[float]:
    """As `epoch_secs` of each, with no Python call for each if all are of one usual kind."""
    kinds = set(map(type, values))
    with suppress(ValueError, OverflowError):
        # Some ISO forms, such as 20200101, count as numbers. Those that go on with a dash do not.
        if kinds == {str} and all(map("-".__eq__, map(itemgetter(slice(4, 5)), values))):
            return all_epoch_secs(list(map(datetime.fromisoformat, values)))
        if kinds == {datetime}:
            zones = set(map(attrgetter("tzinfo"), values))
            if zones == {None}:
                return list(map(timedelta.total_seconds, map(sub, values, repeat(_EPOCH))))
            if None not in zones:
                return list(map(datetime.timestamp, values))
        elif kinds <= {int, float, str}:
            secs = list(map(float, values))
            if (per_sec := _PER_SEC[unit]) != 1:
                secs = [each / per_sec for each in secs]
            # NaN passes any comparison unseen, but not a sum.
            if max(secs) <= _TOO_LATE and isfinite(sum(secs)):
                return secs
    return list(map(epoch_secs, values, repeat(unit)))


def path_of(name: str, fields: Sequence[str]) -> list[str]:
    """A field, and then the keys that lead into its value."""
    return [name] if name in fields else name.split(".")


def within(values: Sequence[Any], keys: Sequence[str]) -> Sequence[Any]:
    for key in keys:
        values = list(map(itemgetter(key), values))
    return values


def _dead_end(path: str, value: Any, key: str) -> str:
    if isinstance(value, Mapping):
        return f"{path} has no key {key!r}.{did_you_mean(key, list(map(str, value)))}"
    if value is None:
        return f"{path} is None."
    is_text = isinstance(value, str | bytes)
    fix = "If it is JSON, have the spout parse it." if is_text else "Give EventTime a function."
    return f"{path} is of type {type(value).__name__}, and a path leads only into dicts. {fix}"


@dataclass(frozen=True)
class EventTime:
    """`extract` gives a tuple's time: a field's name, a path into one such as "value.at", or a
    function of the values. A number counts from the epoch in `unit`: "s", "ms", "us" or "ns".

    A tuple may be up to `lag` behind the latest of its partition. A partition that has been silent
    for `idle` holds no watermark back; None waits for ever.
    """

    extract: str | Callable[[Any], Any]
    lag: float | timedelta = 0
    idle: float | timedelta | None = IDLE_SECS
    unit: str = "s"

    def __post_init__(self) -> None:
        if not isinstance(self.extract, str) and not callable(self.extract):
            raise InvalidTopology(
                f"EventTime takes a field's name or a function of the values, not {self.extract!r}."
            )
        if self.unit not in tuple(_PER_SEC):
            raise InvalidTopology(f"EventTime's unit is one of {[*_PER_SEC]}, not {self.unit!r}.")
        _ = self.lag_secs, self.idle_secs

    def of(self, values: Any) -> Any:
        """What one tuple's values have for a time."""
        if callable(self.extract):
            return self.extract(values)
        field, *keys = path_of(self.extract, values._fields)
        value = values[values._fields.index(field)]
        for key in keys:
            try:
                value = value[key]
            except (LookupError, TypeError):
                raise PystormError(_dead_end(field, value, key)) from None
            field += f".{key}"
        return value

    @property
    def lag_secs(self) -> float:
        return seconds(self.lag, "EventTime's lag", zero=True)

    @property
    def idle_secs(self) -> float:
        return float("inf") if self.idle is None else seconds(self.idle, "EventTime's idle")
