"""Flume's Kafka source and sink."""

import asyncio
from contextlib import closing, suppress

import pytest
from aiokafka import AIOKafkaConsumer
from aiokafka.coordinator.assignors.range import RangePartitionAssignor

from daemons import free_port
from flume_agents import running
from flume_ends import Kept, agent_keys, collecting
from pystorm import PystormError
from pystorm.flume.events import Events
from pystorm.flume.sinks.kafka import KafkaSink
from pystorm.flume.sources import kafka_share
from pystorm.flume.sources.kafka import KafkaSource
from support import Rows, chain, finish, wait_for

SOURCE = "org.apache.flume.source.kafka.KafkaSource"


@pytest.fixture(autouse=True)
def quick_heartbeats(monkeypatch):
    monkeypatch.setattr(kafka_share, "_BEAT_SECS", 0.1)
    monkeypatch.setattr(kafka_share, "_LOOK_SECS", 0.2)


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
    [described] = kafka._admin("describe_consumer_groups", [topic])
    assert "Empty" in described.groups[0], "The next run would wait for this one's session."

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


@pytest.mark.parametrize(
    ("protocol", "key", "value", "said"),
    [
        ("PLAINTEXT", "ssl.truststore.location", "ca.pem", "needs a security.protocol with SSL"),
        ("SSL", "ssl.truststore.location", "ca.jks", "must name a PEM file"),
        ("SSL", "ssl.truststore.type", "JKS", "can only be PEM"),
        ("SSL", "ssl.cipher.suites", "x", "is not supported"),
        ("SASL_SSL", "sasl.mechanism", "GSSAPI", "must be one of PLAIN"),
        ("SSL", "security.protocol", "SASL_SSL", "needs sasl.jaas.config"),
    ],
)
def test_no_security_setting_is_ignored(tmp_path, protocol, key, value, said):
    source = reading("127.0.0.1:1", "logs") | {"kafka.consumer.security.protocol": protocol}
    source[f"kafka.consumer.{key}"] = value

    with pytest.raises(PystormError, match=f"{key} {said}"), collecting(tmp_path, source):
        pass


def test_tls_and_sasl_and_the_older_keys(kafka, security, tmp_path):
    first, target = kafka.topic(), kafka.topic()
    kafka.write(first, ["a", "b"])
    trust = {"ssl.truststore.location": security.certificate, "ssl.truststore.type": "PEM"}
    login = f'ScramLoginModule required username="{security.user}" password="{security.password}";'
    consumer = trust | {"security.protocol": "SASL_SSL", "sasl.mechanism": "SCRAM-SHA-512"}
    consumer["sasl.jaas.config"] = login
    producer = trust | {"security.protocol": "SSL"}
    producer["ssl.keystore.location"] = security.folder / "store"
    source = {"type": SOURCE, "kafka.bootstrap.servers": kafka.addresses["SASL_SSL"]}
    source |= {"topic": first, "groupId": f"old-{first}", "setTopicHeader": "false"}
    source |= {f"kafka.consumer.{key}": value for key, value in consumer.items()}
    sink = {"type": "org.apache.flume.sink.kafka.KafkaSink", "brokerList": kafka.addresses["SSL"]}
    sink |= {"topic": target, "requiredAcks": -1, "batchSize": 5}
    sink |= {f"kafka.producer.{key}": value for key, value in producer.items()}

    with running(tmp_path / "flume.conf", agent_keys(source, sink=sink)):
        wait_for(lambda: kafka.values(target) == [b"a", b"b"])

    assert kafka.committed(f"old-{first}") == {(first, 0): 2}


def test_agents_of_a_group_share_the_partitions_and_hand_them_over(kafka, tmp_path, caplog):
    caplog.set_level("INFO")
    topic, sent = kafka.topic(4), []

    def send(partitions):
        records = [
            {"value": b"%d" % (len(sent) + n), "partition": n % partitions} for n in range(40)
        ]
        kafka.write(topic, records)
        sent.extend(record["value"] for record in records)

    with collecting(tmp_path, reading(kafka.servers, topic)) as first:
        send(4)
        first.awaited(40)
        with collecting(tmp_path, reading(kafka.servers, topic)) as second:
            wait_for(lambda: caplog.text.count("It reads 2 of") == 2)
            send(4)
            wait_for(lambda: (len(first.events), len(second.events)) == (60, 20))
        kafka.grow(topic, 5)
        send(5)
        first.awaited(100)

    assert sorted(first.bodies + second.bodies) == sorted(sent)


def test_a_stalled_agent_does_not_read_again_what_it_holds(kafka, tmp_path, caplog, monkeypatch):
    caplog.set_level("INFO")
    monkeypatch.setattr(kafka_share, "HAND_OVER_SECS", 0.2)
    topic, later = kafka.topic(), f"later-{free_port()}"
    kafka.write(topic, ["a", "b"])
    source = reading(kafka.servers, topic) | {"kafka.topics": f"{topic}, {later}"}
    with collecting(tmp_path, source, stalled=True) as kept:
        wait_for(lambda: kept.runner.agent.channels["c"].size == 2)
        wait_for(lambda: f"Kafka has no topic {later!r}" in caplog.text)
        kafka.topic(name=later)
        wait_for(lambda: "It reads 2 of" in caplog.text)
        kafka.write(topic, ["c"])
        kept.stalls.clear()
        wait_for(lambda: b"c" in kept.bodies)

    assert kept.bodies == [b"a", b"b", b"c"]


def test_it_shares_a_group_with_another_client_and_outlasts_the_broker(kafka, tmp_path, caplog):
    caplog.set_level("INFO")
    topic = kafka.topic(2)

    async def other_share():
        options = {"bootstrap_servers": kafka.servers, "group_id": topic}
        options["partition_assignment_strategy"] = [RangePartitionAssignor]
        with suppress(asyncio.CancelledError):
            async with AIOKafkaConsumer(topic, **options) as consumer:
                shares.append(len(consumer.assignment()))

    with collecting(tmp_path, reading(kafka.servers, topic)) as kept:
        wait_for(lambda: "It reads 2 of" in caplog.text)
        shares = []
        asyncio.run(other_share())
        assert shares == [1]
        kafka.restart()
        wait_for(lambda: kafka.leaders(topic) == {1})
        kafka.write(topic, [{"value": "a", "partition": 0}, {"value": "b", "partition": 1}])
        wait_for(lambda: sum(kafka.committed(topic).values()) == 2, 60)

    assert sorted(kept.bodies) == [b"a", b"b"]


def test_both_work_in_an_ordinary_topology(kafka, cluster):
    topic, kept = kafka.topic(2), Kept()
    rows = Rows([[{"key": str(n)}, b"%02d" % n] for n in range(50)], outputs=["headers", "body"])
    finish(cluster, chain(rows, KafkaSink(kafka.servers, topic)))

    source = KafkaSource(kafka.servers, [topic], group_id=topic)
    cluster.submit("read", chain(source, kept), {"topology.workers": 1})

    assert sorted(kept.awaited(50)) == [b"%02d" % n for n in range(50)]
    wait_for(lambda: sum(kafka.committed(topic).values()) == 50)


def test_latest_skips_the_past_but_not_a_new_partition(kafka, tmp_path):
    topic = kafka.topic()
    kafka.write(topic, ["old"])
    source = reading(kafka.servers, topic) | {"kafka.consumer.auto.offset.reset": "latest"}
    with collecting(tmp_path, source):
        assert wait_for(lambda: kafka.committed(topic)) == {(topic, 0): 1}
    kafka.grow(topic, 2)
    kafka.write(topic, ["new"], partition=1)

    with collecting(tmp_path, source) as kept:
        assert kept.awaited(1) == [b"new"]
