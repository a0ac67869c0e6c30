"""Wakes one thread."""

import threading


class Bell:
    """A ring is remembered until it is heard. Built on a bare lock: an `Event` costs ten times as
    much, and this is paid for every batch."""

    def __init__(self) -> None:
        self._silent = threading.Lock()

    def ring(self) -> None:
        if self._silent.locked():
            try:  # noqa: SIM105
                self._silent.release()
            except RuntimeError:
                pass  # Another thread rang first.

    def wait(self, secs: float) -> None:
        self._silent.acquire(True, secs)
