"""An endless topology, for a cluster: random words gain exclamation marks, twice.

pystorm jar examples/exclamation.py exclamation
"""

import random
import time

from pystorm import Bolt, Spout, TopologyBuilder


class Words(Spout):
    outputs = ["word"]

    def initialize(self, conf, context):
        self.count = 0

    def next_tuple(self):
        time.sleep(0.1)
        self.count += 1
        self.emit([random.choice(["thunder", "hail", "gale", "squall"])], tup_id=self.count)


class Exclaim(Bolt):
    outputs = ["word"]

    def process(self, tup):
        self.emit([tup.values.word + "!!!"])


class Log(Bolt):
    def process(self, tup):
        self.logger.info(tup.values.word)


builder = TopologyBuilder()
builder.set_spout("words", Words(), parallelism=2)
builder.set_bolt("exclaim", Exclaim(), parallelism=3).shuffle_grouping("words")
builder.set_bolt("again", Exclaim(), parallelism=2).shuffle_grouping("exclaim")
builder.set_bolt("log", Log()).shuffle_grouping("again")
topology = builder.create_topology({"topology.workers": 2})
