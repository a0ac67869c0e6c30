"""Java's own `Pattern` is the judge of both translations."""

import pickle
import random
import shutil
import subprocess
import time

import duckdb
import pytest

from daemons import require
from pystorm.formats import java_regex
from pystorm.formats.java_regex import JavaRegex, RegexError, RegexTimeout

ORACLE = r"""
import java.util.*;
import java.util.regex.*;

public class Oracle {
    static String hex(String text) throws Exception {
        return text == null ? "-" : "x" + HexFormat.of().formatHex(text.getBytes("UTF-8"));
    }
    public static void main(String[] args) throws Exception {
        StringBuilder out = new StringBuilder();
        for (Scanner in = new Scanner(System.in); in.hasNextLine(); out.append("\n")) {
            String[] f = in.nextLine().split(",", -1);
            for (int i = 0; i < 3; i++) f[i] = new String(HexFormat.of().parseHex(f[i]), "UTF-8");
            try {
                Pattern p = Pattern.compile(f[0]);
                String all = hex(p.matcher(f[1]).replaceAll(f[2]));
                out.append(hex("" + p.matcher(f[1]).matches()) + " " + all + " ");
                out.append(hex(String.join("|", p.split(f[1], -1))));
                Matcher m = p.matcher(f[1]);
                if (m.find()) {
                    for (int i = 0; i <= m.groupCount(); i++) out.append(" " + hex(m.group(i)));
                }
            } catch (RuntimeException refused) {}
        }
        System.out.print(out);
    }
}
"""
ATOMS = r"""a a b b c A K é 1 _ - : \. . . \d \D \w \W \s \S \h \v \t \n \r \x41 \u00e9 \0141 \cJ
    [ab] [^a] [^]] []a] [a-c] [a-] [\w-] [\d-b] [a-z&&[^b]] [^a[b]] [^a-c&&b-z] [a[^\w]] [\Q]-\E]
    [A-b] [.$^] [a&b] \p{Alpha} \p{Lower} \P{Upper} \p{Punct} \p{L} \p{Lu} \pN \p{IsLatin} \Qa.\E
    ] } \\ \$ \# \x{e9}""".split()  # noqa: SIM905
ANCHORS = [*r"^ $ \A \z \Z \b \B (?i) (?s) (?m) (?d) (?iu) (?-i) (?x)".split(), "(?U)"]  # noqa: SIM905
REPEATS = ["", "", "", "", "*", "+", "?", "*?", "+?", "??", "{2}", "{1,2}", "{0,}", "*+", "?+"]
LETTERS = "aaabbcABKkéÉ1_-:.] \t\n\r\x85\u212a$\\"
BY_HAND = [
    (r'\[([^]]+)\] (\S+) "(\S+) ([^ "]+)"', '[23/Jun] web "GET /a"', "$4$3"),
    (r"(?<year>\d{4})-\k<year>", "2012-2012", r"${year}\$1"),
    (r"(a)\11", "aa1", "$11"),
    (r"(?i)(k)\1", "kK kk", "$1"),
    ("(?x) a b # comment\n [c d]", "abd ab ", "-"),
    (r"a\Rb", "a\r\nb", "-"),
    (r"\w+", "naïve", "<$0>"),
    (r"a{02}", "aa", "-"),
    (r"\uD83D\uDE00.", "😀😀", "-"),
    (r"\N{LATIN SMALL LETTER A}", "a", "-"),
    (r"x*", "axb", "-"),
    (r"|a", "aa", "-"),
    (r"(a*)*b", "aab", "-"),
    (r"(?m)^", "a\r\nb\n", ">"),
    (r"$", "a\r\n", "<"),
    (r"(a)|b", "ab", r"[$1\\]"),
]


def pattern_of(rng, depth=2, repeated=False):
    """Java keeps what a group took in an attempt that failed, so none captures in a repeat."""
    pieces = []
    for _ in range(rng.randint(1, 3)):
        roll, repeat = rng.random(), rng.choice(REPEATS)
        if roll < 0.2 and not repeated:
            pieces.append(rng.choice(ANCHORS))
        elif roll < 0.25:
            pieces.append(f"(?{rng.choice(['=', '!', '<=', '<!'])}{rng.choice(ATOMS)})")
        elif roll < 0.5 and depth:
            opening = rng.choice(["(?:", "(?i:", "(?>", *["("] * 4 * (not repeated)])
            inside = repeated or bool(repeat) or opening == "(?>"
            branches = [pattern_of(rng, depth - 1, inside) for _ in range(rng.randint(1, 2))]
            solid = rng.choice(ATOMS) if repeat else ""
            pieces.append(f"{opening}{'|'.join(each + solid for each in branches)}){repeat}")
        else:
            pieces.append(rng.choice(ATOMS) + repeat)
    return "".join(pieces)


def generated(seed, count):
    rng = random.Random(seed)
    for _ in range(count):
        pattern = pattern_of(rng)
        for _ in range(6):
            yield pattern, "".join(rng.choices(LETTERS, k=rng.randint(0, 7))), "<$0>"


def ask_java(cases, folder):
    require(shutil.which("java"), "Java")
    (folder / "Oracle.java").write_text(ORACLE)
    lines = "".join(",".join(each.encode().hex() for each in case) + "\n" for case in cases)
    java = ["java", "-Xmx128m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1", "Oracle.java"]
    done = subprocess.run(java, input=lines, cwd=folder, capture_output=True, text=True, check=True)
    return [
        [None if word == "-" else bytes.fromhex(word[1:]).decode() for word in line.split()]
        for line in done.stdout.splitlines()
    ]


def disagreements(cases, answers):
    """And how many cases each engine was asked."""
    wrong, asked, rows = [], 0, []
    for (pattern, text, written), java in zip(cases, answers, strict=True):
        try:
            regex = JavaRegex(pattern)
        except RegexError:
            continue
        if not java:
            wrong.append(("accepted", pattern))
            continue
        asked += 1
        found = regex.search(text)
        ours = [
            str(bool(regex.fullmatch(text))).lower(),
            *regex.replacer(written)([text]),
            "|".join(regex.split(text)),
            *([found[0], *found.groups()] if found else []),
        ]
        if ours != java:
            wrong.append((pattern, text, java, ours))
        if regex.re2 is not None:
            rows.append((regex, text, regex.re2_replacement(written), java))
    columns = [
        [regex.re2 for regex, *_ in rows],
        [regex.re2_unless for regex, *_ in rows],
        [row[1] for row in rows],
        [row[2] for row in rows],
    ]
    results = duckdb.connect(config={"threads": 1}).execute(
        """SELECT regexp_matches(t, u), regexp_full_match(t, p), regexp_replace(t, p, r, 'g'),
            regexp_extract_all(t, p, 0)[1], regexp_extract_all(t, '(?:' || p || ')()', 1)[1]
        FROM (SELECT unnest(?) p, unnest(?) u, unnest(?) t, unnest(?) r)""",
        columns,
    )
    for row, (unless, whole, replaced, first, group) in zip(rows, results.fetchall(), strict=True):
        regex, text, template, java = row
        expected = [java[0] == "true", template and java[1], *[*java, None, None][3:5]]
        ours = [whole, template and replaced, first, group if regex.groups else None]
        if not unless and ours != expected:
            wrong.append(("RE2", regex.pattern, text, expected, ours))
    return wrong, asked, len(rows)


def test_both_translations_agree_with_java(tmp_path):
    cases = [*BY_HAND, *generated(seed=1, count=500)]
    wrong, asked, asked_of_re2 = disagreements(cases, ask_java(cases, tmp_path))
    assert wrong == []
    assert asked > 0.9 * len(cases) and asked_of_re2 > 0.3 * len(cases)
    assert all(JavaRegex(pattern).search(text) for pattern, text, _ in BY_HAND)


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [
        ("(a", "never closed"),
        ("a)", "closes no group"),
        ("[a", "never closed"),
        ("*.log", "repeats nothing"),
        ('{"a"', "repeats nothing"),
        ("a{2,1}", "downwards"),
        ("[z-a]", "range"),
        ("(?P<a>b)", "(?<name>"),
        ("(?<a>b)(?<a>c)", "two groups"),
        (r"\2(a)", "no group"),
        (r"\Ga", r"\G"),
        (r"\p{Nope}", "Nope"),
        ("a\\", "backslash"),
        ("(a{1000}){1000}", "repeats something"),
        ("(" * 5000, "nested"),
        ("[" * 5000, "nested"),
        ("a" * 60_000, "longer"),
    ],
    ids=lambda value: value[:20],
)
def test_a_refusal_names_its_cause(pattern, cause):
    with pytest.raises(RegexError) as refusal:
        JavaRegex(pattern)
    assert cause in str(refusal.value)


def test_any_text_is_translated_or_refused():
    rng = random.Random(2)
    for _ in range(3000):
        pattern = "".join(rng.choices("ab1()[]{}^$|?*+\\-&,<>=!:ixQEpk #", k=rng.randint(1, 8)))
        try:
            regex = JavaRegex(pattern)
        except RegexError:
            continue
        assert pickle.loads(pickle.dumps(regex)).split("ab 1") == regex.split("ab 1")


@pytest.mark.parametrize("written", ["$", "a$b", "\\", "$2", "${other}"])
def test_a_wrong_replacement_is_refused(written):
    with pytest.raises(RegexError, match="replacement"):
        JavaRegex("(?<name>a)").replacer(written)


def test_what_re2_lacks_is_named():
    patterns = ["(?=a)", r"(a)\1", "a++", "a{1001}", "a+"]
    assert [JavaRegex(pattern).beyond_re2 for pattern in patterns] == [
        "look-around",
        "a back-reference",
        "a possessive quantifier",
        "more than 1,000 repeats",
        None,
    ]


def test_endless_backtracking_is_stopped_and_named(monkeypatch):
    monkeypatch.setattr(java_regex, "TIMEOUT_SECS", 0.05)
    regex, texts = JavaRegex("^(a|aa)+$"), ["a" * 80 + "!"]
    for run in (regex.search_all, regex.fullmatch_all, regex.replacer("")):
        started = time.process_time()
        with pytest.raises(RegexTimeout, match=r"\(a\|aa\)\+"):
            run(texts)
        assert time.process_time() - started < 1
