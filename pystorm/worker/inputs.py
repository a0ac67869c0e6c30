"""Turns a bolt task's frames into the lists of tuples that its hooks are called with."""

from collections.abc import Iterator
from itertools import groupby, islice, repeat
from operator import itemgetter
from typing import Any

from pystorm.engine.blocks import decode_body
from pystorm.engine.frames import Frame
from pystorm.engine.roots import UNTRACKED, batches_of
from pystorm.topology.tuples import Tuple, values_class
from pystorm.worker.acking import Delivery
from pystorm.worker.originals import Originals
from pystorm.worker.task import Task

RUN_ROWS = 1024
_RUN_INDEXES = list(range(RUN_ROWS))


class Inputs:
    def __init__(self, task: Task) -> None:
        self._task = task
        components = task.host.plan.components
        self.named = {
            (edge.source, edge.stream): values_class(
                components[edge.source].streams[edge.stream].fields
            )
            for edge in task.me.inputs
        }

    def runs(self, frame: Frame) -> Iterator[list[Tuple]]:
        """The frame's tuples in the order of their emits, a cache-sized run at a time."""
        task = self._task
        source = task.host.plan.owners[frame.source].id
        ordered: list[tuple[int, Tuple]] = []
        originals = Originals.of_frame(frame.body)
        for place, part in enumerate(decode_body(frame.body)):
            if frame.mixed and not task.touched_untracked:
                task.touched_untracked = UNTRACKED in part.roots()
            values = map(self.named[source, part.stream], part.rows())
            size = RUN_ROWS if part.order is None else part.count
            for start in range(0, part.count, size):
                delivery = Delivery(source, part.stream, frame.source, frame.sent_at)
                delivery.part, delivery.rows = part, slice(start, start + size)
                delivery.originals, delivery.place = originals, place
                indexes = _RUN_INDEXES if size == RUN_ROWS else range(size)
                run = map(Tuple, islice(values, size), indexes, repeat(delivery))
                if part.order is None:
                    yield list(run)
                else:
                    ordered += zip(part.order, run, strict=False)
        if ordered:
            yield [tup for _, tup in sorted(ordered, key=itemgetter(0))]


def calls_of(tuples: list[Tuple], retried: bool) -> list[list[Tuple]]:
    """For `process_rows`, as few lists as can be. Each is of one stream. Batches that are
    `retried` also stay apart, as their spout is narrowing down which tuple is at fault."""
    origins = {tup._origin for tup in tuples}
    if not retried and len({(each.component, each.stream) for each in origins}) == 1:
        return [tuples]

    def call_of(tup: Tuple) -> tuple[Any, ...]:
        return tup.component, tup.stream, retried and batches_of([tup._root])

    return [list(run) for _, run in groupby(tuples, call_of)]
