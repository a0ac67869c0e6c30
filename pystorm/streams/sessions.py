"""Sessions of event time that keep an accumulator each, and no items.

A key's entry lists its open sessions in order, as `[start, last, accumulator]`. It has a timer that
is due no later than the first of them ends, and which is moved when it fires, not by every item.
"""

from bisect import bisect_right
from collections.abc import Iterator, Mapping
from math import inf, nextafter
from operator import itemgetter
from typing import Any

from pystorm.streams.aggregations import Aggregation
from pystorm.streams.folds import settle_layout
from pystorm.streams.items import WindowResult
from pystorm.streams.outlets import late
from pystorm.streams.steps import Step
from pystorm.topology.components import StatefulBolt
from pystorm.topology.context import Context
from pystorm.windows.bolt import LAYOUT
from pystorm.windows.inputs import as_key
from pystorm.windows.kinds import Session, check_time
from pystorm.windows.shelves import TIME, Panes, is_marked

Run = list[Any]
_START, _LAST, _ACCUMULATOR = range(3)
# `Session.end_after` rounds, by less than this.
_ROUNDING_SECS = 0.0005


class SessionBolt(StatefulBolt):
    outputs = WindowResult._fields
    keeps_timestamps = needs_event_time = keys_start_with_group = True

    def __init__(self, step: Step, aggregation: Aggregation, window: Session) -> None:
        self.step, self.aggregation, self.window = step, aggregation, window

    def initialize(self, conf: Mapping[str, Any], context: Context) -> None:
        runs = [run for pane in self._kept_items() for run in self._runs(*pane)]
        settle_layout(self, f"{self.aggregation.kind} over {self.window}")
        for key, run in runs:
            self._join(key, run)

    def process_columns(self, columns: Any) -> None:
        times = self.timestamps()
        try:
            if (earliest := min(times)) < self.watermark:
                raise late(earliest, self.watermark)
            check_time(earliest)
            check_time(max(times))
            # An item that cannot be folded raises before state changes, which spares a rollback.
            for key, run in self._runs(columns.key, columns.value, times):
                self._join(key, run)
        except Exception as error:
            raise self.step.blame(error) from error.__cause__

    def on_timer(self, timer: Any, at: float) -> None:
        sessions = self.state.get(timer)
        if sessions and self.window.end_after(sessions[0][_LAST]) <= at:
            start, last, accumulator = sessions.pop(0)
            self.stamp(nextafter(end := self.window.end_after(last), -inf))
            self.emit([timer[0], start, end, self.aggregation.result(accumulator)])
        if sessions is not None:
            self._await_first(timer, sessions)

    def on_timer_failed(self, timer: Any, at: float, error: Exception) -> None:
        sessions = self.state[timer]
        start, last, accumulator = sessions.pop(0)
        record = [timer[0], start, self.window.end_after(last), [accumulator]]
        self.dead_letter(record, self.step.reason(error))
        self._await_first(timer, sessions)

    def _kept_items(self) -> Iterator[tuple[list[Any], list[Any], list[float]]]:
        """Takes out the panes that a `FoldedWindows` has left. Their timers will find nothing."""
        _, window, shapes = self.broadcast_state.pop(LAYOUT, (None, None, None))
        if window != repr(self.window):
            return
        panes = Panes(self.state)
        for key, _, pane in [each for each in self.state if is_marked(each) and len(each) == 3]:
            rows = panes.take(key, pane)
            values = [row[shapes[shape][2].index("value")] for _, shape, *row in rows]
            yield [key] * len(rows), values, list(map(TIME, rows))

    def _runs(
        self, keys: list[Any], values: list[Any], times: list[float]
    ) -> list[tuple[Any, Run]]:
        """Folds items that follow each other, and are plainly of one session."""
        start, add = self.aggregation.start, self.aggregation.add
        reach = self.window.gap - _ROUNDING_SECS
        runs: list[tuple[Any, Run]] = []
        latest: dict[Any, Run] = {}
        for key, value, at in zip(keys, values, times, strict=True):
            run = latest.get(key)
            if run is not None and run[_START] - reach < at < run[_LAST] + reach:
                run[_ACCUMULATOR] = add(run[_ACCUMULATOR], value)
                if at > run[_LAST]:
                    run[_LAST] = at
                elif at < run[_START]:
                    run[_START] = at
            else:
                latest[key] = run = [at, at, start(value)]
                runs.append((key if type(key) is str else as_key(key), run))
        return runs

    def _join(self, key: Any, run: Run) -> None:
        merge: Any = self.aggregation.merge
        end_after, sessions = self.window.end_after, self.state.setdefault((key,), [])
        place = bisect_right(sessions, run[_START], key=itemgetter(_START))
        sessions.insert(place, run)
        if place and run[_START] < end_after(sessions[place - 1][_LAST]):
            place -= 1
        elif not place:
            self._await_first((key,), sessions)
        own, after = sessions[place], place + 1
        while after < len(sessions) and sessions[after][_START] < end_after(own[_LAST]):
            _, last, accumulator = sessions.pop(after)
            own[_LAST:] = max(own[_LAST], last), merge(own[_ACCUMULATOR], accumulator)

    def _await_first(self, timer: Any, sessions: list[Run]) -> None:
        if sessions:
            self.set_timer(timer, self.window.end_after(sessions[0][_LAST]), True, past_end=True)
        else:
            del self.state[timer]
