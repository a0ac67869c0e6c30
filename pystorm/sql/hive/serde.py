"""What every row format does, and the pieces that they share."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pystorm.formats.arrow_lines import has_any
from pystorm.sql.errors import SqlError
from pystorm.sql.hive.spans import Flags, Offsets, Spans, flags
from pystorm.sql.hive.values import Values, show
from pystorm.sql.plan import Field
from pystorm.sql.types import SqlType


class BadLine(Exception):
    """It fails the query. The scan adds where it is."""

    def __init__(self, line: bytes, reason: str) -> None:
        self.line, self.reason = line, reason


class SerDe(ABC):
    """Making one checks the definition. One serves a whole statement, on many threads at once."""

    piece_scale = 1
    """More where each piece has a high fixed cost."""

    def __init__(self, columns: Sequence[Field], properties: Mapping[str, str]) -> None:
        self.columns = columns

    def rows(self, lines: Spans) -> Spans:
        """The lines that count as rows."""
        return lines

    @abstractmethod
    def read(self, rows: Spans, wanted: Sequence[int], values: Values) -> list[Any]:
        """An Arrow array for each wanted column."""

    def lose_line(self, reason: str) -> None:  # noqa: B027
        """One could not be read. It becomes a row of NULLs, unless this raises."""

    def advice(self) -> str | None:
        """A warning about all that it has read."""
        return None

    @abstractmethod
    def write(self, arrays: Sequence[Any], values: Values) -> Any:
        """A line for each row, without its end. The arrays have the columns' types."""


def is_true(properties: Mapping[str, str], key: str) -> bool:
    return properties.get(key, "").lower() == "true"


def joined(*parts: Any, separator: str = "") -> Any:
    return pc.binary_join_element_wise(*parts, separator)


def holding(texts: Any, characters: str) -> Any:
    """A mask of the texts with one of these ASCII characters; None, quickly, if there is none."""
    if not has_any(texts, characters.encode()):
        return None
    return pc.match_substring_regex(texts, one_of(characters))


def one_of(characters: str) -> str:
    return "[" + "".join(rf"\x{ord(character):02x}" for character in characters) + "]"


def refuse(mask: Any, texts: Any, name: str, reason: str) -> None:
    if mask is not None and mask.true_count:
        value = show(texts.filter(mask)[0].as_py())
        raise SqlError(f"The value {value} of {name} would read back differently: {reason}")


def nested(of: SqlType, counts: Offsets, parts: Sequence[Any], present: Flags) -> Any:
    """An array or a map from its rows' sizes, and its elements or its keys and values.

    Of a map's entries, those with no key go, and of those with equal keys all but the first.
    """
    if of.kind == "MAP":
        owners = np.arange(len(counts)).repeat(counts)
        codes = parts[0].dictionary_encode().indices.fill_null(-1).to_numpy()
        _, firsts = np.unique(owners * (len(codes) + 1) + codes, return_index=True)
        kept = np.sort(firsts[flags(parts[0].is_valid())[firsts]])
        counts = np.bincount(owners[kept], minlength=len(counts))
        parts = [part.take(kept) for part in parts]
    offsets = pa.array(np.concatenate([[0], counts.cumsum()]), pa.int32())
    kind = pa.MapArray if of.kind == "MAP" else pa.ListArray
    return kind.from_arrays(offsets, *parts, type=of.arrow, mask=pa.array(~present))


def join_items(collections: Any, items: Any, separator: str) -> Any:
    """Join the texts that stand for the elements or entries of each array or map."""
    texts = pc.binary_join(pa.ListArray.from_arrays(collections.offsets, items), separator)
    return pc.if_else(collections.is_valid(), texts, None)
