"""Rows that a bolt's `emit` sorts by key as it goes, into one list for each target task.

This is the quickest way through a fields grouping. A row is touched once, while it is in the cache,
and carries no root: where each input's rows begin is noted once per input. That note costs a length
per lane, so lanes serve only bolts with few tasks.
"""

from typing import Any

from pystorm.engine.blocks import Block
from pystorm.engine.keyhash import owners
from pystorm.topology.groupings import GroupingKind
from pystorm.topology.plan import Plan

MAX_LANES = 8


class Lanes:
    def __init__(self, stream: str, width: int, key: int, targets: range) -> None:
        self._stream = stream
        self._targets = targets
        self.width = width
        self.key = key
        self.lanes: list[list[Any]] = [[] for _ in targets]
        self.by_digest = [self.lanes[index] for index in owners(len(targets))]
        """The lane for each value of the high byte of a key group."""
        self.marks: list[Any] = []
        """For each input that has emitted: its root, and then the length of every lane before."""
        self.marked: Any = None
        """The input of the last mark."""
        self._taken = [0] * len(targets)

    @classmethod
    def of(cls, plan: Plan, component: str, stream: str) -> "Lanes | None":
        """If the stream's only subscription groups on one field, and lanes would pay."""
        found = [pair for pair in plan.subscribers(component) if pair[1].stream == stream]
        if len(found) != 1 or plan.cycle(component):
            return None
        [(bolt, edge)], fields = found, plan.components[component].streams[stream].fields
        keyed = edge.grouping is GroupingKind.FIELDS and len(edge.fields) == 1
        if not keyed or not 1 < bolt.task_count <= MAX_LANES:
            return None
        return cls(stream, len(fields), fields.index(edge.fields[0]), bolt.tasks)

    def cells(self) -> int:
        return sum(map(len, self.lanes)) - sum(self._taken) if self.marks else 0

    def take(self, emitter_is_paused: bool) -> list[Block]:
        """Marks are positions, so nothing is removed while the emitting thread may be running."""
        width, stride = self.width, len(self.lanes) + 1
        ends = [len(lane) // width * width for lane in self.lanes]
        marks = self.marks[:]  # After the lengths, so that it covers every row counted.
        roots, blocks = marks[::stride], []
        for index, (lane, start, end) in enumerate(zip(self.lanes, self._taken, ends, strict=True)):
            if start < end:
                columns = [lane[start + field : end : width] for field in range(width)]
                runs = marks[index + 1 :: stride], start, end
                target = self._targets[index]
                blocks.append(Block(self._stream, columns, roots, runs=runs, target=target))
        self._taken = ends
        if emitter_is_paused:
            for each in (*self.lanes, self.marks):
                each.clear()
            self._taken = [0] * len(ends)
            self.marked = None
        return blocks
