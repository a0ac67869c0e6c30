"""The base of Flume's sinks: bolts that take the fields `headers` and `body`."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from pystorm.flume.events import Events, Headers
from pystorm.topology.components import Bolt
from pystorm.topology.context import Context
from pystorm.topology.errors import InvalidTopology
from pystorm.topology.retry import Retry

if TYPE_CHECKING:
    from pystorm.flume.inlet import Inlet

_LONGEST_TICK_SECS = 0.5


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
        self._rejected.append(([dict(headers), body], reason))

    def transact(self, events: Events) -> list[tuple[list[Any], str]]:
        """Deliver. Returns the dead letters, so that a batch that rolls back leaves none."""
        self._rejected: list[tuple[list[Any], str]] = []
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
        bodies: list[bytes] = []
        headers: list[Headers] = []
        given = getattr(columns, "headers", None) or [{}] * len(columns.body)
        for own, body in zip(given, columns.body, strict=True):
            # Whatever `deliver` raises is retried for ever, so it must get only what is an event.
            if _is_event(own := own or {}, body):
                headers.append(own)
                bodies.append(body.encode(errors="surrogateescape") if type(body) is str else body)
            else:
                reason = "An event is a dict of strings, and a body of bytes or text."
                self.dead_letter([own, body], reason)
        for values, reason in self.transact(Events(bodies, headers)) if bodies else ():
            self.dead_letter(values, reason)

    def attend(self, input_ended: bool) -> float | None:
        secs = self.inlet.serve() if self.inlet else self.tick()
        return _LONGEST_TICK_SECS if secs is None else min(secs, _LONGEST_TICK_SECS)

    def cleanup(self) -> None:
        (self.inlet or self).close()


def _is_event(headers: Any, body: Any) -> bool:
    return (
        type(body) in (bytes, str)
        and isinstance(headers, dict)
        and all(type(key) is type(value) is str for key, value in headers.items())
    )
