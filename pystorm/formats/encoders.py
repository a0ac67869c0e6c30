"""The formats that files are written in, by name."""

from typing import Any

from pystorm.formats.csv_encoder import CsvEncoder, CsvRows
from pystorm.formats.encoder import Encoder
from pystorm.formats.lines import JsonLinesEncoder, TextEncoder


class _Tsv(Encoder):
    suffix = ".tsv"


def _avro() -> Encoder:
    from pystorm.formats.avro import AvroFile

    return AvroFile()


def _parquet(**options: Any) -> Encoder:
    from pystorm.formats.parquet_encoder import ParquetEncoder

    return ParquetEncoder(**options)


ENCODERS: dict[str, Any] = {
    "jsonl": JsonLinesEncoder,
    "text": TextEncoder,
    "csv": CsvEncoder,
    "parquet": _parquet,
}
DRAFTS: dict[str, Any] = ENCODERS | {"csv-rows": CsvRows, "tsv": _Tsv, "avro": _avro}
"""With those that only typed tables are written in. These suffice to publish what was written."""
