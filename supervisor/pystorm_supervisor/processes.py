"""Workers as processes: those that this supervisor starts, and those that it finds running."""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

import msgspec

from pystorm.cluster.messages import Launch


class Handle(Protocol):
    """A worker that was started."""

    pid: int
    ending: str | None
    """How it ended, in words; None while it runs."""

    def kill(self) -> None: ...


class _Process:
    pid: int
    ending: str | None = None

    def kill(self) -> None:
        """End the worker and whatever it has started."""
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)

    def _watch(self, wait: Callable[[], str], on_exit: Callable[[], None]) -> None:
        def await_exit() -> None:
            ending = wait()
            self.kill()
            self.ending = ending
            on_exit()

        threading.Thread(target=await_exit, name=f"worker {self.pid}", daemon=True).start()


class WorkerProcess(_Process):
    def __init__(
        self,
        launch: Launch,
        launch_file: Path,
        code_file: Path,
        on_exit: Callable[[], None],
        *,
        output: tuple[int, int] | None = None,
        python: str | Path = sys.executable,
        tied: bool = True,
        explain: Callable[[int], str] = lambda status: "",
        **options: Any,
    ) -> None:
        """A `tied` worker ends when this process does. `output` replaces its stdout and stderr.

        `explain` may add to what an exit status says, and `options` go to `Popen`.
        """
        launch_file.write_bytes(msgspec.json.encode(launch))
        lifeline = os.pipe() if tied else ()
        stdout, stderr = output or (None, None)
        # -P keeps the working directory from shadowing modules before the bundle sets the path.
        command = [python, "-P", "-m", "pystorm.worker", launch_file, code_file, *lifeline[:1]]
        process = subprocess.Popen(
            list(map(str, command)),
            stdout=stdout,
            stderr=stderr,
            pass_fds=lifeline[:1],
            # Ctrl-C must reach only the parent, which decides what becomes of its workers.
            start_new_session=True,
            **options,
        )
        self.pid = process.pid

        def wait() -> str:
            status = process.wait()
            for end in lifeline:
                os.close(end)
            names = {number.value: number.name for number in signal.Signals}
            how = (
                f"killed by {names.get(-status, -status)}"
                if status < 0
                else f"exit status {status}"
            )
            return how + explain(status)

        self._watch(wait, on_exit)


class AdoptedProcess(_Process):
    """A worker of this supervisor's predecessor. Its exit status goes to another parent."""

    def __init__(
        self, process: Any, on_exit: Callable[[], None], explain: Callable[[int], str]
    ) -> None:
        import psutil

        self.pid = process.pid

        def wait() -> str:
            with suppress(psutil.NoSuchProcess):
                while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                    with suppress(psutil.TimeoutExpired):
                        process.wait(0.2)
            return "ended" + explain(-signal.SIGKILL)

        self._watch(wait, on_exit)
