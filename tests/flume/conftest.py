import pytest

from hdfs_server import Hdfs


@pytest.fixture(scope="package")
def hdfs(tmp_path_factory):
    server = Hdfs(tmp_path_factory.mktemp("hdfs"))
    try:
        yield server.start()
    finally:
        server.stop()
