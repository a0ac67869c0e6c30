"""Finds a table's partitions: by a PARTITION clause, by a query's filter, or among its folders."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.compute as pc

from pystorm.sql.cursor import Cursor
from pystorm.sql.errors import EvaluationError, SqlError
from pystorm.sql.expr import TRUE, Column, Expr, conjunction, conjuncts, raw
from pystorm.sql.hive.files import system
from pystorm.sql.hive.tables import DEFAULT_PARTITION, Table, partition_values
from pystorm.sql.hive.values import Values
from pystorm.sql.plan import Field
from pystorm.topology.errors import did_you_mean

Spec = dict[str, str | None]
"""A value for each column that a PARTITION clause names; None where the rows decide."""


def read_spec(cursor: Cursor, table: Table, values: Values, dynamic: bool = False) -> Spec:
    """The optional clause, with its values spelled as in partitions' names."""
    columns = {column.name: column for column in table.partition_columns}
    spec: Spec = {}

    def item() -> None:
        with cursor.place():
            if (name := cursor.name()) not in columns:
                hint = did_you_mean(name, columns)
                raise SqlError(f"{name} is not a partition column of {table}.{hint}")
            if name in spec:
                raise SqlError(f"PARTITION has {name} twice.")
            if dynamic and not cursor.at("="):
                spec[name] = None
                return
            cursor.expect("=")
            cursor.accept("DATE")
            written = cursor.literal()
            text = "" if written is None else str(written)
            (spec[name],) = _spelled([text], columns[name], values)
            if spec[name] is None:
                kind = values.dialect.type_name(columns[name].type)
                raise SqlError(f"The partition column {name} is {kind}, which {text!r} is not.")

    if cursor.accept("PARTITION"):
        cursor.listed(item)
    return spec


def whole_name(table: Table, spec: Spec) -> str:
    """Of the one partition that has these values. Empty for a table without partitions."""
    if missing := [each.name for each in table.partition_columns if each.name not in spec]:
        example = ", ".join(f"{column.name}='...'" for column in table.partition_columns)
        raise SqlError(f"{table} needs a value for {missing[0]}: write PARTITION ({example}).")
    return table.partition_name(str(spec[column.name]) for column in table.partition_columns)


def matching(table: Table, known: Mapping[str, str], spec: Spec) -> dict[str, str]:
    names = [column.name for column in table.partition_columns]
    return {
        name: location
        for name, location in known.items()
        if spec.items() <= dict(zip(names, partition_values(name), strict=True)).items()
    }


def _spelled(texts: list[str], column: Field, values: Values) -> list[str | None]:
    """One spelling for each value, so that `month=07` is `month=7`. None for a misfit."""
    typed = values.parse(pa.array(texts, pa.string()), column.type, column.name, fractions=False)
    spelled = values.format(typed, column.type, column.name).to_pylist()
    return [
        DEFAULT_PARTITION if text in ("", DEFAULT_PARTITION) else each
        for text, each in zip(texts, spelled, strict=True)
    ]


def typed_values(table: Table, names: Sequence[str], values: Values) -> dict[str, Any]:
    """An array for each partition column, with a row for each partition."""
    rows = list(map(partition_values, names))
    arrays = {}
    for at, column in enumerate(table.partition_columns):
        texts = pa.array([row[at] for row in rows], pa.string())
        if not column.type.is_text:
            texts = pc.if_else(pc.equal(texts, DEFAULT_PARTITION), None, texts)
        arrays[column.name] = values.parse(texts, column.type, column.name)
    return arrays


def prune(
    table: Table, names: list[str], columns: Sequence[Column], filters: list[Expr], values: Values
) -> list[str]:
    """The partitions that may have rows which pass. `columns` are the partition columns in use."""
    condition = _implied(conjunction(filters), set(columns))
    if condition == TRUE or not names or not columns:
        return names
    arrays = typed_values(table, names, values)
    rows = pa.StructArray.from_arrays([arrays[c.name] for c in columns], [c.id for c in columns])
    sql = condition.substitute({c: raw(f"x.{c.id}", c.type) for c in columns}).sql
    # It may fail on a partition whose rows would never have reached it.
    with suppress(EvaluationError):
        (passes,) = values.query(f"SELECT {sql} FROM given", rows)
        return [name for name, kept in zip(names, passes.to_pylist(), strict=True) if kept]
    return names


def _implied(condition: Expr, known: set[Column]) -> Expr:
    """What the condition says of the known columns alone."""
    if condition.op in ("and", "or"):
        parts = [_implied(part, known) for part in conjuncts(condition, condition.op)]
        if condition.op == "or" and TRUE in parts:
            return TRUE
        return conjunction([part for part in parts if part != TRUE], condition.op)
    return condition if condition.columns <= known else TRUE


def unregistered(
    table: Table, known: Mapping[str, str], values: Values
) -> list[tuple[str | None, str]]:
    """The name and place of each partition folder that is not known. A misfit has no name."""
    registered = set(known.values())
    found = [
        each
        for each in _folders(table.location, table.partition_columns)
        if each[0] not in registered
    ]
    columns = [
        _spelled([texts[at] for _, texts in found], column, values)
        for at, column in enumerate(table.partition_columns)
    ]
    return [
        (None if None in row else table.partition_name(row), place)
        for (place, _), row in zip(found, zip(*columns, strict=True), strict=True)
    ]


def _folders(folder: str, columns: Sequence[Field]) -> Iterator[tuple[str, list[str]]]:
    for entry in system(folder).entries(folder):
        key, equals, value = entry.name.partition("=")
        if entry.is_folder and equals and unquote(key).lower() == columns[0].name:
            below = _folders(entry.place, columns[1:]) if columns[1:] else [(entry.place, [])]
            yield from ((place, [unquote(value), *texts]) for place, texts in below)
