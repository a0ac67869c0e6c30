"""One topic's part in a query: read on every core into files, and then offered as a table.

The types are known only once everything has been read, so rows cannot flow straight into the
query. The files have no names, and so vanish with the process however it ends.
"""

import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path

from pystorm.connectors.kafka import ranges as kafka
from pystorm.sql.drill.child import Child
from pystorm.sql.drill.messages import too_wide
from pystorm.sql.drill.pieces import Order, Piece, Report, read
from pystorm.sql.drill.pushdown import Ranges
from pystorm.sql.drill.shapes import Shape
from pystorm.sql.resources import cores
from pystorm.sql.session import Job, Progress

_LEAST_SHARE, _MOST_SHARE = 20_000, 1_000_000
# A process takes about this long to start, and in that time this one reads about so many messages.
_START_SECS, _START_MESSAGES = 0.4, 500_000


class Scan:
    def __init__(self, topic: str, ranges: Ranges, order: Order, folder: Path, job: Job) -> None:
        self.topic, self._order, self._folder, self._job = topic, order, folder, job
        self.pieces: list[Piece] = []
        self.shape = Shape(classes={dict})
        self.messages = self.skipped = 0
        self.keyed = False
        self.names: list[str] = []
        """Of some fields, wanted or not."""
        self._unread = deque(ranges.items())
        self._total = self.remaining = sum(map(len, ranges.values()))
        self._allowance = 0
        self._lock = threading.Lock()
        self._own_file = self._new_file()

    def advance(self, most: int | None = None) -> None:
        """Reads so many more offsets, or all."""
        self._allowance = min(self.remaining, most or self.remaining)
        self._job.progress = lambda: Progress(
            f"Reading {self.topic}", self.messages / (self._total or 1)
        )
        # A function in the user's main script does not exist in another process.
        wanted = 0 if self._order.options.reader.startswith("__main__") else cores() - 1
        began, helpers = time.monotonic(), dict[Future[None], Child]()
        with ThreadPoolExecutor(wanted or 1, "scan") as threads:
            try:
                for _ in self._read_shares(partial(read, self._order), self._own_file):
                    self._job.check()
                    late = time.monotonic() - began > _START_SECS
                    worth = self._allowance // (_LEAST_SHARE if late else _START_MESSAGES)
                    while len(helpers) < min(wanted, worth):
                        child = Child([file := self._new_file()])
                        helpers[threads.submit(self._help, child, file)] = child
                    for helper in filter(Future.done, helpers):
                        helper.result()
                for helper, child in helpers.items():
                    with self._job.stopped_by(child.process.kill):
                        helper.result()
            finally:
                for child in helpers.values():
                    child.process.kill()
        self.pieces.sort()
        self._job.progress = lambda: None

    def _help(self, child: Child, file: int) -> None:
        with closing(child):
            deque(self._read_shares(partial(child.run, read, self._order), file), 0)

    def _read_shares(
        self, reader: Callable[[kafka.Ranges, int], Iterator[Report | None]], file: int
    ) -> Iterator[None]:
        while share := self._take_share():
            with closing(reader(share, file)) as reports:  # type: ignore[type-var]
                for report in reports:
                    if report:
                        self._note(report)
                    yield

    def _take_share(self) -> kafka.Ranges:
        """Shares shrink toward the end, so that the readers finish together."""
        with self._lock:
            size = min(max(self._allowance // (3 * cores()), _LEAST_SHARE), _MOST_SHARE)
            size, share = min(size, self._allowance), {}
            self._allowance -= size
            self.remaining -= size
            while size:
                index, offsets = self._unread.popleft()
                share[self.topic, index] = taken = offsets[:size]
                if rest := offsets[size:]:
                    self._unread.append((index, rest))
                size -= len(taken)
            return share

    def _note(self, report: Report) -> None:
        with self._lock:
            self.pieces.append(report.piece)
            self.shape.merge(report.shape)
            self.messages += report.messages
            self.skipped += report.skipped
            self.keyed |= report.keyed
            self.names = max(self.names, report.names, key=len)
        if self.shape.sprawling:
            raise too_wide(self.topic)

    def _new_file(self) -> int:
        return self._job.enter_context(tempfile.TemporaryFile(dir=self._folder)).fileno()
