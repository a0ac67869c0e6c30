"""Output files on HDFS."""

import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from pystorm.storage.hdfs import Writer, list_names, locate, write_file
from pystorm.storage.volume import CHUNK_BYTES, Growing, Volume, copy_of

_READABLE = 0o644
_POLL_SECS = 0.25


class _File(Growing):
    def __init__(self, writer: Writer) -> None:
        self._writer = writer

    def append(self, data: bytes) -> None:
        self.spent = True
        self._writer.append(data)
        self.spent = False

    def close(self) -> None:
        if not self.spent:
            self._writer.close()


class HdfsVolume(Volume):
    def __init__(self, url: str, deadline_secs: float | None = None) -> None:
        self._service, self._path = locate(url, deadline_secs)

    def start(self, draft: str) -> Growing:
        return _File(Writer(self._service, self._at(draft), _READABLE))

    def seize(self, draft: str) -> int:
        """This cuts off a live writer too. Only a closed file can be trusted to read in full."""
        path, deadline = self._at(draft), time.monotonic() + self._service.deadline_secs
        while not self._service.call(lambda hdfs: hdfs.recover_lease(path)):
            if time.monotonic() > deadline:
                raise TimeoutError(f"{self._service.name} has not closed {path} yet.")
            time.sleep(_POLL_SECS)
        return int(self._service.call(lambda hdfs: hdfs.get_file_info(path).length))

    def read(self, draft: str, size: int) -> Iterator[bytes]:
        client, file = self._service.call(lambda hdfs: (hdfs, hdfs.read(self._at(draft))))

        def read_at(start: int, _: Any) -> bytes:
            return bytes(file.read_range(start, min(CHUNK_BYTES, size - start)))

        for start in range(0, size, CHUNK_BYTES):
            yield self._service.call(partial(read_at, start), CHUNK_BYTES)
        del client  # It runs the file's I/O, so it had to live until now.

    def rename(self, draft: str, name: str, size: int) -> None:
        self._service.call(lambda hdfs: hdfs.rename(self._at(draft), self._at(name)))

    def put(self, name: str, chunks: Iterable[bytes], draft: str) -> None:
        temporary = copy_of(draft)
        write_file(self._service, self._at(temporary), chunks, _READABLE)
        try:
            self.rename(temporary, name, 0)
        except FileExistsError:
            self.discard(temporary)
            raise

    def exists(self, name: str) -> bool:
        with suppress(FileNotFoundError):
            return bool(self._service.call(lambda hdfs: hdfs.get_file_info(self._at(name))))
        return False

    def names(self, folder: str) -> list[str]:
        return list_names(self._service, self._at(folder))

    def discard(self, draft: str) -> None:
        self._service.call(lambda hdfs: hdfs.delete(self._at(draft)))

    def prune(self, folder: str) -> None:
        with suppress(OSError):
            self.discard(folder)

    def _at(self, name: str) -> str:
        return f"{self._path}/{name}"
