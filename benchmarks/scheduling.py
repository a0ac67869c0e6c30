"""Times the real master and scheduler on a simulated cluster, and weighs what they would store.

python benchmarks/scheduling.py
"""

import time
from statistics import median

from racing import heading, row

from pystorm import Bolt, Spout, TopologyBuilder
from pystorm.cluster.messages import Observation
from pystorm.cluster.records import Slot, Status, SupervisorRecord, TopologyRecord
from pystorm.cluster.store import Change, EmbeddedStore
from pystorm_nimbus.master import Master
from pystorm_nimbus.scheduler import Demand, schedule

EXECUTORS, SUPERVISORS, PORTS = 50_000, 1000, (6700, 6701, 6702, 6703)
NEEDS = {"topology.component.resources.onheap.memory.mb": 128}


class Source(Spout):
    outputs = ["value"]

    def next_tuple(self):
        pass


class Step(Bolt):
    def process(self, tup):
        pass


class WeighedStore(EmbeddedStore):
    largest = 0

    def commit(self, *steps):
        size = sum(len(step.data or b"") for step in steps if isinstance(step, Change))
        self.largest = max(self.largest, size)
        super().commit(*steps)


def make_plan(executors):
    builder = TopologyBuilder()
    builder.set_spout("source", Source(), executors // 10)
    for number in range(9):
        builder.set_bolt(f"step{number}", Step(), executors // 10).shuffle_grouping("source")
    return builder.create_topology(NEEDS).plan()


def measure(topologies):
    plan, workers = make_plan(EXECUTORS // topologies), 3900 // topologies
    supervisors = [
        SupervisorRecord(
            f"node-{n:04}-5f3a9c1e", f"node-{n:04}.example.com", PORTS, memory_mb=16_384
        )
        for n in range(SUPERVISORS)
    ]
    began = time.perf_counter()
    layouts = schedule({f"t{n}": Demand(plan, workers, {}) for n in range(topologies)}, supervisors)
    placing = time.perf_counter() - began
    if sum(len(own) for layout in layouts.values() for own in layout.values()) != EXECUTORS:
        raise SystemExit("not every executor was placed")

    store = WeighedStore()
    master = Master(store, lambda id: Observation())
    for each in supervisors:
        store.commit(master.tables.supervisors.put(each.id, each))
    store.largest = 0
    for n in range(topologies):
        draft = TopologyRecord(f"t{n}", f"t{n}-1-0", Status.ACTIVE, plan, workers, 30, 0)
        store.commit(master.tables.topologies.put(draft.name, draft))
    master.reconcile(0)
    lost = supervisors[0]
    store.commit(master.tables.supervisors.put(lost.id, None))
    began = time.perf_counter()
    master.reconcile(1, silent={Slot(lost.id, port) for port in PORTS})
    return placing, time.perf_counter() - began, store.largest / 1000


if __name__ == "__main__":
    heading("Topologies", "Placing, s", "Losing a host, s", "Largest write, kB")
    for count in (1, 100):
        placing, moving, size = map(median, zip(*(measure(count) for _ in range(3)), strict=True))
        row(count, f"{placing:.2f}", f"{moving:.2f}", round(size))
