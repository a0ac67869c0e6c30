"""A sink's in-use files: the local record of their names, and their way to their final ones.

A name is recorded before its file is created, so a later start can finish exactly the files that
a crash has left, and never touches another writer's. Each running sink keeps its record in a
folder that it locks; one that is not locked has been left behind.
"""

import fcntl
import logging
import os
import posixpath
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

import msgspec

from pystorm.flume.sinks.layouts import WHOLE
from pystorm.storage.folder import Folder, make_folder
from pystorm.storage.volume import Growing, Volume
from pystorm.topology.errors import PystormError

MAX_CLOSING = 128
_RECORD = "names"
_VERSION = 1
_BUSY_SECS = 0.05


class Name(NamedTuple):
    """Below `root`, a file is `draft` while it is in use, and then `final`."""

    root: str
    draft: str
    stem: str
    number: int
    suffix: str
    framing: str

    @property
    def final(self) -> str:
        return f"{self.stem}{self.number}{self.suffix}"


class _Record(msgspec.Struct):
    version: int
    names: msgspec.Raw


@dataclass
class _Unpublished:
    name: Name
    size: int | None
    """What is committed. None if a crash has taken that knowledge."""
    growing: Growing | None = None
    closed: bool = False
    """It is closed, and holds nothing but what is committed."""
    tries: int = 0
    due: float = 0


class InUse:
    """Publishes in the background, as closing a file on HDFS can take half a second.

    `owner` tells this sink from others across restarts. `tries` of 0 means without end.
    """

    def __init__(
        self,
        state: Path,
        owner: str,
        volumes: Callable[[str], Volume],
        logger: logging.Logger,
        retry_secs: float,
        tries: int,
    ) -> None:
        self._volume, self._logger = cache(volumes), logger
        self._retry_secs, self._tries = retry_secs, tries
        self._pool = ThreadPoolExecutor(MAX_CLOSING, "publish")
        self._running: dict[Future[None], _Unpublished] = {}
        self._resting: list[_Unpublished] = []
        self._names: set[Name] = set()
        self._stale = False
        self._writing = threading.Lock()
        # Locked before it has a name that others look for.
        unique = os.urandom(8).hex()
        make_folder(state / unique)
        self._lock = _locked(state / unique)
        self._folder = Folder((state / unique).rename(state / f"{owner}-{unique}"))
        try:
            for left in state.glob(f"{owner}-*"):
                with suppress(BlockingIOError, FileNotFoundError):
                    self._adopt(Folder(left))
        except BaseException:
            os.close(self._lock)
            raise

    def record(self, names: Iterable[Name]) -> None:
        """Durable once it returns."""
        with self._writing:
            known = self._names.union(names)
            listed = msgspec.Raw(msgspec.json.encode(known))
            self._folder.write(_RECORD, msgspec.json.encode(_Record(_VERSION, listed)))
            self._names, self._stale = known, False

    def forget(self, name: Name) -> None:
        with self._writing:
            self._names.discard(name)
            self._stale = True

    def publish(self, name: Name, size: int | None, growing: Growing | None, exact: bool) -> None:
        """`exact` says that the file holds no more than `size`, and that no write has failed."""
        while len(self._running) >= MAX_CLOSING:
            wait(self._running, return_when="FIRST_COMPLETED")
            self._collect()
        self._submit(_Unpublished(name, size, growing, exact))

    def retry_now(self) -> None:
        for file in self._resting:
            file.due = 0

    def tick(self) -> float | None:
        self._collect()
        now = time.monotonic()
        for file in [file for file in self._resting if file.due <= now]:
            self._submit(file)
        self._resting = [file for file in self._resting if file.due > now]
        if self._running:
            return _BUSY_SECS
        if self._stale:
            with suppress(OSError):  # A name too many costs only a look at the next start.
                self.record(())
        return min((file.due - now for file in self._resting), default=None)

    def close(self, patience_secs: float) -> None:
        """Try each file once more. What is left stays on record for the next start."""
        deadline = time.monotonic() + patience_secs
        for _ in ("those under way", "those that have failed"):
            self.retry_now()
            self.tick()
            wait(self._running, deadline - time.monotonic())
            self._collect()
            if time.monotonic() > deadline:
                break
        self._pool.shutdown(wait=False, cancel_futures=True)
        if self._names:
            self._logger.warning("%d in-use files are left to the next start.", len(self._names))
        else:
            self._folder.remove_all()
        os.close(self._lock)

    def _adopt(self, left: Folder) -> None:
        lock = _locked(left.path)
        try:
            with suppress(FileNotFoundError):
                names = _names_in(left)
                self.record(names)
                self._resting += [_Unpublished(name, None) for name in names]
            left.remove_all()
        finally:
            os.close(lock)

    def _submit(self, file: _Unpublished) -> None:
        self._running[self._pool.submit(_publish, self._volume(file.name.root), file)] = file

    def _collect(self) -> None:
        for future in [future for future in self._running if future.done()]:
            file = self._running.pop(future)
            if (error := future.exception()) is None:
                self.forget(file.name)
                continue
            file.tries += 1
            file.due = time.monotonic() + self._retry_secs
            again = "at the next start"
            if not 0 < self._tries <= file.tries:
                again = f"within {self._retry_secs:g} s"
                self._resting.append(file)
            path = posixpath.join(file.name.root, file.name.draft)
            self._logger.warning("%s is not closed yet, and is tried %s: %s", path, again, error)


def _locked(folder: Path) -> int:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def _names_in(folder: Folder) -> list[Name]:
    with suppress(msgspec.DecodeError):
        record = msgspec.json.decode(folder.read(_RECORD), type=_Record)
        if record.version == _VERSION:
            return msgspec.json.decode(record.names, type=list[Name])
    raise PystormError(
        f"{folder.path / _RECORD} lists in-use files, but is damaged or of a later pystorm. "
        "Upgrade; or remove its folder, and rename those files yourself."
    )


def _publish(volume: Volume, file: _Unpublished) -> None:
    """May be repeated after a failure or a crash at any point."""
    name, draft = file.name, file.name.draft
    growing, file.growing = file.growing, None
    if growing:
        try:
            growing.close()
        except OSError:
            file.closed = False
    if file.closed and file.size:
        file.closed = False
        if draft != name.final:
            with suppress(FileNotFoundError):
                _under_free_name(name, lambda final: volume.rename(draft, final, 0))
        return
    folder, base = posixpath.split(draft)
    # A file that has no in-use name needs one while a shorter copy takes its place.
    aside = posixpath.join(folder, f"_{base}.tmp") if draft == name.final else draft
    if file.size is None and volume.in_use(draft):
        return  # Another writer took the name just as it was recorded.
    if aside != draft and volume.exists(aside):
        draft = aside
    for other in volume.names(folder):
        if other.startswith(f"{posixpath.basename(aside)}~"):
            volume.discard(posixpath.join(folder, other))
    try:
        found = volume.seize(draft)
    except FileNotFoundError:
        return
    size = file.size
    if size is None or size > found:
        size = found and WHOLE[name.framing](volume.read(draft, found))
    if not size:
        volume.discard(draft)
    elif size == found or volume.cut(draft, size):
        if draft != name.final:
            _under_free_name(name, lambda final: volume.rename(draft, final, size))
    else:
        if draft != aside:
            volume.rename(draft, aside, found)
        _under_free_name(name, lambda final: volume.put(final, volume.read(aside, size), aside))
        volume.discard(aside)


def _under_free_name(name: Name, place: Callable[[str], None]) -> None:
    while True:
        with suppress(FileExistsError):
            return place(name.final)
        name = name._replace(number=name.number + 1)
