"""Real worker processes, really killed."""

import os
import signal

import psutil
import pytest

from pystorm import Bolt, TopologyBuilder, TopologyFailed
from pystorm.connectors.files import FileSink
from support import Append, Counting, Pass, chain, finish, lines_of, numbers, stats, wait_for

NEVER = {"topology.message.timeout.secs": 3600}


def kill_worker_of(cluster, component):
    workers = cluster.describe("test")["workers"]
    pid = next(
        w["pid"] for w in workers if any(e["component"] == component for e in w["executors"])
    )
    os.kill(pid, signal.SIGKILL)


@pytest.mark.parametrize("victim", ["source", "bolt1", "bolt2"])
def test_a_killed_worker_loses_no_tuple_and_no_timeout_is_waited_for(processes, tmp_path, victim):
    out = tmp_path / "out"
    topology = chain(numbers(3000), Pass(), Append(out, secs=0.0003), config=NEVER)
    processes.submit("test", topology, {"topology.workers": 3})
    wait_for(lambda: len(lines_of(out)) > 300)

    kill_worker_of(processes, victim)

    outcome = processes.wait("test", 60)
    assert set(map(int, lines_of(out))) == set(range(3000))
    assert [death["cause"] for death in outcome["deaths"]] == ["killed by SIGKILL"]


def test_what_a_killed_file_sink_had_acked_is_published(processes, tmp_path):
    builder = TopologyBuilder()
    builder.set_spout("source", Counting())
    builder.set_bolt("sink", FileSink(tmp_path, "text")).shuffle_grouping("source")
    processes.submit("test", builder.create_topology(NEVER), {"topology.workers": 2})
    wait_for(lambda: stats(processes, "source")["acked"] > 1000)

    kill_worker_of(processes, "sink")
    wait_for(lambda: processes.describe("test")["deaths"])
    processes.kill("test")

    written = {int(line) for path in tmp_path.glob("part-*") for line in lines_of(path)}
    assert written == set(range(processes.wait("test")["components"]["source"]["emitted"]))


class Totals(Append):
    def end_of_input(self):
        os.write(self.file, b"totals\n")


@pytest.mark.parametrize(
    ("tracked", "victim", "reason"),
    [(True, "bolt2", "a crash took its memory"), (False, "bolt1", "lost untracked tuples")],
)
def test_a_crash_never_ends_in_partial_totals(processes, tmp_path, tracked, victim, reason):
    out = tmp_path / "out"
    topology = chain(numbers(50_000, tracked=tracked), Pass(), Totals(out, secs=0.001))
    processes.submit("test", topology, {"topology.workers": 3})
    wait_for(lambda: lines_of(out))

    kill_worker_of(processes, victim)

    with pytest.raises(TopologyFailed, match=reason):
        processes.wait("test", 60)
    assert "totals" not in lines_of(out)


class Exit(Bolt):
    def process(self, tup):
        os._exit(3)


def test_a_tuple_that_keeps_killing_its_worker_ends_a_finite_run(processes):
    with pytest.raises(TopologyFailed, match="died 8 times in a row: exit status 3"):
        finish(processes, chain(numbers(1), Exit()))


class Large(Counting):
    def next_tuple(self):
        self.count += 1
        self.emit([os.urandom(20_000)], tup_id=self.count if self.tracked else None)


class Slow(Bolt):
    def process(self, tup):
        sum(range(20_000))


@pytest.mark.parametrize("tracked", [True, False])
def test_memory_levels_off_behind_a_slow_bolt(processes, tracked):
    processes.submit("test", chain(Large(tracked), Pass(), Slow()), {"topology.workers": 2})
    workers = [psutil.Process(w["pid"]) for w in processes.describe("test")["workers"]]

    # 200 MB pass through the slow bolt, and the spout could make many times that meanwhile.
    wait_for(lambda: stats(processes, "bolt2")["executed"] > 10_000, timeout=60)

    assert sum(worker.memory_info().rss for worker in workers) < 200 << 20
