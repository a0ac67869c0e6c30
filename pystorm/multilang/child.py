"""A hosted program and its three pipes, served by the task's own thread without ever blocking."""

import logging
import os
import select
import shlex
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence

from pystorm.multilang.keeper import Keeper
from pystorm.multilang.wire import Message, Reader, quote
from pystorm.topology.errors import PystormError

_READ_BYTES = 1 << 18
_SHOWN_BYTES = 1200
_LONGEST_LINE_BYTES = 1 << 16
_EXIT_SECS = 2.0


class ShellError(PystormError):
    """A hosted program has died, hung, broken the protocol or reported an error."""


class Child:
    def __init__(
        self, argv: Sequence[str], cwd: str, env: Mapping[str, str], logger: logging.Logger
    ) -> None:
        self._name = shlex.join(argv)[:200]
        self._logger = logger
        self._keeper = Keeper()
        stdin, self._stdin = os.pipe()
        self._stdout, stdout = os.pipe()
        self._stderr, stderr = os.pipe()
        self._own_ends = [self._stdin, self._stdout, self._stderr]
        try:
            self._process = subprocess.Popen(
                argv,
                stdin=stdin,
                stdout=stdout,
                stderr=stderr,
                cwd=cwd,
                env=env,
                process_group=self._keeper.group,
            )
        except (OSError, ValueError) as error:
            self._release()
            raise ShellError(f"`{self._name}` cannot be started: {error}.") from None
        finally:
            for end in (stdin, stdout, stderr):
                os.close(end)
        self._poll = select.poll()
        for end in self._own_ends:
            os.set_blocking(end, False)
            self._poll.register(end, 0 if end == self._stdin else select.POLLIN)
        self._reader = Reader(Message)
        self._put_back: list[Message] = []
        self._unsent = bytearray()
        self._stderr_line = self._stderr_tail = b""
        self._stdin_open = self._stdout_open = True
        self._moved_at = time.monotonic()

    @property
    def quiet_secs(self) -> float:
        """How long it has been since it said anything, or was told anything."""
        return time.monotonic() - self._moved_at

    def send(self, data: bytes) -> None:
        self._unsent += data
        self._write()

    def receive(self, wait_secs: float) -> list[Message]:
        """What it has said. Once all of that is out, raises if it has ended or written garbage."""
        if self._put_back:
            messages, self._put_back = self._put_back, []
            return messages
        if garbage := self._reader.garbage:
            raise self.fault(
                f"wrote what is no multilang message: {garbage}. Other output belongs on stderr"
            )
        if not self._stdout_open:
            raise self.fault(self._ending())
        messages = self._serve(wait_secs)
        # Something that it started may keep its pipes open.
        if not messages and self._process.poll() is not None:
            messages = self._serve(0)
            self._stdout_open &= bool(messages)
        return messages

    def put_back(self, messages: list[Message]) -> None:
        self._put_back = messages

    def fault(self, problem: str) -> ShellError:
        """End it, and say why."""
        self.kill()
        text = f"`{self._name}` {problem}."
        if self._reader.unread.strip() and not self._reader.garbage:
            text += f" Its last output has no line `end`: {quote(self._reader.unread)}."
        if stderr := self._stderr_tail.decode(errors="replace").strip():
            text += f" Its stderr ends with:\n{stderr}"
        return ShellError(text)

    def close(self) -> None:
        """The end of its input asks it to exit."""
        if self._stdin_open:
            self._stop_writing()
        deadline = time.monotonic() + _EXIT_SECS
        while self._own_ends and self._process.poll() is None and time.monotonic() < deadline:
            self._serve(0.005)
        self.kill()

    def kill(self) -> None:
        if self._own_ends:
            self._process.kill()
            self._process.wait()
            self._read_stderr()
            self._log(self._stderr_line)
            self._release()

    def _release(self) -> None:
        self._keeper.close()
        self._stdin_open = False
        while self._own_ends:
            os.close(self._own_ends.pop())

    def _serve(self, wait_secs: float) -> list[Message]:
        messages = []
        for end, events in self._poll.poll(wait_secs * 1000):
            if end == self._stderr:
                if not self._read_stderr():
                    self._poll.unregister(end)
            elif end != self._stdout:
                self._write() if events == select.POLLOUT else self._stop_writing()
            elif data := os.read(end, _READ_BYTES):
                if messages := self._reader.feed(data):
                    self._moved_at = time.monotonic()
            else:
                self._stdout_open = False
                self._poll.unregister(end)
        return messages

    def _write(self) -> None:
        if not self._stdin_open:
            return
        try:
            del self._unsent[: os.write(self._stdin, self._unsent)]
            self._moved_at = time.monotonic()
        except BlockingIOError:
            pass
        except BrokenPipeError:
            self._stop_writing()
            return
        self._poll.modify(self._stdin, select.POLLOUT if self._unsent else 0)

    def _stop_writing(self) -> None:
        self._stdin_open = False
        self._poll.unregister(self._stdin)
        self._own_ends.remove(self._stdin)
        os.close(self._stdin)

    def _read_stderr(self) -> bool:
        """Returns whether there may be more."""
        try:
            data = os.read(self._stderr, _READ_BYTES)
        except BlockingIOError:
            return True
        self._stderr_tail = (self._stderr_tail + data)[-_SHOWN_BYTES:]
        *lines, self._stderr_line = (self._stderr_line + data).split(b"\n")
        if len(self._stderr_line) > _LONGEST_LINE_BYTES:
            lines, self._stderr_line = [*lines, self._stderr_line], b""
        for line in lines:
            self._log(line)
        return bool(data)

    def _log(self, line: bytes) -> None:
        if line.strip():
            self._logger.info("stderr: %s", line.decode(errors="replace"))

    def _ending(self) -> str:
        try:
            status = self._process.wait(_EXIT_SECS)
        except subprocess.TimeoutExpired:
            return "closed its stdout"
        if status < 0:
            return f"was killed by signal {-status} ({signal.strsignal(-status)})"
        return f"exited with status {status}"
