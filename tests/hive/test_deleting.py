from pathlib import Path

import pytest

from hive_client import put
from pystorm.sql.errors import SqlError


@pytest.mark.parametrize("external", ["logs", "logs/a", "logs/a/b", "link"])
def test_drop_keeps_the_files_that_an_external_table_reads(hive, external):
    put("logs/a/b/data", "1\n")
    Path("link").symlink_to("logs")
    hive(f"CREATE EXTERNAL TABLE e (n INT) LOCATION '{external}'")

    hive("CREATE TABLE m (n INT) LOCATION 'logs/a'; DROP TABLE m")

    assert hive.warned("were kept", "default.e")
    assert hive("SELECT n FROM e") == [(1,)]


def test_drop_keeps_the_working_folder(hive, monkeypatch):
    monkeypatch.chdir(put("project/notes", "mine").parent)

    hive("CREATE TABLE t (s STRING) LOCATION '.'; DROP TABLE t")

    assert hive.warned("working folder") and Path("notes").exists()


def test_dropping_a_partition_keeps_the_files_of_the_others(hive):
    hive("CREATE TABLE t (n INT) PARTITIONED BY (d INT); INSERT INTO t VALUES (1, 1), (2, 2)")
    hive("ALTER TABLE t ADD PARTITION (d=3) LOCATION 'd=1' PARTITION (d=4) LOCATION '.'")

    with pytest.raises(SqlError, match="holds the partition d="):
        hive("TRUNCATE TABLE t PARTITION (d=4)")
    hive("ALTER TABLE t DROP PARTITION (d=3), PARTITION (d=4)")

    assert hive("SELECT * FROM t ORDER BY n") == [(1, 1), (2, 2)]


@pytest.mark.parametrize(
    "statement",
    [
        "INSERT OVERWRITE TABLE t SELECT 2",
        "LOAD DATA LOCAL INPATH 'new' OVERWRITE INTO TABLE t",
        "TRUNCATE TABLE t",
    ],
)
def test_emptying_spares_other_tables_and_files_that_are_being_written(hive, statement):
    put("new", "2\n")
    for name in ("a/old", "a/open.tmp", "b/old", "b/_SUCCESS"):
        put(f"t/{name}", "1\n")
    hive("CREATE TABLE t (n INT) LOCATION 't'; CREATE EXTERNAL TABLE e (n INT) LOCATION 't/b'")

    with pytest.raises(SqlError, match=r"holds the table default\.e"):
        hive(statement)
    assert hive("SELECT n FROM t") == [(1,), (1,)]
    hive(f"DROP TABLE e; {statement}")

    assert hive("SELECT n FROM t WHERE n = 1") == []
    assert Path("t/a/open.tmp").exists() and not Path("t/b").exists()
