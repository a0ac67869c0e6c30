"""The SerDes by their Java names, and the ROW FORMAT clause."""

from pystorm.sql.cursor import Cursor
from pystorm.sql.errors import SqlError
from pystorm.sql.hive.delimited import ESCAPE_KEY, NULL_KEY, SEPARATOR_KEYS, Delimited
from pystorm.sql.hive.json_serde import LenientJson, OpenxJson, StrictJson
from pystorm.sql.hive.regex_serde import TextRegex, TypedRegex
from pystorm.sql.hive.serde import SerDe
from pystorm.sql.hive.tables import Table
from pystorm.topology.errors import did_you_mean

DELIMITED = "org.apache.hadoop.hive.serde2.lazy.LazySimpleSerDe"
_SERDES: dict[str, type[SerDe]] = {
    DELIMITED: Delimited,
    "org.apache.hadoop.hive.serde2.RegexSerDe": TypedRegex,
    "org.apache.hadoop.hive.contrib.serde2.RegexSerDe": TextRegex,
    "org.apache.hadoop.hive.serde2.JsonSerDe": StrictJson,
    "org.apache.hive.hcatalog.data.JsonSerDe": StrictJson,
    "org.apache.hadoop.hive.contrib.serde2.JsonSerde": LenientJson,
    "org.openx.data.jsonserde.JsonSerDe": OpenxJson,
}
_CLAUSES = {
    "FIELDS TERMINATED BY": SEPARATOR_KEYS[0],
    "ESCAPED BY": ESCAPE_KEY,
    "COLLECTION ITEMS TERMINATED BY": SEPARATOR_KEYS[1],
    "MAP KEYS TERMINATED BY": SEPARATOR_KEYS[2],
    "LINES TERMINATED BY": "line.delim",
    "NULL DEFINED AS": NULL_KEY,
}
_HEADER_KEY = "skip.header.line.count"
_MAX_HEADER_LINES = 1000
_ONLY = {
    "line.delim": ("\n", "10"),
    "serialization.encoding": ("utf-8", "utf8"),
    "skip.footer.line.count": ("0",),
    "transactional": ("false",),
    "case.insensitive": ("true",),
    "dots.in.keys": ("false",),
    "hive.lazysimple.extended_boolean_literal": ("false",),
    "timestamp.formats": (),
}
"""Properties that change what is read, and the values of theirs that we follow."""


def open_serde(table: Table) -> SerDe:
    """Raises `SqlError` if the table's format cannot work."""
    if table.serde not in _SERDES:
        raise SqlError(
            f"The SerDe {table.serde} is not supported: tables are delimited, regex or JSON."
            + did_you_mean(table.serde, _SERDES)
        )
    for key, value in table.properties.items():
        if key in _ONLY and value.lower() not in _ONLY[key]:
            raise SqlError(f"The property {key} = {value!r} is not supported.")
    header_lines(table)
    return _SERDES[table.serde](table.columns, table.properties)


def header_lines(table: Table) -> int:
    written = table.properties.get(_HEADER_KEY, "0").strip()
    if written not in map(str, range(_MAX_HEADER_LINES + 1)):
        raise SqlError(f"{_HEADER_KEY} is a number from 0 to {_MAX_HEADER_LINES}, not {written!r}.")
    return int(written)


def row_format(cursor: Cursor) -> tuple[str, dict[str, str]]:
    """The SerDe and its properties, from `[ROW FORMAT ...] [STORED AS ...]`."""
    serde, found = DELIMITED, {}
    if cursor.accept("ROW", "FORMAT", "SERDE"):
        serde = cursor.string()
        if cursor.accept("WITH", "SERDEPROPERTIES"):
            found = properties(cursor)
    elif cursor.accept("ROW", "FORMAT"):
        cursor.expect("DELIMITED")
        while clause := next((each for each in _CLAUSES if cursor.accept(*each.split())), None):
            found[_CLAUSES[clause]] = cursor.string()
    start = cursor.mark()
    if cursor.accept("STORED", "AS", "JSONFILE"):
        serde = "org.apache.hadoop.hive.serde2.JsonSerDe"
    elif cursor.accept("STORED") and not _is_text(cursor):
        written = cursor.statement.text[start:].split()[:3]
        raise cursor.error(f"{' '.join(written)} is not supported: tables are TEXTFILE.", start)
    return serde, found


def _is_text(cursor: Cursor) -> bool:
    if not cursor.accept("AS", "INPUTFORMAT"):
        return cursor.accept("AS", "TEXTFILE")
    reading = cursor.string()
    cursor.expect("OUTPUTFORMAT")
    return cursor.string().endswith("TextOutputFormat") and reading.endswith(".TextInputFormat")


def properties(cursor: Cursor) -> dict[str, str]:
    def pair() -> tuple[str, str]:
        key = cursor.string()
        cursor.expect("=")
        return key, cursor.string()

    return dict(cursor.listed(pair))
