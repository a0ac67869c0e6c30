"""Components and helpers that many tests use."""

import os
import subprocess
import sys
import time
from pathlib import Path

from pystorm import Bolt, Spout, TopologyBuilder

ROOT = Path(__file__).parents[1]
PYSTORM = [sys.executable, "-m", "pystorm"]


def wait_for(condition, timeout=30, pause=0.005):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still not true after {timeout} s"
        time.sleep(pause)
    return result


def pystorm(*arguments, cwd=None, timeout=60, **options):
    command = [*PYSTORM, *map(str, arguments)]
    return subprocess.run(
        command, cwd=cwd, timeout=timeout, capture_output=True, text=True, **options
    )


class Shared(list):
    """A list that every task's copy of a component shares, while workers are threads."""

    def __deepcopy__(self, memo):
        return self


class Rows(Spout):
    """Emits the rows, with their indexes as ids, and finishes. Failures are replayed for it."""

    def __init__(self, rows=(), outputs=("value",), tracked=True):
        self.rows, self.outputs, self.tracked = list(rows), list(outputs), tracked
        self.acked = Shared()

    def initialize(self, conf, context):
        self.todo = list(range(context.task_index, len(self.rows), context.task_count))[::-1]

    def next_tuple(self):
        if self.todo:
            index = self.todo.pop()
            self.emit(self.rows[index], tup_id=index if self.tracked else None)
        else:
            self.finish()

    def ack(self, tup_id):
        self.acked.append(tup_id)


def numbers(count, **options):
    return Rows([[number] for number in range(count)], **options)


class Feeder(Spout):
    """Emits what the test puts in `queue`, each value as its own id. Never ends or replays."""

    outputs = ["value"]

    def __init__(self, *values):
        self.queue, self.acked, self.failed = Shared(values), Shared(), Shared()

    def next_tuple(self):
        while self.queue:
            value = self.queue.pop(0)
            self.emit([value], tup_id=value)

    def ack(self, tup_id):
        self.acked.append(tup_id)

    def fail(self, tup_id):
        self.failed.append(tup_id)


class Counting(Spout):
    """Never ends, and emits 0, 1, 2 and so on as fast as it is asked."""

    outputs = ["value"]

    def __init__(self, tracked=True):
        self.tracked, self.count = tracked, 0

    def next_tuple(self):
        self.emit([self.count], tup_id=self.count if self.tracked else None)
        self.count += 1


class Pass(Bolt):
    outputs = ["value"]

    def process(self, tup):
        self.emit(tup.values)


class Collect(Bolt):
    """Keeps `(task index, first value)` in `seen`."""

    def __init__(self):
        self.seen = Shared()

    def initialize(self, conf, context):
        self.index = context.task_index

    def process(self, tup):
        self.seen.append((self.index, tup.values[0]))

    @property
    def values(self):
        return [value for _, value in self.seen]


class Keep(Bolt):
    """Hands its tuples to the test, which acks or fails them from its own thread."""

    outputs = ["value"]
    auto_ack = False

    def __init__(self):
        self.kept = Shared()

    def process(self, tup):
        self.kept.append((self, tup))


class Append(Bolt):
    """Writes each first value as a line of a file, which outlives the worker."""

    def __init__(self, path, secs=0.0):
        self.path, self.secs = str(path), secs

    def initialize(self, conf, context):
        self.file = os.open(self.path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)

    def process(self, tup):
        if self.secs:
            time.sleep(self.secs)
        os.write(self.file, f"{tup.values[0]}\n".encode())


def lines_of(path):
    return path.read_text().splitlines() if path.exists() else []


def chain(spout, *bolts, parallelism=1, config=None):
    """source, then bolt1, bolt2 and so on, joined by shuffle."""
    builder = TopologyBuilder()
    builder.set_spout("source", spout)
    previous = "source"
    for number, bolt in enumerate(bolts, 1):
        builder.set_bolt(f"bolt{number}", bolt, parallelism).shuffle_grouping(previous)
        previous = f"bolt{number}"
    return builder.create_topology(config)


def finish(cluster, topology, workers=1, name="test"):
    cluster.submit(name, topology, {"topology.workers": workers})
    return cluster.wait(name, timeout=60)


def stats(cluster, component, name="test"):
    return cluster.describe(name)["components"][component]
