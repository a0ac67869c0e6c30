"""Runs a component as a task of another host, such as Apache Storm: `Component.run()`.

A `Guest` stands where a worker's task would, behind the component's `emit`, `ack` and the rest.
"""

import logging
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from inspect import iscoroutine
from itertools import count
from logging.handlers import RotatingFileHandler
from math import inf
from pathlib import Path
from typing import IO, Any, NoReturn

from pystorm.multilang.hosted_io import Inlet, LogStream, Outlet, StormHandler, printable
from pystorm.multilang.wire import FINISH_KEY, Garbage, StormWentAwayError
from pystorm.topology.columns import checked_columns
from pystorm.topology.components import BATCH_HOOKS, DEFAULT_STREAM, ONLY_FOR_BATCHES, Bolt, Spout
from pystorm.topology.context import Context, SharedObjects
from pystorm.topology.errors import EmitError, PystormError
from pystorm.topology.guarantee import need_of_checkpoints
from pystorm.topology.hooks import defines
from pystorm.topology.inherited import LOG_LEVELS
from pystorm.topology.metrics import Metrics
from pystorm.topology.public_tuple import Tuple
from pystorm.topology.retry import Reject
from pystorm.topology.tuples import values_class

_FAILED, _HOST_LEFT = 1, 2


class HostedContext(Context):
    checkpointed = has_event_time = is_timed = False

    def __init__(self, told: Mapping[str, Any]) -> None:
        dict.__init__(self, told)
        task = self.get("taskid")
        self.setdefault("componentid", self.get("task->component", {}).get(str(task), ""))
        peers = self.task_ids(self["componentid"])
        self.task_index = peers.index(task) if task in peers else 0
        self.task_count = len(peers) or 1
        self._shared = SharedObjects()

    def wants_arrow(self, stream: str = DEFAULT_STREAM) -> bool:
        """Values travel as JSON."""
        return False

    def task_ids(self, component: str) -> list[int]:
        owners = self.get("task->component", {})
        return sorted(int(task) for task, owner in owners.items() if owner == component)


class Guest:
    now = staticmethod(time.time)

    def __init__(self, component: Any, output: IO[Any]) -> None:
        self.component = component
        self.outlet = Outlet(output)
        self.send = self.outlet.send_message
        self.inlet: Inlet
        self._asking = threading.Lock()
        self._async: Any = None

    def serve(self, input: IO[Any]) -> NoReturn:
        self.inlet = Inlet(input)
        status = _FAILED
        try:
            self._begin()
            while self._survives_step():
                pass
        except StormWentAwayError:
            status = _HOST_LEFT
            self.call(self.component.cleanup)
        except Exception as error:
            with suppress(StormWentAwayError):
                self.report(error)
            raise
        sys.stdout.flush()
        if any(not each.daemon for each in threading.enumerate()[1:]):
            os._exit(status)
        sys.exit(status)

    def call(self, hook: Callable[..., Any], *arguments: Any) -> Any:
        return self.run_to_end(hook(*arguments))

    def run_to_end(self, result: Any) -> Any:
        if not iscoroutine(result):
            return result
        import asyncio

        self._async = self._async or asyncio.Runner()
        return self._async.run(result)

    def report(self, error: BaseException) -> None:
        self.send(
            {"command": "error", "msg": printable("".join(traceback.format_exception(error)))}
        )

    def report_metric(self, name: str, value: Any) -> None:
        self.send({"command": "metrics", "name": name, "params": value})

    def report_stall(self, reason: str | None) -> None:
        if reason:
            self.component.logger.warning("Stalled: %s", reason)

    def report_counts(self, source: str, stream: str, secs: float, counts: dict[str, int]) -> None:
        """The protocol has no command for it."""

    def dead_letter(self, values: Any, reason: str, stream: str | None = None) -> None:
        self.report(Reject(f"{reason} Dropped, as this host keeps no dead letters: {values!r}"))

    def store_dead_letters(self, records: Any) -> NoReturn:
        self._refuse("calls store_dead_letters", "dead letters")

    def drpc_reply(self, return_info: Any, text: str, failed: bool) -> NoReturn:
        self._refuse(f"calls drpc_{'fail' if failed else 'answer'}", "DRPC")

    def pause(self, secs: float) -> None:
        """Any message counts as a sign of life."""
        self.send({"command": "log", "msg": "Still at work.", "level": 0})

    def step(self) -> None:
        raise NotImplementedError

    def _rows_of(self, is_arrow: bool, batch: Any, stream: str | None) -> Iterable[Any]:
        context, stream = self.component.context or {}, stream or DEFAULT_STREAM
        fields = context.get("stream->outputfields", {}).get(stream)
        if is_arrow:
            import pyarrow

            table = pyarrow.table(batch)
            batch = [table[field].to_pylist() for field in fields or table.column_names]
        who = context.get("componentid") or type(self.component).__name__
        return zip(*checked_columns(who, batch, stream, fields), strict=True)

    def failed(self, error: Exception, fatal: bool) -> None:
        raise NotImplementedError

    def _refuse(self, deed: str, need: str) -> NoReturn:
        raise PystormError(
            f"{type(self.component).__name__} {deed}, so it needs pystorm's {need}, and cannot run "
            "over multilang. Add it to a pystorm topology directly, without run()."
        )

    def _begin(self) -> None:
        greeting, component = self.inlet.command(), self.component
        Path(greeting["pidDir"], str(os.getpid())).touch()
        self.send({"pid": os.getpid()})
        conf, context = component._handshake = greeting["conf"], HostedContext(greeting["context"])
        if need := need_of_checkpoints(component, timed=False):
            self._refuse(need, "checkpoints")
        name = f"pystorm.component.{context['componentid']}"
        vars(component).setdefault("logger", logging.getLogger(name))
        vars(component).setdefault("metrics", Metrics())
        _set_up_logging(component, self.outlet)
        self.call(component.initialize, conf, context)

    def _survives_step(self) -> bool:
        try:
            self.step()
        except (StormWentAwayError, Garbage):
            raise
        except Exception as error:
            fatal = self.component.exit_on_exception and not isinstance(error, Reject)
            self.report(error)
            self.failed(error, fatal)
            return not fatal
        return True

    def _emit(
        self, values: Any, stream: str | None, task: int | None, need_task_ids: bool, **more: Any
    ) -> list[int] | None:
        if not isinstance(values, list | tuple):
            raise EmitError(f"emit takes a list or a tuple, not a {type(values).__name__}.")
        asks = bool(need_task_ids) and task is None
        given = {"tuple": values, "stream": stream, "task": task, "need_task_ids": asks, **more}
        message = {"command": "emit"} | {k: v for k, v in given.items() if v is not None}
        try:
            if not asks:
                self.send(message)
                return [task] if need_task_ids and task is not None else None
            with self._asking:
                self.send(message)
                return self.inlet.task_ids()  # type: ignore[no-any-return]
        except TypeError as error:
            raise EmitError(f"Values travel as JSON over multilang: {error}.") from None


class BoltGuest(Guest):
    watermark = -inf
    """The protocol has no event time, so nothing is late."""
    end_sent = False

    def __init__(self, component: Any, output: IO[Any]) -> None:
        super().__init__(component, output)
        self._current: Any = None
        self._open: set[Any] = set()
        """A second answer to one tuple would kill Storm's worker."""
        self._serving_thread: int | None = None
        self._attend_secs: float | None = 0
        self._batch_times: list[float] | None = None

    def step(self) -> None:
        bolt, self._current = self.component, None
        self._serving_thread = threading.get_ident()
        if command := self.inlet.command(self._attend_secs):
            self._handle(self._tuple_of(command))
            self._current = None
        self._attend_secs = 0
        self._attend_secs = bolt.attend(False)

    def failed(self, error: Exception, fatal: bool) -> None:
        if self.component.auto_fail:
            gathered = self._open if fatal and self.component.acks_later else ()
            for id in [*gathered, *([self._current.id] if self._current else [])]:
                self.fail(id)

    def emit(
        self, values: Any, stream: str | None, anchors: Any, task: int | None, need_task_ids: bool
    ) -> list[int] | None:
        if anchors is None:
            own = self._current and threading.get_ident() == self._serving_thread
            automatic = own and self.component.auto_anchor and self._current.id in self._open
            anchors = [self._current] if automatic else []
        return self._emit(values, stream, task, need_task_ids, anchors=list(map(_id_of, anchors)))

    def emit_rows(
        self, rows: Iterable[Any], stream: str | None, anchors: Any, times: Any = None
    ) -> None:
        anchors = None if anchors is None else list(anchors)
        for values in rows:
            self.emit(values, stream, anchors, None, False)

    def emit_batch(
        self, is_arrow: bool, batch: Any, stream: str | None, anchors: Any, times: Any
    ) -> None:
        self.emit_rows(self._rows_of(is_arrow, batch, stream), stream, anchors)

    def emit_groups(self, groups: Iterable[Any], stream: str | None) -> None:
        for anchors, rows in groups:
            self.emit_rows(rows, stream, anchors)

    def ack_all(self, tuples: Iterable[Any]) -> None:
        for tup in tuples:
            self.ack(tup)

    def ack(self, tup: Any) -> None:
        self._answer("ack", _id_of(tup))

    def fail(self, tup: Any) -> None:
        self._answer("fail", _id_of(tup))

    def reset_timeout(self, tup: Any) -> None:
        """The protocol has no command for it."""

    def wake(self) -> None:
        # Until it serves, the first call of `attend` is still to come.
        if self._serving_thread is not None:
            self.inlet.interrupt()

    def timestamps(self) -> list[float]:
        if self._batch_times is None:
            raise PystormError(f"timestamps() {ONLY_FOR_BATCHES}")
        return self._batch_times

    def request_commit(self) -> None:
        """There is none without checkpoints."""

    def set_aside(self, values: Any, error: Exception, timestamp: float | None) -> NoReturn:
        self._refuse("calls set_aside", "checkpoints")

    def as_arrived(self, row: int) -> NoReturn:
        self._refuse("calls as_arrived", "batches")

    def stamp(self, at: float) -> NoReturn:
        self._refuse("calls stamp", "event time")

    def _answer(self, command: str, id: Any) -> None:
        with self.outlet.lock:
            # Until it serves, it is being called by a unit test, with tuples of that test's making.
            if id in self._open or self._serving_thread is None:
                self._open.discard(id)
                self.send({"command": command, "id": id})

    def _tuple_of(self, command: Mapping[str, Any]) -> Any:
        source, stream = command.get("comp"), command.get("stream", DEFAULT_STREAM)
        fields = self.component._handshake[1].get("source->stream->fields", {})
        names = fields.get(source, {}).get(stream)
        values = (tuple if names is None else values_class(tuple(names)))(command["tuple"])
        tup = Tuple(command["id"], source, stream, command["task"], values)
        tup.timestamp = time.time()
        return tup

    def _handle(self, tup: Any) -> None:
        bolt = self.component
        if bolt.is_heartbeat(tup):
            self.send({"command": "sync"})
            return
        self._current = tup
        self._open.add(tup.id)
        if bolt.is_tick(tup):
            self.call(bolt.process_tick, tup)
            done = bolt.auto_ack or bolt.acks_later
        elif hook := next((each for each in BATCH_HOOKS if defines(bolt, each)), None):
            self._batch_times = [tup.timestamp]
            try:
                self.call(getattr(bolt, hook), _batch_of_one(hook, tup.values, bolt))
            finally:
                self._batch_times = None
            done = True
        else:
            self.call(bolt.process, tup)
            done = bolt.auto_ack and not bolt.acks_later
        if done:
            self.ack(tup)


class SpoutGuest(Guest):
    def __init__(self, component: Any, output: IO[Any]) -> None:
        super().__init__(component, output)
        self._pending: dict[Any, tuple[Any, tuple[Any, ...]]] = {}
        """By the id that the host has: the spout's own, and what to emit for a replay."""
        self._serials = count()
        self._finished = False

    def step(self) -> None:
        command, spout = self.inlet.command(), self.component
        name = command["command"]
        if name in ("ack", "fail"):
            self._decided(name, command["id"])
        elif name in ("activate", "deactivate"):
            self.call(getattr(spout, name))
        elif name == "next":
            if not self._finished:
                self.call(spout.next_tuple)
            if self._finished and spout._handshake[1].get(FINISH_KEY):
                self.send({"command": "finish"})
        self.send({"command": "sync"})

    def failed(self, error: Exception, fatal: bool) -> None:
        self.send({"command": "sync"})

    def emit(
        self, values: Any, tup_id: Any, stream: str | None, task: int | None, need_task_ids: bool
    ) -> list[int] | None:
        id = tup_id
        if tup_id is not None:
            travels = type(id) is str or (type(id) is int and abs(id) < 1 << 63)
            replays = not defines(self.component, "fail")
            if replays or not travels:
                if not travels or id in self._pending:
                    id = f"pystorm-{next(self._serials)}"
                self._pending[id] = tup_id, (deepcopy(values), stream, task) if replays else ()
        return self._emit(values, stream, task, need_task_ids, id=id)

    def emit_rows(self, rows: Iterable[Any], tup_ids: Any, stream: str | None) -> None:
        rows = list(rows)
        ids: Sequence[Any] = [None] * len(rows) if tup_ids is None else list(tup_ids)
        for values, tup_id in zip(rows, ids, strict=True):
            self.emit(values, tup_id, stream, None, False)

    def emit_batch(self, is_arrow: bool, batch: Any, tup_ids: Any, stream: str | None) -> None:
        self.emit_rows(self._rows_of(is_arrow, batch, stream), tup_ids, stream)

    def dead_letter(self, values: Any, reason: str, tup_id: Any = None) -> None:
        super().dead_letter(values, reason)
        if tup_id is not None:
            self.call(self.component.ack, tup_id)

    def finish(self) -> None:
        self._finished = True

    def demand(self) -> int:
        return 1

    def drpc_requests(self) -> NoReturn:
        self._refuse("calls drpc_requests", "DRPC")

    def wake(self) -> None:
        """The host asks for tuples all the time."""

    def set_partition(self, partition: Any) -> None:
        """Only event time tells partitions apart, and the protocol has none."""

    def emit_watermark(self, at: float, partition: Any) -> None:
        """Likewise."""

    def _decided(self, verdict: str, id: Any) -> None:
        tup_id, replay = self._pending.pop(id, (id, ()))
        if verdict == "fail" and replay:
            values, stream, task = replay
            self.emit(values, tup_id, stream, task, False)
            return
        self._finished &= verdict == "ack"
        self.call(getattr(self.component, verdict), tup_id)


def guest_for(component: Any, output: IO[Any]) -> Guest:
    if not isinstance(component, Spout | Bolt):
        raise PystormError(f"{type(component).__name__} is neither a spout nor a bolt.")
    return (SpoutGuest if isinstance(component, Spout) else BoltGuest)(component, output)


def run(component: Any) -> None:
    if not isinstance(component._pystorm, Guest):
        component._pystorm = guest_for(component, open(os.dup(1), "wb"))  # noqa: SIM115
        # Neither `print`, nor C code, nor a subprocess may write into the protocol.
        os.dup2(2, 1)
        sys.stdout = LogStream(logging.getLogger("pystorm.stdout"))
    # Python aborts at exit if a daemon thread is inside a buffered read.
    stdin = component._input_stream or open(0, "rb", buffering=0, closefd=False)  # noqa: SIM115
    component._pystorm.serve(stdin)


def _batch_of_one(hook: str, values: Any, bolt: Bolt) -> Any:
    if hook == "process_rows":
        return [values]
    columns = type(values)([value] for value in values)
    if hook == "process_columns":
        return columns
    import pyarrow

    return pyarrow.RecordBatch.from_pydict(columns._asdict(), getattr(bolt, "schema", None))


def _id_of(tup: Any) -> Any:
    return getattr(tup, "id", tup)


def _set_up_logging(component: Any, outlet: Outlet) -> None:
    conf, context = component._handshake
    handler: logging.Handler = StormHandler(outlet)
    layout = "%(name)s: %(message)s"
    if folder := conf.get("pystorm.log.path"):
        name = conf.get(
            "pystorm.log.file", "pystorm_{topology_name}_{component_name}_{task_id}_{pid}.log"
        ).format(
            topology_name=conf.get("topology.name", ""),
            component_name=context["componentid"],
            task_id=context.get("taskid"),
            pid=os.getpid(),
        )
        handler = RotatingFileHandler(
            Path(folder, name),
            maxBytes=conf.get("pystorm.log.max_bytes", 1_000_000),
            backupCount=conf.get("pystorm.log.backup_count", 10),
        )
        layout = f"%(asctime)s %(levelname)s {layout}"
    handler.setFormatter(logging.Formatter(conf.get("pystorm.log.format", layout)))
    level = "debug" if conf.get("topology.debug") else conf.get("pystorm.log.level", "info")
    logging.getLogger().addHandler(handler)
    logging.getLogger().setLevel(LOG_LEVELS.get(level, logging.INFO))
