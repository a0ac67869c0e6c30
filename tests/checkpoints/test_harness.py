"""State, timers and event time, step by step."""

from collections import Counter, defaultdict, deque
from datetime import datetime, timedelta

import pytest

from pystorm import (
    Bolt,
    EventTime,
    PystormError,
    Reject,
    Retry,
    StatefulBolt,
    TopologyBuilder,
    TopologyFailed,
)
from pystorm.testing import Harness
from stateful import Count, Ledger, Log, Running, keyed
from support import Keep, Pass, Rows, Shared, chain


def send(harness, *values):
    for value in values:
        harness.send("source", value if isinstance(value, list) else [value])


def test_state_survives_a_crash_and_nothing_else_does():
    class Both(Running):
        def initialize(self, conf, context):
            self.found, self.calls = dict(self.state), 0

        def process(self, tup):
            self.calls += 1
            super().process(tup)
            self.emit([f"calls {self.found}", self.calls])

    with Harness(keyed(Log([]), Both(), tasks=1)) as harness:
        send(harness, "a", "a")
        harness.crash()
        send(harness, "a")

        assert harness.state("bolt") == {"a": 3}
        assert harness.output("bolt")[-2:] == [("a", 3), ("calls {'a': 2}", 1)]
        assert harness.acked("source") == [0, 1, 2]


def test_a_value_that_is_changed_in_place_is_saved():
    class Gather(StatefulBolt):
        def process(self, tup):
            parts = [[], Counter(), deque(maxlen=2), defaultdict(list)]
            items, counts, last, groups = self.state.setdefault("a", tuple(parts))
            items.append(1)
            counts["x"] += 1
            last.append(len(items))
            groups["y"].append(1)

    with Harness(keyed(Log([]), Gather())) as harness:
        for _ in range(3):
            send(harness, "a")
            harness.crash()

        assert harness.state("bolt") == {"a": ([1] * 3, {"x": 3}, deque([2, 3]), {"y": [1] * 3})}


def test_a_value_that_cannot_be_saved_stops_the_topology_and_names_its_key():
    class Bad(StatefulBolt):
        def process(self, tup):
            self.state["file"] = object()

    stops = pytest.raises(TopologyFailed, match="under the key 'file' cannot be saved")
    with Harness(keyed(Log([]), Bad())) as harness, stops:
        send(harness, "a")


def test_an_entry_expires_a_ttl_after_its_last_change_across_a_crash():
    class Brief(Running):
        state_ttl = timedelta(seconds=10)

    with Harness(keyed(Log([]), Brief())) as harness:
        send(harness, "a", "b")
        harness.advance_time(6)
        send(harness, "a")
        harness.crash()
        harness.advance_time(3.9)
        assert harness.state("bolt") == {"a": 2, "b": 1}
        harness.advance_time(0.1)
        assert harness.state("bolt") == {"a": 2}
        harness.advance_time(6)
        send(harness, "a")
        assert harness.state("bolt") == {"a": 1}


class Alarm(StatefulBolt):
    outputs = ["key", "at", "now"]

    def __init__(self, event_time=False):
        self.event_time = event_time

    def process(self, tup):
        key, at = tup.values[:2]
        if at < 0:
            self.cancel_timer(key, -at)
        else:
            self.set_timer(key, at + 10 * self.event_time, self.event_time)

    def on_timer(self, key, at):
        self.emit([key, at, self.now()])


def test_timers_fire_once_on_time_and_survive_a_crash():
    with Harness(keyed(Log([], ["key", "at"]), Alarm()), start_time=100) as harness:
        send(harness, ["a", 105], ["a", 105], ["b", 107], ["c", 106], ["c", -106])
        harness.advance_time(4.9)
        assert harness.output("bolt") == []
        harness.advance_time(1)
        harness.crash()
        harness.advance_time(86_400)
        assert harness.output("bolt") == [("a", 105, 105), ("b", 107, 107)]


def test_event_time_timers_follow_the_watermark_less_its_lag():
    topology = keyed(Log([], ["key", "at"]), Alarm(True), event_time=EventTime("at", lag=5))
    with Harness(topology) as harness:
        send(harness, ["a", 1], ["b", 15.9])
        assert harness.output("bolt") == []
        send(harness, ["c", 16])
        assert harness.output("bolt") == [("a", 11, 0)]
        harness.crash()
        harness.advance_watermark(25.9)
        assert [row.key for row in harness.output("bolt")] == ["a", "b"]


@pytest.mark.parametrize(("idle", "fired"), [(30, ["a"]), (None, [])])
def test_event_time_goes_on_when_the_whole_stream_is_idle(idle, fired):
    rule = EventTime("at", idle=idle)
    with Harness(keyed(Log([], ["key", "at"]), Alarm(True), spouts=2, event_time=rule)) as harness:
        send(harness, ["a", 1000])
        harness.advance_time(29)
        assert harness.output("bolt") == []
        harness.advance_time(2)
        assert [row.key for row in harness.output("bolt")] == fired


class Times(Bolt):
    outputs = ["at"]

    def process(self, tup):
        self.emit([tup.timestamp])


class PassRows(Bolt):
    outputs = ["value"]

    def process_rows(self, rows):
        self.emit_rows(rows)


def timed(*bolts, extract="value"):
    builder, previous = TopologyBuilder(), "source"
    builder.set_spout("source", Rows(), event_time=EventTime(extract))
    for number, bolt in enumerate(bolts, 1):
        builder.set_bolt(f"bolt{number}", bolt, 2).fields_grouping(previous, "value")
        previous = f"bolt{number}"
    return builder.create_topology()


def test_event_time_passes_through_bolts_in_every_spelling():
    with Harness(timed(Pass(), PassRows(), Times())) as harness:
        send(harness, 0, 1.5, "2", "1970-01-01T01:00:03+01:00", datetime(1970, 1, 1, 0, 0, 4))
        assert harness.output("bolt3") == [(0,), (1.5,), (2,), (3,), (4,)]


@pytest.mark.parametrize(
    ("value", "said"),
    [
        (None, "not a time"),
        ("soon", "soon"),
        (float("nan"), "not a time"),
        (1.7e12, "a finer unit"),
    ],
)
def test_a_tuple_with_no_event_time_is_a_dead_letter(value, said):
    with Harness(timed(Times(), extract=lambda values: values.value)) as harness:
        send(harness, value, 7)
        assert harness.output("bolt1") == [(7,)]
        [letter] = harness.dead_letters
        assert said in letter.error


def test_a_time_from_the_far_future_makes_nothing_late():
    class Marks(Bolt):
        outputs = ["watermark"]

        def process(self, tup):
            self.emit([self.watermark])

    with Harness(timed(Marks())) as harness:
        send(harness, 5, 9e9, 6)
        assert harness.output("bolt1")[-1] == (5,)


class Picky(StatefulBolt):
    """Counts and emits before it raises on "bad"."""

    outputs = ["word", "count"]
    retry = Retry(attempts=3, backoff=1)

    def __init__(self, error=ValueError, early=False):
        self.error, self.early, self.lives = error, early, Shared()

    def initialize(self, conf, context):
        self.lives.append(context.generation)

    def process(self, tup):
        word = tup.values[0]
        if word == "bad" and self.early and self.state.get("total") != 0:
            raise self.error("early")
        self.state["total"] = self.state.get("total", 0) + 1
        self.state.setdefault("seen", []).append(word)
        self.set_timer(word, self.now() + 1000)
        self.emit([word, self.state["total"]])
        if word == "bad":
            self.dead_letter([word], "never kept")
            raise self.error("late")

    def on_timer(self, key, at):
        self.emit([key, -1])


@pytest.mark.parametrize("error", [ValueError, Reject])
@pytest.mark.parametrize("early", [False, True])
def test_a_failed_call_leaves_no_trace(error, early):
    bolt = Picky(error, early)
    with Harness(keyed(Log([]), bolt, tasks=1)) as harness:
        send(harness, "a", "bad", "b", "bad")
        harness.advance_time(2000)

        assert harness.state("bolt") == {"total": 2, "seen": ["a", "b"]}
        assert harness.output("bolt") == [("a", 1), ("b", 2), ("a", -1), ("b", -1)]
        letters = [(letter.shown, letter.attempts) for letter in harness.dead_letters]
        assert letters == [("('bad',)", 3 if error is ValueError else 1)] * 2
        assert len(bolt.lives) == (1 if early else 2)


def test_a_bolt_stops_being_careful_once_nothing_has_failed_for_a_while():
    bolt = Picky(Reject)
    with Harness(keyed(Log([]), bolt, tasks=1)) as harness:
        send(harness, "bad", "a")
        harness.advance_time(61)
        send(harness, "b", "bad", "c")

        assert len(bolt.lives) == 3
        assert harness.state("bolt") == {"total": 3, "seen": ["a", "b", "c"]}


def test_of_rows_that_fail_together_only_the_bad_one_is_lost():
    class Sum(StatefulBolt):
        outputs = ["value"]
        retry = Retry(attempts=1)

        def process_rows(self, rows):
            for row in rows:
                self.state["sum"] = self.state.get("sum", 0) + 12 // row.value
                self.emit(row)

    class Spread(Bolt):
        outputs = ["value"]

        def process(self, tup):
            self.emit_rows([[1], [2], [0], [3], [4]])

    with Harness(chain(Rows(), Spread(), Sum())) as harness:
        send(harness, "go")
        assert harness.state("bolt2") == {"sum": 25}
        assert harness.output("bolt2") == [(1,), (2,), (3,), (4,)]
        assert [letter.shown for letter in harness.dead_letters] == ["(0,)"]


def test_an_outage_is_waited_out_in_place_and_keeps_the_order():
    class Remote(Running):
        def process(self, tup):
            if self.now() < 600:
                raise ConnectionError("down")
            super().process(tup)

    with Harness(keyed(Log([]), Remote(), tasks=1)) as harness:
        send(harness, "a", "b", "a")
        harness.advance_time(599)
        assert harness.output("bolt") == []
        harness.advance_time(5)
        assert harness.output("bolt") == [("a", 1), ("b", 1), ("a", 2)]
        assert not harness.dead_letters


def test_a_bad_tuple_or_timer_is_a_dead_letter_once_an_outage_is_over():
    def fail(bolt):
        raise ConnectionError("down") if bolt.now() < 10 else ValueError("bad")

    class InBatch(Bolt):
        def process_rows(self, rows):
            fail(self)

    class InTimer(Alarm):
        def on_timer(self, key, at):
            fail(self)

    for bolt in (InBatch(), InTimer()):
        topology = keyed(Log([], ["key", "at"]), bolt, tasks=1)
        with Harness(topology, {"topology.guarantee": "exactly-once"}) as harness:
            send(harness, ["a", 1])
            harness.advance_time(120)
            assert ["ValueError" in letter.error for letter in harness.dead_letters] == [True]


def test_a_timer_that_keeps_raising_is_a_dead_letter():
    class Broken(Alarm):
        def on_timer(self, key, at):
            super().on_timer(key, at)
            assert key != "bad"

    with Harness(keyed(Log([], ["key", "at"]), Broken(), tasks=1)) as harness:
        send(harness, ["bad", 1], ["good", 2])
        harness.advance_time(10)
        assert [row.key for row in harness.output("bolt")] == ["good"]
        assert [letter.shown for letter in harness.dead_letters] == ["('bad', 1)"]


def test_held_tuples_are_in_the_checkpoint():
    keep = Keep()
    with Harness(chain(Rows(), keep, config={"topology.guarantee": "exactly-once"})) as harness:
        send(harness, "done", "open")
        bolt, tup = keep.kept[0]
        bolt.ack(tup)
        harness.advance_time(1)
        harness.crash()
        assert [tup.values.value for _, tup in keep.kept] == ["done", "open", "open"]


def test_a_held_tuple_is_in_the_checkpoint_as_it_arrived():
    keep = Keep()
    with Harness(chain(Rows(), keep, config={"topology.guarantee": "exactly-once"})) as harness:
        send(harness, {"cents": 3})
        for _ in range(2):
            held = keep.kept[-1][1].values.value
            held["cents"] *= 100
            harness.advance_time(1)
            harness.crash()
        assert [tup.values.value["cents"] for _, tup in keep.kept] == [300, 300, 3]


def test_a_repeated_commit_is_known_by_its_txid():
    class Sum(Bolt):
        def __init__(self):
            self.stored, self.calls = Shared([0, 0]), Shared()

        def initialize(self, conf, context):
            self.added = 0

        def process(self, tup):
            self.added += sum(tup.values[0])

        def prepare_commit(self, txid):
            added, self.added = self.added, 0
            return added

        def commit(self, txid, data):
            self.calls.append((txid, data))
            if txid > self.stored[0]:
                self.stored[:] = txid, self.stored[1] + data

    sink = Sum()
    with Harness(chain(Rows(), sink)) as harness:
        send(harness, [[1, 2]])
        last = sink.calls[-1]
        harness.crash()
        assert (sink.calls.count(last), last[1], sink.stored[1]) == (2, 3, 3)
        send(harness, [[3, 1]])
        assert sink.stored[1] == 7
        assert sink.calls == sorted(sink.calls)


def test_a_commit_that_cannot_reach_its_service_is_repeated_until_it_does():
    class Remote(Ledger):
        def commit(self, txid, data):
            if data and self.now() < 100:
                raise TimeoutError
            super().commit(txid, data)

    sink = Remote()
    with Harness(keyed(Log([]), Running(), sink)) as harness:
        send(harness, "a", "a", "a")
        harness.advance_time(110)
        assert sorted(sink.output) == [("a", 1), ("a", 2), ("a", 3)]


def test_ticks_retries_and_timeouts_of_an_acked_topology_follow_the_clock():
    class Slow(Bolt):
        outputs = ["what", "at"]
        auto_ack = False
        retry = Retry(attempts=2, backoff=5)
        config = {"topology.tick.tuple.freq.secs": 20}

        def process(self, tup):
            self.emit([tup.values.value, round(self.now())], anchors=[])
            if tup.values.value == "fails":
                self.fail(tup)
            elif tup.values.value == "fine" or self.now() > 1:
                self.ack(tup)

        def process_tick(self, tup):
            self.emit(["tick", self.now()])

    with Harness(chain(Rows(), Slow())) as harness:
        send(harness, "fine", "fails", "ignored")
        assert (harness.acked("source"), harness.failed("source")) == ([0], [1])
        harness.advance_time(45)

        later = [("fails", 5), ("tick", 20), ("ignored", 30), ("tick", 40)]
        assert harness.output("bolt1")[3:] == later
        assert (harness.acked("source"), harness.failed("source")) == ([0, 2], [1, 1, 2])
        assert [letter.shown for letter in harness.dead_letters] == ["('fails',)"]


def test_a_crash_of_an_acked_topology_replays_what_was_in_flight():
    keep = Keep()
    with Harness(chain(Rows(), Pass(), keep)) as harness:
        send(harness, "held")
        harness.crash()
        harness.advance_time(1)
        send(harness, "next")
        assert [tup.values.value for _, tup in keep.kept] == ["held", "held", "next"]


def test_mistakes_in_a_test_are_named():
    with Harness(keyed(Log([]), Count())) as harness:
        with pytest.raises(PystormError, match="Did you mean 'source'"):
            harness.send("sorce", ["a"])
        with pytest.raises(PystormError, match="emitted 2 values"):
            harness.send("source", ["a", "b"])
        with pytest.raises(PystormError, match="no StatefulBolt"):
            harness.state("source")
        with pytest.raises(PystormError, match="event_time"):
            harness.advance_watermark(1)


def test_a_crash_does_not_make_an_unfinished_tuple_late():
    class Holder(Bolt):
        outputs = ["late"]
        auto_ack = False

        def process(self, tup):
            self.emit([tup.timestamp < self.watermark])
            if tup.timestamp > 1:
                self.ack(tup)

    topology = keyed(Log([], ["key", "at"]), Holder(), event_time=EventTime("at"))
    with Harness(topology) as harness:
        send(harness, ["held", 1], ["other", 50])
        harness.crash()
        assert harness.output("bolt") == [(False,)] * 3


def test_held_tuples_are_not_orphaned_by_an_outage():
    class Pairs(Bolt):
        outputs = ["value"]
        auto_ack = False

        def initialize(self, conf, context):
            self.waiting = []

        def process(self, tup):
            if self.waiting and self.now() < 5:
                raise ConnectionError("down")
            self.waiting.append(tup)
            if len(self.waiting) == 2:
                self.emit([[each.values.value for each in self.waiting]])
                while self.waiting:
                    self.ack(self.waiting.pop())

    with Harness(chain(Rows(), Pairs(), config={"topology.guarantee": "exactly-once"})) as harness:
        send(harness, "a", "b")
        harness.advance_time(60)
        assert harness.output("bolt1") == [(["a", "b"],)]


def test_an_outage_does_not_pin_the_number_of_tasks():
    class Remote(Running):
        def process(self, tup):
            if self.now() < 10:
                raise ConnectionError("down")
            super().process(tup)

    with Harness(keyed(Log([]), Remote())) as harness:
        send(harness, "a")
        harness.advance_time(20)
        assert harness.state("bolt") == {"a": 1}
        assert harness._crew.coordinator.status.holdings["bolt"].pinned == ""


def test_timers_that_are_put_off_again_and_again_take_no_more_memory():
    class Snooze(StatefulBolt):
        def process(self, tup):
            for _ in range(2000):
                self.cancel_timer("a", at := self.state.get("a", 1000))
                self.set_timer("a", at + 1)
                self.state["a"] = at + 1

    with Harness(keyed(Log([]), Snooze(), tasks=1)) as harness:
        send(harness, *"a" * 10)
        [task] = harness._tasks("bolt", "StatefulBolt")
        assert len(task.timers._agendas[False]) <= 2000


def test_a_timer_that_could_never_fire_is_refused():
    stops = pytest.raises(TopologyFailed, match="none of its inputs has event time")
    with Harness(keyed(Log([], ["key", "at"]), Alarm(True))) as harness, stops:
        send(harness, ["a", 1])


@pytest.mark.parametrize("hook", ["initialize", "process"])
def test_state_that_is_replaced_stops_the_topology(hook):
    def replace(self, *arguments):
        self.state = defaultdict(int)

    bolt = type("Replacing", (Running,), {hook: replace})()
    stops = pytest.raises(TopologyFailed, match=r"assigned to self\.state")
    with stops, Harness(keyed(Log([]), bolt)) as harness:
        send(harness, "a")


def test_a_value_of_state_that_initialize_keeps_as_an_attribute_is_refused():
    class Shortcut(StatefulBolt):
        def initialize(self, conf, context):
            self.counts = self.state.setdefault("counts", Counter())

        def process(self, tup):
            self.counts[tup.values.word] += 1

    with pytest.raises(TopologyFailed, match=r"self\.counts is its state under the key 'counts'"):
        Harness(keyed(Log([]), Shortcut())).close()


def test_a_closed_harness_keeps_its_dead_letters_and_takes_no_more_steps():
    with Harness(keyed(Log([]), Picky(Reject))) as harness:
        send(harness, "bad")

    assert [letter.shown for letter in harness.dead_letters] == ["('bad',)"]
    with pytest.raises(PystormError, match="closed"):
        send(harness, "a")


def test_a_held_watermark_waits_for_what_its_bolt_has_yet_to_emit():
    class Delay(StatefulBolt):
        outputs = ["at"]

        def process(self, tup):
            self.state[tup.timestamp] = None
            self.hold_watermark(min(self.state))

        def emit_gathered(self):
            for at in sorted(at for at in self.state if at + 10 <= self.watermark):
                self.emit([self.state.pop(at) or at])
            self.hold_watermark(min(self.state, default=float("inf")))

    class Seen(Bolt):
        outputs = ["at", "watermark"]

        def process(self, tup):
            self.emit([tup.values.at, self.watermark])

        def on_watermark(self, at):
            self.emit([None, at])

    builder = TopologyBuilder()
    builder.set_spout("times", Rows([], ["at"]), event_time=EventTime("at"))
    builder.set_bolt("delay", Delay()).global_grouping("times")
    builder.set_bolt("seen", Seen()).global_grouping("delay")

    with Harness(builder.create_topology()) as harness:
        harness.send("times", [1])
        for at in (5, 20):
            harness.advance_watermark(at)

        assert harness.output("seen") == [(None, 1), (1, 1), (None, 20)]
