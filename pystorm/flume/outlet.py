"""Where a source's events go. In an agent that is its channels; elsewhere they become tuples."""

import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from pystorm.flume.events import Events
from pystorm.topology.components import Spout

_ROOM_SECS = 3.0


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
            columns = list(map(dict, events.each_headers())), events.bodies
            self._spout.emit_columns(columns, [receipt] * len(events))

    def pause(self, paused: bool) -> None:
        """Nothing is pushed, so puts find no room."""

    def close(self, last: Events) -> None:
        """A spout that has stopped cannot emit."""
        for headers, body in last:
            self._spout.dead_letter([dict(headers), body], "It was read as the topology stopped.")
