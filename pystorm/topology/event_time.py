"""When things happened, as opposed to when their tuples arrive."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from itertools import repeat
from math import isfinite
from operator import attrgetter, itemgetter, sub
from typing import Any

from pystorm.topology.errors import InvalidTopology

IDLE_SECS = 60
# The year 5138 in seconds, and 1973 in milliseconds.
_TOO_LATE = 1e11
_EPOCH = datetime(1970, 1, 1)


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


def epoch_secs(value: Any) -> float:
    """A time without a zone is in UTC, so that no result depends on a host's settings."""
    if isinstance(value, str):
        try:
            value = float(value)
        except ValueError:
            value = datetime.fromisoformat(value)
    if isinstance(value, datetime):
        return (value if value.tzinfo else value.replace(tzinfo=UTC)).timestamp()
    if value is None or type(value) is bool or not isfinite(secs := float(value)):
        raise ValueError(f"{value!r} is not a time")
    if secs > _TOO_LATE:
        raise ValueError(f"{value!r} is too large for epoch seconds. Divide milliseconds by 1000")
    return secs


def all_epoch_secs(values: Sequence[Any]) -> list[float]:
    """As `epoch_secs` of each, with no Python call for each if all are of one usual kind."""
    kinds = set(map(type, values))
    with suppress(ValueError, OverflowError):
        # Some ISO forms, such as 20200101, count as numbers. Those that go on with a dash do not.
        if kinds == {str} and set(map(itemgetter(slice(4, 5)), values)) == {"-"}:
            return all_epoch_secs(list(map(datetime.fromisoformat, values)))
        if kinds == {datetime}:
            zones = set(map(attrgetter("tzinfo"), values))
            if zones == {None}:
                return list(map(timedelta.total_seconds, map(sub, values, repeat(_EPOCH))))
            if None not in zones:
                return list(map(datetime.timestamp, values))
        elif kinds <= {int, float, str}:
            secs = list(map(float, values))
            # NaN passes any comparison unseen, but not a sum.
            if max(secs) <= _TOO_LATE and isfinite(sum(secs)):
                return secs
    return list(map(epoch_secs, values))


@dataclass(frozen=True)
class EventTime:
    """`extract` is a field's name, or a function of the values, that gives a tuple's time.

    A tuple may be up to `lag` behind the latest of its partition. A partition that has been silent
    for `idle` holds no watermark back; None waits for ever.
    """

    extract: str | Callable[[Any], Any]
    lag: float | timedelta = 0
    idle: float | timedelta | None = IDLE_SECS

    def __post_init__(self) -> None:
        if not isinstance(self.extract, str) and not callable(self.extract):
            raise InvalidTopology(
                f"EventTime takes a field's name or a function of the values, not {self.extract!r}."
            )
        _ = self.lag_secs, self.idle_secs

    @property
    def lag_secs(self) -> float:
        return seconds(self.lag, "EventTime's lag", zero=True)

    @property
    def idle_secs(self) -> float:
        return float("inf") if self.idle is None else seconds(self.idle, "EventTime's idle")
