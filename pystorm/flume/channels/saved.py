"""Events that a channel had only in memory when its agent stopped, kept for the next start."""

import fcntl
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO
from urllib.parse import quote

from xxhash import xxh3_64_hexdigest

from pystorm.flume.channels import records
from pystorm.flume.channels.channel import Channel, Piece
from pystorm.flume.outlet import Receipt
from pystorm.storage.folder import Folder
from pystorm.topology.errors import PystormError


class Saved:
    """A file stays, locked, until its events are all delivered or in a newer file.

    Unrelated agents often have the same names. So a file is a channel's own only if it has one of
    its `names` and also one of its `origins`, which tell where its events come from.
    """

    def __init__(
        self, folder: Path, channel: Channel, names: Sequence[str], origins: Sequence[str]
    ) -> None:
        self._folder, self._channel = folder, channel
        self._names = [quote(name, safe="") for name in names]
        self._origins = [xxh3_64_hexdigest(os.fsencode(origin)) for origin in origins]
        self._held: list[BinaryIO] = []

    def restore(self) -> int:
        """Put them back in the channel. Returns how many."""
        batches = []
        for path in sorted(self._folder.glob("*.events")):
            marks = set(path.stem.split("+"))
            if marks & set(self._names) and marks & set(self._origins) and (file := _locked(path)):
                self._held.append(file)
                at, size = 0, path.stat().st_size
                while record := records.read(file.fileno(), at, size):
                    batches.append(records.decode(record.payload))
                    at = record.end
                if at < size:
                    raise PystormError(f"{path} is damaged at byte {at}. Move it away to start.")
        held = self._held[:]
        receipt = Receipt(lambda: _delete(held))
        for events in batches:
            self._channel.carry(events, receipt)
        return sum(map(len, batches))

    def save(self, pieces: Sequence[Piece]) -> None:
        earlier = self._held[:]
        if pieces:
            payloads = (records.encode(piece.events) for piece in pieces)
            name = "+".join([f"{time.time_ns():020}", *self._names, *self._origins]) + ".events"
            data = b"".join(records.head(0, payload) + payload for payload in payloads)
            Folder(self._folder).write(name, data)
            self._held += filter(None, [_locked(self._folder / name)])
        _delete(earlier)

    def close(self) -> None:
        for file in self._held:
            file.close()


def unclaimed(folder: Path) -> list[Path]:
    found = []
    for path in sorted(folder.glob("*.events")):
        if file := _locked(path):
            file.close()
            found.append(path)
    return found


def _locked(path: Path) -> BinaryIO | None:
    with suppress(FileNotFoundError):
        file = open(path, "rb")  # noqa: SIM115
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return file
        except BlockingIOError:
            file.close()
    return None


def _delete(files: list[BinaryIO]) -> None:
    for file in files:
        with suppress(OSError, ValueError), file:
            os.unlink(file.name)
