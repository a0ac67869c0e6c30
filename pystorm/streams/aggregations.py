"""Ways to fold items into one value. Each takes `of`, a function that picks what to fold."""

import builtins
import operator
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Sequence
from copy import deepcopy
from itertools import compress
from typing import Any

from pystorm.topology.errors import InvalidTopology

__all__ = ["Aggregation", "chained", "count", "fold", "max", "min", "reduce", "sum", "top"]

Function = Callable[[Any], Any]
Binary = Callable[[Any, Any], Any]
Failed = Callable[[int, Exception], None]

NOTHING: Any = object()
"""The accumulator of no items."""


class Aggregation:
    """`start` makes an accumulator of a first value, and `add` takes in another. With `merge`,
    which joins two accumulators, items are folded before they are sent to their key's task."""

    reads_values = True
    """In `add_all`."""

    def __init__(
        self,
        kind: str,
        start: Function,
        add: Binary,
        merge: Binary | None = None,
        of: Function | None = None,
        empty: Callable[[], Any] | None = None,
        result: Function | None = None,
    ) -> None:
        for function in (add, merge or add, of or add):
            if not callable(function):
                raise InvalidTopology(f"{kind} takes a function, not {function!r}.")
        self.kind, self.start, self.add, self.merge = kind, start, add, merge
        self.of, self.empty, self._result = of, empty, result

    def result(self, accumulator: Any) -> Any:
        return self._result(accumulator) if self._result else accumulator

    def over(self, values: Sequence[Any]) -> Any:
        """The accumulator of these, which have been through `of`."""
        if not values:
            return self.empty() if self.empty else NOTHING
        accumulator = self.start(values[0])
        for value in values[1:]:
            accumulator = self.add(accumulator, value)
        return accumulator

    def new_table(self) -> dict[Any, Any]:
        return {}

    def add_all(self, table: Any, keys: list[Any], values: list[Any], failed: Failed) -> None:
        start, add, get = self.start, self.add, table.get
        for index, (key, value) in enumerate(zip(keys, values, strict=True)):
            try:
                accumulator = get(key, NOTHING)
                table[key] = start(value) if accumulator is NOTHING else add(accumulator, value)
            except Exception as error:
                failed(index, error)


class _Count(Aggregation):
    reads_values = False

    def __init__(self) -> None:
        super().__init__("count", lambda _: 1, lambda n, _: n + 1, operator.add, _token, int)

    def new_table(self) -> dict[Any, Any]:
        return Counter()

    def add_all(self, table: Any, keys: list[Any], values: list[Any], failed: Failed) -> None:
        remaining = iter(keys)
        while True:
            try:
                table.update(remaining)
                return
            except Exception as error:
                failed(len(keys) - operator.length_hint(remaining) - 1, error)


class _InPlace(Aggregation):
    """Its `add` may change an accumulator and then raise. So a batch is folded by itself, again
    without any items that fail, and only then merged in."""

    def add_all(self, table: Any, keys: list[Any], values: list[Any], failed: Failed) -> None:
        if self.merge is None:
            super().add_all(table, keys, values, failed)
            return
        rows = list(range(len(keys)))
        while True:
            fresh: dict[Any, Any] = {}
            bad: dict[int, Exception] = {}
            super().add_all(fresh, keys, values, bad.__setitem__)
            if not bad:
                break
            for index, error in bad.items():
                failed(rows[index], error)
            good = [index not in bad for index in range(len(rows))]
            rows, keys, values = (list(compress(each, good)) for each in (rows, keys, values))
        for key, accumulator in fresh.items():
            try:
                table[key] = self.merge(table[key], accumulator) if key in table else accumulator
            except Exception as error:
                for row in compress(rows, (each == key for each in keys)):
                    failed(row, error)


def count() -> Aggregation:
    return _Count()


def sum(of: Function | None = None) -> Aggregation:
    # A first value that is no number must fail by itself, and not make all the later ones fail.
    return Aggregation("sum", operator.pos, operator.add, operator.add, of, empty=int)


def min(of: Function | None = None) -> Aggregation:
    return Aggregation("min", _comparable, builtins.min, builtins.min, of)


def max(of: Function | None = None) -> Aggregation:
    return Aggregation("max", _comparable, builtins.max, builtins.max, of)


def reduce(function: Binary, of: Function | None = None) -> Aggregation:
    """The first item, and then `function(so_far, item)` for each later one, in order."""
    return Aggregation("reduce", deepcopy, function, None, of)


def fold(initial: Any, add: Binary, merge: Binary | None = None) -> Aggregation:
    """`initial` is a value, or a function that makes one. With `merge` it must change no result."""
    empty = initial if callable(initial) else lambda: deepcopy(initial)
    added, merged = _allowing_none(add), merge and _allowing_none(merge)
    return _InPlace("aggregate", lambda item: added(empty(), item), added, merged, empty=empty)


def top(n: int, by: Function | None = None) -> Aggregation:
    """A list of the `n` largest items, the largest first. Equals are in the order of their repr."""
    if type(n) is not int or n < 1:
        raise InvalidTopology(f"top takes a whole number from 1 up, not {n!r}.")

    def best(ranked: list[Any]) -> list[Any]:
        by_rank = sorted(ranked, key=operator.itemgetter(0), reverse=True)
        lowest = by_rank[:n][-1][0]
        contenders = [each for each in by_rank if not each[0] < lowest]
        contenders.sort(key=lambda each: repr(each[1]))
        return sorted(contenders, key=operator.itemgetter(0), reverse=True)[:n]

    def add(ranked: list[Any], entry: list[Any]) -> list[Any]:
        rank = entry[0]
        if len(ranked) >= n and rank < ranked[-1][0]:
            return ranked

        def is_behind(other: list[Any]) -> bool:
            return bool(
                other[0] < rank or (not rank < other[0] and repr(entry[1]) < repr(other[1]))
            )

        place = bisect_left(ranked, True, key=is_behind)
        return [*ranked[:place], entry, *ranked[place : n - 1]] if place < n else ranked

    def of(item: Any) -> list[Any]:
        return [_comparable(by(item) if by else item), item]

    def items(ranked: list[Any]) -> list[Any]:
        return [item for _, item in ranked]

    return Aggregation("top", lambda entry: [entry], add, lambda a, b: best(a + b), of, list, items)


def chained(**parts: Aggregation) -> Aggregation:
    """Several at once, in one pass. The result is a dict with these names."""
    if not parts or not all(isinstance(part, Aggregation) for part in parts.values()):
        raise InvalidTopology("Name each aggregation, as in aggregates(n=aggregations.count()).")
    each: list[Any] = list(parts.values())

    def in_step(method: str) -> Callable[..., list[Any]]:
        functions = [getattr(part, method) for part in each]
        return lambda *lists: list(map(operator.call, functions, *lists))

    results = in_step("result")
    in_place = any(isinstance(part, _InPlace) for part in each)
    return (_InPlace if in_place else Aggregation)(
        "aggregates",
        in_step("start"),
        in_step("add"),
        in_step("merge") if all(part.merge for part in each) else None,
        lambda item: [part.of(item) if part.of else item for part in each],
        (lambda: [part.empty() for part in each]) if all(part.empty for part in each) else None,
        lambda accumulators: dict(zip(parts, results(accumulators), strict=True)),
    )


def _token(item: Any) -> int | None:
    """A count needs no more of an item than whether it is None, which a request leaves out."""
    return None if item is None else 1


def _comparable(value: Any) -> Any:
    if not value <= value:
        raise ValueError(f"{value!r} is neither more nor less than anything")
    return value


def _allowing_none(function: Binary) -> Binary:
    """`list.append` and its like change the accumulator, and return nothing."""
    if not callable(function):
        raise InvalidTopology(f"An aggregate takes a function of two arguments, not {function!r}.")

    def call(accumulator: Any, value: Any) -> Any:
        result = function(accumulator, value)
        changed = result is None and not isinstance(accumulator, int | float | str | bytes)
        return accumulator if changed else result

    return call
