"""Logs what a user has to know of a local run, each thing once."""

import logging
import shlex

from pystorm.cluster.describe import describe_start, health, name_start
from pystorm.cluster.messages import Observation
from pystorm.cluster.records import TopologyRecord
from pystorm.state.dead_letters import DeadLetters
from pystorm.topology.guarantee import EXACTLY_ONCE, guarantee
from pystorm.topology.plan import Plan

logger = logging.getLogger("pystorm")

_MOST_ERRORS = 100
# If an error is about to end the run, it is better told once, as the reason.
_HOLD_BACK_SECS = 4.0


class Journal:
    def __init__(self, dead_letters: DeadLetters) -> None:
        self._dead_letters = dead_letters
        self._first_seen: dict[tuple[str, str], float] = {}
        self._told: set[tuple[str, str]] = set()
        self._last_death_at = 0.0
        self._started = ""
        self._well_at: float | None = None
        self._told_unwell = self._told_letters = False

    def follow(self, record: TopologyRecord, seen: Observation, now: float) -> None:
        if seen.checkpointing and self._started != record.id:
            self._started = record.id
            logger.info("%s", name_start(record.name, describe_start(seen.checkpointing)))
        for death in seen.deaths:
            if death.at > self._last_death_at:
                self._last_death_at = death.at
                logger.warning(
                    "A worker of %r died (%s). %s", record.name, death.cause, _recovery(record.plan)
                )
        self._tell_errors(record, seen, now, _HOLD_BACK_SECS if record.plan.finite else 0)
        self._tell_health(record, seen, now)
        # A finite run ends soon enough, and `close` counts them.
        quiet = self._told_letters or record.plan.finite
        if not quiet and any(task.dead_letters for task in seen.stats()):
            self._told_letters = True
            logger.warning("%r is making dead letters. %s", record.name, _how_to_see(record))

    def close(
        self, record: TopologyRecord, seen: Observation, left: int | None, now: float
    ) -> None:
        """`left` is the number of dead letters, if their store could tell."""
        self._tell_errors(record, seen, now, 0)
        if unfinished := sum(task.pending for task in seen.stats()):
            state = "in no checkpoint" if record.plan.checkpointed else "not yet acked"
            logger.warning("%r stopped with %d tuples %s.", record.name, unfinished, state)
        if left is None:
            logger.warning("The dead letters in %s cannot be counted.", self._dead_letters.url)
        elif left:
            logger.warning(
                "%r has %d dead letter%s in %s. %s",
                record.name,
                left,
                "s" * (left != 1),
                self._dead_letters.url,
                _how_to_see(record),
            )
        else:
            logger.info("%r left 0 dead letters.", record.name)

    def _tell_health(self, record: TopologyRecord, seen: Observation, now: float) -> None:
        word, cause = health(record, None, seen)
        if self._well_at is None or word not in ("failing", "stalled"):
            if self._told_unwell and word in ("ok", "backpressured") and not record.stage:
                logger.info("%r is no longer held up.", record.name)
            self._well_at, self._told_unwell = now, False
        elif not self._told_unwell and now - self._well_at >= _HOLD_BACK_SECS:
            self._told_unwell = True
            logger.warning("%r is %s: %s", record.name, word, cause.partition("\nTraceback")[0])

    def _tell_errors(
        self, record: TopologyRecord, seen: Observation, now: float, delay: float
    ) -> None:
        failure = record.failure or seen.failure
        for report in (report for task in seen.stats() for report in task.errors):
            key = report.component, report.key
            if key in self._told or len(self._told) >= _MOST_ERRORS:
                continue
            if failure and failure.traceback == report.traceback:
                self._told.add(key)
            elif now - self._first_seen.setdefault(key, now) >= delay:
                self._told.add(key)
                logger.error("In %r:\n%s%s", report.component, report.traceback, report.error)


def _how_to_see(record: TopologyRecord) -> str:
    return f"See: pystorm dead-letters list {shlex.quote(record.name)}"


def _recovery(plan: Plan) -> str:
    if not plan.checkpointed:
        return (
            "Its tasks start afresh, and tracked tuples that were in flight are replayed, so some "
            "may be processed twice."
        )
    promise, reason = guarantee(plan)
    if promise == EXACTLY_ONCE:
        return (
            "All tasks go back to the last checkpoint, so state and committed output count each "
            "tuple once."
        )
    return f"All tasks go back to the last checkpoint, but results may not be exact: {reason}"
