"""Reads a text file's lines, many at a time."""

import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from pystorm.topology.errors import PystormError
from pystorm.topology.limits import MAX_TUPLE_BYTES

_CHUNK_CHARS = 1 << 17


def read_lines(path: Path, encoding: str) -> Iterator[tuple[list[str], int]]:
    """Yield lists of lines without their ends, each with how many bytes of the file are read."""
    number, rest = 1, ""
    try:
        with _open(path, encoding, "strict") as (text, raw):
            while chunk := text.read(_CHUNK_CHARS):
                *lines, rest = (rest + chunk).split("\n")
                if _too_long(lines[0] if lines else rest):
                    raise PystormError(
                        f"{path}, line {number:,}, is longer than a tuple's limit of "
                        f"{MAX_TUPLE_BYTES >> 20} MiB. Is it a text file?"
                    )
                number += len(lines)
                yield lines, raw.tell() if raw.seekable() else 0
    except UnicodeError:
        raise PystormError(
            f"{path}, line {_first_undecodable(path, encoding) or number:,}, is not "
            f"{encoding.removesuffix('-sig')} text. Convert the file, or name its encoding, "
            'as in FileSpout(path, encoding="cp1252").'
        ) from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise PystormError(
            f"{path} is not a whole gzip file, from line {number:,}: {error}."
        ) from None
    except OSError as error:
        raise PystormError(
            f"{path} cannot be read, at line {number:,}: {error.strerror}."
        ) from None
    if rest:
        yield [rest], path.stat().st_size


def _too_long(line: str) -> bool:
    return (
        len(line) * 4 > MAX_TUPLE_BYTES and len(line.encode("utf-8", "replace")) > MAX_TUPLE_BYTES
    )


@contextmanager
def _open(path: Path, encoding: str, errors: str) -> Iterator[tuple[IO[str], IO[bytes]]]:
    with open(path, "rb") as raw:
        data: Any = gzip.GzipFile(fileobj=raw) if path.suffix.lower() == ".gz" else raw
        with io.TextIOWrapper(data, encoding, errors) as text:
            yield text, raw


def _first_undecodable(path: Path, encoding: str) -> int | None:
    """The decoder works in blocks, so its error does not say which line is at fault."""
    number = 1
    try:
        with _open(path, encoding, "surrogateescape") as (text, _):
            while path.is_file() and (chunk := text.read(_CHUNK_CHARS)):
                chunk.encode()
                number += chunk.count("\n")
    except UnicodeEncodeError as error:
        return number + error.object.count("\n", 0, error.start)
    except (UnicodeError, OSError, EOFError, zlib.error):
        pass
    return None
