"""Anchoring, acks and timeouts. S6 to S8 restate cases of Apache Storm's own tests."""

import threading
import time

import pytest

from pystorm import Bolt, EmitError, TopologyBuilder
from pystorm.testing import run
from support import (
    Append,
    Collect,
    Counting,
    Feeder,
    Keep,
    Pass,
    Shared,
    chain,
    finish,
    lines_of,
    numbers,
    stats,
    wait_for,
)

TIMEOUT = "topology.message.timeout.secs"


def test_s6_an_ignored_tuple_times_out_alone(cluster):
    class IgnoreSecond(Bolt):
        auto_ack = False

        def process(self, tup):
            if tup.values.value != 2:
                self.ack(tup)

    spout, began = Feeder(1, 2, 3), time.monotonic()
    cluster.submit("test", chain(spout, IgnoreSecond()), {TIMEOUT: 1})

    wait_for(lambda: spout.failed)
    assert time.monotonic() - began >= 1
    assert (spout.acked, spout.failed) == ([1, 3], [2])


def test_s7_a_tuple_with_several_anchors_holds_their_trees_open(cluster):
    class Gather(Bolt):
        outputs = ["value"]
        auto_ack = False

        def initialize(self, conf, context):
            self.held = []

        def process(self, tup):
            self.held.append(tup)
            if len(self.held) == 4:
                self.emit(["all"], anchors=self.held)
                for each in self.held:
                    self.ack(each)

    spout, last = Feeder(1), Keep()
    builder = TopologyBuilder()
    builder.set_spout("source", spout)
    builder.set_bolt("left", Pass()).shuffle_grouping("source")
    builder.set_bolt("right", Pass()).shuffle_grouping("source")
    builder.set_bolt("gather", Gather()).shuffle_grouping("left").shuffle_grouping("right")
    builder.set_bolt("last", last).shuffle_grouping("gather")
    cluster.submit("test", builder.create_topology(), {"topology.workers": 2})

    wait_for(lambda: stats(cluster, "gather")["executed"] == 2)
    assert spout.acked == []
    spout.queue.append(2)
    # Each root is behind two of the anchors. Counted twice, they would cancel out.
    wait_for(lambda: stats(cluster, "last")["executed"])
    assert spout.acked == []
    bolt, tup = last.kept[0]
    bolt.ack(tup)
    wait_for(lambda: sorted(spout.acked) == [1, 2])


def test_s8_ticks(cluster):
    class Watch(Bolt):
        seen = Shared()

        def process(self, tup):
            self.seen.append((tup.component, tup.stream, self.is_tick(tup)))

        process_tick = process

    spout = Feeder(1)
    cluster.submit("test", chain(spout, Watch()), {"topology.tick.tuple.freq.secs": 0.05})

    wait_for(lambda: len(Watch.seen) >= 4 and spout.acked == [1])
    assert set(Watch.seen) == {("source", "default", False), ("__system", "__tick", True)}


def test_a_root_waits_for_every_destination_of_a_broadcast(cluster):
    gates = [threading.Event(), threading.Event()]

    class Gated(Collect):
        def process(self, tup):
            gates[self.index].wait()

    spout = Feeder(1)
    builder = TopologyBuilder()
    builder.set_spout("source", spout)
    builder.set_bolt("bolt", Gated(), 2).all_grouping("source")
    cluster.submit("test", builder.create_topology())

    gates[0].set()
    wait_for(lambda: stats(cluster, "bolt")["executed"] == 1)
    assert spout.acked == []
    gates[1].set()
    wait_for(lambda: spout.acked == [1])


@pytest.mark.parametrize("tasks", [1, 2, 12])
def test_a_failure_downstream_fails_its_own_root_only(cluster, tasks):
    class Fan(Bolt):
        outputs = ["key", "value"]

        def process(self, tup):
            for n in range(tup.values.value % 4):
                self.emit([f"key{n}", tup.values.value])

    class Picky(Bolt):
        def process(self, tup):
            if tup.values.key == "key1" and tup.values.value % 7 == 0:
                raise ValueError

    spout = Feeder(*range(2000))
    builder = TopologyBuilder()
    builder.set_spout("source", spout)
    builder.set_bolt("fan", Fan()).shuffle_grouping("source")
    builder.set_bolt("picky", Picky(), tasks).fields_grouping("fan", "key")
    cluster.submit("test", builder.create_topology(), {"topology.workers": 2})

    wait_for(lambda: len(spout.acked) + len(spout.failed) == 2000)
    bad = {n for n in range(2000) if n % 4 > 1 and n % 7 == 0}
    assert (set(spout.failed), set(spout.acked)) == (bad, set(range(2000)) - bad)


def test_any_thread_may_emit_ack_and_fail(cluster):
    spout, keep, sink = Feeder(1, 2, 3), Keep(), Collect()
    cluster.submit("test", chain(spout, keep, sink))
    wait_for(lambda: len(keep.kept) == 3)
    (bolt, one), (_, two), (_, three) = keep.kept

    bolt.emit(["child"], anchors=[two.id])
    bolt.ack(two.id)
    bolt.fail(three)
    wait_for(lambda: spout.acked and spout.failed)
    assert (spout.acked, spout.failed, sink.values) == ([2], [3], ["child"])

    with pytest.raises(EmitError, match="already acked"):
        bolt.emit(["late"], anchors=[one, two])


def test_anchoring_to_an_automatically_acked_tuple_raises():
    class Late(Pass):
        previous = None

        def process(self, tup):
            if self.previous:
                self.emit([0], anchors=[self.previous])
            self.previous = tup

    with pytest.raises(EmitError, match=r"already acked.*auto_ack = False"):
        run(chain(numbers(2), Late()))


def test_an_unanchored_emit_is_not_tracked(cluster):
    class Loose(Pass):
        auto_anchor = False

    spout, keep = Feeder(1), Keep()
    cluster.submit("test", chain(spout, Loose(), keep))

    wait_for(lambda: keep.kept and spout.acked == [1])


def test_another_threads_emit_is_not_anchored_to_the_current_tuple(cluster):
    class Background(Pass):
        def process(self, tup):
            thread = threading.Thread(target=self.emit, args=[["unrelated"]])
            thread.start()
            thread.join()

    spout, keep = Feeder(1), Keep()
    cluster.submit("test", chain(spout, Background(), keep))

    wait_for(lambda: keep.kept and spout.acked == [1])


def test_without_auto_fail_a_raising_tuple_is_never_acked(cluster):
    class Raise(Bolt):
        auto_fail = False

        def process(self, tup):
            raise ValueError

    spout, began = Feeder(1), time.monotonic()
    cluster.submit("test", chain(spout, Raise()), {TIMEOUT: 0.3})

    wait_for(lambda: spout.failed)
    assert time.monotonic() - began >= 0.3
    assert spout.acked == []


def test_reset_timeout_keeps_only_its_own_tuple_alive(cluster):
    spout, keep = Feeder(1, 2), Keep()
    cluster.submit("test", chain(spout, keep), {TIMEOUT: 1})
    wait_for(lambda: len(keep.kept) == 2)
    bolt, one = keep.kept[0]

    wait_for(lambda: bolt.reset_timeout(one) or spout.failed)
    bolt.ack(one)

    wait_for(lambda: spout.acked)
    assert (spout.acked, spout.failed) == ([1], [2])


def test_max_spout_pending_is_exact(cluster):
    keep = Keep()
    cluster.submit("test", chain(Counting(), keep), {"topology.max.spout.pending": 5})
    wait_for(lambda: stats(cluster, "source")["pending"] == 5)

    bolt, tup = keep.kept[0]
    bolt.ack(tup)

    wait_for(lambda: stats(cluster, "source")["acked"] == 1 and len(keep.kept) >= 6)
    assert len(keep.kept) == 6


def test_with_no_ackers_everything_is_acked_at_once(cluster):
    spout = Feeder(1, 2)
    cluster.submit("test", chain(spout, Keep()), {"topology.acker.executors": 0})

    wait_for(lambda: spout.acked == [1, 2])


def test_a_tuple_without_subscribers_is_acked():
    assert run(chain(numbers(3))).acked["source"] == [0, 1, 2]


def test_a_bolt_that_waits_for_a_thousand_tuples_is_not_starved(cluster):
    class Thousands(Bolt):
        auto_ack = False

        def initialize(self, conf, context):
            self.held = []

        def process(self, tup):
            self.held.append(tup)
            while len(self.held) == 1000:
                list(map(self.ack, self.held))
                self.held.clear()

    components = finish(cluster, chain(numbers(3000), Thousands()))["components"]

    assert (components["source"]["acked"], components["source"]["failed"]) == (3000, 0)


def test_time_spent_queueing_spends_no_retries(cluster):
    class Slow(Collect):
        def process(self, tup):
            time.sleep(0.02)
            super().process(tup)

    sink = Slow()
    config = {TIMEOUT: 0.1, "topology.max.spout.pending": 1000}
    outcome = finish(cluster, chain(numbers(40), sink, config=config))

    assert set(sink.values) == set(range(40))
    assert outcome["dead_letters"]["count"] == 0


@pytest.mark.parametrize("tasks", [1, 2])
def test_rows_leave_while_user_code_waits_and_none_is_lost(cluster, tasks):
    sink = Collect()

    class Wait(Pass):
        def process(self, tup):
            for n in range(100_000):
                self.emit([str(n)])
            wait_for(lambda: len(sink.seen) == 100_000)

    builder = TopologyBuilder()
    builder.set_spout("source", numbers(1))
    builder.set_bolt("wait", Wait()).shuffle_grouping("source")
    builder.set_bolt("sink", sink, tasks).fields_grouping("wait", "value")
    outcome = finish(cluster, builder.create_topology())

    assert sorted(map(int, sink.values)) == list(range(100_000))
    assert outcome["components"]["source"]["failed"] == 0


@pytest.mark.parametrize("tracked", [True, False])
def test_a_blocked_bolt_stops_the_spout(cluster, tracked):
    gate = threading.Event()

    class Blocked(Bolt):
        def process(self, tup):
            gate.wait()

    cluster.submit("test", chain(Counting(tracked), Pass(), Blocked()))
    emitted = []
    wait_for(
        lambda: (
            emitted.append(stats(cluster, "source")["emitted"])
            or (emitted[-1] and emitted[-100:] == emitted[-1:] * 100)
        )
    )
    assert emitted[-1] < 20_000
    gate.set()
    wait_for(lambda: stats(cluster, "source")["emitted"] > 50_000)


def test_one_call_cannot_emit_without_bound(cluster):
    gate, emitted = threading.Event(), [0]

    class Flood(Pass):
        def process(self, tup):
            while not gate.is_set():
                self.emit([1])
                emitted[0] += 1

    class Blocked(Bolt):
        def process(self, tup):
            gate.wait()

    cluster.submit("test", chain(numbers(1), Flood(), Blocked()))
    samples = []
    wait_for(lambda: samples.append(emitted[0]) or (emitted[0] and samples[-50:] == emitted * 50))
    assert cluster.describe("test")["status"] == "ACTIVE"
    gate.set()
    assert cluster.wait("test", 30)["components"]["bolt2"]["executed"] == emitted[0]


def test_a_slow_last_bolt_that_keeps_moving_gets_no_tuple_twice(cluster, tmp_path):
    sink = Append(tmp_path / "seen", secs=0.2)

    finish(cluster, chain(numbers(9), sink, config={TIMEOUT: 1.2}))

    assert sorted(lines_of(tmp_path / "seen")) == [str(n) for n in range(9)]
