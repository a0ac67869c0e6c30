"""Calls to a remote file system: each has a deadline, and fails with an `OSError`."""

import atexit
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

T = TypeVar("T")

DEADLINE_SECS = 20.0
_SLOWEST_BYTES_PER_SEC = 1 << 20
_MAX_UNANSWERED = 64
_EXIT_SECS = 3.0
_running: set[Future[Any]] = set()
_exiting = threading.Event()


class Service:
    """The clients cannot cancel a call, so it runs on a thread that can be left behind.

    A call that ends in `ConnectionError` or `TimeoutError` may have taken effect, or may yet.
    """

    def __init__(
        self,
        name: str,
        connect: Callable[[], Any],
        explain: Callable[[BaseException], tuple[type[OSError], str]],
        deadline_secs: float | None = None,
    ) -> None:
        self.name = name
        self._deadline_secs = deadline_secs
        self._connect, self._explain = connect, explain
        self._client: Any = None
        self._connecting = threading.Lock()
        self._unanswered: set[Future[Any]] = set()

    @property
    def deadline_secs(self) -> float:
        return self._deadline_secs or DEADLINE_SECS

    def call(self, action: Callable[[Any], T], size: int = 0) -> T:
        """`action` is given the client. `size` is how many bytes it moves."""
        if len(self._unanswered) >= _MAX_UNANSWERED:
            raise TimeoutError(f"{self.name} does not answer.")
        outcome = Future[T]()
        _running.add(outcome)
        outcome.add_done_callback(_running.discard)
        if _exiting.is_set() and threading.current_thread().daemon:
            outcome.set_result(None)  # type: ignore[arg-type]
            raise ConnectionError("The process is exiting.")
        secs = self.deadline_secs + size / _SLOWEST_BYTES_PER_SEC
        threading.Thread(target=self._run, args=(action, outcome), daemon=True).start()
        try:
            error = outcome.exception(secs)
        except TimeoutError:
            self._unanswered.add(outcome)
            outcome.add_done_callback(self._unanswered.discard)
            # Its connection may lead nowhere for good, with no error ever.
            self._client = None
            raise TimeoutError(f"{self.name} did not answer within {secs:.0f} s.") from None
        if error is None:
            return outcome.result()
        kind, reason = self._explain(error)
        if kind is ConnectionError:
            self._client = None
        raise kind(f"{self.name}: {reason}") from error

    def _run(self, action: Callable[[Any], T], outcome: Future[T]) -> None:
        try:
            with self._connecting:
                client = self._client = self._client or self._connect()
            outcome.set_result(action(client))
        except BaseException as error:  # A panic in a Rust client is no `Exception`.
            outcome.set_exception(error)


@atexit.register
def _wait_for_calls() -> None:
    """A Rust client that returns while the interpreter shuts down aborts the process."""
    _exiting.set()
    wait(_running.copy(), _EXIT_SECS)


unanswered_creates: dict[Hashable, str] = {}
"""The token of each `create` whose outcome is unknown. Its repeat takes the token out, so that it
knows its own file from a rival's with the same content."""
