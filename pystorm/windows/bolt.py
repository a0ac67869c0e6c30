"""A stateful bolt that gathers its input in windows."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial, wraps
from inspect import isasyncgenfunction, iscoroutinefunction, isgeneratorfunction
from itertools import pairwise
from math import inf
from typing import Any

from pystorm.topology.components import BATCH_HOOKS, StatefulBolt, Stream
from pystorm.topology.context import Context
from pystorm.topology.errors import InvalidTopology, PystormError, nearest
from pystorm.topology.hooks import defines
from pystorm.topology.retry import Reject
from pystorm.topology.tuples import Tuple
from pystorm.windows.inputs import PLAIN_KEYS, Input, as_key, inputs_of
from pystorm.windows.keepers import keeper_of
from pystorm.windows.kinds import CountWindow, Kind, goes_by_event_time
from pystorm.windows.outcomes import Outcomes
from pystorm.windows.own_state import OwnState
from pystorm.windows.shelves import MARK, is_marked
from pystorm.windows.window import Shape, Shapes, Window

LATE_FIELD = "late_tuple"
LAYOUT = None, MARK, "layout"
_VERSION = 1


class WindowedBolt(StatefulBolt):
    """Calls `process_window` for each window of each key of its fields grouping.

    A subclass may define any other hook, and use state and timers, with no call of `super()`.
    """

    window: Kind | None = None
    late_stream: str | None = None
    """Late tuples go to this stream, in the field `late_tuple`, instead of to dead letters."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        theirs = cls.initialize

        @wraps(theirs)
        def initialize(self: WindowedBolt, conf: Mapping[str, Any], context: Context) -> Any:
            WindowedBolt.initialize(self, conf, context)
            return theirs(self, conf, context)

        cls.initialize = initialize  # type: ignore[method-assign]

    def initialize(self, conf: Mapping[str, Any], context: Context) -> Any:
        """Runs before a subclass's own, whether or not that calls it."""
        if "_pystorm_windows" not in vars(self):
            self._open_windows(context)

    def process_window(self, window: Window) -> Any:
        """Handle a window that is complete. No empty one is shown."""
        raise NotImplementedError

    def process(self, tup: Tuple) -> None:
        """Put the tuple in its windows. To filter, override this and call it for those to keep."""
        self._pystorm_windows.add(tup)

    @property
    def needs_event_time(self) -> bool:  # type: ignore[override]
        return goes_by_event_time(self.window)

    def declare_outputs(self) -> Sequence[str | Stream]:
        outputs, late = self.outputs or (), self.late_stream
        if late is None or not isinstance(outputs, list | tuple):
            return outputs
        if any(isinstance(each, Stream) and each.name == late for each in outputs):
            return outputs
        return [*outputs, Stream([LATE_FIELD], late)]

    def check_for_topology(self, context: Context) -> None:
        if mistake := _in_code(self) or _in_settings(self, context) or _in_inputs(self, context):
            raise InvalidTopology(f"Bolt {context['componentid']!r} {mistake}")

    def _open_windows(self, context: Context) -> None:
        self._pystorm_windows = _Windows(self, context)


class _Windows:
    """One task's windows. It stands between the engine and the hooks that the user has too."""

    def __init__(self, bolt: WindowedBolt, context: Context) -> None:
        assert bolt.window is not None
        inputs = inputs_of(context)
        shapes = _settle_layout(bolt, inputs)
        self._bolt = bolt
        self._by_event_time = goes_by_event_time(bolt.window)
        self._by_clock = not self._by_event_time and not isinstance(bolt.window, CountWindow)
        self._keeper = keeper_of(bolt, bolt.window, Shapes(shapes))
        self._outcomes = Outcomes(bolt, bolt.process_window, context)
        self._inputs = {
            (each.component, each.stream): (shapes.index(_shape(each)), each.key_getter())
            for each in inputs
        }
        self._only_input = next(iter(self._inputs.values())) if len(inputs) == 1 else None
        bolt.state = OwnState(bolt.state, max(len(each.key_fields) for each in inputs))
        bolt.broadcast_state = OwnState(bolt.broadcast_state)
        self._precede("on_timer", self._on_timer)
        self._precede("on_timer_failed", self._on_timer_failed)
        self._precede("end_of_input", self._outcomes.check_end)
        if not self._by_event_time:
            self._precede("on_watermark", self._on_watermark)
        if type(bolt).process is WindowedBolt.process:
            vars(bolt).setdefault("process", self.add)

    def add(self, tup: Tuple) -> None:
        at = self._bolt.now() if self._by_clock else tup.timestamp
        if self._by_event_time and at < self._bolt.watermark:
            self._turn_away(tup)
            return
        shape, key_of = self._only_input or self._inputs[tup.component, tup.stream]
        key = key_of(values := tup.values)
        self._keeper.add(key if type(key) in PLAIN_KEYS else as_key(key), [at, shape, *values])

    def _turn_away(self, tup: Tuple) -> None:
        bolt = self._bolt
        if bolt.late_stream is None:
            raise Reject(
                f"It is late: its time is {tup.timestamp}, and the watermark is {bolt.watermark}. "
                "Raise EventTime's lag, or give the bolt a late_stream."
            )
        bolt.emit([tup.values], stream=bolt.late_stream)

    def _precede(self, hook: str, ours: Callable[..., bool | None]) -> None:
        """The user's hook is called unless ours says that the call was not for it."""
        theirs = getattr(self._bolt, hook)

        def both(*arguments: Any) -> Any:
            return None if ours(*arguments) else theirs(*arguments)

        vars(self._bolt)[hook] = both

    def _on_timer(self, key: Any, at: float) -> bool:
        if ours := is_marked(key):
            self._keeper.fire(key[0], key[2], at, self._outcomes.show)
        return ours

    def _on_timer_failed(self, key: Any, at: float, error: Exception) -> bool:
        if ours := is_marked(key):
            self._keeper.fire(key[0], key[2], at, partial(self._outcomes.give_up, error))
        return ours

    def _on_watermark(self, at: float) -> None:
        if at < inf:
            self._keeper.watermark = at


def _shape(of: Input) -> Shape:
    return [of.component, of.stream, of.fields]


def _settle_layout(bolt: WindowedBolt, inputs: list[Input]) -> list[Shape]:
    """Rows name their shape by its place in a list that only grows, so they keep their fields
    through an upgrade. Every task makes the same list, so they keep them through a rescale."""
    window = repr(bolt.window)
    version, old_window, shapes = bolt.broadcast_state.get(LAYOUT, (_VERSION, window, []))
    if (version, old_window) != (_VERSION, window) and any(map(is_marked, bolt.state)):
        was = old_window if version == _VERSION else "another version of pystorm"
        raise PystormError(
            f"Its window is {window}, but its state has open windows of {was}. Go back to that, "
            "give the bolt a new name and drop the old one's state, or start with --fresh."
        )
    shapes = shapes + [shape for shape in map(_shape, inputs) if shape not in shapes]
    bolt.broadcast_state[LAYOUT] = [_VERSION, window, shapes]
    return shapes  # type: ignore[no-any-return]


def _in_code(bolt: WindowedBolt) -> str | None:
    hook = bolt.process_window
    if getattr(hook, "__func__", None) is WindowedBolt.process_window:
        near = nearest("process_window", vars(type(bolt)))
        fix = f"Rename {near!r} if that is it." if near else "Define it."
        return f"has no process_window(self, window). {fix}"
    if isgeneratorfunction(hook) or isasyncgenfunction(hook):
        return "uses yield in process_window. Call self.emit([...]) instead."
    if iscoroutinefunction(hook):
        return "has an async process_window. Emit the result to an async bolt instead."
    for name in BATCH_HOOKS:
        if defines(bolt, name):
            return f"defines {name}, so no tuple would reach its windows. Remove it."
    return None


def _in_settings(bolt: WindowedBolt, context: Context) -> str | None:
    if not isinstance(bolt.window, Kind):
        has = "no window" if bolt.window is None else f"{bolt.window!r} for a window"
        return (
            f"has {has}. Set window = Tumbling(60), or a Sliding, Session or CountWindow, from "
            "pystorm.windows."
        )
    if bolt.state_ttl is not None:
        return "has a state_ttl, which would take tuples out of open windows. Use timers instead."
    if not bolt.auto_ack:
        return "has auto_ack = False, but its windows keep their tuples in state. Remove that."
    if (late := bolt.late_stream) is None:
        return None
    if not goes_by_event_time(bolt.window):
        return f"has a late_stream, but no tuple is late for {bolt.window}. Remove it."
    if len(context["stream->outputfields"][late]) != 1:
        return f"declares its late stream, {late!r}, with other fields than [{LATE_FIELD!r}]."
    return None


def _in_inputs(bolt: WindowedBolt, context: Context) -> str | None:
    # What goes to every task may be meant for broadcast state, if the bolt sorts its tuples itself.
    sorts = type(bolt).process is not WindowedBolt.process
    inputs = [each for each in inputs_of(context) if not (sorts and each.grouping == "all")]
    for first, other in pairwise(inputs):
        if len(first.key_fields) != len(other.key_fields):
            return (
                f"groups {first.component!r} on {first.key_fields or 'no field'} and "
                f"{other.component!r} on {other.key_fields or 'no field'}, so they would never "
                "share a window. Give each input a fields_grouping on as many fields."
            )
    return None
