"""A real Kafka broker on loopback, which can be killed and started again, and a plain client.

The client is aiokafka's own consumer and producer, so it shares no code with the connector.
"""

import asyncio
import os
import signal
import subprocess
from contextlib import suppress
from itertools import count

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition
from aiokafka.admin import AIOKafkaAdminClient, NewPartitions, NewTopic, RecordsToDelete
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType
from aiokafka.errors import KafkaError

from daemons import Daemon, free_port
from maven import jars
from support import wait_for

ARTIFACTS = "org.apache.kafka:kafka_2.13:4.4.0", "org.slf4j:slf4j-simple:1.7.36"
_SETTINGS = {
    "process.roles": "broker,controller",
    "node.id": 1,
    "controller.listener.names": "CONTROLLER",
    "inter.broker.listener.name": "PLAINTEXT",
    "log.dirs": "data",
    "log.cleaner.backoff.ms": 100,
    "log.cleaner.dedupe.buffer.size": 4 << 20,
    "log.index.size.max.bytes": 1 << 20,
    "group.initial.rebalance.delay.ms": 0,
    "offsets.topic.num.partitions": 1,
    "offsets.topic.replication.factor": 1,
    "transaction.state.log.num.partitions": 1,
    "transaction.state.log.replication.factor": 1,
    "transaction.state.log.min.isr": 1,
    # After a kill, a broker cannot register again until its old session has expired.
    "broker.session.timeout.ms": 2000,
    "broker.heartbeat.interval.ms": 500,
}
_topics = count()


class Broker(Daemon):
    """`stop()` is `kill -9`, and `start()` returns once it serves. `servers` is its address."""

    jvm = "-Xmx512m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1"

    def __init__(self, folder, settings=(), listeners=(), formatting=(), host="127.0.0.1"):
        """`listeners` names further security protocols; `addresses` then has one for each.
        `formatting` has further arguments for Kafka's storage tool."""
        folder.mkdir(parents=True, exist_ok=True)
        names = ["PLAINTEXT", *listeners, "CONTROLLER"]
        self.addresses = {name: f"{host}:{free_port()}" for name in names}
        self.servers = self.addresses["PLAINTEXT"]
        urls = [f"{name}://{address}" for name, address in self.addresses.items()]
        protocols = [f"{name}:{name}" for name in names[:-1]] + ["CONTROLLER:PLAINTEXT"]
        own = {
            "controller.quorum.voters": f"1@{self.addresses['CONTROLLER']}",
            "listeners": ",".join(urls[:-1] if "process.roles" in settings else urls),
            "advertised.listeners": ",".join(urls[:-1]),
            "listener.security.protocol.map": ",".join(protocols),
        }
        lines = (f"{key}={value}\n" for key, value in (_SETTINGS | own | dict(settings)).items())
        (folder / "server.properties").write_text("".join(lines))
        java = ["java", *self.jvm, "-cp", f"{jars(*ARTIFACTS)}/*"]
        tool = ["kafka.tools.StorageTool", "format", "-t", "cHlzdG9ybS10ZXN0cy0wMQ", "-c"]
        subprocess.run(
            [*java, *tool, "server.properties", *formatting],
            cwd=folder,
            check=True,
            capture_output=True,
        )
        super().__init__([*java, "kafka.Kafka", "server.properties"], folder / "log")

    def start(self):
        starts = self._starts()
        super().start()
        wait_for(lambda: self._starts() > starts or self.process.poll() is not None, 100)
        assert self.process.poll() is None, self.output()[-5000:]
        return self

    def restart(self):
        self.stop(signal.SIGKILL)
        return self.start()

    def companion(self, folder):
        """A second broker for this one's cluster. It has not been started."""
        voters = f"1@{self.addresses['CONTROLLER']}"
        settings = {"process.roles": "broker", "node.id": 2, "controller.quorum.voters": voters}
        return Broker(folder, settings)

    def topic(self, partitions=1, name=None, replicas=1, **settings):
        """Create a topic, and return its name. Settings have `_` for `.`."""
        name = name or f"topic-{os.getpid()}-{next(_topics)}"
        new = NewTopic(name, partitions, replicas, topic_configs=_dotted(settings))
        answer = self._admin("create_topics", [new])
        assert not answer.topic_errors[0][1], answer
        wait_for(lambda: name in self.topics())
        return name

    def topics(self):
        return self._admin("list_topics")

    def leaders(self, topic):
        with suppress(KafkaError):
            return {each["leader"] for each in self._describe(topic)["partitions"]}
        return set()

    def grow(self, topic, partitions):
        self._admin("create_partitions", {topic: NewPartitions(partitions)})
        wait_for(lambda: len(self._describe(topic)["partitions"]) == partitions)

    def configure(self, topic, **settings):
        resource = ConfigResource(ConfigResourceType.TOPIC, topic, _dotted(settings))
        self._admin("alter_configs", [resource])
        asked = ConfigResource(ConfigResourceType.TOPIC, topic)

        def current():
            entries = self._admin("describe_configs", [asked])[0].resources[0][-1]
            return {name: value for name, value, *_ in entries}

        wait_for(lambda: _dotted(settings).items() <= current().items())

    def delete(self, topic):
        self._admin("delete_topics", [topic])
        wait_for(lambda: topic not in self.topics())

    def expire(self, topic, before, partition=0):
        """As retention does."""
        self._admin("delete_records", {TopicPartition(topic, partition): RecordsToDelete(before)})

    def committed(self, group):
        """The group's offset for each `(topic, partition)`."""
        with suppress(KafkaError):
            found = self._admin("list_consumer_group_offsets", group)
            return {tuple(partition): each.offset for partition, each in found.items()}
        return {}

    def write(self, topic, values, abort=False, client=(), **record):
        """Each value is bytes, text, None, or a dict of `send`'s arguments, as `record` is."""

        async def write():
            options = {"enable_idempotence": True, "linger_ms": 5, "retry_backoff_ms": 20}
            options |= dict(client)
            async with AIOKafkaProducer(bootstrap_servers=self.servers, **options) as producer:
                if transactional := "transactional_id" in options:
                    await producer.begin_transaction()
                sent = []
                for value in values:
                    given = record | (value if isinstance(value, dict) else {"value": value})
                    for part in ("key", "value"):
                        if isinstance(given.get(part), str):
                            given[part] = given[part].encode()
                    sent.append(await producer.send(topic, **given))
                await asyncio.gather(*sent)
                if transactional:
                    await (producer.abort_transaction if abort else producer.commit_transaction)()

        asyncio.run(write())

    def read(self, topic):
        """Every committed record, up to the first transaction that is still open."""
        indexes = [each["partition"] for each in self._describe(topic)["partitions"]]

        async def read():
            partitions, records = [TopicPartition(topic, index) for index in indexes], []
            consumer = AIOKafkaConsumer(
                bootstrap_servers=self.servers,
                isolation_level="read_committed",
                auto_offset_reset="earliest",
                fetch_max_wait_ms=10,
                retry_backoff_ms=20,
            )
            await consumer.start()
            try:
                consumer.assign(partitions)
                for partition, end in (await consumer.end_offsets(partitions)).items():
                    while await consumer.position(partition) < end:
                        found = await consumer.getmany(partition, timeout_ms=10)
                        records += found.get(partition, [])
            finally:
                with suppress(asyncio.CancelledError):
                    await consumer.stop()
            return records

        return asyncio.run(read())

    def ends(self, topic):
        """The end offset of each `(topic, partition)`."""
        partitions = [
            TopicPartition(topic, p["partition"]) for p in self._describe(topic)["partitions"]
        ]

        async def ask():
            with suppress(asyncio.CancelledError):
                async with AIOKafkaConsumer(bootstrap_servers=self.servers) as consumer:
                    found.update(await consumer.end_offsets(partitions))

        found = {}
        asyncio.run(ask())
        return {tuple(partition): end for partition, end in found.items()}

    def values(self, topic):
        return [record.value for record in self.read(topic)]

    def _describe(self, topic):
        return self._admin("describe_topics", [topic])[0]

    def _starts(self):
        return self.output().count("Kafka Server started") if self.log.exists() else 0

    def _admin(self, method, *arguments):
        async def call():
            admin = AIOKafkaAdminClient(bootstrap_servers=self.servers)
            try:
                await admin.start()
                return await getattr(admin, method)(*arguments)
            finally:
                await admin.close()

        return asyncio.run(call())


def _dotted(settings):
    return {key.replace("_", "."): str(value) for key, value in settings.items()}
