"""Flume's Kafka source and sink."""

from contextlib import closing

import pytest

from daemons import free_port
from flume_agents import running
from flume_ends import Kept, agent_keys, collecting
from pystorm import PystormError
from pystorm.flume.events import Events
from pystorm.flume.sinks.kafka import KafkaSink
from pystorm.flume.sources.kafka import KafkaSource
from support import Rows, chain, finish, wait_for

SOURCE = "org.apache.flume.source.kafka.KafkaSource"


def reading(servers, topic, **keys):
    given = {"kafka.topics": topic, "kafka.consumer.group.id": topic}
    return {"type": SOURCE, "kafka.bootstrap.servers": servers} | given | keys


def test_offsets_are_committed_only_after_delivery_and_nothing_repeats(kafka, tmp_path):
    topic = kafka.topic()
    kafka.write(topic, [{"value": b"\xff", "key": "k"}, {"key": b"\xfe"}], timestamp_ms=1001)
    with collecting(tmp_path, reading(kafka.servers, topic), stalled=True) as kept:
        wait_for(lambda: kept.runner.agent.channels["c"].size == 2)
        assert wait_for(lambda: kafka.committed(topic)) == {(topic, 0): 0}
        kept.stalls.clear()
        kept.awaited(2)
    common = {"topic": topic, "partition": "0", "timestamp": "1001"}
    assert kept.events == [
        (common | {"offset": "0", "key": "k"}, b"\xff"),
        (common | {"offset": "1", "key": "\udcfe"}, b""),
    ]
    assert kafka.committed(topic) == {(topic, 0): 2}

    kafka.write(topic, ["later"])
    with collecting(tmp_path, reading(kafka.servers, topic)) as kept:
        assert kept.awaited(1) == [b"later"]


def test_an_agent_copies_matching_topics_with_their_keys(kafka, tmp_path):
    first, target = kafka.topic(3), kafka.topic(2)
    second = kafka.topic(name=f"{first}-more")
    records = [{"key": f"k{n % 7}", "value": str(n)} for n in range(1000)]
    kafka.write(first, records[:600])
    kafka.write(second, records[600:])
    source = reading(kafka.servers, first, setTopicHeader="false")
    source |= {"kafka.topics.regex": f"{first}(-more)?", "kafka.consumer.fetch.min.bytes": 1}
    sink = {"type": "org.apache.flume.sink.kafka.KafkaSink", "kafka.topic": target}
    sink |= {"kafka.bootstrap.servers": kafka.servers, "kafka.producer.acks": 1}

    with running(tmp_path / "flume.conf", agent_keys(source, sink=sink)):
        wait_for(lambda: len(kafka.read(target)) >= len(records))

    copied = [{"key": r.key.decode(), "value": r.value.decode()} for r in kafka.read(target)]
    assert sorted(copied, key=lambda record: int(record["value"])) == records


@pytest.mark.parametrize("acks", ["all", "0"])
def test_headers_choose_the_topic_and_what_cannot_be_written_is_a_dead_letter(kafka, acks):
    usual, other = kafka.topic(max_message_bytes=2000), kafka.topic()
    events = [
        ({"to": usual}, b"a"),
        ({"topic": other, "key": "k"}, b"b"),
        ({"topic": "no such/name"}, b"c"),
        ({"to": usual}, b"d" * 3000),
    ]
    with closing(KafkaSink(kafka.servers, "%{to}", acks=acks)) as sink:
        sink.open()
        letters = sink.transact(Events.of(events))

    assert sorted(body for (_, body), _ in letters) == [b"c", b"d" * 3000]
    assert wait_for(lambda: kafka.values(usual)) == [b"a"]
    assert [(r.key, r.value) for r in wait_for(lambda: kafka.read(other))] == [(b"k", b"b")]


def test_an_agent_starts_while_kafka_is_down_and_says_so(tmp_path, caplog):
    with collecting(tmp_path, reading(f"127.0.0.1:{free_port()}", "logs")):
        wait_for(lambda: "cannot be reached" in caplog.text)


@pytest.mark.parametrize("key", ["security.protocol", "sasl.mechanism", "ssl.truststore.location"])
def test_security_settings_are_refused_and_not_ignored(tmp_path, key):
    source = reading("127.0.0.1:1", "logs") | {f"kafka.consumer.{key}": "SSL"}

    with pytest.raises(PystormError, match=key), collecting(tmp_path, source):
        pass


def test_both_work_in_an_ordinary_topology(kafka, cluster):
    topic, kept = kafka.topic(2), Kept()
    rows = Rows([[{"key": str(n)}, b"%02d" % n] for n in range(50)], outputs=["headers", "body"])
    finish(cluster, chain(rows, KafkaSink(kafka.servers, topic)))

    source = KafkaSource(kafka.servers, [topic], group_id=topic)
    cluster.submit("read", chain(source, kept), {"topology.workers": 1})

    assert sorted(kept.awaited(50)) == [b"%02d" % n for n in range(50)]
    wait_for(lambda: sum(kafka.committed(topic).values()) == 50)
