"""Spouts and bolts. These classes only declare; a worker gives each task's copy its behaviour."""

import logging
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from inspect import getattr_static
from types import CodeType, FunctionType, MethodType
from typing import Any

from pystorm.topology.context import Context
from pystorm.topology.errors import PystormError
from pystorm.topology.metrics import Metrics
from pystorm.topology.retry import Retry
from pystorm.topology.tuples import Tuple

DEFAULT_STREAM = "default"
TICK_COMPONENT = "__system"
TICK_STREAM = "__tick"


@dataclass(frozen=True)
class Stream:
    """One output of a component. On a direct stream, each emit names its target task."""

    fields: Sequence[str] = ()
    name: str = DEFAULT_STREAM
    direct: bool = False


class _NotRunning:
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        raise PystormError(
            f"{name}() works only in a running topology, from initialize() on. "
            "To test a component, use pystorm.testing.run."
        )


class Component:
    """What spouts and bolts share. The builder's instance is a template: each task has a copy."""

    outputs: Sequence[str | Stream] = ()
    config: Mapping[str, Any] | None = None
    """Settings for this component alone, as a class attribute."""

    logger: logging.Logger
    metrics: Metrics
    _pystorm: Any = _NotRunning()

    def initialize(self, conf: Mapping[str, Any], context: Context) -> Any:
        """Called once per task, on the thread that will run it, before any tuple."""

    def cleanup(self) -> Any:
        """Called once per task when it stops in an orderly way."""

    def check_for_cluster(self) -> None:
        """Called on the template before it is sent to a cluster. Raise to refuse that."""

    def now(self) -> float:
        return time.time()

    def dead_letter(self, values: Sequence[Any], reason: str) -> None:
        """Keep a record that cannot be made into a tuple."""
        self._pystorm.dead_letter(values, reason)


class Spout(Component):
    """A source of tuples."""

    finite: bool | None = None
    """Whether the spout will call `finish`. None means: if its class mentions `finish`."""

    def next_tuple(self) -> Any:
        """Emit what is ready, if anything."""
        raise NotImplementedError

    def ack(self, tup_id: Any) -> Any:
        """The tuple and all that came of it is processed, or kept as a dead letter."""

    def fail(self, tup_id: Any) -> Any:
        """Define this to replay failed tuples yourself. Otherwise they are replayed for you."""

    def activate(self) -> Any:
        """Called before the first `next_tuple`, and when a paused topology resumes."""

    def deactivate(self) -> Any:
        """Called when the topology pauses or starts to drain."""

    def progress(self) -> tuple[float, float] | None:
        """How much of a finite input is read, and its whole size, in any one unit."""
        return None

    def emit(
        self,
        values: Sequence[Any],
        tup_id: Any = None,
        stream: str | None = None,
        direct_task: int | None = None,
        need_task_ids: bool = False,
    ) -> list[int] | None:
        """Send a tuple. With a `tup_id` it is tracked until `ack` or `fail`."""
        return self._pystorm.emit(values, tup_id, stream, direct_task, need_task_ids)  # type: ignore[no-any-return]

    def emit_rows(
        self,
        rows: Iterable[Sequence[Any]],
        tup_ids: Iterable[Any] | None = None,
        stream: str | None = None,
    ) -> None:
        """Send many tuples at once, tracked if there is an id for each."""
        self._pystorm.emit_rows(rows, tup_ids, stream)

    def demand(self) -> int:
        """How many tuples the topology welcomes from this call of `next_tuple`; at least 1."""
        return self._pystorm.demand()  # type: ignore[no-any-return]

    def finish(self) -> None:
        """Say that this task has nothing new. After a `fail`, `next_tuple` is called again."""
        self._pystorm.finish()


class Bolt(Component):
    """A step that receives tuples and may emit more."""

    auto_ack = True
    auto_anchor = True
    auto_fail = True
    retry = Retry()

    def process(self, tup: Tuple) -> Any:
        """Handle one tuple."""
        raise NotImplementedError

    def process_rows(self, rows: list[Any]) -> Any:
        """Instead of `process`: handle the `values` of many tuples of one stream at once."""
        raise NotImplementedError

    def process_tick(self, tup: Tuple) -> Any:
        """Called every `topology.tick.tuple.freq.secs`."""

    def end_of_input(self) -> Any:
        """Called once, upstream bolts first, when a finite topology's input has ended."""

    def emit(
        self,
        values: Sequence[Any],
        stream: str | None = None,
        anchors: Iterable[Tuple | str] | None = None,
        direct_task: int | None = None,
        need_task_ids: bool = False,
    ) -> list[int] | None:
        """Send a tuple, anchored to the one being processed unless `anchors` says otherwise."""
        return self._pystorm.emit(values, stream, anchors, direct_task, need_task_ids)  # type: ignore[no-any-return]

    def emit_rows(
        self,
        rows: Iterable[Sequence[Any]],
        stream: str | None = None,
        anchors: Iterable[Tuple | str] | None = None,
    ) -> None:
        """Send many tuples at once, each anchored as by `emit`."""
        self._pystorm.emit_rows(rows, stream, anchors)

    def ack(self, tup: Tuple | str) -> None:
        self._pystorm.ack(tup)

    def fail(self, tup: Tuple | str) -> None:
        self._pystorm.fail(tup)

    def reset_timeout(self, tup: Tuple | str) -> None:
        """Give the tuple's trees a whole message timeout from now."""
        self._pystorm.reset_timeout(tup)

    @staticmethod
    def is_tick(tup: Tuple) -> bool:
        return tup.component == TICK_COMPONENT and tup.stream == TICK_STREAM


def defines(component: Component, hook: str) -> bool:
    """Whether the user's class or instance replaces one of the methods above."""
    base = Spout if isinstance(component, Spout) else Bolt
    return hook in vars(component) or getattr(type(component), hook) is not getattr(base, hook)


def is_finite(spout: Spout) -> bool:
    """Known before the spout finishes, which it never would behind a bolt that always raises."""
    if spout.finite is not None:
        return bool(spout.finite)
    members = (
        member for cls in type(spout).__mro__ if cls is not Spout for member in vars(cls).values()
    )
    return any("finish" in _names(each.__code__) for member in members for each in layers(member))


def layers(method: Any) -> list[FunctionType]:
    """A method's function, and those that decorators may have hidden behind it."""
    found: list[FunctionType] = []
    todo = [getattr_static(method, "__wrapped__", None), method]
    while todo:
        each = todo.pop()
        each = each.__func__ if isinstance(each, MethodType) else each
        if isinstance(each, FunctionType) and each not in found:
            found.append(each)
            todo.append(vars(each).get("__wrapped__"))
            for cell in each.__closure__ or ():
                with suppress(ValueError):  # The variable has no value yet.
                    todo.append(cell.cell_contents)
    return found


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
