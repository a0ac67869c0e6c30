"""Room on the stack for deeply nested statements, for as long as one is worked on."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Lock

# sqlglot takes some twenty calls for each bracket, and a plan is walked recursively.
_LIMIT = 6000
_lock = Lock()
_found: list[int] = []
"""The limit as each present user found it. It is the process's, so the last restores it."""


@contextmanager
def deep_recursion() -> Iterator[None]:
    with _lock:
        _found.append(sys.getrecursionlimit())
        sys.setrecursionlimit(max(_found[-1], _LIMIT))
    try:
        yield
    finally:
        with _lock:
            sys.setrecursionlimit(_found.pop())
