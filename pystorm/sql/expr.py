"""Typed expressions, and the DuckDB SQL for each.

An expression's SQL is its template with `$0`, `$1` replaced by its arguments' SQL. Templates
are our own text. What users write arrives only through `literal` and `quote_name`.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from functools import cached_property
from typing import Any

from pystorm.sql import types
from pystorm.sql.errors import SqlError
from pystorm.sql.script import Place
from pystorm.sql.types import BOOLEAN, SqlType
from pystorm.sql.types import quote_name as quote_name

FAILURE_MARK = "<!>"
MAX_DEPTH = 250
MAX_SQL_CHARACTERS = 4_000_000
# A longer argument that is needed twice is computed once and named. Otherwise the SQL would
# double with each level of nesting.
_MAX_REPEATED = 400
_PLACEHOLDER = re.compile(r"\$(\d+)")
_INFIX = {"and", "or", "like", "||", *"+-*/%=<>", "<=", ">=", "<>"}
_VOLATILE = {"now", "rand"}
_COMPUTED_ONCE = {"rand", "python", "subquery"}
# DuckDB allows neither of these inside a lambda.
_PINNED = {"over", "subquery"}


@dataclass(frozen=True)
class Column:
    """`id` is unique in its plan, and is the only name that generated SQL uses."""

    id: str
    name: str
    type: SqlType


@dataclass(frozen=True)
class Expr:
    op: str
    type: SqlType
    args: tuple["Expr", ...] = ()
    value: Any = None
    template: str = ""
    # Whether this step itself can fail; `fails` includes the arguments.
    raises: bool = False
    # An aggregate's arguments belong to other rows, so they cannot be named outside it.
    repeats: bool = False
    at: Place | None = field(default=None, compare=False, repr=False)
    ops: frozenset[str] = field(init=False, compare=False, repr=False)
    fails: bool = field(init=False, compare=False, repr=False)
    depth: int = field(init=False, compare=False, repr=False)
    size: int = field(init=False, compare=False, repr=False)
    _named: tuple[int, ...] = field(init=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        args = self.args
        uses = Counter(map(int, _PLACEHOLDER.findall(self.template))) if args else {}
        named = [i for i, count in uses.items() if count > 1 and args[i].is_costly]
        if self.repeats or any(args[i].ops & _PINNED for i in uses if i not in named):
            named = []
        size = sum(arg.size * (1 if i in named else uses.get(i, 1)) for i, arg in enumerate(args))
        vars(self).update(
            ops=frozenset([self.op]).union(*(arg.ops for arg in args)),
            fails=self.raises or any(arg.fails for arg in args),
            depth=1 + max((arg.depth for arg in args), default=0),
            size=len(self.template) + size,
            _named=tuple(named),
        )
        if self.depth > MAX_DEPTH or self.size > MAX_SQL_CHARACTERS:
            raise SqlError(
                f"This expression is too large, or more than {MAX_DEPTH} steps deep. "
                "Compute a part of it in a sub-query."
            )

    def __str__(self) -> str:
        """Close to what the user wrote, with the conversions that were added."""
        if self.op == "column":
            return str(self.value.name)
        if self.op == "literal":
            plain = "NULL" if self.value is None else str(self.value)
            return quote_text(plain) if isinstance(self.value, str) else plain
        name = self.value if self.op == "python" else self.op.upper()
        args = [arg for arg in self.args if arg.op != "raw"]
        if self.op in _INFIX:
            return f" {name} ".join(f"({a})" if a.op in _INFIX else str(a) for a in args)
        if self.op == "cast" and args:
            return f"CAST({args[0]} AS {self.type})"
        return f"{name}({', '.join(map(str, args))})"

    @property
    def volatile(self) -> bool:
        return bool(self.ops & _VOLATILE)

    @property
    def is_costly(self) -> bool:
        return self.size > _MAX_REPEATED or bool(self.ops & _COMPUTED_ONCE)

    @cached_property
    def sql(self) -> str:
        if not self.args:
            return self.template
        names = {i: f"v{i}" for i in self._named}
        body = _PLACEHOLDER.sub(
            lambda match: names.get(int(match[1])) or self.args[int(match[1])].sql, self.template
        )
        if not names:
            return body
        values = ", ".join(self.args[i].sql for i in names)
        return f"invoke(lambda {', '.join(names.values())}: {body}, {values})"

    @cached_property
    def columns(self) -> frozenset[Column]:
        if self.op == "column":
            return frozenset([self.value])
        return frozenset().union(*(arg.columns for arg in self.args))

    def walk(self) -> Iterator["Expr"]:
        pending = [self]
        while pending:
            yield (found := pending.pop())
            pending += reversed(found.args)

    def rewrite(self, change: Callable[["Expr"], "Expr | None"]) -> "Expr":
        """Replace the outermost parts for which `change` returns something."""
        if changed := change(self):
            return changed
        if not self.args:
            return self
        return replace(self, args=tuple(arg.rewrite(change) for arg in self.args))

    def substitute(self, values: Mapping[Column, "Expr"]) -> "Expr":
        return self.rewrite(lambda e: values.get(e.value) if e.op == "column" else None)


def call(op: str, result: SqlType, template: str, *args: Expr, raises: bool = False) -> Expr:
    """The template must be safe as an operand: a call, a CASE or in brackets."""
    return Expr(op, result, args, None, template, raises)


def ref(column: Column) -> Expr:
    return Expr("column", column.type, value=column, template=column.id)


def raw(sql: str, result: SqlType) -> Expr:
    """Trusted DuckDB SQL, taken as it is."""
    return Expr("raw", result, template=sql)


def slots(count: int, start: int = 0, separator: str = ", ") -> str:
    return separator.join(f"${i}" for i in range(start, start + count))


def failure(message: str, result: SqlType) -> str:
    """SQL that fails with the text of the SQL `message`. Unlike `error()`, TRY catches it."""
    failing = f"CAST('{FAILURE_MARK}' || {message} || '{FAILURE_MARK}' AS INT)"
    return failing if result == types.INT else f"CAST({failing}::VARCHAR AS {result.duckdb})"


def shared(value: Expr, build: Callable[[Expr], Expr]) -> Expr:
    """`build(value)`, for a `build` that uses its argument more than once."""
    if not value.is_costly:
        return build(value)
    name = f"w{value.size}"
    body = build(raw(name, value.type))
    if body.ops & _PINNED:
        return build(value)
    return call("let", body.type, f"invoke(lambda {name}: $1, $0)", value, body)


def quote_text(text: str) -> str:
    """A DuckDB expression for exactly `text`."""
    if "\0" in text:
        return f"decode(from_hex('{text.encode().hex()}'))"
    return "'" + text.replace("'", "''") + "'"


def literal(value: Any, of: SqlType | None = None) -> Expr:
    of = of or _type_of(value)
    if value is None:
        sql = "NULL" if of == types.NULL else f"CAST(NULL AS {of.duckdb})"
    elif isinstance(value, bool):
        sql = str(value).upper()
    elif isinstance(value, str):
        sql = quote_text(value)
    elif isinstance(value, bytes):
        sql = f"from_hex('{value.hex()}')"
    elif isinstance(value, timedelta):
        sql = f"to_microseconds({value // timedelta(microseconds=1)})"
    elif of == types.MONTHS:
        sql = f"to_months({value})"
    elif of.is_integer:
        sql = f"CAST({value} AS {of.duckdb})"
    else:
        sql = f"CAST('{value:{'f' if isinstance(value, Decimal) else ''}}' AS {of.duckdb})"
    return Expr("literal", of, value=value, template=sql)


_LITERAL_TYPES = {
    type(None): types.NULL,
    bool: BOOLEAN,
    float: types.DOUBLE,
    str: types.VARCHAR,
    bytes: types.BINARY,
    date: types.DATE,
    time: types.TIME,
    datetime: types.TIMESTAMP,
    timedelta: types.INTERVAL,
}


def _type_of(value: Any) -> SqlType:
    if type(value) is int and -(2**63) <= value < 2**63:
        return types.INT if -(2**31) <= value < 2**31 else types.BIGINT
    if type(value) in (int, Decimal):
        whole, _, fraction = f"{Decimal(value).copy_abs():f}".partition(".")
        return types.decimal(max(len(whole.lstrip("0") + fraction), 1), len(fraction))
    return _LITERAL_TYPES[type(value)]


TRUE = literal(True)


def conjuncts(condition: Expr, op: str = "and") -> list[Expr]:
    if condition.op == op:
        return [part for arg in condition.args for part in conjuncts(arg, op)]
    return [] if op == "and" and condition == TRUE else [condition]


def conjunction(parts: Iterable[Expr], op: str = "and") -> Expr:
    """AND or OR. A part that can fail runs only on rows that those before it leave open."""
    first, *rest = list(parts) or [literal(op == "and")]
    if not rest:
        return first
    if not any(part.fails for part in rest):
        return call(op, BOOLEAN, f"({slots(1 + len(rest), 0, f' {op.upper()} ')})", first, *rest)
    half = (len(rest) - 1) // 2
    left, right = conjunction([first, *rest[:half]], op), conjunction(rest[half:], op)
    settled = "NOT $0 THEN FALSE" if op == "and" else "$0 THEN TRUE"
    return call(op, BOOLEAN, f"CASE WHEN {settled} ELSE $0 {op.upper()} $1 END", left, right)
