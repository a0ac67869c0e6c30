"""Fills a Kafka topic with clicks, for `pystorm drill`. See docs/drill.md.

python examples/clickstream.py localhost:9092
"""

import asyncio
import json
import sys

from aiokafka import AIOKafkaProducer, TopicPartition
from aiokafka.admin import AIOKafkaAdminClient, NewTopic, RecordsToDelete

TOPIC = "clickstream-json-demo"
PARTITIONS, CLICKS, EXPIRED = 4, 980, 10
START_MS = 1509926023000
PAGES = "login home search product reviews cart checkout payment orders account logout"
REFERRERS = ["bing", "yahoo", "yelp", "google"]


def click(number):
    pages = PAGES.split()
    return {
        "userID": f"user-{number % 97}",
        "sessionID": f"session-{number // 7}",
        "pageName": pages[number % len(pages)],
        "refferalUrl": REFERRERS[number % len(REFERRERS)],
        "ipAddress": f"192.0.2.{number % 250 + 1}",
        "userAgent": "Mozilla/5.0 (X11; Linux x86_64)",
        "client_ts": START_MS + number,
    }


async def fill(servers):
    admin = AIOKafkaAdminClient(bootstrap_servers=servers)
    try:
        await admin.start()
        if TOPIC in await admin.list_topics():
            sys.exit(f"The topic {TOPIC} exists already.")
        # The clicks are from 2017, so the usual retention would remove them within minutes.
        kept = {"retention.ms": "-1"}
        await admin.create_topics([NewTopic(TOPIC, PARTITIONS, 1, topic_configs=kept)])
        async with AIOKafkaProducer(bootstrap_servers=servers, enable_idempotence=True) as producer:
            sent = [
                await producer.send(
                    TOPIC,
                    json.dumps(click(number)).encode(),
                    partition=number % PARTITIONS,
                    timestamp_ms=START_MS + number,
                )
                for number in range(-EXPIRED * PARTITIONS, CLICKS)
            ]
            await asyncio.gather(*sent)
        # As in any topic with some age, the offsets then do not start at 0.
        await admin.delete_records(
            {TopicPartition(TOPIC, index): RecordsToDelete(EXPIRED) for index in range(PARTITIONS)}
        )
    finally:
        await admin.close()
    print(f"The topic {TOPIC} has {CLICKS} clicks.")


if __name__ == "__main__":
    asyncio.run(fill(sys.argv[1] if sys.argv[1:] else "localhost:9092"))
