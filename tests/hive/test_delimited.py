import json
from datetime import date, datetime
from decimal import Decimal

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from hive_client import COMMAS, JSON, put, serde
from pystorm.sql.errors import SqlError

TABS = r"ROW FORMAT DELIMITED FIELDS TERMINATED BY '\t'"
ESCAPED = rf"{COMMAS} ESCAPED BY '\\' COLLECTION ITEMS TERMINATED BY '|' MAP KEYS TERMINATED BY ':'"


def test_missing_and_extra_fields_and_the_default_format(hive, warehouse):
    hive.table("a INT, b STRING, c INT", "1\tx\t2\textra\n2\t\n3.\t\\N\tabc\n", TABS)

    assert hive("SELECT * FROM t") == [(1, "x", 2), (2, "", None), (3, None, None)]
    assert hive.warned("extra fields: 1") and hive.warned("values of c", "NULL: 1", "'abc'")
    assert hive.warned("missing fields became NULL: 1")
    hive("CREATE TABLE u (a INT, b STRING, c INT); INSERT OVERWRITE TABLE u SELECT * FROM t")
    assert (warehouse / "u/000000_0").read_bytes().endswith(b"\n3\1\\N\1\\N\n")


@pytest.mark.parametrize(
    ("kind", "cells"),
    [
        (
            "INT",
            {"4.7": 4, "-4.7": -4, "+1": 1, "007": 7, ".5": 0, "-3": -3, " 1": None, "1 ": None},
        ),
        ("INT", {"1": 1, "0x10": None, "1e2": None, "-": None, "": None, "--1": None, "٣": None}),
        ("TINYINT", {"127": 127, "128": None, "-128": -128}),
        ("BIGINT", {str(2**63 - 1): 2**63 - 1, str(2**63): None}),
        ("DOUBLE", {"1.5": 1.5, " 1": 1.0, "1e2": 100.0, "inf": None, "1.2.3": None, "1_0": None}),
        ("DECIMAL(5,2)", {"1.005": Decimal("1.01"), "2": Decimal(2), "1000": None, "-": None}),
        ("BOOLEAN", {"TRUE": True, "false": False, "t": None, "1": None}),
        (
            "DATE",
            {"2020-01-02": date(2020, 1, 2), "2020-1-3": date(2020, 1, 3), "2020-02-30": None},
        ),
        ("TIMESTAMP", {"2020-01-02 03:04:05": datetime(2020, 1, 2, 3, 4, 5), "epoch": None}),
        ("VARCHAR(2)", {"abc": "ab", "": ""}),
        ("BINARY", {"YWJj": b"abc", "a b": b"a b", "": b""}),
    ],
)
def test_a_cell_reads_the_same_alone_and_among_others(hive, kind, cells):
    hive.table(f"v {kind}", "".join(f"{text}\n" for text in cells))
    assert [row[0] for row in hive("SELECT v FROM t")] == list(cells.values())
    assert hive.warned(f"NULL: {list(cells.values()).count(None)},") == (None in cells.values())

    for text, value in cells.items():
        put("t/data", text + "\n")
        assert hive("SELECT v FROM t") == [(value,)]


def test_a_dropped_fraction_is_counted_but_a_zero_one_is_not(hive):
    hive.table("v INT", "1.0\n2.5\n3.25\n4\n")

    hive("SELECT sum(v) FROM t")

    assert hive.warnings == ["Reading t: values of v that lost a fraction: 2, such as '2.5'."]


def test_nested_values(hive):
    lines = b"\1\1\1\n\\N\1\\N\1\\N\1\\N\n"
    lines += b"a\2\2\\N\1k\0031\2k\0032\2j\2\\N\0033\0011\2b\2c\0011\0032\2\0023\n\n"
    hive.table(
        "a ARRAY<STRING>, m MAP<STRING,INT>, s STRUCT<a:INT,b:STRING>, n ARRAY<ARRAY<INT>>",
        lines,
        "",
    )

    assert hive("SELECT * FROM t") == [
        ([], [], {"a": None, "b": None}, []),
        (None, None, None, None),
        (["a", "", None], [("k", 1), ("j", None)], {"a": 1, "b": "b"}, [[1, 2], [], [3]]),
        ([], None, None, None),
    ]


def test_escapes_and_another_mark_for_null(hive):
    hive.table(
        "a STRING, b STRING", "a\\,b,c\\\\,d\n\\n\\q,-\n\\-,x\\\n", f"{ESCAPED} NULL DEFINED AS '-'"
    )

    assert hive("SELECT * FROM t") == [("a,b", "c\\"), ("\nq", None), ("-", "x\\")]


@pytest.mark.parametrize(
    ("kind", "value", "cause"),
    [
        ("STRING", "'a,b'", "ESCAPED BY"),
        ("STRING", r"'a\nb'", "line end"),
        ("STRING", r"'a\rb'", "line end"),
        ("STRING", r"'\\N'", "as NULL"),
        ("ARRAY<STRING>", r"array('a\002b')", "ESCAPED BY"),
        ("ARRAY<STRING>", "array('')", "empty array"),
        ("ARRAY<INT>", "array(CAST(NULL AS INT))", "as NULL"),
    ],
)
def test_a_value_that_would_read_back_differently_is_not_written(hive, kind, value, cause):
    hive.table(f"v {kind}", "\\N\n")

    with pytest.raises(SqlError, match=f"of v would read back differently.*{cause}"):
        hive(f"INSERT OVERWRITE TABLE t SELECT {value}")
    assert hive("SELECT * FROM t") == [(None,)]


@pytest.mark.parametrize("row_format", ["", ESCAPED, serde(JSON)])
def test_every_type_reads_back_as_written(hive, row_format):
    query = """SELECT 1Y a, 9223372036854775807 b, CAST(0.1 AS FLOAT) c, 1e-10 d, true e,
        CAST('12345678901234567890.123456789' AS DECIMAL(38,10)) f, DATE '2020-01-02' g,
        TIMESTAMP '2020-01-02 03:04:05.123456' h, CAST('é"' AS BINARY) i, 'é"\\\\' j,
        map(1, array('x', NULL)) k, named_struct('p', 1.5, 'q', array(1, 2)) l,
        CAST('Infinity' AS DOUBLE) m, CAST(NULL AS INT) n"""

    assert hive(f"CREATE TABLE t {row_format} AS {query}; SELECT * FROM t") == hive(query)


_text = st.text("ab,|:\\Nn é", max_size=4)
_row = st.fixed_dictionaries(
    {
        "s": st.none() | _text,
        "a": st.none() | st.lists(st.none() | _text, min_size=2, max_size=3),
        "m": st.none() | st.dictionaries(_text, st.none() | _text, max_size=2),
    }
)


@settings(
    max_examples=5,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(st.lists(_row, min_size=10, max_size=40))
def test_escaped_text_reads_back_as_written(hive, rows):
    columns = "s STRING, a ARRAY<STRING>, m MAP<STRING,STRING>"
    hive("DROP TABLE IF EXISTS t; DROP TABLE IF EXISTS u")
    hive.table(columns, "\n".join(map(json.dumps, rows)), serde(JSON))

    found = hive(f"CREATE TABLE u {ESCAPED} AS SELECT * FROM t; SELECT * FROM u")

    assert found == [
        (r["s"], r["a"], None if r["m"] is None else list(r["m"].items())) for r in rows
    ]
