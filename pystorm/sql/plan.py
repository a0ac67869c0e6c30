"""A bound query: a tree of relational steps over typed expressions."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, fields, replace
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Self

from pystorm.sql.expr import Column, Expr
from pystorm.sql.script import Place
from pystorm.sql.types import SqlType, quote_name

if TYPE_CHECKING:
    import pyarrow as pa


@dataclass(frozen=True)
class Field:
    """A table's column. `sql` is the DuckDB expression that reads it, if not its name."""

    name: str
    type: SqlType
    sql: str | None = None


@dataclass(frozen=True, eq=False)
class Table:
    """`sql` is what a FROM clause reads. In an `open` table, any other name is a NULL column."""

    name: str
    fields: tuple[Field, ...]
    sql: str = ""
    open: bool = False
    source: Any = None


@dataclass(frozen=True)
class UserFunction:
    """`sql` is the name under which the caller registers the function with DuckDB."""

    name: str
    parameters: tuple[SqlType, ...]
    result: SqlType
    sql: str


@dataclass(frozen=True)
class AggregateCall:
    """`template` is over `args`, with `{distinct}` and `{suffix}` (FILTER, OVER) left open."""

    function: str
    args: tuple[Expr, ...]
    type: SqlType
    template: str
    distinct: bool = False
    filter: Expr | None = None

    def expression(self, op: str = "aggregate", over: str = "", *operands: Expr) -> Expr:
        """The call as an expression. `over` numbers its operands after the call's own."""
        args, suffix = self.args, over
        if self.filter:
            args, suffix = (*args, self.filter), f" FILTER (WHERE ${len(args)}){over}"
        template = self.template.format(distinct="DISTINCT " * self.distinct, suffix=suffix)
        return Expr(op, self.type, (*args, *operands), None, template, repeats=True)


@dataclass(frozen=True)
class SortKey:
    value: Expr
    descending: bool
    nulls_first: bool

    @property
    def order(self) -> str:
        direction = "DESC" if self.descending else "ASC"
        return f"{direction} NULLS {'FIRST' if self.nulls_first else 'LAST'}"


@dataclass(frozen=True, eq=False)
class Plan:
    """Steps are equal only to themselves, so they can be keys."""

    at: Place | None = field(default=None, kw_only=True, repr=False)

    if TYPE_CHECKING:

        @property
        def columns(self) -> tuple[Column, ...]: ...

    @property
    def inputs(self) -> tuple["Plan", ...]:
        return tuple(self._inputs().values())

    def with_inputs(self, *inputs: "Plan") -> Self:
        named: dict[str, Any] = dict(zip(self._inputs(), inputs, strict=True))
        return replace(self, **named)

    def _inputs(self) -> dict[str, "Plan"]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Plan)}

    def walk(self) -> Iterator["Plan"]:
        """This step and all below it, without those of sub-queries in expressions."""
        yield self
        for source in self.inputs:
            yield from source.walk()

    def with_expressions(self, change: Callable[[Expr], Expr]) -> Self:
        """This step with each of its own expressions changed."""

        def changed(value: Any) -> Any:
            if isinstance(value, Expr):
                return change(value)
            if isinstance(value, tuple):
                return tuple(map(changed, value))
            if value is self or isinstance(value, AggregateCall | SortKey):
                parts = {f.name: changed(getattr(value, f.name)) for f in fields(value)}
                return replace(value, **parts)
            return value

        return changed(self)  # type: ignore[no-any-return]

    def own_expressions(self) -> list[Expr]:
        found: list[Expr] = []

        def note(expression: Expr) -> Expr:
            found.append(expression)
            return expression

        self.with_expressions(note)
        return found

    @property
    def schema(self) -> "pa.Schema":
        import pyarrow as pa

        return pa.schema([(column.name, column.type.arrow) for column in self.columns])


@dataclass(frozen=True, eq=False)
class Scan(Plan):
    table: Table
    fields: tuple[Field, ...]
    columns: tuple[Column, ...] = ()

    def select_from(self, relation: str) -> str:
        """This scan as SQL for a FROM clause, reading the table's rows from `relation`."""
        items = ", ".join(
            f"{read.sql or quote_name(read.name)} AS {column.id}"
            for read, column in zip(self.fields, self.columns, strict=True)
        )
        return f"(SELECT {items or 'TRUE AS present'} FROM {relation})"


@dataclass(frozen=True, eq=False)
class Values(Plan):
    rows: tuple[tuple[Expr, ...], ...]
    columns: tuple[Column, ...] = ()


@dataclass(frozen=True, eq=False)
class _Extension(Plan):
    """A step that passes its input's columns on."""

    input: Plan

    @property
    def columns(self) -> tuple[Column, ...]:
        return self.input.columns


@dataclass(frozen=True, eq=False)
class Filter(_Extension):
    condition: Expr


@dataclass(frozen=True, eq=False)
class Sort(_Extension):
    keys: tuple[SortKey, ...]


@dataclass(frozen=True, eq=False)
class Limit(_Extension):
    count: int | None
    offset: int = 0


@dataclass(frozen=True, eq=False)
class Unnest(_Extension):
    """A row for each position of the equally long `arrays`; if `outer`, at least one."""

    arrays: tuple[Expr, ...]
    outer: bool
    added: tuple[Column, ...]

    @property
    def columns(self) -> tuple[Column, ...]:
        return (*self.input.columns, *self.added)


@dataclass(frozen=True, eq=False)
class Windowed(_Extension):
    """A row for each window of each row. For SESSION, `size` is the gap."""

    kind: str
    time: Column
    size: timedelta
    slide: timedelta
    offset: timedelta
    partition: tuple[Column, ...]
    start: Column
    end: Column

    @property
    def columns(self) -> tuple[Column, ...]:
        return (*self.input.columns, self.start, self.end)


@dataclass(frozen=True, eq=False)
class Project(Plan):
    input: Plan
    expressions: tuple[Expr, ...]
    columns: tuple[Column, ...] = ()


@dataclass(frozen=True, eq=False)
class Aggregate(Plan):
    """The columns are the keys, then the calls. A key that is a column keeps its id."""

    input: Plan
    keys: tuple[Expr, ...]
    calls: tuple[AggregateCall, ...]
    columns: tuple[Column, ...] = ()


@dataclass(frozen=True, eq=False)
class Join(Plan):
    left: Plan
    right: Plan
    kind: str
    condition: Expr

    @property
    def columns(self) -> tuple[Column, ...]:
        return self.left.columns + (() if self.kind in ("semi", "anti") else self.right.columns)


@dataclass(frozen=True, eq=False)
class SetOperation(Plan):
    """Both sides are projections with the same types, matched by position."""

    left: Plan
    right: Plan
    kind: str
    columns: tuple[Column, ...] = ()


@dataclass(frozen=True, eq=False)
class Transform(Plan):
    """Rows pass through a script. If `keyed`, a line splits at its first tab only."""

    input: Plan
    command: str
    keyed: bool
    columns: tuple[Column, ...] = ()
