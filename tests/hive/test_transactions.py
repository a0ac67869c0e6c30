"""Statements change everything or nothing: under failures, kill -9 and other sessions."""

import itertools
import os
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from hive_client import Client, put
from pystorm.sql.errors import SqlError
from pystorm.sql.hive import files
from pystorm.sql.session import Job
from support import wait_for

SET_UP = """CREATE TABLE a (n INT); INSERT INTO a VALUES (1); INSERT INTO a VALUES (2);
    CREATE TABLE p (n INT) PARTITIONED BY (d STRING); INSERT INTO p VALUES (3, 'old')"""
STATEMENTS = [
    """FROM a INSERT OVERWRITE TABLE a SELECT n + 10
        INSERT OVERWRITE TABLE p PARTITION (d) SELECT n, if(n = 1, 'old', 'new')""",
    "LOAD DATA INPATH 'in' OVERWRITE INTO TABLE a",
    "DROP TABLE p",
]
# Loads everything once, then forks for each line of stdin: a statement that dies before step n.
VICTIM = """
import os, signal, sys
from pystorm.sql.hive import HiveSession
from pystorm.sql.hive.catalogue import Catalogue

def fatal(function):
    def step(*arguments, **options):
        global left
        if (left := left - 1) < 0:
            os.kill(os.getpid(), signal.SIGKILL)
        return function(*arguments, **options)
    return step

os.rename, os.unlink, os.rmdir = map(fatal, (os.rename, os.unlink, os.rmdir))
Catalogue.note, Catalogue.forget = map(fatal, (Catalogue.note, Catalogue.forget))
for line in sys.stdin:
    left, statement = eval(line)
    if not (pid := os.fork()):
        HiveSession().query(statement)
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
"""


def state():
    with Client() as hive:
        tables = {name: hive(f"SELECT * FROM {name} ORDER BY n") for (name,) in hive("SHOW TABLES")}
        assert hive.warnings == []
    return tables, sorted(os.listdir("in"))


@pytest.fixture
def reset(home, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Client() as hive:
        hive(SET_UP)
    shutil.copytree(home / "hive", "saved")

    def reset():
        shutil.rmtree(home / "hive")
        shutil.copytree("saved", home / "hive")
        put("in/000000_0", "7\n")
        put("in/b", "8\n")

    reset()
    return reset


@pytest.mark.parametrize("statement", STATEMENTS, ids=["insert", "load", "drop"])
def test_kill_9_before_any_step_leaves_the_old_data_or_the_new(reset, statement):
    old, outcomes = state(), []
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", VICTIM], **pipes) as victim:

        def is_killed(steps, sql):
            print(repr((steps, sql)), file=victim.stdin, flush=True)
            code = int(victim.stdout.readline())
            assert code in (0, -signal.SIGKILL)
            return bool(code)

        for steps in itertools.count():
            reset()
            killed = is_killed(steps, statement)
            if killed and steps % 2:
                is_killed(steps % 3, "SELECT * FROM a")  # The recovery dies too.
            outcomes.append(state())
            if not killed:
                break

    new, kept = outcomes[-1], outcomes.count(old)
    assert new != old and kept >= 4
    assert outcomes == [old] * kept + [new] * (len(outcomes) - kept)


@pytest.mark.parametrize("statement", STATEMENTS[:2], ids=["insert", "load"])
def test_a_rename_that_fails_undoes_the_others(reset, warehouse, monkeypatch, statement):
    old, rename = state(), files.LOCAL.rename
    for failing in range(5):
        calls = itertools.count()

        def flaky(source, target, calls=calls, failing=failing):
            if next(calls) == failing:
                raise PermissionError(13, "Permission denied", source)
            rename(source, target)

        monkeypatch.setattr(files.LOCAL, "rename", flaky)
        with Client() as hive, pytest.raises(SqlError, match="Permission denied"):
            hive(statement)
        assert not list(warehouse.rglob(".pystorm*")) and state() == old


def test_sessions_neither_lose_updates_nor_see_half_of_one(hive):
    hive("CREATE TABLE a AS SELECT 0 n; CREATE TABLE b AS SELECT 0 n")

    def work(writing):
        with Client() as own:
            for _ in range(5):
                if writing:
                    own(
                        "FROM a INSERT OVERWRITE TABLE a SELECT n + 1 "
                        "INSERT OVERWRITE TABLE b SELECT n + 1"
                    )
                assert own("SELECT a.n - b.n FROM b, a") == [(0,)]

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, [True, True, True, False]))

    assert hive("SELECT * FROM a") == [(15,)]


def test_a_commit_waits_for_a_query_that_is_still_reading(hive):
    hive.table("a INT", "1\n")
    with Client() as writer, Job() as job:
        (statement,) = hive.statements("SELECT * FROM t")
        result = hive.execute(statement, job)
        writer("SELECT 1")
        thread = threading.Thread(target=writer, args=["INSERT OVERWRITE TABLE t VALUES (2)"])
        thread.start()
        wait_for(lambda: "Waiting" in str(writer.job.progress()))

        assert [batch.to_pydict() for batch in result.batches] == [{"a": [1]}]
        job.close()
        thread.join()
    assert hive("SELECT * FROM t") == [(2,)] and len(list(Path("t").iterdir())) == 1
