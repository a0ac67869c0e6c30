"""What the catalogue knows of a table, and how partitions are named."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from urllib.parse import unquote

from pystorm.sql.hive.files import is_within
from pystorm.sql.plan import Field

DEFAULT_DATABASE = "default"
DEFAULT_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_ESCAPED = re.compile(r"""[\x00-\x1f"#%'*/:=?\\\x7f{\[\]^]""")


@dataclass(frozen=True)
class Table:
    name: str
    """With its database, as in `default.logs`."""
    columns: tuple[Field, ...]
    location: str
    serde: str
    """The Java class's name."""
    properties: Mapping[str, str] = field(default_factory=dict)
    """The SerDe's and the table's together, as Hive reads them."""
    partition_columns: tuple[Field, ...] = ()
    external: bool = False
    comments: Mapping[str, str] = field(default_factory=dict)

    @property
    def fields(self) -> tuple[Field, ...]:
        return self.columns + self.partition_columns

    def __str__(self) -> str:
        return self.name.removeprefix(f"{DEFAULT_DATABASE}.")

    def with_properties(self, more: Mapping[str, str]) -> "Table":
        external = more.get("EXTERNAL", str(self.external)).lower() == "true"
        return replace(self, properties={**self.properties, **more}, external=external)

    def folder(self, partition: str, known: Mapping[str, str]) -> str:
        """Where a partition is, or would be. The empty name stands for the whole table."""
        return known.get(partition) or f"{self.location}/{partition}".removesuffix("/")

    def root_of(self, folder: str) -> str:
        """The table's own folder, unless the partition in `folder` is elsewhere."""
        return self.location if is_within(folder, self.location) else folder

    def partition_name(self, values: Iterable[str]) -> str:
        """Such as `day=2021-07-01/hour=5`."""
        pairs = zip(self.partition_columns, values, strict=False)
        return "/".join(f"{_escape(column.name)}={_escape(value)}" for column, value in pairs)


def partition_values(name: str) -> list[str]:
    return [unquote(step.partition("=")[2]) for step in name.split("/")]


def _escape(text: str) -> str:
    return _ESCAPED.sub(lambda found: f"%{ord(found[0]):02X}", text)
