"""Sink groups: whose turn it is. These own no clock and no thread."""

import random
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Literal

from pystorm.flume.keys import BadArgument, Key, Keys, millis, whole

_FIRST_RETRY_SECS = 0.05
_LAST_RETRY_SECS = 2.0


class Processor:
    """This one is for a sink on its own."""

    longest_rest_secs = 0.0

    def order(self, sinks: Sequence[str]) -> list[str]:
        """Who gets the next batch, and who gets it if that one fails."""
        return list(sinks)


class Failover(Processor):
    keys = Keys(
        priority=Key("priority.*", whole(-(2**31))), longest_rest_secs=Key("maxpenalty", millis)
    )

    def __init__(
        self, priority: Mapping[str, int] | None = None, longest_rest_secs: float = 30
    ) -> None:
        self._priority = priority or {}
        if len(set(self._priority.values())) < len(self._priority):
            raise BadArgument("priority", "gives two sinks the same number. Make each unique.")
        self.longest_rest_secs = longest_rest_secs

    def order(self, sinks: Sequence[str]) -> list[str]:
        return sorted(sinks, key=lambda sink: -self._priority.get(sink, float("-inf")))


class LoadBalance(Processor):
    keys = Keys(
        selector="selector",
        backoff="backoff",
        longest_rest_secs=Key("selector.maxTimeOut", millis),
    )

    def __init__(
        self,
        selector: Literal["round_robin", "random"] = "round_robin",
        backoff: bool = False,
        longest_rest_secs: float = 30,
    ) -> None:
        self._random = selector == "random"
        self.longest_rest_secs = longest_rest_secs if backoff else 0
        self._turn = -1

    def order(self, sinks: Sequence[str]) -> list[str]:
        self._turn += 1
        first = (random.randrange(len(sinks)) if self._random else self._turn) % len(sinks)
        return [*sinks[first:], *sinks[:first]]


class Turns:
    """A group has one batch in flight. It goes from sink to sink until one commits it."""

    def __init__(self, processor: Processor, sinks: Sequence[str]) -> None:
        self._processor = processor
        self._sinks = sinks
        self._line: list[str] = []
        self._failures = Counter[str]()
        self._rests_until = dict.fromkeys(sinks, 0.0)
        self._retry_secs = 0.0
        self.resume_at = 0.0
        """When to try again after every sink has failed."""

    def whose(self, now: float, has_events: Callable[[str], bool]) -> str | None:
        if not self._line and now >= self.resume_at:
            wanted = [sink for sink in self._sinks if has_events(sink)]
            # If all are resting there is nobody to fail over to, and no reason to wait it out.
            rested = [sink for sink in wanted if self._rests_until[sink] <= now] or wanted
            self._line = self._processor.order(rested) if rested else []
        return self._line[0] if self._line else None

    def passed(self) -> None:
        """A sink outside the group has taken the events."""
        self._line = []

    def succeeded(self) -> None:
        sink = self._line[0]
        self._failures[sink], self._rests_until[sink] = 0, 0.0
        self._line, self._retry_secs = [], 0.0

    def failed(self, now: float) -> None:
        sink = self._line.pop(0)
        self._failures[sink] += 1
        rest_secs = 1 << min(self._failures[sink], 30)
        self._rests_until[sink] = now + min(rest_secs, self._processor.longest_rest_secs)
        if not self._line:
            self._retry_secs = min(2 * self._retry_secs or _FIRST_RETRY_SECS, _LAST_RETRY_SECS)
            self.resume_at = now + self._retry_secs
