"""Writes an `emit` for one task's default stream, for the usual case alone.

This function is most of the engine's cost per tuple, so it is generated for the stream's width, as
`dataclasses` generates `__init__`. It handles small immutable values on the task's own thread, with
no lock and no further Python call. Anything else goes to the task's general `emit`, which is also
where every error is raised.
"""

from collections.abc import Callable
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple

from pystorm.engine.capture import FIXED, SHORT, OutStream
from pystorm.topology.tuples import Tuple

_TEMPLATE = """
def emit(values, {parameters}, direct_task=None, need_task_ids=False):
    if (
        stream is None and direct_task is None and not need_task_ids and {condition}
        and (type(values) is list or isinstance(values, tuple)) and is_open()
    ):
        try:
            [{names}] = values
        except ValueError:
            pass
        else:
            if {checks}:
                {appends}
                return None
    return general(values, {arguments}, direct_task, need_task_ids)
"""
_CHECK = (
    "((len({0}) < {1}) if type({0}) is str"
    " else type({0}) in FIXED or type({0}) is bytes and len({0}) < {1})"
)


class Cursor:
    """What a task's loop tells its `emit`."""

    __slots__ = ("room", "tup")
    tup: Tuple
    """A bolt's current input."""
    room: int
    """How many more tuples a spout may emit before its loop has to look up."""


class Form(NamedTuple):
    parameters: tuple[str, ...]
    condition: str
    tag: str
    """The statements that end a row."""


_NAMES_CURRENT = "anchors == [cursor.tup] and not cursor.tup._state"
_ANCHOR = "flat.append(cursor.tup._root)"
SPOUT = Form(("tup_id", "stream"), "True", "flat.append(tup_id); cursor.room -= 1")
BOLT = Form(("stream", "anchors"), f"(anchors is None or {_NAMES_CURRENT})", _ANCHOR)
BOLT_WITHOUT_AUTO_ANCHOR = Form(("stream", "anchors"), _NAMES_CURRENT, _ANCHOR)


class FastEmit:
    def __init__(
        self,
        form: Form,
        stream: OutStream,
        cursor: Cursor,
        on_own_thread: Callable[[], bool],
        general: Callable[..., Any],
    ) -> None:
        self._stream = stream
        self._on_own_thread = on_own_thread
        self._globals = {"flat": stream.flat, "cursor": cursor, "general": general, "FIXED": FIXED}
        exec(_compile(form, stream.width), self._globals)
        self.emit: Any = self._globals["emit"]
        self.set_open(True)

    def set_open(self, is_open: bool) -> None:
        """Closing sends every emit the general way, at no cost to emits while it is open."""
        usable = is_open and not self._stream.logged
        self._globals["is_open"] = self._on_own_thread if usable else bool


@lru_cache(maxsize=256)
def _compile(form: Form, width: int) -> CodeType:
    names = [f"v{index}" for index in range(width)]
    source = _TEMPLATE.format(
        parameters=", ".join(f"{name}=None" for name in form.parameters),
        arguments=", ".join(form.parameters),
        condition=form.condition,
        names=", ".join(names),
        checks=" and ".join(_CHECK.format(name, SHORT) for name in names) or "True",
        appends="; ".join([*(f"flat.append({name})" for name in names), form.tag]),
    )
    return compile(source, "<pystorm emit>", "exec")
