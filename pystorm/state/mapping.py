"""The mapping that a bolt knows as `state`.

Writes go to a small dict in front of the table, so they cost one assignment, and that dict is the
list of what has changed. A value that could be changed in place goes there when it is read. While
the task runs carefully it goes there as a copy, and emptying the dict undoes a call.
"""

from collections.abc import Callable, Container, Iterator, Mapping, MutableMapping, Sequence
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from itertools import chain, filterfalse, islice, repeat
from sys import getrefcount
from typing import Any, Protocol, Self
from uuid import UUID

from pystorm.engine.values import pack, unpack
from pystorm.state.table import GONE, Table

_FROZEN = frozenset(
    [int, float, bool, type(None), str, bytes, datetime, date, time, timedelta, Decimal, UUID]
)
_UNCHANGED = object()


class Traces(Protocol):
    traced: bool
    """The present call has done something that outlasts it."""


class State(MutableMapping[Any, Any]):
    __slots__ = (
        "_deleted",
        "_fleeting",
        "_now",
        "_recent",
        "_to_pop",
        "_traces",
        "_vetted",
        "careful",
        "table",
        "vet",
    )

    def __init__(self, table: Table, traces: Traces, now: Callable[[], float]) -> None:
        self.table = table
        self._traces = traces
        self._now = now
        self._recent: dict[Any, Any] = {}
        self._deleted: list[Any] = []
        self._fleeting: list[Any] = []
        """Deleted before the table heard of them. They stay in `_recent` until it is vetted."""
        self._to_pop: Iterator[Any] = iter(())
        self._vetted = 0
        self.careful = False
        self.vet: Callable[[list[Any]], None] | None = None
        """Is shown keys that may be new, while the tuples that brought them are at hand."""

    def get(self, key: Any, default: Any = None) -> Any:
        value = self._recent.get(key, GONE)
        if type(value) in _FROZEN:
            return value
        return default if (value := self._read(key)) is GONE else value

    def __getitem__(self, key: Any) -> Any:
        value = self._recent.get(key, GONE)
        if type(value) not in _FROZEN and (value := self._read(key)) is GONE:
            raise KeyError(key)
        return value

    def __setitem__(self, key: Any, value: Any) -> None:
        self._recent[key] = value
        self._traces.traced = True

    def __delitem__(self, key: Any) -> None:
        if not self.discard(key):
            raise KeyError(key)

    def __contains__(self, key: object) -> bool:
        value = self._recent.get(key, _UNCHANGED)
        return (self.table.get(key) if value is _UNCHANGED else value) is not GONE

    def get_each(self, keys: Sequence[Any], default: Any) -> list[Any]:
        """As `get` for each key, but with no call for most."""
        absent, get = _UNCHANGED if self.table.spilled else default, self.get
        values = map(self._recent.get, keys, map(self.table.hot.get, keys, repeat(absent)))
        return [
            value if value is default or type(value) in _FROZEN else get(key, default)
            for key, value in zip(keys, values, strict=True)
        ]

    def discard(self, key: Any) -> bool:
        """Returns whether it was there."""
        recent = self._recent
        is_saved = self.table.get(key) is not GONE
        if recent.get(key, None if is_saved else GONE) is GONE:
            return False
        self._traces.traced = True
        recent[key] = GONE
        (self._deleted if is_saved else self._fleeting).append(key)
        return True

    def setdefault(self, key: Any, default: Any = None) -> Any:
        if (value := self.get(key, GONE)) is GONE:
            value = self[key] = default
        return value

    def update(self, other: Any = (), /, **more: Any) -> None:
        self._traces.traced = True
        self._recent.update(other, **more)

    def popitem(self) -> tuple[Any, Any]:
        # Listing the keys for each item would take quadratic time.
        if (key := next(filter(self.__contains__, self._to_pop), GONE)) is GONE:
            self._to_pop = chain.from_iterable(self.table.keys(self._recent))
            if (key := next(self._to_pop, GONE)) is GONE:
                raise KeyError("popitem(): the state is empty")
        return key, self.pop(key)

    def clear(self) -> None:
        for key in self:
            del self[key]

    def __len__(self) -> int:
        if not self.careful:
            self.fold()
        return self.table.count(self._recent)

    def __iter__(self) -> Iterator[Any]:
        recent, table = self._recent, self.table
        before, kept = set(recent), len(recent)
        for page in table.keys(recent):
            yield from page
            if table.spilled and not self.careful and table.is_full(len(recent) - 2 * kept):
                kept = self._settle_unused(before)

    def copy(self) -> dict[Any, Any]:
        return dict(self.items())

    def __reduce__(self) -> tuple[Any, ...]:
        """So `copy` and `pickle` make a dict too."""
        return dict, (self.copy(),)

    def __or__(self, other: Mapping[Any, Any]) -> dict[Any, Any]:
        return {**self.copy(), **other}

    def __ror__(self, other: Mapping[Any, Any]) -> dict[Any, Any]:
        return {**other, **self.copy()}

    def __ior__(self, other: Mapping[Any, Any]) -> Self:
        self.update(other)
        return self

    def __repr__(self) -> str:
        return f"<state of {len(self):,} entries>"

    def peek(self) -> dict[Any, Any]:
        """The entries, without counting as a change to any."""
        recent, table = self._recent, self.table
        keys = (key for page in table.keys(recent) for key in page)
        return {key: recent[key] if key in recent else table.get(key) for key in keys}

    def after_calls(self) -> None:
        self.vet_new()
        if self.is_full():
            self.settle()

    def is_full(self) -> bool:
        return self.table.is_full(len(self._recent))

    def fold(self) -> None:
        if self._recent:
            self.vet_new()
            self.table.change(self._recent, self._deleted, self._now())
            self.undo()

    def undo(self) -> None:
        self._recent.clear()
        self._deleted.clear()
        self._fleeting.clear()
        self._vetted = 0

    def settle(self) -> None:
        self.fold()
        self.table.settle()

    def _settle_unused(self, before: Container[Any]) -> int:
        """Keeps a loop over more than memory holds from filling it. Returns how many entries stay,
        as the caller may yet change them: those from `before` the loop, and those that it refers
        to, as `sorted(state.items())` does."""
        recent = {key: value for key, value in self._recent.items() if not _is_frozen(value)}
        self.settle()
        self.table.hot.clear()
        alone = _references({None: []}, None)
        for key in recent:
            if recent[key] is not GONE and (key in before or _references(recent, key) > alone):
                self._recent[key] = recent[key]
        return len(self._recent)

    def vet_new(self) -> None:
        recent = self._recent
        if self.vet and len(recent) > self._vetted:
            added = islice(reversed(recent), len(recent) - self._vetted)
            keys = list(filterfalse(self.table.hot.__contains__, added))
            if self._deleted or self._fleeting:
                keys = [key for key in keys if recent[key] is not GONE]
            if keys:
                self.vet(keys)
        for key in self._fleeting:
            if recent.get(key) is GONE:
                del recent[key]
        self._fleeting.clear()
        self._vetted = len(recent)

    def _read(self, key: Any) -> Any:
        recent = self._recent
        known = (value := recent.get(key, _UNCHANGED)) is not _UNCHANGED
        if not known:
            value = self.table.get(key)
        if value is GONE or (type(value) is not list and _is_frozen(value)):
            return value
        self._traces.traced = True
        if not known:
            value = recent[key] = unpack(pack(value)) if self.careful else value
        return value


def _is_frozen(value: Any) -> bool:
    return type(value) in _FROZEN or (isinstance(value, tuple) and all(map(_is_frozen, value)))


def _references(values: dict[Any, Any], key: Any) -> int:
    return getrefcount(values[key])
