"""What a `FileSpout` takes its records from: files read to their end, or followed."""

import logging
import zlib
from collections.abc import Callable, Generator, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from pystorm.connectors.files.content import Content
from pystorm.connectors.files.layout import Layout
from pystorm.connectors.files.listing import root_of
from pystorm.formats.records import BadRecord
from pystorm.topology.errors import Halt
from pystorm.topology.limits import MAX_TUPLE_BYTES

T = TypeVar("T")
_VERSION = 1
_MAX_WARNINGS = 20


@dataclass
class Batch:
    """Records of one file. An empty one only gives the spout its thread back."""

    partition: Hashable = None
    columns: Sequence[Sequence[Any]] = ()
    letters: list[tuple[Any, str]] = field(default_factory=list)
    """Bad records with their reasons. They are written when the last row has been emitted."""
    taken: int = 0
    """How many rows have been emitted, also by an earlier run. A position includes this."""

    def __len__(self) -> int:
        return len(self.columns[0]) if self.columns else 0


class Feed:
    kind: str

    def __init__(
        self, pattern: str, layout: Layout, task: int, tasks: int, logger: logging.Logger
    ) -> None:
        self._pattern = pattern
        self._root = root_of(pattern)
        self._layout = layout
        self._task = task
        self._tasks = tasks
        self._logger = logger
        self._warned: set[str] = set()
        self.time_of: Callable[[Hashable], float] = lambda partition: 0
        """How far event time has come in a partition."""

    def batches(self) -> Generator[Batch | None, None, None]:
        """Asking for the next says that the last is done with. None: there is nothing for now."""
        raise NotImplementedError

    def snapshot(self) -> dict[Any, bytes]:
        raise NotImplementedError

    def restore(self, positions: Mapping[Any, bytes]) -> None:
        raise NotImplementedError

    def backlog(self) -> Mapping[Hashable, bool]:
        raise NotImplementedError

    def progress(self) -> tuple[float, float] | None:
        return None

    def _key(self, page: int) -> str:
        return f"{self.kind}/{_VERSION}/{self._task}/{page}"

    def _saved(self, positions: Mapping[Any, bytes], kind: type[T]) -> Iterator[T]:
        for key, page in positions.items():
            if not str(key).startswith(f"{self.kind}/{_VERSION}/"):
                raise Halt(
                    f"The saved positions in {self._pattern!r} are of another spout, of another "
                    "version, or of another value of follow=. Restore that, or start with --fresh."
                )
            yield from msgspec.msgpack.decode(zlib.decompress(page), type=list[kind])  # type: ignore[valid-type]

    def _warn(self, path: Path, message: str) -> None:
        """Once, though a thousand files may be alike."""
        if message not in self._warned and len(self._warned) < _MAX_WARNINGS:
            self._warned.add(message)
            self._logger.warning("%s %s", path, message)


def pack(positions: Sequence[msgspec.Struct]) -> bytes:
    return zlib.compress(msgspec.msgpack.encode(positions), 1)


def letters_of(
    bad: list[BadRecord], path: Path, content: Content, offset: int, data: bytes
) -> list[tuple[Any, str]]:
    """The bad records of the data at `offset`, each with a reason that says where it is."""
    if not bad:
        return []
    if line := content.line_at(offset):
        places = [f"line {line + each.line:,}" for each in bad]
    else:
        starts = list(accumulate(map(len, data.splitlines(keepends=True)), initial=offset))
        places = [f"the line at byte {starts[each.line]:,}" for each in bad]
    return [
        (each.record[: MAX_TUPLE_BYTES // 8], f"{path}, {place}, {each.reason}")
        for each, place in zip(bad, places, strict=True)
    ]
