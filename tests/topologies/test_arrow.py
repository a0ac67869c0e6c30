"""Arrow batches, beside rows, in both modes."""

from collections import Counter, OrderedDict
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from uuid import UUID

import numpy
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from pystorm import ArrowBolt, Bolt, EmitError, EventTime, Retry, Spout, TopologyBuilder
from pystorm.testing import Harness, run
from support import Collect, Rows, Shared, chain, finish, numbers

MODES = pytest.mark.parametrize("config", [{}, {"topology.guarantee": "exactly-once"}])


class Batches(Spout):
    def __init__(self, *batches):
        self.outputs, self.batches, self.acked = batches[0].schema.names, list(batches), Shared()

    def next_tuple(self):
        if self.batches:
            batch = self.batches.pop(0)
            self.emit_arrow(batch, tup_ids=range(len(batch)))
        else:
            self.finish()

    def ack(self, tup_id):
        self.acked.append(tup_id)


class Invert(ArrowBolt):
    outputs = ["value"]
    retry = Retry(attempts=2, backoff=0)

    def __init__(self):
        self.seen = Shared()

    def process_arrow(self, batch):
        self.seen.append(batch)
        self.emit_arrow({"value": batch["value"]})
        pc.divide(1, batch["value"])


@MODES
def test_rows_and_batches_mix_and_every_row_is_acked(cluster, config):
    spout, sink = numbers(5000), Collect()
    spout.rows = spout.rows[1:]
    finish(cluster, chain(spout, Invert(), Invert(), sink, parallelism=2, config=config), 2)
    assert sorted(sink.values) == list(range(1, 5000))
    assert sorted(spout.acked) == list(range(4999))


@MODES
@pytest.mark.parametrize("depth", [1, 2])
def test_the_bad_row_of_a_batch_alone_is_a_dead_letter(config, depth):
    class Relay(ArrowBolt):
        outputs = ["value"]

        def process_arrow(self, batch):
            self.emit_arrow(batch)

    spout, bolt = Batches(pa.record_batch({"value": pa.array(range(-99, 99), pa.int8())})), Invert()
    bolts = [Relay(), bolt][-depth:]
    result = run(chain(spout, *bolts, config=config), raise_errors=False)

    assert [letter.shown for letter in result.dead_letters] == ["(0,)"]
    assert {row.value for row in result[f"bolt{depth}"]} == set(range(-99, 99)) - {0}
    assert sorted(spout.acked) == list(range(198))
    if config:
        assert len(result[f"bolt{depth}"]) == 197
    if depth == 1:
        assert {batch.schema.types[0] for batch in bolt.seen} == {pa.int8()}


KEYS = {
    "text": ["a", "é", None, ""],
    "whole": [1, -7, 2**40, None],
    "float": [1.0, 0.5, -7.0],
    "bytes": [b"a", b""],
    "date": [date(2020, 1, 1), date(1999, 5, 5)],
    "time": [datetime(2020, 1, 1, tzinfo=UTC), datetime(2021, 1, 1, tzinfo=UTC)],
    "decimal": [Decimal("1.50"), Decimal("2.25")],
    "list": [[1], [2, 3]],
}


@pytest.mark.parametrize("kind", [*KEYS, "dictionary"])
@pytest.mark.parametrize(("tasks", "fields"), [(3, "a"), (20, "a"), (3, "ab")])
def test_a_key_reaches_the_same_task_as_a_row_and_in_a_batch(kind, tasks, fields):
    class Where(Bolt):
        outputs = ["key", "task"]

        def initialize(self, conf, context):
            self.index = context.task_index

        def process(self, tup):
            self.emit([tup.values.a, self.index])

    keys = KEYS.get(kind, KEYS["text"]) * 3
    others = [len(repr(key)) % 3 or None for key in keys]
    column = pa.array(keys).dictionary_encode() if kind == "dictionary" else pa.array(keys)
    builder = TopologyBuilder()
    builder.set_spout("batch", Batches(pa.record_batch({"a": column, "b": others})))
    builder.set_spout("rows", Rows(zip(keys, others, strict=True), "ab"))
    where = builder.set_bolt("where", Where(), 1, tasks=tasks)
    where.fields_grouping("batch", *fields).fields_grouping("rows", *fields)

    seen = run(builder.create_topology())["where"]
    assert len(seen) == 2 * len(keys)
    assert all(
        first.task == other.task for first in seen for other in seen if first.key == other.key
    )


def test_a_batch_waits_to_fill_and_is_no_larger_than_asked():
    bolt = Invert()
    bolt.batch_size, bolt.batch_wait = 3, 10
    with Harness(chain(Rows(), bolt)) as harness:
        for number in range(1, 6):
            harness.send("source", [number])
        harness.advance_time(9.9)
        assert (list(map(len, bolt.seen)), harness.acked("source")) == ([3], [0, 1, 2])
        harness.advance_time(0.1)
        assert list(map(len, bolt.seen)) == [3, 2]


def test_a_schema_fixes_the_types_and_never_rounds():
    bolt = Invert()
    bolt.schema = pa.schema({"value": pa.int32()})
    result = run(chain(Rows([[1], [None], [2.5], [3.0]]), bolt), raise_errors=False)
    assert Counter(result["bolt1"]) == Counter([(1,), (None,), (3,)])
    assert [letter.shown for letter in result.dead_letters] == ["(2.5,)"]


def test_a_buffer_that_is_reused_after_the_emit_changes_nothing():
    class Reuse(ArrowBolt):
        outputs = ["value"]

        def process_arrow(self, batch):
            buffer = numpy.array([1, 2])
            self.emit_arrow({"value": buffer})
            buffer[:] = 0

    assert run(chain(numbers(1), Reuse()))["bolt1"] == [(1,), (2,)]


def test_order_holds_between_rows_columns_and_batches():
    class Mixed(Bolt):
        outputs = ["value"]

        def process(self, tup):
            self.emit([0])
            self.emit_arrow({"value": [1, 2]})
            self.emit([3])
            self.emit_columns([[4, 5]])
            self.emit_rows([[6]])

    class Columns(Bolt):
        outputs = ["value"]

        def process_columns(self, columns):
            self.emit_columns([columns.value])

    result = run(chain(numbers(2), Mixed(), Columns()))
    assert [row.value for row in result["bolt2"]] == [*range(7)] * 2


def test_a_large_batch_is_sent_in_pieces_and_a_wrong_one_is_refused():
    class Wrong(ArrowBolt):
        outputs = ["value"]

        def process_arrow(self, batch):
            self.emit_arrow({"valeu": [1]})

    sink = Collect()
    run(chain(Batches(pa.record_batch({"value": ["x" * 1_000_000] * 30})), sink))
    assert len(sink.values) == 30
    with pytest.raises(EmitError, match=r"columns are \['valeu'\], and the fields are \['value'\]"):
        run(chain(numbers(1), Wrong()))


@pytest.mark.parametrize(
    "column",
    [
        lambda texts: pa.array(texts, pa.string_view()),
        lambda texts: pa.array([[text.encode()] for text in texts], pa.list_(pa.binary_view())),
        lambda texts: pa.array(texts, pa.string_view()).dictionary_encode(),
        lambda texts: pa.StructArray.from_arrays([pa.array(texts).dictionary_encode()], ["a"]),
    ],
)
def test_a_large_batch_whose_rows_share_buffers_is_divided(column):
    batch = pa.record_batch({"value": column([f"{n:02}" * 500_000 for n in range(20)])})
    builder, sink = TopologyBuilder(), Collect()
    builder.set_spout("source", Batches(batch.add_column(1, "key", pa.array(range(20)))))
    builder.set_bolt("sink", sink, 2).fields_grouping("source", "key")

    run(builder.create_topology())

    assert sorted(map(str, sink.values)) == list(map(str, batch["value"].to_pylist()))


@pytest.mark.parametrize("columns", [{"value": [1]}, ["one"], [b"one"]])
def test_text_is_not_taken_for_a_column_of_its_letters(columns):
    class Wrong(Bolt):
        outputs = ["value"]

        def process(self, tup):
            self.emit_columns(columns)

    with pytest.raises(EmitError, match=r"list of values for each of \['value'\]"):
        run(chain(numbers(1), Wrong()))


@pytest.mark.parametrize("keeps", [False, True])
def test_each_row_keeps_its_event_time(keeps):
    class Relay(ArrowBolt):
        outputs = ["value"]
        keeps_timestamps = keeps

        def process_arrow(self, batch):
            self.emit_arrow(batch, timestamps=self.timestamps() if keeps else None)

    class Times(Bolt):
        outputs = ["value", "at"]

        def process(self, tup):
            self.emit([tup.values.value, tup.timestamp])

    builder, batch = TopologyBuilder(), pa.record_batch({"value": [5, 3, 3, 9]})
    builder.set_spout("source", Batches(batch), event_time=EventTime("value"))
    builder.set_bolt("relay", Relay()).shuffle_grouping("source")
    builder.set_bolt("times", Times(), 2).fields_grouping("relay", "value")
    assert sorted(run(builder.create_topology())["times"]) == [(3, 3), (3, 3), (5, 5), (9, 9)]


@pytest.mark.parametrize(
    "values",
    [
        [date(2020, 1, 1), datetime(2020, 1, 1, 12)],
        [datetime(2020, 1, 1, tzinfo=UTC), datetime(2020, 1, 1)],
        [b"a", "a"],
        [0.5, True],
        [datetime(2020, 1, 1), 1.5],
        [timedelta(1), 5],
        [UUID(int=1), b"0123456789abcdef"],
        [OrderedDict(a=b"a"), {"a": "a"}],
        [[date(2020, 1, 1)], [datetime(2020, 1, 1, 12)]],
        [{"a": [b"a"]}, {"a": ["a"]}],
    ],
)
def test_values_that_one_column_would_change_come_in_batches_of_their_own(values):
    class Relay(ArrowBolt):
        outputs = ["value"]

        def process_arrow(self, batch):
            self.emit_arrow(batch)

    result = run(chain(Rows([[value] for value in values]), Relay()), raise_errors=False)

    assert [(type(row.value), row.value) for row in result["bolt1"]] == [
        (dict if isinstance(value, dict) else type(value), value) for value in values
    ]


def test_a_task_that_gets_next_to_no_keys_does_not_keep_batches_small():
    class Skewed(Spout):
        outputs = ["key"]
        demands = Shared()

        def next_tuple(self):
            self.demands.append(self.demand())
            rare = list(range(9)) if len(self.demands) == 1 else []
            self.emit_arrow({"key": rare + [0] * self.demand()})
            if max(self.demands) > 1000 or len(self.demands) > 2000:
                self.finish()

    class Drop(ArrowBolt):
        batch_wait = 0

        def process_arrow(self, batch):
            pass

    builder, spout = TopologyBuilder(), Skewed()
    builder.set_spout("source", spout)
    builder.set_bolt("drop", Drop(), 2).fields_grouping("source", "key")
    run(builder.create_topology({"topology.guarantee": "exactly-once"}))

    assert max(spout.demands) > 1000


@MODES
@pytest.mark.parametrize("value", [2**70, [b"a", "b"], time(1, tzinfo=UTC)])
def test_a_value_with_no_arrow_type_is_a_dead_letter(config, value):
    result = run(chain(Rows([[1], [value], [2]]), Invert(), config=config), raise_errors=False)

    assert [letter.shown for letter in result.dead_letters] == [f"({value!r},)"]
    assert set(result["bolt1"]) == {(1,), (2,)}


class CollectRows(Bolt):
    def __init__(self):
        self.values = Shared()

    def process_rows(self, rows):
        self.values += [row[0] for row in rows]


class CollectLater(Collect):
    async def process(self, tup):
        super().process(tup)


class CollectNonZero(ArrowBolt):
    retry = Retry(attempts=2, backoff=0)

    def __init__(self):
        self.values = Shared()

    def process_arrow(self, batch):
        pc.divide(1, batch["value"])
        self.values += batch["value"].to_pylist()


@MODES
@pytest.mark.parametrize("kind", [Collect, CollectRows, CollectLater, CollectNonZero])
def test_a_value_with_no_python_form_is_a_dead_letter(cluster, config, kind):
    days = pa.array([1, 3_000_000, 2], pa.date32())
    builder, bolt = TopologyBuilder(), kind()
    builder.set_spout("source", Batches(pa.record_batch({"value": [1, 0, 2], "day": days})))
    builder.set_bolt("bolt", bolt, 2).fields_grouping("source", "day")

    outcome = finish(cluster, builder.create_topology(config))

    assert (set(bolt.values), outcome["dead_letters"]["count"]) == ({1, 2}, 1)
