"""A query on streams gives what it gives on the finished data, however the rows arrive."""

import json
from collections import Counter
from random import Random

import pytest

from pystorm.sql.storm import compile_script, operator, shelves
from pystorm.testing import run
from sql.streaming import Streams, batch_result, events, script


def secs(*spans):
    return ", ".join(f"INTERVAL '{span}' SECOND" for span in spans)


def tumble(table, *spans, time="TS"):
    return f"TABLE(TUMBLE(TABLE {table}, DESCRIPTOR({time}), {secs(*spans)}))"


def hop(table, *spans):
    return f"TABLE(HOP(TABLE {table}, DESCRIPTOR(TS), {secs(*spans)}))"


def session(table, gap):
    return f"TABLE(SESSION(TABLE {table}, DESCRIPTOR(TS), {secs(gap)}))"


def near(before, after):
    return f"B.TS BETWEEN A.TS - {secs(before)} AND A.TS + {secs(after)}"


WINDOW = "window_start, window_end"
ALL = (
    "COUNT(*), COUNT(V), SUM(V), MIN(V), MAX(ID), AVG(CAST(V AS DOUBLE)), COUNT(DISTINCT V), "
    "SUM(DISTINCT V), SUM(ID) FILTER (WHERE V > 0), COUNT(*) FILTER (WHERE V < 0)"
)
SAME_WINDOW = "X.window_start = Y.window_start AND X.window_end = Y.window_end"
BY_KEY = "SELECT K, " + WINDOW + ", " + ALL + " FROM {} GROUP BY K, " + WINDOW
QUERIES = {
    "tumble": BY_KEY.format(tumble("A", 10)),
    "tumble with an offset": f"SELECT window_start, SUM(V) FROM {tumble('A', 7, 3)} "
    f"WHERE K <> 'a' GROUP BY {WINDOW} HAVING COUNT(*) > 1",
    "hop": BY_KEY.format(hop("A", 2, 10)),
    "uneven hop": f"SELECT window_end, COUNT(*) FROM {hop('A', 3, 7)} "
    f"WHERE V > 0 GROUP BY {WINDOW}",
    "rows of hops": f"SELECT ID, {WINDOW} FROM {hop('A', 2, 5)}",
    "hop that uses its bounds": f"SELECT window_end, COUNT(*) FROM {hop('A', 2, 6)} "
    f"WHERE TS > window_start GROUP BY {WINDOW}",
    "session": BY_KEY.format(session("A PARTITION BY K", 3)),
    "session with more keys": BY_KEY.format(session("A", 1)),
    "filtered session": f"SELECT {WINDOW}, SUM(V) FROM {session('A PARTITION BY K', 3)} "
    f"WHERE V > 0 GROUP BY {WINDOW}",
    "cascade": f"WITH S AS (SELECT K, window_time AS T, SUM(V) AS N FROM {tumble('A', 5)} "
    f"GROUP BY K, {WINDOW}, window_time) SELECT window_end, MAX(N), COUNT(*) "
    f"FROM {tumble('S', 15, time='T')} GROUP BY {WINDOW}",
    "union": f"WITH U AS (SELECT * FROM A UNION ALL SELECT * FROM B WHERE V > 0) "
    f"SELECT K, window_end, COUNT(*) FROM {tumble('U', 10)} GROUP BY K, {WINDOW}",
    "distinct": "SELECT K, V FROM A UNION SELECT DISTINCT K, V + 1 FROM B",
    **{
        f"{kind} interval join": f"SELECT A.ID, B.ID, A.K FROM A {kind} JOIN B "
        f"ON A.K = B.K AND {near(3, 1)} AND A.V + 1 >= B.V"
        for kind in ("INNER", "LEFT", "RIGHT", "FULL")
    },
    "interval in where": f"SELECT A.ID, B.ID FROM A, B WHERE A.V + B.V = 3 AND {near(-2, 6)}",
    "self join": f"SELECT A.ID, B.ID FROM A LEFT JOIN A B ON A.K = B.K AND B.TS > A.TS "
    f"AND B.TS < A.TS + {secs(4)} WHERE B.ID IS NULL",
    "window of a join": f"WITH J AS (SELECT A.TS, B.V FROM A LEFT JOIN B "
    f"ON A.K = B.K AND {near(1, 9)}) "
    f"SELECT window_end, COUNT(*), SUM(V) FROM {tumble('J', 5)} GROUP BY {WINDOW}",
    **{
        f"{kind} window join": f"SELECT X.ID, Y.ID, Y.window_end FROM {tumble('A', 5)} X "
        f"{kind} JOIN {tumble('B', 5)} Y ON X.K = Y.K AND {SAME_WINDOW}"
        for kind in ("INNER", "FULL")
    },
    "top of each hop": f"WITH X AS (SELECT K, {WINDOW}, COUNT(*) AS N FROM {hop('A', 2, 6)} "
    f"GROUP BY K, {WINDOW}) SELECT X.K, X.N, X.window_end FROM X "
    f"JOIN (SELECT MAX(N) AS N, {WINDOW} FROM X GROUP BY {WINDOW}) Y "
    f"ON {SAME_WINDOW} AND X.N >= Y.N",
    "window of elements": "WITH F AS (SELECT TS, FLATTEN(ARRAY[V, ID]) AS N FROM A) "
    f"SELECT window_end, SUM(N), COUNT(*) FROM {tumble('F', 10)} GROUP BY {WINDOW}",
    "lookup": "SELECT A.ID, D.ID FROM D JOIN A ON A.K = D.K AND A.V + D.V > 2 WHERE D.ID > 1",
    "window of a lookup": "WITH L AS (SELECT A.TS, D.K FROM A LEFT JOIN D ON A.V + 1 = D.ID) "
    f"SELECT K, window_end, COUNT(*) FROM {tumble('L', 10)} GROUP BY K, {WINDOW}",
    "lookup in an aggregate": "SELECT A.ID, S.N FROM A "
    "JOIN (SELECT K, SUM(V) AS N FROM D GROUP BY K) S ON A.K = S.K",
    "sub-queries": "SELECT ID, (SELECT MAX(V) FROM D WHERE D.K = A.K) FROM A "
    "WHERE V IN (SELECT V FROM D) AND NOT EXISTS (SELECT 1 FROM D WHERE D.ID = A.ID)",
}
ONLY_FINITE = {
    "totals": f"SELECT K, {ALL} FROM A GROUP BY K HAVING SUM(ID) > 9",
    "totals of nothing": "SELECT COUNT(*), SUM(V), COUNT(DISTINCT K) FROM A WHERE V > 99",
    "totals of totals": "SELECT N, COUNT(*) "
    "FROM (SELECT COUNT(*) AS N FROM A GROUP BY K, V) GROUP BY N",
    "full join": "SELECT A.ID, D.ID FROM A FULL JOIN D ON A.K = D.K AND A.V = D.V",
    "windows with no watermark": BY_KEY.format(hop("D", 2, 4)),
    "values": "SELECT N, COUNT(*) FROM (VALUES (1), (2)) AS T(N) JOIN D ON N = V GROUP BY N",
}
_TYPES = {"int": "BIGINT", "float": "DOUBLE", "str": "VARCHAR", "datetime": "TIMESTAMP"}


def case(name, query):
    random = Random(name)
    tables = {"A": events(random, 120), "B": events(random, 120), "D": events(random, 12)}
    wanted = batch_result(query, tables)
    assert wanted
    kinds = [
        next((type(value).__name__ for value in column if value is not None), "int")
        for column in zip(*wanted, strict=True)
    ]
    return random, tables, ", ".join(f"C{n} {_TYPES[k]}" for n, k in enumerate(kinds)), wanted


def arrive(streams, tables, random):
    streams.feed("D", tables["D"])
    left = {name: tables[name] for name in "AB"}
    while names := [name for name, rows in left.items() if rows]:
        name, count = random.choice(names), random.choice([1, 3, 10, 25, 40])
        streams.feed(name, left[name][:count], crash=random.random() < 0.15)
        left[name] = left[name][count:]


@pytest.mark.parametrize("name", QUERIES)
def test_streams_give_the_batch_result(name):
    random, tables, sink, wanted = case(name, QUERIES[name])

    with Streams(QUERIES[name], sink, tasks=random.choice([1, 2])) as streams:
        arrive(streams, tables, random)
        early = len(streams.rows())
        streams.close_all_windows()

        assert not streams.errors
        assert not streams.dead_letters
        assert Counter(streams.rows()) == wanted
        assert early > wanted.total() // 2


@pytest.mark.parametrize("name", ["hop", "session", "FULL interval join", "FULL window join"])
def test_so_do_operators_that_work_in_parts_and_from_disk(name, monkeypatch):
    monkeypatch.setattr(operator, "PART_BYTES", 3000)
    monkeypatch.setattr(shelves, "PART_BYTES", 3000)
    random, tables, sink, wanted = case(f"{name} in parts", QUERIES[name])

    with Streams(QUERIES[name], sink, 1, {"topology.state.memory.mb": 0.01}) as streams:
        arrive(streams, tables, random)
        streams.close_all_windows()

        assert Counter(streams.rows()) == wanted


@pytest.mark.parametrize(
    "name", [*ONLY_FINITE, "cascade", "window of a join", "window of a lookup"]
)
def test_files_give_the_batch_result(name, tmp_path):
    query = (QUERIES | ONLY_FINITE)[name]
    _, tables, sink, wanted = case(name, query)
    for table, rows in tables.items():
        records = (dict(zip(["ID", "K", "V", "TS"], row, strict=True)) for row in rows)
        (tmp_path / table).write_text("".join(json.dumps(r, default=str) + "\n" for r in records))

    result = run(compile_script(script(query, sink, tmp_path), inputs={}))

    assert Counter(map(tuple, result["O"])) == wanted
    assert not result.dead_letters


def test_the_last_upsert_of_each_key_is_the_batch_result():
    query = (
        f"SELECT COALESCE(K, '?') || COALESCE(CAST(V AS VARCHAR), '?'), {ALL} FROM A GROUP BY K, V"
    )
    random, tables, sink, wanted = case("upserts", query)

    with Streams(query, sink.replace(",", " PRIMARY KEY,", 1)) as streams:
        arrive(streams, tables, random)

        assert Counter({row[0]: row for row in streams.rows()}.values()) == wanted
        assert len(streams.rows()) > len(wanted)
