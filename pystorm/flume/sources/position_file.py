"""A JSON file in which one source at a time keeps how far it has got."""

import fcntl
import json
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

import msgspec

from pystorm.flume.source import Source
from pystorm.storage.folder import Folder, make_folder
from pystorm.topology.errors import PystormError

T = TypeVar("T")


def own_name(source: Source, prefix: str) -> str:
    return quote(f"{prefix}.{source.topology_name}.{source.component_name}.json", safe="")


def read_entries(path: Path, kind: type[T]) -> list[T] | None:
    """None if there is no such file, or it is as empty as Flume leaves it at first."""
    try:
        # The standard library's reader, because a file's name need not be Unicode.
        data = path.read_bytes()
        return msgspec.convert(json.loads(data), list[kind]) if data.strip() else None  # type: ignore[valid-type]
    except FileNotFoundError:
        return None
    except (OSError, ValueError, RecursionError, msgspec.ValidationError) as error:
        raise PystormError(
            f"The position file {path} cannot be read: {error}. Repair it, or remove it to read "
            "the files from their starts."
        ) from None


class PositionFile:
    def __init__(self, path: Path, source: Source, key: str) -> None:
        """`key` is the setting that chooses the path."""
        self.path = path
        self._source = source
        self._written: list[Any] | None = None
        self._failing = False
        try:
            make_folder(path.parent)
            self._lock = open(path.with_name(f".{path.name}.lock"), "wb")  # noqa: SIM115
        except OSError as error:
            raise PystormError(f"{path} cannot be written: {error.strerror}. Set {key}.") from None
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._lock.close()
            raise PystormError(
                f"Another source keeps its positions in {path}. Stop it, or set {key}."
            ) from None

    def write(self, entries: list[Any]) -> None:
        """A failure can only make lines come twice, so the source goes on."""
        if entries == self._written:
            return
        try:
            data = json.dumps(msgspec.to_builtins(entries), separators=(",", ":")).encode()
            Folder(self.path.parent).write(self.path.name, data)
            self._written, self._failing = entries, False
        except OSError as error:
            if not self._failing:
                self._source.logger.warning("%s cannot be written: %s.", self.path, error.strerror)
            self._failing = True

    def close(self) -> None:
        self._lock.close()
