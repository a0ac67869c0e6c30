from pathlib import Path

import pytest

from hive_client import JSON, put, serde
from pystorm.sql.errors import SqlError
from pystorm.sql.hive import writing

DEFAULT = "__HIVE_DEFAULT_PARTITION__"


def test_dynamic_overwrite_replaces_only_partitions_that_get_rows(hive):
    hive("CREATE TABLE t (a INT) PARTITIONED BY (y INT, d STRING)")
    hive("INSERT INTO t VALUES (1, 2020, 'x'), (2, 2020, 'y'), (3, 2021, 'x'), (4, 2020, 'x')")

    hive("INSERT OVERWRITE TABLE t PARTITION (y='02020', d) VALUES (5, 'x'), (6, 'z')")
    assert hive("SELECT * FROM t") == [
        (5, 2020, "x"),
        (2, 2020, "y"),
        (6, 2020, "z"),
        (3, 2021, "x"),
    ]

    hive("INSERT OVERWRITE TABLE t PARTITION (y=2020, d='y') SELECT 1 WHERE false")
    hive("ALTER TABLE t DROP PARTITION (d='x'); TRUNCATE TABLE t PARTITION (d='y')")
    assert hive("SHOW PARTITIONS t PARTITION (y=2020)") == [("y=2020/d=y",), ("y=2020/d=z",)]
    assert (hive("SELECT a FROM t"), hive.warnings) == ([(6,)], [])


def test_values_are_escaped_and_empty_ones_go_to_the_default(hive, warehouse):
    hive("CREATE TABLE t (a INT) PARTITIONED BY (d STRING, n INT)")

    hive(
        "INSERT INTO t PARTITION (d, n) VALUES (1, '../b c:é%=', 1), (2, '', NULL), (3, NULL, NULL)"
    )

    assert hive.warned("whose d", f"{DEFAULT}: 2")
    assert (warehouse / "t/d=..%2Fb c%3Aé%25%3D/n=1/000000_0").exists()
    rows = [(1, "../b c:é%=", 1), (2, DEFAULT, None), (3, DEFAULT, None)]
    assert hive("SELECT * FROM t") == rows
    hive(f"CREATE EXTERNAL TABLE u LIKE t LOCATION '{warehouse}/t'; MSCK REPAIR TABLE u")
    assert hive("SELECT * FROM u") == rows


def test_folders_count_once_they_are_registered(hive):
    for name, data in {"t/m=07/a": "1", "t/M=8/a": "2", "t/m=x/a": "3", "other/a": "4"}.items():
        put(name, data)
    hive("CREATE EXTERNAL TABLE t (a INT) PARTITIONED BY (m INT) LOCATION 't'")

    assert hive("SELECT * FROM t") == [] and hive.warned("passed over: 3", "MSCK")
    hive(f"ALTER TABLE t ADD PARTITION (m=9) LOCATION '{Path.cwd()}/other'; MSCK REPAIR TABLE t")
    assert hive.warned("m=x", "left out")
    assert hive("SELECT * FROM t") == [(1, 7), (2, 8), (4, 9)]
    put("new", "5")
    hive("LOAD DATA LOCAL INPATH 'new' OVERWRITE INTO TABLE t PARTITION (m=7)")
    assert hive("INSERT OVERWRITE TABLE t VALUES (6, 9); SELECT * FROM t") == [
        (5, 7),
        (2, 8),
        (6, 9),
    ]
    with pytest.raises(SqlError, match="already has"):
        hive("ALTER TABLE t ADD PARTITION (m=7)")
    with pytest.raises(SqlError, match=r"PARTITION \(m="):
        hive("LOAD DATA LOCAL INPATH 'new' INTO TABLE t")
    hive("ALTER TABLE t DROP PARTITION (m=8), PARTITION (m=9)")
    assert Path("t/M=8/a").exists()


@pytest.mark.parametrize(
    "query",
    [
        "SELECT a FROM t WHERE d = 1",
        "SELECT a FROM t WHERE d + 1 < 3 AND a > 0",
        "SELECT a FROM t WHERE (d = 1 AND a = 1) OR (d = 5 AND a = 2)",
        "SELECT a FROM (SELECT a, d AS e FROM t) s WHERE e IN (1, 3)",
        "SELECT x.a FROM t x JOIN t y ON x.a = y.a AND y.d = 1 WHERE x.d <> 2",
    ],
)
def test_a_filter_keeps_other_partitions_from_being_read(hive, query):
    put("t/d=1/a", '{"a":1}')
    put("t/d=2/a", "this would fail the query")
    hive(f"CREATE EXTERNAL TABLE t (a INT) PARTITIONED BY (d INT) {serde(JSON)} LOCATION 't'")

    assert hive(f"MSCK REPAIR TABLE t; {query}") == [(1,)]
    with pytest.raises(SqlError, match="d=2/a, line 1"):
        hive("SELECT a FROM t WHERE d = 1 OR a = 1")


def test_blank_json_lines_do_not_shift_partition_values(hive):
    for day in (1, 2, 3):
        put(f"t/d={day}/a", "\n" * day + f'{{"a":{day}}}\n\n' * (day - 1))
    hive(f"CREATE EXTERNAL TABLE t (a INT) PARTITIONED BY (d INT) {serde(JSON)} LOCATION 't'")

    assert hive("MSCK REPAIR TABLE t; SELECT d, a FROM t") == [(2, 2), (3, 3), (3, 3)]


def test_too_many_partitions_are_refused(hive, warehouse, monkeypatch):
    monkeypatch.setattr(writing, "MAX_PARTITIONS", 2)
    hive("CREATE TABLE t (a INT) PARTITIONED BY (d INT)")

    with pytest.raises(SqlError, match="more than 2 partitions"):
        hive("INSERT INTO t VALUES (1, 1), (2, 2), (3, 3)")
    assert list((warehouse / "t").iterdir()) == []
    assert hive("INSERT INTO t VALUES (1, 1), (2, 2); SELECT sum(d) FROM t") == [(3,)]


def test_two_partitions_can_share_a_folder(hive):
    hive("CREATE TABLE t (n INT) PARTITIONED BY (d STRING); INSERT INTO t VALUES (1, 'monday')")
    hive("ALTER TABLE t ADD PARTITION (d='latest') LOCATION 'd=monday'")

    assert hive("SELECT * FROM t ORDER BY d") == [(1, "latest"), (1, "monday")]
