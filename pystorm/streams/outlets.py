"""What a fused bolt does with the items that have come through its steps."""

import reprlib
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from itertools import repeat
from math import inf
from typing import Any

from pystorm.streams.aggregations import Aggregation
from pystorm.streams.items import PAIR, VALUE, Fields, take_fields
from pystorm.streams.steps import Flow, Step
from pystorm.streams.writes import may_write
from pystorm.topology.components import Bolt, Stream
from pystorm.topology.errors import EmitError
from pystorm.topology.retry import Reject
from pystorm.windows.kinds import Sliding

CELLS: Fields = ("key", "first", "last", "partial")
PARTIALS: Fields = ("key", "partial")
_MOST_GATHERED = 100_000


class Outlet:
    """Emits nothing."""

    outputs: Sequence[str | Stream] = ()
    due_at = inf
    """The watermark at which what it has gathered must leave."""

    def __init__(self, step: Step) -> None:
        self.step = step

    @cached_property
    def may_write(self) -> bool:
        return self.step.may_write

    def take(self, bolt: Bolt, flow: Flow) -> None:
        pass

    def emit_gathered(self, bolt: Bolt) -> None:
        pass


class AsFields(Outlet):
    """Items that are known to have these fields, or that are to be taken apart into them."""

    def __init__(self, step: Step, fields: Fields, known: bool = True) -> None:
        super().__init__(step)
        self.outputs = self._fields = fields
        self._known = known

    def take(self, bolt: Bolt, flow: Flow) -> None:
        if self._known:
            _emit(bolt, flow.items, self._fields, flow.times)
        else:
            rows = flow.each(self.step, partial(take_fields, self._fields))
            bolt.emit_columns(zip(*rows, strict=True), timestamps=flow.times)


class Branches(Outlet):
    """The step's function gives the number of an item's branch, or None."""

    def __init__(self, step: Step, count: int, fields: Fields) -> None:
        super().__init__(step)
        self._fields = fields
        self._names = [branch_stream(number) for number in range(count)]
        self.outputs = [Stream(fields, name) for name in self._names]

    def take(self, bolt: Bolt, flow: Flow) -> None:
        chosen = flow.each(self.step, self.step.function)
        for number, name in enumerate(self._names):
            if own := [index for index, each in enumerate(chosen) if each == number]:
                times = flow.times and [flow.times[index] for index in own]
                _emit(bolt, [flow.items[index] for index in own], self._fields, times, name)


class Keyed(Outlet):
    """The step's function gives an item's key. `of` picks what is sent with it."""

    def __init__(
        self,
        step: Step,
        fields: Fields = PAIR,
        of: Callable[[Any], Any] | None = None,
        between: Sequence[Any] = (),
    ) -> None:
        super().__init__(step)
        self.outputs, self._of, self._between = fields, of, between

    @cached_property
    def may_write(self) -> bool:
        return self.step.may_write or bool(self._of and may_write(self._of))

    def take(self, bolt: Bolt, flow: Flow) -> None:
        keys, values = self._split(flow, vet=True)
        constants = (repeat(each, len(keys)) for each in self._between)
        bolt.emit_columns([keys, *constants, values], timestamps=flow.times)

    def _split(self, flow: Flow, vet: bool) -> tuple[list[Any], list[Any]]:
        function = self.step.function
        flow.keys = (
            [None] * len(flow.items) if function is no_key else flow.each(self.step, function)
        )
        if vet:
            flow.each(self.step, hash, flow.keys)
        values = flow.each(self.step, self._of) if self._of else flow.items
        return flow.keys, values


class KeyedOnTime(Keyed):
    def take(self, bolt: Bolt, flow: Flow) -> None:
        _drop_late(self.step, flow, bolt.watermark)
        super().take(bolt, flow)


class Combined(Keyed):
    """Folds the items of each key, and sends the accumulators."""

    def __init__(self, step: Step, aggregation: Aggregation) -> None:
        super().__init__(step, PARTIALS, aggregation.of if aggregation.reads_values else None)
        self._aggregation = aggregation
        self._any_sent = False
        self._gathered: dict[tuple[int, ...], dict[Any, Any]] = {}

    def take(self, bolt: Bolt, flow: Flow) -> None:
        keys, values = self._split(flow, vet=False)
        failed: dict[int, Exception] = {}
        self._add(flow, keys, values, failed)
        if failed:
            flow.drop(self.step, failed)
        if sum(map(len, self._gathered.values())) > _MOST_GATHERED:
            self.emit_gathered(bolt)

    def emit_gathered(self, bolt: Bolt) -> None:
        for cell, table in self._gathered.items():
            if table:
                try:
                    bolt.emit_columns(
                        [table, *(repeat(each, len(table)) for each in cell), table.values()]
                    )
                except EmitError:
                    self._emit_singly(bolt, cell, table)
                self._any_sent = True
        self._gathered, self.due_at = {}, inf

    def _emit_singly(self, bolt: Bolt, cell: tuple[int, ...], table: dict[Any, Any]) -> None:
        """If nothing has ever been able to travel, the mistake is in the code."""
        stuck = []
        for key, accumulator in table.items():
            try:
                bolt.emit([key, *cell, accumulator])
            except EmitError as error:
                stuck.append(([repr(key), reprlib.repr(accumulator)], error))
        if len(stuck) == len(table) and not self._any_sent:
            raise self.step.blame(stuck[0][1])
        for record, why in stuck:
            bolt.dead_letter(record, self.step.reason(why))

    def _add(
        self, flow: Flow, keys: list[Any], values: list[Any], failed: dict[int, Exception]
    ) -> None:
        self._aggregation.add_all(self._table(()), keys, values, failed.__setitem__)

    def _table(self, cell: tuple[int, ...]) -> dict[Any, Any]:
        if cell not in self._gathered:
            self._gathered[cell] = self._aggregation.new_table()
        return self._gathered[cell]


class CombinedByWindow(Combined):
    """The same for each *cell*: the times that have the same first and last window."""

    def __init__(self, step: Step, aggregation: Aggregation, window: Sliding) -> None:
        super().__init__(step, aggregation)
        self.outputs, self._window = CELLS, window

    def take(self, bolt: Bolt, flow: Flow) -> None:
        _drop_late(self.step, flow, bolt.watermark)
        super().take(bolt, flow)

    def _add(
        self, flow: Flow, keys: list[Any], values: list[Any], failed: dict[int, Exception]
    ) -> None:
        for cell, own in self._cells(flow.times or []).items():
            self.due_at = min(self.due_at, self._window.end(cell[0]))

            def fail(index: int, error: Exception, own: Sequence[int] = own) -> None:
                failed[own[index]] = error

            picked = [keys, values]
            if len(own) < len(keys):
                picked = [list(map(column.__getitem__, own)) for column in picked]
            self._aggregation.add_all(self._table(cell), picked[0], picked[1], fail)

    def _cells(self, times: list[float]) -> dict[tuple[int, int], Sequence[int]]:
        window = self._window
        if (cell := window.cell_of(min(times))) == window.cell_of(max(times)):
            return {cell: range(len(times))}
        cells: dict[tuple[int, int], Any] = {}
        start, end, own = inf, -inf, []
        for index, at in enumerate(times):
            if not start <= at < end:
                start, end = window.bounds_of(cell := window.cell_of(at))
                own = cells.setdefault(cell, [])
            own.append(index)
        return cells


def no_key(item: Any) -> None:
    """The key function of a stream that has none."""


def branch_stream(number: int) -> str:
    return f"branch-{number + 1}"


def late(at: float, watermark: float) -> Reject:
    return Reject(
        f"It is late: its time is {at}, and the watermark is {watermark}. Raise EventTime's lag."
    )


def _drop_late(step: Step, flow: Flow, watermark: float) -> None:
    """Here, where a dead letter can still have the whole item."""
    if flow.times and min(flow.times) < watermark:
        behind: dict[int, Exception] = {
            index: late(at, watermark) for index, at in enumerate(flow.times) if at < watermark
        }
        flow.drop(step, behind)


def _emit(
    bolt: Bolt,
    items: list[Any],
    fields: Fields,
    times: list[float] | None,
    stream: str | None = None,
) -> None:
    columns = [items] if len(fields) == len(VALUE) else zip(*items, strict=True)
    bolt.emit_columns(columns, stream, timestamps=times)
