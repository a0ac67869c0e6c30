"""The stateful bolts that hold aggregates: for good, or window by window."""

from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterable, Mapping
from copy import deepcopy
from functools import reduce
from itertools import islice
from math import inf, nextafter
from operator import itemgetter
from typing import Any

from pystorm.streams.aggregations import NOTHING, Aggregation
from pystorm.streams.items import PAIR, VALUE, Fields, WindowResult
from pystorm.streams.outlets import PARTIALS, late
from pystorm.streams.steps import Step
from pystorm.topology.components import DEFAULT_STREAM, StatefulBolt, Stream
from pystorm.topology.context import Context
from pystorm.topology.errors import Halt
from pystorm.windows import Window, WindowedBolt
from pystorm.windows.inputs import check_keys
from pystorm.windows.kinds import Kind, Sliding

QUERIES: Fields = ("key", "answer_on", "question")
ANSWERS: Fields = ("item", "value")
_LAYOUT = "layout"
_PAGE_ROWS = 4096
_NUMBERS = frozenset([int, float])


class TableBolt(StatefulBolt):
    """Has an accumulator for each key, and answers questions about them."""

    state: Any
    keeps_timestamps = True

    def __init__(self, step: Step, aggregation: Aggregation, keyed: bool) -> None:
        self.step, self.aggregation, self.keyed = step, aggregation, keyed
        self.outputs: list[Stream] = []
        self.updates_on: str | None = None
        self.final_on: str | None = None

    def add_stream(self, name: str, fields: Fields | None = None) -> str:
        """Its first stream of results is its default one."""
        if fields is None and not (self.updates_on or self.final_on):
            name = DEFAULT_STREAM
        self.outputs.append(Stream(fields or (PAIR if self.keyed else VALUE), name))
        return name

    def initialize(self, conf: Mapping[str, Any], context: Context) -> None:
        settle_layout(self, self.aggregation.kind)
        self.state.vet = None  # Its keys are the grouping keys.

    def process_columns(self, columns: Any) -> None:
        if columns._fields == QUERIES:
            self._answer(*columns)
            return
        aggregation, (keys, values) = self.aggregation, columns
        is_partial = columns._fields == PARTIALS
        combine: Any = aggregation.merge if is_partial else aggregation.add
        # State changes only once nothing can raise, which spares a rollback.
        changed: dict[Any, Any] = {}
        try:
            saved = self.state.get_each(keys, NOTHING)
            check_keys([key for key, old in zip(keys, saved, strict=True) if old is NOTHING])
            for key, value, old in zip(keys, values, saved, strict=True):
                if (old := changed.get(key, old)) is NOTHING:
                    changed[key] = value if is_partial else aggregation.start(value)
                else:
                    changed[key] = combine(old, value)
        except Exception as error:
            raise self.step.blame(error) from error.__cause__
        if self.updates_on:
            self._emit(changed, changed.values(), self.updates_on)
        self.state.update(changed)

    def end_of_input(self) -> None:
        if not self.final_on:
            return
        if not self.keyed and not self.state and self.aggregation.empty:
            self._emit([None], [self.aggregation.empty()], self.final_on)
        keys = iter(self.state)
        while page := list(islice(keys, _PAGE_ROWS)):
            self._emit(page, self.state.get_each(page, NOTHING), self.final_on)

    def _emit(self, keys: Iterable[Any], accumulators: Iterable[Any], stream: str) -> None:
        results = map(self.aggregation.result, accumulators)
        self.emit_columns([keys, results] if self.keyed else [results], stream)

    def _answer(self, keys: list[Any], streams: list[str], questions: list[Any]) -> None:
        for key, stream, question, at in zip(
            keys, streams, questions, self.timestamps(), strict=True
        ):
            accumulator = self.state.get(key, NOTHING)
            self.stamp(at)
            value = None if accumulator is NOTHING else self.aggregation.result(accumulator)
            self.emit([question, value], stream)


class CellBolt(StatefulBolt):
    """Windows of event time, of accumulators that were folded by cell before they came."""

    outputs = WindowResult._fields
    keeps_timestamps = needs_event_time = keys_start_with_group = True

    def __init__(self, step: Step, aggregation: Aggregation, window: Sliding) -> None:
        self.step, self.aggregation, self.window = step, aggregation, window
        self._overlap = window.size > window.slide

    def initialize(self, conf: Mapping[str, Any], context: Context) -> None:
        settle_layout(self, f"{self.aggregation.kind} over {self.window}")

    def process_columns(self, columns: Any) -> None:
        state, end = self.state, self.window.end
        # Only a source that was idle can be behind the watermark here.
        if (earliest := end(min(columns.first))) <= self.watermark:
            raise self.step.blame(late(earliest, self.watermark))
        check_keys(columns.key)
        for key, first, last, partial in zip(*columns, strict=True):
            if (old := state.get((key, first, last), NOTHING)) is not NOTHING:
                partial = self._merge(old, partial)
            else:
                self.set_timer((key, first), end(first), event_time=True)
                if self._overlap:
                    insort(state.setdefault((key,), []), [first, last])
            state[key, first, last] = partial

    def on_timer(self, timer: Any, at: float) -> None:
        key, number = timer
        parts = self._parts(key, number)
        # A cell is in several windows, and a merge may change its arguments.
        if self._overlap and not _NUMBERS.issuperset(map(type, parts)):
            parts = deepcopy(parts)
        value = self._merge(*parts)
        self.stamp(nextafter(at, -inf))
        self.emit([key, self.window.start(number), at, self.aggregation.result(value)])
        self._close(key, number)

    def on_timer_failed(self, timer: Any, at: float, error: Exception) -> None:
        key, number = timer
        record = [key, self.window.start(number), at, self._parts(key, number)]
        self.dead_letter(record, self.step.reason(error))
        self._close(key, number)

    def _parts(self, key: Any, number: int) -> list[Any]:
        get = self.state.get
        if not self._overlap:
            return [get((key, number, number))]
        cells = self.state[key,]
        begun = cells[: bisect_right(cells, number, key=itemgetter(0))]
        return [cell[2] if len(cell) > 2 else get((key, *cell)) for cell in begun]

    def _close(self, key: Any, number: int) -> None:
        state = self.state
        if not self._overlap:
            del state[key, number, number]
            return
        # Cells are in the order of their first windows, and so of their last.
        cells = state[key,]
        while cells and cells[0][1] <= number:
            if len(cell := cells.pop(0)) == 2:
                del state[key, *cell]
        # No more comes for a cell once it has been in a window. A number then moves into the list,
        # where the later windows find it sooner.
        for cell in cells[bisect_left(cells, [number]) : bisect_left(cells, [number + 1])]:
            if len(cell) == 2 and type(partial := state[key, *cell]) in _NUMBERS:
                del state[key, *cell]
                cell.append(partial)
        if not cells:
            del state[key,]
        elif cells[0][0] <= number:
            self.set_timer((key, number + 1), self.window.end(number + 1), True, past_end=True)

    def _merge(self, *parts: Any) -> Any:
        assert self.aggregation.merge is not None
        try:
            return reduce(self.aggregation.merge, parts)
        except Exception as error:
            raise self.step.blame(error) from error.__cause__


class FoldedWindows(WindowedBolt):
    """Any other window, or aggregation: it keeps the values, and folds them when it closes."""

    outputs = WindowResult._fields

    def __init__(self, step: Step, aggregation: Aggregation, window: Kind) -> None:
        self.step, self.aggregation, self.window = step, aggregation, window

    def initialize(self, conf: Mapping[str, Any], context: Context) -> None:
        advice = "An aggregate that had accumulators needs its merge to go on from them. "
        settle_layout(self, "window that keeps its items", advice * (not self.aggregation.merge))

    def process(self, tup: Any) -> None:
        try:
            # A value that cannot be folded must fail now, and not take its windows with it.
            if self.aggregation.merge:
                value = tup.values.value
                self.aggregation.start(value if type(value) in _NUMBERS else deepcopy(value))
        except Exception as error:
            raise self.step.blame(error) from error.__cause__
        super().process(tup)

    def process_window(self, window: Window) -> None:
        values = [tup.values.value for tup in window.tuples]
        failed: dict[int, Exception] = {}
        letters: list[tuple[Any, Exception]] = []
        while True:
            table = self.aggregation.new_table()
            self.aggregation.add_all(table, [None] * len(values), values, failed.__setitem__)
            if not failed:
                break
            for error in failed.values():
                if not table or self.retry.is_outage(error) or isinstance(error, Halt):
                    raise self.step.blame(error)
            # An `add` may have changed the accumulator before it raised, so it begins again.
            letters += [(values[index], error) for index, error in failed.items()]
            values = [value for index, value in enumerate(values) if index not in failed]
            failed.clear()
        for value, error in letters:
            self.dead_letter([window.key, window.start, window.end, value], self.step.reason(error))
        self.emit([window.key, window.start, window.end, self.aggregation.result(table[None])])


def settle_layout(bolt: StatefulBolt, layout: str, advice: str = "") -> None:
    """An upgrade that gave the old accumulators a new meaning would give wrong results."""
    if (old := bolt.broadcast_state.get(_LAYOUT, "different kind")) != layout and bolt.state:
        raise Halt(
            f"It is now {_one(layout)}, and its state is of {_one(old)}. {advice}To start it "
            "empty, give it another name and drop the old one's state, or start with --fresh."
        )
    bolt.broadcast_state[_LAYOUT] = layout


def _one(thing: str) -> str:
    return f"an {thing}" if thing[0] in "aeiou" else f"a {thing}"
