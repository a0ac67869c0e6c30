"""Two real agents and a log that is being written, under faults. No line may be lost or torn."""

import os
import random
import shutil
from contextlib import suppress
from itertools import count
from pathlib import Path

import psutil
import pytest

from daemons import free_port
from flume_agents import AgentProcess
from namespaces import require_namespaces
from support import wait_for


def sender(port, channel):
    return rf"""
        sources = r
        channels = c
        sinks = k
        sources.r.type = TAILDIR
        sources.r.filegroups = g
        sources.r.filegroups.g = logs/app\\.log
        sources.r.writePosInterval = 20
        channels.c.type = {channel}
        channels.c.capacity = 2000
        sinks.k.type = avro
        sinks.k.hostname = 127.0.0.1
        sinks.k.port = {port}
    """


def collector(port, disk="."):
    return f"""
        sources = r
        channels = c
        sinks = k
        sources.r.type = avro
        sources.r.port = {port}
        channels.c.type = file
        channels.c.checkpointDir = {disk}/checkpoint
        channels.c.dataDirs = {disk}/data
        sinks.k.type = file_roll
        sinks.k.sink.directory = {disk}/out
    """


class Log:
    """Its writes end anywhere in a line."""

    def __init__(self, folder, seed=0):
        (folder / "logs").mkdir()
        self.path, self.lines, self.rest = folder / "logs/app.log", [], b""
        self.chance, self.rotations = random.Random(seed), count(1)
        self.write(1)

    def write(self, lines):
        for number in range(len(self.lines), len(self.lines) + lines):
            noise = self.chance.randbytes(self.chance.randrange(300)).replace(b"\n", b"")
            self.lines.append(b"%d %s." % (number, noise))
        data = self.rest + b"".join(line + b"\n" for line in self.lines[len(self.lines) - lines :])
        cut = len(data) - self.chance.randrange(4) * bool(lines)
        self.rest = data[cut:]
        with open(self.path, "ab") as file:
            file.write(data[:cut])

    def rotate(self, shift):
        """logrotate shifts the numbers, so that 1 is the newest. Log4j counts up."""
        self.write(0)
        newest = next(self.rotations)
        for number in range(newest, 1, -1) if shift else ():
            os.rename(f"{self.path}.{number - 1}", f"{self.path}.{number}")
        rotated = f"{self.path}.{1 if shift else newest}"
        if self.chance.random() < 0.5:
            shutil.copy(self.path, rotated)
            os.truncate(self.path, 0)
        else:
            self.path.rename(rotated)
        self.write(1)

    def arrival(self, folder, agents):
        """Waits for every line, and returns those that have arrived."""
        self.write(0)
        with suppress(AssertionError):
            wait_for(lambda: set(lines_in(folder)) >= set(self.lines), 20, 0.05)
        missing = set(self.lines) - set(arrived := lines_in(folder))
        assert not missing, "\n".join(agent.output() for agent in agents)
        return arrived


def bytes_in(folder):
    return sum(path.stat().st_size for path in folder.glob("*"))


def lines_in(folder):
    paths = sorted(folder.glob("*"))
    return [line for path in paths for line in path.read_bytes().removesuffix(b"\n").split(b"\n")]


@pytest.mark.parametrize(("channel", "shift"), [("memory", True), ("file", False)])
def test_rotations_and_kills_of_either_agent(tmp_path, channel, shift):
    seed = int(os.environ.get("FLUME_SEED", shift))
    port, log, out = free_port(), Log(tmp_path, seed), tmp_path / "out"
    agents = [
        AgentProcess(tmp_path, "app", sender(port, channel)),
        AgentProcess(tmp_path, "store", collector(port)),
    ]
    with agents[0], agents[1]:
        for round in range(4):
            before = bytes_in(out)
            log.write(3000)
            log.rotate(shift)
            log.write(3000)
            wait_for(lambda before=before: bytes_in(out) > before, pause=0.001)
            agents[round % 2].stop()
            log.write(500)
            log.rotate(shift)
            agents[round % 2].start()
        log.arrival(out, agents)
        for agent in agents:
            agent.finish()

    assert set(lines_in(out)) == set(log.lines)


def test_a_late_collector_and_clean_stops_repeat_nothing_and_keep_the_order(tmp_path):
    port, log, out = free_port(), Log(tmp_path), tmp_path / "out"
    app = AgentProcess(tmp_path, "app", sender(port, "memory"))
    store = AgentProcess(tmp_path, "store", collector(port))
    log.write(20_000)

    with app:
        wait_for(lambda: "is failing" in app.output())
        with store:
            for agent in (store, app):
                log.write(20_000)
                before = bytes_in(out)
                wait_for(lambda before=before: bytes_in(out) > before, pause=0.001)
                agent.finish()
                agent.start()
            assert log.arrival(out, [app, store]) == log.lines


def test_a_disk_that_fills_up_under_a_collector_and_is_freed(tmp_path):
    require_namespaces()
    port, log = free_port(), Log(tmp_path)
    (tmp_path / "disk").mkdir()
    app = AgentProcess(tmp_path, "app", sender(port, "memory"))
    store = AgentProcess(tmp_path, "store", collector(port, "disk"))
    script = 'mount -t tmpfs -o size=16m tmpfs disk && exec "$@"'
    store.command = ["unshare", "--mount", "sh", "-c", script, "sh", *store.command]

    with store, app:
        disk = Path(f"/proc/{store.process.pid}/root{tmp_path}/disk")
        log.write(5000)
        wait_for(lambda: bytes_in(disk / "out"), pause=0.001)
        with suppress(OSError), open(disk / "ballast", "wb", buffering=0) as ballast:
            while ballast.write(bytes(1 << 16)):
                pass
        log.write(5000)
        wait_for(lambda: "No space left" in store.output())
        (disk / "ballast").unlink()

        assert log.arrival(disk / "out", [app, store]) == log.lines


@pytest.mark.parametrize("channel", ["memory", "file"])
def test_a_backlog_of_ten_times_the_capacity_takes_no_more_memory(tmp_path, channel):
    capacity, line = 50_000, b"x" * 199 + b"\n"
    text = sender(free_port(), channel).replace("= 2000", f"= {capacity}")
    (tmp_path / "logs").mkdir()

    def peak_with(lines):
        (tmp_path / "logs/app.log").write_bytes(b"%d\n" % lines + line * lines)
        with AgentProcess(tmp_path, f"a{lines}", text) as agent:
            process = psutil.Process(agent.process.pid)

            def read_to():
                found = [each for each in process.open_files() if each.path.endswith("app.log")]
                return found and process.io_counters().read_chars

            wait_for(lambda: "is failing" in agent.output() and read_to() > capacity * len(line))
            counts = []
            wait_for(lambda: counts.append(read_to()) or counts[-3:] == [counts[-1]] * 3, pause=0.1)
            return process.memory_info().rss

    assert peak_with(10 * capacity) < peak_with(2 * capacity) + 5e6
