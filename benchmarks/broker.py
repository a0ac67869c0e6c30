"""A Kafka broker that is set up for speed, and a quick way to fill its topics."""

import asyncio
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import racing  # noqa: F401  It makes the fixtures importable.
from aiokafka import AIOKafkaProducer

import kafka_broker


class Broker(kafka_broker.Broker):
    jvm = ("-Xmx1g",)

    def load(self, records, partitions=2):
        """A new topic of these `(partition, key, value)`, in batches of 256 kB."""
        topic, now = self.topic(partitions), int(time.time() * 1000)

        async def load():
            options = {"max_batch_size": 256 << 10, "enable_idempotence": True}
            async with AIOKafkaProducer(bootstrap_servers=self.servers, **options) as producer:
                batches = [producer.create_batch() for _ in range(partitions)]

                async def send(partition):
                    await (
                        await producer.send_batch(batches[partition], topic, partition=partition)
                    )
                    batches[partition] = producer.create_batch()

                for partition, key, value in records:
                    while not batches[partition].append(key=key, value=value, timestamp=now):
                        await send(partition)
                for partition, batch in enumerate(batches):
                    if batch.record_count():
                        await send(partition)

        asyncio.run(load())
        return topic


@contextmanager
def running_broker():
    with tempfile.TemporaryDirectory(prefix="pystorm-bench-") as folder:
        broker = Broker(Path(folder)).start()
        try:
            yield broker
        finally:
            broker.stop()
