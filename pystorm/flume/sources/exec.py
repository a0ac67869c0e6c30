"""A source of the lines that a command writes."""

import os
import select
import signal
import subprocess
import threading
import time
from collections.abc import Sequence
from contextlib import closing

from pystorm.flume import keys
from pystorm.flume.events import Events
from pystorm.flume.keys import Key, Keys
from pystorm.flume.sources.inbox import InboxSource
from pystorm.flume.sources.letters import keep_line, keep_overlong
from pystorm.formats.text_decoder import split_lines
from pystorm.multilang.keeper import Keeper
from pystorm.topology.errors import PystormError
from pystorm.topology.limits import MAX_TUPLE_BYTES

_READ_BYTES = 1 << 18
_SHOWN_BYTES = 1200
_EXIT_SECS = 1.0
_LOOK_MS = 250


class ExecSource(InboxSource):
    """`command` is split at whitespace, unless there is a `shell` such as `/bin/sh -c`.

    Lines are passed on as soon as they come, so within any `batch_timeout`. While the channel is
    full, the command waits in its own writes.
    """

    keys = Keys(
        command="command",
        shell="shell",
        restart="restart",
        restart_throttle=Key("restartThrottle", keys.millis),
        log_stderr="logStdErr",
        batch_size=Key("batchSize", keys.positive),
        batch_timeout=Key("batchTimeout", keys.millis),
        charset=Key("charset", keys.utf8),
    )

    def __init__(
        self,
        command: str | Sequence[str],
        shell: str | None = None,
        restart: bool = False,
        restart_throttle: float = 10.0,
        log_stderr: bool = False,
        batch_size: int = 20,
        batch_timeout: float = 3.0,
        charset: str = "utf-8",
    ) -> None:
        if isinstance(command, str):
            command = [*shell.split(), command] if shell else command.split()
        self._argv = list(command)
        self._restart = restart
        self._throttle_secs = restart_throttle
        self._log_stderr = log_stderr

    def open(self) -> None:
        super().open()
        self._stop_asked = threading.Event()
        self._thread = threading.Thread(target=self._run, args=self._start(), daemon=True)
        self._thread.start()

    def end_input(self) -> None:
        self._stop_asked.set()
        self._thread.join()

    def _start(self) -> tuple[Keeper, subprocess.Popen[bytes]]:
        keeper, pipe = Keeper(), subprocess.PIPE
        try:
            return keeper, subprocess.Popen(
                self._argv,
                stdin=subprocess.DEVNULL,
                stdout=pipe,
                stderr=pipe,
                process_group=keeper.group,
            )
        except (OSError, ValueError) as error:
            keeper.close()
            raise PystormError(
                f"The command {self._argv[0]!r} cannot be started: {error}. "
                "For pipes, quotes or variables, set shell = /bin/sh -c."
            ) from None

    def _run(self, keeper: Keeper, process: subprocess.Popen[bytes]) -> None:
        self._follow(keeper, process)
        while self._restart and not self._stop_asked.wait(self._throttle_secs):
            try:
                self._follow(*self._start())
            except (PystormError, OSError) as error:
                self.logger.error("%s", error)

    def _follow(self, keeper: Keeper, process: subprocess.Popen[bytes]) -> None:
        self._line, self._skipping, self._said = bytearray(), False, b""
        with process, closing(keeper):
            self._read_pipes(keeper, process)
            while process.poll() is None and not self._stop_asked.wait(0.01):
                pass
        stopped = self._stop_asked.is_set()
        if self._line and stopped and process.returncode < 0:
            keep_line(self, {}, self._line, "The command was stopped in the middle of a line.")
        elif self._line:
            self.post(Events([bytes(self._line)]))
        if not stopped:
            said = self._said.decode(errors="replace").strip()
            (self.logger.warning if process.returncode else self.logger.info)(
                "The command has ended with status %d, and %s.%s",
                process.returncode,
                "will run again" if self._restart else "restart is not set",
                f" Its stderr ends with: {said}" if said and process.returncode else "",
            )

    def _read_pipes(self, keeper: Keeper, process: subprocess.Popen[bytes]) -> None:
        """Until they close. What a stopped command has written cannot be had again."""
        assert process.stdout and process.stderr
        takers = {process.stdout.fileno(): self._output, process.stderr.fileno(): self._errors}
        poll, deadline = select.poll(), None
        for pipe in takers:
            poll.register(pipe, select.POLLIN)
        while takers and (deadline is None or time.monotonic() < deadline):
            if deadline is None and self._stop_asked.is_set():
                deadline = time.monotonic() + _EXIT_SECS
                keeper.send(signal.SIGTERM)
            for pipe, _ in poll.poll(_LOOK_MS):
                if data := os.read(pipe, _READ_BYTES):
                    takers[pipe](data)
                else:
                    poll.unregister(pipe)
                    del takers[pipe]

    def _output(self, data: bytes) -> None:
        if self._skipping:
            _, ended, data = data.partition(b"\n")
            self._skipping = not ended
        if end := data.rfind(b"\n") + 1:
            self.post(Events(split_lines(bytes(self._line) + data[:end], lone_cr=False)))
            self._line.clear()
        self._line += data[end:]
        if len(self._line) > MAX_TUPLE_BYTES:
            keep_overlong(self, {}, self._line, "A line of the command")
            self._line, self._skipping = bytearray(), True

    def _errors(self, data: bytes) -> None:
        self._said = (self._said + data)[-_SHOWN_BYTES:]
        for line in data.splitlines() if self._log_stderr else ():
            self.logger.info("stderr: %s", line.decode(errors="replace"))
