"""Whole queries through the planner: their rows, their names, and what they need of a table."""

from dataclasses import replace
from datetime import datetime, timedelta

import pyarrow as pa
import pytest

from planning import plan_of, rows, run
from pystorm.sql import types
from pystorm.sql.analysis import scans
from pystorm.sql.database import Database
from pystorm.sql.dialects import DRILL, HIVE, STORM
from pystorm.sql.errors import EvaluationError
from pystorm.sql.explain import explain
from pystorm.sql.lowering import to_sql
from pystorm.sql.plan import Field, Table

T = pa.table({"id": [1, 2, 3], "n": [5, None, 2], "s": ["b", "a", "b"], "xs": [[4, 5], [], None]})
U = pa.table({"id": [2, 4], "v": ["two", "four"]})


@pytest.mark.parametrize(
    ("dialect", "query", "expected"),
    [
        (STORM, "SELECT STREAM id FROM t WHERE n > 2", [(1,)]),
        (
            STORM,
            "SELECT s, AVG(n), COUNT(n) FROM t GROUP BY s ORDER BY 1",
            [("a", None, 0), ("b", 3, 2)],
        ),
        (
            HIVE,
            "SELECT avg(n), sum(n) FILTER (WHERE id > 1), count(DISTINCT s) FROM t",
            [(3.5, 2, 2)],
        ),
        (HIVE, "SELECT collect_list(n), sort_array(collect_set(s)) FROM t", [([5, 2], ["a", "b"])]),
        (HIVE, "SELECT collect_list(n), sum(n), count(*) FROM t WHERE id > 9", [([], None, 0)]),
        (HIVE, "SELECT 1 FROM (SELECT max(n) FROM t WHERE id > 9) q", [(1,)]),
        (DRILL, "SELECT upper(s) AS u, count(*) c FROM t GROUP BY u HAVING c > 1", [("B", 2)]),
        (DRILL, "SELECT DISTINCT s FROM t ORDER BY upper(s) DESC", [("b",), ("a",)]),
        (DRILL, "SELECT id FROM t ORDER BY n", [(3,), (1,), (2,)]),
        (DRILL, "SELECT id FROM t ORDER BY n DESC", [(2,), (1,), (3,)]),
        (HIVE, "SELECT id FROM t ORDER BY n DESC", [(2,), (1,), (3,)]),
        (HIVE, "SELECT id FROM t ORDER BY n NULLS FIRST LIMIT 1, 2", [(3,), (1,)]),
        (replace(HIVE, nulls_last=False), "SELECT id FROM t ORDER BY n", [(2,), (3,), (1,)]),
        (replace(HIVE, nulls_last=False), "SELECT id FROM t ORDER BY n DESC", [(1,), (3,), (2,)]),
        (DRILL, "SELECT -id AS id FROM t ORDER BY id OFFSET 1 FETCH FIRST 1 ROW ONLY", [(-2,)]),
        (DRILL, "SELECT id, flatten(xs) FROM t", [(1, 4), (1, 5)]),
        (HIVE, "SELECT id, x FROM t LATERAL VIEW explode(xs) v AS x", [(1, 4), (1, 5)]),
        (
            HIVE,
            "SELECT id, v.x FROM t LATERAL VIEW OUTER explode(xs) v AS x ORDER BY 1, 2",
            [(1, 4), (1, 5), (2, None), (3, None)],
        ),
        (
            HIVE,
            "FROM u LATERAL VIEW explode(map(v, id)) m AS k, x SELECT m.*",
            [("two", 2), ("four", 4)],
        ),
        (HIVE, "SELECT sum(n) OVER (ORDER BY id ROWS 1 PRECEDING) FROM t", [(5,), (5,), (2,)]),
        (HIVE, "SELECT id FROM t DISTRIBUTE BY s SORT BY id DESC", [(2,), (3,), (1,)]),
        (HIVE, "SELECT percentile(n, 0.5), percentile_approx(id, 0.75) FROM t", [(3.5, 2.5)]),
        (HIVE, "SELECT posexplode(xs) FROM t", [(0, 4), (1, 5)]),
        (
            STORM,
            "SELECT id, v FROM t FULL JOIN u USING (id) WHERE id > 2 ORDER BY id",
            [(3, None), (4, "four")],
        ),
        (HIVE, "SELECT s FROM t LEFT SEMI JOIN u ON t.id = u.id", [("a",)]),
        (DRILL, "SELECT s FROM t, u WHERE t.id + 1 = u.id AND v = 'four'", [("b",)]),
        (DRILL, "SELECT id FROM u WHERE id NOT IN (SELECT n FROM t)", []),
        (DRILL, "SELECT (SELECT max(id) FROM t WHERE id < u.id) FROM u ORDER BY id", [(1,), (3,)]),
        (DRILL, "WITH q(x) AS (VALUES (1), (2)) SELECT a.x FROM q a JOIN q b ON a.x > b.x", [(2,)]),
        (
            DRILL,
            "SELECT id FROM u UNION SELECT 2.5e0 UNION SELECT 2 ORDER BY 1 LIMIT 2",
            [(2.0,), (2.5,)],
        ),
        (DRILL, "SELECT 1 UNION SELECT 2 INTERSECT SELECT 2 ORDER BY 1", [(1,), (2,)]),
        (HIVE, "SELECT 1 UNION SELECT 2 INTERSECT SELECT 2", [(2,)]),
        (
            HIVE,
            "SELECT s, rank() OVER (ORDER BY count(*)) r FROM t GROUP BY s ORDER BY r",
            [("a", 1), ("b", 2)],
        ),
    ],
)
def test_query(dialect, query, expected):
    assert rows(dialect, query, t=T, u=U) == expected


@pytest.mark.parametrize(
    ("dialect", "query", "names"),
    [
        (STORM, 'SELECT id, id AS "mixed Case", id + 1 FROM u', ["ID", "mixed Case", "EXPR$2"]),
        (DRILL, "SELECT (ID), count(*), max(v) `Top` FROM u GROUP BY id", ["ID", "EXPR$1", "Top"]),
        (DRILL, "SELECT * FROM u a, u b", ["id", "v", "id0", "v0"]),
        (HIVE, "SELECT U.ID, 1, v AS `User`, v date FROM u", ["id", "_c1", "user", "date"]),
    ],
)
def test_result_names(dialect, query, names):
    assert run(dialect, query, u=U).schema.names == names


@pytest.mark.parametrize(
    ("window", "bounds"),
    [
        (
            "TUMBLE(TABLE t, DESCRIPTOR(ts), INTERVAL '4' SECOND)",
            [(-4, 0, 1), (0, 4, 1), (4, 8, 1)],
        ),
        (
            "HOP(TABLE t, DESCRIPTOR(ts), INTERVAL '5' SECOND, INTERVAL '10' SECOND)",
            [(-10, 0, 1), (-5, 5, 2), (0, 10, 2), (5, 15, 1)],
        ),
        (
            "SESSION(TABLE t PARTITION BY k, DESCRIPTOR(ts), INTERVAL '2' SECOND)",
            [(-1, 3, 2), (5, 7, 1)],
        ),
    ],
)
def test_windows(window, bounds):
    def at(seconds):
        return datetime(1970, 1, 1) + timedelta(seconds=seconds)

    query = f"""SELECT window_start, window_end, COUNT(*) FROM TABLE({window})
        GROUP BY window_start, window_end ORDER BY 1"""
    table = pa.table({"k": [0] * 4, "ts": [at(1), at(-1), None, at(5)]})
    assert rows(STORM, query, t=table) == [(at(a), at(b), n) for a, b, n in bounds]


GUARD = "UPPER(kind) SIMILAR TO 'N+'"


@pytest.mark.parametrize("risk", ["100 / z > 0", "CAST(s AS INT) > 0"])
@pytest.mark.parametrize(
    "query",
    [
        f"SELECT COUNT(*) FROM t WHERE {GUARD} AND @",
        f"SELECT COUNT(*) / 2 FROM t WHERE NOT {GUARD} OR @",
        f"SELECT COUNT(*) FROM (SELECT * FROM t WHERE {GUARD}) WHERE @",
        f"SELECT COUNT(*) FROM (SELECT @ AS v FROM t WHERE {GUARD}) WHERE v",
        f"SELECT COUNT(NULLIF({GUARD} AND @, FALSE)) FROM t",
        f"SELECT COUNT(CASE WHEN {GUARD} THEN @ END), MAX(CASE WHEN z = 1 THEN @ END) FROM t",
        "SELECT COUNT(COALESCE(NULLIF(z = 0, FALSE), @)) / 2, "
        "MAX(COALESCE(NULLIF(z < 1, FALSE), @)) FROM t",
        f"SELECT COUNT(@) FILTER (WHERE {GUARD}) FROM t",
        "SELECT COUNT(*) FROM t WHERE z IN (SELECT 1) AND @",
        "SELECT COUNT(*) FROM t, (VALUES (1)) u(y) WHERE z = y AND @",
    ],
)
def test_a_guard_keeps_rows_from_what_would_fail_on_them(query, risk):
    # There are enough rows for DuckDB to try its conjuncts in another order, if it ever does.
    half = 30_000
    table = pa.table({"z": [0, 1] * half, "s": ["x", "7"] * half, "kind": ["t", "nnnn"] * half})
    assert rows(STORM, query.replace("@", risk), t=table)[0][0] == half


def test_order_survives_the_steps_above_a_sort_on_many_threads():
    table = pa.table({"k": range(300_000)})
    plan = plan_of(DRILL, "SELECT k, k FROM t ORDER BY -k", t=table)
    found = Database(threads=4).query(to_sql(plan), t=table.to_reader(10_000))
    assert found[0].to_pylist() == list(reversed(range(300_000)))


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("SELECT count(*) FROM t", [([], [])]),
        (
            "SELECT s FROM t WHERE id BETWEEN 1 AND 2.5",
            [(["id", "s"], ["id >= 1", "id <= 2.5"])],
        ),
        ("SELECT 1 FROM (SELECT id AS k, s FROM t) WHERE k = 1", [(["id"], ["id = 1"])]),
        ("SELECT 1 FROM (SELECT id FROM t LIMIT 1) WHERE id = 1", [(["id"], [])]),
        (
            "SELECT r FROM (SELECT id, rank() OVER (ORDER BY n) r FROM t) WHERE id = 1",
            [(["id", "n"], [])],
        ),
        (
            "SELECT 1 FROM t LEFT JOIN u ON n = 1 AND v = 'x' WHERE s = 'a' AND u.id IS NULL",
            [(["n", "s"], ["s = 'a'"]), (["id", "v"], ["v = 'x'"])],
        ),
        (
            "SELECT 1 FROM t WHERE n IN (SELECT id FROM u WHERE id > 1)",
            [(["n"], []), (["id"], ["id > 1"])],
        ),
    ],
)
def test_a_scan_knows_its_columns_and_the_conditions_that_it_may_heed(query, expected):
    found = scans(plan_of(DRILL, query, t=T, u=U))
    assert [([f.name for f in s.fields], list(map(str, cs))) for s, cs in found] == expected


def test_an_open_table_has_every_name_that_the_query_uses():
    table = Table("t", (Field("known", types.BIGINT),), open=True)
    query = "SELECT q.a.b[0] AS x, known FROM (SELECT * FROM t) q WHERE c > 1 ORDER BY x"
    [(scan, _)] = scans(plan_of(DRILL, query, t=table))
    assert {field.name for field in scan.fields} == {"a", "c", "known"}
    assert plan_of(DRILL, "SELECT * FROM t WHERE c > 1", t=table).schema.names == ["known"]


def test_explain_is_a_tree_in_the_users_names():
    assert explain(plan_of(STORM, "SELECT UPPER(s) AS u FROM t WHERE id > 1", t=T)) == (
        "LogicalProject(U=[UPPER(S)])\n"
        "  LogicalFilter(condition=[ID > 1])\n"
        "    EnumerableTableScan(table=[t], fields=[ID, S])"
    )


@pytest.mark.parametrize("text", ["'); DROP TABLE t; --", '"$0 $1" {x}', "\\", "a\0b", "c0"])
def test_names_and_literals_stay_data(text):
    name = text.replace("\0", "")
    table = pa.table({name: [{name: text}]})
    string, quoted = "'" + text.replace("'", "''") + "'", f"`{name}`"
    query = f"SELECT coalesce({quoted}, NULL).{quoted} || {string} AS {quoted} FROM t"
    assert run(DRILL, query, t=table).to_pylist() == [{name: text * 2}]


def test_the_database_opens_only_what_it_was_given(tmp_path):
    for name in ("open", "closed"):
        (tmp_path / name).write_text(name)
    database = Database(readable=[tmp_path / "open"])
    assert len(database.query(f"FROM read_text('{tmp_path}/open')")) == 1
    for sql in (f"FROM read_text('{tmp_path}/closed')", "SET enable_external_access = true"):
        with pytest.raises(EvaluationError, match=r"disabled|locked"):
            database.query(sql)
