"""Times a cluster on loopback: ZooKeeper, a Nimbus and two supervisors, joined by encrypted TCP.

python benchmarks/cluster.py [--repeat N] [--sentences N] [rate|control|links ...]
"""

import argparse
import json
import os
import random
import signal
import tempfile
import time
from contextlib import closing, contextmanager
from itertools import accumulate
from pathlib import Path
from statistics import median

import psutil
from racing import HERE, heading, row

# isort: split
from daemons import SESSION_SECS, Cluster, ZooKeeper
from pystorm import Bolt, Spout, TopologyBuilder
from support import pystorm, wait_for

ACKS = """
import sys, time
from pystorm import Bolt, Spout, TopologyBuilder

class Source(Spout):
    outputs = ["at"]
    def next_tuple(self):
        time.sleep(0.005)
        self.emit([0], tup_id=time.time())
    def ack(self, sent_at):
        with open(ACKS_FILE, "a") as file:
            file.write(f"{sent_at} {time.time()}\\n")

class Sink(Bolt):
    def process(self, tup):
        pass

ACKS_FILE = sys.argv[1]
builder = TopologyBuilder()
builder.set_spout("source", Source())
builder.set_bolt("sink", Sink()).shuffle_grouping("source")
topology = builder.create_topology({"topology.workers": 2})
"""


@contextmanager
def running(folder, slots=2):
    zookeeper = ZooKeeper(folder / "zookeeper").start()
    try:
        wait_for(zookeeper.serving)
        with closing(Cluster(folder / "cluster", [zookeeper])) as cluster:
            cluster.nimbus()
            supervisors = [cluster.supervisor(slots) for _ in range(2)]
            with cluster.client() as client:
                yield cluster, client, {each.id: each for each in supervisors}
    finally:
        zookeeper.stop()


def command(*arguments, **options):
    done = pystorm(*arguments, timeout=600, **options)
    if done.returncode:
        raise SystemExit(done.stderr)
    return done.stdout


def write_sentences(folder, count):
    """Ten words each, drawn with weight 1/rank from 50,000."""
    rng = random.Random(1)
    words = [f"w{rng.getrandbits(24):x}" for _ in range(50_000)]
    weights = list(accumulate(1 / rank for rank in range(1, len(words) + 1)))
    folder.mkdir()
    for part in range(2):
        lines = (" ".join(rng.choices(words, cum_weights=weights, k=10)) for _ in range(count // 2))
        (folder / f"{part}.txt").write_text("\n".join(lines))


def rate(folder, options):
    write_sentences(folder / "input", options.sentences)

    def per_second(log, output):
        marks = [
            json.loads(line.partition("BENCH ")[2]) for line in log.splitlines() if "BENCH " in line
        ]
        rows = (line.split() for path in output.iterdir() for line in path.read_text().splitlines())
        if sum(int(count) for _, count in rows) != options.sentences * 10:
            raise SystemExit("the counts are wrong")
        began = min(mark["start"] for mark in marks if "start" in mark)
        return options.sentences / (max(mark.get("end", 0) for mark in marks) - began)

    with running(folder) as (cluster, client, _):
        for repeat in range(options.repeat):
            figures = {}
            for mode in ("local", "jar"):
                name, output = f"{mode}{repeat}", folder / f"{mode}{repeat}"
                env = os.environ | {
                    "BENCH_PARTS": str(folder / "input"),
                    "BENCH_OUTPUT": str(output),
                }
                log = command(
                    mode,
                    HERE / "words.py",
                    name,
                    "-ctopology.workers=2",
                    *cluster.options(),
                    env=env,
                )
                if mode == "jar":
                    client.wait(name)
                    log = command("logs", name, *cluster.options())
                figures[f"words by {mode}, sentences/s"] = per_second(log, output)
            yield figures


def control(folder, options):
    for repeat in range(options.repeat):
        here = folder / str(repeat)
        here.mkdir()
        (here / "project").mkdir()
        (here / "project/acks.py").write_text(ACKS)
        (here / "project/requirements.txt").write_text("six\n")
        with running(here) as parts:
            yield _control_once(here, *parts)


def _control_once(here, cluster, client, supervisors):
    acks, figures = here / "acks", {}

    def first_ack_sent_after(moment):
        def found():
            rows = [line.split() for line in acks.read_text().splitlines()] if acks.exists() else []
            return next(
                (float(ack[1]) for ack in rows if len(ack) == 2 and float(ack[0]) > moment), 0
            )

        return wait_for(found) - moment

    for label in ("first", "cached"):
        began = time.time()
        command("jar", "acks.py", "job", *cluster.options(), "--", acks, cwd=here / "project")
        figures[f"jar to first ack, {label} environment, s"] = first_ack_sent_after(began)
        if label == "first":
            client.kill("job")
    began = time.time()
    command("list", *cluster.options())
    figures["list, s"] = time.time() - began
    for what in ("worker", "host"):
        wait_for(lambda: all(each["ready"] for each in client.describe("job")["workers"]))
        workers = client.describe("job")["workers"]
        victim = next(each for each in workers if each["executors"][0]["component"] == "sink")
        if what == "host":
            supervisors[victim["supervisor"]].stop()
        os.kill(victim["pid"], signal.SIGKILL)
        label = f" (session timeout {SESSION_SECS} s)" * (what == "host")
        figures[f"flow resumes after a {what}'s death{label}, s"] = first_ack_sent_after(
            time.time()
        )
        wait_for(
            lambda old=victim["pid"]: (
                old not in [w["pid"] for w in client.describe("job")["workers"]]
            )
        )
    return figures


class Quiet(Spout):
    outputs = ["value"]

    def next_tuple(self):
        pass


class Nothing(Bolt):
    def process(self, tup):
        pass


def links(folder, options):
    """Idle workers, each linked to every other. Half of the links are encrypted."""
    (folder / "project").mkdir()
    with running(folder, slots=16) as (_, client, _):
        for _ in range(options.repeat):
            costs = []
            for workers in (4, 32):
                builder = TopologyBuilder()
                builder.set_spout("source", Quiet())
                builder.set_bolt("sink", Nothing(), workers - 1).shuffle_grouping("source")
                topology = builder.create_topology({"topology.workers": workers})
                client.submit("wide", topology, project=folder / "project")
                costs.append(
                    _idle_cost(
                        [psutil.Process(w["pid"]) for w in client.describe("wide")["workers"][1:]]
                    )
                )
                client.kill("wide")
            names = "idle CPU, % of a core", "memory, MB", "descriptors"
            yield {
                f"per worker of 4: {name}": cost for name, cost in zip(names, costs[0], strict=True)
            } | {
                f"per further peer: {name}": (many - few) / 28
                for name, few, many in zip(names, *costs, strict=True)
            }


def _idle_cost(processes, secs=5):
    def cpu_secs():
        return sum(sum(each.cpu_times()[:2]) for each in processes)

    time.sleep(1)
    before = cpu_secs()
    time.sleep(secs)
    memory = sum(each.memory_info().rss for each in processes) / 2**20
    totals = (cpu_secs() - before) / secs * 100, memory, sum(each.num_fds() for each in processes)
    return [total / len(processes) for total in totals]


def main():
    parts = {each.__name__: each for each in (rate, control, links)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help="default: all")
    parser.add_argument("--repeat", type=int, default=3)
    parser.add_argument("--sentences", type=int, default=2_000_000)
    options = parser.parse_args()
    heading("What", "Median")
    for name in options.parts or parts:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["PYSTORM_HOME"] = f"{folder}/home"
            runs = list(parts[name](Path(folder), options))
        for label in runs[0]:
            figure = median(run[label] for run in runs)
            row(label, round(figure) if figure > 1000 else f"{figure:.3f}")


if __name__ == "__main__":
    main()
