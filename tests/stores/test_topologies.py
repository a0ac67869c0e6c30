"""Whole topologies whose state and output are in a folder, on HDFS and on S3."""

import json
import os
import resource
import signal
import subprocess
from contextlib import suppress

import psutil
import pytest

from pystorm import Spout
from pystorm.connectors.files import FileSink
from pystorm.storage.urls import open_store
from sink_output import Output
from support import PYSTORM, Rows, chain, pystorm, stats, wait_for

JOB = """
import os, sys, time
from pystorm import Reject, Spout, StatefulBolt, TopologyBuilder
from pystorm import Spout
from pystorm.connectors.files import FileSink

class Numbers(Spout):
    '''Goes on until the file "stop" exists and it has reached a multiple of 1,000.'''
    outputs = ["key", "value"]
    at = 0

    def next_tuple(self):
        if self.at % 1000 == 0 and os.path.exists("stop"):
            open("stop", "w").write(str(self.at))
            return self.finish()
        self.emit_rows([[n % 10, n] for n in range(self.at, self.at + 10)])
        self.at += 10
        time.sleep(0.005)

    def snapshot(self):
        return {0: self.at}

    def restore(self, positions):
        self.at = positions[0]

class Recount(StatefulBolt):
    '''Works each number out again from its state, so any error in that shows in the output.'''
    outputs = ["value"]

    def process(self, tup):
        key, value = tup.values
        if value % 500 == 7:
            raise Reject("unlucky")
        count = self.state.get(key, 0)
        count += (count * 10 + key) % 500 == 7
        self.state[key] = count + 1
        self.emit([count * 10 + key])

url, format, tasks = sys.argv[1:]
builder = TopologyBuilder()
builder.set_spout("numbers", Numbers())
builder.set_bolt("recount", Recount(), 2).fields_grouping("numbers", "key")
sink = FileSink(url, format, roll_secs=1)
builder.set_bolt("save", sink, int(tasks)).shuffle_grouping("recount")
topology = builder.create_topology({"topology.state.checkpoint.interval.ms": 100})
"""


@pytest.mark.parametrize(
    ("url", "format"), [("folder", "csv"), ("hdfs", "jsonl"), ("s3", "parquet")], indirect=["url"]
)
def test_state_output_and_dead_letters_are_exact_after_kills(url, format, tmp_path):
    (tmp_path / "job.py").write_text(JOB)
    out, state = Output(url), f"-cstorm.state.url={url}-state"

    def command(tasks):
        return ["local", "job.py", "job", "--workers=2", state, "--", url, format, str(tasks)]

    def ended():
        # Its wait also keeps the listings from crowding the topology's requests out.
        with suppress(subprocess.TimeoutExpired):
            return run.wait(0.1) is not None
        return False

    def wait_for_more_files():
        before = len(out.files())
        wait_for(lambda: ended() or len(out.files()) > before + 1, 60)
        assert run.poll() is None, (tmp_path / "log").read_text()

    def workers():
        return [e for e in psutil.Process(run.pid).children() if "pystorm.worker" in e.cmdline()]

    with open(tmp_path / "log", "w") as log:
        run = subprocess.Popen([*PYSTORM, *command(2)], cwd=tmp_path, stdout=log, stderr=log)
    try:
        wait_for_more_files()
        workers()[0].kill()
        wait_for_more_files()
        wait_for_more_files()
    finally:
        if run.poll() is None:
            run.send_signal(signal.SIGSTOP)
            for worker in workers():
                worker.kill()
        run.kill()
        run.wait()
    (tmp_path / "stop").touch()
    data = open_store(f"{url}-state/job/checkpoints/data")
    data.write(f".1600000000-{'0' * 16}", b"the draft of a write that was cut short long ago")
    resumed = pystorm(*command(1), cwd=tmp_path)

    assert resumed.returncode == 0, resumed.stderr
    total = int((tmp_path / "stop").read_text())
    assert out.numbers() == [number for number in range(total) if number % 500 != 7]
    assert out.leftovers() == []
    assert not any(name.startswith(".1600") for name in data.entries())
    letters = json.loads(pystorm("dead-letters", "list", "job", "--json", state).stdout)
    assert len(letters) == total // 500 > 0


def pid_of_sink(cluster):
    workers = cluster.describe("test")["workers"]
    return next(each["pid"] for each in workers if "bolt1" in str(each["executors"]))


@pytest.mark.parametrize("url", ["hdfs", "s3"], indirect=True)
def test_what_a_killed_sink_had_acked_is_published(url, processes, tmp_path):
    killed = tmp_path / "killed"

    class Lasting(Rows):
        def finish(self):
            if killed.exists():
                super().finish()

    topology = chain(Lasting([number] for number in range(100_000)), FileSink(url, "text"))
    processes.submit("test", topology, {"topology.workers": 2, "topology.max.spout.pending": 2000})
    wait_for(lambda: stats(processes, "source")["acked"])

    os.kill(pid_of_sink(processes), signal.SIGKILL)
    killed.touch()
    processes.wait("test", timeout=90)

    assert set(Output(url).numbers()) == set(range(100_000))
    assert Output(url).leftovers() == []


class Gated(Spout):
    """Rewindable. Emits 100,000 numbers once the file `gate` exists."""

    outputs = ["value"]
    at = 0

    def __init__(self, gate):
        self.gate = gate

    def next_tuple(self):
        if self.at == 100_000:
            self.finish()
        elif self.gate.exists():
            self.emit_rows([[number] for number in range(self.at, self.at + 1000)])
            self.at += 1000

    def snapshot(self):
        return {0: self.at}

    def restore(self, positions):
        self.at = positions[0]


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")
def test_a_full_disk_stalls_an_exact_topology_which_goes_on_unaided(processes, tmp_path):
    topology = chain(Gated(tmp_path / "gate"), FileSink(tmp_path / "out", "jsonl"))
    processes.submit("test", topology, {"topology.guarantee": "exactly-once"})
    assert processes.describe("test")["guarantee"] == "exactly-once"
    pid = pid_of_sink(processes)
    limits = resource.prlimit(pid, resource.RLIMIT_FSIZE)
    resource.prlimit(pid, resource.RLIMIT_FSIZE, (500_000, limits[1]))

    (tmp_path / "gate").touch()
    wait_for(lambda: "File too large" in str(processes.describe("test")))
    assert processes.describe("test")["health"] in ("stalled", "failing")
    resource.prlimit(pid, resource.RLIMIT_FSIZE, limits)
    processes.wait("test", timeout=60)

    out = Output(str(tmp_path / "out"))
    assert (out.numbers(), len(out.files())) == (list(range(100_000)), 1)


def test_a_topology_waits_for_the_hdfs_that_keeps_its_state(hdfs, cluster, tmp_path):
    url = f"{hdfs.url}/restarted"
    topology = chain(Gated(tmp_path / "gate"), FileSink(f"{url}/out", "text"))
    config = {"topology.guarantee": "exactly-once", "storm.state.url": f"{url}/state"}
    cluster.submit("test", topology, config)
    cluster.submit("killed", chain(Gated(tmp_path / "never")), config)

    hdfs.stop()
    try:
        (tmp_path / "gate").touch()
        wait_for(lambda: "Connection refused" in str(cluster.describe("test")))
        cluster.kill("killed", 0)
        listed = pystorm("dead-letters", "list", "test", f"-cstorm.state.url={url}/state")
        assert listed.stderr.startswith("Error: hdfs://")
    finally:
        hdfs.start()
    cluster.wait("test", timeout=90)

    assert Output(f"{url}/out").numbers() == list(range(100_000))


@pytest.mark.parametrize(
    ("prefix", "typo", "message"),
    [("lax", "", "cannot keep checkpoints"), ("bucket", "x", "no such bucket")],
)
def test_an_unfit_store_fails_the_start(s3, monkeypatch, tmp_path, prefix, typo, message):
    state = f"-cstorm.state.url={s3.use(monkeypatch, prefix=prefix)}{typo}/state"
    (tmp_path / "job.py").write_text(JOB)

    done = pystorm("local", "job.py", "job", state, "--", "out", "text", 1, cwd=tmp_path)

    assert done.returncode and message in done.stderr
    assert "Traceback" not in done.stderr
