"""Joda's and Java's date patterns, such as `dd/MMM/yyyy:HH:mm:ss Z`."""

import re
from collections.abc import Iterator

from pystorm.sql.dialects import Dialect
from pystorm.sql.errors import SqlError
from pystorm.sql.expr import Expr, call, literal, slots
from pystorm.sql.types import TIMESTAMP, VARCHAR

_TWO = r"\d\d"
_WORD = "[A-Za-z]+"
_OFFSET = r"(Z|[-+]\d\d(:?\d\d)?)"
# Each field has strftime's code, and what its text looks like: strptime alone passes over blanks.
_FIELDS = {
    "yyyy": ("%Y", r"\d{4}"),
    "y": ("%Y", r"\d{4}"),
    "yy": ("%y", _TWO),
    "MMMM": ("%B", _WORD),
    "MMM": ("%b", _WORD),
    "EEEE": ("%A", _WORD),
    **dict.fromkeys(("E", "EE", "EEE"), ("%a", _WORD)),
    "a": ("%p", _WORD),
    "DDD": ("%j", r"\d{3}"),
    "D": ("%-j", r"\d{1,3}"),
    "SSS": ("%g", r"\d{3}"),
    "SSSSSS": ("%f", r"\d{6}"),
    **{letter * 2: (f"%{code}", _TWO) for letter, code in zip("MdHhms", "mdHIMS", strict=True)},
    **{letter: (f"%-{code}", r"\d\d?") for letter, code in zip("MdHhms", "mdHIMS", strict=True)},
    **dict.fromkeys(("Z", "ZZ", "ZZZ", "X", "XX", "XXX"), ("%z", _OFFSET)),
}


def to_utc(local: str, dialect: Dialect) -> str:
    """SQL for the UTC time at which the session's clocks show `local`."""
    if dialect.time_zone == "UTC":
        return local
    return f"timezone('UTC', timezone('{dialect.time_zone}', {local}))"


def to_local(utc: str, dialect: Dialect) -> str:
    if dialect.time_zone == "UTC":
        return utc
    return f"timezone('{dialect.time_zone}', timezone('UTC', {utc}))"


def re2_literal(text: str) -> str:
    return "".join(f"\\x{{{ord(character):x}}}" for character in text)


def _pieces(pattern: str, dialect: Dialect) -> Iterator[tuple[str, str, str]]:
    """The field, if it is one, its code and its regex."""
    for match in re.finditer(r"([A-Za-z])\1*|'((?:[^']|'')*)'|.", pattern, re.DOTALL):
        if match[0] == "'":
            raise SqlError(f"The date pattern {pattern!r} has a quote that is never closed.")
        if not match[1]:
            text = match[0] if match[2] is None else match[2].replace("''", "'") or "'"
            yield "", text.replace("%", "%%"), re2_literal(text)
            continue
        # To Hive, YYYY is the year that a week belongs to.
        name = match[0] if dialect.is_hive else match[0].replace("Y", "y")
        if (name := name.replace("uu", "yy")) not in _FIELDS:
            raise SqlError(
                f"{match[0]} in the date pattern {pattern!r} is not supported. Use yyyy, MM, MMM, "
                "dd, EEE, HH, hh, a, mm, ss, SSS and Z, and put other letters in quotes."
            )
        yield name, *_FIELDS[name]


def parse_time(text: Expr, pattern: str, dialect: Dialect, local: bool = True) -> Expr:
    """The UTC time that `text` names, or NULL. With no offset it is `local`, or else UTC."""
    pieces = list(_pieces(pattern, dialect))
    names = {name for name, _, _ in pieces}
    # A field may have fewer digits than its pattern has letters.
    pieces = [(n, c, r"\d\d?" if r == _TWO and n != "yy" else r) for n, c, r in pieces]
    pieces = [(n, "%f", rf"\d{{1,{len(n)}}}") if n[:1] == "S" else (n, c, r) for n, c, r in pieces]
    codes, subject = "".join(code for _, code, _ in pieces), "$0"
    if zoned := any(name[:1] in ("Z", "X") for name in names):
        subject = r"replace($0, 'Z', '+00')"
        codes = codes.replace("Z", "+00")
    if not names & {"y", "yy", "yyyy"}:
        subject, codes = f"'1970|' || {subject}", f"%Y|{codes}"
    parsed = f"CASE WHEN regexp_full_match($0, $2) THEN try_strptime({subject}, $1) END"
    if zoned:
        parsed = f"make_timestamp(epoch_us({parsed}))"
    if "yy" in names and dialect.is_hive:
        century = "CASE WHEN year(m) < 2000 THEN m + INTERVAL 100 YEAR ELSE m END"
        parsed = f"invoke(lambda m: {century}, {parsed})"
    template = to_utc(parsed, dialect) if local and not zoned else parsed
    shape = "".join(regex for _, _, regex in pieces)
    return call("parse_time", TIMESTAMP, template, text, literal(codes), literal(shape))


def format_time(local: Expr, pattern: str, dialect: Dialect) -> Expr:
    runs: list[str | Expr] = [""]
    for name, code, _ in _pieces(pattern, dialect):
        if name and code == "%z":
            runs += [_offset(local, name, dialect), ""]
        else:
            runs[-1] = f"{runs[-1]}{code}"
    parts = [
        run
        if isinstance(run, Expr)
        else call("format", VARCHAR, "strftime($0, $1)", local, literal(run))
        for run in runs
        if run
    ]
    if not parts:
        raise SqlError("The date pattern is empty.")
    return call("format_time", VARCHAR, f"({slots(len(parts), 0, ' || ')})", *parts)


def _offset(local: Expr, name: str, dialect: Dialect) -> Expr:
    minutes = f"date_diff('minute', {to_utc('$0', dialect)}, $0)"
    colon = ":" * (name == "XXX" or (name == "ZZ" and not dialect.is_hive))
    sign = f"CASE WHEN {minutes} < 0 THEN '-' ELSE '+' END"
    template = f"printf('%s%02d{colon}%02d', {sign}, abs({minutes}) // 60, abs({minutes}) % 60)"
    if name[0] == "X":
        template = f"CASE WHEN {minutes} = 0 THEN 'Z' ELSE {template} END"
    return call("offset", VARCHAR, template, local)
