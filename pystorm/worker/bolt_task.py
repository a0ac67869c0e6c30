"""Runs one copy of a bolt: feeds it frames and ticks, and sees its input end."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby, islice, repeat
from operator import itemgetter
from time import monotonic, time
from typing import Any

from pystorm.engine.blocks import Block, decode_body
from pystorm.engine.capture import OutStream
from pystorm.engine.credits import MAX_WINDOW, Receiver
from pystorm.engine.ending import Ending
from pystorm.engine.frames import Cause, Frame, Kind, Mail
from pystorm.engine.lanes import Lanes
from pystorm.engine.roots import INDEX_BITS, UNTRACKED, batches_of, is_retry, union
from pystorm.state.dead_letters import FileName, Owner
from pystorm.topology.components import DEFAULT_STREAM, TICK_COMPONENT, TICK_STREAM, defines
from pystorm.topology.retry import Reject
from pystorm.topology.tuples import Root, Tuple, values_class
from pystorm.worker import fast_emit
from pystorm.worker.acking import ACKED, Acks, Delivery
from pystorm.worker.bell import Bell
from pystorm.worker.failures import Failures
from pystorm.worker.host import Host
from pystorm.worker.letterbox import make_letter
from pystorm.worker.task import FLUSH_SECS, LOSS, NOTHING_DUE, Task

_RUN_ROWS = 512
_RUN_INDEXES = list(range(_RUN_ROWS))
_CELLS_PER_TARGET = 2048
_MAX_WAITING_RETRIES = 20_000
_MAX_WAITING_RETRIES_IN_OUTAGE = 1000
_MAX_JOINED_FRAMES = 256
_HELD_POLL_SECS = 0.02
_VOUCHES_PER_TIMEOUT = 16
_OVERFLOW = "The back edge of a cycle overflowed."


class BoltTask(Task):
    def __init__(self, host: Host, id: int, bell: Bell, on_own_thread: Callable[[], bool]) -> None:
        super().__init__(host, id, bell, on_own_thread)
        plan = host.plan
        self._ending = Ending(plan, id)
        self._receiver = Receiver(id, len(self._ending.senders))
        self._acks = Acks(self)
        self._failures = Failures(self, self._acks)
        self._failures.policy = self._declared.template.retry  # type: ignore[attr-defined]
        self.ack, self.fail = self._acks.ack, self._acks.fail
        self.reset_timeout = self._acks.reset_timeout
        self._named = {
            (edge.source, edge.stream): values_class(
                plan.components[edge.source].streams[edge.stream].fields
            )
            for edge in self.me.inputs
        }
        self._cycle = set(plan.cycle(self.me.id))
        self._back_mail: list[Frame] = []
        self.cursor.tup = self._no_input = Tuple((), 0, Delivery("", "", -1, 0.0), ACKED)
        self._auto_anchor = True
        # Finding the root batches of outgoing rows takes a pass over them, which is spared while
        # every input is of one known batch. `_batches` covers the rows since the last flush, and
        # `_current` the input being processed. A None in them means "look".
        self._current: set[int | None] = set()
        self._batches: set[int | None] = set()
        widest = max((bolt.task_count for bolt, _ in plan.subscribers(self.me.id)), default=1)
        self._full_cells = _CELLS_PER_TARGET * max(widest, 2)
        self._tick_at = NOTHING_DUE
        self._resume_at = self._vouch_at = 0.0
        self._in_hand: Sequence[int] = ()
        self._last_seen = (0, 0)
        self._totals_given = False
        if self.me.awaits_end and host.launch.resumed:
            host.spoil(f"Bolt {self.me.id!r} defines end_of_input, and a crash took its memory")

    def emit(
        self,
        values: Any,
        stream: str | None = None,
        anchors: Iterable[Any] | None = None,
        direct_task: int | None = None,
        need_task_ids: bool = False,
    ) -> list[int] | None:
        throttled = self.make_room()
        out = self.capture.stream(stream)
        if self.capture.lanes and not throttled:
            self._leave_lanes(out)
        row = self.capture.freeze(out, values)
        if anchors is None and self._auto_anchor and self.on_own_thread():
            return self.put(out, row, self.cursor.tup._root, direct_task, need_task_ids)
        with self.lock:
            return self.put(out, row, self._root_of(anchors), direct_task, need_task_ids)

    def emit_rows(
        self, rows: Iterable[Any], stream: str | None, anchors: Iterable[Any] | None
    ) -> None:
        self.make_room()
        out, rows = self.capture.stream(stream), list(rows)
        self._leave_lanes(out)
        with self.lock:
            automatic = anchors is None and self._auto_anchor and self.on_own_thread()
            root = self.cursor.tup._root if automatic else self._root_of(anchors)
            self.put_rows(out, rows, [root] * len(rows))

    def dead_letter(self, values: Any, reason: str) -> None:
        with self.lock:
            root = self.cursor.tup._root if self.on_own_thread() else UNTRACKED
            self.keep_record(values, reason, lambda: self._acks.release(root, hold))
            hold = self._acks.hold(root)

    def is_outage(self, error: BaseException) -> bool:
        return self._failures.policy.is_outage(error)

    def step(self, now: float) -> float:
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
        return wake_at if self.mail else min(wake_at, self._consider_ending(now))

    def stop(self) -> None:
        with self.lock:
            self._judge(monotonic())
        self._failures.keep_waiting()
        super().stop()

    def deliver(self, mail: Any) -> None:
        # A cycle drains only if what comes round again is served before what is new.
        if (
            self._cycle
            and type(mail) is Frame
            and self.host.plan.owners[mail.source].id in self._cycle
        ):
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

    def _initialized(self) -> None:
        bolt = self.component
        self._by_rows = defines(bolt, "process_rows")
        self._process = self.call(bolt.process_rows if self._by_rows else bolt.process)
        self._acks.automatic = bool(bolt.auto_ack) or self._by_rows
        self._auto_anchor = bool(bolt.auto_anchor)
        self._failures.policy = bolt.retry
        form = fast_emit.BOLT if self._auto_anchor else fast_emit.BOLT_WITHOUT_AUTO_ANCHOR
        # Those who watch the emits expect all of them, in order.
        if not (self.host.observer or self.settings.debug):
            edges = (edge for _, edge in self.host.plan.subscribers(self.me.id))
            form = form._replace(keeps=any(edge.stream == DEFAULT_STREAM for edge in edges))
            # What a failed `process_rows` emitted is taken back, which lanes do not allow.
            if not self._by_rows and self._fast is None:
                self.capture.lanes = Lanes.of(self.host.plan, self.me.id, DEFAULT_STREAM)
        self.install_emit(form, self.emit)
        if not defines(bolt, "ack"):
            bolt.ack = self.ack
        if self.settings.tick_secs and not self._totals_given:
            self._tick_at = monotonic() + self.settings.tick_secs

    def _work(self, now: float) -> float:
        """Returns when there will be more to do, if no mail comes."""
        if self.component is None or self.streak.take_renewal(now):
            self._renew()
            if self.component is None:
                self._resume_at = now + self.streak.next_pause()
                return self._resume_at
        if now >= self._tick_at:
            self._tick(now)
        retries, deadline = self._failures.retries, now + FLUSH_SECS
        for tup in retries.due(now):
            self._handle([tup], None)
            if monotonic() >= deadline:
                return now
        most = _MAX_WAITING_RETRIES_IN_OUTAGE if self.streak.failing else _MAX_WAITING_RETRIES
        while (self._back_mail or self.mail) and len(retries) < most:
            item = self._back_mail.pop(0) if self._back_mail else self.mail.popleft()
            if type(item) is Frame:
                now = self._consume(item, now)
            elif type(item) is FileName:
                self._failures.replay(item, now)
            else:
                assert item is LOSS
            if now < self._resume_at:
                return now
            if now >= deadline:
                self.host.behind_at = now
                return now
        return min(self._tick_at, retries.next_at)

    def _consume(self, frame: Frame, began: float) -> float:
        if self._receiver.is_new_sender(frame):
            self._ending.sender_restarted(frame.source)
        if frame.kind is not Kind.DATA:
            if frame.kind in (Kind.END, Kind.ROUND):
                self._ending.heard(frame)
            with self.lock:
                self._receiver.consumed(frame, 0.0)
            return began
        if self._totals_given:
            self.host.fail(
                f"A tuple reached bolt {self.me.id!r} after its end_of_input, so its results are "
                "incomplete. A spout replayed or emitted after it had finished."
            )
            return began
        frames = [frame, *self._more_of_the_same(frame)] if self._by_rows else [frame]
        self._in_hand = frame.batches
        if self._by_rows:
            joined = [tup for each in frames for run in self._runs(each) for tup in run]
            retried = any(is_retry(id << INDEX_BITS) for each in frames for id in each.batches)
            for tuples in _calls(joined, retried):
                self._handle(tuples, None)
        else:
            uniform = len(frame.batches) == 1 and not frame.mixed
            for tuples in self._runs(frame):
                self._handle(tuples, frame.batches[0] if uniform else None)
        now = monotonic()
        with self.lock:
            self._in_hand = ()
            for each in frames:
                self.tally.toggle_edge(each.edge, each.batches)
                self._receiver.consumed(each, (now - began) / len(frames))
        return now

    def _more_of_the_same(self, first: Frame) -> Iterator[Frame]:
        """Waiting data frames, so that `process_rows` pays its cost per call less often."""
        mail, seen = self.mail, 0
        while mail and seen < _MAX_JOINED_FRAMES and not self._back_mail:
            frame = mail[0]
            if type(frame) is not Frame or frame.kind is not Kind.DATA:
                return
            if self._receiver.is_new_sender(frame):
                return
            if frame.source == first.source and frame.position - first.position > MAX_WINDOW:
                return
            seen += 1
            yield mail.popleft()

    def _runs(self, frame: Frame) -> Iterator[list[Tuple]]:
        """The frame's tuples in the order of their emits, a cache-sized run at a time."""
        source = self.host.plan.owners[frame.source].id
        ordered: list[tuple[int, Tuple]] = []
        for part in decode_body(frame.body):
            if frame.mixed and not self.touched_untracked:
                self.touched_untracked = UNTRACKED in part.roots()
            values = map(self._named[source, part.stream], part.rows())
            size = _RUN_ROWS if part.order is None else part.count
            for start in range(0, part.count, size):
                delivery = Delivery(source, part.stream, frame.source, frame.sent_at)
                delivery.part, delivery.rows = part, slice(start, start + size)
                indexes = _RUN_INDEXES if size == _RUN_ROWS else range(size)
                run = map(Tuple, islice(values, size), indexes, repeat(delivery))
                if part.order is None:
                    yield list(run)
                else:
                    ordered += zip(part.order, run, strict=False)
        if ordered:
            yield [tup for _, tup in sorted(ordered, key=itemgetter(0))]

    def _handle(self, tuples: list[Tuple], batch: int | None) -> None:
        """`batch` is the root batch of all the tuples, if they are known to have one."""
        began = monotonic()
        self._enter(batch)
        self._undisturbed = True
        if self._by_rows:
            self._process_rows(tuples)
        else:
            self._process_each(tuples)
        now, count, stats = monotonic(), len(tuples), self.stats
        with self.lock:
            self.cursor.tup = self._no_input
            self._current = set()
            self._acks.close(tuples, self._undisturbed)
            self._judge(now)
        stats.executed += count
        stats.busy_secs += now - began
        stats.latency.observe((now - began) / count, count)
        if self.capture.cells() >= self._full_cells:
            with self.lock:
                self.seal()

    def _process_each(self, tuples: list[Tuple]) -> None:
        cursor, process, remaining = self.cursor, self._process, iter(tuples)
        while True:
            try:
                for tup in remaining:
                    cursor.tup = tup
                    process(tup)
                return
            except Exception as error:
                self._raised(cursor.tup, error)

    def _process_rows(self, tuples: list[Tuple]) -> bool:
        """A call that raises is repeated on each half, until the rows at fault stand alone.

        Returns whether it raised.
        """
        whole = Delivery("", "", -1, 0.0)
        whole.roots = [union([tup._root for tup in tuples])]
        self.cursor.tup = Tuple((), 0, whole)
        with self.lock:
            seals, lengths = self.seals, self.capture.lengths()
        try:
            self._process([tup.values for tup in tuples])
            return False
        except Exception as error:
            with self.lock:
                if seals == self.seals:
                    self.capture.truncate(lengths)
            if len(tuples) == 1 or self.is_outage(error):
                for tup in tuples:
                    self._raised(tup, error)
                return True
            of_whole = error
        half = len(tuples) // 2
        if not any([self._process_rows(tuples[:half]), self._process_rows(tuples[half:])]):
            # No row is at fault, but the rows were processed twice and this is the only sign.
            self.report(of_whole)
        return True

    def _raised(self, tup: Tuple, error: Exception) -> None:
        self._undisturbed = False
        undecided = not tup._state
        if undecided and (self.component.auto_fail or isinstance(error, Reject)):
            self._acks.fail(tup, error)
            return
        self.report(error)
        with self.lock:
            self._acks.keep_open(tup)

    def _judge(self, now: float) -> None:
        if self._failures.judge(now) and now >= self._resume_at:
            self._resume_at = now + self.streak.next_pause()
            self.bell.ring()

    def _enter(self, batch: int | None) -> None:
        with self.lock:
            self._current = {batch}
            self._batches.add(batch)

    def _leave_lanes(self, out: OutStream) -> None:
        """Keeping the order between lanes and other rows would cost more than lanes save."""
        if self.capture.lanes and out.name == DEFAULT_STREAM and self.on_own_thread():
            with self.lock:
                self.seal()
                self.capture.lanes = None
                if self._fast:
                    self._fast.generate(None)

    def _root_of(self, anchors: Iterable[Any] | None) -> Root:
        self._batches.add(None)
        return self._acks.root_of(() if anchors is None else anchors)

    def seal(self) -> None:
        super().seal()
        self._batches = self._current.copy()

    def _dispatch(self, blocks: list[Block]) -> None:
        known: Any = () if None in self._batches else tuple(self._batches)
        self._ending.worked()
        for target, block in self.dispatch_now(blocks, known):
            self._overflowed(target, block)

    def _replies(self) -> Sequence[Mail]:
        return [*self.tally.take(), *self._receiver.take_credits()]

    def _overflowed(self, target: int, block: Block) -> None:
        bolt, policy = self.host.plan.owners[target], self._failures.policy
        cause = Cause(
            bolt.id, _OVERFLOW, attempts=policy.attempts, backoff_secs=policy.backoff_secs
        )
        for root in set(block.roots):
            self.tally.fail(root, cause)
        for row, root in zip(block.rows(), block.roots, strict=True):
            if root == UNTRACKED:
                letter = make_letter(row, self.me.id, block.stream, cause, 1)
                self.letters.add(Owner(bolt.id, target - bolt.first_task, bolt.task_count), letter)

    def _without_input(self, hook: str, *arguments: Any) -> None:
        self._enter(None)
        try:
            self.call(getattr(self.component, hook))(*arguments)
        finally:
            self._current = set()

    def _tick(self, now: float) -> None:
        secs = self.settings.tick_secs or 0
        # Ticks that a slow call has made late are not made up for.
        self._tick_at = max(self._tick_at + secs, now + secs / 2)
        delivery = Delivery(TICK_COMPONENT, TICK_STREAM, -1, time())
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
        busy = self._failures.retries or self._acks.failures or self.letters or self._back_mail
        if busy or self.component is None:
            self.set_done(False)
            return NOTHING_DUE
        if self.me.id in self.host.readdressing or self.mail:
            return now + _HELD_POLL_SECS
        owes_totals = self.me.awaits_end and ending.complete and not self._totals_given
        if owes_totals and ending.input_ended:
            self._give_totals()
            return now
        if not owes_totals and self._acks.awaited_until(self._patience_secs(), now) > now:
            return now + _HELD_POLL_SECS
        with self.lock:
            self.flush()
            if marks := ending.next_round():
                self.outbox.mark(Kind.ROUND, marks, ending.onward)
                return now
        if ending.quiet and not self.end_sent:
            self._tick_at = NOTHING_DUE
            if held := self._acks.count_held():
                self.logger.warning(
                    "The input has ended, and %d tuples that %r kept were never acked or failed. "
                    "Any that are untracked are dropped.",
                    held,
                    self.me.id,
                )
            self.send_end(ending.complete)
        self.set_done(self.end_sent and not self.outbox.blocked)
        return NOTHING_DUE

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
            try:
                self._without_input("end_of_input")
            except Exception as error:
                self.give_up(error, "raised in end_of_input")


def _calls(tuples: list[Tuple], retried: bool) -> Iterable[list[Tuple]]:
    """A call of `process_rows` gets one stream. Batches of retries also stay apart: their spout is
    narrowing down which tuple is at fault."""
    origins = {tup._origin for tup in tuples}
    if not retried and len({(each.component, each.stream) for each in origins}) == 1:
        return [tuples]

    def call_of(tup: Tuple) -> tuple[Any, ...]:
        return tup.component, tup.stream, retried and batches_of([tup._root])

    return [list(run) for _, run in groupby(tuples, call_of)]
