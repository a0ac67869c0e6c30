"""A folder on HDFS. A file is written under a draft's name and then renamed, which is atomic."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from functools import cache, partial
from typing import Any, Self

from hdfs_native import Client, WriteOptions

from pystorm.storage.service import Service, unanswered_creates
from pystorm.storage.store import Store, draft_name

# By default the client tries for minutes. These few attempts still reach every NameNode of a pair
# or a trio.
_SETTINGS = {
    "dfs.client.failover.max.attempts": "3",
    "dfs.client.failover.sleep.base.millis": "50",
}
_PASSING = re.compile(
    r"DataTransferError|OperationFailed|BlocksNotFound|SafeMode|Standby|Retriable"
    r"|RecoveryInProgress|NotReplicatedYet|could only be written to"
)
_REMOTE = re.compile(r'RPCError\("[\w.]*?(\w+)", "(.*)', re.DOTALL)


class Hdfs(Store):
    """Only its owner can read the files, as they hold users' data."""

    def __init__(self, url: str) -> None:
        self.url = url
        self._service, self._path = locate(url)

    def child(self, name: str) -> Self:
        return type(self)(f"{self.url.removesuffix('/')}/{name}")

    def write(self, name: str, data: bytes) -> None:
        self._place(self._draft(data), name, data, overwrite=True)

    def create(self, name: str, data: bytes) -> bool:
        key = (self.url, name, data)
        draft = unanswered_creates.pop(key, None) or self._draft(data)
        try:
            self._place(draft, name, data, overwrite=False)
        except FileExistsError:
            with suppress(OSError):
                self.delete(draft)
            return False
        except (ConnectionError, TimeoutError):
            unanswered_creates[key] = draft
            raise
        return True

    def read(self, name: str) -> bytes:
        file = self._service.call(lambda hdfs: hdfs.read(self._at(name)))
        return self._service.call(lambda _: file.read(), len(file))  # type: ignore[no-any-return]

    def entries(self) -> list[str]:
        return list_names(self._service, self._path)

    def delete(self, name: str) -> None:
        self._service.call(lambda hdfs: hdfs.delete(self._at(name)))

    def move_to(self, other: Self, name: str) -> None:
        other._make()
        self._service.call(lambda hdfs: hdfs.rename(self._at(name), other._at(name), True))

    def remove_all(self) -> None:
        self._service.call(lambda hdfs: hdfs.delete(self._path, recursive=True))

    def _at(self, name: str) -> str:
        return f"{self._path}/{name}"

    def _make(self) -> None:
        self._service.call(lambda hdfs: hdfs.mkdirs(self._path or "/", 0o700, create_parent=True))

    def _draft(self, data: bytes) -> str:
        self._make()
        name = draft_name()
        write_file(self._service, self._at(name), [data], permission=0o600)
        return name

    def _place(self, draft: str, name: str, data: bytes, overwrite: bool) -> None:
        try:
            self._service.call(lambda hdfs: hdfs.rename(self._at(draft), self._at(name), overwrite))
        except FileNotFoundError:
            # The draft is gone. Either this is a repeat of a rename whose reply was lost, or the
            # draft has been removed meanwhile.
            if self.read(name) != data:
                if overwrite:
                    raise
                raise FileExistsError(name) from None


class Writer:
    """A new file. Once a call has failed, all later ones do."""

    def __init__(self, service: Service, path: str, permission: int = 0o644) -> None:
        self._service = service
        options = WriteOptions(permission=permission)
        # The client runs the file's I/O, so it must live as long, even if it has been replaced.
        # `inner` avoids a wrapper that closes the file when it is collected, with no deadline.
        self._client, self._file = service.call(lambda fs: (fs, fs.inner.create(path, options)))

    def append(self, data: bytes) -> None:
        self._service.call(lambda _: (self._file.write(data), self._file.hsync()), len(data))

    def close(self) -> None:
        self._service.call(lambda _: self._file.close())


def write_file(service: Service, path: str, chunks: Iterable[bytes], permission: int) -> None:
    try:
        writer = Writer(service, path, permission)
        for chunk in chunks:
            writer.append(chunk)
        writer.close()
    except TimeoutError:
        raise  # Deleting would only wait as long again.
    except Exception as error:
        with suppress(OSError):
            service.call(lambda hdfs: hdfs.delete(path))
        if isinstance(error, FileExistsError):
            # The name is random, so the client has repeated a call whose reply was lost.
            raise ConnectionError(f"{service.name} did not confirm {path}.") from error
        raise


def list_names(service: Service, path: str) -> list[str]:
    try:
        paths = service.call(lambda hdfs: [each.path for each in hdfs.list_status(path or "/")])
    except (FileNotFoundError, NotADirectoryError):
        return []
    # A file lists itself.
    return sorted(os.path.basename(each) for each in paths if each != path)


def locate(url: str, deadline_secs: float | None = None) -> tuple[Service, str]:
    """The path is taken as it is: `#`, `?` and `%` are part of a name."""
    address, _, path = url.partition("://")[2].partition("/")
    return _service(address, deadline_secs), "".join(f"/{part}" for part in path.split("/") if part)


@cache
def _service(address: str, deadline_secs: float | None) -> Service:
    return Service(f"hdfs://{address}", partial(_connect, address), _explain, deadline_secs)


def _connect(address: str) -> Any:
    try:
        return Client(f"hdfs://{address}" if address else None, _SETTINGS)
    except RuntimeError as error:
        if "No NameNode hosts found" not in str(error):
            raise
    # It has no port, and Hadoop's configuration has no name service of that name.
    return Client(f"hdfs://{address}:8020", _SETTINGS)


def _explain(error: BaseException) -> tuple[type[OSError], str]:
    """Most errors are a `RuntimeError` that holds a Java stack trace."""
    text = re.split(r"\n|\\n", str(error))[0]
    reason = remote[2].replace('\\"', '"') if (remote := _REMOTE.search(text)) else text
    if type(error) is OSError or _PASSING.search(text):
        return ConnectionError, reason
    if isinstance(error, OSError):
        return type(error), reason
    if "is not a directory" in text:
        return NotADirectoryError, reason
    if "AccessControlException" in text:
        return PermissionError, f"{reason}. HADOOP_USER_NAME sets the user"
    return OSError, reason
