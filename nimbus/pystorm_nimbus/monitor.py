"""Samples every topology's figures, and answers with views of them.

It is all in the leader's memory, and none of it is needed to run anything.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from pystorm.cluster.describe import describe_checkpoints, health, with_age
from pystorm.cluster.messages import Observation
from pystorm.cluster.records import Assignment, History, TopologyRecord
from pystorm.cluster.views import (
    WINDOWS,
    Checkpoint,
    ComponentDetail,
    Figures,
    Point,
    TopologySummary,
    TopologyView,
    WorkerView,
)
from pystorm.topology.errors import NotAlive, did_you_mean
from pystorm.topology.guarantee import guarantee
from pystorm_nimbus.bottleneck import find_bottleneck
from pystorm_nimbus.master import Master
from pystorm_nimbus.run_watch import Parts, RunWatch

SAMPLE_SECS = 5.0
_FRESH_SECS = 0.25
_REFRESH_BUDGET_SECS = 0.01


class _Facts(NamedTuple):
    """What is read while the master is held, to be worked on after."""

    record: TopologyRecord
    assignment: Assignment | None
    parts: Parts
    seen: Observation


class Monitor:
    def __init__(
        self,
        leading: Callable[[], AbstractContextManager[Master]],
        parts: Callable[[str], Parts],
        clock: Callable[[], float] = time.time,
    ) -> None:
        self._leading, self._parts, self._clock = leading, parts, clock
        self._watches: dict[str, RunWatch] = {}
        self._lock = threading.Lock()

    def sample(self) -> None:
        """To be called every `SAMPLE_SECS`."""
        with self._leading() as master:
            names = {each.id: each.name for each in master.tables.topologies.all().values()}
        with self._lock:
            self._watches = {id: each for id, each in self._watches.items() if id in names}
        for name in names.values():
            try:
                with self._watch(name):
                    pass
            except NotAlive:
                continue
            time.sleep(0)  # Locks are not fair, and a page must not wait for the whole round.

    def overview(self) -> tuple[list[TopologySummary], list[WorkerView]]:
        runs = self._all()
        return [summary for _, summary, _ in runs], [w for _, _, run in runs for w in run.workers]

    def figures(self) -> list[Figures]:
        return [
            Figures(
                summary,
                run.components,
                self._checkpoint(facts, History()),
                facts.seen.rollbacks,
                len(facts.seen.deaths),
            )
            for facts, summary, run in self._all()
        ]

    def topology(self, name: str, window: int | None) -> TopologyView:
        with self._leading() as master:
            history = master.history(master.find(name).name)
        with self._watch(name) as (facts, run):
            record, plan = facts.record, facts.record.plan
            promise, reason = guarantee(plan)
            return TopologyView(
                summary=self._summary(facts, run),
                components=[
                    replace(each, counts=run.counts(each.id, window)) for each in run.components
                ],
                edges=[edge for id in plan.flow_order for edge in run.inputs(id, window)],
                outputs={id: run.outputs(id, window) for id in plan.flow_order},
                workers=run.workers,
                bottleneck=find_bottleneck(plan, run.components),
                totals={each or 0: run.whole(each) for each in WINDOWS},
                guarantee=promise,
                guarantee_reason=reason,
                checkpointed=plan.checkpointed,
                checkpoint=self._checkpoint(facts, history),
                rollbacks=facts.seen.rollbacks,
                timeout_secs=record.timeout_secs,
                errors=run.errors(plan.flow_order),
                stalls=facts.seen.stalls,
                deaths=facts.seen.deaths[::-1],
                events=list(history.events[::-1]),
                log_levels={
                    logger: each
                    for logger, each in record.log_levels.items()
                    if (each.until or run.at) >= run.at
                },
                config=record.config,
            )

    def component(self, name: str, id: str, window: int | None) -> ComponentDetail:
        with self._watch(name) as (facts, run):
            check_component(facts.record, id)
            streams = facts.record.plan.components[id].streams
            [view] = (each for each in run.components if each.id == id)
            return ComponentDetail(
                topology=self._summary(facts, run),
                component=replace(view, counts=run.counts(id, window)),
                tasks=run.tasks(id, window),
                inputs=run.inputs(id, window),
                outputs=run.outputs(id, window),
                fields={stream: each.fields for stream, each in streams.items()},
                totals={each or 0: run.counts(id, each) for each in WINDOWS},
                errors=run.errors([id]),
            )

    def history(self, name: str, component: str | None) -> list[Point]:
        with self._watch(name) as (facts, run):
            if component is not None:
                check_component(facts.record, component)
            return run.timeline.points(component, run.at)

    def _facts(self, master: Master, record: TopologyRecord) -> _Facts:
        assignment = master.tables.assignments.get(record.name)
        return _Facts(record, assignment, self._parts(record.id), master.observe(record))

    @contextmanager
    def _watch(self, name: str) -> Iterator[tuple[_Facts, RunWatch]]:
        """Facts are read under the lock, as totals that went back would be taken for a restart."""
        with self._lock:
            with self._leading() as master:
                facts = self._facts(master, master.find(name))
            now = self._clock()
            run = self._watches.get(facts.record.id) or RunWatch(facts.record, now)
            self._watches[facts.record.id] = run
            run.update(facts.record, facts.assignment, facts.parts, now)
            yield facts, run

    def _all(self) -> list[tuple[_Facts, TopologySummary, RunWatch]]:
        """On a large cluster, most counts are those of the last sample."""
        with self._lock:
            with self._leading() as master:
                records = master.tables.topologies.all().values()
                every = [self._facts(master, record) for record in records]
            now, until, found = self._clock(), time.monotonic() + _REFRESH_BUDGET_SECS, []
            for facts in sorted(every, key=lambda each: each.record.name):
                run = self._watches.get(facts.record.id) or RunWatch(facts.record, now)
                self._watches[facts.record.id] = run
                due = now - run.at > _FRESH_SECS and time.monotonic() < until
                if due or not run.components or run.record.revision != facts.record.revision:
                    run.update(facts.record, facts.assignment, facts.parts, now)
                found.append((facts, self._summary(facts, run), run))
        return found

    def _summary(self, facts: _Facts, run: RunWatch) -> TopologySummary:
        record = facts.record
        word, cause = health(record, facts.assignment, facts.seen)
        silent = [f"{w.host}:{w.port}" for w in run.workers if w.silent_secs is not None]
        if silent and word in ("ok", "backpressured"):
            word, cause = "unknown", f"The workers at {', '.join(silent)} no longer report."
        elif word == "ok" and cause:
            word = "unknown"
        errors = (each.last_error for each in run.components if each.last_error)
        leavers = (each.id for each in run.components if each.counts.dead_letters)
        return TopologySummary(
            name=record.name,
            id=record.id,
            status=record.status.value,
            health=word,
            cause=cause,
            uptime_secs=int(self._clock() - record.submitted_at),
            workers=len(run.workers),
            executors=sum(each.executors for each in run.components),
            tasks=len(record.plan.owners),
            rate=float(run.rate),
            lag=run.lag,
            old=any(each.old for each in run.components),
            last_error=max(errors, key=lambda each: each.last_at, default=None),
            recent_letters=sum(run.counts(id, 600).dead_letters for id in leavers),
        )

    def _checkpoint(self, facts: _Facts, history: History) -> Checkpoint | None:
        if not facts.record.plan.checkpointed:
            return None
        described = describe_checkpoints(facts.record, facts.seen)
        if history.ending.get("id") == facts.record.id and not facts.seen.checkpointing:
            described = history.ending
        latest = with_age(described, self._clock())["checkpoint"]
        return msgspec.convert(latest, Checkpoint) if latest else None


def check_component(record: TopologyRecord, id: str) -> None:
    if id not in (components := record.plan.components):
        raise NotAlive(f"{record.name!r} has no component {id!r}.{did_you_mean(id, components)}")
