"""Word count through two ShellBolts, with acking on.

    pystorm local words_shell.py -- PYTHON SCRIPT [TASKS]

runs `PYTHON SCRIPT split TASKS` and `PYTHON SCRIPT count TASKS` as its bolts, on the lines of the
files in BENCH_PARTS. A multilang bolt cannot be told that its input has ended, so once every line
is acked a tuple goes down the stream `end`, on which the counters write their counts.
"""

import os
import sys
from itertools import chain
from pathlib import Path

from report import mark

from pystorm import ShellBolt, Spout, Stream, TopologyBuilder

END = Stream(["marker"], "end")


class Lines(Spout):
    outputs = ["line", END]

    def initialize(self, conf, context):
        self.lines = chain.from_iterable(map(open, Path(os.environ["BENCH_PARTS"]).iterdir()))
        self.emitted = self.acked = 0

    def activate(self):
        mark("start")

    def next_tuple(self):
        if line := next(self.lines, None):
            self.emitted += 1
            self.emit([line.rstrip("\n")], tup_id=self.emitted)
        elif self.acked == self.emitted:
            mark("end")
            self.emit([0], stream="end")
            self.finish()

    def ack(self, tup_id):
        self.acked += 1


python, script, *rest = sys.argv[1:]
tasks = int(rest[0]) if rest else os.cpu_count()
split = ShellBolt([python, "-EB", script, "split", str(tasks)], outputs=["word", END])
count = ShellBolt([python, "-EB", script, "count", str(tasks)])
builder = TopologyBuilder()
builder.set_spout("lines", Lines())
builder.set_bolt("split", split, tasks).shuffle_grouping("lines").all_grouping("lines", "end")
builder.set_bolt("count", count, tasks).fields_grouping("split", "word").all_grouping(
    "split", "end"
)
topology = builder.create_topology()
