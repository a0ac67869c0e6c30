"""The fate of each input of a bolt task: acked, failed, or held past the end of its frame."""

import sys
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple
from weakref import WeakSet

from pystorm.engine.blocks import Lineage, Part
from pystorm.engine.retries import History
from pystorm.engine.roots import UNTRACKED, union
from pystorm.topology.errors import EmitError
from pystorm.topology.tuples import Origin, Root, Tuple, TupleId
from pystorm.worker.letterbox import Replay
from pystorm.worker.originals import Originals
from pystorm.worker.task import Task

OPEN, ACKED, FAILED = range(3)
"""A tuple's `_state`. Any greater value is the id under which it is held."""


class Delivery(Origin):
    """Tuples refer to this and it to none of them, so it dies with the last one that is kept."""

    __slots__ = ("held", "held_at", "history", "originals", "part", "place", "replay", "rows")

    def __init__(
        self,
        component: str,
        stream: str,
        task: int,
        timestamp: float,
        history: History | None = None,
        replay: Replay | None = None,
    ) -> None:
        Origin.__init__(self, component, stream, task, timestamp)
        self.held = 0
        self.held_at = 0.0
        self.history = history
        """Only for an untracked tuple that this task is trying again."""
        self.replay = replay
        self.part: Part | None = None
        self.rows = slice(0, 1)
        self.originals: Originals | None = None
        """None if the bolt gets only copies of the values, as a batch hook does."""
        self.place = 0
        """Of its part among the originals."""

    @property
    def among_others(self) -> bool:
        """Its tuples may be processed in one run with those of other deliveries."""
        return self.history is not None or (self.part is not None and self.part.order is not None)

    def load_roots(self) -> list[Root]:
        self.roots = self._column(Lineage.ROOT, UNTRACKED)
        return self.roots

    def load_times(self) -> list[float]:
        self.times = self._column(Lineage.TIME, self.timestamp)
        return self.times

    def time_of(self, index: int) -> float:
        if (part := self.part) and part.kind == Lineage.TIME:
            return part.roots()[self.rows.start + index]  # type: ignore[no-any-return]
        return self.timestamp

    def _column(self, kind: Lineage, otherwise: Any) -> list[Any]:
        if self.part is None:
            return [otherwise]
        if self.part.kind == kind:
            return self.part.roots()[self.rows]
        return [otherwise] * len(range(self.part.count)[self.rows])


class Failed(NamedTuple):
    tup: Tuple
    error: BaseException | None
    raised: bool
    hold: int
    """Keeps the root from being acked until the failure has been judged."""


class Acks:
    def __init__(self, task: Task) -> None:
        self._task = task
        self._cursor = task.cursor
        self._on_own_thread = task.on_own_thread
        self._holding = WeakSet[Delivery]()
        self._any_let_go = False
        self._let_go_at = 0.0
        self.automatic = True
        self.failures = deque[Failed]()
        self.in_a_row = 0
        """How many of the latest `failures` have had no success after them."""
        self.any_success = False

    def resolve_all(self, anchors: Iterable[Any]) -> list[Tuple]:
        if type(anchors) is not list and (
            isinstance(anchors, str | Tuple) or not isinstance(anchors, Iterable)
        ):
            raise EmitError(
                f"{self._task.me.id!r} must give anchors as a list of its input tuples."
            )
        return [each if type(each) is Tuple else self.resolve(each) for each in anchors]

    def root_of(self, anchors: Iterable[Any]) -> Root:
        """The caller holds the task's lock until it has added the row."""
        roots = []
        for tup in self.resolve_all(anchors):
            roots.append(root := tup._root)
            if root and tup._state <= ACKED and self._is_acked(tup):
                raise EmitError(
                    f"{self._task.me.id!r} anchored to a tuple that is already acked, so a failure "
                    "could not be replayed. Set auto_ack = False, and ack it after its last emit."
                )
        return roots[0] if len(roots) == 1 else union(roots)

    def ack(self, tup: Any) -> None:
        if tup is self._cursor.tup and not tup._state and self._on_own_thread():
            tup._state = ACKED
            self.in_a_row = 0
            return
        if type(tup) is not Tuple:
            tup = self.resolve(tup)
        task = self._task
        with task.lock:
            if (state := tup._state) > FAILED:
                task.tally.toggle_hold(tup._root, state)
                self._let_go(tup)
                self._succeeded(tup._origin, 1)
            elif state:
                return
            tup._state = ACKED
            self.in_a_row = 0
        if not self._on_own_thread():
            task.bell.ring()

    def ack_all(self, tuples: Iterable[Any]) -> None:
        """Those of the run at hand need only be marked, as `close` counts them."""
        quick = self._task.cursor.stage is None and self._on_own_thread()
        with self._task.lock:
            for tup in tuples:
                if quick and type(tup) is Tuple and not tup._state:
                    tup._state = ACKED
                    self.in_a_row = 0
                else:
                    self.ack(tup)

    def fail(self, tup: Any, error: BaseException | None = None) -> None:
        """Without an `error` this is the user's call, perhaps made while handling one."""
        tup = self.resolve(tup)
        if tup._origin.task < 0:
            return
        with self._task.lock:
            if error is None and self._is_acked(tup):
                raise EmitError(
                    f"{self._task.me.id!r} failed a tuple that is already acked. To decide after "
                    "process returns, set auto_ack = False."
                )
            if tup._state in (ACKED, FAILED):
                return
            hold = tup._state
            if hold:
                self._let_go(tup)
            else:
                hold = self.hold(tup._root)
            tup._state = FAILED
            raised = error is not None
            self.failures.append(Failed(tup, error if raised else sys.exception(), raised, hold))
            self.in_a_row += 1
        self._task.bell.ring()

    def reset_timeout(self, tup: Any) -> None:
        tup = self.resolve(tup)
        with self._task.lock:
            tup._origin.held_at = self._task.monotonic()
            self._task.tally.reset_timeout(tup._root)
        self._task.bell.ring()

    def hold(self, root: Root) -> int:
        hold = self._task.new_id() | 4
        self._task.tally.toggle_hold(root, hold)
        return hold

    def release(self, root: Root, hold: int) -> None:
        with self._task.lock:
            self._task.tally.toggle_hold(root, hold)

    def keep_open(self, tup: Tuple) -> None:
        """Hold a tuple that is undecided. The lock is held."""
        if not tup._state:
            tup._state = self.hold(tup._root)
            delivery: Any = tup._origin
            if not delivery.held:
                delivery.held_at = self._task.monotonic()
                self._holding.add(delivery)
            delivery.held += 1

    def close(self, tuples: Sequence[Tuple], undisturbed: bool) -> None:
        """`process` has had all these tuples of a frame. The lock is held.

        `undisturbed` says that it raised for none.
        """
        if self.automatic and undisturbed and not self.failures:
            acked = len(tuples)
        elif self.automatic:
            states = [tup._state for tup in tuples]
            acked = states.count(OPEN) + states.count(ACKED)
            if acked:
                self.in_a_row = next(n for n, state in enumerate(states[::-1]) if state <= ACKED)
        else:
            unacked = [tup for tup in tuples if tup._state != ACKED]
            for tup in unacked:
                self.keep_open(tup)
            acked = len(tuples) - len(unacked)
        first: Any = tuples[0]._origin
        if first.among_others:
            for tup in tuples:
                if tup._state <= ACKED:
                    self._succeeded(tup._origin, 1)
        elif acked:
            self._succeeded(first, acked)

    def close_batch(self, source: str, stream: str, count: int) -> None:
        """A call has had so many rows at once, and has returned."""
        self._task.stats.count("acked", source, stream, count)
        self.any_success, self.in_a_row = True, 0

    def awaited_until(self, patience_secs: float, now: float) -> float:
        """When to give up on the tuples that the bolt could still ack; 0 if there are none.

        A bolt that is still answering is working through a queue, and untracked tuples in that
        queue exist nowhere else. So each answer starts the wait afresh.
        """
        with self._task.lock:
            if self._any_let_go:
                self._any_let_go, self._let_go_at = False, now
            since = (max(each.held_at, self._let_go_at) + patience_secs for each in self._holding)
            return max(since, default=0.0)

    def count_held(self) -> int:
        with self._task.lock:
            return sum(each.held for each in self._holding)

    def _succeeded(self, delivery: Any, count: int) -> None:
        self._task.stats.count("acked", delivery.component, delivery.stream, count)
        self.any_success = True
        if delivery.replay:
            delivery.replay.one_done()

    def _let_go(self, tup: Tuple) -> None:
        delivery: Any = tup._origin
        delivery.held -= 1
        self._any_let_go = True
        if not delivery.held:
            self._holding.discard(delivery)

    def _is_acked(self, tup: Tuple) -> bool:
        past = self.automatic and tup._state == OPEN and tup is not self._cursor.tup
        return past or tup._state == ACKED

    def resolve(self, tup: Any) -> Any:
        if type(tup) is Tuple:
            return tup
        if type(tup) is TupleId:
            return tup.tup
        if type(getattr(tup, "id", None)) is TupleId:
            return tup.id.tup
        raise EmitError(
            f"{self._task.me.id!r} gave a {type(tup).__name__} where an input tuple, or its id "
            "as tup.id returned it, belongs."
        )
