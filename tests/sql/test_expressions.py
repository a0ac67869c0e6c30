"""What each dialect's operators, casts and functions give."""

import re
from dataclasses import replace
from datetime import UTC, date, datetime, time, timedelta
from decimal import ROUND_DOWN, Context, Decimal
from random import Random

import pyarrow as pa
import pytest

from planning import database, rows, run, value
from pystorm.formats import java_regex
from pystorm.sql import types
from pystorm.sql.casts import assign
from pystorm.sql.dialects import DRILL, HIVE, STORM
from pystorm.sql.errors import EvaluationError, SqlError
from pystorm.sql.expr import literal
from pystorm.sql.functions import FUNCTIONS, GET_TIME
from pystorm.sql.functions.aggregates import AGGREGATES, ANALYTICS
from support import ROOT

FAILS, REFUSED, SKIP = "fails on the row", "is refused", "is not asked"
COLUMNS = {
    "big": pa.array([2**31 - 1], pa.int32()),
    "xs": [10, 20, 30],
    "missing": pa.array([None], pa.list_(pa.int64())),
    "json": '{"b":1,"f":4.7,"s":"12","a/b":null,"c":[10,{"d":true}]}',
}


def check(dialect, expression, expected):
    if expected in (FAILS, REFUSED):
        with pytest.raises(SqlError) as raised:
            value(dialect, expression, **COLUMNS)
        assert isinstance(raised.value, EvaluationError) == (expected == FAILS)
    elif expected != SKIP:
        found = value(dialect, expression, **COLUMNS)
        assert (found, type(found)) == (expected, type(expected)), dialect.name


@pytest.mark.parametrize(
    ("expression", "storm", "drill", "hive"),
    [
        ("399/100", 3, 3, 3.99),
        ("-7/2", -3, -3, -3.5),
        ("1/0", FAILS, FAILS, None),
        ("1 % 0", FAILS, FAILS, None),
        ("1e0/0", float("inf"), float("inf"), None),
        ("CAST(4.7e0 AS INT)", 4, 5, 4),
        ("CAST(2.5e0 AS INT)", 2, 3, 2),
        ("CAST(-2.5e0 AS INT)", -2, -3, -2),
        ("CAST(0.49999999999999994e0 AS INT)", 0, 0, 0),
        ("CAST(2.5 AS INT)", 2, 3, 2),
        ("CAST(100.125 AS DECIMAL(8,2))", Decimal("100.12"), *[Decimal("100.13")] * 2),
        ("CAST(1000 AS DECIMAL(3,1))", FAILS, FAILS, None),
        ("CAST('4.7' AS INT)", FAILS, FAILS, 4),
        ("CAST('-.5' AS INT)", FAILS, FAILS, 0),
        ("CAST(' 7 ' AS INT)", 7, 7, 7),
        *[(f"CAST('{s}' AS INT)", FAILS, FAILS, None) for s in ("1e2", "0x10", "1_0", "abc", "")],
        ("CAST('epoch' AS TIMESTAMP)", FAILS, FAILS, None),
        ("CAST('2020-02-30' AS DATE)", FAILS, FAILS, None),
        ("CAST('2020-01-02T03:04:05+02:00' AS TIMESTAMP)", *[datetime(2020, 1, 2, 1, 4, 5)] * 3),
        ("CAST('yes' AS BOOLEAN)", FAILS, FAILS, True),
        ("CAST(TRUE AS VARCHAR)", "TRUE", "true", "TRUE"),
        ("big + 1", FAILS, FAILS, FAILS),
        ("CAST(1e10 AS INT)", FAILS, FAILS, FAILS),
        ("'10' > 9", REFUSED, True, True),
        ("'x' > 9", REFUSED, FAILS, None),
        ("'1.5' + 1", REFUSED, 2.5, 2.5),
        ("CASE WHEN FALSE THEN 'a' ELSE 1 END", REFUSED, "1", "1"),
        ("SUBSTRING('hello', 0, 2)", "h", "", "he"),
        ("SUBSTRING('hello', -3, 2)", "", "", "ll"),
        ("SUBSTRING('hello', -9, 7)", "", "", ""),
        ("SUBSTRING('hello', 2, -1)", FAILS, "", ""),
        ("{fn CONCAT('a', NULL)}", None, "a", None),
        ("xs[1]", 10, 20, 20),
        ("xs[0]", None, 10, 10),
        ("xs[-1]", None, None, None),
        ("'abc' SIMILAR TO 'a%'", True, True, SKIP),
        ("regexp_replace('aaa', 'a', 'b')", SKIP, "bbb", "bbb"),
        ("{fn LOG(EXP(2))}", 2.0, 2.0, 2.0),
        ("LN(0)", FAILS, float("-inf"), None),
        ("SQRT(-1) > 0", False, True, None),
        ("size(missing)", None, SKIP, -1),
        ("CARDINALITY(missing)", None, None, None),
        ("INITCAP('a-b c')", "A-B C", "A-B C", "A-b C"),
        (
            "DATE '2020-01-31' + INTERVAL '25' HOUR",
            date(2020, 2, 1),
            *[datetime(2020, 2, 1, 1)] * 2,
        ),
        ("'a''b'", "a'b", "a'b", "ab"),
        (r"'\t\d'", r"\t\d", r"\t\d", "\td"),
    ],
)
def test_each_dialect_keeps_its_own_answer(expression, storm, drill, hive):
    for dialect, expected in ((STORM, storm), (DRILL, drill), (HIVE, hive)):
        check(dialect, expression, expected)


@pytest.mark.parametrize(
    ("expression", "expected"),
    {
        "OVERLAY('stream' PLACING 'XY' FROM 3)": "stXYam",
        "OVERLAY('ab' PLACING 'XY' FROM 2 FOR 9)": "aXY",
        "SUBSTRING('topology' FROM 3 FOR 4)": "polo",
        "POSITION('ol' IN 'bolt')": 2,
        "POSITION('l' IN 'hello' FROM 4)": 4,
        "INITCAP('big sPOUT')": "Big Spout",
        "TRIM(LEADING ' ' FROM '  a ')": "a ",
        "TRIM(TRAILING 'x' FROM 'xax') || TRIM(' b ')": "xab",
        "CHARACTER_LENGTH('\u00e9\U0001f600')": 2,
        "UPPER('stra\u00dfe')": "STRASSE",
        "x'01' || SUBSTRING(x'020304' FROM 2)": b"\1\3\4",
        "POSITION(x'23' IN x'123423')": 3,
        "OVERLAY(x'010203' PLACING x'ff' FROM 2)": b"\1\xff\3",
        "MOD(-11, 4)": -3,
        "POWER(2, 5)": 32.0,
        "CEIL(-1.5)": Decimal(-1),
        "0.1 + 0.2 = 0.3": True,
        "12345678901234567.89 / 2": Decimal("6172839450617283.945"),
        "9999999999.99 * 9999999999.99": Decimal("99999999999800000000.0001"),
        "ROUND(1.005e0, 2)": 1.01,
        "ROUND(1.004e0, 2)": 1.0,
        "-2147483648 = -big - 1": True,
        "CAST(1e10 AS VARCHAR) || CAST(-0.000125e0 AS VARCHAR)": "1.0E10-1.25E-4",
        "CAST('abcd' AS VARCHAR(2)) || CAST('c' AS CHAR(2))": "abc ",
        "UNKNOWN AND FALSE": False,
        "UNKNOWN OR FALSE": None,
        "UNKNOWN IS NOT TRUE": True,
        "1 = NULL IS UNKNOWN": True,
        "1 IS DISTINCT FROM NULL": True,
        "2 NOT IN (1, NULL)": None,
        "(1, NULL) IN ((1, 2))": None,
        "2 BETWEEN SYMMETRIC 3 AND 1": True,
        "'bolt' SIMILAR TO '[a-c]o%'": True,
        "'a.c' SIMILAR TO '[[:ALPHA:]].(b|c)+' AND 'abc' NOT SIMILAR TO 'a.c'": True,
        "'a%' SIMILAR TO 'a!%' ESCAPE '!'": True,
        "'ab' NOT LIKE 'a!_' ESCAPE '!'": True,
        "'a' LIKE 'a!' ESCAPE '!'": REFUSED,
        "CASE 1 WHEN 1 THEN 'a' ELSE 'long' END": "a",
        "COALESCE(NULLIF(1, 1), 2)": 2,
        "{fn LOCATE('ol', 'bolt')}": 2,
        "{fn UCASE('ack')} || {fn LCASE('A')} || {fn INSERT('abc', 2, 1, 'XY')}": "ACKaaXYc",
        "{fn QUARTER(DATE '2020-07-09')}": 3,
        "{fn TIMESTAMPADD(SQL_TSI_MONTH, 1, DATE '2020-01-31')}": date(2020, 2, 29),
        "{fn TIMESTAMPDIFF(HOUR, DATE '2020-01-01', TIMESTAMP '2020-01-02 01:59:59')}": 25,
        "EXTRACT(MONTH FROM TIMESTAMP '2020-07-09 01:02:03')": 7,
        "EXTRACT(HOUR FROM INTERVAL '3 04:05' DAY TO MINUTE)": 4,
        "FLOOR(DATE '2020-07-09' TO MONTH) = DATE '2020-07-01'": True,
        "CEIL(TIMESTAMP '2020-07-09 01:00:00' TO HOUR)": datetime(2020, 7, 9, 1),
        "CEIL(TIME '01:02:03' TO MINUTE)": time(1, 3),
        "ROW(1, 'a')": {"EXPR$0": 1, "EXPR$1": "a"},
        "ELEMENT(ARRAY['a'])": "a",
        "ELEMENT(xs)": FAILS,
        "MAP['a', 1, 'b', 2]['b']": 2,
        "MAP['a', 1]['z']": None,
        "CAST(json['b'] AS INT) + CAST(json['f'] AS INT) + CAST(json['s'] AS INT)": 17,
        "CAST(json['c'][2]['d'] AS BOOLEAN)": True,
        "json['c']": '[10,{"d":true}]',
        "json['a/b'] IS NULL AND json['zz'] IS NULL AND json['c'][10] IS NULL": True,
        "json['s'] = '12' AND json['f'] > 4 AND CARDINALITY(json['c']) = 2": True,
        "CAST(json['c'] AS INT)": FAILS,
        "json['b'] < json['f']": REFUSED,
        "json.b": REFUSED,
    }.items(),
)
def test_storm_functions(expression, expected):
    check(STORM, expression, expected)


@pytest.mark.parametrize(
    ("expression", "expected"),
    {
        r""""\001\u0041\Z\%\_\"" """: '\1A\x1a\\%\\_"',
        "-7 DIV 2": -3,
        "pmod(-7, 3)": 2,
        "1.0 / 3": Decimal("0.333333"),
        "CAST(CAST(1.5 AS DECIMAL(6,2)) AS STRING)": "1.50",
        "if(NULL, 1, 2)": 2,
        "NULL <=> NULL": True,
        "length(CAST('ab' AS CHAR(4)))": 2,
        "concat_ws('-', 'a', NULL, array('b', ''))": "a-b-",
        r"'a_' LIKE 'a\_' AND 'ab' NOT LIKE 'a\_' AND 'a\\b' LIKE 'a\\b'": True,
        r"'a1' RLIKE '\\p{Alpha}\\d' AND '\u0663' NOT RLIKE '\\d'": True,
        r"'a\n' RLIKE 'a$'": True,
        r"'abab' RLIKE '^(ab)\\1$'": True,
        "'a' RLIKE concat('(', 'a')": FAILS,
        "'a' RLIKE '('": REFUSED,
        r"split('a1b22', '\\d+')": ["a", "b", ""],
        r"split('a.b', '\\.')": ["a", "b"],
        "split('ab', '')": ["a", "b", ""],
        "split('aab', '^a')": ["", "ab"],
        "regexp_extract('k=v', '(.)=(.)')": "k",
        "regexp_extract('ab', '(x)?b')": None,
        "regexp_extract('ab', '(z)')": "",
        "regexp_extract('ab', 'b')": REFUSED,
        "regexp_replace('k=v', '(.)=(.)', '$2=$1')": "v=k",
        "regexp_replace('abc', '(?<=a)b', '-')": "a-c",
        """get_json_object('{"a":[{"b":1},{"b":2}]}', '$.a[1].b')""": "2",
        """get_json_object('{"a":[{"b":1},{"b":2}]}', '$.a.b')""": "[1,2]",
        """get_json_object('{"a":[1,{"b":"x"}]}', '$.a[*].b')""": '["x"]',
        "get_json_object('{oops', '$.a')": None,
        "map('a', 1, 'a', 2)": [("a", 2)],
        "array(named_struct('A', 1)).a": [1],
        "from_unixtime(1509926023)": "2017-11-05 23:53:43",
        "from_unixtime(0, 'EEE d MMM yy hh:mm a Z')": "Thu 1 Jan 70 12:00 AM +0000",
        "unix_timestamp('25/Jan/2010:13:11:40 -0800', 'dd/MMM/yyyy:HH:mm:ss Z')": 1264453900,
        "unix_timestamp('2020-2-3 1:2:3.5')": 1580691723,
        "unix_timestamp('1/2/70', 'd/M/yy')": 3158438400,
        "unix_timestamp('2020-02-03')": None,
        "from_unixtime(0, 'YYYY')": REFUSED,
        "to_date('2020-01-02 03:04:05')": date(2020, 1, 2),
        "parse_url('http://u@h:80/p?ak=1&k=2&k=3#r', 'HOST')": "h",
        "parse_url('http://h/p?ak=1&k=2&k=3#r', 'QUERY', 'k')": "2",
        "parse_url('http://h/p#r?x', 'QUERY')": None,
        "parse_url('/p?k=1', 'PATH')": None,
        "parse_url('http://h', 'host')": REFUSED,
        "percentile_approx(big - big + 4, array(0.5, 1), 100)": [4.0, 4.0],
        "percentile(big, 95)": REFUSED,
        "hour('03:04:05')": 3,
    }.items(),
)
def test_hive_functions(expression, expected):
    check(HIVE, expression, expected)


@pytest.mark.parametrize(
    ("text", "pattern", "millis"),
    [
        ("2021-07-01T05:02:53+00:00", "yyyy-MM-dd'T'HH:mm:ssZZ", 1625115773000),
        ("2021-07-01T05:02:53Z", "YYYY-MM-dd'T'HH:mm:ssZZ", 1625115773000),
        ("30/Jun/2021:21:02:53 -0800", "dd/MMM/yyyy:HH:mm:ss Z", 1625115773000),
        ("1970-01-01 12:00:01.5 PM 100%", "yyyy-MM-dd hh:mm:ss.SSS a '100%'", 43_201_500),
        ("2021-02-30", "yyyy-MM-dd", None),
        ("2021-07-01 ", "yyyy-MM-dd", None),
        ("epoch", "yyyy", None),
    ],
)
def test_joda_patterns_read_utc_in_any_session(text, pattern, millis):
    paris = replace(STORM, time_zone="Europe/Paris")
    query = f"SELECT T(s, {literal(pattern).sql}) FROM t"
    arguments = {"functions": {"T": GET_TIME}, "t": pa.table({"s": [text, None]})}
    if millis is None:
        with pytest.raises(EvaluationError, match=f"'{text}' is not a time of the form"):
            rows(paris, query, **arguments)
    else:
        assert rows(paris, query, **arguments) == [(millis,), (None,)]


def test_the_session_zone_turns_instants_into_clock_times():
    pacific = replace(HIVE, time_zone="America/Los_Angeles")
    assert value(pacific, "from_unixtime(1509926023)") == "2017-11-05 15:53:43"
    assert value(pacific, "from_unixtime(1500000000, 'HH XXX')") == "19 -07:00"
    assert value(pacific, "unix_timestamp('2017-11-05 15:53:43')") == 1509926023
    assert value(pacific, "CAST('2020-01-01T08:00:00Z' AS TIMESTAMP)") == datetime(2020, 1, 1)
    with pytest.raises(SqlError, match="Unknown time zone"):
        replace(HIVE, time_zone="UTC') --")


def test_the_clock_is_read_when_the_query_runs():
    before = datetime.now(UTC).replace(tzinfo=None) - timedelta(milliseconds=1)
    found = run(STORM, "SELECT CURRENT_TIMESTAMP, {fn NOW()}, LOCALTIMESTAMP, CURRENT_DATE")
    *stamps, day = (column[0].as_py() for column in found)
    assert all(before <= stamp <= datetime.now(UTC).replace(tzinfo=None) for stamp in stamps)
    assert day == stamps[0].date()


def test_an_insert_fails_on_text_that_is_too_long_except_in_hive():
    short = types.SqlType("VARCHAR", length=2)
    assert (
        database().query(f"SELECT {assign(literal('abc'), short, HIVE).sql}")[0][0].as_py() == "ab"
    )
    with pytest.raises(EvaluationError, match=r"length 3 does not fit VARCHAR\(2\)"):
        database().query(f"SELECT {assign(literal('abc'), short, STORM).sql}")


def test_a_regex_that_backtracks_without_end_is_stopped_and_named(monkeypatch):
    monkeypatch.setattr(java_regex, "TIMEOUT_SECS", 0.05)
    with pytest.raises(EvaluationError, match=r"^The regex '\(a\|aa\)\+\\1c' was stopped"):
        value(HIVE, r"s RLIKE '(a|aa)+\\1c'", s="a" * 80 + "bc")


PAGE = (ROOT / "docs" / "sql-functions.md").read_text()


def test_the_manual_names_every_function():
    names = {name for name in [*FUNCTIONS, *AGGREGATES, *ANALYTICS] if name.isidentifier()}
    assert names - set(re.findall(r"\w+", PAGE)) == set()


def test_the_manuals_table_of_differences_is_true():
    table = PAGE.split("| Expression |")[1].split("\n\n")[0].splitlines()[2:]
    for line in table:
        expression, *cells = (cell.strip(" `") for cell in line.split("|")[1:-1])
        for dialect, cell in zip((STORM, DRILL, HIVE), cells, strict=True):
            try:
                found = str(value(dialect, expression)).replace("None", "NULL")
            except SqlError as error:
                found = "error" if isinstance(error, EvaluationError) else "refused"
            assert found == cell, (dialect.name, expression)
    assert len(table) > 10


def test_storm_cuts_a_decimals_extra_places_at_any_precision():
    chance = Random(0)
    for precision, scale in (38, 0), (38, 20), (38, 38), (18, 2), (5, 0), (4, 4):
        texts = ["0e999", "-1e-999999", ".9", f"0.{'9' * 50}", " +0.5 ", "-0."]
        for _ in range(200):
            digits = "".join(chance.choices("0599", k=chance.randint(1, 45)))
            point, exponent = chance.randint(0, len(digits)), chance.randint(-50, 9)
            ending = chance.choice(["", f"e{exponent}", f"E{exponent:+}"])
            texts.append(f"{chance.choice(['', '-'])}{digits[:point]}.{digits[point:]}{ending}")
        for given in texts, list(map(float, texts)):
            fitting = [v for v in given if Decimal(str(v)).copy_abs() < 10 ** (precision - scale)]
            query = f"SELECT CAST(v AS DECIMAL({precision},{scale})) FROM t"
            unit, cutting = Decimal(10) ** -scale, Context(100, ROUND_DOWN)
            wanted = [(cutting.quantize(Decimal(str(v)), unit),) for v in fitting]
            assert rows(STORM, query, t=pa.table({"v": fitting})) == wanted
    for unfit in "'1e38'", "'1e99999999999'", "1e0/0", "0e0/0":
        check(STORM, f"CAST({unfit} AS DECIMAL(38,0))", FAILS)


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("CAST(ARRAY[json['a'], json['s']] AS ANY)", '[[1,{"b":2}],"x"]'),
        ("CAST(MAP['k', ARRAY[json['a'][2]]] AS ANY)", '{"k":[{"b":2}]}'),
        ("CAST(NAMED_STRUCT('n', json['id'], 't', '[') AS ANY)", '{"n":9007199254740993,"t":"["}'),
        ("json['id'] = 9007199254740993", True),
        ("json['id'] IN (1, 9007199254740992)", False),
        ("json['id'] > 9007199254740992", True),
        ("json['f'] BETWEEN 4 AND 9007199254740992", True),
        ("json['f'] = CAST(4 AS BIGINT)", False),
    ],
)
def test_json_keeps_its_shape_and_its_digits(expression, expected):
    json = '{"a":[1,{"b":2}],"s":"x","id":9007199254740993,"f":4.5}'
    assert value(STORM, expression, json=json) == expected
