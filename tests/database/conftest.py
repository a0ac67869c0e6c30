import sqlite3
from contextlib import closing
from itertools import count

import psycopg
import pytest

from postgres_server import PostgresServer

_numbers = count()


class Db:
    """An empty database. Calling it runs a statement, and returns the rows."""

    def __init__(self, url, connect):
        self.url, self.connect = url, connect

    def __call__(self, statement):
        with closing(self.connect()) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else []


@pytest.fixture(scope="session")
def server():
    with closing(PostgresServer()) as server:
        yield server.start()


@pytest.fixture
def postgres(server):
    name = f"test{next(_numbers)}"
    with psycopg.connect(server.url(), autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name}")
    return Db(server.url(name), lambda: psycopg.connect(server.url(name), autocommit=True))


@pytest.fixture
def sqlite(tmp_path):
    path = tmp_path / "test.db"
    return Db(f"sqlite:///{path}", lambda: sqlite3.connect(path, timeout=30, isolation_level=None))


@pytest.fixture(params=["sqlite", "postgres"])
def db(request):
    return request.getfixturevalue(request.param)
