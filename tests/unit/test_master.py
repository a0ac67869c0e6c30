"""A topology's life on Nimbus, with simulated supervisors and time."""

import pytest

from pystorm import TopologyBuilder
from pystorm.cluster.messages import Checkpointing, Observation, Sighting, WorkerStatus
from pystorm.cluster.records import Home, NimbusRecord, Status, SupervisorRecord, TopologyRecord
from pystorm.cluster.store import Conflict, EmbeddedStore
from pystorm.cluster.tables import Tables
from pystorm.engine.checkpoints import Held, Holding, Start
from pystorm.topology.errors import AlreadyAlive, InvalidTopology, NotAlive, PystormError
from pystorm_nimbus import homes, lifecycle
from pystorm_nimbus.election import Election
from pystorm_nimbus.master import Master
from stateful import Count, Log, keyed
from support import Counting


class Simulation:
    """Unless a test says otherwise, workers never drain, and end as soon as they are unassigned."""

    def __init__(self, supervisors):
        self.store = EmbeddedStore()
        self.tables = Tables(self.store)
        self.seen, self.silent, self.now = Observation(), set(), 0
        self.sessions = {}
        self.restart_nimbus()
        for id in supervisors:
            self.join(id)

    def restart_nimbus(self):
        self.master = Master(self.store, lambda topology_id: self.seen)

    def join(self, id, host=None):
        session = self.sessions[id] = self.store.another_session()
        record = SupervisorRecord(id, host or id, (1, 2, 3))
        session.commit(*Tables(session).supervisors.claim(id, record))

    def leave(self, id):
        self.sessions.pop(id).close()

    def submit(self, executors=2, tasks=None, workers=2, timeout=30, name="test"):
        builder = TopologyBuilder()
        builder.set_spout("spout", Counting(), executors, tasks)
        plan = builder.create_topology().plan()
        draft = TopologyRecord(name, "", Status.ACTIVE, plan, workers, timeout, self.now)
        return self.master.submit(draft)

    def kill(self, wait=None, name="test"):
        self.master.update(name, lambda old: lifecycle.kill(old, wait, self.now), "kill", self.now)

    def rebalance(self, workers=None, **executors):
        def change(old):
            return lifecycle.rebalance(old, workers, executors, None, self.now)

        self.master.update("test", change, "rebalance", self.now)

    def advance(self, secs):
        for _ in range(secs * 4):
            self.now += 0.25
            self.master.reconcile(self.now, self.silent)

    def report(self, done):
        version = self.assignment.version
        status = WorkerStatus(0, 0, version, True, done, False, None, [])
        self.seen = Observation({place.id: status for place in self.places})

    @property
    def status(self):
        record = self.tables.topologies.get("test")
        return record and record.status

    @property
    def assignment(self):
        return self.tables.assignments.get("test")

    @property
    def places(self):
        return self.assignment.workers if self.assignment else ()

    def shares(self):
        return [len(place.executors) for place in self.places]

    def executors(self):
        return sorted(executor for place in self.places for executor in place.executors)

    def retired(self):
        return {place.id for each in self.tables.retired.all().values() for place in each.workers}


def test_a_kill_waits_for_the_message_timeout_and_keeps_the_name_meanwhile():
    cluster = Simulation("ab")
    first = cluster.submit(timeout=20)
    cluster.kill()
    assert cluster.status is Status.KILLED
    cluster.advance(18)
    assert cluster.status is Status.KILLED and cluster.places
    with pytest.raises(AlreadyAlive):
        cluster.submit()
    with pytest.raises(NotAlive):
        cluster.kill(name="other")
    cluster.advance(3)
    assert (cluster.status, cluster.assignment) == (None, None)
    assert cluster.submit().id != first.id


def test_a_given_wait_beats_the_timeout_and_outlasts_nimbus():
    cluster = Simulation("ab")
    cluster.submit(timeout=100)
    cluster.kill(wait=10)
    cluster.advance(5)
    cluster.restart_nimbus()
    cluster.advance(4)
    assert cluster.places
    cluster.advance(2)
    assert (cluster.status, cluster.assignment) == (None, None)


@pytest.mark.parametrize(("request_", "then"), [("kill", None), ("rebalance", Status.ACTIVE)])
def test_a_wait_ends_once_the_workers_have_drained_and_gone(request_, then):
    cluster = Simulation("ab")
    cluster.submit(timeout=100)
    getattr(cluster, request_)()
    waiting = cluster.status
    cluster.report(done=False)
    cluster.advance(1)
    assert cluster.places
    cluster.report(done=True)
    cluster.advance(1)
    assert (cluster.status, cluster.assignment) == (waiting, None)
    cluster.seen = Observation()
    cluster.advance(1)
    assert cluster.status is then


def test_a_rebalance_changes_executors_and_never_tasks():
    cluster = Simulation("abcd")
    cluster.submit(executors=6, tasks=12, workers=3, timeout=30)
    before = cluster.assignment
    assert cluster.shares() == [2, 2, 2]

    cluster.rebalance(workers=6)
    cluster.advance(29)
    assert (cluster.status, cluster.assignment) == (Status.REBALANCING, before)
    cluster.advance(3)
    assert (cluster.status, cluster.shares()) == (Status.ACTIVE, [1] * 6)

    cluster.rebalance(spout=1)
    cluster.advance(32)
    assert (cluster.shares(), cluster.executors()) == ([1], [(1, 12)])

    cluster.rebalance(workers=4, spout=8)
    cluster.advance(32)
    assert cluster.shares() == [2, 2, 2, 2]
    assert [last - first + 1 for first, last in cluster.executors()] == [2, 2, 2, 2, 1, 1, 1, 1]

    with pytest.raises(InvalidTopology):
        cluster.rebalance(spout=0)
    assert cluster.status is Status.ACTIVE


def test_only_workers_with_neither_a_supervisor_nor_an_answer_are_moved():
    cluster = Simulation("ab")
    cluster.submit()
    first, second = before = cluster.places
    assert (first.slot.supervisor, second.slot.supervisor) == ("a", "b")

    # Its supervisor is there to replace it.
    cluster.silent = {first.slot}
    cluster.advance(120)
    assert cluster.places == before

    cluster.silent = set()
    cluster.leave("a")
    cluster.advance(120)
    assert cluster.places == before

    cluster.silent = {first.slot}
    cluster.advance(1)
    assert second in cluster.places and cluster.executors() == [(1, 1), (2, 2)]
    assert [place.slot.supervisor for place in cluster.places] == ["b", "b"]

    cluster.leave("b")
    cluster.silent = {place.slot for place in cluster.places}
    cluster.advance(1)
    assert (cluster.status, cluster.assignment) == (Status.ACTIVE, None)

    cluster.join("c")
    cluster.advance(1)
    assert cluster.executors() == [(1, 1), (2, 2)]
    assert all(place.resumed for place in cluster.places)


def test_a_supervisor_at_a_new_address_gets_new_places():
    cluster = Simulation("ab")
    cluster.submit()
    _, kept = cluster.places
    cluster.join("a", host="elsewhere")
    cluster.advance(1)
    assert kept in cluster.places
    assert {place.host for place in cluster.places} == {"elsewhere", "b"}


def test_a_supervisor_with_a_new_id_takes_over_from_the_old_one_at_its_address():
    cluster = Simulation("ab")
    cluster.submit()
    cluster.leave("a")
    cluster.join("new", host="a")
    cluster.advance(1)
    assert {place.slot.supervisor for place in cluster.places} == {"new", "b"}


@pytest.mark.parametrize(("lost", "kept_secs"), [(False, 600), (True, 86_400)])
def test_unassigned_workers_are_remembered_while_they_may_be_running(lost, kept_secs):
    cluster = Simulation("ab")
    cluster.submit()
    ids = {place.id for place in cluster.places}
    cluster.kill(wait=0)
    cluster.advance(1)
    if lost:
        cluster.leave("a")
    cluster.now += kept_secs - 5
    cluster.advance(1)
    assert cluster.retired() == ids
    cluster.advance(5)
    assert not cluster.retired()


def test_a_deposed_leader_changes_nothing():
    cluster = Simulation("ab")
    session = cluster.store.another_session()
    old = Election(session, NimbusRecord("old", "old:1"))
    new = Election(cluster.store, NimbusRecord("new", "new:1"))
    old.stand(fit=True)
    new.stand(fit=True)
    assert old.fence() and not new.fence()
    cluster.master.fence = [old.fence()]
    cluster.submit()
    before = cluster.assignment

    session.close()
    new.stand(fit=True)
    assert new.fence() and not old.fence()
    cluster.leave("a")
    cluster.silent = {place.slot for place in cluster.places}
    for attempt in (cluster.kill, lambda: cluster.submit(name="other"), lambda: cluster.advance(1)):
        with pytest.raises(Conflict):
            attempt()
    assert (cluster.status, cluster.assignment) == (Status.ACTIVE, before)
    assert list(cluster.tables.topologies.all()) == ["test"]


def stateful(**fields):
    plan = keyed(Log([], ends=False), Count()).plan()
    return TopologyRecord("test", "", Status.ACTIVE, plan, 2, 30, 0, **fields)


def test_a_key_that_pins_the_tasks_during_the_drain_keeps_their_number():
    cluster = Simulation("ab")
    cluster.master.submit(stateful())
    cluster.rebalance(bolt=4)
    pinned = Holding(2, frozenset([Held.STATE]), (("word",),), "the key 'total'", 1, "")
    cluster.seen = Observation(checkpointing=Checkpointing(1, holdings={"bolt": pinned}))
    cluster.advance(32)
    assert (cluster.status, len(cluster.executors())) == (Status.ACTIVE, 3)
    assert "not rescaled" in [event.what for event in cluster.master.history("test").events]


@pytest.mark.parametrize(
    ("used", "known", "start", "outcome"),
    [
        ("", None, Start(), "ab"),
        ("b", None, Start(), "b"),
        ("ab", None, Start(), "in several places"),
        ("ab", "a", Start(), "a"),
        ("b", "gone", Start(), "no running supervisor sees"),
        ("", "gone", Start(savepoint="x"), "no running supervisor sees"),
        ("b", "gone", Start(savepoint="x"), "b"),
        ("b", "gone", Start(fresh=True), "ab"),
    ],
)
def test_a_store_is_chosen_only_where_no_other_may_have_later_state(used, known, start, outcome):
    found = [(SupervisorRecord(id, id, ()), Sighting(id, "/state", id in used)) for id in "ab"]
    arguments = stateful(start=start), known and Home(known, "/state", (known,)), found
    if " " in outcome:
        with pytest.raises(PystormError, match=outcome):
            homes.candidates(*arguments)
    else:
        assert "".join(each.id for each in homes.candidates(*arguments)) == outcome


def test_a_worker_has_at_most_5000_tasks_also_after_a_rebalance():
    cluster = Simulation("ab")
    with pytest.raises(InvalidTopology, match="at most 5,000"):
        cluster.submit(tasks=5001, workers=1)
    cluster.submit(tasks=5001, workers=2)
    with pytest.raises(InvalidTopology, match="at most 5,000"):
        cluster.rebalance(workers=1)
    assert cluster.status is Status.ACTIVE


def test_a_record_that_could_not_be_read_back_is_not_stored():
    cluster = Simulation("ab")
    with pytest.raises(PystormError, match=r"cannot be stored.*timeout_secs"):
        cluster.submit(timeout=float("nan"))
    cluster.submit()
    assert cluster.status is Status.ACTIVE
