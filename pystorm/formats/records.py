"""What the decoders share: their result, and how a file's names are matched to fields.

Decoders do no I/O. They take bytes that end at a line's end and return columns.
"""

import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from numbers import Number
from typing import Any, NamedTuple

from pystorm.topology.errors import PystormError, did_you_mean
from pystorm.topology.limits import MAX_TUPLE_BYTES

Converter = Callable[[Any], Any]
Warn = Callable[[str], None]
TRUE_WORDS, FALSE_WORDS = ("true", "yes", "1"), ("false", "no", "0")
TOO_LONG = f"is longer than a tuple's limit of {MAX_TUPLE_BYTES >> 20} MiB. Is it a text file?"


class FormatError(PystormError):
    """A whole file cannot be read as asked. The message continues a sentence about the file."""


class BadRecord(NamedTuple):
    line: int
    """Its first line in the data, from 0."""
    record: Any
    reason: str
    misencoded: bool = False
    """The fault is probably the whole file's."""


class Decoded(NamedTuple):
    columns: Sequence[Sequence[Any]]
    """Python's sequences, or else all Arrow's arrays."""
    bad: list[BadRecord]
    used: int
    """How many bytes were decoded. The rest begin a record that is not whole yet."""


class Decoder:
    """Decodes one file."""

    start = 0
    """The offset of the first record."""
    spans_lines = False
    """Whether a line break may be inside a record, so that no one can start in the middle."""

    def decode(self, data: bytes, last: bool = True, one: bool = False) -> Decoded:
        """`last`: no more will come. `one`: what follows the first record is not wanted."""
        raise NotImplementedError

    def skim(self, data: bytes, last: bool = True, one: bool = False) -> Decoded:
        """Like `decode`, but only `used` counts."""
        return self.decode(data, last, one)


def in_parts(
    columns: Sequence[Sequence[Any]], bad: Mapping[int, tuple[Any, str]], rows: int
) -> Iterator[Decoded]:
    """For a format that is read by groups of rows, where `used` and `line` count rows.

    `bad` has the record and the reason for each of the `rows` that `columns` lack. A bad row ends
    its part, so that a place within a part is a place in the group.
    """
    row = good = 0
    for end in [*sorted(bad), rows]:
        run = [each[good : good + end - row] for each in columns] if bad else columns
        last = [BadRecord(end - row, *bad[end])] if end in bad else []
        yield Decoded(run, last, end - row + len(last))
        row, good = end + 1, good + end - row


def misencoded(line: int, record: bytes, encoding: str) -> BadRecord:
    return BadRecord(line, record, not_text(encoding), misencoded=True)


def not_text(encoding: str) -> str:
    return (
        f"is not {encoding} text. Convert the file, or name its encoding, as in "
        'encoding="cp1252" or encoding="utf-16".'
    )


def plain_name(name: str) -> str:
    """The same for "Unit Price" and "unit_price"."""
    return re.sub(r"[\s_-]+", "", unicodedata.normalize("NFKC", name).casefold())


def truth(value: Any) -> bool:
    """Stands for `bool`, by which "false" is true."""
    word = str(value).strip().lower()
    if word not in TRUE_WORDS + FALSE_WORDS:
        raise ValueError("it is neither true nor false")
    return word in TRUE_WORDS


def whole_number(value: Any) -> int:
    """Stands for `int`, which drops a fraction."""
    if (number := int(value)) != value and isinstance(value, Number):
        raise ValueError("its fraction would be lost")
    return number


class Fields:
    """The columns to emit, each with an optional function that converts its values."""

    def __init__(self, fields: Iterable[str] | Mapping[str, Converter | None], given: bool) -> None:
        self.names = list(fields)
        self.given = given
        """The user chose them, so other columns are left out on purpose."""
        self.final = False
        """A column that they lack stops the reading, unless they were given."""
        converters = fields.values() if isinstance(fields, Mapping) else ()
        self.converters = [
            (at, truth if each is bool else each) for at, each in enumerate(converters) if each
        ]

    def find(self, names: Sequence[str]) -> list[int | None]:
        """Where each field is among a file's names. An exact match beats a loose one."""
        spellings: dict[str, list[int]] = {}
        for at, name in enumerate(names):
            spellings.setdefault(plain_name(name), []).append(at)
        places = []
        for field in self.names:
            loose = spellings.get(plain_name(field), [])
            found = [at for at in loose if names[at] == field]
            found = found or [at for at in loose if names[at] not in self.names]
            if len(found) > 1:
                raise FormatError(
                    f"has the column {field!r} {len(found)} times. Rename all but one, or leave "
                    "it out of fields=."
                )
            places.append(found[0] if found else None)
        return places

    def locate(self, names: Sequence[str], warn: Warn, unused: Iterable[str] = ()) -> list[int]:
        """Like `find`, for a file that must have every field. `unused` names are not missed."""
        places = self.find(names)
        if None in places:
            missing = self.names[places.index(None)]
            raise FormatError(
                f"has no column {missing!r}, only {list(names)}.{did_you_mean(missing, names)} "
                "Name the columns that every file has in fields=."
            )
        self.left_out({name for at, name in enumerate(names) if at not in places} - {*unused}, warn)
        return [at for at in places if at is not None]

    def left_out(self, names: set[str], warn: Warn) -> None:
        if not names or self.given:
            return
        found = f"also has {sorted(names)}, unlike the records that the fields were taken from."
        if self.final:
            raise FormatError(
                f"{found} To read that too, give fields={[*self.names, *sorted(names)]}; to leave "
                f"it out, fields={self.names}."
            )
        warn(f"{found} That is left out. To choose the columns, give fields=.")

    def convert(self, columns: list[Sequence[Any]]) -> tuple[list[Sequence[Any]], dict[int, str]]:
        """Returns the columns without the rows that cannot be converted, and why, by row."""
        faults: dict[int, str] = {}
        for at, convert in self.converters:
            converted = []
            keeps_empty = convert is str
            all_text = convert is int and set(map(type, columns[at])) == {str}
            rule = whole_number if convert is int and not all_text else convert
            for row, value in enumerate(columns[at]):
                try:
                    empty = value is None or (value == "" and not keeps_empty)
                    converted.append(None if empty else rule(value))
                except Exception as error:
                    converted.append(None)
                    faults[row] = f"has {value!r:.80} as {self.names[at]!r}: {error}"
            columns[at] = converted
        if faults:
            columns = [[v for row, v in enumerate(each) if row not in faults] for each in columns]
        return columns, faults
