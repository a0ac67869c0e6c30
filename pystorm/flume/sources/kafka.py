"""A source of the records of Kafka topics."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from pystorm.connectors.kafka.cluster import Partition, patiently
from pystorm.connectors.kafka.group import Group
from pystorm.connectors.kafka.reader import Reader
from pystorm.connectors.kafka.records import Records
from pystorm.connectors.kafka.topics import Topics, parse_start
from pystorm.flume import keys
from pystorm.flume.events import Events, Headers
from pystorm.flume.kafka_client import client, security_keys, topic_name
from pystorm.flume.keys import BadArgument, Key, Keys
from pystorm.flume.source import Source
from pystorm.formats.java_regex import JavaRegex, RegexError
from pystorm.topology.errors import PystormError

_MOST_RECORDS = 4096
_WATCH_SECS = 1.0


def _names(text: str) -> list[str]:
    return text.replace(",", " ").split()


class KafkaSource(Source):
    """Goes on from its group's offsets, and commits them once the events are safe.

    `client_config` is as for `KafkaSpout`. The partitions are shared among this source's tasks.
    """

    keys = Keys(
        servers="kafka.bootstrap.servers",
        topics=Key("kafka.topics", _names, also="topic"),
        topics_regex=Key("kafka.topics.regex", regex=True),
        group_id=Key("kafka.consumer.group.id", also="groupId"),
        batch_size=Key("batchSize", keys.positive),
        auto_offset_reset="kafka.consumer.auto.offset.reset",
        set_topic_header="setTopicHeader",
        topic_header="topicHeader",
        isolation_level="kafka.consumer.isolation.level",
        security_protocol="kafka.consumer.security.protocol",
        tuning="batchDurationMillis backoffSleepIncrement maxBackoffSleep kafka.consumer.*",
        unsupported=f"useFlumeEventFormat header.* zookeeperConnect {security_keys('consumer')}",
    )
    partitioned = True

    def __init__(
        self,
        servers: str,
        topics: Sequence[str] = (),
        topics_regex: str | None = None,
        group_id: str = "flume",
        batch_size: int = 1000,
        auto_offset_reset: Literal["earliest", "latest"] = "earliest",
        set_topic_header: bool = True,
        topic_header: str = "topic",
        isolation_level: Literal["read_committed", "read_uncommitted"] = "read_committed",
        security_protocol: Literal["PLAINTEXT"] = "PLAINTEXT",
        client_config: Mapping[str, Any] | None = None,
    ) -> None:
        self._client = client(
            servers,
            client_config,
            isolation_level=isolation_level,
            security_protocol=security_protocol,
        )
        self._topics = _topics([topics] if isinstance(topics, str) else topics, topics_regex)
        self._group_id = group_id
        self._start = parse_start(auto_offset_reset)
        self._topic_key = topic_header if set_topic_header else None

    def open(self) -> None:
        """Kafka may be down, and the topics may not exist yet: the other sources go on."""
        share = self.context.task_index, self.context.task_count
        reader = self._reader = Reader(
            self._client,
            self._topics,
            *share,
            start=self._start,
            accept_gaps=True,
            on_fetched=self.wake,
        )
        self._safe: dict[Partition, int] = {}
        self._group = Group(reader.cluster, self._group_id, self._safe.copy, self.logger)
        self._trouble: str | None = None
        reader.loop.call_soon(lambda: reader.spawn(self._attend()))

    def read(self) -> tuple[Events, tuple[Partition, int]] | None:
        if (records := self._reader.take(_MOST_RECORDS)) is None:
            return None
        bodies = [value or b"" for value in records.values]
        return Events(bodies, self._headers(records)), (records.partition, records.next_offset)

    def settled(self, position: tuple[Partition, int]) -> None:
        self._safe[position[0]] = position[1]

    def close(self) -> None:
        if self._safe:
            self._reader.loop.run(self._group.commit_last())
        self._reader.close()
        self.report_stall(None)

    async def _attend(self) -> None:
        while not await self._begin():
            await asyncio.sleep(_WATCH_SECS)
        while True:
            self._tell(self._reader.trouble)
            await asyncio.sleep(_WATCH_SECS)

    async def _begin(self) -> bool:
        try:
            starts, beginnings = await patiently(self._reader.locate)
            saved = await self._group.offsets()
        except (ConnectionError, PystormError) as error:
            self._tell(str(error))
            return False
        self._safe.update(starts | self._topics.resume(saved, beginnings))
        self._reader.begin(self._safe)
        self._reader.spawn(self._group.keep_committing())
        return True

    def _tell(self, trouble: str | None) -> None:
        if trouble and trouble != self._trouble:
            self.logger.warning("%s It goes on trying.", trouble)
        self._trouble = trouble
        self.report_stall(trouble)

    def _headers(self, records: Records) -> list[Headers]:
        topic, index = records.partition
        common = {"partition": str(index)} | ({self._topic_key: topic} if self._topic_key else {})
        millis = {at: str(-1 if at is None else round(at * 1000)) for at in set(records.timestamps)}
        each = [
            {**common, "offset": str(offset), "timestamp": millis[at]}
            for offset, at in zip(records.offsets, records.timestamps, strict=True)
        ]
        for headers, key in zip(each, records.keys, strict=True):
            if key is not None:
                headers["key"] = key.decode("utf-8", "surrogateescape")
        return list(each)


def _topics(names: Sequence[str], pattern: str | None) -> Topics:
    """As in Flume, a regex overrides the names."""
    if pattern:
        try:
            return Topics(JavaRegex(pattern))
        except RegexError as error:
            raise BadArgument("topics_regex", f"must be a regex. {error}") from None
    if not names:
        raise BadArgument("topics", "is missing. Set it, or kafka.topics.regex.")
    return Topics([topic_name("topics", name) for name in names])
