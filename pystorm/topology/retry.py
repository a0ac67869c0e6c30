"""How a bolt's failures are retried."""

import errno
from dataclasses import dataclass
from datetime import timedelta
from typing import Literal

from pystorm.topology.errors import InvalidTopology

_UNREACHABLE = {errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTDOWN, errno.EHOSTUNREACH}
# Too many requests, bad gateway, unavailable, gateway timeout. A 500 may be the tuple's own fault.
_COME_BACK_LATER = (429, 502, 503, 504)
_MAX_CAUSES = 10


class Reject(Exception):
    """Raise this in `process` to send the tuple straight to dead letters, with the reason."""

    def __init__(self, reason: object = "") -> None:
        super().__init__(reason)


@dataclass(frozen=True)
class Retry:
    """Try a tuple `attempts` times in all, waiting `backoff` seconds and twice that each time.

    Connection errors, timeouts, an HTTP client's 429, 502, 503 or 504, and the exception types in
    `forever_on` spend no attempt.
    """

    attempts: int = 5
    backoff: float | timedelta = 0.1
    forever_on: tuple[type[BaseException], ...] = ()
    exhausted: Literal["dead_letter", "halt"] = "dead_letter"

    def __post_init__(self) -> None:
        if not isinstance(self.attempts, int) or self.attempts < 0:
            raise InvalidTopology(f"Retry's attempts must be a count, not {self.attempts!r}.")
        if not isinstance(self.backoff, int | float | timedelta) or self.backoff_secs < 0:
            raise InvalidTopology(f"Retry's backoff must be seconds, not {self.backoff!r}.")
        if self.exhausted not in ("dead_letter", "halt"):
            raise InvalidTopology(
                f"Retry's exhausted must be 'dead_letter' or 'halt', not {self.exhausted!r}."
            )
        given = self.forever_on
        types = tuple(given) if isinstance(given, list | tuple | set) else (given,)
        if not all(isinstance(cls, type) and issubclass(cls, BaseException) for cls in types):
            raise InvalidTopology(f"Retry's forever_on must list exception types, not {given!r}.")
        object.__setattr__(self, "forever_on", types)

    @property
    def backoff_secs(self) -> float:
        backoff = self.backoff
        return backoff.total_seconds() if isinstance(backoff, timedelta) else backoff

    def is_outage(self, error: BaseException | None) -> bool:
        """Whether the error blames something outside the tuple, so that waiting may cure it."""
        # Client libraries wrap the socket's error in their own types, so follow the chain.
        for _ in range(_MAX_CAUSES):
            if error is None:
                break
            if isinstance(error, (ConnectionError, TimeoutError, *self.forever_on)):
                return True
            if isinstance(error, OSError) and error.errno in _UNREACHABLE:
                return True
            if _http_status(error) in _COME_BACK_LATER:
                return True
            error = error.__cause__ or error.__context__
        return False


def _http_status(error: BaseException) -> object:
    """aiohttp and urllib put it on the error; httpx and requests, on the error's response."""
    response = getattr(error, "response", None)
    return getattr(error, "status", None) or getattr(response, "status_code", None)
