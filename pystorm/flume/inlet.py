"""How a sink of an agent takes batches from its channel, on its own thread."""

import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Self

from pystorm.flume.channels.channel import Channel, Taken
from pystorm.flume.events import Events
from pystorm.flume.groups import Processor, Turns
from pystorm.flume.outlet import Letters
from pystorm.flume.trouble import Trouble
from pystorm.topology.errors import PystormError

if TYPE_CHECKING:
    from pystorm.flume.sink import Sink

_RETRY_TICK_SECS = 1.0


class Group:
    """Sinks that take turns, each with its channel. A sink in no group is a group of one."""

    def __init__(self, processor: Processor, channels: Mapping[str, Channel]) -> None:
        self.turns = Turns(processor, list(channels))
        self.lock = threading.Lock()
        self.inlets = {name: Inlet(name, channel, self) for name, channel in channels.items()}

    def whose_turn(self, now: float) -> "Inlet | None":
        with self.lock:
            name = self.turns.whose(now, lambda name: self.inlets[name].has_events)
        return self.inlets[name] if name else None


class Inlet:
    def __init__(self, name: str, channel: Channel, group: Group) -> None:
        self.name, self.channel, self._group = name, channel, group
        self.delivering = False
        self._stopping = threading.Event()
        self.closed = threading.Event()
        self.closed.set()
        self._sink: Sink | None = None
        self._ahead: Taken | None = None
        channel.on_events.append(self._wake)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def attach(self, sink: "Sink") -> None:
        self._sink = sink
        self._most = min(sink.batch_size, self.channel.transaction_capacity)
        self.closed.clear()
        self._trouble = Trouble(sink, f"Sink {self.name!r}", "Its events stay in the channel.")
        self._tick_trouble = Trouble(sink, f"Sink {self.name!r}", "It goes on trying.")

    @property
    def has_events(self) -> bool:
        return self._ahead is not None or self.channel.has_events

    def take_ahead(self) -> Events | None:
        """Once in a `deliver`: the batch that follows if this one succeeds, if a full one waits."""
        if len(self._group.inlets) == 1 and self.channel.size >= 2 * self._most:
            # It must not fail the batch in flight. The next take meets the same error.
            with suppress(OSError, PystormError):
                self._ahead = self.channel.take(self._most)
        return self._ahead.events if self._ahead else None

    def stop(self) -> None:
        """Have the sink closed, after the batch in hand."""
        self._stopping.set()
        self._wake()

    def serve(self) -> float | None:
        """Returns when to come again, unless woken."""
        if not (sink := self._sink):
            return None
        if self._stopping.is_set():
            self.close()
            return None
        try:
            secs = sink.tick()
            self._tick_trouble.over()
        except Exception as error:
            self._tick_trouble.met(error)
            secs = _RETRY_TICK_SECS
        now = time.monotonic()
        turn = self._group.whose_turn(now)
        if turn is self:
            self._transact(sink)
            return 0
        if turn:
            turn._wake()
        elif (rest_secs := self._group.turns.resume_at - now) > 0:
            return rest_secs if secs is None else min(secs, rest_secs)
        return secs

    def close(self) -> None:
        sink, self._sink = self._sink, None
        self._give_back()
        try:
            if sink:
                sink.close()
        finally:
            self.closed.set()

    def _wake(self) -> None:
        if sink := self._sink:
            sink.wake()

    def _give_back(self) -> None:
        ahead, self._ahead = self._ahead, None
        if ahead:
            self.channel.rollback(ahead)

    def _transact(self, sink: "Sink") -> None:
        channel, group = self.channel, self._group
        taken, self._ahead = self._ahead or channel.take(self._most), None
        if not taken:
            with group.lock:
                group.turns.passed()
            return
        count, began, self.delivering = len(taken.events), time.monotonic(), True
        try:
            self._keep(sink, sink.transact(taken.events))
        except Exception as error:
            channel.rollback(taken)
            self._give_back()
            with group.lock:
                group.turns.failed(time.monotonic())
            self._trouble.met(error)
            sink.report_counts(channel.name, failed=count)
        else:
            channel.commit(taken)
            with group.lock:
                group.turns.succeeded()
            self._trouble.over()
            secs = time.monotonic() - began
            sink.report_counts(channel.name, secs=secs, executed=count, acked=count)
        finally:
            self.delivering = False

    def _keep(self, sink: "Sink", letters: Letters) -> None:
        """The rest of their batch is delivered, and each rollback would deliver it once more."""
        while True:
            try:
                return sink.store_dead_letters(letters)
            except PystormError as error:
                self._trouble.met(error)
                if self._stopping.wait(_RETRY_TICK_SECS):
                    raise
