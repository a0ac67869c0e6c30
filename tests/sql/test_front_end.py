"""Scripts, refusals and limits, and properties of the planner on generated SQL."""

import random
import re
from contextlib import suppress

import duckdb
import pytest

from planning import plan_of, rows, run
from pystorm.sql.cursor import Cursor
from pystorm.sql.dialects import DRILL, HIVE, STORM
from pystorm.sql.errors import EvaluationError, SqlError
from pystorm.sql.functions import FUNCTIONS
from pystorm.sql.functions.aggregates import AGGREGATES
from pystorm.sql.lowering import to_sql
from pystorm.sql.script import Statement, is_complete, statements
from sql_samples import KINDS, TABLE, sample

DIALECTS = pytest.mark.parametrize("dialect", [STORM, DRILL, HIVE], ids=lambda d: d.name)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_storm_script_splits_at_semicolons_and_at_lines_that_start_a_statement(newline):
    lines = [
        "\ufeff-- it's; a note",
        "create x 'a;",
        "INSERT' /* ; */",
        "",
        " INSERT y;;z",
        "-- end",
    ]
    found = statements(newline.join(lines), STORM)
    assert [(s.text, s.line, s.column) for s in found] == [
        ("create x 'a;\nINSERT'", 2, 1),
        ("INSERT y", 5, 2),
        ("z", 5, 12),
    ]


def test_a_shell_waits_for_a_semicolon_outside_quotes_and_comments():
    assert is_complete(r"SELECT '\';'; -- done", HIVE)
    assert not any(is_complete(text, HIVE) for text in ("", r"SELECT '\';", "SELECT 1 -- ;"))


@DIALECTS
def test_a_type_reads_back_as_it_is_printed(dialect):
    def read(text):
        return Cursor(Statement(text, dialect)).type()

    name = f"{dialect.name_quote}a b{dialect.name_quote}"
    of = read(f"map<string, array<struct<{name}: decimal(5, 2), c: real, d: varchar(3)>>>")
    assert read(dialect.type_name(of)) == of
    assert of.element.element.arrow[0].name == "a b"


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ("SELECT k ^form t", "Did you mean FROM for form"),
        ("SELECT k, ^FROM t", "expected an expression"),
        ("SELECT CAST(k AS INT ^FROM t", "expected ',' or ')'"),
        ("SELECT CAST(k AS ^INTEGR) FROM t", "Did you mean 'INTEGER'"),
        ("SELECT k FROM t WHERE k BETWEEN 1 ^2", "expected an operator"),
        ("SELECT k FROM t LIMIT 1 WHERE ^f", "WHERE goes before LIMIT"),
        ("SELECT\n  ^\u2018a\u2019", "curly quote"),
        ("SELECT ^'a", "never closed"),
        ("SELECT ^`k` FROM t", "Write 'text' and \"name\""),
        ("SELECT k,\r\n^dts FROM t", "Column 'DTS' does not exist. Did you mean"),
        ('SELECT ^"k" FROM t', "Did you mean K?"),
        ("SELECT ^k FROM t a, t b", "Write A.K or B.K"),
        ("WITH rows1 AS (SELECT 1) SELECT * FROM ^rows2", "Did you mean 'ROWS1'"),
        ("SELECT ^uper(s) FROM t", "Did you mean 'UPPER'"),
        ("SELECT 1 + ^UPPER(k) FROM t", "UPPER cannot be applied to (INT). Write UPPER(VARCHAR)"),
        ("SELECT k FROM t WHERE ^k", "WHERE needs a condition"),
        ("SELECT k FROM t WHERE ^COUNT(*) > 1", "Use HAVING"),
        ("SELECT MAX(j), 1 + ^k FROM t", "'K' is not grouped"),
        ("SELECT DISTINCT k FROM t ORDER BY ^j", "only what is selected"),
        ("SELECT k FROM t UNION ^SELECT k, j FROM t", "1 columns on one side and 2 here"),
        ("SELECT ^DATE '2020-13-01'", "month must be in 1..12"),
        ("SELECT ^read_text('secret')", "READ_TEXT is not supported"),
        ("SELECT * FROM ^read_csv('secret')", "The only table functions"),
        ("SELECT * FROM ^'secret.csv'", "expected a table"),
        ("SELECT k FROM t QUALIFY ^f", "QUALIFY is not supported"),
        ("SELECT k FROM t ^TABLESAMPLE (1 PERCENT)", "TABLESAMPLE is not supported"),
        ("SELECT k FROM t GROUP BY k ^WITH ROLLUP", "ROLLUP"),
        ("SELECT LAG(k) ^IGNORE NULLS OVER () FROM t", "IGNORE NULLS is not supported"),
        ("SELECT ^SUM(k) OVER (ROWS 1 FOLLOWING) FROM t", "ends before it starts"),
        ("SELECT (SELECT ^MAX(x.k) FROM t) FROM t x", "only the outer query's columns"),
        ("SELECT ^ts AT TIME ZONE 'UTC' FROM t", "AT TIME ZONE is not supported"),
    ],
)
def test_a_refusal_points_at_its_cause(query, message):
    with pytest.raises(SqlError, match=re.escape(message)) as raised:
        plan_of(STORM, "-- first line\n" + query.replace("^", ""), t=TABLE)
    *above, before = query.partition("^")[0].split("\n")
    assert (raised.value.line, raised.value.column) == (2 + len(above), 1 + len(before))


DOUBLING = ", ".join(f"q{i + 1} AS (SELECT a.k FROM q{i} a, q{i} b)" for i in range(40))


@pytest.mark.parametrize(
    ("query", "message"),
    [
        (f"SELECT '{'x' * 1_000_000}'", "the limit is 1,000,000"),
        (f"SELECT {'(' * 65}1{')' * 65}", "more than 64 deep"),
        (f"SELECT {'NOT ' * 5000}TRUE", "nested too deeply"),
        (f"SELECT {'1 + ' * 1000}1", "nested too deeply"),
        (f"SELECT t{'.k' * 100} FROM t", "more than 64 steps"),
        (f"SELECT CAST(NULL AS {'ARRAY<' * 100}INT{'>' * 100})", "more than 64 deep"),
        (" UNION ALL ".join(["SELECT 1"] * 1000), "SELECTs and tables"),
        (f"WITH q0 AS (SELECT k FROM t), {DOUBLING} SELECT * FROM q40", "written out"),
    ],
    ids=lambda text: text[:20],
)
def test_limits(query, message):
    with pytest.raises(SqlError, match=message):
        plan_of(STORM, query, t=TABLE)


def test_large_queries_within_the_limits_run():
    chain = " OR ".join(f"k = {i}" for i in range(7, 1000))
    assert rows(STORM, f"SELECT {'(' * 64}k{')' * 64} FROM t WHERE {chain}", t=TABLE) == [(7,)]


@pytest.mark.parametrize(
    ("dialect", "step", "start"),
    [
        (STORM, "CAST(CAST(@ AS VARCHAR) AS INT)", "k"),
        (STORM, "NULLIF(@, 99)", "k"),
        (STORM, "(@ BETWEEN TRUE AND TRUE)", "(k > 0)"),
        (STORM, "(@ AND 1 / k > 0 OR 1 / k > 1)", "k > 0"),
        (STORM, "COALESCE(CAST(@ AS ANY)['a'], CAST(k AS ANY))", "k"),
        (DRILL, "(SELECT NULLIF(@, 99))", "k"),
        (DRILL, "coalesce(NULLIF(CASE WHEN @ = 1 THEN NULL END, 2).a, 1)", "k"),
        (HIVE, "substr(@, k, k)", "CAST(k AS STRING)"),
        (HIVE, "1 / (@)", "k"),
    ],
)
def test_nested_rewrites_grow_in_step_with_the_query(dialect, step, start):
    expression = start
    for _ in range(25):
        expression = step.replace("@", expression)
    query = f"SELECT {expression} FROM t WHERE k = 1"
    assert len(to_sql(plan_of(dialect, query, t=TABLE))) < 20_000
    assert rows(dialect, query, t=TABLE)[0][0] in (1, "1")


def answer(dialect, query, table):
    """The rows, or None if one fails. Whatever the planner accepts, DuckDB must accept."""
    try:
        return run(dialect, query, t=table)
    except EvaluationError as error:
        of_data = duckdb.DataError | duckdb.InvalidInputException
        assert isinstance(error.__cause__, of_data), query


@DIALECTS
def test_an_expression_gives_a_row_the_same_value_alone_and_in_a_batch(dialect):
    chance, compared = random.Random(1), 0
    for _ in range(60):
        query = f"SELECT {sample(chance, dialect.name, chance.choice(KINDS), 3)} FROM t"
        with suppress(SqlError):
            if whole := answer(dialect, query, TABLE):
                i = chance.randrange(len(TABLE))
                alone = answer(dialect, query, TABLE.slice(i, 1))
                assert repr(alone[0][0]) == repr(whole[0][i]), query
                compared += 1
    assert compared > 25


def damaged(chance, dialect):
    def words():
        return re.findall(
            r"'[^']*'|[\w.]+|<=>|<>|[<>]=|\|\||\S", sample(chance, dialect.name, "query", 2)
        )

    kept = words()
    for _ in range(chance.randint(1, 2)):
        at, other = chance.randrange(len(kept)), words()
        start = chance.randrange(len(other))
        kept[at : at + chance.randint(0, 2)] = other[start : start + chance.randint(0, 2)]
    return " ".join(kept)


@DIALECTS
def test_a_damaged_query_runs_or_is_refused_at_a_place_inside_it(dialect):
    chance, refused = random.Random(2), 0
    for _ in range(400):
        query = damaged(chance, dialect)
        try:
            answer(dialect, query, TABLE)
        except SqlError as error:
            assert error.line == 1 and 1 <= error.column <= len(query) + 1, query
            refused += 1
    assert 200 < refused < 390


OPERANDS = [*TABLE.schema.names, "NULL", "2", "-1", "1.5", "'a'", "'yyyy'", "'DAY'", "x'01'"]
OPERANDS += ["TIME '01:02:03'", "INTERVAL '1' DAY", "INTERVAL '1' MONTH", "ARRAY[i]", "MAP[k, s]"]
OPERANDS += [
    "ROW(i, s)",
    "CAST(s AS ANY)",
    "CAST(d AS REAL)",
    "CAST(k AS TINYINT)",
    "CAST(s AS CHAR(2))",
]
TYPES = [
    "BOOLEAN",
    "TINYINT",
    "BIGINT",
    "REAL",
    "DOUBLE",
    "DECIMAL(4,4)",
    "DECIMAL(38,2)",
    "CHAR(3)",
]
TYPES += ["VARCHAR", "VARBINARY(2)", "DATE", "TIME", "TIMESTAMP", "ANY", "ARRAY<VARCHAR>"]


def calls(chance):
    for name in [*FUNCTIONS, *AGGREGATES]:
        args = chance.choices(OPERANDS, k=chance.choice((1, 1, 2, 2, 3)))
        yield (
            f"{name}({', '.join(args)})" if name.isidentifier() else f"{args[0]} {name} {args[-1]}"
        )
    yield from (f"CAST({chance.choice(OPERANDS)} AS {name})" for name in TYPES)


@DIALECTS
def test_any_function_on_any_types_is_refused_or_gives_the_type_that_it_promises(dialect):
    chance, answered = random.Random(3), 0
    for call in [*calls(chance), *calls(chance)]:
        with suppress(SqlError):
            answered += answer(dialect, f"SELECT {call} FROM t", TABLE) is not None
    assert answered > 30
