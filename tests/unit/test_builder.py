"""What the builder refuses. S5 restates a case of Apache Storm's own tests."""

import pytest

from pystorm import (
    BatchingBolt,
    Bolt,
    InvalidTopology,
    PystormError,
    Retry,
    Stream,
    TopologyBuilder,
)
from pystorm.connectors.files import FileSink
from pystorm.testing import run
from support import Counting, Pass, Rows, chain


class Misnamed(Bolt):
    def proces(self, tup):
        pass


class Yields(Bolt):
    def process(self, tup):
        yield tup


class YieldsGroups(BatchingBolt):
    def process_batch(self, key, tups):
        yield tups


class Filters(FileSink):
    def process(self, tup):
        pass


class Returns(Bolt):
    outputs = ["word", "count"]

    def process(self, tup):
        return [tup.values.word, 1]


def test_a_bolt_that_emits_may_return_what_it_likes():
    class AlsoEmits(Returns):
        def end_of_input(self):
            self.emit_rows([])

    builder = TopologyBuilder()
    builder.set_spout("words", Rows())
    bolt(builder, AlsoEmits()).shuffle_grouping("words")

    assert "b" in builder.create_topology().declarations


def test_a_batch_hook_may_call_the_process_of_a_subclass():
    class EachRow(Bolt):
        def process_rows(self, rows):
            for row in rows:
                self.process(row)

    class Doubles(EachRow):
        outputs = ["value"]

        def process(self, row):
            self.emit([2 * row.value])

    assert run(chain(Rows([[2]]), Doubles()))["bolt1"] == [(4,)]


def bolt(builder, component=None, **options):
    return builder.set_bolt("b", component or Pass(), **options)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (
            lambda b: bolt(b).shuffle_grouping("wrods"),
            "subscribes to 'wrods'.*Did you mean 'words'",
        ),
        (lambda b: bolt(b).shuffle_grouping("words", "other"), r"stream 'other'.*\['default'\]"),
        (
            lambda b: bolt(b).fields_grouping("words", "wrod"),
            r"'wrod', but 'words' emits only \['word'\]",
        ),
        (lambda b: bolt(b).fields_grouping("words"), "on no field"),
        (lambda b: bolt(b).direct_grouping("words"), "direct=True"),
        (lambda b: bolt(b).shuffle_grouping("words").all_grouping("words"), "subscribes twice"),
        (lambda b: bolt(b).custom_grouping("words", len), "choose_tasks"),
        (lambda b: bolt(b), "No spout's tuples reach bolt 'b'"),
        (lambda b: bolt(b, Pass), r"Pass an instance: Pass\(\)"),
        (lambda b: bolt(b, Rows()), "not a pystorm.Bolt"),
        (lambda b: bolt(b, Misnamed()), "Rename 'proces'"),
        (lambda b: bolt(b, Yields()), "uses yield"),
        (lambda b: bolt(b, YieldsGroups()), "process_batch of 'b' uses yield"),
        (lambda b: bolt(b, Filters("out")), "process of 'b' would never be called.*FileSink"),
        (
            lambda b: bolt(b, config={"topology.guarantee": "exactly-once"}),
            "'topology.guarantee' in component 'b'.*create_topology",
        ),
        (lambda b: bolt(b, Returns()), "returns its values"),
        (lambda b: bolt(b, parallelism=0), "parallelism of 'b'"),
        (lambda b: bolt(b, tasks=70_000).shuffle_grouping("words"), "limit is 65,535"),
        (lambda b: bolt(b, colocate_with="word").shuffle_grouping("words"), "Did you mean 'words'"),
        (lambda b: b.set_spout("words", Rows()), "Two components"),
        (lambda b: b.set_spout("__acker", Rows()), "not allowed"),
        (lambda b: b.set_spout("s", Rows(outputs=["a", "a"])), "repeats a field"),
        (lambda b: b.set_spout("s", Rows(outputs=["a", Stream(["b"])])), "declared twice"),
        (lambda b: b.set_spout("s", Rows(outputs=[Stream("word")])), "list of field names"),
        (lambda b: b.create_topology({"topology.worker": 2}), "Did you mean 'topology.workers'"),
        (
            lambda b: b.create_topology({"topology.workers": "two"}),
            "whole number from 1 up, not 'two'",
        ),
        (lambda b: bolt(b, config={"topology.tick.tuple.freq.sec": 1}), "component 'b'.*freq.secs"),
        (lambda b: Retry(exhausted="drop"), "'dead_letter' or 'halt'"),
    ],
)
def test_s5_mistakes_are_refused_with_their_fix(mistake, message):
    builder = TopologyBuilder()
    builder.set_spout("words", Rows(outputs=["word"]))

    with pytest.raises(InvalidTopology, match=message):
        mistake(builder)
        builder.create_topology()


def test_s5_a_name_with_a_slash_is_refused(cluster):
    with pytest.raises(InvalidTopology, match="cannot name a topology"):
        cluster.submit("demo/one", chain(Rows()))


def test_keys_of_storm_that_mean_nothing_here_get_a_notice(caplog):
    chain(Rows(), config={"topology.executor.receive.buffer.size": 1024, "my.key": 1})

    assert caplog.messages == [
        "These settings have no effect: topology.executor.receive.buffer.size"
    ]


def test_emit_outside_a_topology_says_what_to_do():
    with pytest.raises(PystormError, match=r"pystorm.testing.run"):
        Pass().emit([1])


def test_a_spout_is_finite_if_it_mentions_finish_or_says_so():
    endless = Rows()
    endless.finite = False

    assert [chain(spout).plan().finite for spout in (Rows(), Counting(), endless)] == [
        True,
        False,
        False,
    ]
