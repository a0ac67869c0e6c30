"""Storm SQL by itself: a row's latency, a small script's time, and files at two sizes."""

import asyncio
import json
import random
import statistics
import tempfile
import threading
import time
from pathlib import Path

import racing
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition
from racing import PYSTORM, check, heading, row

SCRIPT = """
CREATE EXTERNAL TABLE ORDERS (ID INT PRIMARY KEY, UNIT_PRICE INT, QUANTITY INT, NOTE VARCHAR)
  LOCATION '{}' PARALLELISM {}
CREATE EXTERNAL TABLE LARGE (ID INT PRIMARY KEY, TOTAL INT, NOTE VARCHAR) LOCATION '{}'
INSERT INTO LARGE SELECT ID, 1000 / QUANTITY * UNIT_PRICE, NOTE FROM ORDERS WHERE UNIT_PRICE > 11
"""


def run_script(source, sink, tasks, *options, until=None):
    with tempfile.TemporaryDirectory(prefix="pystorm-bench-") as folder:
        Path(folder, "job.sql").write_text(SCRIPT.format(source, tasks, sink))
        done = racing.run([*PYSTORM, "sql", "job.sql", *options], folder, until=until)
        lines = (part.read_bytes().count(b"\n") for part in Path(folder).glob("out/part-*"))
        return done, sum(lines)


async def round_trips(servers, source, target, count):
    """From before a message is sent until its result has been read, in milliseconds."""
    order, found = b'{"ID":%d,"UNIT_PRICE":20,"QUANTITY":5}', []
    async with (
        AIOKafkaProducer(bootstrap_servers=servers) as producer,
        AIOKafkaConsumer(bootstrap_servers=servers, isolation_level="read_committed") as consumer,
    ):
        consumer.assign([TopicPartition(target, 0)])
        consumer.seek(TopicPartition(target, 0), 0)
        for id in range(count + 3):
            sent = time.perf_counter()
            await producer.send(source, order % id)
            result = await asyncio.wait_for(consumer.getone(), 60)
            found.append((time.perf_counter() - sent) * 1000)
            check(json.loads(result.value)["ID"] == id)
            await asyncio.sleep(random.uniform(0.02, 0.1))
    return found[3:]  # The first have waited for the start.


def latency(broker, guarantee, count):
    topics, found = [broker.topic(), broker.topic()], []
    client = threading.Thread(
        target=lambda: found.extend(asyncio.run(round_trips(broker.servers, *topics, count)))
    )
    client.start()
    source, sink = (f"kafka://{topic}?bootstrap-servers={broker.servers}" for topic in topics)
    options = "--local", f"-ctopology.guarantee={guarantee}"
    run_script(source, sink, 1, *options, until=lambda: not client.is_alive())
    check(len(found) == count)
    row(guarantee, count, f"{statistics.median(found):.1f}", f"{max(found):.1f}")


def orders(size, bad_every, suffix):
    """The file, and how many rows are to come of it. A bad row divides by zero."""

    def write(path):
        rng = random.Random(1)
        form = '{"ID":%d,"UNIT_PRICE":%d,"QUANTITY":%d,"NOTE":"%s"}\n'
        form = "%d,%d,%d,%s\n" if suffix == "csv" else form
        path.mkdir()
        with open(path / f"orders.{suffix}", "w") as file:
            for id in range(size):
                quantity = 0 if bad_every and id % bad_every == 1 else rng.randint(1, 10)
                file.write(form % (id, 12 if id % 2 else 11, quantity, rng.randbytes(20).hex()))

    folder = racing.cached(f"sql-orders-{size}-{bad_every}-{suffix}", write)
    bad = len(range(1, size, bad_every)) if bad_every else 0
    return f"file://{folder}/orders.{suffix}", size // 2 - bad


def from_file(job, size, repeat, *options, bad_every=0, suffix="jsonl"):
    (source, expected), runs = orders(size, bad_every, suffix), []
    for _ in range(repeat):
        done, written = run_script(source, "file://out", 1 + (size > 1000), *options)
        check(written == (0 if "--explain" in options else expected))
        runs.append(done)
    secs = statistics.median(each.ended - each.launched for each in runs)
    row(job, size, f"{secs:.2f}", round(max(each.peak_mb for each in runs)))


if __name__ == "__main__":
    options = racing.parser(__doc__).parse_args()
    if racing.wanted("files", options):
        size, repeat = round(1_000_000 * options.scale), options.repeat
        heading("Storm SQL from a file", "Rows", "Seconds from launch", "Peak MB")
        from_file("--explain", 10, repeat, "--explain")
        from_file("JSON", 10, repeat, "--local")
        from_file("JSON", size, repeat, "--local")
        from_file("JSON", 10 * size, repeat, "--local")
        from_file("CSV", 10 * size, repeat, "--local", suffix="csv")
        from_file("JSON, one row in 100 bad", size, repeat, "--local", bad_every=100)
        print()
    if racing.wanted("latency", options):
        from broker import running_broker

        heading("Storm SQL from Kafka to Kafka, at low load", "Rows", "Median ms", "Longest ms")
        with running_broker() as broker:
            latency(broker, "at-least-once", max(round(200 * options.scale), 5))
            latency(broker, "exactly-once", max(round(10 * options.scale), 2))
