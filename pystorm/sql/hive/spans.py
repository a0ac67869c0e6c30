"""Lines and fields as offsets into a piece's bytes. Only fields that a query uses are copied."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

Offsets = NDArray[np.int64]
Flags = NDArray[np.bool_]
Bytes = NDArray[np.uint8]

LF = 10
_MOST_DIGITS = 8
_BLOCK_BYTES = 1 << 20
"""What is made of this many bytes stays in the processor's cache."""


def keep_freed_memory() -> None:
    """Once glibc has seen a block this large freed, it reuses smaller ones. Otherwise each piece
    is parsed in fresh pages, and a third of the time goes on page faults."""
    np.empty(30 << 20, np.uint8)


def _blocks(data: Bytes) -> list[Bytes]:
    return [data[at : at + _BLOCK_BYTES] for at in range(0, len(data) or 1, _BLOCK_BYTES)]


def positions(data: Bytes, byte: int) -> Offsets:
    found = (np.flatnonzero(block == byte) for block in _blocks(data))
    return np.concatenate([each + number * _BLOCK_BYTES for number, each in enumerate(found)])


def bitmap(data: Bytes, low: int, high: int) -> Bytes:
    """A bit for each byte: whether it is in the range, which may go round from 255 to 0."""
    found = (
        block == low if low == high else block - np.uint8(low) <= (high - low) % 256
        for block in _blocks(data)
    )
    return np.concatenate([np.packbits(each, bitorder="little") for each in found])


def _line_ends(data: Bytes) -> Offsets:
    """Searching a bitmap is quicker, where no two are as close as to share a byte of it."""
    bits = bitmap(data, LF, LF)
    at = np.flatnonzero(bits != 0)
    found = bits.take(at)
    below = found - 1
    return positions(data, LF) if (found & below).any() else at * 8 + np.bitwise_count(below)


def flags(booleans: Any) -> Flags:
    """NULL is false."""
    return booleans.fill_null(False).to_numpy(zero_copy_only=False)  # type: ignore[no-any-return]


def is_plain(text: bytes) -> bool:
    """ASCII without a CR. This takes one pass, and other threads run meanwhile."""
    blocks = _blocks(np.frombuffer(text, np.uint8))
    return all((block ^ ord("\r")).view(np.int8).min(initial=1) > 0 for block in blocks)


def is_utf8(data: bytes) -> bool:
    whole = Spans(np.frombuffer(data, np.uint8), np.array([0]), np.array([len(data)]))
    try:
        whole.texts_and_gaps().validate(full=True)
    except pa.ArrowInvalid:
        return False
    return True


@dataclass(frozen=True)
class Spans:
    data: Bytes
    starts: Offsets
    ends: Offsets
    present: Flags | None = None
    """False for a NULL, whose offsets mean nothing."""

    @classmethod
    def lines(cls, text: bytes) -> Self:
        data = np.frombuffer(text, np.uint8)
        ends = _line_ends(data)
        return cls(data, np.concatenate([[0], ends + 1])[:-1], ends)

    @classmethod
    def of(cls, texts: Any) -> Self:
        """An Arrow array of strings."""
        present = flags(texts.is_valid()) if texts.null_count else None
        if texts.null_count == len(texts):
            nowhere = np.zeros(len(texts), np.int64)
            return cls(np.zeros(1, np.uint8), nowhere, nowhere, present)
        _, offsets, data = texts.buffers()
        bounds = np.frombuffer(offsets, np.int32, len(texts) + 1, 4 * texts.offset).astype(np.int64)
        return cls(np.frombuffer(data, np.uint8), bounds[:-1], bounds[1:], present)

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, rows: Any) -> Self:
        present = None if self.present is None else self.present[rows]
        return replace(self, starts=self.starts[rows], ends=self.ends[rows], present=present)

    def binary(self) -> Any:
        """As an Arrow array. The spans that are present must be in order."""
        count, present = len(self), self.present
        if present is not None and present.all():
            present = None
        offsets = np.zeros(2 * count + 1, np.int32)
        offsets[1::2], offsets[2::2] = self.starts, self.ends
        if present is not None:
            offsets[1:][~present.repeat(2)] = 0
            np.maximum.accumulate(offsets, out=offsets)
        # The data as one array without a copy: every other value is a gap between two spans.
        buffers = [None, pa.py_buffer(offsets), pa.py_buffer(self.data)]
        both = pa.Array.from_buffers(pa.binary(), 2 * count, buffers)
        wanted = np.arange(1, 2 * count, 2, dtype=np.int32)
        return both.take(pa.array(wanted, mask=None if present is None else ~present))

    def digits(self) -> Any:
        """As Arrow integers, if each that is present is one to eight digits. Otherwise None."""
        sizes = self.ends - self.starts
        if self.present is not None:
            sizes *= self.present
        longest = sizes.max(initial=0)
        count = len(self) if self.present is None else np.count_nonzero(self.present)
        if longest > _MOST_DIGITS or np.count_nonzero(sizes) < count:
            return None
        total, sizes, at = np.zeros(len(self), np.int32), sizes.astype(np.uint8), self.ends - 1
        for place in range(longest):
            digit = (self.data.take(at, mode="clip") - ord("0")) * (sizes > place)
            if digit.max() > 9:
                return None
            total += digit * np.int32(10**place)
            at -= 1
        valid = None
        if self.present is not None:
            valid = pa.py_buffer(np.packbits(self.present, bitorder="little"))
        return pa.Array.from_buffers(pa.int32(), len(self), [valid, pa.py_buffer(total)])

    def texts_and_gaps(self) -> Any:
        """Each span with all that follows it up to the next. This copies nothing."""
        offsets = np.append(self.starts, self.ends[-1]).astype(np.int32)
        buffers = [None, pa.py_buffer(offsets), pa.py_buffer(self.data)]
        return pa.Array.from_buffers(pa.string(), len(self), buffers)

    def texts(self) -> Any:
        return self.binary().view(pa.string())
