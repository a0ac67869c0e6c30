"""LIKE, SIMILAR TO and Java's regular expressions.

A regex runs in DuckDB's RE2 wherever that gives Java's answer, and otherwise in Python.
"""

import re
from functools import partial
from typing import TYPE_CHECKING

from pystorm.sql import types as t
from pystorm.sql.dialects import Dialect
from pystorm.sql.errors import SqlError
from pystorm.sql.expr import Expr, call, literal, slots
from pystorm.sql.functions.registry import constant, function
from pystorm.sql.functions.time_patterns import re2_literal
from pystorm.sql.types import BOOLEAN, INT, VARCHAR, SqlType

if TYPE_CHECKING:
    from pystorm.formats.java_regex import JavaRegex

_TEXTS = t.array(VARCHAR)
_CLASSES = {"ALPHA": "A-Za-z", "ALNUM": "A-Za-z0-9", "DIGIT": "0-9", "LOWER": "a-z"}
_CLASSES |= {"UPPER": "A-Z", "SPACE": " ", "WHITESPACE": r"\s"}


def _escape_character(escape: Expr | None) -> str:
    character = str(constant(escape, "ESCAPE")) if escape else ""
    if escape and len(character) != 1:
        raise SqlError("ESCAPE takes exactly one character.")
    return character


def _like(op: str, dialect: Dialect, text: Expr, pattern: Expr, escape: Expr | None = None) -> Expr:
    character = _escape_character(escape)
    written = pattern.value if pattern.op == "literal" else None
    if dialect.is_hive and not escape and (written is None or "\\" in written):
        # Hive's backslash escapes only a wildcard.
        doubled = r"regexp_replace($1, '\\([%_])|(\\)', '\\\1\2', 'g')"
        return call(op.lower(), BOOLEAN, rf"($0 {op} {doubled} ESCAPE '\')", text, pattern)
    if not escape:
        return call(op.lower(), BOOLEAN, f"($0 {op} $1)", text, pattern)
    pairs = re.findall(f"{re.escape(character)}(.?)", written or "", re.DOTALL)
    if any(following not in ("%", "_", character) for following in pairs):
        raise SqlError(f"In {written!r}, {character} must be followed by %, _ or itself.")
    template = f"($0 {op} $1 ESCAPE $2)"
    return call(op.lower(), BOOLEAN, template, text, pattern, escape, raises=written is None)


for _op in ("LIKE", "ILIKE"):
    function(_op, VARCHAR, VARCHAR, VARCHAR, optional=1)(partial(_like, _op))


@function("SIMILAR TO", VARCHAR, VARCHAR, VARCHAR, optional=1)
def _similar(dialect: Dialect, text: Expr, pattern: Expr, escape: Expr | None = None) -> Expr:
    character = _escape_character(escape)
    written = constant(pattern, "The pattern of SIMILAR TO")
    escaped = f"{re.escape(character)}.|" if character else ""
    parts, inside = [], False
    for piece in re.findall(rf"{escaped}\[:[A-Z]+:\]|.", written, re.DOTALL):
        if piece == character:
            raise SqlError(f"{written!r} ends with its escape character.")
        if piece[0] == character:
            parts.append(re.escape(piece[1]))
        elif len(piece) > 1:
            if not inside or piece[2:-2] not in _CLASSES:
                raise SqlError(f"Write {piece} inside [...], as one of {', '.join(_CLASSES)}.")
            parts.append(_CLASSES[piece[2:-2]])
        elif inside:
            inside = piece != "]"
            parts.append(re.escape(piece) if piece in "\\[&" else piece)
        else:
            inside = piece == "["
            plain = re.escape(piece) if piece in "\\.^$" else piece
            parts.append({"%": ".*", "_": "."}.get(piece, plain))
    return _matches("match", dialect, text, literal("(?s)" + "".join(parts)))


def _regex(pattern: Expr) -> "JavaRegex | None":
    """The pattern, if it is known before the query runs."""
    # Loading it takes a tenth of a small query's time.
    from pystorm.formats.java_regex import JavaRegex

    known = pattern.op == "literal" and pattern.value is not None
    return JavaRegex(pattern.value) if known else None


def _run(
    name: str,
    result: SqlType,
    regex: "JavaRegex | None",
    native: str | None,
    *args: Expr,
    last: str | None = None,
) -> Expr:
    """`native` is RE2's way, over `args`, then RE2's pattern, its exceptions and `last`."""
    python = f"java_regex_{name}({slots(len(args))})"
    python += "[1]" * (name == "extract")
    if not (regex and regex.re2 is not None and native):
        return call(name, result, python, *args, raises=True)
    native = native.replace("PYTHON", python)
    if regex.re2_unless:
        native = f"CASE WHEN regexp_matches($0, ${len(args) + 1}) THEN {python} ELSE {native} END"
    return call(name, result, native, *args, *map(literal, (regex.re2, regex.re2_unless, last)))


def _matches(name: str, dialect: Dialect, text: Expr, pattern: Expr) -> Expr:
    if dialect.is_hive and pattern == literal(""):
        return call(name, BOOLEAN, "($0 <> $0)", text)
    native = "regexp_matches($0, $2)" if name == "find" else "regexp_full_match($0, $2)"
    return _run(name, BOOLEAN, _regex(pattern), native, text, pattern)


function("RLIKE, REGEXP_LIKE", VARCHAR, VARCHAR)(partial(_matches, "find"))
function("REGEXP_MATCHES", VARCHAR, VARCHAR)(partial(_matches, "match"))


@function("REGEXP_EXTRACT", VARCHAR, VARCHAR, INT, optional=1)
def _extract(_: Dialect, text: Expr, pattern: Expr, group: Expr | None = None) -> Expr:
    regex, group, native = _regex(pattern), group or literal(1), None
    if regex and group.op == "literal" and group.value is not None:
        if not 0 <= group.value <= regex.groups:
            raise SqlError(f"The regex {regex} has no group {group.value}. Group 0 is the match.")
        native = "regexp_extract($0, $3, $2)" if group.value < 10 else None
        if native and group.value and re.search(r"\||\)[?*{]", regex.pattern):
            # RE2 gives '' for a group that took no part in the match, and Java NULL.
            native = (
                f"CASE WHEN {native} <> '' THEN {native} WHEN NOT regexp_matches($0, $3) THEN '' "
                "ELSE PYTHON END"
            )
    return _run("extract", VARCHAR, regex, native, text, pattern, group)


@function("REGEXP_REPLACE", VARCHAR, VARCHAR, VARCHAR)
def _replace(_: Dialect, text: Expr, pattern: Expr, new: Expr) -> Expr:
    regex = _regex(pattern)
    known = new.op == "literal" and new.value is not None
    written = regex.re2_replacement(new.value) if regex and known else None
    native = None if written is None else "regexp_replace($0, $3, $5, 'g')"
    return _run("replace", VARCHAR, regex, native, text, pattern, new, last=written)


@function("SPLIT", VARCHAR, VARCHAR)
def _split(_: Dialect, text: Expr, pattern: Expr) -> Expr:
    regex = _regex(pattern)
    if regex and re.fullmatch(r"([^\\\[\](){}.*+?^$|]|\\[^\w\s])+", regex.pattern):
        plain = literal(re.sub(r"\\(.)", r"\1", regex.pattern))
        return call("split", _TEXTS, "string_split($0, $1)", text, plain)
    # DuckDB matches each rest of the text afresh, where an anchor would hold again.
    simple = regex and not regex.may_match_nothing
    simple = simple and not re.search(r"(?<!\[)\^|\\[AbBG]", str(pattern.value))
    native = "string_split_regex($0, $2)" if simple else None
    return _run("split", _TEXTS, regex, native, text, pattern)


_AUTHORITY = "[^/?#]*"
# What follows `://`, with the part as its group.
_URL_PARTS = {
    "AUTHORITY": f"({_AUTHORITY})",
    "USERINFO": f"({_AUTHORITY})@",
    "HOST": rf"(?:{_AUTHORITY}@)?(\[[^\]]*\]|[^/?#:]*)",
    "PATH": f"{_AUTHORITY}([^?#]*)",
    "FILE": f"{_AUTHORITY}([^#]*)",
    "QUERY": r"[^?#]*\?([^#]*)",
    "REF": "[^#]*#(.*)",
}


@function("PARSE_URL", VARCHAR, VARCHAR, VARCHAR, optional=1)
def _parse_url(_: Dialect, url: Expr, part: Expr, key: Expr | None = None) -> Expr:
    """NULL if the URL has no such part, or no scheme."""
    name, scheme = constant(part, "A URL's part"), "[A-Za-z][A-Za-z0-9+.-]*"
    if name not in ("PROTOCOL", *_URL_PARTS) or (key and name != "QUERY"):
        raise SqlError(f"Ask for PROTOCOL, {', '.join(_URL_PARTS)}, or for 'QUERY' and a key.")
    pattern = f"^({scheme})://" if name == "PROTOCOL" else f"^{scheme}://{_URL_PARTS[name]}"
    if key:
        wanted = re2_literal(constant(key, "A query's key"))
        pattern = rf"^{scheme}://[^?#]*\?(?:[^#]*?&)??{wanted}=([^&#]*)"
    template = "CASE WHEN regexp_matches($0, $1) THEN regexp_extract($0, $1, 1) END"
    return call("parse_url", VARCHAR, template, url, literal(pattern))
