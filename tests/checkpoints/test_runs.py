"""Whole runs with checkpoints: ending, resuming, rescaling and damage."""

import gc
import time
import weakref
from collections import Counter

import pytest

from pystorm import (
    Bolt,
    EventTime,
    InvalidTopology,
    LocalCluster,
    Reject,
    Spout,
    StatefulBolt,
    TopologyBuilder,
    TopologyFailed,
)
from pystorm.state.checkpoints import Checkpoints
from pystorm.state.collection import Collection
from pystorm.state.dead_letters import DeadLetters
from pystorm.storage.folder import Folder
from pystorm.testing import run
from stateful import QUICK, Count, Ledger, Log, Running, keyed, words
from support import Collect, Feeder, Pass, Rows, Shared, chain, finish, numbers, wait_for


def totals(rows):
    return sorted(Counter(row[0] for row in rows).items())


def count(cluster, rows, bolt=None, workers=2, **options):
    sink = Ledger()
    finish(cluster, keyed(Log(rows), bolt or Count(), sink, **options), workers)
    return sorted(sink.output)


@pytest.fixture
def store(home):
    return Checkpoints(Folder(home / "state"), "test")


def test_totals_are_committed_before_the_run_ends(cluster, store):
    assert count(cluster, words(20_000), spouts=2) == totals(words(20_000))
    assert set(store.data.names()) == store.latest().files()
    assert len(Folder(store.data.path.parent / "commits").names()) == 1


def test_a_second_run_goes_on_and_a_third_with_nothing_new_emits_nothing(cluster):
    count(cluster, words(100))
    assert count(cluster, words(101)) == totals(words(101))
    assert count(cluster, words(101)) == []


@pytest.mark.parametrize(("before", "after"), [(1, 3), (3, 2), (2, 20), (20, 3)])
@pytest.mark.parametrize("memory_mb", [256, 0.02])
def test_state_and_positions_are_dealt_to_another_number_of_tasks(
    cluster, before, after, memory_mb
):
    config, rows = {"topology.state.memory.mb": memory_mb}, words(6000, distinct=1999)
    count(cluster, rows[:3000], tasks=before, spouts=1, config=config)
    assert count(cluster, rows, tasks=after, spouts=3, config=config) == totals(rows)


class Shaped(StatefulBolt):
    outputs = ["key", "count"]

    def __init__(self, shape):
        self.shape = shape

    def process(self, tup):
        key = self.shape(*tup.values)
        self.state[key] = self.state.get(key, 0) + 1

    def end_of_input(self):
        self.emit_rows(self.state.items())


def shaped(cluster, shape, fields, tasks, count):
    rows = [[n % 7, n % 5, (n % 3, "x")] for n in range(count)]
    builder, sink = TopologyBuilder(), Ledger()
    builder.set_spout("source", Log(rows, "abc"))
    builder.set_bolt("bolt", Shaped(shape), tasks).fields_grouping("source", *fields)
    builder.set_bolt("sink", sink).shuffle_grouping("bolt")
    finish(cluster, builder.create_topology())
    assert sorted(sink.output) == totals([shape(*row)] for row in rows)


@pytest.mark.parametrize(
    ("shape", "fields"),
    [
        (lambda a, b, c: (a, b), "a"),
        (lambda a, b, c: (a, b), "ab"),
        (lambda a, b, c: (a, b, c), "ab"),
        (lambda a, b, c: ((a, b), c), "ab"),
        (lambda a, b, c: c, "c"),
        (lambda a, b, c: (c, a), "c"),
    ],
)
def test_keys_that_start_with_the_grouping_key_can_be_rescaled(cluster, shape, fields):
    shaped(cluster, shape, fields, 1, 200)
    shaped(cluster, shape, fields, 5, 400)
    shaped(cluster, shape, fields, 2, 600)


@pytest.mark.parametrize("shape", [lambda a, b, c: "total", lambda a, b, c: (f"{b}", a)])
def test_any_other_key_pins_the_number_of_tasks(cluster, shape):
    shaped(cluster, shape, "a", 1, 200)
    with pytest.raises(TopologyFailed, match=r"'bolt', which must keep its 1 task: the key"):
        shaped(cluster, shape, "a", 2, 400)
    shaped(cluster, shape, "a", 1, 400)


def test_state_that_would_be_lost_or_misplaced_is_refused(cluster):
    shaped(cluster, lambda a, b, c: a, "a", 2, 10)
    with pytest.raises(TopologyFailed, match=r"grouped on \['a'\] and now is on \['b'\]"):
        shaped(cluster, lambda a, b, c: b, "b", 2, 20)
    with pytest.raises(TopologyFailed, match=r"no component has that name now.*--drop-state bolt"):
        finish(cluster, chain(Log([]), Count()))


@pytest.mark.parametrize("event_time", [False, True])
@pytest.mark.parametrize(("past_end", "fired"), [(False, [3]), (True, [3, 2, 1])])
def test_a_chain_of_timers_outlasts_the_input_only_if_it_asks_to(event_time, past_end, fired):
    class Countdown(StatefulBolt):
        outputs = ["left"]

        def process(self, tup):
            self.set_timer(3, 5e9, event_time)

        def on_timer(self, left, at):
            self.emit([left])
            if left > 1:
                self.set_timer(left - 1, at + 1, event_time, past_end=past_end)

    result = run(keyed(Log([[1]]), Countdown(), event_time=EventTime("word")))
    assert [row.left for row in result["bolt"]] == fired


def test_timers_move_with_their_keys(cluster):
    class Later(StatefulBolt):
        outputs = ["word", "same task"]

        def process(self, tup):
            self.state[tup.values.word] = True
            self.set_timer(tup.values.word, 5e9)

        def on_timer(self, key, at):
            self.emit([key, key in self.state])

    rows = [[f"w{n}"] for n in range(100)]
    cluster.submit("test", keyed(Log(rows, ends=False), Later(), tasks=3))
    wait_for(lambda: cluster.describe("test")["components"]["source"]["acked"] == 100)
    cluster.kill("test")

    assert count(cluster, rows, Later(), tasks=2) == sorted((word, True) for (word,) in rows)


@pytest.mark.parametrize("harm", ["flip", "truncate", "delete"])
@pytest.mark.parametrize("folder", ["data", "commits"])
def test_a_damaged_checkpoint_is_never_used(cluster, store, folder, harm):
    count(cluster, words(100))
    file = next((store.data.path.parent / folder).iterdir())
    data = file.read_bytes()
    file.unlink()
    if harm != "delete":
        file.write_bytes(data[:-1] + (bytes([data[-1] ^ 1]) if harm == "flip" else b""))

    with pytest.raises(TopologyFailed, match=r"(damaged|missing|gone).*--fresh"):
        count(cluster, words(200))

    file.write_bytes(data)
    assert count(cluster, words(200)) == totals(words(200))


def test_nothing_commits_while_the_disk_is_full_and_then_flow_resumes(cluster, monkeypatch):
    full, place, sink, rows = Shared(), Folder._place, Ledger(), Shared(words(10))

    def place_unless_full(*arguments):
        if full:
            raise OSError(28, "No space left on device")
        place(*arguments)

    monkeypatch.setattr(Folder, "_place", place_unless_full)
    cluster.submit("test", keyed(Log(rows, ends=False), Running(), sink))
    wait_for(lambda: len(sink.output) == 10)
    full.append(True)
    rows[:] = words(20)

    wait_for(lambda: "No space left" in cluster.describe("test")["cause"])
    assert (cluster.describe("test")["health"], len(sink.output)) == ("stalled", 10)
    full.clear()
    wait_for(lambda: len(sink.output) == 20)
    assert len(set(sink.output)) == 20


def test_a_sink_that_has_asked_for_a_commit_takes_no_more_while_the_store_is_slow(
    cluster, monkeypatch
):
    class Gathers(Bolt):
        sizes, waiting, taken = [], 0, 0

        def process_rows(self, rows):
            Gathers.taken += len(rows)
            self.waiting += len(rows)
            if self.waiting >= 1000:
                self.request_commit()

        def prepare_commit(self, txid):
            self.sizes.append(self.waiting)
            self.waiting = 0

        def commit(self, txid, data):
            pass

    def slowly(self, commit, real=Checkpoints.commit):
        before = Gathers.taken
        time.sleep(0.1)
        meanwhile.append(Gathers.taken - before)
        return real(self, commit)

    meanwhile = []
    monkeypatch.setattr(Checkpoints, "commit", slowly)
    hourly = {"topology.state.checkpoint.interval.ms": 3_600_000}
    finish(cluster, chain(Rows([["x" * 1000]] * 30_000, tracked=False), Gathers(), config=hourly))

    assert sum(Gathers.sizes) == 30_000
    assert max(meanwhile) < 10_000


def test_a_store_that_cannot_be_written_fails_the_start(cluster, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(TopologyFailed, match=r"cannot be kept in .*storm\.state\.url"):
        count(cluster, words(1), config={"storm.state.url": str(tmp_path / "file")})


class Touchy(Count):
    def process(self, tup):
        super().process(tup)
        if tup.values[0] == "bad":
            raise Reject("bad word")


def test_a_spout_that_cannot_rewind_is_replayed_for_after_a_rollback(cluster):
    rows, sink = [*words(3000), ["bad"], *words(3000)], Ledger()
    spout = Rows(rows, ["word"])

    finish(cluster, keyed(spout, Touchy(), sink), workers=2)

    assert sorted(sink.output) == totals(words(3000) * 2)
    assert sorted(spout.acked) == list(range(len(rows)))


def test_a_spout_that_defines_fail_is_told_of_a_rollback(cluster):
    spout = Feeder("good", "bad")
    cluster.submit("test", keyed(spout, Touchy(), config={next(iter(QUICK)): 60_000}))
    wait_for(lambda: spout.failed == ["good", "bad"])
    assert not spout.acked


def test_run_gives_each_result_once_though_it_rolls_back():
    topology = keyed(Log([]), Touchy())
    result = run(topology, inputs={"source": [["a"], ["bad"], ["a"]]})
    assert (result["bolt"], result.acked["source"]) == ([("a", 2)], [0, 1, 2])
    assert [letter.error for letter in result.dead_letters] == ["bad word"]


def test_dead_letters_are_replayed_once(cluster, home):
    letters = DeadLetters(Folder(home / "state"), "test")
    count(cluster, [["a"], ["bad"], ["bad"]], Touchy(), tasks=1)
    assert Collection([letters]).request_replay() == 2

    assert count(cluster, [["a"], ["bad"], ["bad"]], tasks=1) == [("a", 1), ("bad", 2)]
    assert letters.count() == 0


def test_a_plain_bolt_that_has_lost_part_of_its_totals_fails_the_run(cluster):
    class Sum(Bolt):
        def process(self, tup):
            pass

        def end_of_input(self):
            pytest.fail("partial totals")

    cluster.submit("test", keyed(Log(words(10), ends=False), Running(), Sum()))
    wait_for(lambda: cluster.describe("test")["components"]["source"]["acked"] == 10)
    cluster.kill("test")

    with pytest.raises(TopologyFailed, match="'sink' defines end_of_input and is no StatefulBolt"):
        finish(cluster, keyed(Log(words(20)), Running(), Sum()))


def test_a_bolt_that_raises_on_everything_fails_the_run_and_loses_nothing(cluster, home):
    class Typo(Count):
        def process(self, tup):
            self.state[tup.values.wrod] = 1

    with pytest.raises(TopologyFailed, match="wrod"):
        count(cluster, words(500), Typo())
    # Each task has given up on one tuple before it knows that all fail.
    assert Collection([DeadLetters(Folder(home / "state"), "test")]).request_replay() <= 2
    assert count(cluster, words(500)) == totals(words(500))


def test_a_later_run_of_the_same_name_fences_the_earlier(cluster, home):
    cluster.submit("test", keyed(Log(words(10), ends=False), Count()))
    wait_for(lambda: cluster.describe("test")["components"]["source"]["acked"] == 10)
    with LocalCluster() as other:
        assert count(other, words(20)) == totals(words(20))
    with pytest.raises(TopologyFailed, match="Another run of 'test' has taken over"):
        cluster.wait("test", 30)


def test_other_inputs_wait_for_a_bootstrap_input(cluster):
    class Enrich(StatefulBolt):
        outputs = ["value"]

        def process(self, tup):
            if tup.component == "pass":
                self.broadcast_state[tup.values[0]] = True
            else:
                self.emit([len(self.broadcast_state)])

    def sizes(events, tasks):
        builder, sink = TopologyBuilder(), Collect()
        builder.set_spout("rules", Log([[n] for n in range(5000)], ends=False), 2)
        builder.set_spout("events", Log(words(events)))
        builder.set_bolt("pass", Pass()).shuffle_grouping("rules")
        enrich = builder.set_bolt("enrich", Enrich(), tasks).shuffle_grouping("events")
        enrich.all_grouping("pass", bootstrap=True)
        builder.set_bolt("sink", sink).shuffle_grouping("enrich")
        cluster.submit("test", builder.create_topology(), {"topology.workers": 2})
        wait_for(lambda: len(sink.values) == 30)
        cluster.kill("test")
        return set(sink.values)

    assert sizes(30, tasks=2) == sizes(60, tasks=3) == {5000}


def test_each_partition_has_its_own_watermark():
    class Late(Bolt):
        outputs = ["at"]

        def process(self, tup):
            if tup.timestamp < self.watermark:
                self.emit([tup.timestamp])

    # Partition 0 is a thousand seconds ahead of the others.
    rows = [[n + 1000 * (n % 4 == 0)] for n in range(8000)]
    topology = keyed(Log(rows, ["at"]), Late(), event_time=EventTime("at"))
    assert run(topology)["bolt"] == []


def test_a_spout_may_give_its_own_watermarks():
    class Source(Spout):
        outputs = ["value"]

        def next_tuple(self):
            self.emit_watermark(42)
            self.finish()

    class Marks(Bolt):
        outputs = ["at"]

        def process(self, tup):
            pass

        def on_watermark(self, at):
            self.emit([at])

    assert run(chain(Source(), Marks()))["bolt1"] == [(42,), (float("inf"),)]


class Ticking(Pass):
    def process_tick(self, tup):
        pass


@pytest.mark.parametrize(
    ("topology", "guarantee", "reason"),
    [
        (chain(numbers(1), Pass()), "at-least-once", "It has no state"),
        (keyed(Log([]), Count(), Ledger()), "exactly-once", "Every spout rewinds"),
        (keyed(Log([]), Count(), Pass()), "exactly-once", "What 'sink' may do outside"),
        (keyed(numbers(1), Count()), "at-least-once", "'source' has no snapshot"),
        (keyed(Log([]), Count(), Ticking()), "at-least-once", "'sink' defines process_tick"),
    ],
)
def test_describe_gives_the_guarantee_and_the_reason(cluster, topology, guarantee, reason):
    described = finish(cluster, topology)
    assert described["guarantee"] == guarantee
    assert reason in described["guarantee_reason"]


def test_what_checkpoints_cannot_serve_is_refused_when_built():
    class Half(Pass):
        def commit(self, txid, data):
            pass

    builder = TopologyBuilder()
    builder.set_spout("source", Log([]))
    inputs = builder.set_bolt("count", Count()).all_grouping("source", bootstrap=True)
    builder.set_bolt("pass", Pass()).shuffle_grouping("source")
    inputs.shuffle_grouping("pass")
    with pytest.raises(InvalidTopology, match="cannot hold 'pass' back"):
        builder.create_topology()

    builder = TopologyBuilder()
    builder.set_spout("source", Log([]))
    builder.set_bolt("count", Count()).shuffle_grouping("source").shuffle_grouping("count")
    with pytest.raises(InvalidTopology, match=r"cycle.*'count' has state"):
        builder.create_topology()
    with pytest.raises(InvalidTopology, match="no prepare_commit"):
        chain(Log([]), Half())
    with pytest.raises(InvalidTopology, match="Did you mean 'word'"):
        keyed(Log([]), Count(), event_time=EventTime("wrod"))


def test_no_timer_fires_after_end_of_input():
    class Last(StatefulBolt):
        outputs = ["what"]

        def process(self, tup):
            self.set_timer("clock", 5e9)

        def on_timer(self, key, at):
            self.emit([key])
            self.set_timer("event", 1, event_time=True)

        def end_of_input(self):
            self.emit(["end"])
            self.set_timer("after", 1)

    assert run(keyed(Log(words(1)), Last(), tasks=1))["bolt"] == [("clock",), ("end",)]


def test_a_rollback_frees_the_old_bolt(cluster):
    class Watched(Touchy):
        def initialize(self, conf, context):
            lives.append(weakref.ref(self))

    lives = Shared()
    gc.disable()
    try:
        cluster.submit("test", keyed(Log([["bad"]], ends=False), Watched(), tasks=1))
        wait_for(lambda: len(lives) == 2 and lives[0]() is None, timeout=10)
    finally:
        gc.enable()


def test_a_task_stops_between_two_timers(cluster):
    class Busy(StatefulBolt):
        def process(self, tup):
            self.set_timer("a", 1)

        def on_timer(self, key, at):
            events[:] = ["fired"]
            self.set_timer(key, at + 1)

        def cleanup(self):
            events.append("stopped")

    events = Shared()
    cluster.submit("test", keyed(Log(words(1), ends=False), Busy(), tasks=1))
    wait_for(lambda: events)
    cluster.kill("test", 0)
    assert events[-1] == "stopped"


@pytest.mark.parametrize(("before", "after"), [(1, 3), (3, 2)])
def test_held_tuples_move_with_their_keys(cluster, before, after):
    class Holding(Count):
        auto_ack = False

    cluster.submit("test", keyed(Log(words(100), ends=False), Holding(), tasks=before))
    wait_for(lambda: cluster.describe("test")["components"]["source"]["acked"] == 100)
    cluster.kill("test")

    assert count(cluster, words(100), tasks=after) == totals(words(100) * 2)


def test_a_rescale_does_not_take_the_watermark_past_a_held_tuple(cluster):
    class Holding(Bolt):
        outputs = ["at"]
        auto_ack = False

        def process(self, tup):
            if tup.values.at > 1 or released:
                self.emit(tup.values)
                self.ack(tup)

        def on_watermark(self, at):
            reached.append(at)

    class Timing(Bolt):
        def process(self, tup):
            is_late[tup.values.at] = tup.timestamp < self.watermark

    def submit(tasks):
        builder, spout = TopologyBuilder(), Log([[1], [50]], ["at"], partitions=1, ends=False)
        builder.set_spout("source", spout, event_time=EventTime("at"))
        builder.set_bolt("bolt", Holding(), tasks).fields_grouping("source", "at")
        builder.set_bolt("last", Timing()).shuffle_grouping("bolt")
        cluster.submit("test", builder.create_topology(QUICK))

    released, reached, is_late = False, [], {}
    submit(tasks=2)
    wait_for(lambda: 50 in reached)
    cluster.kill("test")
    released = True
    submit(tasks=1)
    wait_for(lambda: 1 in is_late)
    assert is_late == {1: False, 50: False}


def test_txids_go_on_growing_after_the_state_is_purged(cluster, store):
    def txids():
        finish(cluster, keyed(Log(words(10)), Count(), sink := Ledger()))
        return [txid for txid, _, _ in sink.commits]

    before = txids()
    store.remove_all()
    assert min(txids()) > max(before)
