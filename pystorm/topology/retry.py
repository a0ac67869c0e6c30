"""How a bolt's failures are retried."""

import errno
import re
from dataclasses import dataclass
from datetime import timedelta
from itertools import islice
from socket import gaierror
from typing import Literal

from pystorm.topology.errors import InvalidTopology

_UNREACHABLE = {errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTDOWN, errno.EHOSTUNREACH}
# Too many requests, bad gateway, unavailable, gateway timeout. A 500 may be the tuple's own fault.
_COME_BACK_LATER = (429, 502, 503, 504)
_NO_DATABASE = re.compile(
    r"failed to resolve host|could not translate host name|Connection refused|No route to host"
    r"|Network is unreachable|server closed the connection"
)
_MAX_CAUSES = 50


class Reject(Exception):
    """Raise this in `process` to send the tuple straight to dead letters, with the reason."""

    def __init__(self, reason: object = "") -> None:
        super().__init__(reason)


@dataclass(frozen=True)
class Retry:
    """Try a tuple `attempts` times in all, waiting `backoff` seconds and twice that each time.

    Connection errors, failures to resolve a name, timeouts, an HTTP client's 429, 502, 503 or 504,
    and the exception types in `forever_on` spend no attempt.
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
        chain = [] if error is None or isinstance(error, Reject) else [error]
        for each in islice(chain, _MAX_CAUSES):
            if isinstance(each, (ConnectionError, TimeoutError, gaierror, *self.forever_on)):
                return True
            if _is_unreachable(each) or _http_status(each) in _COME_BACK_LATER:
                return True
            if isinstance(each, BaseExceptionGroup):
                chain += each.exceptions
            if earlier := each.__cause__ or each.__context__:
                chain.append(earlier)
        return False


def _is_unreachable(error: BaseException) -> bool:
    """For clients that drop the socket's error."""
    kind = type(error).__name__
    if kind == "OperationalError":  # psycopg's, which may as well be a wrong password.
        return bool(_NO_DATABASE.search(str(error)))
    if kind in ("ConnectionTimeout", "ClientConnectorDNSError"):  # psycopg's, and aiohttp's.
        return True
    # When a host has several addresses and all fail, asyncio keeps only their errors' text.
    return isinstance(error, OSError) and (
        error.errno in _UNREACHABLE or str(error).startswith("Multiple exceptions: ")
    )


def _http_status(error: BaseException) -> object:
    """aiohttp and urllib put it on the error; httpx and requests, on the error's response."""
    response = getattr(error, "response", None)
    return getattr(error, "status", None) or getattr(response, "status_code", None)
