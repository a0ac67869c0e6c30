"""Reads CREATE EXTERNAL TABLE."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, get_args

from pystorm.formats.typed import Column
from pystorm.formats.typed_formats import Format, Kind
from pystorm.sql import expr, types
from pystorm.sql.binder import bind_expression
from pystorm.sql.cursor import Cursor, Query
from pystorm.sql.errors import SqlError
from pystorm.sql.script import Place, Statement
from pystorm.sql.storm.locations import Files, Topic, Url
from pystorm.sql.storm.tables import Table, Watermark
from pystorm.sql.types import SqlType
from pystorm.topology.errors import InvalidTopology, did_you_mean

MAX_COLUMNS = 1000
MAX_PARALLELISM = 1000
_NO_DELIMITER = "\x1f"
"""A control character that text is not expected to have."""
_WAYS = "input", "output"
_PROPERTIES = ["producer", "consumer"]
_PROPERTIES += [f"{way}.{name}" for way in _WAYS for name in ("tsv.delimiter", "avro.schema")]
_LABEL = re.compile(r"(?:.*\.)?(json|csv|tsv|avro)(?:scheme|serializer)?", re.IGNORECASE)
_SUFFIX = re.compile(r".*\.(csv|tsv|avro)(?:\.gz)?", re.IGNORECASE | re.DOTALL)


class Declaration:
    """The statement as it is written. A table's brokers may be known only from another's."""

    def __init__(self, statement: Statement, cursor: Cursor) -> None:
        self._statement, self._cursor = statement, cursor
        self._columns: dict[str, SqlType] = {}
        self._stored: list[Column] = []
        self._key: tuple[str, int] | None = None
        self._watermark: tuple[str, int, Query] | None = None
        self._kinds: dict[str, str] = {}
        self._parallelism = 1
        self._marks: dict[str, int] = {"name": cursor.mark()}
        self.properties: dict[str, Any] = {}
        self.name = cursor.name()
        cursor.listed(self._element)
        while not cursor.done:
            self._clause()
        if "LOCATION" not in self._marks:
            raise cursor.error(
                f"{self.name} needs a LOCATION, such as 'kafka://topic?bootstrap-servers=host:9092'."
            )

    def table(self, known_servers: Mapping[str | None, Any]) -> Table:
        url, cursor = self.url, self._cursor
        if self._key and self._key[0] not in self._columns:
            raise self._unknown_column(*self._key)
        if url.scheme == "kafka" and not self._key:
            raise cursor.error(
                f"{self.name} is on Kafka, so it needs a primary key, which becomes the message's "
                "key. Add PRIMARY KEY to one column.",
                at=self._marks["name"],
            )
        with self._at(self._marks["LOCATION"]):
            is_topic = url.scheme == "kafka"
            location = Topic(url, self.properties, known_servers) if is_topic else Files(url)
            input, output = map(self._format, _WAYS)
        return Table(
            self.name,
            self._columns,
            self._stored,
            location,
            input,
            output,
            key=self._key[0] if self._key else None,
            watermark=self._bound_watermark(),
            parallelism=self._parallelism,
        )

    def _element(self) -> None:
        cursor = self._cursor
        at = cursor.mark()
        if cursor.accept("WATERMARK", "FOR"):
            if self._watermark:
                raise cursor.error("A table can have only one WATERMARK.", at=at)
            at, name = cursor.mark(), cursor.name()
            cursor.expect("AS")
            self._watermark = name, at, cursor.scalar()
        elif cursor.accept("PRIMARY", "KEY"):
            for name in cursor.listed(cursor.name):
                self._set_key(name, at)
            cursor.accept("NOT", "ENFORCED")
        else:
            self._column()

    def _column(self) -> None:
        cursor, statement = self._cursor, self._statement
        at, name = cursor.mark(), cursor.name()
        if cursor.at("AS"):
            raise cursor.error("Computed columns are not supported. Compute it in a CREATE VIEW.")
        kind = cursor.type()
        if name in self._columns:
            raise cursor.error(f"The column {name} is declared twice.", at=at)
        if name.startswith(("$", "__")) or len(self._columns) >= MAX_COLUMNS:
            problem = f"A table has up to {MAX_COLUMNS} columns, and none starts with $ or __."
            raise cursor.error(problem, at=at)
        if kind.is_nested or kind.is_interval or kind == types.NULL:
            raise cursor.error(f"A column cannot be {kind}. For nested JSON, use ANY.", at=at)
        self._columns[name], dialect = kind, statement.dialect
        self._stored.append(
            Column(
                *(name, kind.arrow, dialect.type_name(kind), kind.length),
                is_json=kind == types.ANY,
                any_case=statement.text[at] != dialect.name_quote,
                zone=dialect.time_zone,
            )
        )
        if cursor.at("NOT", "NULL"):
            raise cursor.error(f"NOT NULL is not supported. Filter with WHERE {name} IS NOT NULL.")
        at = cursor.mark()
        if cursor.accept("PRIMARY", "KEY"):
            self._set_key(name, at)
            _ = cursor.accept("ASC") or cursor.accept("DESC") or cursor.accept("NOT", "ENFORCED")
        if cursor.accept("COMMENT"):
            cursor.string()

    def _set_key(self, name: str, at: int) -> None:
        if self._key:
            raise self._cursor.error(
                f"A table's primary key is one column, and {self._key[0]} is that already. For "
                "several, add a column that joins them with ||.",
                at=at,
            )
        self._key = name, at

    def _clause(self) -> None:
        cursor = self._cursor
        clauses = "STORED", "LOCATION", "PARALLELISM", "TBLPROPERTIES"
        clause = next((each for each in clauses if cursor.at(each)), None)
        if clause is None or clause in self._marks:
            raise cursor.error(
                "Expected STORED AS, LOCATION, PARALLELISM or TBLPROPERTIES, once each."
            )
        cursor.expect(clause)
        self._marks[clause] = cursor.mark()
        with self._at(cursor.mark()):
            if clause == "STORED":
                cursor.expect("AS")
                self._read_formats()
            elif clause == "LOCATION":
                self.url = Url.parse(cursor.string())
            elif clause == "TBLPROPERTIES":
                self.properties = _properties(cursor.string())
            elif not 0 < (tasks := cursor.integer()) <= MAX_PARALLELISM:
                raise SqlError(f"PARALLELISM must be from 1 to {MAX_PARALLELISM}.")
            else:
                self._parallelism = tasks

    def _read_formats(self) -> None:
        cursor = self._cursor
        if not cursor.at("INPUTFORMAT"):
            kinds = [*map(str.upper, get_args(Kind)), "TEXT"]
            kind = cursor.choice(kinds, f"{', '.join(kinds)} or INPUTFORMAT")
            if kind == "TEXT" and len(self._columns) > 1:
                raise SqlError("A table that is STORED AS TEXT has one column, for the whole line.")
            self._kinds = dict.fromkeys(_WAYS, kind.lower())
            return
        for way in _WAYS:
            cursor.expect(f"{way.upper()}FORMAT")
            at, label = cursor.mark(), cursor.string()
            if not (found := _LABEL.fullmatch(label)):
                ending = "Scheme" if way == "input" else "Serializer"
                known = [f"{kind.title()}{ending}" for kind in get_args(Kind)]
                hint = did_you_mean(label.rpartition(".")[2], known) or f" Use one of {known}."
                raise cursor.error(f"The format {label!r} is not supported.{hint}", at=at)
            self._kinds[way] = found[1].lower()

    def _format(self, way: str) -> Format:
        suffix = self.url.scheme != "kafka" and _SUFFIX.fullmatch(self.url.path)
        kind: Any = self._kinds.get(way) or (suffix[1].lower() if suffix else "json")
        if (header := self.url.flag("header", False)) and kind not in ("csv", "tsv"):
            raise SqlError("Only CSV and TSV have a header. Add STORED AS CSV before LOCATION.")
        if kind == "text":
            return Format("tsv", _NO_DELIMITER)
        separator = self.properties.get(f"{way}.tsv.delimiter", "\t") if kind == "tsv" else ","
        schema = self.properties.get(f"{way}.avro.schema", "")
        return Format(
            kind, separator, schema if type(schema) is str else json.dumps(schema), header
        )

    def _bound_watermark(self) -> Watermark | None:
        if not self._watermark:
            return None
        name, at, query = self._watermark
        if name not in self._columns:
            raise self._unknown_column(name, at)
        if (kind := self._columns[name]) != types.TIMESTAMP:
            raise self._cursor.error(
                f"A WATERMARK is for a TIMESTAMP, and {name} is {kind}. Declare it as TIMESTAMP, "
                "which reads ISO 8601 text and epoch milliseconds.",
                at=at,
            )
        columns = {n: expr.Column(f"c{i}", n, t) for i, (n, t) in enumerate(self._columns.items())}
        rule, time = bind_expression(query, list(columns.values())), expr.ref(columns[name])
        if rule == time:
            return Watermark(name, 0)
        if rule.op == "-" and rule.args[0] == time:
            lag = rule.args[1].value
            if isinstance(lag, timedelta) and lag >= timedelta(0):
                return Watermark(name, lag.total_seconds())
        form = f"WATERMARK FOR {name} AS {name} - INTERVAL '5' SECOND"
        raise self._cursor.error(f"A watermark has the form {form}.", at=at)

    def _unknown_column(self, name: str, at: int) -> SqlError:
        hint = did_you_mean(name, self._columns)
        return self._cursor.error(f"{self.name} has no column {name}.{hint}", at=at)

    @contextmanager
    def _at(self, at: int) -> Iterator[None]:
        with Place(self._statement, at):
            try:
                yield
            except InvalidTopology as error:
                raise SqlError(str(error)) from None


def _properties(text: str) -> dict[str, Any]:
    try:
        found = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise SqlError(f"TBLPROPERTIES must be one JSON object, and is not: {error}.") from None
    if not isinstance(found, dict):
        raise SqlError("""TBLPROPERTIES must be one JSON object, as in '{"producer": {}}'.""")
    for name, value in found.items():
        if name not in _PROPERTIES:
            hint = did_you_mean(name, _PROPERTIES) or f" These are: {', '.join(_PROPERTIES)}."
            raise SqlError(f"There is no table property {name!r}.{hint}")
        if name in ("producer", "consumer") and not isinstance(value, dict):
            raise SqlError(f"The table property {name} must be a JSON object.")
        if name.endswith("delimiter") and (
            type(value) is not str or len(value) != 1 or value in "\r\n\0"
        ):
            raise SqlError(f"{name} must be one character, and no line end, not {value!r}.")
    return found
