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


class Watchdog:
    def __init__(self, stack_file: Callable[[Launch], Path]) -> None:
        self._stack_file = stack_file
        self._silent: dict[bytes, Idleness] = {}
        self._asked: set[bytes] = set()

    def check(self, workers: Iterable[Worker], now: float) -> None:
        workers = [each for each in workers if each.handle.ending is None and not each.condemned]
        silent = [each for each in workers if now - each.heard_at > _MISSED_STATUS_SECS]
        identities = {each.launch.identity for each in silent}
        self._silent = {key: each for key, each in self._silent.items() if key in identities}
        self._asked &= identities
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
        cpu_secs = sum(psutil.Process(worker.handle.pid).cpu_times()[:2])
        idleness = self._silent.setdefault(key, Idleness(worker.heard_at, cpu_secs))
        if not (verdict := idleness.judge(now, cpu_secs, limit)):
            return
        stack_file = self._stack_file(launch)
        # Before its first status it may have no handler for the signal, which would kill it.
        if worker.status and key not in self._asked:
            self._asked.add(key)
            stack_file.write_bytes(b"")
            os.kill(worker.handle.pid, STACK_SIGNAL)
        names = sorted({launch.plan.owners[first].id for first, _ in launch.place.executors})
        stack = stack_file.read_text(errors="replace")[:10_000] if key in self._asked else ""
        worker.silence = Stall(
            ", ".join(map(repr, names)), 0, now - worker.heard_at, stack, *verdict
        )
