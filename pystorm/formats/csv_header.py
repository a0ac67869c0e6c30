"""Finds the header and the separator of a CSV file, from its first lines."""

import csv
import re
from collections import Counter
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from pystorm.formats.records import Fields, FormatError, not_text, plain_name

SEPARATORS = ",;\t|"
_SAMPLE_ROWS = 100
_MOST_TITLE_LINES = 10
_HINT = re.compile(rb'"?sep=([^\r\n])"?[\r\n]', re.IGNORECASE)
_NUMBER = re.compile(r"[-+]?\d[\d.,:/-]*")


class NoHeaderYet(FormatError):
    """The few lines that there are may be a title."""


class Header(NamedTuple):
    cells: list[str]
    """As written. There are none if the file has no header."""
    names: list[str]
    unused: list[str]
    """The names made up for columns that have neither a name nor, so far, values."""
    separator: str
    padded: bool
    """A space follows each separator."""
    size: int
    """In bytes, with whatever is above."""
    titles: int
    """How many rows with text are above."""
    quoted: bool = True
    """A cell may be in quotes. Otherwise a quote is a character like any other."""


class _Row(NamedTuple):
    first: int
    end: int
    cells: list[str]

    @property
    def width(self) -> int:
        return max(at for at, cell in enumerate(self.cells, 1) if cell.strip())


class _Guess(NamedTuple):
    separator: str
    rows: list[_Row]
    at: int

    @property
    def row(self) -> _Row:
        return self.rows[self.at]

    @property
    def below(self) -> list[_Row]:
        return self.rows[self.at + 1 :]

    @property
    def agreement(self) -> float:
        fitting = [row.width <= len(self.row.cells) <= len(row.cells) + 1 for row in self.below]
        alone = [len(row.cells) == 1 < len(self.row.cells) for row in self.below]
        agreeing = sum(fits and not one for fits, one in zip(fitting, alone, strict=True))
        return agreeing / len(fitting) if fitting else 0.5


def find_header(
    head: bytes, encoding: str, fields: Fields | None, separator: str | None, line: int | None
) -> Header | None:
    """`line` is the header's, from 1, or 0 if there is none. Returns None for a blank file."""
    raw = head.splitlines(keepends=True)
    lines = [each.decode(encoding, "surrogateescape") for each in raw]
    top = max((line or 1) - 1, 0)
    if hint := _HINT.match(head):
        separator, top = separator or hint[1].decode("latin-1"), max(top, 1)
    tables = {each: _rows(lines, top, each) for each in separator or SEPARATORS}
    blank = not all(tables.values())
    # Empty cells in quotes are rows, though they show no separator.
    if fields and line == 0 and (not blank or b'"' in head):
        chosen = next(iter(tables)) if blank else _separator_by_width(tables, len(fields.names))
        return Header([], fields.names, [], chosen, False, sum(map(len, raw[:top])), 0)
    if blank:
        return None
    guess = _by_names(tables, fields, line) if fields else _by_shape(tables, line)
    row = guess.row
    if re.search("[\udc80-\udcff\0]", "".join(row.cells)):
        raise FormatError(not_text(encoding))
    names = _names(row.cells)
    filled = {at for each in [row, *guess.below] for at, c in enumerate(each.cells) if c.strip()}
    unused = [name for at, name in enumerate(names) if at not in filled]
    spaced = lines[row.first].count(guess.separator + " ")
    padded = spaced >= max(row.width - 1, 1)
    size = sum(map(len, raw[: row.end]))
    return Header(row.cells, names, unused, guess.separator, padded, size, guess.at)


def _rows(lines: list[str], top: int, separator: str) -> list[_Row]:
    """Those that are not blank."""
    reader = csv.reader(lines[top:], delimiter=separator, skipinitialspace=separator != " ")
    rows, first = [], top
    with suppress(csv.Error):
        for cells in islice(reader, 10 * _SAMPLE_ROWS):
            if "".join(cells).strip():
                rows.append(_Row(first, top + reader.line_num, cells))
            first = top + reader.line_num
    return rows[:_SAMPLE_ROWS]


def _names(cells: list[str]) -> list[str]:
    return [cell.strip() or f"column_{at}" for at, cell in enumerate(cells, 1)]


def _separator_by_width(tables: dict[str, list[_Row]], width: int) -> str:
    fits = [each for each, rows in tables.items() if rows[0].width >= width]
    fits = fits or [max(tables, key=lambda each: len(tables[each][0].cells))]
    return _only([_Guess(each, tables[each], 0) for each in fits]).separator


def _by_names(tables: dict[str, list[_Row]], fields: Fields, line: int | None) -> _Guess:
    """The first row that has all the fields; else the nearest to that, for the error."""
    wanted = set(map(plain_name, fields.names))
    most, best = 0, None
    for at in range(1 if line else _SAMPLE_ROWS):
        for separator, rows in tables.items():
            if at < len(rows):
                found = len(wanted.intersection(map(plain_name, _names(rows[at].cells))))
                if found > most:
                    most, best = found, _Guess(separator, rows, at)
        if best and most == len(wanted):
            return best
    if best:
        return best
    rows = max(tables.values(), key=lambda rows: len(rows[0].cells))
    raise (NoHeaderYet if len(rows) <= _MOST_TITLE_LINES else FormatError)(
        f"has no header with the columns {fields.names}. It begins {rows[0].cells!r:.200}. If it "
        "has no header, give header=0; otherwise check fields= and separator=."
    )


def _by_shape(tables: dict[str, list[_Row]], line: int | None) -> _Guess:
    """The first row with several cells. Rows of one cell above it are titles."""
    guesses = []
    for separator, rows in tables.items():
        for at, row in enumerate(rows[: 1 if line else _MOST_TITLE_LINES + 1]):
            if row.width > 1:
                guess = _Guess(separator, rows, at)
                if at == 0 or guess.agreement >= 0.5 or _wider(guess):
                    guesses.append(guess)
                break
    guesses = [each for each in guesses if each.agreement] or guesses
    if guesses:
        first = min(each.row.first for each in guesses)
        guess = _only([each for each in guesses if each.row.first == first])
    else:
        guess = _Guess(*next(iter(tables.items())), 0)
    if not line:
        _check_plausible(guess)
    return guess


def _only(guesses: list[_Guess]) -> _Guess:
    best = max(each.agreement for each in guesses)
    tied = [each for each in guesses if each.agreement == best]
    if len({tuple(each.row.cells) for each in tied}) > 1:
        raise FormatError(
            f"may be separated by {tied[0].separator!r} or by {tied[1].separator!r}. "
            "Say which with separator=."
        )
    return tied[0]


def _wider(guess: _Guess) -> _Row | None:
    """The first of the rows below, if most of them have one width that the header lacks."""
    for width, count in Counter(row.width for row in guess.below).most_common(1):
        if width > guess.row.width + 1 or width > len(guess.row.cells):
            most = count > max(len(guess.below) / 2, 1)
            return next(row for row in guess.below if row.width == width) if most else None
    return None


def _check_plausible(guess: _Guess) -> None:
    row, line = guess.row, guess.row.first + 1
    if wider := _wider(guess):
        raise FormatError(
            f"has no clear header: line {line} has {row.width} cells, but line {wider.first + 1} "
            f"and most others have {wider.width}. Give the header's line, as in "
            f"header={wider.first + 1}, or its names in fields=."
        )
    # The first column may be the index of a data frame, which has no name.
    unnamed = [at for at, cell in enumerate(row.cells) if at and not cell.strip()]
    if any("".join(each.cells[at : at + 1]).strip() for each in guess.below[:1] for at in unnamed):
        raise FormatError(
            f"has no clear header: line {line} does not name every column. Give the header's "
            f"line, as in header={line} or header={guess.below[0].first + 1}, or its names in "
            "fields=."
        )
    if any(_NUMBER.fullmatch(cell.strip()) for cell in row.cells):
        raise FormatError(
            f"has no clear header: line {line} looks like data, {row.cells!r:.200}. Give the "
            f"header's line, as in header={line}; or header=0 and fields= if there is none."
        )
