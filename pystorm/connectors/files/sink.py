"""A bolt that writes its input to a folder of files."""

import math
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

from pystorm.connectors.files import staging
from pystorm.connectors.files.rolling import Damaged, Roller, Staged
from pystorm.connectors.files.staging import Draft
from pystorm.formats.encoder import Encoder
from pystorm.formats.encoders import ENCODERS
from pystorm.storage.store import local_path
from pystorm.storage.urls import open_volume, remote_scheme
from pystorm.storage.volume import Volume
from pystorm.topology.components import Bolt
from pystorm.topology.context import Context
from pystorm.topology.errors import Halt, InvalidTopology, PystormError, did_you_mean
from pystorm.topology.retry import Reject
from pystorm.topology.secret import Secret, redact
from pystorm.topology.tuples import Tuple

_VERSION = 1
_SALVAGE_EVERY_SECS = 60
_LONGEST_ROLL_SECS = 10**9


class FileSink(Bolt):
    """A file appears when it is whole: at `roll_bytes`, after `roll_secs`, or when the topology
    ends. Rows are written at least once in acked mode, and exactly once in checkpointed mode."""

    config = {"topology.tick.tuple.freq.secs": 1}
    works_without_checkpoints = True
    partitioned = True

    def __init__(
        self,
        url: str | os.PathLike[str],
        format: str = "jsonl",
        roll_bytes: int = 128 << 20,
        roll_secs: float | timedelta = 60,
        *,
        schema: Any = None,
        spreadsheet: bool = False,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        self.url, self.format = os.fspath(url), format
        self.roll_bytes = roll_bytes
        self.roll_secs = (
            roll_secs.total_seconds() if isinstance(roll_secs, timedelta) else roll_secs
        )
        self._storage_options = dict(storage_options or {})
        self._format_options: dict[str, Any] = {}
        if format not in ENCODERS:
            raise InvalidTopology(
                f"FileSink's format must be one of {list(ENCODERS)}, not {format!r}."
                + did_you_mean(format, ENCODERS)
            )
        for name, value, only in ("schema", schema, "parquet"), ("spreadsheet", spreadsheet, "csv"):
            if value:
                if format != only:
                    raise InvalidTopology(f"FileSink's {name} is only for format={only!r}.")
                self._format_options[name] = value
                ENCODERS[format](**self._format_options)
        for name in ("roll_bytes", "roll_secs"):
            if not (isinstance(limit := getattr(self, name), int | float) and limit > 0):
                raise InvalidTopology(f"FileSink's {name} must be above 0, not {limit!r}.")
        try:
            scheme = "" if local_path(self.url) else remote_scheme(self.url)
        except OSError as error:
            raise InvalidTopology(f"FileSink cannot write there. {error}") from None
        if storage_options and scheme in ("", "hdfs"):
            raise InvalidTopology("FileSink's storage_options are only for an fsspec URL.")

    def check_for_cluster(self) -> None:
        if local_path(self.url) and not self.url.removeprefix("file://").startswith(("/", "~")):
            raise InvalidTopology(
                f"FileSink's path {self.url!r} is relative. On a cluster that is inside the "
                "shipped code, which supervisors delete. Give an absolute path."
            )

    def initialize(self, conf: Mapping[str, Any], context: Context) -> None:
        self._context = context
        self._where = str(local_path(self.url) or self.url)
        self._volume = self._open(self._where)
        self._encoder = self._new_encoder()
        self._rollers: dict[tuple[str, ...], Roller] = {}
        self._swept = False
        self._salvage_at = 0.0
        self._check_schema()
        mode = staging.CHECKPOINTED if context.checkpointed else staging.ACKED
        sink = staging.sink_id(conf["topology.name"], context.state_id, context["componentid"])
        self._me = Draft(mode, sink, context.task_index, context.generation, self.format, "")
        try:
            probe = self._names()[0]
            self._volume.start(probe).close()
            self._volume.discard(probe)
            self._mark = staging.folder_mark(self._volume) if context.checkpointed else ""
        except (ConnectionError, TimeoutError):
            raise
        except OSError as error:
            raise PystormError(f"{self._trouble(error)} Fix that, or choose another.") from None
        if not context.checkpointed:
            # Its drafts are named as this task's will be, so they are told apart now or never.
            with self._writing():
                self._salvage((sink, context.task_index, context.task_count))

    def _new_encoder(self) -> Encoder:
        return ENCODERS[self.format](**self._format_options)  # type: ignore[no-any-return]

    def process_columns(self, columns: Any) -> None:
        if not columns:
            raise Reject("It has no field to write.")
        self._write(columns._fields, self._encoder.encode(columns._fields, columns))

    def process_arrow(self, batch: Any) -> None:
        self._write(tuple(batch.schema.names), self._encoder.encode_arrow(batch))

    def _write(self, fields: tuple[str, ...], records: bytes) -> None:
        roller = self._roller(fields)
        with self._writing():
            (roller.hold if self._context.checkpointed else roller.append)(records)
        if roller.finished and not self._context.checkpointed:
            # The rows are safe, and must not be written again. The next tick has another try.
            with suppress(ConnectionError), self._writing():
                self._publish_finished()

    def process_tick(self, tup: Tuple) -> None:
        if self._context.checkpointed:
            return
        for roller in self._rollers.values():
            roller.roll_if_old()
        if any(roller.finished for roller in self._rollers.values()):
            with self._writing():
                self._publish_finished()
        if time.monotonic() >= self._salvage_at:
            with self._writing():
                self._salvage(None)

    def prepare_commit(self, txid: int) -> dict[str, Any]:
        with self._writing():
            for roller in self._rollers.values():
                roller.flush()
        finished: list[list[Any]] = []
        growing = []
        for roller in self._rollers.values():
            (roller.roll if self.last_commit else roller.roll_if_old)()
            finished += map(list, roller.finished)
            growing += [list(roller.current)] if roller.current else []
            roller.finished.clear()
        # An upgrade may change the URL and the format, and has yet to publish these files.
        return {
            "version": _VERSION,
            "url": self._where,
            "format": self.format,
            "mark": self._mark,
            "last": bool(self.last_commit),
            "finished": finished,
            "growing": growing,
        }

    def commit(self, txid: int, data: Mapping[str, Any]) -> None:
        if txid < self._context.generation:
            with self._writing():
                self._commit_again(data)
        elif data["finished"] or data["last"] or not self._swept:
            with self._writing():
                for file in map(Staged._make, data["finished"]):
                    if not self._publish(self._volume, file, self.format):
                        raise Halt(
                            f"{self._where}/{file.draft} was deleted before it could be "
                            "published, and its rows are lost. Start again to go on without them."
                        )
                # Again with each file, because a zombie may have written since.
                staging.remove_older(self._volume, self._me, self._context.task_count)
                self._swept = True

    def cleanup(self) -> None:
        for roller in self._rollers.values():
            roller.roll()
        if not self._context.checkpointed:
            with self._writing():
                self._publish_finished()
                self._salvage(None)
            self._volume.prune(staging.FOLDER)

    def _commit_again(self, data: Mapping[str, Any]) -> None:
        """The writer of these files is gone, so those that were growing end here too."""
        if data["version"] != _VERSION:
            raise Halt("A later pystorm wrote this FileSink's checkpoint. Upgrade to go on.")
        where = data["url"]
        volume = self._volume if where == self._where else self._open(where)
        files = map(Staged._make, [*data["finished"], *data["growing"]])
        missing = [file for file in files if not self._publish(volume, file, data["format"])]
        # In the folder that they were written to, that means a reader has taken them away.
        if missing and not volume.exists(data["mark"]):
            problem = (
                f"{where} is not the folder that the checkpoint was written to, and lacks "
                f"{missing[0].name}. It was deleted, or is not shared by all hosts."
            )
            if not data["last"]:
                raise Halt(
                    f"{problem} Bring it back, or start with --fresh. To go on without those "
                    f"rows, create the empty file {where}/{data['mark']}."
                )
            self.logger.warning("%s", problem)

    def _publish_finished(self) -> None:
        for roller in self._rollers.values():
            while roller.finished:
                if not self._publish(self._volume, roller.finished[0], self.format):
                    self.logger.error(
                        "%s/%s is gone: deleted, or published by another sink and moved away.",
                        *(self._where, roller.finished[0].draft),
                    )
                del roller.finished[0]

    def _publish(self, volume: Volume, file: Staged, format: str) -> bool:
        try:
            return staging.publish_once(volume, file, format)
        except Damaged as error:
            raise Halt(
                f"FileSink's {file.draft} is damaged: {error}. Bring it back from a copy, or "
                "delete it to go on without its rows."
            ) from None

    def _salvage(self, successor: tuple[str, int, int] | None) -> None:
        self._salvage_at = time.monotonic() + _SALVAGE_EVERY_SECS
        staging.salvage_abandoned(self._volume, successor)

    def _roller(self, fields: tuple[str, ...]) -> Roller:
        key = fields if self._encoder.tabular else ()
        if key not in self._rollers:
            limits = self.roll_bytes, self.roll_secs
            header = self._encoder.header(fields)
            self._rollers[key] = Roller(self._volume, self._names, *limits, header)
        return self._rollers[key]

    def _names(self) -> tuple[str, str]:
        draft = self._me._replace(stem=staging.new_stem(self._me.task_index))
        if draft.mode == staging.ACKED:
            due = time.time() + min(self.roll_secs, _LONGEST_ROLL_SECS)
            draft = draft._replace(turn=math.ceil(due))
        return draft.path, draft.file

    def _open(self, url: str) -> Volume:
        same_service = url.partition("://")[0] == self._where.partition("://")[0]
        return open_volume(url, _revealed(self._storage_options) if same_service else {})

    def _check_schema(self) -> None:
        streams = self._context["source->stream->fields"].values()
        known = {field for each in streams for fields in each.values() for field in fields}
        for name in getattr(self._encoder, "declared", ()):
            if name not in known:
                raise InvalidTopology(
                    f"FileSink's schema has {name!r}, but its input has only {sorted(known)}."
                    + did_you_mean(name, known)
                )

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """No row is to blame for a full disk or a lost permission, so they count as outages."""
        try:
            yield
        except OSError as error:
            self.report_stall(self._trouble(error))
            raise ConnectionError(self._trouble(error)) from error
        self.report_stall(None)

    def _trouble(self, error: OSError) -> str:
        reason = redact(error.strerror or str(error)).rstrip(".")
        return f"FileSink cannot write to {self._where}: {reason}."


def _revealed(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _revealed(each) for key, each in value.items()}
    return value.reveal() if isinstance(value, Secret) else value
