"""Word count at an offered rate: how long from when a sentence is due until its tree is acked.

Offers BENCH_RATE sentences a second, drawn from the lines of BENCH_INPUT. After BENCH_WARMUP
seconds it measures every ack for BENCH_SECONDS.
"""

import os
import random
import time
from array import array
from collections import defaultdict
from pathlib import Path

from report import report

from pystorm import Bolt, Spout, TopologyBuilder

RATE, WARMUP, SECONDS = (int(os.environ[f"BENCH_{name}"]) for name in ("RATE", "WARMUP", "SECONDS"))


class Paced(Spout):
    """Sentence n is due n / rate seconds after the first, and that moment is its id."""

    outputs = ["sentence"]

    def initialize(self, conf, context):
        self.sentences = Path(os.environ["BENCH_INPUT"]).read_text().splitlines()
        self.random = random.Random(1).random
        self.latencies = array("d")
        self.emitted = self.failed = 0

    def activate(self):
        self.origin = time.time()
        self.opens, self.closes = self.origin + WARMUP, self.origin + WARMUP + SECONDS

    def next_tuple(self):
        now, due = time.time(), self.origin + self.emitted / RATE
        if now >= self.closes:
            self.finish()
        elif due <= now:
            self.emit([self.sentences[int(self.random() * len(self.sentences))]], due)
            self.emitted += 1

    def ack(self, due):
        now = time.time()
        if self.opens <= now < self.closes:
            self.latencies.append(now - due)

    def fail(self, due):
        self.failed += 1

    def cleanup(self):
        latencies = sorted(self.latencies)
        report(
            start=self.opens,
            end=self.closes,
            completed=len(latencies),
            failed=self.failed,
            p50_ms=latencies[len(latencies) // 2] * 1000,
            p99_ms=latencies[int(len(latencies) * 0.99)] * 1000,
        )


class Split(Bolt):
    outputs = ["word", "one"]

    def process(self, tup):
        for word in tup.values.sentence.split():
            self.emit([word, 1])


class Count(Bolt):
    outputs = ["word", "count"]

    def initialize(self, conf, context):
        self.counts = defaultdict(int)

    def process(self, tup):
        word = tup.values.word
        self.counts[word] = count = self.counts[word] + 1
        self.emit([word, count])


cores = os.cpu_count()
builder = TopologyBuilder()
builder.set_spout("sentences", Paced())
builder.set_bolt("split", Split(), parallelism=cores).shuffle_grouping("sentences")
builder.set_bolt("count", Count(), parallelism=cores).fields_grouping("split", "word")
topology = builder.create_topology()
