"""Programs may pass the interface's arguments by name, so those names are fixed too."""

from datetime import timedelta

import pytest

from pystorm import Bolt, CustomGrouping, EventTime, Reject, Stream, TopologyBuilder
from pystorm.connectors.files import FileSink, FileSpout
from pystorm.streams import StreamBuilder
from pystorm.testing import Harness, run
from pystorm.windows import CountWindow, Session, Sliding, Tumbling
from support import Pass, Rows, chain, lines_of, numbers


def test_files_are_copied(tmp_path):
    (tmp_path / "in.txt").write_text("a\nb\n")
    spout = FileSpout(path_or_glob=tmp_path / "*.txt", follow=False, format="text")

    run(topology=chain(spout, FileSink(url=str(tmp_path / "out"), format="text")))

    assert [lines_of(part) for part in tmp_path.glob("out/part-*")] == [["a", "b"]]


def test_tasks_of_a_worker_share_one_object_for_each_name():
    class Sharing(Pass):
        def initialize(self, conf, context):
            self.objects = [context.shared(name=name, factory=object) for name in "aab"]

        def process(self, tup):
            self.emit(values=[[id(each) for each in self.objects]])

    config = {"topology.disable.loadaware.messaging": True}
    rows = run(chain(numbers(2), Sharing(), parallelism=2, config=config))["bolt1"]

    (a, again, b), other = (row.value for row in rows)
    assert a == again != b and other == [a, again, b]


def test_a_rejected_tuple_has_its_reason():
    class Picky(Bolt):
        def process(self, tup):
            raise Reject(reason="too small")

    (letter,) = run(chain(numbers(1), Picky())).dead_letters

    assert letter.error == "too small"


class First(CustomGrouping):
    def prepare(self, targets):
        self.targets = targets

    def choose_tasks(self, task_id, values):
        return self.targets[:1]


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        *(
            (kind, [])
            for kind in ("shuffle", "all", "global", "none", "local_or_shuffle", "direct")
        ),
        ("fields", ["value"]),
        ("partial_key", ["value"]),
        ("custom", [First()]),
    ],
)
def test_every_grouping_takes_a_stream(kind, arguments):
    class Fork(Bolt):
        outputs = [
            Stream(["value"]),
            Stream(fields=["value"], name="side", direct=kind == "direct"),
        ]

        def initialize(self, conf, context):
            self.task = context.task_ids(component="last")[0] if kind == "direct" else None

        def process(self, tup):
            self.emit(["main"])
            self.emit(["side"], stream="side", direct_task=self.task)

    builder = TopologyBuilder()
    builder.set_spout(id="source", spout=numbers(1))
    builder.set_bolt(id="fork", bolt=Fork()).shuffle_grouping(src="source")
    getattr(builder.set_bolt("last", Pass()), f"{kind}_grouping")("fork", *arguments, stream="side")

    assert run(builder.create_topology())["last"] == [("side",)]


@pytest.mark.parametrize(
    ("window", "sums"),
    [
        (Tumbling(size=timedelta(seconds=10)), [3, 14]),
        (Sliding(size=20, slide=timedelta(seconds=10)), [3, 17, 14]),
        (Session(gap=timedelta(seconds=5)), [3, 14]),
        (CountWindow(size=2, slide=1), [1, 3, 16]),
    ],
)
def test_windows_are_aggregated(window, sums):
    streams = StreamBuilder(parallelism=1)
    times = streams.new_stream(Rows([[1], [2], [14]]), EventTime(extract="value", lag=0, idle=60))
    totals = times.window(w=window).aggregate(initial=0, add=int.__add__, merge=int.__add__)
    totals.name(id="sums")

    assert [result.value for result in run(streams.build())["sums"]] == sums


def test_a_tick_may_be_async():
    class Ticking(Pass):
        config = {"topology.tick.tuple.freq.secs": 10}

        async def process_tick(self, tup):
            self.emit([self.now()])

    with Harness(topology=chain(Rows(), Ticking()), start_time=100) as harness:
        harness.advance_time(secs=25)

        assert harness.output(component="bolt1", stream="default") == [(110,), (120,)]
