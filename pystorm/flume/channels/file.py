"""A channel whose events are on the disk before their put commits."""

import fcntl
import logging
import os
from contextlib import ExitStack
from pathlib import Path

from pystorm.flume.channels.channel import Channel, Piece
from pystorm.flume.channels.log import Log
from pystorm.flume.channels.progress import Progress
from pystorm.flume.events import Events
from pystorm.flume.keys import Key, Keys, positive
from pystorm.flume.outlet import Receipt, Refused
from pystorm.storage.folder import make_folder
from pystorm.topology.errors import PystormError

logger = logging.getLogger("pystorm.flume")

_TAKE_BYTES = 16 << 20


class FileChannel(Channel):
    keys = Keys(
        capacity=Key("capacity", positive),
        transaction_capacity=Key("transactionCapacity", positive),
        keep_alive="keep-alive",
        checkpoint_dir="checkpointDir",
        data_dirs="dataDirs",
        reserve_bytes="minimumRequiredSpace",
        tuning="checkpointInterval checkpointOnClose maxFileSize useDualCheckpoints "
        "backupCheckpointDir compressBackupCheckpoint use-log-replay-v1 use-fast-replay "
        "fsyncPerTransaction fsyncInterval write-timeout",
        unsupported="encryption.*",
    )
    transaction_capacity = 10_000

    def __init__(
        self,
        capacity: int = 1_000_000,
        transaction_capacity: int | None = None,
        keep_alive: float = 3,
        checkpoint_dir: str | None = None,
        data_dirs: str | None = None,
        reserve_bytes: int | None = None,
    ) -> None:
        super().__init__(capacity, transaction_capacity, keep_alive)
        self._checkpoint_dir = checkpoint_dir
        self._data_dirs = [each.strip() for each in (data_dirs or "").split(",") if each.strip()]
        self._reserve_bytes = reserve_bytes
        self._resources = ExitStack()

    def open(self, agent: str, name: str) -> None:
        super().open(agent, name)
        usual = f"~/.flume/file-channel/{agent}/{name}"
        given = [
            self._checkpoint_dir or f"{usual}/checkpoint",
            *(self._data_dirs or [f"{usual}/data"]),
        ]
        checkpoint, *data = (Path(each).expanduser().resolve() for each in given)
        try:
            with ExitStack() as stack:
                for folder in dict.fromkeys([checkpoint, *data]):
                    self._lock(folder, stack)
                self._progress = Progress(checkpoint / "delivered")
                stack.callback(self._progress.close)
                self._log = Log(list(dict.fromkeys(data)), self._progress, self._reserve_bytes)
                stack.callback(self._log.close)
                self._resources = stack.pop_all()
        except OSError as error:
            raise PystormError(f"Channel {name!r} cannot use its directories: {error}") from None
        self.size = self._log.undelivered()

    def close(self) -> None:
        super().close()
        with self._changed:
            self._resources.close()

    def _lock(self, folder: Path, stack: ExitStack) -> None:
        make_folder(folder)
        descriptor = os.open(folder, os.O_RDONLY)
        stack.callback(os.close, descriptor)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise PystormError(
                f"Channel {self.name!r} cannot start: {folder} is locked by another channel or "
                "agent. Stop that one, or give this one its own checkpointDir and dataDirs."
            ) from None
        if any(folder.glob("log-*.meta")):
            logger.warning(
                "%s holds files of Apache Flume's own format. They are left as they are: let "
                "Flume deliver any events in them.",
                folder,
            )

    def _store(self, events: Events, receipt: Receipt | None) -> None:
        try:
            self._log.append(events)
        except OSError as error:
            with self._changed:
                if not self._closed:
                    self._log.reclaim()
            raise Refused(f"Channel {self.name!r} cannot write: {error}") from None

    def _load(self, most: int) -> None:
        room = _TAKE_BYTES
        for piece in self._ready:
            if (most := most - (piece.end - piece.start)) <= 0:
                return
        while most > 0 and room > 0 and not self._closed and (found := self._log.read()):
            first, events, size, lost = found
            self.size -= lost
            for start, end in self._progress.missing(first, first + len(events)):
                self._ready.append(Piece(first, start - first, end - first, events, stored=True))
                most -= end - start
                room -= size

    def _forget(self, pieces: list[Piece]) -> None:
        self._log.delivered(
            [(each.base + each.start, each.base + each.end) for each in pieces if each.stored]
        )
