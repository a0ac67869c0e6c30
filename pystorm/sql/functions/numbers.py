"""Arithmetic and the numeric functions."""

from functools import partial

from pystorm.sql import types as t
from pystorm.sql.casts import cast, common_type
from pystorm.sql.dialects import Dialect
from pystorm.sql.errors import SqlError
from pystorm.sql.expr import Expr, call, failure, literal
from pystorm.sql.functions.registry import constant, define, function, mismatch
from pystorm.sql.functions.times import time_arithmetic
from pystorm.sql.types import BIGINT, DOUBLE, INT, SqlType

_UNLESS_ZERO = "(CASE WHEN $1 <> 0 THEN $1 END)"
_MIN_SCALE = 6
# DuckDB computes narrower decimals in 64 bits, and overflows there.
_NARROW_PRECISION = 18


def numbers(op: str, dialect: Dialect, *args: Expr) -> list[Expr]:
    """The operands as numbers. Text counts as DOUBLE outside Storm SQL, and ANY everywhere."""
    found = []
    for arg in args:
        if arg.type == t.NULL:
            arg = cast(arg, next((a.type for a in args if a.type.is_numeric), INT), dialect)
        elif arg.type == t.ANY or (arg.type.is_text and not dialect.is_storm):
            arg = cast(arg, DOUBLE, dialect)
        elif not arg.type.is_numeric:
            raise mismatch(op, dialect, *args)
        found.append(arg)
    return found


def _bounded(digits: int, scale: int) -> SqlType:
    """Past the greatest precision the fraction gives way, down to six places."""
    scale = min(scale, max(t.MAX_PRECISION - digits, _MIN_SCALE))
    return t.decimal(max(min(digits + scale, t.MAX_PRECISION), 1), scale)


def _wide(sql: str, of: SqlType) -> str:
    return f"CAST({sql} AS DECIMAL({t.MAX_PRECISION},{of.scale}))"


def _unscaled(sql: str, of: SqlType, shift: int) -> str:
    whole = f"replace({sql}::VARCHAR, '.', '')::HUGEINT" if of.scale else f"{sql}::HUGEINT"
    return f"({whole} * {10**shift}::HUGEINT)" if shift > 0 else whole


def quotient(top: str, a: SqlType, bottom: str, b: SqlType, result: SqlType) -> str:
    """SQL for an exact division, rounded half up. DuckDB would divide decimals as DOUBLE."""
    places = min(result.scale + 1, t.MAX_PRECISION - 1)
    shift = places + b.scale - a.scale
    digits = f"{_unscaled(top, a, shift)} // {_unscaled(bottom, b, -shift)}"
    return f"CAST(CAST({digits} AS DECIMAL(38,0)) * 0.{'1'.zfill(places)} AS {result.duckdb})"


def _exact_type(value: Expr, dialect: Dialect) -> SqlType:
    """Beside a decimal, Hive counts only the digits that an integer literal has."""
    if dialect.is_hive and value.op == "literal" and type(value.value) is int:
        return t.decimal(len(str(abs(value.value))), 0)
    return t.decimal(value.type.digits + value.type.scale, value.type.scale)


def _decimal(op: str, dialect: Dialect, left: Expr, right: Expr, divisor: str) -> Expr:
    a, b = _exact_type(left, dialect), _exact_type(right, dialect)
    if op == "/":
        result = _bounded(a.digits + b.scale, max(_MIN_SCALE, a.scale + b.precision + 1))
        return call(op, result, quotient("$0", a, divisor, b, result), left, right, raises=True)
    scale = a.scale + b.scale if op == "*" else max(a.scale, b.scale)
    if scale > t.MAX_PRECISION:
        raise SqlError(
            f"This product has {scale} decimal places. CAST a side to fewer, or to DOUBLE."
        )
    digits = {"*": a.digits + b.digits + 1, "%": min(a.digits, b.digits)}
    wanted = digits.get(op, max(a.digits, b.digits) + 1)
    result = _bounded(wanted, scale)
    first, second = "$0", divisor if op == "%" else "$1"
    if max(wanted, a.digits, b.digits) + scale > _NARROW_PRECISION:
        first, second = _wide(first, a), _wide(second, b)
    template = f"CAST({first} {op} {second} AS {result.duckdb})"
    return call(op, result, template, left, right, raises=op == "%" or wanted > result.digits)


def arithmetic(op: str, dialect: Dialect, left: Expr, right: Expr) -> Expr:
    if moment := time_arithmetic(op, dialect, left, right):
        return moment
    args = numbers(op, dialect, left, right)
    result = common_type((arg.type for arg in args), dialect)
    # Hive divides by zero to NULL.
    certain = args[1].op == "literal" and args[1].value not in (0, -1)
    divisor = _UNLESS_ZERO if dialect.is_hive and op in "/%" and not certain else "$1"
    if result.kind == "DECIMAL":
        return _decimal(op, dialect, args[0], args[1], divisor)
    if op == "/" and dialect.is_hive:
        result = DOUBLE
    symbol = "//" if op == "/" and result.is_integer else op
    raises = result.is_integer and not (op in "/%" and certain)
    args = [cast(arg, result, dialect) for arg in args]
    return call(op, result, f"($0 {symbol} {divisor})", *args, raises=raises)


for _op in "+-*/%":
    function(_op, None, None)(partial(arithmetic, _op))


@function("MOD", None, None)
def _mod(dialect: Dialect, left: Expr, right: Expr) -> Expr:
    return arithmetic("%", dialect, *numbers("MOD", dialect, left, right))


@function("PMOD", None, None)
def _pmod(dialect: Dialect, left: Expr, right: Expr) -> Expr:
    rest = _mod(dialect, left, right)
    template = "CASE WHEN sign($0) * sign($1) < 0 THEN $0 + $1 ELSE $0 END"
    result = common_type([rest.type, numbers("PMOD", dialect, right)[0].type], dialect)
    args = (cast(arg, result, dialect) for arg in (rest, right))
    return call("pmod", result, f"CAST({template} AS {result.duckdb})", *args)


@function("DIV", None, None)
def _div(dialect: Dialect, left: Expr, right: Expr) -> Expr:
    args = numbers("DIV", dialect, left, right)
    divisor = _UNLESS_ZERO if dialect.is_hive else "$1"
    if all(arg.type.is_integer for arg in args):
        return call("div", BIGINT, f"($0::BIGINT // {divisor})", *args, raises=True)
    exact = arithmetic("/", dialect, *args)
    return call("div", BIGINT, "CAST(trunc($0) AS BIGINT)", exact, raises=True)


@function("NEGATIVE", None)
def _negative(dialect: Dialect, value: Expr) -> Expr:
    if not value.type.is_interval:
        [value] = numbers("-", dialect, value)
    elif value.op == "literal":
        return literal(-value.value, value.type)
    return call("negative", value.type, "(- $0)", value, raises=value.type.is_integer)


@function("POSITIVE", None)
def _positive(dialect: Dialect, value: Expr) -> Expr:
    return value if value.type.is_interval else numbers("+", dialect, value)[0]


@function("ABS", None)
def _abs(dialect: Dialect, value: Expr) -> Expr:
    [value] = numbers("ABS", dialect, value)
    if dialect.is_hive and value.type.kind in ("TINYINT", "SMALLINT", "FLOAT"):
        value = cast(value, INT if value.type.is_integer else DOUBLE, dialect)
    return call("abs", value.type, "abs($0)", value, raises=value.type.is_integer)


@function("SIGN", None)
def _sign(dialect: Dialect, value: Expr) -> Expr:
    [value] = numbers("SIGN", dialect, value)
    result = INT if value.type.kind == "DECIMAL" else DOUBLE if dialect.is_hive else value.type
    return call("sign", result, f"CAST(sign($0) AS {result.duckdb})", value)


def _whole(name: str, dialect: Dialect, value: Expr) -> Expr:
    [value] = numbers(name.upper(), dialect, value)
    result = value.type
    if result.kind == "DECIMAL":
        result = _bounded(result.digits + 1, 0)
    elif dialect.is_hive:
        result = BIGINT
    template = f"CAST({'$0' if value.type.is_integer else f'{name}($0)'} AS {result.duckdb})"
    return call(name, result, template, value, raises=value.type.is_float and dialect.is_hive)


function("FLOOR", None)(partial(_whole, "floor"))
function("CEIL, CEILING", None)(partial(_whole, "ceil"))


@function("ROUND", None, INT, optional=1)
def _round(dialect: Dialect, value: Expr, digits: Expr | None = None) -> Expr:
    [value] = numbers("ROUND", dialect, value)
    places = max(-38, min(constant(digits, "ROUND's places"), 38)) if digits else 0
    result = value.type
    if result.is_float and places > 0:
        # Near a tie its shortest text decides, so that 1.005 rounds as it is written.
        scaled = f"abs($0::DOUBLE * 1e{places})"
        exact = f"TRY_CAST($0::VARCHAR AS DECIMAL(38,{places}))::VARCHAR::DOUBLE"
        rounded = (
            f"CASE WHEN abs({scaled} % 1 - 0.5) > 0.001 AND {scaled} < 1e11 "
            f"THEN round($0::DOUBLE, {places}) ELSE coalesce({exact}, $0) END"
        )
    elif result.is_integer:
        rounded = f"round($0::DECIMAL(38,0), {places})" if places < 0 else "$0"
    else:
        rounded = f"round($0, {places})"
        if result.kind == "DECIMAL":
            scale = max(places, 0) if dialect.is_hive else min(max(places, 0), result.scale)
            result = _bounded(result.digits + (places < result.scale), scale)
            rounded = f"round({_wide('$0', value.type)}, {places})"
    template = f"CAST({rounded} AS {result.duckdb})"
    return call("round", result, template, value, raises=places < 0)


@function("SQRT", DOUBLE)
def _sqrt(dialect: Dialect, value: Expr) -> Expr:
    negative = "NULL" if dialect.is_hive else "'NaN'::DOUBLE"
    return call("sqrt", DOUBLE, f"CASE WHEN $0 < 0 THEN {negative} ELSE sqrt($0) END", value)


def _logarithm(name: str, dialect: Dialect, value: Expr) -> Expr:
    outside = {
        "storm": failure("$0 || ' has no logarithm.'", DOUBLE),
        "drill": "CASE WHEN $0 = 0 THEN '-Infinity' ELSE 'NaN' END::DOUBLE",
        "hive": "NULL",
    }[dialect.name]
    template = f"CASE WHEN $0 <= 0 THEN {outside} ELSE {name}($0) END"
    return call(name, DOUBLE, template, value, raises=dialect.is_storm)


_ln = function("LN, LOG", DOUBLE)(partial(_logarithm, "ln"))
function("LOG10", DOUBLE)(partial(_logarithm, "log10"))
function("LOG2", DOUBLE)(partial(_logarithm, "log2"))


@function("LOG", DOUBLE, DOUBLE)
def _log(dialect: Dialect, base: Expr, value: Expr) -> Expr:
    if dialect.is_hive:
        base = call("log", DOUBLE, "CASE WHEN $0 > 1 THEN $0 END", base)
    return arithmetic("/", dialect, _ln(dialect, value), _ln(dialect, base))


@function("RAND, RANDOM")
def _rand(_: Dialect) -> Expr:
    return call("rand", DOUBLE, "random()")


define("POWER, POW", [DOUBLE, DOUBLE], DOUBLE, "pow($0, $1)")
define("EXP", [DOUBLE], DOUBLE, "exp($0)")
define("PI", [], DOUBLE, "pi()")
for _name in ("SIN", "COS", "TAN", "ATAN", "DEGREES", "RADIANS"):
    define(_name, [DOUBLE], DOUBLE, f"{_name}($0)", raises=True)
for _op, _sql in (("&", "($0 & $1)"), ("|", "($0 | $1)"), ("^", "xor($0, $1)")):
    define(_op, [BIGINT, BIGINT], BIGINT, _sql)
