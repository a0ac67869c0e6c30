"""Arrays, maps, structs and JSON."""

import re

from pystorm.sql import types as t
from pystorm.sql.casts import cast, coerce, unify
from pystorm.sql.dialects import Dialect
from pystorm.sql.errors import SqlError
from pystorm.sql.expr import Expr, call, failure, literal, raw, slots
from pystorm.sql.functions.conditions import comparable
from pystorm.sql.functions.registry import constant, function, mismatch
from pystorm.sql.types import ANY, BIGINT, BOOLEAN, INT, VARCHAR, SqlType
from pystorm.topology.errors import did_you_mean

# NULLIF is a macro, which would write its argument twice at each step of a path.
_JSON_PART = "invoke(lambda j: nullif(j, 'null'), json_extract($0, {})::VARCHAR)"


def _typed(op: str, result: SqlType, template: str, *args: Expr, raises: bool = False) -> Expr:
    name = raw(result.duckdb, result)
    return call(op, result, f"CAST({template} AS ${len(args)})", *args, name, raises=raises)


def _missing(*args: Expr) -> Expr:
    """A part of a column that no record has. It still counts as using that column."""
    return call("item", t.NULL, "NULL", *args)


@function("ARRAY", None, optional=1, variadic=True)
def _array(dialect: Dialect, *args: Expr) -> Expr:
    items = unify(args, dialect)
    return _typed(
        "array", t.array(items[0].type if items else t.NULL), f"[{slots(len(items))}]", *items
    )


@function("MAP", None, optional=1, variadic=True)
def _map(dialect: Dialect, *args: Expr) -> Expr:
    if len(args) % 2:
        raise SqlError("MAP takes keys and values in turn, so an even number of arguments.")
    keys, values = _array(dialect, *args[::2]), _array(dialect, *args[1::2])
    result = t.map_of(keys.type.parts[0], values.type.parts[0])
    names = [key.value for key in args[::2] if key.op == "literal" and key.value is not None]
    if 2 * len(set(names)) == len(args):
        return _typed("map", result, "map($0, $1)", keys, values)
    return _last_wins(result, cast(keys, t.array(result.parts[0]), dialect), values)


def _last_wins(result: SqlType, keys: Expr, values: Expr) -> Expr:
    """DuckDB refuses a repeated key, of which Java keeps the first place and the last value."""
    distinct = "list_filter($0, lambda k, i: list_position($0, k) = i)"
    last = "lambda k: row(k, $1[-list_position(list_reverse($0), k)])"
    template = f"map_from_entries(list_transform({distinct}, {last}))"
    return _typed("map", result, template, keys, values, raises=True)


def _struct(names: list[str], values: tuple[Expr, ...]) -> Expr:
    result = t.struct(zip(names, (value.type for value in values), strict=True))
    return _typed("row", result, f"row({slots(len(values))})", *values)


@function("ROW, STRUCT", None, variadic=True)
def _row(dialect: Dialect, *args: Expr) -> Expr:
    return _struct(
        [f"col{i + 1}" if dialect.is_hive else f"EXPR${i}" for i in range(len(args))], args
    )


@function("NAMED_STRUCT", None, None, variadic=True)
def _named_struct(dialect: Dialect, *args: Expr) -> Expr:
    if len(args) % 2:
        raise SqlError("NAMED_STRUCT takes names and values in turn.")
    names = [dialect.fold(str(constant(name, "A field's name")), True) for name in args[::2]]
    return _struct(names, args[1::2])


def member(dialect: Dialect, value: Expr, name: str) -> Expr:
    """`value.name`."""
    of = value.type
    if of.kind == "ARRAY" and of.parts[0].kind == "STRUCT" and dialect.is_hive:
        item = f"e{len(str(of))}"
        each = member(dialect, raw(item, of.parts[0]), name)
        return call(
            "item", t.array(each.type), f"list_transform($0, lambda {item}: $1)", value, each
        )
    if of in (ANY, t.NULL) or of.kind == "MAP":
        return _item(dialect, value, literal(name))
    if of.kind != "STRUCT":
        raise SqlError(f"{dialect.type_name(of)} has no field {name!r}: it is not a struct.")
    names = [field for field, _ in of.fields]
    keys = [dialect.key(field) for field in names]
    if dialect.key(name) not in keys:
        if dialect.is_drill:
            return _missing(value, literal(name))
        raise SqlError(f"There is no field {name!r} in {of}.{did_you_mean(name, names)}")
    index = names.index(name) if name in names else keys.index(dialect.key(name))
    template = f"struct_extract_at($0, {index + 1})"
    return call("item", of.parts[index], template, value, literal(names[index]))


@function("ITEM", None, None)
def _item(dialect: Dialect, value: Expr, key: Expr) -> Expr:
    """`value[key]`. A missing element is NULL."""
    of = value.type
    if of == t.NULL:
        return _missing(value, key)
    if of.kind == "STRUCT" and key.type.is_text:
        return member(dialect, value, constant(key, "A field's name"))
    if of.kind == "MAP" and (fitted := coerce(key, of.parts[0], dialect)):
        return call("item", of.parts[1], "map_extract_value($0, $1)", value, fitted)
    if of == ANY and key.type.is_text:
        pointer = "'/' || replace(replace({}, '~', '~0'), '/', '~1')".format
        template = _JSON_PART.format(pointer("$1"))
        if dialect.is_drill and key.op == "literal":
            # As for a struct, failing the exact spelling, any case will do.
            alike = "list_filter(json_keys(o), lambda k: lower(k) = lower($1))[1]"
            path = f"CASE WHEN json_exists(o, {pointer('$1')}) THEN {pointer('$1')} "
            part = _JSON_PART.format(f"{path} ELSE {pointer(alike)} END").replace("$0", "o")
            template = f"invoke(lambda o: {part}, $0)"
        return call("item", ANY, template, value, key)
    if (of == ANY or of.kind == "ARRAY") and (index := coerce(key, BIGINT, dialect)):
        first = dialect.first_index
        position = f"CASE WHEN $1 >= {first} AND $1 < {2**31} THEN $1 - {first} END"
        if of == ANY:
            template = _JSON_PART.format(f"'$[' || {position} || ']'")
            return call("item", ANY, template, value, index)
        return call("item", of.parts[0], f"list_extract($0, {position} + 1)", value, index)
    raise mismatch("[]", dialect, value, key, advice="Index an array by number or a map by key.")


def elements(value: Expr) -> Expr:
    """A JSON array as an array of ANY; any other value as it is."""
    if value.type != ANY:
        return value
    each = "list_transform(json_extract($0, '$[*]'), lambda e: nullif(e::VARCHAR, 'null'))"
    return call("elements", t.array(ANY), each, value)


@function("CARDINALITY, REPEATED_COUNT", None)
def _cardinality(dialect: Dialect, value: Expr) -> Expr:
    sizes = {
        "ARRAY": "len($0)",
        "MAP": "cardinality($0)",
        "NULL": "NULL",
        "ANY": "CASE json_type($0) WHEN 'ARRAY' THEN json_array_length($0)::INT "
        "WHEN 'OBJECT' THEN len(json_keys($0)) END",
    }
    if value.type.kind not in sizes:
        raise mismatch("The size", dialect, value, advice="Give an array or a map.")
    return call("cardinality", INT, f"CAST({sizes[value.type.kind]} AS INT)", value)


@function("SIZE", None)
def _size(dialect: Dialect, value: Expr) -> Expr:
    size = _cardinality(dialect, value)
    return call("size", INT, "coalesce($0, -1)", size) if dialect.is_hive else size


def _of_kind(name: str, kind: str, dialect: Dialect, value: Expr) -> Expr:
    value = elements(value)
    if value.type == t.NULL:
        return cast(
            value, t.array(t.NULL) if kind == "ARRAY" else t.map_of(VARCHAR, t.NULL), dialect
        )
    if value.type.kind != kind:
        raise mismatch(name, dialect, value, advice=f"It takes {kind}.")
    return value


@function("ELEMENT", None)
def _element(dialect: Dialect, value: Expr) -> Expr:
    value = _of_kind("ELEMENT", "ARRAY", dialect, value)
    many = failure("'ELEMENT was given ' || len($0) || ' elements, not one.'", INT)
    template = f"list_extract($0, CASE WHEN len($0) > 1 THEN {many} ELSE 1 END)"
    return call("element", value.type.parts[0], template, value, raises=True)


@function("ARRAY_CONTAINS, REPEATED_CONTAINS", None, None)
def _array_contains(dialect: Dialect, value: Expr, item: Expr) -> Expr:
    value = _of_kind("ARRAY_CONTAINS", "ARRAY", dialect, value)
    common = comparable("ARRAY_CONTAINS", dialect, raw("", value.type.parts[0]), item)[0].type
    value = cast(value, t.array(common), dialect)
    found = "coalesce(list_contains($0, $1), FALSE)" if dialect.is_hive else "list_contains($0, $1)"
    return call("array_contains", BOOLEAN, found, value, cast(item, common, dialect))


@function("SORT_ARRAY", None)
def _sort_array(dialect: Dialect, value: Expr) -> Expr:
    value = _of_kind("SORT_ARRAY", "ARRAY", dialect, value)
    return call("sort_array", value.type, "list_sort($0, 'ASC', 'NULLS FIRST')", value)


@function("MAP_KEYS", None)
def map_keys(dialect: Dialect, value: Expr) -> Expr:
    value = _of_kind("MAP_KEYS", "MAP", dialect, value)
    return call("map_keys", t.array(value.type.parts[0]), "map_keys($0)", value)


@function("MAP_VALUES", None)
def map_values(dialect: Dialect, value: Expr) -> Expr:
    value = _of_kind("MAP_VALUES", "MAP", dialect, value)
    return call("map_values", t.array(value.type.parts[1]), "map_values($0)", value)


@function("GET_JSON_OBJECT", VARCHAR, VARCHAR)
def _get_json_object(dialect: Dialect, text: Expr, path: Expr) -> Expr:
    written = constant(path, "A JSON path")
    if not re.fullmatch(r"\$(\.[^.\[\]\"\\*]+|\[(\d{1,9}|\*)\]){0,64}", written):
        raise SqlError(f"{written!r} is not a JSON path. Write it like '$.a.b[0]' or '$.a[*].b'.")
    quoted = re.sub(r"\.([^.\[]+)", r'."\1"', written)
    every = "nullif(to_json(json_extract($0, ${}))::VARCHAR, '[]')"
    if "[*]" in written:
        # An array of one element counts as that element.
        paths = [quoted, quoted.partition("[*]")[0]]
        one = "json_extract_string($0, $1)[1]"
        found = f"CASE WHEN json_array_length($0, $2) = 1 THEN {one} ELSE {every.format(1)} END"
    else:
        # A key of an array is that key of each element.
        dots = [dot.start() for dot in re.finditer(r'(?<=")\."', quoted)]
        paths = [quoted, *(f"{quoted[:at]}[*]{quoted[at:]}" for at in dots)]
        spread = (
            f", CASE WHEN contains($0, '[') THEN {every.format(i)} END"
            for i in range(2, len(paths) + 1)
        )
        found = f"coalesce(json_extract_string($0, $1){''.join(spread)})"
    template = f"CASE WHEN json_valid($0) THEN {found} END"
    return call("get_json_object", VARCHAR, template, text, *map(literal, paths))


def generator(name: str, dialect: Dialect, *args: Expr) -> list[tuple[str, Expr]]:
    """The columns that a function gives a row for each element, each as an array."""
    if len(args) != 1:
        raise SqlError(f"{name} takes one array or map.")
    if args[0].type.kind == "MAP" and name != "POSEXPLODE":
        return [("key", map_keys(dialect, *args)), ("value", map_values(dialect, *args))]
    value = _of_kind(name, "ARRAY", dialect, *args)
    if name == "POSEXPLODE":
        return [
            ("pos", call("range", t.array(INT), "range(len($0))::INT[]", value)),
            ("val", value),
        ]
    return [("col", value)]


GENERATORS = ("EXPLODE", "POSEXPLODE", "FLATTEN")
