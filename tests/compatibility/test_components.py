"""Components written for pystorm 3 and streamparse, in a worker and in their owners' tests."""

import asyncio
import io
import json
import os
from importlib import import_module
from unittest import mock

import pytest

import pystorm
from pystorm import BatchingBolt, Bolt, ReliableSpout, Spout, Stream, TicklessBatchingBolt, Tuple
from pystorm.testing import Harness, run
from support import Collect, Feeder, Rows, Shared, chain, finish, numbers, wait_for

CHECKPOINTED = {"topology.guarantee": "exactly-once"}
TICKS = {"topology.tick.tuple.freq.secs": 1}
BOLTS, SPOUTS = "Bolt BatchingBolt TicklessBatchingBolt", "Spout ReliableSpout"
PATHS = {
    "component": "Component Tuple StormHandler",
    "bolt": f"{BOLTS} ShellBolt JavaBolt",
    "spout": f"{SPOUTS} ShellSpout JavaSpout",
    "storm": f"{BOLTS} {SPOUTS} ShellBolt ShellSpout JavaBolt JavaSpout Component Tuple",
    "storm.bolt": BOLTS,
    "storm.spout": SPOUTS,
    "storm.component": "Component StormHandler",
    "dsl": "Grouping Stream Topology",
    "dsl.stream": "Grouping Stream",
    "dsl.topology": "Topology",
}


@pytest.mark.parametrize("path", PATHS)
def test_every_import_path_has_the_same_classes(path):
    module = import_module(f"pystorm.{path}")

    for name in PATHS[path].split():
        assert getattr(module, name) is getattr(pystorm, name)


class Shout(Bolt):
    outputs = ["word"]

    def process(self, tup):
        self.logger.info("shouting")
        self.emit(tup=[tup.values[0].upper()])


def test_a_unit_test_can_make_tuples_and_patch_emit():
    bolt = Shout()

    with mock.patch.object(bolt, "emit") as emit:
        bolt.process(Tuple(id="1", component="c", stream="default", task=1, values=["a"]))

    emit.assert_called_once_with(tup=["A"])
    assert (bolt.task_id, bolt.storm_conf, bolt.pid) == (None, None, os.getpid())


def test_a_unit_test_can_read_the_output_stream():
    output = io.BytesIO()

    Shout(input_stream=io.BytesIO(), output_stream=output).process(Tuple(1, "", "", 0, ["a"]))

    assert json.loads(output.getvalue().removesuffix(b"end\n"))["tuple"] == ["A"]


def test_a_stray_constructor_argument_is_refused():
    with pytest.raises(TypeError, match="takes no arguments"):
        Shout("word")


def test_a_workers_tuple_is_a_tuple_of_five():
    class Unpacks(Bolt):
        outputs = ["seen"]
        auto_ack = False

        def process(self, tup):
            id, *rest = tup
            assert isinstance(tup, Tuple)
            assert id == tup[0] == tup._asdict()["id"]
            self.emit([[*rest[:3], rest[3].value]], anchors=[id])
            self.ack(tup._replace(values=None))

    result = run(chain(numbers(1), Unpacks()))

    assert result["bolt1"] == [(["source", "default", 2, 0],)]
    assert result.acked["source"] == [0]


@pytest.mark.parametrize("stream", ["default", "other"])
def test_emit_takes_tup_by_name(stream):
    class Source(Spout):
        outputs = [Stream(["value"], stream)]

        def next_tuple(self):
            self.emit(tup=[1], stream=stream)
            self.finish()

    builder = pystorm.TopologyBuilder()
    builder.set_spout("source", Source())
    builder.set_spout("words", Rows([["a"]]))
    builder.set_bolt("shout", Shout()).shuffle_grouping("words")

    result = run(builder.create_topology())

    assert (result["source", stream], result["shout"]) == ([(1,)], [("A",)])


def test_the_old_attributes_and_methods_work_in_a_worker(caplog):
    class Old(Bolt):
        outputs = ["seen"]

        def initialize(self, storm_conf, context):
            assert self.storm_conf is storm_conf
            assert self.context is context
            self.last_commit = self.watermark = "its own"

        def process(self, tup):
            self.log("careful", level="warn")
            self.report_metric("depth", 7)
            self.raise_exception(ValueError("only told"), tup)
            names = self.topology_name, self.component_name, self.task_id, self.debug
            self.emit([[*names, self.is_heartbeat(tup), self.last_commit]])

    result = run(chain(numbers(1), Old()), raise_errors=False)

    assert result["bolt1"] == [(["test", "bolt1", 1, False, False, "its own"],)]
    assert ("pystorm.component.bolt1", 30, "careful") in caplog.record_tuples
    assert result.metrics["bolt1"]["depth"] == 7
    assert list(map(str, result.errors)) == ["only told"]
    assert result.acked["source"] == [0]


class Parity:
    outputs = ["key", "rows"]

    def __init__(self):
        """It calls no super().__init__()."""

    def group_key(self, tup):
        return sum(tup.values) % 2

    def process_batch(self, key, tups):
        self.emit([key, [list(tup.values) for tup in tups]])


class Batches(Parity, BatchingBolt):
    pass


class Timed(Parity, TicklessBatchingBolt):
    pass


@pytest.mark.parametrize(("bolt", "config"), [(Batches(), TICKS), (Batches(), {}), (Timed(), {})])
def test_groups_are_processed_after_two_seconds(bolt, config):
    with Harness(chain(Rows(outputs="abc"), bolt), config) as harness:
        harness.send("source", [1, 2, 3])
        harness.send("source", [4, 5, 6])
        harness.advance_time(1.5)
        harness.send("source", [7, 8, 9])
        assert not harness.output("bolt1")
        assert not harness.acked("source")

        harness.advance_time(0.6)

        assert harness.output("bolt1") == [(0, [[1, 2, 3], [7, 8, 9]]), (1, [[4, 5, 6]])]
        assert sorted(harness.acked("source")) == [0, 1, 2]


@pytest.mark.parametrize("mode", [{}, CHECKPOINTED])
@pytest.mark.parametrize("tracked", [True, False])
def test_the_end_of_input_does_not_wait_for_a_tick(mode, tracked):
    config = mode | {"topology.tick.tuple.freq.secs": 3600}

    result = run(chain(numbers(3, tracked=tracked), Batches()), config=config, timeout=20)

    assert result["bolt1"] == [(0, [[0], [2]]), (1, [[1]])]


@pytest.mark.parametrize(
    "emit",
    [
        lambda bolt, key: bolt.emit([key, 0]),
        lambda bolt, key: bolt.emit_rows([[key, 0]]),
        lambda bolt, key: bolt.emit_columns([[key], [0]]),
        lambda bolt, key: bolt.emit_arrow({"key": [key], "rows": [0]}),
    ],
)
def test_an_emit_is_anchored_to_its_whole_group(cluster, emit):
    class Emits(Timed):
        def process_batch(self, key, tups):
            emit(self, key)

    class RefusesEven(Bolt):
        def process(self, tup):
            if tup.values.key == 0:
                self.fail(tup)

    source, bolt = Feeder(0, 1, 2), Emits()
    bolt.secs_between_batches = 0.05
    cluster.submit("test", chain(source, bolt, RefusesEven()))

    wait_for(lambda: len(source.acked + source.failed) == 3)

    assert (source.acked, sorted(source.failed)) == ([1], [0, 2])


@pytest.mark.parametrize("mode", [{}, CHECKPOINTED])
def test_a_group_that_raises_is_retried_alone(cluster, mode):
    class Flaky(Batches):
        failed = False

        def process_batch(self, key, tups):
            if key == 0 and not self.failed:
                self.failed = True
                raise ValueError("not yet")
            self.emit_rows([(tup.values.value, None) for tup in tups], anchors=tups)

    sink = Collect()
    finish(cluster, chain(numbers(6), Flaky(), sink, config=mode))

    assert sorted(sink.values) == list(range(6))


@pytest.mark.parametrize("mode", [{}, CHECKPOINTED])
def test_an_async_process_batch_is_awaited_on_the_loop_of_initialize(mode):
    class Waits(Batches):
        async def initialize(self, conf, context):
            self.loop = asyncio.get_running_loop()

        async def process_batch(self, key, tups):
            await asyncio.sleep(0)
            self.emit([key, asyncio.get_running_loop() is self.loop])

    assert run(chain(numbers(3), Waits()), config=mode)["bolt1"] == [(0, True), (1, True)]


@pytest.mark.parametrize("many", [False, True])
def test_a_reliable_spout_replays_the_values_that_it_emitted(many):
    class Source(ReliableSpout):
        outputs, sent = ["value"], False

        def next_tuple(self):
            if not self.sent:
                self.sent, row = True, [[1]]
                self.emit_rows([row], ["one"]) if many else self.emit(row, "one")
                row[0].append("changed")
                with pytest.raises(ValueError, match="emit_rows"):
                    self.emit_columns([[2]], ["two"])
            self.finish()

    class Refuses(Bolt):
        def process(self, tup):
            self.fail(tup)

    assert run(chain(Source(), Refuses()))["source"] == [([1],)] * 4


def test_a_reliable_spout_gives_up_after_four_emits():
    class Source(ReliableSpout):
        outputs = ["value"]
        calls = Shared()

        def next_tuple(self):
            if not self.calls:
                with pytest.raises(ValueError, match="tup_id"):
                    self.emit([1])
                self.calls.append("emitted")
                self.emit([1], tup_id="one")
            self.finish()

        def ack(self, tup_id):
            super().ack(tup_id)
            self.calls.append((tup_id, dict(self.unacked_tuples), dict(self.failed_tuples)))

    class Refuses(Bolt):
        def process(self, tup):
            self.fail(tup)

    result = run(chain(Source(), Refuses()))

    assert result["source"] == [(1,)] * 4
    assert Source.calls == ["emitted", ("one", {}, {})]
    assert "max_fails" in result.dead_letters[0].error


def test_rows_keep_their_order_across_streams():
    class Mixes(Bolt):
        outputs = ["value", Stream(["value"], "other")]

        def process(self, tup):
            for start, stream in enumerate([None, None, "other", None, "other", "other"]):
                self.emit_rows([[tup.values[0] * 6 + start]], stream)

    builder, sink = pystorm.TopologyBuilder(), Collect()
    builder.set_spout("source", numbers(500))
    builder.set_bolt("mixes", Mixes()).shuffle_grouping("source")
    builder.set_bolt("sink", sink).shuffle_grouping("mixes").shuffle_grouping("mixes", "other")

    run(builder.create_topology())

    assert sink.values == list(range(3000))
