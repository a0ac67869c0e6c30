"""How `pystorm drill` and `pystorm hive` write rows."""

import csv
import io
import json
import random
from datetime import date, datetime, time
from decimal import Decimal

import pyarrow as pa
import pytest

from pystorm.sql import output
from pystorm.sql.session import Result


def written(format, columns):
    return b"".join(output.FORMATS[format](Result.of(columns))).decode()


@pytest.mark.parametrize(
    ("value", "kind", "text", "as_json"),
    [
        (0.99, pa.float32(), "0.99", "0.99"),
        (-30.0, None, "-30.0", "-30.0"),
        (1509926023000.0, None, "1509926023000.0", "1509926023000.0"),
        (float("-inf"), None, "-Infinity", "-Infinity"),
        (Decimal("0.000000010"), None, "0.000000010", "0.000000010"),
        (True, None, "true", "true"),
        (date(2020, 7, 9), None, "2020-07-09", '"2020-07-09"'),
        (datetime(2020, 7, 9, 1, 2, 30), None, "2020-07-09 01:02:30", '"2020-07-09 01:02:30"'),
        (time(1, 2, 3, 40_000), None, "01:02:03.04", '"01:02:03.04"'),
        (pa.MonthDayNano([0, 1, 90 * 10**9]), None, "P1DT90S", '"P1DT90S"'),
        (b"a\xff", None, "a\\xff", '"a\\\\xff"'),
        ('{"a":1}', pa.json_(), '{"a":1}', '{"a":1}'),
        ([(1, [0.1, None])], pa.map_(pa.int8(), pa.list_(pa.float32())), *['{"1":[0.1,null]}'] * 2),
        ({"d": date(2020, 7, 9), "n": None}, None, *['{"d":"2020-07-09","n":null}'] * 2),
    ],
)
def test_each_type_is_spelled_exactly(value, kind, text, as_json):
    column = {"v": pa.array([value, None, value], kind)[1:]}

    assert list(csv.reader(io.StringIO(written("csv", column)))) == [["v"], [""], [text]]
    assert written("jsonl", column) == f'{{"v":null}}\n{{"v":{as_json}}}\n'
    assert written("table", column).splitlines()[4].strip("| ") == text


def test_any_text_comes_back(monkeypatch):
    monkeypatch.setattr(output, "_MOST_ROWS", 7)
    rng = random.Random(1)
    texts = ["".join(rng.choices('a,"\t\r\n\\Né', k=rng.randrange(4))) for _ in range(300)]
    columns = {'a,"\t': texts, "b": texts[::-1]}
    rows = [list(columns), *map(list, zip(*columns.values(), strict=True))]

    def unescaped(cell):
        return json.loads('"' + cell.replace('"', '\\"') + '"')

    assert list(csv.reader(io.StringIO(written("csv", columns), newline=""))) == rows
    assert [
        list(map(unescaped, line.split("\t"))) for line in written("tsv", columns).splitlines()
    ] == rows
    assert [
        list(json.loads(line).values()) for line in written("jsonl", columns).splitlines()
    ] == rows[1:]
    assert written("tsv", {"a": [None, "\\N"]}) == "a\n\\N\n\\\\N\n"


def test_a_table_lines_up_and_keeps_control_codes_from_the_terminal(monkeypatch):
    monkeypatch.setattr(output, "_MOST_ROWS", 2)
    monkeypatch.setattr(output, "_FIRST_ROWS", 2)

    assert written(
        "table", {"name": ["日本", None, "\x1b[2J\n"], "n": [1, 20, 3]}
    ).splitlines() == [
        "+------+----+",
        "| name | n  |",
        "+------+----+",
        "| 日本 |  1 |",
        "| NULL | 20 |",
        "+-----------+----+",
        "| name      | n  |",
        "+-----------+----+",
        "| \\x1b[2J\\n |  3 |",
        "+-----------+----+",
    ]


def test_no_rows_and_a_spreadsheet():
    nothing = {"a": pa.array([], pa.int8())}

    assert [written(each, nothing) for each in ("table", "csv", "jsonl")] == [
        "+---+\n| a |\n+---+\n",
        "a\n",
        "",
    ]
    assert written("spreadsheet", {"a": ["=1+1"], "n": [-1]}) == "\ufeffa,n\r\n'=1+1,-1\r\n"
