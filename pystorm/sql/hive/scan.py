"""Turns files into a stream of Arrow batches, parsing pieces on every core."""

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from pystorm.sql.errors import SqlError
from pystorm.sql.expr import Column
from pystorm.sql.hive import pieces
from pystorm.sql.hive.context import Context
from pystorm.sql.hive.files import Entry
from pystorm.sql.hive.serde import BadLine, SerDe
from pystorm.sql.hive.spans import Spans
from pystorm.sql.hive.values import Tally, Values


class FileScan(ExitStack):
    """DuckDB reads it as a table with the `columns`, named by their ids.

    The arrays of `partitions` hold the columns that are not in the files, by each file's
    `partition`.
    """

    def __init__(
        self,
        context: Context,
        doing: str,
        serde: SerDe,
        columns: Sequence[Column],
        files: Sequence[Entry],
        partitions: Mapping[str, Any],
        header_lines: int = 0,
    ) -> None:
        super().__init__()
        self._context, self._serde, self._columns = context, serde, columns
        self._files, self._partitions, self._header_lines = files, partitions, header_lines
        names = [column.name for column in serde.columns]
        self._wanted = [names.index(each.name) for each in columns if each.name not in partitions]
        # A batch without columns would not say how many rows it has.
        fields = [(column.id, column.type.arrow) for column in columns]
        self._schema = pa.schema(fields or [("present", pa.null())])
        self.doing, self._tally = doing, Tally()
        self.total_bytes, self.read_bytes = sum(file.size for file in files), 0
        self.failure: BaseException | None = None
        """DuckDB passes on only the text of an exception."""

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        batches = self.enter_context(closing(self._batches()))
        return pa.RecordBatchReader.from_batches(self._schema, batches).__arrow_c_stream__()

    def report(self, warn: Callable[[str], None]) -> None:
        self._tally.report(self.doing, warn)
        if advice := self._serde.advice():
            warn(f"{self.doing}: {advice}")

    def _batches(self) -> Generator[pa.RecordBatch, None, None]:
        tasks = pieces.tasks(self._files, self._header_lines, self._serde.piece_scale)
        parsing = (partial(self._parse, task) for task in tasks)
        try:
            for size, batches in self._context.in_parallel(parsing, self._tally):
                self.read_bytes += size
                yield from batches
        except (Exception, KeyboardInterrupt) as error:
            self.failure = error
            raise

    def _parse(self, task: pieces.Task, values: Values) -> tuple[int, list[pa.RecordBatch]]:
        found = task()
        for piece in found:
            what = "lines whose invalid UTF-8 became U+FFFD"
            values.tally.add(what, piece.repaired, piece.file.place)
        return sum(piece.progress for piece in found), list(self._rows(found, values))

    def _rows(self, found: list[pieces.Piece], values: Values) -> Iterator[pa.RecordBatch]:
        owners = np.array([piece.file.partition for piece in found])
        texts = [piece.data or b"" for piece in found]
        if len(rows := self._serde.rows(Spans.lines(b"".join(texts)))):
            try:
                arrays = self._serde.read(rows, self._wanted, values)
            except BadLine as bad:
                where = pieces.find_line([piece.file for piece in found], bad.line)
                raise SqlError(f"{where}: {bad.reason}") from None
            counts = np.diff(rows.starts.searchsorted(np.cumsum([0, *map(len, texts)])))
            yield self._batch(arrays, owners.repeat(counts))
        for piece in found:
            if piece.data is None:
                over = f"over {pieces.MAX_LINE_BYTES >> 20} MiB"
                self._serde.lose_line(f"{piece.file.place} has a line {over}, which is too long.")
                values.tally.add(f"lines {over} became rows of NULLs", 1, piece.file.place)
                nulls = [pa.nulls(1, self._serde.columns[at].type.arrow) for at in self._wanted]
                yield self._batch(nulls, np.array([piece.file.partition]))

    def _batch(self, parsed: list[Any], owners: Any) -> pa.RecordBatch:
        rest = iter(parsed)
        arrays = [
            self._partitions[name].take(owners) if name in self._partitions else next(rest)
            for name in (column.name for column in self._columns)
        ]
        return pa.record_batch(arrays or [pa.nulls(len(owners))], schema=self._schema)
