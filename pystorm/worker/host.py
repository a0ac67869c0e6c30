"""What the tasks of one worker have in common."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

from pystorm.cluster.messages import Launch, Phase
from pystorm.cluster.records import Failure
from pystorm.engine.checkpoints import Commit
from pystorm.engine.frames import Mail
from pystorm.state.checkpoints import Checkpoints
from pystorm.state.dead_letters import DeadLetters
from pystorm.storage.store import Store
from pystorm.topology.builder import Topology
from pystorm.topology.context import SharedObjects
from pystorm.topology.secret import redact
from pystorm.topology.settings import read_settings
from pystorm.worker.clock import Clock
from pystorm.worker.desk import Desk

FLUSH_SECS_WHEN_BEHIND = 0.02


class Observer(Protocol):
    """Sees a topology from inside, for a test. Its methods are called on the tasks' threads."""

    stops_at_error: bool

    def emitted(self, component: str, stream: str, rows: Iterable[Any]) -> None: ...

    def decided(self, spout: str, tup_ids: Iterable[Any], acked: bool) -> None: ...

    def raised(self, component: str, error: BaseException) -> None: ...


class Stopping(BaseException):
    """Unwinds user code that is waiting in `emit` when its task has to stop."""


class Host:
    post: Callable[[Sequence[Mail]], None]

    def __init__(
        self,
        launch: Launch,
        topology: Topology,
        changed: Callable[[], None],
        observer: Observer | None = None,
        clock: Clock | None = None,
        state: Store | None = None,
    ) -> None:
        self.clock = clock or Clock()
        self.launch = launch
        self.plan = launch.plan
        self.topology = topology
        self.observer = observer
        self.changed = changed
        """Call when the supervisor should hear of something before the next regular status."""
        self.executors = launch.place.executors
        self.nearby = {task for first, last in self.executors for task in range(first, last + 1)}
        self.shared = SharedObjects()
        self.desk = Desk(launch)
        self.settings = read_settings(topology.config)
        self.state = state or self.settings.state_store
        self.dead_letters = DeadLetters(self.state, launch.name)
        self.savepoint = launch.orders.savepoint
        self.phase = launch.orders.phase
        self.version = launch.orders.assignment.version if launch.orders.assignment else 0
        """Of the latest assignment that this worker knows."""
        self.all_ready = False
        self.flush_secs = self.settings.flush_ms / 1000
        """How long rows wait for more to join them while their task is busy."""
        self.behind_at = float("-inf")
        """When a bolt last had more input than it could clear in one step."""
        self.readdressing: set[str] = set()
        """Components whose dead letters are still being dealt to a new number of tasks."""
        self.failure: Failure | None = None
        self.spoiled: str | None = None
        self._commit: Commit | None = None

    @property
    def stopping(self) -> bool:
        return self.phase in (Phase.STOP, Phase.EXIT) or self.failure is not None

    def commit_of(self, store: Checkpoints, generation: int) -> Commit:
        """What a generation starts from. It is read once for all tasks."""
        if (commit := self._commit) is None or commit.number != generation:
            commit = self._commit = store.read_commit(generation)
        return commit

    def fail(self, message: str, traceback: str = "") -> None:
        """End the whole topology."""
        if self.failure is None:
            self.failure = Failure(redact(message), traceback, self.version, not self.all_ready)
            self.changed()

    def spoil(self, reason: str, fix: str = "Run the topology again.") -> None:
        """Results at the end of input would now be partial, so there must be no such end."""
        self.spoiled = f"{reason}, so the results would be incomplete. {fix}"
        if self.plan.finite:
            self.fail(self.spoiled)
