import os
import signal
import time
from threading import Event

import pytest

from pystorm import (
    Bolt,
    DRPCSpout,
    InvalidTopology,
    LocalCluster,
    PystormError,
    ReturnResults,
    testing,
)
from pystorm.cluster.caller import Caller
from pystorm.worker.links import Links
from serving import Exclaim, attempt, exclamation, refusal
from support import Pass, Shared, chain, stats, wait_for


@pytest.mark.parametrize("mode", ["cluster", "processes"])
def test_each_of_many_callers_gets_its_own_result(request, mode, pool):
    cluster = request.getfixturevalue(mode)
    cluster.submit("test", exclamation(parallelism=2), {"topology.workers": 2})
    assert cluster.drpc("exclaim", "hey") == "hey!!!"
    arguments = ["", "é\0/🙂", *map(str, range(500))]
    results = pool.map(lambda argument: cluster.drpc("exclaim", argument), arguments)
    assert list(results) == [f"{argument}!!!" for argument in arguments]


@pytest.mark.parametrize(
    ("argument", "reason"),
    [
        ("fail", "'exclaim': The bolt called fail()."),
        ("raise no good", "'exclaim': ValueError: no good"),
        ("reject no good", "'exclaim': no good"),
        ("refuse no good", "no good"),
    ],
)
def test_a_failed_request_says_why(cluster, argument, reason):
    cluster.submit("test", exclamation())
    error = refusal(cluster.drpc, "exclaim", argument, timeout=20)
    assert (error.error, error.message) == ("FAILED_REQUEST", reason)
    assert cluster.drpc("exclaim", "on") == "on!!!"


def test_a_tree_that_fails_away_from_its_return_info_fails_the_request(cluster):
    class Drop(Bolt):
        outputs = ["a", "b"]

        def process(self, tup):
            self.emit([1, 2])

    class Broken(Bolt):
        def process(self, tup):
            raise ValueError("far away")

    cluster.submit("test", chain(DRPCSpout("f"), Drop(), Broken()))
    error = refusal(cluster.drpc, "f", "x", timeout=20)
    assert str(error) == "FAILED_REQUEST: 'bolt2': ValueError: far away"


def test_an_unanswered_request_times_out_and_is_forgotten():
    with LocalCluster(config={"drpc.request.timeout.secs": 1, "drpc.queue.size": 1}) as cluster:
        cluster.submit("test", exclamation())
        began = time.monotonic()
        assert refusal(cluster.drpc, "exclaim", "ignore").error == "SERVER_TIMEOUT"
        assert 1 <= time.monotonic() - began < 2
        assert cluster.drpc("exclaim", "hey") == "hey!!!"


def test_a_request_that_times_out_in_the_queue_is_never_emitted(cluster, pool, tmp_path):
    cluster.submit("test", exclamation(config={"topology.max.spout.pending": 1}))
    first = pool.submit(cluster.drpc, "exclaim", f"wait {tmp_path}/go")
    wait_for((tmp_path / "go.begun").exists)
    late = refusal(cluster.drpc, "exclaim", f"ignore {tmp_path}/seen", timeout=0.2)
    assert late.error == "SERVER_TIMEOUT"
    # The worker counts from the arrival, and so gives up a moment later.
    refusal(cluster.drpc, "exclaim", "later still", timeout=0.5)
    (tmp_path / "go").touch()
    assert first.result(20) == "waited"
    assert cluster.drpc("exclaim", "next") == "next!!!"
    assert not (tmp_path / "seen").exists()


def test_an_unknown_function_fails_at_once_by_name(cluster):
    assert "'exclaim'" in refusal(cluster.drpc, "exclaim", "", timeout=20).message
    cluster.submit("test", exclamation())
    assert cluster.drpc("exclaim", "") == "!!!"
    error = refusal(cluster.drpc, "exclam", "", timeout=20)
    assert error.error == "UNKNOWN_FUNCTION"
    assert "'exclam'. Did you mean 'exclaim'?" in error.message
    cluster.kill("test")
    assert refusal(cluster.drpc, "exclaim", "", timeout=20).error == "UNKNOWN_FUNCTION"


def test_requests_past_a_limit_are_refused(pool, tmp_path):
    with LocalCluster(config={"drpc.queue.size": 2, "drpc.max_buffer_size": 1000}) as cluster:
        cluster.submit("test", exclamation())
        assert len(cluster.drpc("exclaim", "é" * 500)) == 503
        assert refusal(cluster.drpc, "exclaim", "é" * 500 + "x").error == "REQUEST_TOO_LARGE"
        for name in "ab":
            pool.submit(cluster.drpc, "exclaim", f"ignore {tmp_path}/{name}")
            wait_for((tmp_path / name).exists)
        assert refusal(cluster.drpc, "exclaim", "third").error == "QUEUE_FULL"


def test_bad_arguments_are_named(cluster):
    with pytest.raises(PystormError, match="are strings, not str and int"):
        cluster.drpc("exclaim", 3)
    with pytest.raises(PystormError, match="timeout"):
        cluster.drpc("exclaim", "", timeout=0)
    assert "Unicode" in refusal(cluster.drpc, "exclaim", "\ud800").message
    for name in ("", "a/b", 3, "x" * 101):
        with pytest.raises(InvalidTopology, match="function's name"):
            DRPCSpout(name)
    with pytest.raises(InvalidTopology, match=r"needs \[result, return-info\]"):
        chain(DRPCSpout("f"), Pass(), ReturnResults())


def test_a_result_that_is_no_string_is_json(cluster):
    class Rows(Exclaim):
        def process(self, tup):
            self.emit([[[2, "é", None]], tup.values[1], None])

    cluster.submit("test", exclamation(Rows()))
    assert cluster.drpc("exclaim") == '[[2,"é",null]]'


def test_swapped_fields_fail_the_request_with_the_fix(cluster):
    class Swap(Exclaim):
        def process(self, tup):
            self.emit([tup.values[1], "result", None])

    cluster.submit("test", exclamation(Swap()))
    assert "where a return-info belongs" in refusal(cluster.drpc, "exclaim", timeout=20).message


def test_a_paused_topology_refuses_and_then_serves_again(cluster):
    cluster.submit("test", exclamation())
    cluster.deactivate("test")
    error = refusal(cluster.drpc, "exclaim", "", timeout=20)
    assert error.error == "SERVER_SHUTDOWN"
    assert "INACTIVE" in error.message
    cluster.activate("test")
    assert cluster.drpc("exclaim", "") == "!!!"


def test_no_request_fails_through_a_rebalance(cluster):
    cluster.submit("test", exclamation(parallelism=2))
    cluster.drpc("exclaim")
    cluster.rebalance("test", workers=2)

    def rebalanced():
        assert cluster.drpc("exclaim", "a", timeout=30) == "a!!!"
        described = cluster.describe("test")
        return described["status"] == "ACTIVE" and len(described["workers"]) == 2

    wait_for(rebalanced)
    assert rebalanced()


def test_spout_tasks_take_turns(cluster):
    class Note(Exclaim):
        senders = Shared()

        def process(self, tup):
            self.senders.append(tup.task)
            super().process(tup)

    cluster.submit("test", exclamation(Note(), parallelism=3))
    for _ in range(30):
        cluster.drpc("exclaim")
    assert len(set(Note.senders)) == 3
    wait_for(lambda: stats(cluster, "requests")["acked"] == 30)


@pytest.mark.parametrize("victim", ["requests", "exclaim", "return"])
def test_a_request_in_flight_fails_when_a_worker_dies(processes, pool, tmp_path, victim):
    processes.submit("test", exclamation(), {"topology.workers": 3})
    hanging = pool.submit(attempt, processes, "exclaim", f"ignore {tmp_path}/seen")
    wait_for((tmp_path / "seen").exists)
    for worker in processes.describe("test")["workers"]:
        if worker["executors"][0]["component"] == victim:
            os.kill(worker["pid"], signal.SIGKILL)
    assert hanging.result(40) is None
    assert wait_for(lambda: attempt(processes, "exclaim", "back")) == "back!!!"


def test_a_shutdown_releases_callers(pool, tmp_path):
    with LocalCluster() as cluster:
        cluster.submit("test", exclamation())
        hanging = pool.submit(refusal, cluster.drpc, "exclaim", f"ignore {tmp_path}/seen")
        wait_for((tmp_path / "seen").exists)
    assert hanging.result(20).error in ("FAILED_REQUEST", "SERVER_SHUTDOWN")
    assert refusal(cluster.drpc, "exclaim").error == "SERVER_SHUTDOWN"


def test_the_test_kit_can_stand_in_for_callers():
    result = testing.run(exclamation(), inputs={"requests": [["hey", "anything"]]})
    assert result["exclaim"] == [("hey!!!", "anything", None)]


def test_no_request_fails_through_an_upgrade(cluster, pool):
    class Asking(Exclaim):
        def process(self, tup):
            self.emit(["?", tup.values[1], None])

    cluster.submit("test", exclamation())
    assert cluster.drpc("exclaim") == "!!!"
    upgrade = pool.submit(cluster.submit, "test", exclamation(Asking()), replace=True)
    wait_for(lambda: cluster.drpc("exclaim", timeout=30) == "?")
    upgrade.result(30)


def test_a_request_that_comes_during_an_upgrades_drain_waits_for_the_new_version(cluster, pool):
    held, release = Event(), Event()

    class Holding(Exclaim):
        def process(self, tup):
            held.set()
            release.wait(30)
            self.emit(["old", tup.values[1], None])

    cluster.submit("test", exclamation(Holding()))
    first = pool.submit(cluster.drpc, "exclaim")
    wait_for(held.is_set)
    upgrade = pool.submit(cluster.submit, "test", exclamation(), replace=True)
    wait_for(lambda: cluster.describe("test")["status"] == "REPLACING")
    wait_for(lambda: "No worker took it" in refusal(cluster.drpc, "exclaim", timeout=0.3).message)
    second = pool.submit(cluster.drpc, "exclaim")
    release.set()

    assert (first.result(30), second.result(30)) == ("old", "!!!")
    upgrade.result(30)


def test_only_what_a_leaving_worker_never_read_is_sent_again(cluster, pool, monkeypatch, tmp_path):
    """As for `pystorm drpc`, which does not watch the store and so has an old route."""
    late, close = [], Links.close

    def close_with_a_request_unread(links):
        if not late:
            late.append(pool.submit(cluster.drpc, "exclaim", "late"))
            assert links._inbox.poll(30_000)
        close(links)

    monkeypatch.setattr(Caller, "reroute", lambda caller: None)
    monkeypatch.setattr(Links, "close", close_with_a_request_unread)
    cluster.submit("test", exclamation())
    taken = pool.submit(refusal, cluster.drpc, "exclaim", f"ignore {tmp_path / 'seen'}", 10)
    wait_for((tmp_path / "seen").exists)

    cluster.submit("test", exclamation(), replace=True)

    assert late[0].result(30) == "late!!!"
    assert taken.result(30).error == "FAILED_REQUEST"


def test_a_worker_that_leaves_before_it_has_read_anything_costs_no_request(
    cluster, pool, monkeypatch
):
    unread, workers, receive = Event(), {}, Links.receive

    def deaf_if_first(links):
        if workers.setdefault("first", links) is not links:
            receive(links)
        elif links._inbox.poll(1):
            unread.set()

    monkeypatch.setattr(Links, "receive", deaf_if_first)
    cluster.submit("test", exclamation())
    asked = pool.submit(cluster.drpc, "exclaim", "early")
    wait_for(unread.is_set)

    cluster.submit("test", exclamation(), replace=True)

    assert asked.result(30) == "early!!!"


def test_a_run_of_bad_requests_slows_no_caller(cluster):
    cluster.submit("test", exclamation())
    for number in range(60):
        argument = f"{'raise' if number < 30 else 'fail'} {number}"
        assert refusal(cluster.drpc, "exclaim", argument, timeout=2).error == "FAILED_REQUEST"
    assert cluster.drpc("exclaim", timeout=2) == "!!!"
