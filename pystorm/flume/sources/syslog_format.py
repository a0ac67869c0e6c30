"""Takes the headers off syslog messages, of RFC 3164 or RFC 5424. No I/O."""

import re
import time
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from datetime import datetime
from functools import cache

from pystorm.flume.events import Events, Headers

FIELDS = "priority", "version", "timestamp", "hostname"
_MONTHS = b"JanFebMarAprMayJunJulAugSepOctNovDec"
_HEAD = re.compile(
    rb"(?:<(\d{1,3})>(?:(\d)?\s?"
    rb"((\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d)(?:\.(\d{1,3})\d{0,6})?([+-]\d\d:\d\d|Z|)"
    rb"|[A-Z][a-z][a-z]  ?\d\d? \d\d:\d\d:\d\d|-)"
    rb"\s([\w:][\w.@:-]{0,254}(?<!:)|-)\s)?)?"
)
_INVALID = {"Facility": "0", "Severity": "0", "flume.syslog.status": "Invalid"}
_MOST_AHEAD_SECS = 31 * 86_400


class SyslogParser:
    """A message that has no time and host stays whole, as does each if `keep` has every field."""

    def __init__(self, keep: Collection[str] = (), clock: Callable[[], float] = time.time) -> None:
        self._keep = set(keep)
        self._clock = clock

    def parse(self, messages: Iterable[bytes]) -> Events:
        """Messages with the same head share one dictionary."""
        bodies: list[bytes] = []
        headers: list[Headers] = []
        heads: dict[bytes, tuple[dict[str, str], bytes]] = {}
        seconds: dict[bytes, int | None] = {b"-": None}
        for found in map(_HEAD.match, messages):
            assert found
            if not (known := heads.get(head := found[0])):
                known = heads[head] = self._read(found, seconds)
            headers.append(known[0])
            bodies.append(known[1] + found.string[len(head) :])
        return Events(bodies, headers)

    def _read(
        self, found: re.Match[bytes], seconds: dict[bytes, int | None]
    ) -> tuple[dict[str, str], bytes]:
        """The headers, and what the body keeps of the head."""
        priority, version, stamp, whole, fraction, zone, host = found.groups()
        if priority is None:
            return _INVALID, b""
        headers = _priority_headers(priority).copy()
        if stamp is None:
            return headers, found[0]
        if version:
            headers["version"] = version.decode()
        if (second := whole + zone if whole else stamp) not in seconds:
            seconds[second] = self._epoch_secs(second)
        if (secs := seconds[second]) is not None:
            millis = int(fraction.ljust(3, b"0")) if fraction else 0
            headers["timestamp"] = str(secs * 1000 + millis)
        if host != b"-":
            headers["host"] = host.decode()
        if not self._keep:
            return headers, b""
        if len(self._keep) == len(FIELDS):
            return headers, found[0]
        parts = b"<%b>" % priority, version + b" " if version else b"", stamp + b" ", host + b" "
        return headers, b"".join(p for f, p in zip(FIELDS, parts, strict=True) if f in self._keep)

    def _epoch_secs(self, stamp: bytes) -> int | None:
        """None for a date that does not exist. A time with no zone is local."""
        if stamp[:1].isdigit():
            with suppress(ValueError, OverflowError):
                return int(datetime.fromisoformat(stamp.decode()).timestamp())
            return None
        month = _MONTHS.find(stamp[:3]) // 3 + 1
        day, hour, minute, second = map(int, stamp[3:].replace(b":", b" ").split())
        now = self._clock()
        # RFC 3164 has no year. It is the latest that does not put the message far in the future.
        for year in range(time.gmtime(now).tm_year + 1, time.gmtime(now).tm_year - 2, -1):
            with suppress(ValueError):
                at_secs = datetime(year, month, day, hour, minute, second).timestamp()
                if at_secs <= now + _MOST_AHEAD_SECS:
                    return int(at_secs)
        return None


@cache
def _priority_headers(priority: bytes) -> dict[str, str]:
    facility, severity = divmod(int(priority), 8)
    return {"Facility": str(facility), "Severity": str(severity), "priority": priority.decode()}
