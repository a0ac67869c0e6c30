"""A source's way into an agent's channels: its interceptors, its selector, and the puts."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, Self

from pystorm.flume.channels.channel import Channel, Full
from pystorm.flume.events import Events
from pystorm.flume.outlet import Letters, Outlet, Receipt, Refused, events_in, letters_of
from pystorm.flume.selectors import Selector
from pystorm.flume.trouble import Trouble
from pystorm.topology.components import Spout
from pystorm.topology.errors import PystormError

Interceptor = Callable[[Events], Events]

_UNROUTABLE = "The selector maps its header to no channel, and has no default."
_WARN_SECS = 10.0


class _Put(NamedTuple):
    channel: Channel
    events: Events
    required: bool


class ChannelOutlet(Outlet):
    def __init__(
        self,
        name: str,
        interceptors: Sequence[Interceptor],
        selector: Selector,
        channels: Mapping[str, Channel],
    ) -> None:
        self._name, self._interceptors, self._selector = name, interceptors, selector
        self._channels = channels
        self.put_limit = min(channel.transaction_capacity for channel in channels.values())
        self.closed = threading.Event()
        self._waiting = deque[tuple[_Put | Letters, Receipt]]()
        self._waiting_since: float | None = None
        self._pushing = threading.Lock()
        self._in_memory = all(each.in_memory for each in channels.values())
        self.started = self._paused = False
        self._dropping: dict[Channel, float] = {}
        """Optional channels whose last put failed, and when that was last told."""
        for channel in channels.values():
            channel.on_room.append(self._room_made)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def attach(self, spout: Spout) -> None:
        super().attach(spout)
        self._trouble = Trouble(spout, f"Source {self._name!r}", "Its input has to wait.")

    def stop(self) -> None:
        self.stopping = True
        if self.started:
            self._spout.wake()

    def put(self, events: Events) -> None:
        if self.stopping or self._paused:
            raise Refused("The agent is stopping." if self.stopping else "The agent is paused.")
        if len(events) > self.put_limit:
            raise Refused(
                f"A batch of {len(events)} events exceeds the channel's transactionCapacity "
                f"({self.put_limit}). Send smaller batches, or raise it."
            )
        for step in self._steps(events):
            self._take_step(step, None, self._patience_secs(step))

    def feed(self, events: Events, receipt: Receipt) -> None:
        self._queue(list(self._steps(events)), receipt)

    def replay(self, letters: Letters, receipt: Receipt) -> None:
        """Those that found no channel have been through the interceptors."""
        fresh = events_in([each for each in letters if each[1] != _UNROUTABLE])
        others = events_in([each for each in letters if each[1] == _UNROUTABLE])
        self._queue([*self._steps(fresh), *self._routed(others, [])], receipt)

    def push(self) -> bool:
        """It never waits, so that the source hears of what has settled meanwhile."""
        with self._pushing:
            return self._push()

    def pause(self, paused: bool) -> None:
        self.started, self._paused = True, paused

    def close(self, last: Events) -> None:
        try:
            self.feed(last, Receipt(lambda: None))
            for channel in self._channels.values():
                channel.overfill()
            with self._pushing:
                while not self._push():
                    # The disk is full. They are now the channel's to deliver or to save.
                    step, receipt = self._waiting.popleft()
                    if isinstance(step, _Put):
                        step.channel.carry(step.events, receipt)
                        receipt.add(-1)
        finally:
            self.closed.set()

    def _queue(self, steps: list[_Put | Letters], receipt: Receipt) -> None:
        receipt.add(len(steps))
        self._waiting.extend((step, receipt) for step in steps)

    def _push(self) -> bool:
        while self._waiting:
            step, receipt = self._waiting[0]
            now = time.monotonic()
            # Set first: room that is made during the attempt must wake the source.
            since = self._waiting_since = self._waiting_since or now
            try:
                self._take_step(step, receipt, 0, now - since >= self._patience_secs(step))
            except Refused:
                return False
            self._waiting_since = None
            self._waiting.popleft()
            receipt.add(-1)
        return True

    def _room_made(self) -> None:
        """On a sink's thread. It refills a memory channel itself: handing over to the source and
        back for each batch of a small one would cost more than the batch."""
        if self._waiting_since and (not self._in_memory or self.push()):
            self._spout.wake()

    def _steps(self, events: Events) -> Iterator[_Put | Letters]:
        letters: Letters = []
        return self._routed(self._intercept(events, letters), letters)

    def _routed(self, events: Events, letters: Letters) -> Iterator[_Put | Letters]:
        """Puts that fit a transaction, the required first, and then any dead letters."""
        for start in range(0, len(events), self.put_limit):
            part = (
                events[start : start + self.put_limit] if len(events) > self.put_limit else events
            )
            routes = self._selector.routes(part, list(self._channels))
            for channel, chosen, required in sorted(routes, key=lambda route: not route.required):
                if channel is None:
                    letters += letters_of(chosen, _UNROUTABLE)
                else:
                    yield _Put(self._channels[channel], chosen, required)
        if letters:
            yield letters

    def _intercept(self, events: Events, letters: Letters) -> Events:
        """If an interceptor raises, each half is tried alone, down to the events at fault."""
        try:
            result = events
            for interceptor in self._interceptors:
                result = interceptor(result) if result else result
            return result
        except Exception as error:
            if half := len(events) // 2:
                halves = events[:half], events[half:]
                return Events.joined([self._intercept(each, letters) for each in halves])
            reason = f"An interceptor raised {type(error).__name__}: {error}"
            letters += letters_of(events, reason)
            return Events([])

    def _patience_secs(self, step: _Put | Letters) -> float:
        """An optional channel that has failed is not waited for again until it recovers."""
        if isinstance(step, _Put) and (step.required or step.channel not in self._dropping):
            return step.channel.keep_alive
        return 0

    def _take_step(
        self, step: _Put | Letters, receipt: Receipt | None, wait_secs: float, last_try: bool = True
    ) -> None:
        try:
            if isinstance(step, _Put):
                self._put(step, receipt, wait_secs, last_try)
            else:
                self._keep(step)
        except Full:
            raise
        except Refused as error:
            self._trouble.met(error)
            raise
        self._trouble.over()

    def _put(self, put: _Put, receipt: Receipt | None, wait_secs: float, last_try: bool) -> None:
        channel, count, spout = put.channel, len(put.events), self._spout
        try:
            channel.put(put.events, wait_secs, receipt if put.required else None, self._name)
        except Refused as error:
            dropped = last_try and not put.required
            if dropped or receipt is None:
                spout.report_counts(self._name, channel.name, failed=count)
            if not dropped:
                raise
            if (now := time.monotonic()) - self._dropping.get(channel, -_WARN_SECS) >= _WARN_SECS:
                self._dropping[channel] = now
                spout.logger.warning("%s It is optional, so it misses events.", error)
        else:
            self._dropping.pop(channel, None)
            counts = dict.fromkeys(("emitted", "transferred", "acked"), count)
            spout.report_counts(self._name, channel.name, **counts)

    def _keep(self, letters: Letters) -> None:
        try:
            self._spout.store_dead_letters(letters)
        except PystormError as error:
            raise Refused(str(error)) from None
