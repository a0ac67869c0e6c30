"""Takes requests, and keeps assignments in line with topologies. Its state is all in the store."""

import secrets
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from pystorm.cluster.describe import describe, summarize
from pystorm.cluster.messages import Observation
from pystorm.cluster.records import Assignment, Event, History, Placement, Slot, TopologyRecord
from pystorm.cluster.store import Change, Check, Store
from pystorm.cluster.tables import Tables
from pystorm.topology.errors import AlreadyAlive, NotAlive, PystormError, did_you_mean
from pystorm.topology.validation import check_name, check_plan
from pystorm_nimbus import lifecycle
from pystorm_nimbus.scheduler import Demand, Layout, schedule

_EVENTS_KEPT = 100
_DETAIL_CHARS = 2000
_HISTORY_SECS = 30 * 86_400


class Master:
    def __init__(self, store: Store, observe: Callable[[str], Observation]) -> None:
        """`observe` gives what supervisors see of the topology with that id."""
        self.tables = Tables(store)
        self.fence: Sequence[Check] = ()
        """Goes with every write, so that a leader that has been deposed changes nothing."""
        self._observe = observe
        self._scheduled: object = None

    def submit(self, draft: TopologyRecord, note: str = "") -> TopologyRecord:
        """Store and place a topology. The draft's id is made here."""
        name, now = draft.name, draft.submitted_at
        check_name(name)
        check_plan(draft.plan)
        known = self.tables.topologies.get(name)
        if known and (known.status not in lifecycle.ENDED or self._observe(known.id).running):
            raise AlreadyAlive(
                f"Topology {name!r} is already running. Kill it, or use another name."
            )
        histories = self.tables.history.all()
        serial = (self.tables.history.version(name) or 0) + (name in histories) + 1
        record = replace(draft, id=f"{name}-{serial}-{int(now)}")
        demands = self._demands(self.tables.assigned(), (), settled=True)
        demands[name] = Demand(record.plan, record.workers, {}, record.python)
        layout = schedule(demands, self.tables.supervisors.all().values())[name]
        if isinstance(layout, str):
            raise PystormError(layout)
        record, assignment = self._assign(record, None, layout)
        self._write(
            name, record, assignment, [Event(now, "submitted", f"{record.id} {note}".strip())]
        )
        for old, history in histories.items():
            stale = history.events[-1].at < now - _HISTORY_SECS
            if stale and self.tables.topologies.get(old) is None:
                self._commit(self.tables.history.put(old, None))
        return record

    def find(self, name: str) -> TopologyRecord:
        record = self.tables.topologies.get(name) if name else None
        if record is None:
            others = self.tables.topologies.all()
            hint = did_you_mean(name, others) or " See `pystorm list`."
            raise NotAlive(f"No topology is named {name!r}.{hint}")
        return record

    def update(
        self, name: str, change: Callable[[TopologyRecord], TopologyRecord], what: str, now: float
    ) -> None:
        old = self.find(name)
        if (record := change(old)) != old:
            self._write(name, record, self.tables.assignments.get(name), [Event(now, what)])

    def summaries(self, now: float) -> list[dict[str, Any]]:
        return [
            summarize(record, self.tables.assignments.get(name), self._observe(record.id), now)
            for name, record in self.tables.topologies.all().items()
        ]

    def describe(self, record: TopologyRecord, now: float) -> dict[str, Any]:
        assignment = self.tables.assignments.get(record.name)
        history = self.tables.history.get(record.name) or History()
        return describe(record, assignment, self._observe(record.id), history, now)

    def reconcile(self, now: float, silent: Collection[Slot] = ()) -> None:
        """`silent` are the workers that have neither a supervisor nor an answer to a probe."""
        assignments = self.tables.assignments.all()
        for name, old in self.tables.topologies.all().items():
            assigned, seen = assignments.get(name), self._observe(old.id)
            record, stays = lifecycle.advance(old, assigned, seen, now)
            events = self._new_deaths(name, seen)
            if record and record.status is not old.status and record.status in lifecycle.ENDED:
                detail = record.failure.message if record.failure else ""
                events.append(Event(now, "halted" if record.failure else "finished", detail))
            if record != old or events or (assigned and not stays):
                self._write(name, record, assigned if stays else None, events)
        self._place(now, silent)

    def _place(self, now: float, silent: Collection[Slot]) -> None:
        topologies, assigned = self.tables.topologies.all(), self.tables.assigned()
        supervisors = self.tables.supervisors.all()
        # Every write to a topology raises its revision, so this is all that scheduling reads.
        inputs = (
            [(each.id, each.revision) for each in topologies.values()],
            supervisors,
            set(silent),
        )
        if inputs == self._scheduled:
            return
        demands = self._demands(assigned, silent)
        for name, record in topologies.items():
            if record.status in lifecycle.RUNNING and name not in demands:
                demands[name] = Demand(record.plan, record.workers, {}, record.python)
        for name, layout in schedule(demands, supervisors.values()).items():
            record, old = topologies[name], assigned[name][1] if name in assigned else None
            if demands[name].settled:
                continue
            if isinstance(layout, str):
                if layout != record.unplaced:
                    unplaced = replace(record, unplaced=layout)
                    self._write(name, unplaced, None, [Event(now, "unassigned", layout)])
            elif old is None or layout != {place.slot: place.executors for place in old.workers}:
                record, assignment = self._assign(record, old, layout)
                self._write(
                    name, record, assignment, [Event(now, "assigned", _moves(old, assignment))]
                )
        self._scheduled = inputs

    def _demands(
        self,
        assigned: Mapping[str, tuple[TopologyRecord, Assignment]],
        silent: Collection[Slot],
        settled: bool = False,
    ) -> dict[str, Demand]:
        supervisors = self.tables.supervisors.all()

        def is_alive(slot: Slot) -> bool:
            supervisor = supervisors.get(slot.supervisor)
            return slot.port in supervisor.ports if supervisor else slot not in silent

        return {
            name: Demand(
                record.plan,
                record.workers,
                {
                    place.slot: place.executors
                    for place in assignment.workers
                    if is_alive(place.slot)
                },
                record.python,
                settled or record.status not in lifecycle.RUNNING,
            )
            for name, (record, assignment) in assigned.items()
        }

    def _assign(
        self, record: TopologyRecord, old: Assignment | None, layout: Layout
    ) -> tuple[TopologyRecord, Assignment]:
        known = {place.slot: place for place in old.workers} if old else {}
        supervisors, places = self.tables.supervisors.all(), []
        for slot, executors in layout.items():
            place = known.get(slot)
            if place is None or place.executors != executors:
                host = supervisors[slot.supervisor].host if place is None else place.host
                place = Placement(
                    secrets.randbits(53), slot, host, executors, record.assignments_made > 0
                )
            places.append(place)
        record = replace(record, assignments_made=record.assignments_made + 1, unplaced=None)
        return record, Assignment(record.id, record.assignments_made, tuple(places))

    def _new_deaths(self, name: str, seen: Observation) -> list[Event]:
        if not seen.deaths:
            return []
        known = (self.tables.history.get(name) or History()).events
        since = known[0].at if len(known) >= _EVENTS_KEPT else 0
        times = {event.at for event in known}
        return [
            Event(
                death.at,
                "worker died",
                f"{death.host}:{death.port}: {death.cause}\n{death.stack}".strip(),
            )
            for death in seen.deaths
            if death.at > since and death.at not in times
        ]

    def _write(
        self,
        name: str,
        record: TopologyRecord | None,
        assignment: Assignment | None,
        events: Sequence[Event],
    ) -> None:
        """On the versions last read, of which the caller's are a consequence."""
        tables = self.tables
        changes = [
            tables.topologies.put(name, record and replace(record, revision=record.revision + 1))
        ]
        if assignment != tables.assignments.get(name):
            changes.append(tables.assignments.put(name, assignment))
        if events:
            short = (replace(event, detail=event.detail[:_DETAIL_CHARS]) for event in events)
            merged = sorted(
                (*(tables.history.get(name) or History()).events, *short), key=lambda e: e.at
            )
            changes.append(tables.history.put(name, History(tuple(merged[-_EVENTS_KEPT:]))))
        self._commit(*changes)

    def _commit(self, *changes: Change) -> None:
        self.tables.commit(*self.fence, *changes)


def _moves(old: Assignment | None, new: Assignment) -> str:
    before, after = (
        {f"{p.host}:{p.slot.port}" for p in each.workers} if each else set() for each in (old, new)
    )
    gone, fresh = (", ".join(sorted(slots)) for slots in (before - after, after - before))
    return "; ".join(filter(None, [gone and f"left {gone}", fresh and f"took {fresh}"]))
