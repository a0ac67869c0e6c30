"""What a supervisor and its workers say to each other. None of it goes through the store."""

from collections.abc import Iterable
from enum import StrEnum

from msgspec import Struct, field

from pystorm.cluster.records import Assignment, Failure
from pystorm.topology.metrics import Histogram
from pystorm.topology.plan import Plan


class Phase(StrEnum):
    ACTIVE = "active"
    INACTIVE = "inactive"
    DRAIN = "drain"
    STOP = "stop"
    EXIT = "exit"
    """The supervisor has the worker's last status."""


class Launch(Struct, frozen=True):
    """All that a worker needs to start, besides the code."""

    name: str
    plan: Plan
    assignment: Assignment
    index: int
    addresses: tuple[str, ...]
    """Where each worker of the assignment listens."""
    control: str
    generation: int
    """Greater than that of any earlier worker in this place."""
    resumed: bool
    """An earlier worker ran these tasks, and their memory is gone."""
    phase: Phase


class ErrorReport(Struct):
    component: str
    error: str
    traceback: str
    key: str
    """The same for errors of one type that were raised in one place."""
    last_at: float
    count: int = 1


class TaskStats(Struct):
    task: int
    emitted: int = 0
    transferred: int = 0
    executed: int = 0
    acked: int = 0
    failed: int = 0
    raised: int = 0
    dead_letters: int = 0
    busy_secs: float = 0.0
    latency: Histogram = field(default_factory=Histogram)
    """In seconds. A spout's runs from emit to ack; a bolt's is the time in `process`."""
    counters: dict[str, float] = {}
    histograms: dict[str, Histogram] = {}
    errors: list[ErrorReport] = []
    # The rest describe the present, and do not add up over a task's lives.
    gauges: dict[str, float] = {}
    pending: int = 0
    progress: tuple[float, float] | None = None
    blocked: bool = False
    failing: bool = False


class WorkerStatus(Struct):
    pid: int
    phase: Phase
    ready: bool
    done: bool
    """Every task has seen the end of its input, and has nothing left."""
    stopped: bool
    failure: Failure | None
    tasks: list[TaskStats]


class Death(Struct, frozen=True):
    port: int
    at: float
    cause: str


class Observation(Struct):
    """What supervisors see of one topology."""

    running: dict[int, WorkerStatus | None] = {}
    """By index in the assignment; None until the worker has spoken."""
    pids: dict[int, int] = {}
    version: int = 0
    """Of the assignment that those workers follow."""
    ended: list[TaskStats] = []
    """The totals of workers that no longer run, one for each task."""
    deaths: list[Death] = []
    quick_deaths: int = 0
    """The most times in a row that one of its workers has died soon after starting."""
    failure: Failure | None = None

    def stats(self) -> list[TaskStats]:
        live = (task for status in self.running.values() if status for task in status.tasks)
        return [*self.ended, *live]


def add_up(task: int, parts: Iterable[TaskStats]) -> TaskStats:
    """The totals, without the fields that describe the present."""
    total, parts = TaskStats(task), list(parts)
    errors: dict[str, ErrorReport] = {}
    for part in parts:
        for name in _SUMMED:
            setattr(total, name, getattr(total, name) + getattr(part, name))
        for name, value in part.counters.items():
            total.counters[name] = total.counters.get(name, 0) + value
        for report in part.errors:
            count = report.count + (errors[report.key].count if report.key in errors else 0)
            latest = max(report, errors.get(report.key, report), key=lambda each: each.last_at)
            errors[report.key] = ErrorReport(
                latest.component, latest.error, latest.traceback, latest.key, latest.last_at, count
            )
    total.errors = sorted(errors.values(), key=lambda each: each.last_at)[-MAX_ERRORS:]
    total.latency = Histogram.merged(part.latency for part in parts)
    for name in {name for part in parts for name in part.histograms}:
        each = (part.histograms[name] for part in parts if name in part.histograms)
        total.histograms[name] = Histogram.merged(each)
    return total


MAX_ERRORS = 10
_SUMMED = (
    "emitted",
    "transferred",
    "executed",
    "acked",
    "failed",
    "raised",
    "dead_letters",
    "busy_secs",
)
