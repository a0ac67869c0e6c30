"""Log collection beside Apache Flume 1.11, on lines of 200 bytes.

Both run the same configuration, and are started and warmed up beforehand. The clock runs from
when files appear in the tailed folder to when the last byte is in a file, or with the DataNode.
Flume's file_roll only flushes, and ours also syncs.
"""

import os
import random
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

import psutil
import racing
from racing import Side, check

# isort: split
from daemons import free_port
from flume_agents import AgentProcess, agent_text
from flume_peer import Flume
from hdfs_server import Hdfs
from support import wait_for

LINE_BYTES = 200
BATCH = 10_000
JVM = "-Xms1g", "-Xmx1g", "-XX:+UseParallelGC"


def write_lines(path, size):
    rng = random.Random(1)
    with open(path, "w") as file:
        for number in range(size):
            line = f'{{"run":"####","n":{number},"path":"/{rng.randbytes(100).hex()}'
            print(line[: LINE_BYTES - 3] + '"}', file=file)


def tail(tuned=True):
    """Flume would otherwise sleep for seconds when it finds nothing."""
    return (
        """
        sources = r
        sources.r.type = TAILDIR
        sources.r.channels = c
        sources.r.positionFile = {folder}/positions.json
        sources.r.filegroups = g
        sources.r.filegroups.g = {folder}/in/.*log
        sources.r.backoffSleepIncrement = 10
        sources.r.maxBackoffSleep = 50
    """
        + f"sources.r.batchSize = {BATCH}\n" * tuned
    )


def channel(kind, tuned=True):
    text = f"channels = c\nchannels.c.type = {kind}\n"
    if tuned:
        text += f"channels.c.transactionCapacity = {BATCH}\n"
    if kind == "file":
        return text + "channels.c.checkpointDir = checkpoint\nchannels.c.dataDirs = data\n"
    return text + "channels.c.capacity = 200000\n" * tuned


def sinks(count, *keys):
    names = [f"k{number}" for number in range(count)]
    lines = [f"sinks.{k}.{key}".replace("@", k) for k in names for key in ("channel = c", *keys)]
    return "\n".join([f"sinks = {' '.join(names)}", *lines, ""])


def file_roll(tuned):
    place = "sink.directory = {folder}/out", "sink.rollInterval = 0"
    return sinks(1, "type = file_roll", *place, *[f"sink.batchSize = {BATCH}"] * tuned)


def to_files(kind, tuned=True):
    return [tail(tuned) + channel(kind, tuned) + file_roll(tuned)]


def to_hdfs(count):
    keys = "path = {hdfs}", "filePrefix = @", "fileType = DataStream", f"batchSize = {BATCH}"
    keys += "rollInterval = 0", "rollSize = 0", "rollCount = 0", "idleTimeout = 2"
    keys += "minBlockReplicas = 1", "callTimeout = 60000"
    hdfs = sinks(count, "type = hdfs", *(f"hdfs.{key}" for key in keys))
    return [tail() + channel("memory") + hdfs]


def hop(count, tuned=True):
    memory = channel("memory", tuned)
    collector = "sources = r\nsources.r.type = avro\nsources.r.channels = c\n"
    collector += "sources.r.bind = 127.0.0.1\nsources.r.port = {port}\n"
    avro = (
        "type = avro",
        "hostname = 127.0.0.1",
        "port = {port}",
        *[f"batch-size = {BATCH}"] * tuned,
    )
    return [collector + memory + file_roll(tuned), tail(tuned) + memory + sinks(count, *avro)]


class LocalOutput:
    def __init__(self, folder):
        self.folder = folder / "out"

    def begin(self):
        self.seen = {path: path.stat().st_size for path in self.folder.iterdir()}

    def size(self):
        return sum(path.stat().st_size - self.seen.get(path, 0) for path in self.folder.iterdir())

    def take(self):
        for path in self.folder.iterdir():
            with open(path, "rb") as file:
                file.seek(self.seen.get(path, 0))
                yield file.read()


class HdfsOutput:
    """The NameNode does not know the length of an open file, so this looks at the DataNode's."""

    def __init__(self, server, path):
        from hdfs_native import Client

        self.client, self.path, self.data = Client(server.url), path, server.log.parent / "data"

    def begin(self):
        self.old, self.sizes = set(self._blocks()), {}

    def size(self):
        for name, path in self._blocks().items():
            with suppress(FileNotFoundError):  # A finished block is moved.
                self.sizes[name] = 0 if name in self.old else os.path.getsize(path)
        return sum(self.sizes.values())

    def take(self):
        wait_for(lambda: not any(path.endswith(".tmp") for path in self._files()), 120, 0.2)
        for path in self._files():
            with self.client.read(path) as file:
                yield file.read()
            self.client.delete(path)

    def _files(self):
        return [each.path for each in self.client.list_status(self.path)]

    def _blocks(self):
        found = (
            (name, f"{folder}/{name}")
            for top in self.data.glob("data/data*")
            for folder, _, names in os.walk(top)
            for name in names
        )
        return {name: path for name, path in found if name[:4] == "blk_" and name[-5:] != ".meta"}


class Pipeline:
    """Running agents, the last of which tails `folder`/in."""

    def __init__(self, start, texts, folder, hdfs, stack):
        self.folder, self.runs = folder, 0
        for name in ("in", "out", "coming"):
            (folder / name).mkdir(parents=True)
        self.output = HdfsOutput(hdfs, f"/{folder.name}") if hdfs else LocalOutput(folder)
        values = {
            "folder": folder,
            "port": free_port(),
            "hdfs": hdfs and f"{hdfs.url}/{folder.name}",
        }
        self.agents = []
        for index, text in enumerate(texts):
            lines = "\n".join(map(str.strip, text.format(**values).splitlines()))
            self.agents.append(stack.enter_context(start(folder / str(index), lines)))

    def cpu_secs(self):
        return sum(sum(psutil.Process(each.process.pid).cpu_times()[:2]) for each in self.agents)

    def run(self, data, files):
        self.runs += 1
        data = data.replace(b"####", b"%04d" % self.runs)
        step = -(-len(data) // LINE_BYTES // files) * LINE_BYTES
        for at in range(0, len(data), step):
            (self.folder / f"coming/{self.runs}-{at}.log").write_bytes(data[at : at + step])
        os.sync()
        self.output.begin()
        cpu_secs, began = self.cpu_secs(), time.monotonic()
        for path in (self.folder / "coming").iterdir():
            path.rename(self.folder / "in" / path.name)
        while self.output.size() < len(data):
            logs = "" if time.monotonic() < began + 300 else [a.output() for a in self.agents]
            check(not logs, "".join(log[-3000:] for log in logs))
            time.sleep(0.02)
        secs = time.monotonic() - began
        if self.runs > 1:
            print(f"{self.cpu_secs() - cpu_secs:.2f} s of CPU for", end=" ", file=sys.stderr)
        written = [line for part in self.output.take() for line in part.splitlines()]
        check(len(written) == len(data) // LINE_BYTES and set(written) == set(data.splitlines()))
        for path in (self.folder / "in").iterdir():
            path.rename(self.folder / path.name)
        return secs


def ours(folder, text):
    return AgentProcess(folder, "a", text)


def theirs(folder, text):
    return Flume(folder, "a", agent_text("a", text), JVM)


# Name: lines, files, and the configurations to race. Flume's best is set against our first.
JOBS = {
    "file channel to files": (500_000, 1, {"1 sink": to_files("file")}),
    "to HDFS": (500_000, 1, {"4 sinks": to_hdfs(4)}),
    "Avro hop": (1_000_000, 1, {"1 sink": hop(1), "2 sinks": hop(2)}),
    "file channel, default batches": (200_000, 1, {"1 sink": to_files("file", False)}),
    "memory channel, all defaults": (500_000, 1, {"1 sink": to_files("memory", False)}),
    "Avro hop, default batches": (200_000, 1, {"1 sink": hop(1, False)}),
    "1,000 tailed files": (1_000_000, 1000, {"1 sink": to_files("memory")}),
}


def race(job, options, stack):
    size, files, forms = JOBS[job]
    size = max(round(size * options.scale), files)
    data = racing.cached(f"log-lines-{size}", partial(write_lines, size=size)).read_bytes()
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="pystorm-bench-")))
    os.environ["PYSTORM_HOME"], hdfs = str(folder / "home"), None
    if "HDFS" in job:
        stack.callback((hdfs := Hdfs(folder, JVM)).stop)
        hdfs.start()

    def side(name, start, texts):
        pipeline = Pipeline(start, texts, Path(tempfile.mkdtemp(dir=folder)), hdfs, stack)
        pipeline.run(data[: -(-size // 2) * LINE_BYTES], files)
        return Side(name, partial(pipeline.run, data, files))

    first = next(iter(forms))
    peers = [] if options.no_peers else forms
    peers = [side(f"Flume 1.11, {form}", theirs, forms[form]) for form in peers]
    own = side(f"An agent, {first}", ours, forms[first])
    racing.race(f"Logs: {job}", size, [own], peers, options)


def main():
    options = racing.parser(__doc__).parse_args()
    racing.heading()
    for job in JOBS:
        if racing.wanted(job, options):
            with ExitStack() as stack:
                race(job, options, stack)


if __name__ == "__main__":
    main()
