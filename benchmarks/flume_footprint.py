"""The memory and CPU of a Flume agent that has nothing to do, or cannot deliver its backlog."""

import os
import tempfile
import time
from pathlib import Path

import psutil
import racing

from flume import LINE_BYTES, channel, file_roll, sinks, tail, to_hdfs, write_lines

# isort: split
from daemons import free_port
from flume_agents import AgentProcess


def measure(text, secs, lines=0, files=1):
    with tempfile.TemporaryDirectory(prefix="pystorm-bench-") as scratch:
        folder = Path(scratch)
        os.environ["PYSTORM_HOME"] = str(folder / "home")
        (folder / "in").mkdir()
        for number in range(files):
            write_lines(folder / f"in/{number}.log", lines)
        text = text.format(folder=folder, hdfs=folder / "out")
        with AgentProcess(folder, "a", "\n".join(map(str.strip, text.splitlines()))) as agent:
            process = psutil.Process(agent.process.pid)
            time.sleep(secs)
            process.cpu_percent()
            time.sleep(secs)
            return f"{process.memory_info().rss / 1e6:.0f}", f"{process.cpu_percent():.1f}"


def main():
    options = racing.parser(__doc__).parse_args()
    capacity, secs = max(round(50_000 * options.scale), 10_000), 4 * options.scale
    to_files = tail() + channel("file") + file_roll(True)
    away = sinks(1, "type = avro", "hostname = 127.0.0.1", f"port = {free_port()}")
    jobs = {
        "Idle, one file": (to_files, 1),
        "Idle, 1,000 files": (to_files, 1, 1000),
        "Idle, hdfs sink to a folder": (to_hdfs(1)[0], 1),
    }
    for kind in ("memory", "file"):
        text = tail() + channel(kind) + f"channels.c.capacity = {capacity}\n" + away
        for times in (2, 10):
            jobs[f"Backlog of {times} times a {kind} channel of {capacity:,}"] = (
                text,
                times * capacity,
            )
    racing.heading(f"Agent, with lines of {LINE_BYTES} bytes", "MB", "% of a core")
    for job, (text, *files) in jobs.items():
        if racing.wanted(job, options):
            racing.row(job, *measure(text, secs, *files))


if __name__ == "__main__":
    main()
