"""The databases, tables and partitions, and the journal of unfinished changes, in SQLite."""

import json
import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pystorm.sql.cursor import Cursor
from pystorm.sql.dialects import HIVE
from pystorm.sql.errors import SqlError
from pystorm.sql.hive.tables import DEFAULT_DATABASE, Table
from pystorm.sql.plan import Field
from pystorm.sql.script import Statement
from pystorm.storage.folder import make_folder

VERSION = 1
_BUSY_SECS = 60
_SCHEMA = (
    "CREATE TABLE databases (name TEXT PRIMARY KEY)",
    "CREATE TABLE tables (name TEXT PRIMARY KEY, definition TEXT)",
    "CREATE TABLE partitions (owner TEXT, name TEXT, location TEXT, PRIMARY KEY (owner, name))",
    "CREATE TABLE journal (id TEXT PRIMARY KEY, record TEXT)",
    f"INSERT INTO databases VALUES ('{DEFAULT_DATABASE}')",
    f"PRAGMA user_version = {VERSION}",
)
_FIELD_LISTS = ("columns", "partition_columns")


class Catalogue:
    """Each call is atomic and durable; `change` makes several so. Locking tables is not its job."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        make_folder(folder)
        self._db = sqlite3.connect(
            folder / "catalogue.db",
            timeout=_BUSY_SECS,
            isolation_level=None,
            check_same_thread=False,
        )
        # A commit deletes SQLite's own journal, and only EXTRA makes that survive a power cut.
        self._run("PRAGMA synchronous = EXTRA")
        if not self._version():
            with self.change():
                for statement in () if self._version() else _SCHEMA:
                    self._run(statement)
        if (found := self._version()) != VERSION:
            self.close()
            raise SqlError(
                f"The catalogue in {folder} has version {found}, and this pystorm reads version "
                f"{VERSION}. Upgrade pystorm."
            )

    def _version(self) -> int:
        return int(self._run("PRAGMA user_version")[0][0])

    def _run(self, sql: str, *values: object) -> list[Any]:
        try:
            return self._db.execute(sql, values).fetchall()
        except sqlite3.Error as error:
            raise SqlError(f"The catalogue in {self.folder} cannot be used: {error}.") from error

    @contextmanager
    def change(self) -> Iterator[None]:
        self._run("BEGIN IMMEDIATE")
        try:
            yield
            self._run("COMMIT")
        finally:
            self._db.rollback()

    def close(self) -> None:
        self._db.close()

    def databases(self) -> list[str]:
        return [name for (name,) in self._run("SELECT name FROM databases ORDER BY name")]

    def add_database(self, name: str) -> None:
        self._run("INSERT INTO databases VALUES (?)", name)

    def drop_database(self, name: str) -> None:
        self._run("DELETE FROM databases WHERE name = ?", name)

    def table_names(self, database: str) -> list[str]:
        names = (name.split(".") for (name,) in self._run("SELECT name FROM tables ORDER BY name"))
        return [name for owner, name in names if owner == database]

    def table(self, name: str) -> Table | None:
        for (text,) in self._run("SELECT definition FROM tables WHERE name = ?", name):
            stored = json.loads(text)
            for key in _FIELD_LISTS:
                stored[key] = tuple(
                    Field(column, Cursor(Statement(kind, HIVE)).type())
                    for column, kind in stored[key]
                )
            return Table(**stored)
        return None

    def save(self, table: Table) -> None:
        stored = dict(vars(table))
        for key in _FIELD_LISTS:
            stored[key] = [(each.name, HIVE.type_name(each.type)) for each in stored[key]]
        self._run("REPLACE INTO tables VALUES (?, ?)", table.name, json.dumps(stored))

    def drop(self, table: Table) -> None:
        self._run("DELETE FROM tables WHERE name = ?", table.name)
        self._run("DELETE FROM partitions WHERE owner = ?", table.name)

    def locations(self, but: Table) -> list[tuple[str, str]]:
        """Every folder of every other table, with the table's name."""
        tables = self._run("SELECT name, definition FROM tables WHERE name <> ?", but.name)
        found = self._run("SELECT owner, location FROM partitions WHERE owner <> ?", but.name)
        return [(name, json.loads(text)["location"]) for name, text in tables] + found

    def partitions(self, table: Table) -> dict[str, str]:
        """Each one's folder, by its name, in order."""
        query = "SELECT name, location FROM partitions WHERE owner = ? ORDER BY name"
        return dict(self._run(query, table.name))

    def add_partitions(self, table: Table, locations: Mapping[str, str]) -> None:
        for name, location in locations.items():
            self._run("REPLACE INTO partitions VALUES (?, ?, ?)", table.name, name, location)

    def drop_partitions(self, table: Table, names: Iterable[str]) -> None:
        for name in names:
            self._run("DELETE FROM partitions WHERE owner = ? AND name = ?", table.name, name)

    def journal(self) -> dict[str, Any]:
        return {id: json.loads(text) for id, text in self._run("SELECT id, record FROM journal")}

    def note(self, id: str, record: object) -> None:
        self._run("REPLACE INTO journal VALUES (?, ?)", id, json.dumps(record))

    def forget(self, id: str) -> None:
        self._run("DELETE FROM journal WHERE id = ?", id)
