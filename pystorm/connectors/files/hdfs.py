"""Reads files on HDFS, where the last block of a file that is still open cannot be seen."""

import glob
import io
import os
import stat
import time
from collections.abc import Callable, Generator
from itertools import takewhile
from pathlib import Path, PurePosixPath
from typing import IO, Any

from pystorm.connectors.files.content import Content
from pystorm.connectors.files.feed import Batch
from pystorm.connectors.files.listing import NOT_WHOLE, is_draft, nested
from pystorm.connectors.files.reader import Reader
from pystorm.formats.records import FormatError
from pystorm.storage.hdfs import locate
from pystorm.topology.components import Component
from pystorm.topology.errors import Halt, PystormError

_LOOK_SECS = 1.0
_RETRY_SECS = 0.5
_BUFFER_BYTES = 1 << 20


class Hdfs:
    """Waits outages out: a reader that has raised cannot go on."""

    def __init__(self, url: str, component: Component) -> None:
        self.service, self.pattern = locate(url)
        self._component = component

    def call(self, action: Callable[[Any], Any], size: int = 0) -> Any:
        while True:
            try:
                result = self.service.call(action, size)
            except (ConnectionError, TimeoutError) as error:
                self._component.report_stall(str(error))
                self._component.keep_alive()
                time.sleep(_RETRY_SECS)
            else:
                self._component.report_stall(None)
                return result


class HdfsFile:
    """What a reader needs of a `Path`."""

    def __init__(self, hdfs: Hdfs, status: Any) -> None:
        self.hdfs, self.path, self._block = hdfs, status.path, status.blocksize
        self.suffix = PurePosixPath(self.path).suffix
        times = {"st_mtime_ns": status.modification_time * 10**6}
        self.status = os.stat_result((stat.S_IFREG, *[0] * 5, status.length, 0, 0, 0), times)

    def __str__(self) -> str:
        return f"{self.hdfs.service.name}{self.path}"

    def is_closed(self) -> bool:
        """The client cannot ask. But only the full blocks of an open file can be read, and no harm
        is done if those end with a line."""
        size = self.status.st_size
        try:
            if not size or self.hdfs.call(lambda fs: len(fs.read(self.path))) < size:
                return False
            return size % self._block > 0 or self.read(size - 1, 1) == b"\n"
        except FileNotFoundError:
            return False

    def read(self, offset: int, size: int) -> bytes:
        if (size := min(size, self.status.st_size - offset)) <= 0:
            return b""
        return bytes(self.hdfs.call(lambda fs: fs.read(self.path).read_range(offset, size), size))


class _Stream(io.RawIOBase):
    def __init__(self, file: HdfsFile) -> None:
        self._file, self._at = file, 0

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._file.status.st_size)[whence]
        return self._at

    def readinto(self, buffer: Any) -> int:
        data = self._file.read(self._at, len(buffer))
        buffer[: len(data)] = data
        self._at += len(data)
        return len(data)


class HdfsContent(Content):
    # Each is a call to a server, and there a file cannot be changed in place.
    _samples = 2

    def stat(self) -> os.stat_result:
        return self._source.status

    def _open(self, path: Any) -> IO[bytes]:
        self._source: HdfsFile = path
        return io.BufferedReader(_Stream(path), _BUFFER_BYTES)

    def _stored(self, offset: int, size: int) -> bytes:
        return self._source.read(offset, size)


class HdfsReader(Reader):
    """With `follow`, it goes on to the files that appear, and to what is appended."""

    def __init__(self, hdfs: Hdfs, follow: bool, *arguments: Any) -> None:
        self._hdfs, self._follow = hdfs, follow
        self._folder = PurePosixPath(
            *takewhile(lambda part: not glob.has_magic(part), PurePosixPath(hdfs.pattern).parts)
        )
        self._closed: dict[bytes, tuple[int, int]] = {}
        super().__init__(*arguments)
        if not self._found and not follow:
            raise PystormError(f"There is no closed file at {self._pattern!r}. Check the path.")

    def batches(self) -> Generator[Batch | None, None, None]:
        yield from super().batches()
        while self._follow:
            look_at = time.monotonic() + _LOOK_SECS
            while time.monotonic() < look_at:
                yield None
            before, found = self._closed, self._list()
            if self._closed != before:
                positions, self._found = self.snapshot(), found
                self.restore(positions)
                yield from super().batches()

    def _list(self) -> dict[bytes, tuple[Path, os.stat_result]]:
        with self._layout.explained(self._pattern, Halt):
            return self._closed_files()

    def _closed_files(self) -> dict[bytes, Any]:
        found: dict[bytes, Any] = {}
        self._present = set[bytes]()
        pattern = PurePosixPath(self._hdfs.pattern)
        for status in sorted(self._statuses(), key=lambda each: each.path):
            path, file = PurePosixPath(status.path), HdfsFile(self._hdfs, status)
            named = path == self._folder
            unfinished = path.name.startswith(NOT_WHOLE) or path.suffix == ".tmp"
            if (unfinished and not named) or is_draft(path, pattern):
                continue
            if status.isdir:
                if pattern == self._folder and self._holds_a_file(path):
                    raise nested(self._pattern, path.name)
                continue
            name = os.fsencode(path.name if named else path.relative_to(self._folder))
            self._present.add(name)
            if self._closed.get(name) == _version(file.status) or file.is_closed():
                found[name] = file, file.status
        self._closed = {name: _version(status) for name, (_, status) in found.items()}
        return found

    def _holds_a_file(self, folder: PurePosixPath) -> bool:
        files = self._files_below(str(folder))
        return not all(is_draft(PurePosixPath(each.path), folder / "**") for each in files)

    def _statuses(self) -> list[Any]:
        """HDFS itself takes `**` for `*`."""
        top, deep, rest = f"{self._hdfs.pattern}/".partition("/**/")
        top = top.rstrip("/") or "/"
        if not deep:
            return self._ask("glob_status" if glob.has_magic(top) else "list_status", top)
        if "**" in rest.split("/"):
            raise FormatError("has ** twice. On HDFS, a pattern can have it only once.")
        return [
            file
            for folder in self._ask("glob_status", top)
            if folder.isdir
            for file in self._files_below(folder.path)
            if PurePosixPath(file.path).relative_to(folder.path).match(rest or "*")
        ]

    def _files_below(self, folder: str) -> list[Any]:
        return [each for each in self._ask("list_status", folder, True) if not each.isdir]

    def _ask(self, listing: str, *arguments: Any) -> list[Any]:
        try:
            return self._hdfs.call(lambda fs: list(getattr(fs, listing)(*arguments)))  # type: ignore[no-any-return]
        except FileNotFoundError:
            return []

    def _exists(self, name: bytes) -> bool:
        """One that is open again, for appending, is not listed and keeps its marks."""
        return name in self._present


def _version(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns
