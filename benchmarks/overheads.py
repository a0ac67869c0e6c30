"""What a topology costs when it has nothing to do, and what a test of a small one costs.

python benchmarks/overheads.py
"""

import time
from statistics import median

import psutil
from racing import heading, row

from pystorm import Bolt, LocalCluster, Spout, TopologyBuilder
from pystorm.testing import run

IDLE_SECS = 5


class Quiet(Spout):
    outputs = ["line"]

    def next_tuple(self):
        pass


class Split(Bolt):
    outputs = ["word"]

    def process(self, tup):
        for word in tup.values[0].split():
            self.emit([word])


def build():
    builder = TopologyBuilder()
    builder.set_spout("lines", Quiet(), 2)
    builder.set_bolt("split", Split(), 2).shuffle_grouping("lines")
    builder.set_bolt("again", Split(), 2).fields_grouping("split", "word")
    return builder.create_topology()


def test_ms():
    began = time.perf_counter()
    if len(run(build(), inputs={"lines": [["a b a"]]})["again"]) != 3:
        raise SystemExit("the result is wrong")
    return (time.perf_counter() - began) * 1000


def idle_percent():
    with LocalCluster(processes=True) as cluster:
        cluster.submit("idle", build(), {"topology.workers": 2})
        workers = [psutil.Process(each["pid"]) for each in cluster.describe("idle")["workers"]]
        time.sleep(2)
        for worker in workers:
            worker.cpu_percent()
        time.sleep(IDLE_SECS)
        return max(worker.cpu_percent() for worker in workers)


if __name__ == "__main__":
    times = [test_ms() for _ in range(51)]
    heading("What", "Cost")
    row("`testing.run`, the median", f"{median(times):.1f} ms")
    row("`testing.run`, the first", f"{times[0]:.1f} ms")
    row("An idle worker", f"{idle_percent():.1f}% of a core")
