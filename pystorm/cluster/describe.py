"""Puts what is known of a topology into the plain dictionaries of `list` and `describe`."""

from collections.abc import Mapping, Sequence
from typing import Any

from pystorm.cluster.messages import Observation, TaskStats, add_up
from pystorm.cluster.records import Assignment, Status, SupervisorRecord, TopologyRecord
from pystorm.topology.metrics import Histogram
from pystorm.topology.plan import ComponentPlan

_CRASH_LOOP_DEATHS = 3


def summarize(
    record: TopologyRecord, assignment: Assignment | None, seen: Observation, now: float
) -> dict[str, Any]:
    return {
        "name": record.name,
        "id": record.id,
        "status": record.status.value,
        "health": _health(record, seen),
        "workers": len(assignment.workers) if assignment else 0,
        "tasks": len(record.plan.owners),
        "uptime_secs": int(now - record.submitted_at),
    }


def describe(
    record: TopologyRecord,
    assignment: Assignment | None,
    seen: Observation,
    supervisors: Mapping[str, SupervisorRecord],
    now: float,
) -> dict[str, Any]:
    plan, failure = record.plan, record.failure or seen.failure
    by_component: dict[str, list[TaskStats]] = {id: [] for id in plan.flow_order}
    for stats in seen.stats():
        by_component[plan.owners[stats.task].id].append(stats)
    workers = [
        {
            "host": supervisors[placement.slot.supervisor].host,
            "port": placement.slot.port,
            "pid": seen.pids.get(index),
            "executors": [
                {"component": plan.owners[first].id, "tasks": list(range(first, last + 1))}
                for first, last in placement.executors
            ],
        }
        for index, placement in enumerate(assignment.workers if assignment else ())
    ]
    return summarize(record, assignment, seen, now) | {
        "guarantee": "at-least-once",
        "finite": plan.finite,
        "workers": workers,
        "components": {
            id: _component(plan.components[id], own) for id, own in by_component.items()
        },
        "deaths": [{"port": d.port, "at": d.at, "cause": d.cause} for d in seen.deaths],
        "failure": failure and {"message": failure.message, "traceback": failure.traceback},
    }


def _health(record: TopologyRecord, seen: Observation) -> str:
    stats = seen.stats()
    if record.status is Status.FAILED:
        return "halted"
    if seen.quick_deaths >= _CRASH_LOOP_DEATHS:
        return "crash-looping"
    if any(task.failing for task in stats):
        return "failing"
    return "backpressured" if any(task.blocked for task in stats) else "ok"


def _component(component: ComponentPlan, stats: Sequence[TaskStats]) -> dict[str, Any]:
    total = add_up(0, stats)
    # A task that was restarted appears twice, and the later one describes the present.
    stats = list({task.task: task for task in stats}.values())
    gauges: dict[str, float] = {}
    for task in stats:
        for name, value in task.gauges.items():
            gauges[name] = gauges.get(name, 0) + value
    progress = [task.progress for task in stats if task.progress]
    return {
        "type": "spout" if component.is_spout else "bolt",
        "executors": len(component.executors),
        "tasks": component.task_count,
        "emitted": total.emitted,
        "transferred": total.transferred,
        "executed": total.executed,
        "acked": total.acked,
        "failed": total.failed,
        "dead_letters": total.dead_letters,
        "pending": sum(task.pending for task in stats),
        "busy_secs": total.busy_secs,
        "failing": any(task.failing for task in stats),
        "latency_secs": _distribution(total.latency),
        "progress": [sum(part) for part in zip(*progress, strict=True)] or None,
        "metrics": {
            **total.counters,
            **gauges,
            **{name: _distribution(each) for name, each in total.histograms.items()},
        },
        "errors": [
            {"error": e.error, "traceback": e.traceback, "count": e.count, "at": e.last_at}
            for e in total.errors
        ],
    }


def _distribution(histogram: Histogram) -> dict[str, Any]:
    percentiles = {f"p{percent}": histogram.percentile(percent) for percent in (50, 99)}
    return {"count": histogram.count, "sum": histogram.total, **percentiles}
