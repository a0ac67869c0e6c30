"""Stateful queries in whole runs: killed, rescaled, resumed and changed."""

import json
import os
import signal
from collections import Counter
from datetime import datetime
from random import Random

import pytest

from pystorm import TopologyFailed
from pystorm.connectors import sizing
from pystorm.connectors.files import reader, scan
from pystorm.sql.errors import SqlError
from pystorm.sql.storm import compile_script
from pystorm.testing import run
from sql.streaming import at, batch_result, events, script
from support import stats, wait_for

TEN = "INTERVAL '10' SECOND"
JOINED = (
    "WITH J AS (SELECT A.TS, A.K, B.V FROM A LEFT JOIN B ON A.ID = B.ID "
    f"AND B.TS BETWEEN A.TS AND A.TS + {TEN}) SELECT K, window_end, COUNT(*), SUM(V) "
    f"FROM TABLE(HOP(TABLE J, DESCRIPTOR(TS), INTERVAL '5' SECOND, {TEN})) GROUP BY K, window_end"
)
QUICK = {"topology.state.checkpoint.interval.ms": 50}


def append(path, rows):
    records = (dict(zip(["ID", "K", "V", "TS"], row, strict=True)) for row in rows)
    with open(path, "a") as file:
        file.writelines(json.dumps(record, default=str) + "\n" for record in records)


def written(folder):
    lines = (line for path in folder.glob("O/[!._]*") for line in path.read_text().splitlines())
    return [tuple(json.loads(line).values()) for line in lines]


def test_results_are_exact_through_a_kill_and_a_rescale(processes, tmp_path):
    random = Random(1)
    tables = {name: events(random, 300) for name in "AB"}
    text = script(JOINED, "K VARCHAR, E TIMESTAMP, N BIGINT, S BIGINT", tmp_path)
    text = text.replace("/O'", "/O?roll-secs=0.1'")
    for name in tables:
        text = text.replace(f"/{name}'", f"/{name}?follow=true'")

    def add(start, stop):
        for name, rows in tables.items():
            append(tmp_path / name, rows[start:stop])

    def submit(workers):
        config = QUICK | {"topology.workers": workers}
        processes.submit("test", compile_script(text, config), config)

    add(0, 100)
    submit(2)
    wait_for(lambda: stats(processes, "A")["acked"] == 100)
    add(100, 200)
    os.kill(processes.describe("test")["workers"][0]["pid"], signal.SIGKILL)
    wait_for(lambda: stats(processes, "A")["acked"] > 100, 60)
    processes.kill("test")
    add(200, 300)
    for name in tables:
        append(tmp_path / name, [(-1, "last", 0, at(9000))])
    submit(1)

    def results():
        return Counter(
            (k, datetime.fromisoformat(end), *rest) for k, end, *rest in written(tmp_path)
        )

    wanted = batch_result(JOINED, tables)
    wait_for(lambda: results().total() >= wanted.total(), 60)
    assert results() == wanted


def finish(cluster, query, sink, folder):
    cluster.submit("test", compile_script(script(query, sink, folder)))
    return cluster.wait("test", 60)


def test_a_resumed_run_goes_on_upserting(cluster, tmp_path):
    for keys in ("aab", "ac"):
        append(tmp_path / "A", [(0, key, 1, at(0)) for key in keys])
        finish(
            cluster, "SELECT K, SUM(V) FROM A GROUP BY K", "K VARCHAR PRIMARY KEY, N INT", tmp_path
        )

    assert sorted(written(tmp_path)) == [("a", 2), ("a", 3), ("b", 1), ("c", 1)]


def test_a_resumed_run_looks_up_the_table_as_it_is_now(cluster, tmp_path):
    (tmp_path / "D").mkdir()
    for number, (file, column) in enumerate([("v1", "V"), ("v1", "V"), ("v2", "V"), ("v2", "ID")]):
        for old in (tmp_path / "D").iterdir():
            old.unlink()
        append(tmp_path / "D" / file, [(-1, "a", 10 * number, at(0))])
        append(tmp_path / "A", [(number, "a", 0, at(0))])
        query = f"SELECT A.ID, D.{column} FROM A JOIN D ON A.K = D.K"
        finish(cluster, query, "ID INT, V INT", tmp_path)

    assert sorted(written(tmp_path)) == [(0, 0), (1, 10), (2, 20), (3, -1)]


def test_a_resumed_run_gives_no_second_result_for_a_window(cluster, tmp_path):
    query = f"SELECT SUM(V) FROM TABLE(TUMBLE(TABLE D, DESCRIPTOR(TS), {TEN})) GROUP BY window_end"
    for rows in ([(0, "", 1, at(1))], [(0, "", 2, at(2)), (0, "", 4, at(11))]):
        append(tmp_path / "D", rows)
        described = finish(cluster, query, "N INT", tmp_path)

    assert sorted(written(tmp_path)) == [(1,), (4,)]
    assert described["dead_letters"]["count"] == 1
    with pytest.raises(TopologyFailed, match=r"now a .*0:00:20.*its state is of a .*0:00:10"):
        finish(cluster, query.replace("'10'", "'20'"), "N INT", tmp_path)


@pytest.mark.parametrize(
    ("sink", "then", "problem"),
    [("N INT", "SUM", "had ended.*--fresh"), ("N INT, K INT PRIMARY KEY", "MAX", "now a .*MAX")],
)
def test_state_that_would_give_a_wrong_result_stops_the_run(cluster, tmp_path, sink, then, problem):
    query = "SELECT {}(V)" + ", 1" * ("KEY" in sink) + " FROM A"
    append(tmp_path / "A", [(0, "a", 1, at(0))])
    finish(cluster, query.format("SUM"), sink, tmp_path)
    append(tmp_path / "A", [(0, "a", 1, at(0))])

    with pytest.raises(TopologyFailed, match=problem):
        finish(cluster, query.format(then), sink, tmp_path)


def test_files_that_overlap_in_time_are_read_in_turns(tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "_TURN_BATCHES", 1)
    monkeypatch.setattr(scan, "CHUNK_BYTES", 256)
    monkeypatch.setattr(sizing, "_MOST_ROWS", 10)
    (tmp_path / "A").mkdir()
    for part in (0, 1):
        for start in range(part, 600, 100):
            append(
                tmp_path / "A" / str(part),
                [(n, "", 0, at(n)) for n in range(start, start + 100, 2)],
            )
            with open(tmp_path / "A" / str(part), "a") as file:
                file.write("bad\n")

    result = run(compile_script(script("SELECT ID FROM A", "ID INT", tmp_path), inputs={}))

    ids = [id for (id,) in result["O"]]
    assert sorted(ids) == list(range(600))
    assert max(abs(id - place) for place, id in enumerate(ids)) < 100
    assert len(result.dead_letters) == 12


def test_the_idle_time_says_how_long_a_silent_file_holds_windows_open(cluster, tmp_path):
    query = (
        f"SELECT COUNT(*) FROM TABLE(TUMBLE(TABLE A, DESCRIPTOR(TS), {TEN})) GROUP BY window_end"
    )
    text = script(query, "N INT", tmp_path).replace("/O'", "/O?roll-secs=0.1'")
    text = text.replace("/A'", "/A?follow=true'")
    (tmp_path / "A").mkdir()
    append(tmp_path / "A" / "silent", [(0, "a", 0, at(1))])
    append(tmp_path / "A" / "ahead", [(0, "a", 0, at(secs)) for secs in (2, 9000)])

    cluster.submit("test", compile_script(text, QUICK | {"sql.watermark.idle.secs": 0.3}))

    assert wait_for(lambda: written(tmp_path), 30) == [(2,)]
    with pytest.raises(SqlError, match="number of seconds"):
        compile_script(text, {"sql.watermark.idle.secs": "soon"})
