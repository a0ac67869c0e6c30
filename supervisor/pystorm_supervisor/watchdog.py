"""Judges workers from outside, where it makes no difference who holds their interpreter lock."""

import logging
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import psutil

from pystorm.cluster.describe import name_stall
from pystorm.cluster.messages import Launch, Stall
from pystorm.worker.logs import STACK_SIGNAL
from pystorm.worker.stalls import Idleness
from pystorm_supervisor.supervisor import Worker

logger = logging.getLogger("pystorm")

_START_SECS = 120.0
_MISSED_STATUS_SECS = 1.0
_BUSY_SHARE = 0.1


class _Silence:
    """Threads that wait for the interpreter lock poll it, and together that looks like work. So
    what counts is the CPU time of the busiest thread."""

    def __init__(self, pid: int, since: float) -> None:
        self._process = psutil.Process(pid)
        self._first = self._threads()
        self._idleness = Idleness(since, 0.0, _BUSY_SHARE)
        self.asked = False

    def judge(self, now: float, limit_secs: float) -> tuple[bool, bool] | None:
        used = (secs - self._first.get(id, 0) for id, secs in self._threads().items())
        return self._idleness.judge(now, max(used), limit_secs)

    def _threads(self) -> dict[int, float]:
        try:
            return {each.id: each.user_time + each.system_time for each in self._process.threads()}
        except psutil.AccessDenied:
            return {0: sum(self._process.cpu_times()[:2])}  # macOS shows threads only to root.


class Watchdog:
    def __init__(self, stack_file: Callable[[Launch], Path]) -> None:
        self._stack_file = stack_file
        self._silent: dict[bytes, _Silence] = {}

    def check(self, workers: Iterable[Worker], now: float) -> None:
        workers = [each for each in workers if each.handle.ending is None and not each.condemned]
        silent = [each for each in workers if now - each.heard_at > _MISSED_STATUS_SECS]
        identities = {each.launch.identity for each in silent}
        self._silent = {key: each for key, each in self._silent.items() if key in identities}
        for worker in silent:
            with suppress(psutil.Error, OSError):
                self._judge(worker, now)
        for worker in workers:
            if stall := next((each for each in worker.stalls if each.hopeless), None):
                logger.warning(
                    "Replacing a worker of %r. %s", worker.launch.name, name_stall(stall)
                )
                worker.condemned = stall
                worker.handle.kill()

    def _judge(self, worker: Worker, now: float) -> None:
        key, launch = worker.launch.identity, worker.launch
        limit = worker.status.replace_after_secs if worker.status else _START_SECS
        if key not in self._silent:
            self._silent[key] = _Silence(worker.handle.pid, worker.heard_at)
        silence = self._silent[key]
        if not (verdict := silence.judge(now, limit)):
            return
        stack_file = self._stack_file(launch)
        # Before its first status it may have no handler for the signal, which would kill it.
        if worker.status and not silence.asked:
            silence.asked = True
            stack_file.write_bytes(b"")
            os.kill(worker.handle.pid, STACK_SIGNAL)
        names = sorted({launch.plan.owners[first].id for first, _ in launch.place.executors})
        stack = stack_file.read_text(errors="replace")[:10_000] if silence.asked else ""
        worker.silence = Stall(
            ", ".join(map(repr, names)), 0, now - worker.heard_at, stack, *verdict
        )
