"""Takes requests, and keeps assignments in line with topologies. Its state is all in the store."""

from collections.abc import Callable
from itertools import count

from msgspec.structs import replace

from pystorm.cluster.messages import Observation
from pystorm.cluster.records import Assignment, Records, Slot, Status, TopologyRecord
from pystorm.cluster.store import Store
from pystorm.topology.errors import AlreadyAlive, NotAlive, did_you_mean
from pystorm.topology.plan import Plan
from pystorm.topology.validation import check_name
from pystorm_nimbus import lifecycle
from pystorm_nimbus.scheduler import place


class Master:
    def __init__(self, store: Store, observe: Callable[[str], Observation]) -> None:
        """`observe` gives what supervisors see of the topology with that id."""
        self.records = Records(store)
        self._observe = observe
        self._serials = count(1)

    def submit(
        self, name: str, plan: Plan, workers: int, timeout_secs: float, now: float
    ) -> TopologyRecord:
        check_name(name)
        known = self.records.topologies.get(name)
        if known and (known.status not in lifecycle.ENDED or self._observe(known.id).running):
            raise AlreadyAlive(f"Topology {name!r} is running. Kill it, or use another name.")
        id = f"{name}-{next(self._serials)}-{int(now)}"
        record = TopologyRecord(name, id, Status.ACTIVE, plan, workers, timeout_secs, now)
        self.records.commit(self.records.topologies.put(name, record))
        return record

    def find(self, name: str) -> TopologyRecord:
        record = self.records.topologies.get(name)
        if record is None:
            others = self.records.topologies.all()
            raise NotAlive(f"No topology is named {name!r}.{did_you_mean(name, others)}")
        return record

    def update(self, name: str, change: Callable[[TopologyRecord], TopologyRecord]) -> None:
        self.records.commit(self.records.topologies.put(name, change(self.find(name))))

    def reconcile(self, now: float) -> None:
        records = self.records
        assignments = records.assignments.all()
        for name, old in records.topologies.all().items():
            assigned = assignments.get(name)
            record, stays = lifecycle.advance(old, assigned, self._observe(old.id), now)
            assignment = assigned if stays else None
            runs = record is not None and record.status in lifecycle.RUNNING
            if record and runs and assigned is None:
                placements = place(record.plan, record.workers, self._free_slots())
                if placements:
                    record = replace(record, assignments_made=record.assignments_made + 1)
                    assignment = Assignment(record.id, record.assignments_made, placements)
            changes = [records.topologies.put(name, record)] if record != old else []
            if assignment is not assigned:
                changes.append(records.assignments.put(name, assignment))
            if changes:
                records.commit(*changes)

    def _free_slots(self) -> set[Slot]:
        supervisors = self.records.supervisors.all().values()
        slots = {
            Slot(supervisor.id, port) for supervisor in supervisors for port in supervisor.ports
        }
        assignments = self.records.assignments.all().values()
        return slots - {worker.slot for assignment in assignments for worker in assignment.workers}
