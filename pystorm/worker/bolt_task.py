"""Runs one copy of a bolt: feeds it frames and ticks, and sees its input end."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from itertools import islice
from math import inf
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from pystorm.engine.blocks import Block
from pystorm.engine.credits import Receiver
from pystorm.engine.ending import Ending
from pystorm.engine.frames import Frame, Kind, Mail
from pystorm.engine.roots import UNTRACKED
from pystorm.state.dead_letters import FileName
from pystorm.topology.components import BATCH_HOOKS, TICK_COMPONENT, TICK_STREAM, defines, is_async
from pystorm.topology.errors import PystormError
from pystorm.topology.retry import Reject, Retry
from pystorm.topology.stand_in import StandIn, refusal
from pystorm.topology.tuples import Root, Tuple, values_class
from pystorm.worker.acking import ACKED, Acks, Delivery
from pystorm.worker.batch_calls import BatchCalls
from pystorm.worker.batches import AnyBatch, Batch
from pystorm.worker.bolt_output import BoltOutput
from pystorm.worker.failures import Failures
from pystorm.worker.fast_emit import Cursor
from pystorm.worker.host import Stopping
from pystorm.worker.inputs import RUN_ROWS, Inputs, calls_of
from pystorm.worker.task import NOTHING_DUE, Task

if TYPE_CHECKING:
    from pystorm.worker.async_calls import AsyncCalls, Call

_MAX_WAITING_RETRIES = 20_000
_MAX_WAITING_RETRIES_IN_OUTAGE = 1000
_HELD_POLL_SECS = 0.02
_VOUCHES_PER_TIMEOUT = 16


class BoltTask(Task):
    _acks_class, _output_class = Acks, BoltOutput

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        host, id = self.host, self.id
        self._ending = Ending(host.plan, id)
        self._receiver = Receiver(id, len(self._ending.senders))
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
        # A cycle drains only if what comes round again is served before what is new.
        first = {*host.plan.cycle(self.me.id), *host.plan.transient}
        self._served_first = {task for id in first for task in host.plan.components[id].tasks}
        plan = host.plan
        self._transient_senders = {
            task for id in plan.transient for task in plan.components[id].tasks
        }
        self._back_mail: list[Frame] = []
        self.cursor.tup = self._no_input = Tuple((), 0, Delivery("", "", -1, 0.0), ACKED)
        self._tick_at = self._attend_at = NOTHING_DUE
        self._attends = defines(self._declared.template, "attend")
        self._resume_at = self._vouch_at = float("-inf")
        self._in_hand: Sequence[int] = ()
        self._last_seen = (0, 0)
        self._totals_given = self._giving_totals = False
        if self.me.awaits_end and host.launch.resumed and not host.plan.checkpointed:
            host.spoil(f"Bolt {self.me.id!r} defines end_of_input, and a crash took its memory")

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
        if not self._batches or not self._batches.current:
            raise PystormError(f"timestamps() works only in {', '.join(BATCH_HOOKS)}.")
        return self.times_of(self._batches.current)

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
        with self.lock:
            self._judge(self.monotonic())
            self._output.leave()

    def request_commit(self) -> None:
        """There is none without checkpoints."""

    def is_outage(self, error: BaseException) -> bool:
        return self._failures.policy.is_outage(error)

    def step(self, now: float) -> float:
        if self._async_calls:
            self._async_calls.finish(leave=NOTHING_DUE)
        if now < self._resume_at:
            wake_at = self._resume_at
        else:
            # If it is blocked, the flush below may find the credit that it lacked.
            wake_at = now if self.outbox.blocked else self._work(now)
        with self.lock:
            self._judge(now)
            self.flush()
        if self.letters:
            if self.letters.due_at <= now:
                self.write_letters()
                return now
            wake_at = min(wake_at, self.letters.due_at)
        if self.outbox.blocked:
            return self.letters.due_at
        if self._async_calls and self._async_calls.has_news:
            return now
        return wake_at if self.mail else min(wake_at, self._consider_ending(now))

    def stop(self) -> None:
        if self._async_calls:
            self._async_calls.cancel()
        with self.lock:
            self._judge(self.monotonic())
        if not self.host.plan.checkpointed:
            self._failures.keep_waiting()
        super().stop()

    def deliver(self, mail: Any) -> None:
        if self._served_first and type(mail) is Frame and mail.source in self._served_first:
            self._back_mail.append(mail)
            self.bell.ring()
        else:
            super().deliver(mail)

    def nudge(self, now: float) -> None:
        if now >= self._vouch_at and self.lock.acquire(blocking=False):
            try:
                self._vouch(now)
            finally:
                self.lock.release()
        super().nudge(now)

    def seal(self) -> None:
        super().seal()
        self._output.sealed()

    def _vouch(self, now: float) -> None:
        """A frame is reported only at its end, so slow work on one would pass for a hang. An edge
        of zero changes no checksum, and shows the spout that its batches are moving."""
        self._vouch_at = now + self.settings.timeout_secs / _VOUCHES_PER_TIMEOUT
        tup = self.cursor.tup
        if (seen := (tup._origin.serial, tup._index)) != self._last_seen:
            self._last_seen = seen
            self.tally.toggle_edge(0, self._in_hand)
        plan = self.host.plan
        if self.me.awaits_end and plan.finite and (self._giving_totals or not self._totals_given):
            self.tally.await_end(task for task, owner in plan.owners.items() if owner.is_spout)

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
        if self.settings.tick_secs and not self._totals_given:
            self._tick_at = self.monotonic() + self.settings.tick_secs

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

    def _dispatch(self, blocks: list[Block]) -> None:
        self._ending.worked()
        self._output.dispatch(blocks, self._failures.policy)

    def _replies(self) -> Sequence[Mail]:
        return [*self.tally.take(), *self._receiver.take_credits()]

    def _work(self, now: float) -> float:
        """Returns when there will be more to do, if no mail comes."""
        if self.component is None or self.streak.take_renewal(now):
            self._renew()
            if self.component is None:
                self._resume_at = now + self.streak.next_pause()
                return self._resume_at
        if now >= self._tick_at:
            self._tick(now)
        if now >= self._attend_at or self.woken:
            self.woken = False
            self._attend(self._without_input)
        retries, deadline = self._failures.retries, now + self.host.flush_secs
        while retries.next_at <= now:
            due = list(
                islice(retries.due(now), min(RUN_ROWS, self._batches.size) if self._batches else 1)
            )
            for tuples in calls_of(due, retried=False):
                self._handle(tuples, None)
            if self.monotonic() >= deadline:
                return now
        most = _MAX_WAITING_RETRIES_IN_OUTAGE if self.streak.failing else _MAX_WAITING_RETRIES
        while (self._back_mail or self.mail) and len(retries) < most:
            item = self._back_mail.pop(0) if self._back_mail else self.mail.popleft()
            if type(item) is Frame:
                now = self._consume(item, now)
            elif type(item) is FileName:
                self._failures.replay(item, now)
            if now < self._resume_at:
                return now
            if now >= deadline:
                if self.mail:
                    self.host.behind_at = now
                return now
        if self._batches and now >= self._batches.due_at:
            self._run_batches()
        return min(
            self._tick_at,
            self._attend_at,
            retries.next_at,
            self._batches.due_at if self._batches else inf,
        )

    def _consume(self, frame: Frame, began: float) -> float:
        if self._receiver.is_new_sender(frame):
            self._ending.sender_restarted(frame.source)
        if frame.kind is not Kind.DATA:
            self._run_batches()
            if frame.kind in (Kind.END, Kind.ROUND):
                self._ending.heard(frame)
                if self._attends:
                    self._attend(self._without_input)
            with self.lock:
                self._receiver.consumed(frame, 0.0)
            return began
        if self._totals_given and frame.source not in self._transient_senders:
            self.host.fail(
                f"A tuple reached bolt {self.me.id!r} after its end_of_input, so its results are "
                "incomplete. A spout replayed or emitted after it had finished."
            )
            return began
        if self._batches:
            with self.lock:
                self._receiver.consumed(frame, None)
            return self._run_batches() if self._batches.add(frame, began) else began
        self._in_hand = frame.batches
        uniform = len(frame.batches) == 1 and not frame.mixed
        for tuples in self.inputs.runs(frame):
            self._handle(tuples, frame.batches[0] if uniform else None)
        now = self.monotonic()
        with self.lock:
            self._in_hand = ()
            self.tally.toggle_edge(frame.edge, frame.batches)
            self._receiver.consumed(frame, now - began)
        return now

    def _run_batches(self) -> float:
        """Process the frames that are gathered. Returns the time."""
        began = self.monotonic()
        if not self._batches or not (frames := self._batches.frames):
            return began
        self._in_hand = [batch for frame in frames for batch in frame.batches]
        for batch, retried in self._batches.take():
            if retried:
                for tuples in calls_of(batch.tuples(), retried=True):
                    self._handle(tuples, None)
            else:
                self._handle_batch(batch)
        now = self.monotonic()
        with self.lock:
            self._in_hand = ()
            for frame in frames:
                self.tally.toggle_edge(frame.edge, frame.batches)
            self._receiver.worked(now - began)
        return now

    def _handle_batch(self, batch: Batch) -> None:
        assert self._batches is not None
        began, tuples = self._enter(None), None
        if error := self._batches.attempt(batch):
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

    def _finish_calls(self) -> None:
        self._run_batches()
        if self._async_calls:
            self._async_calls.finish(leave=0)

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

    def _attend(self, call: Callable[[str, bool], Any]) -> None:
        try:
            secs = call("attend", self._ending.outside_ended)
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

    def _tick(self, now: float) -> None:
        secs = self.settings.tick_secs or 0
        # Ticks that a slow call has made late are not made up for.
        self._tick_at = max(self._tick_at + secs, now + secs / 2)
        delivery = Delivery(TICK_COMPONENT, TICK_STREAM, -1, self.now())
        tick = Tuple(values_class(("rate_secs",))([secs]), 0, delivery, ACKED)
        try:
            self._without_input("process_tick", tick)
        except Exception as error:
            self.report(error)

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

    def _consider_ending(self, now: float) -> float:
        """Returns when to look again."""
        ending = self._ending
        if not ending.outside_ended:
            self.set_done(False)
            return NOTHING_DUE
        busy = self._failures.retries or self.acks.failures or self.letters or self._back_mail
        under_way = (self._batches and self._batches.frames) or (
            self._async_calls and self._async_calls.under_way
        )
        if busy or under_way or self.component is None:
            self.set_done(False)
            return NOTHING_DUE
        if self.me.id in self.host.readdressing or self.mail:
            return now + _HELD_POLL_SECS
        owes_totals = self._has_totals and ending.complete and not self._totals_given
        if owes_totals and ending.input_ended:
            self._give_totals()
            return now
        if not owes_totals and self.acks.awaited_until(self._patience_secs(), now) > now:
            return now + _HELD_POLL_SECS
        with self.lock:
            self.flush()
            if marks := ending.next_round():
                self.outbox.mark(Kind.ROUND, marks, ending.onward)
                return now
        if ending.quiet and not self.end_sent:
            self._tick_at = NOTHING_DUE
            self._warn_of_held()
            self.send_end(ending.complete)
        self.set_done(self.end_sent and not self.outbox.blocked)
        return NOTHING_DUE

    def _warn_of_held(self) -> None:
        if held := self.acks.count_held():
            self.logger.warning(
                "The input has ended, and %d tuples that %r kept were never acked or failed. %s",
                held,
                self.me.id,
                "They stay in the checkpoint."
                if self.host.plan.checkpointed
                else "Any that are untracked are dropped.",
            )

    @property
    def _has_totals(self) -> bool:
        return self.me.awaits_end

    def _patience_secs(self) -> float:
        """How long to wait for an answer to a held tuple, which may come only with a tick."""
        ticking = self._tick_at != NOTHING_DUE and defines(self.component, "process_tick")
        return self.settings.timeout_secs + ((self.settings.tick_secs or 0) if ticking else 0)

    def _give_totals(self) -> None:
        self._totals_given = True
        self._tick_at = NOTHING_DUE
        if self.host.spoiled:
            self.host.fail(self.host.spoiled)
        if not self.host.stopping:
            self._giving_totals = True
            try:
                self._without_input("end_of_input")
            except Exception as error:
                self.give_up(error, "raised in end_of_input")
            self._giving_totals = False
