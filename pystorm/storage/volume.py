"""What a writer of output files needs of the place that keeps them."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator

CHUNK_BYTES = 4 << 20
_COPY = "~"


class Growing(ABC):
    """A draft, as its writer holds it."""

    spent = False
    """It takes no more. Either it is full, or it may end in a part of a failed `append`."""

    @abstractmethod
    def append(self, data: bytes) -> None:
        """Durable once it returns."""

    @abstractmethod
    def close(self) -> None: ...


class Volume(ABC):
    """A folder in which a *draft* grows, and then becomes a whole file under another name.

    Unlike a `Store`'s, its files are for other users to read. A name may hold slashes. Every
    failure is an `OSError`: a `ConnectionError` or `TimeoutError` if the service cannot be reached.
    """

    @abstractmethod
    def start(self, draft: str) -> Growing:
        """Raises `FileExistsError` if the name is taken."""

    def in_use(self, draft: str) -> bool | None:
        """Whether its writer still has it open. None if there is no telling."""
        return None

    @abstractmethod
    def seize(self, draft: str) -> int:
        """Its size, which covers each `append` that has returned or, unless it is `in_use`, ever
        will. Raises `FileNotFoundError` if there is no such draft."""

    @abstractmethod
    def read(self, draft: str, size: int) -> Iterator[bytes]:
        """The first bytes of a draft that has been seized."""

    def cut(self, draft: str, size: int) -> bool:
        """Shorten a draft whose writer is surely gone. Returns False if that cannot be done."""
        return False

    @abstractmethod
    def rename(self, draft: str, name: str, size: int) -> None:
        """Publish a closed draft. Raises `FileExistsError` if the name is taken."""

    @abstractmethod
    def put(self, name: str, chunks: Iterable[bytes], draft: str) -> None:
        """Write a file that appears whole. Raises `FileExistsError` if the name is taken.

        A crash may leave a `copy_of(draft)`, which is for `discard`.
        """

    @abstractmethod
    def exists(self, name: str) -> bool:
        """Of a whole file."""

    @abstractmethod
    def names(self, folder: str) -> list[str]:
        """Of the drafts and files in a folder of this one; none if it does not exist."""

    @abstractmethod
    def discard(self, draft: str) -> None:
        """One that is not there is no error."""

    @abstractmethod
    def prune(self, folder: str) -> None:
        """Remove a folder of this one if it is empty."""


def copy_of(draft: str) -> str:
    return f"{draft}{_COPY}{os.urandom(4).hex()}"


def original(name: str) -> str:
    """The draft that a name in a listing belongs to."""
    return name.partition(_COPY)[0]


def taken(name: str) -> FileExistsError:
    return FileExistsError(f"{name} exists already.")
