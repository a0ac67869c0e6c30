"""Notices what ZeroMQ loses silently: messages on a broken connection, and a peer's memory."""

from enum import Enum, auto

from pystorm.engine.frames import Envelope


class Arrival(Enum):
    IN_ORDER = auto()
    STALE = auto()
    """From a worker that has since been replaced. Drop it."""
    AFTER_LOSS = auto()
    """Tell every worker, and do so before acting on this envelope: the one before may have held
    a failure without which this one's acks are false."""


class LinkWatch:
    """Checks the numbering of the envelopes that reach one worker."""

    def __init__(self) -> None:
        self._last: dict[int, tuple[int, int]] = {}

    def check(self, envelope: Envelope) -> Arrival:
        generation, number = self._last.get(envelope.sender, (envelope.generation, 0))
        if envelope.generation < generation:
            return Arrival.STALE
        self._last[envelope.sender] = envelope.generation, envelope.number
        in_order = envelope.generation == generation and envelope.number == number + 1
        return Arrival.IN_ORDER if in_order else Arrival.AFTER_LOSS
