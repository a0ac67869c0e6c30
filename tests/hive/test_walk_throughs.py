"""The examples and the manual's page, and the mistakes that users bring from older articles."""

import re
import shutil
from pathlib import Path

import pytest

from hive_client import put
from pystorm.sql.errors import SqlError
from support import ROOT, pystorm

DAY = ("25/Jan/2010", "192.0.2.1")


def example(name):
    shutil.copytree(ROOT / "examples" / name, ".", dirs_exist_ok=True)
    return next(Path().glob("*.sql")).read_text()


@pytest.mark.parametrize("saved", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n")])
def test_an_access_log_goes_through_a_script(hive, saved):
    example("hive_access_log")
    for name in ("access_log.sql", "web.log", "day_ip.py"):
        put(name, saved(Path(name).read_text()))

    done = pystorm("hive", "-f", "access_log.sql", "--format", "csv")

    assert done.stdout.splitlines() == [
        *("dt,remote_ip", ",".join(DAY), ",".join(DAY)),
        *("dt,remote_ip,_c2", ",".join(DAY) + ",2"),
    ]
    assert "2 Rows loaded to dw_log_ip" in done.stderr
    rows = hive("SELECT * FROM access_log")
    assert (len(rows), rows[0][5:9], rows[3]) == (4, ("-", "302", "250", "0"), (None,) * 12)


def test_a_full_path_needs_no_add_file(hive):
    script = example("hive_access_log").replace("ADD FILE day_ip.py;", "")

    assert hive(script.replace("'day_ip.py'", f"'{Path.cwd()}/day_ip.py'")) == [(*DAY, 2)]


def test_filling_a_table_under_another_name_suggests_the_near_one(hive):
    script = example("hive_access_log").replace(
        "CREATE TABLE dw_log_ip", "CREATE TABLE dw_log_ip_test"
    )

    with pytest.raises(SqlError, match=r"line 10.*Table not found: dw_log_ip.*'dw_log_ip_test'"):
        hive(script)


def test_a_python_2_script_fails_with_its_error_and_a_padded_tab_keeps_its_spaces(hive):
    script = example("hive_access_log")
    hive(script)
    insert = script[script.index("FROM access_log") : script.index("select dt")]

    put("day_ip.py", 'print "a", "\\t", "b"\n')
    with pytest.raises(SqlError, match="SyntaxError"):
        hive(insert)
    assert hive("SELECT * FROM dw_log_ip") == [DAY, DAY]

    put("day_ip.py", 'print("a", "\\t", "b")\n')
    assert hive(insert + "SELECT * FROM dw_log_ip") == [("a ", " b")]


def test_json_logs_are_read_as_they_are_finished(hive):
    script = example("hive_json_logs")
    first = [("string data", 400, pytest.approx(0.99)), (None, 7, None)]
    growing = put("tail_table/events.2.tmp", '{"fieldB":8}\n')

    assert (hive(script), hive.columns, hive.warnings) == (
        first,
        ["fielda", "fieldb", "fieldc"],
        [],
    )
    growing.rename("tail_table/events.2")
    assert hive(script) == [*first, (None, 8, None)]


def test_swapped_types_are_named_with_the_value(hive):
    script = example("hive_json_logs").replace(
        "fieldA string, fieldB int", "fieldA int, fieldB string"
    )

    assert hive(script)[0] == (None, "400", pytest.approx(0.99))
    assert hive.warned("fielda", "'string data'", ": 1")


def test_the_manuals_statements_run(hive):
    put("access.log", '192.0.2.1 [01/Jul/2021:05:02:53 +0000] "GET /list" 200 512\n')
    put("events/day=2021-07-01/a.json", '{"user": {"id": 7}, "tags": ["x", "y"]}\n')
    put("upper.py", "import sys\nsys.stdout.write(sys.stdin.read().upper())\n")
    blocks = re.findall(r"```sql\n(.*?)```", (ROOT / "docs/hive.md").read_text(), re.DOTALL)

    results = [(hive(block), hive.warnings) for block in blocks]

    assert results == [([(200, 1, 512)], []), ([(7, "x"), (7, "y")], []), ([("/LIST",)], [])]
