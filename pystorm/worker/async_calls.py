"""Has many calls of an `async def process` under way at once.

A call's tuple is held, and what the call emits is staged until it returns. So one that raises sends
nothing, no call ever waits for credit, and their output can be put in order.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Hashable
from contextvars import ContextVar
from inspect import isawaitable
from math import inf
from typing import TYPE_CHECKING, Any, cast

from pystorm.engine.retries import History
from pystorm.topology.event_time import seconds
from pystorm.topology.tuples import Tuple
from pystorm.worker.fast_emit import Cursor
from pystorm.worker.loop_bell import LoopBell
from pystorm.worker.originals import restore

if TYPE_CHECKING:
    from pystorm.worker.bolt_caller import BoltCaller

_UNWINDING_SECS = 1.0
_STARTS_PER_TURN = 64


class Call:
    __slots__ = ("error", "future", "key", "over", "stage", "traced", "tup")
    future: asyncio.Task[None]

    def __init__(self, tup: Tuple, key: Hashable) -> None:
        self.tup = tup
        self.key = key
        self.stage: list[Callable[[], Any]] = []
        self.error: BaseException | None = None
        self.traced = self.over = False


_current = ContextVar[Call | None]("call", default=None)


def _of_the_call(name: str) -> Any:
    slot = vars(Cursor)[name]

    def get(cursor: Cursor) -> Any:
        call = _current.get()
        return getattr(call, name) if call and not call.over else slot.__get__(cursor)

    def set(cursor: Cursor, value: Any) -> None:
        if (call := _current.get()) and not call.over:
            setattr(call, name, value)
        else:
            slot.__set__(cursor, value)

    return property(get, set)


class CallCursor(Cursor):
    """Inside a call, and in the tasks that it starts, these are that call's own."""

    __slots__ = ()
    tup = _of_the_call("tup")
    stage = _of_the_call("stage")
    traced = _of_the_call("traced")


def with_timeout(bolt: Any, default_secs: float) -> Callable[[Tuple], Any]:
    given = bolt.call_timeout
    secs = default_secs if given is None else seconds(given, "call_timeout")

    async def process(tup: Tuple) -> None:
        try:
            async with asyncio.timeout(None if secs == inf else secs) as limit:
                if isawaitable(result := bolt.process(tup)):
                    await result
        except TimeoutError as error:
            if limit.expired():
                # The cancellation's frames say what the call was waiting for.
                waiting = (error.__context__ or error).__traceback__
                late = TimeoutError(f"process took longer than its call_timeout, {secs:g} s")
                raise late.with_traceback(waiting) from None
            raise

    return process


class AsyncCalls:
    def __init__(self, task: "BoltCaller", bolt: Any) -> None:
        self._task = task
        self._bell = cast(LoopBell, task.bell)
        self._concurrency = bolt.concurrency
        self._ordered = bolt.ordered
        self._over = deque[Call]()
        self._last_of_key: dict[Hashable, Call] = {}
        self.under_way: dict[Call, None] = {}

    @property
    def has_news(self) -> bool:
        return bool(self._over)

    def start(self, tuples: list[Tuple], process: Callable[[Tuple], Any]) -> None:
        """Returns once the last has begun, so the time that this takes is the bolt's true pace."""
        task, loop = self._task, self._bell.loop
        for count, tup in enumerate(tuples, 1):
            self.finish(leave=self._concurrency - 1)
            task.make_room()
            with task.lock:
                task.acks.keep_open(tup)
            call = Call(tup, task.turn_key(tup))
            before = self._last_of_key.get(call.key)
            if call.key is not None:
                self._last_of_key[call.key] = call
            self.under_way[call] = None
            call.future = loop.create_task(self._run(call, process, before))
            if not count % _STARTS_PER_TURN:
                # Calls that begin in one burst end in one, and then each waits for all the others.
                self._bell.run(asyncio.sleep(0))

    def finish(self, leave: float) -> None:
        """Carry out the calls that are over, and wait until no more than so many are under way."""
        task, waited = self._task, False
        while True:
            if self._over:
                self._collect()
            if len(self.under_way) <= leave:
                if waited:
                    task.bell.ring()  # Whatever else rang meanwhile is still to be seen to.
                return
            task.wait_for_mail()
            waited = True

    def cancel(self) -> None:
        """Their tuples stay unanswered, and so come again."""
        if futures := [call.future for call in self.under_way if not call.over]:
            for future in futures:
                future.cancel()
            self._bell.run(asyncio.wait(futures, timeout=_UNWINDING_SECS))

    def _collect(self) -> None:
        task, under_way = self._task, self.under_way
        calls, self._over = list(self._over), deque()
        if self._ordered:
            calls = []
            for call in under_way:
                if not call.over:
                    break
                calls.append(call)
        task.conclude(calls)
        for call in calls:
            del under_way[call]
            if self._last_of_key.get(call.key) is call:
                del self._last_of_key[call.key]

    async def _run(self, call: Call, process: Callable[[Tuple], Any], before: Call | None) -> None:
        task = self._task
        _current.set(call)
        try:
            if before and not before.over:
                await asyncio.wait([before.future])
            failures = 0
            while True:
                try:
                    await process(call.tup)
                    return
                except Exception as error:
                    failures += 1
                    if call.traced or not task.tries_again(error, failures):
                        raise
                call.stage.clear()
                restore(call.tup)
                await asyncio.sleep(History(failures).delay(task.policy.backoff_secs))
        except asyncio.CancelledError:
            call.error = RuntimeError("process was cancelled")
        except BaseException as error:
            call.error = error
        finally:
            # Its context refers to the call, and collecting such cycles stalls the worker.
            del call.future
            call.over = True
            self._over.append(call)
            task.bell.ring()
