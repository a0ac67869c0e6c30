"""Decides what to do with each worker slot. The caller does it, and says what happened."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

_STEADY_AFTER_SECS = 10.0
_FIRST_BACKOFF_SECS = 0.05
_LONGEST_BACKOFF_SECS = 30.0


class Job(NamedTuple):
    topology_id: str
    place_id: int


class Start(NamedTuple):
    port: int
    job: Job
    again: bool


class Stop(NamedTuple):
    port: int


class Kill(NamedTuple):
    port: int


@dataclass
class _Slot:
    job: Job
    started_at: float | None = None
    """None while no worker runs."""
    starts: int = 0
    quick_deaths: int = 0
    start_at: float = 0.0
    kill_at: float | None = None


class Slots:
    def __init__(self) -> None:
        self._slots: dict[int, _Slot] = {}

    def steps(
        self,
        wanted: Mapping[int, Job],
        grace_secs: Mapping[int, float],
        now: float,
        unprepared: Collection[str] = (),
    ) -> Iterator[Start | Stop | Kill]:
        """`grace_secs` is how long each running worker would get to stop by itself."""
        for port in sorted(wanted.keys() | self._slots.keys()):
            slot, job = self._slots.get(port), wanted.get(port)
            if slot and slot.started_at is not None:
                # Its successor starts on a later pass, once it has gone.
                if slot.kill_at is None and slot.job != job:
                    slot.kill_at = now + grace_secs[port]
                    yield Stop(port)
                elif slot.kill_at is not None and now >= slot.kill_at:
                    yield Kill(port)
            elif job is None:
                del self._slots[port]
            else:
                if slot is None or slot.job != job:
                    slot = self._slots[port] = _Slot(job)
                if now >= slot.start_at and job.topology_id not in unprepared:
                    slot.started_at = now
                    slot.starts += 1
                    yield Start(port, job, again=slot.starts > 1)

    def adopt(self, port: int, job: Job, now: float) -> None:
        self._slots[port] = _Slot(job, started_at=now, starts=1)

    def exited(self, port: int, now: float) -> bool:
        """Returns whether the worker had been told to stop."""
        slot = self._slots[port]
        expected, slot.kill_at = slot.kill_at is not None, None
        slot.quick_deaths = self._recent_deaths(slot, now) + (not expected)
        slot.started_at = None
        # One death is restarted at once: the topology is waiting.
        backoff = _FIRST_BACKOFF_SECS * 2 ** min(slot.quick_deaths - 1, 20)
        slot.start_at = now + (min(backoff, _LONGEST_BACKOFF_SECS) if slot.quick_deaths > 1 else 0)
        return expected

    def quick_deaths(self, topology_id: str, now: float) -> int:
        own = (slot for slot in self._slots.values() if slot.job.topology_id == topology_id)
        return max((self._recent_deaths(slot, now) for slot in own), default=0)

    @staticmethod
    def _recent_deaths(slot: _Slot, now: float) -> int:
        steady = slot.started_at is not None and now - slot.started_at >= _STEADY_AFTER_SECS
        return 0 if steady else slot.quick_deaths
