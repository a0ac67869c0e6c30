"""Where items come from, so that one can be made afresh after a step has changed it and raised.

Copying items before each step would slow every batch. This costs nothing until one fails.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from datetime import date
from itertools import chain, compress
from numbers import Number
from types import NoneType
from typing import Any

Path = tuple[Any, ...]
"""The number of an input and, for each `flat_map`, which of how many results it is."""

_FIXED = str, bytes, Number, date, NoneType


def can_change(item: Any) -> bool:
    parts = item if isinstance(item, tuple) else [item]
    return not all(isinstance(part, _FIXED) for part in parts)


class Descent:
    def __init__(self, inputs: int) -> None:
        self._paths: Iterable[Path] = zip(range(inputs))

    def keep(self, mask: Sequence[Any]) -> None:
        self._paths = compress(self._paths, mask)

    def spread(self, counts: Sequence[int]) -> None:
        self._paths = chain.from_iterable(map(_children, self._paths, counts))

    def path(self, index: int) -> Path:
        if not isinstance(self._paths, list):
            self._paths = list(self._paths)
        return self._paths[index]


def make_again(
    paths: Iterable[Path],
    input_of: Callable[[int], Any],
    steps: Iterable[tuple[str, Callable[[Any], Any]]],
) -> dict[Path, Any]:
    """Leaves out an item if a step now raises on the way to it, or makes more or fewer."""
    wanted = {path[:end] for path in paths for end in range(1, len(path) + 1)}
    items = {path: input_of(path[0]) for path in sorted(wanted) if len(path) == 1}
    for kind, function in steps:
        before, items = items, {}
        for path, item in before.items():
            with suppress(Exception):
                result: Any = None if kind == "print" else function(item)
                if kind == "flat_map":
                    made = list(result)
                    pairs = zip(_children(path, len(made)), made, strict=True)
                    items.update(pair for pair in pairs if pair[0] in wanted)
                else:
                    items[path] = result if kind == "map" else item
    return items


def _children(parent: Path, count: int) -> list[Path]:
    return [(*parent, (place, count)) for place in range(count)]
