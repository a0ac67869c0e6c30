"""Converts columns between text and their types, and counts what is lost on the way.

Arrow converts the values that are spelled plainly. The rest go through the dialect's own casts.
"""

import base64
import binascii
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from pystorm.sql import spelling
from pystorm.sql.casts import cast
from pystorm.sql.database import Database
from pystorm.sql.dialects import Dialect
from pystorm.sql.expr import raw
from pystorm.sql.hive.spans import Spans
from pystorm.sql.session import Job
from pystorm.sql.types import BINARY, BOOLEAN, NULL, VARCHAR, SqlType

_EXAMPLE_CHARACTERS = 80
_PLAIN_LENGTHS = {"DATE": len("2021-07-01"), "TIMESTAMP": len("2021-07-01 05:02:53")}
_WHOLE, _FRACTIONAL = r"^[-+]?\d+$", r"^[-+]?(\d+\.?\d*|\.\d+)$"


class Tally:
    """What a statement warns of. One thread at a time."""

    def __init__(self) -> None:
        self._counts = Counter[str]()
        self._examples: dict[str, object] = {}

    def add(self, what: str, count: int, example: object = None) -> None:
        if count:
            self._counts[what] += count
            self._examples.setdefault(what, example)

    def add_where(self, what: str, mask: Any, values: Any) -> None:
        if count := mask.true_count:
            self.add(what, count, values[pc.index(mask, True).as_py()].as_py())

    def merge(self, other: "Tally") -> None:
        for what, count in other._counts.items():
            self.add(what, count, other._examples[what])

    def report(self, doing: str, warn: Callable[[str], None]) -> None:
        for what, count in self._counts.items():
            example = self._examples[what]
            shown = "" if example is None else f", such as {show(example)}"
            warn(f"{doing}: {what}: {count:,}{shown}.")


def show(value: object) -> str:
    text = str(value)
    return repr(text[:_EXAMPLE_CHARACTERS] + "..." * (len(text) > _EXAMPLE_CHARACTERS))


class Helper:
    """A DuckDB for the work on single columns, in which each query runs on its caller's thread."""

    def __init__(self) -> None:
        self._local = threading.local()

    @cached_property
    def _database(self) -> Database:
        return Database()

    def query(self, sql: str, values: Any) -> list[Any]:
        """The query reads the values as the column `x` of `given`."""
        if not hasattr(self._local, "cursor"):
            self._local.cursor = self._database.cursor()
        result = self._local.cursor.again(sql, "given", pa.table({"x": values}))
        return [column.combine_chunks() for column in result.columns]


class Values:
    """One task's converter. `name` is always the column's, for warnings."""

    def __init__(self, dialect: Dialect, helper: Helper, job: Job) -> None:
        self.dialect, self.query, self._job = dialect, helper.query, job
        self.tally = Tally()

    def until_cancelled(self, texts: Iterable[str]) -> Iterator[str]:
        """For work that may take long on each text."""
        for text in texts:
            self._job.check()
            yield text

    def read(self, fields: Spans, of: SqlType, name: str) -> Any:
        """As `parse`, and quicker for the short whole numbers that logs are full of."""
        if of.kind in ("INT", "BIGINT") and (numbers := fields.digits()) is not None:
            return numbers.cast(of.arrow)
        return self.parse(fields.texts(), of, name)

    def parse(self, texts: Any, of: SqlType, name: str, fractions: bool = True) -> Any:
        """Read fields of a file. With `fractions`, an integer may have one, which is dropped."""
        if of == VARCHAR:
            return texts
        if of == BINARY:
            return pa.array([text and _decoded(text) for text in texts.to_pylist()], pa.binary())
        if of == BOOLEAN:
            words = pc.index_in(pc.ascii_lower(texts), pa.array(["false", "true"]))
            self.misfits(pc.and_(words.is_null(), texts.is_valid()), texts, of, name)
            return words.cast(pa.bool_())
        if (plain := _is_plain(texts, of)) is not None:
            with suppress(pa.ArrowInvalid):
                if not plain.false_count:
                    return texts.cast(of.arrow)
                values = pc.if_else(plain, texts, None).cast(of.arrow)
                odd = pc.invert(plain.fill_null(True))
                others = self._parse_odd(texts.filter(odd), of, name, fractions)
                return pc.replace_with_mask(values, odd, others)
        return self._parse_odd(texts, of, name, fractions)

    def _parse_odd(self, texts: Any, of: SqlType, name: str, fractions: bool) -> Any:
        if of.is_numeric:
            # A cast would trim an integer. And a log's `-` should not cost a query.
            form = (_FRACTIONAL if fractions else _WHOLE) if of.is_integer else r"\d|NaN|Infinity"
            possible = pc.match_substring_regex(texts, form)
            self.misfits(pc.invert(possible), texts, of, name)
            texts = pc.if_else(possible, texts, None)
        return self.convert(texts, VARCHAR, of, name)

    def misfits(self, mask: Any, values: Any, of: SqlType, name: str) -> None:
        what = f"values of {name} that do not fit {self.dialect.type_name(of)} became NULL"
        self.tally.add_where(what, mask, values)

    def convert(self, values: Any, source: SqlType, target: SqlType, name: str) -> Any:
        if source == target:
            return values
        if source == NULL or values.null_count == len(values):
            return pa.nulls(len(values), target.arrow)
        if target == VARCHAR and (source.kind == "VARCHAR" or source.is_integer):
            return values.cast(pa.string())
        what, changed = "", "FALSE"
        if target.is_text and target.length and source.is_text:
            what, changed = "were cut short", f"length(rtrim(x)) > {target.length}"
        elif target.is_numeric and not (target.is_float or source.is_integer):
            what = "lost a fraction"
            changed = "abs(TRY_CAST(x AS DOUBLE) - y::DOUBLE) > abs(y::DOUBLE) * 1e-15"
        value = cast(raw("x", source), target, self.dialect).sql
        converted, lossy = self.query(
            f"SELECT y, {changed} FROM (SELECT x, {value} AS y FROM given)", values
        )
        self.misfits(pc.and_(converted.is_null(), values.is_valid()), values, target, name)
        self.tally.add_where(f"values of {name} that {what}", lossy, values)
        return converted.cast(target.arrow)

    def format(self, values: Any, of: SqlType, name: str) -> Any:
        """The opposite of `parse`."""
        if of == BINARY:
            encoded = [each and base64.b64encode(each) for each in values.to_pylist()]
            return pa.array(encoded, pa.string())
        # Unlike Hive's casts, its files spell booleans in lower case and keep a decimal's zeros.
        if of.kind in ("BOOLEAN", "DECIMAL"):
            return spelling.texts(values)
        return self.convert(values, of, VARCHAR, name)


def _is_plain(texts: Any, of: SqlType) -> Any:
    """Where Arrow's cast either fails or agrees with Hive. It would read 0x10 as 16."""
    if length := _PLAIN_LENGTHS.get(of.kind):
        return pc.equal(pc.binary_length(texts), length)
    if not of.is_numeric:
        return None
    if not (digits := pc.ascii_is_decimal(texts)).false_count:
        return digits
    unsigned = pc.ascii_ltrim(texts, "-")
    return pc.ascii_is_decimal(
        unsigned if of.is_integer else pc.replace_substring(unsigned, ".", "")
    )


def _decoded(text: str) -> bytes:
    try:
        return base64.b64decode(text, validate=True)
    except (binascii.Error, ValueError):
        return text.encode()
