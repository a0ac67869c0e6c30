"""Compares generated expressions and queries with Calcite 1.42 or Hive 4.1. Not run in CI.

    cd tests; python -m oracles.sql_expressions calcite|hive [--count N] [--queries N] [--seed N]

It prints each difference that is not a departure of docs/sql-functions.md, and then exits 1.
"""

import argparse
import math
import random
import re
import sys
import tempfile
from collections import Counter
from contextlib import ExitStack
from datetime import datetime
from decimal import Decimal
from pathlib import Path

from oracles.calcite_server import Calcite
from oracles.hive_server import Hive, HiveError
from planning import rows
from pystorm.sql.dialects import HIVE, STORM
from pystorm.sql.errors import EvaluationError, SqlError
from pystorm.sql.types import from_arrow
from sql_samples import KINDS, TABLE, sample

# Each is a regex over "the SQL | our answer | the peer's answer".
DEPARTURES = {
    "overflow fails": r"\| (Overflow|Type (DOUBLE|\w*INT)|Could not c|Casting value).*\|",
    "a needless part fails": r"(IS NULL|NULL AS| AND | OR ).*\| ('.*' cannot be|Division).*\|",
    "a needless part is skipped": r"ARRAY\[.*\]\[(0|\(-\d\))\].*\| \[\(None,\)\] \| java",
    "a part beside NULL fails": r"\| (\S+ has no logarithm|Division by zero)\. \| \[\[None",
    "the peer refuses, and we answer": r"\| \[.*\| .*(Unsafe compares|SqlParseException)",
    "the peer breaks, and we answer": (
        r"\| \[.*\| .*(slot value|Unable to execute|MapRedTask|IndexOutOfBounds|evaluating.*lpad"
        r"|Character N)"
    ),
    "a number as text": r"CAST\((m|d|0.25|\(.*) AS VARCHAR\).*\| (\[\(\d+,|.*E0|.*\D\.\d)",
    "a leading zero": r"CAST\(0.25 AS VARCHAR\).*\| \[\('(.*)0(\.25.*)',\)\] \| \[\['\1\2'",
    "a quotient's places": r" / .*\| \[\(Decimal\('(-?[\d.]{6}).*\| \[\['\1",
    "a cast inside CASE cuts": r"CASE.*VARCHAR\(3\)",
    "a year of five digits has no plus sign": r"from_unixtime.*\|.*\|.*\+\d{5}",
    "OVERLAY fails on a negative length": r"\| OVERLAY cannot",
    "whole months in both directions": r"TIMESTAMPDIFF\((MONTH|QUARTER|YEAR).*\| \[\[.-",
    "a map's key is never NULL": r"\| Map keys can not be NULL",
    "NULL in an array is not the word": r"concat_ws.*\|.*\|.*null",
    "a search for empty text": r"(instr\(.*(''|s)|(locate|POSITION)\((''|s)).*\| \[\[.[01].\]\]",
    "a missing group is refused at once": r"Refused: The (replacement|regex .* has no group)",
    "BETWEEN is an AND": r"BETWEEN.*\| \[\((False|True),\)\] \| \[\[None",
    "NULLIF compares as = does": r"NULLIF\((FLOOR|ROUND|CEIL).*\| \[\[None",
}


class HiveOracle:
    """Answers as `Calcite` does."""

    def __init__(self, hive, folder):
        self.hive = hive
        Path(folder, "t").mkdir()
        lines = (
            "\1".join("\\N" if v is None else str(v) for v in row.values())
            for row in TABLE.to_pylist()
        )
        Path(folder, "t", "rows").write_text("\n".join(lines), "utf-8")
        columns = ", ".join(f"{f.name} {HIVE.type_name(from_arrow(f.type))}" for f in TABLE.schema)
        hive.run(f"CREATE EXTERNAL TABLE t ({columns}) LOCATION '{folder}/t'")

    def run(self, sql, by_row):
        try:
            found = self.hive.run(sql)
        except HiveError as error:
            return [f"Refused: {error}"] * (len(TABLE) if by_row else 1)
        return [[row] for row in found] if by_row else [found]


def ours(dialect, sql, by_row):
    def attempt(table):
        try:
            return rows(dialect, sql, t=table)
        except SqlError as error:
            return "Refused: " * (not isinstance(error, EvaluationError)) + error.message

    whole = attempt(TABLE)
    if not by_row:
        return [whole]
    if isinstance(whole, str):
        return [attempt(TABLE.slice(i, 1)) for i in range(len(TABLE))]
    return [[row] for row in whole]


def same_cell(our, their):
    if our is None or their is None:
        return our is their
    if isinstance(our, bool):
        return their == str(our).lower()
    if isinstance(our, float):
        return math.isclose(our, float(their), rel_tol=1e-12) or str(our) == str(float(their))
    if isinstance(our, int):
        return our == Decimal(their)
    if isinstance(our, Decimal):
        # Calcite gives a quotient 16 digits, and an average its argument's places.
        places = max(our.as_tuple().exponent, Decimal(their).as_tuple().exponent)
        return abs(our - Decimal(their)) < Decimal(10) ** min(places, -2)
    return our == datetime.fromisoformat(their) if isinstance(our, datetime) else str(our) == their


def same(our, their):
    """Two errors agree, and so do the same rows in any order."""
    if isinstance(our, str) or isinstance(their, str):
        return isinstance(our, str) and isinstance(their, str)
    left = list(their)
    for row in our:
        found = [other for other in left if all(map(same_cell, row, other))]
        if not found:
            return False
        left.remove(found[0])
    return not left


def verdict(dialect, sql, by_row, theirs):
    found = "the same"
    for row, (our, their) in enumerate(zip(ours(dialect, sql, by_row), theirs, strict=True)):
        if not same(our, their):
            seen = f"{sql} | {our} | {their}"
            found = next((name for name, p in DEPARTURES.items() if re.search(p, seen)), None)
            if not found:
                print(f"Row {row}: {seen[:600]}", flush=True)
                return "DIFFERENT"
    return found


def in_batches(oracle, expressions, size):
    """A query costs Hive the same for one expression as for many. If it fails they run singly."""
    for start in range(0, len(expressions), size):
        some = expressions[start : start + size]
        found = oracle.run(f"SELECT {', '.join(some)} FROM t", True)
        for i, expression in enumerate(some):
            sql = f"SELECT {expression} FROM t"
            if any(isinstance(answer, str) for answer in found):
                yield sql, True, oracle.run(sql, True) if size > 1 else found
            else:
                yield sql, True, [[[row[i]]] for [row] in found]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=["calcite", "hive"])
    parser.add_argument("--count", type=int, default=2000)
    parser.add_argument("--queries", type=int, default=60)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    dialect, chance = STORM if options.peer == "calcite" else HIVE, random.Random(options.seed)
    expressions = {
        sample(chance, dialect.name, chance.choice(KINDS), chance.choice((1, 1, 2))): 0
        for _ in range(options.count)
    }
    queries = {sample(chance, dialect.name, "query", 1): 0 for _ in range(options.queries)}
    tally = Counter()
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        if dialect is STORM:
            oracle = stack.enter_context(Calcite(folder, TABLE))
        else:
            oracle = HiveOracle(stack.enter_context(Hive(folder)), folder)
        for cases in (
            in_batches(oracle, list(expressions), 1 if dialect is STORM else 20),
            ((q, False, oracle.run(q, False)) for q in queries),
        ):
            for sql, by_row, theirs in cases:
                tally[verdict(dialect, sql, by_row, theirs)] += 1
    for name, count in tally.most_common():
        print(f"{count:6} {name}")
    return int("DIFFERENT" in tally)


if __name__ == "__main__":
    sys.exit(main())
