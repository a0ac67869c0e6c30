"""Bolts that gather tuples by key, and process each group at once."""

from collections.abc import Hashable, Iterable, Sequence
from functools import cached_property
from inspect import iscoroutine
from typing import Any

from pystorm.topology.components import Bolt
from pystorm.topology.tuples import Tuple


class BatchingBolt(Bolt):
    """Processes its groups on ticks. Emits are anchored to the group, which is acked after."""

    acks_later = True
    ticks_between_batches = 1

    _ticks_seen = 0
    _gathering_since = 0.0
    _group_at_hand: Sequence[Tuple] | None = None

    def group_key(self, tup: Tuple) -> Hashable:
        return None

    def process_batch(self, key: Any, tups: list[Tuple]) -> Any:
        raise NotImplementedError("A batching bolt must define process_batch(self, key, tups).")

    def process(self, tup: Tuple) -> None:
        key = self.group_key(tup)
        if not self._batches:
            self._gathering_since = self.now()
        self._batches.setdefault(key, []).append(tup)

    def process_tick(self, tup: Tuple) -> None:
        self.ack(tup)
        self._ticks_seen += 1
        if self._ticks_seen > self.ticks_between_batches and self._batches:
            self._ticks_seen = 0
            self.process_batches()

    def process_batches(self) -> None:
        batches = self._batches
        for key in list(batches):
            group = self._group_at_hand = batches.pop(key)
            try:
                if iscoroutine(call := self.process_batch(key, group[:])):
                    self._pystorm.run_to_end(call)
            except Exception as error:
                for tup in group if self.auto_fail else ():
                    self.fail(tup)
                if not self._in_worker:
                    raise
                self.raise_exception(error)
            else:
                for tup in group if self.auto_ack else ():
                    self.ack(tup)
            finally:
                self._group_at_hand = None

    def attend(self, input_ended: bool) -> float | None:
        if not self._batches:
            return None
        if not input_ended:
            if (secs := self._secs_to_gather()) is None:
                return None
            if (left := self._gathering_since + secs - self.now()) > 1e-6:
                return left
        self.process_batches()
        return None

    def emit(
        self,
        values: Sequence[Any] | None = None,
        stream: str | None = None,
        anchors: Iterable[Tuple | str] | None = None,
        direct_task: int | None = None,
        need_task_ids: bool = False,
        tup: Sequence[Any] | None = None,
    ) -> None:
        super().emit(values, stream, self._or_group(anchors), direct_task, False, tup)

    def emit_rows(
        self, rows: Any, stream: str | None = None, anchors: Any = None, timestamps: Any = None
    ) -> None:
        super().emit_rows(rows, stream, self._or_group(anchors), timestamps)

    def emit_columns(
        self, columns: Any, stream: str | None = None, anchors: Any = None, timestamps: Any = None
    ) -> None:
        super().emit_columns(columns, stream, self._or_group(anchors), timestamps)

    def emit_arrow(
        self, batch: Any, stream: str | None = None, anchors: Any = None, timestamps: Any = None
    ) -> None:
        super().emit_arrow(batch, stream, self._or_group(anchors), timestamps)

    def _or_group(self, anchors: Iterable[Tuple | str] | None) -> Iterable[Tuple | str] | None:
        return self._group_at_hand if anchors is None and self.auto_anchor else anchors

    @cached_property
    def _batches(self) -> dict[Any, list[Tuple]]:
        return {}

    def _secs_to_gather(self) -> float | None:
        """With no ticks the tuples would only time out, so a second stands for a tick."""
        if not self._in_worker or self._told(0, "topology.tick.tuple.freq.secs"):
            return None
        return self.ticks_between_batches + 1


class TicklessBatchingBolt(BatchingBolt):
    """Processes its groups by the clock, on the same thread as `process`."""

    secs_between_batches: float = 2

    def process_tick(self, tup: Tuple) -> None:
        self.ack(tup)

    def _secs_to_gather(self) -> float:
        return self.secs_between_batches
