"""Parsed columns that are lent to the next bolt, and watermarks that wait for a batch."""

import json

import numpy as np
import pyarrow as pa
import pytest

from pystorm import Bolt, EventTime, Spout, TopologyBuilder, TopologyFailed
from pystorm.engine.blocks import Block, Lineage, encode_body
from pystorm.engine.loans import Loan
from pystorm.engine.values import unpack
from pystorm.state.collection import Collection
from pystorm.state.dead_letters import DeadLetters
from pystorm.storage.folder import Folder
from pystorm.testing import Harness, run
from pystorm.topology.vouched import Vouched
from stateful import QUICK, Log
from support import Feeder, Shared, finish, wait_for

TEXTS = [json.dumps({"n": n, "tags": ["é", None, 2**70, 0.5]}).encode() for n in range(20)]


class Parsing(Spout):
    outputs = ["at", "value"]

    def __init__(self, texts, times=None):
        self.texts, self.times, self.made = texts, times or [1] * len(texts), Shared()

    def next_tuple(self):
        self.made[:] = map(json.loads, self.texts)
        self.emit_columns([self.times, Vouched(self.made, 1000, self.texts)])
        self.finish()


class Taking(Bolt):
    def __init__(self, spoils=False):
        self.spoils, self.seen = spoils, Shared()

    def process_columns(self, columns):
        if self.spoils:
            self.spoils = False
            columns.value[0].clear()
            raise ValueError("once")
        self.seen += columns.value


def forwarded(spout, bolt, **options):
    builder = TopologyBuilder()
    builder.set_spout("source", spout, **options)
    builder.set_bolt("bolt", bolt).forward_grouping("source")
    return builder.create_topology(QUICK | {"topology.guarantee": "exactly-once"})


def test_the_next_bolt_gets_the_very_objects(cluster):
    finish(cluster, forwarded(spout := Parsing(TEXTS), bolt := Taking()))
    assert list(map(id, bolt.seen)) == list(map(id, spout.made))


def test_a_retry_does_not_see_what_the_failed_call_changed(cluster):
    finish(cluster, forwarded(Parsing(TEXTS), bolt := Taking(spoils=True)))
    assert bolt.seen == list(map(json.loads, TEXTS))


def test_a_call_can_have_a_row_as_it_arrived(cluster):
    class Spoiling(Taking):
        batch_size = 7

        def process_columns(self, columns):
            for row, value in enumerate(columns.value):
                value.clear()
                self.as_arrived(row).value.clear()
                self.seen.append(self.as_arrived(row).value)

    finish(cluster, forwarded(Parsing(TEXTS), bolt := Spoiling()))
    assert bolt.seen == list(map(json.loads, TEXTS))


def test_a_retry_of_one_lent_tuple_does_not_see_what_the_failed_call_changed(cluster):
    class OneByOne(Bolt):
        def __init__(self):
            self.seen = Shared()

        def process(self, tup):
            self.seen.append(tup.values.value.pop("n"))
            if len(self.seen) == 3:
                raise ConnectionError("once")

    finish(cluster, forwarded(Parsing(TEXTS), bolt := OneByOne()))
    assert bolt.seen == [0, 1, 2, *range(2, 20)]


def test_the_next_bolt_does_not_see_what_an_event_time_function_changed(cluster):
    rule = EventTime(lambda row: row.value.pop("n"))
    finish(cluster, forwarded(Parsing(TEXTS), bolt := Taking(), event_time=rule))
    assert bolt.seen == list(map(json.loads, TEXTS))


def test_a_path_finds_the_time_in_a_lent_column(cluster):
    class Timing(Taking):
        keeps_timestamps = True

        def process_columns(self, columns):
            self.seen += zip(map(id, columns.value), self.timestamps(), strict=True)

    spout, rule = Parsing(TEXTS[1:]), EventTime("value.n", unit="ms")
    finish(cluster, forwarded(spout, bolt := Timing(), event_time=rule))
    assert bolt.seen == [(id(each), each["n"] / 1000) for each in spout.made]


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (b'{"meta": {"times": 1}}', "value.meta has no key 'time'. Did you mean 'times'?"),
        (b'{"meta": null}', "value.meta is None."),
        (b'"{}"', "value is of type str, and a path leads only into dicts. If it is JSON, have"),
        (b"[1]", "value is of type list, and a path leads only into dicts. Give EventTime a"),
    ],
)
def test_a_dead_letter_says_where_a_path_ends(text, reason):
    rule = EventTime("value.meta.time")
    [letter] = run(forwarded(Parsing([text]), Taking(), event_time=rule)).dead_letters
    assert letter.error.startswith(f"It has no event time: {reason}")


def test_a_row_that_a_path_does_not_fit_is_a_dead_letter():
    spout, rule = Parsing([*TEXTS, b'{"m": 1}', b'"n"']), EventTime("value.n")
    result = run(forwarded(spout, bolt := Taking(), event_time=rule))
    assert bolt.seen == list(map(json.loads, TEXTS))
    assert [unpack(letter.values)[1] for letter in result.dead_letters] == [{"m": 1}, "n"]


def timed_by(path, rows):
    builder = TopologyBuilder()
    builder.set_spout("source", Log(rows, ["value"], partitions=1), event_time=EventTime(path))
    builder.set_bolt("bolt", bolt := Taking()).forward_grouping("source")
    return builder.create_topology(QUICK), bolt.seen


def test_a_mistyped_path_stops_the_run_and_nothing_is_lost_to_it(cluster, home):
    rows = [[{"at": 1, "n": n}] for n in range(5000)]
    with pytest.raises(TopologyFailed, match=r"first 1,000 tuples.*Did you mean 'at'"):
        finish(cluster, timed_by("value.att", rows)[0])

    topology, seen = timed_by("value.at", rows)
    finish(cluster, topology)
    # A checkpoint may have had some of them, as letters, before the run stopped.
    Collection([DeadLetters(Folder(home / "state"), "test")]).request_replay()
    finish(cluster, topology)
    assert sorted(each["n"] for each in seen) == list(range(5000))


@pytest.mark.parametrize("wrong", ["value.att", lambda row: [row.value.pop("at")]])
def test_a_tuple_that_had_no_time_is_replayed_under_the_corrected_rule(cluster, home, wrong):
    rows = [[{"at": 1}], [{"at": 2}]]
    finish(cluster, timed_by(wrong, rows)[0])

    Collection([DeadLetters(Folder(home / "state"), "test")]).request_replay()
    topology, seen = timed_by("value.at", [])
    finish(cluster, topology)
    assert seen == [{"at": 1}, {"at": 2}]


@pytest.mark.parametrize(("before", "after"), [(999, 0), (0, 1500)])
def test_one_tuple_with_a_time_shows_that_the_rule_is_right(before, after):
    topology, seen = timed_by("value.at", [[{}]] * before + [[{"at": 1}]] + [[{}]] * after)
    assert (len(run(topology).dead_letters), seen) == (before + after, [{"at": 1}])


def test_a_lent_column_reaches_a_bolt_in_another_worker(cluster):
    finish(cluster, forwarded(spout := Parsing(TEXTS), bolt := Taking()), workers=2)
    assert bolt.seen == list(map(json.loads, TEXTS))
    assert bolt.seen[0] is not spout.made[0]


def test_a_lent_column_can_lose_a_row(cluster):
    spout = Parsing(TEXTS, [None, *range(19)])
    finish(cluster, forwarded(spout, bolt := Taking(), event_time=EventTime("at")))
    assert bolt.seen == list(map(json.loads, TEXTS[1:]))


def test_a_value_that_is_too_deep_is_refused_as_any_other(cluster):
    class Deep(Parsing):
        def next_tuple(self):
            deep = []
            for _ in range(1100):
                deep = [deep]
            texts = [b"[" * 1101 + b"]" * 1101] * 20
            self.emit_columns([self.times, Vouched([deep] * 20, 44_040, texts)])
            self.finish()

    with pytest.raises(Exception, match="nested too deeply"):
        finish(cluster, forwarded(Deep(TEXTS), Taking()))


def test_an_arrow_batch_of_only_nulls_is_lent(cluster):
    class Nulls(Spout):
        outputs, left = ["value"], 50

        def next_tuple(self):
            self.emit_arrow({"value": [None] * 100})
            self.left -= 1
            if not self.left:
                self.finish()

    finish(cluster, forwarded(Nulls(), bolt := Taking()))
    assert bolt.seen == [None] * 5000


@pytest.mark.parametrize("values", [[None], [1], [True] * 1000], ids=["null", "one", "bits"])
def test_a_loan_takes_about_as_much_credit_as_its_encoding(values):
    blocks = [Block("default", [], [1.5] * len(values), arrow=pa.record_batch({"value": values}))]
    encoded = len(encode_body(blocks, kind=Lineage.TIME))
    assert encoded / 2 < len(Loan(blocks, Lineage.TIME)) < encoded * 2


def test_a_lent_dictionary_does_not_change_with_the_emitters_buffer(cluster):
    class Reusing(Spout):
        outputs = ["value"]

        def next_tuple(self):
            buffer = np.arange(3)
            self.emit_arrow({"value": pa.DictionaryArray.from_arrays([2, 1, 0], buffer)})
            buffer[:] = 9
            self.finish()

    finish(cluster, forwarded(Reusing(), bolt := Taking()))
    assert bolt.seen == [2, 1, 0]


def test_a_watermark_that_waits_takes_effect_after_the_rows_before_it(cluster):
    class Gathering(Bolt):
        watermarks_wait = keeps_timestamps = True
        batch_size, batch_wait = 3, 3600
        events = Shared()

        def process_columns(self, columns):
            self.events.append(columns.value)

        def on_watermark(self, at):
            self.events.append(at)

    builder = TopologyBuilder()
    builder.set_spout("source", spout := Feeder(), event_time=EventTime("value"))
    builder.set_bolt("bolt", Gathering()).forward_grouping("source")
    cluster.submit(
        "test", builder.create_topology({"topology.state.checkpoint.interval.ms": 60_000})
    )
    for at in (1, 2, 3):
        spout.queue.append(at)
        wait_for(lambda at=at: cluster.describe("test")["watermarks"].get("source") == at)
    wait_for(lambda: 3 in Gathering.events)
    assert Gathering.events[0] == [1, 2, 3]


def test_a_watermark_that_waits_is_in_the_checkpoint_that_follows_it():
    class Marking(Bolt):
        outputs = ["at"]
        watermarks_wait = True
        batch_wait = 3600

        def process_columns(self, columns):
            pass

        def on_watermark(self, at):
            self.emit([at])

    with Harness(forwarded(Feeder(), Marking(), event_time=EventTime("value"))) as harness:
        harness.send("source", [5])
        assert harness.output("bolt") == [(5,)]
