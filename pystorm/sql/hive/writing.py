"""Writes a query's rows as one new file for each partition, for a transaction to commit."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pystorm.formats.arrow_lines import joined
from pystorm.sql.errors import SqlError
from pystorm.sql.hive import deleting
from pystorm.sql.hive.context import Context
from pystorm.sql.hive.files import LOCAL, Entry, system
from pystorm.sql.hive.queries import Queries
from pystorm.sql.hive.row_formats import header_lines, open_serde
from pystorm.sql.hive.serde import SerDe
from pystorm.sql.hive.tables import DEFAULT_PARTITION, Table
from pystorm.sql.hive.transaction import Transaction
from pystorm.sql.hive.values import Tally, Values
from pystorm.sql.plan import Field, Plan

MAX_PARTITIONS = 20_000
_FILE_NAME = "000000_0"
_BUFFER_BYTES = 32 << 20
_BATCH_BYTES = 8 << 20


class Written(NamedTuple):
    rows: int
    partitions: dict[str, str]


@dataclass(frozen=True)
class Target:
    table: Table
    plan: Plan
    names: Sequence[str]
    """The column that each of the plan's fills."""
    static: Mapping[str, str]
    """The partition columns that the statement itself gives a value."""
    overwrite: bool

    @cached_property
    def _serde(self) -> SerDe:
        return open_serde(self.table)

    @property
    def fixed_partition(self) -> str | None:
        """The name of the only partition, which is empty in a table without any."""
        names = [column.name for column in self.table.partition_columns]
        if len(self.static) < len(names):
            return None
        return self.table.partition_name(self.static[name] for name in names)

    def check(self, values: Values) -> None:
        """Raises `SqlError` if the table's format cannot be written."""
        self._serde.write([pa.nulls(0, each.type.arrow) for each in self.table.columns], values)

    def encode(self, batch: pa.RecordBatch, values: Values) -> tuple[int, dict[str, bytes]]:
        """The count of rows, and their lines by partition."""
        given = dict(
            zip(self.names, zip(batch.columns, self.plan.columns, strict=True), strict=True)
        )

        def typed(field: Field) -> Any:
            if field.name not in given:
                return pa.nulls(len(batch), field.type.arrow)
            array, column = given[field.name]
            return values.convert(array, column.type, field.type, field.name)

        def spelled(field: Field) -> Any:
            if field.name in self.static:
                return pa.repeat(self.static[field.name], len(batch))
            texts = values.format(typed(field), field.type, field.name).fill_null("")
            empty = pc.equal(texts, "")
            what = f"rows whose {field.name} is NULL or empty went to {DEFAULT_PARTITION}"
            values.tally.add(what, empty.true_count)
            return pc.if_else(empty, DEFAULT_PARTITION, texts)

        lines = self._serde.write(list(map(typed, self.table.columns)), values)
        if (name := self.fixed_partition) is not None:
            return len(batch), {name: joined([lines], "", "\n")}
        groups = _grouped(lines, list(map(spelled, self.table.partition_columns)))
        return len(batch), {
            self.table.partition_name(key): joined([each], "", "\n") for key, each in groups
        }


def _grouped(lines: Any, keys: list[Any]) -> Iterator[tuple[list[str], Any]]:
    codes = np.stack([key.dictionary_encode().indices.to_numpy() for key in keys])
    order = np.lexsort(codes)
    starts = np.flatnonzero(np.diff(codes[:, order], prepend=-1).any(axis=0))
    firsts = zip(*(key.take(order[starts]).to_pylist() for key in keys), strict=True)
    lines = lines.take(order)
    for key, (start, end) in zip(firsts, pairwise([*starts.tolist(), len(lines)]), strict=True):
        yield list(key), lines[start:end]


def write(context: Context, transaction: Transaction, queries: Queries, target: Target) -> Written:
    table, tally, rows = target.table, Tally(), 0
    spool = _Spool(context, transaction, table)
    if target.fixed_partition is not None:
        spool.folders[target.fixed_partition] = spool.folder(target.fixed_partition)
    slices = (each for batch in queries.run(target.plan).batches for each in _slices(batch))
    with closing(
        context.in_parallel((partial(target.encode, each) for each in slices), tally)
    ) as done:
        for count, lines in done:
            rows += count
            spool.append(lines)
    spool.finish()
    if target.overwrite:
        deleting.empty(context, transaction, table, spool.folders)
    tally.report(f"Writing {table}", context.job.warn)
    return Written(rows, {name: folder for name, folder in spool.folders.items() if name})


def _slices(batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
    """Wide rows would outgrow the memory, and Arrow's 2 GiB for a column of text."""
    step = len(batch) * _BATCH_BYTES // (batch.get_total_buffer_size() + 1) or 1
    return (batch.slice(start, step) for start in range(0, len(batch), step))


class _Spool:
    """Gathers each partition's lines in a local file. No file stays open, as there may be many."""

    def __init__(self, context: Context, transaction: Transaction, table: Table) -> None:
        self._context, self._transaction, self._table = context, transaction, table
        self.folder = partial(table.folder, known=context.catalogue.partitions(table))
        self.folders: dict[str, str] = {}
        self._paths: dict[str, str] = {}
        self._waiting: dict[str, list[bytes]] = {}
        self._waiting_bytes = 0

    def append(self, lines: Mapping[str, bytes]) -> None:
        for name, data in lines.items():
            if name not in self._paths:
                self._start(name)
            self._waiting.setdefault(name, []).append(data)
            self._waiting_bytes += len(data)
        if self._waiting_bytes > _BUFFER_BYTES:
            self._flush()

    def _start(self, name: str) -> None:
        if len(self._paths) == MAX_PARTITIONS:
            raise SqlError(
                f"The statement would write more than {MAX_PARTITIONS:,} partitions of "
                f"{self._table}, such as {name}. The last columns selected name the partition."
            )
        folder = self.folders[name] = self.folder(name)
        local = system(folder) is LOCAL
        self._paths[name] = self._staged(folder) if local else self._context.scratch()
        # Every query will skip the first lines, so they must not be rows.
        self._waiting[name] = [b"\n" * header_lines(self._table)]

    def _staged(self, folder: str) -> str:
        return self._transaction.scratch(self._table.root_of(folder))

    def _flush(self) -> None:
        for name, chunks in self._waiting.items():
            with open(self._paths[name], "ab") as file:
                file.writelines(chunks)
        self._waiting, self._waiting_bytes = {}, 0

    def finish(self) -> None:
        self._flush()
        for name, path in self._paths.items():
            folder = self.folders[name]
            if system(folder) is LOCAL:
                LOCAL.sync(staged := path)
            else:
                self._context.copy(
                    Entry(path, os.path.getsize(path)), staged := self._staged(folder)
                )
            self._transaction.add(staged, folder, _FILE_NAME)
