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
        self._unread = bytearray()
        self._payload = bytearray()
        self._serial = 0
        self._buffers: int | None = None
        """How many of the frame's buffers are still to come, once its head is read."""

    @property
    def held(self) -> int:
        """The bytes of frames that have not been taken."""
        return len(self._deflated) + len(self._unread) + len(self._payload)

    def pack(self, serial: int, payload: bytes) -> bytes:
        frame = _HEAD.pack(serial, 1) + _SIZE.pack(len(payload)) + payload
        if self._deflater is None:
            return frame
        return self._deflater.compress(frame) + self._deflater.flush(zlib.Z_SYNC_FLUSH)

    def feed(self, data: bytes) -> None:
        if self._inflater:
            self._deflated += data
        else:
            self._unread += data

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
        self._unread += more
        return bool(more)

    def _whole_frame(self) -> tuple[int, bytes] | None:
        unread = self._unread
        if self._buffers is None:
            if len(unread) < _HEAD.size:
                return None
            self._serial, self._buffers = _HEAD.unpack_from(unread)
            if not 0 <= self._buffers <= MAX_BUFFERS:
                raise ProtocolError(f"A frame has {self._buffers:,} buffers. {_PLAIN_OR_DEFLATED}")
            del unread[: _HEAD.size]
        while self._buffers:
            if len(unread) < _SIZE.size:
                return None
            [size] = _SIZE.unpack_from(unread)
            if not 0 <= size <= MAX_FRAME_BYTES - len(self._payload):
                raise ProtocolError(
                    f"A buffer has {size:,} bytes, but frames end at {MAX_FRAME_BYTES >> 20} MiB."
                )
            if len(unread) < (end := _SIZE.size + size):
                return None
            self._payload += memoryview(unread)[_SIZE.size : end]
            del unread[:end]
            self._buffers -= 1
        payload, self._payload, self._buffers = bytes(self._payload), bytearray(), None
        return self._serial, payload
