"""The base of Flume's sources: spouts with the fields `headers` and `body`."""

from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

from pystorm.flume.events import Events
from pystorm.flume.outlet import Letters, Outlet, Receipt, TupleOutlet
from pystorm.topology.components import Spout
from pystorm.topology.context import Context
from pystorm.topology.errors import InvalidTopology

_MOST_UNSETTLED = 100_000


class Source(Spout):
    """A source that can wait defines `read`, and one that has clients to answer calls `put`.

    The hooks all run on the task's thread, in the order `open`, `read` and `settled`, `stop`,
    `settled`, `close`.
    """

    outputs = ["headers", "body"]
    finite = False
    idle_secs = 0.25
    """After `read` has found nothing, rests grow to this. `wake` ends one."""
    rereads = False
    """It has positions, so a crash loses nothing of what it has put in a memory channel."""
    outlet: Outlet | None = None
    """An agent sets this on the template."""

    def open(self) -> None:
        """Listen, or start reading. Raising here stops the start."""

    def read(self) -> tuple[Events, Any] | None:
        """The next events, any number of them, and the position after them; or None for now.

        They are never refused: a full channel only delays the next call.
        """
        return None

    def settled(self, position: Any) -> None:
        """No crash can lose the events up to here. Called in order, for each position but None."""

    def stop(self) -> Events | None:
        """Take no more input. Return what has been read and could not be read again."""
        return None

    def close(self) -> None:
        """Store the last settled position, and let go of everything."""

    def put(self, events: Events) -> None:
        """From any thread but the task's. Returns once all are committed, or raises `Refused`."""
        self._outlet.put(events)

    @property
    def put_limit(self) -> int:
        """A larger `put` may be refused."""
        return self._outlet.put_limit

    def check_for_topology(self, context: Context) -> None:
        if context.task_count > 1 and not self.partitioned:
            raise InvalidTopology(
                f"Spout {context['componentid']!r} runs as one task, as several would each read "
                "the same input. Leave out its parallelism."
            )

    def initialize(self, conf: Mapping[str, Any], context: Context) -> None:
        self._outlet = self.outlet or TupleOutlet()
        self._unsettled = deque[tuple[Any, Receipt]]()
        self.longest_rest_secs = self.idle_secs
        self._stopped = False
        self._outlet.attach(self)
        self.open()

    def next_tuple(self) -> None:
        self._settle()
        if self._outlet.stopping:
            self._stop()
        elif self._outlet.push() and len(self._unsettled) < _MOST_UNSETTLED:
            self._read()

    def replay_stored(self, records: Letters, done: Callable[[], None]) -> None:
        self._outlet.replay(records, Receipt(done))
        self.wake()

    def ack(self, tup_id: Receipt) -> None:
        tup_id.add(-1)

    def activate(self) -> None:
        self._outlet.pause(False)

    def deactivate(self) -> None:
        self._outlet.pause(True)

    def cleanup(self) -> None:
        try:
            self._stop()
            self._settle()
        finally:
            self.close()

    def _read(self) -> None:
        if found := self.read():
            events, position = found
            receipt = Receipt(self.wake)
            self._outlet.feed(events, receipt)
            if position is not None:
                self._unsettled.append((position, receipt))
            if self._outlet.push():
                self.wake()

    def _settle(self) -> None:
        while self._unsettled and not self._unsettled[0][1].at_risk:
            self.settled(self._unsettled.popleft()[0])

    def _stop(self) -> None:
        if not self._stopped:
            self._stopped, last = True, None
            self._outlet.stopping = True
            try:
                last = self.stop()
            finally:
                self._outlet.close(last or Events([]))
