"""Tells a bolt's task when it has all the tuples of a request.

A task that is done with a request tells every task of the next bolt how many tuples it sent that
one. Counts are needed, as that notice is on another stream and may overtake them. A tuple that
fails is never counted, so a request with a part missing is never finished.
"""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field
from inspect import iscoroutine
from typing import Any, NamedTuple

from pystorm.topology.columns import checked_columns
from pystorm.topology.components import BATCH_HOOKS, DEFAULT_STREAM, Bolt, Stream
from pystorm.topology.context import Context
from pystorm.topology.errors import EmitError, InvalidTopology
from pystorm.topology.hooks import defines, is_async
from pystorm.topology.tuples import Tuple

COUNTS = "drpc-counts"


class RequestBolt(Bolt):
    """Gathers the tuples of a request, in a `LinearDRPCTopologyBuilder`.

    Each request has its own shallow copy of the initialized bolt, so what `start_request` assigns
    to `self` is that request's alone.
    """

    def start_request(self, request_id: str) -> Any:
        """Called before the request's first `process`, or `finish_request`."""

    def finish_request(self, request_id: str) -> Any:
        """Called once a task has had all its tuples of the request, even if none: on every task,
        or on just one if the bolt is grouped globally or by the request's id alone."""

    def check_for_topology(self, context: Context) -> None:
        if not isinstance(self, _Counting):
            raise InvalidTopology("A RequestBolt works only in a LinearDRPCTopologyBuilder.")


class Neighbour(NamedTuple):
    id: str
    one_task: bool
    """All of a request goes to one of its tasks, and the others never hear of it."""


@dataclass
class _Request:
    bolt: Any
    """What handles its tuples."""
    senders: int
    """How many have yet to give their count."""
    missing: int = 0
    sent: Counter[int] = field(default_factory=Counter)
    heard_at: float = 0.0


class _Counting(Bolt):
    """Goes in front of the user's class. Its names are odd so as not to meet the user's."""

    _drpc_source: Neighbour | None
    """None for the first bolt, which gets one tuple for each request."""
    _drpc_next: Neighbour | None

    def declare_outputs(self) -> Sequence[str | Stream]:
        own = list(super().declare_outputs())
        if self._drpc_next is None:
            return own
        fields = [each for each in own if isinstance(each, str)]
        streams = [each for each in own if not isinstance(each, str)]
        counts = Stream(["id", "count"], COUNTS, direct=not self._drpc_next.one_task)
        return [*[Stream(fields)] * bool(fields), *streams, counts]

    def initialize(self, conf: Mapping[str, Any], context: Context) -> Any:
        self._drpc_requests = OrderedDict[str, _Request]()
        self._drpc_senders = len(_involved(context, self._drpc_source))
        self._drpc_targets = _involved(context, self._drpc_next)
        self._drpc_secs = conf["topology.message.timeout.secs"]
        return super().initialize(conf, context)

    def emit(
        self,
        values: Sequence[Any] | None = None,
        stream: str | None = None,
        anchors: Iterable[Tuple | str] | None = None,
        direct_task: int | None = None,
        need_task_ids: bool = False,
        tup: Sequence[Any] | None = None,
    ) -> list[int] | None:
        values = tup if values is None else values
        if not self._drpc_counts(stream):
            return super().emit(values, stream, anchors, direct_task, need_task_ids)
        id = values[0] if values else None
        if not isinstance(id, str) or (request := self._drpc_requests.get(id)) is None:
            raise EmitError(f"The first field must be the id of the request in hand, not {id!r}.")
        tasks = super().emit(values, stream, anchors, direct_task, need_task_ids=True)
        request.sent.update(tasks)
        return tasks

    def emit_rows(
        self, rows: Any, stream: Any = None, anchors: Any = None, timestamps: Any = None
    ) -> None:
        """Requests have no event time."""
        anchors = anchors and list(anchors)
        for row in rows:
            self.emit(row, stream, anchors)

    def emit_columns(self, columns: Any, stream: Any = None, *options: Any, **named: Any) -> None:
        if not self._drpc_counts(stream):
            super().emit_columns(columns, stream, *options, **named)
            return
        fields = self.context["stream->outputfields"].get(DEFAULT_STREAM)
        lists = checked_columns(self.context["componentid"], columns, DEFAULT_STREAM, fields)
        self.emit_rows(zip(*lists, strict=True), stream, *options, **named)

    def emit_groups(self, groups: Any, stream: str | None = None) -> None:
        for anchors, rows in groups:
            self.emit_rows(rows, stream, anchors)

    def emit_arrow(self, batch: Any, stream: Any = None, *options: Any, **named: Any) -> None:
        if self._drpc_counts(stream):
            raise EmitError("A RequestBolt cannot count Arrow batches. Use emit_columns.")
        super().emit_arrow(batch, stream, *options, **named)

    def _drpc_counts(self, stream: str | None) -> bool:
        return bool(self._drpc_targets) and stream in (None, DEFAULT_STREAM)

    def process(self, tup: Tuple) -> Any:
        for call, argument in self._drpc_calls(tup):
            call(argument)

    def _drpc_calls(self, tup: Tuple) -> Iterable[tuple[Any, Any]]:
        """The user's hooks to call for a tuple. It goes on only if they return."""
        id, gathers = tup.values[0], isinstance(self, RequestBolt)
        if (request := self._drpc_requests.get(id)) is None:
            self._drpc_forget_old()
            request = _Request(copy(self) if gathers else self, self._drpc_senders)
            request.missing, request.heard_at = int(not self._drpc_source), self.now()
            self._drpc_requests[id] = request
            if gathers:
                yield request.bolt.start_request, id
        request.heard_at = self.now()
        self._drpc_requests.move_to_end(id)
        if tup.stream == COUNTS:
            request.senders -= 1
            request.missing += tup.values[1]
        else:
            yield super(_Counting, request.bolt).process, tup
            request.missing -= 1
        if not request.senders and not request.missing:
            if gathers:
                yield request.bolt.finish_request, id
            for task in self._drpc_targets:
                count = request.sent.total() if task is None else request.sent[task]
                self.emit([id, count], COUNTS, [tup], task)
            self._drpc_requests.pop(id, None)

    def fail(self, tup: Tuple | str) -> None:
        super().fail(tup)
        id = (tup if isinstance(tup, Tuple) else tup.tup).values[0]  # type: ignore[attr-defined]
        if request := self._drpc_requests.get(id):
            request.missing += 1

    def _drpc_forget_old(self) -> None:
        """Nothing tells a bolt of a request that has failed elsewhere."""
        requests, too_old = self._drpc_requests, self.now() - self._drpc_secs
        while requests and next(iter(requests.values())).heard_at < too_old:
            id, _ = requests.popitem(last=False)
            self.drpc_fail(id, "Part of it took longer than topology.message.timeout.secs.")


def _involved(context: Context, bolt: Neighbour | None) -> Sequence[int | None]:
    """The tasks that take part in each request. None is the one that the grouping chooses."""
    if bolt is None:
        return []
    return [None] if bolt.one_task else context.task_ids(bolt.id)


class _AsyncInitialize(_Counting):
    async def initialize(self, conf: Mapping[str, Any], context: Context) -> None:
        if iscoroutine(result := super().initialize(conf, context)):
            await result


class _AsyncProcess(_Counting):
    async def process(self, tup: Tuple) -> None:
        for call, argument in self._drpc_calls(tup):
            if iscoroutine(result := call(argument)):
                await result


def counting(id: str, bolt: Bolt, source: Neighbour | None, next: Neighbour | None) -> Bolt:
    """The same bolt, taking counts from `source` and giving them to `next`."""
    if not bolt.auto_ack or any(defines(bolt, hook) for hook in BATCH_HOOKS):
        raise InvalidTopology(
            f"Bolt {id!r} is, or comes before, a RequestBolt. So it must be done with each tuple "
            "when `process` returns: use no batch hook, and leave auto_ack on."
        )
    for hook in ("start_request", "finish_request"):
        if is_async(getattr(bolt, hook, None)) and isinstance(bolt, RequestBolt):
            raise InvalidTopology(f"{hook} of {id!r} cannot be async. Wait in `process` instead.")
    own = type(bolt)
    variants = {_AsyncInitialize: bolt.initialize, _AsyncProcess: bolt.process}
    front = [variant for variant, hook in variants.items() if is_async(hook)]
    members = {"_drpc_source": source, "_drpc_next": next, "__module__": own.__module__}
    wrapped = copy(bolt)
    wrapped.__class__ = type(own.__name__, (*front, _Counting, own), members)
    return wrapped
