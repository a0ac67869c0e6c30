"""Counters, gauges and histograms that components keep about themselves."""

import math
from collections.abc import Iterable

from msgspec import Struct

_BUCKETS_PER_DOUBLING = 16


class Counter:
    __slots__ = ("value",)

    def __init__(self) -> None:
        self.value: float = 0

    def inc(self, amount: float = 1) -> None:
        self.value += amount


class Gauge(Counter):
    __slots__ = ()

    def set(self, value: float) -> None:
        self.value = float(value)

    def dec(self, amount: float = 1) -> None:
        self.value -= amount


class Histogram(Struct):
    """Counts values in buckets 4% wide, so that those of several tasks add up."""

    buckets: dict[float, int] = {}
    total: float = 0.0

    def observe(self, value: float, times: int = 1) -> None:
        if not math.isfinite(value):
            return
        fraction, exponent = math.frexp(value)
        steps = 2 * _BUCKETS_PER_DOUBLING
        bucket = math.ldexp(round(fraction * steps) / steps, exponent)
        self.buckets[bucket] = self.buckets.get(bucket, 0) + int(times)
        self.total += float(value) * int(times)

    @property
    def count(self) -> int:
        return sum(self.buckets.values())

    def percentile(self, percent: float) -> float | None:
        wanted = self.count * percent / 100
        for bucket, times in sorted(self.buckets.items()):
            wanted -= times
            if wanted <= 0:
                return bucket
        return None

    @classmethod
    def merged(cls, histograms: Iterable["Histogram"]) -> "Histogram":
        result = cls()
        for histogram in histograms:
            result.total += histogram.total
            # The copy is one step, so the task's thread may go on observing.
            for bucket, times in histogram.buckets.copy().items():
                result.buckets[bucket] = result.buckets.get(bucket, 0) + times
        return result


class Metrics:
    """One task's metrics. Asking for a name again gives the same object."""

    def __init__(self) -> None:
        self.counters: dict[str, Counter] = {}
        self.gauges: dict[str, Gauge] = {}
        self.histograms: dict[str, Histogram] = {}

    def counter(self, name: str) -> Counter:
        return self.counters.get(name) or self.counters.setdefault(name, Counter())

    def gauge(self, name: str) -> Gauge:
        return self.gauges.get(name) or self.gauges.setdefault(name, Gauge())

    def histogram(self, name: str) -> Histogram:
        return self.histograms.get(name) or self.histograms.setdefault(name, Histogram())
