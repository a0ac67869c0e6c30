"""LocalCluster and testing.run, as a user calls them."""

import asyncio
import os
import threading
from math import inf, nan
from unittest import mock

import numpy
import pytest

from pystorm import AlreadyAlive, Bolt, InvalidTopology, LocalCluster, NotAlive, TopologyBuilder
from pystorm.testing import Harness, run
from support import (
    Collect,
    Counting,
    Feeder,
    Keep,
    Pass,
    Rows,
    Shared,
    chain,
    finish,
    numbers,
    stats,
    wait_for,
)


def test_inputs_replace_a_spout_and_are_not_replayed():
    class Invert(Pass):
        def process(self, tup):
            self.emit([1 / tup.values.value])

    topology, inputs = chain(Counting(), Invert()), {"source": [[1], [0], [2]]}

    result = run(topology, inputs, raise_errors=False)

    assert result["bolt1"] == [(1,), (0.5,)]
    assert (result.acked["source"], result.failed["source"]) == ([0, 2], [1])
    with pytest.raises(ZeroDivisionError) as raised:
        run(topology, inputs)
    assert raised.traceback[-1].name == "process"
    with pytest.raises(InvalidTopology, match="Did you mean 'source'"):
        run(topology, {"sorce": []})


@pytest.mark.asyncio
async def test_both_work_inside_a_running_event_loop():
    class Awaiting(Pass):
        async def process(self, tup):
            await asyncio.sleep(0)
            self.emit(tup.values)

    assert run(chain(numbers(2), Awaiting()))["bolt1"] == [(0,), (1,)]
    with LocalCluster() as cluster:
        assert finish(cluster, chain(numbers(2), Awaiting()))["status"] == "FINISHED"


def test_each_task_has_its_own_copy_and_keeps_its_thread(cluster):
    calls = []

    class Watch(Bolt):
        def __init__(self):
            self.own = []

        def note(self, *arguments):
            calls.append((id(self.own), threading.get_ident()))

        initialize = process = end_of_input = cleanup = note

    finish(cluster, chain(numbers(100), Watch(), parallelism=3))

    assert len(set(calls)) == len({own for own, _ in calls}) == len({t for _, t in calls}) == 3


def test_spouts_start_only_after_every_initialize(cluster):
    order, gate = [], threading.Event()

    class First(Rows):
        def activate(self):
            order.append("activate")

    class Loading(Pass):
        def initialize(self, conf, context):
            gate.wait()
            order.append("loaded")

    cluster.submit("test", chain(First([[1]]), Loading()), {"topology.workers": 2})
    with pytest.raises(TimeoutError):
        cluster.wait("test", 0.3)
    gate.set()
    cluster.wait("test", 30)

    assert order == ["loaded", "activate"]


def test_shared_objects_are_made_once_per_worker(cluster):
    made = []

    class Model(Pass):
        def initialize(self, conf, context):
            context.shared("model", lambda: made.append(1))

    finish(cluster, chain(numbers(1), Model(), parallelism=6), workers=2)

    assert made == [1, 1]


def test_settings_rise_from_cluster_to_component():
    seen = Shared()

    class Look(Pass):
        config = {"d": "class", "e": "class"}

        def initialize(self, conf, context):
            seen.extend(
                conf[key] for key in [*"abcde", "topology.name", "topology.message.timeout.secs"]
            )

    builder = TopologyBuilder()
    builder.set_spout("source", Rows())
    builder.set_bolt("look", Look(), config={"e": "component"}).shuffle_grouping("source")
    topology = builder.create_topology(dict.fromkeys("bcde", "topology"))
    with LocalCluster(config=dict.fromkeys("abcde", "cluster")) as cluster:
        cluster.submit("named", topology, dict.fromkeys("cde", "submit"))
        cluster.wait("named", 30)

    assert seen == ["cluster", "topology", "submit", "class", "component", "named", 30]


def test_metrics_add_up_over_tasks():
    class Measure(Bolt):
        def process(self, tup):
            self.metrics.counter("rows").inc()
            self.metrics.gauge("open").set(1)
            self.metrics.histogram("size").observe(tup.values.value, numpy.int64(1))

    metrics = run(chain(numbers(1000), Measure(), parallelism=2)).metrics["bolt1"]

    assert (metrics["rows"], metrics["open"], metrics["size"]["count"]) == (1000, 2, 1000)
    assert metrics["size"]["p99"] == pytest.approx(990, rel=0.04)


def test_a_worker_thread_that_breaks_is_replaced(cluster):
    class Breaks(Feeder):
        starts = Shared()

        def initialize(self, conf, context):
            self.starts.append(None)
            if len(self.starts) == 1:
                self.metrics.gauge("bad").value = "no number"

    spout = Breaks()
    with mock.patch("threading.excepthook") as ended:
        cluster.submit("test", chain(spout))
        wait_for(lambda: len(spout.starts) == 2 and ended.called)
    spout.queue.append(1)

    wait_for(lambda: spout.acked == [1])


def test_deactivate_pauses_spouts_but_not_acks(cluster):
    class Watched(Feeder):
        calls = Shared()

        def activate(self):
            self.calls.append("activate")

        def deactivate(self):
            self.calls.append("deactivate")

    spout, keep = Watched(1), Keep()
    cluster.submit("test", chain(spout, keep))
    wait_for(lambda: keep.kept)

    cluster.deactivate("test")
    wait_for(lambda: spout.calls == ["activate", "deactivate"])
    spout.queue.append(2)
    keep.kept[0][0].ack(keep.kept[0][1])
    wait_for(lambda: spout.acked == [1])
    assert (spout.queue, cluster.list()[0]["status"]) == ([2], "INACTIVE")

    cluster.activate("test")
    wait_for(lambda: len(keep.kept) == 2)


@pytest.mark.parametrize("tracked", [True, False])
def test_kill_drains_without_end_of_input(cluster, tracked):
    events = Shared()

    class Source(Counting):
        def cleanup(self):
            events.append(self.count)

    class Totals(Collect):
        def end_of_input(self):
            events.append("partial totals")

    sink = Totals()
    cluster.submit("test", chain(Source(tracked), Pass(), sink), {"topology.workers": 2})
    wait_for(lambda: len(sink.seen) > 1000)

    cluster.kill("test")

    assert events == [len(sink.seen)]
    assert cluster.list() == []


def test_a_name_is_taken_until_its_topology_has_gone(cluster):
    spout, keep = Feeder(1), Keep()
    cluster.submit("test", chain(spout, keep))
    wait_for(lambda: keep.kept)

    cluster.kill("test", block=False)
    assert cluster.list()[0]["status"] == "KILLED"
    with pytest.raises(AlreadyAlive):
        cluster.submit("test", chain(Rows()))
    with pytest.raises(NotAlive, match="Did you mean 'test'"):
        cluster.kill("tset")

    cluster.kill("test", wait_secs=0)
    assert spout.failed == [1]
    assert finish(cluster, chain(Rows()))["status"] == "FINISHED"


def test_rebalance_changes_workers_and_executors_but_not_tasks(cluster):
    builder = TopologyBuilder()
    builder.set_spout("source", Counting())
    builder.set_bolt("bolt", Pass(), 1, tasks=4).shuffle_grouping("source")
    cluster.submit("test", builder.create_topology())
    with pytest.raises(InvalidTopology, match="from 1 up"):
        cluster.rebalance("test", executors={"bolt": 0})

    cluster.rebalance("test", workers=2, executors={"bolt": 3})

    wait_for(lambda: len(cluster.describe("test")["workers"]) == 2)
    before = stats(cluster, "bolt")
    assert (before["executors"], before["tasks"]) == (3, 4)
    wait_for(lambda: stats(cluster, "bolt")["executed"] > before["executed"])


@pytest.mark.parametrize("colocate_with", [None, "source"])
def test_a_bolt_runs_in_the_worker_of_the_component_that_it_is_colocated_with(
    processes, tmp_path, colocate_with
):
    class Here(Rows):
        def initialize(self, conf, context):
            self.rows = [[os.getpid()]]
            super().initialize(conf, context)

    class Beside(Bolt):
        def process(self, tup):
            (tmp_path / "together").write_text(str(tup.values.value == os.getpid()))

    builder = TopologyBuilder()
    builder.set_spout("source", Here())
    builder.set_bolt("bolt", Beside(), colocate_with=colocate_with).shuffle_grouping("source")
    finish(processes, builder.create_topology(), workers=2)
    assert (tmp_path / "together").read_text() == str(bool(colocate_with))


def test_a_template_that_cannot_be_copied_or_sent_says_why(cluster, processes):
    bolt = Pass()
    bolt.lock = threading.Lock()

    with pytest.raises(Exception, match=r"'bolt1'.*in initialize\(\)"):
        finish(cluster, chain(numbers(1), bolt))
    with pytest.raises(InvalidTopology, match=r"attribute 'lock' of 'bolt1'.*in initialize\(\)"):
        finish(processes, chain(numbers(1), bolt))


def test_a_stand_in_has_the_outputs_that_its_spout_works_out():
    class Declaring(Counting):
        outputs = ()

        def declare_outputs(self):
            return ["value"]

    topology = chain(Declaring(), Pass())

    assert run(topology, {"source": [[1]]})["bolt1"] == [(1,)]
    with Harness(topology) as harness:
        harness.send("source", [1])
        assert harness.output("bolt1") == [(1,)]


@pytest.mark.parametrize(("timeout", "wait_secs"), [(inf, None), (30, inf)])
def test_an_endless_wait_lasts_until_the_topology_has_drained(cluster, timeout, wait_secs):
    spout, keep = Feeder(1), Keep()
    cluster.submit("test", chain(spout, keep), {"topology.message.timeout.secs": timeout})
    wait_for(lambda: keep.kept)
    for bad in (nan, -1, "5"):
        with pytest.raises(InvalidTopology, match="wait_secs must be a number of seconds"):
            cluster.kill("test", bad)

    cluster.kill("test", wait_secs, block=False)
    with pytest.raises(TimeoutError):
        cluster.wait("test", 0.5)
    keep.kept[0][0].ack(keep.kept[0][1])
    cluster.wait("test", 30)

    assert (spout.acked, spout.failed) == ([1], [])


def test_a_rollback_may_take_as_long_as_it_needs(cluster):
    cluster.submit("test", chain(Feeder(), Pass()))
    cluster.submit("test", chain(Feeder(), Pass(), Pass()), replace=True)

    cluster.rollback("test", timeout=inf)

    assert list(cluster.describe("test")["components"]) == ["source", "bolt1"]
