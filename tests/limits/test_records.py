"""The limit of a topology's records in ZooKeeper, from both sides."""

import random
import re
from functools import partial

import pytest
from msgspec.structs import replace

from pystorm import PystormError
from pystorm.cluster.messages import Observation
from pystorm.cluster.records import Patience, Status, SupervisorRecord, TopologyRecord
from pystorm.cluster.store import EmbeddedStore
from pystorm_nimbus import lifecycle
from pystorm_nimbus.master import Master
from support import Pass, Rows, chain


@pytest.fixture
def master():
    master = Master(EmbeddedStore(), lambda id: Observation())
    supervisor = SupervisorRecord("host", "host", tuple(range(1000)))
    master.tables.commit(master.tables.supervisors.put("host", supervisor))
    return master


def draft(length=1, executors=2, workers=1, seed=0):
    """Its spout has a field with a name of twice that `length`, which compresses badly."""
    spout = Rows(outputs=[f"f{random.Random(seed).randbytes(length).hex()}"])
    plan = chain(spout, Pass(), parallelism=executors - 1).plan()
    return TopologyRecord("test", "", Status.ACTIVE, plan, workers, 30, 0)


def refused_size(attempt):
    with pytest.raises(PystormError, match="the limit is 900,000") as refusal:
        attempt()
    return int(re.search(r"take ([\d,]+) bytes", str(refusal.value))[1].replace(",", ""))


def test_the_largest_topology_has_room_for_its_history_and_its_end(master):
    # Records are compressed, and hold random ids, so the limit is found to some hundred bytes.
    length = 800_000
    while (size := refused_size(partial(master.submit, draft(length)))) > 900_200:
        length -= (size - 900_100) // 2
    assert not master.tables.topologies.all()

    master.submit(draft(length - 300))
    for number in range(5):
        note = random.Random(number).randbytes(1000).hex()
        master.update("test", partial(lifecycle.set_active, active=number % 2), note, 1)
    master.update("test", lambda old: lifecycle.kill(old, 0, 2), "killed", 2)
    for now in 3, 4:
        master.reconcile(now)
    assert not master.tables.topologies.all()


def test_an_upgrade_counts_both_versions_and_the_new_ones_executors(master):
    old = master.submit(draft(300_000))
    large = draft(300_000, executors=50_000, workers=1000, seed=1)

    refused_size(lambda: master.upgrade(old.id, large, Patience(), "", (), 1))
    assert master.find("test").stage is None

    new = master.upgrade(old.id, draft(300_000, seed=1), Patience(), "", (), 1)
    assert master.find("test").successor.id == new.id


def test_a_rebalance_that_could_not_be_stored_is_refused_while_the_topology_runs(master):
    given = draft(600_000)
    master.submit(replace(given, plan=replace(given.plan, checkpointed=True)))

    def rebalance(workers, executors):
        change = partial(lifecycle.rebalance, workers=workers, executors={"bolt1": executors})
        master.update("test", partial(change, wait_secs=0, now=1), "rebalanced", 1)

    refused_size(lambda: rebalance(1000, 50_000))
    assert master.find("test").status is Status.ACTIVE

    rebalance(10, 500)
    assert master.find("test").status is Status.REBALANCING
