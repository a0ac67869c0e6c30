"""Files in a local folder that appear whole or not at all, and survive a power cut."""

import os
from pathlib import Path


def sync_folder(path: Path) -> None:
    """Make the folder's entries durable. Syncing a file does not cover its name."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def move(source: Path, target: Path) -> None:
    source.replace(target)
    sync_folder(target.parent)


class Folder:
    """A flat set of named files. Only its owner can read them, as they hold users' data."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def write(self, name: str, data: bytes) -> None:
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        draft = self.path / f".{os.urandom(8).hex()}"
        with open(draft, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        move(draft, self.path / name)

    def read(self, name: str) -> bytes:
        return (self.path / name).read_bytes()

    def names(self) -> list[str]:
        try:
            return sorted(name for name in os.listdir(self.path) if not name.startswith("."))
        except (FileNotFoundError, NotADirectoryError):
            return []

    def delete(self, name: str) -> None:
        (self.path / name).unlink(missing_ok=True)

    def move_to(self, other: "Folder", name: str) -> None:
        other.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        move(self.path / name, other.path / name)
