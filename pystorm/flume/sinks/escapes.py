"""Paths with escapes, such as `/logs/%{host}/%Y-%m-%d`, and where they put each event.

What comes before the first escape is the *root*. Headers are written by whoever sends events, so
nothing that they hold can lead out of it.
"""

import re
from collections import defaultdict
from collections.abc import Callable
from datetime import datetime, timedelta, timezone, tzinfo
from enum import Enum
from functools import lru_cache
from zoneinfo import ZoneInfo

from pystorm.flume import host
from pystorm.flume.events import Events, Headers

_ESCAPE = re.compile(r"%(\{[\w.-]+\}|\[\w+\]|.|$)", re.DOTALL)
_HOST = {"[localhost]": host.name, "[IP]": host.address, "[FQDN]": host.full_name}
_STRFTIME = set("YymdHIMSjaAbBpzD")
_TIME: dict[str, Callable[[datetime], object]] = {
    "n": lambda at: at.month,
    "e": lambda at: at.day,
    "k": lambda at: at.hour,
    "l": lambda at: at.hour % 12 or 12,
    "s": lambda at: int(at.timestamp()),
    "c": lambda at: f"{at:%a %b} {at.day} {at:%H:%M:%S %Y}",
}
_OFFSET = re.compile(r"(?:GMT|UTC)([+-])([01]?\d|2[0-3]):?([0-5]\d)?")
_LAST_MILLI = 253_402_000_000_000  # Some days before the year 10000.
_UNFIT = r"\x00-\x1f\ud800-\udfff"
_RESERVED = {"..": "__", ".snapshot": "_snapshot"}
# File systems allow 255 bytes in a name, to which a file adds its number and its in-use marks.
_MAX_FOLDER_BYTES, _MAX_PREFIX_BYTES, _MAX_BYTES, _MAX_DEPTH = 255, 180, 2000, 100
_MAX_WRITTEN_PREFIX_BYTES = 150


class Unplaceable(Enum):
    """Why an event has no place."""

    BAD_TIME = "Its timestamp header is not a number of milliseconds since 1970."
    TOO_LONG = "Its headers make a path that is too long for a file system."


Place = str | Unplaceable


def check_prefix(text: str) -> None:
    check_escapes(text)
    if len(text.encode()) > _MAX_WRITTEN_PREFIX_BYTES or ".." in text.split("/")[:-1]:
        raise ValueError(f"must be at most {_MAX_WRITTEN_PREFIX_BYTES} bytes, and hold no ../.")


def check_escapes(text: str) -> None:
    if re.search(f"[{_UNFIT}]", text):
        raise ValueError("holds a control character. Write \\\\ for a backslash.")
    for escape in _ESCAPE.findall(text):
        if escape not in {*_HOST, *_STRFTIME, *_TIME, "t", "%"} and not escape.endswith("}"):
            raise ValueError(f"has the unknown escape %{escape}. Write %% for a percent sign.")


def split_root(path: str) -> tuple[str, str]:
    """The folder that no escape affects, and the rest."""
    fixed, percent, _ = path.partition("%")
    at = fixed.rfind("/") + 1 if percent else len(path)
    return path[:at], path[at:]


def zone_named(name: str) -> tzinfo:
    if offset := _OFFSET.fullmatch(name):
        delta = timedelta(hours=int(offset[2]), minutes=int(offset[3] or 0))
        return timezone(-delta if offset[1] == "-" else delta)
    try:
        return ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        raise ValueError("must name a time zone, such as UTC, Europe/Paris or GMT+08:00.") from None


def millis_in(stamp: str | None) -> int | None:
    if stamp and len(stamp) < 16 and stamp.isascii() and stamp.isdigit():
        return millis if (millis := int(stamp)) < _LAST_MILLI else None
    return None


class Places:
    """A *place* is a file's path below the root, up to where its number will follow."""

    def __init__(
        self,
        pattern: str,
        zone: tzinfo | None = None,
        rounding: tuple[int, str] = (1, "second"),
        own_clock: bool = False,
        forbidden: str = "",
    ) -> None:
        self._parts = _ESCAPE.split(pattern)
        escapes = set(self._parts[1::2])
        self.headers = [escape[1:-1] for escape in escapes if escape.startswith("{")]
        self._timed = bool(escapes & {*_STRFTIME, *_TIME, "t"})
        self._grain = 1 if "t" in escapes else 1000
        self._zone, self._rounding, self._own_clock = zone, rounding, own_clock
        self._unfit = re.compile(f"[{_UNFIT}{forbidden}]")
        self._expanded = lru_cache(maxsize=16_384)(self._expand)

    def sort(self, events: Events, now_millis: int) -> dict[Place, Events]:
        """Events by place, in order."""
        headers = events.headers if isinstance(events.headers, list) else [events.headers]
        names = [*self.headers, *["timestamp"] * (self._timed and not self._own_clock)]
        columns = [[each.get(name) for each in headers] for name in names]
        keys = list(zip(*columns, strict=True)) or [()]
        places = {key: self._place(key, now_millis) for key in set(keys)}
        if len(distinct := set(places.values())) == 1:
            return {distinct.pop(): events}
        bodies: dict[Place, list[bytes]] = defaultdict(list)
        own: dict[Place, list[Headers]] = defaultdict(list)
        for key, each, body in zip(keys, headers, events.bodies, strict=True):
            bodies[place := places[key]].append(body)
            own[place].append(each)
        return {place: Events(bodies[place], own[place]) for place in bodies}

    def _place(self, key: tuple[str | None, ...], now_millis: int) -> Place:
        count = len(self.headers)
        millis: int | None = now_millis if self._timed else 0
        if len(key) > count and key[count] is not None:
            millis = millis_in(key[count])
        if millis is None:
            return Unplaceable.BAD_TIME
        values = key[:count]
        if count and any(value and len(value) > _MAX_BYTES for value in values):
            return Unplaceable.TOO_LONG
        return self._expanded(values, millis - millis % self._grain)

    def _expand(self, values: tuple[str | None, ...], millis: int) -> Place:
        headers = dict(zip(self.headers, values, strict=True))
        at = self._rounded(millis)
        parts = self._parts.copy()
        for index, escape in list(enumerate(parts))[1::2]:
            if escape in _STRFTIME:
                parts[index] = at.strftime(f"%{escape}")
            elif escape in _TIME:
                parts[index] = str(_TIME[escape](at))
            elif escape in _HOST:
                parts[index] = _HOST[escape]()
            elif escape.startswith("{"):
                parts[index] = headers[escape[1:-1]] or ""
            else:
                parts[index] = str(millis) if escape == "t" else "%"
        # Only the whole text tells: two headers, or a header and a literal, can make `..` together.
        *folders, prefix = self._unfit.sub("_", "".join(parts)).split("/")
        folders = [_RESERVED.get(folder, folder) for folder in folders if folder not in ("", ".")]
        place = "/".join([*folders, prefix])
        fits = (
            len(place.encode()) <= _MAX_BYTES
            and len(folders) <= _MAX_DEPTH
            and len(prefix.encode()) <= _MAX_PREFIX_BYTES
            and all(len(folder.encode()) <= _MAX_FOLDER_BYTES for folder in folders)
        )
        return place if fits else Unplaceable.TOO_LONG

    def _rounded(self, millis: int) -> datetime:
        at = datetime.fromtimestamp(millis // 1000, self._zone)
        step, unit = self._rounding
        if unit == "hour":
            at = at.replace(hour=at.hour - at.hour % step, minute=0, second=0)
        elif unit == "minute":
            at = at.replace(minute=at.minute - at.minute % step, second=0)
        else:
            at = at.replace(second=at.second - at.second % step)
        return at.astimezone(self._zone)
