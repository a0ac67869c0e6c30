"""A bolt that writes its input to a folder of files."""

import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pystorm.connectors.files.rolling import OpenFile, publish_abandoned
from pystorm.formats.lines import FORMATS
from pystorm.topology.components import Bolt
from pystorm.topology.context import Context
from pystorm.topology.errors import InvalidTopology, PystormError
from pystorm.topology.tuples import Tuple


class FileSink(Bolt):
    """A tuple is acked once it is on disk. A file appears when it is whole: at `roll_bytes`, after
    `roll_secs`, or when the topology stops."""

    config = {"topology.tick.tuple.freq.secs": 1}

    def __init__(
        self,
        url: str | os.PathLike[str],
        format: str = "jsonl",
        roll_bytes: int = 128 << 20,
        roll_secs: float = 60,
    ) -> None:
        self.path = os.fspath(url).removeprefix("file://")
        if "://" in self.path:
            raise InvalidTopology("FileSink writes only to a local folder.")
        if format not in FORMATS:
            raise InvalidTopology(
                f"FileSink's format must be one of {list(FORMATS)}, not {format!r}."
            )
        self.format = format
        self.roll_bytes = roll_bytes
        self.roll_secs = roll_secs

    def check_for_cluster(self) -> None:
        if not self.path.startswith(("/", "~")):
            raise InvalidTopology(
                f"FileSink's path {self.path!r} is relative. On a cluster that is inside the "
                "shipped code, which supervisors delete. Give an absolute path."
            )

    def initialize(self, conf: Mapping[str, Any], context: Context) -> None:
        self._folder = Path(self.path).expanduser()
        self._label = str(context.task_index)
        self._file: OpenFile | None = None
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise PystormError(
                f"FileSink cannot make the folder {self.path!r}: {error.strerror}. Choose another."
            ) from None
        publish_abandoned(self._folder)

    def process_rows(self, rows: list[Any]) -> None:
        suffix, encode = FORMATS[self.format]
        lines = encode(rows)
        self._file = self._file or OpenFile(self._folder, self._label, suffix)
        self._file.append(lines)
        if self._file.size >= self.roll_bytes:
            self._roll()

    def process_tick(self, tup: Tuple) -> None:
        if self._file and time.monotonic() - self._file.opened_at >= self.roll_secs:
            self._roll()

    def cleanup(self) -> None:
        self._roll()

    def _roll(self) -> None:
        file, self._file = self._file, None
        if file:
            file.publish()
