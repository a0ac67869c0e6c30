"""A worker process: `python -m pystorm.worker LAUNCH_FILE CODE_FILE [LIFELINE_FD]`."""

import faulthandler
import gc
import logging
import os
import shutil
import signal
import sys
import threading
from contextlib import suppress
from logging.handlers import RotatingFileHandler
from pathlib import Path
from time import monotonic

import msgspec

from pystorm.cluster import pickling
from pystorm.cluster.log_folder import local_logs, worker_log
from pystorm.cluster.messages import Launch, WorkerStatus
from pystorm.topology.builder import Topology
from pystorm.topology.settings import read_settings
from pystorm.worker.allocation import tune_allocation
from pystorm.worker.logs import STACK_SIGNAL, ErrorEcho, RollingOutput, log_to
from pystorm.worker.worker import Surroundings, run_worker

# A thread that wakes waits this long for the interpreter, so it sets the latency. But each switch
# costs tens of microseconds, which buys nothing while tuples are queueing anyway.
_SWITCH_SECS = 0.0005
_SWITCH_SECS_WHEN_BEHIND = 0.01
_EXIT_SECS = 2.0


def _calm_threads() -> None:
    # Or else NumPy's threads, one for each core, spin for 0.1 s after it is imported.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "20")
    # Or else a thread that wakes takes the core from one that holds an interpreter lock, only to
    # wait for that lock. Its share of the CPU stays the same.
    with suppress(OSError):
        if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


class OwnProcess(Surroundings):
    def __init__(self, launch: Launch, code_file: Path) -> None:
        self._launch, self._site = launch, launch.site
        self._code_file = code_file
        self._echo = ErrorEcho()
        self._output: RollingOutput | None = None
        self._failed = False
        sys.stdout.reconfigure(line_buffering=True, write_through=False, errors="backslashreplace")  # type: ignore[union-attr]
        tune_allocation()
        _calm_threads()
        faulthandler.enable()
        if self._site:
            # The handler needs no interpreter lock, so it works while a call holds that.
            stack_file = os.open(self._site.stack_file, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
            faulthandler.register(STACK_SIGNAL, stack_file)

    def load(self) -> Topology:
        topology = pickling.load(self._code_file.read_bytes())
        site = self._site
        topology = topology.with_config(site.config if site else {}, {})
        settings = read_settings(topology.config)
        log_to(logging.StreamHandler(), settings.log_level, dated=site is not None)
        if site:
            self._output = RollingOutput(
                Path(site.log_file), settings.log_max_bytes, settings.log_backups
            )
        else:
            launch = self._launch
            path = local_logs(launch.sockets) / worker_log(
                launch.topology_id, launch.place.slot.port
            )
            file = RotatingFileHandler(
                path, "a", settings.log_max_bytes, 1, "utf-8", errors="backslashreplace"
            )
            log_to(file, settings.log_level, dated=True, keep=True)
        gc.freeze()
        return topology

    def pace(self, behind: bool) -> None:
        sys.setswitchinterval(_SWITCH_SECS_WHEN_BEHIND if behind else _SWITCH_SECS)

    def note(self, status: WorkerStatus) -> None:
        """In local mode the command tells of errors, once for all workers."""
        if self._site:
            self._echo.echo(status.tasks, monotonic())
            if status.failure and not self._failed:
                self._failed = True
                print(status.failure, file=sys.stderr)
        if self._output:
            self._output.check()


def _end_with_parent(lifeline: int, sockets: str) -> None:
    """The pipe closes however the parent ends. The group holds what user code has started."""
    os.set_inheritable(lifeline, False)
    os.read(lifeline, 1)
    shutil.rmtree(sockets, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)


def main(launch_file: str, code_file: str, lifeline: str | None = None) -> None:
    launch = msgspec.json.decode(Path(launch_file).read_bytes(), type=Launch)
    if lifeline is not None:
        threading.Thread(
            target=_end_with_parent, args=(int(lifeline), launch.sockets), daemon=True
        ).start()
    run_worker(launch, OwnProcess(launch, Path(code_file)))
    # A thread that user code left running must not keep the process alive.
    timer = threading.Timer(_EXIT_SECS, os._exit, [0])
    timer.daemon = True
    timer.start()
    sys.stdout.flush()


if __name__ == "__main__":
    main(*sys.argv[1:])
