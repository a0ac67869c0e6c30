"""Tells of a failure that is being retried: when it begins, now and then, and when it ends."""

import time

from pystorm.flume.outlet import Refused
from pystorm.topology.components import Component
from pystorm.topology.errors import PystormError

_REMIND_SECS = 60.0


class Trouble:
    def __init__(self, component: Component, who: str, consequence: str) -> None:
        self._component, self._who, self._consequence = component, who, consequence
        self._told_at: float | None = None

    def met(self, error: Exception) -> None:
        now = time.monotonic()
        if self._told_at is None or now - self._told_at >= _REMIND_SECS:
            self._told_at = now
            cause = (str(error) or type(error).__name__).rstrip(".")
            message = f"{self._who} is failing: {cause}. {self._consequence}"
            self._component.logger.warning("%s", message)
            self._component.report_stall(message)
            if not isinstance(error, OSError | PystormError | Refused):
                self._component.raise_exception(error)

    def over(self) -> None:
        if self._told_at is not None:
            self._told_at = None
            self._component.logger.info("%s works again.", self._who)
            self._component.report_stall(None)
