"""Tuples that could not be processed, kept with their errors until someone deals with them.

A topology has two folders. Tasks write files to `kept`. Replaying moves a file to `replay`, where
the task that it is addressed to finds it, now or in a later run, and deletes it only once every
letter in it has been processed or kept again. In checkpointed mode a file waits in a third folder,
`staged`, until its checkpoint has committed.
"""

import os
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple, Protocol

import msgspec
from msgspec import Struct
from xxhash import xxh3_64_hexdigest

from pystorm.storage.store import Store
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
    event_time: float | None = None


class _Version(Struct):
    format: int


class _Content(_Version):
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
            return (
                None if "/" in name else cls(stamp, int(letters), component, int(index), int(count))
            )
        except ValueError:
            return None

    @property
    def generation(self) -> int:
        """Of a staged file."""
        return int(self.stamp.rpartition("-")[2])

    def is_for(self, component: str) -> bool:
        return self.component_hash == _hash(component)

    def __str__(self) -> str:
        return ".".join(map(str, (*self, "letters")))


class File(NamedTuple):
    name: FileName
    queued: bool
    """It is waiting to be replayed."""


class Shelf(Protocol):
    """One host's dead letters of one topology."""

    def files(self) -> list[File]: ...

    def load(self, file: File) -> bytes | None: ...

    def save(self, file: File, data: bytes) -> None: ...

    def remove(self, file: File) -> None: ...


class DeadLetters:
    def __init__(self, state: Store, topology: str) -> None:
        check_name(topology)
        self._all = state.child(topology).child("dead-letters")
        self.url = self._all.url
        self.kept = self._all.child("kept")
        self._replay = self._all.child("replay")
        self.staged = self._all.child("staged")

    def create(self) -> None:
        try:
            self._all.write("format", b"%d\n" % FORMAT)
        except OSError as error:
            raise self._unwritable(error) from None

    def exists(self) -> bool:
        return bool(self._all.names())

    def remove_all(self) -> None:
        self._all.remove_all()

    def publish(self, staged: Iterable[str], replayed: Iterable[str]) -> None:
        """Carry out what a checkpoint has committed. Doing so again changes nothing."""
        for name in staged:
            with suppress(FileNotFoundError):
                self.staged.move_to(self.kept, name)
        for name in replayed:
            self._replay.delete(name)

    def write(self, owner: Owner, letters: Sequence[DeadLetter], replay: bool = False) -> None:
        for name, data in encode_letters(owner, letters):
            self.save(File(name, replay), data)

    def files(self) -> list[File]:
        return [
            File(name, queued) for queued in (False, True) for name in _names(self._folder(queued))
        ]

    def load(self, file: File) -> bytes | None:
        try:
            return self._folder(file.queued).read(str(file.name))
        except FileNotFoundError:
            return None

    def save(self, file: File, data: bytes) -> None:
        try:
            self._folder(file.queued).write(str(file.name), data)
        except OSError as error:
            raise self._unwritable(error) from None

    def remove(self, file: File) -> None:
        self._folder(file.queued).delete(str(file.name))

    def count(self) -> int:
        return sum(file.name.letters for file in self.files())

    def awaiting_replay(self) -> list[FileName]:
        return _names(self._replay)

    def read_replay(self, name: FileName) -> list[DeadLetter]:
        return read_letters(self, File(name, queued=True))

    def replayed(self, name: FileName) -> None:
        # A file that stays is replayed once more, by the next run.
        with suppress(OSError):
            self._replay.delete(str(name))

    def return_unread(self, name: FileName) -> None:
        self._replay.move_to(self.kept, str(name))

    def _folder(self, queued: bool) -> Store:
        return self._replay if queued else self.kept

    def _unwritable(self, error: OSError) -> PystormError:
        return PystormError(
            f"Dead letters cannot be written to {self.url}: {error.strerror or error}. "
            "Fix that, or point storm.state.url at another folder."
        )


def encode_letters(
    owner: Owner, letters: Sequence[DeadLetter], generation: int | None = None
) -> Iterator[tuple[FileName, bytes]]:
    for replayable in (True, False):
        if some := [letter for letter in letters if (letter.stream is not None) == replayable]:
            stamp = f"{time.time_ns():020}-{os.urandom(4).hex()}"
            stamp += "" if generation is None else f"-{generation}"
            name = FileName(stamp, len(some), _hash(owner.component), *owner[1:])
            yield name, msgspec.msgpack.encode(_Content(FORMAT, some))


def _hash(component: str) -> str:
    return xxh3_64_hexdigest(component.encode())


def _names(folder: Store) -> list[FileName]:
    return list(filter(None, map(FileName.parse, folder.names())))


def read_letters(shelf: Shelf, file: File) -> list[DeadLetter]:
    data = shelf.load(file)
    if data is None:
        return []
    try:
        if (version := msgspec.msgpack.decode(data, type=_Version).format) != FORMAT:
            raise PystormError(
                f"The file {file.name} has format {version}, which needs a later pystorm."
            )
        return msgspec.msgpack.decode(data, type=_Content).letters
    except msgspec.DecodeError as error:
        raise PystormError(
            f"The file {file.name} is damaged ({error}). Move it away to go on."
        ) from None
