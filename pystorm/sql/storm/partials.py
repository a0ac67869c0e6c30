"""Aggregates in three parts: begun on a batch, merged in an operator, and finished after it."""

from collections.abc import Sequence
from typing import NamedTuple

from pystorm.sql import plan as p
from pystorm.sql import types
from pystorm.sql.expr import Column, Expr, call, literal, ref
from pystorm.sql.functions.aggregates import finish_avg, finish_sum
from pystorm.sql.types import BIGINT, DOUBLE, SqlType

FUNCTIONS = "count", "sum", "min", "max", "avg", "bool_and", "bool_or"
_OF_SET = {"count": "len({})", "sum": "list_sum({})"}


class Partial(NamedTuple):
    """`function` of the column `argument`, or of whole rows."""

    function: str
    argument: Column | None

    @property
    def type(self) -> SqlType:
        if self.argument is None or self.function == "count":
            return BIGINT
        kind = self.argument.type
        if self.function == "sum":
            return DOUBLE if kind.is_float else types.decimal(types.MAX_PRECISION, kind.scale)
        return types.array(kind) if self.function == "set" else kind

    def begin(self) -> str:
        name = self.argument.id if self.argument else "*"
        if self.function == "set":
            return f"list(DISTINCT {name}) FILTER ({name} IS NOT NULL)"
        return f"CAST({self.function}({name}) AS {self.type.duckdb})"

    def merge(self, name: str, only: str = "") -> str:
        if self.function == "set":
            return f"list_distinct(flatten(list({name}) {only}))"
        function = "sum" if self.function == "count" else self.function
        return f"CAST({function}({name}) {only} AS {self.type.duckdb})"


class Partials:
    """Those that some calls need, each once."""

    def __init__(self, calls: Sequence[p.AggregateCall]) -> None:
        self.arguments: dict[Expr, Column] = {}
        self._stored: dict[Partial, str] = {}
        self._results: dict[tuple[str, Partial], Column] = {}
        self._calls = [(each, self._needs(each)) for each in calls]

    @property
    def types(self) -> dict[str, SqlType]:
        return {name: partial.type for partial, name in self._stored.items()}

    def begun(self) -> list[str]:
        return [f"{partial.begin()} AS {name}" for partial, name in self._stored.items()]

    def merged(self) -> list[str]:
        return [f"{partial.merge(name)} AS {name}" for partial, name in self._stored.items()]

    def results(self, prefix: str = "", only: str = "") -> dict[str, str]:
        """What an operator emits. Sets stay behind, as they may be large."""
        found = {}
        for (function, partial), column in self._results.items():
            sql = partial.merge(self._stored[partial], only)
            if partial.function == "set":
                sql = f"CAST({_OF_SET[function].format(sql)} AS {column.type.duckdb})"
            found[prefix + column.id] = f"coalesce({sql}, 0)" if function == "count" else sql
        return found

    def finished(self, prefix: str = "") -> list[Expr]:
        """Each call's value, over those results."""

        def read(column: Column) -> Expr:
            return ref(Column(prefix + column.id, column.name, column.type))

        return [_finish(each, *map(read, parts)) for each, parts in self._calls]

    def _needs(self, each: p.AggregateCall) -> list[Column]:
        value = each.args[0] if each.args else None
        if each.filter:
            value = value or literal(True)
            value = only_if(each.filter, value)
        argument = None
        if value:
            fresh = Column(f"a{len(self.arguments)}", "argument", value.type)
            argument = self.arguments.setdefault(value, fresh)
        found = []
        for function in ("sum", "count") if each.function == "avg" else (each.function,):
            partial = Partial(
                "set" if each.distinct and function in _OF_SET else function, argument
            )
            self._stored.setdefault(partial, f"p{len(self._stored)}")
            fresh = Column(f"r{len(self._results)}", function, Partial(function, argument).type)
            found.append(self._results.setdefault((function, partial), fresh))
        return found


def only_if(condition: Expr, value: Expr) -> Expr:
    return call("case", value.type, "CASE WHEN $0 THEN $1 END", condition, value)


def _finish(each: p.AggregateCall, *parts: Expr) -> Expr:
    if each.function == "sum":
        template = finish_sum("$0", each.type)
    elif each.function == "avg":
        total = "CAST($0 AS HUGEINT)" if each.type.is_integer else "$0"
        template = finish_avg(total, "$1", each.args[0].type, each.type)
    else:
        return parts[0]
    return call(each.function, each.type, template, *parts, raises=True)
