"""Writes one task's files in the background, in order."""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

from pystorm.state.checkpoints import seal
from pystorm.storage.store import Store
from pystorm.worker.host import Stopping
from pystorm.worker.patience import patiently
from pystorm.worker.task import Task

_MOST_QUEUED_BYTES = 32 << 20
_POLL_SECS = 0.005


class Writer:
    def __init__(self, task: Task) -> None:
        self._task = task
        self._bell = task.host.clock.bell()
        self._jobs = deque[tuple[Callable[[], Any], int]]()
        self._thread: Any = None

    def write_sealed(self, folder: Store, name: str, content: Any, size: int) -> None:
        self._add(lambda: folder.write(name, seal(content)), size)

    def write(self, folder: Store, name: str, data: bytes) -> None:
        self._add(partial(folder.write, name, data), len(data))

    def then(self, action: Callable[[], Any]) -> None:
        """Once all that came before is durable."""
        if self._jobs:
            self._add(action, 0)
        else:
            action()

    def close(self) -> None:
        self._bell.ring()

    def _add(self, action: Callable[[], Any], size: int) -> None:
        task = self._task
        while size and sum(queued for _, queued in self._jobs.copy()) > _MOST_QUEUED_BYTES:
            task.pause(_POLL_SECS)
        self._jobs.append((action, size))
        if self._thread is None:
            self._thread = task.host.clock.thread(f"{task.me.id} writer", self._run, self._bell)
            self._thread.start()
        self._bell.ring()

    def _run(self) -> None:
        task, jobs = self._task, self._jobs
        try:
            while not task.stopping:
                if jobs:
                    complain = partial(task.stalls.__setitem__, "store")
                    patiently(task.host, jobs[0][0], complain, self._pause)
                    jobs.popleft()
                else:
                    self._bell.wait(float("inf"))
        except Stopping:
            pass
        except Exception as error:
            task.give_up(error, "could not be saved")

    def _pause(self, secs: float) -> None:
        self._bell.wait(secs)
        if self._task.stopping:
            raise Stopping
