"""Starts workers as threads of this process, where a debugger and a test can see into them."""

import os
import threading
from collections.abc import Callable

from pystorm.cluster.messages import Launch
from pystorm.topology.builder import Topology
from pystorm.worker.host import Observer
from pystorm.worker.worker import Surroundings, run_worker


class WorkerThread(Surroundings):
    def __init__(
        self,
        launch: Launch,
        topology: Topology,
        on_exit: Callable[[], None],
        observer: Observer | None,
    ) -> None:
        self.pid = os.getpid()
        self.ending: str | None = None
        self._on_exit = on_exit
        self._topology = topology

        def run() -> None:
            try:
                run_worker(launch, self, observer)
            finally:
                self.ending = self.ending or "its thread ended"
                on_exit()

        threading.Thread(target=run, name=f"worker {launch.place.slot.port}", daemon=True).start()

    def load(self) -> Topology:
        return self._topology

    def kill(self) -> None:
        """A thread cannot be killed. It has its order to stop, and is no longer waited for."""
        if self.ending is None:
            self.ending = "it was stuck in a call, and was left behind"
            self._on_exit()
