"""A spout that reads files, to their end or as they grow."""

import os
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from pystorm.connectors.files.feed import Batch, Feed
from pystorm.connectors.files.follower import Follower
from pystorm.connectors.files.layout import Layout
from pystorm.connectors.files.reader import Reader
from pystorm.formats.records import Converter
from pystorm.topology.components import Spout
from pystorm.topology.context import Context
from pystorm.topology.errors import Halt, InvalidTopology

_MAX_EMPTY_BATCHES = 256


class FileSpout(Spout):
    """Emits the records of a file, of a folder's files, or of the files that match a pattern.

    Text has the field `line`. The other formats have the columns in `fields`, which may map each
    name to a function that converts its values; without it, the columns that the files have now.
    `header` is the line of a CSV file's header, or 0 if it has none. With `split=False`, one task
    reads the whole of a file, in order.
    """

    outputs = ["line"]
    finite = True
    partitioned = True

    def __init__(
        self,
        path_or_glob: str | os.PathLike[str],
        follow: bool = False,
        format: str = "text",
        encoding: str = "utf-8",
        *,
        fields: Sequence[str] | Mapping[str, Converter | None] | None = None,
        separator: str | None = None,
        header: int | None = None,
        split: bool = True,
    ) -> None:
        self.pattern = os.fspath(path_or_glob)
        if "://" in self.pattern:
            raise InvalidTopology("FileSpout reads only local or mounted files. Give a path.")
        self._layout = layout = Layout(format, encoding, fields, separator, header)
        if follow and (format == "parquet" or layout.recode_from):
            raise InvalidTopology(
                f"FileSpout cannot follow {layout.recode_from or 'Parquet'} files. Without "
                "follow=True, a named run that is started again reads what is new."
            )
        if not layout.fields.names:
            layout.learn_fields(self.pattern)
            layout.fields.final = not follow
        if format != "text":
            self.outputs = layout.fields.names
        self.finite = not follow
        self._split = split

    def initialize(self, conf: Mapping[str, Any], context: Context) -> None:
        if context.wants_arrow():
            self._layout.prefer_arrow()
        self._feed = self._new_feed(context)
        self._batches = self._feed.batches()
        self._batch = Batch()
        self._tracked = not context.checkpointed
        self._emitted = 0
        self._error: Exception | None = None

    def next_tuple(self) -> None:
        if not (batch := self._unfinished_batch()):
            return
        start = batch.taken
        count = min(self.demand(), len(batch) - start)
        ids = range(self._emitted, self._emitted + count) if self._tracked else None
        self.set_partition(batch.partition)
        columns = [column[start : start + count] for column in batch.columns]
        if isinstance(columns[0], list | tuple):
            self.emit_columns(columns, ids)
        else:
            self.emit_arrow(dict(zip(self._layout.fields.names, columns, strict=True)), ids)
        batch.taken += count
        self._emitted += count

    def snapshot(self) -> Mapping[Any, Any]:
        self._check_alive()
        return self._feed.snapshot()

    def describe_snapshot(self, positions: Mapping[Any, Any]) -> str:
        if progress := self.progress():
            return f"{progress[0]:,.0f} of {progress[1]:,.0f} bytes"
        return f"its places in {self.pattern}"

    def restore(self, positions: Mapping[Any, Any]) -> None:
        self._feed.restore(positions)

    def backlog(self) -> Mapping[Hashable, bool]:
        return self._feed.backlog()

    def progress(self) -> tuple[float, float] | None:
        return self._feed.progress()

    def cleanup(self) -> None:
        self._batches.close()

    def _new_feed(self, context: Context) -> Feed:
        common = self.pattern, self._layout, context.task_index, context.task_count, self.logger
        if self.finite:
            return Reader(*common, self._split, context.has_event_time)
        return Follower(*common)

    def _check_alive(self) -> None:
        """A generator that has raised ends, which would pass for the end of the files."""
        if self._error:
            raise Halt(str(self._error)) from self._error

    def _unfinished_batch(self) -> Batch | None:
        self._check_alive()
        for _ in range(_MAX_EMPTY_BATCHES):
            done = self._batch
            if done.taken < len(done):
                return done
            for record, reason in done.letters:
                self.dead_letter(record if isinstance(record, list) else [record], reason)
            self._batch = Batch()
            try:
                following = next(self._batches)
            except StopIteration:
                self.finish()
                return None
            except Exception as error:
                self._error = error
                raise
            if following is None:
                return None
            self._batch = following
            # Letters wait in memory until this call returns.
            if done.letters:
                return following if following.taken < len(following) else None
        return None
