"""What the UI, the REST API and /metrics are told. Times are epoch seconds, durations seconds."""

from enum import StrEnum
from typing import Any

from msgspec import Struct

from pystorm.cluster.messages import Death, ErrorReport, Stall
from pystorm.cluster.records import Event, LogLevel

WINDOWS = (600, 10_800, 86_400, None)
"""Storm's. None is the whole run."""


class State(StrEnum):
    """Of a task or a component, over the last ten seconds."""

    BUSY = "busy"
    IDLE = "idle"
    """It waits for input most of the time."""
    BACKPRESSURED = "backpressured"
    STALLED = "stalled"
    FAILING = "failing"
    UNKNOWN = "unknown"
    """Its worker does not run, or is not heard from."""


class Counts(Struct, frozen=True):
    """Exact, over a window."""

    emitted: int = 0
    transferred: int = 0
    executed: int = 0
    acked: int = 0
    failed: int = 0
    errors: int = 0
    dead_letters: int = 0
    latency: float | None = None
    """The mean: from emit to ack for a spout, and in `process` for a bolt."""


class Distribution(Struct, frozen=True):
    count: int = 0
    sum: float = 0.0
    """These two cover the whole run."""
    p50: float | None = None
    p95: float | None = None
    p99: float | None = None


class Load(Struct, frozen=True):
    """Over the last ten seconds."""

    state: State = State.UNKNOWN
    rate: float = 0.0
    """Tuples a second: emitted by a spout, executed by a bolt."""
    busy: float = 0.0
    backpressure: float = 0.0
    """Shares of the time, from 0 to 1. A component shows its highest task's."""


class ComponentView(Struct, frozen=True):
    id: str
    is_spout: bool
    executors: int
    tasks: int
    counts: Counts
    load: Load
    latency: Distribution
    """Its percentiles cover the last ten to twenty seconds."""
    capacity: float
    """Storm's: the share of the last ten minutes that its busiest executor spent in `process`."""
    skew: float | None
    """Its fastest task's rate over the mean, so 1 is even. None with one task, or at rest."""
    pending: int
    lag: float | None
    """Records that a spout has yet to read, if it keeps a gauge named `lag`."""
    progress: tuple[float, float] | None
    watermark: float | None
    last_error: ErrorReport | None
    counters: dict[str, float]
    gauges: dict[str, float]
    histograms: dict[str, Distribution]
    """These three are the user's own metrics."""
    old: bool
    """Some of its figures are from a worker that is no longer heard from."""


class EdgeView(Struct, frozen=True):
    source: str
    target: str
    stream: str
    grouping: str
    """In lower case, such as `shuffle` or `fields`."""
    fields: tuple[str, ...]
    rate: float
    counts: Counts
    """What the target has executed, acked and failed of it."""


class TaskView(Struct, frozen=True):
    id: int
    executor: tuple[int, int]
    """Its first and last task."""
    supervisor: str
    host: str
    port: int
    """Empty, and 0, while it has no worker."""
    uptime_secs: float
    counts: Counts
    load: Load
    capacity: float
    pending: int
    watermark: float | None
    stalled: str | None
    old: bool


class WorkerView(Struct, frozen=True):
    topology: str
    topology_id: str
    supervisor: str
    host: str
    port: int
    pid: int | None
    ready: bool
    uptime_secs: float
    executors: int
    tasks: dict[str, list[int]]
    """By component."""
    cpu_secs: float
    memory_bytes: int
    """These two are of its process, which local threads share. The memory is its peak."""
    log_host: str
    log_file: str
    silent_secs: float | None
    """How long ago it last reported, if that is too long: its figures are then old."""


class TopologySummary(Struct, frozen=True):
    name: str
    id: str
    status: str
    health: str
    """ok, backpressured, failing, stalled, crash-looping, halted; or unknown, if none reports."""
    cause: str
    """Of the health, in words. It may have several lines, and a traceback."""
    uptime_secs: int
    workers: int
    executors: int
    tasks: int
    rate: float
    """Tuples a second from its spouts."""
    lag: float | None
    old: bool
    last_error: ErrorReport | None
    recent_letters: int
    """Dead letters of the last ten minutes."""


class Checkpoint(Struct, frozen=True):
    number: int
    at: float
    age_secs: float
    size: int
    positions: dict[str, str]
    secs: float | None = None
    written: int = 0


class Bottleneck(Struct, frozen=True):
    component: str
    words: str
    """What holds the topology back, and what to do about it."""


class TopologyView(Struct, frozen=True):
    summary: TopologySummary
    components: list[ComponentView]
    """In the order in which tuples flow."""
    edges: list[EdgeView]
    outputs: dict[str, dict[str, Counts]]
    """By component and stream."""
    workers: list[WorkerView]
    bottleneck: Bottleneck | None
    totals: dict[int, Counts]
    """By window, with 0 for the whole run. Acks, failures and latency are the spouts'."""
    guarantee: str
    guarantee_reason: str
    checkpointed: bool
    checkpoint: Checkpoint | None
    rollbacks: int
    timeout_secs: float
    errors: list[ErrorReport]
    """Newest first, as are the deaths and events."""
    stalls: list[Stall]
    deaths: list[Death]
    events: list[Event]
    log_levels: dict[str, LogLevel]
    config: dict[str, Any]


class ComponentDetail(Struct, frozen=True):
    topology: TopologySummary
    component: ComponentView
    tasks: list[TaskView]
    inputs: list[EdgeView]
    outputs: dict[str, Counts]
    """By stream."""
    fields: dict[str, tuple[str, ...]]
    totals: dict[int, Counts]
    """By window, with 0 for the whole run."""
    errors: list[ErrorReport]
    """Newest first."""


class Figures(Struct, frozen=True):
    """A topology's whole run, as of the latest sample."""

    summary: TopologySummary
    components: list[ComponentView]
    checkpoint: Checkpoint | None
    rollbacks: int
    deaths: int


class Point(Struct, frozen=True, array_like=True, gc=False):
    """Ten seconds of a component, or of a topology: its spouts together."""

    at: float
    rate: float
    failed: float
    """A second."""
    p50: float | None
    p95: float | None
    p99: float | None
    lag: float | None


class NimbusView(Struct, frozen=True):
    host: str
    port: int
    leader: bool
    version: str
    uptime_secs: int
    log_host: str


class SupervisorView(Struct, frozen=True):
    id: str
    """It is also its `log_host`."""
    host: str
    version: str
    python: str
    uptime_secs: int
    slots: int
    memory_mb: float | None
    cpu_percent: float | None
    workers: list[WorkerView]


class ClusterView(Struct, frozen=True):
    version: str
    nimbuses: list[NimbusView]
    supervisors: list[SupervisorView]
    topologies: list[TopologySummary]

    @property
    def slots(self) -> int:
        return sum(each.slots for each in self.supervisors)

    @property
    def slots_used(self) -> int:
        return sum(len(each.workers) for each in self.supervisors)


class Letter(Struct, frozen=True):
    at: float
    component: str
    source: str
    stream: str | None
    """None for a record that never was a tuple, and so cannot be replayed."""
    values: str
    error: str
    traceback: str
    attempts: int
    replay_requested: bool


class Letters(Struct, frozen=True):
    total: int
    letters: list[Letter]
    problems: list[str]
    """Of hosts that did not answer, whose letters are left out."""


class LogFile(Struct, frozen=True):
    name: str
    """Its path inside the log folder."""
    size: int
    modified_at: float


class HostLogs(Struct, frozen=True):
    id: str
    """What the methods for logs take as `host`."""
    host: str
    files: list[LogFile]
    problem: str | None = None


class LogPage(Struct, frozen=True):
    text: str
    start: int
    end: int
    size: int
    """These three are in bytes."""


class LogMatch(Struct, frozen=True):
    offset: int
    """Of the match, in bytes."""
    before: str
    match: str
    after: str
    """`before` and `after` are the rest of its line."""


class LogSearch(Struct, frozen=True):
    matches: list[LogMatch]
    next: int | None
    """Where to go on from, unless the end was reached."""


class SampledTuple(Struct, frozen=True):
    at: float
    component: str
    task: int
    stream: str
    values: dict[str, str]
    """Each field's `repr`, shortened."""


class Hotspot(Struct, frozen=True):
    function: str
    file: str
    line: int
    own: float
    total: float
    """Shares of the samples: at the top of the stack, and anywhere in it."""


class Profile(Struct, frozen=True):
    secs: float
    samples: int
    waiting: float
    """The share of the samples in which the task had nothing to do."""
    hotspots: list[Hotspot]
    """The heaviest first."""
