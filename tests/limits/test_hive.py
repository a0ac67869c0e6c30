"""Hive's limits, from both sides."""

from pathlib import Path

import pytest

from hive_client import Client, put
from pystorm.sql.errors import SqlError


@pytest.fixture
def hive(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Client() as client:
        yield client


def test_a_tables_name(hive):
    name = "n" * 100
    assert hive(f"CREATE TABLE {name} AS SELECT 7 AS a; SELECT a FROM {name}") == [(7,)]

    with pytest.raises(SqlError, match="up to 100 letters"):
        hive(f"CREATE TABLE {name}n (a INT)")


def test_header_lines(hive):
    skip = "TBLPROPERTIES ('skip.header.line.count' = '{}')"
    hive.table("a INT", "title\n" * 1000 + "7\n", more=skip.format(1000))
    assert hive("SELECT a FROM t") == [(7,)]

    with pytest.raises(SqlError, match="from 0 to 1000"):
        hive.table("a INT", "", name="more", more=skip.format(1001))


def test_nesting_in_delimited_text(hive):
    """The row is a level too."""

    def create(name, levels):
        hive.table("a " + "ARRAY<" * (levels - 1) + "INT" + ">" * (levels - 1), "7\n", name=name)

    create("t", 24)
    assert hive(f"SELECT a{'[0]' * 23} FROM t") == [(7,)]

    with pytest.raises(SqlError, match="nests 24 deep at most"):
        create("deeper", 25)


def test_a_line(hive):
    hive.table("a STRING", "first\n")
    for size, length in (64 << 20, 64 << 20), ((64 << 20) + 1, None):
        path = put("t/long", b"x" * size + b"\nlast\n")

        assert set(hive("SELECT length(a) FROM t")) == {(5,), (length,), (4,)}
        assert hive.warned("over 64 MiB") == (length is None)
        path.unlink()


def insert_partitions(hive, count):
    hive.table("n INT", "".join(f"{n}\n" for n in range(count)))
    hive("CREATE TABLE parts (n INT) PARTITIONED BY (d INT) LOCATION 'parts'")
    hive("INSERT INTO parts SELECT n, n FROM t")


@pytest.mark.slow
def test_as_many_partitions_as_an_insert_may_write(hive):
    insert_partitions(hive, 20_000)

    assert len(hive("SHOW PARTITIONS parts")) == 20_000
    assert hive("SELECT n FROM parts WHERE d = 19999") == [(19_999,)]


def test_one_partition_more_changes_nothing(hive):
    with pytest.raises(SqlError, match="more than 20,000 partitions"):
        insert_partitions(hive, 20_001)

    assert hive("SHOW PARTITIONS parts") == []
    assert list(Path("parts").iterdir()) == []
