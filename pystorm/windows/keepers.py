"""For each kind of window: where a row goes, and what happens when a timer fires.

Every window is shown from a timer of its own. If that raises, the engine undoes the call, and the
same timer is run again with a `show` that makes a dead letter. Timers stand only where there are
rows, so a stretch of empty windows costs nothing.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from math import inf, nextafter
from typing import Any

from pystorm.topology.components import StatefulBolt
from pystorm.windows.kinds import (
    CountWindow,
    Kind,
    Session,
    Sliding,
    check_time,
    goes_by_event_time,
)
from pystorm.windows.shelves import MARK, Log, Panes
from pystorm.windows.window import Row, Shapes, Tuples, Window

Show = Callable[[Window, str], str]
"""Takes a window, and the type of error that some of its tuples have met in an earlier one.
Returns the type of error for which it is given up. Each is empty if there is none."""

_DUE, _END = "due", "end"


class Keeper(ABC):
    def __init__(self, bolt: StatefulBolt, kind: Kind, shapes: Shapes) -> None:
        self._bolt, self._state, self._shapes = bolt, bolt.state, shapes
        self._event_time = goes_by_event_time(kind)
        self.watermark = bolt.watermark
        """The latest that is finite, which is what the bolts downstream may have heard."""

    @abstractmethod
    def add(self, key: Any, row: Row) -> None: ...

    @abstractmethod
    def fire(self, key: Any, name: Any, at: float, show: Show) -> None:
        """The timer `(key, MARK, name)` is due."""

    def _wake(self, key: Any, name: Any, at: float) -> None:
        self._bolt.set_timer((key, MARK, name), at, self._event_time, past_end=True)

    def _result_time(self, log: Log, places: range, end: float | None) -> float:
        if end is None:
            return max(log.read(places.stop - 1, places.stop)[0][0], self.watermark)
        if self._event_time:
            # It lies in this window, and the watermark that has been sent on is not past it.
            return nextafter(end, -inf)
        return self.watermark if self.watermark > -inf else self._bolt.now()

    def _show(
        self,
        key: Any,
        start: float | None,
        end: float | None,
        log: Log,
        places: range,
        last: bool,
        show: Show,
    ) -> bool:
        """Returns whether a later window needs any of the rows up to this one's end."""
        seen, result_time = log.seen, self._result_time(log, places, end)
        self._bolt.stamp(result_time)
        build = partial(self._shapes.build, result_time)
        tuples = new = Tuples(log.read, places, build)
        if seen.stop > places.start:
            new = Tuples(log.read, range(seen.stop, places.stop), build)
        expired = Tuples(log.read, range(seen.start, min(seen.stop, places.start)), build)
        window = Window(key, start, end, tuples, new, expired, last)
        suspect = log.suspect if places.start < log.suspect_until else ""
        if not (error := show(window, suspect)):
            log.seen = range(0) if last and not window.used_expired else places
        elif not suspect:
            log.suspect, log.suspect_until = error, places.stop
        log.low = places.stop if last else places.start
        return not last or bool(log.seen)


class _ByTime(Keeper):
    def __init__(self, bolt: StatefulBolt, kind: Kind, shapes: Shapes, grid: Sliding) -> None:
        super().__init__(bolt, kind, shapes)
        self._grid, self._panes = grid, Panes(self._state)
        # Most rows are of the same pane as the one before.
        self._pane, self._from, self._until = 0, inf, -inf

    def _turn_to(self, at: float) -> None:
        check_time(at)
        self._pane = pane = self._grid.pane_of(at)
        self._from, self._until = self._grid.end(pane - 1), self._grid.end(pane)


class SlidingKeeper(_ByTime):
    """A pane sets the timer of its first window, and each window that of the next, if need be."""

    def __init__(self, bolt: StatefulBolt, kind: Sliding, shapes: Shapes) -> None:
        super().__init__(bolt, kind, shapes, kind)

    def add(self, key: Any, row: Row) -> None:
        if not self._from <= row[0] < self._until:
            self._turn_to(row[0])
        if not self._panes.add(key, self._pane, row):
            return
        passed = None if self._event_time else Log.passed_of(self._state, key)
        if passed is None or passed < self._pane:
            self._wake(key, self._pane, self._until)
        else:
            # The clock was set back, or is another host's. The log has to stay in order.
            self._panes.take(key, self._pane)
            self.add(key, [self._grid.end(passed), *row[1:]])

    def fire(self, key: Any, name: Any, at: float, show: Show) -> None:
        grid, log = self._grid, Log(self._state, key, self._panes.take(key, name))
        start, following = grid.start(name), grid.start(name + 1)
        if places := range(log.place_of(start), log.size):
            last = log.read(log.size - 1, log.size)[0][0] < following
            if self._show(key, start, at, log, places, last, show):
                log.passed = name
                log.save()
                self._wake(key, name + 1, grid.end(name + 1))
                return
        log.drop()


class SessionKeeper(_ByTime):
    """Each pane has a timer, which is moved when it fires and not by every row."""

    def __init__(self, bolt: StatefulBolt, kind: Session, shapes: Shapes) -> None:
        super().__init__(bolt, kind, shapes, kind.panes)
        self._kind = kind

    def add(self, key: Any, row: Row) -> None:
        if not self._from <= row[0] < self._until:
            self._turn_to(row[0])
        if self._panes.add(key, self._pane, row):
            self._wake(key, self._pane, self._kind.end_after(row[0]))

    def fire(self, key: Any, name: Any, at: float, show: Show) -> None:
        span_of = partial(self._panes.span, key)
        if not (span := span_of(name)) or self._kind.joins(span, span_of(name + 1)):
            return
        if (end := self._kind.end_after(span[1])) > at:
            self._wake(key, name, end)
        else:
            panes = self._kind.merge(name, span_of)
            rows = [row for pane in panes for row in self._panes.take(key, pane)]
            log = Log(self._state, key, rows)
            self._show(key, rows[0][0], end, log, range(len(rows)), True, show)


class CountKeeper(Keeper):
    """One timer is due at once when a slide is full. Another waits for the end of the input."""

    def __init__(self, bolt: StatefulBolt, kind: CountWindow, shapes: Shapes) -> None:
        super().__init__(bolt, kind, shapes)
        self._size, self._slide = kind.size, kind.slide

    def add(self, key: Any, row: Row) -> None:
        size, passed = Log.append(self._state, key, row)
        if size == 1:
            self._wake(key, _END, inf)
        if size - passed == self._slide:
            self._wake(key, _DUE, -inf)

    def fire(self, key: Any, name: Any, at: float, show: Show) -> None:
        log, ending, needed = Log(self._state, key, []), name == _END, False
        if log.passed < log.size:
            stop = log.passed + self._slide
            places = range(max(stop - self._size, 0), min(stop, log.size))
            last = ending or self._size == self._slide
            needed = self._show(key, None, None, log, places, last, show)
            log.passed = places.stop
        if ending or not (needed or log.passed < log.size):
            log.drop()
            self._bolt.cancel_timer((key, MARK, _END), inf)
            return
        log.save()
        if log.size - log.passed >= self._slide:
            self._wake(key, _DUE, -inf)


def keeper_of(bolt: StatefulBolt, kind: Kind, shapes: Shapes) -> Keeper:
    if isinstance(kind, Sliding):
        return SlidingKeeper(bolt, kind, shapes)
    if isinstance(kind, Session):
        return SessionKeeper(bolt, kind, shapes)
    return CountKeeper(bolt, kind, shapes)
