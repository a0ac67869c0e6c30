"""Narrows a scan to the offsets at which a condition can hold. The condition still runs."""

import math
import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from pystorm.sql.drill.pieces import OFFSET, PARTITION, TIMESTAMP
from pystorm.sql.expr import Column, Expr

Ranges = dict[int, range]
"""By partition. One with no offsets is left out."""

_TESTS = {
    "=": operator.eq,
    "<>": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_MIRRORED = str.maketrans("<>", "><")
# Past this, a comparison as DOUBLE would round the column.
_EXACT = 1 << 53


@dataclass(frozen=True)
class Pushdown:
    snapshot: Ranges
    first_at: Callable[[int], Mapping[int, int]]
    metadata: Mapping[Column, str]
    evaluate: Callable[[Expr], Any]
    """The value of a constant expression. None if it has none."""

    def of_all(self, conditions: Iterable[Expr]) -> Ranges:
        found = self.snapshot
        for ranges in map(self._of, conditions):
            found = {
                index: range(max(each.start, other.start), min(each.stop, other.stop))
                for index, each in found.items()
                if (other := ranges.get(index))
            }
        return {index: each for index, each in found.items() if each}

    def _of(self, condition: Expr) -> Ranges:
        match condition.op, condition.args:
            case "and", parts:
                return self.of_all(parts)
            case "or", parts:
                return covering(map(self._of, parts))
            case "in", (left, *items):
                return covering(self._compared(left, "=", item) for item in items)
            case op, (left, right) if op in _TESTS:
                if left.columns:
                    return self._compared(left, op, right)
                return self._compared(right, op if op == "<>" else op.translate(_MIRRORED), left)
        return self.snapshot

    def _compared(self, column: Expr, op: str, constant: Expr) -> Ranges:
        while column.op == "cast" and _holds_any_bigint(column):
            column = column.args[0]
        name = self.metadata.get(column.value) if column.op == "column" else None
        if name not in (PARTITION, OFFSET, TIMESTAMP) or not _is_constant(constant):
            return self.snapshot
        value = self.evaluate(constant)
        if value is None or not -_EXACT < value < _EXACT:
            return self.snapshot
        if name == PARTITION:
            return {at: each for at, each in self.snapshot.items() if _TESTS[op](at, value)}
        least = math.floor(value) + 1 if op == ">" else math.ceil(value)
        if name == TIMESTAMP:
            # To Kafka, a negative time means something else.
            if op not in ("=", ">", ">=") or least <= 0:
                return self.snapshot
            starts = self.first_at(least)
            return {at: range(starts[at], each.stop) for at, each in self.snapshot.items()}
        start = least if op in ("=", ">", ">=") else 0
        stop = {"<": least, "<=": math.floor(value) + 1, "=": math.floor(value) + 1}.get(
            op, 1 << 62
        )
        return dict.fromkeys(self.snapshot, range(start, stop))


def covering(alternatives: Iterable[Ranges]) -> Ranges:
    found: Ranges = {}
    for ranges in alternatives:
        for index, each in ranges.items():
            if each:
                other = found.get(index, each)
                found[index] = range(min(each.start, other.start), max(each.stop, other.stop))
    return dict(sorted(found.items()))


def _is_constant(value: Expr) -> bool:
    return value.type.is_numeric and not (
        value.columns or value.volatile or "subquery" in value.ops
    )


def _holds_any_bigint(cast: Expr) -> bool:
    return cast.type.kind in ("BIGINT", "DOUBLE") or (
        cast.type.is_numeric and cast.type.digits > 18
    )
