"""The sinks that roll by time alone: file_roll, and Flume 0.9's collectorSink."""

import os
import threading
import time
from datetime import datetime
from typing import Literal

from pystorm.flume.keys import BadArgument, Key, Keys, checking, millis, positive
from pystorm.flume.sinks.buckets import BucketSink, Rules
from pystorm.flume.sinks.escapes import Places, check_prefix
from pystorm.flume.sinks.layouts import Text, Wrapped
from pystorm.flume.sinks.location import locate

_RETRY_SECS = 5


class FileRollSink(BucketSink):
    """Writes lines to a local directory. A file has its final name from the start."""

    keys = Keys(
        directory="sink.directory",
        roll_secs="sink.rollInterval",
        batch_size=Key("sink.batchSize", positive, also="batchSize"),
        prefix="sink.pathManager.prefix",
        extension="sink.pathManager.extension",
        path_manager="sink.pathManager",
        serializer="sink.serializer",
        append_newline="sink.serializer.appendNewline",
    )

    def __init__(
        self,
        directory: str,
        *,
        roll_secs: float = 30,
        batch_size: int = 10_000,
        prefix: str = "",
        extension: str = "",
        path_manager: Literal["DEFAULT"] = "DEFAULT",
        serializer: Literal["TEXT"] = "TEXT",
        append_newline: bool = True,
    ) -> None:
        self._pattern, self._suffix = prefix.replace("%", "%%"), extension and f".{extension}"
        if "://" in directory:
            raise BadArgument("directory", "must be a local path. The hdfs sink takes URLs.")
        for argument, part in (("prefix", prefix), ("extension", extension)):
            if "/" in part:
                raise BadArgument(argument, "is part of a file's name, so it cannot hold /.")
        with checking("prefix"):
            check_prefix(self._pattern)
        self.root = os.path.abspath(os.path.expanduser(directory))
        self.rules = Rules(roll_secs, retry_secs=_RETRY_SECS)
        self.layout = Text(append_newline)
        self.batch_size = batch_size

    def places(self) -> Places:
        return Places(f"{self._pattern}{round(self.now() * 1000)}")

    def first_number(self, now_millis: int) -> int:
        return 1

    def name_parts(self, place: str, now_millis: int) -> tuple[str, str]:
        return f"{place}-", self._suffix


class CollectorSink(BucketSink):
    """Takes the paths and escapes of the hdfs sink, and names files as Flume 0.9 does."""

    keys = Keys(path="path", prefix="prefix", roll_secs=Key("rollMillis", millis), format="format")
    batch_size = 10_000
    in_use_prefix, in_use_suffix = "_", ".tmp"

    def __init__(
        self,
        path: str,
        prefix: str = "",
        roll_secs: float = 30,
        format: Literal["raw", "json", "avrojson"] = "raw",
    ) -> None:
        with checking("path"):
            self.root, folders = locate(path)
        with checking("prefix"):
            check_prefix(prefix)
        self._pattern = f"{folders}/{prefix}"
        self.rules = Rules(roll_secs, retry_secs=_RETRY_SECS)
        self.layout = Text() if format == "raw" else Wrapped(bytewise=format == "avrojson")

    def places(self) -> Places:
        return Places(self._pattern, forbidden=":" if self.root.startswith("hdfs://") else "")

    def first_number(self, now_millis: int) -> int:
        return threading.get_native_id()

    def name_parts(self, place: str, now_millis: int) -> tuple[str, str]:
        at = datetime.fromtimestamp(now_millis // 1000).astimezone()
        return f"{place}{at:%Y%m%d-%H%M%S}{now_millis % 1000:03}{at:%z}.{time.monotonic_ns()}.", ""
