"""Joins two keyed streams, where the times of the two items are close enough."""

from collections.abc import Mapping
from math import floor, inf
from typing import Any

from pystorm.streams.folds import settle_layout
from pystorm.streams.items import Fields
from pystorm.streams.outlets import late
from pystorm.topology.components import StatefulBolt
from pystorm.topology.context import Context
from pystorm.topology.tuples import Tuple
from pystorm.windows.inputs import check_keys

SIDES: Fields = ("key", "side", "item")
LEFT, RIGHT = 0, 1
KEPT_UNMATCHED = {"inner": (), "left": (LEFT,), "right": (RIGHT,), "outer": (LEFT, RIGHT)}
_NARROWEST_BUCKET_SECS = 0.001


class IntervalJoin(StatefulBolt):
    """Items wait in buckets of time, as `[time, item, matched]`, until none can match them.

    Without `within` there is one bucket, which closes at the end of the input.
    """

    outputs = ["left", "right"]

    def __init__(self, within: tuple[float, float] | None, how: str, processing_time: bool) -> None:
        self.within, self.how = within, how
        self.needs_event_time = within is not None and not processing_time

    def initialize(self, conf: Mapping[str, Any], context: Context) -> None:
        before, after = self.within or (inf, inf)
        self._reach = {LEFT: (before, after), RIGHT: (after, before)}
        self._width = max(before + after, _NARROWEST_BUCKET_SECS)
        settle_layout(self, f"join within {self.within}")

    def process(self, tup: Tuple) -> None:
        key, side, item = tup.values
        check_keys([key])
        at = tup.timestamp if self.needs_event_time or not self.within else self.now()
        if self.needs_event_time and at < self.watermark:
            raise late(at, self.watermark)
        before, after = self._reach[side]
        entry = [at, item, False]
        for bucket in range(self._bucket(at - before), self._bucket(at + after) + 1):
            for other in self.state.get((key, 1 - side, bucket), ()):
                if self._match(*((at, other[0]) if side == LEFT else (other[0], at))):
                    entry[2] = other[2] = True
                    if self.needs_event_time:
                        self.stamp(max(at, other[0]))
                    self.emit([item, other[1]] if side == LEFT else [other[1], item])
        place = key, side, self._bucket(at)
        if place not in self.state:
            self.set_timer(place, (place[2] + 1) * self._width + after, self.needs_event_time)
        self.state.setdefault(place, []).append(entry)

    def on_timer(self, place: Any, at: float) -> None:
        side = place[1]
        for _, item, matched in self.state.pop(place):
            if not matched and side in KEPT_UNMATCHED[self.how]:
                self.emit([item, None] if side == LEFT else [None, item])

    def _match(self, left_at: float, right_at: float) -> bool:
        before, after = self._reach[LEFT]
        return left_at - before <= right_at <= left_at + after

    def _bucket(self, at: float) -> int:
        return floor(at / self._width) if self.within else 0
