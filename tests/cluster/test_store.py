"""One contract for both stores, and what is particular to each."""

import os
import threading
from contextlib import ExitStack, closing

import pytest
from kazoo.client import KazooClient
from kazoo.exceptions import NoAuthError

from daemons import free_port
from pystorm import PystormError
from pystorm.cluster.keys import Keys, WrongSecret, secret_file, store_secret
from pystorm.cluster.records import NimbusRecord
from pystorm.cluster.store import (
    MAX_TRANSACTION_BYTES,
    Change,
    Check,
    Conflict,
    EmbeddedStore,
    Node,
    Unavailable,
)
from pystorm.cluster.tables import Tables
from pystorm.cluster.zookeeper import ZooKeeperStore
from pystorm.topology.settings import Settings
from support import pystorm, wait_for

A, B = "/topologies/a", "/topologies/b"
# Well inside the time after which ZooKeeperStore forgets what it has read, watch or no watch.
WATCH_SECS = 5


@pytest.fixture
def founded(hosts):
    """A store on ZooKeeper that has the record A, under the secret in PYSTORM_HOME."""
    store_secret()
    with closing(hosts.store()) as store:
        store.prepare()
        store.commit(Change(A, b"private", None))
        yield store


@pytest.fixture(params=["embedded", "zookeeper"])
def session(request):
    """Opens another session on the same records."""
    if request.param == "embedded":
        yield EmbeddedStore().another_session
        return
    hosts = request.getfixturevalue("hosts")
    store_secret()
    with ExitStack() as stack:

        def connect():
            store = stack.enter_context(closing(hosts.store()))
            store.prepare()
            return store

        yield connect


@pytest.fixture
def store(session):
    return session()


def test_versions_count_writes_and_start_again_after_a_deletion(store):
    assert (store.get(A), store.children("/topologies")) == (None, [])
    store.commit(Change(B, b"", None), Change(A, b"one", None))
    assert (store.get(A), store.get(B)) == (Node(b"one", 0), Node(b"", 0))
    assert (store.children("/topologies"), store.children("/history")) == (["a", "b"], [])
    store.commit(Change(A, b"one", 0))
    assert store.get(A) == Node(b"one", 1)
    store.commit(Change(A, None, 1))
    assert (store.get(A), store.children("/topologies")) == (None, ["b"])
    store.commit(Change(A, b"two", None))
    assert store.get(A) == Node(b"two", 0)


@pytest.mark.parametrize(
    "wrong",
    [
        pytest.param(Change(A, b"new", None), id="create what exists"),
        pytest.param(Change(A, b"new", 1), id="write another version"),
        pytest.param(Change(A, None, 1), id="delete another version"),
        pytest.param(Change(A, None, None), id="delete what should not exist"),
        pytest.param(Check(A, 1), id="check another version"),
        pytest.param(Change("/history/x", b"new", 0), id="write what is missing"),
        pytest.param(Change("/history/x", None, 0), id="delete what is missing"),
        pytest.param(Check("/history/x", 0), id="check what is missing"),
    ],
)
def test_one_wrong_step_undoes_the_transaction_and_is_named(store, wrong):
    store.commit(Change(A, b"old", None))
    with pytest.raises(Conflict, match=wrong.path):
        store.commit(Change(B, b"before", None), wrong, Change("/history/y", b"after", None))
    assert (store.get(A), store.get(B), store.children("/history")) == (Node(b"old", 0), None, [])


def test_a_check_and_the_deletion_of_nothing_change_nothing(store):
    store.commit(Change(A, b"old", None))
    store.commit(Check(A, 0), Change(B, None, None))
    assert (store.get(A), store.get(B)) == (Node(b"old", 0), None)


def test_rival_writers_lose_no_update(session):
    def count(store):
        for _ in range(20):
            while True:
                node = store.get(A)
                try:
                    store.commit(Change(A, node.data + b"+", node.version))
                    break
                except Conflict:
                    pass

    store = session()
    store.commit(Change(A, b"", None))
    threads = [threading.Thread(target=count, args=(session(),)) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    wait_for(lambda: store.get(A) == Node(b"+" * 60, 60))


def test_an_ephemeral_record_ends_with_the_session_that_made_it(session):
    owner, other = session(), session()
    owner.commit(Change(A, b"", None, ephemeral=True), Change(B, b"", None))
    other.commit(Change(A, b"written by another", 0))
    owner.close()
    wait_for(lambda: other.children("/topologies") == ["b"], WATCH_SECS)


def test_a_claimed_record_outlasts_its_former_owner(session):
    old, new, record = session(), session(), NimbusRecord("id", "host:1")
    for store in (old, new):
        store.commit(*Tables(store).nimbuses.claim("host:1", record))
    old.close()
    third = Tables(session())
    assert third.nimbuses.all() == {"host:1": record}
    new.close()
    wait_for(lambda: not third.nimbuses.all(), WATCH_SECS)


def test_a_reader_is_woken_and_then_sees_each_kind_of_change(session):
    reader, writer, woken = session(), session(), threading.Event()
    reader.watch(woken.set)

    def look():
        woken.clear()
        return reader.get(A), reader.children("/topologies")

    assert look() == (None, [])
    for change, expected in [
        (Change(A, b"one", None), (Node(b"one", 0), ["a"])),
        (Change(A, b"two", 0), (Node(b"two", 1), ["a"])),
        (Change(A, None, 1), (None, [])),
        (Change(A, b"three", None), (Node(b"three", 0), ["a"])),
    ]:
        writer.commit(change)
        assert woken.wait(WATCH_SECS)
        while look() != expected:
            assert woken.wait(WATCH_SECS)


def test_reading_during_a_burst_of_writes_leaves_nothing_stale(session):
    reader, writer = session(), session()

    def write():
        for _ in range(50):
            writer.commit(Change(A, b"", None))
            writer.commit(Change(A, None, 0))
        writer.commit(Change(A, b"last", None))

    thread = threading.Thread(target=write)
    thread.start()
    wait_for(lambda: reader.get(A) == Node(b"last", 0) or not thread.is_alive())
    thread.join()
    wait_for(lambda: reader.get(A) == Node(b"last", 0), WATCH_SECS)


def test_the_size_limit_covers_the_whole_transaction_and_spares_the_session(store):
    half = os.urandom(MAX_TRANSACTION_BYTES // 2)
    with pytest.raises(PystormError, match="Use fewer components"):
        store.commit(Change(A, half, None), Change(B, half, None))
    store.commit(Change(A, half, None), Change(B, half[1000:], None))
    assert store.get(A).data == half


def test_the_embedded_store_keeps_all_but_ephemerals_through_a_restart(tmp_path):
    file = tmp_path / "new folder" / "store"
    crashed = EmbeddedStore(file)
    crashed.commit(Change(A, b"one", None), Change(B, b"", None, ephemeral=True))
    crashed.commit(Change(A, b"two", 0))
    again = EmbeddedStore(file)
    assert (again.get(A), again.get(B)) == (Node(b"two", 1), None)


def test_a_damaged_file_is_named(tmp_path):
    (tmp_path / "store").write_bytes(b"\x85junk")
    with pytest.raises(PystormError, match="store is damaged"):
        EmbeddedStore(tmp_path / "store")


def test_an_absent_zookeeper_is_named():
    port = free_port()
    with pytest.raises(Unavailable, match=f"does not answer at 127.0.0.1:{port}"):
        ZooKeeperStore(Settings(zookeeper_port=port), None, wait_secs=0.1)


def test_an_anonymous_client_can_neither_read_nor_write(founded, hosts, zookeeper):
    root = hosts.config["storm.zookeeper.root"] + "/pystorm"
    client = KazooClient(f"127.0.0.1:{zookeeper.port}")
    client.start(30)
    try:
        for attempt, *arguments in [
            (client.get_children, root),
            (client.get_children, root + "/topologies"),
            (client.get, root + A),
            (client.set, root + A, b""),
            (client.delete, root + A),
            (client.create, root + B),
            (client.delete, root + "/history"),
            (client.delete, root),
        ]:
            with pytest.raises(NoAuthError):
                attempt(*arguments)
    finally:
        client.stop()
        client.close()


def test_zookeepers_login_alone_can_neither_read_nor_forge(founded, hosts, zookeeper):
    root = hosts.config["storm.zookeeper.root"] + "/pystorm"
    login = [("digest", f"pystorm:{Keys().zookeeper_password}")]
    client = KazooClient(f"127.0.0.1:{zookeeper.port}", auth_data=login)
    client.start(30)
    try:
        sealed, _ = client.get(root + A)
        client.set(root + A, b"forged")
        client.create(root + B, sealed)
    finally:
        client.stop()
        client.close()

    assert b"private" not in sealed
    with closing(hosts.store()) as store:
        for path in (A, B):
            with pytest.raises(PystormError, match="not written with the cluster's secret"):
                store.get(path)


def test_another_secret_can_neither_read_nor_write(founded, hosts):
    store_secret(replace=True)
    with closing(hosts.store()) as other:
        for attempt, *arguments in [
            (other.prepare,),
            (other.children, "/topologies"),
            (other.get, A),
            (other.commit, Change(A, b"", 0)),
            (other.commit, Change(A, None, 0)),
            (other.commit, Change(B, b"", None)),
        ]:
            with pytest.raises(WrongSecret):
                attempt(*arguments)
    assert (founded.get(A), founded.get(B)) == (Node(b"private", 0), None)


@pytest.mark.parametrize("daemon", ["nimbus", "supervisor"])
def test_a_daemon_without_the_secret_exits_and_makes_no_other(founded, hosts, daemon):
    hosts.config["nimbus.seeds"] = ["127.0.0.1"]
    store_secret(replace=True)
    done = pystorm(daemon, *hosts.options(), timeout=20)
    assert done.returncode and "wrong secret" in done.stderr and "Traceback" not in done.stderr

    secret_file().unlink()
    done = pystorm(daemon, *hosts.options(), timeout=20)
    assert done.returncode and "no cluster secret" in done.stderr
    assert "pystorm secret import" in done.stderr
    assert not secret_file().exists()
