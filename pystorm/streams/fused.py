"""One bolt for a run of stateless steps. It passes whole lists from step to step."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import groupby, takewhile
from operator import attrgetter, is_not
from typing import Any

from pystorm.streams.descent import make_again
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
        self._run(self.steps, items_of(columns), lambda row: item_of(self.as_arrived(row)))

    def process_set_aside(self, values: Sequence[Any]) -> None:
        labels = [step.label for step in (*self.steps, self.outlet.step)]
        if values[0] not in labels:
            raise Reject(f"There is no step {values[0]!r} any more. These are: {labels}.")
        steps = self.steps[labels.index(values[0]) :]
        self._run(steps, [values[1]], lambda row: self.as_arrived(row)[1])

    def _run(self, steps: list[Step], items: list[Any], input_of: Callable[[int], Any]) -> None:
        flow = Flow(items, self.timestamps() if self._timed else None, self._can_wait)
        for step in steps:
            step.apply(flow)
        if flow.items:
            self.outlet.take(self, flow)
        for step, setbacks in groupby(flow.setbacks, attrgetter("step")):
            earlier = list(takewhile(partial(is_not, step), steps))
            self._set_aside_all(list(setbacks), earlier, input_of)

    def _set_aside_all(
        self, setbacks: list[Setback], earlier: list[Step], input_of: Callable[[int], Any]
    ) -> None:
        paths = [each.path for each in setbacks if each.path]
        fresh = make_again(paths, input_of, map(attrgetter("kind", "function"), earlier))
        for step, left, time, error, path in setbacks:
            item = fresh.get(path, left) if path else left
            try:
                self.set_aside([step.label, item], error, time)
            except EmitError:
                self.dead_letter([step.label, repr(item)], f"{error!r} {error.__notes__[-1]}")

    def _can_wait(self, error: Exception) -> bool:
        return self._checkpointed and not (self.retry.is_outage(error) or isinstance(error, Halt))


class CombiningBolt(FusedBolt):
    """Its outlet folds items by key, and has to let go of the results from time to time."""

    def emit_gathered(self) -> None:
        self.outlet.emit_gathered(self)

    def on_watermark(self, at: float) -> None:
        if at >= self.outlet.due_at:
            self.outlet.emit_gathered(self)
