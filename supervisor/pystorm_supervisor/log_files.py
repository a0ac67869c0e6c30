"""The workers' log files on one host."""

import os
import re
import shutil
import time
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path

from pystorm.cluster.messages import LogPiece

_PIECE_BYTES = 4 << 20
_LINE_BYTES = 1000


class LogFiles:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def file(self, topology_id: str, port: int) -> Path:
        return self._folder / topology_id / str(port) / "worker.log"

    def last_line(self, path: Path) -> str:
        with suppress(OSError):
            return _tail(path, 1)[0].decode(errors="replace").strip()[:_LINE_BYTES]
        return ""

    def read(
        self, name: str, lines: int, positions: Mapping[int, tuple[int, int]]
    ) -> list[LogPiece]:
        """Of the name's latest run here: what follows each port's position, else the last lines."""
        pattern = re.compile(rf"{re.escape(name)}-(\d+)-(\d+)")
        runs = [
            (int(m[2]), int(m[1]), m[0])
            for path in self._folder.glob("*")
            if (m := pattern.fullmatch(path.name))
        ]
        pieces = []
        for path in sorted((self._folder / max(runs)[2]).glob("*/worker.log")) if runs else ():
            port = int(path.parent.name)
            with suppress(FileNotFoundError):
                data, position = (
                    _after(path, *positions[port]) if port in positions else _tail(path, lines)
                )
                pieces.append(LogPiece(max(runs)[2], port, data.decode(errors="replace"), position))
        return pieces

    def keep_only(self, topology_ids: Collection[str], age_secs: float) -> None:
        for run in self._folder.glob("*"):
            with suppress(FileNotFoundError):
                written = max(path.stat().st_mtime for path in (run, *run.glob("*/*")))
                if run.name not in topology_ids and time.time() - written > age_secs:
                    shutil.rmtree(run)


def _tail(path: Path, lines: int) -> tuple[bytes, tuple[int, int]]:
    with open(path, "rb") as file:
        facts = os.fstat(file.fileno())
        start = file.seek(max(facts.st_size - min(lines * _LINE_BYTES, _PIECE_BYTES), 0))
        data = file.read(facts.st_size - start)
    return b"".join(data.splitlines(keepends=True)[-lines:]), (facts.st_ino, facts.st_size)


def _after(path: Path, inode: int, offset: int) -> tuple[bytes, tuple[int, int]]:
    """A file that has rolled is read to its end before the one after it."""
    rolled = (each for each in path.parent.glob(f"{path.name}.*") if each.suffix[1:].isdecimal())
    files = [*sorted(rolled, key=lambda each: -int(each.suffix[1:])), path]
    inodes = [each.stat().st_ino for each in files]
    index, offset = (inodes.index(inode), offset) if inode in inodes else (0, 0)
    with open(files[index], "rb") as file:
        file.seek(offset)
        data = file.read(_PIECE_BYTES)
    if not data and files[index] != path:
        return _after(path, inodes[index + 1], 0)
    data = data[: data.rfind(b"\n") + 1] or (
        data if len(data) == _PIECE_BYTES or files[index] != path else b""
    )
    return data, (inodes[index], offset + len(data))
