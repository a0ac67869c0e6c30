"""The three dialects, and the session settings that change what an expression means."""

from dataclasses import dataclass

from pystorm.sql.errors import SqlError
from pystorm.sql.types import SqlType


@dataclass(frozen=True)
class Dialect:
    name: str
    name_quote: str
    first_index: int
    unnamed_prefix: str
    # NULL sorts as the largest value: last under ASC, first under DESC.
    nulls_last: bool = True
    time_zone: str = "UTC"

    def __post_init__(self) -> None:
        if self.time_zone != "UTC":
            from zoneinfo import ZoneInfo

            try:
                ZoneInfo(self.time_zone)
            except (LookupError, ValueError, OSError):
                raise SqlError(
                    f"Unknown time zone {self.time_zone!r}. Use a name such as 'Europe/Paris'."
                ) from None

    @property
    def is_storm(self) -> bool:
        """Text and numbers never stand in for each other."""
        return self.name == "storm"

    @property
    def is_drill(self) -> bool:
        return self.name == "drill"

    @property
    def is_hive(self) -> bool:
        """What cannot be converted or divided is NULL, not an error."""
        return self.name == "hive"

    def fold(self, name: str, quoted: bool) -> str:
        """A name as it is kept and printed."""
        if self.is_hive:
            return name.lower()
        return name.upper() if self.is_storm and not quoted else name

    def key(self, name: str) -> str:
        """Two names are the same if their keys are equal."""
        return name if self.is_storm else name.lower()

    def type_name(self, of: SqlType) -> str:
        """A type as this dialect prints it, and reads it back."""
        if of.kind == "STRUCT":
            fields = ",".join(f"{self._spelled(n)}:{self.type_name(t)}" for n, t in of.fields)
            return f"{self.fold('STRUCT', True)}<{fields}>"
        if of.is_nested:
            return f"{self.fold(of.kind, True)}<{','.join(map(self.type_name, of.parts))}>"
        return self.fold(_TYPE_NAMES[self.name].get(str(of), str(of)), True)

    def _spelled(self, name: str) -> str:
        if name.isidentifier() and self.fold(name, False) == name:
            return name
        return (
            self.name_quote + name.replace(self.name_quote, self.name_quote * 2) + self.name_quote
        )


_TYPE_NAMES: dict[str, dict[str, str]] = {
    "storm": {"FLOAT": "REAL", "BINARY": "VARBINARY"},
    "drill": {"BINARY": "VARBINARY"},
    "hive": {"VARCHAR": "STRING", "NULL": "VOID"},
}

STORM = Dialect("storm", '"', 1, "EXPR$")
DRILL = Dialect("drill", "`", 0, "EXPR$")
HIVE = Dialect("hive", "`", 0, "_c")
