"""Describes exceptions of user code, and remembers a task's latest."""

import concurrent
import contextlib
import select
import time
import traceback
from pathlib import Path
from typing import NamedTuple

from pystorm.cluster.messages import MAX_ERRORS, ErrorReport
from pystorm.topology.errors import PystormError
from pystorm.topology.secret import redact

_STDOUT = 1
_MAX_TEXT = 2000
_MAX_CACHED_STACKS = 1000
_OWN_CODE = (f"{Path(__file__).parents[1]}/", "<pystorm", contextlib.__file__, *concurrent.__path__)
_stacks: dict[str, str] = {}


class Described(NamedTuple):
    error: str
    traceback: str
    key: str


def shorten(text: str, limit: int = _MAX_TEXT) -> str:
    """Text that is safe to store and to show: no secret, no lone surrogate and no flood."""
    text = redact(text)
    text = text if len(text) <= limit else text[:limit] + "..."
    return text.encode("utf-8", "backslashreplace").decode()


def describe(error: BaseException) -> Described:
    """An error that is the user's to fix is shown without the engine's own frames."""
    explained = isinstance(error, PystormError)
    lines = [str(error)] if explained else traceback.format_exception_only(error)
    summary = shorten("".join(lines).strip())
    frames = list(traceback.walk_tb(error.__traceback__))
    own = [frame.f_code.co_filename.startswith(_OWN_CODE) for frame, _ in frames]
    if explained:
        frames = [frame for frame, is_own in zip(frames, own, strict=True) if not is_own]
    elif False in own:
        frames = frames[own.index(False) :]
    places = (f"{frame.f_code.co_filename}:{line}" for frame, line in frames)
    key = " ".join([type(error).__name__, *places])
    # Formatting reads and parses source lines: too slow to repeat for every failing tuple.
    if key not in _stacks:
        if len(_stacks) >= _MAX_CACHED_STACKS:
            _stacks.clear()
        _stacks[key] = "".join(traceback.StackSummary.extract(iter(frames)).format())
    if not frames:
        return Described(summary, "", f"{key} {summary}")
    text = f"Traceback (most recent call last):\n{_stacks.get(key, '')}"
    earlier = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    if earlier is not None:
        text = f"{''.join(traceback.format_exception(earlier))}\nThat led to:\n\n{text}"
    elif isinstance(error, BaseExceptionGroup):
        text = "".join(traceback.format_exception(error))
    return Described(summary, shorten(text, 10 * _MAX_TEXT), key)


def is_closed_output(error: BaseException) -> bool:
    """As after `| head`. This is a connection error, but no amount of waiting cures it."""
    if not isinstance(error, BrokenPipeError):
        return False
    output = select.poll()
    output.register(_STDOUT, select.POLLOUT)
    return any(events & (select.POLLERR | select.POLLHUP) for _, events in output.poll(0))


class ErrorLog:
    def __init__(self, component: str) -> None:
        self._component = component
        self._reports: dict[str, ErrorReport] = {}

    def add(self, described: Described) -> bool:
        """Returns whether this kind of error is new."""
        earlier = self._reports.pop(described.key, None)
        count = earlier.count + 1 if earlier else 1
        self._reports[described.key] = ErrorReport(self._component, *described, time.time(), count)
        if len(self._reports) > MAX_ERRORS:
            del self._reports[next(iter(self._reports))]
            return False
        return earlier is None

    def reports(self) -> list[ErrorReport]:
        return list(self._reports.values())
