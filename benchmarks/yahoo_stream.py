"""The Yahoo streaming benchmark as a stream: count each campaign's views, in windows of 10 s."""

import json
import os
from pathlib import Path

from report import mark

from pystorm import EventTime
from pystorm.connectors.kafka import KafkaBolt, KafkaSpout
from pystorm.streams import StreamBuilder
from pystorm.windows import Tumbling


class Events(KafkaSpout):
    def activate(self):
        mark("start")


ads = map(json.loads, Path(os.environ["BENCH_ADS"]).read_text().splitlines())
campaigns = {ad["ad_id"]: ad["campaign_id"] for ad in ads}
servers, group = os.environ["BENCH_BROKER"], os.environ["BENCH_GROUP"]
source = Events(os.environ["BENCH_INPUT"], servers, group, format="json", until_end=True)

streams = StreamBuilder()
events = streams.new_stream(source, EventTime("value.event_time", unit="ms"))
views = events.filter(lambda record: record.value["event_type"] == "view")
counts = views.key_by(lambda record: campaigns[record.value["ad_id"]]).window(Tumbling(10)).count()
rows = counts.map(
    lambda each: {"campaign": each.key, "start": int(each.start), "views": each.value}
)
rows.to(KafkaBolt(os.environ["BENCH_OUTPUT"], servers, format="json"))
topology = streams.build()
