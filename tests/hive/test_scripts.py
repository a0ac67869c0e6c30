import os
import threading
from pathlib import Path

import psutil
import pytest

from hive_client import put
from pystorm.sql.errors import SqlError
from pystorm.sql.session import Cancelled
from support import wait_for


@pytest.fixture(autouse=True)
def table(hive):
    hive.table("a INT, b STRING", "1,x\n2,\\N\n")


def test_rows_pass_through_typed_or_as_key_and_value(hive):
    assert hive("SELECT TRANSFORM(a, b) USING 'cat' AS (n INT, s STRING) FROM t") == [
        (1, "x"),
        (2, None),
    ]
    assert hive("SELECT TRANSFORM(a) USING 'cat' FROM t") == [("1", None), ("2", None)]
    assert hive.columns == ["key", "value"]
    assert hive("FROM t MAP a, b, array(a), 1.50, true USING 'cat' WHERE a = 1") == [
        ("1", "x\t[1]\t1.5\ttrue")
    ]


def test_a_failing_script_shows_its_stderr_and_changes_nothing(hive):
    put("fail.py", "import sys\nprint('7\\ty')\nprint('boom', file=sys.stderr)\nsys.exit(3)")

    with pytest.raises(SqlError, match=r"exited with 3\.\nboom"):
        hive("ADD FILE fail.py; FROM t INSERT OVERWRITE TABLE t MAP a, b USING 'fail.py' AS a, b")
    assert hive("SELECT * FROM t") == [(1, "x"), (2, None)]


def test_tabs_in_values_and_lost_fields_are_counted(hive):
    rows = hive(r"SELECT TRANSFORM('p\tq\tr', a) USING 'cat' AS x INT, y STRING FROM t")

    assert rows == [(None, "q")] * 2
    assert (
        hive.warned("unescaped: 2")
        and hive.warned("extra fields: 2")
        and hive.warned("of x", "NULL: 2")
    )


def test_one_process_reduces_many_clustered_batches(hive):
    put("t/data", "".join(f"{n % 7},x\n" for n in range(200_000)))
    put("helper.py", "from itertools import groupby")
    put(
        "count.py",
        "import sys, helper\nfor k, g in helper.groupby(sys.stdin.read().split()):"
        " print(k, len(list(g)), sep='\\t')",
    )

    rows = hive(
        """ADD FILES count.py helper.py;
        FROM (FROM t MAP a USING 'cat' AS k CLUSTER BY k) m
        REDUCE m.k USING 'count.py' AS k INT, n INT"""
    )

    assert rows == [(k, len(range(k, 200_000, 7))) for k in range(7)]
    assert hive("SELECT TRANSFORM(a) USING 'head -n 1' AS a FROM t") == [("0",)]


def test_the_command_is_words_without_a_shell(hive):
    assert hive("""SELECT TRANSFORM(a) USING 'echo "a  b" $HOME ; > c' AS x FROM t""") == [
        ("a  b $HOME ; > c",)
    ]
    with pytest.raises(SqlError, match="ADD FILE"):
        hive("SELECT TRANSFORM(a) USING 'missing.py' FROM t")


@pytest.mark.parametrize(
    "first", ["", "#!/usr/bin/env python3\r\n", "#!/no/python\n", "#!/usr/bin/env python0\n"]
)
def test_a_python_file_that_cannot_be_executed_runs_all_the_same(hive, first):
    put("s.py", first + "print('é')").chmod(0o755)

    assert hive("ADD FILE s.py; SELECT TRANSFORM(a) USING './s.py' AS x FROM t") == [("é",)]


def test_the_branches_of_an_insert_share_one_run(hive):
    put("s.py", "import os; print(os.getpid())")

    rows = hive(
        """ADD FILE s.py; CREATE TABLE u (a INT);
        FROM (SELECT TRANSFORM(a) USING 's.py' AS pid FROM t) s
        INSERT INTO u SELECT pid INSERT INTO u SELECT pid;
        SELECT count(*), count(DISTINCT a) FROM u"""
    )

    assert rows == [(2, 1)]


def test_cancelling_ends_the_script(hive):
    started = Path("started").absolute()
    put("s.py", f"import os, time\nos.symlink(str(os.getpid()), {str(started)!r})\ntime.sleep(100)")
    threading.Thread(target=lambda: wait_for(started.is_symlink) and hive.job.cancel()).start()

    with pytest.raises(Cancelled):
        hive("ADD FILE s.py; SELECT TRANSFORM(a) USING 's.py' FROM t")
    assert not psutil.pid_exists(int(os.readlink(started)))
