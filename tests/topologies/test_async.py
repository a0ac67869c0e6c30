"""`async def` hooks: overlapping calls, under the same guarantees."""

import asyncio
import gc
import random
import weakref
from collections import Counter
from contextlib import closing

import pytest

from pystorm import Bolt, EmitError, Reject, Retry, Spout, StatefulBolt
from pystorm.testing import Harness, run
from pystorm.worker.errors import describe
from stateful import Ledger, Log, keyed, words
from support import Collect, Counting, Feeder, Pass, Shared, chain, finish, numbers, stats, wait_for

EXACTLY_ONCE = {"topology.guarantee": "exactly-once"}
MODES = pytest.mark.parametrize("config", [{}, EXACTLY_ONCE])


class Waits(Bolt):
    outputs = ["value"]
    retry = Retry(attempts=3, backoff=0)

    def __init__(self, **attributes):
        vars(self).update(attributes)
        self.under_way, self.peaks = 0, Shared()

    async def process(self, tup):
        self.under_way += 1
        self.peaks.append(self.under_way)
        try:
            await self.work(tup.values.value)
        finally:
            self.under_way -= 1

    async def work(self, value):
        await asyncio.sleep(random.random() / 200)
        self.emit([value])


@MODES
def test_calls_overlap_up_to_the_concurrency(config):
    bolt = Waits(concurrency=7)
    result = run(chain(numbers(300), bolt, config=config))
    assert (max(bolt.peaks), sorted(result.acked["source"])) == (7, list(range(300)))
    assert sorted(result["bolt1"]) == [(n,) for n in range(300)] != result["bolt1"]


@MODES
def test_calls_that_are_over_are_freed_without_the_cycle_collector(config):
    calls = Shared()

    class Notes(Waits):
        async def work(self, value):
            calls.append(weakref.ref(asyncio.current_task()))
            await super().work(value)

    gc.disable()
    try:
        run(chain(numbers(100), Notes(), config=config))
        assert [call() for call in calls] == [None] * 100
    finally:
        gc.enable()


@MODES
def test_ordered_output_is_in_the_order_of_the_input(config):
    bolt = Waits(ordered=True)
    assert run(chain(numbers(500), bolt, config=config))["bolt1"] == [(n,) for n in range(500)]
    assert max(bolt.peaks) > 1


@MODES
def test_a_call_that_raises_sends_nothing_even_from_its_subtasks(config):
    class Fails(Waits):
        async def work(self, value):
            await asyncio.gather(super().work(value), super().work(-value))
            assert value != 5

    result = run(chain(numbers(20), Fails(), config=config), raise_errors=False)
    kept = [n for n in range(20) if n != 5]
    assert sorted(result["bolt1"]) == sorted((n * sign,) for n in kept for sign in (1, -1))
    assert [(letter.shown, letter.attempts) for letter in result.dead_letters] == [("(5,)", 3)]


def test_emits_are_anchored_to_their_own_call():
    class Refuses(Bolt):
        retry = Retry(attempts=1)

        def process(self, tup):
            assert tup.values.value != 5

    result = run(chain(numbers(40), Waits(), Refuses()), raise_errors=False)
    assert result.failed["source"] == [5]


def test_acks_by_hand_follow_the_emits_before_them():
    class ByHand(Bolt):
        outputs = ["value"]
        auto_ack = False

        async def process(self, tup):
            self.emit(tup.values)
            self.ack(tup) if tup.values.value % 2 else self.fail(tup)
            await asyncio.sleep(0.002)

    class Refuses(Bolt):
        def process(self, tup):
            if tup.values.value == 3:
                self.fail(tup)

    rows = [[n] for n in range(6)]
    result = run(chain(numbers(0), ByHand(), Refuses()), inputs={"source": rows})
    assert (result.acked["source"], result.failed["source"]) == ([1, 5], [0, 2, 3, 4])


@MODES
def test_a_call_that_takes_too_long_is_cancelled_and_retried(config):
    class HangsOnce(Waits):
        async def work(self, value):
            if len(self.peaks) == 1:
                await asyncio.Event().wait()
            self.emit([value])

    result = run(chain(numbers(1), HangsOnce(call_timeout=0.05), config=config), raise_errors=False)
    assert result["bolt1"] == [(0,)]
    assert "call_timeout" in str(result.errors[0])
    shown = describe(result.errors[0]).traceback
    assert shown.count("Traceback") == 1 and "asyncio.Event().wait()" in shown


def test_a_missing_async_or_await_is_named():
    class Connects(Waits):
        def initialize(self, conf, context):
            asyncio.get_running_loop()

    class Forgets(Waits):
        async def work(self, value):
            with closing(asyncio.sleep(0)) as call:
                self.emit([call])

    with pytest.raises(RuntimeError, match="async def initialize"):
        run(chain(numbers(1), Connects()))
    with pytest.raises(EmitError, match="Put await before"):
        run(chain(numbers(1), Forgets()))


def test_a_slow_receiver_stops_the_admission_of_calls(cluster):
    class Stuck(Bolt):
        def __init__(self):
            self.go = Shared()

        def process(self, tup):
            wait_for(lambda: self.go)

    bolt, stuck = Waits(), Stuck()
    cluster.submit("test", chain(Counting(tracked=False), bolt, stuck))
    wait_for(lambda: "'bolt1' is waiting" in cluster.describe("test")["cause"])
    assert len(bolt.peaks) < 1000
    stuck.go.append(True)
    wait_for(lambda: len(bolt.peaks) > 2000)
    cluster.kill("test", wait_secs=0)


class SlowCount(StatefulBolt):
    outputs = ["word", "count"]

    async def process(self, tup):
        word = tup.values.word
        count = self.state.get(word, 0) + 1
        await asyncio.sleep(0.001)
        self.state[word] = count
        if word == "bad":
            raise Reject("bad")
        self.emit([word, count])


def test_calls_of_one_key_take_turns_and_checkpoints_wait_for_them(cluster):
    rows, sink = [*words(600), ["bad"], *words(100)], Ledger()
    finish(cluster, keyed(Log(rows[:300], partitions=1), SlowCount(), sink, tasks=1))
    finish(cluster, keyed(Log(rows, partitions=1), SlowCount(), sink, tasks=3))

    totals = Counter(word for (word,) in rows if word != "bad")
    expected = [(word, n + 1) for word, total in totals.items() for n in range(total)]
    assert sorted(sink.output) == sorted(expected)


def test_the_harness_runs_async_calls_to_their_end():
    with Harness(keyed(Log([]), SlowCount())) as harness:
        harness.send("source", ["a"])
        assert harness.output("bolt") == [("a", 1)]


class Listener(Spout):
    """Its background task fills a queue, and next_tuple waits on that."""

    outputs = ["value"]

    def __init__(self):
        self.acked, self.closed = Shared(), Shared()

    async def initialize(self, conf, context):
        self.queue = asyncio.Queue()
        self.filler = asyncio.create_task(self.fill())

    async def fill(self):
        for number in range(3):
            await asyncio.sleep(0.01)
            self.queue.put_nowait(number)

    async def next_tuple(self):
        number = await self.queue.get()
        self.emit([number], tup_id=number)

    def ack(self, tup_id):
        self.acked.append(tup_id)

    async def cleanup(self):
        self.closed.append(self.filler.get_loop() is asyncio.get_running_loop())


@MODES
def test_a_spout_that_waits_for_its_source_still_gets_acks_and_drains(cluster, config):
    spout, sink = Listener(), Collect()
    cluster.submit("test", chain(spout, Pass(), sink, config=config))
    wait_for(lambda: sorted(spout.acked) == [0, 1, 2])
    cluster.kill("test")
    assert (sink.values, spout.closed) == ([0, 1, 2], [True])


def test_a_snapshot_is_never_taken_in_the_middle_of_a_call(cluster):
    class Paged(Spout):
        outputs = ["word"]

        def initialize(self, conf, context):
            self.next, self.inside = 0, False

        async def next_tuple(self):
            self.inside, self.next = True, self.next + 1
            await asyncio.sleep(0.003)
            self.emit(["a"]) if self.next <= 50 else self.finish()
            self.inside = False

        def snapshot(self):
            assert not self.inside
            return {0: self.next}

        def restore(self, positions):
            self.next = positions[0]

    finish(cluster, keyed(Paged(), SlowCount()))
    assert stats(cluster, "bolt")["emitted"] == 50


@MODES
def test_calls_are_cancelled_before_cleanup_closes_what_they_use(cluster, config):
    class Hangs(Waits):
        async def work(self, value):
            await asyncio.Event().wait()

        async def cleanup(self):
            self.left.append(self.under_way)

    bolt = Hangs(left=Shared())
    cluster.submit("test", chain(Feeder(1, 2), bolt, config=config))
    wait_for(lambda: len(bolt.peaks) == 2)
    cluster.kill("test", wait_secs=0)
    assert bolt.left == [0]


@pytest.mark.parametrize("hook", ["timer", "tick"])
def test_timers_and_ticks_do_not_cut_into_a_call_that_has_read_state(cluster, hook):
    class Flushes(StatefulBolt):
        outputs = ["count"]

        async def process(self, tup):
            count = self.state.get("a", 0)
            if hook == "timer":
                self.set_timer("a", self.now())
            await asyncio.sleep(0.02)
            self.state["a"] = count + 1

        def flush(self, *_):
            self.emit([self.state.pop("a", 0)])

        on_timer = process_tick = end_of_input = flush

    class Paced(Log):
        async def next_tuple(self):
            await asyncio.sleep(0.005)
            super().next_tuple()

    config = {"topology.state.checkpoint.interval.ms": 60_000}
    config |= {"topology.tick.tuple.freq.secs": 0.03} if hook == "tick" else {}
    finish(
        cluster,
        keyed(Paced([["a"]] * 20, partitions=1), Flushes(), sink := Ledger(), config=config),
    )
    assert sum(count for (count,) in sink.output) == 20


def test_spent_attempts_count_while_a_call_waits_for_its_turn():
    calls = Shared()

    class Staggered(Waits):
        def initialize(self, conf, context):
            self.spent, self.judged = asyncio.Event(), asyncio.Event()

        async def work(self, value):
            calls.append(value)
            if value == 0:
                await self.spent.wait()
                asyncio.get_running_loop().call_later(0.05, self.judged.set)
                raise Reject("first")
            if value == 1:
                await self.judged.wait()
                return
            if calls.count(2) == 3:
                self.spent.set()
            raise ValueError("always")

    topology = chain(numbers(3), Staggered(ordered=True), config=EXACTLY_ONCE)
    result = run(topology, raise_errors=False)

    assert calls.count(2) == 3
    assert [letter.attempts for letter in result.dead_letters] == [1, 3]
