"""What the tasks of one worker have in common."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

from pystorm.cluster.messages import Launch, Phase
from pystorm.cluster.records import Failure
from pystorm.engine.frames import Mail
from pystorm.state.dead_letters import DeadLetters
from pystorm.topology.builder import Topology
from pystorm.topology.context import SharedObjects
from pystorm.topology.secret import redact
from pystorm.topology.settings import read_settings

FLUSH_SECS = 0.004
FLUSH_SECS_WHEN_BEHIND = 0.02


class Observer(Protocol):
    """Sees a topology from inside, for a test. Its methods are called on the tasks' threads."""

    stops_at_error: bool

    def emitted(self, component: str, stream: str, rows: Iterable[Any]) -> None: ...

    def decided(self, spout: str, tup_ids: Iterable[Any], acked: bool) -> None: ...

    def raised(self, component: str, error: BaseException) -> None: ...


class Stopping(BaseException):
    """Unwinds user code that is waiting in `emit` when the worker has to stop."""


class Host:
    post: Callable[[Sequence[Mail]], None]

    def __init__(
        self,
        launch: Launch,
        topology: Topology,
        changed: Callable[[], None],
        observer: Observer | None = None,
    ) -> None:
        self.launch = launch
        self.plan = launch.plan
        self.topology = topology
        self.observer = observer
        self.changed = changed
        """Call when the supervisor should hear of something before the next regular status."""
        self.executors = launch.place.executors
        self.nearby = {task for first, last in self.executors for task in range(first, last + 1)}
        self.shared = SharedObjects()
        self.dead_letters = DeadLetters(read_settings(topology.config).state_folder, launch.name)
        self.phase = launch.orders.phase
        self.version = launch.orders.assignment.version if launch.orders.assignment else 0
        """Of the latest assignment that this worker knows."""
        self.all_ready = False
        self.flush_secs = FLUSH_SECS
        """How long rows wait for more to join them while their task is busy."""
        self.behind_at = float("-inf")
        """When a bolt last had more input than it could clear in one step."""
        self.readdressing: set[str] = set()
        """Components whose dead letters are still being dealt to a new number of tasks."""
        self.failure: Failure | None = None
        self.spoiled: str | None = None

    @property
    def stopping(self) -> bool:
        return self.phase in (Phase.STOP, Phase.EXIT) or self.failure is not None

    def fail(self, message: str, traceback: str = "") -> None:
        """End the whole topology."""
        if self.failure is None:
            self.failure = Failure(redact(message), traceback, self.version, not self.all_ready)
            self.changed()

    def spoil(self, reason: str) -> None:
        """Results at the end of input would now be partial, so there must be no such end."""
        self.spoiled = f"{reason}, so the results would be incomplete. Run the topology again."
        if self.plan.finite:
            self.fail(self.spoiled)
