"""`bytewax_jobs.py JOB PORT...`, with a port for each process. Kafka jobs have recovery on."""

import json
import sys
from collections import Counter
from datetime import UTC, datetime, timedelta
from pathlib import Path

import bytewax.operators as op
import bytewax.operators.windowing as win
import orjson
from bytewax.connectors import files, kafka
from bytewax.dataflow import Dataflow
from bytewax.recovery import RecoveryConfig, init_db_dir
from bytewax.run import cli_main
from bytewax.testing import TestingSink
from common import READING, SETTINGS, WRITING, in_processes, mark, save_counts

job, *ports = sys.argv[1:]
flow, counts, options = Dataflow("peer"), [], {"epoch_interval": timedelta(seconds=10)}


class Lines(files.DirSource):
    def build_part(self, *arguments):
        mark("start")
        return super().build_part(*arguments)


def read_lines():
    return op.input("lines", flow, Lines(Path(SETTINGS["parts"]), batch_size=100_000))


def read_topic():
    init_db_dir(Path.cwd(), 1)
    options["recovery_config"] = RecoveryConfig(Path.cwd())
    source = kafka.KafkaSource(
        [SETTINGS["broker"]], [SETTINGS["input"]], add_config=READING, batch_size=5000
    )
    return op.input("records", flow, source)


def write_topic(stream):
    op.output("out", stream, kafka.KafkaSink([SETTINGS["broker"]], SETTINGS["output"], WRITING))


def each_word():
    def add(cell, word):
        if not cell:
            counts.append(cell := [word, 0])
        cell[1] += 1
        return cell, None

    words = op.flat_map("split", read_lines(), lambda line: [(w, w) for w in line.split()])
    running = op.stateful_map("count", words, add)
    op.output("out", op.flat_map_batch("drop", running, lambda batch: ()), TestingSink([]))


def summed_words():
    words = op.flat_map("split", read_lines(), str.split)
    op.output("out", op.count_final("count", words, lambda word: word), TestingSink(counts))


def orders():
    def keep_large(records, message=kafka.KafkaSinkMessage, dumps=orjson.dumps):
        mark("start")
        parsed = [orjson.loads(record.value) for record in records]
        return [
            message(None, dumps({"ID": each["ID"], "TOTAL": total}))
            for each in parsed
            if (total := each["UNIT_PRICE"] * each["QUANTITY"]) > 50
        ]

    write_topic(op.flat_map_batch("large", read_topic(), keep_large))


def yahoo():
    """Each batch is counted by hand first: Bytewax's windows cost microseconds an item."""
    campaigns = {row["ad_id"]: row["campaign_id"] for row in map(json.loads, open(SETTINGS["ads"]))}  # noqa: SIM115

    def count_views(records):
        mark("start")
        cells = Counter(
            (campaigns[each["ad_id"]], int(each["event_time"]) // 10_000)
            for each in [orjson.loads(record.value) for record in records]
            if each["event_type"] == "view"
        )
        return [(campaign, (number, views)) for (campaign, number), views in cells.items()]

    def encode(result):
        campaign, (number, views) = result
        row = {"campaign": campaign, "start": number * 10, "views": views}
        return kafka.KafkaSinkMessage(None, orjson.dumps(row))

    clock = win.EventClock(
        lambda cell: datetime.fromtimestamp(cell[0] * 10, UTC), timedelta(minutes=1)
    )
    windows = win.TumblingWindower(timedelta(seconds=10), datetime.fromtimestamp(0, UTC))
    cells = op.flat_map_batch("views", read_topic(), count_views)
    totals = win.fold_window(
        "count", cells, clock, windows, int, lambda n, cell: n + cell[1], int.__add__, ordered=False
    )
    write_topic(op.map("encode", totals.down, encode))


def work(index):
    addresses = [f"127.0.0.1:{port}" for port in ports]
    cli_main(
        flow, **options, **({"process_id": index, "addresses": addresses} if ports[1:] else {})
    )
    mark("end")
    if counts:
        save_counts(counts)


{each.__name__: each for each in (each_word, summed_words, orders, yahoo)}[job]()
in_processes(len(ports), work)
