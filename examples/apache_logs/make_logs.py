"""Writes made-up requests to the topic apache-logs, for errors.sql and slow.sql.

python make_logs.py --count 1000
pystorm sql errors.sql --local
"""

import argparse
import asyncio
import json
import random
from datetime import UTC, datetime

from aiokafka import AIOKafkaProducer


def request(id, rng):
    page, item = rng.choice(["/list", "/cart", "/search", "/old"]), rng.randrange(100)
    return {
        "ID": id,
        "REMOTE_IP": f"192.0.2.{rng.randrange(1, 255)}",
        "REQUEST_METHOD": rng.choice(["GET", "GET", "POST"]),
        "REQUEST_URL": page,
        "REQUEST_URL_PORT": None,
        "REQUEST_URL_QUERY_DICT": {"item": [str(item)]} if page == "/search" else {},
        "STATUS": rng.choices(["200", "301", "404", "500"], [90, 4, 4, 2])[0],
        "TIME_ISO": datetime.now(UTC).isoformat(timespec="seconds"),
        "TIME_US": str(round(rng.lognormvariate(10.5, 1))),
    }


async def send(options):
    rng = random.Random(1)
    async with AIOKafkaProducer(bootstrap_servers=options.bootstrap_servers) as producer:
        for id in range(1, options.count + 1):
            await producer.send_and_wait("apache-logs", json.dumps(request(id, rng)).encode())
            await asyncio.sleep(1 / options.rate)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--bootstrap-servers", default="localhost:9092")
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--rate", type=float, default=100, help="requests a second, at most")
    asyncio.run(send(parser.parse_args()))
