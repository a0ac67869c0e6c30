"""Runs one copy of a spout in checkpointed mode.

A spout that can rewind is made afresh in each generation. One that cannot would lose its place, so
it lives on, and what it emitted since the checkpoint is sent again from memory.
"""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from math import inf, isnan
from typing import Any, NamedTuple, Self

from pystorm.cluster.messages import Phase
from pystorm.engine.blocks import Block
from pystorm.engine.capture import OutStream
from pystorm.engine.checkpoints import Held, Part
from pystorm.engine.frames import Kind, Notice, Say
from pystorm.engine.roots import MAX_BATCH
from pystorm.engine.values import pack, unpack
from pystorm.engine.watermarks import Mark
from pystorm.state.dead_letters import DeadLetter, FileName, Owner
from pystorm.topology.columns import checked_columns
from pystorm.topology.context import Context
from pystorm.topology.errors import EmitError, Halt, PystormError
from pystorm.topology.hooks import defines
from pystorm.worker.checkpointed.member import Member, Uncommitted
from pystorm.worker.checkpointed.source_time import SourceTime
from pystorm.worker.errors import shorten
from pystorm.worker.letterbox import Replay
from pystorm.worker.source_task import CHORES_SECS, SourceTask
from pystorm.worker.task import NOTHING_DUE

# Sinks gather output until a commit, so spouts wait for one that is this late.
_OVERDUE_SECS = 5.0
_MOST_KEPT_ROWS = 1_000_000
_MOST_KEPT_BYTES = 128 << 20
_UNKNOWN = {None: True}
"""The backlog of a source that cannot be reached."""


class Sent(NamedTuple):
    rows: int
    stream: str
    at: float
    block: Block | None
    """Kept if it may have to be sent again, or its ids told. Its `roots` are the ids."""
    stamped: Block | None


def _has_ids(sent: Sent) -> bool:
    return sent.block is not None and sent.block.roots.count(None) < len(sent.block.roots)


class CheckpointedSpout(Member, SourceTask):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        template = self._declared.template
        self._hears = {hook for hook in ("ack", "fail", "committed") if defines(template, hook)}
        if self.transient:
            self._hears = set()
        self._keeps = not self.transient and (
            bool(self._hears - {"committed"} or self.host.observer) or not self.me.rewinds
        )
        self._sent = Uncommitted[Sent]()
        self._to_redo = Uncommitted[Callable[[], Any]]()
        """For a spout that lives on: what a rollback undoes, other than its emits."""
        self._time: SourceTime | None = None
        self._positions: dict[Any, Any] = {}
        self._snapshot: tuple[int, bytes] | None = None
        self._mark = Mark()
        self._barrier_at, self._asked_until = inf, -inf
        self._awaited_since = inf
        self._kept_rows = 0
        self._may_begin = self._caught_up = self._hurried = self._emitted = False

    def successor(self, generation: int) -> Self:
        if self.me.rewinds or self.retired or self.transient:
            heir = super().successor(generation)
            heir._sent = self._sent
            return heir
        self.generation = generation
        return self

    def set_partition(self, partition: Any) -> None:
        if self._time and partition != self._time.partition:
            with self.lock:
                self.seal()
                self._time.partition = partition

    def put_columns(self, out: OutStream, columns: Any, roots: Any, root: Any) -> int:
        if not (self._time and self._time.calls_function and self._takes_blocks(out)):
            return super().put_columns(out, columns, roots, root)
        given = checked_columns(self.me.id, columns, out.name, out.fields)
        with self.lock:
            self.seal()
            count = super().put_columns(out, given, roots, root)
            # At once, as the spout may go on to change the values.
            if blocks := self.capture.take(emitter_is_paused=True):
                self._note_emitted(blocks)
                self._time.given = given if len(blocks) == 1 else None
                try:
                    self._dispatch(blocks)
                finally:
                    self._time.given = None
        return count

    def emit_watermark(self, at: float, partition: Any) -> None:
        if self._time is None:
            super().emit_watermark(at, partition)
        elif not isinstance(at, int | float) or isnan(at):
            raise PystormError(f"A watermark must be epoch seconds, not {at!r}.")
        else:
            with self.lock:
                self._time.watermark.reached(partition, at, self.monotonic())

    def dead_letter(self, values: Any, reason: str, tup_id: Any = None) -> None:
        with self.lock:
            self.keep_record(values, reason)
            if tup_id is not None and self._keeps:
                self._sent.open.append(Sent(0, "", 0, Block("", (), [tup_id]), None))

    def step(self, now: float) -> float:
        call_at = inf
        if self._call:
            call_at = self._collect_call(now)
            if not self._call:
                self._look_if_caught_up(self._emitted_at != now)
        # In the middle of a call, its position may not agree with what it has emitted.
        if self._call and self.me.rewinds:
            return self._await_call(now)
        self.stalls["call"], self._awaited_since = None, inf
        self._read_notices()
        while self.mail:
            for letter, values, _ in self.read_replay(self.mail.popleft()):
                self._replay(letter.stream, values, letter.direct_to)
        self._follow_phase(self._may_begin)
        wake_at, blocked = NOTHING_DUE, self.outbox.blocked
        full = self._kept_rows >= min(_MOST_KEPT_ROWS, _MOST_KEPT_BYTES / self.outbox.row_bytes)
        held_up = blocked or full or now - self._barrier_at >= _OVERDUE_SECS
        asked = self._active and not (self.finished or held_up) and now >= self._resume_at
        self._asked_until = inf if asked else min(self._asked_until, now)
        if self._active and not self.finished and not held_up:
            wake_at = max(self._resume_at, self._gather_until)
            if now >= wake_at:
                wake_at = self._ask(now, min(self.outbox.welcome_rows(), MAX_BATCH))
                if not self._call:
                    self._look_if_caught_up(self._emitted_at != now)
        if full:
            self._hurry()
        if now >= self._chores_at:
            self._chores(now)
        self.flush()
        if self.letters.due_at <= now:
            self.write_letters()
        if not self.end_sent and (self.finished or self.host.phase is Phase.DRAIN):
            self._consider_ending()
        return (
            now
            if blocked and not self.outbox.blocked
            else min(wake_at, call_at, self.letters.due_at)
        )

    def _await_call(self, now: float) -> float:
        self.flush()
        if self.notices:
            self._awaited_since = min(self._awaited_since, now)
            if now - self._awaited_since >= _OVERDUE_SECS:
                self.stalls["call"] = (
                    "A checkpoint is waiting for next_tuple to return. Put a timeout on its await."
                )
        return now + _OVERDUE_SECS

    @property
    def _outbox_is_dead(self) -> bool:
        return self._joined != self.generation

    def _restore(self) -> None:
        parts, lives_on = self.old_parts, self.component is not None
        own = parts[self.index] if len(parts) == self.me.task_count else None
        self._may_begin = self._caught_up = self._hurried = self.end_sent = self.done = False
        self._barrier_at, self._mark = inf, Mark()
        if lives_on:
            return
        self._sent.abandon()
        self.stats.pending = 0
        if self.timed:
            highest = max((part.watermark for part in parts), default=-inf)
            self._time = SourceTime(self, self._declared, highest)
        self.finished = own is not None and own.finished_in == self.host.launch.start.run
        if self.me.rewinds:
            self._positions = self._merged_positions(own)
        elif self.host.plan.finite and not self.finished and any(part.volatile for part in parts):
            raise Halt(
                "It was cut off before its end, and would now start from the top, so tuples would "
                "count twice. Give it snapshot and restore, and start with --fresh."
            )

    def _merged_positions(self, own: Part | None) -> dict[Any, Any]:
        """Where tasks disagree on a partition, each goes on from what it said itself."""
        merged: dict[Any, Any] = {}
        for part in self.old_parts:
            for partition, position in (self.extras_of(part) or {}).items():
                if merged.setdefault(partition, position) != position and own is None:
                    raise Halt(
                        f"It must keep its {len(self.old_parts)} tasks, as two of them saved "
                        f"different positions for partition {partition!r}."
                    )
        return merged | ((own and self.extras_of(own)) or {})

    def _initialize(self, component: Any, context: Context) -> None:
        super()._initialize(component, context)
        if self._positions:
            self.call(component.restore)(unpack(pack(self._positions)))

    def _rejoined(self) -> None:
        """Also before there is an instance: the task may have been made for a past generation."""
        failed: list[Any] = []
        with self.lock:
            self.seal()
            self._control.clear()
            self.outbox = self._new_outbox(self._commit.generation)
            self.refuse_emits(False)
            self._kept_rows = self.stats.pending = 0
            for sent in self._sent.abandon():
                assert sent.block is not None
                ids = sent.block.roots
                if "fail" in self._hears and None not in ids:
                    failed += ids
                else:
                    self._send([sent])
        for redo in self._to_redo.abandon():
            redo()
        if failed:
            if self._time:
                self._time.watermark.rewind()
            self.finished = False
            self._decide(failed, "fail")

    def _dispatch(self, blocks: list[Block]) -> None:
        self._emitted = True
        now, time = self.monotonic(), self._time
        self._send([Sent(len(b), b.stream, now, b, time.stamp(b) if time else b) for b in blocks])

    def _send(self, batches: list[Sent]) -> None:
        self.settled = False
        rows = sum(sent.rows for sent in batches)
        self.stats.pending += 0 if self.transient else rows
        # A spout that rewinds is owed nothing for tuples without ids.
        keeps = self._keeps and (not self.me.rewinds or any(map(_has_ids, batches)))
        self._kept_rows += rows * keeps
        self._sent.open += (
            batches if keeps else [sent._replace(block=None, stamped=None) for sent in batches]
        )
        self.dispatch_now([sent.stamped for sent in batches if sent.stamped], ())

    def _store_letters(self, owner: Owner, letters: list[DeadLetter]) -> None:
        super()._store_letters(owner, letters)
        self._to_redo.open.append(partial(self._store_letters, owner, letters))

    def _begin_replay(self, name: FileName, letters: int) -> Replay:
        self._to_redo.open.append(partial(self._begin_replay, name, letters))
        return super()._begin_replay(name, letters)

    def _replay(self, stream: str | None, values: list[Any], to: tuple[str, int] | None) -> None:
        tasks = self.host.plan.components[to[0]].tasks if to else None
        self.emit(values, None, stream, tasks[to[1] % len(tasks)] if to and tasks else None)

    def _heed(self, notice: Notice) -> None:
        if notice.say is Say.BARRIER:
            self._checkpoint(notice.number)
        elif notice.say is Say.COMMITTED:
            self._barrier_at, self._hurried = inf, False
            self._may_begin |= notice.caught_up or self.me.id in self.host.plan.bootstrap_spouts

    def _checkpoint(self, number: int) -> None:
        self._barrier_at = self.monotonic()
        self._chores(self._barrier_at)
        part, extras = Part(caught_up=self._caught_up), b""
        if self.me.rewinds:
            positions = self.call(self.component.snapshot)()
            extras = self._encode(positions)
            self._snapshot = number, extras
            part.holds = [Held.POSITIONS] if positions else []
            if positions:
                part.shown = shorten(str(self.component.describe_snapshot(positions)), 200)
        with self.lock:
            self._pass_barrier(number)
            self._sent.barrier(number)
        if self._time and self._time.watermark.highest < inf:
            part.watermark = self._time.watermark.highest
        if self.finished and (self.end_sent or not self._emitted):
            part.finished_in = self.host.launch.start.run
        # A spout that hears of acks is taken to remember them.
        part.volatile = self._emitted and not (
            self.me.rewinds or self.transient or self._hears or part.finished_in
        )
        self._save(number, part, extras)
        self._to_redo.barrier(number)

    def _encode(self, positions: Any) -> bytes:
        if not isinstance(positions, Mapping):
            raise Halt(f"snapshot() returned {positions!r}. Return {{partition: position}}.")
        try:
            return pack(dict(positions))
        except EmitError as error:
            raise Halt(f"What snapshot() returned cannot be saved: {error}.") from None

    def _committed(self, number: int) -> None:
        super()._committed(number)
        self._to_redo.committed(number)
        for sent in self._sent.committed(number):
            self.stats.pending -= 0 if self.transient else sent.rows
            if sent.rows:
                self.stats.count("acked", self.me.id, sent.stream, sent.rows)
                self.stats.latency.observe(self.monotonic() - sent.at, sent.rows)
            self._kept_rows = max(self._kept_rows - sent.rows * (sent.block is not None), 0)
            if sent.block and ("ack" in self._hears or self.host.observer):
                self._decide([id for id in sent.block.roots if id is not None], "ack")
        if self._snapshot and self._snapshot[0] <= number and "committed" in self._hears:
            positions, self._snapshot = unpack(self._snapshot[1]), None
            self.tell("committed", self.call(self.component.committed), [positions])

    def _decide(self, ids: Iterable[Any], hook: str) -> None:
        if self.host.observer:
            self.host.observer.decided(self.me.id, ids, hook == "ack")
        if hook in self._hears and self.component is not None:
            self.tell(hook, self.call(getattr(self.component, hook)), ids)

    def _chores(self, now: float) -> None:
        self._chores_at = now + CHORES_SECS
        self._note_progress()
        if self._time and not self.end_sent:
            with self.lock:
                self.seal()
                if (backlog := self._inquire(self.component.backlog, _UNKNOWN)) is _UNKNOWN:
                    return
                asked_until = self._asked_until if self._active else -inf
                mark = self._time.watermark.current(backlog, asked_until, self.monotonic())
                if mark.at > self._mark.at or mark.idle != self._mark.idle:
                    self._mark = mark
                    if -inf < mark.at < inf:
                        self.stats.watermark = mark.at
                    self.outbox.mark(Kind.WATERMARK, tuple(mark))

    def _look_if_caught_up(self, was_dry: bool) -> None:
        if self.me.id in self.host.plan.bootstrap_spouts and not self._caught_up:
            backlog = self._inquire(self.component.backlog, _UNKNOWN)
            self._caught_up = was_dry if backlog is None else not any(backlog.values())
            if self._caught_up:
                self.say(Say.HURRY)

    def _hurry(self) -> None:
        if not self._hurried:
            self._hurried = True
            self.say(Say.HURRY)

    def _consider_ending(self) -> None:
        # A spout may emit from `ack`, so its input has not ended before it has had them all.
        if "ack" in self._hears and self._sent:
            self._hurry()
        elif not self.mail and not self._call:
            self._chores(self.monotonic())
            self.send_end(complete=self.finished)
