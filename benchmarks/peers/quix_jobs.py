"""`quix_jobs.py JOB PROCESSES`"""

import json
import sys

from common import READING, SETTINGS, WRITING, in_processes, mark
from quixstreams import Application


def orders(app):
    def is_large(order):
        mark("start")
        return order["UNIT_PRICE"] * order["QUANTITY"] > 50

    large = app.dataframe(app.topic(SETTINGS["input"])).filter(is_large)
    return large.apply(lambda o: {"ID": o["ID"], "TOTAL": o["UNIT_PRICE"] * o["QUANTITY"]})


def yahoo(app):
    """The input's key is the campaign already, which spares it a topic for regrouping."""
    campaigns = {row["ad_id"]: row["campaign_id"] for row in map(json.loads, open(SETTINGS["ads"]))}  # noqa: SIM115

    def is_view(event):
        mark("start")
        return event["event_type"] == "view"

    def name(window, key, *_):
        return {
            "campaign": key.decode(),
            "start": window["start"] // 1000,
            "views": window["value"],
        }

    views = app.dataframe(app.topic(SETTINGS["input"])).filter(is_view)
    timed = views.set_timestamp(lambda event, *_: int(event["event_time"]))
    known = timed.apply(lambda event: campaigns[event["ad_id"]])
    return known.tumbling_window(10_000).count().final().apply(name, metadata=True)


def work(index):
    app = Application(
        SETTINGS["broker"],
        consumer_group=SETTINGS["group"],
        auto_offset_reset="earliest",
        # The second process then gets its partition at once.
        consumer_extra_config=READING | {"heartbeat.interval.ms": "100"},
        producer_extra_config=WRITING,
        state_dir=f"state-{index}",
        use_changelog_topics=False,
        broker_availability_timeout=0,
        loglevel="WARNING",
    )
    {"orders": orders, "yahoo": yahoo}[sys.argv[1]](app).to_topic(app.topic(SETTINGS["output"]))
    app.run()


in_processes(int(sys.argv[2]), work)
