"""A task's timers. A table says which exist, and an agenda for each clock says which is next."""

from collections.abc import Hashable, Iterator
from math import inf, isnan
from typing import Any

from pystorm.state.agenda import Agenda
from pystorm.state.mapping import State
from pystorm.state.scratch import Fatal
from pystorm.topology.errors import Halt, PystormError

_SPARE_ENTRIES = 1000


class Timers:
    def __init__(self, state: State, has_watermark: bool, fatal: Fatal) -> None:
        self._has_watermark = has_watermark
        self._state = state
        self._agendas = {False: Agenda(fatal), True: Agenda(fatal)}
        """May also list timers that were cancelled, or that a failed call set."""
        self._cancelled = 0
        self._run_out: bool | None = None
        self.rebuild()

    def set(self, key: Hashable, at: float, event_time: bool, past_end: bool = False) -> None:
        if not isinstance(at, int | float) or isnan(at):
            raise PystormError(f"A timer's time must be epoch seconds, not {at!r}.")
        event_time = bool(event_time)
        if event_time and not self._has_watermark:
            raise Halt(
                "It set a timer with event_time=True, which would never fire, as none of its "
                "inputs has event time. Give one that, with set_spout(..., event_time=)."
            )
        is_open = past_end or event_time is not self._run_out
        if is_open and (key, at, event_time) not in self._state:
            self._state[key, at, event_time] = None
            self._agendas[event_time].add(at, key)

    def cancel(self, key: Hashable, at: float) -> None:
        for event_time in self._agendas:
            self._cancelled += self._state.discard((key, at, event_time))

    def next_at(self, event_time: bool) -> float:
        """Ask between calls, as one that raises takes its cancellations back."""
        if (
            self._cancelled
            and 2 * self._cancelled > sum(map(len, self._agendas.values())) + _SPARE_ENTRIES
        ):
            self.rebuild()
        self.fit()
        return self._agendas[event_time].next_at()

    def take_due(self, event_time: bool, until: float) -> Iterator[tuple[Any, float]]:
        # When a clock has run out, a timer that sets its successor would never let the run end.
        self._run_out = event_time if until == inf else None
        agenda, state = self._agendas[event_time], self._state
        while due := agenda.take(until):
            at, _, key = due
            if state.discard((key, at, event_time)):
                if state.careful:
                    state.fold()
                yield key, at
        self._run_out = None

    def fit(self) -> None:
        """Between calls. An agenda keeps a quarter as many in memory as the table may."""
        table = self._state.table
        for agenda in self._agendas.values():
            if len(agenda.heap) > table.room // 4:
                self._state.settle()  # That measures the keys, and names any that cannot be saved.
                if len(agenda.heap) > table.room // 4:
                    agenda.shed(keep=table.room // 8)

    def clear(self) -> None:
        self._state.clear()
        self.rebuild()

    def close(self) -> None:
        for agenda in self._agendas.values():
            agenda.clear()

    def rebuild(self) -> None:
        self._cancelled = 0
        self.close()
        for number, (key, at, event_time) in enumerate(self._state):
            self._agendas[event_time].add(at, key)
            if not number % _SPARE_ENTRIES:
                self.fit()
