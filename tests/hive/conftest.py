import pytest

from hive_client import Client


@pytest.fixture
def hive(home, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Client() as client:
        yield client


@pytest.fixture
def warehouse(home):
    return home / "hive/warehouse"
