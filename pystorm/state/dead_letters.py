"""Tuples that could not be processed, kept with their errors until someone deals with them.

A topology has two folders. Tasks write files to `kept`. Replaying moves a file to `replay`, where
the task that it is addressed to finds it, now or in a later run, and deletes it only once every
letter in it has been processed or kept again.
"""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec import Struct
from xxhash import xxh3_64_hexdigest

from pystorm.storage.folder import Folder
from pystorm.topology.errors import PystormError
from pystorm.topology.validation import check_name

FORMAT = 1


class DeadLetter(Struct, frozen=True):
    time: float
    component: str
    """Where it failed."""
    error: str
    traceback: str
    attempts: int
    source: str
    """Who emitted it."""
    stream: str | None
    """None for a record that never was a tuple, and so cannot be replayed."""
    shown: str
    """The values as text, for readers that lack the topology's classes."""
    values: bytes
    failed_on: str = ""
    """For a spout's tuple: the descendant that failed, as text."""
    direct_to: tuple[str, int] | None = None
    """For a spout's tuple on a direct stream: the bolt, and which of its tasks."""


class _Version(Struct):
    format: int


class _File(_Version):
    letters: list[DeadLetter]


class Owner(NamedTuple):
    """The task that would replay a letter."""

    component: str
    task_index: int
    task_count: int


class FileName(NamedTuple):
    """Says enough to count letters and to deliver them without opening any file."""

    stamp: str
    letters: int
    component_hash: str
    task_index: int
    task_count: int

    @classmethod
    def parse(cls, name: str) -> "FileName | None":
        try:
            stamp, letters, component, index, count, _ = name.split(".")
            return cls(stamp, int(letters), component, int(index), int(count))
        except ValueError:
            return None

    def is_for(self, component: str) -> bool:
        return self.component_hash == _hash(component)

    def __str__(self) -> str:
        return ".".join(map(str, (*self, "letters")))


class DeadLetters:
    def __init__(self, state_folder: Path, topology: str) -> None:
        check_name(topology)
        self.path = state_folder / topology / "dead-letters"
        self._kept = Folder(self.path / "kept")
        self._replay = Folder(self.path / "replay")

    def create(self) -> None:
        try:
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise self._unwritable(error) from None

    def write(self, owner: Owner, letters: Sequence[DeadLetter], replay: bool = False) -> None:
        for replayable in (True, False):
            if some := [letter for letter in letters if (letter.stream is not None) == replayable]:
                stamp = f"{time.time_ns():020}-{os.urandom(4).hex()}"
                name = FileName(stamp, len(some), _hash(owner.component), *owner[1:])
                folder = self._replay if replay else self._kept
                try:
                    folder.write(str(name), msgspec.msgpack.encode(_File(FORMAT, some)))
                except OSError as error:
                    raise self._unwritable(error) from None

    def count(self) -> int:
        return sum(name.letters for name in _names(self._kept) + _names(self._replay))

    def read_all(self) -> Iterator[tuple[DeadLetter, bool]]:
        """Each letter, and whether it is waiting to be replayed."""
        for folder in (self._kept, self._replay):
            for name in _names(folder):
                for letter in _read(folder, name):
                    yield letter, folder is self._replay

    def request_replay(self) -> int:
        moved = 0
        for name in _names(self._kept):
            if any(letter.stream is not None for letter in _read(self._kept, name)):
                with suppress(FileNotFoundError):
                    self._kept.move_to(self._replay, str(name))
                    moved += name.letters
        return moved

    def purge(self) -> int:
        purged = 0
        for folder in (self._kept, self._replay):
            for name in _names(folder):
                folder.delete(str(name))
                purged += name.letters
        return purged

    def awaiting_replay(self) -> list[FileName]:
        return _names(self._replay)

    def read_replay(self, name: FileName) -> list[DeadLetter]:
        return _read(self._replay, name)

    def replayed(self, name: FileName) -> None:
        self._replay.delete(str(name))

    def return_unread(self, name: FileName) -> None:
        self._replay.move_to(self._kept, str(name))

    def _unwritable(self, error: OSError) -> PystormError:
        return PystormError(
            f"Dead letters cannot be written to {self.path}: {error.strerror}. "
            "Fix that, or point storm.state.url at another folder."
        )


def _hash(component: str) -> str:
    return xxh3_64_hexdigest(component.encode())


def _names(folder: Folder) -> list[FileName]:
    return list(filter(None, map(FileName.parse, folder.names())))


def _read(folder: Folder, name: FileName) -> list[DeadLetter]:
    path = folder.path / str(name)
    try:
        data = folder.read(str(name))
        if (version := msgspec.msgpack.decode(data, type=_Version).format) != FORMAT:
            raise PystormError(f"{path} has format {version}, which needs a later pystorm.")
        return msgspec.msgpack.decode(data, type=_File).letters
    except FileNotFoundError:
        return []
    except msgspec.DecodeError as error:
        raise PystormError(f"{path} is damaged ({error}). Move it away to go on.") from None
