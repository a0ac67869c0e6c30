"""Times topologies of other shapes, to show that the word count is no special case.

    python benchmarks/shapes.py [--repeat N] [--scale X] [SHAPE...]

Each runs in one worker process per core, with acking on, and its result is checked. The rate is of
spout tuples, from the first emit to the last ack; a hop is any delivery to a bolt.
"""

import argparse
import logging
import os
import resource
import tempfile
import time
from statistics import median

from racing import heading, row

from pystorm import Bolt, LocalCluster, Retry, Spout, Stream, TopologyBuilder

CORES = os.cpu_count()
WORDS = [f"word{number}" for number in range(1000)]
SENTENCES = [" ".join(WORDS[(n * step * 31) % 1000] for step in range(1, 11)) for n in range(997)]


class Numbers(Spout):
    def __init__(self, size, outputs, values, tracked=True):
        self.size, self.outputs, self.values, self.tracked = size, outputs, values, tracked

    def initialize(self, conf, context):
        self.numbers = iter(range(context.task_index, self.size, context.task_count))

    def activate(self):
        self.metrics.gauge("start").set(time.time() / CORES)

    def next_tuple(self):
        number = next(self.numbers, None)
        if number is None:
            self.finish()
        else:
            self.emit(self.values(number), number if self.tracked else None)


class Last(Bolt):
    def process(self, tup):
        pass


class Pass(Bolt):
    outputs = ["key", "number"]

    def process(self, tup):
        self.emit(tup.values)


class Split(Bolt):
    outputs = ["key"]

    def process(self, tup):
        for word in tup.values.line.split():
            self.emit([word])


class AckByHand(Pass):
    auto_ack = auto_anchor = False

    def process(self, tup):
        self.emit(tup.values, anchors=[tup])
        self.ack(tup)


class AckLater(AckByHand):
    """Keeps tuples past their frame, as a join or a batching writer does."""

    def initialize(self, conf, context):
        self.held = []

    def process(self, tup):
        self.held.append(tup)
        if len(self.held) == 1000:
            self.end_of_input()

    def end_of_input(self):
        for tup in self.held:
            super().process(tup)
        self.held.clear()


class SometimesFails(Pass):
    """One tuple in a hundred fails once."""

    def initialize(self, conf, context):
        self.failed = set()

    def process(self, tup):
        number = tup.values.number
        if number % 100 == 0 and number not in self.failed:
            self.failed.add(number)
            raise ValueError(number)
        self.emit(tup.values)


class SometimesPoisoned(Pass):
    """One tuple in a hundred always fails, and ends as a dead letter."""

    retry = Retry(attempts=3, backoff=0.01)

    def process(self, tup):
        if tup.values.number % 100 == 0:
            raise ValueError(tup.values.number)
        self.emit(tup.values)


class TwoStreams(Bolt):
    outputs = [Stream(["key", "number"], "default"), Stream(["key", "number"], "odd")]

    def process(self, tup):
        self.emit(tup.values, stream="odd" if tup.values.number % 2 else None)


class PassRows(Pass):
    def process_rows(self, rows):
        self.emit_rows(rows)


def pair(number):
    return [WORDS[number % 1000], number]


def pipeline(
    size, bolts, values=pair, fields=("key", "number"), tasks=CORES, keyed=True, **options
):
    builder = TopologyBuilder()
    builder.set_spout("source", Numbers(size, list(fields), values, **options), CORES)
    source, outputs = "source", fields
    for index, bolt in enumerate([*bolts, Last()]):
        name = "last" if index == len(bolts) else f"bolt{index}"
        inputs = builder.set_bolt(name, bolt, tasks)
        if keyed and "line" not in outputs:
            inputs.fields_grouping(source, "key")
        else:
            inputs.shuffle_grouping(source)
        if isinstance(outputs[-1], Stream):
            inputs.fields_grouping(source, "key", stream="odd")
        source, outputs = name, bolt.outputs
    return builder.create_topology()


def sentences(size, tasks):
    return pipeline(size, [Split()], lambda n: [SENTENCES[n % 997]], ["line"], tasks)


def nested(number):
    details = {"tags": ["a", "b"], "geo": {"lat": 1.5, "lon": 2.5}}
    return [WORDS[number % 1000], number, number / 7, [1, 2, 3], details]


def large(size):
    text = "x" * 10_000
    return pipeline(size, [Pass()], lambda number: [WORDS[number % 1000], text])


# Each shape: its size, how many tuples reach the last bolt for one from the spout, its topology.
SHAPES = {
    "plain": (3_000_000, 1, lambda n: pipeline(n, [Pass()])),
    "untracked": (3_000_000, 1, lambda n: pipeline(n, [Pass()], tracked=False)),
    "five nested fields": (1_000_000, 1, lambda n: pipeline(n, [], nested, ["key", *"bcde"])),
    "10 kB tuples": (200_000, 1, large),
    "ten-bolt chain, shuffled": (1_000_000, 1, lambda n: pipeline(n, [Pass()] * 9, keyed=False)),
    "ten-bolt chain, keyed": (1_000_000, 1, lambda n: pipeline(n, [Pass()] * 9)),
    "split, a task a core": (1_000_000, 10, lambda n: sentences(n, CORES)),
    "split, 32 tasks a bolt": (1_000_000, 10, lambda n: sentences(n, 32)),
    "ten million keys": (10_000_000, 1, lambda n: pipeline(n, [Pass()], lambda k: [f"k{k}", k])),
    "manual acks": (3_000_000, 1, lambda n: pipeline(n, [AckByHand()])),
    "held, then acked": (1_000_000, 1, lambda n: pipeline(n, [AckLater()])),
    "1% fail once": (3_000_000, 1, lambda n: pipeline(n, [SometimesFails()])),
    "1% dead letters": (3_000_000, 0.99, lambda n: pipeline(n, [SometimesPoisoned()])),
    "two streams to one bolt": (1_000_000, 1, lambda n: pipeline(n, [TwoStreams()])),
    "row hooks": (3_000_000, 1, lambda n: pipeline(n, [PassRows()])),
}


def measure(size, fan_out, build):
    with tempfile.TemporaryDirectory() as state, LocalCluster(processes=True) as cluster:
        cluster.submit("shape", build(size), {"topology.workers": CORES, "storm.state.url": state})
        components = cluster.wait("shape")["components"]
        secs = time.time() - components["source"]["metrics"]["start"]
    if (arrived := components["last"]["executed"]) != round(size * fan_out):
        raise SystemExit(f"{arrived:,} tuples arrived, not {size * fan_out:,.0f}")
    return size / secs, sum(each["executed"] for each in components.values()) / secs


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", help="parts of shapes' names; default: all")
    parser.add_argument("--repeat", type=int, default=3)
    parser.add_argument("--scale", type=float, default=1, help="multiplies every size")
    options = parser.parse_args()
    logging.disable()
    chosen = [name for name in SHAPES if any(part in name for part in options.shapes or [""])]
    runs = {name: [] for name in chosen}
    for _ in range(options.repeat):
        for name in chosen:
            size, fan_out, build = SHAPES[name]
            runs[name].append(measure(round(size * options.scale), fan_out, build))
    heading("Shape", "Tuples a second", "Hops a second")
    for name, figures in runs.items():
        row(name, *(round(median(column)) for column in zip(*figures, strict=True)))
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    megabytes = peak / (2**20 if os.uname().sysname == "Darwin" else 2**10)
    print(f"\nThe largest worker took {megabytes:.0f} MB.")


if __name__ == "__main__":
    main()
