"""The SQL types, and their forms in Arrow and DuckDB."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from pystorm.sql.errors import SqlError

if TYPE_CHECKING:
    import pyarrow as pa

MAX_PRECISION = 38
INTEGER_DIGITS = {"TINYINT": 3, "SMALLINT": 5, "INT": 10, "BIGINT": 19}

_ARROW = {
    "BOOLEAN": "bool",
    "TINYINT": "int8",
    "SMALLINT": "int16",
    "INT": "int32",
    "BIGINT": "int64",
    "FLOAT": "float",
    "DOUBLE": "double",
    "VARCHAR": "string",
    "CHAR": "string",
    "ANY": "string",
    "BINARY": "binary",
    "DATE": "date32[day]",
    "TIME": "time64[us]",
    "TIMESTAMP": "timestamp[us]",
    "INTERVAL": "month_day_nano_interval",
    "INTERVAL MONTHS": "month_day_nano_interval",
    "NULL": "null",
}
_DUCKDB = {
    "CHAR": "VARCHAR",
    "ANY": "VARCHAR",
    "BINARY": "BLOB",
    "INTERVAL MONTHS": "INTERVAL",
    "NULL": '"NULL"',
}


def quote_name(name: str) -> str:
    """A DuckDB identifier that means exactly `name`."""
    if not name or "\0" in name:
        raise SqlError(f"The name {name!r} is empty or holds a NUL character.")
    return '"' + name.replace('"', '""') + '"'


@dataclass(frozen=True)
class SqlType:
    """`element` is also a map's value type. `length` bounds text and binary values."""

    kind: str
    precision: int = 0
    scale: int = 0
    length: int | None = None
    element: "SqlType | None" = None
    key: "SqlType | None" = None
    fields: tuple[tuple[str, "SqlType"], ...] = ()

    @property
    def is_integer(self) -> bool:
        return self.kind in INTEGER_DIGITS

    @property
    def is_float(self) -> bool:
        return self.kind in ("FLOAT", "DOUBLE")

    @property
    def is_numeric(self) -> bool:
        return self.is_integer or self.is_float or self.kind == "DECIMAL"

    @property
    def is_text(self) -> bool:
        return self.kind in ("VARCHAR", "CHAR")

    @property
    def is_dated(self) -> bool:
        return self.kind in ("DATE", "TIMESTAMP")

    @property
    def is_interval(self) -> bool:
        return self.kind.startswith("INTERVAL")

    @property
    def is_nested(self) -> bool:
        return self.kind in ("ARRAY", "MAP", "STRUCT")

    @property
    def digits(self) -> int:
        """How many digits an exact number may have before its point."""
        return INTEGER_DIGITS.get(self.kind, self.precision - self.scale)

    @property
    def parts(self) -> tuple["SqlType", ...]:
        """An array's element, a map's key and value, or a struct's fields."""
        return tuple(filter(None, (self.key, self.element, *(t for _, t in self.fields))))

    @property
    def arrow(self) -> "pa.DataType":
        import pyarrow as pa

        parts = [part.arrow for part in self.parts]
        match self.kind:
            case "DECIMAL":
                return pa.decimal128(self.precision, self.scale)
            case "ARRAY":
                return pa.list_(*parts)
            case "MAP":
                return pa.map_(*parts)
            case "STRUCT":
                return pa.struct(zip((name for name, _ in self.fields), parts, strict=True))
        return pa.type_for_alias(_ARROW[self.kind])

    @property
    def duckdb(self) -> str:
        match self.kind:
            case "DECIMAL":
                return str(self)
            case "ARRAY":
                return f"{self.parts[0].duckdb}[]"
            case "MAP":
                return f"MAP({', '.join(part.duckdb for part in self.parts)})"
            case "STRUCT":
                return f"STRUCT({', '.join(f'{quote_name(n)} {t.duckdb}' for n, t in self.fields)})"
        return _DUCKDB.get(self.kind, self.kind)

    def __str__(self) -> str:
        if self.kind == "DECIMAL":
            return f"DECIMAL({self.precision},{self.scale})"
        if self.kind == "STRUCT":
            return f"STRUCT<{','.join(f'{name}:{t}' for name, t in self.fields)}>"
        if self.is_nested:
            return f"{self.kind}<{','.join(map(str, self.parts))}>"
        return self.kind if self.length is None else f"{self.kind}({self.length})"


BOOLEAN = SqlType("BOOLEAN")
TINYINT = SqlType("TINYINT")
SMALLINT = SqlType("SMALLINT")
INT = SqlType("INT")
BIGINT = SqlType("BIGINT")
FLOAT = SqlType("FLOAT")
DOUBLE = SqlType("DOUBLE")
VARCHAR = SqlType("VARCHAR")
BINARY = SqlType("BINARY")
DATE = SqlType("DATE")
TIME = SqlType("TIME")
TIMESTAMP = SqlType("TIMESTAMP")
INTERVAL = SqlType("INTERVAL")
MONTHS = SqlType("INTERVAL MONTHS")
# Any JSON value, held as its text. JSON's null is SQL's NULL.
ANY = SqlType("ANY")
# The type of a bare NULL and of a field that no record has. It converts to every other.
NULL = SqlType("NULL")


def decimal(precision: int, scale: int) -> SqlType:
    if not (0 <= scale <= precision <= MAX_PRECISION and precision):
        raise SqlError(
            f"DECIMAL({precision},{scale}) is not supported: the precision is 1 to "
            f"{MAX_PRECISION}, and the scale no more than the precision."
        )
    return SqlType("DECIMAL", precision, scale)


def array(element: SqlType) -> SqlType:
    return SqlType("ARRAY", element=element)


def map_of(key: SqlType, value: SqlType) -> SqlType:
    if key.is_nested:
        raise SqlError(f"A map's key cannot be {key}.")
    return SqlType("MAP", key=VARCHAR if key == NULL else key, element=value)


def struct(fields: Iterable[tuple[str, SqlType]]) -> SqlType:
    fields = tuple(fields)
    if len({name.lower() for name, _ in fields}) < len(fields):
        raise SqlError("A struct has two fields of the same name.")
    return SqlType("STRUCT", fields=fields)


def from_arrow(given: "pa.DataType") -> SqlType:
    import pyarrow as pa

    if pa.types.is_decimal(given):
        return decimal(given.precision, given.scale)
    if pa.types.is_map(given):
        return map_of(from_arrow(given.key_type), from_arrow(given.item_type))
    if pa.types.is_list(given) or pa.types.is_large_list(given):
        return array(from_arrow(given.value_type))
    if pa.types.is_struct(given):
        return struct((field.name, from_arrow(field.type)) for field in given)
    if pa.types.is_dictionary(given):
        return from_arrow(given.value_type)
    for kind, alias in _ARROW.items():
        if alias == str(given).removeprefix("large_"):
            return SqlType(kind)
    raise SqlError(f"Arrow's type {given} has no SQL type.")
