"""Dates, times and intervals. A TIMESTAMP is what the clocks of the session's zone show."""

from functools import partial

from pystorm.sql import types as t
from pystorm.sql.casts import cast
from pystorm.sql.dialects import Dialect
from pystorm.sql.errors import SqlError
from pystorm.sql.expr import Expr, call, failure, literal, shared
from pystorm.sql.functions.registry import constant, define, function, mismatch
from pystorm.sql.functions.time_patterns import format_time, parse_time, to_local, to_utc
from pystorm.sql.literals import MICROS_IN, MONTHS_IN
from pystorm.sql.types import BIGINT, DATE, DOUBLE, INT, TIME, TIMESTAMP, VARCHAR, SqlType

_PLAIN_PATTERN = "yyyy-MM-dd HH:mm:ss"
_CLOCK_UNITS = ("HOUR", "MINUTE", "SECOND", "MILLISECOND", "MICROSECOND")
_INTERVAL_WRAPS = {"MONTH": 12, "HOUR": 24, "MINUTE": 60, "SECOND": 60}


def time_arithmetic(op: str, dialect: Dialect, left: Expr, right: Expr) -> Expr | None:
    """The operation, if it is one of times or intervals."""
    if left.type.is_interval and not right.type.is_interval and op == "+":
        left, right = right, left
    if right.type.is_interval and op == "*":
        left, right = right, left
    a, b = left.type, right.type
    if a.is_interval and op == "*" and b.is_integer:
        if left.op == right.op == "literal" and right.value is not None and abs(right.value) < 1e5:
            return literal(left.value * right.value, a)
        return call(op, a, "($0 * $1)", left, right, raises=True)
    if op not in "+-":
        return None
    if b.is_interval and (a.is_text or a in (t.NULL, t.ANY)):
        left, a = cast(left, TIMESTAMP, dialect), TIMESTAMP
    if b.is_interval and (a.is_dated or a == b or (a, b) == (TIME, t.INTERVAL)):
        if a != DATE or not (dialect.is_storm or (dialect.is_hive and b == t.MONTHS)):
            return call(op, TIMESTAMP if a == DATE else a, f"($0 {op} $1)", left, right)
        step = "$1" if b == t.MONTHS else f"CAST(epoch_us($1) // {MICROS_IN['DAY']} AS INT)"
        return call(op, DATE, f"CAST($0 {op} {step} AS DATE)", left, right)
    if a.is_dated and b.is_dated and op == "-":
        template = "to_microseconds(epoch_us($0) - epoch_us($1))"
        return call(op, t.INTERVAL, template, left, right)
    return None


def _moment(name: str, dialect: Dialect, value: Expr, unit: str) -> Expr:
    if value.type.is_text and dialect.is_hive and name == "EXTRACT" and unit in _CLOCK_UNITS:
        forms = (TIMESTAMP, TIME)
        either = "coalesce($0::TIME, $1)"
        return shared(
            value, lambda v: call("time", TIME, either, *(cast(v, f, dialect) for f in forms))
        )
    if value.type.is_text or value.type in (t.NULL, t.ANY):
        return cast(value, TIMESTAMP, dialect)
    if value.type.is_dated or (value.type == TIME and unit in _CLOCK_UNITS):
        return value
    raise mismatch(f"{name} by {unit}", dialect, value, advice="Give a DATE or a TIMESTAMP.")


@function("EXTRACT, DATE_PART", VARCHAR, None)
def _extract(dialect: Dialect, part: Expr, value: Expr) -> Expr:
    unit = str(constant(part, "The unit")).upper()
    result = INT if dialect.is_hive and unit != "EPOCH" else BIGINT
    if value.type.is_interval and unit in ("YEAR", "DAY", *_INTERVAL_WRAPS):
        if (unit in MONTHS_IN) != (value.type == t.MONTHS):
            raise SqlError(f"This interval has no {unit}.")
        whole = f"epoch_us($0) // {MICROS_IN[unit]}" if unit in MICROS_IN else f"{unit}($0)"
        sql = f"{whole} % {_INTERVAL_WRAPS[unit]}" if unit in _INTERVAL_WRAPS else whole
    elif unit in (*MONTHS_IN, *MICROS_IN, "DECADE", "CENTURY", "MILLENNIUM", "DOY", "ISODOW"):
        value, sql = _moment("EXTRACT", dialect, value, unit), f"date_part('{unit}', $0)"
    elif unit in ("DOW", "EPOCH"):
        value = _moment("EXTRACT", dialect, value, unit)
        sql = "dayofweek($0) + 1" if unit == "DOW" else "floor(epoch($0))"
    else:
        raise SqlError(f"{unit!r} is not a unit of time.")
    return call("extract", result, f"CAST({sql} AS {result.duckdb})", value, literal(unit))


def _part(unit: str, dialect: Dialect, value: Expr) -> Expr:
    return _extract(dialect, literal(unit), value)


for _unit in ("YEAR", "QUARTER", "MONTH", "WEEK", "DAY", "HOUR", "MINUTE", "SECOND"):
    function(_unit, None)(partial(_part, _unit))
for _name, _unit in (("MONTH", "DAY"), ("WEEK", "DOW"), ("YEAR", "DOY")):
    function(f"DAYOF{_name}", None)(partial(_part, _unit))
function("WEEKOFYEAR", None)(partial(_part, "WEEK"))


def _interval(unit: str, count: str) -> str:
    if unit in MONTHS_IN:
        return f"to_months(CAST({count} * {MONTHS_IN[unit]} AS INT))"
    return f"to_microseconds({count}::BIGINT * {MICROS_IN[unit]})"


def _unit_of(part: Expr) -> str:
    unit = str(constant(part, "The unit")).upper()
    if unit not in MONTHS_IN | MICROS_IN:
        raise SqlError(f"The unit must be one of {', '.join(MONTHS_IN | MICROS_IN)}.")
    return unit


def _rounded(name: str, dialect: Dialect, value: Expr, part: Expr) -> Expr:
    if value.type.is_numeric:
        raise SqlError(f"{name} takes one number. Use ROUND to keep decimal places.")
    unit = _unit_of(part)
    value = _moment(name, dialect, value, unit)
    moment = "(DATE '1970-01-01' + $0)" if value.type == TIME else "$0::TIMESTAMP"
    if name == "CEIL":
        moment = f"({moment} - to_microseconds(1))"
    sql = f"date_trunc('{unit}', {moment})"
    if unit == "WEEK" and dialect.is_storm:
        # Calcite's weeks start on Sunday.
        sql = f"date_trunc('WEEK', {moment} + to_days(1)) - to_days(1)"
    if name == "CEIL":
        sql += f" + {_interval(unit, '1')}"
    result = value.type
    return call(name.lower(), result, f"CAST({sql} AS {result.duckdb})", value, literal(unit))


function("FLOOR", None, None)(partial(_rounded, "FLOOR"))
function("CEIL, CEILING", None, None)(partial(_rounded, "CEIL"))
function("DATE_TRUNC", VARCHAR, None)(lambda d, unit, value: _rounded("FLOOR", d, value, unit))


@function("TIMESTAMPADD", VARCHAR, BIGINT, None)
def _timestamp_add(dialect: Dialect, part: Expr, count: Expr, value: Expr) -> Expr:
    unit = _unit_of(part)
    value = _moment("TIMESTAMPADD", dialect, value, unit)
    result = TIMESTAMP if value.type == DATE and unit in _CLOCK_UNITS else value.type
    template = f"CAST($0 + {_interval(unit, '$1')} AS {result.duckdb})"
    return call("timestampadd", result, template, value, count, literal(unit), raises=True)


@function("TIMESTAMPDIFF", VARCHAR, None, None)
def _timestamp_diff(dialect: Dialect, part: Expr, *ends: Expr) -> Expr:
    unit = _unit_of(part)
    args = [cast(_moment("TIMESTAMPDIFF", dialect, e, unit), TIMESTAMP, dialect) for e in ends]
    if unit in MONTHS_IN:
        whole = f"date_sub('month', $0, $1) // {MONTHS_IN[unit]}"
    else:
        whole = f"(epoch_us($1) - epoch_us($0)) // {MICROS_IN[unit]}"
    result = (
        INT
        if dialect.is_storm and not unit.endswith("ISECOND") and unit != "MICROSECOND"
        else BIGINT
    )
    return call("timestampdiff", result, f"CAST({whole} AS {result.duckdb})", *args, literal(unit))


def _now(of: SqlType, dialect: Dialect) -> Expr:
    local = to_local("epoch_ms(epoch_ms(now()))", dialect)
    return Expr("now", of, template=f"CAST({local} AS {of.duckdb})")


function("CURRENT_TIMESTAMP, LOCALTIMESTAMP, NOW")(partial(_now, TIMESTAMP))
function("CURRENT_TIME, LOCALTIME, CURTIME")(partial(_now, TIME))
function("CURRENT_DATE, CURDATE")(partial(_now, DATE))


def _pattern(pattern: Expr | None) -> str:
    return str(constant(pattern, "A date pattern")) if pattern else _PLAIN_PATTERN


def _parsed(dialect: Dialect, text: Expr, pattern: Expr | None, local: bool = True) -> Expr:
    """The UTC time. Text that does not fit is NULL in Hive, and fails elsewhere."""

    def build(text: Expr) -> Expr:
        whole = (
            text if pattern else call("seconds", VARCHAR, r"regexp_replace($0, '\.\d+$', '')", text)
        )
        found = parse_time(whole, _pattern(pattern), dialect, local)
        if dialect.is_hive:
            return found
        message = "'''' || left($1, 80) || ''' is not a time of the form ' || $2 || '.'"
        template = f"coalesce($0, {failure(message, TIMESTAMP)})"
        args = found, text, literal(_pattern(pattern))
        return call("to_timestamp", TIMESTAMP, template, *args, raises=True)

    return shared(text, build)


@function("GET_TIME", VARCHAR, VARCHAR)
def _get_time(dialect: Dialect, text: Expr, pattern: Expr) -> Expr:
    return call("epoch_ms", BIGINT, "epoch_ms($0)", _parsed(dialect, text, pattern, local=False))


@function("UNIX_TIMESTAMP", None, VARCHAR, optional=2)
@function("TO_UNIX_TIMESTAMP", None, VARCHAR, optional=1)
def _unix_timestamp(
    dialect: Dialect, value: Expr | None = None, pattern: Expr | None = None
) -> Expr:
    value = value or _now(TIMESTAMP, dialect)
    if value.type.is_dated:
        utc = to_utc("$0::TIMESTAMP", dialect)
    elif value.type.is_text or value.type in (t.NULL, t.ANY):
        utc, value = "$0", _parsed(dialect, cast(value, VARCHAR, dialect), pattern)
    else:
        raise mismatch("UNIX_TIMESTAMP", dialect, value, advice="Give text or a TIMESTAMP.")
    return call("unix_timestamp", BIGINT, f"CAST(floor(epoch({utc})) AS BIGINT)", value)


def _from_seconds(dialect: Dialect, seconds: Expr) -> Expr:
    micros = "$0 * 1000000" if seconds.type == BIGINT else "CAST($0 * 1e6 AS BIGINT)"
    local = to_local(f"make_timestamp({micros})", dialect)
    return call("to_timestamp", TIMESTAMP, local, seconds, raises=True)


@function("FROM_UNIXTIME", DOUBLE, VARCHAR, optional=1)
@function("FROM_UNIXTIME", BIGINT, VARCHAR, optional=1)
def _from_unixtime(dialect: Dialect, seconds: Expr, pattern: Expr | None = None) -> Expr:
    return _date_format(dialect, _from_seconds(dialect, seconds), pattern)


@function("DATE_FORMAT, TO_CHAR", TIMESTAMP, VARCHAR)
def _date_format(dialect: Dialect, value: Expr, pattern: Expr | None) -> Expr:
    return shared(value, lambda local: format_time(local, _pattern(pattern), dialect))


@function("TO_TIMESTAMP", None, VARCHAR, optional=1)
def _to_timestamp(dialect: Dialect, value: Expr, pattern: Expr | None = None) -> Expr:
    if value.type.is_numeric and not pattern:
        return _from_seconds(dialect, cast(value, DOUBLE, dialect))
    if not pattern:
        return cast(value, TIMESTAMP, dialect)
    utc = _parsed(dialect, cast(value, VARCHAR, dialect), pattern)
    return call("to_timestamp", TIMESTAMP, to_local("$0", dialect), utc)


@function("TO_DATE", None, VARCHAR, optional=1)
def _to_date(dialect: Dialect, value: Expr, pattern: Expr | None = None) -> Expr:
    if pattern:
        value = _to_timestamp(dialect, value, pattern)
    elif value.type.is_integer:
        value = cast(value, TIMESTAMP, dialect)
    return cast(value, DATE, dialect)


@function("DATE_ADD", None, None)
def _date_add(dialect: Dialect, value: Expr, step: Expr, op: str = "+") -> Expr:
    if step.type.is_integer or step.type == t.NULL:
        args = cast(value, DATE, dialect), cast(step, INT, dialect)
        return call(op, DATE, f"($0 {op} $1)", *args, raises=True)
    if step.type.is_interval and (moved := time_arithmetic(op, dialect, value, step)):
        return moved
    raise mismatch("Moving a date", dialect, value, step, advice="Give days or an INTERVAL.")


function("DATE_SUB", None, None)(partial(_date_add, op="-"))
define("DATEDIFF", [DATE, DATE], INT, "CAST($0 - $1 AS INT)")
define("LAST_DAY", [DATE], DATE, "last_day($0)")
