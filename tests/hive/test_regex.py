import random
import threading

import pytest

from hive_client import CONTRIB_REGEX, REGEX, put, regex, serde
from pystorm.formats import java_regex
from pystorm.formats.java_regex import JavaRegex
from pystorm.sql.errors import SqlError
from pystorm.sql.hive import matcher
from pystorm.sql.hive.spans import Spans
from pystorm.sql.session import Cancelled
from pystorm.topology.errors import PystormError
from support import wait_for

LOG = r'(\S+) (-|\d+)(?: "([^"]*)")?'
LINES = '192.0.2.1 512 "home"\n192.0.2.2 -\n192.0.2.3 7 "x" trailing\n'
ROWS = [("192.0.2.1", 512, "home"), ("192.0.2.2", None, None), (None, None, None)]


@pytest.mark.parametrize("times", [1, 1000])
@pytest.mark.parametrize("pattern", [LOG, rf"\b{LOG}$", f"(?!x){LOG}"])
def test_groups_are_columns_whichever_engine_matches(hive, pattern, times):
    hive.table(
        "host STRING, size INT, ref STRING", (LINES + 'é 1 ""\nbé 2 "ü"\n') * times, regex(pattern)
    )

    assert hive("SELECT * FROM t") == [*ROWS, ("é", 1, ""), ("bé", 2, "ü")] * times
    assert hive.warned(f"does not match became rows of NULLs: {times:,}", "trailing")
    assert hive("SELECT count(*), count(host) FROM t") == [(5 * times, 4 * times)]
    assert hive("SELECT count(*) FROM t") == [(5 * times,)]


def test_single_backslashes_are_named_as_the_cause(hive):
    hive.table("a STRING", "x\n", regex("(S+)").replace("S+", "\\S+"))

    assert hive("SELECT * FROM t") == [(None,)]
    assert hive.warned("'(S+)'", "doubled")


def test_the_contrib_serde_has_only_strings_and_any_number_of_groups(hive):
    with pytest.raises(SqlError, match="size"):
        hive.table("host STRING, size INT", "", regex(LOG, CONTRIB_REGEX))
    hive.table("a STRING, b STRING", "x\n", regex("(.)", CONTRIB_REGEX))
    hive.table("a STRING", "xy\n", regex("(.)(.)", CONTRIB_REGEX), "u")

    assert (hive("SELECT * FROM t"), hive("SELECT * FROM u")) == ([("x", None)], [("x",)])


def test_the_typed_serde_is_strict_and_read_only(hive):
    hive.table("a INT, b BOOLEAN", "4.7 yes\n4 TRUE\n", regex("(.*) (.*)"))
    hive.table("a INT", "1 2\n", regex("(.) (.)"), "u")

    assert hive("SELECT * FROM t") == [(None, None), (4, True)]
    with pytest.raises(SqlError, match=r"2 groups.*1 columns"):
        hive("SELECT * FROM u")
    with pytest.raises(SqlError, match="only read"):
        hive("INSERT INTO t SELECT 1, true")


def test_writing_follows_the_format_string(hive, warehouse):
    given = {"input.regex": r"(\w+)% (\w+)", "output.format.string": "%2$s%% %1$s"}
    hive(f"CREATE TABLE t (a STRING, b STRING) {serde(CONTRIB_REGEX, given)}")

    hive("INSERT INTO t VALUES ('x', 1), (NULL, 2)")

    assert (warehouse / "t/000000_0").read_text() == "1% x\n2% null\n"
    assert hive.warned("NULLs of a")


def test_the_syntax_is_javas(hive):
    given = {
        "input.regex": r"(?<w>\w+)\Q.\E([a-z&&[^b]]+)(.)",
        "input.regex.case.insensitive": "true",
    }
    hive.table("a STRING, b STRING, c STRING", "x.AC\u2028\né.a!\nx.b!\n", serde(REGEX, given))

    assert hive("SELECT * FROM t") == [("x", "AC", "\u2028"), (None,) * 3, (None,) * 3]
    with pytest.raises(SqlError, match="never closed"):
        hive.table("a STRING", "", regex("(a"), "u")


def test_endless_backtracking_is_avoided_or_stopped_and_named(hive, monkeypatch):
    monkeypatch.setattr(java_regex, "TIMEOUT_SECS", 0.1)
    hive.table("a STRING", ("a" * 60 + "!\n") * 500, regex("((?:a|aa)+)"))
    hive.table("a STRING", "a" * 60 + "!\n", regex("(?!b)((?:a|aa)+)"), "u")

    assert hive("SELECT count(*), count(a) FROM t") == [(500, 0)]
    with pytest.raises(PystormError, match=r"\(\?:a\|aa\)\+.*backtracking"):
        hive("SELECT * FROM u")


def test_a_regex_that_is_slow_on_every_line_can_be_cancelled(hive):
    hive.table("a STRING", "", regex("(?!b)((?:a|aa)+)"))
    put("t/data", ("a" * 24 + "!\n") * 100_000)
    created = hive.job
    threading.Thread(
        target=lambda: (
            wait_for(lambda: hive.job is not created and hive.job.progress()) and hive.job.cancel()
        )
    ).start()

    with pytest.raises(Cancelled):
        hive("SELECT * FROM t")


def random_pattern(rng, depth=0):
    def piece():
        if depth < 2 and rng.random() < 0.35:
            branches = (random_pattern(rng, depth + 1) for _ in range(rng.choice([1, 1, 2, 3])))
            atom = rng.choice(["(", "(", "(?:"]) + "|".join(branches) + ")"
            return atom + rng.choice(["", "", "", "?", "??", "*", "+?", "{2}", "{0,2}"])
        atom = rng.choice([*"ab .", r"\S", r"\d", "[^a]", "[ab]", "[aé]", "é", r"\W"])
        return atom + rng.choice(["", "", "*", "+", "*?", "+?", "*+", "?", "{2}", "{1,3}", "{2,}"])

    edges = ["^" * (rng.random() < 0.05), "$" * (rng.random() < 0.05)]
    return "".join(piece() for _ in range(rng.randint(1, 3))).join(edges)


def test_the_matcher_agrees_with_a_general_engine_on_all_that_it_decides(monkeypatch):
    monkeypatch.setattr(matcher, "FEWEST_LINES", 1)
    rng, matches = random.Random(1), 0
    runs = [*"ab 1aabé\u2028", "b" * 70, "a" * 1000]
    for _ in range(120):
        pattern = JavaRegex(random_pattern(rng), "s")
        texts = [
            "".join(rng.choices(runs, [20] * 9 + [2, 1], k=rng.randrange(7))) for _ in range(150)
        ]
        lines = Spans.lines("".join(f"{text}\n" for text in texts).encode())

        found = matcher.Matcher(pattern.tree, range(1, pattern.groups + 1), lines)

        groups = [spans.texts().to_pylist() for spans in found.groups.values()]
        for at, text in enumerate(texts):
            if not found.undecided[at]:
                match = pattern.fullmatch(text)
                ours = tuple(each[at] for each in groups) if found.matched[at] else None
                assert ours == (match and match.groups()), (pattern.pattern, text)
                matches += bool(match)
    assert matches > 1200


@pytest.mark.parametrize(
    "pattern",
    [
        r'(\S+) \S+ (\S+) \[(.+?)\] "(\S+) (\S+) (\S+)" (\d{3}) (\d+|-) "(.*)" "(.*)"',
        r'([^ ]*) ([^ ]*) ([^ ]*) (-|\[[^\]]*\]) ([^ "]*|"[^"]*") (-|[0-9]*) (-|[0-9]*)'
        r'(?: ([^ "]*|"[^"]*") ([^ "]*|"[^"]*"))?',
        r"^((?:\d{1,3}\.){3}\d{1,3})\s+(.*?)\s+\[(\d+)/(\w{3})/(.*)$",
    ],
)
def test_the_matcher_decides_the_usual_log_patterns(pattern):
    line = (
        '192.0.2.{} - zoë [01/Jul/2021:05:02:53 +0000] "GET /é HTTP/1.1" 200 {} "-" "A b (c; d)"\n'
    )
    lines = Spans.lines("".join(line.format(n % 256, n or "-") for n in range(5000)).encode())

    assert matcher.Matcher(JavaRegex(pattern, "s").tree, [1], lines).matched.sum() >= 4999
