"""Looks after workers whose supervisor has gone: they may be running well, or be dead with it."""

import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor

import msgspec
import zmq

from pystorm.cluster.keys import Keys
from pystorm.cluster.messages import Orders, Phase
from pystorm.cluster.records import Placement, Slot
from pystorm.cluster.rpc import dial, hang_up
from pystorm.cluster.store import Store
from pystorm.cluster.tables import Tables
from pystorm.engine.frames import Envelope, encode_envelope
from pystorm.topology.errors import PystormError

_PROBE_SECS = 0.8
_TRIES = 2
_PATIENCE_SECS = 3.0
_PROBES_AT_ONCE = 64
_STOP = Orders(0, Phase.STOP, None)


class Strays:
    """`probe` and `dismiss` each have a thread, so that dead hosts hold up no verdict."""

    def __init__(self, keys: Keys, store: Store, changed: Callable[[], None]) -> None:
        self._keys = keys
        self._tables = Tables(store)
        self._dismissal_tables = Tables(store)
        self._changed = changed
        self._answered_at: dict[int, float] = {}
        self.silent: set[Slot] = set()

    def probe(self) -> None:
        """Each probe also brings the orders that the supervisor would have given."""
        supervisors = self._tables.supervisors.all()
        current = {
            place: Orders.of(record, assignment)
            for record, assignment in self._tables.assigned().values()
            for place in assignment.workers
            if place.slot.supervisor not in supervisors
        }
        answers = self._send_all(current)
        now = time.monotonic()
        self._answered_at = {
            place.id: now if answers[place] else self._answered_at.get(place.id, float("-inf"))
            for place in current
        }
        silent = {
            place.slot for place in current if now - self._answered_at[place.id] > _PATIENCE_SECS
        }
        if silent != self.silent:
            self.silent = silent
            self._changed()

    def dismiss(self) -> None:
        """A worker that has lost its place may be running, or come back, and must then stop."""
        tables = self._dismissal_tables
        supervisors = tables.supervisors.all()
        places = (place for each in tables.retired.all().values() for place in each.workers)
        self._send_all({each: _STOP for each in places if each.slot.supervisor not in supervisors})

    def _send_all(self, orders: Mapping[Placement, Orders]) -> dict[Placement, bool]:
        def send(place: Placement) -> bool:
            # One lost packet must not cost a healthy worker its memory.
            return any(self._send(place, orders[place]) for _ in range(_TRIES))

        with ThreadPoolExecutor(_PROBES_AT_ONCE) as pool:
            return dict(zip(orders, pool.map(send, orders), strict=True))

    def _send(self, place: Placement, orders: Orders) -> bool:
        """ZeroMQ's own thread shakes hands, so a worker deep in one long call still answers."""
        try:
            sockets = dial(self._keys, f"{place.host}:{place.slot.port}", zmq.PUSH, _PROBE_SECS)
        except PystormError:
            return False
        envelope = Envelope(0, place.id, 0, 0, False, False, [], msgspec.msgpack.encode(orders))
        sockets[0].send(encode_envelope(envelope))
        hang_up(*sockets, linger_ms=1000)
        return True
