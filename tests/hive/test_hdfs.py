import gzip

import pytest

from hive_client import COMMAS, put
from pystorm.sql.errors import SqlError
from pystorm.sql.hive import files, pieces


def upload(place, data):
    files.system(place).write(place, [data])


def names(place):
    return [entry.name for entry in files.system(place).entries(place)]


def test_a_warehouse_on_hdfs(hive, hdfs, monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_BYTES", 1000)
    numbers = "".join(f"{n}\r\n" for n in range(1000))
    put("local.txt", numbers)
    upload(f"{hdfs.url}/in/a.gz", gzip.compress(numbers.encode()))
    upload(f"{hdfs.url}/bin/s.sh", b"#!/bin/sh\nwc -l\n")
    hive(
        f"SET fs.defaultFS={hdfs.url}; CREATE TABLE t (n INT);"
        "CREATE TABLE p (n INT) PARTITIONED BY (d STRING)"
    )

    hive("LOAD DATA LOCAL INPATH 'local.txt' INTO TABLE t; LOAD DATA INPATH '/in' INTO TABLE t")
    assert (
        hive("SELECT count(*), sum(n) FROM t") == [(2000, 999_000)]
        and names(f"{hdfs.url}/in") == []
    )
    hive(
        "FROM t INSERT OVERWRITE TABLE t SELECT max(n) INSERT INTO p SELECT n, concat('#:', n % 2)"
    )
    assert hive("SELECT count(*) FROM p WHERE d = '#:1'") == [(1000,)]
    assert names(f"{hdfs.url}/user/hive/warehouse/p") == ["d=%23%3A0", "d=%23%3A1"]
    assert hive(f"ADD FILE {hdfs.url}/bin/s.sh; FROM p MAP n USING 's.sh' AS n DOUBLE") == [(2000,)]
    assert hive("DROP TABLE p; SELECT * FROM t") == [(999,)]
    assert names(f"{hdfs.url}/user/hive/warehouse") == ["t"]


def test_a_failed_commit_on_hdfs_is_undone_even_if_only_later(hive, hdfs, monkeypatch):
    folder = f"{hdfs.url}/logs"
    upload(f"{folder}/a", b"1,x\n")
    upload(f"{folder}/b.tmp", b"2,y\n")
    hive(f"CREATE EXTERNAL TABLE t (n INT, s STRING) {COMMAS} LOCATION '{folder}/'")
    kind = type(files.system(folder))
    rename = kind.rename

    def only_out_of_the_table(self, source, target):
        if ".pystorm" in source:
            raise ConnectionError("The NameNode has gone.")
        rename(self, source, target)

    with monkeypatch.context() as patch, pytest.raises(SqlError, match="has gone"):
        patch.setattr(kind, "rename", only_out_of_the_table)
        hive("INSERT OVERWRITE TABLE t VALUES (3, 'z')")

    assert "a" not in names(folder)
    assert hive("SELECT * FROM t") == [(1, "x")] and names(folder) == ["a", "b.tmp"]


def test_load_moves_between_file_systems(hive, hdfs):
    upload(f"{hdfs.url}/from/a", b"1\n")

    hive("CREATE TABLE t (n INT)")
    rows = hive(f"LOAD DATA INPATH '{hdfs.url}/from/a' INTO TABLE t; SELECT * FROM t")

    assert (rows, names(f"{hdfs.url}/from")) == ([(1,)], [])
