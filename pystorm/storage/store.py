"""What checkpoints and dead letters need of the place that keeps them."""

import os
import re
import time
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Self

_DRAFT = re.compile(r"\.(\d+)-[0-9a-f]{16}")
_DRAFT_SECS = 3600


class Store(ABC):
    """A folder of files that appear whole or not at all, and are durable once a call returns.

    Making one touches nothing. Any thread may call. Every failure is an `OSError`: a
    `ConnectionError` or `TimeoutError` if the service cannot be reached.
    """

    url: str

    @abstractmethod
    def child(self, name: str) -> Self:
        """A folder inside this one. It comes to exist with its first file."""

    @abstractmethod
    def write(self, name: str, data: bytes) -> None:
        """Replaces a file of that name."""

    @abstractmethod
    def create(self, name: str, data: bytes) -> bool:
        """Write only if the name is free. Of several callers, one alone is told that it did.

        After a `ConnectionError` or `TimeoutError`, call again with the same data to learn the
        outcome. Raises `OSError` on a file system that cannot do this atomically.
        """

    @abstractmethod
    def read(self, name: str) -> bytes:
        """Raises `FileNotFoundError` if there is no such file."""

    @abstractmethod
    def entries(self) -> list[str]:
        """Like `names`, but with drafts and in any order."""

    def names(self) -> list[str]:
        """Of its files and folders, sorted; none if it does not exist. Drafts are left out."""
        return sorted(name for name in self.entries() if not name.startswith("."))

    def remove_old_drafts(self) -> None:
        """Those that writers have left who died in the middle of a call."""
        for name in self.entries():
            if (draft := _DRAFT.fullmatch(name)) and int(draft[1]) < time.time() - _DRAFT_SECS:
                self.delete(name)

    @abstractmethod
    def delete(self, name: str) -> None:
        """A file that is not there is no error."""

    @abstractmethod
    def move_to(self, other: Self, name: str) -> None:
        """Raises `FileNotFoundError` if there is no such file."""

    @abstractmethod
    def remove_all(self) -> None:
        """Delete the folder and all that is in it."""


def draft_name() -> str:
    return f".{int(time.time())}-{os.urandom(8).hex()}"


def local_path(url: str | os.PathLike[str]) -> Path | None:
    """None for a URL of another file system."""
    path = re.sub(r"^file:(//|(?=/))", "", os.fspath(url))  # Hadoop writes file:/path.
    return None if "://" in path else Path(path).expanduser().absolute()
