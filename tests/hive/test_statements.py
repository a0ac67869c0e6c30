import sqlite3
from contextlib import closing
from pathlib import Path

import pyarrow as pa
import pytest

from hive_client import COMMAS, JSON, Client, put, serde
from pystorm import PystormError
from pystorm.sql.errors import SqlError
from pystorm.sql.hive import HiveSession


def test_tables_last_and_a_query_returns_arrow(hive):
    hive(
        "CREATE TABLE Logs (User STRING COMMENT 'who', `date` DATE, time MAP<STRING,ARRAY<INT>>) "
        "PARTITIONED BY (d INT)"
    )
    hive("INSERT INTO logs PARTITION (d=1) (user) VALUES ('a''b')")

    with HiveSession() as later:
        found = later.query("SELECT L.USER, d + 1 FROM default.LOGS l")
        assert {"logs", "user"} <= set(later.names())
    assert found.equals(pa.table({"user": ["ab"], "_c1": pa.array([2], pa.int32())}))
    assert hive("SHOW TABLES") == hive("SHOW TABLES LIKE 'l*|x'") == [("logs",)]
    assert hive("DESCRIBE logs") == [
        ("user", "string", "who"),
        ("date", "date", ""),
        ("time", "map<string,array<int>>", ""),
        ("d", "int", ""),
    ]
    assert ("# Table Type", "MANAGED_TABLE", "") in hive("DESCRIBE FORMATTED logs")


def test_a_newer_catalogue_is_refused(hive, home):
    with closing(sqlite3.connect(home / "hive/catalogue.db")) as database:
        database.execute("PRAGMA user_version = 2")

    with pytest.raises(SqlError, match="version 2"):
        HiveSession()


def test_databases_keep_tables_apart(hive, warehouse):
    hive("CREATE DATABASE d; CREATE TABLE t AS SELECT 1 a; USE d; CREATE TABLE t AS SELECT 2 a")

    assert hive("SELECT * FROM t, default.t u") == [(2, 1)]
    assert (warehouse / "d.db/t/000000_0").exists() and hive.prompt == "hive (d)"
    with pytest.raises(SqlError, match="not empty"):
        hive("DROP DATABASE d")
    assert hive("DROP TABLE t; DROP DATABASE d; SHOW DATABASES") == [("default",)]


def test_drop_deletes_only_files_that_are_a_managed_tables_alone(hive, warehouse):
    hive.table("a INT", "1\n")
    hive("CREATE TABLE m AS SELECT * FROM t; CREATE TABLE shared LIKE t LOCATION 't'")

    hive("DROP TABLE m; DROP TABLE shared; DROP TABLE t; DROP TABLE IF EXISTS t")

    assert list(warehouse.iterdir()) == [] and Path("t/data").exists()
    assert hive.warned("were kept") and hive("SHOW TABLES") == []


def test_load_copies_moves_renames_and_replaces(hive, warehouse):
    hive("CREATE TABLE t (a INT)")
    for name, data in {"a.log": "1\n", "in/a.log": "2\n", "in/b": "3\n", "in/_SUCCESS": ""}.items():
        put(name, data)

    hive("LOAD DATA LOCAL INPATH 'a.log' INTO TABLE t; LOAD DATA INPATH 'in' INTO TABLE t")
    assert sorted(each.name for each in (warehouse / "t").iterdir()) == [
        "a.log",
        "a_copy_1.log",
        "b",
    ]
    assert Path("a.log").exists() and not Path("in/b").exists()
    assert hive("SELECT * FROM t") == [(1,), (2,), (3,)]
    assert hive("LOAD DATA LOCAL INPATH '*.log' OVERWRITE INTO TABLE t; SELECT * FROM t") == [(1,)]


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("missing", "does not exist"),
        ("in/_a", "skip"),
        ("in/b.tmp", "skip"),
        ("in", "in/_a"),
        (".", "folder inside"),
        ("t/data", "already in t"),
        ("s3://bucket/a", "not supported"),
    ],
)
def test_a_load_that_is_refused_changes_nothing(hive, path, cause):
    hive.table("a INT", "1\n")
    files = [put(f"in/{name}", "2\n") for name in ("_a", "a", "b.tmp")]

    with pytest.raises(SqlError, match=cause):
        hive(f"LOAD DATA INPATH '{path}' OVERWRITE INTO TABLE t")
    assert hive("SELECT * FROM t") == [(1,)] and all(file.exists() for file in files)


def test_insert_casts_by_position_and_counts_what_it_loses(hive):
    hive("CREATE TABLE t (a INT, b INT, c VARCHAR(2), d DECIMAL(3,1))")

    hive("INSERT INTO TABLE t SELECT 4.7 AS b, 'x' AS a, 'abc', 1.25")

    assert hive.notices == ["1 Rows loaded to t"] and len(hive.warnings) == 4
    assert hive.warned("of a", "fraction: 1") and hive.warned("of b", "NULL: 1", "'x'")
    assert hive("SELECT a, b, c, CAST(d AS STRING) FROM t") == [(4, None, "ab", "1.3")]


def test_overwrite_may_read_its_target_and_leaves_files_that_are_being_written(hive):
    hive.table("a INT", "1\n2\n")
    growing = put("t/next.tmp", "9\n")

    assert hive("INSERT OVERWRITE TABLE t SELECT a * 10 FROM t; SELECT * FROM t") == [(10,), (20,)]
    assert hive("INSERT OVERWRITE TABLE t SELECT a FROM t WHERE a < 0; SELECT * FROM t") == []
    assert list(Path("t").iterdir()) == [growing]


def test_one_source_fills_several_tables_or_none(hive):
    hive.table("key STRING, value STRING", "9,a\n100,b\n250,c\n", name="src")
    hive.table("key INT, value STRING", "0,old\n", name="lo")
    hive(
        "CREATE TABLE hi (key INT) PARTITIONED BY (ds STRING);"
        "INSERT INTO hi PARTITION (ds='old') SELECT 1"
    )
    both = """FROM src INSERT OVERWRITE TABLE lo SELECT src.* WHERE src.key < 100
        INSERT OVERWRITE TABLE hi PARTITION (ds='new') SELECT {} WHERE src.key >= 100"""

    with pytest.raises(SqlError):
        hive(both.format("2147483647 + length(key)"))
    assert (hive("SELECT * FROM lo"), hive("SHOW PARTITIONS hi")) == ([(0, "old")], [("ds=old",)])
    hive(both.format("src.key"))
    assert hive("SELECT * FROM lo") == [(9, "a")]
    assert hive("SELECT * FROM hi ORDER BY key") == [(1, "old"), (100, "new"), (250, "new")]
    assert hive("SHOW PARTITIONS hi") == [("ds=new",), ("ds=old",)]
    assert hive("FROM src s SELECT count(*) WHERE s.key > 9") == [(2,)]


@pytest.mark.parametrize(
    "insert", ["INSERT INTO t SELECT * FROM q", "FROM q INSERT INTO t SELECT a GROUP BY a"]
)
def test_with_comes_before_insert(hive, insert):
    hive("CREATE TABLE t (a INT)")

    assert hive(f"WITH q AS (SELECT 5 a) {insert}; SELECT * FROM t") == [(5,)]


def test_lateral_views_and_a_table_read_twice(hive):
    hive.table(
        "id INT, xs ARRAY<INT>", '{"id":1,"xs":[4,5]}\n{"id":2,"xs":[]}\n{"id":3}', serde(JSON)
    )
    query = "SELECT id, x FROM t LATERAL VIEW {} explode(xs) v AS x ORDER BY id, x"

    assert hive(query.format("")) == [(1, 4), (1, 5)]
    assert hive(query.format("OUTER")) == [(1, 4), (1, 5), (2, None), (3, None)]
    assert hive(
        "WITH q AS (SELECT id FROM t) SELECT count(*) FROM q a JOIN q b ON a.id < b.id"
    ) == [(3,)]
    assert hive("SELECT id FROM t WHERE id = (SELECT max(id) FROM t)") == [(3,)]


def test_settings_and_variables(hive):
    hive.table("a INT", "1\n\\N\n")

    assert hive("SELECT * FROM t ORDER BY a") == [(1,), (None,)]
    assert hive("SET hive.default.nulls.last=false; SELECT * FROM t ORDER BY a") == [(None,), (1,)]
    assert hive("SET mapred.reduce.tasks = 3; SET mapred.reduce.tasks") == [
        ("mapred.reduce.tasks=3",)
    ]
    assert hive("SET hivevar:n=2; SELECT ${n} + ${hiveconf:mapred.reduce.tasks}") == [(5,)]
    assert hive("SET sql.time.zone=Asia/Tokyo; SELECT from_unixtime(0)") == [
        ("1970-01-01 09:00:00",)
    ]
    hive("SET sql.timezone=UTC; ADD JAR /lib/hive-contrib.jar")
    assert hive.warned("Did you mean sql.time.zone") and "ignored" in hive.notices[0]
    with Client({"hivevar:day": "x"}) as other:
        assert other("SELECT '${day}'") == [("x",)]


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("SELEC 1", "column 1: SELEC is not.*SELECT"),
        ("CREATE INDEX i ON TABLE t (a)", "CREATE INDEX is not"),
        ("CREATE TABLE t (a INT)", "already exists"),
        ("CREATE TABLE `../u` (a INT)", "letters, digits"),
        ("CREATE TABLE u (a INT, A INT)", "named a"),
        ("CREATE TABLE u (a INT) PARTITIONED BY (a INT)", "named a"),
        ("CREATE TABLE u (a INT)\nSTORED AS ORC", "line 2.*STORED AS ORC is not"),
        (
            "CREATE TABLE u (a INT) ROW FORMAT SERDE 'org.openx.data.jsonserde.JsonSerde'",
            "JsonSerDe",
        ),
        ("CREATE TABLE u (a INT) ROW FORMAT DELIMITED FIELDS TERMINATED BY '||'", "one ASCII"),
        (f"CREATE TABLE u (a INT) {COMMAS} LINES TERMINATED BY '|'", "line.delim"),
        ("CREATE TABLE u (a INT) TBLPROPERTIES ('skip.footer.line.count'='1')", "footer"),
        ("CREATE TABLE u AS SELECT NULL a", "cannot hold"),
        ("CREATE TABLE u LOCATION 't' AS SELECT 1", "empty folder"),
        ("CREATE TABLE u AS SELECT 2147483647 + a FROM t", "(?i)overflow"),
        ("CREATE TABLE u (a INT) LOCATION 't/data/x'", "t/data"),
        ("INSERT OVERWRITE TABLE t SELECT 1, 2", "2 columns, but t takes 1"),
        ("INSERT OVERWRITE TABLE t SELECT array(1)", r"t\.a.*array<int>"),
        ("INSERT INTO t (b) SELECT 1", "b is"),
        ("INSERT INTO t PARTITION (d=1) SELECT 1", "not a partition column"),
        ("TRUNCATE TABLE t", "external"),
        ("ALTER TABLE t RENAME TO u", "RENAME TO is not"),
        ("DROP TABLE tt", "column 12: Table not found: tt.*'t'"),
        ("SELECT * FROM nowhere.t", "Database not found"),
        ("SELECT ${hivevar:x}", "column 8.*not set"),
        ("SET hive.default.nulls.last=maybe", "true or false"),
        ("SET sql.memory.limit=lots", "size such as"),
        ("ADD FILE missing.py", "does not exist"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(hive, statement, message):
    hive.table("a INT", "1\n")

    with pytest.raises(PystormError, match=message):
        hive(statement)
    assert (hive("SHOW TABLES"), hive("SELECT * FROM t")) == ([("t",)], [(1,)])
