"""Waits out trouble with the state store. Nothing is lost while it lasts, as nothing is settled."""

from collections.abc import Callable
from typing import TypeVar

from pystorm.topology.retry import Retry
from pystorm.worker.errors import shorten
from pystorm.worker.host import Host

T = TypeVar("T")

_FIRST_PAUSE_SECS, _LONGEST_PAUSE_SECS = 0.05, 2.0
_HOPELESS_AFTER_SECS = 3.0


def patiently(
    host: Host,
    action: Callable[[], T],
    complain: Callable[[str | None], None],
    pause: Callable[[float], None],
    what: str = "Checkpoints",
) -> T:
    """`pause` raises when there is no more point in trying."""
    began, secs = host.clock.monotonic(), _FIRST_PAUSE_SECS
    while True:
        try:
            result = action()
        except OSError as error:
            problem = shorten(f"{what} cannot be kept in {host.state.url}: {error}.")
            complain(problem)
            # An endless topology waits for a full disk to be cleared. A job must end.
            lasting = host.clock.monotonic() - began >= _HOPELESS_AFTER_SECS
            first_start = not (host.all_ready or host.launch.resumed)
            if (first_start or (lasting and host.plan.finite)) and not Retry().is_outage(error):
                host.fail(f"{problem} Fix that, or set storm.state.url to another place.")
            pause(secs)
            secs = min(2 * secs, _LONGEST_PAUSE_SECS)
        else:
            complain(None)
            return result
