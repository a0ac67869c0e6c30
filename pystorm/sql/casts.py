"""Conversions between types, with each dialect's rounding and its answer to bad text."""

from collections.abc import Iterable
from dataclasses import replace
from functools import reduce

from pystorm.sql import types as t
from pystorm.sql.dialects import Dialect
from pystorm.sql.errors import SqlError
from pystorm.sql.expr import Expr, call, failure, literal, raw, shared
from pystorm.sql.literals import fits, moment_literal
from pystorm.sql.types import SqlType

_DATE = r"\d{4}-\d\d?-\d\d?"
_TIME = r"([01]?\d|2[0-3]):[0-5]?\d(:[0-5]?\d(\.\d{1,9})?)?"
_FRACTION = r"[-+]?(\d+\.?\d*|\.\d+)"
_NUMBER = rf"{_FRACTION}([eE][-+]?\d+)?"
# DuckDB reads more than the dialects do: 0x10, 1_000, 'epoch', 'inf', 'yes'.
_SPELLINGS = {
    "INTEGER": r"[-+]?\d+",
    "DECIMAL": _NUMBER,
    "DOUBLE": rf"({_NUMBER}|[-+]?Infinity|NaN)",
    "BOOLEAN": "(?i:true|false)",
    "DATE": rf"{_DATE}([ T].*)?",
    "TIME": _TIME,
    "TIMESTAMP": rf"{_DATE}([ T]{_TIME}(Z|[-+]\d\d:?\d\d)?)?",
}
# Java writes 1.0E10 and 1.0E-4.
_JAVA_FLOAT = """CASE WHEN abs($0) >= 0.001 AND abs($0) < 1e7 OR $0 = 0 THEN $0::VARCHAR
WHEN isnan($0) THEN 'NaN' WHEN isinf($0) THEN replace($0::VARCHAR, 'inf', 'Infinity')
ELSE regexp_replace(regexp_replace(replace(split_part($0::VARCHAR, 'e', 1), '.', '') || '0',
'^(-?)0*(.)(.*?)0*$', '\\1\\2.\\3'), '\\.$', '.0') || 'E' || coalesce(
TRY_CAST(split_part($0::VARCHAR, 'e', 2) AS INT),
CASE WHEN abs($0) < 1 THEN -4 ELSE strpos(abs($0)::VARCHAR, '.') - 2 END) END"""


def cast(value: Expr, target: SqlType, dialect: Dialect) -> Expr:
    """An explicit CAST."""
    source = value.type
    if source == target:
        return value
    converted = _convert(value, target, dialect)
    if converted is None:
        names = dialect.type_name(source), dialect.type_name(target)
        raise SqlError("{} cannot be converted to {}.".format(*names))
    return converted


def assign(value: Expr, target: SqlType, dialect: Dialect) -> Expr:
    """The cast of INSERT. Outside Hive, a value that is too long fails instead of being cut."""
    if target.length is None or dialect.is_hive:
        return cast(value, target, dialect)
    whole = cast(value, t.VARCHAR if target.is_text else t.BINARY, dialect)
    size = "length($0)" if target.is_text else "octet_length($0)"
    message = f"'A value of length ' || {size} || ' does not fit {target}.'"
    template = f"CASE WHEN {size} > {target.length} THEN {failure(message, target)} ELSE $0 END"
    return cast(_step(whole, whole.type, template, True), target, dialect)


def loses_fraction(source: SqlType, target: SqlType) -> bool:
    exact = target.is_integer or target.kind == "DECIMAL"
    return exact and (source.is_float or source.scale > target.scale)


def coerce(value: Expr, target: SqlType, dialect: Dialect) -> Expr | None:
    """The conversion that happens without a CAST, if there is one."""
    source, loose = value.type, not dialect.is_storm
    allowed = (
        source in (target, t.NULL, t.ANY)
        or target == t.ANY
        or (source.is_numeric and target.is_float)
        or (source.is_numeric and target.is_numeric and not loses_fraction(source, target))
        or (source.kind == target.kind and not source.is_numeric)
        or (source.is_text and (target.is_text or target.is_dated or target == t.TIME))
        or (source.is_dated and target.is_dated)
        or (loose and source.is_text and target.is_numeric)
        or (loose and target.is_text and not source.is_nested)
    )
    return (value if source == target else _convert(value, target, dialect)) if allowed else None


def common_type(given: Iterable[SqlType], dialect: Dialect) -> SqlType:
    """The type that holds the branches of a CASE or a UNION, or an array's elements."""
    return reduce(lambda a, b: _common(a, b, dialect), given, t.NULL)


def unify(values: Iterable[Expr], dialect: Dialect) -> list[Expr]:
    values = list(values)
    target = common_type((value.type for value in values), dialect)
    return [cast(value, target, dialect) for value in values]


def _common(a: SqlType, b: SqlType, dialect: Dialect) -> SqlType:
    if a == b or t.NULL in (a, b):
        return b if a == t.NULL else a
    if t.ANY in (a, b):
        return t.ANY
    if a.is_numeric and b.is_numeric:
        if a.is_integer and b.is_integer:
            return a if a.digits > b.digits else b
        if a.is_float or b.is_float:
            wide = t.DOUBLE in (a, b) or (not dialect.is_hive and "DECIMAL" in (a.kind, b.kind))
            return t.DOUBLE if wide else t.FLOAT
        digits = max(a.digits, b.digits)
        scale = min(max(a.scale, b.scale), t.MAX_PRECISION - digits)
        return t.decimal(digits + scale, scale)
    if a.is_dated and b.is_dated:
        return t.TIMESTAMP
    if a.kind == b.kind == "BINARY":
        return t.BINARY
    if a.is_text and b.is_text:
        return t.VARCHAR
    if a.is_text or b.is_text:
        other = b if a.is_text else a
        if not dialect.is_storm and (other.is_numeric or other.is_dated):
            return t.VARCHAR
    if a.kind == b.kind and a.is_nested and len(a.parts) == len(b.parts):
        parts = [_common(x, y, dialect) for x, y in zip(a.parts, b.parts, strict=True)]
        if a.kind == "STRUCT":
            return t.struct(zip((name for name, _ in a.fields), parts, strict=True))
        return t.array(*parts) if a.kind == "ARRAY" else t.map_of(*parts)
    names = dialect.type_name(a), dialect.type_name(b)
    raise SqlError("{} and {} have no common type. CAST one of them.".format(*names))


def _step(value: Expr, target: SqlType, template: str, raises: bool = False) -> Expr:
    return call("cast", target, template, value, raises=raises)


def _plain(value: Expr, target: SqlType, inner: str = "$0", raises: bool = False) -> Expr:
    # A struct's field names are the user's text, so the type cannot be part of a template.
    name = raw(target.duckdb, target)
    return call("cast", target, f"CAST({inner} AS $1)", value, name, raises=raises)


def _convert(value: Expr, target: SqlType, dialect: Dialect) -> Expr | None:
    source = value.type
    if source == t.NULL:
        return literal(None, target) if value.op == "literal" else _plain(value, target, "NULL")
    if target == t.ANY:
        if (marked := _with_json(source)) != source:
            value = _plain(value, marked)
        return _step(
            value, target, f"to_json({'$0::VARCHAR' if source.is_dated else '$0'})::VARCHAR"
        )
    if source == t.ANY:
        return _from_json(value, target, dialect)
    if target.is_nested:
        return _nested(value, target, dialect)
    if target.is_text:
        return _to_text(value, target, dialect)
    if target.kind == "BINARY" and (source.is_text or source.kind == "BINARY"):
        inner = "encode($0)" if source.is_text else "$0"
        return _step(
            value, target, inner if target.length is None else f"{inner}[:{target.length}]"
        )
    if source.is_text:
        return _from_text(value, target, dialect)
    if source.is_numeric and target.is_numeric:
        return _number(value, target, dialect)
    match source.kind, target.kind:
        case ("DATE", "TIMESTAMP") | ("TIMESTAMP", "DATE" | "TIME"):
            return _plain(value, target)
        case ("TIME", "TIMESTAMP"):
            return _step(value, target, "(DATE '1970-01-01' + $0)")
        case (_, "BOOLEAN") if source.is_numeric:
            return _step(value, target, "($0 <> 0)")
        case ("BOOLEAN", _) if target.is_numeric and not dialect.is_storm:
            return _plain(value, target, raises=target.kind == "DECIMAL")
        case (_, "TIMESTAMP") if source.is_integer and not dialect.is_hive:
            return _step(value, target, "epoch_ms($0::BIGINT)", True)
        case ("TIMESTAMP", "BIGINT") if not dialect.is_hive:
            return _step(value, target, "epoch_ms($0)")
    return None


def _with_json(of: SqlType) -> SqlType:
    """An ANY is kept as text, which DuckDB would write into JSON as a string."""
    if of == t.ANY:
        return SqlType("JSON")
    fields = tuple((name, _with_json(part)) for name, part in of.fields)
    return replace(of, element=of.element and _with_json(of.element), fields=fields)


def _number(value: Expr, target: SqlType, dialect: Dialect) -> Expr:
    source = value.type
    known = value.value if value.op == "literal" else None
    if type(known) is int and target.is_integer and fits(known, target):
        return literal(known, target)
    if target.is_float:
        return _plain(value, target, raises=source == t.DOUBLE)
    inner, dropping = "$0", loses_fraction(source, target)
    if dropping and target.is_integer:
        inner = "round($0)" if dialect.is_drill else "trunc($0)"
    elif source.is_float:
        # Through its shortest text, 1.005 rounds as it is written.
        inner = "$0::VARCHAR"
    if dropping and dialect.is_storm and not target.is_integer:
        inner = _truncated(inner, target) if source.is_float else f"trunc($0, {target.scale})"
    narrower = source.is_float or source.digits + dropping > target.digits
    if dialect.is_hive and narrower and not target.is_integer:
        return _step(value, target, f"TRY_CAST({inner} AS {target.duckdb})")
    return _plain(value, target, inner, narrower or target.is_integer > source.is_integer)


def _to_text(value: Expr, target: SqlType, dialect: Dialect) -> Expr | None:
    source, raises = value.type, False
    if source.is_nested or source.is_interval:
        return None
    if source.is_float:
        text = _JAVA_FLOAT.replace("\n", " ")
    elif source == t.BOOLEAN and not dialect.is_drill:
        text = "upper($0::VARCHAR)"
    elif source.kind == "BINARY":
        text, raises = "decode($0)", True
    elif source.kind == "CHAR" and dialect.is_hive:
        text = "rtrim($0, ' ')"
    elif source.kind == "DECIMAL" and not source.digits:
        text = "regexp_replace($0::VARCHAR, '^(-?)[.]', '\\10.')"
    else:
        text = "$0" if source.is_text else "CAST($0 AS VARCHAR)"
    if target.kind == "CHAR":
        text = f"rpad({text}, {target.length}, ' ')"
    elif target.length is not None:
        text = f"left({text}, {target.length})"
    return _step(value, target, text, raises)


def _from_text(value: Expr, target: SqlType, dialect: Dialect) -> Expr | None:
    kind = "INTEGER" if target.is_integer else "DOUBLE" if target.is_float else target.kind
    if kind not in _SPELLINGS:
        return None
    if value.op == "literal" and value.value and (target.is_dated or target == t.TIME):
        try:
            return moment_literal(value.value, target)
        except SqlError:
            pass
    if dialect.is_hive and kind == "BOOLEAN":
        return _step(value, target, "(lower($0) NOT IN ('', '0', 'false', 'no', 'off'))")
    spelled = rf"regexp_full_match($0, '\s*{_SPELLINGS[kind]}\s*')"
    text = "trim($0)" if kind == "BOOLEAN" else "$0"
    if kind == "TIMESTAMP":
        instant = f"timezone('{dialect.time_zone}', TRY_CAST($0 AS TIMESTAMPTZ))::VARCHAR"
        zoned = "regexp_matches($0, ':.*[-+Z]')"
        text = f"CASE WHEN {zoned} THEN coalesce({instant}, '?' || $0) ELSE $0 END"
    elif kind == "DATE":
        text = "split_part(replace(trim($0), 'T', ' '), ' ', 1)"
    elif kind == "DECIMAL" and dialect.is_storm:
        text = _truncated(text, target)
    if dialect.is_hive:
        # An integer may have a fraction, which is dropped.
        whole = r"regexp_replace($0, '^\s*([-+]?)(\d*)\.\d*\s*$', '\10\2')"
        fraction = rf"WHEN regexp_full_match($0, '\s*{_FRACTION}\s*') THEN {whole} "
        fitting = f"CASE WHEN {spelled} THEN {text} {fraction * target.is_integer}END"
        return _step(value, target, f"TRY_CAST({fitting} AS {target.duckdb})")
    name = dialect.type_name(target)
    # The message of a NULL is NULL, which does not fail.
    failing = failure(f"'''' || left($0, 80) || ''' cannot be converted to {name}.'", target)
    template = f"CASE WHEN {spelled} THEN CAST({text} AS {target.duckdb}) ELSE {failing} END"
    return _step(value, target, template, True)


def _truncated(sql: str, target: SqlType) -> str:
    """Of a number's text. Calcite cuts its extra places off, where DuckDB would round."""
    places = rf"\d{{{target.scale}}}"
    digits = rf"regexp_replace({sql}, '[eE].*|\D', '', 'g')"
    whole = rf"length(regexp_extract({sql}, '^[\s+-]*(\d*)', 1))"
    exponent = rf"regexp_extract({sql}, '[eE](\S+)', 1)::BIGINT"
    # Past a hundred more digits, it is zero or too large either way.
    kept = f"least({whole} + {exponent} + {target.scale}, length({sql}) + 100)"
    units = f"'{'0' * (target.scale + 1)}' || rpad({digits}, greatest({kept}, 0)::INT, '0')"
    written_out = (
        rf"regexp_extract({sql}, '^\s*(-?)', 1) || regexp_replace({units}, '({places})$', '.\1')"
    )
    cut = rf"regexp_replace({sql}, '^(\s*[-+]?)(\d*\.{places})\d+', '\10\2')"
    return f"CASE WHEN contains(lower({sql}), 'e') THEN {written_out} ELSE {cut} END"


def _from_json(value: Expr, target: SqlType, dialect: Dialect) -> Expr | None:
    if target.is_nested:
        return _plain(value, target, "$0::JSON", True)

    def build(json: Expr) -> Expr:
        text = _step(json, t.VARCHAR, "json_extract_string($0, '$')")
        if not target.is_integer:
            return cast(text, target, dialect)
        whole, fraction = cast(text, target, dialect), _plain(text, t.DOUBLE)
        template = "CASE WHEN json_type($0) = 'DOUBLE' THEN $1 ELSE $2 END"
        return call("cast", target, template, json, cast(fraction, target, dialect), whole)

    return shared(value, build)


def _nested(value: Expr, target: SqlType, dialect: Dialect) -> Expr | None:
    source = value.type
    if source.kind != target.kind or len(source.parts) != len(target.parts):
        return None
    # Each level of nesting has its own variable, since its type is shorter than the last.
    item = f"e{len(str(source))}"
    reads = {
        "ARRAY": [item],
        "MAP": [f"{item}.key", f"{item}.value"],
        "STRUCT": [f"struct_extract_at({item}, {i + 1})" for i in range(len(source.parts))],
    }[source.kind]
    pairs = zip(reads, source.parts, target.parts, strict=True)
    parts = [cast(raw(read, of), wanted, dialect) for read, of, wanted in pairs]
    row = f"row({', '.join(f'${i + 2}' for i in range(len(parts)))})"
    template = {
        "ARRAY": f"list_transform($0, lambda {item}: $2)",
        "MAP": f"map_from_entries(list_transform(map_entries($0), lambda {item}: {row}))",
        "STRUCT": f"invoke(lambda {item}: CASE WHEN {item} IS NOT NULL THEN {row} END, $0)",
    }[source.kind]
    return call(
        "cast", target, f"CAST({template} AS $1)", value, raw(target.duckdb, target), *parts
    )
