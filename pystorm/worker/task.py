"""What spout and bolt tasks share: the user's instance, its errors and its dead letters."""

from abc import abstractmethod
from collections.abc import Callable, Collection, Iterable, Sequence
from copy import deepcopy
from functools import partial
from inspect import iscoroutine
from typing import Any, Self

from msgspec import Raw
from msgspec.structs import replace

from pystorm.cluster.messages import TaskStats
from pystorm.engine.capture import OutStream
from pystorm.engine.frames import Cause, Kind
from pystorm.engine.streak import Streak
from pystorm.engine.values import pack, unpack
from pystorm.state.dead_letters import DeadLetter, FileName, Owner, encode_letters
from pystorm.topology.components import DEFAULT_STREAM, SET_ASIDE_STREAM, STORED_STREAM
from pystorm.topology.context import Context
from pystorm.topology.errors import Halt, PystormError
from pystorm.topology.hooks import defines, is_async
from pystorm.topology.metrics import Histogram, Metrics
from pystorm.topology.plan import StreamPlan
from pystorm.worker.emitter import Emitter
from pystorm.worker.errors import Described, ErrorLog, describe, is_closed_output, shorten
from pystorm.worker.host import Stopping
from pystorm.worker.letterbox import LetterBox, Replay, make_letter
from pystorm.worker.patience import patiently

NOTHING_DUE = float("inf")


class Task(Emitter):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.owner = Owner(self.me.id, self.index, self.me.task_count)
        self.signals = self.host.desk.signals[self.id]
        self.letters = LetterBox(self._store_letters, self.host.clock)
        self.streak = Streak()
        self.stalls: dict[str, str | None] = {}
        """Why it stands still, by who says so."""
        self._offered: Collection[FileName] = ()
        self.unread: set[FileName] = set()
        self._metrics = Metrics()
        self._errors = ErrorLog(self.me.id)
        self._async: Any = None
        self.stopped = self.end_sent = self.woken = False
        self.pauses = 0

    @abstractmethod
    def step(self, now: float) -> float:
        """Do a few milliseconds of work. Returns when to come back if no mail does."""

    @abstractmethod
    def _initialized(self) -> None:
        """Take from a fresh instance what the loop needs."""

    @abstractmethod
    def is_outage(self, error: BaseException) -> bool: ...

    @property
    def started(self) -> bool:
        return self.component is not None

    def successor(self, generation: int) -> Self:
        """Retire, and make the task that takes over. Any thread may call."""
        self.retired = True
        heir = type(self)(self.host, self.id, self.bell, self.on_own_thread, generation)
        heir.stats, heir._metrics, heir._errors = self.stats, self._metrics, self._errors
        heir.cursor.unheard, heir.outbox.transferred = self.cursor.unheard, self.outbox.transferred
        heir.offer_replays(list(self._offered))
        return heir

    def pause(self, secs: float) -> None:
        """Wait, on the task's own thread, and raise if it has to stop."""
        until = self.monotonic() + secs
        while not self.stopping:
            self.pauses += 1
            self.flush()
            if (left := until - self.monotonic()) <= 0:
                self.bell.ring()  # Whatever rang meanwhile is still to be seen to.
                return
            self.bell.wait(left)
        raise Stopping

    def start(self) -> None:
        """Make the task's own copy of the component, and initialize it."""
        try:
            component = deepcopy(self._declared.template)
        except Exception as error:
            raise PystormError(
                f"Each task needs a copy of it, and copying failed: {error}. "
                "Open files, locks and connections in initialize(), not in __init__."
            ) from None
        vars(component).setdefault("logger", self.logger)
        vars(component).setdefault("metrics", self._metrics)
        if not component._constructed:
            type(component).__init__(component)
        component._pystorm, component._in_worker = self, True
        context = Context(self.host.plan, self.id, self.host.shared)
        component._handshake = dict(self._conf), context
        self._initialize(component, context)
        self.component = component
        self._initialized()

    def _initialize(self, component: Any, context: Context) -> None:
        try:
            self.call(component.initialize)(*component._handshake)
        except RuntimeError as error:
            if str(error) == "no running event loop":
                error.add_note("To have one, write `async def initialize`.")
            raise

    def stop(self) -> None:
        self.refuse_emits()
        try:
            self.write_letters()
            if self.component is not None:
                self.call(self.component.cleanup)()
        finally:
            if self._async:
                self._async.close()
            self.write_letters()

    def call(self, hook: Callable[..., Any]) -> Callable[..., Any]:
        """The hook itself or, for an `async def`, a function that runs it to its end."""
        if not is_async(hook):
            return hook
        return lambda *arguments: self.run_to_end(hook(*arguments))

    def run_to_end(self, result: Any) -> Any:
        # A decorator may have run the coroutine itself.
        if not iscoroutine(result):
            return result
        if self.bell.has_loop:
            return self.bell.run(result)  # type: ignore[attr-defined]
        if self._async is None:
            import asyncio

            self._async = asyncio.Runner()
        return self._async.run(result)

    def report_stall(self, reason: str | None) -> None:
        self.stalls["component"] = reason and shorten(reason)

    def hear_signal(self) -> None:
        """One at a time, so that a burst of them holds up no tuple or barrier."""
        if self.started and self.host.all_ready:
            try:
                self._without_input("on_signal", self.signals[0])
            except Exception as error:
                self.report(error)
            # Only now: if the call has caused a rollback, the next instance is to make it again.
            self.signals.popleft()
            self.bell.ring()

    def _without_input(self, hook: str, *arguments: Any) -> None:
        self.call(getattr(self.component, hook))(*arguments)

    def is_request(self, source: str) -> bool:
        """A request that fails is its caller's to repeat, and must hold up nothing else."""
        return not self.host.plan.requests.isdisjoint((source, self.me.id))

    def drpc_reply(self, return_info: Any, text: str, failed: bool) -> None:
        self.host.desk.answer(self, return_info, text, failed)

    def keep_record(
        self,
        values: Any,
        reason: str,
        then: Callable[[], Any] | None = None,
        stream: str | None = None,
    ) -> None:
        """A dead letter for something that never was a tuple."""
        values = values if isinstance(values, list | tuple) else [values]
        fields = tuple(map(str, range(len(values))))
        row = self.capture.freeze(OutStream("dead letters", StreamPlan(fields)), values)
        self.effect(self.letters.add, self.owner, self._record_letter(row, reason, stream), then)
        self.bell.ring()

    def store_dead_letters(self, records: Iterable[tuple[Any, str]]) -> None:
        """These never travel, so the limit of a tuple's size does not hold."""
        rows = (([Raw(pack(value)) for value in values], reason) for values, reason in records)
        stream = STORED_STREAM if defines(self._declared.template, "replay_stored") else None
        if letters := [self._record_letter(*row, stream) for row in rows]:
            self.host.dead_letters.write(self.owner, letters)
            with self.lock:
                self.stats.dead_letters += len(letters)

    def _record_letter(self, row: list[Any], reason: str, stream: str | None = None) -> DeadLetter:
        return make_letter(row, self.me.id, stream, Cause(self.me.id, shorten(str(reason))), 1)

    def wake(self) -> None:
        self.woken = True
        self.bell.ring()

    def report_counts(self, source: str, stream: str, secs: float, counts: dict[str, int]) -> None:
        with self.lock:
            for name, count in counts.items():
                self.stats.count(name, source, stream, count)
            if secs and (executed := counts.get("executed")):
                self.stats.busy_secs += secs
                self.stats.latency.observe(secs / executed, executed)

    def write_letters(self) -> None:
        if self.letters:
            self.stats.dead_letters += self.letters.write()

    def _store_letters(self, owner: Owner, letters: list[DeadLetter]) -> None:
        self._keep_patiently(owner, letters)

    def _keep_patiently(self, owner: Owner, letters: list[DeadLetter]) -> None:
        complain = partial(self.stalls.__setitem__, "letters")
        try:
            for name, data in encode_letters(owner, letters):
                write = partial(self.host.dead_letters.kept.write, str(name), data)
                patiently(self.host, write, complain, self.pause, "Dead letters")
        except Stopping:
            self.logger.error("%s The tracked ones are left unacked.", self.stalls["letters"])
            raise

    def offer_replays(self, waiting: Sequence[FileName]) -> None:
        """Of its component's files, take those that are this task's and are new to it."""
        known, self._offered = self._offered, set(waiting)
        for name in sorted(waiting):
            if name not in known and name.task_index % self.me.task_count == self.index:
                self.unread.add(name)
                self.deliver(name)

    def read_replay(self, name: FileName) -> list[tuple[DeadLetter, list[Any], Replay]]:
        """The letters of a file, with their values; or none if the topology no longer fits them."""
        store = self.host.dead_letters
        self.unread.discard(name)
        try:
            if self.end_sent:
                raise PystormError("The topology is ending.")
            letters = store.read_replay(name)
            rows = [unpack(letter.values) for letter in letters]
            if letters and letters[0].stream == STORED_STREAM:
                records = [(row, each.error) for each, row in zip(letters, rows, strict=True)]
                self.component.replay_stored(records, partial(store.replayed, name))
                return []
            if not all(
                self.fits(each.source, each.stream, row)
                for each, row in zip(letters, rows, strict=True)
            ):
                raise PystormError("Their stream is gone, or has other fields now.")
        except Exception as error:
            self.logger.warning("%d dead letters cannot be replayed: %s", name.letters, error)
            store.return_unread(name)
            return []
        replay = self._begin_replay(name, len(letters))
        return [(letter, row, replay) for letter, row in zip(letters, rows, strict=True)]

    def _begin_replay(self, name: FileName, letters: int) -> Replay:
        return Replay(letters, partial(self.host.dead_letters.replayed, name))

    def fits(self, source: str, stream: str | None, row: list[Any]) -> bool:
        """Whether a tuple that was stored is still one that this task takes."""
        if stream == SET_ASIDE_STREAM:
            return defines(self._declared.template, "process_set_aside")
        inputs = {(edge.source, edge.stream) for edge in self.me.inputs}
        if source != self.me.id if self.me.is_spout else (source, stream) not in inputs:
            return False
        declared = self.host.plan.components[source].streams.get(stream or "")
        return declared is not None and len(declared.fields) == len(row)

    def report(self, error: BaseException) -> Described:
        described = describe(error)
        self.stats.raised += 1
        if self._errors.add(described):
            self.host.changed()
        if isinstance(error, Halt):
            self.host.fail(f"{self.me.id!r} has stopped the topology. {described.error}")
        if is_closed_output(error):
            self.host.fail(f"{self.me.id!r} cannot print: whatever read the output has closed it.")
        if self.host.observer:
            self.host.observer.raised(self.me.id, error)
            if self.host.observer.stops_at_error:
                self.host.fail(described.error, described.traceback)
        return described

    def give_up(self, error: BaseException, doing: str) -> None:
        """End the topology with this error."""
        described = self.report(error)
        kind = "Spout" if self.me.is_spout else "Bolt"
        self.host.fail(f"{kind} {self.me.id!r} {doing}: {described.error}", described.traceback)

    def halt(self, cause: Cause) -> None:
        message = f"Bolt {cause.component!r} halted on {cause.values}: {cause.error}"
        self.host.fail(message, cause.traceback)

    def send_end(self, complete: bool, *more: Any) -> None:
        if complete and self.host.spoiled:
            self.host.fail(self.host.spoiled)
            return
        with self.lock:
            self.flush()
            self.outbox.mark(Kind.END, (int(complete), *more))
            self.end_sent = True
            self.flush()

    def set_done(self, done: bool) -> None:
        if done != self.done:
            self.done = done
            self.host.changed()

    def snapshot(self) -> TaskStats:
        metrics = self._metrics
        stats = replace(
            self.stats,
            streams=self.stats.streams.copy(),
            latency=Histogram.merged([self.stats.latency]),
            counters=_values(metrics.counters.copy().items()),
            gauges=_values(metrics.gauges.copy().items()),
            histograms={
                str(n): Histogram.merged([h]) for n, h in metrics.histograms.copy().items()
            },
            errors=self._errors.reports(),
            blocked=self.outbox.blocked,
            stalled=next(filter(None, self.stalls.copy().values()), None),
            failing=self.streak.failing or (self.component is None and self.stats.raised > 0),
        )
        if unheard := self.cursor.unheard:
            stats.count("emitted", self.me.id, DEFAULT_STREAM, unheard)
        for stream, tuples in self.outbox.transferred.items():
            stats.count("transferred", self.me.id, stream, tuples)
        return stats


def _values(metrics: Iterable[tuple[str, Any]]) -> dict[str, float]:
    return {str(name): float(metric.value) for name, metric in metrics}
