"""Finds the mistakes in a topology before it runs, and words them in the user's own names."""

import dis
import re
from inspect import isasyncgenfunction, isfunction, isgeneratorfunction
from itertools import pairwise
from typing import Any

from pystorm.topology.components import (
    BATCH_HOOKS,
    DEFAULT_STREAM,
    Bolt,
    Component,
    Spout,
    StatefulBolt,
    Stream,
)
from pystorm.topology.context import Context, SharedObjects
from pystorm.topology.errors import InvalidTopology, did_you_mean, nearest
from pystorm.topology.event_time import EventTime, path_of, seconds
from pystorm.topology.groupings import GroupingKind
from pystorm.topology.hooks import defines, is_async, mentions
from pystorm.topology.limits import MAX_FIELDS, MAX_NAME_LENGTH, MAX_TASKS
from pystorm.topology.plan import ComponentPlan, Edge, Plan, StreamPlan
from pystorm.topology.retry import Retry


def check_name(name: object) -> None:
    if (
        not isinstance(name, str)
        or not re.fullmatch(r"[^/.:\\]+", name)
        or not name.isprintable()
        or len(name.encode()) > MAX_NAME_LENGTH
    ):
        raise InvalidTopology(
            f"{name!r} cannot name a topology. Use 1 to {MAX_NAME_LENGTH} characters, "
            "without / . : or \\."
        )


def check_id(what: str, id: object) -> None:
    if not isinstance(id, str) or not 0 < len(id) <= MAX_NAME_LENGTH or id.startswith("__"):
        raise InvalidTopology(
            f"{what} name {id!r} is not allowed. Use a string of 1 to {MAX_NAME_LENGTH} "
            "characters that does not start with '__'."
        )


def check_count(id: str, what: str, count: object) -> None:
    if type(count) is not int or count < 1:
        raise InvalidTopology(
            f"The {what} of {id!r} must be a whole number from 1 up, not {count!r}."
        )


def check_spout(id: str, spout: Any, event_time: object) -> None:
    _check_instance(id, spout, Spout)
    _check_pair(id, spout, "snapshot", "restore")
    if not isinstance(event_time, EventTime | None):
        raise InvalidTopology(
            f"The event_time of {id!r} must be an EventTime, as in EventTime({event_time!r})."
        )
    if not defines(spout, "next_tuple"):
        raise InvalidTopology(
            f"Spout {id!r} has no next_tuple(self).{_misspelt(spout, 'next_tuple')}"
        )


def check_bolt(id: str, bolt: Any) -> None:
    _check_instance(id, bolt, Bolt)
    if not any(defines(bolt, hook) for hook in ("process", *BATCH_HOOKS)):
        raise InvalidTopology(f"Bolt {id!r} has no process(self, tup).{_misspelt(bolt, 'process')}")
    if _only_returns_rows(bolt):
        raise InvalidTopology(
            f"process of {id!r} returns its values to no one. Call self.emit([...]) instead."
        )
    _check_process_is_called(id, bolt)
    _check_pair(id, bolt, "prepare_commit", "commit")
    if isinstance(bolt, StatefulBolt) and bolt.state_ttl is not None:
        seconds(bolt.state_ttl, f"The state_ttl of {id!r}")
    # A bolt that takes one tuple at a time may have its own use for these names.
    if any(defines(bolt, hook) for hook in BATCH_HOOKS):
        check_count(id, "batch_size", 1 if bolt.batch_size is None else bolt.batch_size)
        seconds(bolt.batch_wait, f"The batch_wait of {id!r}", zero=True)
    elif is_async(bolt.process):
        check_count(id, "concurrency", bolt.concurrency)
        seconds(
            1 if bolt.call_timeout is None else bolt.call_timeout, f"The call_timeout of {id!r}"
        )
    if not isinstance(bolt.retry, Retry):
        raise InvalidTopology(
            f"The retry of bolt {id!r} must be a pystorm.Retry, not {bolt.retry!r}."
        )


def check_custom_grouping(id: str, grouping: Any) -> None:
    methods = (getattr(grouping, name, None) for name in ("prepare", "choose_tasks"))
    if isinstance(grouping, type) or not all(map(callable, methods)):
        raise InvalidTopology(
            f"The custom grouping of bolt {id!r} must be an instance with prepare(targets) "
            "and choose_tasks(task_id, values)."
        )


def declared_streams(id: str, outputs: Any) -> dict[str, StreamPlan]:
    outputs = () if outputs is None else outputs
    if not isinstance(outputs, list | tuple):
        raise InvalidTopology(f"The outputs of {id!r} must be a list, such as [{outputs!r}].")
    streams = [output for output in outputs if isinstance(output, Stream)]
    if names := [output for output in outputs if not isinstance(output, Stream)]:
        streams.insert(0, Stream(names, DEFAULT_STREAM))
    declared = {}
    for stream in streams:
        check_id("Stream", stream.name)
        where, fields = f"Stream {stream.name!r} of {id!r}", stream.fields
        if stream.name in declared:
            raise InvalidTopology(f"{where} is declared twice. Give each stream its own name.")
        if not isinstance(fields, list | tuple) or not all(isinstance(f, str) for f in fields):
            raise InvalidTopology(f"{where} needs a list of field names, not {fields!r}.")
        if len(fields) > MAX_FIELDS:
            raise InvalidTopology(
                f"{where} has {len(fields):,} fields; the limit is {MAX_FIELDS:,}. "
                "Put them in a list or a dict."
            )
        if len(set(fields)) < len(fields):
            raise InvalidTopology(f"{where} repeats a field in {list(fields)}. Rename one.")
        if any(f.startswith("__") or f in ("_fields", "_asdict", "_replace") for f in fields):
            raise InvalidTopology(
                f"{where} has a reserved field name in {list(fields)}. Rename it."
            )
        declared[stream.name] = StreamPlan(tuple(fields), bool(stream.direct))
    return declared


def check_plan(plan: Plan) -> None:
    components = plan.components
    if not any(component.is_spout for component in components.values()):
        raise InvalidTopology("The topology has no spout. Add one with set_spout.")
    if (tasks := sum(component.task_count for component in components.values())) > MAX_TASKS:
        raise InvalidTopology(f"The topology has {tasks:,} tasks; the limit is {MAX_TASKS:,}.")
    for component in components.values():
        _check_colocation(plan, component)
        for edge in component.inputs:
            _check_edge(plan, component.id, edge)
    if unreached := sorted(components.keys() - set(plan.flow_order)):
        first = min(unreached, key=lambda id: len(components[id].inputs))
        raise InvalidTopology(
            f"No spout's tuples reach bolt {first!r}. Give it an input, as in "
            f"set_bolt({first!r}, ...).shuffle_grouping({plan.flow_order[0]!r})."
        )


def check_place(plan: Plan, id: str, template: Component) -> None:
    if defines(template, "check_for_topology"):
        template.check_for_topology(Context(plan, plan.components[id].first_task, SharedObjects()))


def check_checkpointed(plan: Plan, why: str) -> None:
    for id, component in plan.components.items():
        lasting = any(edge.source not in plan.transient for edge in component.inputs)
        if (component.stateful or component.commits) and (component.transient or not lasting):
            raise InvalidTopology(
                f"Bolt {id!r} has state or commits, and no checkpoint would reach it, as only "
                "requests do. Feed it from a spout that is not transient too."
            )
        if cycle := plan.cycle(id):
            raise InvalidTopology(
                f"The bolts {cycle} form a cycle, round which no checkpoint could pass, and the "
                f"topology needs checkpoints because {why}. Feed back through Kafka instead."
            )
        held = [edge.source for edge in component.inputs if not edge.bootstrap]
        for source in held if len(held) < len(component.inputs) else ():
            if plan.spouts_behind(source) <= plan.bootstrap_spouts:
                raise InvalidTopology(
                    f"Bolt {id!r} cannot hold {source!r} back, as that comes of a spout that "
                    "feeds a bootstrap input. Give the two inputs spouts of their own."
                )


def check_time(plan: Plan, id: str, template: Component, event_time: EventTime | None) -> None:
    me = plan.components[id]
    if isinstance(template, StatefulBolt) and template.needs_event_time:
        for edge in me.inputs:
            is_aside = edge.grouping is GroupingKind.ALL and id in plan.timed
            if edge.source not in plan.timed and not is_aside:
                raise InvalidTopology(
                    f"Bolt {id!r} goes by event time, and its input {edge.source!r} has none. Give "
                    f"{min(plan.spouts_behind(edge.source))!r} one, with set_spout(..., "
                    "event_time=EventTime(field)), or give the window processing_time=True."
                )
    if event_time and isinstance(event_time.extract, str):
        for name, stream in me.streams.items():
            if (field := path_of(event_time.extract, stream.fields)[0]) not in stream.fields:
                raise InvalidTopology(
                    f"The event time of {id!r} is in field {field!r}, but its stream {name!r} has "
                    f"only {list(stream.fields)}.{did_you_mean(field, stream.fields)}"
                )


def _check_pair(id: str, component: Component, *hooks: str) -> None:
    if len(missing := [hook for hook in hooks if not defines(component, hook)]) == 1:
        raise InvalidTopology(
            f"{id!r} must define both {' and '.join(hooks)}, or neither: it has no {missing[0]}."
        )


def _check_instance(id: str, component: Any, kind: type[Component]) -> None:
    if isinstance(component, type):
        raise InvalidTopology(
            f"{id!r} is given as a class. Pass an instance: {component.__name__}()."
        )
    if not isinstance(component, kind):
        raise InvalidTopology(
            f"{id!r} is a {type(component).__name__}, which is not a pystorm.{kind.__name__}. "
            "Spouts go to set_spout, and bolts to set_bolt."
        )
    _check_no_generator(id, component)


def _check_no_generator(id: str, component: Component) -> None:
    for hook in (
        "next_tuple",
        "process",
        *BATCH_HOOKS,
        "process_batch",
        "process_tick",
        "end_of_input",
        "on_timer",
        "on_watermark",
    ):
        method = getattr(component, hook, None)
        if isgeneratorfunction(method) or isasyncgenfunction(method):
            raise InvalidTopology(f"{hook} of {id!r} uses yield. Call self.emit([...]) instead.")


def _check_process_is_called(id: str, bolt: Bolt) -> None:
    """A base class's batch hook would take the tuples past a subclass's `process`."""
    hooks = [hook for hook in BATCH_HOOKS if defines(bolt, hook)]
    classes = type(bolt).__mro__
    base = next(cls for cls in classes if cls is Bolt or not vars(cls).keys().isdisjoint(hooks))
    overridden = any("process" in vars(cls) for cls in classes[: classes.index(base)])
    if hooks and overridden and not mentions(base, "process"):
        raise InvalidTopology(
            f"process of {id!r} would never be called, as {base.__name__} takes its tuples in "
            f"{' and '.join(hooks)}. Put that work in a bolt of its own."
        )


def _only_returns_rows(bolt: Bolt) -> bool:
    """Whether `process` has a `return [a, b]` or `return a, b`, in a class that never emits."""
    if not bolt.outputs or not isfunction(process := getattr(bolt.process, "__func__", None)):
        return False
    returns_row = any(
        made.opname in ("BUILD_LIST", "BUILD_TUPLE") and made.arg and then.opname == "RETURN_VALUE"
        for made, then in pairwise(dis.get_instructions(process))
    )
    emits = (name for name in dir(Bolt) if "emit" in name)
    return returns_row and not any(mentions(type(bolt), name) for name in emits)


def _misspelt(component: Component, hook: str) -> str:
    near = nearest(hook, vars(type(component)))
    return f" Rename {near!r} if that is it." if near else " Define it."


def _check_colocation(plan: Plan, component: ComponentPlan) -> None:
    seen = {component.id}
    while (partner := component.colocate_with) is not None:
        if partner not in plan.components:
            raise InvalidTopology(
                f"{component.id!r} is colocated with {partner!r}, which does not exist."
                f"{did_you_mean(partner, plan.components)}"
            )
        if partner in seen:
            raise InvalidTopology(f"colocate_with of {partner!r} leads back to itself. Drop one.")
        seen.add(partner)
        component = plan.components[partner]


def _check_edge(plan: Plan, bolt: str, edge: Edge) -> None:
    source = plan.components.get(edge.source)
    if source is None:
        raise InvalidTopology(
            f"Bolt {bolt!r} subscribes to {edge.source!r}, but the components are "
            f"{list(plan.components)}.{did_you_mean(edge.source, plan.components)}"
        )
    stream = source.streams.get(edge.stream)
    if stream is None:
        raise InvalidTopology(
            f"Bolt {bolt!r} subscribes to stream {edge.stream!r} of {source.id!r}, which declares "
            f"{list(source.streams) or 'no outputs'}. Add the stream to the outputs of "
            f"{source.id!r}, or choose another with stream=."
            f"{did_you_mean(edge.stream, source.streams)}"
        )
    if stream.direct != (edge.grouping is GroupingKind.DIRECT):
        raise InvalidTopology(
            f"Bolt {bolt!r} uses {edge.grouping}_grouping on stream {edge.stream!r} of "
            f"{source.id!r}. direct_grouping and Stream(..., direct=True) go only with each other."
        )
    keyless_partial = edge.grouping is GroupingKind.PARTIAL_KEY and not stream.fields
    if keyless_partial or (edge.grouping is GroupingKind.FIELDS and not edge.fields):
        raise InvalidTopology(
            f"Bolt {bolt!r} groups {source.id!r} on no field. Name one of {list(stream.fields)}."
        )
    for field in edge.fields:
        if field not in stream.fields:
            raise InvalidTopology(
                f"Bolt {bolt!r} groups on field {field!r}, but {source.id!r} emits only "
                f"{list(stream.fields)}. Group on one of those, add {field!r} to the outputs of "
                f"{source.id!r}, or put a bolt between them that emits it."
                f"{did_you_mean(field, stream.fields)}"
            )
