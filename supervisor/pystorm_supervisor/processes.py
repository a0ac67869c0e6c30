"""Starts workers as processes."""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Protocol

import msgspec

from pystorm.cluster.messages import Launch


class Handle(Protocol):
    """A worker that was started."""

    pid: int
    ending: str | None
    """How it ended, in words; None while it runs."""

    def kill(self) -> None: ...


class WorkerProcess:
    def __init__(
        self,
        launch: Launch,
        code_file: Path,
        on_exit: Callable[[], None],
        output: tuple[int, int] | None = None,
    ) -> None:
        """The worker ends when this process does. `output` replaces its stdout and stderr."""
        self._launch_file = code_file.with_name(f"{launch.generation}.json")
        self._launch_file.write_bytes(msgspec.json.encode(launch))
        their_end, self._lifeline = os.pipe()
        stdout, stderr = output or (None, None)
        arguments = [self._launch_file, code_file, str(their_end)]
        self._process = subprocess.Popen(
            # -P keeps the working directory from shadowing modules before the bundle sets the path.
            [sys.executable, "-P", "-m", "pystorm.worker", *arguments],  # type: ignore[list-item]
            stdout=stdout,
            stderr=stderr,
            pass_fds=[their_end],
            # Ctrl-C must reach only the parent, which drains the topology.
            start_new_session=True,
        )
        os.close(their_end)
        self.pid = self._process.pid
        self.ending: str | None = None
        threading.Thread(target=self._await_exit, args=(on_exit,), daemon=True).start()

    def kill(self) -> None:
        """End the worker and whatever it has started."""
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)

    def _await_exit(self, on_exit: Callable[[], None]) -> None:
        status = self._process.wait()
        self.kill()
        os.close(self._lifeline)
        self._launch_file.unlink(missing_ok=True)
        names = {number.value: number.name for number in signal.Signals}
        self.ending = (
            f"killed by {names.get(-status, -status)}" if status < 0 else f"exit status {status}"
        )
        on_exit()
