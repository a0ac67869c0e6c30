"""Jobs from Kafka to Kafka, beside Bytewax and Quix Streams.

The clock runs from the first read to the broker's time on the last record that is expected.
"""

import json
import random
import time
import uuid
from collections import Counter
from functools import partial

import msgspec
import racing
import rivals
from broker import running_broker
from racing import HERE, PYSTORM, Side, check

FIRST_MS, EVENTS_A_MS = 1_700_000_000_000, 10


def orders(size, expected):
    """About half have a total over 50."""
    rng = random.Random(1)
    for id in range(size):
        price, quantity = rng.randint(1, 23), rng.randint(1, 10)
        if price * quantity > 50:
            expected.append((id, price * quantity))
        order = {
            "ID": id,
            "UNIT_PRICE": price,
            "QUANTITY": quantity,
            "NOTE": rng.randbytes(20).hex(),
        }
        yield id % 2, None, json.dumps(order).encode()


def make_ads():
    rng = random.Random(1)
    ids = [str(uuid.UUID(int=rng.getrandbits(128))) for _ in range(1100)]
    return {ad: ids[index % 100] for index, ad in enumerate(ids[100:])}


def write_ads(path):
    rows = ({"ad_id": ad, "campaign_id": campaign} for ad, campaign in make_ads().items())
    path.write_bytes(msgspec.json.Encoder().encode_lines(rows))


def ad_events(size, expected):
    """A third are views. A last one for each ad, a day later, closes the windows."""
    rng, ads, views = random.Random(2), make_ads(), Counter()
    ids, kinds = list(ads), ["banner", "modal", "sponsored-search", "mail", "mobile"]
    people = [str(uuid.UUID(int=rng.getrandbits(128))) for _ in range(10_000)]
    for number in range(size + len(ids)):
        at = FIRST_MS + number // EVENTS_A_MS
        ad, action = rng.choice(ids), rng.choice(["view", "click", "purchase"])
        if number >= size:
            ad, action, at = ids[number - size], "view", FIRST_MS + 86_400_000
        elif action == "view":
            views[ads[ad], at // 10_000 * 10] += 1
        event = {"user_id": rng.choice(people), "page_id": rng.choice(people), "ad_id": ad}
        event |= {"ad_type": rng.choice(kinds), "event_type": action, "event_time": str(at)}
        value = msgspec.json.encode(event | {"ip_address": "192.0.2.1"})
        yield int(ads[ad][0], 16) % 2, ads[ad].encode(), value
    expected += [(*cell, count) for cell, count in views.items()]


def run_once(broker, source, expected, command):
    target = broker.topic(2, message_timestamp_type="LogAppendTime")
    settings = {"BROKER": broker.servers, "INPUT": source, "OUTPUT": target, "GROUP": target}
    settings["ADS"] = racing.cached("ads.jsonl", write_ads)
    wanted, found = set(expected), []

    def has_all():
        if sum(broker.ends(target).values()) < len(wanted):
            return time.sleep(0.5)
        rows = ((tuple(json.loads(r.value).values()), r.timestamp) for r in broker.read(target))
        found[:] = [each for each in rows if FIRST_MS // 1000 + 86_400 not in each[0]]
        return len(found) >= len(wanted)

    env = {f"BENCH_{name}": value for name, value in settings.items()}
    done = racing.run(command(), env=env, until=has_all)
    check((len(found) >= len(wanted) or has_all()) and len(found) == len(wanted))
    check({row for row, _ in found} == wanted)
    broker.delete(target)
    return max(at for _, at in found) / 1000 - done.start


def local(file, *options):
    return lambda: [*PYSTORM, "local", HERE / file, *options]


def peers(job):
    return {
        "Bytewax 0.21, at least once": partial(rivals.bytewax, job, rivals.CORES),
        "Quix Streams 3.28, at least once": partial(rivals.quix, job),
    }


JOBS = {
    "Kafka filter, a call for each": (
        orders,
        {
            "Bolts, acked": local("kafka_filter.py"),
            "Bolts, exactly once": local("kafka_filter.py", "-ctopology.guarantee=exactly-once"),
        },
        dict([*peers("orders").items()][1:]),
    ),
    "Kafka filter, in any way": (
        orders,
        {
            "A stream, exactly once": local("kafka_filter_stream.py"),
            "SQL, exactly once": local("kafka_filter_sql.py"),
        },
        dict([*peers("orders").items()][:1]),
    ),
    "Yahoo's ad views": (
        ad_events,
        {
            "A stream, exactly once": local("yahoo_stream.py"),
            "SQL, exactly once": local("yahoo_sql.py"),
        },
        peers("yahoo"),
    ),
}

if __name__ == "__main__":
    options = racing.parser(__doc__).parse_args()
    size, loaded = round(3_000_000 * options.scale), {}
    racing.heading()
    with running_broker() as broker:
        for job, (generate, *sides) in JOBS.items():
            if not racing.wanted(job, options):
                continue
            if generate not in loaded:
                expected = []
                loaded[generate] = broker.load(generate(size, expected)), expected
                broker.read(broker.load(generate(size // 10, [])))  # It warms the broker up.
            ours, others = (
                [
                    Side(name, partial(run_once, broker, *loaded[generate], run))
                    for name, run in each.items()
                ]
                for each in sides
            )
            racing.race(job, size, ours, others, options)
