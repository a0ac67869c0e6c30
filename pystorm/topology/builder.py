"""Assembles components into a topology."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

from pystorm.topology import validation
from pystorm.topology.components import DEFAULT_STREAM, Bolt, Component, Spout, StatefulBolt
from pystorm.topology.errors import InvalidTopology
from pystorm.topology.event_time import EventTime
from pystorm.topology.groupings import GroupingKind
from pystorm.topology.guarantee import EXACTLY_ONCE, need_of_checkpoints, weakness
from pystorm.topology.hooks import defines, is_finite, mentions
from pystorm.topology.plan import ComponentPlan, Edge, Plan
from pystorm.topology.secret import Secret
from pystorm.topology.settings import check_config, read_settings

_OF_WHOLE_TOPOLOGY = {"topology.guarantee", "storm.state.url"}


@dataclass(frozen=True)
class Declaration:
    """One component as the user declared it."""

    template: Component
    parallelism: int
    tasks: int | None
    config: dict[str, Any]
    colocate_with: str | None
    inputs: dict[Edge, Any] = field(default_factory=dict)
    """Each subscription, with its grouping object if it is a custom one."""
    event_time: EventTime | None = None
    likeness: str = ""

    @property
    def own_watermarks(self) -> bool:
        return isinstance(self.template, Spout) and mentions(type(self.template), "emit_watermark")

    @property
    def has_event_time(self) -> bool:
        return self.event_time is not None or self.own_watermarks


class Topology:
    """A validated graph of components. `TopologyBuilder.create_topology` makes one.

    A subclass declares one in streamparse's style, with a `spec()` for each component.
    """

    specs: ClassVar[list[Any]] = []

    def __init_subclass__(cls) -> None:
        from pystorm.topology.specs import collect

        cls.specs = collect(cls)

    def __init__(self, declarations: Mapping[str, Declaration], config: Mapping[str, Any]) -> None:
        self.declarations = dict(declarations)
        self.config = dict(config)

    def with_config(self, below: Mapping[str, Any], above: Mapping[str, Any]) -> "Topology":
        """The same topology, with settings that its own override and settings that override it."""
        return Topology(self.declarations, {**below, **self.config, **above})

    def secrets(self, components: Iterable[str]) -> list[Secret]:
        """Those in the topology's settings, and in these components' settings and attributes."""
        values = list(self.config.values())
        for declared in map(self.declarations.__getitem__, components):
            values += [*declared.config.values(), *vars(declared.template).values()]
        return [value for value in values if isinstance(value, Secret)]

    def plan(self) -> Plan:
        components, next_task, why = {}, 1, self._why_checkpointed()
        for id, declared in sorted(self.declarations.items()):
            settings = read_settings(self.config | declared.config, reveal=False)
            tasks = declared.tasks or settings.tasks or declared.parallelism
            tasks = min(tasks, settings.max_tasks or tasks)
            template = declared.template
            stateful = isinstance(template, StatefulBolt)
            commits = bool(why) and isinstance(template, Bolt) and defines(template, "commit")
            gathers = isinstance(template, Bolt) and defines(template, "end_of_input")
            components[id] = ComponentPlan(
                id=id,
                is_spout=isinstance(template, Spout),
                first_task=next_task,
                task_count=tasks,
                parallelism=declared.parallelism,
                streams=validation.declared_streams(id, template.declare_outputs()),
                inputs=tuple(declared.inputs),
                colocate_with=declared.colocate_with,
                awaits_end=gathers and not (stateful or commits),
                memory_mb=settings.memory_mb + settings.more_memory_mb,
                cpu_percent=settings.cpu_percent,
                stateful=stateful,
                rewinds=isinstance(template, Spout) and defines(template, "snapshot"),
                commits=commits,
                hears_signals=defines(template, "on_signal"),
                drpc_function=template.drpc_function if isinstance(template, Spout) else None,
                transient=bool(template.transient),
                likeness=declared.likeness,
                resumes=bool(template.resumes),
                takes_arrow=isinstance(template, Bolt) and defines(template, "process_arrow"),
                has_event_time=declared.has_event_time,
                own_watermarks=declared.own_watermarks,
                weakness=weakness(template) if why else "",
            )
            next_task += tasks
        templates = (declared.template for declared in self.declarations.values())
        finite = all(is_finite(t) for t in templates if isinstance(t, Spout))
        plan = Plan(components, finite, checkpointed=bool(why))
        validation.check_plan(plan)
        for id, declared in self.declarations.items():
            validation.check_place(plan, id, declared.template)
        if why:
            validation.check_checkpointed(plan, why)
            for id, declared in self.declarations.items():
                validation.check_time(plan, id, declared.template, declared.event_time)
        return plan

    def _why_checkpointed(self) -> str | None:
        for id, declared in self.declarations.items():
            if need := need_of_checkpoints(declared.template, declared.has_event_time):
                return f"{id!r} {need}"
            if any(edge.bootstrap for edge in declared.inputs):
                return f"{id!r} has a bootstrap input"
        asked = read_settings(self.config, reveal=False).guarantee == EXACTLY_ONCE
        return "topology.guarantee is exactly-once" if asked else None


def check_topology(topology: object) -> Topology:
    if isinstance(topology, type) and issubclass(topology, Topology):
        from pystorm.topology.specs import build

        return build(topology.specs, getattr(topology, "config", {}))
    if not isinstance(topology, Topology):
        raise InvalidTopology(
            f"A {type(topology).__name__} is not a topology. Use builder.create_topology()."
        )
    return topology


class BoltInputs:
    """Subscribes a bolt to streams. Each method returns this object, so calls chain."""

    def __init__(self, id: str, inputs: dict[Edge, Any]) -> None:
        self._id = id
        self._inputs = inputs

    def shuffle_grouping(self, src: str, stream: str = DEFAULT_STREAM) -> Self:
        """Spread tuples evenly over the tasks."""
        return self._add(src, stream, GroupingKind.SHUFFLE)

    def fields_grouping(self, src: str, *fields: Any, stream: str = DEFAULT_STREAM) -> Self:
        """Send tuples that are equal in these fields to the same task."""
        return self._add(src, stream, GroupingKind.FIELDS, fields)

    def partial_key_grouping(self, src: str, *fields: Any, stream: str = DEFAULT_STREAM) -> Self:
        """Give each key two tasks, and use the less loaded. The default key is the first field."""
        return self._add(src, stream, GroupingKind.PARTIAL_KEY, fields)

    def all_grouping(self, src: str, stream: str = DEFAULT_STREAM, bootstrap: bool = False) -> Self:
        """Send every tuple to every task. With `bootstrap`, `src` catches up before all else."""
        return self._add(src, stream, GroupingKind.ALL, bootstrap=bool(bootstrap))

    def global_grouping(self, src: str, stream: str = DEFAULT_STREAM) -> Self:
        """Send every tuple to the task with the lowest id."""
        return self._add(src, stream, GroupingKind.GLOBAL)

    def none_grouping(self, src: str, stream: str = DEFAULT_STREAM) -> Self:
        """Send each tuple to any one task."""
        return self._add(src, stream, GroupingKind.NONE)

    def direct_grouping(self, src: str, stream: str = DEFAULT_STREAM) -> Self:
        """Let each emit name its task."""
        return self._add(src, stream, GroupingKind.DIRECT)

    def local_or_shuffle_grouping(self, src: str, stream: str = DEFAULT_STREAM) -> Self:
        """Shuffle over the tasks in the sender's worker, or over all if it has none."""
        return self._add(src, stream, GroupingKind.LOCAL_OR_SHUFFLE)

    def forward_grouping(self, src: str, stream: str = DEFAULT_STREAM) -> Self:
        """Send all of a task's tuples to the task with the same index, which keeps their order."""
        return self._add(src, stream, GroupingKind.FORWARD)

    def custom_grouping(self, src: str, grouping: Any, stream: str = DEFAULT_STREAM) -> Self:
        """Let an object with `prepare` and `choose_tasks` decide."""
        validation.check_custom_grouping(self._id, grouping)
        return self._add(src, stream, GroupingKind.CUSTOM, custom=grouping)

    def _add(
        self,
        src: str,
        stream: str,
        kind: GroupingKind,
        fields: Any = (),
        custom: Any = None,
        bootstrap: bool = False,
    ) -> Self:
        if len(fields) == 1 and isinstance(fields[0], list | tuple):
            fields = fields[0]
        if not all(isinstance(name, str) for name in (src, stream, *fields)):
            raise InvalidTopology(
                f"Bolt {self._id!r} must name its source, stream and fields with strings, "
                f'as in {kind}_grouping("lines", ...).'
            )
        if any((edge.source, edge.stream) == (src, stream) for edge in self._inputs):
            raise InvalidTopology(
                f"Bolt {self._id!r} subscribes twice to stream {stream!r} of {src!r}. "
                "Keep one grouping."
            )
        self._inputs[Edge(src, stream, kind, tuple(fields), bootstrap)] = custom
        return self


class TopologyBuilder:
    def __init__(self) -> None:
        self._declarations: dict[str, Declaration] = {}

    def set_spout(
        self,
        id: str,
        spout: Spout,
        parallelism: int = 1,
        tasks: int | None = None,
        config: Mapping[str, Any] | None = None,
        colocate_with: str | None = None,
        event_time: EventTime | None = None,
    ) -> None:
        """Add a spout that runs `tasks` copies on `parallelism` threads."""
        validation.check_spout(id, spout, event_time)
        self._declare(id, spout, parallelism, tasks, config, colocate_with)
        self._declarations[id] = replace(self._declarations[id], event_time=event_time)

    def set_bolt(
        self,
        id: str,
        bolt: Bolt,
        parallelism: int = 1,
        tasks: int | None = None,
        config: Mapping[str, Any] | None = None,
        colocate_with: str | None = None,
    ) -> BoltInputs:
        """Add a bolt that runs `tasks` copies on `parallelism` threads."""
        validation.check_bolt(id, bolt)
        return BoltInputs(id, self._declare(id, bolt, parallelism, tasks, config, colocate_with))

    def create_topology(self, config: Mapping[str, Any] | None = None) -> Topology:
        """Validate what was declared. Later changes to the builder do not affect the result."""
        frozen = {id: replace(d, inputs=dict(d.inputs)) for id, d in self._declarations.items()}
        topology = Topology(frozen, check_config(config, "the topology"))
        topology.plan()
        return topology

    def _set_likeness(self, id: str, likeness: str) -> None:
        self._declarations[id] = replace(self._declarations[id], likeness=likeness)

    def _declare(
        self,
        id: str,
        template: Component,
        parallelism: int,
        tasks: int | None,
        config: Mapping[str, Any] | None,
        colocate_with: str | None,
    ) -> dict[Edge, Any]:
        validation.check_id("Component", id)
        if id in self._declarations:
            raise InvalidTopology(f"Two components are named {id!r}. Rename one.")
        validation.check_count(id, "parallelism", parallelism)
        if tasks is not None:
            validation.check_count(id, "tasks", tasks)
        where, own = f"component {id!r}", type(template).config
        merged = check_config(own if isinstance(own, Mapping) else None, where)
        merged |= check_config(config, where)
        if misplaced := sorted(merged.keys() & _OF_WHOLE_TOPOLOGY):
            raise InvalidTopology(
                f"Setting {misplaced[0]!r} in {where} would have no effect, as it holds for the "
                "whole topology. Give it to create_topology."
            )
        declared = Declaration(template, parallelism, tasks, merged, colocate_with)
        self._declarations[id] = declared
        return declared.inputs
