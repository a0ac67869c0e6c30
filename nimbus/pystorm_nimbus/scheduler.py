"""Chooses slots for a topology and deals its executors over them. A pure function."""

from collections.abc import Iterable
from itertools import chain, cycle, zip_longest

from pystorm.cluster.records import Executor, Placement, Slot
from pystorm.topology.plan import Plan


def place(plan: Plan, workers: int, free: Iterable[Slot]) -> tuple[Placement, ...]:
    """Use up to `workers` of the free slots, and spread every component over all of them.

    One process runs one thread at a time, so a component that stayed in one would use one core.
    """
    components = [plan.components[id] for id in plan.flow_order]
    independent = [each for each in components if each.colocate_with is None]
    slots = _across_hosts(free)[: min(workers, sum(len(each.executors) for each in independent))]
    if not slots:
        return ()
    turns = cycle(slots)
    homes = {each.id: [next(turns) for _ in each.executors] for each in independent}
    executors: dict[Slot, list[Executor]] = {slot: [] for slot in slots}
    for component in components:
        leader = component
        while leader.colocate_with is not None:
            leader = plan.components[leader.colocate_with]
        for executor, slot in zip(component.executors, cycle(homes[leader.id])):
            executors[slot].append(executor)
    return tuple(Placement(slot, tuple(own)) for slot, own in executors.items())


def _across_hosts(slots: Iterable[Slot]) -> list[Slot]:
    by_host: dict[str, list[Slot]] = {}
    for slot in sorted(slots):
        by_host.setdefault(slot.supervisor, []).append(slot)
    emptiest_first = sorted(by_host.values(), key=len, reverse=True)
    return [slot for slot in chain.from_iterable(zip_longest(*emptiest_first)) if slot]
