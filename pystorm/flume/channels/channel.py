"""What both channels do: bounded, all-or-nothing puts, and takes that commit or roll back."""

import threading
from collections import Counter, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple, Self

from pystorm.flume.events import Events
from pystorm.flume.keys import BadArgument
from pystorm.flume.outlet import Receipt, Refused


class Piece(NamedTuple):
    """Events `start` to `end` of one put. `base` plus an index is an event's place in the queue."""

    base: int
    start: int
    end: int
    whole: Events
    receipt: Receipt | None = None
    stored: bool = False

    @property
    def events(self) -> Events:
        whole = self.whole
        return whole if self.end - self.start == len(whole) else whole[self.start : self.end]


@dataclass(eq=False)
class Taken:
    pieces: list[Piece]
    events: Events


@dataclass(eq=False)
class _Put:
    events: Events
    receipt: Receipt | None
    has_room: bool = False
    queued: bool = False


class Full(Refused):
    """Only a sink's commit makes room."""


class Channel:
    """Any thread may call. Events take up room from their put until a sink commits them."""

    transaction_capacity: int
    """In a subclass, the default."""
    in_memory = False

    def __init__(self, capacity: int, transaction_capacity: int | None, keep_alive: float) -> None:
        if transaction_capacity is not None and transaction_capacity > capacity:
            raise BadArgument(
                "transaction_capacity",
                f"must be at most capacity ({capacity}). Lower it, or raise capacity.",
            )
        self.capacity = capacity
        self.transaction_capacity = min(transaction_capacity or self.transaction_capacity, capacity)
        self.keep_alive = keep_alive
        self.name = ""
        self.size = 0
        self._received = Counter[str]()
        self._delivered = 0
        self.on_events: list[Callable[[], None]] = []
        self.on_room: list[Callable[[], None]] = []
        self._changed = threading.Condition(threading.Lock())
        self._ready = deque[Piece]()
        self._taken: list[Taken] = []
        self._puts: list[_Put] = []
        self._place = 0
        self._overfills = self._closed = False

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def open(self, agent: str, name: str) -> None:
        self.name = name

    def put(
        self, events: Events, wait_secs: float, receipt: Receipt | None = None, source: str = ""
    ) -> None:
        """Raises `Refused`. The `receipt` counts the events while a crash would lose them."""
        put = _Put(events, receipt)
        with self._changed:
            self._puts.append(put)
            self._changed.wait_for(lambda: self._admit(put), wait_secs)
            self._puts.remove(put)
        if not put.has_room:
            raise Full(f"Channel {self.name!r} is full. Its sinks are slow or failing.")
        try:
            if not put.queued:
                self._store(events, receipt)
        except BaseException:
            with self._changed:
                self._occupy(events, -1)
            raise
        with self._changed:
            self._received[source] += len(events)
        _tell(self.on_events)

    def carry(self, events: Events, receipt: Receipt | None) -> None:
        """Queue them in memory, whatever the room."""
        with self._changed:
            self._occupy(events, 1)
        Channel._store(self, events, receipt)
        _tell(self.on_events)

    def overfill(self) -> None:
        """The sources are stopping, and what they have in hand must not wait for room."""
        with self._changed:
            self._overfills = True
            self._changed.notify_all()

    @property
    def has_events(self) -> bool:
        """Whether a take is worth trying."""
        with self._changed:
            self._load(1)
            return bool(self._ready)

    def take(self, most: int) -> Taken | None:
        pieces: list[Piece] = []
        with self._changed:
            ready = self._ready
            self._load(most)
            while most and ready and not self._closed:
                piece = ready.popleft()
                if piece.end - piece.start > most:
                    ready.appendleft(piece._replace(start=piece.start + most))
                    piece = piece._replace(end=piece.start + most)
                pieces.append(piece)
                most -= piece.end - piece.start
            if not pieces:
                return None
            taken = Taken(pieces, Events.joined([piece.events for piece in pieces]))
            self._taken.append(taken)
        return taken

    def commit(self, taken: Taken) -> None:
        with self._changed:
            if self._closed:
                return
            self._taken.remove(taken)
            self._occupy(taken.events, -1)
            self._delivered += len(taken.events)
            self._forget(taken.pieces)
            # The sink can then go straight on, and need not sleep until a waiting thread has run.
            for put in self._puts:
                self._admit(put)
            self._changed.notify_all()
        release(taken.pieces)
        _tell(self.on_room)

    def rollback(self, taken: Taken) -> None:
        with self._changed:
            self._taken.remove(taken)
            # Another sink may have rolled back earlier events meanwhile.
            pieces, ready = taken.pieces[:], self._ready
            while ready and _place(ready[0]) < _place(taken.pieces[-1]):
                pieces.append(ready.popleft())
            ready.extendleft(sorted(pieces, key=_place, reverse=True))
        _tell(self.on_events)

    def at_risk(self) -> list[Piece]:
        """What is undelivered and only in memory, in order."""
        with self._changed:
            taken = (piece for each in self._taken for piece in each.pieces)
            return sorted((each for each in (*taken, *self._ready) if not each.stored), key=_place)

    def counts(self) -> tuple[Counter[str], int]:
        """The events that each source has put, and those that sinks have committed."""
        with self._changed:
            return self._received.copy(), self._delivered

    def close(self) -> None:
        """A commit that comes later does not count."""
        with self._changed:
            self._closed = self._overfills = True
            self._changed.notify_all()

    def _admit(self, put: _Put) -> bool:
        if not put.has_room and (self._overfills or self._fits(put.events)):
            self._occupy(put.events, 1)
            put.has_room, put.queued = True, self.in_memory and not self._closed
            if put.queued:
                self._queue(put.events, put.receipt)
        return put.has_room

    def _fits(self, events: Events) -> bool:
        return self.size + len(events) <= self.capacity

    def _occupy(self, events: Events, sign: int) -> None:
        self.size += sign * len(events)

    def _store(self, events: Events, receipt: Receipt | None) -> None:
        """Not under the lock."""
        with self._changed:
            if self._closed:
                raise Refused("The agent is stopping.")
            self._queue(events, receipt)

    def _queue(self, events: Events, receipt: Receipt | None) -> None:
        if receipt:
            receipt.add(len(events))
        self._ready.append(Piece(self._place, 0, len(events), events, receipt))
        self._place += len(events)

    def _load(self, most: int) -> None:
        """Have so many events ready, if there are."""

    def _forget(self, pieces: list[Piece]) -> None:
        """They are delivered."""


def release(pieces: Iterable[Piece]) -> None:
    """Tell their sources that they are safe."""
    for piece in pieces:
        if piece.receipt:
            piece.receipt.add(piece.start - piece.end)


def _place(piece: Piece) -> int:
    return piece.base + piece.start


def _tell(listeners: list[Callable[[], None]]) -> None:
    for listener in listeners:
        listener()
