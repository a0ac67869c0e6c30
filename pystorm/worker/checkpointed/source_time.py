"""Gives a spout's tuples their event times, and the spout its watermark."""

import time
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from math import inf
from typing import Any, cast

from msgspec.structs import replace

from pystorm.engine.blocks import Block, Lent, decoded
from pystorm.engine.streak import MAX_BAD_IN_A_ROW
from pystorm.engine.watermarks import SourceWatermark
from pystorm.topology.builder import Declaration
from pystorm.topology.components import Spout
from pystorm.topology.errors import Halt, PystormError
from pystorm.topology.event_time import EventTime, all_epoch_secs, epoch_secs, path_of, within
from pystorm.topology.tuples import values_class
from pystorm.worker.task import Task

# One tuple from a clock that is years ahead would make every later one late, for good.
_FURTHEST_AHEAD_SECS = 86_400


class SourceTime:
    def __init__(self, task: Task, declared: Declaration, highest: float) -> None:
        self._task = task
        self._rule = rule = declared.event_time
        idle_secs = rule.idle_secs if rule else cast(Spout, declared.template).partition_idle_secs
        self.watermark = SourceWatermark(idle_secs, highest, task.monotonic())
        self.partition: Hashable = None
        self._rule_has_worked = highest > -inf
        self._timeless = 0
        self.calls_function = rule is not None and callable(rule.extract)
        self.given: list[list[Any]] | None = None
        """The columns of the block at hand, as the spout gave them: they need no decoding."""

    def stamp(self, block: Block) -> Block | None:
        """The block with times for roots. A row that has no time becomes a dead letter."""
        task, rule = self._task, self._rule
        if not rule and block.arrow is not None:
            self.watermark.reached(self.partition, -inf, task.monotonic())
            return replace(block, roots=[task.now()], one_root=True)
        times: Sequence[Any] = self._times(block, rule) if rule else [task.now()] * len(block)
        block = block.with_roots(times)
        if not all(times):
            if not (rows := [row for row, at in enumerate(times) if at is not None]):
                return None
            block = block.select(rows)
        self._rule_has_worked, reached = True, -inf
        if rule and not task.me.own_watermarks:
            horizon = max(time.time(), task.now()) + _FURTHEST_AHEAD_SECS
            if (reached := max(block.roots)) > horizon:
                reached = max((at for at in block.roots if at <= horizon), default=-inf)
            reached -= rule.lag_secs
        self.watermark.reached(self.partition, reached, task.monotonic())
        return block

    def _times(self, block: Block, rule: EventTime) -> Sequence[float | None]:
        fields, extract = self._task.me.streams[block.stream].fields, rule.extract
        named = values_class(fields)
        # Whatever goes wrong here goes wrong again below, where its row is known.
        with suppress(Exception):
            if isinstance(extract, str):
                field, *keys = path_of(extract, fields)
                found = within(_read_only(block, fields.index(field)), keys)
            else:
                found = list(map(extract, map(named, self._own_rows(block))))
            if len(found) == len(block):
                return all_epoch_secs(found, rule.unit)
        times: list[float | None] = []
        rows = list(map(named, block.values()))
        for values, whole in zip(
            rows, block.values() if self.calls_function else rows, strict=True
        ):
            try:
                times.append(epoch_secs(rule.of(values), rule.unit))
                self._rule_has_worked = True
            except Exception as error:
                times.append(None)
                explained = isinstance(error, PystormError)
                reason = error if explained else f"{type(error).__name__}: {error}."
                self._keep(block.stream, whole, str(reason))
        return times

    def _keep(self, stream: str, values: Any, reason: str) -> None:
        """A mistake in the rule must not drain the source into dead letters."""
        self._task.keep_record(values, f"It has no event time: {reason}", stream=stream)
        self._timeless += 1
        if self._timeless == MAX_BAD_IN_A_ROW and not self._rule_has_worked:
            self._task.report(
                Halt(
                    f"None of the first {MAX_BAD_IN_A_ROW:,} tuples of its task {self._task.index} "
                    f"has an event time: {reason} Correct its EventTime. If they do lack one, "
                    "leave that input out, or give EventTime a function that makes one up."
                )
            )

    def _own_rows(self, block: Block) -> Iterator[tuple[Any, ...]]:
        """The next bolt must not see what a function changes in them."""
        if not self.given:
            return block.values()
        pairs = zip(block.columns, self.given, strict=True)
        columns = [kept.take() if isinstance(kept, Lent) else given for kept, given in pairs]
        return zip(*columns, strict=True)


def _read_only(block: Block, index: int) -> Sequence[Any]:
    column = block.column(index)
    if isinstance(column, Lent) and column.objects:
        return column.objects
    return column if block.arrow is not None else decoded(column)
