"""A thread that runs the tasks of one component in turn."""

import threading
from math import inf

from pystorm.cluster.records import Executor as TaskRange
from pystorm.topology.errors import Halt
from pystorm.topology.hooks import has_async_hook
from pystorm.worker.host import Host, Stopping
from pystorm.worker.task import Task


class Executor:
    def __init__(self, host: Host, tasks: TaskRange, spout: type[Task], bolt: type[Task]) -> None:
        self._host = host
        first, last = tasks
        component = host.plan.owners[first]
        self.bell = host.clock.bell(
            has_async_hook(host.topology.declarations[component.id].template)
        )
        # Asking a lock whether this thread holds it is the quickest test of a thread's identity.
        self._identity = threading.RLock()
        on_own_thread = self._identity._is_owned  # type: ignore[attr-defined]
        kind = spout if component.is_spout else bolt
        generation = 0 if host.plan.checkpointed else host.launch.generation
        self.tasks = [
            kind(host, id, self.bell, on_own_thread, generation) for id in range(first, last + 1)
        ]
        """A new list for each generation."""
        self.ready = self.stopped = False
        self.stepping: Task | None = None
        self.steps = 0
        self._work: tuple[float, float | None] = 0.0, None
        """The time in the steps that are over, and when the present one began."""
        self.thread = host.clock.thread(f"{component.id}:{first}", self._run, self.bell)

    def worked_secs(self) -> float:
        secs, since = self._work
        return secs if since is None else secs + self._host.clock.monotonic() - since

    def _run(self) -> None:
        host = self._host
        with self._identity:
            while not host.stopping:
                tasks = self.tasks
                if all(self._start(task) for task in tasks):
                    self.ready = True
                    host.changed()
                    self._serve(tasks)
                self.stepping = None
                while tasks is self.tasks and not host.stopping:
                    self.bell.wait(inf)
                self._stop([task for task in tasks if task.stopping])
                if all(task.stopped for task in tasks):
                    self.bell.close()
            self._stop(self.tasks)
        self.stopped = True
        host.changed()

    def _start(self, task: Task) -> bool:
        host = self._host
        try:
            while not task.started and not task.stopping:
                try:
                    task.start()
                except Stopping:
                    raise
                except BaseException as error:
                    # What has started before is not a mistake in the code, and may well pass.
                    proven = (host.launch.resumed or self.ready) and not host.plan.finite
                    if isinstance(error, Halt) or not (proven or task.is_outage(error)):
                        task.give_up(error, "failed to initialize")
                        return False
                    task.report(error)
                    task.pause(task.streak.next_pause())
        except Stopping:
            return False
        return not task.stopping

    def _serve(self, tasks: list[Task]) -> None:
        host, wait, monotonic = self._host, self.bell.wait, self._host.clock.monotonic
        try:
            while not host.stopping and tasks is self.tasks:
                wake_at, worked, began = inf, self._work[0], monotonic()
                self._work = worked, began
                for task in tasks:
                    self.stepping = task
                    if task.signals:
                        task.hear_signal()
                    wake_at = min(wake_at, task.step(monotonic()))
                self.stepping = None
                self.steps += 1
                now = monotonic()
                self._work = worked + now - began, None
                if (secs := wake_at - now) > 0 or self.bell.has_loop:
                    wait(max(secs, 0))
        except Stopping:
            pass
        except BaseException as error:
            task.give_up(error, "stopped")
        self._work = self.worked_secs(), None

    def _stop(self, tasks: list[Task]) -> None:
        for task in tasks:
            if not task.stopped:
                task.stopped = True
                try:
                    task.stop()
                except Stopping:
                    pass
                except BaseException as error:
                    if task.retired:
                        task.report(error)
                    else:
                        task.give_up(error, "failed to stop")
