"""Reads a regular expression as Java 17 does, and writes it for the `regex` package and for RE2.

Flags, predefined classes and set operations are all resolved here into explicit ranges, so that
neither engine's own idea of `\\w`, `.` or letter case comes into play.
"""

import re
import sys
import unicodedata
from dataclasses import dataclass, replace

from pystorm.formats import java_charsets as sets
from pystorm.formats.java_charsets import Ranges
from pystorm.formats.regex_tree import Chars, Choice, Edge, Group, Node, Repeat, Series

MAX_DEPTH = 50
MAX_REPEAT = 100_000
_RE2_MAX_REPEAT = 1000

_QUOTED = re.compile(r"\\Q(.*?)(?:\\E|\Z)|\\.", re.DOTALL)
_CONTROLS = {"t": 9, "n": 10, "f": 12, "r": 13, "a": 7, "e": 27}
_NAME = "([a-zA-Z][a-zA-Z0-9]*)>"
_RARE_BREAKS = "\r\x85\u2028\u2029"
_INSIDE_CRLF = r"(?!(?<=\r)\n)"


@dataclass(frozen=True)
class Piece:
    python: str
    re2: str
    nullable: bool = False
    repeats: int = 1
    """The largest product of nested counts, which both engines unroll."""
    tree: Node = None


class Translation:
    """Raises `ValueError` with the cause if the pattern is wrong, or beyond us."""

    def __init__(self, pattern: str, flags: str) -> None:
        self._text = _QUOTED.sub(_unquoted, pattern)
        self._at = self._depth = 0
        self._flags = set(flags)
        self._closed: set[int] = set()
        self.groups = 0
        self.names: dict[str, int] = {}
        self.beyond_re2: str | None = None
        self.re2_differs: set[str] = set()
        """RE2 patterns that find the texts on which RE2's anchors are not Java's."""
        self.whole = self._alternatives()
        if self._peek():
            raise ValueError("a ) closes no group. Write \\) for the character")

    def _peek(self) -> str:
        if "x" in self._flags:
            self._take(r"(?:[ \t-\r]|#[^\n\r]*)*")
        return self._text[self._at : self._at + 1]

    def _next(self) -> str:
        char = self._peek()
        self._at += len(char)
        return char

    def _take(self, syntax: str) -> re.Match[str] | None:
        if found := re.compile(syntax, re.DOTALL | re.ASCII).match(self._text, self._at):
            self._at = found.end()
        return found

    def _alternatives(self) -> Piece:
        branches = [self._sequence()]
        while self._take(r"\|"):
            branches.append(self._sequence())
        return _joined("|", branches, any(branch.nullable for branch in branches))

    def _sequence(self) -> Piece:
        pieces = []
        while self._peek() not in ("", "|", ")"):
            if flags := self._take(r"\(\?([a-zA-Z]*)(?:-([a-zA-Z]*))?\)"):
                self._set_flags(flags)
            else:
                pieces.append(self._repeated(self._atom()))
        return _joined("", pieces, all(piece.nullable for piece in pieces))

    def _set_flags(self, written: re.Match[str]) -> None:
        on, off = (set(letters.replace("U", "Uu")) for letters in written.groups(""))
        if unknown := (on | off) - set("idmsuxU"):
            raise ValueError(f"the flag {min(unknown)} in {written[0]} is not supported")
        self._flags = (self._flags | on) - off

    def _repeated(self, atom: Piece) -> Piece:
        self._peek()
        if not (count := self._take(r"[*+?]|\{(\d{1,10})(,(\d{0,10}))?\}")):
            return atom
        least, most = int(count[1] or count[0] == "+"), int(count[3] or 0)
        if count[3] and most < least:
            raise ValueError(f"{count[0]} counts downwards")
        manner = self._next() if self._peek() in ("?", "+") else ""
        repeats = atom.repeats * max(least, most, 1)
        if atom.repeats * least > MAX_REPEAT:
            raise ValueError(f"it repeats something more than {MAX_REPEAT:,} times")
        if manner == "+":
            self.beyond_re2 = "a possessive quantifier"
        elif repeats > _RE2_MAX_REPEAT:
            self.beyond_re2 = f"more than {_RE2_MAX_REPEAT:,} repeats"
        elif atom.nullable and count[0] != "?":
            self.beyond_re2 = "a repeat of something that may be empty"
        # RE2 takes a count with a leading zero for plain text.
        suffix = re.sub(r"\b0+(?=\d)", "", count[0]) + manner
        python, re2 = (f"(?:{form}){suffix}" for form in (atom.python, atom.re2))
        limit = 1 if count[0] == "?" else most if count[3] else None
        tree = Repeat(atom.tree, least, least if count[1] and not count[2] else limit, manner)
        # Engines differ in what follows a round that matched nothing.
        sure = not atom.nullable or count[0] == "?"
        return Piece(python, re2, atom.nullable or not least, repeats, tree if sure else None)

    def _atom(self) -> Piece:
        char = self._next()
        if char in "([":
            self._depth += 1
            inner = self._group() if char == "(" else _set(self._class())
            self._depth -= 1
            return inner
        if char in "*+?{":
            raise ValueError(f"a {char} repeats nothing. Write \\{char} for the character")
        if char == ".":
            breaks = "" if "s" in self._flags else self._breaks()
            return _set(sets.inverse(sets.pairs("".join(each * 2 for each in breaks))))
        if char in "^$":
            return self._anchor(char)
        if char != "\\":
            return _set(self._span(ord(char), ord(char)))
        if anchor := self._take("[AzZB]|b(?!{g})"):
            return self._anchor(anchor[0])
        if self._take("R"):
            vertical = _set(sets.escaped("v", unicode=False))
            return Piece(rf"(?:\r\n|{vertical.python})", rf"(?:\r\n|{vertical.re2})")
        if reference := self._take(f"([1-9])|k<{_NAME}"):
            return self._reference(reference)
        found = self._escape()
        return _set(self._span(found, found) if isinstance(found, int) else found)

    def _group(self) -> Piece:
        self._check_depth()
        outer, number, opening = self._flags, 0, "("
        if special := self._take(r"\?(<?[=!]|>)"):
            opening += special[0]
            self.beyond_re2 = "an atomic group" if special[1] == ">" else "look-around"
        elif flags := self._take(r"\?([a-zA-Z]*)(?:-([a-zA-Z]*))?:"):
            opening = "(?:"
            self._set_flags(flags)
        else:
            number = self.groups = self.groups + 1
            if name := self._take(rf"\?<{_NAME}"):
                if self.names.setdefault(name[1], number) != number:
                    raise ValueError(f"two groups are named {name[1]}")
            elif self._take(r"\?"):
                raise ValueError(
                    "(? opens no known group. Name one as (?<name>...), without _ or -"
                )
        inner = self._alternatives()
        if self._next() != ")":
            raise ValueError("a ( is never closed. Write \\( for the character")
        self._flags = outer
        self._closed.add(number)
        nullable = inner.nullable or opening[-1] in "=!"
        python, re2 = (f"{opening}{form})" for form in (inner.python, inner.re2))
        tree = None if special else Group(number, inner.tree)
        return Piece(python, re2, nullable, inner.repeats, tree)

    def _check_depth(self) -> None:
        if self._depth > MAX_DEPTH:
            raise ValueError(f"it is nested more than {MAX_DEPTH} deep")

    def _reference(self, written: re.Match[str]) -> Piece:
        number = int(written[1] or self.names.get(written[2], -1))
        while written[1] and self._peek() in tuple("0123456789"):
            if number * 10 + int(self._peek()) > self.groups:
                break
            number = number * 10 + int(self._next())
        if number not in self._closed:
            raise ValueError(f"\\{written[0]} refers to no group that ends before it")
        self.beyond_re2 = "a back-reference"
        case = ("i" if "u" in self._flags else "ai") if "i" in self._flags else ""
        return Piece(rf"(?{case}:\g<{number}>)", "", nullable=True)

    def _breaks(self) -> str:
        return "\n" if "d" in self._flags else "\n" + _RARE_BREAKS

    def _anchor(self, kind: str) -> Piece:
        breaks, lines = f"[{self._breaks()}]", "m" in self._flags
        crlf, whole = ("", "") if "d" in self._flags else (r"\r\n|", _INSIDE_CRLF)
        if kind in "bB":
            python, re2, differs = f"\\{kind}", f"\\{kind}", r"[^\x00-\x7f]"
        elif kind == "A" or (kind == "^" and not lines):
            python, re2, differs = r"\A", "^", ""
        elif kind == "z":
            python, re2, differs = r"\Z", "$", ""
        elif kind == "^":
            python = rf"(?!\Z)(?:\A|(?<={breaks}){whole})"
            re2, differs = "(?m:^)", rf"[{_RARE_BREAKS}]|\n$|^$"
        elif kind == "$" and lines:
            python, re2, differs = rf"(?={breaks}|\Z){whole}", "(?m:$)", f"[{_RARE_BREAKS}]"
        else:
            python, re2, differs = rf"(?=(?:{crlf}{breaks})?\Z){whole}", "$", f"{breaks}$"
        if differs:
            self.re2_differs.add("".join(_re2_char(ord(c)) if c > "~" else c for c in differs))
        tree = Edge(start=kind == "^") if kind in "^$" and not lines else None
        return Piece(python, re2, nullable=True, tree=tree)

    def _span(self, low: int, high: int) -> Ranges:
        if "i" in self._flags:
            return sets.any_case(low, high, "u" in self._flags)
        return ((low, high),)

    def _class(self) -> Ranges:
        self._check_depth()
        negated = self._take(r"\^")
        operands: list[list[Ranges]] = [[]]
        while self._peek() != "]" or operands == [[]]:
            if self._take("&&"):
                operands.append([])
            elif self._take(r"\["):
                self._depth += 1
                operands[-1].append(self._class())
                self._depth -= 1
            else:
                operands[-1].append(self._range())
        self._next()
        if not all(operands):
            raise ValueError("&& needs a set of characters on each side")
        found = sets.union(*operands[0])
        for operand in operands[1:]:
            found = sets.intersection(found, sets.union(*operand))
        return sets.inverse(found) if negated else found

    def _range(self) -> Ranges:
        low = high = self._member()
        if not isinstance(low, int):
            return low
        if self._peek() == "-" and self._take(r"-(?![\[\]])"):
            high = self._member()
        if not isinstance(high, int) or high < low:
            raise ValueError(f"the range from {chr(low)!r} has no later character to end at")
        return self._span(low, high)

    def _member(self) -> int | Ranges:
        char = self._next()
        if not char:
            raise ValueError("a [ is never closed. Write \\[ for the character")
        return self._escape() if char == "\\" else ord(char)

    def _escape(self) -> int | Ranges:
        """What follows a backslash, where it means the same inside and outside a class."""
        unicode = "U" in self._flags
        if found := self._take(r"[dswhvDSWHV]|[pP](?:\{([\w= -]+)\}|(\w))"):
            if name := found[1] or found[2]:
                ranges = sets.named(name, "i" in self._flags, unicode)
            else:
                ranges = sets.escaped(found[0].lower(), unicode)
            if ranges is None:
                raise ValueError(f"\\{found[0]} is not a supported class of characters")
            return sets.inverse(ranges) if found[0][0].isupper() else ranges
        if found := self._take(r"u((?i:d[89ab][\da-f]{2}))\\u((?i:d[c-f][\da-f]{2}))"):
            return ord(bytes.fromhex(found[1] + found[2]).decode("utf-16-be"))
        if found := self._take(r"x([\da-fA-F]{2})|u([\da-fA-F]{4})|x\{([\da-fA-F]+)\}"):
            if (point := int(found[1] or found[2] or found[3], 16)) > sys.maxunicode:
                raise ValueError(f"\\{found[0]} is no character")
            return point
        if found := self._take("0([0-3][0-7]{2}|[0-7]{1,2})"):
            return int(found[1], 8)
        if found := self._take("c(.)"):
            return ord(found[1]) ^ 64
        if found := self._take(r"N\{(.*?)\}"):
            try:
                return ord(unicodedata.lookup(found[1]))
            except (KeyError, TypeError):
                raise ValueError(f"\\{found[0]} names no character") from None
        if found := self._take("[tnfrae]|[^a-zA-Z0-9]"):
            return _CONTROLS.get(found[0], ord(found[0]))
        if self._at == len(self._text):
            raise ValueError("it ends with a backslash")
        raise ValueError(f"\\{self._text[self._at]} is not a supported escape here")


def _unquoted(found: re.Match[str]) -> str:
    if found[1] is None:
        return found[0]
    return "".join(rf"\x{{{ord(char):x}}}" for char in found[1])


def _joined(separator: str, pieces: list[Piece], nullable: bool) -> Piece:
    return Piece(
        separator.join(piece.python for piece in pieces),
        separator.join(piece.re2 for piece in pieces),
        nullable,
        max((piece.repeats for piece in pieces), default=1),
        (Choice if separator else Series)(tuple(piece.tree for piece in pieces)),
    )


def _python_char(point: int) -> str:
    return chr(point) if point < 128 and chr(point).isalnum() else rf"\U{point:08x}"


def _re2_char(point: int) -> str:
    return chr(point) if point < 128 and chr(point).isalnum() else rf"\x{{{point:x}}}"


def _set(ranges: Ranges) -> Piece:
    return replace(_spelled(ranges), tree=Chars(ranges))


def _spelled(ranges: Ranges) -> Piece:
    opposite = sets.inverse(ranges)
    if not ranges:
        return Piece("(?!)", r"[^\x00-\x{10ffff}]")
    if not opposite:
        return Piece("(?s:.)", "(?s:.)")
    if len(ranges) == 1 and ranges[0][0] == ranges[0][1]:
        return Piece(_python_char(ranges[0][0]), _re2_char(ranges[0][0]))
    opening, listed = ("[^", opposite) if ranges[-1][1] == sys.maxunicode else ("[", ranges)
    python, re2 = (
        "".join(char(low) if low == high else f"{char(low)}-{char(high)}" for low, high in listed)
        for char in (_python_char, _re2_char)
    )
    return Piece(f"{opening}{python}]", f"{opening}{re2}]")
