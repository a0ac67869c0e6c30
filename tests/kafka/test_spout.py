"""KafkaSpout in acked mode."""

import asyncio
import json
import re
import sys
import time
from datetime import UTC, datetime

import pytest
from aiokafka import AIOKafkaProducer

from pystorm import (
    ArrowBolt,
    Bolt,
    InvalidTopology,
    PystormError,
    Retry,
    ShellSpout,
    TopologyBuilder,
    TopologyFailed,
)
from pystorm.connectors.kafka import KafkaSpout
from pystorm.connectors.kafka.config import ClientConfig
from pystorm.connectors.kafka.reader import Reader
from pystorm.connectors.kafka.topics import Topics
from pystorm.testing import run
from support import Keep, Shared, chain, finish, pystorm, stats, wait_for

NOWHERE = "127.0.0.1:1"


class Values(Bolt):
    def __init__(self):
        self.seen = Shared()

    def process(self, tup):
        self.seen.append(tup.values.value)


def read(kafka, topics, **options):
    spout = KafkaSpout(topics, kafka.servers, until_end=True, **options)
    return run(chain(spout), timeout=60)


def values(kafka, topics, **options):
    return [row.value for row in read(kafka, topics, **options)["source"]]


def numerals(*bounds):
    return [str(number) for number in range(*bounds)]


def spread(spout, bolt, tasks):
    builder = TopologyBuilder()
    builder.set_spout("source", spout, parallelism=tasks)
    builder.set_bolt("bolt", bolt).shuffle_grouping("source")
    return builder.create_topology()


def test_a_record_has_all_its_fields_and_a_tombstone_has_no_value(kafka):
    topic, headers = kafka.topic(2, retention_ms=-1), [("a", b"1"), ("a", None)]
    sent = [{"value": "é", "headers": headers}, {"key": "gone"}, ""]
    kafka.write(topic, sent, partition=1, timestamp_ms=1_700_000_000_250)

    assert read(kafka, topic)["source"] == [
        (topic, 1, 0, 1_700_000_000.25, None, "é", headers),
        (topic, 1, 1, 1_700_000_000.25, "gone", None, []),
        (topic, 1, 2, 1_700_000_000.25, None, "", []),
    ]


@pytest.mark.parametrize("config", [{}, {"topology.guarantee": "exactly-once"}])
@pytest.mark.parametrize("format", ["text", "bytes"])
def test_batches_hold_what_tuples_would(kafka, format, config):
    class Relay(ArrowBolt):
        outputs = KafkaSpout.outputs
        types = Shared()

        def process_arrow(self, batch):
            self.types.append(str(batch["key"].type))
            self.emit_arrow(batch)

    good, bad, relay = kafka.topic(), kafka.topic(), Relay()
    kafka.write(good, [{"value": "é", "headers": [("a", b"1"), ("a", None)]}, ""])
    kafka.write(bad, [{"key": "gone"}, b"\xff", "after"])

    def through(topic, *bolts):
        group = f"{topic}-{len(bolts)}"
        spout = KafkaSpout(topic, kafka.servers, group, format, until_end=True)
        result = run(chain(spout, *bolts, config=config), timeout=60)
        return result["bolt1" if bolts else "source"], [x.error for x in result.dead_letters]

    assert through(good, relay) == through(good)
    assert set(relay.types) == {"string" if format == "text" else "binary"}
    assert through(bad, relay) == through(bad)


def test_a_time_that_the_broker_gave_is_the_timestamp(kafka):
    topic = kafka.topic(message_timestamp_type="LogAppendTime")
    for _ in range(2):
        kafka.write(topic, ["a", "b"], timestamp_ms=1000)

    times = [row.timestamp for row in read(kafka, topic)["source"]]
    assert times == [record.timestamp / 1000 for record in kafka.read(topic)] != [1.0] * 4


def test_every_codec_is_read(kafka):
    topic, codecs = kafka.topic(), ["gzip", "snappy", "lz4", "zstd", None]
    for codec in codecs:
        kafka.write(topic, [str(codec) * 50] * 3, client={"compression_type": codec})

    assert values(kafka, topic) == [str(codec) * 50 for codec in codecs for _ in range(3)]


def test_an_undecodable_record_is_a_dead_letter_with_its_origin(kafka):
    topic = kafka.topic()
    deep, huge = "[" * 100_000 + "]" * 100_000, json.dumps("x" * (17 << 20))
    sent = ['{"a": 1}', "{", b'"\xff"', {"key": b"\xff", "value": "1"}, deep, huge, "[2]"]
    kafka.write(topic, sent, client={"compression_type": "zstd", "max_request_size": 20 << 20})

    result = read(kafka, topic, format="json", group_id=topic)

    assert [row.value for row in result["source"]] == [{"a": 1}, [2]]
    letters = sorted(result.dead_letters, key=lambda letter: letter.error)
    assert [letter.error.partition(":")[0] for letter in letters] == [
        f"Offset {offset} in partition 0 of topic {topic!r}" for offset in range(1, 6)
    ]
    assert letters[0].shown.startswith(f"({topic!r}, 0, 1, ")
    assert letters[0].shown.endswith("None, b'{')")
    assert "key_format" in letters[2].error
    assert kafka.committed(topic) == {(topic, 0): 7}


def test_tasks_share_the_partitions_of_several_topics(kafka, cluster):
    topics, bolt = [kafka.topic(3), kafka.topic(2)], Values()
    for topic in topics:
        kafka.write(topic, [{"key": number, "value": topic + number} for number in numerals(500)])

    finish(cluster, spread(KafkaSpout(topics, kafka.servers, until_end=True), bolt, 7), workers=2)

    assert sorted(bolt.seen) == sorted(topic + n for topic in topics for n in numerals(500))
    assert stats(cluster, "source")["progress"] == [1000, 1000]


def test_only_a_failed_record_is_replayed(kafka, cluster):
    """Storm's KafkaSpoutSingleTopicTest."""

    class FailsOnce(Values):
        def process(self, tup):
            super().process(tup)
            if self.seen == ["0", "1"]:
                self.fail(tup)

    topic, bolt = kafka.topic(), FailsOnce()
    kafka.write(topic, numerals(10))

    finish(cluster, chain(KafkaSpout(topic, kafka.servers, until_end=True), bolt), name=topic)

    assert sorted(bolt.seen) == sorted([*numerals(10), "1"])
    assert kafka.committed(f"{topic}-source") == {(topic, 0): 10}


def test_it_runs_as_a_program(kafka):
    topic = kafka.topic(2)
    kafka.write(topic, numerals(100))
    made = f"KafkaSpout({topic!r}, {kafka.servers!r}, {topic!r}, until_end=True)"
    code = f"from pystorm.connectors.kafka import KafkaSpout; {made}.run()"
    spout = ShellSpout([sys.executable, "-c", code], outputs=KafkaSpout.outputs, finite=True)

    rows = run(chain(spout), timeout=60)["source"]

    assert sorted(row.value for row in rows) == sorted(numerals(100))
    assert sum(kafka.committed(topic).values()) == 100


def test_records_that_used_up_their_attempts_are_committed(kafka, cluster):
    """Storm's KafkaSpoutRetryLimitTest."""

    class Fails(Bolt):
        retry = Retry(attempts=0)

        def process(self, tup):
            self.fail(tup)

    topic = kafka.topic()
    kafka.write(topic, numerals(4))
    spout = KafkaSpout(topic, kafka.servers, topic, until_end=True)

    assert finish(cluster, chain(spout, Fails()))["dead_letters"]["count"] == 4
    assert kafka.committed(topic) == {(topic, 0): 4}


def test_the_commit_stops_at_the_first_record_that_is_not_acked(kafka, cluster):
    topic, bolt = kafka.topic(), Keep()
    kafka.write(topic, numerals(6))
    cluster.submit("test", chain(KafkaSpout(topic, kafka.servers, topic), bolt))
    wait_for(lambda: len(bolt.kept) == 6)

    for task, tup in bolt.kept[:3] + bolt.kept[4:]:
        task.ack(tup)
    wait_for(lambda: kafka.committed(topic) == {(topic, 0): 3})
    cluster.deactivate("test")
    bolt.kept[3][0].ack(bolt.kept[3][1])

    wait_for(lambda: kafka.committed(topic) == {(topic, 0): 6})


def test_lag_grows_while_the_topology_is_paused(kafka, cluster):
    class Pausable(KafkaSpout):
        paused = []

        def deactivate(self):
            self.paused.append(True)

    topic, bolt = kafka.topic(2), Values()
    kafka.write(topic, [{"value": "first", "partition": index} for index in (0, 1)])
    cluster.submit("test", spread(Pausable(topic, kafka.servers), bolt, 2))
    wait_for(lambda: len(bolt.seen) == 2)
    cluster.deactivate("test")
    wait_for(lambda: len(Pausable.paused) == 2)

    kafka.write(topic, numerals(40))
    wait_for(lambda: stats(cluster, "source")["metrics"].get("lag") == 40)
    cluster.activate("test")

    wait_for(lambda: stats(cluster, "source")["metrics"]["lag"] == 0)


def test_a_group_offset_beats_start_and_a_partition_added_since_is_read_whole(kafka):
    topic = kafka.topic()
    kafka.write(topic, ["old"])
    assert values(kafka, topic, group_id=topic, start="latest") == []

    kafka.grow(topic, 2)
    kafka.write(topic, [{"value": "a", "partition": 0}, {"value": "b", "partition": 1}])

    assert sorted(values(kafka, topic, group_id=topic, start="latest")) == ["a", "b"]
    assert values(kafka, topic, group_id=topic) == []


@pytest.mark.parametrize(
    ("start", "expected"),
    [
        (2000, ["2", "3"]),
        (datetime.fromtimestamp(2000.001, UTC), ["3"]),
        ("1970-01-01T01:00:00+01:00", ["1", "2", "3"]),
        (5000, []),
    ],
)
def test_start_may_be_a_time(kafka, start, expected):
    topic = kafka.topic(retention_ms=-1)
    kafka.write(topic, [{"value": str(n), "timestamp_ms": n * 1_000_000} for n in (1, 2, 3)])

    assert values(kafka, topic, start=start) == expected


def test_new_partitions_and_new_matching_topics_are_read_from_their_beginning(kafka, cluster):
    first, bolt = kafka.topic(), Values()
    kafka.write(first, ["old"])
    spout = KafkaSpout(re.compile(f"{first}(-[ab])?"), kafka.servers, first, start="latest")
    cluster.submit("test", spread(spout, bolt, 2))
    wait_for(lambda: kafka.committed(first))

    kafka.write(kafka.topic(name=f"{first}-a-not"), ["unwanted"])
    kafka.grow(first, 3)
    second = kafka.topic(name=f"{first}-a")
    kafka.write(first, [{"value": str(index), "partition": index} for index in range(3)])
    kafka.write(second, ["a"])
    wait_for(lambda: len(bolt.seen) >= 4)
    kafka.delete(second)
    kafka.write(kafka.topic(name=f"{first}-b"), ["b"])

    wait_for(lambda: len(bolt.seen) >= 5 and cluster.describe("test")["health"] == "ok")
    assert sorted(bolt.seen) == ["0", "1", "2", "a", "b"]


def test_aborted_records_are_left_out_and_transaction_markers_hold_nothing_up(kafka):
    topic = kafka.topic()
    for value in ("no", "yes", "no", "also", "no"):
        kafka.write(topic, [value] * 2, abort=value == "no", client={"transactional_id": topic})

    assert values(kafka, topic, group_id=topic) == ["yes", "yes", "also", "also"]
    assert kafka.committed(topic)[topic, 0] >= 14
    dirty = {"isolation_level": "read_uncommitted"}
    assert len(values(kafka, topic, client_config=dirty)) == 10


def test_a_bounded_read_waits_for_records_behind_an_open_transaction(kafka, cluster):
    topic, bolt = kafka.topic(), Values()
    kafka.write(topic, ["before"])

    async def hold_open():
        options = {"bootstrap_servers": kafka.servers, "transactional_id": topic}
        async with AIOKafkaProducer(**options) as producer:
            await producer.begin_transaction()
            await producer.send_and_wait(topic, b"aborted")
            await asyncio.to_thread(kafka.write, topic, ["behind"])
            cluster.submit("test", chain(KafkaSpout(topic, kafka.servers, until_end=True), bolt))
            await asyncio.to_thread(wait_for, lambda: bolt.seen)
            await asyncio.to_thread(kafka.write, topic, ["after the end"])
            await producer.abort_transaction()

    asyncio.run(hold_open())

    cluster.wait("test", 30)
    assert bolt.seen == ["before", "behind"]


def test_gaps_left_by_compaction_hold_nothing_up(kafka):
    settings = {"cleanup_policy": "compact", "min_cleanable_dirty_ratio": 0, "segment_ms": 1000}
    topic, past_ms = kafka.topic(**settings), int(time.time() * 1000) - 60_000
    sent = [{"key": key, "value": str(at)} for at, key in enumerate("abbbcb")]
    kafka.write(topic, sent, timestamp_ms=past_ms)
    # A much later record closes the segment, which may then be compacted.
    kafka.write(topic, [{"key": "z", "value": "6"}])
    wait_for(lambda: len(kafka.read(topic)) == 4)

    assert [row.offset for row in read(kafka, topic, group_id=topic)["source"]] == [0, 4, 5, 6]
    assert kafka.committed(topic) == {(topic, 0): 7}


def test_a_mistyped_topic_is_an_error_and_is_not_created(kafka):
    kafka.topic(name="invoices")

    with pytest.raises(PystormError, match=r"no topic 'invoces'\. Did you mean 'invoices'"):
        read(kafka, ["invoices", "invoces"])
    with pytest.raises(PystormError, match="No Kafka topic's whole name matches"):
        read(kafka, re.compile("invoice"))
    assert "invoces" not in kafka.topics()


def test_a_position_that_retention_removed_stops_the_run_until_a_flag_accepts_it(kafka, tmp_path):
    topic = kafka.topic()
    kafka.write(topic, numerals(2))
    read(kafka, topic, group_id=topic)
    kafka.write(topic, numerals(2, 8))
    kafka.expire(topic, before=6)
    (tmp_path / "job.py").write_text(
        "from pystorm import TopologyBuilder\n"
        "from pystorm.connectors.kafka import KafkaSpout\n"
        "builder = TopologyBuilder()\n"
        f"builder.set_spout('in', KafkaSpout({topic!r}, {kafka.servers!r}, {topic!r}, "
        "until_end=True))\n"
        "topology = builder.create_topology({'topology.workers': 1})\n"
    )

    stopped = pystorm("local", tmp_path / "job.py")
    assert stopped.returncode != 0
    assert f"removed offsets 2 to 5 of partition 0 of topic {topic!r}" in stopped.stderr
    assert kafka.committed(topic) == {(topic, 0): 2}

    flag = re.search(r"-c (\S+)\.", stopped.stderr)[1]
    assert pystorm("local", tmp_path / "job.py", "-c", flag).returncode == 0
    assert kafka.committed(topic) == {(topic, 0): 8}


def test_a_deleted_topic_is_a_stall_and_one_made_anew_is_not_skipped_into(kafka, cluster):
    topic, bolt = kafka.topic(), Values()
    kafka.write(topic, numerals(5))
    cluster.submit("test", chain(KafkaSpout(topic, kafka.servers), bolt))
    wait_for(lambda: len(bolt.seen) == 5)

    kafka.delete(topic)
    wait_for(lambda: "no longer has the topic" in cluster.describe("test")["cause"])
    assert topic not in kafka.topics()
    kafka.topic(name=topic)

    with pytest.raises(TopologyFailed, match="made anew"):
        cluster.wait("test", 30)


def test_with_gaps_accepted_a_topic_made_anew_is_read_from_its_beginning(kafka, cluster):
    topic, bolt = kafka.topic(), Values()
    kafka.write(topic, ["old"])
    cluster.submit(
        "test", chain(KafkaSpout(topic, kafka.servers), bolt), {"kafka.accept.gaps": True}
    )
    wait_for(lambda: bolt.seen)

    kafka.delete(topic)
    kafka.write(kafka.topic(name=topic), ["first", "second"])

    wait_for(lambda: "first" in bolt.seen and bolt.seen[-1] == "second")
    # A fetch may have reached the new topic at the old offset first.
    assert list(bolt.seen) in (["old", "first", "second"], ["old", "second", "first", "second"])


def test_a_checkpoint_is_not_resumed_in_a_topic_that_was_made_anew(kafka, cluster):
    topic, bolt = kafka.topic(), Values()
    spout = KafkaSpout(topic, kafka.servers, until_end=True)
    topology = chain(spout, bolt, config={"topology.guarantee": "exactly-once"})
    kafka.write(topic, ["old"])
    finish(cluster, topology)
    kafka.delete(topic)
    kafka.write(kafka.topic(name=topic), ["first", "second"])

    with pytest.raises(TopologyFailed, match="made anew"):
        finish(cluster, topology)
    finish(cluster, topology.with_config({}, {"kafka.accept.gaps": True}))

    assert list(bolt.seen) == ["old", "first", "second"]


def test_a_reader_that_is_not_drained_stops_fetching(kafka):
    topic = kafka.topic()
    kafka.write(topic, [b"x" * 500_000] * 40)
    reader = Reader(ClientConfig(kafka.servers), Topics(topic))
    try:
        reader.begin(reader.loop.run(reader.locate())[0])
        wait_for(lambda: reader._bytes_in >= 4 << 20)
        kafka.write(topic, ["last"])
        wait_for(lambda: reader.ends[topic, 0] == 41)
        assert reader._bytes_in < 6 << 20

        offsets = []
        while len(offsets) < 41:
            offsets += wait_for(lambda: reader.take(3)).offsets
        assert offsets == list(range(41))
    finally:
        reader.close()


def test_a_subclass_may_not_turn_replays_off():
    class Deaf(KafkaSpout):
        def fail(self, tup_id):
            pass

    with pytest.raises(InvalidTopology, match="replayed for it"):
        Deaf("orders", NOWHERE)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"topics": "orders.*"}, "re.compile"),
        ({"topics": []}, "not a Kafka topic's name"),
        ({"bootstrap_servers": "kafka://127.0.0.1:1"}, "host:port"),
        ({"bootstrap_servers": ""}, "host:port"),
        ({"format": "jsonl"}, "format must be one of"),
        ({"format": "avro"}, "needs a schema"),
        ({"format": "avro", "schema": {"type": "record"}}, "schema is not valid"),
        ({"schema": "string"}, "only for format='avro'"),
        ({"format": "avro", "schema_registry": "127.0.0.1:1"}, "must be a URL"),
        ({"start": "newest"}, "start must be"),
        ({"start": 1_700_000_000_000}, "epoch seconds"),
        ({"start": datetime(2024, 1, 1)}, "time zone"),
        ({"client_config": {"security.protocol": "SSL"}}, "Did you mean 'security_protocol'"),
        ({"client_config": {"sasl_plain_password": "x"}}, "PLAINTEXT would ignore"),
        ({"client_config": {"security_protocol": "SASL_SSL"}}, "needs sasl_plain_username"),
        ({"client_config": {"compression_type": "zip"}}, "must be one of"),
        ({"client_config": {"request_timeout_ms": 0}}, "whole number"),
    ],
)
def test_a_mistake_is_refused_when_the_spout_is_made(options, message):
    with pytest.raises(InvalidTopology, match=message):
        KafkaSpout(**{"topics": "orders", "bootstrap_servers": NOWHERE} | options)


def test_a_run_with_no_checkpoint_goes_on_only_from_offsets_that_no_checkpoint_put(kafka, cluster):
    def ran(guarantee, **start):
        spout, bolt = KafkaSpout(topic, kafka.servers, until_end=True), Values()
        cluster.submit(topic, chain(spout, bolt), {"topology.guarantee": guarantee}, **start)
        cluster.wait(topic, timeout=60)
        return bolt.seen

    topic = kafka.topic(1)
    kafka.write(topic, [{"value": "a"}])
    assert ran("at-least-once") == ["a"]
    kafka.write(topic, [{"value": "b"}])
    assert ran("exactly-once") == ["b"]
    assert ran("exactly-once") == []
    assert ran("exactly-once", fresh=True) == ["a", "b"]
