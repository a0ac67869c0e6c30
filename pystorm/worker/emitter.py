"""The half of a task that takes what its component emits, and sends it on as credit allows.

A task belongs to one executor thread, which alone runs user hooks and `step`. Other threads come in
through `emit`, `ack` and `flush`, and `lock` orders them. Only appends to `capture` go without it.
"""

import logging
import os
import random
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from time import sleep
from typing import Any, Final

from pystorm.cluster.messages import TaskStats
from pystorm.engine.blocks import Block, Entry
from pystorm.engine.capture import Capture, OutStream
from pystorm.engine.frames import Credit, Mail
from pystorm.engine.outbox import Outbox
from pystorm.engine.tally import Tally
from pystorm.topology.columns import checked_columns
from pystorm.topology.components import DEFAULT_STREAM, Component
from pystorm.topology.errors import EmitError
from pystorm.topology.hooks import defines
from pystorm.topology.settings import read_settings, with_defaults
from pystorm.topology.tuples import values_class
from pystorm.worker.bell import Bell
from pystorm.worker.fast_emit import Cursor, FastEmit, Form
from pystorm.worker.host import Host, Stopping

LOSS: Final = object()
"""Mail that says that messages were lost, or a worker was, somewhere in the topology."""
_HEAVY_BYTES = 256 << 10
_CREDIT_POLL_SECS = 0.002


class Emitter(ABC):
    def __init__(
        self, host: Host, id: int, bell: Bell, on_own_thread: Callable[[], bool], generation: int
    ) -> None:
        self.host = host
        self.generation = generation
        self.monotonic, self.now = host.clock.monotonic, host.clock.time
        self.id = id
        self.bell = bell
        self.on_own_thread = on_own_thread
        self.me = host.plan.owners[id]
        self.index = id - self.me.first_task
        self._declared = host.topology.declarations[self.me.id]
        self._conf = with_defaults(host.topology.config | self._declared.config)
        self.settings = read_settings(self._conf)
        self.logger = logging.getLogger(f"pystorm.component.{self.me.id}")
        # Users seed the global generator, and two tasks that drew equal edges would cancel out.
        self.new_id = partial(random.Random(os.urandom(16)).getrandbits, 64)

        self.lock = threading.RLock()
        self.mail: deque[Any] = deque()
        self._control: deque[Any] = deque()
        self.capture = Capture(host.plan, self.me.id)
        # A bolt that gathers is told of the end, unless totals would rule out retries after it.
        totals = any(each.awaits_end for each in host.plan.components.values())
        gathers = getattr(self._declared.template, "acks_later", False) and not totals
        self.tally = Tally(parks=self.me.awaits_end or gathers)
        self.outbox = self._new_outbox(generation)
        self.cursor = self._new_cursor()
        self.cursor.unheard, self.cursor.stage = 0, None
        self.stats = TaskStats(id)
        self.tap: Callable[[Block], None] | None = None
        """Sees what is emitted, while someone wants a sample."""
        self.component: Any = None
        self.done = self.retired = False
        self.flushed_at = self.monotonic()
        self.seals = 0
        self.holding_back = False
        """The call under way may yet raise, and have its emits taken back."""
        self.touched_untracked = False
        self.fast: FastEmit | None = None
        self._throttled = False
        self._cleaning_up = False

    @abstractmethod
    def _dispatch(self, blocks: list[Block]) -> None:
        """Hand emitted rows to the outbox. The lock is held."""

    @abstractmethod
    def _replies(self) -> Sequence[Mail]:
        """The reports and credits that are due. The lock is held."""

    @property
    def stopping(self) -> bool:
        return self.retired or self.host.stopping

    def refuse_emits(self, refuse: bool = True) -> None:
        self._cleaning_up = refuse
        self._throttle(refuse)

    def install_emit(self, form: Form, general: Callable[..., Any]) -> None:
        emit = general
        if stream := self.capture.streams.get(DEFAULT_STREAM):
            self.fast = FastEmit(form, stream, self.cursor, self.on_own_thread, general)
            self.fast.generate(self.capture.lanes)
            emit = self.fast.emit
        component: Component = self.component
        if not defines(component, "emit"):
            vars(component)["emit"] = emit

    def deliver(self, mail: Any) -> None:
        if type(mail) is Credit:
            self._control.append(mail)
            if not self.outbox.blocked:
                return
        else:
            if mail is LOSS:
                self._control.append(mail)
            self.mail.append(mail)
        self.bell.ring()

    def seal(self) -> None:
        """Make frames of the rows emitted so far. The lock is held."""
        if self.holding_back and not self.on_own_thread():
            return
        self.seals += 1
        if blocks := self.capture.take(emitter_is_paused=self.on_own_thread()):
            self._note_emitted(blocks)
            self._dispatch(blocks)

    def flush(self) -> None:
        with self.lock:
            self.seal()
            # Credit is read after the frames are queued: whoever delivers more then sees that they
            # wait, and rings.
            while self._control:
                if (control := self._control.popleft()) is LOSS:
                    self._after_loss()
                else:
                    self.outbox.grant(control)
            if mail := [*self.outbox.release(), *self._replies()]:
                self.host.post(mail)
            self.flushed_at = self.monotonic()

    def nudge(self, now: float) -> None:
        """From the worker's timer: send what has waited too long behind user code."""
        waiting = self.capture or self.tally or (self._control and self.outbox.blocked)
        if (
            waiting
            and now - self.flushed_at >= self.host.flush_secs
            and self.lock.acquire(blocking=False)
        ):
            try:
                self.flush()
                self.cursor.room = 0
                if self.outbox.blocked:
                    self._throttle(True)
            finally:
                self.lock.release()
            self.bell.ring()

    def put(
        self, out: OutStream, row: list[Any], root: Any, direct_task: Any, need_task_ids: bool
    ) -> list[int] | None:
        """Add one captured row."""
        if out.addressed or need_task_ids or direct_task is not None:
            targets = self._address(out, row, direct_task)
            self.effect(self.capture.log.append, Entry(out.name, row, root, targets))
            self.bell.ring()
            return list(targets) if need_task_ids else None
        if not self.on_own_thread():
            self.capture.log.append(Entry(out.name, row, root))
            self.bell.ring()
        elif out.logged or self.cursor.stage is not None:
            self.effect(self.capture.log.append, Entry(out.name, row, root))
        else:
            self.cursor.traced = True
            row.append(root)
            out.flat += row
        return None

    def put_rows(self, out: OutStream, rows: Sequence[Any], roots: Sequence[Any]) -> None:
        """Add many rows, or none if one of them is at fault."""
        in_order = not out.logged or self.capture.may_skip_log(out)
        plain = in_order and self.cursor.stage is None and self.on_own_thread()
        if plain and self.capture.add_rows(out, rows, roots):
            self.cursor.traced = True
            return
        frozen = [self.capture.freeze(out, values) for values in rows]
        for row, root in zip(frozen, roots, strict=True):
            self.put(out, row, root, None, False)

    def put_columns(
        self, out: OutStream, columns: Any, roots: Sequence[Any] | None, root: Any
    ) -> int:
        """Add rows, or none if one of them is at fault. Without `roots`, each has `root`.

        Returns how many there were.
        """
        lists = checked_columns(self.me.id, columns, out.name, out.fields)
        count = self.checked_count(len(lists[0]), roots)
        if count and self._takes_blocks(out) and (frozen := self.capture.freeze_columns(lists)):
            self.effect(
                self._add_block, Block(out.name, frozen, roots or [root], one_root=not roots)
            )
        elif count:
            self.put_rows(out, list(zip(*lists, strict=True)), roots or [root] * count)
        return count

    def put_arrow(self, out: OutStream, given: Any, roots: Sequence[Any] | None, root: Any) -> int:
        from pystorm.engine import arrow

        try:
            batch = arrow.capture(given, out.fields)
            pieces = [] if batch is None or not len(batch) else list(arrow.pieces(batch))
        except EmitError as error:
            raise EmitError(
                f"{self.me.id!r} cannot emit that batch on stream {out.name!r}: {error}."
            ) from None
        count = self.checked_count(len(batch) if pieces else 0, roots)
        if pieces and not self._takes_blocks(out):
            return self.put_columns(out, arrow.to_columns(batch), roots, root)
        for start, piece in pieces:
            own = roots[start : start + len(piece)] if roots else [root]
            self.capture.weight += piece.nbytes
            self.effect(self._add_block, Block(out.name, (), own, arrow=piece, one_root=not roots))
        return count

    def checked_count(self, count: int, roots: Sequence[Any] | None) -> int:
        if roots is not None and len(roots) != count:
            what = "tup_ids" if self.me.is_spout else "timestamps"
            raise EmitError(
                f"{self.me.id!r} emitted {count} rows with {len(roots)} {what}. Give one each."
            )
        return count

    def _takes_blocks(self, out: OutStream) -> bool:
        return not out.logged and self.on_own_thread()

    def _add_block(self, block: Block) -> None:
        if self.capture.streams[block.stream].flat or self.capture.log or self.capture.lanes:
            with self.lock:
                self.seal()
        self.capture.blocks.append(block)

    def effect(self, action: Callable[..., Any], *arguments: Any) -> None:
        """Do something for user code that must not happen if a staged call goes on to raise."""
        if self.on_own_thread():
            if (stage := self.cursor.stage) is not None:
                stage.append(partial(action, *arguments))
                return
            self.cursor.traced = True
        action(*arguments)

    def make_room(self) -> bool:
        """Before an emit, without the lock: wait while what was emitted has nowhere to go.

        Returns whether it had to flush.
        """
        if not self._throttled and self.capture.weight < _HEAVY_BYTES:
            return False
        if self.cursor.stage is not None and self.bell.has_loop and self.on_own_thread():
            return False
        if self._cleaning_up:
            message = f"{self.me.id!r} emitted after it had stopped. Use end_of_input."
            # On another thread, the exception may well go unseen.
            if self.done and self.host.plan.finite and not self.on_own_thread():
                self.host.fail(
                    f"{message} A bolt that emits from threads must wait for them there."
                )
            raise EmitError(message)
        self.flush()
        own = self.on_own_thread()
        while self.outbox.blocked and not (own and self._outbox_is_dead):
            if self.stopping:
                raise Stopping if own else EmitError(f"{self.me.id!r} is being stopped.")
            (self.bell.wait if own else sleep)(_CREDIT_POLL_SECS)
            self.flush()
        self._throttle(self._cleaning_up)
        self.bell.ring()
        return True

    @property
    def _outbox_is_dead(self) -> bool:
        return False

    def dispatch_now(self, blocks: list[Block], known: tuple[int, ...]) -> list[tuple[int, Block]]:
        return self.outbox.dispatch(blocks, known, self.tally, self.now())

    def _new_cursor(self) -> Cursor:
        return Cursor()

    def _new_outbox(self, generation: int) -> Outbox:
        host = self.host
        return Outbox(
            host.plan,
            self.id,
            generation,
            nearby=host.nearby,
            new_edge=self.new_id,
            exact_shuffle=self.settings.exact_shuffle,
            custom=lambda bolt, edge: host.topology.declarations[bolt].inputs[edge],
        )

    def _address(self, out: OutStream, row: list[Any], task: Any) -> list[int]:
        if out.direct != (task is not None):
            fix = "Pass direct_task=." if out.direct else "Declare it as Stream(..., direct=True)."
            raise EmitError(
                f"{self.me.id!r} emitted {'without' if out.direct else 'with'} a direct_task on "
                f"stream {out.name!r}, which is {'' if out.direct else 'not '}direct. {fix}"
            )
        if out.direct and (not hasattr(task, "__index__") or task not in self.host.plan.owners):
            raise EmitError(
                f"{self.me.id!r} emitted to direct_task {task!r}, and there is no such task. "
                "Take one from context.task_ids(component)."
            )
        with self.lock:
            if not out.logged:
                out.logged = True
                self._throttle(self._throttled)
            targets = self.outbox.choose(out.name, row, None if task is None else int(task))
            out.addressed = True
        return targets

    def _throttle(self, throttled: bool) -> None:
        self._throttled = throttled
        if self.fast:
            self.fast.set_open(not throttled)

    def _note_emitted(self, blocks: list[Block]) -> None:
        for block in blocks:
            self.stats.count("emitted", self.me.id, block.stream, len(block))
            if tap := self.tap:
                tap(block)
            if self.host.observer or self.settings.debug:
                named = values_class(self.me.streams[block.stream].fields)
                rows = list(map(named, block.values()))
                if self.host.observer:
                    self._observe(
                        partial(self.host.observer.emitted, self.me.id, block.stream, rows)
                    )
                for row in rows if self.settings.debug else ():
                    self.logger.info("Task %d emits on %s: %r", self.id, block.stream, row)

    def _observe(self, tell: Callable[[], None]) -> None:
        tell()

    def _after_loss(self) -> None:
        self.outbox.resync()
        untracked = self.touched_untracked or self.outbox.sent_untracked
        if untracked and any(each.awaits_end for each in self.host.plan.components.values()):
            self.host.spoil(f"A crash may have lost untracked tuples of {self.me.id!r}")
