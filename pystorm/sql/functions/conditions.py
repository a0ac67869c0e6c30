"""Comparisons, logic and choices."""

from functools import partial

from pystorm.sql import types as t
from pystorm.sql.casts import cast, coerce, common_type, unify
from pystorm.sql.dialects import Dialect
from pystorm.sql.errors import SqlError
from pystorm.sql.expr import Expr, call, conjunction, literal, shared, slots
from pystorm.sql.functions.registry import define, function, mismatch
from pystorm.sql.types import BOOLEAN, SqlType

_LONG = t.decimal(38, 18)


def comparable(op: str, dialect: Dialect, *args: Expr) -> list[Expr]:
    """The operands in the one type in which they are compared."""
    known = [of for of in dict.fromkeys(arg.type for arg in args) if of not in (t.NULL, t.ANY)]
    others = [of for of in known if not of.is_text]
    if not known:
        return unify(args, dialect)
    if not others:
        padded = any(of.kind == "CHAR" for of in known)
        texts = [cast(a, t.VARCHAR, dialect) if not a.type.is_text else a for a in args]
        return [call("rtrim", t.VARCHAR, "rtrim($0, ' ')", a) if padded else a for a in texts]
    try:
        target = common_type(others, dialect)
    except SqlError:
        raise mismatch(op, dialect, *args[:2]) from None
    if target.is_numeric and any(arg.type.is_text or arg.type == t.ANY for arg in args):
        # A DOUBLE cannot tell neighbouring 64-bit ids apart.
        long = 15 < target.digits <= _LONG.digits and target.scale <= _LONG.scale
        target = _LONG if long and not any(arg.type.is_text for arg in args) else t.DOUBLE
    if target == t.DATE and any(_has_time(arg) for arg in args):
        target = t.TIMESTAMP
    # A column beside literals stays bare, so that a scan can heed the condition.
    bare = [arg.op for arg in args if arg.op != "literal"] == ["column"]
    if bare and all(arg.type.is_numeric and arg.type != t.FLOAT for arg in args):
        return list(args)
    loose = target == BOOLEAN and not dialect.is_storm
    fitted = [cast(arg, target, dialect) if loose else coerce(arg, target, dialect) for arg in args]
    if not all(fitted):
        raise mismatch(op, dialect, args[0], *[a for a in args if a.type != args[0].type][:1])
    return [arg for arg in fitted if arg]


def _has_time(value: Expr) -> bool:
    return isinstance(value.value, str) and ":" in value.value


def compare(op: str, dialect: Dialect, left: Expr, right: Expr) -> Expr:
    if op in ("=", "<>") and left.op == right.op == "row" and len(left.args) == len(right.args):
        # Field by field, so that a NULL makes the answer unknown. The last argument is the type.
        pairs = zip(left.args[:-1], right.args[:-1], strict=True)
        return conjunction((compare(op, dialect, *p) for p in pairs), "and" if op == "=" else "or")
    args, template = comparable(op, dialect, left, right), f"($0 {op} $1)"
    if op in ("<", "<=", ">", ">="):
        greater = int(op[0] == "<")
        if args[0].type == t.ANY:
            raise SqlError("ANY values have no order. CAST one to a number or to text.")
        if dialect.is_storm and args[greater].type.is_float and args[greater].op != "literal":
            # To DuckDB, NaN is greater than every number. To Java it is not.
            template = f"({template} > isnan(${greater}))"
    return call(op.lower(), BOOLEAN, template, *args)


for _op in ("=", "<>", "<", "<=", ">", ">=", "IS DISTINCT FROM", "IS NOT DISTINCT FROM"):
    function(_op, None, None)(partial(compare, _op))

define("NOT", [BOOLEAN], BOOLEAN, "(NOT $0)")
define("IS TRUE", [BOOLEAN], BOOLEAN, "($0 IS TRUE)")
define("IS FALSE", [BOOLEAN], BOOLEAN, "($0 IS FALSE)")
function("AND", BOOLEAN, variadic=True)(lambda _, *args: conjunction(args))
function("OR", BOOLEAN, variadic=True)(lambda _, *args: conjunction(args, "or"))
function("IS NULL, ISNULL", None)(lambda _, x: call("is null", BOOLEAN, "($0 IS NULL)", x))
function("ISNOTNULL", None)(lambda _, x: call("is not null", BOOLEAN, "($0 IS NOT NULL)", x))


@function("BETWEEN", None, None, None)
def _between(dialect: Dialect, value: Expr, low: Expr, high: Expr) -> Expr:
    return shared(
        value,
        lambda x: conjunction([compare(">=", dialect, x, low), compare("<=", dialect, x, high)]),
    )


@function("BETWEEN SYMMETRIC", None, None, None)
def _symmetric(dialect: Dialect, *args: Expr) -> Expr:
    template = "($0 >= $1 AND $0 <= $2 OR $0 >= $2 AND $0 <= $1)"
    return call("between symmetric", BOOLEAN, template, *comparable("BETWEEN", dialect, *args))


@function("IN", None, None, variadic=True)
def _in(dialect: Dialect, *args: Expr) -> Expr:
    if args[0].op == "row":
        return conjunction((compare("=", dialect, args[0], row) for row in args[1:]), "or")
    return call(
        "in", BOOLEAN, f"($0 IN ({slots(len(args) - 1, 1)}))", *comparable("IN", dialect, *args)
    )


def condition(value: Expr, dialect: Dialect, clause: str) -> Expr:
    fitted = coerce(value, BOOLEAN, dialect)
    if not fitted:
        raise SqlError(
            f"{clause} needs a condition, not {dialect.type_name(value.type)}. Add a comparison."
        )
    return fitted


@function("CASE", None, variadic=True)
@function("IF", None, None, None)
def _case(dialect: Dialect, *args: Expr) -> Expr:
    """Conditions and results in turn, then the default."""
    if len(args) < 3 or len(args) % 2 == 0:
        raise SqlError("Write CASE WHEN ... THEN ... END.")
    tests = [condition(test, dialect, "WHEN") for test in args[:-1:2]]
    *results, default = unify([*args[1::2], args[-1]], dialect)
    pairs = [arg for pair in zip(tests, results, strict=True) for arg in pair]
    whens = " ".join(f"WHEN ${i} THEN ${i + 1}" for i in range(0, len(pairs), 2))
    return call("case", default.type, f"CASE {whens} ELSE ${len(pairs)} END", *pairs, default)


@function("CASE OF", None, variadic=True)
def _case_of(dialect: Dialect, subject: Expr, *args: Expr) -> Expr:
    def build(value: Expr) -> Expr:
        parts = list(args)
        parts[:-1:2] = [compare("=", dialect, value, option) for option in args[:-1:2]]
        return _case(dialect, *parts)

    return shared(subject, build)


@function("COALESCE", None, variadic=True)
@function("NVL, IFNULL", None, None)
def _coalesce(dialect: Dialect, *args: Expr) -> Expr:
    values = unify(args, dialect)
    template = f"coalesce({slots(len(values))})"
    if any(value.fails for value in values[1:]):
        # DuckDB lifts a repeated part out of COALESCE and computes it for every row; not of CASE.
        template = f"CASE WHEN $0 IS NULL THEN coalesce({slots(len(values) - 1, 1)}) ELSE $0 END"
    return call("coalesce", values[0].type, template, *values)


@function("NULLIF", None, None)
def _nullif(dialect: Dialect, value: Expr, other: Expr) -> Expr:
    return shared(
        value, lambda x: _case(dialect, compare("=", dialect, x, other), literal(None), x)
    )


def _extreme(name: str, dialect: Dialect, *args: Expr) -> Expr:
    values = comparable(name.upper(), dialect, *args)
    missing = " OR ".join(f"${i} IS NULL" for i in range(len(values)))
    template = f"CASE WHEN {missing} THEN NULL ELSE {name}({slots(len(values))}) END"
    result: SqlType = common_type((value.type for value in values), dialect)
    return call(name, result, template, *(cast(value, result, dialect) for value in values))


function("GREATEST", None, None, variadic=True)(partial(_extreme, "greatest"))
function("LEAST", None, None, variadic=True)(partial(_extreme, "least"))
