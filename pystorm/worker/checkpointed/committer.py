"""Calls a transactional sink's two hooks. Neither can be done without, so a failure is final."""

from typing import TYPE_CHECKING, Any

from pystorm.engine.checkpoints import Held, Part
from pystorm.engine.values import pack, unpack
from pystorm.topology.errors import EmitError, Halt
from pystorm.worker.host import Stopping

if TYPE_CHECKING:
    from pystorm.worker.checkpointed.guarded import GuardedBolt

Prepared = tuple[int, bytes]


class Committer:
    def __init__(self, task: "GuardedBolt") -> None:
        self._task = task
        self._last_prepared = False
        self.waiting: list[Prepared] = []
        self.committing = False
        self.sated = False
        """The sink has asked for a checkpoint, and should get no more until it can have one."""

    def prepare(self, txid: int, part: Part) -> Prepared | None:
        if not self._task.me.commits or self._last_prepared:
            return None
        self._last_prepared, self.sated = self._task.end_sent, False
        data = self._insist("prepare_commit", txid)
        try:
            self.waiting.append((txid, pack(data)))
        except EmitError as error:
            raise Halt(f"What prepare_commit returned cannot be saved: {error}.") from None
        part.holds += [Held.COMMITS] * (data is not None)
        return self.waiting[-1]

    def commit_up_to(self, number: float) -> None:
        while self.waiting and self.waiting[0][0] <= number:
            txid, data = self.waiting.pop(0)
            self._task.write_letters()
            self.committing = True
            try:
                self._insist("commit", txid, unpack(data))
            finally:
                self.committing = False

    def _insist(self, hook: str, *arguments: Any) -> Any:
        task, results = self._task, []

        def call() -> None:
            results.append(task.call(getattr(task.component, hook))(*arguments))

        if (error := task.calls.attempt(call)) is not None:
            task.give_up(error, f"raised in {hook}")
            raise Stopping
        return results[0]
