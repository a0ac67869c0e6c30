"""How finite topologies end, with held tuples and with cycles."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import wraps

import pytest

from pystorm import Bolt, Retry, Spout, Stream, TopologyBuilder, TopologyFailed
from pystorm.engine import outbox
from pystorm.testing import run
from support import Collect, Keep, Pass, Rows, Shared, chain, finish, numbers, stats, wait_for


class Sum(Bolt):
    outputs = ["value"]
    total = 0

    def process(self, tup):
        self.total += tup.values.value

    def end_of_input(self):
        self.emit([self.total])


def test_end_of_input_runs_upstream_first_and_once_per_task():
    builder = TopologyBuilder()
    builder.set_spout("source", numbers(1000), 2)
    builder.set_bolt("parts", Sum(), 2, tasks=3).shuffle_grouping("source")
    builder.set_bolt("whole", Sum()).global_grouping("parts")

    result = run(builder.create_topology({"topology.workers": 2}))

    assert len(result["parts"]) == 3
    assert result["whole"] == [(sum(range(1000)),)]


def test_an_empty_input_ends_too():
    assert run(chain(Rows(), Sum()))["bolt1"] == [(0,)]


def test_tuples_held_until_the_end_do_not_prevent_it():
    class Reverse(Pass):
        auto_ack = False

        def initialize(self, conf, context):
            self.held = []

        def process(self, tup):
            self.held.append(tup)

        def end_of_input(self):
            for tup in reversed(self.held):
                self.emit(tup.values, anchors=[tup])
                self.ack(tup)

    result = run(chain(numbers(100), Reverse(), Sum()), timeout=20)

    assert result["bolt2"] == [(sum(range(100)),)]
    assert sorted(result.acked["source"]) == list(range(100))


def test_the_end_waits_for_a_held_tuple_that_may_yet_be_replayed(cluster):
    keep, sink = Keep(), Collect()
    cluster.submit("test", chain(Rows([[5]]), keep, Sum(), sink))
    wait_for(lambda: stats(cluster, "bolt1")["executed"])

    bolt, tup = keep.kept[0]
    bolt.fail(tup)
    wait_for(lambda: len(keep.kept) == 2)
    assert sink.values == []
    bolt.emit(tup.values, anchors=[keep.kept[1][1]])
    bolt.ack(keep.kept[1][1])

    cluster.wait("test", 30)
    assert sink.values == [5]


def test_the_end_waits_for_a_thread_that_holds_an_untracked_tuple():
    class Later(Pass):
        auto_ack = False

        def process(self, tup):
            threading.Timer(0.05, lambda: (self.emit(tup.values), self.ack(tup))).start()

    assert run(chain(numbers(5, tracked=False), Later(), Sum()))["bolt2"] == [(10,)]


def test_the_end_does_not_wait_for_untracked_tuples_that_nothing_kept():
    class NeverAcks(Pass):
        auto_ack = False

    assert len(run(chain(numbers(5, tracked=False), NeverAcks()), timeout=10)["bolt1"]) == 5


def test_ticks_go_on_until_a_batching_bolt_has_flushed():
    class Batching(Pass):
        auto_ack = False
        config = {"topology.tick.tuple.freq.secs": 0.02}

        def initialize(self, conf, context):
            self.held = []

        def process(self, tup):
            self.held.append(tup)

        def process_tick(self, tup):
            while self.held:
                self.emit(self.held[-1].values, anchors=self.held[-1:])
                self.ack(self.held.pop())

    assert run(chain(numbers(30), Sum(), Batching(), Sum()))["bolt3"] == [(435,)]


def test_a_tuple_after_the_totals_fails_the_run(cluster):
    class Replaying(Rows):
        def fail(self, tup_id):
            self.todo.append(tup_id)

    class FailAtEnd(Keep):
        def end_of_input(self):
            self.fail(self.kept[0][1])

    with pytest.raises(TopologyFailed, match="after its end_of_input"):
        finish(cluster, chain(Replaying([[1]]), FailAtEnd()))


def test_an_error_in_end_of_input_or_cleanup_fails_the_run(cluster):
    class BadEnd(Sum):
        def end_of_input(self):
            raise OSError("disk full")

    class LateEmit(Pass):
        def cleanup(self):
            self.emit([1])

    with pytest.raises(TopologyFailed, match="raised in end_of_input: OSError: disk full"):
        finish(cluster, chain(numbers(1), BadEnd()))
    with pytest.raises(TopologyFailed, match=r"emitted after it had stopped. Use end_of_input"):
        finish(cluster, chain(numbers(1), LateEmit()))


class CountDown(Bolt):
    outputs = [Stream(["value"]), Stream(["value"], "done")]
    fan = 1

    def process(self, tup):
        if tup.values.value:
            self.emit_rows([[tup.values.value - 1]] * self.fan)
        else:
            self.emit([1], "done")


def loop(spout, bolt, length=2):
    builder = TopologyBuilder()
    builder.set_spout("source", spout)
    inputs = builder.set_bolt("down", bolt, 2).shuffle_grouping("source")
    previous = "down"
    for number in range(length - 1):
        builder.set_bolt(f"pass{number}", Pass(), 2).fields_grouping(previous, "value")
        previous = f"pass{number}"
    inputs.shuffle_grouping(previous)
    builder.set_bolt("sum", Sum()).global_grouping("down", "done")
    return builder.create_topology({"topology.workers": 2})


@pytest.mark.parametrize("tracked", [True, False])
@pytest.mark.parametrize("length", [1, 2, 4])
def test_a_cycle_ends_when_it_has_gone_quiet(tracked, length):
    result = run(loop(numbers(60, tracked=tracked), CountDown(), length), timeout=30)

    assert result["sum"] == [(60,)]


def test_a_cycle_that_multiplies_its_tuples_does_not_deadlock():
    bolt = CountDown()
    bolt.fan = 2

    assert run(loop(Rows([[14]] * 4), bolt), timeout=60)["sum"] == [(4 << 14,)]


def test_a_back_edge_that_overflows_fails_its_roots(monkeypatch):
    monkeypatch.setattr(outbox, "BACK_EDGE_BYTES", 20_000)
    bolt = CountDown()
    bolt.fan, bolt.retry = 10, Retry(1)

    result = run(loop(Rows([[6]]), bolt, length=1), timeout=60)

    assert result.failed["source"] == [0]
    assert "overflowed" in result.dead_letters[0].error


def test_a_spout_may_emit_from_ack_after_it_has_finished():
    class Relay(Rows):
        sent = Shared()

        def ack(self, tup_id):
            if tup_id < 5:
                self.emit([tup_id + 1], tup_id + 1)

    assert run(chain(Relay([[0]]), Sum()))["bolt1"] == [(15,)]


TIMEOUT = "topology.message.timeout.secs"
TICK = "topology.tick.tuple.freq.secs"


class DrainsOnTicks(Bolt):
    outputs = ["value"]
    auto_ack = False

    def __init__(self, per_tick):
        self.per_tick, self.held = per_tick, []

    def process(self, tup):
        self.held.append(tup)

    def process_tick(self, tup):
        for _ in range(min(self.per_tick, len(self.held))):
            self.emit(self.held[-1].values)
            self.ack(self.held.pop())


@pytest.mark.parametrize(("tick_secs", "per_tick"), [(0.02, 1), (0.6, 40)])
def test_the_end_waits_for_a_bolt_that_works_through_held_tuples(tick_secs, per_tick):
    topology = chain(numbers(40, tracked=False), DrainsOnTicks(per_tick))

    result = run(topology, config={TIMEOUT: 0.4, TICK: tick_secs})

    assert len(result["bolt1"]) == 40


def test_held_tuples_that_the_end_gives_up_on_are_reported(caplog):
    run(chain(numbers(3, tracked=False), Keep()), config={TIMEOUT: 0.1})

    assert "3 tuples that 'bolt1' kept were never acked" in caplog.text


class CountsAtTheEnd(Bolt):
    outputs = ["value"]
    auto_ack = False

    def __init__(self):
        self.held = []

    def process(self, tup):
        self.held.append(tup)

    def end_of_input(self):
        self.emit([len(self.held)])
        for tup in self.held:
            self.ack(tup)


def test_tuples_kept_for_the_end_do_not_time_out_on_the_way_there():
    class Lingers(Rows):
        def activate(self):
            self.ends_at = self.now() + 1.2

        def finish(self):
            if self.now() >= self.ends_at:
                super().finish()

    result = run(chain(Lingers([[1], [2], [3]]), CountsAtTheEnd()), config={TIMEOUT: 0.4})

    assert result["bolt1"] == [(3,)]
    assert not result.dead_letters


def traced(method):
    def wrapper(*arguments):
        return method(*arguments)

    return wrapper


def test_a_decorated_async_hook_is_run_to_its_end():
    class Traced(Pass):
        @traced
        async def process(self, tup):
            self.emit(tup.values)

    assert run(chain(numbers(2), Traced()))["bolt1"] == [(0,), (1,)]


def test_a_plain_hook_may_run_an_async_function_that_it_closes_over():
    async def double(value):
        return 2 * value

    def run_it(coroutine):
        return asyncio.run(coroutine)

    def blocking(method):
        return wraps(method)(lambda *arguments: asyncio.run(method(*arguments)))

    class Doubles(Pass):
        @traced
        def process(self, tup):
            self.emit([run_it(double(tup.values[0]))])

    class Blocks(Pass):
        @blocking
        async def process(self, tup):
            self.emit(tup.values)

    assert run(chain(numbers(2), Doubles(), Blocks()))["bolt2"] == [(0,), (2,)]


def test_a_decorated_spout_is_known_to_be_finite():
    class Traced(Spout):
        @traced
        def next_tuple(self):
            self.finish()

    assert chain(Traced()).plan().finite


class HoldAll(Keep):
    def end_of_input(self):
        for bolt, tup in self.kept:
            bolt.ack(tup)


def test_held_tuples_that_fill_the_window_fail_the_run(cluster):
    config = {"topology.max.spout.pending": 2, "topology.message.timeout.secs": 0.2}

    with pytest.raises(TopologyFailed, match=r"keep 2 tuples of 'source' for end_of_input"):
        finish(cluster, chain(numbers(5), HoldAll(), config=config))


def test_held_tuples_outlast_a_slow_end_of_input(cluster):
    class Slow(HoldAll):
        def end_of_input(self):
            threading.Event().wait(2.5)
            super().end_of_input()

    outcome = finish(
        cluster, chain(numbers(5), Slow(), config={"topology.message.timeout.secs": 1})
    )

    assert (outcome["components"]["source"]["acked"], outcome["dead_letters"]["count"]) == (5, 0)


def test_a_thread_that_emits_after_the_end_fails_the_run(cluster):
    class Late(Pass):
        def cleanup(self):
            with ThreadPoolExecutor() as pool:
                pool.submit(self.emit, [1])

    with pytest.raises(TopologyFailed, match="emits from threads must wait for them"):
        finish(cluster, chain(numbers(1), Late()))


def test_a_bolt_that_only_ever_calls_fail_ends_a_finite_run(cluster):
    class Refuse(Bolt):
        def process(self, tup):
            self.fail(tup)

    with pytest.raises(TopologyFailed, match="raise Reject"):
        finish(cluster, chain(numbers(100), Refuse(), config={"topology.message.timeout.secs": 1}))
