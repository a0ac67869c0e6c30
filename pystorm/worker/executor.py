"""A thread that runs the tasks of one component in turn."""

import threading
from time import monotonic

from pystorm.cluster.records import Executor as TaskRange
from pystorm.worker.bell import Bell
from pystorm.worker.bolt_task import BoltTask
from pystorm.worker.host import Host, Stopping
from pystorm.worker.spout_task import SpoutTask
from pystorm.worker.task import Task

_LONGEST_WAIT_SECS = 1.0


class Executor:
    def __init__(self, host: Host, tasks: TaskRange) -> None:
        self._host = host
        self.bell = Bell()
        # Asking a lock whether this thread holds it is the quickest test of a thread's identity.
        self._identity = threading.RLock()
        on_own_thread = self._identity._is_owned  # type: ignore[attr-defined]
        first, last = tasks
        component = host.plan.owners[first]
        kind = SpoutTask if component.is_spout else BoltTask
        self.tasks = [kind(host, id, self.bell, on_own_thread) for id in range(first, last + 1)]
        self.ready = self.stopped = False
        self.stepping: Task | None = None
        self.steps = 0
        self.thread = threading.Thread(
            target=self._run, name=f"{component.id}:{first}", daemon=True
        )

    def _run(self) -> None:
        with self._identity:
            for task in self.tasks:
                self._start(task)
            self.ready = not self._host.stopping
            self._host.changed()
            self._serve()
            self.stepping = None
            for task in self.tasks:
                try:
                    task.stop()
                except BaseException as error:
                    task.give_up(error, "failed to stop")
        self.stopped = True
        self._host.changed()

    def _start(self, task: Task) -> None:
        while task.component is None and not self._host.stopping:
            try:
                task.start()
            except Stopping:
                return
            except BaseException as error:
                # What has started before is not a mistake in the code, and may well pass.
                proven = self._host.launch.resumed and not self._host.plan.finite
                if not (proven or task.is_outage(error)):
                    task.give_up(error, "failed to initialize")
                    return
                task.report(error)
                resume_at = monotonic() + task.streak.next_pause()
                while (left := resume_at - monotonic()) > 0 and not self._host.stopping:
                    self.bell.wait(left)

    def _serve(self) -> None:
        host, tasks, wait = self._host, self.tasks, self.bell.wait
        try:
            while not host.stopping:
                wake_at = float("inf")
                for task in tasks:
                    self.stepping = task
                    wake_at = min(wake_at, task.step(monotonic()))
                self.stepping = None
                self.steps += 1
                if (secs := wake_at - monotonic()) > 0:
                    wait(min(secs, _LONGEST_WAIT_SECS))
        except Stopping:
            pass
        except BaseException as error:
            task.give_up(error, "stopped")
