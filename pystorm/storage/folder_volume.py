"""Output files in a local folder.

A draft's writer holds a lock on it, which the system releases however the writer ends.
"""

import errno
import fcntl
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from io import FileIO
from pathlib import Path

from pystorm.storage.folder import make_folder, move, sync_folder
from pystorm.storage.volume import CHUNK_BYTES, Growing, Volume, copy_of, taken


class _File(Growing):
    def __init__(self, file: FileIO) -> None:
        self._file, self._size = file, 0

    def append(self, data: bytes) -> None:
        try:
            rest = memoryview(data)
            while rest:
                rest = rest[self._file.write(rest) :]
            os.fsync(self._file.fileno())
        except OSError:
            # Cutting it back takes no space, so a full disk costs no more than a wait.
            self.spent = True
            self._file.truncate(self._size)
            self._file.seek(self._size)
            self.spent = False
            raise
        if not os.fstat(self._file.fileno()).st_nlink:
            self.spent = True
            raise FileNotFoundError(errno.ENOENT, "Deleted while it was written", self._file.name)
        self._size += len(data)

    def close(self) -> None:
        self._file.close()


class FolderVolume(Volume):
    def __init__(self, path: Path) -> None:
        self._path = path

    def start(self, draft: str) -> Growing:
        file = self._create(draft)
        fcntl.flock(file, fcntl.LOCK_EX)
        with suppress(FileNotFoundError):  # It was taken for abandoned, as `append` will find.
            sync_folder((self._path / draft).parent)
        return _File(file)

    def in_use(self, draft: str) -> bool | None:
        with suppress(FileNotFoundError), open(self._path / draft, "rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
            if not os.fstat(file.fileno()).st_size:
                # Its writer may be just about to lock it, and must then find that it is too late.
                self.discard(draft)
        return False

    def seize(self, draft: str) -> int:
        with open(self._path / draft, "rb") as file:
            # Its writer may have died between a write and its sync.
            os.fsync(file.fileno())
            return os.fstat(file.fileno()).st_size

    def read(self, draft: str, size: int) -> Iterator[bytes]:
        with open(self._path / draft, "rb") as file:
            while size:
                if not (chunk := file.read(min(size, CHUNK_BYTES))):
                    raise OSError(f"{file.name} was cut short while it was read.")
                size -= len(chunk)
                yield chunk

    def cut(self, draft: str, size: int) -> bool:
        with open(self._path / draft, "r+b") as file:
            file.truncate(size)
            os.fsync(file.fileno())
        return True

    def rename(self, draft: str, name: str, size: int) -> None:
        # A link would refuse the name by itself, but a crash could leave the file under both.
        if self.exists(name):
            raise taken(name)
        move(self._path / draft, self._path / name)

    def put(self, name: str, chunks: Iterable[bytes], draft: str) -> None:
        temporary = copy_of(draft)
        try:
            with self._create(temporary) as raw, open(raw.fileno(), "wb", closefd=False) as file:
                file.writelines(chunks)
                file.flush()
                os.fsync(file.fileno())
                self.rename(temporary, name, 0)
        finally:
            self.discard(temporary)

    def exists(self, name: str) -> bool:
        return (self._path / name).exists()

    def names(self, folder: str) -> list[str]:
        try:
            return sorted(os.listdir(self._path / folder))
        except FileNotFoundError:
            return []

    def discard(self, draft: str) -> None:
        path = self._path / draft
        with suppress(FileNotFoundError):
            path.unlink()
            sync_folder(path.parent)

    def prune(self, folder: str) -> None:
        with suppress(OSError):
            (self._path / folder).rmdir()

    def _create(self, name: str) -> FileIO:
        path = self._path / name
        for _ in range(100):
            # Another writer may prune the folder before the file is in it.
            with suppress(FileNotFoundError):
                try:
                    make_folder(path.parent, mode=0o777)
                except FileExistsError as error:
                    if not os.path.lexists(error.filename) or os.path.isdir(error.filename):
                        continue
                    raise NotADirectoryError(f"{error.filename} is not a folder") from None
                return FileIO(path, "xb")
        return FileIO(path, "xb")
