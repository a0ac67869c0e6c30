"""Sees to it that a call of a bolt that raises leaves no trace, and tries it again.

The usual path only notes whether a call has emitted or touched state. If such a call raises, the
topology rolls back, and the component runs carefully for a while: what each call does is staged,
and dropped if it raises.
"""

from collections.abc import Callable, Sequence
from math import inf
from typing import TYPE_CHECKING, Any

from pystorm.engine.frames import Say
from pystorm.engine.retries import History
from pystorm.state.mapping import State
from pystorm.topology.errors import Halt
from pystorm.topology.retry import Reject
from pystorm.worker.checkpointed.coordinator import CAREFUL_SECS
from pystorm.worker.errors import describe
from pystorm.worker.host import Stopping

if TYPE_CHECKING:
    from pystorm.worker.checkpointed.guarded import GuardedBolt

_SHORTEST_OUTAGE_PAUSE_SECS, _LONGEST_OUTAGE_PAUSE_SECS = 0.05, 3.0
_IN_VAIN_SECS = 60.0
_STALLED_AFTER_SECS = 1.0
_RENEW_AFTER_SECS = 2.0
_ROLL_BACK_AFTER_SECS = 15.0


class Calls:
    def __init__(self, task: "GuardedBolt") -> None:
        self._task = task
        self._cursor = task.cursor
        self._states: Sequence[State] = ()
        self._in_vain_until: dict[str, float] = {}
        """By kind of error: until when waiting is taken not to cure it."""
        self.careful = False
        self.careful_until = 0.0

    def set_careful(self, careful: bool, states: Sequence[State]) -> None:
        self.careful, self._states = careful, states
        self.careful_until = self._task.monotonic() + CAREFUL_SECS
        for state in states:
            state.fold()
            state.careful = careful

    def once(self, hook: Callable[..., Any], *arguments: Any) -> Any:
        """If this raises, the call has left no trace."""
        task, cursor = self._task, self._cursor
        cursor.traced = False
        if not self.careful:
            try:
                return hook(*arguments)
            except Exception as error:
                self.check_traces(error)
                raise
        for state in self._states:
            state.fold()
        staged = cursor.stage = []
        try:
            result = hook(*arguments)
        except Exception:
            if cursor.traced or staged:
                self.careful_until = task.monotonic() + CAREFUL_SECS
            for state in self._states:
                state.undo()
            cursor.traced = False
            raise
        finally:
            cursor.stage = None
        for effect in staged:
            effect()
        return result

    def check_traces(self, error: Exception) -> None:
        if self._cursor.traced:
            self.left_traces(error)

    def left_traces(self, error: Exception) -> None:
        if self._task.transient:
            return  # It has no state, and no checkpoint has what it emitted.
        if not isinstance(error, Reject):
            self._task.report(error)
        self._task.roll_back(Say.BE_CAREFUL)

    def note_in_vain(self, error: Exception) -> None:
        self._in_vain_until[describe(error).key] = self._task.monotonic() + _IN_VAIN_SECS

    def has_been_in_vain(self, error: Exception) -> bool:
        """Whether a call has lately used up its attempts on an error of this kind."""
        if not self._in_vain_until or self._task.policy.is_outage(error):
            return False
        return self._in_vain_until.get(describe(error).key, -inf) > self._task.monotonic()

    def attempt(self, call: Callable[[], Any]) -> Exception | None:
        """Returns the last error, if the call never succeeds."""
        try:
            call()
        except Exception as raised:
            error = raised
        else:
            return None
        return self.persist(call, error)

    def persist(self, call: Callable[[], Any], error: Exception) -> Exception | None:
        """Try again here and now, so that the tuples of a key keep their order.

        Not for an `except` block, where every later error would chain to an outage and seem one.
        """
        task = self._task
        policy, began = task.policy, task.monotonic()
        failures = spent = 0
        try:
            while not isinstance(error, Reject):
                key, outage = describe(error).key, policy.is_outage(error)
                failures, spent = failures + 1, spent + (not outage)
                if not outage and spent >= policy.attempts and not isinstance(error, Halt):
                    self.note_in_vain(error)
                    break
                described = task.report(error)
                if outage:
                    self._wait_out(described.error, failures, began)
                else:
                    backoff_secs = policy.backoff_secs * (not self.has_been_in_vain(error))
                    task.pause(History(failures).delay(backoff_secs))
                try:
                    call()
                except Exception as again:
                    error = again
                else:
                    self._in_vain_until.pop(key, None)
                    return None
            return error
        finally:
            task.stalls["outage"] = None

    def _wait_out(self, error: str, failures: int, began: float) -> None:
        task = self._task
        backoff_secs = max(task.policy.backoff_secs, _SHORTEST_OUTAGE_PAUSE_SECS)
        secs = min(
            History(failures).delay(backoff_secs), max(backoff_secs, _LONGEST_OUTAGE_PAUSE_SECS)
        )
        lasted_secs = task.monotonic() - began
        if lasted_secs + secs >= _STALLED_AFTER_SECS:
            task.stalls["outage"] = f"It is waiting out {error}"
        task.pause(secs)
        # Its connections may be dead for good.
        if not task.renewable and lasted_secs >= _ROLL_BACK_AFTER_SECS:
            task.roll_back(Say.ROLL_BACK)
        elif task.renewable and lasted_secs >= _RENEW_AFTER_SECS:
            task.renew()
        if task.stopping:
            raise Stopping
