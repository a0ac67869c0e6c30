"""Moves a checkpointed bolt's watermark, and fires its timers.

A task that holds a tuple falls behind the others, so a rescale mixes keys of different watermarks.
Timers then go on from the lowest. Until they have caught up, new input is shown the highest, so
that it opens no closed window, and a tuple that was held is shown its old task's.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from math import inf
from typing import TYPE_CHECKING, Any

from pystorm.engine.checkpoints import Part
from pystorm.engine.frames import Kind
from pystorm.engine.retries import History
from pystorm.engine.streak import FAILING_AFTER
from pystorm.engine.watermarks import InputWatermark, Mark
from pystorm.topology.hooks import defines
from pystorm.topology.retry import Reject
from pystorm.worker.host import Stopping

if TYPE_CHECKING:
    from pystorm.worker.checkpointed.guarded import GuardedBolt

_RUN_TIMERS = 128


class Timekeeper:
    def __init__(self, task: "GuardedBolt") -> None:
        self._task = task
        plan = task.host.plan
        sources = {edge.source for edge in task.me.inputs} & plan.timed
        self.input = InputWatermark(each for id in sources for each in plan.components[id].tasks)
        self.watermark = -inf
        self.last_finite = -inf
        """What is saved: a later run may have more input."""
        self.furthest = -inf
        self.held_at = inf
        self._sent = Mark()
        self._failed_in_a_row = 0
        self.any_fired = False
        self._last_error: Exception | None = None

    def restore(self, parts: Sequence[Part]) -> None:
        self.watermark = self.last_finite = min((each.watermark for each in parts), default=-inf)
        if parts and self._task.me.stateful:
            self.furthest = max(max(each.watermark, each.furthest) for each in parts)

    def for_input(self, history: History | None) -> float:
        """The watermark by which a tuple is late."""
        return max(self.last_finite, min(self.furthest, history.watermark if history else inf))

    def advance(self) -> None:
        """Follow the inputs' watermark, but not past a tuple that is still to be processed."""
        task, at = self._task, max(self.input.mark.at, self.furthest)
        if task.me.id in task.host.readdressing or task.unread:
            return
        if at > self.watermark:
            at = min([at, *(tup.timestamp for tup in task.unfinished())])
        if at > self.watermark:
            before, self.watermark = self.last_finite, at
            if at < inf:
                task.stats.watermark = self.last_finite = at
            self.fire(True, at, before)
            heeds = defines(task.component, "on_watermark") and not (at == inf and task.settled)
            if heeds and (error := task.aside("on_watermark", (at,), task.present())) is not None:
                task.give_up(error, "raised in on_watermark")
        self.pass_on()

    def pass_on(self) -> None:
        task = self._task
        # In a finite topology the end frame says the rest, after `end_of_input`.
        at = self.last_finite if task.host.plan.finite else self.watermark
        # A task that still has rows to emit is not idle, or others would leave it behind.
        mark = Mark(min(at, self.held_at), self.input.mark.idle and self.held_at == inf)
        if mark != self._sent:
            with task.lock:
                task.seal()
                task.outbox.mark(Kind.WATERMARK, tuple(mark))
            self._sent = mark

    def fire_due(self) -> float:
        """Returns the epoch time of the next timer of the clock."""
        task = self._task
        if task.tables is None or task.end_sent or task.component is None:
            return inf
        timers = task.tables.timers
        if timers.next_at(True) <= self.watermark:
            self.fire(True, self.watermark, self.last_finite)
        if timers.next_at(False) <= (now := task.now()):
            self.fire(False, now, self.last_finite)
        return timers.next_at(False)

    def fire_the_rest(self) -> None:
        self.advance()
        self.watermark = inf
        for event_time in (True, False):
            self.fire(event_time, inf, self.last_finite)
        if (
            self._last_error is not None
            and not self.any_fired
            and not isinstance(self._last_error, Reject)
        ):
            self._task.give_up(self._last_error, "raised on every timer")

    def fire(self, event_time: bool, until: float, earliest: float) -> None:
        """What the timers emit is given no time before `earliest`, which would make it late."""
        task = self._task
        if not task.tables or task.timers.next_at(event_time) > until:
            return
        task.take_turn()  # Those calls may yet cancel a timer.
        due = task.timers.take_due(event_time, until)
        while self._fire_run(due, event_time, earliest):
            task.timers.fit()

    def _fire_run(
        self, due: Iterator[tuple[Any, float]], event_time: bool, earliest: float
    ) -> bool:
        """A run shares the work on the tables, as one of tuples does. Returns whether to go on."""
        task, error = self._task, None
        keys: list[Any] = []
        with task.keys_at_hand(keys):
            for key, at in islice(due, _RUN_TIMERS):
                if task.stopping:
                    raise Stopping
                keys.append(key)
                time = max(float(at), earliest) if event_time and at < inf else task.present()
                error = task.calls.attempt(partial(task.call_aside, "on_timer", (key, at), time))
                if error is not None:
                    break
                self._failed_in_a_row, self.any_fired = 0, True
        if error is not None:
            self._failed(key, at, time, error)
        return error is not None or len(keys) == _RUN_TIMERS

    def _failed(self, key: Any, at: float, time: float, error: Exception) -> None:
        task, self._last_error = self._task, error
        if not isinstance(error, Reject):
            self._failed_in_a_row += 1
            if self._failed_in_a_row >= FAILING_AFTER or task.policy.exhausted == "halt":
                task.give_up(error, "keeps raising in a timer")
                task.pause(0)
            task.report(error)
        if (again := task.aside("on_timer_failed", (key, at, error), time, key)) is not None:
            task.give_up(again, "raised in on_timer_failed")
