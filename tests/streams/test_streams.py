"""Streams as users write them: results, failures, upgrades, queries and mistakes."""

import json
import os
import random
import re
import runpy
import signal
from collections import Counter
from functools import partial
from math import inf, nan
from operator import add, methodcaller

import pyarrow.compute as pc
import pytest

from pystorm import EventTime, InvalidTopology, Retry, TopologyFailed
from pystorm.connectors.files import FileSink, FileSpout
from pystorm.drpc import DRPCError
from pystorm.state.collection import Collection
from pystorm.state.dead_letters import DeadLetters
from pystorm.storage.folder import Folder
from pystorm.streams import StreamBuilder, WindowResult, aggregations
from pystorm.testing import Harness, run
from pystorm.topology.errors import EmitError
from pystorm.windows import CountWindow, Session, Sliding, Tumbling
from stateful import QUICK, Ledger, Log, words
from support import ROOT, Collect, Feeder, Rows, Shared, finish, stats, wait_for

ONCE = Retry(attempts=2, backoff=0)


def begin(rows, fields=("line",), event_time=None, **options):
    streams = StreamBuilder(parallelism=2, retry=ONCE)
    spout = Log(rows, fields, partitions=1, **options)
    return streams, streams.new_stream(spout, event_time).name("source")


def results(streams, stream, **options):
    stream.to(sink := Ledger())
    result = run(streams.build(), **options)
    return sink.output, result.dead_letters


def test_word_count_from_files_to_files_is_exact_though_a_worker_is_killed(processes, tmp_path):
    lines = [f"w{n % 97} w{n % 13} all" for n in range(400_000)]
    (tmp_path / "book").write_text("\n".join(lines))
    streams = StreamBuilder(parallelism=2)
    all_words = streams.new_stream(FileSpout(tmp_path / "book")).flat_map(str.split)
    marker, seen = tmp_path / "killed", iter(range(10**6))

    def die_once(word):
        if word == "w96" and not marker.exists() and next(seen) > 1500:
            marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return word

    all_words.key_by(die_once).count().final().to(FileSink(tmp_path / "out"))
    config = QUICK | {"storm.state.url": tmp_path / "state"}
    described = finish(processes, streams.build(config), workers=2)

    files = (tmp_path / "out").glob("part-*")
    found = [json.loads(line) for file in files for line in file.read_text().splitlines()]
    expected = Counter(" ".join(lines).split())
    assert sorted((each["key"], each["value"]) for each in found) == sorted(expected.items())
    assert (described["guarantee"], bool(described["deaths"])) == ("exactly-once", True)


def test_neighbouring_steps_are_one_bolt_beside_their_source():
    streams, lines = begin([])
    lines.flat_map(str.split).map(str.lower).filter(bool).key_by(len).count()
    components = streams.build().plan().components
    assert sorted(components) == ["count", "filter", "source"]
    assert components["filter"].colocate_with == "source"


def test_items_keep_their_order_and_their_fields():
    streams, rows = begin([[n, -n] for n in range(5000)], ["a", "b"])
    found, _ = results(streams, rows.filter(lambda row: row.a % 2))
    assert found == [(n, -n) for n in range(1, 5000, 2)]


@pytest.mark.parametrize("make", [lambda n: {"b": n, "a": 0}, lambda n: [0, n]])
def test_project_takes_fields_by_name_or_in_order(make):
    streams, numbers = begin([[1]])
    assert results(streams, numbers.map(make).project("a", "b").map(lambda row: row.b))[0] == [(1,)]


def test_an_aggregate_of_nothing():
    for fold, expected in [("count", [(0,)]), ("sum", [(0,)]), ("max", [])]:
        streams, nothing = begin([])
        assert results(streams, getattr(nothing, fold)().final())[0] == expected


def test_top_of_a_table_and_of_each_window():
    rows = [["a", 1], ["b", 2], ["b", 3], ["c", 4], ["c", 11], ["a", 12], ["a", 13]]
    streams, visits = begin(rows, ["page", "at"])
    assert results(streams, visits.key_by(lambda row: row.page).count().top(2))[0] == [
        ("a", 3),
        ("b", 2),
    ]

    streams, visits = begin(rows, ["page", "at"], EventTime("at"))
    counts = visits.key_by(lambda row: row.page).window(Tumbling(10)).count()
    found, _ = results(streams, counts.top(1).filter(lambda each: type(each) is WindowResult))
    assert sorted(found) == [("a", 10, 20, 2), ("b", 0, 10, 2)]


def test_updates_come_soon_without_a_checkpoint(cluster):
    streams, seen = StreamBuilder(), Shared()
    streams.new_stream(Feeder("a", "a")).key_by(str).count().updates().peek(
        lambda x: seen.append(x)
    )
    cluster.submit("test", streams.build({"topology.state.checkpoint.interval.ms": 600_000}))
    wait_for(lambda: ("a", 2) in seen)


def test_map_arrow_takes_dicts_and_gives_dicts_or_fields():
    streams, numbers = begin([[1], [2], [0]])
    halves = numbers.map(lambda n: {"n": n}).map_arrow(
        lambda b: {"n": b["n"], "h": pc.divide(2, b["n"])}
    )
    named = halves.map_arrow(lambda batch: batch, fields=["h", "n"])
    found, [letter] = results(streams, named, raise_errors=False)
    assert (sorted(found), letter.shown) == ([(1, 2), (2, 1)], "({'n': 0},)")
    assert "In step 'map_arrow(<lambda>)', at test_streams.py, line" in letter.error


def picky(word):
    if word == "bad":
        raise ValueError("no good")
    return word


def test_the_item_that_a_step_raises_on_alone_is_a_dead_letter_and_can_be_replayed(cluster, home):
    def count(function):
        streams, lines = begin([["a bad b"], ["a"]])
        counts = lines.flat_map(str.split).map(function).name("check").key_by(str).count()
        counts.final().to(sink := Ledger())
        finish(cluster, streams.build())
        return dict(sink.output)

    assert count(picky) == {"a": 2, "b": 1}
    letters = Collection([DeadLetters(Folder(home / "state"), "test")])
    [(letter, _)] = letters.read_all()
    assert (letter.shown, letter.attempts) == ("('check', 'bad')", 2)
    assert "no good\nIn step 'check', at test_streams.py, line" in letter.error
    assert 'raise ValueError("no good")' in letter.traceback

    letters.request_replay()
    assert count(str) == {"a": 2, "b": 1, "bad": 1}


@pytest.mark.parametrize(
    ("bad", "fold"),
    [
        (None, lambda s: s.sum()),
        ("text", lambda s: s.sum()),
        (None, lambda s: s.max()),
        ([1], lambda s: s.key_by(lambda x: x).count()),
        ([1], lambda s: s.key_by(lambda x: x).reduce(add)),
        (None, lambda s: s.flat_map(lambda x: x and [x]).sum()),
        (None, lambda s: s.map(lambda x: x or next(iter(()))).sum()),
        (None, lambda s: s.map(lambda x: x or object()).repartition().sum()),
    ],
)
def test_a_bad_item_spoils_no_aggregate(bad, fold):
    def final(rows):
        streams, items = begin(rows)
        return results(streams, fold(items).final(), raise_errors=False)

    found, letters = final([[bad], [1], [bad], [1]])
    assert (found, len(letters)) == (final([[1], [1]])[0], 2)


def test_a_step_that_raises_on_everything_fails_the_run(cluster):
    streams, lines = begin(words(3))
    lines.map(lambda line: line.uper()).print()
    with pytest.raises(TopologyFailed, match=r"(?s)uper.*In step 'map\(<lambda>\)'"):
        finish(cluster, streams.build())


def test_an_outage_is_waited_out_and_a_retry_sees_the_item_unchanged():
    down = Shared([True] * 3)

    def double(record):
        record["n"] *= 2
        if record["n"] == 4 and down and down.pop():
            raise ConnectionError
        return record["n"]

    streams, records = begin([[{"n": n}] for n in range(1, 5)])
    found, letters = results(streams, records.map(double), raise_errors=False)
    assert (found, letters) == ([(2,), (4,), (6,), (8,)], [])


@pytest.mark.parametrize("window", [Tumbling(10), Sliding(20, 10), Session(5)])
def test_a_late_item_is_a_dead_letter_and_closed_windows_leave_no_state(window):
    streams, rows = begin([], ["key", "at"], EventTime("at"), ends=False)
    rows.key_by(lambda row: row.key).window(window).count().name("counts")
    with Harness(streams.build()) as harness:
        for at in (1, 2, 100, 3):
            harness.send("source", ["a", at])
        harness.advance_watermark(1000)
        assert {row.value for row in harness.output("counts")} == {1, 2}
        assert ["late" in letter.error for letter in harness.dead_letters] == [True]
        assert harness.state("counts") == {}


@pytest.mark.parametrize(("seed", "before"), [*((seed, add) for seed in range(5)), (5, None)])
def test_sessions_grow_and_join_in_any_order_of_arrival_and_move_in_a_rescale(
    cluster, seed, before
):
    def sessions(rows, tasks, ends=True, merge=add):
        streams, sink = StreamBuilder(tasks), Ledger()
        source = Log(rows, ["user", "at"], ends=ends)
        clicks = streams.new_stream(source, EventTime("at", lag=1000)).name("source")
        by_user = clicks.key_by(lambda click: (click.user, "x")).window(Session(0.3))
        by_user.aggregate(0, lambda count, _: count + 1, merge).name("sessions").to(sink)
        return streams.build(QUICK), sink

    rng = random.Random(seed)
    rows = [[rng.randrange(5), rng.randrange(150) / 10] for _ in range(300)]
    cluster.submit("test", sessions(rows[:200], 2, ends=False, merge=before)[0])
    wait_for(lambda: stats(cluster, "source")["acked"] == 200)
    cluster.kill("test")
    topology, folded = sessions(rows, 3)
    finish(cluster, topology)

    # Without `merge`, a session keeps its items and sorts them.
    topology, kept = sessions(rows, 1, merge=None)
    run(topology)
    assert sorted(folded.output) == sorted(kept.output)
    assert sum(count for *_, count in folded.output) == 300


@pytest.mark.parametrize(("before", "after", "gap"), [(None, add, 6), (add, None, 5)])
def test_sessions_take_over_no_other_gap_and_make_no_items_of_accumulators(
    cluster, before, after, gap
):
    with pytest.raises(TopologyFailed, match="and its state is of a"):
        upgrade_sessions(cluster, before, after, gap)


def test_an_upgrade_that_removes_merge_is_told_so(cluster):
    with pytest.raises(TopologyFailed, match=r"of an aggregate over Session.*needs its merge"):
        upgrade_sessions(cluster, add, None, 5)


@pytest.mark.parametrize("key", [lambda row: row.size, lambda row: ("size", row.size)])
@pytest.mark.parametrize(
    "operation",
    [
        lambda keyed: keyed.count().final(),
        lambda keyed: keyed.reduce(max).final(),
        lambda keyed: keyed.window(Tumbling(10)).count(),
        lambda keyed: keyed.window(Session(10)).count(),
        lambda keyed: keyed.join(keyed, within=(1, 1)),
    ],
)
def test_an_item_whose_key_is_nan_is_a_dead_letter(key, operation):
    streams, rows = begin([[nan, 1], [1.5, 2]], ["size", "at"], EventTime("at"))

    output, letters = results(streams, operation(rows.key_by(key)))

    assert len(output) == 1 and "nan" not in repr(output)
    assert letters and all("nan cannot be a key" in letter.error for letter in letters)


def test_open_sessions_of_items_become_accumulators(cluster):
    assert upgrade_sessions(cluster, None, add, 5) == [(1, 8, 103), (20, 25, 1)]


def upgrade_sessions(cluster, before, after, gap):
    def sessions(times, merge, gap, ends):
        streams, rows = begin([[at] for at in times], ["at"], EventTime("at", lag=99), ends=ends)
        windows = rows.map(lambda _: 1).window(Session(gap))
        windows.aggregate(0, add, merge).name("sessions").to(sink := Ledger())
        return streams.build(QUICK), sink

    times = [1] * 100 + [2, 20]
    cluster.submit("test", sessions(times, before, 5, ends=False)[0])
    wait_for(lambda: stats(cluster, "source")["acked"] == len(times))
    cluster.kill("test")
    topology, sink = sessions([*times, 3, 3], after, gap, ends=True)
    finish(cluster, topology)
    return sorted(tuple(row[-3:]) for row in sink.output)


def test_state_keeps_its_identity_when_steps_and_task_counts_change(cluster):
    def count(rows, tasks, more):
        streams, sink = StreamBuilder(parallelism=tasks), Ledger()
        stream = streams.new_stream(Log(rows))
        more(stream).key_by(str).count().final().to(sink)
        finish(cluster, streams.build())
        return dict(sink.output)

    count(words(100), 1, lambda stream: stream)
    expected = Counter(word for (word,) in words(200))
    assert count(words(200), 3, lambda stream: stream.map(str).filter(bool)) == expected
    with pytest.raises(TopologyFailed, match="state of 'count', and no component has that name"):
        count(words(200), 3, lambda stream: (stream.key_by(len).count(), stream)[1])


def test_a_stream_looks_items_up_in_a_table():
    streams, names = begin([], ends=False)
    counts = names.key_by(str).count()
    asks = streams.new_stream(Feeder()).name("asks")
    asks.state_query(counts, key=str.lower).map(tuple).name("found")
    with Harness(streams.build()) as harness:
        harness.send("source", ["ann"])
        harness.send("asks", ["ANN"])
        harness.send("asks", ["Bob"])
        assert [row.value for row in harness.output("found")] == [("ANN", 1), ("Bob", None)]


def test_a_persistent_word_count_is_queried_by_drpc(cluster):
    streams, spout = StreamBuilder(parallelism=6), Feeder("red fox red", "hen")
    all_words = streams.new_stream(spout).flat_map(str.split)
    counts = all_words.key_by(str).persistent_aggregate(
        0, lambda n, _: n + 1, add, into=(sink := Ledger())
    )
    streams.new_drpc_stream("words").flat_map(str.split).state_query(counts).sum().reply()
    streams.new_drpc_stream("each").flat_map(str.split).map(picky).state_query(counts).reply()
    cluster.submit("test", streams.build(QUICK), {"topology.workers": 2})

    wait_for(lambda: len(spout.acked) == 2)
    assert [cluster.drpc("words", each) for each in ("red", "hen", "")] == [
        "[[2]]",
        "[[1]]",
        "[[0]]",
    ]
    spout.queue += ["red hen", "owl red"]
    wait_for(lambda: len(spout.acked) == 4)
    assert [cluster.drpc("words", each) for each in ("red", "hen owl fox red")] == [
        "[[4]]",
        "[[8]]",
    ]

    assert cluster.drpc("each", "owl cat") == '[["owl",1],["cat",null]]'
    with pytest.raises(DRPCError, match=r"(?s)no good.*In step 'map\(picky\)'"):
        cluster.drpc("each", "owl bad")
    wait_for(lambda: dict(sink.output) == {"red": 4, "fox": 1, "hen": 2, "owl": 1})


def test_the_count_of_a_request_leaves_out_none(cluster):
    streams = StreamBuilder()
    streams.new_drpc_stream("count").flat_map(json.loads).count().reply()
    cluster.submit("test", streams.build())
    assert cluster.drpc("count", '[0, null, "a"]') == "[[2]]"


def test_without_checkpoints_a_stateless_stream_is_acked():
    streams, spout = StreamBuilder(retry=ONCE), Rows([["a"], ["bad"], ["b"]])
    streams.new_stream(spout).map(picky).name("checked")
    result = run(streams.build({"topology.guarantee": "at-least-once"}), raise_errors=False)
    assert (sorted(result["checked"]), len(result.dead_letters)) == ([("a",), ("b",)], 1)


async def later(item):
    return item


@pytest.mark.parametrize(
    ("mistake", "said"),
    [
        (lambda s: s.count().final(), "would never come, as source is endless"),
        (lambda s: s.top(3), "would never come"),
        (lambda s: s.key_by(str).join(s.key_by(str)), "keep every item for ever"),
        (lambda s: s.key_by(str).join(s), "Call key_by on it"),
        (lambda s: s.window(Tumbling(1)).count(), "goes by event time"),
        (lambda s: s.window(60), "takes a Tumbling"),
        (lambda s: s.map(later), "Use map_async"),
        (lambda s: s.branch(bool, later), "Use map_async"),
        (lambda s: StreamBuilder().new_drpc_stream("f").filter(later), "cannot await later"),
        (lambda s: s.key_by(str).join(s.key_by(str), (0, inf)), "must be finite"),
        (lambda s: (t := s.count()).updates().state_query(t), "have come from that table"),
        (lambda s: s.count().print(), r"Table has no print. Take its final\(\)"),
        (lambda s: s.key_by(str).map(str), "KeyedStream has no map. Put it before key_by"),
        (lambda s: s.join(s), "DataStream has no join. Call key_by"),
        (lambda s: s.map("upper"), "takes a function"),
        (lambda s: s.merge(s.count()), r"Take its final\(\) or updates\(\)"),
        (lambda s: s.to(Ledger()).map(str), "no outputs"),
        (lambda s: s.map(str).name("source").count(), "Two components are named 'source'"),
        (lambda s: s.merge(begin([])[1]), "two StreamBuilders"),
    ],
)
def test_mistakes_are_refused_when_built(mistake, said):
    streams, stream = begin([], ends=False)
    with pytest.raises((InvalidTopology, AttributeError), match=said):
        mistake(stream)
        streams.build()


def both_results(stream):
    table = stream.count().name("table")
    table.updates().to(Ledger())
    return table.final()


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda s: s.merge(s), [(0,), (0,), (5,), (5,)]),
        (lambda s: s.branch(bool, lambda _: True)[1], [(0,)]),
        (lambda s: s.repartition(abs), [(0,), (5,)]),
        (lambda s: s.state_query(s.filter(callable).count()), [(0, None), (5, None)]),
        (both_results, [(2,)]),
    ],
)
def test_any_stream_is_found_by_its_name_and_renames_no_state(make, expected):
    streams, numbers = begin([[0], [5]])
    make(numbers).name("found")
    topology = streams.build()
    assert sorted(run(topology)["found"]) == expected
    assert not topology.plan().components["found"].stateful


@pytest.mark.parametrize(
    "deal",
    [
        lambda s, bolt: s.repartition(abs).to(bolt).parallelism(5),
        lambda s, bolt: s.key_by(abs).parallelism(5).to(bolt),
    ],
)
def test_a_key_reaches_one_of_as_many_tasks_as_were_asked_for(deal):
    streams, numbers = begin([[n % 50] for n in range(1000)])
    deal(numbers, bolt := Collect())
    run(streams.build())
    assert (len(set(bolt.seen)), len({task for task, _ in bolt.seen})) == (50, 5)


@pytest.mark.parametrize(
    "between", [lambda s: s.print(), lambda s: s.repartition(), lambda s: s.branch(bool)[0]]
)
def test_top_is_of_each_window_as_long_as_the_items_are_its_results(between):
    streams, rows = begin([["a", 1], ["b", 12]], ["page", "at"], EventTime("at"))
    counts = rows.key_by(lambda row: row.page).window(Tumbling(10)).count()
    found, _ = results(streams, between(counts).top(1))
    assert sorted(found) == [("a", 0, 10, 1), ("b", 10, 20, 1)]


def add_to_mean(mean, number):
    mean[0] += 1
    mean[1] += number


@pytest.mark.parametrize("window", [Tumbling(10), Session(7), CountWindow(3, 3)])
def test_a_bad_item_does_not_take_a_window_that_keeps_its_items_with_it(window):
    streams, rows = begin([[1, 1], [None, 2], [3, 3]], ["n", "at"], EventTime("at"))
    means = rows.map(lambda row: row.n).window(window).aggregate([0, 0], add_to_mean)
    found, [letter] = results(streams, means, raise_errors=False)
    assert [row[-1] for row in found] == [[2, 4]]
    assert "TypeError" in letter.error and "In step 'window-aggregate'" in letter.error


def test_map_arrow_divides_a_batch_only_where_windows_tell_its_times_apart():
    sizes = Shared()

    def backwards(batch):
        sizes.append(len(batch))
        return batch.sort_by([("n", "descending")])

    rows = [[n, n / 100] for n in range(3000)]
    streams, numbers = begin(rows, ["n", "at"], EventTime("at"))
    turned = numbers.map_arrow(backwards, ["n", "at"]).map(lambda row: row.n)
    sums = turned.window(Tumbling(7)).sum().merge(turned.window(Sliding(10, 4)).sum())
    found, _ = results(streams, sums)

    spans = [(at, at + 7) for at in range(0, 30, 7)] + [(at, at + 10) for at in range(-8, 30, 4)]
    expected = [(None, a, b, sum(n for n, at in rows if a <= at < b)) for a, b in spans]
    assert sorted(found) == sorted(expected)
    assert len(sizes) < 300


def test_map_arrow_keeps_a_late_item_late():
    streams, rows = begin([], ["n", "at"], EventTime("at"), ends=False)
    rows.map_arrow(lambda batch: batch).window(Tumbling(10)).count().name("counts")
    with Harness(streams.build()) as harness:
        for at in (5, 4, 6, 10):
            harness.send("source", [1, at])
        assert [row.value for row in harness.output("counts")] == [2]
        assert len(harness.dead_letters) == 1


def test_the_example_of_a_queried_word_count(cluster):
    topology = runpy.run_path(ROOT / "examples/queried_word_count.py")["topology"]
    cluster.submit("test", topology)

    def counts():
        return dict(json.loads(cluster.drpc("counts", "tide gull whale")))

    wait_for(lambda: (counts()["gull"] or 0) >= 2)
    found = counts()
    assert found["tide"] > found["gull"] and found["whale"] is None
    assert json.loads(cluster.drpc("total", "tide gull whale"))[0][0] >= 6


def merge_means(mean, other):
    mean[0] += other[0]
    mean[1] += other[1]


@pytest.mark.parametrize("chained", [False, True])
def test_an_add_that_raises_halfway_leaves_no_trace_in_what_is_folded_early(chained):
    streams, numbers = begin([[1], [None], [3]] * 2)
    mean = aggregations.fold([0, 0], add_to_mean, merge_means)
    table = numbers.aggregates(mean=mean) if chained else numbers.fold(mean)
    found, letters = results(streams, table.final(), raise_errors=False)
    assert (found, len(letters)) == ([({"mean": [4, 8]} if chained else [4, 8],)], 2)


@pytest.mark.parametrize(
    "last", [lambda s: s.reduce(lambda _, new: new), lambda s: s.aggregate(0, lambda _, new: new)]
)
def test_none_can_be_the_result_of_an_aggregate(last):
    streams, items = begin([[1], [None]])
    assert results(streams, last(items).final())[0] == [(None,)]


@pytest.mark.parametrize("n", [1, 7, 500])
def test_top_puts_equals_in_the_order_of_their_repr(n):
    items = [each * 37 % 301 for each in range(400)]
    top = aggregations.top(n, lambda item: item % 10)
    found = top.result(top.over([top.of(item) for item in items]))
    assert found == sorted(items, key=lambda item: (-(item % 10), repr(item)))[:n]


def test_a_key_that_cannot_travel_is_a_dead_letter_unless_no_key_can():
    streams, numbers = begin([[1], [2], [1]])
    counts = numbers.key_by(lambda n: object() if n == 2 else n).count()
    found, letters = results(streams, counts.final(), raise_errors=False)
    assert (found, len(letters)) == ([(1, 2)], 1)

    streams, numbers = begin([[1]])
    with pytest.raises(EmitError):
        results(streams, numbers.key_by(lambda n: object()).count().final())


def test_unnamed_aggregates_that_swap_places_do_not_swap_state(cluster):
    def counting(*keys, names=()):
        streams, lines = begin([["a"], ["bb"]])
        tables = [lines.key_by(key).count() for key in keys]
        for table, name in zip(tables, names, strict=False):
            table.name(name)
        return streams.build()

    def first(line):
        return line[0]

    finish(cluster, counting(first, len))
    finish(cluster, counting(first, lambda line: len(line.strip())))
    with pytest.raises(TopologyFailed, match=r"'count-1of2', which has moved to .* 'count-2of2'"):
        finish(cluster, counting(len, first))
    finish(cluster, counting(len, first, names=["count-2of2", "count-1of2"]))


@pytest.mark.parametrize(
    "keys",
    [
        [partial(add, "a"), partial(add, "b")],
        [methodcaller("upper"), methodcaller("lower")],
        [{"a": 1}.get, {"a": 2}.get],
        [frozenset("ab").__contains__, frozenset("cd").__contains__],
        [re.compile("a").split, re.compile("b").split],
    ],
)
def test_a_swap_is_noticed_by_what_functions_are_bound_to(cluster, keys):
    def counting(keys):
        streams, lines = begin([["a"]])
        for key in keys:
            lines.map(key).key_by(str).count()
        return streams.build()

    finish(cluster, counting(keys))
    with pytest.raises(TopologyFailed, match="has moved"):
        finish(cluster, counting(keys[::-1]))


def test_a_count_of_sessions_sends_no_item_on_but_a_late_one_is_kept_whole():
    streams = StreamBuilder(1)
    visits = streams.new_stream(Rows([], ["user", "at"]), EventTime("at")).name("visits")
    stuck = visits.map(lambda visit: visit if visit.at == 5 else [visit.user, object()])
    stuck.key_by(lambda visit: visit[0]).window(Session(10)).count().name("sessions")
    with Harness(streams.build()) as harness:
        harness.send("visits", ["ann", 100])
        harness.advance_watermark(200)
        harness.send("visits", ["ann", 5])
        assert harness.output("sessions") == [("ann", 100, 110, 1)]
        [letter] = harness.dead_letters
        assert "is late" in letter.error and letter.shown == "('ann', 5)"
