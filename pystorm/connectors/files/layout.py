"""How a spout's files are written: checks the options, finds the fields, and makes decoders."""

import codecs
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from pystorm.connectors.files.content import CHUNK_BYTES, GZIP_ERRORS, Content
from pystorm.connectors.files.listing import list_files, no_file
from pystorm.formats.csv_decoder import CsvDecoder
from pystorm.formats.csv_header import Header, find_header
from pystorm.formats.json_decoder import JsonDecoder, check_json_lines, json_keys
from pystorm.formats.records import Decoder, Fields, FormatError, Warn, not_text, plain_name
from pystorm.formats.text_decoder import TextDecoder
from pystorm.topology.errors import InvalidTopology, PystormError, did_you_mean
from pystorm.topology.limits import MAX_TUPLE_BYTES

FORMATS = ("text", "jsonl", "csv", "parquet")
_SAMPLED_JSON_FILES = 10
_SIGNATURES = {
    b"PAR1\x15": 'is Parquet. Give format="parquet".',
    b"\x1f\x8b\x08": "is compressed with gzip. Its name must end in .gz.",
    b"PK\x03\x04": "is a zip archive or a workbook. Unpack it, or save it as CSV.",
}


class Layout:
    content_class = Content

    def __init__(
        self, format: str, encoding: str, fields: Any, separator: str | None, header: int | None
    ) -> None:
        _check_options(format, fields, separator, header)
        try:
            codec = codecs.lookup(encoding).name.removesuffix("-sig")
            like_ascii = b'\r\n"'.decode(codec, "replace") == '\r\n"'
        except LookupError:
            raise InvalidTopology(f"FileSpout's encoding {encoding!r} is unknown.") from None
        self.format = format
        self.in_groups = format == "parquet"
        """A file is read by groups of rows, and not by lines."""
        self.recode_from = None if like_ascii else codec
        """An encoding in which lines cannot be found without decoding, such as UTF-16."""
        self.encoding = codec if like_ascii else "utf-8"
        self.fields = Fields(["line"] if format == "text" else fields or (), given=bool(fields))
        self.arrow = False
        self._decoders = TextDecoder, JsonDecoder, CsvDecoder
        self._separator = separator
        self._header = None if header is None else int(header)

    def learn_fields(self, pattern: str) -> None:
        """From the first file that has any. Objects differ, so for JSON from the first few."""
        names: dict[str, str] = {}
        paths = list_files(pattern)
        for number, path in enumerate(paths, 1):
            if not path.is_file():
                raise InvalidTopology(f"{path} can be read only once. Name its columns in fields=.")
            with self.explained(path, InvalidTopology), closing(self.open(path)) as content:
                found = self._names_in(content)
            # Another spelling in a later file is the same column.
            known = set(names.values())
            names |= {name: plain_name(name) for name in found if plain_name(name) not in known}
            if names and (self.format != "jsonl" or number >= _SAMPLED_JSON_FILES):
                break
        if not names:
            why = f"FileSpout found no {self.format} record in {pattern!r}."
            raise InvalidTopology(
                f"{why if paths else no_file(pattern)} If the files come later, or are only on "
                "the workers, name their columns in fields=."
            )
        self.fields = Fields(list(names), given=False)

    def prefer_arrow(self) -> None:
        """Decode into Arrow arrays, wherever that gives the same records."""
        from pystorm.formats import arrow_decoders as arrow

        self.arrow = True
        if self.encoding == "utf-8":
            self._decoders = arrow.ArrowTextDecoder, arrow.ArrowJsonDecoder, arrow.ArrowCsvDecoder

    def open(self, path: Path) -> Content:
        return self.content_class(path, self.recode_from)

    def group_decoder(self, content: Content, warn: Warn) -> Any:
        from pystorm.formats.parquet_decoder import ParquetDecoder

        decoder = ParquetDecoder(content.file)
        decoder.choose(self.fields, warn, self.arrow)
        return decoder

    def decoder(self, content: Content, lone_cr: bool, warn: Warn) -> Decoder | None:
        """Unless it is `in_groups`. None if the file has nothing in it to go by."""
        start, head = self._head(content, whole_lines=not lone_cr)
        text, json, csv = self._decoders
        decoder: Decoder
        if self.format == "text":
            decoder = text(self.encoding, lone_cr)
        elif self.format == "jsonl":
            decoder = json(self.fields, self.encoding, lone_cr, warn)
        elif header := self._find_header(head, self.fields):
            if header.titles and self._header is None and not self.fields.given:
                warn("has text above its header, which is skipped. header= says where that is.")
            decoder = csv(header, self.fields, self.encoding, warn)
            start += header.size
        elif len(head) >= CHUNK_BYTES // 2:
            raise FormatError("begins with too many blank lines for a header to be found.")
        else:
            return None
        decoder.start = start
        return decoder

    @contextmanager
    def explained(self, path: Path | str, kind: type[PystormError]) -> Iterator[None]:
        """Turn what goes wrong with a file into one message that names it."""
        try:
            yield
        except FormatError as error:
            raise kind(f"{path} {error}") from None
        except UnicodeError:
            raise kind(f"{path} {not_text(self.recode_from or self.encoding)}") from None
        except GZIP_ERRORS as error:
            raise kind(f"{path} is not a whole gzip file: {error}.") from None
        except OSError as error:
            raise kind(f"{path} cannot be read: {error.strerror or error}.") from None

    def _names_in(self, content: Content) -> Sequence[str]:
        if self.format == "parquet":
            from pystorm.formats.parquet_decoder import ParquetDecoder

            return ParquetDecoder(content.file).names if content.stat().st_size else []
        _, head = self._head(content)
        if self.format == "jsonl":
            return json_keys(head, self.encoding)
        if not (header := self._find_header(head, None)):
            return []
        names = [name for name in header.names if name not in header.unused]
        Fields(names, given=False).find(names)
        return names

    def _find_header(self, head: bytes, fields: Fields | None) -> Header | None:
        return find_header(head, self.encoding, fields, self._separator, self._header)

    def _head(self, content: Content, whole_lines: bool = False) -> tuple[int, bytes]:
        """The length of a byte-order mark, and the first lines after that."""
        if self.format == "text":
            head = content.read(0, 8)
        elif len(head := content.read(0, CHUNK_BYTES)) == CHUNK_BYTES or whole_lines:
            if b"\n" not in head:
                head = content.read(0, MAX_TUPLE_BYTES)
            head = head[: head.rfind(b"\n") + 1 or head.rfind(b"\r") + 1 or len(head)]
        for signature, problem in _SIGNATURES.items():
            if head.startswith(signature):
                raise FormatError(problem)
        if self.encoding == "utf-8" and head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            raise FormatError(not_text(self.encoding))
        rest = head.removeprefix(codecs.BOM_UTF8)
        if self.format == "jsonl":
            check_json_lines(rest)
        return len(head) - len(rest), rest


def _check_options(format: str, fields: Any, separator: Any, header: Any) -> None:
    problem = None
    if format not in FORMATS:
        problem = f"format must be one of {list(FORMATS)}.{did_you_mean(format, FORMATS)}"
    elif format == "text" and fields is not None:
        problem = 'fields= needs a format with columns, as in format="csv".'
    elif format != "csv" and (separator is not None or header is not None):
        problem = 'separator= and header= go only with format="csv".'
    elif fields is not None and not _are_fields(fields):
        problem = f'fields must be names, as in ["a", "b"] or {{"a": int}}, not {fields!r}.'
    elif separator is not None and not _is_separator(separator):
        problem = f"separator must be one character, and no quote, not {separator!r}."
    elif header is not None and (not isinstance(header, int) or header < 0):
        problem = f"header must be a line number from 1, or 0 for none, not {header!r}."
    elif header == 0 and not fields:
        problem = "header=0 means that the files have no header, so name the columns in fields=."
    if problem:
        raise InvalidTopology(f"FileSpout's {problem}")


def _are_fields(fields: Any) -> bool:
    converters = fields.values() if isinstance(fields, Mapping) else ()
    return (
        isinstance(fields, list | tuple | Mapping)
        and len(fields) > 0
        and all(isinstance(name, str) for name in fields)
        and all(each is None or callable(each) for each in converters)
    )


def _is_separator(separator: Any) -> bool:
    return isinstance(separator, str) and len(separator) == 1 and separator not in '"\r\n'
