"""The table that `pystorm local` keeps at the bottom of a terminal."""

import logging
import os
import sys
import threading
import time
from collections import deque
from typing import Any, Self

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from pystorm.cli.tables import make_table, plain
from pystorm.ui.display import duration
from pystorm.worker.logs import log_to

_REDRAW_SECS = 0.5
_RATE_SAMPLES = 5
_COLUMNS = (
    "component",
    ">tasks",
    ">tuples/s",
    ">tuples",
    ">p50",
    ">p99",
    ">busy",
    ">failed",
    ">dead",
)


class LiveView:
    """Whatever workers print is passed through here, so that it scrolls above the table."""

    def __init__(self) -> None:
        self._console = Console(stderr=True)
        self._live = Live(console=self._console, auto_refresh=False, redirect_stdout=False)
        self._samples: deque[tuple[float, dict[str, Any]]] = deque(maxlen=_RATE_SAMPLES)
        self._reader, self._writer = os.pipe()
        self._copier = threading.Thread(target=self._copy_output, daemon=True)
        self.worker_output = (
            self._writer if sys.stdout.isatty() else sys.stdout.fileno(),
            self._writer,
        )

    def __enter__(self) -> Self:
        self._live.start()
        self._copier.start()
        level = logging.getLevelName(logging.getLogger().level)
        log_to(logging.StreamHandler(sys.stderr), level)
        return self

    def __exit__(self, *exception: object) -> None:
        os.close(self._writer)
        self._copier.join(timeout=5)
        self._live.stop()
        log_to(logging.StreamHandler(), logging.getLevelName(logging.getLogger().level))

    def show(self, topology: dict[str, Any]) -> None:
        now, over = time.monotonic(), not topology["workers"]
        if over or not self._samples or now - self._samples[-1][0] >= _REDRAW_SECS:
            self._samples.append((now, topology["components"]))
            then, earlier = self._samples[0]
            self._live.update(render(topology, earlier, now - then), refresh=True)

    def _copy_output(self) -> None:
        rest = b""
        with open(self._reader, "rb", buffering=0) as output:
            while data := output.read(1 << 16):
                lines, newline, rest = (rest + data).rpartition(b"\n")
                if newline:
                    self._print(lines)
        if rest:
            self._print(rest)

    def _print(self, lines: bytes) -> None:
        self._console.out(lines.decode(errors="replace"), highlight=False)


def render(topology: dict[str, Any], earlier: dict[str, Any], secs: float) -> RenderableType:
    components, rows, errors = topology["components"], [], []
    for id, now in components.items():
        count = "emitted" if now["type"] == "spout" else "executed"
        before = earlier[id]
        busy = (now["busy_secs"] - before["busy_secs"]) / now["executors"] / secs if secs else 0
        rows.append(
            [
                plain(id, "red" if now["failing"] else ""),
                now["tasks"],
                f"{(now[count] - before[count]) / secs if secs else 0:,.0f}",
                f"{now[count]:,}",
                duration(now["latency_secs"]["p50"]),
                duration(now["latency_secs"]["p99"]),
                f"{min(busy, 1):.0%}" if now["type"] == "bolt" else "",
                f"{now['failed']:,}",
                f"{now['dead_letters']:,}",
            ]
        )
        for error in now["errors"][-1:]:
            line = plain(f"{id}: {error['count']:,} times {error['error'].splitlines()[0]}", "red")
            line.no_wrap, line.overflow = True, "ellipsis"
            errors.append(line)
    title = "{name}  {status}, {health}, {uptime_secs} s".format_map(topology)
    return Group(plain(title, "bold"), make_table(_COLUMNS, rows), *errors, *_progress(topology))


def _progress(topology: dict[str, Any]) -> list[RenderableType]:
    spouts = [each for each in topology["components"].values() if each["type"] == "spout"]
    if not topology["finite"]:
        return []
    known = [each["progress"] for each in spouts if each["progress"] and each["progress"][1]]
    share = sum(done / size for done, size in known) / len(known) if known else None
    if topology["status"] == "FINISHED":
        share = 1
    line = Table.grid(padding=(0, 1))
    bar = ProgressBar(total=None if share is None else 1, completed=share or 0, width=50)
    line.add_row(bar, Text("" if share is None else f"{min(share, 1):.0%}"))
    return [line]
