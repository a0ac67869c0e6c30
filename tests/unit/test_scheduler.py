"""The scheduler. S9 restates a case of Apache Storm's own tests."""

from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pystorm import TopologyBuilder
from pystorm.cluster.records import SupervisorRecord
from pystorm_nimbus.scheduler import Demand, schedule
from support import Counting, Pass, Rows

MEMORY = "topology.component.resources.onheap.memory.mb"
CPU = "topology.component.cpu.pcore.percent"


def plan_of(spouts, *bolts, spout=None):
    """Each bolt is its parallelism, or the keyword arguments of `set_bolt`."""
    builder = TopologyBuilder()
    builder.set_spout(
        "A", spout or Counting(), **spouts if type(spouts) is dict else {"parallelism": spouts}
    )
    for id, bolt in zip("BCDE", bolts, strict=False):
        options = bolt if type(bolt) is dict else {"parallelism": bolt}
        builder.set_bolt(id, Pass(), **options).shuffle_grouping("A")
    return builder.create_topology().plan()


def hosts(names, slots=4, **options):
    return [SupervisorRecord(name, name, tuple(range(slots)), **options) for name in names]


def place(plan, workers, supervisors, current=None, python=""):
    return schedule({"t": Demand(plan, workers, current or {}, python)}, supervisors)["t"]


def contents(plan, layout):
    return sorted("".join(plan.owners[first].id for first, _ in own) for own in layout.values())


def test_s9_tasks_are_split_over_executors():
    plan = plan_of({"parallelism": 3, "tasks": 5}, {"parallelism": 8, "tasks": 2}, 3)

    layout = place(plan, 4, hosts("xy"))

    executors = sorted(executor for own in layout.values() for executor in own)
    sizes = [(plan.owners[first].id, last - first + 1) for first, last in executors]
    assert sizes == [("A", 2), ("A", 2), ("A", 1), *[("B", 1)] * 2, *[("C", 1)] * 3]
    assert [len(own) for own in layout.values()] == [2, 2, 2, 2]
    assert sorted(slot.supervisor for slot in layout) == list("xxyy")


def test_components_spread_over_workers_unless_colocated():
    plan = plan_of(1, 2, {"parallelism": 2, "colocate_with": "A"})

    assert contents(plan, place(plan, 2, hosts("x"))) == ["ABCC", "B"]


def test_a_lost_worker_moves_whole_and_no_other_changes():
    plan = plan_of(3, 4, 4)
    before = place(plan, 3, hosts("xyz"))
    alive = {slot: own for slot, own in before.items() if slot.supervisor != "y"}

    after = place(plan, 3, hosts("xz"), alive)

    assert alive.items() <= after.items()
    assert sorted(after.values()) == sorted(before.values())


def test_short_of_slots_it_doubles_up_and_spreads_again_when_there_are_more():
    plan = plan_of(2, 2, 2)
    crowded = place(plan, 2, hosts("x", slots=1))
    assert contents(plan, crowded) == ["AABBCC"]

    assert contents(plan, place(plan, 2, hosts("xy", slots=1), crowded)) == ["ABC", "ABC"]


def test_a_worker_without_a_supervisor_gets_no_more_executors():
    plan = plan_of(3, 3)
    before = place(plan, 3, hosts("xyz", slots=1))
    alive = {slot: own for slot, own in before.items() if slot.supervisor != "z"}

    after = place(plan, 3, hosts("x", slots=1), alive)

    assert {slot.supervisor: len(own) for slot, own in after.items()} == {"x": 4, "y": 2}
    assert len(alive.items() & after.items()) == 1


def test_a_finite_run_is_not_restarted_just_to_spread():
    plan = plan_of(2, 2, spout=Rows())
    crowded = place(plan, 2, hosts("x", slots=1))

    assert place(plan, 2, hosts("xy"), crowded) == crowded


def test_declared_memory_and_cpu_are_honoured_across_topologies():
    big = plan_of(
        {"parallelism": 2, "config": {MEMORY: 600}}, {"parallelism": 2, "config": {CPU: 60}}
    )
    supervisors = hosts("xy", memory_mb=1000, cpu_percent=100)

    layouts = schedule({name: Demand(big, 1, {}) for name in ("first", "second")}, supervisors)

    assert contents(big, layouts["first"]) == ["AB", "AB"]
    assert {slot.supervisor for slot in layouts["first"]} == {"x", "y"}
    assert "room for an executor of 'A', which declares 600 MB" in layouts["second"]


@pytest.mark.parametrize(
    ("supervisors", "message"),
    [
        ([], "No supervisor is running"),
        (hosts("x", slots=0, python="3.12"), "No free slot"),
        (hosts("x", python="3.11"), "packed with Python 3.12, and the supervisors run 3.11"),
    ],
)
def test_what_cannot_be_placed_says_why(supervisors, message):
    assert message in place(plan_of(1), 1, supervisors, python="3.12")


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(
    st.lists(st.integers(1, 9), min_size=1, max_size=4),
    st.integers(1, 9),
    st.lists(st.sets(st.sampled_from("uvwxyz"), min_size=1), min_size=1, max_size=5),
)
def test_as_hosts_come_and_go_shares_stay_even_and_fair_ones_stay_put(sizes, workers, eras):
    plan, layout = plan_of(*sizes), {}
    executors = sorted(
        each for component in plan.components.values() for each in component.executors
    )
    for era, names in enumerate(eras):
        alive = {slot: own for slot, own in layout.items() if slot.supervisor in names}

        layout = place(plan, workers, hosts(names, slots=2), alive)

        assert sorted(each for own in layout.values() for each in own) == executors
        assert len(layout) == min(workers, len(executors), 2 * len(names))
        shares = Counter(map(len, layout.values()))
        assert max(shares) - min(shares) <= 1
        could_stay = (Counter(map(len, alive.values())) & shares).total()
        assert len(alive.items() & layout.items()) == could_stay
        assert place(plan, workers, hosts(names, slots=2), layout) == layout
        for component in plan.components.values() if era == 0 else ():
            spread = [len(set(own) & set(component.executors)) for own in layout.values()]
            assert max(spread) - min(spread) <= 1
