"""Writes an Arrow batch as lines, with no Python object per row. Importing this loads Arrow.

Each function gives the very bytes that the format's encoder makes of the same rows. It returns
None for a batch with a type or a value that Arrow would spell in another way.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

_LEAST_WITHOUT_EXPONENT = 1e-4
NOT_FINITE = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}


def text_lines(batch: Any) -> bytes | None:
    def plain(texts: Any) -> Any:
        return None if batch.num_columns > 1 and has_any(texts, b"\\\t\n\r") else texts

    cells = _cells(batch, plain, ("True", "False", "None"))
    return None if cells is None else joined(cells, "\t", "\n")


def csv_lines(batch: Any, end: str = "\r\n") -> bytes | None:
    cells = _cells(batch, csv_quoted, ("true", "false", ""))
    return None if cells is None else joined(blank_rows_quoted(cells), ",", end)


def tsv_lines(batch: Any) -> bytes | None:
    """With backslash escapes, and \\N for NULL."""

    def escaped(texts: Any) -> Any:
        for special, letter in zip("\\\t\n\r", "\\tnr", strict=True):
            if has_any(texts, special.encode()):
                texts = pc.replace_substring(texts, special, f"\\{letter}")
        return texts

    cells = _cells(batch, escaped, ("true", "false", "\\N"))
    return None if cells is None else joined(cells, "\t", "\n")


def _cells(batch: Any, spell_texts: Callable[[Any], Any], words: tuple[str, str, str]) -> Any:
    """`words` stand for True, False and None."""
    if not batch.num_columns or not all(map(_is_simple, batch.schema.types)):
        return None
    cells = []
    for column in batch.columns:
        if pa.types.is_boolean(column.type):
            spelled = pc.if_else(column, *words[:2])
        elif pa.types.is_floating(column.type):
            spelled = float_texts(column.cast(pa.float64()))
        elif pa.types.is_integer(column.type):
            spelled = column.cast(pa.string())
        else:
            spelled = spell_texts(column.cast(pa.string()))
        if spelled is None:
            return None
        cells.append(spelled.fill_null(words[2]) if spelled.null_count else spelled)
    return cells


def csv_quoted(texts: Any) -> Any:
    if not has_any(texts, b',"\r\n'):
        return texts
    inside = concatenated(['"', pc.replace_substring(texts, '"', '""'), '"'])
    return pc.if_else(pc.match_substring_regex(texts, '[,"\r\n]'), inside, texts)


def blank_rows_quoted(cells: list[Any]) -> list[Any]:
    """Of CSV. A reader takes a line of only separators and spaces for no row."""
    if (blank := in_all(map(is_blank, cells))) is None:
        return cells
    return [pc.if_else(blank, concatenated(['"', each, '"']), each) for each in cells]


def is_blank(texts: Any) -> Any:
    return pc.or_(pc.equal(texts, ""), pc.utf8_is_space(texts))


def in_all(masks: Iterable[Any]) -> Any:
    """The rows that are true in all the masks. None if there is none, as the first mostly shows."""
    common = None
    for mask in masks:
        common = mask if common is None else pc.and_(common, mask)
        if not common.true_count:
            return None
    return common


def joined(cells: Sequence[Any], separator: str, end: str) -> bytes:
    """The lines of some columns of text, in which nothing is NULL."""
    parts = [part for column in cells for part in (column, separator)]
    return bytes_of(concatenated([*parts[:-1], end]))


def _is_simple(kind: Any) -> bool:
    others = pa.string(), pa.large_string(), pa.bool_(), pa.float64(), pa.float32(), pa.null()
    return pa.types.is_integer(kind) or kind in others


def float_texts(numbers: Any) -> Any:
    """Arrow's digits are Python's. Its exponents are not, and it leaves ".0" out."""
    tiny = pc.and_(pc.less(pc.abs(numbers), _LEAST_WITHOUT_EXPONENT), pc.not_equal(numbers, 0.0))
    if tiny.true_count or has_any(texts := numbers.cast(pa.string()), b"en"):
        return None
    whole = pc.equal(pc.trunc(numbers), numbers)
    return concatenated([texts, pc.if_else(whole, ".0", "")]) if whole.true_count else texts


def as_double(numbers: Any) -> Any:
    """A 32-bit 0.1 is to stay 0.1."""
    return numbers if numbers.type == pa.float64() else numbers.cast(pa.string()).cast(pa.float64())


def exact_float_texts(numbers: Any) -> Any:
    """Of any floats, with JavaScript's words for those that are not finite."""
    if (plain := float_texts(numbers := as_double(numbers))) is not None:
        return plain
    spelled = (None if each is None else repr(each) for each in numbers.to_pylist())
    return pa.array([text and NOT_FINITE.get(text, text) for text in spelled], pa.string())


def concatenated(parts: Sequence[Any]) -> Any:
    return pc.binary_join_element_wise(*parts, "")


def has_any(texts: Any, specials: bytes) -> bool:
    data = bytes_of(texts)
    return any(special in data for special in specials)


def bytes_of(texts: Any) -> bytes:
    """All the values, end to end."""
    _, offsets, data = texts.buffers()
    ends = memoryview(offsets)[: 4 * (texts.offset + len(texts) + 1)].cast("i")
    return bytes(memoryview(data or b"")[ends[texts.offset] : ends[-1]])
