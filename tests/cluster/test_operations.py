"""Running topologies: health, logs, dead letters and the commands that change things."""

import json
import os
import shutil
import signal
import subprocess
import time
from contextlib import closing
from types import SimpleNamespace

import pytest

from daemons import Cluster, Daemon, free_port, require
from pystorm import Bolt, Reject, Retry, Spout, TopologyBuilder
from pystorm.state.dead_letters import DeadLetter, DeadLetters, Owner
from pystorm.storage.folder import Folder
from pystorm_supervisor import site
from pystorm_supervisor.log_files import LogFiles
from support import PYSTORM, pystorm, wait_for


@pytest.fixture
def submit(tmp_path):
    """Classes made here travel whole, so the project that is shipped can be empty."""

    class Paced(Spout):
        outputs = ["value"]
        count = 0

        def next_tuple(self):
            time.sleep(0.01)
            self.count += 1
            self.emit([self.count], tup_id=self.count)

    def submit(client, process, config=None, parallelism=1, **attributes):
        builder = TopologyBuilder()
        builder.set_spout("source", Paced())
        bolt = type("Work", (Bolt,), {"process": process, **attributes})
        builder.set_bolt("work", bolt(), parallelism, tasks=2).fields_grouping("source", "value")
        (tmp_path / "empty").mkdir(exist_ok=True)
        client.submit("job", builder.create_topology(config), project=tmp_path / "empty")

    return submit


@pytest.fixture
def client(dev):
    dev.dev_cluster(**{"supervisor.worker.timeout.secs": 2})
    with dev.client() as connected:
        yield connected


def run(cluster, *arguments):
    done = pystorm(*arguments, *cluster.options())
    assert done.returncode == 0, done.stderr
    return done.stdout


def when(client, condition):
    return wait_for(lambda: condition(found := client.describe("job")) and found)


def acked(client):
    return client.describe("job")["components"]["source"]["acked"]


def flows(client):
    before = acked(client)
    wait_for(lambda: acked(client) > before)


def events(described, what):
    return [event["detail"] for event in described["history"] if event["what"] == what]


@pytest.mark.parametrize("holds_the_lock", [False, True])
def test_a_stalled_task_is_named_with_its_stack_and_replaced(
    client, submit, tmp_path, holds_the_lock
):
    def hang_once(self, tup):
        import ctypes

        if not (tmp_path / "hung").exists():
            (tmp_path / "hung").touch()
            while holds_the_lock:
                ctypes.PyDLL(None).sleep(600)
            time.sleep(600)

    submit(client, hang_once)

    stalled = when(client, lambda job: job["health"] == "stalled" and "hang_once" in job["cause"])
    assert "'work'" in stalled["cause"]
    (death,) = events(when(client, lambda job: events(job, "worker died")), "worker died")
    assert "replaced" in death and "hang_once" in death
    flows(client)


@pytest.mark.parametrize("holds_the_lock", [False, True])
def test_a_busy_task_is_reported_and_left_alone(client, submit, holds_the_lock):
    def compute(self, tup):
        while True:
            sum(range(10**12 if holds_the_lock else 1000))

    submit(client, compute)

    busy = when(client, lambda job: "busy in one call for 5 s" in job["cause"] or job["deaths"])
    assert (busy["health"], busy["deaths"]) == ("stalled", [])


@pytest.mark.parametrize(
    "config", [{}, {"topology.acker.executors": 0}, {"topology.max.spout.pending": 1}]
)
def test_a_slow_bolt_shows_as_backpressure(client, submit, config):
    submit(client, lambda self, tup: time.sleep(0.3), config | {"topology.workers": 2})

    slowed = when(client, lambda job: job["health"] == "backpressured")
    assert (slowed["cause"], slowed["deaths"]) == ("'source' is waiting for 'work'.", [])


def test_a_crash_loop_shows_and_its_history_outlasts_the_topology(dev, client, submit):
    submit(client, lambda self, tup: tup.values.value > 30 and os.kill(os.getpid(), signal.SIGSEGV))

    looping = when(client, lambda job: job["health"] == "crash-looping")
    assert "SIGSEGV" in looping["cause"]
    assert "Segmentation fault" in run(dev, "logs", "job")
    client.kill("job", wait_secs=0)
    gone = pystorm("describe", "job", *dev.options())
    assert (gone.returncode, "SIGSEGV" in gone.stdout) == (1, True)
    submit(client, lambda self, tup: None)

    described = client.describe("job")
    assert len(events(described, "worker died")) >= 3
    assert (len(events(described, "submitted")), described["health"]) == (2, "ok")
    assert "worker died" in run(dev, "describe", "job")


def test_a_kill_for_memory_is_told_from_other_kills(tmp_path, monkeypatch):
    monkeypatch.setattr(site, "_OOM_COUNTERS", counters := tmp_path / "vmstat")
    counters.write_text("pgfault 9\noom_kill 4\n")

    assert site.explain_kill(oom_kills_before=4) == ""
    assert "out of memory" in site.explain_kill(oom_kills_before=3)


def test_activate_resumes_a_halt(dev, client, submit, tmp_path):
    def need_file(self, tup):
        if tup.values.value > 30:
            (tmp_path / "fixed").read_text()

    submit(client, need_file, retry=Retry(1, exhausted="halt"))
    halted = when(client, lambda job: job["health"] == "halted" and not job["running"])
    assert "FileNotFoundError" in halted["cause"] and events(halted, "halted")
    assert "need_file" in json.loads(run(dev, "get-errors", "job"))["Comp-Errors"]["work"]

    (tmp_path / "fixed").touch()
    run(dev, "activate", "job")

    when(client, lambda job: job["components"]["source"]["acked"] > 100 and job["health"] == "ok")


def test_a_bolt_that_fails_on_everything_shows_as_failing(client, submit):
    def refuse(self, tup):
        raise ConnectionRefusedError("the database")

    submit(client, refuse)

    assert "the database" in when(client, lambda job: job["health"] == "failing")["cause"]


def test_deactivate_rebalance_activate_and_monitor(dev, client, submit):
    submit(client, lambda self, tup: None)

    run(dev, "deactivate", "job")
    assert "Tasks are fixed" in run(dev, "rebalance", "job", "-n", "3", "-e", "work=5")
    spread = when(client, lambda job: [each["ready"] for each in job["workers"]] == [True] * 3)
    assert (spread["status"], spread["components"]["work"]["executors"]) == ("INACTIVE", 2)
    run(dev, "activate", "job")
    flows(client)

    row = json.loads(run(dev, "monitor", "job", "-i", "1.5", "-n", "1", "-m", "source", "--json"))
    assert 0 < row["per_sec"] < 300
    assert "from 1 up" in pystorm("rebalance", "job", "-e", "work=0", *dev.options()).stderr


def test_kill_waits_no_longer_than_it_is_told_and_tables_come_as_json(dev, client, submit):
    def on_signal(self, payload):
        raise ValueError(payload.decode())

    never_drains = {"topology.message.timeout.secs": 600}
    submit(client, lambda self, tup: None, never_drains, auto_ack=False, on_signal=on_signal)
    assert client.signal("job", "work", b"no model") == 2
    when(client, lambda job: all(job["components"]["work"][key] for key in ("errors", "executed")))

    assert "no model" in str(json.loads(run(dev, "get-errors", "job", "--json")))
    described = json.loads(run(dev, "describe", "job", "--json"))
    assert described["guarantee"] == "at-least-once"
    assert {"host", "port", "pid", "executors"} <= described["workers"][0].keys()

    began = time.monotonic()
    run(dev, "kill", "job", "-w", "1")
    assert time.monotonic() - began >= 1 and client.list() == []


def test_log_levels_change_while_logs_are_followed_across_rolls(dev, submit):
    daemon = dev.dev_cluster(**{"pystorm.log.max_bytes": 1000, "pystorm.log.backup_count": 20})
    with dev.client() as client:
        submit(client, lambda self, tup: self.logger.debug("saw %d \x1b", tup.values.value))
    assert run(dev, "logs", "job") == ""

    command = [*PYSTORM, "logs", "job", "-f", *dev.options()]
    with (
        subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as follower,
        closing(follower.stdout),
    ):
        try:
            run(dev, "set-log-level", "job", "-l", "pystorm.component.work=DEBUG")
            lines = [follower.stdout.readline() for _ in range(150)]
        finally:
            follower.kill()

    seen = sorted(int(line.split()[-2]) for line in lines)
    assert seen[10:-10] == list(range(seen[10], seen[-10]))
    assert lines[0].endswith("\\x1b\n")
    assert len(list(daemon.folder.glob("logs/workers-artifacts/job-*/*/worker.log.*"))) >= 2


def test_the_end_of_a_huge_log_is_read_alone(tmp_path):
    logs = LogFiles(tmp_path)
    path = logs.file("job-1-1", 6700)
    path.parent.mkdir(parents=True)
    with open(path, "wb") as file:
        file.seek(50 << 30)
        file.write(b"\nold\nlast\n")

    assert [piece.text for piece in logs.read("job", 1, {})] == ["last\n"]


def test_a_log_is_followed_beside_files_that_others_have_left(tmp_path):
    logs = LogFiles(tmp_path)
    path = logs.file("job-1-1", 6700)
    path.parent.mkdir(parents=True)
    path.write_text("old\n")
    (piece,) = logs.read("job", 1, {})
    path.with_name("worker.log.1.gz").touch()
    path.write_text("old\nnew\n")

    assert [each.text for each in logs.read("job", 1, {6700: piece.position})] == ["new\n"]


def test_a_folder_that_cannot_be_used_is_named_without_a_traceback(tmp_path):
    (tmp_path / "file").touch()

    done = pystorm("dev-cluster", f"-cstorm.local.dir={tmp_path}/file")

    assert done.stderr.startswith("Error: ") and f"{tmp_path}/file" in done.stderr


def test_dead_letters_are_gathered_from_every_host_and_replayed_there(hosts, submit, tmp_path):
    def picky(self, tup):
        if tup.values.value <= 10:
            if not (tmp_path / "fixed").exists():
                raise Reject("too early")
            (tmp_path / f"done-{tup.values.value}").touch()

    hosts.nimbus()
    supervisors = [hosts.supervisor(slots=1) for _ in range(2)]
    with hosts.client() as client:
        submit(client, picky, {"topology.workers": 2}, parallelism=2)

        def listed():
            return json.loads(run(hosts, "dead-letters", "list", "job", "--json"))

        wait_for(lambda: sorted(each["values"][0] for each in listed()) == list(range(1, 11)))
        assert all(list(each.folder.glob("state/job/dead-letters/kept/*")) for each in supervisors)
        (tmp_path / "fixed").touch()
        assert "10 dead letters will be replayed" in run(hosts, "dead-letters", "replay", "job")
        wait_for(lambda: len(list(tmp_path.glob("done-*"))) == 10 and not listed())

        (tmp_path / "fixed").unlink()
        client.rebalance("job", workers=1)
        wait_for(lambda: len(listed()) == 10)
        client.kill("job")
    assert run(hosts, "dead-letters", "purge", "job") == "10 dead letters deleted.\n"


def test_the_dev_cluster_survives_a_restart(dev, submit, tmp_path):
    daemon = dev.dev_cluster()
    with dev.client() as client:
        submit(client, lambda self, tup: None, cleanup=lambda self: (tmp_path / "cleaned").touch())
        before = client.describe("job")

    daemon.stop(signal.SIGINT)
    assert (daemon.process.returncode, (tmp_path / "cleaned").exists()) == (0, True)
    daemon.start()

    wait_for(dev.answers)
    with dev.client() as client:
        flows(client)
        after = client.describe("job")
    assert (after["id"], after["deaths"]) == (before["id"], [])
    assert after["workers"][0]["pid"] != before["workers"][0]["pid"]


def test_settings_can_be_asked_for_and_a_storm_file_gets_one_notice(dev, home):
    dev.dev_cluster(**{"topology.workers": 3, "ui.https.key.password": "hidden"})
    (home / "storm.yaml").write_text(
        'storm.local.dir: "/var/storm"\nnimbus.childopts: "-Xmx1024m"\nui.port: 8080\n'
        "supervisor.slots.ports:\n    - 6800\n    - 6801\n"
    )

    local = pystorm("localconfvalue", "supervisor.slots.ports")

    assert local.stdout == "supervisor.slots.ports: [6800, 6801]\n"
    assert local.stderr.count("\n") == 1 and local.stderr.endswith(" nimbus.childopts\n")
    assert run(dev, "remoteconfvalue", "topology.workers") == "topology.workers: 3\n"
    assert (
        "hidden" not in pystorm("remoteconfvalue", "ui.https.key.password", *dev.options()).stdout
    )
    assert run(dev, "version").startswith("pystorm 0.")


def test_dev_zookeeper_serves_a_cluster(tmp_path):
    require(shutil.which("java"), "Java")
    port = free_port()
    server = Daemon(
        [*PYSTORM, "dev-zookeeper", f"-cstorm.zookeeper.port={port}"], tmp_path / "log"
    ).start()
    try:
        with closing(Cluster(tmp_path / "cluster", [SimpleNamespace(port=port)])) as cluster:
            cluster.nimbus()
            assert run(cluster, "list") == "No topologies running.\n"
    finally:
        server.stop()
    assert "apt install zookeeper" in pystorm("dev-zookeeper", env=os.environ | {"PATH": ""}).stderr


def test_a_local_runs_dead_letters_do_not_enter_the_cluster(dev, submit, home):
    dev.dev_cluster()
    own = DeadLetters(Folder(home / "state"), "job")
    own.create()
    with dev.client() as client:
        submit(client, lambda self, tup: None)
        component = next(iter(client.describe("job")["components"]))
    letter = DeadLetter(0, component, "error", "", 1, component, "default", "(1,)", b"\x91\x01")
    own.write(Owner(component, 0, 1), [letter])

    run(dev, "dead-letters", "replay", "job")

    assert len(own.awaiting_replay()) == 1
    dev.close()
    done = pystorm("dead-letters", "list", "job", *dev.options())
    assert (done.returncode, "are left out. No Nimbus answers" in done.stderr) == (0, True)


def test_a_repeated_key_overrides_and_nested_keys_are_refused(tmp_path):
    path = tmp_path / "storm.yaml"
    command = "localconfvalue", "topology.workers", "--config", str(path)

    path.write_text("topology.workers: 1\ntopology.workers: 2\n")
    assert pystorm(*command).stdout == "topology.workers: 2\n"

    path.write_text("topology:\n  workers: 2\n")
    assert "nests settings under 'topology'" in pystorm(*command).stderr
