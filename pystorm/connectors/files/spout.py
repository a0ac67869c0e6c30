"""A spout that reads text files to their end."""

import codecs
import glob
import os
from collections.abc import Generator, Mapping
from itertools import chain, islice
from pathlib import Path
from typing import Any

from pystorm.connectors.files.reader import read_lines
from pystorm.topology.components import Spout
from pystorm.topology.context import Context
from pystorm.topology.errors import InvalidTopology, PystormError


class FileSpout(Spout):
    """Emits each line of a file, of a folder's files, or of the files that match a pattern.

    Names that end in `.gz` are decompressed. The tasks share the files out, each whole.
    """

    outputs = ["line"]
    finite = True

    def __init__(
        self,
        path_or_glob: str | os.PathLike[str],
        follow: bool = False,
        format: str = "text",
        encoding: str = "utf-8",
    ) -> None:
        if follow or format != "text":
            raise InvalidTopology('FileSpout reads only format="text", and only with follow=False.')
        try:
            codec = codecs.lookup(encoding).name
        except LookupError:
            raise InvalidTopology(f"FileSpout's encoding {encoding!r} is unknown.") from None
        self.pattern = os.fspath(path_or_glob)
        self.encoding = "utf-8-sig" if codec == "utf-8" else codec

    def initialize(self, conf: Mapping[str, Any], context: Context) -> None:
        paths = find_files(self.pattern)[context.task_index :: context.task_count]
        self._size = sum(path.stat().st_size for path in paths)
        self._read = self._emitted = 0
        self._chunks = self._read_all(paths)
        self._lines = chain.from_iterable(self._chunks)

    def next_tuple(self) -> None:
        lines = list(islice(self._lines, self.demand()))
        if lines:
            first, self._emitted = self._emitted, self._emitted + len(lines)
            self.emit_rows(zip(lines, strict=True), tup_ids=range(first, self._emitted))
        else:
            self.finish()

    def progress(self) -> tuple[float, float]:
        return self._read, self._size

    def cleanup(self) -> None:
        self._chunks.close()

    def _read_all(self, paths: list[Path]) -> Generator[list[str], None, None]:
        for path in paths:
            before = self._read
            for lines, position in read_lines(path, self.encoding):
                self._read = before + position
                yield lines


def find_files(pattern: str) -> list[Path]:
    """In a folder, names that start with `.` or `_` are by convention not yet whole."""
    path = Path(pattern).expanduser()
    if path.is_dir():
        found = [each for each in path.iterdir() if not each.name.startswith((".", "_"))]
    elif path.exists():
        return [path]
    else:
        found = list(map(Path, glob.glob(str(path), recursive=True)))
    if files := sorted(each for each in found if each.is_file()):
        return files
    where = "" if path.is_absolute() else f", looking from {Path.cwd()}"
    fix = "For a pipe, use /dev/stdin." if pattern.startswith("/dev/fd/") else "Check the path."
    raise PystormError(f"FileSpout found no file at {pattern!r}{where}. {fix}")
