"""Reads one task's share of one file, from where its marks end to the size that it has now."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from copy import copy
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from pystorm.connectors.files.content import CHUNK_BYTES
from pystorm.connectors.files.feed import Batch, letters_of
from pystorm.connectors.files.layout import Layout
from pystorm.connectors.files.marks import Mark, Proof, Share
from pystorm.formats.csv_header import NoHeaderYet
from pystorm.formats.records import TOO_LONG, BadRecord, Decoded, Decoder, FormatError, Warn
from pystorm.topology.errors import Halt
from pystorm.topology.limits import MAX_TUPLE_BYTES

_LINE_END = re.compile(rb"\r\n?|\n")
_LINE_BYTES = 4096
_ARROW_CHUNKS = 8
"""Arrow's rows cost so little that the calls for each chunk would outweigh them."""
_CHANGED = (
    "is not the file that was read before: it has been replaced or changed, and only appending "
    "is safe. Put it back, rename it to have it read as a new file, or start with --fresh. "
    "For a log that rotates, use follow=True."
)
_TORN = (
    "was not whole when an earlier run read it as the last, and this is its rest. "
    "For a file that is still being written, use follow=True."
)


class Scan:
    def __init__(self, path: Path, name: bytes, share: Share, layout: Layout, warn: Warn) -> None:
        self._path = path
        self._name = name
        self._share = share
        self._layout = layout
        self._warn = warn
        self._content = layout.open(path)
        self._stat = self._content.stat()
        self.by_bytes = self._content.plain and not layout.in_groups
        self._limit = self._stat.st_size if self.by_bytes else 1 << 62
        self._whole = self._digest(self._stat.st_size)
        self._covered = max((mark.proof.covered for mark in share.marks), default=0)
        self._chunk_bytes = CHUNK_BYTES * (_ARROW_CHUNKS if layout.arrow else 1)
        self._begun = self._done = False
        self._offset = 0
        self._skip: Callable[[], int] = lambda: 0
        self.fraction = 0.0

    def close(self) -> None:
        self._content.close()

    def batches(self) -> Iterator[Batch | None]:
        """None: a pipe has nothing for now."""
        for covered, digest in {(m.proof.covered, m.proof.digest) for m in self._share.marks}:
            if covered > self._stat.st_size or self._digest(covered) != digest:
                raise FormatError(_CHANGED)
        self._begun = True
        if self._layout.in_groups:
            yield from self._row_groups()
        else:
            while self._awaits_head():
                yield None
            if decoder := self._decoder():
                yield from self._lines(decoder)
        self._done, self._skip = True, lambda: 0

    def mark(self) -> Mark | None:
        if not self._begun:
            return None
        size, share = self._stat.st_size, self._share
        covered = self._covered if self.by_bytes and not self._done else size
        digest = self._whole if covered == size else self._digest(covered)
        self._check_unchanged()
        proof = Proof(covered, digest, size, self._stat.st_mtime_ns)
        return Mark(
            self._name, share.tasks, share.turn, self._offset, self._skip(), self._done, proof
        )

    def _decoder(self) -> Decoder | None:
        return self._layout.decoder(self._content, lone_cr=True, warn=self._warn)

    def _awaits_head(self) -> bool:
        with suppress(NoHeaderYet):
            if self._content.awaited and self._through_line(0, 0)[0] and self._decoder():
                return False
        return self._content.awaited

    def _digest(self, size: int) -> int:
        return self._content.digest(size) if self._content.regular else 0

    def _check_unchanged(self) -> None:
        then, now = self._stat, self._content.stat()
        touched = (now.st_size, now.st_mtime_ns) != (then.st_size, then.st_mtime_ns)
        if touched and self._digest(then.st_size) != self._whole:
            raise FormatError(_CHANGED)

    def _row_groups(self) -> Iterator[Batch]:
        if not self._stat.st_size:
            return
        decoder = self._layout.group_decoder(self._content, self._warn)
        groups, share = len(decoder.group_rows), copy(self._share)
        share.marks = [self._reopened(mark, decoder) for mark in share.marks]
        while (place := share.next_unread(self._offset))[0] < groups:
            group, row = place
            self.fraction = group / groups
            before = sum(decoder.group_rows[:group])
            for columns, bad, used in decoder.decode(group, row):
                self._check_unchanged()
                batch = Batch(self._name, columns)
                for line, record, reason, _ in bad:
                    where = f"{self._path}, row {before + row + line + 1:,}"
                    batch.letters.append((record, f"{where}, {reason}"))
                self._stand(group, row, batch)
                yield batch
                row += used
            self._offset = group + 1
        self._offset = groups

    def _reopened(self, mark: Mark, decoder: Any) -> Mark:
        """What was appended to a finished file may have joined its last group."""
        if not (mark.done and mark.offset and mark.proof.covered < self._stat.st_size):
            return mark
        last = mark.offset - 1
        return replace(mark, offset=last, skip=decoder.rows_within(last, mark.proof.covered))

    def _lines(self, decoder: Decoder) -> Iterator[Batch | None]:
        share, at, owed = self._share, decoder.start, 0
        while True:
            wanted, skip = share.next_unread(at)
            if wanted >= self._limit:
                self._offset = self._limit
                return
            if wanted > at:
                batch = Batch()
                self._stand(at, 0, batch)
                at = self._approach(decoder, at, wanted, batch)
                yield batch
                if at < wanted and not self._read(at, 1):
                    break
                continue
            data, decoded = self._records(decoder.decode, at, share.block_end(at))
            if not decoded.used and self._content.awaited:
                yield None
                continue
            if not data:
                break
            self._check_unchanged()
            self._covered = max(self._covered, at + decoded.used)
            self.fraction = min(self._raw_offset(at) / max(self._stat.st_size, 1), 1)
            batch = Batch(self._name, decoded.columns, self._letters(decoded.bad, at, data))
            batch.taken = max(skip, owed)
            self._stand(at, 0, batch)
            yield batch
            at, owed = at + decoded.used, batch.taken - len(batch)
        self._offset = at

    def _stand(self, offset: int, skip: int, batch: Batch) -> None:
        self._offset, self._skip = offset, lambda: skip + batch.taken

    def _approach(self, decoder: Decoder, at: int, wanted: int, batch: Batch) -> int:
        """Pass over records that are read, or are another task's. Returns where a later starts."""
        known = self._share.boundary_before(wanted) if decoder.spans_lines else wanted
        if known <= at:
            return at + self._records(decoder.skim, at, wanted)[1].used
        rest = self._through_line(known - 1, known - 1)[0][1:]
        if rest.strip() and known == wanted and self._share.ended_at(known):
            torn = BadRecord(0, rest.decode(self._layout.encoding, "replace").rstrip(), _TORN)
            batch.letters = self._letters([torn], known, rest)
        return known + len(rest)

    def _records(self, decode: Callable[..., Decoded], at: int, end: int) -> tuple[bytes, Decoded]:
        """At least one whole record, if one has come, and none that starts from `end` on."""
        data, last = self._through_line(at, min(at + self._chunk_bytes, end) - 1)
        decoded = decode(data, last)
        while data and not decoded.used:
            had = len(data)
            data, last = self._through_line(at, at + min(2 * had, MAX_TUPLE_BYTES))
            if len(data) == had and self._content.awaited:
                break
            decoded = decode(data, last or len(data) > MAX_TUPLE_BYTES, one=True)
        return data, decoded

    def _through_line(self, start: int, within: int) -> tuple[bytes, bool]:
        """From `start` through the line that has the byte `within`, and if that is the last."""
        extra = _LINE_BYTES
        while True:
            size = within - start + extra
            data = self._read(start, size)
            found = _LINE_END.search(data, within - start)
            # A CR at the very end may be half of a CRLF.
            whole = found and found.end() < len(data)
            end = found.end() if found and whole else len(data)
            if end > MAX_TUPLE_BYTES:
                self._check_length(start, data[:end], within - start)
            if whole or len(data) < size:
                return data[:end], not (whole or self._content.awaited)
            extra *= 4

    def _check_length(self, start: int, data: bytes, within: int) -> None:
        begins = max(data.rfind(b"\n", 0, within), data.rfind(b"\r", 0, within)) + 1
        if len(data) - begins > MAX_TUPLE_BYTES:
            raise Halt(self._letters([BadRecord(0, b"", TOO_LONG)], start + begins, b"")[0][1])

    def _read(self, offset: int, size: int) -> bytes:
        return self._content.read(offset, max(min(size, self._limit - offset), 0))

    def _raw_offset(self, at: int) -> int:
        content = self._content
        if content.plain or not content.regular:
            return at
        return content.file.tell()

    def _letters(self, bad: list[BadRecord], at: int, data: bytes) -> list[tuple[object, str]]:
        letters = letters_of(bad, self._path, self._content, at, data)
        for each, (_, message) in zip(bad, letters, strict=True):
            if each.misencoded:
                raise Halt(message)
        return letters
