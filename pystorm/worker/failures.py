"""Decides what becomes of the tuples that a bolt task has failed."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from msgspec import Raw

from pystorm.engine.frames import Cause
from pystorm.engine.keyhash import task_index_of
from pystorm.engine.retries import History, RetryQueue
from pystorm.engine.roots import is_retry, members
from pystorm.engine.values import pack
from pystorm.state.dead_letters import DeadLetter, FileName
from pystorm.topology.components import SET_ASIDE_STREAM
from pystorm.topology.errors import EmitError
from pystorm.topology.groupings import GroupingKind
from pystorm.topology.retry import Reject, Retry
from pystorm.topology.tuples import Tuple, values_class
from pystorm.worker.acking import Acks, Delivery, Failed
from pystorm.worker.errors import Described, describe, shorten
from pystorm.worker.letterbox import Replay, make_letter
from pystorm.worker.originals import Originals, restore
from pystorm.worker.outcomes import retry_halt_or_keep
from pystorm.worker.task import Task

_BY_HAND = Described("The bolt called fail().", "", "")


class Failures:
    """Tracked tuples go back to their spout. Untracked ones have none, and are retried here."""

    def __init__(self, task: Task, acks: Acks) -> None:
        self._task = task
        self._acks = acks
        self.policy = Retry()
        self.retries = RetryQueue[Tuple]()
        self.exhausted: set[int] = set()
        """The `id` of each error, yet to be judged, that ended a tuple's last attempt."""

    def judge(self, now: float) -> bool:
        """Returns whether the task should pause. The lock is held."""
        acks, streak = self._acks, self._task.streak
        if acks.any_success:
            acks.any_success = False
            if streak.length:
                streak.succeeded()
        if not acks.failures:
            return False
        failures = [acks.failures.popleft() for _ in range(len(acks.failures))]
        for failure in failures:
            restore(failure.tup)
        was_failing = streak.failing
        run_starts = len(failures) - min(acks.in_a_row, len(failures))
        shown = [shorten(repr(tuple(failure.tup.values))) for failure in failures]
        for failure, values in zip(failures[run_starts:], shown[run_starts:], strict=True):
            self._count(failure, values, now)
        if streak.hopeless and self._task.host.plan.finite:
            streak.blame_tuples(self._task.stats.acked)
        for index, (failure, values) in enumerate(zip(failures, shown, strict=True)):
            self._settle(failure, values, streak.failing and index >= run_starts, now)
        if streak.failing and not was_failing and not self._task.stats.raised:
            # With no exception to report, the topology would stand still and say nothing.
            self._task.logger.warning(
                "%r has called fail() %d times in a row, which counts as an outage: those tuples "
                "are retried until one succeeds. For a bad tuple, raise Reject(reason) instead.",
                self._task.me.id,
                streak.length,
            )
        if streak.hopeless and self._task.host.plan.finite:
            error = failures[-1].error
            self._task.give_up(Exception() if error is None else error, "keeps raising")
        elif self._task.host.plan.finite and streak.unexplained_for(
            self._task.settings.timeout_secs
        ):
            self._task.host.fail(
                f"Bolt {self._task.me.id!r} has failed every tuple for a whole message timeout. "
                "For a bad tuple, raise Reject(reason) instead of calling fail()."
            )
        return streak.failing

    def keep(self, tup: Tuple, cause: Cause, attempts: int, hold: int = 0) -> None:
        """Write the tuple to dead letters, and only then let its root go."""
        delivery: Any = tup._origin
        at = tup.timestamp if tup.component in self._task.host.plan.timed else None
        letter = make_letter(
            captured(tup.values), tup.component, tup.stream, cause, attempts, event_time=at
        )
        then = partial(self._kept, tup._root, hold, delivery.replay)
        self._task.letters.add(self._task.owner, letter, then)

    def keep_waiting(self) -> None:
        """The task is stopping, and no one else has the tuples that await a retry."""
        cause = Cause(self._task.me.id, "The topology stopped before this tuple's next attempt.")
        for tup in self.retries.due(float("inf")):
            delivery: Any = tup._origin
            self.keep(tup, cause, delivery.history.spent)

    def replay(self, name: FileName, now: float) -> None:
        task = self._task
        found = task.read_replay(name)
        if found and name.task_count != task.me.task_count:
            self._readdress(name, [(letter, values) for letter, values, _ in found])
            return
        for letter, values, replay in found:
            at = letter.time if letter.event_time is None else letter.event_time
            self.take_up(letter.source, letter.stream or "", values, at, History(), now, replay)

    def take_up(
        self,
        source: str,
        stream: str,
        values: list[Any],
        timestamp: float,
        history: History,
        now: float,
        replay: Replay | None = None,
    ) -> None:
        """Queue a tuple that was stored."""
        sender = self._task.host.plan.components[source]
        delivery = Delivery(source, stream, sender.first_task, timestamp, history, replay)
        named = tuple if stream == SET_ASIDE_STREAM else values_class(sender.streams[stream].fields)
        self._retry(named(values), delivery, now)

    def _readdress(self, name: FileName, letters: list[tuple[DeadLetter, list[Any]]]) -> None:
        """The bolt had another number of tasks when these were written, so keys have moved."""
        shares: dict[int, list[DeadLetter]] = {}
        for letter, values in letters:
            owner = self.owner(letter.source, letter.stream, values, self._task.index)
            shares.setdefault(owner, []).append(letter)
        store = self._task.host.dead_letters
        for index, share in shares.items():
            store.write(self._task.owner._replace(task_index=index), share, replay=True)
        store.replayed(name)

    def owner(self, source: str, stream: str | None, values: list[Any], otherwise: int) -> int:
        """The index of the task that a stored tuple's key belongs to."""
        task = self._task
        for edge in task.me.inputs:
            wanted = edge.source == source and edge.stream == stream
            if wanted and edge.grouping is GroupingKind.FIELDS:
                fields = task.host.plan.components[edge.source].streams[edge.stream].fields
                key = [values[fields.index(field)] for field in edge.fields]
                return task_index_of(key, task.me.task_count)
        return otherwise

    def _count(self, failure: Failed, values: str, now: float) -> None:
        tup, error = failure.tup, failure.error
        if isinstance(error, Reject):
            self._task.streak.succeeded()
            return
        delivery: Any = tup._origin
        again = delivery.history is not None or any(map(is_retry, members(tup._root)))
        outage = self.policy.is_outage(error)
        if outage or not self._task.is_request(tup.component):
            raised = error is not None
            self._task.streak.failed(now, values, is_retry=again, outage=outage, raised=raised)

    def _settle(self, failure: Failed, values: str, blameless: bool, now: float) -> None:
        task, policy, (tup, error, raised, hold) = self._task, self.policy, failure
        task.stats.count("failed", tup.component, tup.stream, 1)
        delivery: Any = tup._origin
        history = delivery.history or History()
        if id(error) in self.exhausted and not isinstance(error, Reject):
            history = history._replace(spent=max(policy.attempts - 1, 0))
        if isinstance(error, Reject):
            described = describe(error)
            cause = Cause(task.me.id, shorten(str(error)) or "Rejected.", described.traceback)
            task.host.desk.fail_carried(tup.values, cause)
            self.keep(tup, cause, history.spent + 1, hold)
            return
        described = _BY_HAND if error is None else (task.report if raised else describe)(error)
        cause = Cause(
            task.me.id,
            described.error,
            described.traceback,
            values,
            attempts=None if blameless or policy.is_outage(error) else policy.attempts,
            # Seconds of waiting have not helped such tuples.
            backoff_secs=0 if task.streak.blames_tuples else policy.backoff_secs,
            halt=policy.exhausted == "halt",
            among=len(tup._root) if isinstance(tup._root, frozenset) else 1,
        )
        told = task.host.desk.fail_carried(tup.values, cause)
        if tup._root:
            task.tally.fail(tup._root, cause)
        elif not (told and task.is_request(tup.component)):
            retry, keep = partial(self._queue, tup), partial(self.keep, tup, cause)
            retry_halt_or_keep(task, history, cause, now, retry, keep)

    def _queue(self, tup: Tuple, history: History, at: float) -> None:
        delivery: Any = tup._origin
        again = Delivery(
            tup.component, tup.stream, tup.task, tup.timestamp, history, delivery.replay
        )
        self._retry(tup.values, again, at)

    def _retry(self, values: Sequence[Any], delivery: Delivery, at: float) -> None:
        delivery.originals = Originals.of_row(values)
        self.retries.add(Tuple(values, 0, delivery), at)

    def _kept(self, root: Any, hold: int, replay: Any) -> None:
        self._acks.release(root, hold)
        if replay:
            replay.one_done()


def captured(values: Sequence[Any]) -> list[Raw]:
    row = []
    for value in values:
        try:
            row.append(Raw(pack(value)))
        except EmitError:
            # It came in an Arrow batch, and has no form that a tuple can hold.
            row.append(Raw(pack(repr(value))))
    return row
