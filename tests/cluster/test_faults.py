"""Parts of a cluster are killed and frozen while tracked tuples flow."""

import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import cloudpickle
import psutil
import pytest

from daemons import Cluster, ZooKeeper, ensemble
from pystorm import Bolt, Client, Spout
from pystorm.cluster.keys import Keys
from pystorm.cluster.rpc import Connection, NotLeader
from pystorm.cluster.store import Unavailable
from support import chain, lines_of, wait_for

_PACE_SECS = 0.01


class Source(Spout):
    """Counts for ever. Like a queue's reader, it resumes at the first number that is not acked."""

    outputs = ["value"]

    def __init__(self, folder):
        self.folder = folder

    def initialize(self, conf, context):
        self.emitted, self.acked = (
            open(self.folder / name, "a", buffering=1)  # noqa: SIM115
            for name in ("emitted", "acked")
        )
        done = set(map(int, (self.folder / "acked").read_text().split()))
        self.todo = (number for number in range(sys.maxsize) if number not in done)
        self.failed, self.due = [], 0

    def next_tuple(self):
        if time.monotonic() >= self.due:
            self.due = time.monotonic() + _PACE_SECS
            number = self.failed.pop() if self.failed else next(self.todo)
            self.emitted.write(f"{number}\n")
            self.emit([number], tup_id=number)

    def ack(self, tup_id):
        self.acked.write(f"{tup_id}\n")

    def fail(self, tup_id):
        self.failed.append(tup_id)

    def deactivate(self):
        (self.folder / "deactivated").touch()


class Stage(Bolt):
    """Takes its time, so that a fault finds tuples on their way."""

    outputs = ["value"]

    def __init__(self, path):
        self.path = path

    def initialize(self, conf, context):
        self.file = open(self.path, "a", buffering=1)  # noqa: SIM115

    def process(self, tup):
        time.sleep(_PACE_SECS)
        self.file.write(f"{tup.values[0]}\n")
        self.emit(tup.values)


class Clinging(Stage):
    """Python does not exit while this one's thread runs."""

    def initialize(self, conf, context):
        super().initialize(conf, context)
        threading.Thread(target=time.sleep, args=(300,), daemon=False).start()


class Load:
    """A topology whose files show what it has done, whichever daemons are down."""

    def __init__(self, cluster, workers=2, last=Stage):
        self.cluster, self.folder = cluster, cluster.folder / "load"
        (self.folder / "project").mkdir(parents=True)
        stages = Stage(self.folder / "middle"), last(self.folder / "end")
        # Far longer than any wait here: a loss must be noticed, and not merely time out.
        config = {"topology.workers": workers, "topology.message.timeout.secs": 300}
        topology = chain(Source(self.folder), *stages, parallelism=3, config=config)
        # Workers cannot import a test's module.
        cloudpickle.register_pickle_by_value(sys.modules[__name__])
        with cluster.client() as client:
            client.submit("load", topology, project=self.folder / "project")
        self.flows()

    def numbers(self, name):
        return set(map(int, lines_of(self.folder / name)))

    def flows(self):
        """All that has been emitted so far, and some more, is acked after reaching the end."""
        owed = set(range(max(self.numbers("emitted"), default=0) + 20))
        wait_for(lambda: owed <= self.numbers("acked"))
        acked = self.numbers("acked")
        assert acked <= self.numbers("middle") & self.numbers("end")

    def describe(self):
        with self.cluster.client() as client:
            return client.describe("load")

    def workers(self, count=2, without=()):
        """Each one's supervisor by its pid, once all run and none has an id or pid in `without`."""

        def settled():
            with suppress(Unavailable):
                workers = self.describe()["workers"]
                pids = {each["pid"]: each["supervisor"] for each in workers if each["ready"]}
                gone = {*pids, *pids.values()} & set(without)
                return len(pids) == len(workers) == count and not gone and pids
            return None

        return wait_for(settled)

    def history(self):
        return [event["what"] for event in self.describe()["history"]]


def pids_on(supervisor, workers):
    return [pid for pid, id in workers.items() if id == supervisor.id]


def send(number, *pids):
    for pid in pids:
        os.kill(pid, number)


def running(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def leads(nimbus):
    with suppress(Unavailable), Connection(Keys(), f"127.0.0.1:{nimbus.port}") as connection:
        return connection.call("summaries") is not None
    return False


@pytest.fixture
def own_zookeeper(tmp_path):
    """A cluster, and a ZooKeeper that it shares with no other test."""
    server = ZooKeeper(tmp_path / "zookeeper")
    with closing(Cluster(tmp_path / "cluster", [server])) as cluster:
        cluster.daemons.append(server.start())
        wait_for(server.serving)
        yield cluster, server


def test_each_worker_is_killed_in_turn_and_then_both(hosts):
    hosts.nimbus(), hosts.supervisor(), hosts.supervisor()
    load = Load(hosts)
    for victim in load.workers():
        others = load.workers().keys() - {victim}
        send(signal.SIGKILL, victim)
        load.flows()
        assert others < load.workers(without=[victim]).keys()
    send(signal.SIGKILL, *load.workers())
    load.flows()
    wait_for(lambda: load.history() == ["submitted", *["worker died"] * 4])


def test_workers_outlive_their_supervisor_and_are_adopted(hosts):
    _, supervisor = hosts.nimbus(), hosts.supervisor()
    load = Load(hosts)
    workers = load.workers()
    supervisor.stop()
    wait_for(lambda: supervisor.id not in hosts.supervisor_ids())
    with hosts.client() as client:
        client.deactivate("load")
        wait_for((load.folder / "deactivated").exists)
        client.activate("load")
    load.flows()
    supervisor.start()
    wait_for(lambda: supervisor.id in hosts.supervisor_ids())
    load.flows()
    assert (load.workers(), load.history()) == (workers, ["submitted", "deactivated", "activated"])

    # This time its old session is still there.
    supervisor.stop()
    supervisor.start()
    wait_for(lambda: supervisor.output().count("has joined") == 3)
    load.flows()
    assert all(map(running, workers))
    victim, survivor = workers
    send(signal.SIGKILL, victim)
    load.flows()
    assert survivor in load.workers(without=[victim])


def test_a_standby_takes_over_and_has_the_code(hosts):
    leader, standby, first = hosts.nimbus(), hosts.nimbus(), hosts.supervisor()
    load = Load(hosts)
    workers = load.workers()
    assert leads(leader) and not leads(standby)
    leader.stop()
    load.flows()
    assert load.workers() == workers and leads(standby)

    first.stop()
    send(signal.SIGKILL, *workers)
    wait_for(lambda: load.describe()["health"] == "stalled")
    second = hosts.supervisor()
    load.flows()
    assert set(load.workers().values()) == {second.id}


def test_a_frozen_leader_is_deposed_and_changes_nothing(hosts):
    leader, standby, _ = hosts.nimbus(), hosts.nimbus(), hosts.supervisor()
    load = Load(hosts)
    workers = load.workers()
    address = f"127.0.0.1:{leader.port}"
    with Connection(Keys(), address) as connection, ThreadPoolExecutor() as pool:
        connection.call("summaries")
        leader.send(signal.SIGSTOP)
        wait_for(lambda: psutil.Process(leader.process.pid).status() == psutil.STATUS_STOPPED)
        # It finds this waiting as it wakes, before it can have heard that it is deposed.
        late = pool.submit(connection.call, "kill", name="load", wait_secs=0, timeout=60)
        wait_for(lambda: leads(standby))
        load.flows()
        leader.send(signal.SIGCONT)
        assert isinstance(late.exception(), Unavailable)

        def points_to_the_new_leader():
            with pytest.raises(Unavailable) as refusal:
                connection.call("kill", name="load", wait_secs=0)
            return refusal.type is NotLeader and str(refusal.value).endswith(f":{standby.port}")

        wait_for(points_to_the_new_leader)
    load.flows()
    assert (load.workers(), load.history()) == (workers, ["submitted"])
    standby.stop()
    wait_for(lambda: leads(leader))


def test_only_the_workers_of_a_lost_host_move(hosts):
    _, lost, *_ = hosts.nimbus(), hosts.supervisor(), hosts.supervisor(), hosts.supervisor()
    load = Load(hosts, workers=3)
    before = load.workers(3)
    lost.stop()
    send(signal.SIGKILL, *pids_on(lost, before))
    load.flows()
    after = load.workers(3, without=[lost.id])
    assert before.keys() - after.keys() == set(pids_on(lost, before))


@pytest.mark.parametrize("back", ["with its supervisor", "alone", "alone, to another leader"])
def test_a_reassigned_worker_that_comes_back_stops(hosts, back):
    nimbus, away, _ = hosts.nimbus(), hosts.supervisor(), hosts.supervisor()
    load = Load(hosts)
    (stale,) = pids_on(away, load.workers())
    send(signal.SIGSTOP, away.process.pid, stale)
    workers = load.workers(without=[away.id])
    if back == "alone, to another leader":
        nimbus.stop()
        nimbus.start()
    if back == "with its supervisor":
        send(signal.SIGCONT, away.process.pid)
    else:
        away.stop()
    send(signal.SIGCONT, stale)
    wait_for(lambda: not running(stale))
    load.flows()
    assert load.workers() == workers


def test_a_kill_reaches_workers_whose_supervisor_has_just_died(hosts):
    _, supervisor = hosts.nimbus(), hosts.supervisor()
    workers = Load(hosts, last=Clinging).workers()
    supervisor.stop()
    with hosts.client() as client:
        client.kill("load", wait_secs=0, block=False)
    wait_for(lambda: not any(map(running, workers)))


def test_workers_follow_a_supervisor_to_its_new_address(hosts):
    _, moving, _ = hosts.nimbus(), hosts.supervisor(), hosts.supervisor()
    load = Load(hosts)
    pids = pids_on(moving, load.workers())
    moving.stop()
    send(signal.SIGKILL, *pids)
    moving.command.append("-cstorm.local.hostname=127.0.0.2")
    moving.start()
    load.flows()


def test_a_topology_short_of_slots_spreads_when_they_appear(hosts):
    hosts.nimbus(), hosts.supervisor(slots=1)
    load = Load(hosts, workers=3)
    load.workers(1)
    hosts.supervisor(slots=3)
    assert len(set(load.workers(3).values())) == 2
    load.flows()


def test_data_flows_and_workers_restart_with_nimbus_and_zookeeper_down(own_zookeeper):
    cluster, zookeeper = own_zookeeper
    nimbus, _, _ = cluster.nimbus(), cluster.supervisor(), cluster.supervisor()
    load = Load(cluster)
    victim, survivor = load.workers()
    zookeeper.stop()
    wait_for(lambda: not leads(nimbus))
    load.flows()
    nimbus.stop()
    send(signal.SIGKILL, victim)
    load.flows()

    nimbus.start()
    wait_for(lambda: "Waiting: ZooKeeper does not answer" in nimbus.output())
    zookeeper.start()
    assert survivor in load.workers(without=[victim])
    wait_for(lambda: load.history() == ["submitted", "worker died"])
    load.flows()


def test_nothing_moves_when_every_session_expires_at_once(hosts):
    daemons = hosts.nimbus(), hosts.supervisor(), hosts.supervisor()
    load = Load(hosts)
    workers, pids = load.workers(), [daemon.process.pid for daemon in daemons]
    send(signal.SIGSTOP, *pids)
    with closing(hosts.store()) as store:
        wait_for(lambda: not store.children("/supervisors") + store.children("/nimbuses"))
    load.flows()
    send(signal.SIGCONT, *pids)
    wait_for(lambda: all(each.output().count("has joined") == 2 for each in daemons[1:]))
    wait_for(lambda: daemons[0].output().count("now the leader") == 2)
    assert (load.workers(), load.history()) == (workers, ["submitted"])


def test_a_nimbus_with_an_empty_disk_gets_the_code_from_a_supervisor(hosts):
    first, _ = hosts.nimbus(), hosts.supervisor(slots=1)
    load = Load(hosts)
    first.stop(signal.SIGTERM)
    hosts.nimbus(), hosts.supervisor()
    assert len(set(load.workers().values())) == 2
    load.flows()


def test_daemons_stop_when_asked_though_zookeeper_is_frozen(own_zookeeper):
    cluster, zookeeper = own_zookeeper
    daemons = cluster.nimbus(), cluster.supervisor()
    load = Load(cluster)
    zookeeper.send(signal.SIGSTOP)
    for daemon in daemons:
        daemon.stop(signal.SIGTERM)
        assert daemon.process.returncode == 0 and "Traceback" not in daemon.output()
    load.flows()


def test_a_worker_a_supervisor_the_leader_and_zookeeper_die_together(own_zookeeper):
    cluster, zookeeper = own_zookeeper
    leader, standby = cluster.nimbus(), cluster.nimbus()
    lost, _ = cluster.supervisor(), cluster.supervisor()
    load = Load(cluster)
    workers = load.workers()
    for daemon in (zookeeper, leader, lost):
        daemon.stop()
    send(signal.SIGKILL, *pids_on(lost, workers))
    zookeeper.start()
    load.flows()
    assert len(load.workers(without=[lost.id]).keys() & workers.keys()) == 1
    assert leads(standby)


def test_a_nimbus_that_has_lost_zookeeper_does_not_hide_the_leader(own_zookeeper, hosts):
    cluster, zookeeper = own_zookeeper
    hosts.nimbus()
    cut_off = cluster.nimbus()
    zookeeper.stop()
    wait_for(lambda: not leads(cut_off))
    seeds = cluster.config["nimbus.seeds"] + hosts.config["nimbus.seeds"]
    with Client({"nimbus.seeds": seeds}) as client:
        assert client.list() == []


def test_an_ensemble_loses_its_leading_node(tmp_path):
    servers = ensemble(tmp_path / "zookeeper")
    with closing(Cluster(tmp_path / "cluster", servers)) as cluster:
        cluster.daemons += [server.start() for server in servers]
        wait_for(lambda: all(server.serving() for server in servers), timeout=60)
        cluster.nimbus(), cluster.supervisor(), cluster.supervisor()
        load = Load(cluster)
        workers = load.workers()
        next(server for server in servers if server.mode() == "leader").stop()
        load.flows()
        wait_for(lambda: any(server.mode() == "leader" for server in servers))
        assert load.workers() == workers

        def killed():
            with suppress(Unavailable), cluster.client() as client:
                return not client.list() or client.kill("load", wait_secs=0)
            return False

        wait_for(killed)
        wait_for(lambda: not any(map(running, workers)))
