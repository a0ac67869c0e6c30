"""Programs in other languages, and on PyPI's pystorm 3, as bolts and spouts."""

import os
import signal
import sys
from collections import Counter
from contextlib import suppress
from datetime import date

import psutil
import pytest

from pystorm import (
    Bolt,
    InvalidTopology,
    PystormError,
    Retry,
    Secret,
    ShellBolt,
    ShellSpout,
    StatefulBolt,
    Stream,
    TopologyBuilder,
    TopologyFailed,
)
from pystorm.testing import Harness, run
from support import ROOT, Collect, Feeder, Rows, chain, lines_of, numbers, pystorm, stats, wait_for

CHECKPOINTED = {"topology.guarantee": "exactly-once", "topology.state.checkpoint.interval.ms": 100}
both_modes = pytest.mark.parametrize("mode", [{}, CHECKPOINTED], ids=["acked", "checkpointed"])


@pytest.fixture
def bolt(node, programs, tmp_path):
    made = ShellBolt([node, programs / "bolt.js"], ["value"], env={"MARK": str(tmp_path / "mark")})
    made.retry = Retry(attempts=2, backoff=0)
    return made


@pytest.fixture
def spout(node, programs, tmp_path):
    def make(*words, **options):
        command, env = [node, programs / "spout.js", *words], {"NOTES": str(tmp_path / "notes")}
        return ShellSpout(command, ["value"], env=env, **options)

    return make


def through(bolt, *values, config=None, tracked=True):
    spout = Rows([[value] for value in values], tracked=tracked)
    return run(chain(spout, bolt, config=config), raise_errors=False, timeout=60)


def emitted(result):
    return [value for (value,) in result["bolt1"]]


def alive(pids):
    found = []
    for pid in pids:
        with suppress(psutil.NoSuchProcess):
            found += [pid] * (psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    return found


@both_modes
def test_every_tuple_passes_once_and_in_order(bolt, mode):
    values = [*range(5000), "é\nend\n😀", "x" * 300_000, {"a": [1.5, None, True]}]

    result = through(bolt, *values, config=mode)

    assert emitted(result) == values
    assert sorted(result.acked["source"]) == list(range(len(values)))


@both_modes
@pytest.mark.parametrize("tracked", [True, False])
@pytest.mark.parametrize("value", ["later", "after its ack"])
def test_a_finite_run_waits_for_late_emits(bolt, mode, tracked, value):
    assert emitted(through(bolt, value, config=mode, tracked=tracked)) == [value]


@both_modes
@pytest.mark.parametrize(
    ("poison", "told"),
    [
        ("die", "exited with status 3. Its stderr ends with:\nout of cheese"),
        ("hang", "(topology.subprocess.timeout.secs). Its stderr ends with:\nout of cheese"),
        ("garbage", "no multilang message: 'debugging"),
        ("bad stream", "emitted on stream 'nope'"),
        ("bad anchor", "anchored to tuple '12345678'"),
        ("bad command", "unknown command 'dance'"),
        ("refuse", "not this one"),
    ],
)
def test_a_tuple_that_breaks_the_program_is_the_only_dead_letter(bolt, mode, poison, told):
    brief = {"topology.subprocess.timeout.secs": 1} if poison == "hang" else {}

    result = through(bolt, *range(50), poison, *range(50, 100), config=mode | brief)

    assert sorted(emitted(result)) == list(range(100))
    [letter] = result.dead_letters
    assert told in letter.error
    assert told in str(result.errors[0])


def test_the_tuple_of_a_killed_program_is_failed_and_replayed(bolt):
    result = through(bolt, 0, "die once", 2)

    assert Counter(emitted(result)) == {0: 1, "die once": 1, 2: 1}
    assert result.failed["source"] == [1]
    assert "killed by signal 9" in str(result.errors[0])


def test_a_program_that_dies_of_every_tuple_ends_a_finite_run(bolt, cluster):
    cluster.submit("test", chain(Rows([["die"]] * 500), bolt))

    with pytest.raises(TopologyFailed, match="out of cheese"):
        cluster.wait("test", timeout=60)


def test_an_idle_program_that_freezes_is_replaced(bolt, cluster):
    source, sink = Feeder("pids"), Collect()
    cluster.submit("test", chain(source, bolt, sink), {"topology.subprocess.timeout.secs": 0.5})
    [pids] = wait_for(lambda: sink.values)

    os.kill(pids[0], signal.SIGSTOP)
    wait_for(lambda: not alive(pids))
    source.queue.append("again")

    wait_for(lambda: "again" in source.acked)
    assert "did not answer a heartbeat" in stats(cluster, "bolt1")["errors"][0]["error"]


def test_tuples_behind_a_slow_one_do_not_time_out(bolt):
    result = through(bolt, "slow", 1, 2, config={"topology.message.timeout.secs": 1})

    assert emitted(result) == ["slow", 1, 2]
    assert not result.failed["source"]


def test_a_program_that_ignores_heartbeats_still_works(node, programs):
    bolt = ShellBolt([node, programs / "bolt.js"], ["value"], env={"DEAF": "1"})

    assert emitted(through(bolt, 1, 2, 3)) == [1, 2, 3]


class Sum(StatefulBolt):
    def process(self, tup):
        self.state["sum"] = self.state.get("sum", 0) + tup.values.value


def test_state_behind_a_program_stays_exact_through_rollbacks(bolt):
    before = set(psutil.Process().children())

    with Harness(chain(Rows(), bolt, Sum())) as harness:
        for number in range(1, 10):
            harness.send("source", [number])
            harness.advance_time(0.4)
            if number % 3 == 0:
                harness.crash()
        assert harness.state("bolt2") == {"sum": 45}

    assert set(psutil.Process().children()) <= before


@pytest.mark.parametrize("kind", ["bolt", "spout"])
def test_a_kill_does_not_wait_for_a_hung_program(bolt, spout, cluster, tmp_path, kind):
    before, sink = set(psutil.Process().children()), Collect()
    parts = (Feeder("hang"), bolt) if kind == "bolt" else (spout("a", "hang"), sink)
    cluster.submit("test", chain(*parts), {"topology.subprocess.timeout.secs": 3600})
    wait_for(lambda: sink.values or lines_of(tmp_path / "mark"))

    cluster.kill("test", 0)

    wait_for(lambda: set(psutil.Process().children()) <= before)


def test_no_process_outlives_a_run(bolt):
    before = set(psutil.Process().children())

    [pids] = emitted(through(bolt, "pids"))

    wait_for(lambda: not alive(pids))
    assert set(psutil.Process().children()) <= before


def test_a_hung_program_and_its_helper_end_with_a_killed_worker(bolt, processes, tmp_path):
    processes.submit("test", chain(Rows([["hang"]]), bolt), {"topology.workers": 1})
    pids = list(map(int, wait_for(lambda: lines_of(tmp_path / "mark"))[0].split()))
    assert alive(pids) == pids

    os.kill(processes.describe("test")["workers"][0]["pid"], signal.SIGKILL)

    wait_for(lambda: not alive(pids))


@pytest.mark.parametrize(
    ("command", "told"),
    [
        ("no-such-program", "`no-such-program` cannot be started"),
        ([sys.executable, "-c", "import nothing"], "No module named 'nothing'"),
        ("printf 'hello\nend\n'", "no multilang message: 'hello'"),
        ("cat", "did not answer the handshake with"),
    ],
)
def test_a_program_that_cannot_start_fails_the_start(command, told):
    with pytest.raises(PystormError, match=told):
        run(chain(numbers(1), ShellBolt(command)))


@pytest.mark.parametrize("command", ["", [], None, "a 'b", ["x", Secret.env("X")]])
def test_what_is_no_command_is_refused(command):
    with pytest.raises(InvalidTopology, match="is no command"):
        ShellBolt(command)


def test_the_handshake_has_settings_context_and_secrets(node, programs, monkeypatch):
    monkeypatch.setenv("KEY", "open sesame")
    bolt = ShellBolt("node bolt.js", ["value"], cwd=programs, env={"WORD": Secret.env("KEY")})

    [told] = emitted(
        through(bolt, "greeting", config={"key": Secret.env("KEY"), "day": date(2020, 1, 2)})
    )

    assert told["word"] == told["conf"]["key"] == "open sesame"
    assert told["conf"]["day"] == "2020-01-02"
    assert told["context"]["task->component"] == {"1": "bolt1", "2": "source"}
    assert told["context"]["source->stream->fields"] == {"source": {"default": ["value"]}}


def test_task_ids_direct_emits_logs_and_metrics(bolt, caplog):
    bolt.outputs = ["value", Stream(["value"], "aimed", direct=True)]
    builder, sink = TopologyBuilder(), Collect()
    builder.set_spout("source", Rows([["ask"], ["direct"], ["chatter"]]))
    builder.set_bolt("a", bolt).shuffle_grouping("source")
    builder.set_bolt("b", sink).shuffle_grouping("a").direct_grouping("a", "aimed")

    result = run(builder.create_topology())

    assert sink.values == ["ask", "direct", [2]]
    assert ("pystorm.component.a", 30, "careful now") in caplog.record_tuples
    assert result.metrics["a"]["depth"] == 7


@both_modes
def test_ticks_reach_the_program(bolt, cluster, mode):
    sink = Collect()
    cluster.submit(
        "test", chain(Feeder(), bolt, sink), mode | {"topology.tick.tuple.freq.secs": 0.1}
    )

    assert wait_for(lambda: sink.values[1:])[0] == "tick"


def test_a_value_that_json_cannot_hold_is_a_dead_letter(bolt):
    result = through(bolt, 1, {(1, 2): 3}, 2)

    assert emitted(result) == [1, 2]
    assert "cannot be written as JSON" in result.dead_letters[0].error


class FailsOnce(Bolt):
    failed = False

    def process(self, tup):
        if tup.values.value == "b" and not self.failed:
            self.failed = True
            self.fail(tup)


def test_a_spout_hears_of_acks_and_fails_by_its_own_ids(spout, tmp_path):
    result = run(chain(spout("a", "b", finite=True), FailsOnce()))

    assert result["source"] == [("a",), ("b",), ("b",)]
    first, *rest = lines_of(tmp_path / "notes")
    assert first == "activate"
    assert sorted(set(rest) - {"deactivate"}) == ["ack 0", "ack 1", "fail 1"]


def test_a_spout_is_acked_by_checkpoints(spout, tmp_path):
    result = run(chain(spout("a", "b", finite=True), Collect(), config=CHECKPOINTED))

    assert result["source"] == [("a",), ("b",)]
    assert {"ack 0", "ack 1"} <= set(lines_of(tmp_path / "notes"))


@both_modes
@pytest.mark.parametrize(("poison", "told"), [("die", "out of cheese"), ("hang", "did not answer")])
def test_a_spout_that_breaks_is_restarted(spout, cluster, mode, poison, told, tmp_path):
    sink = Collect()
    config = mode | {"topology.subprocess.timeout.secs": 0.5}
    cluster.submit("test", chain(spout("a", poison), sink), config)

    wait_for(lambda: sink.values[:2] == ["a", "a"])

    assert lines_of(tmp_path / "notes").count("activate") >= 2
    assert told in wait_for(lambda: stats(cluster, "source")["errors"])[0]["error"]


def test_the_death_of_a_finite_spout_fails_the_run(spout):
    with pytest.raises(PystormError, match="out of cheese"):
        run(chain(spout("a", "die", finite=True), Collect()))


@pytest.fixture(params=["pystorm 3", "ours"])
def python(request):
    return sys.executable if request.param == "ours" else request.getfixturevalue("old_python")


@both_modes
@pytest.mark.parametrize("counter", ["Batches", "Timed"])
def test_python_programs_count_words(python, programs, cluster, tmp_path, mode, counter):
    def command(name):
        return [python, programs / "components.py", name]

    class Totals(Collect):
        def process(self, tup):
            self.seen.extend([tup.values.word] * tup.values.count)

    split, totals = ShellBolt(command("Split"), ["word"]), Totals()
    count = ShellBolt(command(counter), ["word", "count"])
    config = {"sentences": ["a b a", "b a é"], "notes": tmp_path / "notes"}
    config["topology.tick.tuple.freq.secs"] = 0.1
    source = ShellSpout(command("Sentences"), ["sentence"])
    cluster.submit("test", chain(source, split, count, totals), config | mode)

    wait_for(lambda: len(lines_of(tmp_path / "notes")) == 2 and len(totals.seen) == 6)

    assert Counter(totals.seen) == {"a": 3, "b": 2, "é": 1}
    assert not any(each["errors"] for each in cluster.describe("test")["components"].values())


@both_modes
def test_a_python_exception_costs_only_its_own_tuple(python, programs, mode):
    split = ShellBolt([python, programs / "components.py", "Split"], ["word"])
    split.retry = Retry(attempts=2, backoff=0)
    source = Rows([["a"], ["poison"], ["b"], ["c"]], outputs=["sentence"])

    result = run(chain(source, split, config=mode), raise_errors=False)

    assert sorted(emitted(result)) == ["a", "b", "c"]
    assert "LookupError: no such sentence" in result.dead_letters[0].error
    assert len(result.dead_letters) == 1


def test_the_benchmark_runs(tmp_path):
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts/text").write_text("a b a\n")
    (tmp_path / "bolts.py").write_text(
        "import sys, pystorm\n"
        "class Step(pystorm.Bolt):\n"
        "    def process(self, tup):\n"
        "        print(sys.argv[1], tup.stream, *tup.values)\n"
        "        if sys.argv[1] == 'split':\n"
        "            self.emit(tup.values, stream=tup.stream)\n"
        "Step().run()\n"
    )
    arguments = [ROOT / "benchmarks/words_shell.py", "--", sys.executable, "bolts.py", 1]

    done = pystorm("local", *arguments, cwd=tmp_path, env=os.environ | {"BENCH_PARTS": "parts"})

    assert done.returncode == 0
    assert done.stdout.count("BENCH") == 2
    assert "count default a b a" in done.stderr
    assert "count end 0" in done.stderr
