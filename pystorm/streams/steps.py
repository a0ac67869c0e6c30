"""The stateless steps. Each calls the user's function on a whole list, in a loop that runs in C."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import chain, compress, repeat
from typing import Any, NamedTuple

from pystorm.streams.copies import Copies, can_change, copies_of
from pystorm.streams.writes import may_write

_HOPELESS_AFTER = 16


@dataclass
class Step:
    kind: str
    function: Callable[[Any], Any]
    label: str
    where: str
    """The user's line that added it."""

    def blame(self, error: Exception) -> Exception:
        if self._note not in getattr(error, "__notes__", ()):
            error.add_note(self._note)
        return error

    def reason(self, error: Exception) -> str:
        """For a dead letter that is made without the engine's retries."""
        return f"{error!r} {self._note}"

    @cached_property
    def may_write(self) -> bool:
        return may_write(self.function)

    @property
    def _note(self) -> str:
        return f"In step {self.label!r}, at {self.where}."

    def apply(self, flow: "Flow") -> None:
        flow.begin(self.may_write)
        results = flow.each(self, self.function)
        if self.kind == "map":
            flow.items = results
        elif self.kind == "filter":
            if not set(map(type, results)) <= {bool}:
                results = flow.each(self, bool, results)
            flow.keep(results)
        elif self.kind == "flat_map":
            if not set(map(type, results)) <= {list, tuple}:
                results = flow.each(self, list, results)
            if flow.times is not None:
                flow.times = list(chain.from_iterable(map(repeat, flow.times, map(len, results))))
            flow.items = reduce(operator.iadd, results, [])


class Setback(NamedTuple):
    step: Step
    item: Any
    time: float | None
    error: Exception


class Flow:
    """Items on their way through steps, and those that a step has raised on.

    `can_wait` says whether an item may be set aside for an error. Otherwise that is raised, as it
    is when a step gets nowhere, so that the engine sees an outage or a mistake for what it is.
    Given `copies` of the items, one is set aside as it was before the step that raised.
    """

    def __init__(
        self,
        items: list[Any],
        times: list[float] | None,
        can_wait: Callable[[Exception], bool],
        copies: Copies | None = None,
    ) -> None:
        self.items = items
        self.times = times
        self.keys: list[Any] | None = None
        self._can_wait = can_wait
        self.setbacks: list[Setback] = []
        self._keeps_copies = copies is not None
        self._given_copies = copies
        self._copies: Copies | None = None
        self._places: Sequence[int] = ()
        """Of the items, among the copies."""

    def begin(self, may_write: bool) -> None:
        """Before each step."""
        self._copies, self._given_copies = self._given_copies, None
        if self._keeps_copies and not self._copies and may_write:
            self._copies = copies_of(self.items)
        self._places = range(len(self.items))

    def each(
        self, step: Step, function: Callable[[Any], Any], inputs: Sequence[Any] | None = None
    ) -> list[Any]:
        """The results for the items, or for `inputs` in their place. Those that fail drop out."""
        inputs = self.items if inputs is None else inputs
        results: list[Any] = []
        failed: dict[int, Exception] = {}
        remaining = iter(inputs)
        while len(results) + len(failed) < len(inputs):
            try:
                results += map(function, remaining)
                if len(results) + len(failed) < len(inputs):
                    raise RuntimeError("The function raised StopIteration.")
            except Exception as error:
                if not self._can_wait(error) or (not results and len(failed) >= _HOPELESS_AFTER):
                    raise step.blame(error) from error.__cause__
                failed[len(results) + len(failed)] = error
        if failed:
            self.drop(step, failed)
        return results

    def drop(self, step: Step, failed: dict[int, Exception]) -> None:
        """Empties `failed`. Its errors refer to the caller's frame, and with such a cycle the whole
        batch would wait for the garbage collector."""
        if len(failed) == len(self.items):
            raise step.blame(failed[0])
        for index, error in sorted(failed.items()):
            time = None if self.times is None else self.times[index]
            item = self.items[index]
            if self._copies and can_change(item):
                item = self._copies(self._places[index])
            self.setbacks.append(Setback(step, item, time, step.blame(error)))
        self.keep(mask := [index not in failed for index in range(len(self.items))])
        self._places = list(compress(self._places, mask))
        failed.clear()

    def keep(self, mask: Sequence[Any]) -> None:
        self.items = list(compress(self.items, mask))
        self.times = self.times and list(compress(self.times, mask))
        self.keys = self.keys and list(compress(self.keys, mask))
