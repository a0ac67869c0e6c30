"""Spouts and bolts. These classes only declare; a worker gives each task's copy its behaviour."""

import reprlib
import time
from collections.abc import Callable, Hashable, Iterable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from pystorm.topology.context import Context
from pystorm.topology.errors import PystormError
from pystorm.topology.event_time import IDLE_SECS
from pystorm.topology.inherited import Default, Inherited
from pystorm.topology.retry import Retry
from pystorm.topology.tuples import Tuple

DEFAULT_STREAM = "default"
TICK_COMPONENT = "__system"
TICK_STREAM = "__tick"
SET_ASIDE_STREAM = "__set_aside"
STORED_STREAM = "__stored"
BATCH_HOOKS = "process_rows", "process_columns", "process_arrow"
ONLY_FOR_BATCHES = f"works only in {', '.join(BATCH_HOOKS)}."


@dataclass(frozen=True)
class Stream:
    """One output of a component. On a direct stream, each emit names its target task."""

    fields: Sequence[str] = ()
    name: str = DEFAULT_STREAM
    direct: bool = False

    def __post_init__(self) -> None:
        if self.fields is None:
            object.__setattr__(self, "fields", ())


class _NotRunning:
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        raise PystormError(
            f"{name}() works only in a running topology, from initialize() on. "
            "To test a component, use pystorm.testing.run."
        )


class Component(Inherited):
    """What spouts and bolts share. The builder's instance is a template: each task has a copy."""

    outputs: Sequence[str | Stream] = ()
    config: Mapping[str, Any] | None = None
    """Settings for this component alone, as a class attribute."""

    partitioned = False
    """Any number of its tasks share the work out, so a stream may run one for each core."""
    transient = False
    """For requests, such as DRPC's: its tuples bypass checkpoints, and are never replayed there."""
    resumes = True
    """If not, each submission starts it with no state and no positions, as `--drop-state` would."""

    _pystorm: Any = _NotRunning()
    _constructed = True
    """False in a template whose `__init__` is left to each task."""

    def initialize(self, conf: Mapping[str, Any], context: Context) -> Any:
        """Called once per task, on the thread that will run it, before any tuple."""

    def cleanup(self) -> Any:
        """Called once per task when it stops in an orderly way."""

    def on_signal(self, payload: bytes) -> Any:
        """Called on the task's own thread for each `pystorm signal`, between its other hooks."""

    def declare_outputs(self) -> Sequence[str | Stream]:
        """Called on the template when the topology is built. A base class may add streams here."""
        return self.outputs

    def check_for_topology(self, context: Context) -> None:
        """Called on the template when the topology is built. Raise `InvalidTopology` to refuse."""

    def check_for_cluster(self) -> None:
        """Called on the template before it is sent to a cluster. Raise to refuse that."""

    def now(self) -> float:
        """Epoch seconds. Under `testing.Harness` they are simulated."""
        return time.time() if type(self._pystorm) is _NotRunning else self._pystorm.now()

    def dead_letter(self, values: Sequence[Any], reason: str) -> None:
        """Keep a record that cannot be made into a tuple."""
        self._pystorm.dead_letter(values, reason)

    def store_dead_letters(self, records: Iterable[tuple[Sequence[Any], str]]) -> None:
        """From any thread: keep values with their reasons now, or raise. No checkpoint waits."""
        self._pystorm.store_dead_letters(records)

    def replay_stored(self, records: list[tuple[list[Any], str]], done: Callable[[], None]) -> None:
        """Define this to have what `store_dead_letters` has kept replayed. Call `done`, from any
        thread, once all are safe: until then the next run gets them too."""
        raise NotImplementedError

    def wake(self) -> None:
        """From any thread: have a spout's `next_tuple`, or a bolt's `attend`, called soon."""
        self._pystorm.wake()

    def report_counts(
        self, source: str, stream: str = DEFAULT_STREAM, secs: float = 0, **counts: int
    ) -> None:
        """For records that components hand to each other in memory: add them to the `emitted`,
        `transferred`, `executed`, `acked` or `failed` of a stream. Executing them took `secs`."""
        self._pystorm.report_counts(source, stream, secs, counts)

    def keep_alive(self) -> None:
        """In a long wait: say that this call is not stuck. Raises if the task has to stop."""
        self._pystorm.pause(0)

    def report_stall(self, reason: str | None) -> None:
        """Show the topology as stalled for this reason, until it is called with None."""
        self._pystorm.report_stall(reason)

    def drpc_answer(self, return_info: str, result: str) -> None:
        """Return a DRPC request's result. Only its first answer or failure counts."""
        self._pystorm.drpc_reply(return_info, result, failed=False)

    def drpc_fail(self, return_info: str, reason: str) -> None:
        self._pystorm.drpc_reply(return_info, reason, failed=True)


class Spout(Component):
    """A source of tuples."""

    finite: bool | None = None
    """Whether the spout will call `finish`. None means: if its class mentions `finish`."""
    drpc_function: str | None = None
    """The DRPC function whose requests it gets from `drpc_requests`."""
    longest_rest_secs: float | None = None
    """How long it may go unasked while it has nothing. By default 10 ms."""
    partition_idle_secs: float = IDLE_SECS
    """With `emit_watermark` and no `EventTime`, this stands for its `idle`."""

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

    def snapshot(self) -> Mapping[Any, Any]:
        """Where this task would go on in each of its partitions, after all that it has emitted."""
        raise NotImplementedError

    def restore(self, positions: Mapping[Any, Any]) -> Any:
        """Called after `initialize` with every task's last snapshot, if there is any."""
        raise NotImplementedError

    def describe_snapshot(self, positions: Mapping[Any, Any]) -> str:
        """For people, in a few words: the snapshot that has just been taken."""
        return reprlib.repr(dict(positions))

    def committed(self, positions: Mapping[Any, Any]) -> Any:
        """A checkpoint with this snapshot of this task is durable."""

    def backlog(self) -> Mapping[Hashable, bool] | None:
        """For each partition that this task may still emit from: whether it has, or may have,
        unread records. One that has holds watermarks back, however long it is silent."""
        return None

    def set_partition(self, partition: Hashable) -> None:
        """Say which partition the next tuples come from. Each has its own watermark."""
        self._pystorm.set_partition(partition)

    def emit_watermark(self, at: float, partition: Hashable = None) -> None:
        """Promise that no later tuple of the partition has an event time before `at`."""
        self._pystorm.emit_watermark(at, partition)

    def emit(
        self,
        values: Sequence[Any] | None = None,
        tup_id: Any = None,
        stream: str | None = None,
        direct_task: int | None = None,
        need_task_ids: bool = False,
        tup: Sequence[Any] | None = None,
    ) -> list[int] | None:
        """Send a tuple. With a `tup_id` it is tracked until `ack` or `fail`."""
        values = tup if values is None else values
        return self._pystorm.emit(values, tup_id, stream, direct_task, need_task_ids)  # type: ignore[no-any-return]

    def emit_rows(
        self,
        rows: Iterable[Sequence[Any]],
        tup_ids: Iterable[Any] | None = None,
        stream: str | None = None,
    ) -> None:
        """Send many tuples at once, tracked if there is an id for each."""
        self._pystorm.emit_rows(rows, tup_ids, stream)

    def emit_columns(
        self,
        columns: Iterable[Iterable[Any]],
        tup_ids: Iterable[Any] | None = None,
        stream: str | None = None,
    ) -> None:
        """The same, from the values of each field."""
        self._pystorm.emit_batch(False, columns, tup_ids, stream)

    def emit_arrow(
        self, batch: Any, tup_ids: Iterable[Any] | None = None, stream: str | None = None
    ) -> None:
        """The same, from a `pyarrow.RecordBatch`, a table or a dict of the fields' columns."""
        self._pystorm.emit_batch(True, batch, tup_ids, stream)

    def dead_letter(self, values: Sequence[Any], reason: str, tup_id: Any = None) -> None:
        """Keep a record that cannot be made into a tuple. A `tup_id` is acked once it is safe."""
        self._pystorm.dead_letter(values, reason, *([] if tup_id is None else [tup_id]))

    def demand(self) -> int:
        """How many tuples the topology welcomes from this call of `next_tuple`; at least 1."""
        return self._pystorm.demand()  # type: ignore[no-any-return]

    def drpc_requests(self) -> list[tuple[str, str]]:
        """Take the argument and return-info of waiting requests. Each wakes `next_tuple`."""
        return self._pystorm.drpc_requests()  # type: ignore[no-any-return]

    def finish(self) -> None:
        """Say that this task has nothing new. After a `fail`, `next_tuple` is called again."""
        self._pystorm.finish()


class Bolt(Component):
    """A step that receives tuples and may emit more."""

    auto_ack = True
    auto_anchor = True
    auto_fail = True
    acks_later = False
    """The class gathers tuples past `process`, and applies `auto_ack` to them itself."""
    retry = Retry()
    concurrency = 64
    """How many calls of an `async def process` a task may have under way."""
    ordered = False
    """Their emits leave in the order of their inputs."""
    call_timeout: float | timedelta | None = None
    """A call that takes longer is cancelled, and retried. By default the message timeout."""
    batch_size: int | None = None
    """The most rows in a call of `process_rows`, `process_columns` or `process_arrow`."""
    batch_wait: float | timedelta = 0
    """How long rows wait for a batch to fill."""
    watermarks_wait = False
    """A watermark does not cut a batch short. It takes effect after the rows gathered with it."""
    keeps_timestamps = False
    """Those hooks pass `timestamps()` on themselves, so a call may have rows of several times."""
    gather_secs: float | None = None
    """`emit_gathered` is also called this long after a tuple."""
    works_without_checkpoints = False
    """For a bolt with `commit`: it also delivers when `context.checkpointed` is false."""

    def process(self, tup: Tuple) -> Any:
        """Handle one tuple."""
        raise NotImplementedError

    def process_rows(self, rows: list[Any]) -> Any:
        """Instead of `process`: handle the `values` of many tuples of one stream at once."""
        raise NotImplementedError

    def process_columns(self, columns: Any) -> Any:
        """Or the same, as a named tuple with a list for each field."""
        raise NotImplementedError

    def process_arrow(self, batch: Any) -> Any:
        """Or as a `pyarrow.RecordBatch`. Beside another of these, it gets only what was sent so."""
        raise NotImplementedError

    def timestamps(self) -> list[float]:
        """In those three hooks: the `timestamp` of each row."""
        return self._pystorm.timestamps()  # type: ignore[no-any-return]

    def as_arrived(self, row: int) -> Any:
        """In those, and in `process_set_aside`: a copy of one row's values, without any change
        that this call has made to them."""
        return self._pystorm.as_arrived(row)

    def set_aside(
        self, values: Sequence[Any], error: Exception, timestamp: float | None = None
    ) -> None:
        """With checkpoints: one part of an input has failed. `process_set_aside` gets these values
        under the bolt's `retry`, and they end as a dead letter that can be replayed."""
        self._pystorm.set_aside(values, error, timestamp)

    def keep_aside(self, values: Sequence[Any], reason: str) -> None:
        """The same with no retry, in either mode: a dead letter at once, which a replay gives to
        `process_set_aside`."""
        self._pystorm.dead_letter(values, reason, SET_ASIDE_STREAM)

    def process_set_aside(self, values: Sequence[Any]) -> Any:
        raise NotImplementedError

    def emit_gathered(self) -> Any:
        """With checkpoints: called before each, and at the end, to emit what is only in memory."""

    def process_tick(self, tup: Tuple) -> Any:
        """Called every `topology.tick.tuple.freq.secs`."""

    def attend(self, input_ended: bool) -> float | None:
        """Called after `process` has had the tuples that arrived together, when the input ends,
        and after the seconds that it last returned. Held tuples are settled cheaply here."""
        return None

    def end_of_input(self) -> Any:
        """Called once, upstream bolts first, when a finite topology's input has ended."""

    def on_watermark(self, at: float) -> Any:
        """Event time has reached `at`."""

    def prepare_commit(self, txid: int) -> Any:
        """Return, as any value that can travel, what `commit` needs to publish the tuples since
        the last call."""

    def commit(self, txid: int, data: Any) -> Any:
        """Publish. After a crash or a restart, a new instance gets the last call again."""

    def request_commit(self) -> None:
        """With checkpoints: ask for the next at once, as much is waiting for `prepare_commit`.
        While the last is still being stored, the task takes no more input."""
        self._pystorm.request_commit()

    @Default
    def last_commit(self) -> bool:
        """In `prepare_commit`: the run is ending, and there will be no further call."""
        return self._pystorm.end_sent  # type: ignore[no-any-return]

    @Default
    def watermark(self) -> float:
        """A tuple whose `timestamp` is below this is late."""
        return self._pystorm.watermark  # type: ignore[no-any-return]

    def stamp(self, at: float) -> None:
        """Give this event time to whatever the rest of this call emits."""
        self._pystorm.stamp(at)

    def emit(
        self,
        values: Sequence[Any] | None = None,
        stream: str | None = None,
        anchors: Iterable[Tuple | str] | None = None,
        direct_task: int | None = None,
        need_task_ids: bool = False,
        tup: Sequence[Any] | None = None,
    ) -> list[int] | None:
        """Send a tuple, anchored to the one being processed unless `anchors` says otherwise."""
        values = tup if values is None else values
        return self._pystorm.emit(values, stream, anchors, direct_task, need_task_ids)  # type: ignore[no-any-return]

    def emit_rows(
        self,
        rows: Iterable[Sequence[Any]],
        stream: str | None = None,
        anchors: Iterable[Tuple | str] | None = None,
        timestamps: Iterable[float] | None = None,
    ) -> None:
        """Send many tuples at once, each anchored as by `emit`, and perhaps with its event time."""
        self._pystorm.emit_rows(rows, stream, anchors, timestamps)

    def emit_columns(
        self,
        columns: Iterable[Iterable[Any]],
        stream: str | None = None,
        anchors: Iterable[Tuple | str] | None = None,
        timestamps: Iterable[float] | None = None,
    ) -> None:
        """The same, from the values of each field."""
        self._pystorm.emit_batch(False, columns, stream, anchors, timestamps)

    def emit_arrow(
        self,
        batch: Any,
        stream: str | None = None,
        anchors: Iterable[Tuple | str] | None = None,
        timestamps: Iterable[float] | None = None,
    ) -> None:
        """The same, from a `pyarrow.RecordBatch`, a table or a dict of the fields' columns."""
        self._pystorm.emit_batch(True, batch, stream, anchors, timestamps)

    def emit_groups(
        self,
        groups: Iterable[tuple[Iterable[Tuple | str], Sequence[Sequence[Any]]]],
        stream: str | None = None,
    ) -> None:
        """`emit_rows` for many `(anchors, rows)` at once."""
        self._pystorm.emit_groups(groups, stream)

    def ack(self, tup: Tuple | str) -> None:
        self._pystorm.ack(tup)

    def ack_all(self, tuples: Iterable[Tuple | str]) -> None:
        self._pystorm.ack_all(tuples)

    def fail(self, tup: Tuple | str) -> None:
        self._pystorm.fail(tup)

    def reset_timeout(self, tup: Tuple | str) -> None:
        """Give the tuple's trees a whole message timeout from now."""
        self._pystorm.reset_timeout(tup)

    @staticmethod
    def is_tick(tup: Tuple) -> bool:
        return tup.component == TICK_COMPONENT and tup.stream == TICK_STREAM


class ArrowBolt(Bolt):
    """A bolt that defines `process_arrow`, with batches of a size that suits Arrow."""

    batch_size: int | None = 65_536
    batch_wait: float | timedelta = 0.01
    schema: Any = None
    """A `pyarrow.Schema` for its input. Without one, rows' types are inferred batch by batch."""


class StatefulBolt(Bolt):
    """A bolt whose `state` survives crashes, rescaling and upgrades."""

    state: MutableMapping[Any, Any]
    broadcast_state: MutableMapping[Any, Any]
    """For what an all grouping brings, which is the same on every task."""
    state_ttl: float | timedelta | None = None
    """An entry of `state` is removed this long after its last change."""
    needs_event_time = False
    """Refuse to be built on an input that has no event time."""
    keys_start_with_group = False
    """A promise, which is not checked: each key is a tuple whose first item is a grouping key."""

    def hold_watermark(self, at: float) -> None:
        """Pass on no watermark beyond `at`, as rows from then on are yet to be emitted. While it is
        held back, `emit_gathered` is called before each checkpoint."""
        self._pystorm.hold_watermark(at)

    def set_timer(
        self, key: Hashable, at: float, event_time: bool = False, *, past_end: bool = False
    ) -> None:
        """Call `on_timer(key, at)` once the clock, or the watermark, has reached `at`.

        With `past_end`, a timer may set its successor on the same clock even when `input_ended`.
        The run then lasts until that chain stops.
        """
        self._pystorm.timers.set(key, at, event_time, past_end)

    def cancel_timer(self, key: Hashable, at: float) -> None:
        self._pystorm.timers.cancel(key, at)

    def on_timer(self, key: Any, at: float) -> Any:
        raise NotImplementedError("A bolt that sets timers must define on_timer(self, key, at).")

    def on_timer_failed(self, key: Any, at: float, error: Exception) -> Any:
        """`on_timer` has used up its attempts, and none of them has left a trace."""
        self.dead_letter([key, at], f"on_timer raised {type(error).__name__}: {error}")

    @property
    def input_ended(self) -> bool:
        """A finite input has ended. The timers set so far fire now, and later ones never do."""
        return self._pystorm.input_ended  # type: ignore[no-any-return]
