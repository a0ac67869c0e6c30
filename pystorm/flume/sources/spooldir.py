"""A source of the lines of finished files that are put in a folder."""

import os
import random
import time
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from pystorm.flume import keys
from pystorm.flume.events import Events
from pystorm.flume.keys import BadArgument, Key, Keys
from pystorm.flume.source import Source
from pystorm.flume.sources.letters import keep_overlong
from pystorm.flume.sources.position_file import PositionFile, own_name, read_entries
from pystorm.formats.java_regex import JavaRegex, RegexError
from pystorm.topology.errors import PystormError
from pystorm.topology.limits import MAX_TUPLE_BYTES

_READ_BYTES = 1 << 20
_STILL_SECS = 0.5
"""A file that is being copied in would be read to its present end, and then renamed."""
_SAVE_SECS = 1.0
_LISTING_SHARE, _LONGEST_POLL_SECS = 0.005, 10.0


class _Place(Struct, frozen=True):
    name: str
    size: int
    mtime_ns: int
    offset: int = 0
    format: Literal[1] = 1

    def describes(self, status: os.stat_result) -> bool:
        return (self.size, self.mtime_ns) == (status.st_size, status.st_mtime_ns)


class _Halted(Exception):
    """What a spooling folder promises has not been kept."""


class SpoolDirSource(Source):
    """A file is renamed or deleted once all its lines are safe. Times are in seconds."""

    keys = Keys(
        spool_dir="spoolDir",
        file_suffix="fileSuffix",
        delete_policy="deletePolicy",
        include_pattern=Key("includePattern", regex=True),
        ignore_pattern=Key("ignorePattern", regex=True),
        consume_order="consumeOrder",
        file_header="fileHeader",
        file_header_key="fileHeaderKey",
        basename_header="basenameHeader",
        basename_header_key="basenameHeaderKey",
        max_line_length=Key("deserializer.maxLineLength", keys.whole(1, MAX_TUPLE_BYTES // 16)),
        tracker_dir="trackerDir",
        poll_delay=Key("pollDelay", keys.millis),
        batch_size=Key("batchSize", keys.positive),
        charset=Key("inputCharset", keys.utf8, also="deserializer.outputCharset"),
        deserializer="deserializer",
        tracking_policy="trackingPolicy",
        tuning="maxBackoff bufferMaxLines bufferMaxLineLength decodeErrorPolicy",
        unsupported="recursiveDirectorySearch",
    )
    rereads = True

    def __init__(
        self,
        spool_dir: str,
        file_suffix: str = ".COMPLETED",
        delete_policy: Literal["never", "immediate"] = "never",
        include_pattern: str = "(?s).*",
        ignore_pattern: str = "^$",
        consume_order: Literal["oldest", "youngest", "random"] = "oldest",
        file_header: bool = False,
        file_header_key: str = "file",
        basename_header: bool = False,
        basename_header_key: str = "basename",
        max_line_length: int | None = None,
        tracker_dir: str = ".flumespool",
        poll_delay: float = 0.5,
        batch_size: int = 100,
        charset: str = "utf-8",
        deserializer: Literal["LINE"] = "LINE",
        tracking_policy: Literal["rename"] = "rename",
    ) -> None:
        if not file_suffix or "/" in file_suffix:
            raise BadArgument("file_suffix", "must be the end of a file's name.")
        self._spool_dir = spool_dir
        self._suffix = file_suffix
        self._deletes = delete_policy == "immediate"
        self._include = _regex("include_pattern", include_pattern)
        self._ignore = _regex("ignore_pattern", ignore_pattern)
        self._order = consume_order
        self._path_key = file_header_key if file_header else None
        self._name_key = basename_header_key if basename_header else None
        self._most = max_line_length
        self._tracker_dir = tracker_dir
        self._poll_secs = poll_delay

    def open(self) -> None:
        self._folder = Path(self._spool_dir).expanduser().absolute()
        if not self._folder.is_dir() or not os.access(self._folder, os.R_OK | os.W_OK):
            raise PystormError(f"spoolDir {self._folder} must be a folder that can be written to.")
        tracker = self._folder / self._tracker_dir / f".{own_name(self, 'position')}"
        self._store = PositionFile(tracker, self, "trackerDir")
        self._safe = next(iter(read_entries(tracker, _Place) or ()), None)
        self._reading: _Place | None = None
        with suppress(FileNotFoundError):
            # One that is not as it was is read afresh.
            if self._safe and self._safe.describes((self._folder / self._safe.name).stat()):
                self._reading = self._safe
        self._begun = {self._reading.name} if self._reading else set()
        self._waiting = deque[str]()
        self._list_at = self._save_at = 0.0
        self._halted = False

    def read(self) -> tuple[Events, _Place] | None:
        try:
            if self._halted or not (place := self._reading or self._next_file()):
                self._save()
                return None
            events, after = self._lines(place)
        except (_Halted, OSError) as error:
            self._halt(error)
            return None
        self._reading = after if after.offset < after.size else None
        return events, after

    def settled(self, position: _Place) -> None:
        self._safe = position
        if position.offset < position.size:
            self._save()
            return
        path = self._folder / position.name
        try:
            _check_unchanged(path, position, path.stat())
            path.unlink() if self._deletes else path.rename(self._completed(position.name))
        except (_Halted, OSError) as error:
            self._halt(error)
        else:
            self._begun.remove(position.name)
            self._safe = None

    def close(self) -> None:
        self._save_at = 0.0
        self._save()
        self._store.close()

    def _save(self) -> None:
        if (now := time.monotonic()) >= self._save_at:
            self._store.write([self._safe] if self._safe else [])
            self._save_at = now + _SAVE_SECS

    def _halt(self, error: Exception) -> None:
        self._halted = True
        reason = f"{error}. This source has halted: put that right, and start the agent again."
        self.logger.error("%s", reason)
        self.report_stall(reason)

    def _completed(self, name: str) -> Path:
        if os.path.lexists(path := self._folder / (name + self._suffix)):
            raise _Halted(f"The name {name} has been used before, as {path} shows")
        return path

    def _next_file(self) -> _Place | None:
        if not self._waiting and (began := time.monotonic()) >= self._list_at:
            self._waiting = deque(self._list())
            rest = min((time.monotonic() - began) / _LISTING_SHARE, _LONGEST_POLL_SECS)
            self._list_at = began if self._waiting else began + max(rest, self._poll_secs)
        while self._waiting:
            with suppress(FileNotFoundError):
                status = (self._folder / (name := self._waiting.popleft())).stat()
                if not self._deletes:
                    self._completed(name)
                self._begun.add(name)
                return _Place(name, status.st_size, status.st_mtime_ns)
        return None

    def _list(self) -> list[str]:
        found, now = [], time.time()
        with os.scandir(self._folder) as entries:
            for entry in entries:
                with suppress(FileNotFoundError):
                    if self._is_wanted(entry.name) and entry.is_file():
                        status = entry.stat()
                        if abs(now - status.st_mtime) >= _STILL_SECS:
                            found.append((status.st_mtime_ns, entry.name))
        direction = -1 if self._order == "youngest" else 1
        found.sort(key=lambda each: (direction * each[0], each[1]))
        if self._order == "random":
            random.shuffle(found)
        return [name for _, name in found]

    def _is_wanted(self, name: str) -> bool:
        if name.endswith(self._suffix) or name.startswith(".") or name in self._begun:
            return False
        return bool(self._include.fullmatch(name)) and not self._ignore.fullmatch(name)

    def _lines(self, place: _Place) -> tuple[Events, _Place]:
        path = self._folder / place.name
        given = (self._path_key, str(path)), (self._name_key, place.name)
        headers = {key: value for key, value in given if key}
        with open(path, "rb") as file:
            file.seek(place.offset)
            data = file.read(_READ_BYTES) + file.readline(MAX_TUPLE_BYTES)
            whole = data.endswith(b"\n") or file.tell() >= place.size
            lines = data.removesuffix(b"\n").split(b"\n") if data else []
            if self._most and max(map(len, lines), default=0) > self._most:
                lines = [part for line in lines for part in _cut(line, self._most)]
            if not whole and self._most:
                # The read may have ended within a character, which then counts as several.
                file.seek(-sum(len(lines.pop()) for _ in range(3)), os.SEEK_CUR)
            elif not whole:
                keep_overlong(self, headers, lines.pop(), f"A line of {path}")
                while (more := file.readline(_READ_BYTES)) and not more.endswith(b"\n"):
                    pass
            _check_unchanged(path, place, os.fstat(file.fileno()))
            return Events(lines, headers), replace(place, offset=file.tell())


def _check_unchanged(path: Path, place: _Place, status: os.stat_result) -> None:
    if not place.describes(status):
        raise _Halted(f"{path} has changed while it was read. Move files in only when finished")


def _cut(line: bytes, characters: int) -> list[bytes]:
    text = line.decode(errors="surrogateescape")
    starts = range(0, len(text) or 1, characters)
    return [text[at : at + characters].encode(errors="surrogateescape") for at in starts]


def _regex(argument: str, pattern: str) -> JavaRegex:
    try:
        return JavaRegex(pattern)
    except RegexError as error:
        raise BadArgument(argument, f"must be a regex. {error}") from None
