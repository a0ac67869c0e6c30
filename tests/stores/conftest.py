import os

import pytest

from s3_server import S3


@pytest.fixture(scope="package")
def s3(tmp_path_factory):
    server = S3(tmp_path_factory.mktemp("s3"))
    try:
        yield server.start()
    finally:
        server.stop()


@pytest.fixture(params=["folder", "hdfs", "s3"])
def url(request, tmp_path, monkeypatch):
    """Of a folder that does not exist yet. "fsspec" is a file system with real folders."""
    match request.param:
        case "hdfs":
            return f"{request.getfixturevalue('hdfs').url}/{os.urandom(4).hex()}/out"
        case "s3":
            return f"{request.getfixturevalue('s3').use(monkeypatch)}/out"
        case "memory":
            return f"memory://{os.urandom(4).hex()}/out"
        case "fsspec":
            return f"local://{tmp_path}/out"
    return str(tmp_path / "out")
