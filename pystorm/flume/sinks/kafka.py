"""A sink that writes its events' bodies to Kafka."""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Literal

from pystorm.connectors.kafka.topics import check_name
from pystorm.connectors.kafka.writer import TooLarge, Writer
from pystorm.flume import keys
from pystorm.flume.events import Events
from pystorm.flume.kafka_client import SecurityProtocol, client, security, topic_name
from pystorm.flume.keys import BadArgument, Key, Keys
from pystorm.flume.sink import Sink
from pystorm.flume.sinks.escapes import Places, check_escapes
from pystorm.topology.errors import InvalidTopology

MAX_OPEN_TOPICS = 64


class KafkaSink(Sink):
    """`topic` may have a path's escapes. The header `topic` overrides it; `key` is the record's.

    `client_config` is as for `KafkaBolt`.
    """

    keys = Keys(
        servers=Key("kafka.bootstrap.servers", also="brokerList"),
        topic=Key("kafka.topic", also="topic"),
        batch_size=Key("flumeBatchSize", keys.positive, also="kafka.flumeBatchSize batchSize"),
        acks=Key("kafka.producer.acks", also="requiredAcks"),
        allow_topic_override="allowTopicOverride",
        topic_header="topicHeader",
        compression_type="kafka.producer.compression.type",
        security_protocol="kafka.producer.security.protocol",
        ssl="kafka.producer.ssl.*",
        sasl="kafka.producer.sasl.*",
        tuning="kafka.producer.*",
        unsupported="useFlumeEventFormat header.* timestampHeader partitionIdHeader "
        "defaultPartitionId",
    )

    def __init__(
        self,
        servers: str,
        topic: str = "default-flume-topic",
        batch_size: int = 100,
        acks: Literal["all", "-1", "1", "0"] = "all",
        allow_topic_override: bool = True,
        topic_header: str = "topic",
        compression_type: Literal["none", "zstd", "lz4", "snappy", "gzip"] = "none",
        security_protocol: SecurityProtocol = "PLAINTEXT",
        ssl: Mapping[str, str] | None = None,
        sasl: Mapping[str, str] | None = None,
        client_config: Mapping[str, Any] | None = None,
    ) -> None:
        self._client = client(
            servers,
            client_config,
            compression_type=None if compression_type == "none" else compression_type,
            **security(security_protocol, ssl, sasl),
        )
        if "%" not in topic:
            topic_name("topic", topic)
        try:
            check_escapes(topic)
        except ValueError as error:
            raise BadArgument("topic", str(error)) from None
        self.batch_size = batch_size
        self._topic = topic
        self._acks = -1 if acks == "all" else int(acks)
        self._topic_key = topic_header if allow_topic_override else None
        self._writers: dict[str, Writer] = {}

    def open(self) -> None:
        self._places = Places(self._topic)

    def deliver(self, events: Events) -> None:
        for named, share in self._by_header(events).items():
            if named is not None:
                self._write(named, share)
                continue
            for place, part in self._places.sort(share, int(self.now() * 1000)).items():
                if isinstance(place, str):
                    self._write(place, part)
                else:
                    self.reject_all(part, place.value)

    def close(self) -> None:
        while self._writers:
            self._writers.popitem()[1].close()

    def _by_header(self, events: Events) -> Mapping[str | None, Events]:
        if not (name := self._topic_key):
            return {None: events}
        each = events.headers if isinstance(events.headers, list) else [events.headers]
        topics = [headers.get(name) for headers in each]
        if len(set(topics)) == 1:
            return {topics[0]: events}
        shares = defaultdict(list)
        for topic, event in zip(topics, events, strict=True):
            shares[topic].append(event)
        return {topic: Events.of(share) for topic, share in shares.items()}

    def _write(self, topic: str, events: Events) -> None:
        try:
            writer = self._writer(check_name(topic))
        except InvalidTopology as error:
            self.reject_all(events, str(error))
            return
        while events:
            writer.open()
            record_keys = _record_keys(events)
            if refusals := writer.refusals(record_keys, events.bodies):
                for at, event in enumerate(events):
                    if at in refusals:
                        self.reject(*event, refusals[at])
                events = events.where([at not in refusals for at in range(len(events))])
                continue
            with suppress(TooLarge):
                writer.write([(record_keys, events.bodies)])
                return

    def _writer(self, topic: str) -> Writer:
        """Each has a thread and connections, so only those used last stay open."""
        writers = self._writers
        writer = writers.pop(topic, None) or Writer(self._client, topic, acks=self._acks)
        if len(writers) >= MAX_OPEN_TOPICS:
            writers.pop(next(iter(writers))).close()
        writers[topic] = writer
        return writer


def _record_keys(events: Events) -> list[bytes | None]:
    texts = (headers.get("key") for headers in events.each_headers())
    return [None if text is None else text.encode("utf-8", "surrogateescape") for text in texts]
