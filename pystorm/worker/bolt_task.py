"""Runs one copy of a bolt: feeds it frames and ticks, and sees its input end."""

from collections.abc import Sequence
from itertools import islice
from math import inf
from typing import Any

from pystorm.engine.blocks import Block
from pystorm.engine.credits import Receiver
from pystorm.engine.ending import Ending
from pystorm.engine.frames import Frame, Kind, Mail
from pystorm.state.dead_letters import FileName
from pystorm.topology.components import TICK_COMPONENT, TICK_STREAM
from pystorm.topology.hooks import defines
from pystorm.topology.tuples import Tuple, values_class
from pystorm.worker.acking import ACKED, Delivery
from pystorm.worker.bolt_caller import BoltCaller
from pystorm.worker.inputs import RUN_ROWS, calls_of
from pystorm.worker.task import NOTHING_DUE

_MAX_WAITING_RETRIES = 20_000
_MAX_WAITING_RETRIES_IN_OUTAGE = 1000
_HELD_POLL_SECS = 0.02
_VOUCHES_PER_TIMEOUT = 16


class BoltTask(BoltCaller):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        host, plan = self.host, self.host.plan
        self._ending = Ending(plan, self.id)
        self._receiver = Receiver(self.id, len(self._ending.senders))
        self._transient_senders = {
            task for id in plan.transient for task in plan.components[id].tasks
        }
        # A cycle drains only if what comes round again is served before what is new.
        in_cycle = {task for id in plan.cycle(self.me.id) for task in plan.components[id].tasks}
        self._served_first = in_cycle | self._transient_senders
        self._back_mail: list[Frame] = []
        self._tick_at = NOTHING_DUE
        self._vouch_at = -inf
        self._in_hand: Sequence[int] = ()
        self._last_seen = (0, 0)
        self._totals_given = self._giving_totals = False
        if self.me.awaits_end and host.launch.resumed and not plan.checkpointed:
            host.spoil(f"Bolt {self.me.id!r} defines end_of_input, and a crash took its memory")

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
        super()._initialized()
        if self.settings.tick_secs and not self._totals_given:
            self._tick_at = self.monotonic() + self.settings.tick_secs

    @property
    def _outside_ended(self) -> bool:
        return self._ending.outside_ended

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

    def _finish_calls(self) -> None:
        self._run_batches()
        if self._async_calls:
            self._async_calls.finish(leave=0)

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
