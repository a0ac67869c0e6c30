"""Requests to a StatefulBolt that another spout feeds."""

import json
import os
import signal

import pytest

from pystorm import Bolt, DRPCSpout, ReturnResults, Spout, StatefulBolt, Stream, TopologyBuilder
from serving import Exclaim, attempt, exclamation, refusal
from support import Shared, stats, wait_for

WORDS = ["hail", "gale", "squall"]


class Words(Spout):
    """Goes round the words 100 times for each file in a folder."""

    outputs = ["word"]

    def __init__(self, rounds):
        self.rounds, self.position = rounds, 0

    def next_tuple(self):
        if self.position < len(os.listdir(self.rounds)) * 100 * len(WORDS):
            self.emit([WORDS[self.position % len(WORDS)]])
            self.position += 1

    def snapshot(self):
        return {"words": self.position}

    def restore(self, positions):
        self.position = positions["words"]


class Count(StatefulBolt, Exclaim):
    def process(self, tup):
        key = tup.values[0]
        if tup.component == "words":
            self.state[key] = self.state.get(key, 0) + 1
        elif key in WORDS:
            self.emit([self.state.get(key, 0), tup.values[1], None])
        else:
            self.state.get(key)
            Exclaim.process(self, tup)


@pytest.fixture
def rounds(tmp_path):
    (tmp_path / "rounds").mkdir()
    (tmp_path / "rounds/0").touch()
    return tmp_path / "rounds"


def counting(rounds, kind=Count):
    builder = TopologyBuilder()
    builder.set_spout("words", Words(rounds))
    builder.set_spout("requests", DRPCSpout("count"))
    count = builder.set_bolt("count", kind(), 2)
    count.fields_grouping("words", "word").fields_grouping("requests", "args")
    builder.set_bolt("return", ReturnResults()).shuffle_grouping("count")
    return builder.create_topology({"topology.state.checkpoint.interval.ms": 50})


def await_counts(cluster, expected):
    def reached():
        counts = [int(attempt(cluster, "count", word) or 0) for word in WORDS]
        assert max(counts) <= expected
        return min(counts) == expected

    wait_for(reached, 60)


def test_queries_neither_wait_for_a_checkpoint_nor_weaken_the_guarantee(cluster, rounds):
    cluster.submit("test", counting(rounds), {"topology.state.checkpoint.interval.ms": 600_000})
    await_counts(cluster, 100)
    assert cluster.describe("test")["guarantee"] == "exactly-once"
    wait_for(lambda: stats(cluster, "requests")["emitted"])
    assert stats(cluster, "requests")["pending"] == 0


@pytest.mark.parametrize("order", ["raise", "reject", "fail"])
def test_a_bad_query_fails_alone(cluster, rounds, pool, tmp_path, order):
    cluster.submit("test", counting(rounds))
    await_counts(cluster, 100)
    bystander = pool.submit(attempt, cluster, "count", f"ignore {tmp_path}/seen")
    wait_for((tmp_path / "seen").exists)

    error = refusal(cluster.drpc, "count", f"{order} no good", timeout=1)

    assert error.error == "FAILED_REQUEST"
    assert error.message.startswith("'count': ")
    assert cluster.drpc("count", "hail") == "100"
    assert not bystander.done()


def test_counts_stay_exact_and_no_query_hangs_through_crashes(processes, rounds, pool, tmp_path):
    processes.submit("test", counting(rounds), {"topology.workers": 3})
    for round in range(1, 4):
        await_counts(processes, 100 * round)
        seen = tmp_path / f"seen{round}"
        hanging = pool.submit(attempt, processes, "count", f"ignore {seen}")
        wait_for(seen.exists)
        (rounds / str(round)).touch()
        os.kill(processes.describe("test")["workers"][round - 1]["pid"], signal.SIGKILL)
        assert hanging.result(40) is None
    await_counts(processes, 400)


def test_a_rollback_with_no_crash_fails_requests_in_flight(cluster, rounds, pool, tmp_path):
    class Touchy(Count):
        def on_signal(self, payload):
            self.state["touched"] = True
            raise ValueError

    cluster.submit("test", counting(rounds, Touchy))
    await_counts(cluster, 100)
    hanging = pool.submit(refusal, cluster.drpc, "count", f"ignore {tmp_path}/seen", 30)
    wait_for((tmp_path / "seen").exists)
    cluster.signal("test", "count", b"")
    assert "rolled back" in hanging.result().message
    await_counts(cluster, 100)


@pytest.mark.parametrize("hook", ["process", "process_rows", "async"])
def test_a_bolt_of_requests_alone_fails_them_at_once_and_rolls_nothing_back(cluster, hook):
    calls = Shared()

    class Broken(Bolt):
        outputs = [Stream(["result", "return-info"]), Stream(["note"], "notes")]

        def work(self, argument):
            calls.append(argument)
            self.emit(["begun"], "notes")
            raise ConnectionError("away")

    async def awaiting(self, tup):
        self.work(tup.values.args)

    members = {
        "process": {"process": lambda self, tup: self.work(tup.values.args)},
        "process_rows": {"process_rows": lambda self, rows: self.work(rows[0].args)},
        "async": {"process": awaiting},
    }
    bolt = type("Broken", (Broken,), members[hook])()
    cluster.submit("test", exclamation(bolt), {"topology.guarantee": "exactly-once"})
    for argument in "ab":
        error = refusal(cluster.drpc, "exclaim", argument, timeout=20)
        assert error.message == "'exclaim': ConnectionError: away"
    cluster.kill("test")
    assert calls == ["a", "b"]
    assert cluster.wait("test")["dead_letters"]["count"] == 0


@pytest.mark.parametrize("wrap", [lambda info: {"to": [info]}, lambda info: json.dumps([info])])
def test_a_failed_tuple_fails_the_request_that_is_inside_one_of_its_values(cluster, wrap):
    class Wrap(Bolt):
        outputs = ["envelope"]

        def process(self, tup):
            self.emit([wrap(tup.values[1])])

    class Broken(Exclaim):
        def process(self, tup):
            raise ValueError("no good")

    builder = TopologyBuilder()
    builder.set_spout("requests", DRPCSpout("wrapped"))
    builder.set_bolt("wrap", Wrap()).shuffle_grouping("requests")
    builder.set_bolt("broken", Broken()).shuffle_grouping("wrap")
    builder.set_bolt("return", ReturnResults()).shuffle_grouping("broken")
    cluster.submit("test", builder.create_topology({"topology.guarantee": "exactly-once"}))
    error = refusal(cluster.drpc, "wrapped", "", timeout=5)
    assert error.message == "'broken': ValueError: no good"
