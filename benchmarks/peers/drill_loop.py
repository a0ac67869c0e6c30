"""A count or a group-by as a bare aiokafka and msgspec loop. Arguments: brokers, topic, job."""

import asyncio
import gc
import sys
from collections import Counter
from operator import attrgetter

import msgspec
from aiokafka import AIOKafkaConsumer, TopicPartition


class Anything(msgspec.Struct, gc=False):
    pass


class Click(msgspec.Struct, gc=False):
    pageName: str


async def main(servers, topic, job):
    gc.disable()
    decode = msgspec.json.Decoder(Anything if job == "count" else Click).decode
    value, page, pages, count = attrgetter("value"), attrgetter("pageName"), Counter(), 0
    consumer = AIOKafkaConsumer(
        topic,
        bootstrap_servers=servers,
        auto_offset_reset="earliest",
        check_crcs=False,
        fetch_max_wait_ms=10,
    )
    await consumer.start()
    partitions = [TopicPartition(topic, index) for index in consumer.partitions_for_topic(topic)]
    total = sum((await consumer.end_offsets(partitions)).values())
    while count < total:
        # Small bites stay in the processor's cache.
        for records in (await consumer.getmany(timeout_ms=1000, max_records=2000)).values():
            clicks = list(map(decode, map(value, records)))
            count += len(clicks)
            if job != "count":
                pages.update(map(page, clicks))
    await consumer.stop()
    for row in pages.items() or [[count]]:
        print(*row, sep=",")


asyncio.run(main(*sys.argv[1:]))
