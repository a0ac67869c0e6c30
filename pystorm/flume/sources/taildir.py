"""A source of the lines of files that grow and rotate."""

import os
from collections import deque
from collections.abc import Mapping, Sequence
from itertools import accumulate
from pathlib import Path
from time import monotonic
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from pystorm.connectors.files.rotation import Folders, Position, stems_of
from pystorm.connectors.files.tail import Followed, Piece, Tail
from pystorm.flume import keys
from pystorm.flume.events import Events, Headers
from pystorm.flume.keys import BadArgument, Key, Keys
from pystorm.flume.source import Source
from pystorm.flume.sources.file_groups import Entry, FileGroup
from pystorm.flume.sources.letters import keep_overlong
from pystorm.flume.sources.position_file import PositionFile, own_name, read_entries
from pystorm.formats.text_decoder import split_lines

_READ_BYTES = 2 << 20
_READ_LINES = 20_000
_FLUMES_POSITIONS = "~/.flume/taildir_position.json"

Starts = dict[Followed, Position]
"""Of one read: where it began in each file."""


class TaildirSource(Source):
    """`filegroups` maps each group's name to a folder and a regex, as in `/var/log/app.*\\.log`.

    `headers` has `group.header` for keys. Times are in seconds.
    """

    keys = Keys(
        groups="filegroups",
        filegroups=Key("filegroups.*", regex=True),
        position_file="positionFile",
        headers="headers.*",
        skip_to_end="skipToEnd",
        byte_offset_header="byteOffsetHeader",
        file_header="fileHeader",
        file_header_key="fileHeaderKey",
        batch_size=Key("batchSize", keys.positive),
        idle_timeout=Key("idleTimeout", keys.millis),
        write_pos_interval=Key("writePosInterval", keys.millis),
        longest_rest=Key("maxBackoffSleep", keys.millis),
        tuning="cachePatternMatching maxBatchCount backoffSleepIncrement",
    )
    rereads = True

    def __init__(
        self,
        groups: Sequence[str],
        filegroups: Mapping[str, str],
        position_file: str | None = None,
        headers: Mapping[str, str] | None = None,
        skip_to_end: bool = False,
        byte_offset_header: bool = False,
        file_header: bool = False,
        file_header_key: str = "file",
        batch_size: int = 100,
        idle_timeout: float = 120.0,
        write_pos_interval: float = 3.0,
        longest_rest: float = Source.idle_secs,
    ) -> None:
        self.idle_secs = min(longest_rest, Source.idle_secs)
        self._groups = _groups(groups, filegroups, headers or {})
        self._position_file = position_file
        self._skip_to_end = skip_to_end
        self._byte_offsets = byte_offset_header
        self._file_key = file_header_key if file_header else None
        self._line_idle_secs = idle_timeout
        self._write_secs = write_pos_interval

    def open(self) -> None:
        flumes = Path(_FLUMES_POSITIONS).expanduser()
        given = self._position_file or flumes.with_name(own_name(self, flumes.stem))
        self._store = PositionFile(Path(given).expanduser().absolute(), self, "positionFile")
        for group in self._groups:
            group.open(excluded=self._store.path)
        try:
            entries = read_entries(self._store.path, Entry)
            if entries is None and not self._position_file:
                entries = read_entries(flumes, Entry)
            self._resume(entries or [])
        except BaseException:
            self._store.close()
            raise

    def read(self) -> tuple[Events, Starts] | None:
        batches: list[Events] = []
        starts: Starts = {}
        size = lines = 0
        while size < _READ_BYTES and lines < _READ_LINES and (piece := self._tail.read()):
            if piece.file not in starts:
                starts[piece.file] = replace(piece.file.position)
            batches.append(self._events(piece))
            self._tail.advance(piece, len(piece.data))
            size, lines = size + len(piece.data), lines + len(batches[-1])
        if starts:
            self._unsafe.append(starts)
        # A file with no entry would not be looked for, if a crash and a rotation came first.
        self._save(at_once=not starts.keys() <= self._saved)
        return (Events.joined(batches), starts) if starts else None

    def settled(self, position: Starts) -> None:
        self._unsafe.popleft()
        self._save()

    def close(self) -> None:
        self._save(at_once=True)
        self._tail.close()
        self._store.close()

    def _resume(self, entries: list[Entry]) -> None:
        self._unsafe = deque[Starts]()
        self._group_of = WeakKeyDictionary[Followed, FileGroup]()
        self._unlisted: set[str] = set()
        self._foreign: list[Entry] = []
        """Of files that only an earlier configuration had, and a later one may have again."""
        folders, known = Folders(), []
        for entry in entries:
            path = Path(entry.file)
            former = (
                g for g in self._groups if (g.name, g.folder) == (entry.rotated_from, path.parent)
            )
            if not (group := self._matching(path) or next(former, None)):
                self._foreign += [entry] if entry.format and os.path.exists(path) else []
            elif position := entry.position(folders):
                known.append((position, group))
        positions = [position for position, _ in known]
        self._tail = tail = Tail(self._list, positions, self._warn, self._line_idle_secs)
        self._group_of.update(zip(tail.files, (group for _, group in known), strict=True))
        tail.scan()
        if self._skip_to_end:
            self._skip_unknown({Path(entry.file) for entry in entries})
        for group in self._groups:
            if group.name not in self._unlisted and not group.paths():
                self.logger.warning("No file's whole name matches %s. It waits for one.", group)
        self._save(at_once=True)

    def _skip_unknown(self, known: set[Path]) -> None:
        """What a known file was rotated to, and what has its name now, is no unknown file."""
        stems = known | {path.with_suffix("") for path in known}
        for file in self._tail.files:
            path = file.position.file
            if file not in self._group_of and stems.isdisjoint([path, *stems_of(path)]):
                self._tail.skip_to_end(file)

    def _list(self) -> list[Path]:
        paths = []
        for group in self._groups:
            try:
                paths += group.paths()
                self._unlisted.discard(group.name)
            except OSError as error:
                if group.name not in self._unlisted:
                    self._warn(group.folder, f"is left until it can be listed: {error.strerror}.")
                self._unlisted.add(group.name)
        return paths

    def _warn(self, path: Path, problem: str) -> None:
        self.logger.warning("%s %s", path, problem)

    def _matching(self, path: Path) -> FileGroup | None:
        return next((group for group in self._groups if group.matches(path)), None)

    def _group(self, file: Followed) -> FileGroup:
        """A file that was rotated before it was seen belongs with the name that it came from."""
        if file not in self._group_of:
            path = file.position.file
            group = self._matching(path) or next(
                filter(None, map(self._matching, reversed(stems_of(path)))), self._groups[0]
            )
            self._group_of[file] = group
        return self._group_of[file]

    def _events(self, piece: Piece) -> Events:
        headers: Headers = self._group(piece.file).headers
        if self._file_key:
            headers = {**headers, self._file_key: os.fsdecode(piece.file.position.path)}
        if piece.overlong:
            where = f"The line at byte {piece.offset:,} of {piece.file.position.file}"
            keep_overlong(self, headers, piece.data, where)
            return Events([], headers)
        lines = split_lines(piece.data, lone_cr=False)
        if not self._byte_offsets:
            return Events(lines, headers)
        sizes = (len(line) + 1 for line in piece.data.split(b"\n")[: len(lines) - 1])
        starts = accumulate(sizes, initial=piece.offset)
        return Events(lines, [{**headers, "byteoffset": str(start)} for start in starts])

    def _save(self, at_once: bool = False) -> None:
        if not at_once and monotonic() < self._save_at:
            return
        safe = {file: file.position for file in self._tail.files}
        for starts in reversed(self._unsafe):
            for file, was in starts.items():
                # The file may have been renamed or copied since.
                place = {"offset": was.offset, "tail": was.tail, "in_long_line": was.in_long_line}
                safe[file] = replace(file.position, **place)
        entries = [
            Entry.of(position, None if file.listed else self._group(file).name)
            for file, position in safe.items()
        ]
        self._store.write(entries + self._foreign)
        self._saved = set(safe)
        self._save_at: float = monotonic() + self._write_secs


def _groups(
    names: Sequence[str], patterns: Mapping[str, str], headers: Mapping[str, str]
) -> list[FileGroup]:
    groups = []
    for name in names:
        if name not in patterns:
            raise BadArgument("groups", f"lists {name}, which has no files. Set filegroups.{name}.")
        own = {
            k.removeprefix(f"{name}."): v for k, v in headers.items() if k.startswith(f"{name}.")
        }
        try:
            groups.append(FileGroup(name, patterns[name], own))
        except ValueError as error:
            raise BadArgument("filegroups", f"{str(error).rstrip('.')}.", name) from None
    for name in patterns.keys() - set(names):
        raise BadArgument("groups", f"does not list {name}. Add it, or remove filegroups.{name}.")
    for key in headers:
        if not key.startswith(tuple(f"{name}." for name in names)):
            raise BadArgument("headers", "must be headers.<a listed group>.<header>.", key)
    return groups
