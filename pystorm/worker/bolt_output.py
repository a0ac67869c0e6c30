"""A bolt task's emits: what each is anchored to, and which root batches they keep open."""

from collections.abc import Iterable, Sequence
from typing import Any

from pystorm.engine.blocks import Block
from pystorm.engine.capture import OutStream
from pystorm.engine.frames import Cause
from pystorm.engine.lanes import Lanes
from pystorm.engine.outbox import BACK_EDGE_BYTES
from pystorm.engine.roots import UNTRACKED
from pystorm.state.dead_letters import Owner
from pystorm.topology.components import DEFAULT_STREAM
from pystorm.topology.retry import Retry
from pystorm.worker import fast_emit
from pystorm.worker.acking import Acks
from pystorm.worker.letterbox import make_letter
from pystorm.worker.task import Task

_CELLS_PER_TARGET = 2048
_OVERFLOW = (
    f"The back edge of a cycle overflowed: over {BACK_EDGE_BYTES >> 20} MiB were waiting on it. "
    "Emit less into the cycle, or lower topology.max.spout.pending."
)


class BoltOutput:
    def __init__(self, task: Task, acks: Acks) -> None:
        self._task = task
        self._acks = acks
        self._auto_anchor = True
        # Finding the root batches of outgoing rows takes a pass over them, which is spared while
        # every input is of one known batch. `_batches` covers the rows since the last seal, and
        # `_current` the input being processed. A None in them means "look".
        self._current: set[int | None] = set()
        self._batches: set[int | None] = set()
        subscribers = task.host.plan.subscribers(task.me.id)
        self._full_cells = _CELLS_PER_TARGET * max(
            2, *(bolt.task_count for bolt, _ in subscribers), 0
        )
        self._is_heard = any(edge.stream == DEFAULT_STREAM for _, edge in subscribers)

    def install(self, by_rows: bool, generated: bool) -> None:
        """Give a fresh instance of the bolt the quickest `emit` that suits it."""
        task = self._task
        self._auto_anchor = bool(task.component.auto_anchor)
        if not generated:
            return
        form = self._form()
        # Those who watch the emits expect all of them, in order.
        if not (task.host.observer or task.settings.debug):
            form = form._replace(keeps=self._is_heard)
            # What a failed `process_rows` emitted is taken back, which lanes do not allow.
            if not by_rows and task.fast is None:
                task.capture.lanes = Lanes.of(task.host.plan, task.me.id, DEFAULT_STREAM)
        task.install_emit(form, self.emit)

    def emit(
        self,
        values: Any = None,
        stream: str | None = None,
        anchors: Iterable[Any] | None = None,
        direct_task: int | None = None,
        need_task_ids: bool = False,
        tup: Any = None,
    ) -> list[int] | None:
        task = self._task
        throttled = task.make_room()
        out = task.capture.stream(stream)
        if task.capture.lanes and not throttled:
            self._leave_lanes(out)
        row = task.capture.freeze(out, tup if values is None else values)
        if anchors is None and self._auto_anchor and task.on_own_thread():
            return task.put(out, row, self._current_root(), direct_task, need_task_ids)
        with task.lock:
            return task.put(out, row, self._root_of(anchors), direct_task, need_task_ids)

    def emit_rows(
        self, rows: Iterable[Any], stream: str | None, anchors: Any, timestamps: Any = None
    ) -> None:
        task, rows = self._task, list(rows)
        out, times = self._prepare(stream, timestamps)
        with task.lock:
            task.checked_count(len(rows), times)
            task.put_rows(out, rows, times or [self._root_for(anchors)] * len(rows))

    def emit_batch(
        self, arrow: bool, given: Any, stream: str | None, anchors: Any, timestamps: Any
    ) -> None:
        task = self._task
        out, times = self._prepare(stream, timestamps)
        with task.lock:
            (task.put_arrow if arrow else task.put_columns)(
                out, given, times, self._root_for(anchors)
            )

    def _prepare(self, stream: str | None, timestamps: Any) -> tuple[OutStream, list[float] | None]:
        task = self._task
        task.make_room()
        out = task.capture.stream(stream)
        self._leave_lanes(out)
        timed = timestamps is not None and task.me.id in task.host.plan.timed
        return out, list(map(float, timestamps)) if timed else None

    def _root_for(self, anchors: Any) -> Any:
        automatic = anchors is None and self._auto_anchor and self._task.on_own_thread()
        return self._current_root() if automatic else self._root_of(anchors)

    def emit_groups(self, groups: Iterable[tuple[Any, Sequence[Any]]], stream: str | None) -> None:
        task = self._task
        task.make_room()
        out, rows, roots = task.capture.stream(stream), list[Any](), list[Any]()
        self._leave_lanes(out)
        with task.lock:
            for anchors, group in groups:
                rows += group
                roots += [self._root_of(anchors)] * len(group)
            task.put_rows(out, rows, roots)

    def enter(self, batch: int | None) -> None:
        """Emits will now come of this root batch; None if of several, or of none."""
        with self._task.lock:
            self._current = {batch}
            self._batches.add(batch)

    def leave(self) -> None:
        """The lock is held."""
        self._current = set()
        if self._task.capture.cells() >= self._full_cells:
            self._task.seal()

    def dispatch(self, blocks: list[Block], policy: Retry) -> None:
        known: Any = () if None in self._batches else tuple(self._batches)
        for target, block in self._task.dispatch_now(blocks, known):
            self._overflowed(target, block, policy)

    def sealed(self) -> None:
        self._batches = self._current.copy()

    def _leave_lanes(self, out: OutStream) -> None:
        """Keeping the order between lanes and other rows would cost more than lanes save."""
        task = self._task
        if task.capture.lanes and out.name == DEFAULT_STREAM and task.on_own_thread():
            with task.lock:
                task.seal()
                task.capture.lanes = None
                if task.fast:
                    task.fast.generate(None)

    def _form(self) -> fast_emit.Form:
        return fast_emit.BOLT if self._auto_anchor else fast_emit.BOLT_WITHOUT_AUTO_ANCHOR

    def _current_root(self) -> Any:
        return self._task.cursor.tup._root

    def _root_of(self, anchors: Iterable[Any] | None) -> Any:
        self._batches.add(None)
        return self._acks.root_of(() if anchors is None else anchors)

    def _overflowed(self, target: int, block: Block, policy: Retry) -> None:
        task = self._task
        bolt = task.host.plan.owners[target]
        cause = Cause(
            bolt.id, _OVERFLOW, attempts=policy.attempts, backoff_secs=policy.backoff_secs
        )
        for root in set(block.roots):
            task.tally.fail(root, cause)
        owner = Owner(bolt.id, target - bolt.first_task, bolt.task_count)
        for row, root in zip(block.rows(), block.all_roots(), strict=True):
            if root == UNTRACKED:
                task.letters.add(owner, make_letter(row, task.me.id, block.stream, cause, 1))
