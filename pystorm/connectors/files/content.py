"""An open file's bytes by offset, whether it is plain, compressed or a pipe."""

import gzip
import io
import os
import select
import stat
import zlib
from functools import cached_property
from pathlib import Path
from time import monotonic
from typing import IO, Any

import xxhash

GZIP_ERRORS = (gzip.BadGzipFile, EOFError, zlib.error)
CHUNK_BYTES = 1 << 17
_KEPT_BEHIND = 4096
_MAX_COUNTED_BYTES = 64 << 20
_SAMPLE_BYTES = 1 << 14
_PIPE_PATIENCE_SECS = 0.005


def is_compressed(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


class Content:
    """Offsets count bytes after decompression, and after recoding to UTF-8 if `recode_from` is
    given. Unless the file is plain, going back further than a few kB starts it again."""

    _samples = 64

    def __init__(self, path: Path, recode_from: str | None = None) -> None:
        self.file = self._open(path)
        self.compressed = is_compressed(path)
        self._recode_from = recode_from
        self.regular = stat.S_ISREG(self.stat().st_mode)
        self.plain = self.regular and not self.compressed and not recode_from
        self._polled = self.awaited = not (self.regular or self.compressed or recode_from)
        """It is a pipe that is still open. A read gives only the whole lines that have come."""
        self._stream: Any = None
        self._buffer = bytearray()
        self._counted = self._lines = 0
        """There are `_lines` line ends before offset `_counted`, where the buffer starts."""

    def stat(self) -> os.stat_result:
        return os.fstat(self.file.fileno())

    def close(self) -> None:
        self.file.close()

    def read(self, offset: int, size: int) -> bytes:
        """Shorter only at the end, or if more is `awaited`."""
        if self.plain:
            return self._stored(offset, size)
        if self._stream is None or offset < self._counted:
            self._rewind()
        buffer, deadline = self._buffer, monotonic() + _PIPE_PATIENCE_SECS
        while self._counted + len(buffer) < offset + size and (more := self._more(deadline)):
            buffer += more
            if (spare := min(offset - _KEPT_BEHIND - self._counted, len(buffer))) > 0:
                self._lines += buffer.count(self._line_end, 0, spare)
                self._counted += spare
                del buffer[:spare]
        start = offset - self._counted
        if self.awaited and len(buffer) < start + size:
            # A CR at the very end may be half of a CRLF.
            end = max(buffer.rfind(b"\n", start), buffer.rfind(b"\r", start, -1)) + 1
            return bytes(buffer[start:end])
        return bytes(buffer[start : start + size])

    @cached_property
    def _line_end(self) -> bytes:
        head = self.read(0, CHUNK_BYTES) if self.plain else self._buffer
        return b"\r" if b"\n" not in head and b"\r" in head else b"\n"

    def line_at(self, offset: int) -> int | None:
        """The number of the line that starts there, unless counting would take long."""
        if not self.plain:
            return self._lines + self._buffer.count(self._line_end, 0, offset - self._counted) + 1
        if not 0 <= offset - self._counted <= _MAX_COUNTED_BYTES:
            return None
        for at in range(self._counted, offset, CHUNK_BYTES):
            self._lines += self.read(at, min(CHUNK_BYTES, offset - at)).count(self._line_end)
        self._counted = offset
        return self._lines + 1

    def digest(self, size: int) -> int:
        """Of the file's first `size` bytes as stored: all of 1 MiB, and even samples of more."""
        samples, digest = self._samples, xxhash.xxh3_64()
        if size <= samples * _SAMPLE_BYTES:
            digest.update(self._stored(0, size))
        else:
            for sample in range(samples):
                at = (size - _SAMPLE_BYTES) * sample // (samples - 1)
                digest.update(self._stored(at, _SAMPLE_BYTES))
        return digest.intdigest()

    def _open(self, path: Path) -> IO[bytes]:
        return open(path, "rb")

    def _stored(self, offset: int, size: int) -> bytes:
        return os.pread(self.file.fileno(), size, offset)

    def _rewind(self) -> None:
        if isinstance(self._stream, io.TextIOWrapper):
            self._stream.detach()
        if self.regular:
            self.file.seek(0)
        self._stream = gzip.GzipFile(fileobj=self.file) if self.compressed else self.file
        if self._recode_from:
            self._stream = io.TextIOWrapper(self._stream, self._recode_from, newline="")
        self._buffer.clear()
        self._counted = self._lines = 0

    def _more(self, deadline: float) -> bytes:
        if self._polled:
            return self._arrived(deadline) if self.awaited else b""
        more = self._stream.read(CHUNK_BYTES)
        return more.encode() if self._recode_from else more  # type: ignore[no-any-return]

    def _arrived(self, deadline: float) -> bytes:
        poll = select.poll()
        poll.register(self.file, select.POLLIN)
        if not poll.poll(max(deadline - monotonic(), 0) * 1000):
            return b""
        more = os.read(self.file.fileno(), CHUNK_BYTES)
        self.awaited = bool(more)
        return more
