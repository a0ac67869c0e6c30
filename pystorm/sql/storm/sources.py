"""What any table's spout may be given: a watermark, or a test's rows to read."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

import msgspec
import pyarrow as pa

from pystorm.connectors.sizing import ArrowSpout
from pystorm.formats.typed import Column, Faults, exact_json, without
from pystorm.formats.typed_decoders import readable
from pystorm.formats.typed_formats import Format
from pystorm.sql.storm.clocks import WATERMARK, Clocks
from pystorm.topology.components import Spout
from pystorm.topology.context import Context

_CLOCKS = "clocks/1/"


class _Timed(Spout if TYPE_CHECKING else object):  # type: ignore[misc]
    """Adds the field `WATERMARK`, and moves event time on after each batch."""

    clocks: Clocks

    def declare_outputs(self) -> list[Any]:
        return [*self.outputs, WATERMARK]

    def initialize(self, conf: Mapping[str, Any], context: Context) -> None:
        self._clocks_key = f"{_CLOCKS}{context.task_index}"
        self._partition: Hashable = None
        super().initialize(conf, context)

    def time_of(self, partition: Hashable) -> float:
        return self.clocks.watermark(partition)

    def set_partition(self, partition: Hashable) -> None:
        self._partition = partition
        super().set_partition(partition)

    def emit_arrow(self, batch: Any, tup_ids: Any = None, stream: str | None = None) -> None:
        super().emit_arrow(self.clocks.stamp(pa.table(batch), self._partition), tup_ids)
        self.emit_watermark(self.clocks.watermark(self._partition), self._partition)

    def snapshot(self) -> Mapping[Any, Any]:
        saved = self.clocks.snapshot(self.backlog() or ())
        # A followed file is known by a number, which is another in the next process.
        lasting = [(partition, at) for partition, at in saved if type(partition) is not int]
        return {**super().snapshot(), self._clocks_key: lasting}

    def restore(self, positions: Mapping[Any, Any]) -> None:
        self.clocks.restore(positions.get(self._clocks_key, ()))
        super().restore(_without_clocks(positions))

    def describe_snapshot(self, positions: Mapping[Any, Any]) -> str:
        return super().describe_snapshot(_without_clocks(positions))  # type: ignore[no-any-return]

    def committed(self, positions: Mapping[Any, Any]) -> None:
        super().committed(_without_clocks(positions))


def _without_clocks(positions: Mapping[Any, Any]) -> dict[Any, Any]:
    return {key: at for key, at in positions.items() if not str(key).startswith(_CLOCKS)}


@cache
def timed(spout: type[Spout]) -> Any:
    return type(spout.__name__, (_Timed, spout), {})


class GivenRows(ArrowSpout):
    """Each is a mapping, which is read as JSON would be, or a message in the table's format."""

    finite = True

    def __init__(self, columns: Sequence[Column], format: Format, rows: Iterable[Any]) -> None:
        self.outputs = [column.name for column in columns]
        given = list(rows)
        if all(isinstance(row, str | bytes) for row in given):
            self._messages = [row.encode() if isinstance(row, str) else row for row in given]
        else:
            format, self._messages = Format(), list(map(_as_json, given))
        self._columns, self._format, self._next = columns, format, 0

    def initialize(self, conf: Mapping[str, Any], context: Context) -> None:
        self._rows = self._format.decoder(self._columns)

    def next_tuple(self) -> None:
        first, faults = self._next, Faults()
        if not (messages := self._messages[first : first + self.rows_wanted(True)]):
            self.finish()
            return
        arrays = without(self._rows.decode(messages, faults), faults)
        self.emit_arrow(dict(zip(self.outputs, arrays, strict=True)))
        for at, reason in sorted(faults.items()):
            self.dead_letter([readable(messages[at])], f"Row {first + at + 1} {reason}")
        self._next += len(messages)

    def backlog(self) -> dict[Hashable, bool]:
        return {None: self._next < len(self._messages)}

    def snapshot(self) -> dict[str, int]:
        return {"rows": self._next}

    def restore(self, positions: Mapping[str, int]) -> None:
        self._next = positions["rows"]


def _as_json(row: Any) -> bytes:
    return exact_json.encode(msgspec.Raw(row) if isinstance(row, str | bytes) else row)
