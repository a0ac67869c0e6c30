"""A topology's states, as pure functions from one record to the next."""

from collections.abc import Mapping

from msgspec.structs import replace

from pystorm.cluster.messages import Observation, add_up
from pystorm.cluster.records import Assignment, Failure, LogLevel, Rebalance, Status, TopologyRecord
from pystorm.engine.checkpoints import Holding, misfit
from pystorm.topology.errors import InvalidTopology, NotAlive, PystormError, did_you_mean
from pystorm.topology.limits import MAX_TASKS_PER_WORKER
from pystorm.topology.plan import Plan
from pystorm.topology.validation import check_count, check_plan

RUNNING = (Status.ACTIVE, Status.INACTIVE)
ENDED = (Status.FINISHED, Status.FAILED)
_DEATHS_THAT_END_A_RUN = 8


def set_active(record: TopologyRecord, active: bool) -> TopologyRecord:
    require_settled(record)
    if active and record.status is Status.FAILED:
        return replace(record, status=Status.ACTIVE, failure=None, forgiven=record.assignments_made)
    _require_running(record)
    return replace(record, status=Status.ACTIVE if active else Status.INACTIVE)


def set_log_levels(record: TopologyRecord, levels: Mapping[str, LogLevel | None]) -> TopologyRecord:
    merged = {**record.log_levels, **levels}
    return replace(record, log_levels={name: each for name, each in merged.items() if each})


def kill(record: TopologyRecord, wait_secs: float | None, now: float) -> TopologyRecord:
    until = deadline(record, wait_secs, now)
    return replace(record, status=Status.KILLED, drain_until=until, upgrade=None)


def rebalance(
    record: TopologyRecord,
    workers: int | None,
    executors: Mapping[str, int],
    wait_secs: float | None,
    now: float,
    holdings: Mapping[str, Holding] | None = None,
) -> TopologyRecord:
    """`holdings` are those of its latest checkpoint."""
    require_settled(record)
    _require_running(record)
    components = record.plan.components
    if workers is not None:
        check_count(record.name, "number of workers", workers)
    for id, count in executors.items():
        if id not in components:
            raise InvalidTopology(
                f"{record.name!r} has no component {id!r}.{did_you_mean(id, components)}"
            )
        check_count(id, "number of executors", count)
    for component in components.values():
        if component.awaits_end and record.plan.finite:
            raise InvalidTopology(
                f"Rebalancing restarts every task, and bolt {component.id!r} would lose what it "
                "has gathered for end_of_input. Let the topology finish."
            )
    plan = _resized(record.plan, executors, record.plan.checkpointed)
    check_shape(record.name, plan, workers or record.workers)
    if pinned := _pinned(plan, holdings or {}):
        raise InvalidTopology(f"{pinned} {record.name!r} goes on as it is.")
    change = Rebalance(workers or record.workers, dict(executors), then=record.status)
    until = deadline(record, wait_secs, now)
    return replace(record, status=Status.REBALANCING, rebalance=change, drain_until=until)


def advance(
    record: TopologyRecord, assignment: Assignment | None, seen: Observation, now: float
) -> tuple[TopologyRecord | None, bool]:
    """The next record, or None to delete it; and whether its present workers may go on."""
    failed = _new_failure(record, seen)
    made = seen.checkpointing and seen.checkpointing.savepoint
    if record.savepoint and (record.savepoint == made or assignment is None):
        record = replace(record, savepoint=None)
    if record.status is Status.KILLED:
        if assignment is None:
            return (record if seen.running else None), False
        return record, not _drained(record, assignment, seen, now)
    if record.status is Status.REPLACING:
        return record, assignment is not None and not _drained(record, assignment, seen, now)
    if failure := record.failure or failed or _dying(record.plan, seen):
        return replace(record, status=Status.FAILED, failure=failure), False
    if record.status is Status.FINISHED:
        return record, False
    if record.rebalance:
        if assignment is not None:
            return record, not _drained(record, assignment, seen, now)
        return (record if seen.running else rebalanced(record, record.rebalance, seen)), False
    if assignment is not None and _all_done(assignment, seen):
        failure = _never_worked(record.plan, seen)
        return replace(
            record, status=Status.FAILED if failure else Status.FINISHED, failure=failure
        ), False
    return record, True


def check_shape(name: str, plan: Plan, workers: int) -> None:
    check_plan(plan)
    if (tasks := len(plan.owners)) > MAX_TASKS_PER_WORKER * workers:
        # Each has its figures reported and its output flushed all the time, even when idle.
        raise InvalidTopology(
            f"{name!r} would have {tasks:,} tasks, and a worker runs at most "
            f"{MAX_TASKS_PER_WORKER:,}. Use fewer tasks, or more workers (topology.workers)."
        )


def require_settled(record: TopologyRecord) -> None:
    if record.stage:
        raise PystormError(f"Topology {record.name!r} is being replaced. Wait for that to end.")


def _new_failure(record: TopologyRecord, seen: Observation) -> Failure | None:
    return seen.failure if seen.failure and seen.failure.version > record.forgiven else None


def _require_running(record: TopologyRecord) -> None:
    if record.status not in RUNNING:
        raise NotAlive(f"Topology {record.name!r} is {record.status}.")


def deadline(record: TopologyRecord, wait_secs: float | None, now: float) -> float:
    return now + (record.timeout_secs if wait_secs is None else wait_secs)


def _all_done(assignment: Assignment, seen: Observation) -> bool:
    statuses = (seen.running.get(place.id) for place in assignment.workers)
    return all(
        status and status.done and status.version == assignment.version for status in statuses
    )


def _drained(record: TopologyRecord, assignment: Assignment, seen: Observation, now: float) -> bool:
    overdue = now >= (record.drain_until or 0)
    return overdue or _new_failure(record, seen) is not None or _all_done(assignment, seen)


def _resized(plan: Plan, executors: Mapping[str, int], more_tasks: bool) -> Plan:
    components, first = {}, 1
    for id, each in plan.components.items():
        tasks = max(each.task_count, executors.get(id, 0) * more_tasks)
        threads = executors.get(id, each.parallelism)
        components[id] = replace(each, first_task=first, task_count=tasks, parallelism=threads)
        first += tasks
    return Plan(components, plan.finite, plan.checkpointed)


def _pinned(plan: Plan, holdings: Mapping[str, Holding]) -> str | None:
    for id, holding in holdings.items():
        if id in plan.components and (problem := misfit(holding, plan, plan.components[id])):
            return f"The checkpoint has state of {id!r}, {problem}."
    return None


def rebalanced(record: TopologyRecord, change: Rebalance, seen: Observation) -> TopologyRecord:
    plan = _resized(record.plan, change.parallelism, record.plan.checkpointed)
    # A key that pins the number of tasks may have come during the drain.
    if seen.checkpointing and _pinned(plan, seen.checkpointing.holdings):
        plan = _resized(record.plan, change.parallelism, more_tasks=False)
    return replace(
        record,
        status=change.then,
        plan=plan,
        workers=change.workers,
        rebalance=None,
        drain_until=None,
    )


def _dying(plan: Plan, seen: Observation) -> Failure | None:
    if plan.finite and seen.deaths and seen.quick_deaths >= _DEATHS_THAT_END_A_RUN:
        return Failure(
            f"A worker died {seen.quick_deaths} times in a row: {seen.deaths[-1].cause}."
        )
    return None


def _never_worked(plan: Plan, seen: Observation) -> Failure | None:
    """With too little input to look like an outage, a broken bolt just makes dead letters."""
    stats = seen.stats()
    for bolt in plan.components.values():
        total = add_up(0, (each for each in stats if each.task in bolt.tasks))
        if not bolt.is_spout and total.failed and total.errors and not total.acked:
            last = total.errors[-1]
            return Failure(f"Bolt {bolt.id!r} raised on every tuple: {last.error}", last.traceback)
    return None
