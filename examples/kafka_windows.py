"""Sums each shop's orders by the minute, from one Kafka topic to another, exactly once.

    pystorm local examples/kafka_windows.py NAME -- [SERVERS [INPUT_TOPIC [OUTPUT_TOPIC]]]

It reads records such as {"shop": "north", "cents": 1250, "at": "2026-01-01T12:00:30Z"} from
`orders` on 127.0.0.1:9092, and writes to `orders-by-minute`. Orders may be ten seconds out of
order; later ones, and those that are malformed, become dead letters. Kill the run and start it
again with the same NAME: it goes on with the windows that were open.
"""

import sys

from pystorm import Bolt, EventTime, Reject, TopologyBuilder, WindowedBolt
from pystorm.connectors.kafka import KafkaBolt, KafkaSpout
from pystorm.windows import Tumbling


class Parse(Bolt):
    """A bad order is turned away here, where it does not take its whole window with it."""

    outputs = ["shop", "cents"]

    def process(self, tup):
        match tup.values.value:
            case {"shop": str(shop), "cents": int(cents)}:
                self.emit([shop, cents])
            case _:
                raise Reject("An order needs a shop, and a whole number of cents.")


class Sum(WindowedBolt):
    outputs = ["key", "value"]
    window = Tumbling(60)

    def process_window(self, window):
        cents = sum(tup.values.cents for tup in window.tuples)
        result = {"start": window.start, "orders": len(window.tuples), "cents": cents}
        self.emit([window.key, result])


def build(servers="127.0.0.1:9092", source="orders", target="orders-by-minute"):
    builder = TopologyBuilder()
    ordered_at = EventTime("value.at", lag=10)
    builder.set_spout("orders", KafkaSpout(source, servers, format="json"), event_time=ordered_at)
    builder.set_bolt("parse", Parse(), parallelism=2).shuffle_grouping("orders")
    builder.set_bolt("sum", Sum(), parallelism=2).fields_grouping("parse", "shop")
    builder.set_bolt("out", KafkaBolt(target, servers, format="json")).shuffle_grouping("sum")
    return builder.create_topology()


topology = build(*sys.argv[1:4])
