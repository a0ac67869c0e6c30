"""A source's watermarks, row by row, so that what is late depends on the data and not on timing."""

import time
from collections.abc import Collection, Hashable, Iterable
from datetime import datetime, timedelta
from typing import Any

import numpy as np
import pyarrow as pa

WATERMARK = "$watermark"
"""A column: for each row, its partition's watermark when it was read, in microseconds."""
MICROS = 1_000_000
BEGINNING = -(2**62)

# One row from a clock that is years ahead would make every later one late, for good.
_FURTHEST_AHEAD_SECS = 86_400


class Clocks:
    def __init__(self, column: str, lag_secs: float) -> None:
        self._column = column
        self._lag = round(lag_secs * MICROS)
        self._reached: dict[Hashable, int] = {}

    def stamp(self, batch: pa.Table, partition: Hashable) -> pa.Table:
        """The rows, which are in their partition's order, with the column `WATERMARK`."""
        times = batch[self._column].cast(pa.int64()).fill_null(BEGINNING).to_numpy()
        horizon = int(time.time() + _FURTHEST_AHEAD_SECS) * MICROS
        marks = np.where(times > horizon, BEGINNING, times - self._lag)
        marks = np.maximum.accumulate(np.append(self._reached.get(partition, BEGINNING), marks))
        self._reached[partition] = int(marks[-1])
        return batch.append_column(WATERMARK, pa.array(marks[:-1]))

    def watermark(self, partition: Hashable) -> float:
        """For `emit_watermark`, once the stamped rows have been emitted."""
        reached = self._reached.get(partition, BEGINNING)
        return reached / MICROS if reached > BEGINNING else -np.inf

    def snapshot(self, live: Collection[Hashable]) -> list[Any]:
        """Forgets the partitions that will bring no more."""
        self._reached = {each: at for each, at in self._reached.items() if each in live}
        return list(self._reached.items())

    def restore(self, saved: Iterable[Any]) -> None:
        self._reached = dict(saved)


def in_micros(watermark: float) -> int:
    """Of the engine's. It is infinite only when no more rows can come."""
    return round(min(max(watermark * MICROS, BEGINNING), -BEGINNING - 1))


def lateness(watermark: int) -> str:
    reached = datetime(1970, 1, 1) + timedelta(microseconds=watermark)
    return f"It is late: event time had reached {reached}. A longer WATERMARK interval allows more."
