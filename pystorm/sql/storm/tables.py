"""A declared table: its columns, where it is, and how its rows are written."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow as pa

from pystorm.formats.typed import Column
from pystorm.sql.storm.formats import Format
from pystorm.sql.storm.locations import Location
from pystorm.sql.types import SqlType
from pystorm.topology.components import Bolt, Spout


class Watermark(NamedTuple):
    column: str
    lag_secs: float


@dataclass(frozen=True)
class Table:
    name: str
    columns: dict[str, SqlType]
    stored: list[Column]
    """The same columns, as formats know them."""
    location: Location
    input: Format
    output: Format
    key: str | None = None
    watermark: Watermark | None = None
    idle_secs: float = 60
    parallelism: int = 1

    @property
    def schema(self) -> Any:
        return pa.schema([(column.name, column.type) for column in self.stored])

    @property
    def finite(self) -> bool:
        return self.location.finite

    def spout(self) -> Spout:
        return self.location.spout(self.stored, self.input)

    def sink(self) -> Bolt:
        return self.location.sink(self.stored, self.output, self.key)
