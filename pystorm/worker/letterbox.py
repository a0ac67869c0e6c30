"""A task's side of dead letters: writing them in batches, and seeing replays through."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from pystorm.engine.blocks import encode_values
from pystorm.engine.frames import Cause
from pystorm.engine.values import unpack
from pystorm.state.dead_letters import DeadLetter, DeadLetters, FileName, Owner
from pystorm.worker.errors import shorten

_GATHER_SECS = 0.1


def make_letter(
    row: Sequence[Any],
    source: str,
    stream: str | None,
    cause: Cause,
    attempts: int,
    direct_to: tuple[str, int] | None = None,
) -> DeadLetter:
    """`row` holds captured values."""
    encoded = encode_values(row)
    shown = shorten(repr(tuple(unpack(encoded))))
    return DeadLetter(
        time=time.time(),
        component=cause.component,
        error=cause.error,
        traceback=cause.traceback,
        attempts=attempts,
        source=source,
        stream=stream,
        shown=shown,
        values=encoded,
        failed_on="" if cause.values == shown else cause.values,
        direct_to=direct_to,
    )


class Replay:
    """A file of letters that is being replayed. It stays until each has an outcome."""

    def __init__(self, store: DeadLetters, name: FileName, letters: int) -> None:
        self._store = store
        self._name = name
        self._left = letters

    def one_done(self) -> None:
        self._left -= 1
        if not self._left:
            self._store.replayed(self._name)


class LetterBox:
    """Any thread may add. Whatever waits for a letter to be durable runs after it is."""

    def __init__(self, store: DeadLetters) -> None:
        self._store = store
        self._waiting: deque[tuple[Owner, DeadLetter, Callable[[], Any] | None]] = deque()
        self._written_at = float("-inf")

    def __bool__(self) -> bool:
        return bool(self._waiting)

    @property
    def due_at(self) -> float:
        return self._written_at + _GATHER_SECS if self._waiting else float("inf")

    def add(self, owner: Owner, letter: DeadLetter, then: Callable[[], Any] | None = None) -> None:
        self._waiting.append((owner, letter, then))

    def write(self) -> int:
        taken = [self._waiting.popleft() for _ in range(len(self._waiting))]
        for owner in {owner for owner, _, _ in taken}:
            self._store.write(owner, [letter for each, letter, _ in taken if each == owner])
        self._written_at = time.monotonic()
        for _, _, then in taken:
            if then:
                then()
        return len(taken)
