"""Dead letters for lines that cannot become events."""

from pystorm.flume.events import Headers
from pystorm.flume.source import Source
from pystorm.formats.records import TOO_LONG
from pystorm.topology.limits import MAX_TUPLE_BYTES


def keep_line(source: Source, headers: Headers, line: bytes | bytearray, reason: str) -> None:
    source.dead_letter([dict(headers), bytes(line[: MAX_TUPLE_BYTES // 8])], reason)


def keep_overlong(source: Source, headers: Headers, line: bytes | bytearray, which: str) -> None:
    keep_line(source, headers, line, f"{which} {TOO_LONG} Only its start is kept.")
