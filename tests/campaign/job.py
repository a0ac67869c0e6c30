"""From Kafka, through a count in state or a plain bolt, to Kafka, files and a database."""

import sys
import time

from pystorm import Bolt, Reject, StatefulBolt, TopologyBuilder
from pystorm.connectors.database import DatabaseSink
from pystorm.connectors.files import FileSink
from pystorm.connectors.kafka import KafkaBolt, KafkaSpout

PRIVATE = "only-between-bolts"


class Read(Bolt):
    outputs = ["key", "value", "private"]

    def process(self, tup):
        self.emit([tup.values.key, tup.values.value, PRIVATE])


class Copy(Bolt):
    outputs = ["key", "value"]

    def process(self, tup):
        value = tup.values.value.rstrip()
        if value.startswith("bad"):
            raise Reject("bad")
        if value.startswith("slow"):
            time.sleep(0.001)
        self.emit([tup.values.key, f"0 {value}"])


class Count(StatefulBolt):
    outputs = ["key", "value"]

    def process(self, tup):
        key, value = tup.values.key, tup.values.value.rstrip()
        count = self.state[key] = self.state.get(key, 0) + 1
        self.emit([key, f"{count} {value}"])
        if value.startswith("bad"):  # Only now, so that there is something to undo.
            raise Reject("bad")
        if value.startswith("slow"):
            time.sleep(0.001)


def build(mode, tasks, source, sinks=(), spouts=2):
    builder = TopologyBuilder()
    builder.set_spout("source", source, spouts)
    builder.set_bolt("read", Read(), 2).fields_grouping("source", "key")
    work = Count() if mode == "exact" else Copy()
    builder.set_bolt("work", work, tasks).fields_grouping("read", "key")
    for name, sink in dict(sinks).items():
        builder.set_bolt(name, sink, 2).shuffle_grouping("work")
    return builder.create_topology({"topology.state.checkpoint.interval.ms": 200})


if __name__ == "__topology__":
    mode, tasks, servers, folder = sys.argv[1:]
    sinks = {
        "kafka": KafkaBolt(mode, servers),
        "files": FileSink(f"{folder}/{mode}", roll_secs=2),
        "database": DatabaseSink(f"sqlite:///{folder}/{mode}.db", "rows"),
    }
    topology = build(mode, int(tasks), KafkaSpout("input", servers, group_id=mode), sinks)
