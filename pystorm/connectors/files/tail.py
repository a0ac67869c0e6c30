"""Follows files as they grow and rotate, and hands out whole lines as bytes.

    tail = Tail(list_paths, saved_positions, warn)
    while piece := tail.read():
        deliver(piece.data)
        tail.advance(piece, len(piece.data))
    save(tail.positions())

A file is known by its device, its inode and its content, never by its name. When the file of a
position no longer has the content, its folder is searched for the renamed file or a copy.
Nothing here knows of spouts, formats or where positions are kept.
"""

import os
import stat
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from pystorm.connectors.files.content import CHUNK_BYTES, GZIP_ERRORS, Content, is_compressed
from pystorm.connectors.files.rotation import (
    PRINT_BYTES,
    Folders,
    Found,
    Identity,
    Position,
    fingerprint,
    holds,
    identity,
    starts_as,
    stems_of,
)
from pystorm.topology.limits import MAX_TUPLE_BYTES

_QUIET_SECS = 5.0
_COPY_SECS = 30.0
_SCAN_SECS = 0.1
_BUSY_SCAN_SHARE, _IDLE_SCAN_SHARE = 0.1, 0.003
"""Of the time, while files change and once they have long been still."""
_MAX_OPEN_FILES = 128


@dataclass(eq=False)
class Followed:
    """One file, under whatever name. It is the same object for as long as it is followed."""

    position: Position
    changed_at: float
    seen: tuple[int, int] | None = None
    """Its size and time of change, when last looked at."""
    listed: bool = True
    """Otherwise it is followed only until it is quiet."""
    rotated: bool = False
    unread: bool = True
    partial: bool = False
    """It ends in a record that is not whole."""
    goal: int | None = None
    """While it is in the queue: how far it is read before the others have their turn."""
    serial: int = field(default_factory=count().__next__)

    @property
    def size(self) -> int:
        return self.seen[0] if self.seen else 0


class Piece(NamedTuple):
    file: Followed
    content: Content
    offset: int
    data: bytes
    """Whole lines with their ends, unless `last` or `overlong`."""
    last: bool
    """No more is waited for, so the data may end in the middle of a line."""
    overlong: bool
    """The data begins a line that is over the limit. The rest of that line will be skipped."""
    before: bytes


class Tail:
    def __init__(
        self,
        list_paths: Callable[[], Iterable[Path]],
        positions: Iterable[Position],
        warn: Callable[[Path, str], None],
        idle_secs: float = 120.0,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """A last line with no end is held back until its file has been idle for `idle_secs`."""
        self._list_paths = list_paths
        self._warn = warn
        self._idle_secs = idle_secs
        self._clock = clock
        self.files = [Followed(replace(position), clock()) for position in positions]
        self._queue = deque[Followed]()
        self._open: dict[Followed, Content] = {}
        self._copies: dict[Identity, tuple[int, float]] = {}
        self._refused: set[Path] = set()
        self._scan_at = self._busy_at = clock()
        self._scanned = False
        self._listing: dict[Identity, Found] = {}
        self._claimed: set[Identity] = set()
        self._floors: dict[bytes, int] = {}
        self._folders = Folders()

    def positions(self) -> list[Position]:
        return [replace(file.position) for file in self.files]

    def read(self) -> Piece | None:
        """The next lines of some file, older files first. They come again until `advance`."""
        if self._clock() >= self._scan_at:
            self.scan()
        while self._queue:
            file = self._queue[0]
            if file.goal is not None and (piece := self._piece(file, CHUNK_BYTES)):
                return piece
            self._queue.popleft().goal = None
        return None

    def widen(self, piece: Piece) -> Piece | None:
        """The same and more, for a record of many lines. None if there is no more for now."""
        wider = self._piece(piece.file, len(piece.data) * 2 + CHUNK_BYTES, len(piece.data))
        return wider if wider and len(wider.data) > len(piece.data) else None

    def advance(self, piece: Piece, used: int) -> None:
        """The first `used` bytes are delivered. With 0, the file rests until it changes."""
        file = piece.file
        if not used:
            file.goal, file.unread, file.partial = None, False, not piece.last
            self._queue.popleft()
            return
        self._move(file.position, piece.before, piece.data[:used])
        file.position.in_long_line = piece.overlong
        if file.goal is not None and file.position.offset >= file.goal:
            file.goal = self._goal(file)
            # One that seems to be at its end stays for the read that confirms it, while it is open.
            if file.goal != file.position.offset:
                self._queue.rotate(-1)

    def skip_to_end(self, file: Followed) -> None:
        """Pass over a file that has not been read, up to a last line that is not whole."""
        position = file.position
        with suppress(OSError, *GZIP_ERRORS):
            content = self._content(file)
            offset = 0 if content.compressed else max(file.size - CHUNK_BYTES, 0)
            position.offset, position.in_long_line = offset, offset > 0
            while piece := self._read_piece(file, CHUNK_BYTES, 0):
                self._move(position, piece.before, piece.data)

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1].close()

    def scan(self) -> None:
        """Look for new, grown and rotated files."""
        began, self._listing, self._folders = self._clock(), {}, Folders()
        for path in self._list_paths():
            try:
                status = os.stat(path)
            except FileNotFoundError:
                continue
            except OSError as error:
                self._tell_once(path, f"cannot be read, and is left until it can be: {error}")
                continue
            if stat.S_ISREG(status.st_mode):
                self._listing.setdefault(identity(status), (path, status))
        self._floors = {file.position.path: file.position.floor_ns for file in self.files}
        self._review()
        new = [found for key, found in self._listing.items() if key not in self._claimed]
        by_stem: dict[Path, list[Followed]] = {}
        for file in self.files if new else ():
            by_stem.setdefault(file.position.file.with_suffix(""), []).append(file)
        self._copies = {key: since for key, since in self._copies.items() if key in self._listing}
        for found in new:
            stems = stems_of(found[0]) if by_stem else ()
            namesakes = [file for stem in stems for file in by_stem.get(stem, ())]
            if not self._may_be_copy(found, namesakes):
                self._add(found)
        self._schedule()
        self._scanned, now = True, self._clock()
        self._busy_at = now if self._queue else self._busy_at
        took, still = now - began, now - self._busy_at
        rest = max(_SCAN_SECS, took / _BUSY_SCAN_SHARE, min(still / 4, took / _IDLE_SCAN_SHARE))
        self._scan_at = now + min(rest, _QUIET_SECS)

    def _review(self) -> None:
        """Find out what has become of each file that is followed."""
        stirred = [file for file in self.files if not self._is_untouched(file)]
        were = {file: (replace(file.position), file.listed) for file in stirred}
        # Those that are intact are claimed first, so that none is taken for another's copy.
        astray = {file: None for file in stirred if not self._is_intact(file)}
        self._claimed = {file.position.identity for file in self.files if file not in astray}
        for file in sorted(astray, key=lambda file: file.position.blank):
            self._close(file)
            if not self._find_again(file, in_place=not self._scanned):
                self._give_up(file)
        gone = set(were).difference(self.files)
        for file, (was, listed) in were.items():
            if listed and (file in astray or not file.listed):
                self._add_rotated(was, None if file in gone or was.blank else file.position)
            if file.position.path != was.path or file.listed != listed:
                file.rotated, file.changed_at = True, self._clock()

    def _is_untouched(self, file: Followed) -> bool:
        if not file.listed or not (found := self._listing.get(file.position.identity)):
            return False
        path, status = found
        same_name = file.position.path == os.fsencode(path)
        return same_name and file.seen == (status.st_size, status.st_mtime_ns)

    def _is_intact(self, file: Followed) -> bool:
        position = file.position
        found = self._listing.get(position.identity)
        file.listed = found is not None
        if found:
            position.path, status = os.fsencode(found[0]), found[1]
        elif file in self._open:
            status = self._open[file].stat()
        else:
            return False
        if file.seen == (status.st_size, status.st_mtime_ns):
            return True
        # An empty file would show no sign of being another's copy by now, or of having been
        # filled, copied and emptied. It has nothing to lose by starting anew.
        if found and position.blank:
            return False
        try:
            if not holds(content := self._content(file), position):
                return False
            position.head = fingerprint(content.read(0, PRINT_BYTES))
        except FileNotFoundError:
            return False
        except (OSError, *GZIP_ERRORS) as error:
            self._refuse(file, error)
        self._note(file, status)
        return True

    def _note(self, file: Followed, status: os.stat_result) -> None:
        file.seen, file.changed_at = (status.st_size, status.st_mtime_ns), self._clock()
        file.position.mtime_ns, file.unread = status.st_mtime_ns, status.st_size > 0

    def _find_again(self, file: Followed, in_place: bool) -> bool:
        position = file.position
        if file.listed and position.blank:
            return False
        if not (found := self._folders.search(position, self._claimed, in_place)):
            return False
        key = position.device, position.inode = identity(found[1])
        position.path, file.listed = os.fsencode(found[0]), key in self._listing
        position.head = fingerprint(self._folders.head(found[0]) or b"")
        self._claimed.add(key)
        self._note(file, found[1])
        return True

    def _give_up(self, file: Followed) -> None:
        position = file.position
        emptied = position.identity in self._listing
        if position.head[0] and (emptied or file.unread or file.partial):
            self._warn(
                position.file,
                f"was {'overwritten' if emptied else 'removed'}, and no copy is in its folder. "
                f"If it had more than the {position.offset:,} bytes that were read, that is lost.",
            )
        self._drop(file)

    def _add_rotated(self, was: Position, now: Position | None) -> None:
        """A name that was rotated more than once has had files that were never seen."""
        now_at = self._folders.by_inode(now) if now else []
        for found in self._folders.rotated_since(was, now_at[0][0] if now_at else None):
            key, head = identity(found[1]), self._folders.head(found[0]) or b""
            if head and key not in self._claimed and key not in self._listing:
                heads = (f.position for f in self.files if not f.listed and f.position.head[0])
                if not (is_compressed(found[0]) and any(starts_as(head, p) for p in heads)):
                    self._add(found)

    def _may_be_copy(self, found: Found, namesakes: list[Followed]) -> bool:
        """Then the original is about to be emptied or removed, and the copy takes its position."""
        path, status = found
        head = self._folders.head(path) or b""
        for file in namesakes:
            position = file.position
            fits = is_compressed(path) or status.st_size <= file.size
            alike = fits and position.head[0] and starts_as(head, position)
            if alike and len(path.name) > len(position.file.name):
                if self._copies.get(identity(status), (None,))[0] != status.st_size:
                    self._copies[identity(status)] = status.st_size, self._clock()
                waited = self._clock() - self._copies[identity(status)][1]
                return waited < _COPY_SECS or not file.listed
        return False

    def _add(self, found: Found) -> None:
        path, status = found
        if (head := self._folders.head(path)) is None:
            # An archive cannot be read while it is being written.
            settled = time.time() - status.st_mtime > _QUIET_SECS or not is_compressed(path)
            if settled and path.exists():
                self._tell_once(path, "cannot be read. It is left until it can be.")
            return
        position = Position(os.fsencode(path), status.st_ino, 0, status.st_dev, fingerprint(head))
        if position.path in self._floors:
            position.floor_ns = self._floors[position.path]
        elif earlier := self._folders.numbered(position):
            position.floor_ns = earlier[-1][2].st_mtime_ns
        file = Followed(position, self._clock(), listed=identity(status) in self._listing)
        file.rotated = is_compressed(path) or not file.listed
        self._note(file, status)
        self._claimed.add(position.identity)
        self.files.append(file)

    def _schedule(self) -> None:
        waiting = []
        for file in [file for file in self.files if file.goal is None]:
            if file.unread or (file.partial and self._is_due(file)):
                waiting.append(file)
            elif not file.listed and self._is_due(file):
                self._retire(file)
        for file in sorted(waiting, key=lambda file: (file.position.mtime_ns, not file.rotated)):
            file.goal = self._goal(file)
            self._queue.append(file)

    def _retire(self, file: Followed) -> None:
        """It is read and quiet. If it was compressed to a name that is listed, that is read too."""
        removed = file not in self._open or not self._open[file].stat().st_nlink
        self._close(file)
        if removed and self._find_again(file, in_place=False) and file.listed:
            return
        self._drop(file)
        for other in (each.position for each in self.files):
            if os.path.dirname(other.path) == os.path.dirname(file.position.path):
                other.floor_ns = max(other.floor_ns, file.position.mtime_ns)

    def _drop(self, file: Followed) -> None:
        file.goal = None
        self.files.remove(file)

    def _goal(self, file: Followed) -> int:
        return 1 << 62 if is_compressed(file.position.file) else file.size

    def _is_due(self, file: Followed) -> bool:
        """Whether it has been quiet for so long that no more is waited for."""
        secs = min(_QUIET_SECS, self._idle_secs) if file.rotated else self._idle_secs
        return self._clock() - file.changed_at >= (secs if file.listed else _QUIET_SECS)

    def _piece(self, file: Followed, size: int, beyond: int = 0) -> Piece | None:
        """With a line's end after the first `beyond` bytes, if there is one."""
        try:
            return self._read_piece(file, size, beyond)
        except FileNotFoundError:
            file.seen, self._scan_at = None, self._clock()
        except (OSError, *GZIP_ERRORS) as error:
            self._refuse(file, error)
        return None

    def _read_piece(self, file: Followed, size: int, beyond: int) -> Piece | None:
        position, content = file.position, self._content(file)
        while True:
            behind = min(position.offset, PRINT_BYTES)
            data = content.read(position.offset - behind, behind + size)
            before, data = data[:behind], data[behind:]
            if not content.compressed:
                self._verify(position, content, before)
            if unwanted := self._unwanted(position, before, data):
                self._move(position, before, data[:unwanted])
                position.in_long_line &= data[unwanted - 1] != ord("\n")
                continue
            at_end, end = len(data) < size, data.rfind(b"\n", beyond) + 1
            if end or at_end or len(data) - beyond > MAX_TUPLE_BYTES:
                break
            size = min(size * 4, beyond + MAX_TUPLE_BYTES + 1)
        unchanged = content.compressed or position.offset + len(data) == file.size
        last = at_end and unchanged and self._is_due(file)
        overlong = not end and not at_end
        if not data or not (end or last or overlong):
            file.unread, file.partial = False, bool(data)
            return None
        whole = data if last or overlong else data[:end]
        return Piece(file, content, position.offset, whole, last, overlong, before)

    def _verify(self, position: Position, content: Content, before: bytes) -> None:
        """After reading, so that what was read is known to follow what was read before."""
        head = content.read(0, PRINT_BYTES)
        tail = before[len(before) - position.tail[0] :]
        if not starts_as(head, position) or fingerprint(tail) != position.tail:
            raise FileNotFoundError
        position.head = fingerprint(head)

    def _unwanted(self, position: Position, before: bytes, data: bytes) -> int:
        if position.in_long_line:
            return data.find(b"\n") + 1 or len(data)
        # A writer that does not append leaves a hole of zeros when its file is emptied.
        return 0 if before.strip(b"\0") else len(data) - len(data.lstrip(b"\0"))

    def _move(self, position: Position, before: bytes, passed: bytes) -> None:
        position.offset += len(passed)
        position.tail = fingerprint((before + passed[-PRINT_BYTES:])[-PRINT_BYTES:])

    def _content(self, file: Followed) -> Content:
        """The files used last stay open, so that they can be read to the end if removed."""
        if not (content := self._open.pop(file, None)):
            if len(self._open) >= _MAX_OPEN_FILES:
                self._close(next((f for f in self._open if f.listed), next(iter(self._open))))
            content = Content(file.position.file)
            if identity(content.stat()) != file.position.identity:
                content.close()
                raise FileNotFoundError
        self._open[file] = content
        return content

    def _close(self, file: Followed) -> None:
        if content := self._open.pop(file, None):
            content.close()

    def _refuse(self, file: Followed, error: BaseException) -> None:
        self._close(file)
        path = file.position.file
        # A broken archive stays so until it changes. Anything else is tried with each scan.
        file.unread = not is_compressed(path)
        self._tell_once(path, f"cannot be read, and is left until it can be: {error}")

    def _tell_once(self, path: Path, problem: str) -> None:
        if path not in self._refused:
            self._refused.add(path)
            self._warn(path, problem)
