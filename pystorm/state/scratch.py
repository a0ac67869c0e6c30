"""A SQLite database for what has outgrown memory.

Checkpoints do not depend on it. SQLite unlinks its file at once, so no crash leaves one behind.
"""

import sqlite3
from collections.abc import Callable, Mapping, Sequence
from itertools import chain, islice
from typing import Any, NoReturn

Fatal = Callable[[str], NoReturn]

# Older versions of SQLite take 999 parameters.
_ROWS_PER_INSERT = 300


class Scratch:
    def __init__(self, schema: str, cache_kb: int, fatal: Fatal) -> None:
        self._fatal = fatal
        self._db = sqlite3.connect("", isolation_level=None, check_same_thread=False)
        self._db.executescript(
            f"PRAGMA journal_mode = OFF; PRAGMA cache_size = -{cache_kb}; {schema}"
        )

    def run(self, statement: str, *arguments: Any) -> list[Any]:
        try:
            return self._db.execute(statement, arguments).fetchall()
        except sqlite3.Error as error:
            self._fatal(
                f"its state does not fit in memory, and cannot go to disk: {error}. Free some "
                "space in the folder that SQLITE_TMPDIR names, by default /var/tmp"
            )

    def insert(self, table: str, columns: Mapping[str, Sequence[Any]]) -> None:
        """Many rows to a statement take half the time of one. Their numbers are few, as each
        would be compiled anew."""
        insert = f"INSERT OR REPLACE INTO {table} ({','.join(columns)}) VALUES "
        row, rows = f"({','.join('?' * len(columns))})", zip(*columns.values(), strict=True)
        left = len(next(iter(columns.values())))
        self.run("BEGIN")
        for size in (_ROWS_PER_INSERT, 16, 1):
            statement = insert + ",".join([row] * size)
            for _ in range(left // size):
                self.run(statement, *chain.from_iterable(islice(rows, size)))
            left %= size
        self.run("COMMIT")

    def close(self) -> None:
        self._db.close()
