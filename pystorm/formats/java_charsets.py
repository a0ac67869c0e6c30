"""Sets of characters as Java's regular expressions name them, held as ranges of code points."""

import sys
from array import array
from functools import cache

import regex

Ranges = tuple[tuple[int, int], ...]
"""Sorted and apart, with both ends included."""

# In pairs: the first and the last character of a range.
_POSIX = {
    "Lower": "az",
    "Upper": "AZ",
    "ASCII": "\0\x7f",
    "Alpha": "azAZ",
    "Digit": "09",
    "Alnum": "azAZ09",
    "Punct": "!/:@[`{~",
    "Graph": "!~",
    "Print": " ~",
    "Blank": "  \t\t",
    "Cntrl": "\0\x1f\x7f\x7f",
    "XDigit": "09afAF",
    "Space": "  \t\r",
}
_ESCAPED = {
    "d": "09",
    "s": "  \t\r",
    "w": "azAZ09__",
    "h": "  \t\t\xa0\xa0\u1680\u1680\u180e\u180e\u2000\u200a\u202f\u202f\u205f\u205f\u3000\u3000",
    "v": "\n\r\x85\x85\u2028\u2029",
}
_UNICODE_ESCAPED = {"d": r"\p{Nd}", "s": r"\p{White_Space}", "w": r"\w"}
_CATEGORY = regex.compile(r"(?:Is|gc=|general_category=)?([CLMNPSZ][a-z]?)")
_BINARY = {
    "ALPHABETIC": "Alphabetic",
    "DIGIT": "Nd",
    "IDEOGRAPHIC": "Ideographic",
    "LETTER": "L",
    "LOWERCASE": "Lowercase",
    "PUNCTUATION": "P",
    "UPPERCASE": "Uppercase",
    "WHITESPACE": "White_Space",
    "WHITE_SPACE": "White_Space",
}
_CASED = {"Lu": "LC", "Ll": "LC", "Lt": "LC", "Lowercase": "Cased", "Uppercase": "Cased"}


def union(*sets: Ranges) -> Ranges:
    merged: list[tuple[int, int]] = []
    for low, high in sorted(span for ranges in sets for span in ranges):
        if merged and low <= merged[-1][1] + 1:
            merged[-1] = (merged[-1][0], max(high, merged[-1][1]))
        else:
            merged.append((low, high))
    return tuple(merged)


def inverse(ranges: Ranges) -> Ranges:
    lows = [0, *(high + 1 for _, high in ranges)]
    highs = [*(low - 1 for low, _ in ranges), sys.maxunicode]
    return tuple((low, high) for low, high in zip(lows, highs, strict=True) if low <= high)


def intersection(one: Ranges, other: Ranges) -> Ranges:
    return inverse(union(inverse(one), inverse(other)))


def pairs(ends: str) -> Ranges:
    return union(tuple(zip(map(ord, ends[::2]), map(ord, ends[1::2]), strict=True)))


def any_case(low: int, high: int, unicode: bool) -> Ranges:
    """A range, with the other case of each of its letters."""
    return union(
        ((low, high),),
        *(
            tuple((letter, letter) for letter in alike)
            for alike in _cases(0x1F000 if unicode else 0x80)
            if any(low <= letter <= high for letter in alike)
        ),
    )


def escaped(letter: str, unicode: bool) -> Ranges:
    """The set of `\\d`, `\\s`, `\\w`, `\\h` or `\\v`."""
    if unicode and letter in _UNICODE_ESCAPED:
        return _matching(_UNICODE_ESCAPED[letter])
    return pairs(_ESCAPED[letter])


def named(name: str, ignore_case: bool, unicode: bool) -> Ranges | None:
    """The set of `\\p{name}`, if we know it."""
    if name in _POSIX:
        cased = ignore_case and name in ("Lower", "Upper")
        return None if unicode else pairs(_POSIX["Alpha" if cased else name])
    if category := _CATEGORY.fullmatch(name):
        known = category[1]
    elif name.startswith(("Is", "In")):
        known = f"{'Script' if name[1] == 's' else 'Block'}={name[2:]}"
        known = _BINARY.get(name[2:].upper(), known)
    elif name.startswith(("script=", "sc=", "block=", "blk=")):
        known = name
    else:
        return None
    try:
        return _matching(rf"\p{{{_CASED.get(known, known) if ignore_case else known}}}")
    except regex.error:
        return None


@cache
def _cases(below: int) -> list[list[int]]:
    alike: dict[str, list[int]] = {}
    for point in range(below):
        upper = chr(point).upper()
        alike.setdefault((upper if len(upper) == 1 else chr(point)).lower()[0], []).append(point)
    return [letters for letters in alike.values() if len(letters) > 1]


@cache
def _matching(one: str) -> Ranges:
    every = array("I", range(sys.maxunicode + 1)).tobytes().decode("utf-32", "surrogatepass")
    return tuple((run.start(), run.end() - 1) for run in regex.finditer(f"{one}+", every))
