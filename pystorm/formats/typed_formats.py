"""The formats that a table of declared types may be in. Importing this loads Arrow."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from pystorm.formats.typed import Column
from pystorm.formats.typed_decoders import AvroRows, DelimitedRows, Rows
from pystorm.formats.typed_encoders import (
    AvroEncoder,
    DelimitedEncoder,
    JsonRowsEncoder,
    RowsEncoder,
)
from pystorm.formats.typed_json import JsonRows

Kind = Literal["json", "csv", "tsv", "avro"]


class Format(NamedTuple):
    kind: Kind = "json"
    separator: str = ","
    schema: str = ""
    """Avro's, as JSON."""
    header: bool = False
    """A CSV or TSV file begins with the columns' names."""

    def decoder(self, columns: Sequence[Column]) -> Rows:
        """Of messages."""
        if self.kind == "json":
            return JsonRows(columns)
        if self.kind == "avro":
            return AvroRows(columns, self.schema)
        return DelimitedRows(columns, self.separator, self.kind == "csv")

    def encoder(self, columns: Sequence[Column]) -> RowsEncoder:
        if self.kind == "json":
            return JsonRowsEncoder(columns)
        if self.kind == "avro":
            return AvroEncoder(columns, self.schema)
        return DelimitedEncoder(columns, self.separator, self.kind == "csv", self.header)
