"""A sink that writes its events' bodies to Kafka."""

import re
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Literal

from pystorm.connectors.kafka.topics import check_name
from pystorm.connectors.kafka.writer import TooLarge, Writer
from pystorm.flume import keys
from pystorm.flume.events import Events, Headers
from pystorm.flume.kafka_client import client, security_keys, topic_name
from pystorm.flume.keys import Key, Keys
from pystorm.flume.sink import Sink
from pystorm.topology.errors import InvalidTopology

MAX_OPEN_TOPICS = 64
_HEADER = re.compile(r"%\{([^}]*)\}")


class KafkaSink(Sink):
    """`topic` may have `%{header}`. The header `topic` overrides it, and `key` is the record's.

    `client_config` is as for `KafkaBolt`.
    """

    keys = Keys(
        servers="kafka.bootstrap.servers",
        topic="kafka.topic",
        batch_size=Key("flumeBatchSize", keys.positive, also="kafka.flumeBatchSize"),
        acks="kafka.producer.acks",
        allow_topic_override="allowTopicOverride",
        topic_header="topicHeader",
        compression_type="kafka.producer.compression.type",
        security_protocol="kafka.producer.security.protocol",
        tuning="kafka.producer.*",
        unsupported="useFlumeEventFormat header.* timestampHeader partitionIdHeader "
        f"defaultPartitionId {security_keys('producer')}",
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
        security_protocol: Literal["PLAINTEXT"] = "PLAINTEXT",
        client_config: Mapping[str, Any] | None = None,
    ) -> None:
        self._client = client(
            servers,
            client_config,
            compression_type=None if compression_type == "none" else compression_type,
            security_protocol=security_protocol,
        )
        topic_name("topic", _HEADER.sub("x", topic))
        self.batch_size = batch_size
        self._topic = topic
        self._varies = bool(_HEADER.search(topic))
        self._acks = -1 if acks == "all" else int(acks)
        self._topic_key = topic_header if allow_topic_override else None
        self._writers: dict[str, Writer] = {}

    def deliver(self, events: Events) -> None:
        if not isinstance(events.headers, list):
            self._write(self._topic_of(events.headers), events)
            return
        topics = list(map(self._topic_of, events.headers))
        if len(set(topics)) == 1:
            self._write(topics[0], events)
            return
        shares = defaultdict(list)
        for topic, event in zip(topics, events, strict=True):
            shares[topic].append(event)
        for topic, share in shares.items():
            self._write(topic, Events.of(share))

    def close(self) -> None:
        while self._writers:
            self._writers.popitem()[1].close()

    def _topic_of(self, headers: Headers) -> str:
        if self._topic_key and self._topic_key in headers:
            return headers[self._topic_key]
        if self._varies:
            return _HEADER.sub(lambda found: headers.get(found[1], ""), self._topic)
        return self._topic

    def _write(self, topic: str, events: Events) -> None:
        try:
            writer = self._writer(check_name(topic))
        except InvalidTopology as error:
            for event in events:
                self.reject(*event, str(error))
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
