"""Reads a script's statements in turn, and makes one topology of its INSERTs."""

import os
import sys
from collections.abc import Iterable, Mapping
from dataclasses import replace
from math import inf
from pathlib import Path
from textwrap import indent
from typing import Any

from pystorm.sql import plan as p
from pystorm.sql.binder import View, bind
from pystorm.sql.casts import assign, loses_fraction
from pystorm.sql.cursor import Cursor
from pystorm.sql.dialects import STORM
from pystorm.sql.errors import SqlError, warn
from pystorm.sql.explain import explain
from pystorm.sql.expr import Column, literal, ref
from pystorm.sql.functions import GET_TIME
from pystorm.sql.recursion import deep_recursion
from pystorm.sql.script import Place, Statement, statements
from pystorm.sql.storm.compiler import wire_query
from pystorm.sql.storm.ddl import Declaration
from pystorm.sql.storm.functions import load_function
from pystorm.sql.storm.locations import DELETED, Files, Topic, servers_in
from pystorm.sql.storm.select import Environment, Expr, Select
from pystorm.sql.storm.tables import Table
from pystorm.sql.storm.wiring import Wiring
from pystorm.sql.types import quote_name
from pystorm.topology.builder import Topology
from pystorm.topology.errors import InvalidTopology, did_you_mean
from pystorm.topology.event_time import IDLE_SECS
from pystorm.topology.guarantee import EXACTLY_ONCE

_GET_TIME = "org.apache.storm.sql.runtime.functions.scalar.datetime.GetTime2"
_IDLE = "sql.watermark.idle.secs"
_NO_PLAN = "No plan presented on DDL"

Inputs = Mapping[str, Iterable[Any]]


class Script:
    """Everything is checked when it is made, and nothing is contacted."""

    @deep_recursion()
    def __init__(
        self,
        script: str | os.PathLike[str],
        config: Mapping[str, Any] | None = None,
        inputs: Inputs | None = None,
    ) -> None:
        """`script` is its text, or a path. Of `config`, the `sql.` settings count."""
        config = config or {}
        self.folder = None if isinstance(script, str) else Path(script).resolve().parent
        text = script if isinstance(script, str) else _read(Path(script))
        dialect = replace(STORM, time_zone=str(config.get("sql.time.zone", "UTC")))
        self.environment = Environment()
        self._named: dict[str, p.Table | View] = {}
        self._functions: dict[str, Any] = {}
        tasks = config.get("topology.workers") or os.cpu_count() or 1
        self._wiring = Wiring(self.environment, tasks, _idle_secs(config), inputs)
        self.explanation: list[tuple[str, str]] = []
        """Each statement, and what is to be said of its plan."""

        cursors = [(each, Cursor(each)) for each in statements(text, dialect)]
        declared = {
            each: Declaration(each, cursor)
            for each, cursor in cursors
            if cursor.accept("CREATE", "EXTERNAL", "TABLE")
        }
        servers = {
            each.url.zookeeper: found
            for each in reversed(declared.values())
            if (found := servers_in(each.properties))
        }
        for statement, cursor in cursors:
            with Place(statement, 0):
                if statement in declared:
                    self._add_table(declared[statement].table(servers))
                plan = _NO_PLAN if statement in declared else self._read(statement, cursor)
            self.explanation.append((statement.text, plan))
        for name in (inputs or {}).keys() - self._named.keys():
            raise SqlError(f"inputs names {name!r}, which is no table.{self._near(name)}")

    def missing_topics(self) -> list[str]:
        """Of those that it writes to, as far as their brokers tell. This alone contacts them."""
        places = (table.location for table in self._wiring.sinks)
        return [each.topic for each in places if isinstance(each, Topic) and each.is_missing()]

    def input_bytes(self) -> float:
        """How much it has to read. That is infinite unless it is all in local files."""
        places = (table.location for table, _ in self._wiring.sources)
        return sum(each.size() if isinstance(each, Files) else inf for each in places)

    def topology(self) -> Topology:
        if not self._wiring.sinks:
            raise SqlError("The script has no INSERT, so there is nothing to run.")
        return self._wiring.topology({"topology.guarantee": EXACTLY_ONCE})

    def _read(self, statement: Statement, cursor: Cursor) -> str:
        if cursor.accept("INSERT", "INTO"):
            return f"plan>\n{self._insert(statement, cursor)}"
        if cursor.accept("CREATE", "FUNCTION"):
            self._add_function(statement, cursor)
        elif cursor.accept("CREATE", "VIEW") or cursor.accept("CREATE", "TEMPORARY", "VIEW"):
            self._add_view(cursor)
        elif cursor.at("CREATE", "TABLE"):
            raise SqlError(
                "Tables are kept elsewhere, so write CREATE EXTERNAL TABLE t (...) "
                "LOCATION 'kafka://topic?bootstrap-servers=host:9092'."
            )
        elif cursor.at("SELECT") or cursor.at("WITH"):
            raise SqlError("A query needs somewhere to write. Put INSERT INTO table before it.")
        else:
            raise SqlError(
                "A statement starts with CREATE EXTERNAL TABLE, CREATE VIEW, CREATE FUNCTION or "
                "INSERT INTO."
            )
        return _NO_PLAN

    def _add_table(self, table: Table) -> None:
        fields = tuple(p.Field(*column) for column in table.columns.items())
        self._add(table.name, p.Table(table.name, fields, quote_name(table.name), source=table))

    def _add_view(self, cursor: Cursor) -> None:
        name = cursor.name()
        names = cursor.listed(cursor.name) if cursor.at("(") else []
        cursor.expect("AS")
        view = View(cursor.query(), tuple(names))
        cursor.end()
        width = len(bind(view.query, self._find, self._functions).columns)
        if names and len(names) != width:
            raise SqlError(f"{name} names {len(names)} columns, and its query has {width}.")
        self._add(name, view)

    def _add(self, name: str, named: p.Table | View) -> None:
        if self._named.setdefault(name, named) is not named:
            raise SqlError(f"There is a table or a view named {name} already.")

    def _add_function(self, statement: Statement, cursor: Cursor) -> None:
        name = cursor.name()
        cursor.expect("AS")
        at, path = cursor.mark(), cursor.string()
        if cursor.at("USING", "JAR"):
            raise cursor.error(
                "USING JAR is not supported. Write the function in Python, beside the script."
            )
        cursor.end()
        if name in self._functions:
            raise SqlError(f"There is a function named {name} already.")
        if path == _GET_TIME:
            self._functions[name] = GET_TIME
            return
        if self.folder and str(self.folder) not in sys.path:
            sys.path.insert(0, str(self.folder))
        sql, zone = f"python_{len(self._functions)}", statement.dialect.time_zone
        with Place(statement, at):
            function = load_function(name, path, sql, zone)
        self.environment.functions.append(function)
        self._functions[name] = p.UserFunction(name, function.parameters, function.result, sql)

    def _find(self, parts: tuple[str, ...]) -> p.Table | View:
        if (name := ".".join(parts)) not in self._named:
            raise SqlError(f"There is no table {name}.{self._near(name)}")
        return self._named[name]

    def _near(self, name: str) -> str:
        return did_you_mean(name, self._named) or " Declare it first, with CREATE EXTERNAL TABLE."

    def _insert(self, statement: Statement, cursor: Cursor) -> str:
        with cursor.place():
            if isinstance(found := self._find((cursor.name(),)), View):
                raise SqlError("That is a view. INSERT writes to a table.")
        table: Table = found.source
        names = _target_columns(cursor, table)
        at, query = cursor.mark(), cursor.query()
        cursor.end()
        plan = bind(query, self._find, self._functions)
        with Place(statement, at):
            if len(plan.columns) != len(names):
                raise SqlError(
                    f"The query has {len(plan.columns)} columns, and {table.name} is to get "
                    f"{len(names)}: {', '.join(names)}."
                )
            given = dict(zip(names, plan.columns, strict=True))
            casts = {
                name: _assigned(statement, table, name, given.get(name)) for name in table.columns
            }
        key = names.index(table.key) if table.key in names else None
        try:
            branches = wire_query(plan, self._wiring, table.name, key)
            for rows in branches:
                deletes = {DELETED: Expr(quote_name(DELETED), "")} if DELETED in rows.fields else {}
                if deletes and isinstance(table.location, Files):
                    raise SqlError(
                        "This query may withdraw a row, and a file cannot show that. Write to "
                        "Kafka, or leave out the condition on the aggregates."
                    )
                self._wiring.sink(table, rows.then(Select(casts | deletes)))
        except InvalidTopology as error:
            raise SqlError(str(error)) from None
        modify = f"LogicalTableModify(table=[{table.name}], operation=[INSERT])"
        return f"{modify}\n{indent(explain(plan), '  ')}"


def compile_script(
    script: str | os.PathLike[str],
    config: Mapping[str, Any] | None = None,
    inputs: Inputs | None = None,
) -> Topology:
    """The topology of a script's text, or of the script at a `Path`.

    `inputs` is for tests. It gives tables their rows, each a mapping or a message in the table's
    format. Nothing is then written: a component with each sink's name emits its rows.
    """
    topology = Script(script, config, inputs).topology()
    return topology.with_config({}, config or {})


def _idle_secs(config: Mapping[str, Any]) -> float:
    secs = config.get(_IDLE, IDLE_SECS)
    if type(secs) not in (int, float) or not secs >= 0:
        raise SqlError(f"{_IDLE} is a number of seconds, or 0 to wait for ever, not {secs!r}.")
    return secs or inf


def _read(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except OSError as error:
        raise SqlError(f"The script {path} cannot be read: {error.strerror}.") from None
    except UnicodeError:
        raise SqlError(f"The script {path} is not UTF-8 text. Save it as that.") from None


def _target_columns(cursor: Cursor, table: Table) -> list[str]:
    if not cursor.at("(") or any(
        cursor.at("(", word) for word in ("SELECT", "WITH", "VALUES", "(")
    ):
        return list(table.columns)
    names: list[str] = []

    def read() -> None:
        at, name = cursor.mark(), cursor.name()
        if name not in table.columns:
            hint = did_you_mean(name, table.columns)
            raise cursor.error(f"{table.name} has no column {name}.{hint}", at=at)
        if name in names:
            raise cursor.error(f"{name} is listed twice.", at=at)
        names.append(name)

    cursor.listed(read)
    return names


def _assigned(statement: Statement, table: Table, name: str, given: Column | None) -> Expr:
    kind, dialect = table.columns[name], statement.dialect
    target = f"{table.name}.{name} ({dialect.type_name(kind)})"
    if given is None:
        return Expr(literal(None, kind).sql, "")
    if loses_fraction(given.type, kind):
        warn(
            f"Line {statement.line}: {given.name} is {dialect.type_name(given.type)}, and may lose "
            f"its fraction in {target}. A CAST says that this is meant."
        )
    try:
        return Expr(assign(ref(given), kind, dialect).sql, f"Writing to {target}")
    except SqlError as error:
        raise SqlError(f"{given.name} cannot be written to {target}. {error.message}") from None
