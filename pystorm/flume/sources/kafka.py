"""A source of the records of Kafka topics."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from pystorm.connectors.kafka.records import Records
from pystorm.connectors.kafka.topics import Topics, parse_start
from pystorm.flume import keys
from pystorm.flume.events import Events, Headers
from pystorm.flume.kafka_client import SecurityProtocol, client, security, topic_name
from pystorm.flume.keys import BadArgument, Key, Keys
from pystorm.flume.source import Source
from pystorm.flume.sources.kafka_share import Place, Share
from pystorm.formats.java_regex import JavaRegex, RegexError

_MOST_RECORDS = 4096


def _names(text: str) -> list[str]:
    return text.replace(",", " ").split()


class KafkaSource(Source):
    """Goes on from its group's offsets, and commits them once the events are safe.

    `client_config` is as for `KafkaSpout`. Each task is a member of the group.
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
        ssl="kafka.consumer.ssl.*",
        sasl="kafka.consumer.sasl.*",
        tuning="batchDurationMillis backoffSleepIncrement maxBackoffSleep kafka.consumer.*",
        unsupported="useFlumeEventFormat header.* zookeeperConnect",
    )
    partitioned = rereads = True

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
        security_protocol: SecurityProtocol = "PLAINTEXT",
        ssl: Mapping[str, str] | None = None,
        sasl: Mapping[str, str] | None = None,
        client_config: Mapping[str, Any] | None = None,
    ) -> None:
        self._client = client(
            servers,
            client_config,
            isolation_level=isolation_level,
            **security(security_protocol, ssl, sasl),
        )
        self._topics = _topics([topics] if isinstance(topics, str) else topics, topics_regex)
        self._group_id = group_id
        self._start = parse_start(auto_offset_reset)
        self._topic_key = topic_header if set_topic_header else None

    def open(self) -> None:
        wanted = self._client, self._topics, self._group_id, self._start
        self._share = Share(*wanted, self.logger, self.wake, self.report_stall)

    def read(self) -> tuple[Events, tuple[Place, int]] | None:
        if not (taken := self._share.take(_MOST_RECORDS)):
            return None
        records, place = taken
        bodies = [value or b"" for value in records.values]
        return Events(bodies, self._headers(records)), (place, records.next_offset)

    def settled(self, position: tuple[Place, int]) -> None:
        place, offset = position
        place.safe = offset

    def close(self) -> None:
        self._share.close()

    def _headers(self, records: Records) -> list[Headers]:
        topic, index = records.partition
        common = {"partition": str(index)} | ({self._topic_key: topic} if self._topic_key else {})
        millis = {at: str(-1 if at is None else at) for at in set(records.millis)}
        each = [
            {**common, "offset": str(offset), "timestamp": millis[at]}
            for offset, at in zip(records.offsets, records.millis, strict=True)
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
