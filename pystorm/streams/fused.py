"""One bolt for a run of stateless steps. It passes whole lists from step to step."""

from collections.abc import Mapping, Sequence
from typing import Any

from pystorm.streams.copies import Copies
from pystorm.streams.items import item_of, items_of
from pystorm.streams.outlets import Outlet
from pystorm.streams.steps import Flow, Setback, Step
from pystorm.topology.components import Bolt
from pystorm.topology.context import Context
from pystorm.topology.errors import EmitError, Halt
from pystorm.topology.retry import Reject


class FusedBolt(Bolt):
    keeps_timestamps = True
    # What the steps make of this many still fits the processor's cache.
    batch_size = 1024

    def __init__(self, steps: Sequence[Step], outlet: Outlet) -> None:
        self.steps, self.outlet = list(steps), outlet
        self.outputs = outlet.outputs

    def initialize(self, conf: Mapping[str, Any], context: Context) -> None:
        self._checkpointed, self._timed = context.checkpointed, context.is_timed

    def process_columns(self, columns: Any) -> None:
        self._run(0, items_of(columns), lambda row: item_of(self.as_arrived(row)))

    def process_set_aside(self, values: Sequence[Any]) -> None:
        labels = [step.label for step in (*self.steps, self.outlet.step)]
        if values[0] not in labels:
            raise Reject(f"There is no step {values[0]!r} any more. These are: {labels}.")
        self._run(labels.index(values[0]), [values[1]], lambda row: self.as_arrived(row)[1])

    def _run(self, first: int, items: list[Any], copies: Copies) -> None:
        times = self.timestamps() if self._timed else None
        flow = Flow(items, times, self._can_wait, copies if self._checkpointed else None)
        for step in self.steps[first:]:
            step.apply(flow)
        if flow.items:
            flow.begin(self.outlet.may_write)
            self.outlet.take(self, flow)
        self._set_aside_all(flow.setbacks)

    def _set_aside_all(self, setbacks: list[Setback]) -> None:
        for step, item, time, error in setbacks:
            try:
                self.set_aside([step.label, item], error, time)
            except EmitError:
                self.dead_letter([step.label, repr(item)], f"{error!r} {error.__notes__[-1]}")
        setbacks.clear()  # For the reason that `Flow.drop` gives.

    def _can_wait(self, error: Exception) -> bool:
        return self._checkpointed and not (self.retry.is_outage(error) or isinstance(error, Halt))


class CombiningBolt(FusedBolt):
    """Its outlet folds items by key, and has to let go of the results from time to time."""

    def emit_gathered(self) -> None:
        self.outlet.emit_gathered(self)

    def on_watermark(self, at: float) -> None:
        if at >= self.outlet.due_at:
            self.outlet.emit_gathered(self)
