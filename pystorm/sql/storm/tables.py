"""A declared table: its columns, where it is, and how its rows are written."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow as pa

from pystorm.connectors.sizing import ArrowSpout
from pystorm.formats.records import FormatError
from pystorm.formats.typed import Column
from pystorm.formats.typed_formats import Format
from pystorm.sql.errors import SqlError
from pystorm.sql.storm.clocks import Clocks
from pystorm.sql.storm.locations import Files, Location
from pystorm.sql.storm.sources import GivenRows, timed
from pystorm.sql.types import SqlType
from pystorm.topology.components import Bolt


class Watermark(NamedTuple):
    column: str
    lag_secs: float


@dataclass(frozen=True, eq=False)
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
    parallelism: int = 1

    @property
    def schema(self) -> Any:
        return pa.schema([(column.name, column.type) for column in self.stored])

    @property
    def finite(self) -> bool:
        return self.location.finite

    def spout(self, watermark: Watermark | None, rows: Iterable[Any] | None) -> ArrowSpout:
        """With `rows`, it reads those instead."""
        if not isinstance(self.location, Files):
            self._check("input", self.input, self.input.decoder)
        elif self.input.kind == "avro" and self.location.follows_lines:
            raise SqlError(f"{self.name} is of Avro files, which can be followed only on HDFS.")
        if rows is None:
            cls, options = self.location.spout_class(), self.location.spout_options()
        else:
            cls, options = GivenRows, {"rows": rows}
        spout = (timed(cls) if watermark else cls)(self.stored, self.input, **options)
        if watermark:
            spout.clocks = Clocks(*watermark)
        return spout  # type: ignore[no-any-return]

    def sink(self) -> Bolt:
        self._check("output", self.output, self.output.encoder)
        return self.location.sink(self.stored, self.output, self.key)

    def _check(self, way: str, format: Format, make: Any) -> None:
        if format.kind == "avro" and not format.schema:
            raise SqlError(f"{self.name} is in Avro, so its TBLPROPERTIES need {way}.avro.schema.")
        try:
            make(self.stored)
        except FormatError as error:
            raise SqlError(f"The {way}.avro.schema of {self.name} {error}") from None
