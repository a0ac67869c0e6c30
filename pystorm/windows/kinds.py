"""The kinds of window, and the arithmetic of what falls in which. Nothing here keeps anything.

Time is cut into numbered *panes*, and whatever is gathered per pane, tuples or an aggregate, needs
no other index. Durations are exact fractions, and each boundary is rounded to a float once. So the
fourth window of 0.1 s starts at 0.3, and every time lies between the bounds of its windows.
"""

from collections.abc import Callable, Sequence
from datetime import timedelta
from fractions import Fraction
from math import inf, lcm

from pystorm.topology.errors import InvalidTopology
from pystorm.topology.event_time import seconds
from pystorm.topology.retry import Reject

Duration = float | timedelta
Span = Sequence[float]
"""The earliest and the latest time in a pane. An empty pane has None."""

SHORTEST_SECS = 0.001
FURTHEST_SECS = 1e12
"""Further from 1970 than this, floats cannot tell the shortest windows apart."""
MAX_WINDOWS_PER_TUPLE = 100_000
_DIGITS = 6


class Sliding:
    """Windows `[start, start + size)` that start on every multiple of `slide`.

    Window n starts at `n * slide`. Pane n is the time that it has and window n - 1 has not.
    """

    def __init__(self, size: Duration, slide: Duration, *, processing_time: bool = False) -> None:
        name = type(self).__name__
        length, step = _exact(size, f"{name}'s size"), _exact(slide, f"{name}'s slide")
        self.size, self.slide = float(length), float(step)
        _check_slide(name, self.size, self.slide)
        if length > step * MAX_WINDOWS_PER_TUPLE:
            raise InvalidTopology(
                f"Sliding({self.size:g}, {self.slide:g}) puts each tuple in more than "
                f"{MAX_WINDOWS_PER_TUPLE:,} windows, each of which fires. Use a longer slide."
            )
        self.processing_time = bool(processing_time)
        self._per_sec = lcm(length.denominator, step.denominator)
        self._size, self._slide = int(length * self._per_sec), int(step * self._per_sec)

    def __repr__(self) -> str:
        if self.size == self.slide:
            return _spelt("Tumbling", [self.size], self.processing_time)
        return _spelt("Sliding", [self.size, self.slide], self.processing_time)

    def start(self, number: int) -> float:
        return number * self._slide / self._per_sec

    def end(self, number: int) -> float:
        return (number * self._slide + self._size) / self._per_sec

    def pane_of(self, at: float) -> int:
        """Also the first window that has this time. The next have it while they start by then."""
        above, below = at.as_integer_ratio()
        number = (above * self._per_sec - self._size * below) // (self._slide * below) + 1
        return number + (self.end(number) <= at)  # The end may have been rounded down to it.

    def cell_of(self, at: float) -> tuple[int, int]:
        """The first and the last window that have this time."""
        above, below = at.as_integer_ratio()
        last = above * self._per_sec // (self._slide * below)
        return self.pane_of(at), last + (self.start(last + 1) <= at)

    def bounds_of(self, cell: tuple[int, int]) -> tuple[float, float]:
        first, last = cell
        return max(self.end(first - 1), self.start(last)), min(
            self.end(first), self.start(last + 1)
        )


class Tumbling(Sliding):
    """Windows `[start, start + size)` that start on every multiple of `size`."""

    def __init__(self, size: Duration, *, processing_time: bool = False) -> None:
        super().__init__(size, size, processing_time=processing_time)


class Session:
    """Tuples that each come less than `gap` after the one before. It ends `gap` after the last.

    Panes are as long as the gap. So the times in one pane are of one session, and a session is a
    run of neighbouring panes, in whatever order its tuples came.
    """

    def __init__(self, gap: Duration, *, processing_time: bool = False) -> None:
        self.gap = float(_exact(gap, "Session's gap"))
        self.processing_time = bool(processing_time)
        self.panes = Tumbling(gap)

    def __repr__(self) -> str:
        return _spelt("Session", [self.gap], self.processing_time)

    def end_after(self, last: float) -> float:
        """To the microsecond, or 0.3 would be less than 0.1 after 0.2."""
        return round(last + self.gap, _DIGITS)

    def joins(self, earlier: Span | None, later: Span | None) -> bool:
        """Whether two neighbouring panes are of one session. A no is final once time has reached
        `end_after` the latest of the earlier pane; a yes, at once."""
        return bool(earlier and later and later[0] < self.end_after(earlier[1]))

    def merge(self, last: int, span_of: Callable[[int], Span | None]) -> range:
        """The panes of the session that ends in this one."""
        first, span = last, span_of(last)
        while self.joins(earlier := span_of(first - 1), span):
            first, span = first - 1, earlier
        return range(first, last + 1)


class CountWindow:
    """The latest `size` tuples, after every `slide` tuples."""

    def __init__(self, size: int, slide: int = 1) -> None:
        for what, count in (("size", size), ("slide", slide)):
            if type(count) is not int or count < 1:
                raise InvalidTopology(
                    f"CountWindow's {what} must be a whole number from 1 up, not {count!r}."
                )
        _check_slide("CountWindow", size, slide)
        self.size, self.slide = size, slide

    def __repr__(self) -> str:
        return f"CountWindow({self.size}, {self.slide})"


Kind = Sliding | Session | CountWindow


def goes_by_event_time(kind: object) -> bool:
    return isinstance(kind, Sliding | Session) and not kind.processing_time


def check_time(at: float) -> None:
    if not abs(at) < FURTHEST_SECS:
        raise Reject(f"Its time, {at}, is too far from 1970 for a window.")


def _exact(duration: Duration, what: str) -> Fraction:
    secs = seconds(duration, what)
    if not SHORTEST_SECS <= secs < FURTHEST_SECS:
        fix = " For one result at the end, use end_of_input." if secs == inf else ""
        raise InvalidTopology(
            f"{what} must be from {SHORTEST_SECS} to {FURTHEST_SECS:g} seconds, not {secs}.{fix}"
        )
    return Fraction(secs).limit_denominator(10**_DIGITS)


def _check_slide(name: str, size: float, slide: float) -> None:
    if slide > size:
        raise InvalidTopology(
            f"{name}'s slide, {slide}, is above its size, {size}, so some tuples would be in no "
            f"window. The order is {name}(size, slide)."
        )


def _spelt(name: str, durations: list[float], processing_time: bool) -> str:
    arguments = [str(secs).removesuffix(".0") for secs in durations]
    return f"{name}({', '.join(arguments + ['processing_time=True'] * processing_time)})"
