"""Groupings and streams. S1 to S4 restate cases of Apache Storm's own tests."""

import json
from collections import Counter

import pytest

from pystorm import Bolt, CustomGrouping, EmitError, Stream, TopologyBuilder
from pystorm.connectors.files import FileSink
from pystorm.testing import run
from support import Collect, Pass, Rows, chain, finish, numbers


class RunningCount(Bolt):
    outputs = ["word", "count"]

    def initialize(self, conf, context):
        self.counts = Counter()

    def process(self, tup):
        self.counts[tup.values[0]] += 1
        self.emit([tup.values[0], self.counts[tup.values[0]]])


class Tally(Bolt):
    outputs = ["seen"]
    seen = 0

    def process(self, tup):
        self.seen += 1
        self.emit([self.seen])


class TaskIndex(Bolt):
    outputs = ["index", "value"]

    def initialize(self, conf, context):
        self.index = context.task_index

    def process(self, tup):
        self.emit([self.index, tup.values[0]])


def routed(rows, subscribe, tasks, config=None, outputs=("value",)):
    builder = TopologyBuilder()
    builder.set_spout("source", Rows(rows, outputs))
    subscribe(builder.set_bolt("bolt", TaskIndex(), tasks))
    return run(builder.create_topology(config))["bolt"]


@pytest.mark.parametrize("workers", [1, 2])
def test_s1_word_count(workers):
    builder = TopologyBuilder()
    builder.set_spout("words", Rows([["ash"], ["elm"], ["oak"], ["ash"]], ["word"]), 3)
    builder.set_bolt("count", RunningCount(), 4).fields_grouping("words", "word")
    builder.set_bolt("tally", Tally(), 2).global_grouping("words")

    result = run(builder.create_topology({"topology.workers": workers}))

    assert sorted(result["count"]) == [("ash", 1), ("ash", 2), ("elm", 1), ("oak", 1)]
    assert result["tally"] == [(1,), (2,), (3,), (4,)]


def test_s2_all_grouping_reaches_tasks_not_executors():
    builder = TopologyBuilder()
    builder.set_spout("source", Rows([["x"]]))
    builder.set_bolt("bolt", TaskIndex(), parallelism=3, tasks=6).all_grouping("source")

    assert sorted(row.index for row in run(builder.create_topology())["bolt"]) == list(range(6))


def test_s3_bytes_from_different_processes_meet(processes, tmp_path):
    builder = TopologyBuilder()
    builder.set_spout("source", Rows([[bytes([97 + n // 24])] for n in range(48)]), 4)
    builder.set_bolt("count", RunningCount(), 6).fields_grouping("source", "value")
    builder.set_bolt("sink", FileSink(tmp_path, "text")).shuffle_grouping("count")

    finish(processes, builder.create_topology(), workers=2)

    lines = [line for file in tmp_path.iterdir() for line in file.read_text().splitlines()]
    assert sorted(lines) == sorted(f"{key}\t{n}" for key in "ab" for n in range(1, 25))


def test_s4_shuffle_without_load_awareness_is_exactly_even():
    config = {"topology.disable.loadaware.messaging": True}
    rows = routed([[n] for n in range(30_000)], lambda b: b.shuffle_grouping("source"), 6, config)

    assert Counter(row.index for row in rows) == dict.fromkeys(range(6), 5000)


def test_s4_partial_key_alternates_between_two_tasks():
    rows = [["key", n] for n in range(3)]

    class Second(TaskIndex):
        def process(self, tup):
            self.emit([self.index, tup.values.n])

    builder = TopologyBuilder()
    builder.set_spout("source", Rows(rows, ["key", "n"]))
    builder.set_bolt("bolt", Second(), 6).partial_key_grouping("source")

    x, y, again = (
        row.index for row in sorted(run(builder.create_topology())["bolt"], key=lambda r: r[1])
    )
    assert x == again != y


def test_s4_custom_grouping():
    class FirstThree(CustomGrouping):
        def choose_tasks(self, task_id, values):
            assert values.value in "ab"
            return self.targets[:3]

    rows = routed([["a"], ["b"]], lambda b: b.custom_grouping("source", FirstThree()), 6)

    assert sorted(rows) == [(index, value) for index in range(3) for value in "ab"]


def test_a_custom_grouping_may_not_invent_tasks():
    class Wrong(CustomGrouping):
        def choose_tasks(self, task_id, values):
            return [99]

    with pytest.raises(EmitError, match=r"Wrong.choose_tasks returned \[99\]"):
        routed([["a"]], lambda b: b.custom_grouping("source", Wrong()), 2)


@pytest.mark.parametrize(
    "grouping", ["shuffle_grouping", "none_grouping", "local_or_shuffle_grouping"]
)
def test_spreading_groupings_deliver_once_and_use_every_task(grouping):
    rows = routed([[n] for n in range(3000)], lambda b: getattr(b, grouping)("source"), 3)

    assert sorted(row.value for row in rows) == list(range(3000))
    assert min(Counter(row.index for row in rows)[index] for index in range(3)) > 500


def test_local_or_shuffle_stays_in_the_senders_worker(cluster):
    sink = Collect()
    builder = TopologyBuilder()
    builder.set_spout("source", numbers(100))
    builder.set_bolt("sink", sink, 2).local_or_shuffle_grouping("source")

    finish(cluster, builder.create_topology(), workers=2)

    assert len(sink.seen) == 100
    assert {index for index, _ in sink.seen} == {1}


def test_equal_keys_of_different_types_meet():
    keys = [1, 1.0, True, (1, "a"), (1.0, "a")]
    rows = routed([[key] for key in keys], lambda b: b.fields_grouping("source", "value"), 17)

    assert len({row.index for row in rows if row.value == 1}) == 1
    assert len({row.index for row in rows if row.value == (1, "a")}) == 1


def test_several_grouping_fields_form_one_key():
    rows = [[n % 5, n % 3] for n in range(150)]

    class Both(TaskIndex):
        def process(self, tup):
            self.emit([self.index, tuple(tup.values)])

    builder = TopologyBuilder()
    builder.set_spout("source", Rows(rows, ["a", "b"]))
    builder.set_bolt("bolt", Both(), 4).fields_grouping("source", ["a", "b"])
    result = run(builder.create_topology())["bolt"]

    assert len(set(result)) == 15
    assert len({row.index for row in result}) > 1


@pytest.mark.parametrize("tasks", [2, 3, 8, 9])
def test_a_key_reaches_one_task_in_order_whichever_way_it_is_emitted(cluster, tasks):
    """Lanes, the flat list and the general emit must agree on a key's task and keep its order."""

    class Spell(Bolt):
        outputs = ["key", "n", "extra"]

        def process(self, tup):
            n = tup.values.value
            for key in "abcdefgh":
                self.emit([key, n, [n] if n == 1500 else None])

    class Check(Collect):
        def process(self, tup):
            self.seen.append((self.index, tup.values.key, tup.values.n))

    sink = Check()
    builder = TopologyBuilder()
    builder.set_spout("source", numbers(3000))
    builder.set_bolt("spell", Spell()).shuffle_grouping("source")
    builder.set_bolt("check", sink, tasks).fields_grouping("spell", "key")

    finish(cluster, builder.create_topology(), workers=2)

    for key in "abcdefgh":
        own = [(index, n) for index, seen, n in sink.seen if seen == key]
        assert own == [(own[0][0], n) for n in range(3000)]


def test_direct_streams_and_task_ids():
    class Deal(Bolt):
        outputs = [Stream(["value"], "dealt", direct=True), Stream(["ids"], "told")]

        def initialize(self, conf, context):
            self.targets = context.task_ids("bolt")

        def process(self, tup):
            task = self.targets[tup.values.value % 3]
            ids = self.emit(tup.values, "dealt", direct_task=task, need_task_ids=True)
            self.emit([ids == [task]], "told")

    builder = TopologyBuilder()
    builder.set_spout("source", numbers(9))
    builder.set_bolt("deal", Deal()).shuffle_grouping("source")
    builder.set_bolt("bolt", TaskIndex(), 3).direct_grouping("deal", stream="dealt")
    result = run(builder.create_topology())

    assert sorted(result["bolt"]) == sorted((n % 3, n) for n in range(9))
    assert result["deal", "told"] == [(True,)] * 9


def test_task_ids_of_a_shuffle_are_where_the_tuple_goes():
    class Ask(Bolt):
        outputs = [Stream(["value"]), Stream(["index", "value"], "told")]

        def initialize(self, conf, context):
            self.targets = context.task_ids("bolt")

        def process(self, tup):
            (task,) = self.emit(tup.values, need_task_ids=True)
            self.emit([self.targets.index(task), tup.values.value], "told")

    builder = TopologyBuilder()
    builder.set_spout("source", numbers(50))
    builder.set_bolt("ask", Ask()).shuffle_grouping("source")
    builder.set_bolt("bolt", TaskIndex(), 3).shuffle_grouping("ask")
    result = run(builder.create_topology())

    assert sorted(result["bolt"]) == sorted(result["ask", "told"])


def test_two_streams_to_one_task_keep_their_order(cluster):
    class Alternate(Bolt):
        outputs = [Stream(["value"]), Stream(["value", "note"], "odd")]

        def process(self, tup):
            value = tup.values.value
            self.emit([value, "!"], "odd") if value % 2 else self.emit([value])

    sink = Collect()
    builder = TopologyBuilder()
    builder.set_spout("source", numbers(5000))
    builder.set_bolt("fork", Alternate()).shuffle_grouping("source")
    builder.set_bolt("sink", sink).global_grouping("fork").global_grouping("fork", "odd")

    finish(cluster, builder.create_topology(), workers=2)

    assert sink.values == list(range(5000))


def test_a_tuple_knows_where_it_came_from():
    class Look(Bolt):
        outputs = ["facts"]

        def initialize(self, conf, context):
            self.context = context

        def process(self, tup):
            assert isinstance(tup.values, tuple)
            assert tup.task in self.context.task_ids("source")
            assert abs(tup.timestamp - self.now()) < 60
            assert self.context["source->stream->fields"] == {
                "source": {"default": ["user-id", "count"]}
            }
            self.emit(
                [(tup.component, tup.stream, tup.values._asdict(), tup.values.count, str(tup.id))]
            )

    first, second = run(chain(Rows([[1, 2], [1, 2]], ["user-id", "count"]), Look()))["bolt1"]

    assert first.facts[:4] == ("source", "default", {"user-id": 1, "count": 2}, 2)
    assert first.facts[4] != second.facts[4]


def test_values_are_captured_by_emit_and_not_shared_by_receivers():
    class Reuse(Bolt):
        outputs = ["value"]

        def process(self, tup):
            row = [[]]
            for n in range(3):
                row[0].append(n)
                self.emit(row)

    class Spoil(Bolt):
        outputs = ["text"]

        def process(self, tup):
            self.emit([json.dumps(tup.values.value)])
            tup.values.value.clear()

    builder = TopologyBuilder()
    builder.set_spout("source", numbers(1))
    builder.set_bolt("reuse", Reuse()).shuffle_grouping("source")
    builder.set_bolt("spoil", Spoil(), tasks=2).all_grouping("reuse")

    texts = sorted(row.text for row in run(builder.create_topology())["spoil"])
    assert texts == sorted(["[0]", "[0, 1]", "[0, 1, 2]"] * 2)


def test_a_stream_may_have_no_fields():
    assert run(chain(Rows([[], []], [Stream([])]), Tally()))["bolt1"] == [(1,), (2,)]


@pytest.mark.parametrize(
    ("emit", "message"),
    [
        (lambda bolt: bolt.emit([1, 2]), r"'bolt1' emitted 2 values.*\['value'\]"),
        (lambda bolt: bolt.emit("a"), r"'bolt1' emitted a str.*emit\(\[value\]\)"),
        (lambda bolt: bolt.emit({"value": 1}), "'bolt1' emitted a dict"),
        (lambda bolt: bolt.emit([1], stream="defualt"), "Did you mean 'default'"),
        (
            lambda bolt: bolt.emit([[object()]]),
            "'bolt1' cannot emit field 'value'.*register_serializer",
        ),
        (lambda bolt: bolt.emit(["é" * (9 << 20)]), "field 'value'.*limit is 16 MiB"),
        (lambda bolt: bolt.emit([1], direct_task=1), "not direct"),
        (lambda bolt: bolt.emit([1], anchors=[7]), "where an input tuple"),
        (lambda bolt: bolt.emit_rows([[1], [1, 2]]), "emitted 2 values"),
    ],
)
def test_a_wrong_emit_names_component_field_and_fix(emit, message):
    class Wrong(Pass):
        def process(self, tup):
            emit(self)

    with pytest.raises(EmitError, match=message):
        run(chain(numbers(1), Wrong()))


def test_a_tuple_just_under_the_limit_travels(cluster):
    sink, text = Collect(), "x" * (16 << 20)

    finish(cluster, chain(Rows([[text]] * 3), Pass(), sink), workers=2)

    assert sink.values == [text] * 3
