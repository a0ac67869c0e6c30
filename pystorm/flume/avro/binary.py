"""Avro's binary encoding of events, and of the few other values that a call has.

A general library builds a dictionary for each event and another for its headers, and believes any
count. Here an event whose headers are those of the last costs one slice.
"""

from collections.abc import Iterator
from functools import lru_cache
from itertools import chain, repeat

from pystorm.flume.avro.frames import Hold, ProtocolError
from pystorm.flume.events import Events, Headers

_EVENT_BYTES, _HEADER_BYTES = 60, 250
"""What each takes in memory, beyond its text."""
_HEADERS_BETWEEN_HOLDS = 4096


@lru_cache(maxsize=1 << 14)
def long(number: int) -> bytes:
    """Of a number that is not negative."""
    rest, digits = number << 1, bytearray()
    while rest > 127:
        digits.append(rest & 127 | 128)
        rest >>= 7
    return bytes([*digits, rest])


def sized(data: bytes) -> bytes:
    return long(len(data)) + data


def string(text: str) -> bytes:
    return sized(text.encode(errors="surrogateescape"))


def event_array(events: Events, after: bytes = b"") -> bytes:
    if not events:
        return after + b"\0"
    if isinstance(events.headers, list):
        maps = list(_maps(events.headers))
    else:
        maps = [_map(events.headers)] * len(events)
    parts = [b"\0"] * (3 * len(events) + 2)
    parts[0] = after + long(len(events))
    parts[1:-1:3], parts[3:-1:3] = maps, events.bodies
    parts[2:-1:3] = map(long, map(len, events.bodies))
    return b"".join(parts)


def _maps(each: list[Headers]) -> Iterator[bytes]:
    last, encoded = None, b""
    for headers in each:
        if headers is not last:
            last, encoded = headers, _map(headers)
        yield encoded


def _map(headers: Headers) -> bytes:
    if not headers:
        return b"\0"
    return b"".join([long(len(headers)), *map(string, chain(*headers.items())), b"\0"])


class Reader:
    """Reads one payload from its start. Past its end, any method may raise `IndexError`."""

    def __init__(self, data: bytes, hold: Hold) -> None:
        self._data = data
        self._at = 0
        self._hold = hold
        self._held = 2 * len(data)
        self._headers = 0

    @property
    def at_end(self) -> bool:
        return self._at == len(self._data)

    def long(self) -> int:
        number = 0
        for shift in range(0, 70, 7):
            byte = self._data[self._at]
            self._at += 1
            number |= (byte & 127) << shift
            if byte < 128:
                return number >> 1 ^ -(number & 1)
        raise ProtocolError("A number has more than ten bytes.")

    def fixed(self, size: int) -> bytes:
        if not 0 <= size <= len(self._data) - self._at:
            raise IndexError
        self._at += size
        return self._data[self._at - size : self._at]

    def sized(self) -> bytes:
        return self.fixed(self.long())

    def string(self) -> str:
        data, start = self._data, self._at + 1
        if (size := data[start - 1]) & 129:
            return self.sized().decode(errors="surrogateescape")
        end = self._at = start + (size >> 1)
        return data[start:end].decode("utf-8", "surrogateescape")

    def is_present(self) -> bool:
        """For a union of null and something else."""
        if (index := self.long()) not in (0, 1):
            raise ProtocolError(f"A union of two types has the index {index}.")
        return bool(index)

    def map(self) -> dict[str, str]:
        entries, string = {}, self.string
        while count := self._count():
            for _ in range(count):
                key = string()
                entries[key] = string()
                self._headers += 1
                if not self._headers % _HEADERS_BETWEEN_HOLDS:
                    self._spend(_HEADERS_BETWEEN_HOLDS * _HEADER_BYTES)
        return entries

    def event(self) -> Events:
        headers = self.map()
        return Events([self.sized()], headers)

    def event_array(self) -> Events:
        bodies: list[bytes] = []
        runs: list[tuple[int, Headers]] = []
        while count := self._count():
            self._spend(count * _EVENT_BYTES)
            self._events(count, bodies, runs)
        if len(runs) <= 1:
            return Events(bodies, runs[0][1] if runs else {})
        if len(runs) == len(bodies):
            return Events(bodies, [headers for _, headers in runs])
        each: list[Headers] = []
        for (_, headers), (end, _) in zip(runs, [*runs[1:], (len(bodies), {})], strict=True):
            each += repeat(headers, end - len(each))
        return Events(bodies, each)

    def _events(self, count: int, bodies: list[bytes], runs: list[tuple[int, Headers]]) -> None:
        """`runs` gets the index of each event whose headers are not the last one's, and those."""
        data, at, add = self._data, self._at, bodies.append
        known, skip = None, 0
        for _ in repeat(None, count):
            if (not data[at]) if skip == 1 else data[at : at + skip] == known:
                at += skip
            else:
                self._at = at
                runs.append((len(bodies), self.map()))
                known, skip, at = data[at : self._at], self._at - at, self._at
            # The last bit of a length's first byte is its sign.
            if not (low := data[at]) & 129:
                start = at + 1
                at = start + (low >> 1)
            elif not low & 1 and (high := data[at + 1]) < 128:
                start = at + 2
                at = start + (low - 128 >> 1) + (high << 6)
            else:
                self._at = at
                add(self.sized())
                at = self._at
                continue
            add(data[start:at])
        self._at = at

    def _count(self) -> int:
        """Of the next block of an array or a map. A negative one is followed by its size."""
        if (count := self.long()) < 0:
            self.long()
        if abs(count) > len(self._data) - self._at:
            raise IndexError
        return abs(count)

    def _spend(self, size: int) -> None:
        self._held += size
        self._hold(self._held)
