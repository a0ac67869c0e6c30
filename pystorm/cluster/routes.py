"""Finds the tasks that a DRPC request or a signal is for."""

from collections.abc import Iterable, Sequence

from pystorm.cluster.calls import Addressee, Route, Target
from pystorm.cluster.records import Assignment, Status, TopologyRecord
from pystorm.cluster.tables import Tables
from pystorm.topology.errors import DRPCError, did_you_mean

_Running = Sequence[tuple[TopologyRecord, Assignment | None]]
_SERVING = Status.ACTIVE, Status.REBALANCING, Status.REPLACING


def locate(tables: Tables, wanted: Sequence[Addressee]) -> list[Route]:
    assignments = {each.topology_id: each for each in tables.assignments.all().values()}
    running = [(each, assignments.get(each.id)) for each in tables.topologies.all().values()]
    return [
        _to_function(running, each) if isinstance(each, str) else _to_task(running, *each)
        for each in wanted
    ]


def _to_function(running: _Running, function: str) -> Route:
    spouts = [
        (record, assignment, spout)
        for record, assignment in running
        for spout in record.plan.components.values()
        if spout.drpc_function and record.status is not Status.KILLED
    ]
    own = [each for each in spouts if each[2].drpc_function == function]
    if not own:
        hint = did_you_mean(function, (spout.drpc_function or "" for _, _, spout in spouts))
        message = f"No running topology serves the function {function!r}.{hint}"
        return Route(refusal=(DRPCError.UNKNOWN_FUNCTION, message))
    if not any(record.status in _SERVING for record, _, _ in own):
        name, status = own[0][0].name, own[0][0].status
        message = f"{name!r} serves {function!r}, but is {status}. Try `pystorm activate {name}`."
        return Route(refusal=(DRPCError.SERVER_SHUTDOWN, message))
    return Route(
        tuple(
            target
            for record, assignment, spout in own
            if record.status is Status.ACTIVE
            for target in _targets(assignment, spout.tasks)
        )
    )


def _to_task(running: _Running, topology_id: str, component: str, index: int) -> Route:
    for record, assignment in running:
        if record.id == topology_id and record.status not in (Status.FINISHED, Status.FAILED):
            tasks = record.plan.components[component].tasks[index : index + 1]
            if tasks:
                return Route(tuple(_targets(assignment, tasks)))
    return Route(refusal=(DRPCError.SERVER_SHUTDOWN, "It has stopped."))


def _targets(assignment: Assignment | None, tasks: range) -> Iterable[Target]:
    for place in assignment.workers if assignment else ():
        for first, last in place.executors:
            for task in range(max(first, tasks.start), min(last + 1, tasks.stop)):
                yield Target(place.id, place.host, place.slot.port, task)
