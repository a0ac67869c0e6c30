"""Runs one copy of a bolt in checkpointed mode: its restoring, its barriers and its end."""

from math import inf
from typing import Any, Self

from pystorm.engine.alignment import Alignment
from pystorm.engine.blocks import encode_values
from pystorm.engine.checkpoints import Held, Part
from pystorm.engine.frames import Frame, Kind, Notice, Say
from pystorm.engine.retries import History
from pystorm.engine.values import pack, unpack
from pystorm.engine.watermarks import Mark
from pystorm.state.dead_letters import DeadLetter, Owner
from pystorm.topology.context import Context
from pystorm.topology.tuples import Tuple
from pystorm.worker.checkpointed.committer import Committer
from pystorm.worker.checkpointed.guarded import GuardedBolt
from pystorm.worker.checkpointed.tables import Tables
from pystorm.worker.failures import captured
from pystorm.worker.originals import as_arrived


class CheckpointedBolt(GuardedBolt):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._alignment = Alignment(len(self._ending.senders))
        self._committer = Committer(self)
        template: Any = self._declared.template
        self._gather_secs = inf if template.gather_secs is None else template.gather_secs
        self._has_memory = self._introduced = False
        self._marks_wait = template.watermarks_wait
        self._waiting_marks: dict[int, Mark] = {}

    def step(self, now: float) -> float:
        if not self._introduced:
            self._introduced = True
            self._committer.commit_up_to(inf)
        self._read_notices()
        timer_at = inf
        if not self.outbox.blocked and self.component is not None:
            if self.timed and not self.end_sent:
                self._time.advance()
            timer_at = self._time.fire_due()
        wake_at = super().step(now)
        if self._gathered_since is not None and not self.outbox.blocked:
            if now >= (gather_until := self._gathered_since + self._gather_secs):
                self._emit_gathered()
                self.flush()
            else:
                wake_at = min(wake_at, gather_until)
        if self.tables and not self.end_sent and not self.outbox.blocked and self.component:
            timer_at = self.timers.next_at(False)
        return min(wake_at, self.monotonic() + (timer_at - self.now()))

    def successor(self, generation: int) -> Self:
        heir = super().successor(generation)
        heir._time.any_fired = self._time.any_fired
        return heir

    def stop(self) -> None:
        try:
            super().stop()
        finally:
            if self.tables and self.retired:
                self.tables.close()

    def send_end(self, complete: bool, *more: Any) -> None:
        self._emit_gathered()
        super().send_end(complete, *more)

    def _restore(self) -> None:
        parts, me, now = self.old_parts, self.me, self.monotonic()
        if me.awaits_end and any(part.volatile for part in parts):
            self._has_memory = True
            self.host.spoil(
                f"Bolt {me.id!r} defines end_of_input and is no StatefulBolt. It lost its memory "
                "when the topology went back to a checkpoint",
                "Keep what it gathers in self.state, and start with --fresh.",
            )
        self._time.restore(self.own_parts)
        if me.stateful:
            self.tables = Tables(self, self._declared.template)
        self._committer.waiting, rescaled = [], len(parts) != me.task_count
        for old, part in enumerate(parts):
            heir = old % me.task_count
            if heir == self.index or (rescaled and Held.TUPLES in part.holds):
                prepared, tuples = self.extras_of(part) or (None, ())
                if prepared and heir == self.index and me.commits:
                    self._committer.waiting.append(prepared)
                for stored in tuples:
                    self._take_up([*stored, part.watermark], heir, now)

    def _take_up(self, stored: list[Any], heir: int, now: float) -> None:
        # Earlier versions stored no watermark with a tuple, and its task's follows for them.
        source, stream, row, at, spent, watermark, *_ = stored
        values = unpack(row)
        if not self.fits(source, stream, values):
            if heir == self.index:
                self.keep_record(values, f"Stream {stream!r} of {source!r} has changed.")
        elif self._failures.owner(source, stream, values, heir) == self.index:
            history = History(spent=spent, watermark=watermark)
            self._failures.take_up(source, stream, values, at, history, now)

    def _initialize(self, component: Any, context: Context) -> None:
        tables, careful = self.tables, self.calls.careful
        if tables:
            vars(component).update(state=tables.keyed, broadcast_state=tables.broadcast)
            tables.enter()
        self._no_input._origin.times = [self.present()]
        super()._initialize(component, context)
        if tables:
            tables.refuse_shortcuts(component)
            tables.leave()
        careful = careful if self._introduced else self.me.id in self._commit.careful
        self.calls.set_careful(careful, tables.all if tables else ())

    def _vouch(self, now: float) -> None:
        """There is no ledger to tell."""

    def _heed(self, notice: Notice) -> None:
        if notice.say is Say.BARRIER:
            self._checkpoint(notice.number)
        if notice.say is not Say.COMMITTED:
            return
        self._committer.commit_up_to(notice.number)
        # The generation's first checkpoint comes before any tuple.
        past_it = notice.number > self.generation + 1
        if self.calls.careful and past_it and self.monotonic() > self.calls.careful_until:
            with self.lock:
                self.seal()
                self.calls.set_careful(False, self.tables.all if self.tables else ())
                if self.component is not None:
                    self._process = self._hook
                    self._install()

    def _consume(self, frame: Frame, began: float) -> float:
        if self.transient or frame.source in self._transient_senders:
            return super()._consume(frame, began) if frame.kind is Kind.DATA else began
        if self._alignment.defers(frame):
            return began
        gathering = self._marks_wait and self._batches and self._batches.frames
        if frame.kind is Kind.WATERMARK and gathering:
            self._waiting_marks[frame.source] = Mark(*frame.marks)
            return began
        if frame.kind is not Kind.DATA:
            self._run_batches()
        if frame.kind is Kind.DATA:
            self.settled, self._has_memory = False, True
        elif frame.kind is Kind.BARRIER:
            if (deferred := self._alignment.barrier(frame.source)) is not None:
                self._checkpoint(frame.marks[0])
                self.mail.extendleft(reversed(deferred))
            return self.monotonic()
        elif frame.kind is Kind.WATERMARK:
            self._time.input.heard(frame.source, Mark(*frame.marks))
            self._time.advance()
            return self.monotonic()
        elif frame.kind is Kind.END:
            complete, news = frame.marks
            self.settled &= not news
            if complete:
                self._time.input.ended(frame.source)
                self.bell.ring()
        return super()._consume(frame, began)

    def _run_batches(self) -> float:
        now = super()._run_batches()
        if not self._waiting_marks:
            return now
        while self._waiting_marks:
            self._time.input.heard(*self._waiting_marks.popitem())
        # At once, as a barrier or an end frame may be next and must not overtake them.
        self._time.advance()
        return self.monotonic()

    def _consider_ending(self, now: float) -> float:
        return inf if self.transient else super()._consider_ending(now)

    @property
    def _has_totals(self) -> bool:
        return True

    def _patience_secs(self) -> float:
        """A drain need not wait for held tuples, as the next run has them."""
        return super()._patience_secs() if self._ending.complete else 0.0

    def _give_totals(self) -> None:
        # Nothing that raises from here on is tried again, so there is no more need to stage.
        self._time.fire_the_rest()
        self._emit_gathered()
        self.calls.set_careful(False, self.tables.all if self.tables else ())
        if self.settled:
            self._totals_given = True
        else:
            super()._give_totals()
            # A barrier may come before the end frame leaves.
            self.settled = self._untold = True
        if self.tables:
            self.timers.clear()
        self._has_memory = False

    def _checkpoint(self, number: int) -> None:
        # One checkpoint runs at a time, so this barrier shows that the last has committed.
        self._committer.commit_up_to(number - 1)
        if not self.transient:
            self._finish_calls()
            self._emit_gathered()
        part = Part(watermark=self._time.last_finite, furthest=self._time.furthest)
        prepared = self._committer.prepare(number, part)
        with self.lock:
            unfinished = () if self.transient else self.unfinished()
            tuples = [self._stored(t) for t in unfinished if t.task not in self._transient_senders]
            self._pass_barrier(number)
        part.holds += [Held.TUPLES] * bool(tuples)
        part.volatile = self.me.awaits_end and self._has_memory
        if self.tables:
            self.tables.save(part)
        self._save(number, part, pack([prepared, tuples]) if prepared or tuples else b"")

    def _stored(self, tup: Tuple) -> list[Any]:
        history = tup._origin.history or History()  # type: ignore[attr-defined]
        row, watermark = encode_values(captured(as_arrived(tup))), self._time.for_input(history)
        return [tup.component, tup.stream, row, tup.timestamp, history.spent, watermark]

    def request_commit(self) -> None:
        self._committer.sated = True
        self.say(Say.HURRY)

    def _work(self, now: float) -> float:
        # No barrier can come before the last has committed, so waiting for that holds none up.
        return inf if self._committer.sated and self._committer.waiting else super()._work(now)

    def dead_letter(self, values: Any, reason: str, stream: str | None = None) -> None:
        self.keep_record(values, reason, stream=stream)
        if self._committer.committing and self.on_own_thread():
            self.write_letters()

    def _store_letters(self, owner: Owner, letters: list[DeadLetter]) -> None:
        """A commit that is repeated finds its work done, and would not make its letters again."""
        if self._committer.committing:
            self._keep_patiently(owner, letters)
        else:
            super()._store_letters(owner, letters)
