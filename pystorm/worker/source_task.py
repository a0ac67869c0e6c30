"""What a spout's task does in either mode: take its emits, and ask it for more."""

from collections.abc import Callable, Iterable, Sequence
from inspect import isawaitable
from math import inf
from typing import Any

from pystorm.cluster.messages import Phase
from pystorm.engine.frames import Mail
from pystorm.topology.errors import PystormError
from pystorm.topology.hooks import is_async
from pystorm.topology.retry import Retry
from pystorm.worker import fast_emit
from pystorm.worker.task import Task

DEFAULT_RETRY = Retry()
CHORES_SECS = 0.05
_ASKING_SECS = 0.004
_DRAIN_PATIENCE_SECS = 1.0
_SHORTEST_REST_SECS = 0.00005


class SourceTask(Task):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._active = self.finished = False
        self._emitted_at = self._gather_until = self.monotonic()
        self._chores_at = self._resume_at = float("-inf")
        self.cursor.room = self._granted = 0
        self._call: Any = None
        """An `async def next_tuple` that is under way."""
        self._cancel_at = inf

    def emit(
        self,
        values: Any = None,
        tup_id: Any = None,
        stream: str | None = None,
        direct_task: int | None = None,
        need_task_ids: bool = False,
        tup: Any = None,
    ) -> list[int] | None:
        self.make_room()
        out = self.capture.stream(stream)
        row = self.capture.freeze(out, tup if values is None else values)
        self.cursor.room -= 1
        return self.put(out, row, tup_id, direct_task, need_task_ids)

    def emit_rows(
        self, rows: Iterable[Any], tup_ids: Iterable[Any] | None, stream: str | None
    ) -> None:
        self.make_room()
        out, rows = self.capture.stream(stream), list(rows)
        ids = [None] * len(rows) if tup_ids is None else list(tup_ids)
        self.checked_count(len(rows), ids)
        self.put_rows(out, rows, ids)
        self.cursor.room -= len(rows)

    def emit_batch(self, arrow: bool, given: Any, tup_ids: Any, stream: str | None) -> None:
        self.make_room()
        put = self.put_arrow if arrow else self.put_columns
        ids = None if tup_ids is None else list(tup_ids)
        count = put(self.capture.stream(stream), given, ids, None)
        self.cursor.room -= count

    def demand(self) -> int:
        return max(self.cursor.room, 1)

    def drpc_requests(self) -> list[tuple[str, str]]:
        return self.host.desk.take(self, self.demand())

    def finish(self) -> None:
        self.finished = True
        self.bell.ring()

    def set_partition(self, partition: Any) -> None:
        """Only event time tells partitions apart."""

    def emit_watermark(self, at: float, partition: Any) -> None:
        raise PystormError(
            f"{self.me.id!r} has no event time. Give it one, with set_spout(..., event_time=)."
        )

    def is_outage(self, error: BaseException) -> bool:
        return DEFAULT_RETRY.is_outage(error)

    def tell(self, hook: str, tell: Callable[[Any], Any], items: Iterable[Any]) -> None:
        """Call one of the spout's hooks with each item."""
        remaining = iter(items)
        while True:
            try:
                for item in remaining:
                    tell(item)
                return
            except Exception as error:
                self.raised(error, hook)

    def raised(self, error: Exception, hook: str) -> None:
        outage, now = self.is_outage(error), self.monotonic()
        # An iterator that has raised may skip or end early, which would pass for the real end.
        if self.host.plan.finite and not outage:
            self.give_up(error, f"raised in {hook}")
        else:
            self.report(error)
        if hook == "next_tuple":
            self.streak.failed(now, hook, is_retry=False, outage=True, raised=True)
            self._resume_at = now + self.streak.next_pause()

    def _initialized(self) -> None:
        self._next_tuple = self.call(self.component.next_tuple)
        self._awaits = self.bell.has_loop and is_async(self.component.next_tuple)
        self.install_emit(fast_emit.SPOUT, self.emit)

    def _replies(self) -> Sequence[Mail]:
        return ()

    def _follow_phase(self, may_begin: bool) -> None:
        if self._active != (self.host.phase is Phase.ACTIVE and may_begin):
            self._active = not self._active
            hook = "activate" if self._active else "deactivate"
            try:
                self.call(getattr(self.component, hook))()
            except Exception as error:
                self.raised(error, hook)

    def _ask(self, now: float, granted: int) -> float:
        """Call `next_tuple` until it has nothing or there is no room. Returns when to again."""
        if self._call:
            return inf
        cursor, next_tuple = self.cursor, self._next_tuple
        cursor.room = room = self._granted = granted
        if self._awaits:
            self._call = self.bell.loop.create_task(self._ask_on_loop())  # type: ignore[attr-defined]
            self._call.add_done_callback(lambda _: self.bell.ring())
            return inf
        try:
            while True:
                next_tuple()
                if not 0 < cursor.room < room or self.finished:
                    break
                room = cursor.room
        except Exception as error:
            self.raised(error, "next_tuple")
            return now
        return self._asked_at(now)

    async def _ask_on_loop(self) -> None:
        """It may wait for its source as long as it likes: the task goes on with all else."""
        cursor, until = self.cursor, self.monotonic() + _ASKING_SECS
        while True:
            room = cursor.room
            if isawaitable(result := self.component.next_tuple()):
                await result
            if not 0 < cursor.room < room or self.finished or self.monotonic() >= until:
                return

    def _collect_call(self, now: float) -> float:
        """See to an async call that has ended. Returns when to look again."""
        call = self._call
        if call.done():
            self._call, self._cancel_at = None, inf
            if not call.cancelled() and (error := call.exception()) is not None:
                if not isinstance(error, Exception):
                    raise error
                self.raised(error, "next_tuple")
            else:
                rest_until = self._asked_at(now)
                self._resume_at = rest_until if self._emitted_at != now else now
        elif self.host.phase is Phase.DRAIN and not self.me.rewinds:
            self._cancel_at = min(self._cancel_at, now + _DRAIN_PATIENCE_SECS)
            if now >= self._cancel_at:
                call.cancel()
                return inf
        return self._cancel_at

    def _asked_at(self, now: float) -> float:
        cursor, granted, clock = self.cursor, self._granted, self.host.clock
        if self.streak.length:
            self.streak.succeeded()
        if cursor.room < granted or self.woken:
            self._emitted_at, self.woken = now, False
        if cursor.room <= 0:
            return now
        if cursor.room < granted and not self.me.drpc_function:
            # A spout that keeps up with its source would send a tuple or two at a time, and pay
            # for a whole batch with each.
            self._gather_until = now + clock.tuples_gather_secs
        rest = max((now - self._emitted_at) / 4, _SHORTEST_REST_SECS)
        longest = self.component.longest_rest_secs or clock.longest_rest_secs
        return self.monotonic() + min(rest, longest)

    def _inquire(self, question: Callable[[], Any], unknown: Any) -> Any:
        """For the hooks that are polled. In an outage, the next poll is the retry."""
        try:
            return question()
        except Exception as error:
            if not self.is_outage(error):
                raise
            self.report(error)
            return unknown

    def _note_progress(self) -> None:
        progress = self._inquire(self.component.progress, self.stats.progress)
        try:
            done, total = (None, None) if progress is None else progress
            self.stats.progress = None if total is None else (float(done), float(total))  # type: ignore[arg-type]
        except (TypeError, ValueError):
            raise PystormError(
                f"progress() returned {progress!r}. Return two numbers, (done, total), or None."
            ) from None
