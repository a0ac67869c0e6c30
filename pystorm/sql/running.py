"""Runs a bound query on every core, within a memory cap, for a `Job`."""

import fcntl
import os
import shutil
import tempfile
import time
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from os import PathLike
from pathlib import Path
from typing import Any

import pyarrow as pa

from pystorm.sql.database import Database
from pystorm.sql.errors import EvaluationError
from pystorm.sql.lowering import Replace, to_sql
from pystorm.sql.plan import Plan
from pystorm.sql.resources import MEMORY, SPILL, cores, memory_limit, spill_folder
from pystorm.sql.session import Job, Progress, Result
from pystorm.sql.types import ANY, SqlType

_NEW_SECS = 60


def open_database(
    config: Mapping[str, Any], job: Job, readable: Iterable[str | PathLike[str]] = ()
) -> Database:
    """It lasts as long as the job."""
    folder = job.enter_context(private_folder(config))
    return job.enter_context(closing(Database(cores(), memory_limit(config), folder, readable)))


def stream(database: Database, plan: Plan, job: Job, replace: Replace | None = None) -> Result:
    """Each field's metadata has its SQL `type`."""
    schema = pa.schema(
        pa.field(each.name, _arrow(each.type), metadata={"type": each.type.kind})
        for each in plan.columns
    )

    def batches() -> Generator[pa.RecordBatch]:
        try:
            with job.stopped_by(database.interrupt), closing(database.batches(sql)) as found:
                for batch in found:
                    job.check()
                    arrays = map(_as, batch.columns, schema.types)
                    yield pa.RecordBatch.from_arrays(list(arrays), schema=schema)
        except EvaluationError as error:
            if "Out of Memory Error" not in str(error.__cause__):
                raise
            raise EvaluationError(
                f"The query has run out of memory or disk: {error.message.splitlines()[0]}. "
                f"Raise {MEMORY}, or set {SPILL}."
            ) from None

    sql = to_sql(plan, replace)
    if job.progress() is None:
        job.progress = lambda: Progress("Computing")
    return Result(schema, job.enter_context(closing(batches())))


def _arrow(of: SqlType) -> pa.DataType:
    """JSON text is marked as such, so that it is not written as a string."""
    if of.kind == "ARRAY":
        return pa.list_(_arrow(of.parts[0]))
    if of.kind == "STRUCT":
        return pa.struct((name, _arrow(part)) for name, part in of.fields)
    return pa.json_() if of == ANY else of.arrow


def _as(array: pa.Array, kind: pa.DataType) -> pa.Array:
    if array.type == kind:
        return array
    if array.null_count == len(array):
        return pa.nulls(len(array), kind)
    if pa.types.is_struct(kind):
        # A cast would go by the members' names, of which DuckDB changes the odd ones.
        parts = [_as(part, each.type) for part, each in zip(array.flatten(), kind, strict=True)]
        return pa.StructArray.from_arrays(parts, fields=list(kind), mask=array.is_null())
    if pa.types.is_list(kind):
        items = _as(array.values, kind.value_type)
        return pa.ListArray.from_arrays(array.offsets, items, kind, mask=array.is_null())
    return array.cast(kind)


@contextmanager
def private_folder(config: Mapping[str, Any]) -> Iterator[str]:
    """It is locked while in use. One that is not has been left by a query that was killed."""
    parent = spill_folder(config)
    for old in parent.glob("query-*"):
        with suppress(OSError):
            if time.time() - old.stat().st_mtime > _NEW_SECS:
                with _locked(old):
                    shutil.rmtree(old)
    with tempfile.TemporaryDirectory(prefix="query-", dir=parent) as folder, _locked(folder):
        yield folder


@contextmanager
def _locked(folder: str | Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)
