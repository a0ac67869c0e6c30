"""Bundles on one host's disk, by their hash. No daemon looks inside one to run it."""

import hashlib
import re
import time
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

from pystorm.cluster.keys import Keys
from pystorm.cluster.rpc import Connection
from pystorm.cluster.store import Unavailable
from pystorm.storage.folder import Folder
from pystorm.topology.errors import PystormError

_TRANSFER_SECS = 120
# A bundle is stored before the record that refers to it.
_MIN_AGE_SECS = 120


class CodeStore:
    def __init__(self, path: Path) -> None:
        self._folder = Folder(path)

    def add(self, bundle: bytes) -> str:
        code = hashlib.sha256(bundle).hexdigest()
        self._folder.write(code, bundle)
        return code

    def has(self, code: str) -> bool:
        return bool(re.fullmatch("[0-9a-f]{64}", code)) and (self._folder.path / code).exists()

    def read(self, code: str) -> bytes:
        if not self.has(code):
            raise Unavailable("This host does not have that code.")
        return self._folder.read(code)

    def fetch(self, code: str, keys: Keys, holders: Iterable[str]) -> None:
        for address in holders:
            with suppress(PystormError), Connection(keys, address) as connection:
                if (
                    self.add(connection.call("get_code", bytes, code=code, timeout=_TRANSFER_SECS))
                    == code
                ):
                    return
        raise Unavailable("No Nimbus that can be reached has the topology's code.")

    def keep_only(
        self, wanted: Collection[str], age_secs: float, fresh_secs: float = _MIN_AGE_SECS
    ) -> None:
        for code in set(self._folder.names()).difference(wanted):
            with suppress(FileNotFoundError):
                if time.time() - (self._folder.path / code).stat().st_mtime > max(
                    age_secs, fresh_secs
                ):
                    self._folder.delete(code)
