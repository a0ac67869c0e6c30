"""A connection for large answers, which are received in place.

aiokafka connects and logs in. Its own reading would copy each byte four times, and wake up for
every 256 kB.
"""

import asyncio
import mmap
import struct
from typing import Any

from aiokafka.conn import AIOKafkaConnection
from aiokafka.protocol.admin import ApiVersionRequest

_SIZE = struct.Struct(">I")
_LEAST_BYTES = 64 << 10


class BulkConnection(asyncio.BufferedProtocol):
    """It takes one request at a time, and is of no more use once one has failed."""

    def __init__(self, connection: Any, transport: Any, versions: Any, options: Any) -> None:
        self._connection, self._transport = connection, transport
        self._versions = {key: (low, high) for key, low, high in versions.api_versions}
        self._client, self._patience = options["client_id"], options["request_timeout_ms"] / 1000
        self._buffer: Any = mmap.mmap(-1, _LEAST_BYTES, mmap.MAP_PRIVATE)
        self._filled = 0
        self._news = asyncio.Event()
        self._lost = asyncio.get_running_loop().create_future()
        transport.set_protocol(self)

    @classmethod
    async def open(cls, host: str, port: int, **options: Any) -> "BulkConnection":
        connection = AIOKafkaConnection(host, port, **options)
        _, writer = await connection.connect()
        try:
            versions = await connection.send(ApiVersionRequest())
            if not connection.connected():
                raise ConnectionResetError
        except BaseException:
            connection.close()
            raise
        return cls(connection, writer.transport, versions, options)

    async def send(self, request: Any) -> Any:
        asked = request.prepare(self._versions)
        message = asked.build_request_header(0, self._client).encode() + asked.encode()
        try:
            if not self._transport.is_closing():
                self._filled = 0
                self._news.clear()
                self._transport.write(_SIZE.pack(len(message)) + message)
                async with asyncio.timeout(self._patience):
                    await self._news.wait()
            if self._transport.is_closing():
                raise ConnectionResetError
        except BaseException:
            self.close()
            raise
        self._buffer.seek(_SIZE.size)
        asked.parse_response_header(self._buffer)
        return asked.RESPONSE_TYPE.decode(self._buffer)

    def close(self) -> "asyncio.Future[None]":
        self._connection.close()
        return asyncio.shield(self._lost)

    def get_buffer(self, sizehint: int) -> memoryview:
        return memoryview(self._buffer)[self._filled :]

    def buffer_updated(self, nbytes: int) -> None:
        self._filled += nbytes
        if self._filled < _SIZE.size:
            return
        whole = _SIZE.size + _SIZE.unpack_from(self._buffer)[0]
        # There is always room to spare, as asyncio needs some even to learn of the end.
        if not whole < len(self._buffer) <= max(4 * whole, _LEAST_BYTES):
            received = self._buffer[: self._filled]
            self._buffer = mmap.mmap(-1, max(2 * whole, _LEAST_BYTES), mmap.MAP_PRIVATE)
            self._buffer.write(received)
        if self._filled >= whole:
            self._news.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self._lost.set_result(None)
        self._news.set()
