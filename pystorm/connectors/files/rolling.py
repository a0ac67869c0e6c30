"""A file that is written under a hidden name, and gets its real one when it is whole.

Its writer holds a lock on it, which the system releases however the writer ends. So a hidden file
that can be locked was left by a crash, and whoever finds it publishes its whole lines.
"""

import fcntl
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import IO

from pystorm.storage.folder import move, sync_folder

_OPEN = ".open"
_SCAN_BYTES = 1 << 16


class OpenFile:
    def __init__(self, folder: Path, label: str, suffix: str) -> None:
        stamp = time.strftime("%Y%m%dT%H%M%S", time.gmtime())
        name = f"part-{stamp}-{time.time_ns() % 10**9:09}-{label}-{os.urandom(3).hex()}{suffix}"
        unlocked = folder / f".{name}"
        self._path = folder / f".{name}{_OPEN}"
        self._file = open(unlocked, "xb", buffering=0)  # noqa: SIM115
        fcntl.flock(self._file, fcntl.LOCK_EX)
        move(unlocked, self._path)
        self.opened_at = time.monotonic()
        self.size = 0

    def append(self, lines: bytes) -> None:
        """Write whole lines durably, or raise and leave none of them."""
        try:
            rest = memoryview(lines)
            while rest:
                rest = rest[self._file.write(rest) :]
            os.fsync(self._file.fileno())
        except OSError:
            self._file.truncate(self.size)
            self._file.seek(self.size)
            raise
        self.size += len(lines)

    def publish(self) -> None:
        _publish(self._path, self.size)
        self._file.close()


def publish_abandoned(folder: Path) -> None:
    for path in folder.glob(f".part-*{_OPEN}"):
        with suppress(BlockingIOError, FileNotFoundError), open(path, "r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if path.exists():
                size = _end_of_last_line(file)
                file.truncate(size)
                os.fsync(file.fileno())
                _publish(path, size)


def _publish(path: Path, size: int) -> None:
    if size:
        move(path, path.with_name(path.name.removeprefix(".").removesuffix(_OPEN)))
    else:
        path.unlink()
        sync_folder(path.parent)


def _end_of_last_line(file: IO[bytes]) -> int:
    end = file.seek(0, os.SEEK_END)
    while end:
        start = file.seek(max(end - _SCAN_BYTES, 0))
        if found := file.read(end - start).rfind(b"\n") + 1:
            return start + found
        end = start
    return 0
