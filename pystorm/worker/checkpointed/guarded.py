"""Calls a checkpointed bolt's hooks: with its state and time at hand, and leaving no trace."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import groupby
from math import inf
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NoReturn

from pystorm.engine.frames import Say
from pystorm.engine.values import pack, unpack
from pystorm.state.timers import Timers
from pystorm.topology.components import SET_ASIDE_STREAM
from pystorm.topology.errors import Halt, PystormError
from pystorm.topology.hooks import defines
from pystorm.topology.retry import Reject
from pystorm.topology.tuples import Tuple
from pystorm.worker.acking import ACKED, OPEN, Delivery
from pystorm.worker.batches import AnyBatch, Batch, TupleBatch
from pystorm.worker.bolt_task import BoltTask
from pystorm.worker.checkpointed.calls import Calls
from pystorm.worker.checkpointed.member import Member
from pystorm.worker.checkpointed.output import KeepingAcks, TimedOutput
from pystorm.worker.checkpointed.tables import Tables
from pystorm.worker.checkpointed.timekeeper import Timekeeper
from pystorm.worker.host import Stopping
from pystorm.worker.originals import restore

if TYPE_CHECKING:
    from pystorm.worker.async_calls import Call


class GuardedBolt(Member, BoltTask):
    _acks_class, _output_class = KeepingAcks, TimedOutput
    acks: KeepingAcks

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.calls = Calls(self)
        self.tables: Tables | None = None
        self._time = Timekeeper(self)
        template: Any = self._declared.template
        is_heard = bool(self.host.plan.subscribers(self.me.id))
        self._splits_by_time = self.timed and is_heard and not template.keeps_timestamps
        self._gathers = defines(template, "emit_gathered")
        self._gathered_since: float | None = None

    @property
    def concurrent(self) -> bool:
        return super().concurrent and not self.calls.careful

    @property
    def timers(self) -> Timers:
        assert self.tables is not None
        return self.tables.timers

    @property
    def watermark(self) -> float:
        time = self._time
        if time.watermark >= time.furthest:
            return time.watermark
        if batch := self._batches and self._batches.current:
            is_fresh = not isinstance(batch, TupleBatch)
            return time.furthest if is_fresh else self._watermark_for(batch.tuples()[0])
        return self._watermark_for(tup) if (tup := self.cursor.tup).component else time.watermark

    def _watermark_for(self, tup: Tuple) -> float:
        return self._time.for_input(getattr(tup._origin, "history", None))

    @property
    def input_ended(self) -> bool:
        return self._time.watermark == inf

    @property
    def renewable(self) -> bool:
        """Output to commit and held tuples reach a new instance only by a rollback."""
        return not self.me.commits and bool(self._batches or self.acks_on_return)

    def present(self) -> float:
        """The event time of what is emitted with no input that has one."""
        return self._time.last_finite if self._time.last_finite > -inf else self.now()

    def hold_watermark(self, at: float) -> None:
        self._time.held_at = at

    def stamp(self, at: float) -> None:
        tup = self.cursor.tup
        (tup._origin.times or tup._origin.load_times())[tup._index] = float(at)
        if self.capture.lanes:
            self.capture.lanes.marked = None

    def unfinished(self) -> Iterator[Tuple]:
        with self.lock:
            self._judge(self.monotonic())
            return iter([*self.acks.held.values(), *self._failures.retries])

    def set_aside(self, values: Any, error: Exception, timestamp: float | None) -> None:
        if not self._batches or not defines(self.component, "process_set_aside"):
            raise PystormError("set_aside is for a batch hook, and needs process_set_aside.")
        at = max(self.timestamps()) if timestamp is None else timestamp
        delivery = Delivery(self.me.id, SET_ASIDE_STREAM, self.id, at)
        self.effect(self.acks.fail, Tuple(tuple(unpack(pack(list(values)))), 0, delivery), error)

    def times_of(self, batch: AnyBatch) -> list[float]:
        if self.timed and batch.component not in self.host.plan.timed:
            return [self.present()] * batch.count
        return batch.times()

    def guard(self, call: Callable[[], None], alone: bool) -> None:
        """Several rows that raise are left to be divided."""
        once = partial(self.calls.once, call)
        try:
            once()
        except Exception as error:
            if not alone and not self.is_outage(error):
                raise
            if (
                self._batches
                and self._batches.current
                and self.is_request(self._batches.current.component)
            ):
                raise
            first = error
        else:
            return
        if (last := self._persist(once, first)) is not None:
            raise last from last.__cause__

    def turn_key(self, tup: Tuple) -> Hashable:
        return self.tables.key_of(tup) if self.tables else None

    def tries_again(self, error: Exception, failures: int) -> bool:
        hopeless = isinstance(error, Reject | Halt) or self.calls.has_been_in_vain(error)
        if hopeless or self.is_request(self.me.id):
            return False
        if again := failures < self.policy.attempts and self.component.auto_fail:
            self.report(error)
        elif not self.is_outage(error):
            self.calls.note_in_vain(error)
            self._failures.exhausted.add(id(error))
        return bool(again)

    def conclude(self, calls: "Sequence[Call]") -> None:
        for call in calls:
            if call.traced and isinstance(call.error, Exception):
                self.calls.left_traces(call.error)
        if self.tables:
            self.tables.vet()
        super().conclude(calls)

    def under_way(self) -> list[Tuple]:
        """The tuples of async calls that have yet to be concluded."""
        return [call.tup for call in self._async_calls.under_way] if self._async_calls else []

    def take_turn(self) -> None:
        """Before a hook that may touch any key: async calls may be between a read and a write."""
        if self.tables and self._async_calls:
            self._async_calls.finish(leave=0)

    def roll_back(self, say: Say) -> NoReturn:
        self.retired = True
        if not self.host.stopping:
            self.say(say)
        raise Stopping

    def renew(self) -> None:
        """Initialize the bolt afresh, in the middle of its input."""
        tup, at_hand = self.cursor.tup, self.tables.leave() if self.tables else ()
        self._renew()
        while self.component is None:
            self.pause(self.streak.next_pause())
            self._renew()
        self.cursor.tup = tup
        if self.tables:
            self.tables.enter(*at_hand)

    def aside(
        self, hook: str, arguments: tuple[Any, ...], time: float, *keys: Any
    ) -> Exception | None:
        """Call a hook that has no input. Returns its last error, if it never succeeds."""
        with self.keys_at_hand(keys):
            return self.calls.attempt(partial(self.call_aside, hook, arguments, time))

    @contextmanager
    def keys_at_hand(self, keys: Sequence[Any]) -> Iterator[None]:
        """Around calls that have no input. `keys` are those of their timers."""
        self.take_turn()
        if self.tables:
            self.tables.enter(timer_keys=keys)
        yield
        if self.tables:
            self.tables.leave()
        self.cursor.tup = self._no_input

    def call_aside(self, hook: str, arguments: tuple[Any, ...], time: float) -> None:
        self.cursor.tup = Tuple((), 0, Delivery("", "", -1, time), ACKED)
        self.calls.once(self._hooks.get(hook) or self._callable(hook), *arguments)

    def _callable(self, hook: str) -> Callable[..., Any]:
        """Finding out whether a hook is async costs more than a timer does, so it is done once."""
        found = self._hooks[hook] = self.call(getattr(self.component, hook))
        return found

    def _initialized(self) -> None:
        super()._initialized()
        self._hook = self._process
        self._hooks: dict[str, Callable[..., Any]] = {}
        if self.calls.careful:
            self._process = partial(self.calls.once, self._hook)

    def _renew(self) -> None:
        if self.component is None or self.renewable:
            self._emit_gathered()
            super()._renew()

    def _handle_batch(self, batch: Batch) -> None:
        if self._splits_by_time and len(set(self.times_of(batch))) > 1:
            self._handle(batch.tuples(), None)
        else:
            self._before(batch)
            super()._handle_batch(batch)
            self._after()

    def _handle(self, tuples: list[Tuple], batch: int | None) -> None:
        first: Any = tuples[0]._origin
        if self.timed and first.component not in self.host.plan.timed:
            for origin in {tup._origin for tup in tuples}:
                origin.times = [self.present()] * len(origin.load_times())
        if first.history and first.task not in self._transient_senders:
            self.settled = False
        self._before(tuples)
        runs = [tuples]
        if self._batches and self._splits_by_time:
            # What a call emits has one event time.
            runs = _divided(runs, attrgetter("timestamp"))
        if self._batches and self._time.watermark < self._time.furthest:
            runs = _divided(runs, self._watermark_for)
        for run in runs:
            super()._handle(run, None)
        self._after()

    def _before(self, inputs: list[Tuple] | Batch) -> None:
        if self.tables:
            self.tables.enter(inputs)

    def _after(self) -> None:
        if self._gathers and self._gathered_since is None:
            self._gathered_since = self.monotonic()
        if self.tables:
            if self._async_calls and self.tables.is_full():
                self.take_turn()
            self.tables.leave()
            self._time.fire_due()

    def _emit_gathered(self) -> None:
        behind = self._time.held_at < self._time.watermark and not self.end_sent
        if (behind or self._gathered_since is not None) and self.component is not None:
            self._gathered_since = None
            if (error := self.aside("emit_gathered", (), self.present())) is not None:
                self.give_up(error, "raised in emit_gathered")
                raise Stopping
            if behind:
                self._time.pass_on()

    def _process_each(self, tuples: list[Tuple]) -> None:
        cursor, remaining = self.cursor, iter(tuples)
        while True:
            process = self._process
            try:
                for tup in remaining:
                    cursor.tup = tup
                    cursor.traced = False
                    process(tup)
                return
            except Exception as raised:
                error: Exception | None = raised
                self.calls.check_traces(raised)
            if (
                self._reopen(tup)
                and self.component.auto_fail
                and not self.is_request(tup.component)
            ):
                error = self._persist(partial(self._process_again, tup), error)
            if error is not None:
                self._reopen(tup)
                self.raised(tup, error)

    def _persist(self, call: Callable[[], Any], error: Any) -> Exception | None:
        """Where waiting has just failed to help, each bad record would stop the flow for seconds.
        So those wait in the queue, and others pass them."""
        if self.calls.has_been_in_vain(error):
            return error  # type: ignore[no-any-return]
        if (last := self.calls.persist(call, error)) is not None:
            self._failures.exhausted.add(id(last))
        return last

    def _reopen(self, tup: Tuple) -> bool:
        """An ack is undone with the rest of a call that raised."""
        if tup._state == ACKED:
            tup._state = OPEN
        return tup._state == OPEN

    def _process_again(self, tup: Tuple) -> None:
        self._reopen(tup)
        restore(tup)
        self.calls.once(self._hook, tup)

    def _without_input(self, hook: str, *arguments: Any) -> Any:
        if hook in ("process_tick", "on_signal"):
            if (error := self.aside(hook, arguments, self.present())) is not None:
                raise error
            return None
        self._no_input._origin.times = [self.present()]
        if self.capture.lanes:
            self.capture.lanes.marked = None
        if self.tables:
            self.tables.enter()
        result = super()._without_input(hook, *arguments)
        if self.tables:
            self.tables.leave()
        return result


def _divided(runs: list[list[Tuple]], by: Callable[[Tuple], float]) -> list[list[Tuple]]:
    return [list(same) for run in runs for _, same in groupby(run, by)]
