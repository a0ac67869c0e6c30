"""Cuts files into pieces of whole lines, which threads can read and parse side by side.

A large plain file is cut by offsets, and a line belongs to the piece that it starts in. Small
files are read together. A compressed file can only be read in order, so its readers take turns,
and several such files are read at once.
"""

import codecs
import io
import os
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple

import pyarrow as pa

from pystorm.sql.errors import SqlError
from pystorm.sql.hive.files import Entry, system
from pystorm.sql.hive.spans import is_plain, is_utf8

PIECE_BYTES = 4 << 20
MAX_LINE_BYTES = 64 << 20
_PROBE_BYTES = 1 << 12
_STREAMS_AT_ONCE = 8
_EXPANSION = 64
"""What a compressed file is taken to grow by, in deciding whether it is small."""
_FILES_AT_ONCE = 256
_CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}
_NOT_TEXT = re.compile(
    rb"(?P<UTF_16>\xff\xfe|\xfe\xff)|(?P<gzip>\x1f\x8b\x08)|(?P<ZIP>PK\x03\x04)|(?P<xz>\xfd7zXZ)"
    rb"|(?P<Parquet>PAR1\x15)|(?P<SequenceFile>SEQ\x06)|(?P<Avro>Obj\x01\x04)"
)
_LINE_END = re.compile(rb"\r\n?|\n")


class Piece(NamedTuple):
    file: Entry
    data: bytes | None
    """Valid UTF-8 lines that each end in LF. None stands for one line that is too long."""
    progress: int = 0
    """How many of the file's stored bytes it accounts for."""
    repaired: int = 0
    """How many of its lines were not valid UTF-8."""


Task = Callable[[], list[Piece]]


def tasks(files: Sequence[Entry], header_lines: int, scale: int) -> Iterator[Task]:
    """Each must be started no later than the next. `scale` multiplies the size of pieces."""
    small: list[Entry] = []
    streams: list[_Stream] = []
    weight, most = 0, PIECE_BYTES * scale
    for file in files:
        size = file.size * (_EXPANSION if _codec(file) else 1)
        if small and (weight + size > most or len(small) == _FILES_AT_ONCE):
            yield partial(_read_whole, small, header_lines)
            small, weight = [], 0
        if size <= most:
            small += [file] if size else []
            weight += size
        elif _codec(file):
            streams.append(_Stream(file, header_lines))
        else:
            for start in range(0, size, most):
                yield partial(_read_range, file, start, min(start + most, size), header_lines)
    if small:
        yield partial(_read_whole, small, header_lines)
    for first in range(0, len(streams), _STREAMS_AT_ONCE):
        wave = streams[first : first + _STREAMS_AT_ONCE]
        while wave := [stream for stream in wave if not stream.ended]:
            yield from (stream.next_task() for stream in wave)


def find_line(files: Sequence[Entry], line: bytes) -> str:
    """Where it first occurs. Pieces know no line numbers, which only errors need."""
    for file in files:
        number = 1
        for piece in _Stream(file, 0).rest():
            data = b"\n" if piece.data is None else piece.data
            if (at := (b"\n" + data).find(b"\n" + line + b"\n")) >= 0:
                number += data.count(b"\n", 0, at)
                return f"{file.place}, line {number}"
            number += data.count(b"\n")
    return files[0].place


def _codec(file: Entry) -> str | None:
    return _CODECS.get(os.path.splitext(file.place)[1].lower())


def _read_whole(files: Sequence[Entry], header_lines: int) -> list[Piece]:
    pieces: list[Piece] = []
    for file in files:
        if _codec(file):
            pieces += _Stream(file, header_lines).rest()
        else:
            data = system(file.place).read(file.place, 0, file.size)
            pieces.append(_piece(file, data, file.size, header_lines))
    return pieces


def _read_range(file: Entry, start: int, stop: int, header_lines: int) -> list[Piece]:
    read = partial(system(file.place).read, file.place)
    first = _line_start(file, start, stop) if start else 0
    if first >= stop:
        return [Piece(file, b"", stop - start)]
    data = read(first, _line_start(file, stop, min(stop + MAX_LINE_BYTES + 2, file.size)) - first)
    overlong = []
    if len(data) > MAX_LINE_BYTES:
        last = _after_last_line(data[: stop - 1 - first])
        if len(data[last:].strip(b"\r\n")) > MAX_LINE_BYTES:
            data, overlong = data[:last], [Piece(file, None)]
    return [_piece(file, data, stop - start, None if start else header_lines), *overlong]


def _line_start(file: Entry, at: int, limit: int) -> int:
    """Of the first line that starts at `at` or later; `limit` if none does before that."""
    at, size = at - 1, _PROBE_BYTES
    while at < limit - 1:
        # The extra byte shows whether a CR is half of a CRLF.
        found = _LINE_END.search(system(file.place).read(file.place, at, size + 1))
        if found and found.start() < size:
            return min(at + found.end(), limit)
        at, size = at + size, min(size * 4, PIECE_BYTES)
    return limit


def _after_last_line(data: bytes) -> int:
    last = data.rfind(b"\n")
    return max(last, data.rfind(b"\r", last + 1)) + 1


def _piece(file: Entry, data: bytes, progress: int, header_lines: int | None) -> Piece:
    """`header_lines` is None unless the data starts its file."""
    if header_lines is not None and (found := _NOT_TEXT.match(data)):
        kind = str(found.lastgroup).replace("_", "-")
        fix = "End its name in .gz." if kind == "gzip" else "Convert it, or move it away."
        raise SqlError(f"{file.place} is a {kind} file, but tables are UTF-8 text. {fix}")
    plain = is_plain(data)
    if not plain and b"\r" in data:
        data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    repaired = 0
    if not (plain or data.isascii()):
        # Files that were joined have a byte-order mark at each seam.
        data = data.removeprefix(codecs.BOM_UTF8).replace(b"\n" + codecs.BOM_UTF8, b"\n")
        if not is_utf8(data):
            mended = data.decode(errors="replace").encode()
            repaired = sum(map(bytes.__ne__, data.split(b"\n"), mended.split(b"\n")))
            data = mended
    if data and not data.endswith(b"\n"):
        data += b"\n"
    if header_lines:
        data = data.split(b"\n", header_lines)[-1]
    return Piece(file, data, progress, repaired)


class _Stored(io.RawIOBase):
    """A file's bytes, as listed, for a decompressor to pull."""

    def __init__(self, file: Entry) -> None:
        self._file, self._buffer, self._fetched = file, io.BytesIO(), 0
        self.position = 0

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        if not (data := self._buffer.read(size)):
            place, count = self._file.place, min(PIECE_BYTES, self._file.size - self._fetched)
            self._buffer = io.BytesIO(system(place).read(place, self._fetched, count))
            self._fetched += count
            data = self._buffer.read(size)
        self.position += len(data)
        return data


class _Stream:
    """A file that is read from start to end."""

    def __init__(self, file: Entry, header_lines: int) -> None:
        self._file = file
        self._header_lines: int | None = header_lines
        self._blocks = self._read_blocks()
        self._turn: Future[None] | None = None
        self.ended = False

    def rest(self) -> Iterator[Piece]:
        while not self.ended:
            yield from self.next_task()()

    def next_task(self) -> Task:
        previous, self._turn = self._turn, Future()
        header_lines, self._header_lines = self._header_lines, None
        return partial(self._take, previous, self._turn, header_lines)

    def _take(self, previous: Future[None] | None, turn: Future[None], header: Any) -> list[Piece]:
        if previous:
            previous.result()
        try:
            block = next(self._blocks, None)
        finally:
            turn.set_result(None)
        if block is None:
            self.ended = True
            return []
        data, progress = block
        return [
            Piece(self._file, None) if data is None else _piece(self._file, data, progress, header)
        ]

    def _read_blocks(self) -> Iterator[tuple[bytes | None, int]]:
        stored, codec = _Stored(self._file), _codec(self._file)
        source = pa.CompressedInputStream(pa.PythonFile(stored, "r"), codec) if codec else stored
        line = bytearray()
        """The start of a line that has not ended yet; no more than shows that it is too long."""
        reported, after_cr = 0, False
        while True:
            try:
                data = source.read(min(PIECE_BYTES, self._file.size * _EXPANSION))
            except OSError as error:
                raise SqlError(f"{self._file.place} cannot be read: {error}") from None
            ended = not data
            data, after_cr = data.removeprefix(b"\n" * after_cr), data.endswith(b"\r")
            end = _after_last_line(data)
            if end or ended:
                found = _LINE_END.search(data)
                first, second = found.span() if found else (0, 0)
                if len(line) + first > MAX_LINE_BYTES:
                    yield None, 0
                    yield data[second:end], 0
                else:
                    yield b"".join([line, memoryview(data)[:end]]), stored.position - reported
                    reported = stored.position
                line.clear()
            if ended:
                return
            if len(line) <= MAX_LINE_BYTES:
                line += data[end:]
