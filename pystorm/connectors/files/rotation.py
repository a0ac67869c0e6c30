"""Recognises a followed file by its content, and finds it again after a rotation."""

import os
import re
from bisect import bisect
from collections.abc import Iterator
from contextlib import closing, suppress
from functools import lru_cache
from pathlib import Path

import xxhash
from msgspec import Struct

from pystorm.connectors.files.content import GZIP_ERRORS, Content, is_compressed

PRINT_BYTES = 1024
_COARSEST_MTIME_NS = 2_000_000_000
_NUMBERED = re.compile(r"[-._](\d[\d._-]*?)(\.gz)?")
_SHORTEST_DATE = 6

Identity = tuple[int, int]
Found = tuple[Path, os.stat_result]
Print = tuple[int, int]
"""A length and a hash."""


class Position(Struct):
    """How far one file is read. The first three are what Flume's position file has."""

    path: bytes
    inode: int
    offset: int = 0
    device: int = 0
    head: Print = (0, 0)
    """Of the file's first bytes."""
    tail: Print = (0, 0)
    """Of the bytes before `offset`: files often begin alike."""
    mtime_ns: int = 0
    floor_ns: int = 0
    """Rotated files in the folder that are no newer than this have been dealt with."""
    in_long_line: bool = False
    skip: int = 0
    """For the caller: how many records from `offset` on it has taken."""

    @property
    def identity(self) -> Identity:
        return self.device, self.inode

    @property
    def blank(self) -> bool:
        """The file was empty, so only its inode tells it from others."""
        return not self.head[0] and not self.offset

    @property
    def file(self) -> Path:
        return _parsed(self.path)


@lru_cache(maxsize=4096)
def _parsed(path: bytes) -> Path:
    return Path(os.fsdecode(path))


def identity(status: os.stat_result) -> Identity:
    return status.st_dev, status.st_ino


def fingerprint(data: bytes) -> Print:
    return len(data), xxhash.xxh3_64_intdigest(data) if data else 0


def starts_as(head: bytes, position: Position) -> bool:
    return fingerprint(head[: position.head[0]]) == position.head


def holds(content: Content, position: Position) -> bool:
    """Whether the file has what was read up to the position."""
    size = position.tail[0]
    return (
        starts_as(content.read(0, PRINT_BYTES), position)
        and fingerprint(content.read(position.offset - size, size)) == position.tail
        and (content.compressed or content.stat().st_size >= position.offset)
    )


def stems_of(path: Path) -> list[Path]:
    """What it may be named after, less a suffix: app.log.1 and app-2024.log both give app."""
    marks = re.finditer("(?<=.)[-._]", path.name)
    return [path.parent / path.name[: mark.start()] for mark in marks]


class Folders:
    """What is in the folders of followed files. It remembers, so it serves for one scan."""

    def __init__(self) -> None:
        self._entries: dict[Path, list[Found]] = {}
        self._by_name: dict[Path, list[Found]] = {}
        self._by_inode: dict[tuple[Path, int], Found] = {}
        self._unclaimed: dict[Path, list[Found]] = {}
        self._heads: dict[Path, bytes | None] = {}

    def head(self, path: Path) -> bytes | None:
        if path not in self._heads:
            self._heads[path] = None
            with suppress(OSError, *GZIP_ERRORS), closing(Content(path)) as content:
                self._heads[path] = content.read(0, PRINT_BYTES)
        return self._heads[path]

    def by_inode(self, position: Position) -> list[Found]:
        # Device numbers may change with a reboot, and the folder says enough.
        self._beside(position)
        found = self._by_inode.get((position.file.parent, position.inode))
        return [found] if found else []

    def search(self, position: Position, claimed: set[Identity], in_place: bool) -> Found | None:
        """The file itself, or else its oldest copy. `in_place`: that may have the old name."""
        since, old = position.mtime_ns - _COARSEST_MTIME_NS, position.file
        free = self._unclaimed.get(old.parent, self._beside(position))
        free = self._unclaimed[old.parent] = [f for f in free if identity(f[1]) not in claimed]
        copies = free if position.head[0] else []
        elsewhere = [each for each in copies if each[1].st_mtime_ns >= since and each[0] != old]
        same_name = [each for each in copies if in_place and each[0] == old]
        # Clocks are coarse, and so an older file that begins alike could come first.
        elsewhere.sort(key=lambda each: each[1].st_mtime_ns < position.mtime_ns)
        itself = self.by_inode(position)
        if position.blank:
            # The inode may have been reused, and an archive is always a file of its own.
            itself = [each for each in itself if each[0] == old or not is_compressed(each[0])]
        for path, status in [*itself, *elsewhere, *same_name]:
            if identity(status) not in claimed and starts_as(self.head(path) or b"", position):
                with suppress(OSError, *GZIP_ERRORS), closing(Content(path)) as content:
                    if holds(content, position):
                        return path, status
        return None

    def rotated_since(self, position: Position, now_at: Path | None) -> Iterator[Found]:
        """The files that have had the position's name after its own, which is `now_at`."""
        name = position.file.name
        own = _number(now_at, name) if now_at else None
        numbered = self.numbered(position)
        own_ns = next((status.st_mtime_ns for _, path, status in numbered if path == now_at), 0)
        for number, path, status in numbered:
            if status.st_mtime_ns < position.mtime_ns or status.st_mtime_ns <= position.floor_ns:
                continue
            # Dates count up, and logrotate's numbers down, to app.log.1. Log4j's count up too,
            # which only the time shows.
            if (
                own is None
                or status.st_mtime_ns > own_ns
                or (number > own if len(str(own)) >= _SHORTEST_DATE else number < own)
            ):
                yield path, status

    def numbered(self, position: Position) -> list[tuple[int, Path, os.stat_result]]:
        """The files beside it whose names are its own with a number or a date, oldest first."""
        folder, name = position.file.parent, position.file.name
        if folder not in self._by_name:
            self._by_name[folder] = sorted(self._beside(position), key=_name)
        entries = self._by_name[folder]
        first, end = (bisect(entries, name + after, key=_name) for after in ("", "~"))
        found = [(_number(path, name), path, status) for path, status in entries[first:end]]
        return sorted(
            ((number, path, status) for number, path, status in found if number is not None),
            key=lambda each: each[2].st_mtime_ns,
        )

    def _beside(self, position: Position) -> list[Found]:
        """The oldest first, and a plain file before the archive that is being made of it."""
        folder = position.file.parent
        if folder not in self._entries:
            found = []
            with suppress(OSError), os.scandir(folder) as entries:
                for entry in entries:
                    with suppress(OSError):
                        found += [(Path(entry), entry.stat())] if entry.is_file() else []
            found.sort(key=lambda each: (each[1].st_mtime_ns, is_compressed(each[0])))
            self._entries[folder] = found
            self._by_inode |= {(folder, each[1].st_ino): each for each in found}
        return self._entries[folder]


def _name(found: Found) -> str:
    return found[0].name


def _number(path: Path, name: str) -> int | None:
    found = _NUMBERED.fullmatch(path.name, len(name)) if path.name.startswith(name) else None
    return int(re.sub(r"\D", "", found[1])) if found else None
