"""What scripts mean and what is refused, with no server."""

import sys
import time
from collections import Counter
from datetime import datetime

import pytest

from pystorm import Secret
from pystorm.engine.values import unpack
from pystorm.sql.errors import SqlError, collected_warnings
from pystorm.sql.storm import compile_script
from pystorm.sql.storm.script import Script
from pystorm.testing import Harness, run
from pystorm.topology.errors import PystormError
from support import pystorm, wait_for

# Nothing here connects to it.
AT = "LOCATION 'kafka://t?bootstrap-servers=127.0.0.1:1'"
FUNCTIONS = """
from datetime import datetime
from decimal import Decimal

def add(a: int, b: int) -> int:
    return a + b

def or_else(text: str | None, other: str) -> str:
    return other if text is None else text

def share(n: int) -> float:
    return 12 / n

def untruthful(n: int) -> int:
    return n / 2

def depth(value: dict) -> list:
    return [len(value), value]

def midnight(at: datetime, price: Decimal) -> datetime:
    return at.replace(hour=int(price))

def bare(n):
    return n

calls = []

def serial() -> int:
    calls.append(0)
    return len(calls)

def flaky(n: int) -> int:
    calls.append(n)
    if len(calls) < 3:
        raise ConnectionError("the service is down")
    return n

class Static:
    @staticmethod
    def evaluate(n: int) -> int:
        return -n

class Model:
    def __init__(self):
        self.weight = 3

    def evaluate(self, n: int) -> int:
        return self.weight * n
"""


def tables(source, sink):
    return f"CREATE EXTERNAL TABLE SRC ({source}) {AT}\nCREATE EXTERNAL TABLE DST ({sink}) {AT}\n"


def outcome(script, rows, config=None):
    result = run(compile_script(script, config, inputs={"SRC": rows}))
    return list(map(tuple, result["DST"])), [each.error for each in result.dead_letters]


@pytest.fixture
def beside_functions(tmp_path, monkeypatch):
    (tmp_path / "funcs.py").write_text(FUNCTIONS)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def save(text):
        (tmp_path / "job.sql").write_text(text)
        return tmp_path / "job.sql"

    yield save
    sys.modules.pop("funcs", None)


def test_columns_go_by_position_and_unlisted_ones_are_null():
    script = tables('ID INT PRIMARY KEY, "id" INT', 'A INT PRIMARY KEY, "a" BIGINT, C VARCHAR')
    script += 'INSERT INTO DST ("a", A) SELECT STREAM ID + 1 AS A, "id" AS "a" FROM SRC'

    assert outcome(script, [{"ID": 1, "id": 7}]) == ([(7, 2, None)], [])


def test_a_script_may_be_saved_in_any_way(tmp_path):
    text = """\ufeff-- Two tables.
        create external table src (id int primary key, note varchar) -- a comment; with a stop
          location 'kafka://t?bootstrap-hosts=127.0.0.1:1';

        CREATE EXTERNAL TABLE DST (ID INT, NOTE VARCHAR, PRIMARY KEY (ID) NOT ENFORCED)
          PARALLELISM 2 LOCATION 'kafka://t?bootstrap-servers=127.0.0.1:1'
        CREATE VIEW big (n, text) AS SELECT id, note || ';''\\' FROM src WHERE id > 1
        insert into dst select * from big; INSERT INTO dst SELECT -id, note FROM src WHERE id = 1
    """
    (tmp_path / "job.sql").write_bytes(text.replace("\n", "\r\n").encode())

    rows, _ = outcome(tmp_path / "job.sql", [{"id": 1, "note": "a"}, {"id": 2, "note": "b"}])

    assert sorted(rows) == [(-1, "a"), (2, "b;'\\")]


def test_values_are_cast_to_the_sink_with_a_warning_where_a_fraction_can_go():
    script = tables("X DOUBLE PRIMARY KEY, T VARCHAR", "N TINYINT PRIMARY KEY, T VARCHAR(2)")
    given = [{"X": -2.9, "T": "ab"}, {"X": 300}, {"X": 1, "T": "abc"}, {"X": 4.7}]

    with collected_warnings() as warnings:
        rows, reasons = outcome(f"{script}INSERT INTO DST SELECT X, T FROM SRC", given)

    assert rows == [(-2, "ab"), (4, None)]
    assert ["DST.N" in reasons[0], "DST.T" in reasons[1]] == [True, True]
    assert len(warnings) == 1 and "fraction" in warnings[0] and "DST.N" in warnings[0]


def test_a_bad_row_is_kept_whole_and_its_neighbours_go_on():
    script = tables("ID INT PRIMARY KEY, S VARCHAR, D INT", "ID INT PRIMARY KEY, N INT")
    script += "INSERT INTO DST SELECT ID, 12 / D FROM SRC WHERE S <> 'skip' AND CAST(S AS INT) > 0"
    given = [(1, "1", 2), (2, "4.7", 1), (3, "skip", 0), (4, "1", 0), (5, "0", 0), (6, "2", 3)]
    messages = [dict(zip(("ID", "S", "D"), row, strict=True)) for row in given]

    result = run(compile_script(script, inputs={"SRC": [*messages, "{oops", {"ID": 4.7}]}))

    assert result["DST"] == [(1, 6), (6, 4)]
    letters = {tuple(unpack(each.values)): each.error for each in result.dead_letters}
    assert letters.keys() == {(2, "4.7", 1), (4, "1", 0), ("{oops",), ('{"ID":4.7}',)}
    assert "4.7" in letters[2, "4.7", 1] and "zero" in letters[4, "1", 0].lower()


def test_many_bad_rows_are_no_outage_and_take_no_query_each():
    script = tables("ID INT PRIMARY KEY, S VARCHAR", "ID INT PRIMARY KEY")
    script += "INSERT INTO DST SELECT CAST(S AS INT) FROM SRC"
    given = [{"ID": n, "S": "x" if n % 100 else str(n)} for n in range(20_000)]
    started = time.process_time()

    rows, reasons = outcome(script, given)

    assert rows == [(n,) for n in range(0, 20_000, 100)] and len(reasons) == 19_800
    assert time.process_time() - started < 10


@pytest.mark.parametrize(
    ("query", "kept"),
    [
        ("SRC.ID FROM SRC LEFT JOIN D ON SRC.ID = D.ID AND 1 / (SRC.ID - N) > 0", [1, 3]),
        ("CAST(S AS INT) + (SELECT MIN(N) FROM D) FROM SRC", [1, 3]),
        ("ID FROM SRC WHERE CAST(S AS INT) IN (SELECT ID FROM D)", [1]),
        ("(SELECT ID FROM D WHERE D.ID = SRC.ID OR SRC.ID = 2) FROM SRC", [1, None]),
        ("FLATTEN(ARRAY[ID, CAST(S AS INT) * 10]) FROM SRC", [1, 10, 3, 30]),
    ],
)
def test_a_row_that_fails_a_lookup_or_a_flatten_is_bad_alone(query, kept):
    script = tables("ID INT PRIMARY KEY, S VARCHAR", "ID INT PRIMARY KEY")
    script += "CREATE EXTERNAL TABLE D (ID INT, N INT) LOCATION 'file:///nowhere'\n"
    inputs = {
        "SRC": [{"ID": 1, "S": "1"}, {"ID": 2, "S": "x"}, {"ID": 3, "S": "3"}],
        "D": [{"ID": 1, "N": 0}, {"ID": 2, "N": 2}],
    }

    result = run(compile_script(f"{script}INSERT INTO DST SELECT {query}", inputs=inputs))

    assert Counter(id for (id,) in result["DST"]) == Counter(kept)
    assert [tuple(unpack(each.values)) for each in result.dead_letters] == [(2, "x")]


def test_deep_nesting_works_and_leaves_the_recursion_limit_as_it_was():
    before, deep = sys.getrecursionlimit(), f"{'ABS(' * 60}ID{')' * 60}{' + 1' * 100}"
    script = tables("ID INT PRIMARY KEY", "ID INT PRIMARY KEY") + "INSERT INTO DST SELECT "

    assert outcome(f"{script}{deep} FROM SRC", [{"ID": -1}]) == ([(101,)], [])
    with pytest.raises(SqlError):
        Script(script + deep)
    assert sys.getrecursionlimit() == before < 6000


def test_the_clock_advances_from_batch_to_batch():
    script = tables("ID INT PRIMARY KEY", "T TIMESTAMP PRIMARY KEY")

    with Harness(
        compile_script(
            f"{script}INSERT INTO DST SELECT CURRENT_TIMESTAMP FROM SRC", inputs={"SRC": []}
        )
    ) as harness:

        def latest():
            harness.send("SRC", [1])
            return harness.output("DST")[-1]

        first = latest()
        wait_for(lambda: latest() > first, 5)


def test_the_session_zone_is_that_of_timestamps():
    script = tables("T TIMESTAMP PRIMARY KEY", "T TIMESTAMP PRIMARY KEY")
    script += "INSERT INTO DST SELECT T FROM SRC"

    rows, _ = outcome(script, [{"T": "2024-01-01T00:00:00Z"}], {"sql.time.zone": "Asia/Tokyo"})

    assert rows == [(datetime(2024, 1, 1, 9),)]


@pytest.mark.parametrize(
    ("path", "call", "kind", "expected", "bad"),
    [
        ("add", "F(ID, 10)", "INT", [10, 13, None], None),
        ("or_else", "F(NAME, 'none')", "VARCHAR", ["none", "c", "none"], None),
        ("share", "F(ID)", "DOUBLE", [4.0, None], "ZeroDivisionError"),
        ("untruthful", "F(ID)", "INT", [0, None], "it returned 1.5"),
        ("depth", "F(M)", "ANY", ['[1,{"a":2}]', None, None], None),
        (
            "midnight",
            "EXTRACT(HOUR FROM F(TIMESTAMP '2024-01-01 09:00:00', ID))",
            "INT",
            [0, 3, None],
            None,
        ),
        ("flaky", "F(ID)", "INT", [0, 3, None], None),
        ("serial", "F()", "INT", [1, 2, 3], None),
        ("share", "F(ID) + FLOOR(RAND())", "DOUBLE", [4.0, None], "ZeroDivisionError"),
        ("Static", "F(ID)", "INT", [0, -3, None], None),
        ("Model", "F(ID)", "INT", [0, 9, None], None),
    ],
)
def test_python_functions(beside_functions, path, call, kind, expected, bad):
    script = tables("ID INT PRIMARY KEY, NAME VARCHAR, M ANY", f"V {kind} PRIMARY KEY")
    script += f"CREATE FUNCTION F AS 'funcs.{path}'\nINSERT INTO DST SELECT {call} FROM SRC"
    given = [{"ID": 0, "M": {"a": 2}}, {"ID": 3, "NAME": "c"}, {}]

    result = run(
        compile_script(beside_functions(script), inputs={"SRC": given}), raise_errors=False
    )

    assert [value for (value,) in result["DST"]] == expected
    assert [bad in each.error for each in result.dead_letters] == [True] * bool(bad)


@pytest.mark.parametrize(
    ("statement", "words"),
    [
        ("INSERT INTO DST SELECT STREAM PLUS2(NAME, 10) FROM SRC", ["PLUS2", "VARCHAR"]),
        ("INSERT INTO DST SELECT PLUS2(ID) FROM SRC", ["PLUS2"]),
        ("CREATE FUNCTION G AS 'funcs.add' USING JAR 'g.jar'", ["USING JAR"]),
        ("CREATE FUNCTION G AS 'funcs.ad'", ["'ad'", "'add'"]),
        ("CREATE FUNCTION G AS 'com.example.Plus'", ["module 'com'", "Java"]),
        ("CREATE FUNCTION G AS 'funcs.bare'", ["'n'", "annotation"]),
        ("CREATE FUNCTION G AS 'funcs.calls'", ["plain function"]),
        ("CREATE FUNCTION PLUS2 AS 'funcs.add'", ["already"]),
        ("INSERT INTO DSTT SELECT ID FROM SRC", ["DSTT", "'DST'", "column 13"]),
        ("INSERT INTO DST SELECT ID FROM SRCC", ["SRCC", "'SRC'"]),
        ("INSERT INTO DST (IDD) SELECT ID FROM SRC", ["IDD", "'ID'"]),
        ("INSERT INTO DST SELECT * FROM SRC", ["has 2 columns", "1: ID"]),
        ("INSERT INTO DST SELECT DATE '2020-01-01' FROM SRC", ["DST.ID"]),
        (";SELECT ID FROM SRC", ["INSERT INTO"]),
        ("CREATE TABLE T (A INT)", ["CREATE EXTERNAL TABLE"]),
        ("CREATE VIEW V AS SELECT NAM FROM SRC", ["NAM", "NAME"]),
        ("CREATE EXTERNAL TABLE T (A INT NOT NULL)", ["WHERE A IS NOT NULL"]),
        ("CREATE EXTERNAL TABLE T (A INT COMMENT 'a', B AS A)", ["CREATE VIEW"]),
        ("CREATE TEMPORARY VIEW V AS SELECT TRY_CAST(NAME AS INT) FROM SRC", ["TRY_CAST", "CASE"]),
        ("CREATE VIEW V AS SELECT JSON_VALUE(NAME, '$') FROM SRC", ["GET_JSON_OBJECT"]),
        ("CREATE VIEW V AS SELECT 1 FROM SRC JOIN DST FOR SYSTEM_TIME AS OF 1", ["plain JOIN"]),
        ("CREATE VIEW V AS SELECT 1 FROM TUMBLE(DATA => TABLE SRC)", ["without names"]),
        ("CREATE VIEW SRC AS SELECT ID FROM DST", ["already"]),
    ],
)
def test_a_wrong_statement_is_refused_with_its_line(beside_functions, statement, words):
    script = tables("ID INT PRIMARY KEY, NAME VARCHAR", "ID INT PRIMARY KEY")

    with pytest.raises(SqlError) as raised:
        Script(beside_functions(f"{script}CREATE FUNCTION PLUS2 AS 'funcs.add'\n{statement}"))

    assert [word for word in ["line 4,", *words] if word not in str(raised.value)] == []


KEYED = "(A INT PRIMARY KEY)"
AVRO = f"{KEYED} STORED AS INPUTFORMAT 'a.AvroScheme' OUTPUTFORMAT 'a.AvroSerializer' {AT}"


@pytest.mark.parametrize(
    ("rest", "words"),
    [
        (KEYED, "LOCATION"),
        (f"(A INT) {AT}", "primary key"),
        (f"(A INT PRIMARY KEY, B INT PRIMARY KEY) {AT}", "primary key"),
        (f"{KEYED} LOCATION 'kafka://t'", "bootstrap-servers"),
        (f"{KEYED} LOCATION 'kafka://127.0.0.1:2/brokers?topic=t'", "kafka://t?bootstrap-servers="),
        (f"{KEYED} LOCATION 'redis://127.0.0.1:1'", "scheme 'redis'"),
        (f"{KEYED} LOCATION 'kafka://t?bootstrap_servers=127.0.0.1:1'", "'bootstrap-servers'"),
        (f"{KEYED} LOCATION 'kafka://a b?bootstrap-servers=127.0.0.1:1'", "topic's name"),
        (f"{KEYED} LOCATION 'file:///t?follow=maybe'", "true or false"),
        (f"{KEYED} LOCATION 'file:///t?header=true'", "STORED AS CSV"),
        (f"(A INT PRIMARY KEY, a INT) {AT}", "twice"),
        (f"{KEYED} {AT} PARALLELISM 0", "PARALLELISM"),
        (f"{KEYED} {AT} {AT}", "once each"),
        (f"{KEYED} {AT} TBLPROPERTIES '{{producer}}'", "JSON object"),
        (f"""{KEYED} {AT} TBLPROPERTIES '{{"produser":{{}}}}'""", "'producer'"),
        (f"""{KEYED} {AT} TBLPROPERTIES '{{"input.tsv.delimiter":"ab"}}'""", "one character"),
        (f"""{KEYED} {AT} TBLPROPERTIES '{{"producer":{{"key.serializer":"a.B"}}}}'""", "'B'"),
        (f"{KEYED} STORED AS INPUTFORMAT 'a.JsnScheme' OUTPUTFORMAT 'b' {AT}", "JsonScheme"),
        (f"{AVRO}\nINSERT INTO T SELECT A FROM T", "input.avro.schema"),
        (
            f"""{AVRO} TBLPROPERTIES '{{"input.avro.schema":"int"}}'
            INSERT INTO T SELECT A FROM T""",
            "record",
        ),
        (f"(A INT PRIMARY KEY, WATERMARK FOR A AS A) {AT}", "TIMESTAMP"),
        (f"(A TIMESTAMP PRIMARY KEY, WATERMARK FOR A AS A + INTERVAL '1' DAY) {AT}", "the form"),
    ],
)
def test_a_wrong_table_is_refused(rest, words):
    with pytest.raises(SqlError) as raised:
        Script(f"CREATE EXTERNAL TABLE T {rest}")

    assert words in str(raised.value) and raised.value.line


def test_an_old_location_takes_its_brokers_from_a_table_of_the_same_zookeeper():
    script = Script("""
        CREATE EXTERNAL TABLE SRC (A INT PRIMARY KEY) LOCATION 'kafka://zk:2181/brokers?topic=in'
        CREATE EXTERNAL TABLE DST (A INT PRIMARY KEY) LOCATION 'kafka://zk:2181/brokers?topic=out'
          TBLPROPERTIES '{"producer":{"bootstrap.servers":"${env:BROKERS}"}}'
        INSERT INTO DST SELECT A FROM SRC
    """)

    spout = script.topology().declarations["SRC"].template

    assert (spout._topics.names, spout._client._servers) == (["in"], Secret.env("BROKERS"))


def test_explain_prints_each_statement_and_its_plan(tmp_path):
    table = "CREATE EXTERNAL TABLE T (A INT PRIMARY KEY ASC) "
    table += "LOCATION 'kafka://my_topic?bootstrap-servers=127.0.0.1:1' PARALLELISM 3"
    (tmp_path / "job.sql").write_text(f"{table}\nINSERT INTO T SELECT A + 1 FROM T WHERE A < 3\n")

    done = pystorm("sql", "job.sql", "--explain", "--jars", "a.jar", cwd=tmp_path)

    assert [line.partition("(")[0] for line in done.stdout.splitlines()] == [
        "query> CREATE EXTERNAL TABLE T ",
        "No plan presented on DDL",
        "",
        "query> INSERT INTO T SELECT A + 1 FROM T WHERE A < 3",
        "plan>",
        "LogicalTableModify",
        "  LogicalProject",
        "    LogicalFilter",
        "      EnumerableTableScan",
    ]
    assert (done.returncode, "ignored" in done.stderr) == (0, True)


def test_a_missing_source_file_stops_the_run(tmp_path):
    script = f"CREATE EXTERNAL TABLE T (A INT) LOCATION 'file://{tmp_path}/none';"

    with pytest.raises(PystormError, match="no file at"):
        run(compile_script(f"{script}INSERT INTO T SELECT A FROM T", inputs={}))
