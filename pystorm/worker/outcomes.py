"""What a spout task does with a decided tuple: tell the spout, retry it, or keep it."""

from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from pystorm.engine.blocks import Block, Entry
from pystorm.engine.frames import Cause
from pystorm.engine.ledger import Batch
from pystorm.engine.retries import History, RetryQueue
from pystorm.state.dead_letters import FileName
from pystorm.topology.hooks import defines
from pystorm.worker.letterbox import Replay, make_letter
from pystorm.worker.task import Task

if TYPE_CHECKING:
    from pystorm.worker.spout_task import SpoutTask


class Sent(NamedTuple):
    """What the ledger keeps with a batch. The block's `roots` are the tuples' ids."""

    block: Block
    histories: Sequence[History] | None = None


class Outcomes:
    def __init__(self, task: "SpoutTask") -> None:
        self._task = task
        self._hooks: dict[str, Any] = {}
        self.retries = RetryQueue[tuple[Entry, History]]()

    def listen(self, spout: Any) -> None:
        defined = (hook for hook in ("ack", "fail") if defines(spout, hook))
        self._hooks = {hook: self._task.call(getattr(spout, hook)) for hook in defined}

    @property
    def replays_itself(self) -> bool:
        return "fail" in self._hooks

    def acked(self, batch: Batch[Sent], rows: Collection[int], now: float) -> None:
        task, (block, histories) = self._task, batch.payload
        task.stats.count("acked", task.me.id, block.stream, len(rows))
        task.stats.latency.observe(now - batch.opened_at, len(rows))
        if "ack" in self._hooks or histories or task.host.observer:
            ids = block.roots if len(rows) == len(block) else [block.roots[row] for row in rows]
            if histories:
                ids = _without_replays(ids)
            if task.host.observer:
                task.host.observer.decided(task.me.id, ids, True)
            self._tell("ack", ids)

    def failed(
        self, batch: Batch[Sent], rows: Sequence[int], cause: Cause, now: float, timeouts: int = 0
    ) -> None:
        task, (block, histories) = self._task, batch.payload
        task.stats.count("failed", task.me.id, block.stream, len(rows))
        ids = [block.roots[row] for row in rows]
        own = [tup_id for tup_id in ids if type(tup_id) is not Replay]
        task.host.desk.fail_carried(own, cause)
        if task.host.observer:
            task.host.observer.decided(task.me.id, own, False)
        for row, tup_id in zip(rows, ids, strict=True):
            if not self.replays_itself or type(tup_id) is Replay:
                history = histories[row] if histories else History()
                if timeouts:
                    history = history._replace(timeouts=history.timeouts + timeouts)
                self._retry(block.entry(row, tup_id), history, cause, now)
        if self.replays_itself and own:
            task.finished = False
            self._tell("fail", own)

    def replay(self, name: FileName, now: float) -> None:
        task = self._task
        components = task.host.plan.components
        for letter, values, replay in task.read_replay(name):
            out = task.capture.stream(letter.stream)
            row, direct_task = task.capture.freeze(out, values), None
            if out.direct and letter.direct_to and letter.direct_to[0] in components:
                tasks = components[letter.direct_to[0]].tasks
                direct_task = tasks[letter.direct_to[1] % len(tasks)]
            with task.lock:
                targets = task.outbox.choose(out.name, row, direct_task) if out.addressed else None
            self.retries.add((Entry(out.name, row, replay, targets), History()), now)

    def _retry(self, entry: Entry, history: History, cause: Cause, now: float) -> None:
        def retry(later: History, at: float) -> None:
            self.retries.add((entry, later), at)

        task, keep = self._task, partial(self._keep, entry, cause)
        # Once bolts have given their totals, a replay could no longer reach them.
        too_late = task.end_sent and task.totals_downstream
        retry_halt_or_keep(task, history, cause, now, None if too_late else retry, keep)

    def _keep(self, entry: Entry, cause: Cause, attempts: int) -> None:
        task, direct_to = self._task, None
        if entry.targets and task.capture.stream(entry.stream).direct:
            bolt = task.host.plan.owners[entry.targets[0]]
            direct_to = bolt.id, entry.targets[0] - bolt.first_task
        letter = make_letter(entry.values, task.me.id, entry.stream, cause, attempts, direct_to)
        task.letters.add(task.owner, letter, partial(self.kept, entry.root))

    def kept(self, tup_id: Any) -> None:
        self._tell("ack", _without_replays([tup_id]))

    def _tell(self, hook: str, ids: Iterable[Any]) -> None:
        if hook in self._hooks:
            self._task.tell(hook, self._hooks[hook], ids)


def retry_halt_or_keep(
    task: Task,
    history: History,
    cause: Cause,
    now: float,
    retry: Callable[[History, float], None] | None,
    keep: Callable[[int], None],
) -> None:
    """The fate of a failed tuple, also of an untracked one at its bolt.

    `retry` gets its new history and when it is due; `keep`, how many attempts it has had.
    """
    if retry and (later := history.after(cause)) is not None:
        retry(later, now + later.delay(cause.backoff_secs))
    elif cause.halt:
        task.halt(cause)
    else:
        keep(history.spent + 1)


def _without_replays(ids: Iterable[Any]) -> list[Any]:
    """The ids that are the spout's own. The others, replayed dead letters, are now done."""
    own = []
    for tup_id in ids:
        if type(tup_id) is Replay:
            tup_id.one_done()
        else:
            own.append(tup_id)
    return own
