"""Functions of text and of binary strings."""

from pystorm.sql import types as t
from pystorm.sql.casts import cast, coerce
from pystorm.sql.dialects import Dialect
from pystorm.sql.expr import Expr, call, failure, literal, slots
from pystorm.sql.functions.registry import define, function, mismatch
from pystorm.sql.types import BIGINT, BINARY, BOOLEAN, INT, VARCHAR

MAX_BUILT_CHARACTERS = 10_000_000
_FAR = 2**31 - 1
_JOINED = "list_aggr({}, 'string_agg', '')"


def _strings(name: str, dialect: Dialect, *args: Expr) -> list[Expr]:
    """All binary, or else all text."""
    binary = {arg.type.kind for arg in args} - {"NULL"} == {"BINARY"}
    fitted = [coerce(arg, BINARY if binary else VARCHAR, dialect) for arg in args]
    if not all(fitted):
        raise mismatch(name, dialect, *args)
    return [arg for arg in fitted if arg]


def _size(value: Expr, slot: str = "$0") -> str:
    return f"{'octet_length' if value.type == BINARY else 'length'}({slot})"


@function("||", None, variadic=True)
def _joined(dialect: Dialect, *args: Expr) -> Expr:
    parts = _strings("||", dialect, *args)
    template = f"CAST({slots(len(parts), 0, ' || ')} AS {parts[0].type.duckdb})"
    return call("||", parts[0].type, template, *parts)


@function("CONCAT", None, variadic=True)
def _concat(dialect: Dialect, *args: Expr) -> Expr:
    if not dialect.is_drill:
        return _joined(dialect, *args)
    parts = (cast(arg, VARCHAR, dialect) for arg in args)
    return call("concat", VARCHAR, f"concat({slots(len(args))})", *parts)


@function("CONCAT_WS", VARCHAR, None, variadic=True)
def _concat_ws(dialect: Dialect, separator: Expr, *args: Expr) -> Expr:
    lists = []
    for arg in args:
        many = arg.type.kind == "ARRAY"
        fitted = coerce(arg, t.array(VARCHAR) if many else VARCHAR, dialect)
        if not fitted:
            raise mismatch("CONCAT_WS", dialect, separator, *args)
        lists.append(fitted)
    if all(arg.type == VARCHAR for arg in lists):
        return call("concat_ws", VARCHAR, f"concat_ws({slots(1 + len(lists))})", separator, *lists)
    items = ", ".join(f"[${i}]" if a.type == VARCHAR else f"${i}" for i, a in enumerate(lists, 1))
    # The join passes over NULLs, and takes only a constant between the parts.
    joined = _JOINED.format(f"list_transform(flatten([{items}]), lambda s: $0 || s)")
    template = f"substr(coalesce({joined}, ''), length($0) + 1)"
    return call("concat_ws", VARCHAR, template, separator, *lists)


@function("CHAR_LENGTH, CHARACTER_LENGTH, LENGTH", None)
def _length(dialect: Dialect, value: Expr) -> Expr:
    [value] = _strings("LENGTH", dialect, value)
    result = BIGINT if dialect.is_drill else INT
    return call("length", result, f"CAST({_size(value)} AS {result.duckdb})", value)


@function("OCTET_LENGTH", None)
def _octet_length(dialect: Dialect, value: Expr) -> Expr:
    return _length(dialect, cast(_strings("OCTET_LENGTH", dialect, value)[0], BINARY, dialect))


@function("SUBSTRING, SUBSTR", None, BIGINT, BIGINT, optional=1)
def _substring(dialect: Dialect, value: Expr, start: Expr, count: Expr | None = None) -> Expr:
    [value] = _strings("SUBSTRING", dialect, value)
    count = count or literal(_FAR, BIGINT)
    args, binary = (value, start, count), value.type == BINARY
    if not binary and all(n.op == "literal" and 0 < (n.value or 0) <= _FAR for n in (start, count)):
        return call("substring", VARCHAR, "substr($0, $1, $2)", *args)
    first, wanted = f"greatest(least($1, {_FAR}), -{_FAR})", f"least($2, {_FAR})"
    if dialect.is_hive:
        empty = f"abs({first}) > {_size(value)} OR $2 <= 0"
        first = f"CASE WHEN $1 < 0 THEN {_size(value)} + $1 + 1 ELSE greatest({first}, 1) END"
    elif dialect.is_drill:
        empty = "$1 <= 0 OR $2 <= 0"
    else:
        # What lies before the first character counts towards the length.
        wanted = f"{wanted} + least({first} - 1, 0)"
        empty, first = f"{wanted} <= 0", f"greatest({first}, 1)"
    taken = f"$0[{first}:{first} + {wanted} - 1]" if binary else f"substr($0, {first}, {wanted})"
    negative = failure("'A substring cannot have the length ' || $2", value.type)
    template = (
        "CASE WHEN $0 IS NULL OR $1 IS NULL OR $2 IS NULL THEN NULL "
        + f"WHEN $2 < 0 THEN {negative} " * dialect.is_storm
        + f"WHEN {empty} THEN ''::{value.type.duckdb} ELSE {taken} END"
    )
    return call("substring", value.type, template, *args, raises=dialect.is_storm)


@function("OVERLAY", None, None, BIGINT, BIGINT, optional=1)
def _overlay(
    dialect: Dialect, value: Expr, new: Expr, start: Expr, count: Expr | None = None
) -> Expr:
    value, new = _strings("OVERLAY", dialect, value, new)
    gone = "$3" if count else _size(new, "$1")
    message = "'OVERLAY cannot start at ' || $2 || ' and replace ' || " + gone
    template = (
        "CASE WHEN $0 IS NULL OR $1 IS NULL THEN NULL "
        f"WHEN $2 < 1 OR {gone} < 0 THEN {failure(message, value.type)} "
        f"ELSE ($0)[1:$2 - 1] || $1 || ($0)[$2 + {gone}:] END"
    )
    return call(
        "overlay", value.type, template, value, new, start, *filter(None, [count]), raises=True
    )


@function("INSERT", None, BIGINT, BIGINT, None)
def _insert(dialect: Dialect, value: Expr, start: Expr, count: Expr, new: Expr) -> Expr:
    return _overlay(dialect, value, new, start, count)


@function("POSITION, LOCATE", None, None, BIGINT, optional=1)
def _position(dialect: Dialect, needle: Expr, value: Expr, start: Expr | None = None) -> Expr:
    needle, value = _strings("POSITION", dialect, needle, value)
    if value.type == BINARY:
        # One character for each byte.
        each = "list_transform(regexp_extract_all(hex($0), '..'), lambda b: chr(('0x1' || b)::INT))"
        template = f"coalesce({_JOINED.format(each)}, hex($0))"
        needle, value = (call("hex", VARCHAR, template, arg) for arg in (needle, value))
    if not start:
        return call("position", INT, "CAST(strpos($1, $0) AS INT)", needle, value)
    if dialect.is_hive:
        start = call("coalesce", BIGINT, "coalesce($0, 0)", start)
    template = (
        "CAST(CASE WHEN $0 || $1 IS NULL THEN NULL WHEN $2 < 1 OR $2 > length($1) THEN 0 "
        "ELSE coalesce(nullif(strpos(substr($1, $2), $0), 0) + $2 - 1, $2 * 0) END AS INT)"
    )
    return call("position", INT, template, needle, value, start)


@function("INSTR, STRPOS", VARCHAR, VARCHAR)
def _instr(dialect: Dialect, value: Expr, needle: Expr) -> Expr:
    return _position(dialect, needle, value)


@function("TRIM", VARCHAR, VARCHAR, VARCHAR)
def _trim(dialect: Dialect, value: Expr, characters: Expr, side: Expr) -> Expr:
    name = {"BOTH": "trim", "LEADING": "ltrim", "TRAILING": "rtrim"}[side.value]
    return call(name, VARCHAR, f"{name}($0, $1)", value, characters)


@function("INITCAP", VARCHAR)
def _initcap(dialect: Dialect, value: Expr) -> Expr:
    """A word ends at a blank in Hive, and elsewhere at anything but an ASCII letter or digit."""
    words, others = (r"\S+", r"\s+") if dialect.is_hive else ("[A-Za-z0-9]+", "[^A-Za-z0-9]+")
    word = f"CASE WHEN regexp_full_match(w, '{words}') THEN upper(w[1]) || lower(w[2:]) ELSE w END"
    pieces = f"list_transform(regexp_extract_all($0, '{words}|{others}'), lambda w: {word})"
    return call("initcap", VARCHAR, f"coalesce({_JOINED.format(pieces)}, $0)", value)


def _bounded(size: str, sql: str) -> str:
    message = (
        f"'A text of ' || {size} || ' characters is past the limit of {MAX_BUILT_CHARACTERS:,}.'"
    )
    return (
        f"CASE WHEN {size} > {MAX_BUILT_CHARACTERS} THEN {failure(message, VARCHAR)} ELSE {sql} END"
    )


define("UPPER, UCASE", [VARCHAR], VARCHAR, "upper(replace($0, '\u00df', 'SS'))")
define("LOWER, LCASE", [VARCHAR], VARCHAR, "lower($0)")
define("LTRIM", [VARCHAR], VARCHAR, "ltrim($0, ' ')")
define("RTRIM", [VARCHAR], VARCHAR, "rtrim($0, ' ')")
define("LTRIM", [VARCHAR, VARCHAR], VARCHAR, "ltrim($0, $1)")
define("RTRIM", [VARCHAR, VARCHAR], VARCHAR, "rtrim($0, $1)")
define("REPLACE", [VARCHAR] * 3, VARCHAR, "replace($0, $1, $2)")
define("TRANSLATE", [VARCHAR] * 3, VARCHAR, "translate($0, $1, $2)")
define("REVERSE", [VARCHAR], VARCHAR, "reverse($0)")
define("ASCII", [VARCHAR], INT, "ascii($0)")
define("MD5", [VARCHAR], VARCHAR, "md5($0)")
define("SHA1, SHA", [VARCHAR], VARCHAR, "sha1($0)")
define("STARTS_WITH", [VARCHAR, VARCHAR], BOOLEAN, "starts_with($0, $1)")
define("ENDS_WITH", [VARCHAR, VARCHAR], BOOLEAN, "ends_with($0, $1)")
_PART = "invoke(lambda s, d, n: split_part(s, d, n), $0, $1, $2)"
define("SPLIT_PART", [VARCHAR, VARCHAR, INT], VARCHAR, _PART)
define("REPEAT", [VARCHAR, INT], VARCHAR, _bounded("length($0) * $1", "repeat($0, $1)"), True)
for _name in ("LEFT", "RIGHT"):
    define(_name, [VARCHAR, INT], VARCHAR, f"{_name}($0, CASE WHEN $1 < 0 THEN 0 ELSE $1 END)")
for _name in ("LPAD", "RPAD"):
    _padded = f"{_name}($0, CASE WHEN $1 >= 0 THEN $1 END, CASE WHEN $2 <> '' THEN $2 END)"
    define(_name, [VARCHAR, INT, VARCHAR], VARCHAR, _bounded("$1", _padded), True)
