"""Writes an `emit` for one task's default stream, for the usual case alone.

This function is most of the engine's cost per tuple, so it is generated for the stream's width, as
`dataclasses` generates `__init__`. It handles small values on the task's own thread, with
no lock and no further Python call. Anything else goes to the task's general `emit`, which is also
where every error is raised.
"""

from collections.abc import Callable
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple

from msgspec import Raw
from xxhash import xxh3_64_digest

from pystorm.engine.capture import CONTAINERS, FIXED, SHORT, OutStream
from pystorm.engine.lanes import Lanes
from pystorm.engine.values import SHALLOW_BYTES, new_packer
from pystorm.topology.tuples import Tuple

_TEMPLATE = """
def emit(values=None, {parameters}, direct_task=None, need_task_ids=False, tup=None):
    if (
        stream is None and direct_task is None and not need_task_ids and {condition}
        and (values.__class__ is list or isinstance(values, tuple)) and is_open()
    ):
        try:
            [{names}] = values
            if {checks}:
                {store}
                return None
        except ValueError:
            pass
    return general(tup if values is None else values, {arguments}, direct_task, need_task_ids)
"""
_WIDEST = 500
"""Compiling takes about 35 kB for each field."""
_FEW_ITEMS = 32
"""A longer dict or list would most likely be packed in vain, and again the general way."""
_SHORT_TEXT = f"{{0}}.__class__ is str and len({{0}}) < {SHORT}"
_SMALL = (
    f"({_SHORT_TEXT} or type({{0}}) in FIXED or type({{0}}) is bytes and len({{0}}) < {SHORT}"
    f" or type({{0}}) in CONTAINERS and len({{0}}) < {_FEW_ITEMS}"
    f" and len({{0}} := Raw(pack({{0}}))) < {SHALLOW_BYTES})"
)
_ROOT = "(tup._origin.roots or tup._origin.load_roots())[tup._index]"
_TIME = "(tup._origin.times or tup._origin.load_times())[tup._index]"
_INTO_LANE = """
                if cursor.tup is not lanes.marked:
                    lanes.marked = tup = cursor.tup
                    {trace}marks.extend(({root}, {lengths}))
                lane = by_digest[digest(v{key}.encode())[1]]
                {appends}"""


class Cursor:
    """What a task's loop tells its `emit`."""

    __slots__ = ("room", "stage", "traced", "tup", "unheard")
    tup: Tuple
    """A bolt's current input."""
    room: int
    """How many more tuples a spout may emit before its loop has to look up."""
    stage: list[Callable[[], Any]] | None
    """In a careful or an async call: what it has done, to be carried out if it returns."""
    traced: bool
    """In checkpointed mode: the present call has emitted, or has touched state."""
    unheard: int
    """How many tuples were emitted with no one to receive them, and so only counted."""


class Form(NamedTuple):
    parameters: tuple[str, ...]
    condition: str
    tag: str
    """The statements that end a row."""
    keeps: bool = True
    root: str = _ROOT
    trace: str = ""


_NAMES_CURRENT = "anchors == [cursor.tup] and not cursor.tup._state"
_ANCHOR = f"tup = cursor.tup; flat.append({_ROOT})"
SPOUT = Form(("tup_id", "stream"), "True", "flat.append(tup_id); cursor.room -= 1")
BOLT = Form(("stream", "anchors"), f"(anchors is None or {_NAMES_CURRENT})", _ANCHOR)
BOLT_WITHOUT_AUTO_ANCHOR = Form(("stream", "anchors"), _NAMES_CURRENT, _ANCHOR)
_TRACE = "cursor.traced = True; "
CHECKPOINTED_BOLT = BOLT._replace(tag="flat.append(0)", root="0", trace=_TRACE)
TIMED_BOLT = BOLT._replace(tag=f"tup = cursor.tup; flat.append({_TIME})", root=_TIME, trace=_TRACE)


class FastEmit:
    def __init__(
        self,
        form: Form,
        stream: OutStream,
        cursor: Cursor,
        on_own_thread: Callable[[], bool],
        general: Callable[..., Any],
    ) -> None:
        self._form = form
        self._stream = stream
        self._on_own_thread = on_own_thread
        self._globals = {"flat": stream.flat, "cursor": cursor, "general": general, "FIXED": FIXED}
        self._globals |= {"CONTAINERS": CONTAINERS, "Raw": Raw, "pack": new_packer().pack}
        self.emit: Any = None
        self.set_open(True)

    def generate(self, lanes: Lanes | None) -> None:
        """The function stays the same object, as user code may have kept it."""
        names, layout = self._globals, None
        if lanes:
            layout = lanes.key, len(lanes.lanes)
            names |= {f"lane{index}": lane for index, lane in enumerate(lanes.lanes)}
            names.update(
                lanes=lanes, marks=lanes.marks, by_digest=lanes.by_digest, digest=xxh3_64_digest
            )
        exec(_compile(self._form, self._stream.width, layout), names)
        made: Any = names.pop("emit")
        self.emit = self.emit or made
        self.emit.__code__ = made.__code__

    def set_open(self, is_open: bool) -> None:
        """Closing sends every emit the general way, at no cost to emits while it is open."""
        usable = is_open and not self._stream.logged
        self._globals["is_open"] = self._on_own_thread if usable else bool


@lru_cache(maxsize=256)
def _compile(form: Form, width: int, layout: tuple[int, int] | None) -> CodeType:
    names = [f"v{index}" for index in range(width)]
    checks = [_SMALL.format(name) for name in names]
    if width > _WIDEST:
        names, checks, store = [], ["False"], "pass"
    elif layout:
        key, lanes = layout
        checks[key] = _SHORT_TEXT.format(names[key])
        store = _INTO_LANE.format(
            key=key,
            root=form.root,
            trace=form.trace,
            lengths=", ".join(f"len(lane{index})" for index in range(lanes)),
            appends="; ".join(f"lane.append({name})" for name in names),
        )
    elif not form.keeps:
        store = "cursor.unheard += 1"
    else:
        store = form.trace + "; ".join([*(f"flat.append({name})" for name in names), form.tag])
    source = _TEMPLATE.format(
        parameters=", ".join(f"{name}=None" for name in form.parameters),
        arguments=", ".join(form.parameters),
        condition=form.condition,
        names=", ".join(names),
        checks=" and ".join(checks) or "True",
        store=store,
    )
    return compile(source, "<pystorm emit>", "exec")
