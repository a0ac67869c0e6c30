"""Checkpointed topologies on real daemons: upgrades, savepoints and where state is."""

import json
import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

from daemons import Cluster, ZooKeeper
from pystorm import PystormError
from s3_server import S3
from support import wait_for
from upgradable import Job


def described(cluster):
    with suppress(PystormError), cluster.client() as client:
        return client.describe("job")
    return {}


def supervisors_of(cluster):
    return {worker["supervisor"] for worker in described(cluster)["workers"]}


def stop_host(cluster, supervisor):
    workers = described(cluster).get("workers", ())
    supervisor.stop()
    for worker in workers:
        if worker["supervisor"] == supervisor.id:
            os.killpg(worker["pid"], signal.SIGKILL)
    wait_for(lambda: supervisor.id not in cluster.supervisor_ids())


def test_a_topology_is_upgraded_rolled_back_restored_and_purged(dev, tmp_path):
    daemon = dev.dev_cluster(**{"supervisor.localizer.cleanup.interval.ms": 0})
    job = Job(tmp_path, dev.options)
    job.feed("a", "a", "bad")
    said = job.jar("v1")
    assert "'job' starts empty" in said and "So it runs only there" in said
    job.expect(("v1", "a", 1), ("v1", "a", 2))
    saved, first = job.command("savepoint", "job").strip(), described(dev)
    assert first["savepoint_requested"] is None
    assert "no earlier version" in job.command("rollback", "job", fails=True)

    assert "pass --drop-state count" in job.jar("v2 renamed", "--replace", fails=True)
    elsewhere = f"-cstorm.state.url={tmp_path}/elsewhere"
    assert "where the state is not" in job.jar("v2", "--replace", elsewhere, fails=True)
    (job.project / "requirements.txt").write_text("--no-index\nmissing-thing\n")
    said = job.jar("v2", "--replace", fails=True)
    assert "missing-thing" in said and "The one before it is running" in said
    (job.project / "requirements.txt").unlink()
    assert described(dev)["workers"] == first["workers"]

    job.command("rebalance", "job", "-e", "count=3")
    wait_for(lambda: described(dev)["components"]["count"]["executors"] == 3)
    said = job.jar("v2", "--replace")
    assert "To go back: pystorm rebalance job -e count=3\n" in said
    assert re.search(r"resumes from checkpoint \d+ of 20.*\n  'words' is at {'line': 3}", said)
    assert re.search(r"The pause was \d+\.\d s", said)
    job.feed("a")
    job.expect(("v2", "a", 3))
    said = job.jar("v3 broken", "--replace", "--fresh", fails=True)
    assert "a typo" in said and "The one before it is running" in said
    job.feed("a")
    job.expect(("v2", "a", 4))
    assert [count for _, _, count in job.output()] == [1, 2, 3, 4]

    assert "{'line': 3}" in job.command("rollback", "job")
    job.expect(("v1", "a", 3), ("v1", "a", 4))
    assert "Guarantee: exactly-once. Every spout" in job.command("describe", "job")

    job.command("kill", "job")
    said = job.command("describe", "job", fails=True)
    assert re.search(r"Checkpoint: \d+, [\d.]+ s old, took .*s, \d+ bytes", said)
    last = job.command("savepoint", "job").strip()
    job.command("savepoint", "job", "--delete", last)
    listed = json.loads(job.command("savepoint", "job", "--list", "--json"))
    assert listed[0]["id"] == saved and last not in [each["id"] for each in listed]
    assert f"Did you mean '{saved}'" in job.jar("v4", "--from-savepoint", saved[:-1], fails=True)
    job.jar("v4 renamed", "--from-savepoint", saved, "--drop-state", "count")
    job.expect(("v4", "a", 1), ("v4", "a", 2))

    assert list((daemon.folder / "state/job/dead-letters/kept").iterdir())
    job.command("kill", "job", "--purge")
    assert not (daemon.folder / "state/job").exists()
    assert "Did you mean 'job'" in job.command("kill", "jobb", "--purge", fails=True)


def test_upgrades_outlast_nimbus_and_checkpoints_outlast_zookeeper_too(tmp_path):
    zookeeper = ZooKeeper(tmp_path / "zookeeper")
    with closing(Cluster(tmp_path / "cluster", [zookeeper])) as hosts, ThreadPoolExecutor() as pool:
        hosts.daemons.append(zookeeper.start())
        wait_for(zookeeper.serving)
        nimbus, job = hosts.nimbus(), Job(tmp_path, hosts.options)
        for _ in range(2):
            hosts.supervisor(**{"storm.state.url": str(tmp_path / "shared")})
        job.feed("a", "b")
        assert "runs only there" not in job.jar("v1")
        assert len(supervisors_of(hosts)) == 2
        job.expect(("v1", "a", 1), ("v1", "b", 1))

        def replace_while_nimbus_restarts(version, stage, outcome):
            (job.data / "go").unlink(missing_ok=True)
            before = described(hosts)["upgrade"]
            command = pool.submit(job.jar, version, "--replace")
            wait_for(
                lambda: (now := described(hosts)["upgrade"]) != before and now["stage"] in stage
            )
            nimbus.stop()
            (job.data / "go").touch()
            nimbus.start()
            wait_for(lambda: described(hosts).get("upgrade", {}).get("stage") == outcome, 60)
            command.exception()  # It may or may not have had the patience.

        replace_while_nimbus_restarts("v2 held", ("draining", "starting"), "done")
        replace_while_nimbus_restarts("v3 held broken", ("starting",), "failed")
        assert "a typo" in described(hosts)["upgrade"]["error"]
        job.feed("a")
        job.expect(("v2", "a", 2))
        wait_for(lambda: all(worker["ready"] for worker in described(hosts)["workers"]))
        workers = described(hosts)["workers"]

        nimbus.stop()
        zookeeper.stop()
        for count, worker in enumerate(workers, 2):
            job.feed("b")
            job.expect(("v2", "b", count))
            os.killpg(worker["pid"], signal.SIGKILL)
        job.feed("a")
        job.expect(("v2", "a", 3))
        counts = sorted(row[1:] for row in job.output())
        assert counts == [(word, count) for word in "ab" for count in (1, 2, 3)]


def test_a_topology_stays_with_its_state_and_never_starts_empty_unasked(hosts, tmp_path):
    hosts.nimbus()
    owner, job = hosts.supervisor(), Job(tmp_path, hosts.options)
    job.feed("a")
    job.jar("v1")
    other = hosts.supervisor(slots=4)
    job.expect(("v1", "a", 1))
    job.command("kill", "job")
    assert "resumes from" in job.jar("v1")
    assert supervisors_of(hosts) == {owner.id}

    stop_host(hosts, owner)
    wait_for(lambda: f"is in {owner.folder}/state on" in described(hosts)["cause"])
    assert (described(hosts)["health"], described(hosts)["workers"]) == ("stalled", [])
    job.feed("a")
    owner.start()
    job.expect(("v1", "a", 2))

    # As if a disk had been unmounted.
    (owner.folder / "state").rename(owner.folder / "away")
    wait_for(lambda: not described(hosts)["workers"] and not described(hosts)["running"])
    job.command("kill", "job")
    assert "To start empty, pass --fresh" in job.jar("v2", fails=True)
    assert "Not all was deleted" in job.command("kill", "job", "--purge", fails=True)
    assert "starts empty" in job.jar("v2", "--fresh")
    assert supervisors_of(hosts) == {other.id}
    # In another store the txids begin again, so this is not at the end of the output.
    wait_for(lambda: {("v2", "a", 1), ("v2", "a", 2)} <= set(job.output()))
    job.command("kill", "job")

    own = f"-cstorm.state.url={tmp_path}/own"
    assert "runs only there" not in job.jar("v3", own)
    assert supervisors_of(hosts) == {owner.id, other.id}
    job.command("kill", "job")
    job.command("kill", "job", "--purge")
    assert not (tmp_path / "own/job").exists() and (other.folder / "state/job").exists()


def test_state_in_an_object_store_follows_the_topology_to_any_host(hosts, tmp_path, monkeypatch):
    s3 = S3(tmp_path)
    hosts.daemons.append(s3.daemon)
    own = f"-cstorm.state.url={s3.start().use(monkeypatch)}/state"
    hosts.nimbus()
    first, job = hosts.supervisor(), Job(tmp_path, hosts.options)
    job.feed("a")
    assert "runs only there" not in job.jar("v1", own)
    saved = job.command("savepoint", "job").strip()
    hosts.supervisor()
    stop_host(hosts, first)
    job.feed("a")
    job.expect(("v1", "a", 1), ("v1", "a", 2))
    job.jar("v2", "--replace", own)
    job.feed("a")
    job.expect(("v2", "a", 3))
    assert saved in job.command("savepoint", "job", "--list")
    job.command("kill", "job", "--purge")
    assert "has no checkpoint in s3://" in job.command("savepoint", "job", fails=True)
