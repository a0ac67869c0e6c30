import pytest

from hdfs_server import Hdfs
from pystorm import LocalCluster


@pytest.fixture(autouse=True)
def home(tmp_path_factory, monkeypatch):
    """No test sees the user's own settings or state."""
    path = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("PYSTORM_HOME", str(path))
    monkeypatch.setenv("HOME", str(path))
    return path


@pytest.fixture
def cluster():
    with LocalCluster() as running:
        yield running


@pytest.fixture
def processes():
    with LocalCluster(processes=True) as running:
        yield running


@pytest.fixture(scope="session")
def hdfs(tmp_path_factory):
    """Each test keeps to paths of its own. One that stops the server starts it again."""
    server = Hdfs(tmp_path_factory.mktemp("hdfs"))
    try:
        yield server.start()
    finally:
        server.stop()
