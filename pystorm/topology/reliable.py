"""A spout that keeps what it has emitted, and replays a failed tuple a few times."""

from collections import Counter
from collections.abc import Sequence
from copy import deepcopy
from functools import cached_property
from typing import Any

from pystorm.topology.components import Spout
from pystorm.topology.errors import EmitError


class ReliableSpout(Spout):
    max_fails = 3

    @cached_property
    def unacked_tuples(self) -> dict[Any, tuple[Any, ...]]:
        """By id: the values, stream, direct task and `need_task_ids` of the emit."""
        return {}

    @cached_property
    def failed_tuples(self) -> Counter[Any]:
        return Counter()

    def emit(
        self,
        values: Sequence[Any] | None = None,
        tup_id: Any = None,
        stream: str | None = None,
        direct_task: int | None = None,
        need_task_ids: bool = False,
        tup: Sequence[Any] | None = None,
    ) -> list[int] | None:
        if tup_id is None:
            raise EmitError(f"{type(self).__name__} is a ReliableSpout: give each emit a tup_id.")
        values = tup if values is None else values
        self.unacked_tuples[tup_id] = deepcopy(values), stream, direct_task, need_task_ids
        return super().emit(values, tup_id, stream, direct_task, need_task_ids)

    def emit_rows(self, rows: Any, tup_ids: Any = None, stream: str | None = None) -> None:
        rows = list(rows)
        ids = [None] * len(rows) if tup_ids is None else tup_ids
        for row, tup_id in list(zip(rows, ids, strict=True)):
            self.emit(row, tup_id, stream)

    def emit_columns(self, *arguments: Any, **named: Any) -> None:
        raise EmitError(
            f"{type(self).__name__} is a ReliableSpout, which keeps rows. Use emit_rows, or "
            "subclass Spout, whose failed tuples are replayed too."
        )

    emit_arrow = emit_columns

    def ack(self, tup_id: Any) -> None:
        self.unacked_tuples.pop(tup_id, None)
        self.failed_tuples.pop(tup_id, None)

    def fail(self, tup_id: Any) -> None:
        if tup_id not in self.unacked_tuples:
            return
        values, stream, task, need_ids = self.unacked_tuples[tup_id]
        if self.failed_tuples[tup_id] < self.max_fails:
            self.failed_tuples[tup_id] += 1
            self.emit(
                values, tup_id=tup_id, stream=stream, direct_task=task, need_task_ids=need_ids
            )
            return
        reason = f"Tuple {tup_id!r} failed {self.max_fails + 1} times, and max_fails is used up."
        self.logger.warning("%s", reason)
        if self._in_worker:
            self.dead_letter(values, reason)
        self.ack(tup_id)
