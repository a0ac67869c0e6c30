"""Reads files to their end, one after another, and remembers how far it has come in each."""

import logging
import os
import stat
from collections.abc import Callable, Generator, Hashable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from heapq import heappop, heappush
from math import inf
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from pystorm.connectors.files.content import is_compressed
from pystorm.connectors.files.feed import Batch, Feed, pack
from pystorm.connectors.files.layout import Layout
from pystorm.connectors.files.listing import find_files, first_task
from pystorm.connectors.files.marks import BLOCK_BYTES, Mark, Proof, Share
from pystorm.connectors.files.scan import Scan
from pystorm.topology.errors import Halt

_PAGE_FILES = 256
_MOST_PARTITIONS = 2000
_TURN_BATCHES = 48
_UNOPENED = "unopened files"
_Batches = Iterator[Batch | None]


@dataclass(slots=True)
class _File:
    path: Path
    name: bytes
    stat: os.stat_result
    share: Share
    kept: list[Mark]


class Reader(Feed):
    """A snapshot has a page for each 256 files, and only pages that changed are encoded again."""

    kind = "read"

    def __init__(
        self,
        pattern: str,
        layout: Layout,
        task: int,
        tasks: int,
        logger: logging.Logger,
        split: bool,
        timed: bool,
    ) -> None:
        super().__init__(pattern, layout, task, tasks, logger)
        self._split = split
        self._timed = timed
        self._found = self._list()
        self._scan: Scan | None = None
        self._index = self._read = 0
        self._gave_way = False
        self.restore({})

    def restore(self, positions: Mapping[Any, bytes]) -> None:
        saved: dict[bytes, list[Mark]] = {}
        for mark in dict.fromkeys(self._saved(positions, Mark)):
            saved.setdefault(mark.name, []).append(mark)
        files = (self._my_part(name, saved.pop(name, [])) for name in self._found)
        self._files = [file for file in files if file]
        self._size = sum(map(self._weight, self._files))
        self._unfinished: dict[Hashable, bool] = {file.name: True for file in self._files}
        self._pages: dict[Any, bytes] = {}
        self._stale = set(range(0, len(self._files), _PAGE_FILES))
        self._unlisted: list[Mark] = []
        self._lost: list[Mark] = []
        for name, marks in saved.items():
            if first_task(os.fsdecode(name), self._tasks) != self._task:
                continue
            if self._exists(name):
                self._unlisted += marks
            else:
                self._lost += [mark for mark in marks if not mark.done][:1]
        self._stale.add(-1)

    def snapshot(self) -> dict[Any, bytes]:
        if self._scan:
            with self._layout.explained(self._files[self._index].path, Halt):
                self._note(self._scan.mark())
        while self._stale:
            first = self._stale.pop()
            files = self._files[first : first + _PAGE_FILES]
            marks = [mark for file in files for mark in file.kept]
            self._pages[self._key(first)] = pack(
                self._unlisted + self._lost if first < 0 else marks
            )
        return dict(self._pages)

    def backlog(self) -> Mapping[Hashable, bool]:
        if len(self._unfinished) <= _MOST_PARTITIONS:
            return self._unfinished
        # It never has a tuple, so it holds event time back for all of them.
        return {_UNOPENED: True}

    def progress(self) -> tuple[float, float]:
        part = self._scan.fraction * self._weight(self._files[self._index]) if self._scan else 0
        return self._read + part, self._size

    def batches(self) -> Generator[Batch | None, None, None]:
        if self._lost:
            yield Batch(letters=list(map(self._loss, self._lost)))
            self._lost = []
            self._stale.add(-1)
        # A file holds event time back until it has shown a time. With a first row from each, files
        # that follow one another in time let windows close as they are read.
        if self._timed and 1 < len(self._files) <= _MOST_PARTITIONS:
            for index in range(len(self._files)):
                yield from self._turn(index, _through_first_row)
        # Where the spout knows their times, files that overlap take turns, the earliest first.
        queue = sorted((self.time_of(file.name), index) for index, file in enumerate(self._files))
        while queue:
            _, index = heappop(queue)
            name, rival = self._files[index].name, queue[0][0] if queue else inf
            yield from self._turn(index, partial(self._until_ahead, name, rival))
            if self._gave_way:
                heappush(queue, (self.time_of(name), index))

    def _turn(self, index: int, part: Callable[[Scan], _Batches]) -> _Batches:
        self._index, file, self._gave_way = index, self._files[index], False
        if file.name in self._unfinished:
            with self._layout.explained(file.path, Halt):
                yield from self._read_file(file, part)
            yield Batch()

    def _until_ahead(self, name: bytes, rival: float, scan: Scan) -> _Batches:
        for count, batch in enumerate(scan.batches()):
            may_stop = scan.by_bytes and count >= _TURN_BATCHES and batch and not batch.taken
            if may_stop and self.time_of(name) > rival > -inf:
                self._gave_way = True
                return
            yield batch

    def _list(self) -> dict[bytes, tuple[Path, os.stat_result]]:
        found = {}
        for path in find_files(self._pattern):
            with self._layout.explained(path, Halt):
                found[os.fsencode(path.relative_to(self._root))] = path, path.stat()
        return found

    def _exists(self, name: bytes) -> bool:
        return (self._root / os.fsdecode(name)).exists()

    def _read_file(self, file: _File, part: Callable[[Scan], _Batches]) -> _Batches:
        share = file.share
        if self._has_nothing_new(file):
            newest = max((mark for mark in share.marks if mark.done), key=lambda m: m.offset)
            own: Mark | None = replace(newest, tasks=share.tasks, turn=share.turn)
        else:
            warn = partial(self._warn, file.path)
            with closing(Scan(file.path, file.name, share, self._layout, warn)) as scan:
                self._scan = scan
                yield from part(scan)
                self._scan, own = None, scan.mark()
        self._note(own)
        share.marks = file.kept
        if own and own.done:
            self._read += self._weight(file)
            del self._unfinished[file.name]

    def _has_nothing_new(self, file: _File) -> bool:
        """Known without opening it, so that a restart over many files is quick."""
        now = file.stat.st_size, file.stat.st_mtime_ns
        marks = file.share.marks
        ends = [mark.offset for mark in marks if mark.done]
        untouched = all((mark.proof.size, mark.proof.mtime_ns) == now for mark in marks)
        return bool(ends) and untouched and file.share.next_unread(0)[0] >= max(ends)

    def _note(self, own: Mark | None) -> None:
        file = self._files[self._index]
        file.kept = file.share.to_keep(own)
        self._stale.add(self._index - self._index % _PAGE_FILES)

    def _my_part(self, name: bytes, marks: list[Mark]) -> _File | None:
        path, status = self._found[name]
        if not stat.S_ISREG(status.st_mode):
            return None if self._task else self._pipe(name, marks)
        turn = (self._task - first_task(os.fsdecode(name), self._tasks)) % self._tasks
        splits = self._split and not is_compressed(path) and not self._layout.recode_from
        if turn and not splits:
            return None
        block = 1 if self._layout.in_groups else BLOCK_BYTES
        share = Share(self._tasks if splits else 1, turn, block, marks)
        file = _File(path, name, status, share, share.to_keep(None))
        return file if file.kept or self._weight(file) else None

    def _pipe(self, name: bytes, marks: list[Mark]) -> _File:
        """It has a mark before it is opened: what is read is gone, with or without a checkpoint."""
        path, status = self._found[name]
        if not all(mark.done for mark in marks):
            raise Halt(
                f"{path} is a pipe, so what was read before the interruption cannot be read "
                "again. Start with --fresh, or save the input to a file."
            )
        unread = Mark(name, 1, 0, 0, 0, False, Proof(0, 0, 0, 0))
        return _File(path, name, status, Share(1, 0, BLOCK_BYTES), [unread])

    def _weight(self, file: _File) -> int:
        return file.share.size(file.stat.st_size)

    def _loss(self, mark: Mark) -> tuple[str, str]:
        path = self._root / os.fsdecode(mark.name)
        self._warn(path, why := "is gone, and only part of it had been read.")
        return str(path), f"{path} {why}"


def _through_first_row(scan: Scan) -> _Batches:
    for batch in scan.batches():
        if batch and batch.taken < len(batch):
            batch.columns = [column[: batch.taken + 1] for column in batch.columns]
            batch.letters = []
            yield batch
            return
        yield batch
