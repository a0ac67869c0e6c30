"""A hosted component's end of the pipes, and its logging through them."""

import io
import logging
import threading
from collections import deque
from collections.abc import Callable
from typing import IO, Any

from pystorm.multilang.wire import LEVELS, Reader, StormWentAwayError, encode
from pystorm.topology.secret import redact

_READ_BYTES = 1 << 16
_READ_AHEAD = 1024


class Outlet:
    """Any thread may send."""

    def __init__(self, stream: IO[Any]) -> None:
        self._stream = getattr(stream, "buffer", stream)
        self.lock = threading.RLock()

    def send_message(self, message: Any) -> None:
        data = encode([message])
        with self.lock:
            try:
                self._stream.write(data.decode() if self._is_text else data)
                self._stream.flush()
            except BrokenPipeError:
                raise StormWentAwayError from None

    @property
    def _is_text(self) -> bool:
        return isinstance(self._stream, io.TextIOBase)


class Inlet:
    """A thread reads, so that a command can be awaited with a deadline, and task ids by another."""

    def __init__(self, stream: IO[Any]) -> None:
        self._stream = getattr(stream, "buffer", stream)
        self._commands = deque[Any]()
        self._task_ids = deque[Any]()
        self._changed = threading.Condition()
        self._awaits_ids = self._interrupted = False
        self._ending: Exception | None = None
        threading.Thread(target=self._read, name="multilang input", daemon=True).start()

    def command(self, wait_secs: float | None = None) -> Any:
        """None if none comes in time, or before an `interrupt`."""
        with self._changed:
            command = self._next(self._commands, wait_secs, lambda: self._interrupted)
            self._interrupted = False
            return command

    def interrupt(self) -> None:
        """From any thread: end the wait for a command, or else spare the next one its wait."""
        with self._changed:
            self._interrupted = True
            self._changed.notify_all()

    def task_ids(self) -> Any:
        # They come behind whatever commands the host has already written.
        self._awaits_ids = True
        try:
            return self._next(self._task_ids, None, lambda: False)
        finally:
            self._awaits_ids = False

    def _next(self, queue: deque[Any], wait_secs: float | None, give_up: Callable[[], bool]) -> Any:
        with self._changed:
            if not queue:
                self._changed.notify_all()
                self._changed.wait_for(lambda: queue or self._ending or give_up(), wait_secs)
            if not queue and self._ending:
                raise self._ending
            return queue.popleft() if queue else None

    def _read(self) -> None:
        reader, read = Reader(object), getattr(self._stream, "read1", self._stream.read)
        try:
            while not reader.garbage and (data := read(_READ_BYTES)):
                messages = reader.feed(data.encode() if isinstance(data, str) else data)
                with self._changed:
                    for each in messages:
                        (self._task_ids if type(each) is list else self._commands).append(each)
                    self._changed.notify_all()
                    self._changed.wait_for(
                        lambda: self._awaits_ids or len(self._commands) < _READ_AHEAD
                    )
        finally:
            with self._changed:
                self._ending = reader.garbage or StormWentAwayError()
                self._changed.notify_all()


class StormHandler(logging.Handler):
    """Sends log records to the host, through anything that has `send_message`."""

    def __init__(self, serializer: Any) -> None:
        super().__init__()
        self.serializer = serializer

    def emit(self, record: logging.LogRecord) -> None:
        level = max((n for n, each in enumerate(LEVELS) if each <= record.levelno), default=0)
        try:
            text = printable(self.format(record))
            self.serializer.send_message({"command": "log", "msg": text, "level": level})
        except StormWentAwayError:
            pass
        except Exception:
            self.handleError(record)


class LogStream(io.TextIOBase):
    """Stands in for stdout, which belongs to the protocol."""

    def __init__(self, logger: logging.Logger) -> None:
        self.logger = logger
        self._line = ""

    def write(self, text: str) -> int:
        *lines, self._line = (self._line + text).split("\n")
        for line in filter(str.strip, lines):
            self.logger.info("%s", line)
        return len(text)

    def flush(self) -> None:
        self.write("\n")


def printable(text: str) -> str:
    return redact(text).encode(errors="backslashreplace").decode()
