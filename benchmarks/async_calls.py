"""How near an async bolt that waits 50 ms comes to what its concurrency allows.

python benchmarks/async_calls.py [SECONDS]
"""

import asyncio
import sys
import tempfile
import time

from racing import heading, row

from pystorm import Bolt, LocalCluster, Spout, TopologyBuilder

WAIT_SECS = 0.05
SECS = float(sys.argv[1]) if sys.argv[1:] else 5


class Numbers(Spout):
    outputs = ["number"]
    number = 0

    def next_tuple(self):
        self.number += 1
        self.emit([self.number], tup_id=self.number)


class Wait(Bolt):
    outputs = ["number"]

    def __init__(self, concurrency, ordered):
        self.concurrency, self.ordered = concurrency, ordered

    async def process(self, tup):
        await asyncio.sleep(WAIT_SECS)
        self.emit(tup.values)


class Clock(Bolt):
    """Its rate leaves out the start."""

    def initialize(self, conf, context):
        self.first = self.since = None
        self.count, self.rate = 0, self.metrics.gauge("rate")

    def process(self, tup):
        now = time.monotonic()
        self.first = self.first or now
        if self.since:
            self.count += 1
            self.rate.set(self.count / (now - self.since))
        elif now > self.first + SECS / 5:
            self.since = now


def measure(guarantee, concurrency, ordered):
    builder = TopologyBuilder()
    builder.set_spout("numbers", Numbers())
    builder.set_bolt("wait", Wait(concurrency, ordered)).shuffle_grouping("numbers")
    builder.set_bolt("clock", Clock()).shuffle_grouping("wait")
    with tempfile.TemporaryDirectory() as state, LocalCluster(processes=True) as cluster:
        config = {"topology.guarantee": guarantee, "storm.state.url": state}
        cluster.submit("async", builder.create_topology(), config)
        while not cluster.describe("async")["components"]["clock"]["metrics"].get("rate"):
            time.sleep(0.05)
        time.sleep(SECS)
        rate = cluster.describe("async")["components"]["clock"]["metrics"]["rate"]
    share = rate * WAIT_SECS / concurrency
    row(guarantee, f"{concurrency:,}{', ordered' * ordered}", round(rate), f"{share:.0%}")


if __name__ == "__main__":
    heading("Guarantee", "Concurrency", "A second", "Of the most")
    for guarantee in ("at-least-once", "exactly-once"):
        for concurrency, ordered in ((64, False), (64, True), (1000, False)):
            measure(guarantee, concurrency, ordered)
