"""Drill's statements."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Any

import pyarrow as pa

from pystorm.sql.cursor import Cursor, Query
from pystorm.sql.dialects import DRILL
from pystorm.sql.drill.brokers import Brokers, Snapshot
from pystorm.sql.drill.messages import load_reader
from pystorm.sql.drill.options import DEFAULTS, JSON_READER, READER, SystemOptions, checked, known
from pystorm.sql.drill.pieces import METADATA
from pystorm.sql.drill.plugins import Plugins
from pystorm.sql.drill.query import Select
from pystorm.sql.errors import SqlError
from pystorm.sql.script import Statement, statements
from pystorm.sql.session import Job, Result, Session
from pystorm.topology.errors import PystormError
from pystorm.topology.settings import read_config_file

_ZONE = "sql.time.zone"
_UNSUPPORTED = "CREATE DROP INSERT UPDATE DELETE MERGE TRUNCATE ANALYZE REFRESH"


class DrillSession(Session):
    def __init__(
        self,
        config: Mapping[str, Any] | None = None,
        *,
        row_limit: int | None = None,
        from_afar: bool = False,
        read_only: bool = False,
    ) -> None:
        """`config` defaults to storm.yaml, and may hold options too. A session `from_afar` cannot
        choose code to load, and a `read_only` one changes nothing that lasts."""
        self._config = read_config_file(None) if config is None else config
        self._row_limit, self._from_afar, self._read_only = row_limit, from_afar, read_only
        self._plugins, self._system = Plugins(), SystemOptions()
        self._options = {
            name: checked(name, self._config[name]) for name in DEFAULTS if name in self._config
        }
        self._dialect = replace(DRILL, time_zone=str(self._config.get(_ZONE, "UTC")))
        self._schema: str | None = None
        self._columns: set[str] = set()

    @property
    def prompt(self) -> str:
        return f"drill ({self._schema})" if self._schema else "drill"

    def statements(self, script: str) -> Sequence[Statement]:
        return statements(script, DRILL)

    def execute(self, statement: Statement, job: Job) -> Result:
        cursor = Cursor(replace(statement, dialect=self._dialect))
        if cursor.accept("USE"):
            name = ".".join(cursor.names())
            cursor.end()
            return _done(f"Default schema changed to [{self.use(name)}]")
        if cursor.accept("SHOW"):
            return self._show(cursor, job)
        if cursor.at("ALTER") or cursor.at("SET") or cursor.at("RESET"):
            return self._alter(cursor)
        if cursor.accept("DESCRIBE") or cursor.accept("DESC"):
            return self._describe(cursor, job)
        for word in _UNSUPPORTED.split():
            if cursor.at(word):
                raise cursor.error(f"{word} is not supported: topics can only be read.")
        explains = cursor.accept("EXPLAIN")
        if explains and cursor.accept("PLAN"):
            cursor.expect("FOR")
        query = cursor.query()
        cursor.end()
        select = self._select(query, job, None if explains else self._row_limit)
        result = select.explain() if explains else select.run()
        self._columns = self._columns.union(select.seen_names())
        return result

    def use(self, schema: str) -> str:
        self._schema = self._plugins.enabled(schema).name
        return self._schema

    def set_option(self, name: str, value: Any, system: bool = False) -> str:
        """Returns the option's own spelling."""
        if name.lower() == _ZONE and not system:
            self._dialect = replace(DRILL, time_zone=str(value))
            return _ZONE
        value = checked(name := known(name), value)
        if name == READER and value != JSON_READER:
            configured = self._system.read().get(READER), self._config.get(READER)
            if self._from_afar and value not in configured:
                raise SqlError(
                    f"Over HTTP, {READER} cannot name code to load. Set it with ALTER SYSTEM in "
                    "`pystorm drill` on the UI's machine."
                )
            load_reader(value)
        (self._system if system else self._options)[name] = value
        return name

    def names(self) -> Iterator[str]:
        yield from map(_quoted, (*METADATA, *DEFAULTS, _ZONE, *self._columns))
        for schema in self._plugins.names():
            with suppress(PystormError), Job() as job:
                plugin = self._plugins.enabled(schema)
                yield _quoted(schema)
                for topic in map(_quoted, Brokers(plugin, job).topics()):
                    yield f"{_quoted(schema)}.{topic}"
                    yield from [topic] * (schema == self._schema)

    def close(self) -> None:
        """Connections and files belong to each statement's job."""

    def _select(self, query: Query, job: Job, row_limit: int | None) -> Select:
        brokers = cache(lambda schema: Brokers(self._plugins.enabled(schema), job))
        snapshot: Callable[[str, str], Snapshot] = cache(
            lambda schema, topic: Snapshot(brokers(schema), topic)
        )

        def named(parts: tuple[str, ...]) -> Snapshot:
            try:
                if len(parts) > 1:
                    return snapshot(parts[0].lower(), ".".join(parts[1:]))
                return snapshot(self._default_schema(f"Write kafka.{_quoted(parts[0])}"), parts[0])
            except PystormError as error:
                job.check()
                raise SqlError(str(error)) from None

        options = self._system.overlaid(self._options)
        return Select(query, named, options, self._config, job, row_limit)

    def _default_schema(self, instead: str) -> str:
        if self._schema is None:
            raise SqlError(f"No schema is chosen. {instead}, or first run USE kafka.")
        return self._schema

    def _show(self, cursor: Cursor, job: Job) -> Result:
        if cursor.accept("SCHEMAS") or cursor.accept("DATABASES"):
            cursor.end()
            names = [name for name in self._plugins.names() if self._plugins[name].enabled]
            return Result.of({"SCHEMA_NAME": pa.array(names, pa.string())})
        cursor.expect("TABLES")
        named = cursor.name() if cursor.accept("IN") or cursor.accept("FROM") else None
        cursor.end()
        plugin = self._plugins.enabled(named or self._default_schema("Write SHOW TABLES IN kafka"))
        topics = pa.array(Brokers(plugin, job).topics(), pa.string())
        return Result.of(
            {"TABLE_SCHEMA": pa.repeat(plugin.name, len(topics)), "TABLE_NAME": topics}
        )

    def _describe(self, cursor: Cursor, job: Job) -> Result:
        cursor.accept("TABLE")
        table = ".".join(f"`{name.replace('`', '``')}`" for name in cursor.names())
        cursor.end()
        query = Cursor(Statement(f"SELECT * FROM {table}", self._dialect)).query()
        fields = self._select(query, job, None).describe()
        self._columns = self._columns.union(names := [each.name for each in fields])
        return Result.of(
            {
                "COLUMN_NAME": names,
                "DATA_TYPE": [each.type.kind for each in fields],
                "IS_NULLABLE": ["YES"] * len(fields),
            }
        )

    def _alter(self, cursor: Cursor) -> Result:
        system = False
        if cursor.accept("ALTER") and not (system := cursor.accept("SYSTEM")):
            cursor.expect("SESSION")
        if system and self._read_only:
            raise SqlError("ALTER SYSTEM needs full access. Use ALTER SESSION, or `options`.")
        if cursor.accept("RESET"):
            name = "ALL" if cursor.accept("ALL") else ".".join(cursor.names())
            cursor.end()
            if name in ("ALL", _ZONE) and not system:
                self.set_option(_ZONE, self._config.get(_ZONE, "UTC"))
            for each in DEFAULTS if name == "ALL" else [] if name == _ZONE else [known(name)]:
                self._system.reset(each) if system else self._options.pop(each, None)
            return _done(f"{name} updated.")
        cursor.expect("SET")
        name = ".".join(cursor.names())
        cursor.expect("=")
        value = cursor.literal()
        cursor.end()
        return _done(f"{self.set_option(name, value, system)} updated.")


def _done(summary: str) -> Result:
    return Result.of({"ok": [True], "summary": [summary]})


def _quoted(name: str) -> str:
    return name if re.fullmatch(r"[A-Za-z_]\w*", name) else f"`{name.replace('`', '``')}`"
