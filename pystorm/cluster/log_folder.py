"""Reads a host's logs for others: at a cost that does not depend on a file's size."""

import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from pystorm.cluster.views import LogFile, LogMatch, LogPage, LogSearch
from pystorm.topology.errors import NotAlive, PystormError

MAX_PAGE_BYTES = 4 << 20
MAX_MATCHES = 1000
MAX_TEXT_BYTES = 1024
_SEARCH_BYTES = 64 << 20
_CONTEXT_BYTES = 500
# The folder may be one that others write to, such as /var/log.
_NAMES = re.compile(
    r"(?:workers-artifacts/[^/\0]+/\d+/worker|nimbus|supervisor|drpc|ui|logviewer|dev-cluster"
    r"|local)\.log(?:\.\d+)?"
)


def worker_log(topology_id: str, port: int) -> str:
    return f"workers-artifacts/{topology_id}/{port}/worker.log"


def local_logs(sockets: str | Path) -> Path:
    """A local cluster's log folder, which goes when it does."""
    return Path(sockets, "logs")


class LogFolder:
    def __init__(self, folder: Path) -> None:
        self._log_folder = folder

    def log_files(self) -> list[LogFile]:
        folder, found = self._log_folder, []
        for path in sorted([*folder.glob("*"), *folder.glob("workers-artifacts/*/*/*")]):
            with suppress(NotAlive), self._open_log(name := str(path.relative_to(folder))) as file:
                facts = os.fstat(file.fileno())
                found.append(LogFile(name, facts.st_size, facts.st_mtime))
        return found

    def log_page(self, file: str, start: int | None, length: int) -> LogPage:
        """No character is cut in two, and the end of a file starts with a whole line."""
        if not 0 < length <= MAX_PAGE_BYTES or (start or 0) < 0:
            raise PystormError(
                f"A page of a log starts at byte 0 or later, and has 1 to {MAX_PAGE_BYTES} bytes."
            )
        with self._open_log(file) as log:
            facts = os.fstat(log.fileno())
            at = log.seek(
                max(facts.st_size - length, 0) if start is None else min(start, facts.st_size)
            )
            data = log.read(length + 3)
        first, last = 0, min(length, len(data))
        if start is None and at:
            first = data.find(b"\n", 0, last - 1) + 1
        while last < len(data) and _continues(data[last]):
            last += 1
        while at and first < min(last, 3) and _continues(data[first]):
            first += 1
        text = data[first:last].decode(errors="replace")
        return LogPage(text, at + first, at + last, max(facts.st_size, at + last))

    def log_bytes(self, file: str, start: int, inode: int | None) -> tuple[bytes, int, int]:
        """With the file's size and inode."""
        if inode is not None:
            if (index := self._index_of(file, inode)) is None:
                raise NotAlive(f"{file!r} was deleted while it was being read.")
            file = _rolled(file, index)
        with self._open_log(file) as log:
            facts = os.fstat(log.fileno())
            return os.pread(log.fileno(), MAX_PAGE_BYTES, start), facts.st_size, facts.st_ino

    def search_log(self, file: str, text: str, start: int, limit: int) -> LogSearch:
        wanted = text.encode(errors="replace")
        if not 0 < len(wanted) <= MAX_TEXT_BYTES or not 0 < limit <= MAX_MATCHES or start < 0:
            raise PystormError(
                f"Search for 1 to {MAX_TEXT_BYTES} bytes of text and 1 to {MAX_MATCHES} matches, "
                "from byte 0 or later."
            )
        matches: list[LogMatch] = []
        with self._open_log(file) as log:
            size, at = os.fstat(log.fileno()).st_size, start
            while at < min(size, start + _SEARCH_BYTES):
                data = os.pread(log.fileno(), MAX_PAGE_BYTES + len(wanted) - 1, at)
                found = data.find(wanted)
                while found >= 0:
                    if len(matches) == limit:
                        return LogSearch(matches, at + found)
                    matches.append(_match(log, at + found, text, len(wanted)))
                    found = data.find(wanted, found + len(wanted))
                at += MAX_PAGE_BYTES
        return LogSearch(matches, at if at < size else None)

    def _index_of(self, file: str, inode: int) -> int | None:
        index = 0
        with suppress(NotAlive):
            while True:
                with self._open_log(_rolled(file, index)) as log:
                    if os.fstat(log.fileno()).st_ino == inode:
                        return index
                index += 1
        return None

    @contextmanager
    def _open_log(self, name: str) -> Iterator[BinaryIO]:
        """Each step is opened from the one before, so no link leads out, however new."""
        missing = NotAlive(f"There is no log named {name!r} on that host.")
        if not _NAMES.fullmatch(name) or ".." in name.split("/"):
            raise missing
        try:
            at = os.open(self._log_folder, os.O_RDONLY)
            for step in name.split("/"):
                parent = at
                try:
                    at = os.open(step, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=parent)
                finally:
                    os.close(parent)
        except (OSError, ValueError):
            raise missing from None
        if not stat.S_ISREG(os.fstat(at).st_mode):
            os.close(at)
            raise missing
        with open(at, "rb") as log:
            yield log


def _rolled(file: str, index: int) -> str:
    return f"{file}.{index}" if index else file


def _continues(byte: int) -> bool:
    return byte >> 6 == 0b10


def _match(log: BinaryIO, at: int, text: str, length: int) -> LogMatch:
    lead = min(at, _CONTEXT_BYTES)
    data = os.pread(log.fileno(), lead + length + _CONTEXT_BYTES, at - lead)
    before, after = data[:lead].rpartition(b"\n")[2], data[lead + length :].partition(b"\n")[0]
    return LogMatch(at, before.decode(errors="replace"), text, after.decode(errors="replace"))
