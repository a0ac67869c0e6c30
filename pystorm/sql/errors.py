"""What SQL reports: errors that point at their cause, and warnings."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from pystorm.topology.errors import PystormError

_warnings: ContextVar[list[str] | None] = ContextVar("warnings", default=None)


class SqlError(PystormError):
    """A statement is refused or has failed. Lines and columns count from 1."""

    def __init__(
        self, message: str, line: int | None = None, column: int | None = None, excerpt: str = ""
    ) -> None:
        super().__init__(message, line, column, excerpt)
        self.message, self.line, self.column, self.excerpt = message, line, column, excerpt

    def __str__(self) -> str:
        if self.line is None:
            return self.message
        return f"At line {self.line}, column {self.column}: {self.message}\n{self.excerpt}".rstrip()


class EvaluationError(SqlError):
    """A query failed on its data."""


class Cancelled(SqlError):
    """A query was interrupted."""


def warn(text: str) -> None:
    found = _warnings.get()
    if found is None:
        print(f"Warning: {text}", file=sys.stderr)
    else:
        found.append(text)


@contextmanager
def collected_warnings() -> Iterator[list[str]]:
    """Keep this context's warnings in a list instead of printing them."""
    found: list[str] = []
    token = _warnings.set(found)
    try:
        yield found
    finally:
        _warnings.reset(token)
