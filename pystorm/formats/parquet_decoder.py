"""Decodes Parquet, a row group at a time. Importing this loads Arrow."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from pystorm.formats.arrow_decoders import TYPES
from pystorm.formats.records import Decoded, Fields, FormatError, Warn, in_parts
from pystorm.topology.arrow_values import in_microseconds, with_stand_ins

_BATCH_BYTES = 1 << 20
_MAX_BATCH_ROWS = 8192


class ParquetDecoder:
    def __init__(self, file: IO[bytes]) -> None:
        with _explained():
            # Without a buffer, a row group is read whole, however large.
            self._file = pq.ParquetFile(file, buffer_size=_BATCH_BYTES, pre_buffer=False)
            self.names: list[str] = self._file.schema_arrow.names
        metadata = self._file.metadata
        self._groups = [metadata.row_group(at) for at in range(metadata.num_row_groups)]
        self.group_rows: list[int] = [group.num_rows for group in self._groups]

    def choose(self, fields: Fields, warn: Warn, arrow: bool) -> None:
        """With `arrow`, columns stay Arrow's unless a converter has something to do."""
        self._fields = fields
        self._chosen = [self.names[at] for at in fields.locate(self.names, warn)]
        schema = self._file.schema_arrow
        self._arrow = arrow and all(
            schema.field(self._chosen[at]).type == TYPES.get(convert)
            for at, convert in fields.converters
        )

    def decode(self, group: int, skip: int) -> Iterator[Decoded]:
        """The group's rows after the first `skip`."""
        size = max(self._groups[group].total_byte_size, 1)
        rows = min(self.group_rows[group] * _BATCH_BYTES // size + 1, _MAX_BATCH_ROWS)
        with _explained():
            for whole in self._file.iter_batches(rows, [group], self._chosen, use_threads=False):
                batch, skip = whole.slice(min(skip, len(whole))), max(skip - len(whole), 0)
                arrays = [in_microseconds(batch[name]) for name in self._chosen]
                if self._arrow:
                    yield Decoded(arrays, [], len(batch))
                    continue
                values: list[Sequence[Any]] = list(map(with_stand_ins, arrays))
                columns, faults = self._fields.convert(values.copy())
                bad = {row: ([each[row] for each in values], faults[row]) for row in faults}
                yield from in_parts(columns, bad, len(batch))

    def rows_within(self, group: int, size: int) -> int:
        raise FormatError("has been appended to, which a Parquet file cannot be.")


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, OverflowError, ValueError) as error:
        raise FormatError(f"cannot be read as Parquet: {error}") from None
