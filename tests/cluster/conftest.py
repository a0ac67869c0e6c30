from contextlib import closing

import pytest

from daemons import Cluster, ZooKeeper
from support import wait_for


@pytest.fixture(scope="session")
def zookeeper(tmp_path_factory):
    """Shared by tests, each under its own root. A test that kills ZooKeeper starts its own."""
    server = ZooKeeper(tmp_path_factory.mktemp("zookeeper")).start()
    try:
        wait_for(server.serving)
        yield server
    finally:
        server.stop()


@pytest.fixture
def hosts(tmp_path, zookeeper):
    """A cluster on ZooKeeper, with no daemon yet."""
    with closing(Cluster(tmp_path / "cluster", [zookeeper])) as cluster:
        yield cluster


@pytest.fixture
def dev(tmp_path):
    """A cluster on the embedded store, with no daemon yet."""
    with closing(Cluster(tmp_path / "cluster")) as cluster:
        yield cluster
