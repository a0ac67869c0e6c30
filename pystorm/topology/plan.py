"""A topology's shape as plain data. Nimbus works from this and never sees user code."""

from collections.abc import Collection
from functools import cached_property
from itertools import pairwise
from typing import Any

from msgspec import Struct

from pystorm.topology.groupings import GroupingKind


class StreamPlan(Struct, frozen=True):
    fields: tuple[str, ...]
    direct: bool = False


class Edge(Struct, frozen=True):
    """One subscription of a bolt."""

    source: str
    stream: str
    grouping: GroupingKind
    fields: tuple[str, ...] = ()
    bootstrap: bool = False

    def describe(self) -> dict[str, Any]:
        return {"type": self.grouping.name} | ({"fields": list(self.fields)} if self.fields else {})


class ComponentPlan(Struct, frozen=True):
    id: str
    is_spout: bool
    first_task: int
    task_count: int
    parallelism: int
    streams: dict[str, StreamPlan]
    inputs: tuple[Edge, ...] = ()
    colocate_with: str | None = None
    awaits_end: bool = False
    """The bolt defines `end_of_input`, so its memory is part of the result."""
    memory_mb: float = 0
    cpu_percent: float = 0
    """These two are what each executor is declared to need."""
    stateful: bool = False
    rewinds: bool = False
    commits: bool = False
    has_event_time: bool = False
    """Of a spout. What comes of its tuples has it too: see `Plan.timed`."""
    own_watermarks: bool = False
    transient: bool = False
    """As declared: see `Plan.transient`."""
    takes_arrow: bool = False
    weakness: str = ""
    """Why checkpoints cannot make it exact."""
    drpc_function: str | None = None
    hears_signals: bool = False
    likeness: str = ""
    """Tells it from other components whose ids only say in which order they were declared."""
    resumes: bool = True

    @property
    def keyed_by(self) -> tuple[tuple[str, ...], ...]:
        return tuple(edge.fields for edge in self.inputs if edge.grouping is GroupingKind.FIELDS)

    @property
    def tasks(self) -> range:
        return range(self.first_task, self.first_task + self.task_count)

    @property
    def executors(self) -> list[tuple[int, int]]:
        """The first and last task of each executor: contiguous runs, the longer ones first."""
        count = min(self.parallelism, self.task_count)
        each, extra = divmod(self.task_count, count)
        starts = (self.first_task + index * each + min(index, extra) for index in range(count + 1))
        return [(first, after - 1) for first, after in pairwise(starts)]


class Plan(Struct, frozen=True, dict=True):
    components: dict[str, ComponentPlan]
    finite: bool
    checkpointed: bool = False

    @cached_property
    def owners(self) -> dict[int, ComponentPlan]:
        return {task: each for each in self.components.values() for task in each.tasks}

    @cached_property
    def task_names(self) -> dict[str, str]:
        return {str(task): owner.id for task, owner in self.owners.items()}

    def subscribers(self, source: str) -> list[tuple[ComponentPlan, Edge]]:
        return self._subscribers.get(source, [])

    @cached_property
    def _subscribers(self) -> dict[str, list[tuple[ComponentPlan, Edge]]]:
        found: dict[str, list[tuple[ComponentPlan, Edge]]] = {}
        for bolt in self.components.values():
            for edge in bolt.inputs:
                found.setdefault(edge.source, []).append((bolt, edge))
        return found

    def downstream(self, *sources: str, short_of: Collection[str] = ()) -> list[str]:
        """Every bolt that tuples of the sources can reach, nearest first."""
        queue, seen = list(sources), dict[str, None]()
        for source in queue:
            for bolt, _ in self.subscribers(source):
                if bolt.id not in seen and bolt.id not in short_of:
                    seen[bolt.id] = None
                    queue.append(bolt.id)
        return list(seen)

    @cached_property
    def flow_order(self) -> list[str]:
        spouts = [each.id for each in self.components.values() if each.is_spout]
        return spouts + self.downstream(*spouts)

    @cached_property
    def timed(self) -> set[str]:
        """The components whose tuples have an event time."""
        spouts = [each.id for each in self.components.values() if each.has_event_time]
        return {*spouts, *self.downstream(*spouts, short_of=self.transient)} - self.transient

    @cached_property
    def transient(self) -> set[str]:
        """The components that checkpoints leave out: those declared so, and what only they feed."""
        found = {id for id, each in self.components.items() if each.transient}
        for _ in self.components if found and self.checkpointed else ():
            found |= {
                id
                for id, each in self.components.items()
                if not (each.is_spout or each.stateful or each.commits)
                and all(edge.source in found for edge in each.inputs)
            }
        return found if self.checkpointed else set()

    @cached_property
    def requests(self) -> set[str]:
        """The components whose tuples all come of DRPC requests."""
        asking = {id for id, each in self.components.items() if each.drpc_function}
        reached = self.downstream(*asking)
        return asking | {
            id for id in reached if id in self.transient or self.spouts_behind(id) <= asking
        }

    def spouts_behind(self, component: str) -> set[str]:
        spouts = (each.id for each in self.components.values() if each.is_spout)
        return {id for id in spouts if id == component or component in self.downstream(id)}

    @cached_property
    def bootstrap_spouts(self) -> set[str]:
        """The other spouts start once these have caught up."""
        edges = (edge for each in self.components.values() for edge in each.inputs)
        return {id for edge in edges if edge.bootstrap for id in self.spouts_behind(edge.source)}

    def cycle(self, component: str) -> list[str]:
        """The bolts that both feed this one and are fed by it, in flow order; or none."""
        reached = self.downstream(component)
        if component not in reached:
            return []
        return [id for id in self.flow_order if id in reached and component in self.downstream(id)]

    def is_back_edge(self, source: str, target: str) -> bool:
        """Without its back edges a topology has no cycle, so waiting on the rest is safe."""
        cycle = self.cycle(source)
        return target in cycle and cycle.index(target) <= cycle.index(source)
