"""The base of Flume's sinks: bolts that take the fields `headers` and `body`."""

from collections.abc import Callable, Mapping
from itertools import chain
from time import monotonic
from typing import TYPE_CHECKING, Any

from pystorm.flume.events import Events, Headers
from pystorm.flume.outlet import Letters, Receipt, events_in, letters_of
from pystorm.topology.components import Bolt
from pystorm.topology.context import Context
from pystorm.topology.errors import InvalidTopology
from pystorm.topology.retry import Retry

if TYPE_CHECKING:
    from pystorm.flume.inlet import Inlet

_LONGEST_TICK_SECS = 0.5
_STREAK_SECS = 0.005
"""Batches follow each other for so long with no step of the engine between them."""


class Sink(Bolt):
    """The hooks all run on one thread. An input with no `headers` field has none."""

    batch_size: int = 100
    retry = Retry(forever_on=(Exception,))
    inlet: "Inlet | None" = None
    """An agent sets this on the template."""

    def open(self) -> None:
        """Raising here stops the start, so whatever may be down is left to `deliver`."""

    def deliver(self, events: Events) -> None:
        """One transaction. Return once all are safe, which commits; raise to roll back.

        After a rollback they come again, perhaps in another batch or to another sink.
        """
        raise NotImplementedError

    def tick(self) -> float | None:
        """Called between batches, and after the seconds that it last returned."""
        return None

    def close(self) -> None:
        """Publish what is open, and let go of everything."""

    def reject(self, headers: Headers, body: bytes, reason: str) -> None:
        """In `deliver`: keep an event that can never be delivered as a dead letter."""
        self.reject_all(Events([body], headers), reason)

    def reject_all(self, events: Events, reason: str) -> None:
        self._rejected += letters_of(events, reason)

    def transact(self, events: Events) -> Letters:
        """Deliver. Returns the dead letters, so that a batch that rolls back leaves none."""
        self._rejected: Letters = []
        self.deliver(events)
        return self._rejected

    def check_for_topology(self, context: Context) -> None:
        for source, streams in context["source->stream->fields"].items():
            for fields in streams.values():
                if "body" not in fields:
                    raise InvalidTopology(
                        f"Bolt {context['componentid']!r} needs a field 'body', but {source!r} "
                        f"emits {fields}."
                    )

    def initialize(self, conf: Mapping[str, Any], context: Context) -> None:
        self.open()
        if self.inlet:
            self.inlet.attach(self)

    def process_columns(self, columns: Any) -> None:
        events = []
        given = getattr(columns, "headers", None) or [{}] * len(columns.body)
        for headers, body in zip(given, columns.body, strict=True):
            # Whatever `deliver` raises is retried for ever, so it must get only what is an event.
            try:
                events.append(_event(headers or {}, body))
            except ValueError as error:
                self.dead_letter([headers, body], str(error))
        for values, reason in self.transact(Events.of(events)) if events else ():
            self.dead_letter(values, reason)

    def replay_stored(self, records: Letters, done: Callable[[], None]) -> None:
        assert self.inlet, "They are an agent's."
        self.inlet.channel.carry(events_in(records), Receipt(done))

    def attend(self, input_ended: bool) -> float | None:
        serve, until = self.inlet.serve if self.inlet else self.tick, monotonic() + _STREAK_SECS
        while (secs := serve()) == 0 and monotonic() < until:
            pass
        return _LONGEST_TICK_SECS if secs is None else min(secs, _LONGEST_TICK_SECS)

    def cleanup(self) -> None:
        (self.inlet or self).close()


def _event(headers: Any, body: Any) -> tuple[Headers, bytes]:
    if type(body) not in (bytes, str):
        raise ValueError(f"An event's body is bytes or text, not {type(body).__name__}.")
    if type(headers) is not dict or any(type(each) is not str for each in chain(*headers.items())):
        raise ValueError("An event's headers are a dict of strings.")
    return headers, body if type(body) is bytes else body.encode(errors="surrogateescape")
