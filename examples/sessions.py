"""Groups each user's clicks into sessions, exactly once, through upgrades and rescaling.

    pystorm jar examples/sessions.py sessions -- [SERVERS [TOPIC [FOLDER]]]
    pystorm jar examples/sessions.py sessions --replace -- ...    # after an edit
    pystorm rebalance sessions -n 2 -e sessions=4

It reads records such as {"user": "ann", "page": "/", "at": "2026-01-01T12:00:30Z"} from `clicks`
on 127.0.0.1:9092, and writes JSON lines to ~/sessions. Half an hour with no click ends a session.
"""

import sys
from pathlib import Path

from pystorm import Bolt, EventTime, Reject, TopologyBuilder, WindowedBolt
from pystorm.connectors.files import FileSink
from pystorm.connectors.kafka import KafkaSpout
from pystorm.windows import Session


class Parse(Bolt):
    """A record's JSON is the one field `value`, and a grouping needs a field of its own."""

    outputs = ["user", "page"]

    def process(self, tup):
        match tup.values.value:
            case {"user": str(user), "page": str(page)}:
                self.emit([user, page])
            case _:
                raise Reject("A click needs a user and a page.")


class Summarise(WindowedBolt):
    outputs = ["user", "start", "clicks", "entry"]
    window = Session(30 * 60)

    def process_window(self, window):
        self.emit([window.key, window.start, len(window.tuples), window.tuples[0].values.page])


def build(servers="127.0.0.1:9092", topic="clicks", folder=None):
    builder = TopologyBuilder()
    clicked_at = EventTime("value.at", lag=10)
    builder.set_spout("clicks", KafkaSpout(topic, servers, format="json"), event_time=clicked_at)
    builder.set_bolt("parse", Parse()).shuffle_grouping("clicks")
    builder.set_bolt("sessions", Summarise(), parallelism=2).fields_grouping("parse", "user")
    files = FileSink(folder or Path.home() / "sessions")
    builder.set_bolt("save", files).shuffle_grouping("sessions")
    return builder.create_topology()


topology = build(*sys.argv[1:4])
