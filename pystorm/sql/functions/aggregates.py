"""Aggregate functions, and those that exist only with OVER."""

from pystorm.sql import types as t
from pystorm.sql.casts import cast, unify
from pystorm.sql.dialects import Dialect
from pystorm.sql.errors import SqlError
from pystorm.sql.expr import Expr, slots
from pystorm.sql.functions.conditions import condition
from pystorm.sql.functions.numbers import numbers, quotient
from pystorm.sql.functions.registry import constant
from pystorm.sql.plan import AggregateCall
from pystorm.sql.types import BIGINT, DOUBLE, SqlType

_SPREADS = ("STDDEV", "STDDEV_POP", "STDDEV_SAMP", "VARIANCE", "VAR_POP", "VAR_SAMP")
_LOGIC = {"BOOL_AND": "bool_and", "EVERY": "bool_and", "BOOL_OR": "bool_or"}
_COLLECTORS = ("COLLECT_LIST", "COLLECT_SET")
_PERCENTILES = ("PERCENTILE", "PERCENTILE_APPROX")
_RANKS = ("ROW_NUMBER", "RANK", "DENSE_RANK", "PERCENT_RANK", "CUME_DIST")
AGGREGATES = (
    *("COUNT", "SUM", "AVG", "MIN", "MAX", "ANY_VALUE"),
    *(*_SPREADS, *_LOGIC, *_COLLECTORS, *_PERCENTILES),
)
ANALYTICS = (*_RANKS, "NTILE", "LAG", "LEAD", "FIRST_VALUE", "LAST_VALUE")


def finish_sum(total: str, result: SqlType) -> str:
    """SQL for a SUM, from SQL for DuckDB's own sum."""
    return f"CAST({total} AS {result.duckdb})"


def finish_avg(total: str, count: str, of: SqlType, result: SqlType) -> str:
    """SQL for an AVG of values of type `of`. With no values the total is NULL."""
    if result.kind == "DECIMAL":
        return quotient(total, of, count, BIGINT, result)
    return f"CAST({total} {'//' if result.is_integer else '/'} {count} AS {result.duckdb})"


def _sql(name: str, args: str = "$0") -> str:
    return f"{name}({{distinct}}{args}){{suffix}}"


def aggregate(name: str, dialect: Dialect, args: list[Expr], distinct: bool) -> AggregateCall:
    function = name.lower()
    if name == "COUNT" and len(args) != 1 and (distinct or not args):
        present = " AND ".join(f"${i} IS NOT NULL" for i in range(len(args)))
        counted = f"CASE WHEN {present} THEN row({slots(len(args))}) END" if args else "*"
        return AggregateCall(function, tuple(args), BIGINT, _sql(function, counted), distinct)
    if name in _PERCENTILES:
        return _percentile(name, dialect, args, distinct)
    if len(args) != 1:
        raise SqlError(f"{name} takes one argument, not {len(args)}.")
    value, template = args[0], _sql(function)
    result = BIGINT if name == "COUNT" else value.type
    if name in ("SUM", "AVG"):
        [value] = numbers(name, dialect, value)
        result = _total_type(name, value.type, dialect)
        template = finish_sum(template, result)
        if name == "AVG":
            template = finish_avg(_sql("sum"), _sql("count"), value.type, result)
    elif name in ("MIN", "MAX") and value.type == t.ANY:
        raise SqlError(f"{name} cannot order ANY values. CAST them to a number or to text.")
    elif name in _LOGIC:
        function, value = _LOGIC[name], condition(value, dialect, name)
        result, template = value.type, _sql(function)
    elif name in _COLLECTORS:
        result, distinct = t.array(value.type), distinct or name == "COLLECT_SET"
        template = f"coalesce(list_filter({_sql('list')}, lambda e: e IS NOT NULL), [])"
    elif name in _SPREADS:
        value, result = cast(numbers(name, dialect, value)[0], DOUBLE, dialect), DOUBLE
        if "_" not in name:
            function = function.replace("iance", "") + ("_pop" if dialect.is_hive else "_samp")
            template = _sql(function)
    return AggregateCall(function, (value,), result, template, distinct)


def _percentile(name: str, dialect: Dialect, args: list[Expr], distinct: bool) -> AggregateCall:
    """Both are exact, since an estimate would depend on the order in which rows arrive."""
    if not 2 <= len(args) <= 2 + (name == "PERCENTILE_APPROX"):
        raise SqlError(f"Write {name}(x, 0.95) or {name}(x, array(0.5, 0.95)).")
    many = args[1].op == "array"
    leaves = [part for part in args[1].walk() if part.op not in ("array", "cast", "raw")]
    if not leaves or not all(
        e.type.is_numeric and 0 <= constant(e, "A percentile") <= 1 for e in leaves
    ):
        raise SqlError("A percentile is a number from 0 to 1.")
    shares = [float(leaf.value) for leaf in leaves]
    template = _sql("quantile_cont", f"$0, {shares if many else shares[0]}")
    value = cast(numbers(name, dialect, args[0])[0], DOUBLE, dialect)
    return AggregateCall(
        "percentile", (value,), t.array(DOUBLE) if many else DOUBLE, template, distinct
    )


def _total_type(name: str, of: SqlType, dialect: Dialect) -> SqlType:
    if of.kind == "DECIMAL":
        if name == "SUM":
            precision = of.precision + 10 if dialect.is_hive else t.MAX_PRECISION
            return t.decimal(min(precision, t.MAX_PRECISION), of.scale)
        scale = min(
            of.scale + 4 if dialect.is_hive else max(of.scale, 6), t.MAX_PRECISION - of.digits
        )
        return t.decimal(of.digits + scale, scale)
    if of.is_integer and name == "SUM":
        return BIGINT
    return of if of.is_integer and dialect.is_storm else DOUBLE


def analytic(name: str, dialect: Dialect, args: list[Expr]) -> AggregateCall:
    least, most = (0, 0) if name in _RANKS else (1, 3) if name in ("LAG", "LEAD") else (1, 1)
    if not least <= len(args) <= most:
        raise SqlError(f"{name} cannot take {len(args)} arguments.")
    result = DOUBLE if name in _RANKS[3:] else t.INT if dialect.is_hive else BIGINT
    counted = args[:1] if name == "NTILE" else args[1:2]
    if any(
        not n.type.is_integer or constant(n, name + "'s count") < (name == "NTILE") for n in counted
    ):
        raise SqlError(f"{name}'s count must be a positive whole number.")
    if args and name != "NTILE":
        args[::2] = unify(args[::2], dialect)
        result = args[0].type
    template = f"{name}({slots(len(args))}){{suffix}}"
    if result.is_integer:
        template = f"CAST({template} AS {result.duckdb})"
    return AggregateCall(name.lower(), tuple(args), result, template)
