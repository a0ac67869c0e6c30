import json
import random
from decimal import Decimal

import pytest

from hive_client import CONTRIB_JSON, JSON, OPENX, serde
from pystorm.sql.errors import SqlError
from pystorm.sql.hive import pieces

MALFORMED = [
    '{"a":',
    '{"a":1} x',
    '{"a":1}{"a":2}',
    "[1]",
    "7",
    "null",
    "{a:1}",
    '{"a":1,}',
    '{"a":1, } ',
]


def test_nested_values(hive):
    line = '{"empId":5,"junk":{"z":[1]},"s":{"a":2,"b":"two","c":0},'
    line += '"tags":["p","q"],"m":{"x":11,"z":null}}'
    columns = "empid INT, s STRUCT<a:INT,b:STRING>, tags ARRAY<STRING>, m MAP<STRING,INT>, k INT"
    hive.table(columns, line, serde(JSON))

    rows = hive("SELECT empid, s.a, s.b, tags[0], tags[2], m['x'], m['z'], size(m), k FROM t")

    assert (rows, hive.warnings) == ([(5, 2, "two", "p", None, 11, None, 2, None)], [])


@pytest.mark.parametrize(("name", "key"), [(JSON, "Key"), (OPENX, "key")])
def test_column_and_struct_keys_ignore_case(hive, name, key):
    lines = '{"ab":1}\n\n  {"AB":2,"S":[{"X":3}]}\n \t\n{"\\u0041b":4,"m":{"Key":5}}\n'
    hive.table("ab INT, s ARRAY<STRUCT<x:INT>>, m MAP<STRING,INT>", lines, serde(name))

    assert hive("SELECT * FROM t") == [
        (1, None, None),
        (2, [{"x": 3}], None),
        (4, None, [(key, 5)]),
    ]
    assert hive("SELECT count(*) FROM t") == [(3,)]


def test_scalars_convert_like_text_and_misfits_are_null(hive):
    values = ['"12"', "4.7", '"abc"', "true", '{ "a": [1, null] }', "null", '"[1]"', "[2]"]
    lines = "".join(f'{{"i":{each},"s":{each},"a":{each}}}\n' for each in values)
    hive.table("i INT, s STRING, a ARRAY<INT>", lines, serde(JSON))

    integers, strings, arrays = zip(*hive("SELECT * FROM t"), strict=True)

    assert integers == (12, 4, *[None] * 6)
    assert strings == ("12", "4.7", "abc", "true", '{"a":[1,null]}', None, "[1]", "[2]")
    assert arrays == (*[None] * 7, [2])
    assert (
        hive.warned("of i", "NULL: 5")
        and hive.warned("of a", "NULL: 6")
        and hive.warned("fraction: 1")
    )
    assert tuple(row[0] for row in hive("SELECT s FROM t")) == strings


def test_long_numbers_keep_their_digits(hive):
    line = '{"d":12345678901234567890.123456789,'
    line += '"b":9007199254740993,"s":123456789012345678901234567890}'
    hive.table("d DECIMAL(38,9), b BIGINT, s STRING", line, serde(JSON))

    exact = (
        Decimal("12345678901234567890.123456789"),
        9007199254740993,
        "123456789012345678901234567890",
    )
    assert hive("SELECT * FROM t") == [exact]


@pytest.mark.parametrize(
    "row_format", [serde(CONTRIB_JSON), serde(OPENX, {"ignore.malformed.json": "true"})]
)
@pytest.mark.parametrize("times", [1, 300])
def test_a_malformed_line_is_a_row_of_nulls_between_its_neighbours(hive, row_format, times):
    good = '{"a":1}\n' * times
    hive.table("a INT", "".join(f"{good}{line}\n" for line in MALFORMED), row_format)

    assert hive("SELECT a FROM t") == ([(1,)] * times + [(None,)]) * len(MALFORMED)
    assert hive.warned(f"malformed lines became rows of NULLs: {len(MALFORMED)}")


@pytest.mark.parametrize("name", [JSON, OPENX, "org.apache.hadoop.hive.serde2.JsonSerDe"])
@pytest.mark.parametrize("query", ["SELECT a FROM t", "SELECT count(*) FROM t"])
def test_a_malformed_line_fails_naming_file_and_line(hive, name, query):
    hive.table("a INT", '{"a":1}\r\n\r\n{"a":1} x\r\n', serde(name))

    with pytest.raises(SqlError, match=r"t/data, line 3: .*\} x"):
        hive(query)


def test_a_mapping_names_any_key(hive):
    mappings = {"mapping.Ts": "@Time/'stamp'.$1~", "mapping.b": "*"}
    hive.table(
        "ts INT, b INT", """{"@time/'stamp'.$1~": 1, "ts": 2, "*": 3}""", serde(OPENX, mappings)
    )

    assert hive("INSERT INTO t VALUES (4, 5); SELECT * FROM t ORDER BY ts") == [(1, 3), (4, 5)]


@pytest.mark.parametrize("seed", range(12))
def test_awkward_objects_read_as_python_reads_them(hive, seed):
    chance = random.Random(seed)
    texts = ["", "null", "nul", '"', "\\", "é😀", "a\nb\0", "}", "{}", "12", " ", "\u2028"]
    numbers = [0, 7, 10, 99_999_999, *[100_000_000, -1, 2**31 - 1][: seed % 4]]

    def maybe(make):
        return None if chance.random() < seed / 12 else make()

    def text():
        return maybe(lambda: chance.choice(texts))

    def number():
        return maybe(lambda: chance.choice(numbers))

    def some(make):
        return [make() for _ in range(chance.randrange(3))]

    def saved(members):
        pairs = [(key, value) for key, value in members.items() if value is not None or seed % 2]
        chance.shuffle(pairs)
        return {key.upper() if chance.random() < seed % 3 / 9 else key: v for key, v in pairs}

    rows, lines = [], []
    for _ in range(200):
        row = {"s": text(), "i": number(), "a": maybe(lambda: some(text))}
        row["m"] = maybe(lambda: dict(some(lambda: (chance.choice(texts), number()))))
        row["o"] = inner = maybe(lambda: {"s": text(), "n": maybe(lambda: some(number))})
        rows.append(
            tuple((row | {"m": None if row["m"] is None else [*row["m"].items()]}).values())
        )
        line = saved(row | {"o": inner and saved(inner), "other": {"s": 1, "i": 2}})
        lines.append(
            json.dumps(line, ensure_ascii=chance.random() < 0.5) + chance.choice(["", " "])
        )
    columns = "s STRING, i INT, a ARRAY<STRING>, m MAP<STRING,BIGINT>"
    hive.table(f"{columns}, o STRUCT<s:STRING,n:ARRAY<INT>>", "\n".join(lines), serde(JSON))

    assert (hive("SELECT * FROM t"), hive.warnings) == (rows, [])


def test_a_line_that_is_too_long_fails_where_a_malformed_one_would(hive, monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_BYTES", 16)
    monkeypatch.setattr(pieces, "MAX_LINE_BYTES", 100)
    lines = f'{{"a":1}}\n{{"a":2,"b":"{"x" * 200}"}}\n'
    hive.table("a INT", lines, serde(JSON))
    hive.table("a INT", lines, serde(CONTRIB_JSON), "lenient")

    assert hive("SELECT a FROM lenient") == [(1,), (None,)]
    with pytest.raises(SqlError, match="t/data has a line over"):
        hive("SELECT a FROM t")


def test_selecting_a_decimal_changes_no_other_column(hive):
    line = '{"d":0.1234567890123456789,"s":{"x":0.30000000000000004}}'
    hive.table("d DECIMAL(20,19), s STRING", line, serde(JSON))

    assert hive("SELECT * FROM t") == [
        (Decimal("0.1234567890123456789"), '{"x":0.30000000000000004}')
    ]


def test_half_of_an_emoji_does_not_make_a_line_malformed(hive):
    hive.table("s STRING", r'{"s":"\ud83d\ude00 \\ud83d \uD83D"}', serde(JSON))

    assert hive("SELECT s FROM t") == [("😀 \\ud83d \ufffd",)]
    assert hive.warned("surrogate pair", ": 1")
