"""Takes requests, and keeps assignments in line with topologies. Its state is all in the store."""

import os
import random
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any

from msgspec.structs import replace

from pystorm.cluster.describe import describe, describe_checkpoints, summarize
from pystorm.cluster.messages import Observation
from pystorm.cluster.records import (
    Assignment,
    Event,
    History,
    Home,
    Patience,
    Placement,
    Rebalance,
    Retired,
    Slot,
    Stage,
    SupervisorRecord,
    TopologyRecord,
)
from pystorm.cluster.starts import StartWatch
from pystorm.cluster.store import Change, Check, Store, check_size
from pystorm.cluster.tables import Tables
from pystorm.topology.errors import AlreadyAlive, NotAlive, PystormError, did_you_mean
from pystorm.topology.validation import check_name
from pystorm_nimbus import lifecycle, upgrades
from pystorm_nimbus.homes import out_of_sight
from pystorm_nimbus.scheduler import Demand, Layout, schedule

# Below what one write may hold. Otherwise a growing history would leave no room to write a kill.
_MAX_ADMITTED_BYTES = 900_000
_EVENTS_KEPT = 100
_DETAIL_CHARS = 2000
_HISTORY_SECS = 30 * 86_400
# A supervisor that has died still looks alive until its session ends.
_RETIRED_SECS = 600
_RETIRED_WITHOUT_SUPERVISOR_SECS = 86_400

Places = tuple[Placement, ...]
Supervisors = Mapping[str, SupervisorRecord]


class Master:
    def __init__(self, store: Store, observe: Callable[[str], Observation]) -> None:
        """`observe` gives what supervisors see of the topology with that id."""
        self.tables = Tables(store)
        self.fence: Sequence[Check] = ()
        """Goes with every write, so that a leader that has been deposed changes nothing."""
        self._observe = observe
        self._scheduled: object = None
        self._watches: dict[str, StartWatch] = {}

    def submit(
        self, draft: TopologyRecord, note: str = "", homes: Sequence[Home] = ()
    ) -> TopologyRecord:
        """Store and place a topology, with its state in one of `homes`. Its id is made here."""
        name, now = draft.name, draft.submitted_at
        self.check_free(name)
        record, layout = self._settle(self._stamp(draft, now), homes)
        record, assignment = _assign(record, (), layout, self.tables.supervisors.all())
        self._admit(record, assignment)
        submitted = Event(now, "submitted", f"{record.id} {note}".strip())
        self._write(name, record, assignment, [submitted], now)
        for old, history in self.tables.history.all().items():
            # Where a name's state is must be known for as long as the state is there.
            stale = history.events[-1].at < now - _HISTORY_SECS and not history.homes
            if stale and self.tables.topologies.get(old) is None:
                self._commit(self.tables.history.put(old, None))
        return record

    def check_free(self, name: str) -> None:
        check_name(name)
        known = self.tables.topologies.get(name)
        if known and (
            known.status not in lifecycle.ENDED or known.stage or self.observe(known).running
        ):
            raise AlreadyAlive(
                f"Topology {name!r} is already running. Kill it, use another name, or upgrade it "
                "with --replace."
            )

    def upgrade(
        self,
        old_id: str,
        draft: TopologyRecord,
        patience: Patience,
        note: str,
        homes: Sequence[Home],
        now: float,
    ) -> TopologyRecord:
        """Begin to replace the version that the draft was checked against."""
        old = self.find(draft.name)
        upgrades.check_replaceable(old)
        if old.id != old_id:
            raise PystormError(f"Someone else has just replaced {old.name!r}. Look, and try again.")
        new, layout = self._settle(self._stamp(draft, now), homes)
        event = Event(now, "replacing", f"by {new.id} {note}".strip())
        record = upgrades.begin(old, new, patience)
        current = self.tables.assignments.get(old.name)
        for assignment in current, _assign(new, (), layout, self.tables.supervisors.all())[1]:
            self._admit(record, assignment)
        self._write(old.name, record, current, [event], now)
        return new

    def history(self, name: str) -> History:
        return self.tables.history.get(name) or History()

    def forget_state(self, name: str, state_url: str | None, now: float) -> None:
        if history := self.tables.history.get(name):
            homes = {url: each for url, each in history.homes.items() if url != (state_url or "")}
            events = (*history.events, Event(now, "purged"))[-_EVENTS_KEPT:]
            purged = replace(history, events=events, homes=homes, ending={})
            self._commit(self.tables.history.put(name, purged))

    def observe(self, record: TopologyRecord) -> Observation:
        return self._observe(record.id).under(record.plan)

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
            if record.rebalance and record.rebalance != old.rebalance:
                self._admit_rebalanced(
                    lifecycle.rebalanced(record, record.rebalance, Observation())
                )
            self._write(name, record, self.tables.assignments.get(name), [Event(now, what)], now)

    def summaries(self, now: float) -> list[dict[str, Any]]:
        return [
            summarize(record, self.tables.assignments.get(name), self.observe(record), now)
            for name, record in self.tables.topologies.all().items()
        ]

    def describe(self, record: TopologyRecord, now: float) -> dict[str, Any]:
        assignment, home = self.tables.assignments.get(record.name), None
        if record.home:
            supervisors = self.tables.supervisors.all()
            hosts = sorted(supervisors[id].host for id in _seers(record, supervisors))
            home = {"url": record.home.url, "hosts": hosts}
        seen, history = self.observe(record), self.history(record.name)
        return describe(record, assignment, seen, history, now) | {"state": home}

    def reconcile(self, now: float, silent: Collection[Slot] = ()) -> None:
        """`silent` are the workers that have neither a supervisor nor an answer to a probe."""
        assignments = self.tables.assignments.all()
        for name, old in self.tables.topologies.all().items():
            assigned, seen = assignments.get(name), self.observe(old)
            record, stays = lifecycle.advance(old, assigned, seen, now)
            kept = assigned if stays else None
            events = self._new_deaths(name, seen)
            if record and record.status is not old.status and record.status in lifecycle.ENDED:
                detail = record.failure.message if record.failure else ""
                events.append(Event(now, "halted" if record.failure else "finished", detail))
            if (
                old.savepoint
                and seen.checkpointing
                and seen.checkpointing.savepoint == old.savepoint
            ):
                events.append(Event(now, "savepoint", old.savepoint))
            if record and old.rebalance and not record.rebalance and record.plan.checkpointed:
                events += _kept_tasks(record, old.rebalance, now)
            if record and record.successor:
                coming, stamp = self._observe(record.successor.id), partial(self._stamp, now=now)
                record = upgrades.advance(record, assigned, seen, coming, stamp, now)
                events += _upgrade_events(old, record, now)
            if record != old or events or kept != assigned:
                ended = record is None or record.status in lifecycle.ENDED
                # A Nimbus that has only just taken over knows less than the history does.
                known = seen.checkpointing or self.history(name).ending.get("id") != old.id
                ending = describe_checkpoints(old, seen) if ended and known else None
                self._write(name, record, kept, events, now, ending)
        self._place(now, silent)
        self._judge_starts(now)
        self._forget_retired(now)

    def _admit(self, record: TopologyRecord, assignment: Assignment | None) -> None:
        name, tables = record.name, self.tables
        changes = tables.topologies.put(name, record), tables.assignments.put(name, assignment)
        check_size(changes, _MAX_ADMITTED_BYTES)

    def _admit_rebalanced(self, record: TopologyRecord) -> None:
        """Beforehand, as it would be too late to refuse once its workers have stopped."""
        supervisors = self.tables.supervisors.all()
        [layout] = schedule({"": _demand(record, (), supervisors)}, supervisors.values()).values()
        if not isinstance(layout, str):
            self._admit(*_assign(record, (), layout, supervisors))

    def _stamp(self, draft: TopologyRecord, now: float) -> TopologyRecord:
        """Make it a new run."""
        name = draft.name
        known = self.tables.history.get(name) is not None
        serial = (self.tables.history.version(name) or 0) + known + 1
        start = replace(draft.start, run=f"{int(now * 1000)}-{os.urandom(3).hex()}")
        return replace(draft, id=f"{name}-{serial}-{int(now)}", start=start, submitted_at=now)

    def _settle(
        self, draft: TopologyRecord, homes: Sequence[Home]
    ) -> tuple[TopologyRecord, Layout]:
        """With the home that has the most hosts and room, among those where it can run at all."""
        lifecycle.check_shape(draft.name, draft.plan, draft.workers)
        supervisors = self.tables.supervisors.all()
        demands = self._demands(self._standing(supervisors, ()), supervisors, settled=True)
        demands.pop(draft.name, None)
        taken = Counter(slot.supervisor for each in demands.values() for slot in each.current)

        def room(record: TopologyRecord) -> tuple[int, int]:
            seers = _seers(record, supervisors)
            return len(seers), sum(len(supervisors[id].ports) - taken[id] for id in seers)

        problems = []
        choices = [replace(draft, home=home) for home in homes] or [draft]
        for record in sorted(choices, key=room, reverse=True):
            wanted = demands | {record.name: _demand(record, (), supervisors)}
            layout = schedule(wanted, supervisors.values())[record.name]
            if not isinstance(layout, str):
                return record, layout
            problems.append(_explain(record, layout, supervisors))
        raise PystormError(problems[0])

    def _judge_starts(self, now: float) -> None:
        """A new leader's patience begins afresh, as it has had no reports yet."""
        watches, self._watches = self._watches, {}
        for name, old in self.tables.topologies.all().items():
            if old.upgrade and old.stage is Stage.STARTING:
                watch = watches.get(old.id) or StartWatch(now, old.upgrade.patience.start_secs)
                self._watches[old.id] = watch
                if watch.settled(self.describe(old, now), now):
                    record = upgrades.conclude(old, watch.problem, now)
                    events = _upgrade_events(old, record, now)
                    self._write(name, record, self.tables.assignments.get(name), events, now)

    def _forget_retired(self, now: float) -> None:
        for key, retired in self.tables.retired.all().items():
            age, find = now - retired.at, self.tables.supervisors.get
            if age > _RETIRED_WITHOUT_SUPERVISOR_SECS or (
                age > _RETIRED_SECS and all(find(each.slot.supervisor) for each in retired.workers)
            ):
                self._commit(self.tables.retired.put(key, None))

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
        standing = self._standing(supervisors, silent)
        demands = self._demands(standing, supervisors)
        for name, record in topologies.items():
            if record.status in lifecycle.RUNNING and name not in demands:
                demands[name] = _demand(record, (), supervisors)
        for name, layout in schedule(demands, supervisors.values()).items():
            record, old = topologies[name], assigned[name][1] if name in assigned else None
            if demands[name].settled:
                continue
            if isinstance(layout, str):
                if (why := _explain(record, layout, supervisors)) != record.unplaced:
                    unplaced = replace(record, unplaced=why)
                    self._write(name, unplaced, None, [Event(now, "unassigned", why)], now)
            elif old is None or standing[name] != old.workers or layout != demands[name].current:
                record, assignment = _assign(record, standing.get(name, ()), layout, supervisors)
                moved = Event(now, "assigned", _moves(old, assignment))
                self._write(name, record, assignment, [moved], now)
        self._scheduled = inputs

    def _standing(self, supervisors: Supervisors, silent: Collection[Slot]) -> dict[str, Places]:
        """The places of each assigned topology that can be kept."""
        offered = {(each.host, port) for each in supervisors.values() for port in each.ports}

        def stands(record: TopologyRecord, place: Placement) -> bool:
            # A supervisor may come back at another address, or at the same one with another id.
            if supervisor := supervisors.get(place.slot.supervisor):
                there = supervisor.host == place.host and place.slot.port in supervisor.ports
                return there and supervisor.sees(record.state_url, record.home) is not False
            return (place.host, place.slot.port) not in offered and place.slot not in silent

        return {
            name: tuple(place for place in assignment.workers if stands(record, place))
            for name, (record, assignment) in self.tables.assigned().items()
        }

    def _demands(
        self, standing: Mapping[str, Places], supervisors: Supervisors, settled: bool = False
    ) -> dict[str, Demand]:
        return {
            name: _demand(record, standing[name], supervisors)._replace(
                settled=settled or record.status not in lifecycle.RUNNING
            )
            for name, record in self.tables.topologies.all().items()
            if name in standing
        }

    def _new_deaths(self, name: str, seen: Observation) -> list[Event]:
        if not seen.deaths:
            return []
        known = self.history(name).events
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
        now: float,
        ending: dict[str, Any] | None = None,
    ) -> None:
        """On the versions last read, of which the caller's are a consequence."""
        tables = self.tables
        changes = [
            tables.topologies.put(name, record and replace(record, revision=record.revision + 1))
        ]
        if assignment != (old := tables.assignments.get(name)):
            changes.append(tables.assignments.put(name, assignment))
            kept = {place.id for place in assignment.workers} if assignment else set()
            if old and (lost := [place for place in old.workers if place.id not in kept]):
                retired = Retired(now, tuple(replace(place, executors=()) for place in lost))
                changes.append(tables.retired.put(f"{old.topology_id}-{old.version}", retired))
        history = before = self.history(name)
        if events:
            short = (replace(event, detail=event.detail[:_DETAIL_CHARS]) for event in events)
            merged = sorted((*history.events, *short), key=lambda e: e.at)
            history = replace(history, events=tuple(merged[-_EVENTS_KEPT:]))
        if record:
            own = {
                each.state_url or "": each.home
                for each in (record.successor, record)
                if each and each.home
            }
            history = replace(history, state_url=record.state_url, homes=history.homes | own)
        if ending:
            history = replace(history, ending=ending)
        if history != before:
            changes.append(tables.history.put(name, history))
        self._commit(*changes)

    def _commit(self, *changes: Change) -> None:
        self.tables.commit(*self.fence, *changes)


def _seers(record: TopologyRecord, supervisors: Supervisors) -> frozenset[str]:
    return frozenset(
        id for id, each in supervisors.items() if each.sees(record.state_url, record.home)
    )


def _demand(record: TopologyRecord, standing: Places, supervisors: Supervisors) -> Demand:
    current = {place.slot: place.executors for place in standing}
    seers = _seers(record, supervisors) if record.home else None
    return Demand(record.plan, record.workers, current, record.python, only_on=seers)


def _explain(record: TopologyRecord, problem: str, supervisors: Supervisors) -> str:
    if record.home and supervisors and not _seers(record, supervisors):
        return out_of_sight(record.name, record.home)
    return problem


def _kept_tasks(record: TopologyRecord, change: Rebalance, now: float) -> list[Event]:
    components = record.plan.components
    short = [id for id, count in change.parallelism.items() if count > components[id].task_count]
    why = f"{short} got no more tasks, as a key came during the drain that pins their number."
    return [Event(now, "not rescaled", why)] if short else []


def _upgrade_events(old: TopologyRecord, record: TopologyRecord, now: float) -> list[Event]:
    upgrade = record.upgrade
    if upgrade is None or upgrade.stage is old.stage:
        return []
    if upgrade.stage is Stage.DONE:
        pause = f", after a pause of {upgrade.pause_secs:.1f} s" if upgrade.pause_secs else ""
        return [Event(now, "replaced", f"by {upgrade.id}{pause}")]
    if upgrade.stage is Stage.FAILED:
        return [Event(now, "not replaced", f"{upgrade.id} could not start: {upgrade.error}")]
    return []


def _assign(
    record: TopologyRecord, standing: Places, layout: Layout, supervisors: Supervisors
) -> tuple[TopologyRecord, Assignment]:
    known = {place.slot: place for place in standing}
    places = []
    for slot, executors in layout.items():
        place = known.get(slot)
        if place is None or place.executors != executors:
            host = supervisors[slot.supervisor].host if place is None else place.host
            place = Placement(
                random.SystemRandom().getrandbits(53),
                slot,
                host,
                executors,
                record.assignments_made > 0,
            )
        places.append(place)
    record = replace(record, assignments_made=record.assignments_made + 1, unplaced=None)
    return record, Assignment(record.id, record.assignments_made, tuple(places))


def _moves(old: Assignment | None, new: Assignment) -> str:
    before, after = (
        {f"{p.host}:{p.slot.port}" for p in each.workers} if each else set() for each in (old, new)
    )
    gone, fresh = (", ".join(sorted(slots)) for slots in (before - after, after - before))
    return "; ".join(filter(None, [gone and f"left {gone}", fresh and f"took {fresh}"]))
