"""What a checkpoint and a recovery cost, by how many keys are stored.

    python benchmarks/state.py [KEYS ...]

One task is filled with the keys. Then 10,000 random keys a second change, with a checkpoint every
second, and at last its worker is killed.
"""

import os
import random
import signal
import sys
import tempfile
import time
from statistics import median

import psutil
from racing import heading, row

from pystorm import LocalCluster, Spout, StatefulBolt, TopologyBuilder

RATE = 10_000
CHECKPOINTS = int(os.environ.get("BENCH_CHECKPOINTS", 20))


class Keys(Spout):
    outputs = ["key"]

    def __init__(self, keys):
        self.keys = keys

    def initialize(self, conf, context):
        self.filled, self.changed_at = 0, None

    def next_tuple(self):
        if self.filled < self.keys:
            numbers = range(self.filled, min(self.filled + self.demand(), self.keys))
            self.filled = numbers.stop
        else:
            self.changed_at = self.changed_at or time.time()
            due = min(int((time.time() - self.changed_at) * RATE), self.demand())
            self.changed_at += due / RATE
            numbers = [random.randrange(self.keys) for _ in range(due)]
        self.emit_rows([[f"user-{number}"] for number in numbers])

    def snapshot(self):
        return {"filled": self.filled}

    def restore(self, positions):
        self.filled = positions["filled"]


class Count(StatefulBolt):
    def process(self, tup):
        self.state[tup.values.key] = self.state.get(tup.values.key, 0) + 1


def measure(keys):
    builder = TopologyBuilder()
    builder.set_spout("keys", Keys(keys))
    builder.set_bolt("count", Count()).fields_grouping("keys", "key")
    with tempfile.TemporaryDirectory() as state, LocalCluster(processes=True) as cluster:
        peak = 0

        def until(condition):
            nonlocal peak
            while not condition(described := cluster.describe("state")):
                assert not described["failure"], described["failure"]
                workers = psutil.Process().children()
                peak = max(peak, *(each.memory_info().rss for each in workers), 0)
                time.sleep(0.05)
            return described

        def acked(described):
            return described["components"]["keys"]["acked"]

        config = {"storm.state.url": state, "topology.workers": 2}
        began = time.monotonic()
        cluster.submit("state", builder.create_topology(), config)
        described = until(lambda described: acked(described) > keys + RATE)
        fill_secs, seen = time.monotonic() - began, []
        while len(seen) < CHECKPOINTS:
            last = described["checkpoint"]["number"]
            described = until(lambda now, last=last: now["checkpoint"]["number"] > last)
            seen.append(described["checkpoint"])
        [pid] = [
            w["pid"] for w in described["workers"] if w["executors"][0]["component"] == "count"
        ]
        os.kill(pid, signal.SIGKILL)
        killed_at = time.monotonic()
        before = until(lambda now: now["deaths"])["components"]["count"]["executed"]
        until(lambda now: now["components"]["count"]["executed"] > before)
        secs, written = ([each[name] for each in seen] for name in ("secs", "written"))
        row(
            keys,
            round(keys / fill_secs),
            f"{median(secs) * 1000:.0f} ({max(secs) * 1000:.0f})",
            f"{median(written) / 1000:,.0f} ({max(written) / 1000:,.0f})",
            round(peak / 2**20),
            f"{time.monotonic() - killed_at:.1f}",
        )


if __name__ == "__main__":
    checkpoint = "A checkpoint, ms (at most)", "It writes, kB (at most)"
    heading("Keys", "Filled a second", *checkpoint, "Largest worker, MB", "Flow resumes, s")
    for keys in map(int, sys.argv[1:] or [100_000, 1_000_000, 10_000_000]):
        measure(keys)
