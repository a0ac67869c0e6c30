"""A session's settings and variables: what SET changes, and what `${...}` stands for."""

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pystorm.sql.dialects import HIVE
from pystorm.sql.errors import SqlError
from pystorm.sql.hive.files import resolve
from pystorm.sql.resources import MEMORY, SPILL, memory_limit
from pystorm.sql.script import Statement
from pystorm.storage.hadoop import default_fs
from pystorm.topology.errors import nearest

WAREHOUSE = "hive.metastore.warehouse.dir"
_DEFAULTS = {
    "fs.defaultFS": "file:///",
    "hive.default.nulls.last": "true",
    "hive.variable.substitute": "true",
    WAREHOUSE: "",
    "sql.time.zone": "UTC",
}
_OURS = (*_DEFAULTS, MEMORY, SPILL)
_VARIABLE = re.compile(r"\$\{(?:(hiveconf|hivevar|env):)?([^\s${}]+)\}")


class Settings(dict[str, str]):
    """Any key can be set, as scripts are full of tuning for MapReduce. Only ours have an effect."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__(_DEFAULTS | {"fs.defaultFS": default_fs() or _DEFAULTS["fs.defaultFS"]})
        self._given = config
        for key, value in config.items():
            if key in _OURS or key.startswith("hivevar:"):
                self.set(key, str(value))

    def flag(self, key: str) -> bool:
        return self[key].lower() == "true"

    def set(self, key: str, value: str) -> str | None:
        """Returns a warning if the key looks like a misspelling of one of ours."""
        key = key.removeprefix("hiveconf:")
        if _DEFAULTS.get(key) == "true" and value.lower() not in ("true", "false"):
            raise SqlError(f"{key} is true or false, not {value!r}.")
        if key == "sql.time.zone":
            replace(HIVE, time_zone=value)
        if key == MEMORY:
            memory_limit({key: value})
        if key == "fs.defaultFS":
            if not value.startswith(("file:", "hdfs://")):
                raise SqlError(f"{key} is file:/// or hdfs://host:port, not {value!r}.")
            resolve(value)
        self[key] = value
        near = None if key in _OURS else nearest(key, _OURS, 0.88)
        return near and f"{key} has no effect. Did you mean {near}?"

    def look_up(self, key: str) -> str | None:
        key = key.removeprefix("hiveconf:")
        if key.startswith("env:"):
            return os.environ.get(key.removeprefix("env:"))
        found = self.get(key, self._given.get(key))
        return None if found is None else str(found)

    def substituted(self, statement: Statement) -> Statement:
        """A bare `${name}` that is no variable stays, as a regex's replacement may have one."""

        def value(found: re.Match[str]) -> str:
            kind, name = found.groups()
            text = self.look_up(f"{kind or 'hivevar'}:{name}")
            if text is None and kind:
                raise statement.error(f"The variable {kind}:{name} is not set.", found.start())
            return found[0] if text is None else text

        if not self.flag("hive.variable.substitute"):
            return statement
        return replace(statement, text=_VARIABLE.sub(value, statement.text))
