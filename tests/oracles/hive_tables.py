"""Compares reading and writing tables with Hive 4.1, on generated files.

    PYTHONPATH=tests python -m oracles.hive_tables [SEED]

Both engines read the same files, and then each reads what the other has written. The generators
leave out what docs/hive.md lists as a difference.
"""

import json
import logging
import os
import random
import re
import sys
import tempfile
from itertools import zip_longest
from pathlib import Path

from hive_client import COMMAS, Client, put, regex, serde
from oracles.hive_server import Hive
from pystorm.sql import spelling

JSON = serde("org.apache.hadoop.hive.serde2.JsonSerDe")
ESCAPED = rf"{COMMAS} ESCAPED BY '\\' COLLECTION ITEMS TERMINATED BY '|' MAP KEYS TERMINATED BY ':'"
FLAT = (
    "a TINYINT, b INT, c BIGINT, d DOUBLE, e DECIMAL(6,2), f DATE, g STRING, h VARCHAR(3), "
    "i TIMESTAMP, j FLOAT"
)
NESTED = "a ARRAY<INT>, b MAP<STRING,STRING>, c STRUCT<x:INT,y:STRING>, d STRING, e BOOLEAN"
DEEP = "a ARRAY<ARRAY<STRING>>, b MAP<INT,ARRAY<INT>>, c ARRAY<STRUCT<x:INT,m:MAP<STRING,INT>>>"
PATTERNS = [
    r"(\S+) (\S*)(?: (.*))?",
    r'(.*?)"([^"]*)"(.*)',
    r"(.*) (\d+|-)(.*)",
    r"(a|ab)(b*)(\W.{0,3}|.*1)",
    r"(?:(a)|(b)|[ 1é])+(.?)",
    r"(\w+)\b(?! )(.)(.*)",
    r"(.)(.*)\1(.*)",
]
LINES = 600


def cell(rng):
    if rng.random() < 0.1:
        day = f"2021-{rng.randint(1, 13):02}-{rng.randint(1, 31):02}"
        return day + rng.choice([" 05:02:53", "T05:02:53", " 23:59:59.25"])
    if rng.random() < 0.1:
        return rng.choice([r"\N", "true", "NaN", "-Infinity", "1e2", "1E-2", "0x1", "é", "1_0"])
    return "".join(rng.choices("0123456789.-+ x", [3] * 10 + [3, 1, 1, 1, 1], k=rng.randrange(7)))


def noise(rng, words, most=14):
    return "".join(rng.choices(words, k=rng.randrange(most)))


def json_line(rng):
    def text():
        return noise(rng, 'aB é"\\/{', 4)

    values = {
        "a": [rng.choice([1, -7, 4.7, "12", None]) for _ in range(rng.randrange(3))],
        "b": {text(): rng.choice([text(), None, 5, True]) for _ in range(rng.randrange(3))},
        "c": {rng.choice("xX"): rng.randrange(9), rng.choice("yYz"): text()},
        "d": rng.choice([text(), 1.5, 10**12, False, {"k": [1, text()]}, []]),
        "e": rng.choice([True, False, "true"]),
        "other": [{}],
    }
    chosen = rng.sample(list(values), rng.randrange(7))
    members = {rng.choice([k, k.upper()]): rng.choice([values[k]] * 5 + [None]) for k in chosen}
    return json.dumps(members, ensure_ascii=rng.random() < 0.5)


def tables(rng):
    """The columns, the row format and a maker of lines, for each table."""
    yield FLAT, COMMAS, lambda: ",".join(cell(rng) for _ in range(rng.randint(8, 11)))
    yield FLAT, regex(",".join(["([^,]*)"] * 10)), lambda: ",".join(cell(rng) for _ in range(10))
    yield NESTED, "", lambda: noise(rng, [*"\1\1\2\2\3a12", r"\N", "true"], 22)
    yield NESTED, ESCAPED, lambda: noise(rng, [*",,,||:a12", *(f"\\{c}" for c in ",|:Na\\")], 22)
    yield DEEP, "", lambda: noise(rng, [*"\1\2\2\3\3\4\5a1122", r"\N"], 30)
    yield NESTED, JSON, lambda: json_line(rng)
    for pattern in PATTERNS:
        yield "a STRING, b STRING, c STRING", regex(pattern), lambda: noise(rng, 'aab1 "-é', 9)


class Comparison:
    def __init__(self, ours, theirs):
        self.ours, self.theirs = ours, theirs
        self.rows = self.differences = 0

    def both(self, sql):
        self.ours(sql)
        self.theirs.run(sql)

    def compare(self, sql, their_sql=None, lines=None):
        table = self.ours.query(sql)
        columns = [spelling.texts(each.combine_chunks()).to_pylist() for each in table.columns]
        kinds = [str(each) for each in table.schema.types]
        sides = list(zip(*columns, strict=True)), self.theirs.run(their_sql or sql)
        ours, theirs = ([list(map(_plain, row, kinds)) for row in rows] for rows in sides)
        if lines is None:
            ours, theirs = sorted(ours, key=repr), sorted(theirs, key=repr)
        self.rows += len(theirs)
        pairs = enumerate(zip_longest(ours, theirs))
        wrong = [(at, mine, other) for at, (mine, other) in pairs if mine != other]
        self.differences += len(wrong)
        for at, mine, other in wrong[:4]:
            print(f"{sql} ({len(wrong)}): {lines and lines[at]!r}\n  ours {mine}\n  Hive {other}")


def _plain(text, kind):
    """Without what differs only in how the two print."""
    if text == "\0" * 4:  # What Hive's RegexSerDe makes of a decimal that is too large.
        return None
    if text is not None and kind in ("double", "float"):
        return repr(float(text) + 0)  # Hive reads JSON's -0.0 as 0.0.
    if text is not None and kind.startswith(("list", "map", "struct")):
        return json.loads(re.sub(r"(?<=[{,])(-?\d+):", r'"\1":', text) if "<int" in kind else text)
    return text


def compare_reading(both, rng, folder):
    for number, (columns, row_format, make) in enumerate(tables(rng)):
        lines = [make() for _ in range(LINES)]
        put(folder / f"t{number}/data", "".join(f"{line}\n" for line in lines))
        place = f"LOCATION '{folder}/t{number}'"
        both.both(f"CREATE EXTERNAL TABLE t{number} ({columns}) {row_format} {place}")
        both.compare(f"SELECT * FROM t{number}", lines=lines)


def compare_writing(both, folder):
    """Each engine writes a folder that both then read."""
    cases = [(FLAT, "", 0), (FLAT, JSON, 0), (NESTED, JSON, 5)]
    for number, (columns, row_format, source) in enumerate(cases):
        for name, writer in [(f"ours{number}", both.ours), (f"theirs{number}", both.theirs.run)]:
            place = f"LOCATION '{folder}/{name}'"
            both.both(f"CREATE EXTERNAL TABLE {name} ({columns}) {row_format} {place}")
            writer(f"INSERT OVERWRITE TABLE {name} SELECT * FROM t{source}")
        both.compare(f"SELECT * FROM ours{number}", f"SELECT * FROM theirs{number}")
        both.compare(f"SELECT * FROM theirs{number}", f"SELECT * FROM ours{number}")


def compare_statements(both, folder):
    both.both("CREATE TABLE p (b INT, e DECIMAL(4,1), s STRING) PARTITIONED BY (d STRING, n INT)")
    both.both("CREATE TABLE q (n BIGINT, g STRING)")
    key = "concat(substr(g, 1, 1), if(a > 0, '/:%= #', ''))"
    for statement in [
        f"INSERT INTO p PARTITION (d, n) SELECT g, d, e, {key}, a % 2 FROM t0 WHERE g <> 'é'",
        "INSERT OVERWRITE TABLE p PARTITION (d='1', n) SELECT 4.7, '1.25', 1e10, 0",
        "INSERT OVERWRITE TABLE p PARTITION (d='2', n=0) SELECT a, a, a FROM t0 WHERE a > 999",
        "FROM t0 INSERT INTO q SELECT count(*), h GROUP BY h "
        "INSERT INTO p PARTITION (d='x', n=1) SELECT a, a, i WHERE b > 50",
        f"LOAD DATA LOCAL INPATH '{folder}/t2/data' INTO TABLE q",
        "ALTER TABLE p DROP PARTITION (d='3')",
        "CREATE TABLE r AS SELECT TRANSFORM(a, d, e, f, g, i) USING 'cat' AS a INT, d STRING, "
        "e STRING, f DATE, g DOUBLE FROM t0",
    ]:
        both.both(statement)
    for query in [
        "SHOW PARTITIONS p",
        "SELECT * FROM p",
        "SELECT n FROM q",
        "SELECT * FROM r",
        "SELECT count(*) FROM p WHERE n IS NULL AND d BETWEEN '4' AND '8'",
        "SELECT TRANSFORM(a, c, e) USING 'tr \"\\t\" _' FROM t5",
        "SELECT x, k, v FROM t5 LATERAL VIEW OUTER explode(a) s AS x "
        "LATERAL VIEW explode(b) u AS k, v",
    ]:
        both.compare(query)


def main(seed):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ["PYSTORM_HOME"] = f"{folder}/home"
        with Client() as ours, Hive(folder / "hive") as theirs:
            # Its vectorized reader takes numbers that its SerDe does not.
            theirs.run("SET hive.vectorized.execution.enabled=false")
            theirs.run("SET hive.strict.checks.type.safety=false")
            both = Comparison(ours, theirs)
            compare_reading(both, random.Random(seed), folder)
            compare_writing(both, folder)
            compare_statements(both, folder)
    print(f"{both.differences} of {both.rows} rows differ.")
    return bool(both.differences)


if __name__ == "__main__":
    logging.getLogger("pystorm.sql").setLevel(logging.ERROR)
    sys.exit(main(int(sys.argv[1]) if sys.argv[1:] else 0))
