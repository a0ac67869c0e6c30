"""TAILDIR's groups of files, and its position file's entries."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta, Struct

from pystorm.connectors.files.rotation import Folders, Position, Print, stems_of
from pystorm.formats.java_regex import JavaRegex, RegexError


class Entry(Struct, omit_defaults=True):
    """Flume's entries have only the first three fields."""

    inode: int
    pos: Annotated[int, Meta(ge=0, lt=1 << 62)]
    file: str
    format: Literal[0, 1] = 0
    rotated_from: str | None = None
    """The group of a file that no longer has one of its names."""
    device: int = 0
    head: Print = (0, 0)
    tail: Print = (0, 0)
    mtime_ns: int = 0
    floor_ns: int = 0
    in_long_line: bool = False

    @classmethod
    def of(cls, at: Position, rotated_from: str | None) -> "Entry":
        proof = at.device, at.head, at.tail, at.mtime_ns, at.floor_ns, at.in_long_line
        return cls(at.inode, at.offset, os.fsdecode(at.path), 1, rotated_from, *proof)

    def position(self, folders: Folders) -> Position | None:
        """None if it is Flume's, which has no hash, and the inode is now some other file's."""
        proof = self.device, self.head, self.tail, self.mtime_ns, self.floor_ns, self.in_long_line
        position = Position(os.fsencode(self.file), self.inode, self.pos, *proof)
        if self.format:
            return position
        stem = position.file.with_suffix("")
        for path, _ in folders.by_inode(position):
            if path == position.file or stem in stems_of(path):
                return position
        return None


class FileGroup:
    """The files of one folder whose whole names match a regex."""

    def __init__(self, name: str, pattern: str, headers: Mapping[str, str]) -> None:
        """Raises `ValueError` with what is wrong with the pattern."""
        self.name = name
        self.headers = dict(headers)
        self._folder, names = os.path.split(pattern)
        if "*" in self._folder and not os.path.isdir(self._folder):
            raise ValueError("has a * in its folder, but only the file's name is a regex")
        if not names:
            raise ValueError("names only a folder. Add a regex for the files' names, such as .*")
        try:
            self._regex = JavaRegex(names)
        except RegexError as error:
            raise ValueError(f"ends in a regex, such as .*\\\\.log, not a glob. {error}") from None
        self._names: list[str] = []
        self._paths: list[Path] = []

    def open(self, excluded: Path) -> None:
        self._excluded = excluded
        self.folder = Path(os.path.abspath(os.path.expanduser(self._folder)))

    def matches(self, path: Path) -> bool:
        return path.parent == self.folder and bool(self._regex.fullmatch(path.name))

    def paths(self) -> list[Path]:
        """Raises `OSError` if the folder cannot be listed."""
        if (names := os.listdir(self.folder)) != self._names:
            found = filter(None, self._regex.fullmatch_all(sorted(names)))
            paths = (self.folder / each.string for each in found)
            self._names, self._paths = names, [path for path in paths if path != self._excluded]
        return self._paths

    def __str__(self) -> str:
        return f"{self._regex} in {self.folder}"
