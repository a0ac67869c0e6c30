"""The base of sources whose input comes on other threads and cannot be read again."""

import threading

from pystorm.flume.events import Events
from pystorm.flume.source import Source

_EVENT_BYTES = 100


class InboxSource(Source):
    """Its threads `post` events, which are never refused: a full channel makes them wait."""

    inbox_bytes = 1 << 20

    def open(self) -> None:
        self.turn = threading.RLock()
        """For posting, and the work before it: many busy threads only hinder each other."""
        self._room = threading.Condition()
        self._posted: list[Events] = []
        self._posted_bytes = 0
        self._ending = False

    def end_input(self) -> None:
        """Stop the threads. They may post what they have, and no longer wait."""

    def post(self, events: Events) -> None:
        size = sum(map(len, events.bodies)) + _EVENT_BYTES * len(events)
        with self.turn, self._room:
            self._room.wait_for(lambda: self._posted_bytes < self.inbox_bytes or self._ending)
            self._posted.append(events)
            self._posted_bytes += size
        self.wake()

    def read(self) -> tuple[Events, None] | None:
        return (self._collect(), None) if self._posted else None

    def stop(self) -> Events:
        with self._room:
            self._ending = True
            self._room.notify_all()
        self.end_input()
        return self._collect()

    def _collect(self) -> Events:
        with self._room:
            posted, self._posted, self._posted_bytes = self._posted, [], 0
            self._room.notify_all()
        return Events.joined(posted)
