"""Files as tables of declared types, in Arrow batches. Importing this loads Arrow."""

import csv
from collections.abc import Hashable, Mapping, Sequence
from io import StringIO
from typing import Any

import pyarrow as pa

from pystorm.connectors.files.content import Content
from pystorm.connectors.files.feed import Feed
from pystorm.connectors.files.layout import Layout
from pystorm.connectors.files.listing import deeper, list_files
from pystorm.connectors.files.sink import FileSink
from pystorm.connectors.files.spout import FileSpout
from pystorm.connectors.sizing import ArrowSpout
from pystorm.formats.csv_header import Header, NoHeaderYet, find_header
from pystorm.formats.encoder import Encoder
from pystorm.formats.records import Decoder, FormatError, Warn, plain_name
from pystorm.formats.typed import Column
from pystorm.formats.typed_decoders import (
    AvroFileDecoder,
    CsvFileDecoder,
    JsonFileDecoder,
    TypedFields,
)
from pystorm.formats.typed_encoders import sifted
from pystorm.formats.typed_formats import Format
from pystorm.formats.typed_json import JsonRows
from pystorm.topology.context import Context
from pystorm.topology.errors import PystormError

_BATCH_BYTES = 3 << 20


class _TableLayout(Layout):
    fields: TypedFields

    def __init__(self, columns: Sequence[Column], format: Format, encoding: str) -> None:
        super().__init__("jsonl" if format.kind == "json" else "csv", "utf-8", None, None, None)
        self.fields, self.arrow, self.in_groups = TypedFields(columns), True, format.kind == "avro"
        self.recode_from = None if encoding == "utf-8" else encoding
        self._format = format
        self._json: JsonRows | None = None

    def group_decoder(self, content: Content, warn: Warn) -> AvroFileDecoder:
        return AvroFileDecoder(content.read, self.fields.columns)

    def decoder(self, content: Content, lone_cr: bool, warn: Warn) -> Decoder | None:
        if content.read(0, 4) in (b"PAR1", b"Obj\x01"):
            raise FormatError("is Parquet or Avro. A table reads the latter with STORED AS AVRO.")
        start, head = self._head(content, whole_lines=not lone_cr)
        decoder: Decoder
        if self._format.kind == "json":
            self._json = self._json or JsonRows(self.fields.columns)
            decoder = JsonFileDecoder(self._json)
        elif header := self._titled(head) if self._format.header else self._untitled(head):
            header = header._replace(quoted=self._format.kind == "csv")
            decoder = CsvFileDecoder(header, self.fields, warn)
            start += header.size
        else:
            return None
        decoder.start = start
        return decoder

    def _titled(self, head: bytes) -> Header | None:
        separator = self._format.separator if self._format.kind == "tsv" else None
        names = self.fields.names
        try:
            header = find_header(head, "utf-8", self.fields, separator, None)
        except FormatError as error:
            problem = f"has no header with the columns {names}. If it has none, drop ?header=true."
            raise (NoHeaderYet if isinstance(error, NoHeaderYet) else FormatError)(
                problem
            ) from None
        if header and None in (places := self.fields.find(header.names)):
            raise FormatError(f"has no column {names[places.index(None)]!r}, only {header.names}.")
        return header

    def _untitled(self, head: bytes) -> Header | None:
        """Its first row shows whether a spreadsheet has chosen another separator, or whether it
        names the columns after all."""
        if not (text := head.strip().decode(errors="replace")):
            return None
        names, usual = self.fields.names, self._format.separator
        tried = usual + ";\t|" * (self._format.kind == "csv")
        rows = {
            each: next(csv.reader(StringIO(text, newline=""), delimiter=each)) for each in tried
        }
        wanted = set(map(plain_name, names))
        if len(names) > 1 and any(wanted <= set(map(plain_name, row)) for row in rows.values()):
            return self._titled(head)
        separator = next((each for each in tried if len(rows[each]) == len(names)), usual)
        return Header([], names, [], separator, padded=False, size=0, titles=0)


class FileTableSpout(FileSpout, ArrowSpout):
    """Of local files, or of those under an hdfs:// URL."""

    def __init__(
        self, columns: Sequence[Column], format: Format, pattern: str, follow: bool, encoding: str
    ) -> None:
        self.pattern, self.finite, self._split = pattern, not follow, True
        self.outputs = [column.name for column in columns]
        self._layout = _TableLayout(columns, format, encoding)

    def initialize(self, conf: Mapping[str, Any], context: Context) -> None:
        super().initialize(conf, context)
        self._feed.time_of = self.time_of

    def time_of(self, partition: Hashable) -> float:
        """A subclass that keeps watermarks gives them here."""
        return 0

    def _new_feed(self, context: Context) -> Feed:
        if not self.pattern.startswith("hdfs://"):
            if self.finite and not list_files(self.pattern):
                fix = deeper(self.pattern) or "Check the LOCATION."
                raise PystormError(f"There is no file at {self.pattern!r}. {fix}")
            return super()._new_feed(context)
        from pystorm.connectors.files.hdfs import Hdfs, HdfsContent, HdfsReader

        self._layout.content_class = HdfsContent
        share = context.task_index, context.task_count
        return HdfsReader(
            Hdfs(self.pattern, self),
            not self.finite,
            *(self.pattern, self._layout, *share, self.logger, True, context.has_event_time),
        )

    def progress(self) -> tuple[float, float] | None:
        return super().progress() if self.finite else None

    def next_tuple(self) -> None:
        """Chunks are decoded while they fit the processor's cache, and then sent as one batch."""
        if self._tracked:
            super().next_tuple()
            return
        parts: list[Any] = []
        room, size, partition = self.rows_wanted(checkpointed=True), 0, None
        while room and size < _BATCH_BYTES and (batch := self._unfinished_batch()):
            if parts and batch.partition != partition:
                break
            part = pa.record_batch(list(batch.columns), self.outputs).slice(batch.taken, room)
            parts.append(part)
            batch.taken += len(part)
            room, size, partition = room - len(part), size + part.nbytes, batch.partition
        if parts:
            self.set_partition(partition)
            self.emit_arrow(pa.concat_batches(parts))


class FileTableSink(FileSink):
    batch_size = 16_384

    def __init__(
        self, url: str, columns: Sequence[Column], format: Format, roll_secs: float
    ) -> None:
        super().__init__(url, roll_secs=roll_secs)
        drafts = {"json": "jsonl", "csv": "csv" if format.header else "csv-rows"}
        self.format = drafts.get(format.kind, format.kind)
        self._columns, self._rows_format = columns, format

    def _new_encoder(self) -> Encoder:
        return self._rows_format.encoder(self._columns)

    def process_arrow(self, batch: Any) -> None:
        records, bad = sifted(self._encoder.encode_arrow, batch)
        if records:
            self._write(tuple(batch.schema.names), records)
        for values, reason in bad:
            self.dead_letter(values, reason)
