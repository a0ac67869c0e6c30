"""What the benchmarks share: interleaved runs, tables, cached inputs and the set-up of peers."""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import NamedTuple

import psutil
import uv

HERE = Path(__file__).resolve().parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "pystorm-benchmarks"
PYSTORM = [sys.executable, "-m", "pystorm"]
JAVA = ["java", "-Xms2g", "-Xmx2g", "-Xmn1g", "-XX:+UseParallelGC"]
RACE_COLUMNS = "Job", "Size", "pystorm", "A second", "Fastest peer", "A second", "Ratio"

sys.path.append(str(HERE.parent / "tests"))  # Its fixtures start the servers.
# Installed programs have their bytecode, so no side may have to compile at each launch.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


class Side(NamedTuple):
    name: str
    """With its guarantee, as in "Flink 2.2, no checkpoints"."""
    run: Callable[[], float]
    """Does the job once, checks the result, and returns the seconds on the clock."""


class Run(NamedTuple):
    reports: list[dict]
    """What it printed through `report.py`."""
    output: str
    launched: float
    ended: float
    peak_mb: float
    """Of all its processes together."""

    @property
    def start(self):
        return min(each["start"] for each in self.reports if "start" in each)

    @property
    def secs(self):
        return max(each["end"] for each in self.reports if "end" in each) - self.start


def parser(description):
    """With the options that every race has."""
    made = argparse.ArgumentParser(description=description)
    made.add_argument("only", nargs="*", help="parts of jobs' names; default: all")
    made.add_argument("--scale", type=float, default=1, help="multiplies every size")
    made.add_argument("--repeat", type=int, default=3)
    made.add_argument("--no-peers", action="store_true")
    return made


def wanted(job, options):
    return any(part.lower() in job.lower() for part in options.only or [""])


def named(job, options):
    """For a long job, which does not run by default."""
    return bool(options.only) and wanted(job, options)


def row(*cells):
    print("|", " | ".join(f"{c:,}" if type(c) is int else str(c) for c in cells), "|", flush=True)


def heading(*columns):
    row(*columns or RACE_COLUMNS)
    print("|---" * len(columns or RACE_COLUMNS) + "|")


def interleave(sides, repeat):
    """The median for each side's name. Every run's own figure goes to stderr."""
    runs = {side.name: [] for side in sides}
    for _ in range(repeat):
        for side in sides:
            runs[side.name].append(side.run())
            print(f"{side.name}: {runs[side.name][-1]:.3f}", file=sys.stderr, flush=True)
    return {name: median(each) for name, each in runs.items()}


def race(job, size, ours, peers, options):
    """Under `heading()`, print a row for each of our sides, beside the fastest of the peers."""
    peers = [] if options.no_peers else peers
    secs = interleave([*ours, *peers], options.repeat)
    best = min((peer.name for peer in peers), key=secs.get, default=None)
    for side in ours:
        own = secs[side.name]
        beside = (best, _rate(size, secs[best]), f"{secs[best] / own:.2f}") if best else [""] * 3
        row(job, size, side.name, _rate(size, own), *beside)


def _rate(size, secs):
    return int(float(f"{size / secs:.3g}"))


def check(right, otherwise="The result is wrong."):
    if not right:
        raise SystemExit(otherwise)


def cached(name, make):
    """A file or folder that `make(path)` makes once."""
    path, draft = CACHE / name, CACHE / f"{name}.draft"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        shutil.rmtree(draft, ignore_errors=True)
        make(draft)
        draft.rename(path)
    return path


def python_with(*packages):
    """This same interpreter, in an environment that has only these packages."""

    def make(path):
        venv = "venv", "-q", "--relocatable", "--python", sys.executable, path
        install = "pip", "install", "-q", "--compile-bytecode", "--python", path, *packages
        for step in (venv, install):
            subprocess.run([uv.find_uv_bin(), *step], check=True)

    return cached(f"python-{sys.version_info.minor}-{packages[0]}", make) / "bin/python"


def run(command, folder=None, env=(), until=None, timeout=600):
    """Run it in `folder`, with a PYSTORM_HOME of its own, to its end or until `until()`."""
    with tempfile.TemporaryDirectory(prefix="pystorm-bench-") as scratch:
        log, peak, launched = Path(scratch, "log"), 0, time.time()
        variables = {"PYSTORM_HOME": f"{scratch}/home", **dict(env)}
        with open(log, "ab") as file:
            process = psutil.Popen(
                list(map(str, command)),
                cwd=folder or scratch,
                env=os.environ | {name: str(value) for name, value in variables.items()},
                stdout=file,
                stderr=file,
            )
        try:
            while not _ended(process) and not (until and until()):
                check(time.time() < launched + timeout, f"Too slow:\n{log.read_text()[-3000:]}")
                with suppress(psutil.Error):
                    peak = max(peak, sum(each.memory_info().rss for each in _family(process)))
            ended, output = time.time(), log.read_text(errors="replace")
            check(not process.poll(), f"{command} failed:\n{output[-3000:]}")
        finally:
            for each in _family(process):
                with suppress(psutil.Error):
                    each.send_signal(signal.SIGKILL)
            process.wait()
    reports = [json.loads(line[6:]) for line in output.splitlines() if line.startswith("BENCH ")]
    return Run(reports, output, launched, ended, peak / 2**20)


def _ended(process):
    with suppress(psutil.TimeoutExpired):
        process.wait(0.2)
        return True
    return False


def _family(process):
    with suppress(psutil.Error):
        return [process, *process.children(recursive=True)]
    return []
