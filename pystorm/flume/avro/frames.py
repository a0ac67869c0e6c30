"""The frames of Avro's Netty transport: a serial, a count of buffers, and each with its length.

Memory follows the bytes that have come, never a size that is only declared.
"""

import zlib
from collections.abc import Callable
from struct import Struct

MAX_FRAME_BYTES = 64 << 20
MAX_BUFFERS = 1 << 17
"""Java cuts a payload into buffers of 8 kB."""
_INFLATE_BYTES = 1 << 18
_SMALL_BYTES = 1 << 16
_HEAD, _SIZE = Struct(">ii"), Struct(">i")
_PLAIN_OR_DEFLATED = "Check that both ends have the same compression-type."

Hold = Callable[[int], None]
"""Is told how many bytes a request takes by now, and may raise to refuse that."""


class ProtocolError(ConnectionError):
    """The peer has broken the protocol or a limit, so the connection is of no further use."""


class Framer:
    """One connection's frames. With a `level`, each direction is one zlib stream."""

    def __init__(self, level: int | None = None) -> None:
        self._deflater = None if level is None else zlib.compressobj(level)
        self._inflater = None if level is None else zlib.decompressobj()
        self._deflated = b""
        self._unread = memoryview(b"")
        self._pieces: list[memoryview | bytearray] = []
        """Of the payload. They are joined once: growing one buffer would cost several copies."""
        self._size = self._missing = 0
        """The payload's bytes so far, and those that its present buffer still lacks."""
        self._serial = 0
        self._buffers: int | None = None
        """How many of the frame's buffers are still to come, once its head is read."""

    @property
    def held(self) -> int:
        """The bytes of frames that have not been taken."""
        return len(self._deflated) + len(self._unread) + self._size

    def pack(self, serial: int, payload: bytes) -> bytes:
        frame = _HEAD.pack(serial, 1) + _SIZE.pack(len(payload)) + payload
        if self._deflater is None:
            return frame
        return self._deflater.compress(frame) + self._deflater.flush(zlib.Z_SYNC_FLUSH)

    def feed(self, data: bytes) -> None:
        if self._inflater:
            self._deflated += data
        else:
            self._add(data)

    def take(self, hold: Hold) -> tuple[int, bytes] | None:
        """The next whole frame's serial and payload. Little beyond it is inflated."""
        while not (frame := self._whole_frame()) and self._inflate():
            hold(self.held)
        return frame

    def _inflate(self) -> bool:
        if self._inflater is None:
            return False
        try:
            more = self._inflater.decompress(self._deflated, _INFLATE_BYTES)
        except zlib.error:
            raise ProtocolError(f"The data is no zlib stream. {_PLAIN_OR_DEFLATED}") from None
        if self._inflater.unused_data:
            raise ProtocolError("Data follows the end of the zlib stream.")
        self._deflated = self._inflater.unconsumed_tail
        self._add(more)
        return bool(more)

    def _add(self, data: bytes) -> None:
        self._unread = memoryview(b"".join([self._unread, data]) if self._unread else data)

    def _whole_frame(self) -> tuple[int, bytes] | None:
        if self._buffers is None:
            if not (head := self._next(_HEAD)):
                return None
            self._serial, self._buffers = head
            if not 0 <= self._buffers <= MAX_BUFFERS:
                raise ProtocolError(f"A frame has {self._buffers:,} buffers. {_PLAIN_OR_DEFLATED}")
        while self._fill() and self._buffers and (sized := self._next(_SIZE)):
            [self._missing], self._buffers = sized, self._buffers - 1
            if not 0 <= self._missing <= MAX_FRAME_BYTES - self._size:
                raise ProtocolError(
                    f"A buffer has {self._missing:,} bytes, but frames end at "
                    f"{MAX_FRAME_BYTES >> 20} MiB."
                )
        if self._missing or self._buffers:
            return None
        payload, self._pieces, self._size, self._buffers = b"".join(self._pieces), [], 0, None
        return self._serial, payload

    def _next(self, form: Struct) -> tuple[int, ...] | None:
        if len(self._unread) < form.size:
            return None
        numbers, self._unread = form.unpack_from(self._unread), self._unread[form.size :]
        return numbers

    def _fill(self) -> bool:
        """Returns whether the present buffer is whole."""
        piece, self._unread = self._unread[: self._missing], self._unread[self._missing :]
        self._size, self._missing = self._size + len(piece), self._missing - len(piece)
        if len(piece) >= _SMALL_BYTES:
            self._pieces.append(piece)
        elif self._pieces and isinstance(last := self._pieces[-1], bytearray):
            last += piece  # An object for each would take more than its bytes.
        elif piece:
            self._pieces.append(bytearray(piece))
        return not self._missing
