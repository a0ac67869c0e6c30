"""The half of a bolt task that faces the bolt: it calls the hooks, and settles what they did."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from math import inf
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from pystorm.engine.roots import UNTRACKED
from pystorm.topology.components import BATCH_HOOKS, ONLY_FOR_BATCHES
from pystorm.topology.errors import PystormError
from pystorm.topology.hooks import defines, is_async
from pystorm.topology.retry import Reject, Retry
from pystorm.topology.stand_in import StandIn, refusal
from pystorm.topology.tuples import Root, Tuple
from pystorm.worker.acking import ACKED, Acks, Delivery
from pystorm.worker.batch_calls import BatchCalls
from pystorm.worker.batches import AnyBatch, Batch
from pystorm.worker.bolt_output import BoltOutput
from pystorm.worker.failures import Failures
from pystorm.worker.fast_emit import Cursor
from pystorm.worker.host import Stopping
from pystorm.worker.inputs import Inputs
from pystorm.worker.task import NOTHING_DUE, Task

if TYPE_CHECKING:
    from pystorm.worker.async_calls import AsyncCalls, Call


class BoltCaller(Task):
    _acks_class, _output_class = Acks, BoltOutput

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.inputs = Inputs(self)
        self.acks = self._acks_class(self)
        self._output = self._output_class(self, self.acks)
        self._failures = Failures(self, self.acks)
        self._failures.policy = self._declared.template.retry  # type: ignore[attr-defined]
        self.emit, self.emit_rows = self._output.emit, self._output.emit_rows
        self.emit_groups, self.ack_all = self._output.emit_groups, self.acks.ack_all
        self.emit_batch = self._output.emit_batch
        self.ack: Callable[[Any], None] = self.acks.ack
        self.fail: Callable[[Any], None] = self.acks.fail
        self.hooks: dict[str, Callable[[Any], Any]] = {}
        template = self._declared.template
        by_batch = any(defines(template, hook) for hook in BATCH_HOOKS)
        self._batches = BatchCalls(self, template) if by_batch else None
        self._async_calls: AsyncCalls | None = None
        if type(self.cursor) is not Cursor:
            from pystorm.worker import async_calls

            self._async_calls = async_calls.AsyncCalls(self, template)
            self.ack = lambda tup: self.effect(self.acks.ack, self.acks.resolve(tup))
            self.fail = lambda tup: self.effect(self.acks.fail, self.acks.resolve(tup))
        self.reset_timeout = self.acks.reset_timeout
        self.cursor.tup = self._no_input = Tuple((), 0, Delivery("", "", -1, 0.0), ACKED)
        self._attend_at = NOTHING_DUE
        self._attends = defines(template, "attend")
        self._resume_at = -inf

    @property
    @abstractmethod
    def _outside_ended(self) -> bool:
        """No more input can come, except round a cycle."""

    @property
    def policy(self) -> Retry:
        return self._failures.policy

    @property
    def acks_on_return(self) -> bool:
        return bool(self.component.auto_ack and not self.component.acks_later)

    @property
    def concurrent(self) -> bool:
        """Its calls of `process` overlap."""
        return self._async_calls is not None

    @property
    def watermark(self) -> float:
        """Without checkpoints there is no event time, so nothing is late."""
        return -inf

    def stamp(self, at: float) -> None:
        raise PystormError("stamp needs event time. Give a spout one, with event_time=.")

    def dead_letter(self, values: Any, reason: str, stream: str | None = None) -> None:
        root = self.cursor.tup._root if self.on_own_thread() else UNTRACKED
        self.effect(self._keep_for, root, values, reason, stream)

    def _keep_for(self, root: Root, values: Any, reason: str, stream: str | None) -> None:
        with self.lock:
            self.keep_record(values, reason, lambda: self.acks.release(root, hold), stream)
            hold = self.acks.hold(root)

    def set_aside(self, values: Any, error: Exception, timestamp: float | None) -> None:
        raise PystormError("set_aside needs checkpoints. Without them, raise the error.")

    def timestamps(self) -> list[float]:
        return self.times_of(self._current_batch("timestamps"))

    def as_arrived(self, row: int) -> Any:
        batch = self._current_batch("as_arrived")
        return batch.as_arrived(range(batch.count)[row])

    def _current_batch(self, method: str) -> AnyBatch:
        if not self._batches or not self._batches.current:
            raise PystormError(f"{method}() {ONLY_FOR_BATCHES}")
        return self._batches.current

    def times_of(self, batch: AnyBatch) -> list[float]:
        return batch.times()

    def guard(self, call: Callable[[], None], alone: bool) -> None:
        """Make a call with a batch, which has one row if it is `alone`."""
        call()

    def turn_key(self, tup: Tuple) -> Hashable:
        """Async calls with the same key, other than None, take turns."""
        return None

    def tries_again(self, error: Exception, failures: int) -> bool:
        """Whether an async call that has raised is made again in its place."""
        return False

    def wait_for_mail(self) -> None:
        """In the middle of a step."""
        if self.stopping:
            raise Stopping
        self.pauses += 1
        self.flush()
        self.bell.wait(NOTHING_DUE)

    def conclude(self, calls: "Sequence[Call]") -> None:
        """Carry out what these async calls have done."""
        self._output.enter(None)
        for call in calls:
            if call.error is None:
                for effect in call.stage:
                    effect()
                if self.acks_on_return:
                    self.acks.ack(call.tup)
            elif not isinstance(call.error, Exception):
                raise call.error
            elif self.component.auto_fail or isinstance(call.error, Reject):
                self.acks.fail(call.tup, call.error)
            else:
                self.report(call.error)
            call.error = None
        with self.lock:
            self._judge(self.monotonic())
            self._output.leave()

    def request_commit(self) -> None:
        """There is none without checkpoints."""

    def is_outage(self, error: BaseException) -> bool:
        return self._failures.policy.is_outage(error)

    def stop(self) -> None:
        if self._async_calls:
            self._async_calls.cancel()
        with self.lock:
            self._judge(self.monotonic())
        if not self.host.plan.checkpointed:
            self._failures.keep_waiting()
        super().stop()

    def seal(self) -> None:
        super().seal()
        self._output.sealed()

    def _initialized(self) -> None:
        bolt = self.component
        self.hooks = {hook: self.call(getattr(bolt, hook)) for hook in BATCH_HOOKS}
        self._process = self.call(bolt.process)
        if not self._batches and is_async(bolt.process):
            from pystorm.worker.async_calls import with_timeout

            self._coroutine = with_timeout(bolt, self.settings.patience_secs)
            self._process = self.call(self._coroutine)
        self._attend_at = self.monotonic() if self._attends else NOTHING_DUE
        self._failures.policy = bolt.retry
        self._install()
        if not defines(bolt, "ack"):
            bolt.ack = self.ack

    def _install(self) -> None:
        """The generated `emit` cannot stage, so calls that overlap have their class's own."""
        self.acks.automatic = bool(self._batches or (self.acks_on_return and not self.concurrent))
        self._output.install(bool(self._batches), generated=not self.concurrent)

    def _new_cursor(self) -> Cursor:
        template: Any = self._declared.template
        by_batch = any(defines(template, hook) for hook in BATCH_HOOKS)
        if self.bell.has_loop and not by_batch and is_async(template.process):
            from pystorm.worker.async_calls import CallCursor

            return CallCursor()
        return Cursor()

    def _handle_batch(self, batch: Batch) -> None:
        assert self._batches is not None
        began, tuples = self._enter(None), None
        if (error := self._batches.attempt(batch)) is not None:
            self._batches.process(tuples := batch.tuples(), error)
        self._leave(began, batch.component, batch.stream, batch.count, tuples)

    def _handle(self, tuples: list[Tuple], batch: int | None) -> None:
        """`batch` is the root batch of all the tuples, if they are known to have one."""
        began = self._enter(batch)
        if self._batches:
            self._batches.process(tuples)
        elif self._async_calls and self.concurrent:
            self._async_calls.start(self._usable(tuples), self._coroutine)
        else:
            self._process_each(self._usable(tuples))
        if self._attends:
            self._attend(lambda _, ended: self.component.attend(ended))
        self._leave(began, tuples[0].component, tuples[0].stream, len(tuples), tuples)

    def _usable(self, tuples: list[Tuple]) -> list[Tuple]:
        if not StandIn.exists:
            return tuples
        errors = [refusal(tup.values) for tup in tuples]
        for tup, error in zip(tuples, errors, strict=True):
            if error:
                self.raised(tup, error)
        return [tup for tup, error in zip(tuples, errors, strict=True) if not error]

    def _enter(self, batch: int | None) -> float:
        self._output.enter(batch)
        self._undisturbed = True
        return self.monotonic()

    def _leave(
        self, began: float, source: str, stream: str, count: int, tuples: list[Tuple] | None
    ) -> None:
        now, stats = self.monotonic(), self.stats
        with self.lock:
            self.cursor.tup = self._no_input
            if tuples is None:
                self.acks.close_batch(source, stream, count)
            elif not self.concurrent:
                self.acks.close(tuples, self._undisturbed)
            self._judge(now)
            self._output.leave()
        first: Any = tuples and tuples[0]._origin
        if tuples and first.among_others:
            for origin, own in Counter(map(attrgetter("_origin"), tuples)).items():
                stats.count("executed", origin.component, origin.stream, own)
        else:
            stats.count("executed", source, stream, count)
        stats.busy_secs += now - began
        stats.latency.observe((now - began) / count, count)

    def _process_each(self, tuples: list[Tuple]) -> None:
        cursor, process, remaining = self.cursor, self._process, iter(tuples)
        while True:
            try:
                for tup in remaining:
                    cursor.tup = tup
                    process(tup)
                return
            except Exception as error:
                self.raised(cursor.tup, error)

    def raised(self, tup: Tuple, error: Exception) -> None:
        self._undisturbed = False
        undecided = not tup._state
        if undecided and (self.component.auto_fail or isinstance(error, Reject)):
            self.acks.fail(tup, error)
            return
        self.report(error)
        with self.lock:
            self.acks.keep_open(tup)

    def _judge(self, now: float) -> None:
        if self._failures.judge(now) and now >= self._resume_at:
            self._resume_at = now + self.streak.next_pause()
            self.bell.ring()
        if self._failures.exhausted:
            # An id that outlived its error would be taken for that of the next.
            waiting = self._async_calls.under_way if self._async_calls else ()
            self._failures.exhausted &= {id(call.error) for call in waiting}

    def _attend(self, call: Callable[[str, bool], Any]) -> None:
        try:
            secs = call("attend", self._outside_ended)
        except Exception as error:
            self.report(error)
            secs = self.streak.next_pause()
        self._attend_at = NOTHING_DUE if secs is None else self.monotonic() + secs

    def _without_input(self, hook: str, *arguments: Any) -> Any:
        self._output.enter(None)
        try:
            return self.call(getattr(self.component, hook))(*arguments)
        finally:
            with self.lock:
                self._output.leave()

    def _renew(self) -> None:
        """Replace the instance, whose connections may be dead, unless it holds part of a result."""
        if self.component is not None and self.me.awaits_end and self.stats.acked:
            if self.host.plan.finite:
                return
            self.host.spoil(f"Bolt {self.me.id!r} lost its memory when it was initialized afresh")
        if self._async_calls:
            self._async_calls.finish(leave=0)
        try:
            if self.component is not None:
                self._without_input("cleanup")
        except Exception as error:
            self.report(error)
        self.component = None
        try:
            self.start()
        except Exception as error:
            if self.host.plan.finite and not self.is_outage(error):
                self.give_up(error, "failed to initialize")
            else:
                self.report(error)
