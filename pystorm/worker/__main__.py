"""A worker process: `python -m pystorm.worker LAUNCH_FILE CODE_FILE LIFELINE_FD`."""

import gc
import logging
import os
import shutil
import signal
import sys
import threading
from pathlib import Path

import msgspec

from pystorm.cluster.messages import Launch
from pystorm.topology.builder import Topology
from pystorm.topology.settings import read_settings
from pystorm.worker import bundle
from pystorm.worker.logs import log_to
from pystorm.worker.worker import run_worker

# A thread that wakes waits this long for the interpreter, so it sets the latency. But each switch
# costs tens of microseconds, which buys nothing while tuples are queueing anyway.
_SWITCH_SECS = 0.0005
_SWITCH_SECS_WHEN_BEHIND = 0.01
# Batches make short-lived objects by the thousand, and next to none of them form cycles.
_GC_THRESHOLDS = 50_000, 20, 100


def _end_with_parent(lifeline: int, folder: Path) -> None:
    """The pipe closes however the parent ends. The group holds what user code has started."""
    os.read(lifeline, 1)
    shutil.rmtree(folder, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)


def _pace(behind: bool) -> None:
    sys.setswitchinterval(_SWITCH_SECS_WHEN_BEHIND if behind else _SWITCH_SECS)


def main(launch_file: Path, code_file: Path, lifeline: int) -> None:
    os.set_inheritable(lifeline, False)
    threading.Thread(
        target=_end_with_parent, args=(lifeline, launch_file.parent), daemon=True
    ).start()
    sys.stdout.reconfigure(line_buffering=True, write_through=False)  # type: ignore[union-attr]
    _pace(behind=False)
    gc.set_threshold(*_GC_THRESHOLDS)

    def load() -> Topology:
        topology = bundle.load(code_file.read_bytes())
        log_to(logging.StreamHandler(), read_settings(topology.config).log_level)
        gc.freeze()
        return topology

    run_worker(msgspec.json.decode(launch_file.read_bytes(), type=Launch), load, pace=_pace)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]))
