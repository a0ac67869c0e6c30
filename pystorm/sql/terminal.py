"""Runs statements for a terminal or a pipe: rows to stdout, and all else to stderr."""

import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any, BinaryIO

import pyarrow as pa

from pystorm.sql.output import FORMATS, printable
from pystorm.sql.session import Job, Progress, Result, Session

_QUIET_SECS = 0.5
_TICK_SECS = 0.1
_BAR = 24
_ERASE = "\r\x1b[K"


class Terminal:
    def __init__(self, session: Session, format: str, out: BinaryIO) -> None:
        self.session, self.format, self._out = session, format, out
        self._writing = threading.Lock()
        self._drawn = False

    def run(self, statement: Any) -> int | None:
        """Returns the number of rows, if it has a result. Ctrl-C makes it raise `Cancelled`."""
        job = Job(lambda text: self.say(f"Warning: {text}"), self.say)
        outcome, presses, began = Future[int | None](), list[int](), time.monotonic()

        def work() -> None:
            try:
                with job:
                    rows = self._write(self.session.execute(statement, job), job)
                outcome.set_result(rows)
            except BaseException as error:
                outcome.set_exception(error)

        before = signal.signal(signal.SIGINT, lambda number, _: presses.append(number))
        try:
            threading.Thread(target=work, name="statement", daemon=True).start()
            while not wait([outcome], _TICK_SECS).done:
                if len(presses) > 2:
                    # The user's own code can block for ever.
                    os._exit(128 + signal.SIGINT)
                if presses:
                    job.cancel()
                if (secs := time.monotonic() - began) > _QUIET_SECS and sys.stderr.isatty():
                    self._draw(Progress("Cancelling") if presses else job.progress(), secs)
        finally:
            signal.signal(signal.SIGINT, before)
            self._erase()
        return outcome.result()

    def say(self, text: str) -> None:
        with self._writing:
            self._erase()
            print(*map(printable, text.split("\n")), sep="\n", file=sys.stderr, flush=True)

    def _write(self, result: Result | None, job: Job) -> int | None:
        if result is None:
            return None
        rows = 0

        def counted() -> Iterator[pa.RecordBatch]:
            nonlocal rows
            for batch in result.batches:
                rows += len(batch)
                yield batch

        # A terminal takes its time, and Ctrl-C must not wait for megabytes to scroll by.
        step = 1 << 14 if self._out.isatty() else 1 << 30
        for data in FORMATS[self.format](Result(result.schema, counted())):
            start = 0
            while start < len(data):
                job.check()
                stop = data.find(b"\n", start + step) + 1 or len(data)
                with self._writing:
                    self._erase()
                    self._out.write(data[start:stop])
                    self._out.flush()
                start = stop
        return rows

    def _draw(self, progress: Progress | None, secs: float) -> None:
        doing, share = (progress.doing, progress.share) if progress else ("Working", None)
        done = round(_BAR * (share or 0))
        bar = "" if share is None else f" [{'#' * done:.<{_BAR}}] {share:4.0%}"
        line = f"{printable(doing)}{bar} {secs:.0f} s. Ctrl-C cancels."
        with suppress(OSError):
            line = line[: (os.get_terminal_size(2).columns or 80) - 1]
        # A pager that is not reading holds the lock, and has the screen.
        if self._writing.acquire(blocking=False):
            print(_ERASE, line, sep="", end="", file=sys.stderr, flush=True)
            self._drawn = True
            self._writing.release()

    def _erase(self) -> None:
        if self._drawn:
            print(_ERASE, end="", file=sys.stderr, flush=True)
            self._drawn = False
