"""Matches a regex against all the lines of a piece at once.

It backtracks in Java's order, but each step moves an array of positions, one for each line. A
repeat of a set of characters takes a few array operations however long it is, because the bytes
that stop it are kept as a bitmap. On log lines that is several times as fast as RE2, and it runs
without the interpreter lock.

Lines on which this would be slow or unsure are left *undecided*, for a general engine: those
that part from the crowd, need many steps, or reach look-around or a count of non-ASCII characters.
"""

import sys
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cache, reduce

import numpy as np
from numpy.typing import NDArray

from pystorm.formats.java_charsets import Ranges
from pystorm.formats.regex_tree import Chars, Choice, Edge, Group, Node, Repeat, Series
from pystorm.sql.hive.spans import LF, Bytes, Flags, Offsets, Spans, bitmap

FEWEST_LINES = 200
"""A step costs about as much as handing this many lines to the general engine."""
_STEPS_PER_LINE = 400
_MAX_DEPTH = 100
_WINDOWS = 16


@dataclass(frozen=True)
class _Mark:
    """Notes the position as a group's start (its number) or end (minus its number)."""

    slot: int


_Rest = tuple["Node | _Mark", "_Rest"] | None
"""What is still to match, as a linked list."""


@dataclass
class _Lines:
    rows: Offsets
    at: Offsets
    marks: Mapping[int, Offsets]

    def where(self, keep: Flags) -> "_Lines":
        if keep.all():
            return self
        kept = np.flatnonzero(keep)
        marks = {slot: each[kept] for slot, each in self.marks.items()}
        return _Lines(self.rows[kept], self.at[kept], marks)

    def moved(self, at: Offsets) -> "_Lines":
        return _Lines(self.rows, at, self.marks)


class Matcher:
    def __init__(self, tree: Node, groups: Collection[int], lines: Spans) -> None:
        count = len(lines)
        self._data = lines.data
        self._bitmaps: dict[tuple[int, int], Bytes] = {}
        self._windows: dict[Ranges, NDArray[np.int64]] = {}
        self._budget = _STEPS_PER_LINE * count
        self._open = np.ones(count, bool)
        self.matched, self.undecided = np.zeros(count, bool), np.zeros(count, bool)
        self.groups = {
            number: Spans(self._data, lines.starts.copy(), lines.ends.copy(), np.zeros(count, bool))
            for number in groups
        }
        self._run(_Lines(np.arange(count), lines.starts, {}), (tree, None), 0)

    def _run(self, lines: _Lines, rest: _Rest, depth: int) -> None:
        """Settles the lines that match the rest. The others stay open for the next way."""
        while rest and (count := len(lines.rows)):
            node, rest = rest
            self._budget -= max(count, 10 * FEWEST_LINES)
            if self._budget < 0 or depth > _MAX_DEPTH:
                node = None
            match node:
                case Series(items):
                    for item in reversed(items):
                        rest = item, rest
                case Group(number, item) if number in self.groups:
                    rest = _Mark(number), (item, (_Mark(-number), rest))
                case Group(_, item):
                    rest = item, rest
                case _Mark(slot):
                    lines = _Lines(lines.rows, lines.at, {**lines.marks, slot: lines.at})
                case Chars(ranges) if _only(ranges) is not None:
                    text, rest = _literal((node, rest))
                    lines = lines.moved(lines.at + len(text)).where(self._reads(text, lines.at))
                case Chars(ranges):
                    lines = self._one(lines, ranges)
                case Edge(start=True):
                    lines = lines.where(self._data.take(lines.at - 1) == LF)
                case Edge():
                    # Java's `$` also matches before a last U+0085, U+2028 or U+2029.
                    lines = self._ascii_at(lines, lines.at)
                    lines = lines.where(self._data.take(lines.at) == LF)
                case Choice(branches):
                    for branch in branches[:-1]:
                        lines = self._try(lines, (branch, rest), depth)
                    rest = branches[-1], rest
                case Repeat(_, _, 0, _):
                    pass
                case Repeat(Chars(ranges)):
                    return self._repeat(lines, node, ranges, rest, depth + 1)
                case Repeat(item, least, most, "" | "?" as manner):
                    fewer = Repeat(item, max(least - 1, 0), most and most - 1, manner)
                    again: _Rest = item, (fewer, rest)
                    if not least and not manner:
                        lines = self._try(lines, again, depth)
                    else:
                        lines, rest = lines if least else self._try(lines, rest, depth), again
                case _:
                    return self._give_up(lines.rows)
        return self._accept(lines.where(self._data.take(lines.at) == LF))

    def _try(self, lines: _Lines, rest: _Rest, depth: int) -> _Lines:
        """Returns the lines that did not match this way."""
        self._run(lines, rest, depth + 1)
        return lines.where(self._open.take(lines.rows))

    def _accept(self, lines: _Lines) -> None:
        rows = slice(None) if len(lines.rows) == len(self._open) else lines.rows
        self.matched[rows], self._open[rows] = True, False
        for number in self.groups:
            if -number in lines.marks:
                self.record(number, rows, lines.marks[number], lines.marks[-number])

    def record(self, group: int, rows: Offsets | slice, starts: Offsets, ends: Offsets) -> None:
        spans = self.groups[group]
        assert spans.present is not None
        spans.starts[rows], spans.ends[rows], spans.present[rows] = starts, ends, True

    def _give_up(self, rows: Offsets) -> None:
        self.undecided[rows], self._open[rows] = True, False

    def _ascii_at(self, lines: _Lines, at: Offsets) -> _Lines:
        plain = self._data.take(at) < 128
        self._give_up(lines.rows[~plain])
        return lines.where(plain)

    def _reads(self, text: bytes, at: Offsets) -> Flags:
        """Whether the text, of 8 bytes at most, is at each position."""
        if len(text) == 1:
            return self._data.take(at) == text[0]  # type: ignore[no-any-return, unused-ignore]
        words = np.ndarray(len(self._data) - 7, "<u8", self._data, strides=(1,))
        inside = np.minimum(at, len(words) - 1)
        found = words[inside] >> ((at - inside) << 3).view(np.uint64)
        return found & (1 << 8 * len(text)) - 1 == int.from_bytes(text, "little")  # type: ignore[no-any-return, unused-ignore]

    def _one(self, lines: _Lines, ranges: Ranges) -> _Lines:
        if ranges and ranges[-1][1] >= 128:
            lines = self._ascii_at(lines, lines.at)
        lines = lines.where(_members(ranges).take(self._data.take(lines.at)))
        return lines.moved(lines.at + 1)

    def _repeat(self, lines: _Lines, node: Repeat, ranges: Ranges, rest: _Rest, depth: int) -> None:
        # Bytes can stand for characters where they are not counted, and all of non-ASCII belongs.
        takes_all = bool(ranges) and ranges[-1][0] <= 128 and ranges[-1][1] == sys.maxunicode
        bytewise = takes_all and node.least <= 1 and node.most is None
        stops = _stops(ranges, bytewise)
        end = self._next(stops, lines.at)
        if not bytewise and ranges and ranges[-1][1] >= 128:
            lines = self._ascii_at(lines, end)
            end = self._next(stops, lines.at)
        if node.most is not None:
            end = np.minimum(end, lines.at + node.most)
        low = lines.at + node.least
        follower = _first_byte(rest)
        # Giving characters back cannot help if what follows is not one of them.
        if node.manner == "+" or (follower is not None and not _members(ranges)[follower]):
            return self._run(lines.moved(end).where(end >= low), rest, depth)
        lazy = node.manner == "?"
        at = low if lazy else end
        while len(lines.rows):
            if follower is not None:
                wanted = tuple(sorted({(follower, follower), (LF, LF)}))
                inside = np.clip(at, 0, len(self._data) - 1)
                at = np.maximum(at, self._next(wanted, inside)) if lazy else self._last(wanted, at)
            possible = (at >= low) & (at <= end)
            if follower is None and bytewise:  # It must not end inside a character.
                self._run(lines.moved(at).where(possible & self._starts_character(at)), rest, depth)
            else:
                self._run(lines.moved(at).where(possible), rest, depth)
            again = possible & self._open.take(lines.rows)
            lines, low, end = lines.where(again), low[again], end[again]
            at = at[again] + (1 if lazy else -1)
            self._budget -= max(len(at), 10 * FEWEST_LINES)
            if len(at) < FEWEST_LINES or self._budget < 0:
                break
        return self._give_up(lines.rows)

    def _starts_character(self, at: Offsets) -> Flags:
        return self._data.take(at, mode="clip") & 0xC0 != 0x80  # type: ignore[no-any-return, unused-ignore]

    def _next(self, stops: Ranges, at: Offsets, windows_left: int = _WINDOWS) -> Offsets:
        """The first position from each `at` on whose byte is one of the stops."""
        if not windows_left:
            everywhere = self._everywhere(stops)
            return everywhere[everywhere.searchsorted(at)]
        bits = self._window(stops)[(at >> 3) + 8]
        bits >>= at & 7
        zeros = np.bitwise_count(((bits - 1) & ~bits).view(np.uint64))
        found = at + zeros
        if len(far := np.flatnonzero(zeros == 64)):
            found[far] = self._next(stops, at[far] + 56, windows_left - 1)
        return found

    def _last(self, stops: Ranges, at: Offsets) -> Offsets:
        """Like `_next`, but backwards, and negative if there is none."""
        found = at.copy()
        rows = np.arange(len(at))
        for _ in range(_WINDOWS):
            here = found[rows]
            # The 48 bits that end at the position, few enough for a float to hold them exactly.
            bits = self._window(stops)[(here + 17) >> 3] >> ((here + 17) & 7) & (1 << 48) - 1
            found[rows] = here - 48 + np.frexp(bits.astype(np.float64))[1]
            if not len(rows := rows[(bits == 0) & (here >= 48)]):
                return found
        everywhere = np.concatenate([[-1], self._everywhere(stops)])
        found[rows] = everywhere[everywhere.searchsorted(found[rows], "right") - 1]
        return found

    def _everywhere(self, stops: Ranges) -> Offsets:
        return np.flatnonzero(np.unpackbits(self._bitmap(stops), bitorder="little").view(bool))

    def _window(self, stops: Ranges) -> NDArray[np.int64]:
        """Item n holds the 64 bits of the bitmap from its byte n - 8 on."""
        if stops not in self._windows:
            margin = np.zeros(8, np.uint8)
            padded = np.concatenate([margin, self._bitmap(stops), margin])
            self._windows[stops] = np.ndarray(len(padded) - 7, "<i8", padded, strides=(1,))
        return self._windows[stops]

    def _bitmap(self, stops: Ranges) -> Bytes:
        for each in set(stops) - self._bitmaps.keys():
            self._bitmaps[each] = bitmap(self._data, *each)
        return reduce(np.bitwise_or, map(self._bitmaps.__getitem__, stops))


@cache
def _members(ranges: Ranges) -> Flags:
    """For each byte, whether it is an ASCII character of the set. A line end never is."""
    members = np.zeros(256, bool)
    for low, high in ranges:
        members[low : min(high, 127) + 1] = True
    members[LF] = False
    return members


@cache
def _stops(ranges: Ranges, takes_non_ascii: bool) -> Ranges:
    """The ranges of bytes that end a run of the set."""
    stops = ~_members(ranges)
    stops[128:] = not takes_non_ascii
    edges = np.flatnonzero(stops != np.roll(stops, 1)).tolist() or [0, 0]
    if not stops[edges[0]]:
        edges.append(edges.pop(0))
    pairs = zip(edges[::2], edges[1::2], strict=True)
    return tuple((low, (after - 1) % 256) for low, after in pairs)


def _only(ranges: Ranges) -> int | None:
    """The set's character, if it has but one, and a line can have that as one byte."""
    match ranges:
        case ((low, high),) if low == high < 128 and low != LF:
            return low
    return None


def _literal(rest: _Rest) -> tuple[bytes, _Rest]:
    """Up to 8 plain characters from its start, and what is left."""
    text = bytearray()
    while rest and len(text) < 8 and isinstance(node := rest[0], Chars):
        if (byte := _only(node.ranges)) is None:
            break
        text.append(byte)
        rest = rest[1]
    return bytes(text), rest


def _first_byte(rest: _Rest) -> int | None:
    """The one ASCII byte that the rest must start with, if that is plain to see."""
    while rest:
        node, rest = rest
        match node:
            case _Mark() | Series(()):
                continue
            case Group(_, item) | Series((item, *_)) | Choice((item,)) | Repeat(item, 1, _, _):
                rest = item, (None, None)
            case Chars(ranges):
                return _only(ranges)
            case _:
                return None
    return LF
