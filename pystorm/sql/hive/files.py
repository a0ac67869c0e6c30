"""The file systems that tables are on. A place is an absolute path or an `hdfs://` URL."""

import os
import shutil
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from pystorm.sql.errors import SqlError
from pystorm.storage.folder import make_folder, sync_folder
from pystorm.storage.urls import remote_scheme

_COPY_BYTES = 8 << 20


class Entry(NamedTuple):
    place: str
    size: int
    is_folder: bool = False
    partition: int = 0
    """In a scan, the number of the one that it is read for. Two can share a folder."""

    @property
    def name(self) -> str:
        return os.path.basename(self.place)


def is_skipped(name: str) -> bool:
    """Such a file is still being written, or is not data."""
    return name.startswith(("_", ".")) or name.endswith(".tmp")


def is_clutter(entry: Entry) -> bool:
    """What Hadoop and desktops leave in a folder beside the data."""
    return is_skipped(entry.name) and entry.name.endswith(("_SUCCESS", ".crc", ".DS_Store"))


def is_within(place: str, folder: str) -> bool:
    return f"{place}/".startswith(f"{folder.rstrip('/')}/")


def resolve(path: str, default_system: str = "file:///") -> str:
    """The place that a user's path names. `default_system` is `fs.defaultFS`."""
    if not path:
        raise SqlError("A path cannot be empty.")
    scheme, found, rest = path.partition("://")
    if path.startswith("file:") or (not found and default_system.startswith("file:")):
        return os.path.abspath(os.path.expanduser(path.removeprefix("file:").removeprefix("//")))
    if not found:
        import getpass

        user = os.environ.get("HADOOP_USER_NAME") or getpass.getuser()
        return resolve(default_system.rstrip("/") + os.path.join(f"/user/{user}", path), "file:")
    if not scheme.endswith("hdfs") or remote_scheme(path) != "hdfs":
        raise SqlError(f"{path} is not supported: tables are in local folders or on hdfs://.")
    address, _, rest = rest.partition("/")
    if not address and default_system.startswith("hdfs://"):
        address = default_system.split("/")[2]
    return f"hdfs://{address}{os.path.normpath('/' + rest.lstrip('/'))}"


class FileSystem(ABC):
    """Any thread may call. Every failure is an `OSError`."""

    @abstractmethod
    def find(self, place: str) -> Entry | None: ...

    @abstractmethod
    def entries(self, folder: str) -> list[Entry]:
        """Sorted; none if it does not exist. A file lists itself."""

    @abstractmethod
    def read(self, place: str, start: int, size: int) -> bytes: ...

    @abstractmethod
    def write(self, place: str, chunks: Iterable[bytes]) -> None:
        """A new file, durable on return."""

    @abstractmethod
    def make_folder(self, place: str) -> None: ...

    @abstractmethod
    def rename(self, source: str, target: str) -> None:
        """Atomic. Raises `FileExistsError` rather than replace anything."""

    @abstractmethod
    def remove(self, place: str) -> None:
        """With all that is in it. One that is not there is no error."""

    @abstractmethod
    def device(self, place: str) -> object:
        """Equal for two existing places if `rename` works between them."""

    def exists(self, place: str) -> bool:
        return self.find(place) is not None

    def sync(self, place: str) -> None:  # noqa: B027
        """Make a file's bytes durable, or the renames into and out of a folder."""

    def chunks(self, file: Entry) -> Iterator[bytes]:
        for start in range(0, file.size, _COPY_BYTES):
            yield self.read(file.place, start, min(_COPY_BYTES, file.size - start))

    def data_files(self, folder: str) -> Iterator[Entry]:
        """What a query reads, from sub-folders too."""
        for entry in self.entries(folder):
            if is_skipped(entry.name):
                continue
            yield from self.data_files(entry.place) if entry.is_folder else [entry]


class _Local(FileSystem):
    def find(self, place: str) -> Entry | None:
        with suppress(FileNotFoundError, NotADirectoryError):
            return Entry(place, os.path.getsize(place), os.path.isdir(place))
        return None

    def exists(self, place: str) -> bool:
        return os.path.lexists(place)

    def entries(self, folder: str) -> list[Entry]:
        found = []
        try:
            with os.scandir(folder) as listing:
                for each in listing:
                    with suppress(FileNotFoundError):  # A writer has just given it its last name.
                        found.append(Entry(each.path, each.stat().st_size, each.is_dir()))
        except (FileNotFoundError, NotADirectoryError):
            return [file] if (file := self.find(folder)) else []
        return sorted(found)

    def read(self, place: str, start: int, size: int) -> bytes:
        descriptor = os.open(place, os.O_RDONLY)
        try:
            return os.pread(descriptor, size, start)
        finally:
            os.close(descriptor)

    def write(self, place: str, chunks: Iterable[bytes]) -> None:
        with open(place, "xb") as file:
            file.writelines(chunks)
            file.flush()
            os.fsync(file.fileno())

    def make_folder(self, place: str) -> None:
        make_folder(Path(place), mode=0o777)

    def rename(self, source: str, target: str) -> None:
        if self.exists(target):
            raise FileExistsError(f"{target} exists already.")
        os.rename(source, target)

    def remove(self, place: str) -> None:
        with suppress(FileNotFoundError):
            (os.unlink if os.path.isfile(place) else shutil.rmtree)(place)

    def device(self, place: str) -> object:
        # A link that is moved may lead nowhere.
        return place if os.path.islink(place) and os.path.isfile(place) else os.stat(place).st_dev

    def sync(self, place: str) -> None:
        with suppress(FileNotFoundError):
            sync_folder(Path(place))


class _Hdfs(FileSystem):
    def __init__(self, url: str) -> None:
        from pystorm.storage.hdfs import locate

        self._service, _ = locate(url)

    def _path(self, place: str) -> str:
        return place.removeprefix(self._service.name) or "/"

    def _entry(self, status: Any) -> Entry:
        return Entry(self._service.name + status.path, status.length, status.isdir)

    def find(self, place: str) -> Entry | None:
        with suppress(FileNotFoundError, NotADirectoryError):
            return self._entry(self._service.call(lambda fs: fs.get_file_info(self._path(place))))
        return None

    def entries(self, folder: str) -> list[Entry]:
        with suppress(FileNotFoundError, NotADirectoryError):
            found = self._service.call(lambda fs: list(fs.list_status(self._path(folder))))
            return sorted(map(self._entry, found))
        return []

    def read(self, place: str, start: int, size: int) -> bytes:
        def read(fs: Any) -> bytes:
            file = fs.read(self._path(place))
            count = min(size, len(file) - start)
            return bytes(file.read_range(start, count)) if count > 0 else b""

        return self._service.call(read, size)

    def write(self, place: str, chunks: Iterable[bytes]) -> None:
        from pystorm.storage.hdfs import write_file

        write_file(self._service, self._path(place), chunks, 0o644)

    def make_folder(self, place: str) -> None:
        self._service.call(lambda fs: fs.mkdirs(self._path(place), create_parent=True))

    def rename(self, source: str, target: str) -> None:
        self._service.call(lambda fs: fs.rename(self._path(source), self._path(target)))

    def remove(self, place: str) -> None:
        self._service.call(lambda fs: fs.delete(self._path(place), recursive=True))

    def device(self, place: str) -> object:
        return self._service.name


LOCAL = _Local()


def system(place: str) -> FileSystem:
    return _Hdfs(place) if place.startswith("hdfs://") else LOCAL
