"""Open windows through stops, rescales, upgrades and the deaths of workers."""

import os
import signal

import pytest

from pystorm import EventTime, Retry, StatefulBolt, TopologyBuilder, TopologyFailed, WindowedBolt
from pystorm.connectors.files import FileSink
from pystorm.testing import run
from pystorm.windows import CountWindow, Session, Sliding, Tumbling
from stateful import QUICK, Ledger, Log
from support import Shared, finish, lines_of, stats, wait_for

ROWS = [[[n % 5], n % 3, n // 4] for n in range(1200)]


class Sums(WindowedBolt):
    """Also numbers each key's windows, in state of its own."""

    outputs = ["key", "start", "number", "sum", "new", "expired"]

    def __init__(self, window):
        self.window = window

    def process_window(self, window):
        key = window.key if len(window.key) == 2 else (window.key, "number")
        self.state[key] = number = self.state.get(key, 0) + 1
        total = sum(tup.values.at for tup in window.tuples)
        self.emit([window.key, window.start, number, total, len(window.new), len(window.expired)])

    def end_of_input(self):
        self.emit_rows([key, None, number, 0, 0, 0] for key, number in self.state.items())


def build(bolt, sink, rows, tasks=2, on="a", ends=True, fields=("a", "b", "at"), spout=Log):
    builder = TopologyBuilder()
    builder.set_spout("source", spout(rows, fields, 1, ends), event_time=EventTime("at", lag=20))
    builder.set_bolt("bolt", bolt, tasks).fields_grouping("source", *on)
    builder.set_bolt("sink", sink).shuffle_grouping("bolt")
    return builder.create_topology(QUICK)


def read_and_stop(cluster, topology, count, config=None):
    cluster.submit("test", topology, config)
    wait_for(lambda: stats(cluster, "source")["acked"] == count)
    cluster.kill("test")


@pytest.mark.parametrize(("on", "memory_mb"), [("a", 256), ("ab", 0.01)])
@pytest.mark.parametrize("window", [Sliding(60, 7), Session(3), CountWindow(50, 7)], ids=repr)
def test_open_windows_move_in_a_rescale(cluster, window, on, memory_mb):
    sink, config = Ledger(), {"topology.state.memory.mb": memory_mb}
    for stop, tasks in [(400, 1), (800, 5)]:
        topology = build(Sums(window), sink, ROWS[:stop], tasks, on, ends=False)
        read_and_stop(cluster, topology, 400, config)
    finish(cluster, build(Sums(window), sink, ROWS, 2, on))

    undisturbed = run(build(Sums(window), Ledger(), ROWS, 1, on))["bolt"]
    assert sorted(sink.output, key=str) == sorted(map(tuple, undisturbed), key=str)


@pytest.mark.parametrize(("tasks", "by_rows"), [(1, True), (3, False)])
def test_a_rescale_makes_no_held_tuple_late_and_opens_no_closed_window(cluster, tasks, by_rows):
    """Of two tasks, one has closed the first window, and the other holds a tuple of it."""

    class Counts(StatefulBolt):
        outputs = ["key", "count"]

        def count(self, key, at):
            if at < self.watermark:
                late.append(key)
            elif at < 10:
                self.state[key] = self.state.get(key, 0) + 1
                self.set_timer(key, 10, event_time=True)

        def on_timer(self, key, at):
            self.stamp(at - 1)
            self.emit([key, self.state.pop(key)])

    class Holding(Counts):
        auto_ack = False

        def process(self, tup):
            if tup.values.a != "held" or released:
                self.count(*tup.values)
                self.ack(tup)

    class ByRows(Counts):
        def process_rows(self, rows):
            for row in rows:
                self.count(*row)

    class OnTime(Ledger):
        def process(self, tup):
            assert tup.timestamp >= self.watermark
            super().process(tup)

    def stage(rows, tasks, ends=False):
        bolt = ByRows() if by_rows and ends else Holding()
        return build(bolt, sink, rows, tasks, ends=ends, fields=("a", "at"))

    released, late, sink = False, [], OnTime()
    keys = list("abcdefgh")
    rows = [["held", 1], *([key, 2] for key in keys), ["far", 100]]
    cluster.submit("test", stage(rows, 2))
    wait_for(lambda: sink.output)
    cluster.kill("test")
    closed = sink.output[0][0]
    for more in (1, 2):  # The second start is no rescale.
        rows = [*rows, [closed, 3]]
        read_and_stop(cluster, stage(rows, tasks), 1)
        assert late == [closed] * more
    released = True
    finish(cluster, stage([*rows, [closed, 3]], tasks, ends=True))

    assert late == [closed] * 3
    assert sorted(sink.output) == [(key, 1) for key in [*keys, "held"]]


class Shown(Sums):
    outputs = ["start", "tuples"]

    def process_window(self, window):
        self.emit([window.start, [tup.values._asdict() for tup in window.tuples]])


def test_after_an_end_new_tuples_form_new_results(cluster):
    sink, rows = Ledger(), [[1, 0, 100], [1, 1, 101], [1, 2, 50]]
    for stop in (1, 3, 3):
        finish(cluster, build(Shown(Sliding(20, 10)), sink, rows[:stop]))

    found = [(start, [each["b"] for each in tuples]) for start, tuples in sink.output]
    assert found == [(90, [0]), (100, [0]), (90, [1]), (100, [1])]


def test_stored_tuples_keep_their_fields_through_an_upgrade(cluster):
    sink, bolt = Ledger(), Shown(Tumbling(10))
    read_and_stop(cluster, build(bolt, sink, [[1, 2, 3]], ends=False), 1)
    finish(cluster, build(bolt, sink, [None, [4, 1]], tasks=3, fields=("at", "a")))

    assert sink.output == [(0, [{"a": 1, "b": 2, "at": 3}, {"at": 4, "a": 1}])]


def test_the_window_can_change_only_while_none_is_open(cluster):
    sink, rows = Ledger(), [[1, 2, 3], [1, 2, 15]]
    read_and_stop(cluster, build(Shown(Tumbling(10)), sink, rows[:1], ends=False), 1)
    with pytest.raises(TopologyFailed, match=r"is Tumbling\(5\), .* windows of Tumbling\(10\)"):
        finish(cluster, build(Shown(Tumbling(5)), sink, rows))

    finish(cluster, build(Shown(Tumbling(10.0)), sink, rows[:1]))
    finish(cluster, build(Shown(Tumbling(5)), sink, rows))
    assert [start for start, _ in sink.output] == [0, 15]


def test_output_is_exact_when_a_worker_is_killed(processes, tmp_path):
    gate = tmp_path / "gate"

    class Gated(Log):
        def next_tuple(self):
            if self.next[0] < 600 or gate.exists():
                super().next_tuple()

    def written(name):
        return sorted(line for path in tmp_path.glob(f"{name}/[!._]*") for line in lines_of(path))

    window = Sliding(60, 7)
    topology = build(Sums(window), FileSink(tmp_path / "out"), ROWS, spout=Gated)
    processes.submit("test", topology, {"topology.workers": 2})
    wait_for(lambda: stats(processes, "source")["acked"] == 600)
    os.kill(processes.describe("test")["workers"][0]["pid"], signal.SIGKILL)
    gate.touch()
    processes.wait("test", 60)

    run(build(Sums(window), FileSink(tmp_path / "plain"), ROWS))
    assert written("out") == written("plain") != []


def test_a_last_window_that_raises_is_not_taken_for_a_mistake_in_the_code(cluster):
    gate = Shared()

    class Gated(Log):
        def next_tuple(self):
            if self.next[0] < 2 or gate:
                super().next_tuple()

    class Picky(Shown):
        retry = Retry(attempts=1)

        def process_window(self, window):
            assert window.start == 0
            super().process_window(window)

    sink, rows = Ledger(), [[1, 0, 0], [1, 0, 100], [1, 0, 101]]
    cluster.submit("test", build(Picky(Tumbling(10)), sink, rows, spout=Gated))
    wait_for(lambda: sink.output)
    gate.append(True)

    # The failure rolls back to a checkpoint after the only window that succeeded.
    assert cluster.wait("test", 30)["components"]["bolt"]["dead_letters"] == 1
