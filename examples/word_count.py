"""Counts the words of a text file, and prints the commonest.

    pystorm local examples/word_count.py -- [FILE [OUTPUT_FOLDER]]

With no FILE it reads this project's licence. With OUTPUT_FOLDER it also writes every count there.
"""

import heapq
import os
import re
import sys
import unicodedata
from collections import defaultdict
from pathlib import Path

from pystorm import Bolt, TopologyBuilder
from pystorm.connectors.files import FileSink, FileSpout

WORD = re.compile(r"\w+(?:'\w+)*")


class Split(Bolt):
    outputs = ["word"]

    def process(self, tup):
        line = unicodedata.normalize("NFC", tup.values.line).replace(
            "\N{RIGHT SINGLE QUOTATION MARK}", "'"
        )
        for word in WORD.findall(line.lower()):
            self.emit([word])


class Count(Bolt):
    outputs = ["word", "count"]

    def initialize(self, conf, context):
        self.counts = defaultdict(int)

    def process(self, tup):
        self.counts[tup.values.word] += 1

    def end_of_input(self):
        for word, count in self.counts.items():
            self.emit([word, count])


class PrintTop(Bolt):
    def initialize(self, conf, context):
        self.rows = []

    def process(self, tup):
        self.rows.append(tup.values)

    def end_of_input(self):
        for word, count in heapq.nsmallest(10, self.rows, key=lambda row: (-row.count, row.word)):
            print(f"{count:>12,} {word}")
        print(f"{sum(row.count for row in self.rows):>12,} words, {len(self.rows):,} distinct")


def build(text, output=None):
    cores = os.cpu_count()
    builder = TopologyBuilder()
    builder.set_spout("lines", FileSpout(text))
    builder.set_bolt("split", Split(), parallelism=cores).shuffle_grouping("lines")
    builder.set_bolt("count", Count(), parallelism=cores).fields_grouping("split", "word")
    builder.set_bolt("top", PrintTop()).global_grouping("count")
    if output:
        builder.set_bolt("save", FileSink(output)).shuffle_grouping("count")
    return builder.create_topology()


topology = build(*sys.argv[1:3] or [Path(__file__).parents[1] / "LICENSE"])
