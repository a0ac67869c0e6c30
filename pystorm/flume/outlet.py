"""Where a source's events go. In an agent that is its channels; elsewhere they become tuples."""

import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from pystorm.flume.events import Events, Headers
from pystorm.topology.components import Spout
from pystorm.topology.errors import PystormError
from pystorm.topology.limits import MAX_TUPLE_BYTES

_ROOM_SECS = 3.0
_TOO_LARGE = f"The event is over the limit of a tuple, {MAX_TUPLE_BYTES >> 20} MiB."

Letters = list[tuple[list[Any], str]]
"""Dead letters: the headers and body of each, and the reason."""


class Refused(Exception):
    """A put has failed, for the reason in the message. The sender should try again."""


class Receipt:
    """Counts the events of a batch that a crash would still lose."""

    def __init__(self, on_safe: Callable[[], None]) -> None:
        self._on_safe = on_safe
        self._lock = threading.Lock()
        self.at_risk = 0

    def add(self, events: int) -> None:
        with self._lock:
            self.at_risk += events
            if self.at_risk:
                return
        self._on_safe()


class Outlet(ABC):
    put_limit = 10_000
    stopping = False
    """The source is to take no more input."""

    def attach(self, spout: Spout) -> None:
        self._spout = spout

    @abstractmethod
    def put(self, events: Events) -> None:
        """All or nothing, from any thread but the spout's."""

    @abstractmethod
    def feed(self, events: Events, receipt: Receipt) -> None:
        """On the spout's thread. They are at risk from now on, and `push` passes them on."""

    def replay(self, letters: Letters, receipt: Receipt) -> None:
        self.feed(events_in(letters), receipt)

    @abstractmethod
    def push(self) -> bool:
        """Pass on what waits. Returns whether more is welcome."""

    @abstractmethod
    def pause(self, paused: bool) -> None:
        """While the topology is inactive, puts are refused."""

    @abstractmethod
    def close(self, last: Events) -> None:
        """The source has stopped, with these events in hand."""


class TupleOutlet(Outlet):
    """An event's tuple id is its batch's receipt, so a put commits when all of it is acked."""

    def __init__(self) -> None:
        self._waiting = deque[tuple[Events, Receipt]]()

    def put(self, events: Events) -> None:
        safe = threading.Event()
        entry = events, Receipt(safe.set)
        self.feed(*entry)
        self._spout.wake()
        while not self.stopping and not safe.wait(_ROOM_SECS):
            with suppress(ValueError):  # It is on its way.
                self._waiting.remove(entry)
                raise Refused(f"The topology had no room for {_ROOM_SECS:g} s.")
        if not safe.is_set():
            raise Refused("The topology is stopping.")

    def feed(self, events: Events, receipt: Receipt) -> None:
        receipt.add(len(events))
        self._waiting.append((events, receipt))

    def push(self) -> bool:
        while True:
            try:
                events, receipt = self._waiting.popleft()
            except IndexError:
                return True
            try:
                fitting = self._fitting(events)
            except PystormError:
                self._waiting.appendleft((events, receipt))
                raise
            columns = list(map(dict, fitting.each_headers())), fitting.bodies
            self._spout.emit_columns(columns, [receipt] * len(fitting))
            receipt.add(len(fitting) - len(events))

    def pause(self, paused: bool) -> None:
        """Nothing is pushed, so puts find no room."""

    def close(self, last: Events) -> None:
        """A spout that has stopped cannot emit."""
        for headers, body in last:
            self._spout.dead_letter([dict(headers), body], "It was read as the topology stopped.")

    def _fitting(self, events: Events) -> Events:
        """The others become dead letters."""
        if all(_fits(headers, max(bodies, key=len)) for headers, bodies in events.runs()):
            return events
        fit = [_fits(*event) for event in events]
        others = events.where([not each for each in fit])
        self._spout.store_dead_letters(letters_of(others, _TOO_LARGE))
        return events.where(fit)


def letters_of(events: Events, reason: str) -> Letters:
    return [([dict(headers), body], reason) for headers, body in events]


def events_in(letters: Letters) -> Events:
    return Events.of((headers, body) for (headers, body), _ in letters)


def _fits(headers: Headers, body: bytes) -> bool:
    """Headers count as the most that they can take once packed."""
    characters = sum(map(len, headers)) + sum(map(len, headers.values()))
    return len(body) + 4 * characters + 16 * len(headers) + 16 <= MAX_TUPLE_BYTES
