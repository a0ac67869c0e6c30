"""Runs a statement's queries in DuckDB, over scans of the tables' files and of scripts' output."""

from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import pyarrow as pa

from pystorm.sql import plan as p
from pystorm.sql.analysis import scans
from pystorm.sql.binder import bind
from pystorm.sql.cursor import Query
from pystorm.sql.expr import Expr
from pystorm.sql.hive import partitions
from pystorm.sql.hive.context import Context
from pystorm.sql.hive.delimited import LAST_TAKES_REST, Delimited
from pystorm.sql.hive.files import Entry, system
from pystorm.sql.hive.row_formats import header_lines, open_serde
from pystorm.sql.hive.scan import FileScan
from pystorm.sql.hive.scripts import run_script
from pystorm.sql.hive.tables import Table
from pystorm.sql.lowering import to_sql
from pystorm.sql.running import open_database, stream
from pystorm.sql.session import Progress, Result


class Queries:
    """All that one statement reads. Its queries see the same files, and share scripts' output."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._listed: dict[str, list[Entry]] = {}
        self._outputs: dict[tuple[str, str], Entry] = {}
        self._said: set[str] = set()

    def bind(self, query: Query) -> p.Plan:
        def describe(parts: tuple[str, ...]) -> p.Table:
            table = self._context.table(parts)
            return p.Table(str(table), table.fields, f"<{table.name}>", source=table)

        return bind(query, describe)

    def run(self, plan: p.Plan) -> Result:
        """The tables must be locked. Warnings follow the last batch."""
        job = self._context.job
        # DuckDB's threads may be inside a scan until the database is closed.
        opened = job.enter_context(ExitStack())
        database = open_database(self._context.settings, job)
        filters: dict[p.Plan, list[Expr]] = {}
        for step, conditions in scans(plan):
            # A step that is read in two places is filtered differently in each.
            filters[step] = [] if step in filters else conditions
        sources: list[FileScan] = []

        def source(step: p.Plan) -> str | None:
            if isinstance(step, p.Scan):
                scan = self._scan(step, filters[step])
            elif isinstance(step, p.Transform):
                scan = self._transform(step)
            else:
                return None
            sources.append(opened.enter_context(scan))
            database.register(name := f"source{len(sources)}", scan)
            return name

        def batches() -> Iterator[pa.RecordBatch]:
            job.progress = lambda: _progress(sources)
            try:
                yield from result.batches
            except Exception as error:
                raise next((each.failure for each in sources if each.failure), error) from None
            database.close()
            for each in sources:
                each.report(self._warn)

        result = stream(database, plan, job, source)
        return Result(result.schema, batches())

    def _warn(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self._context.job.warn(text)

    def _files(self, folder: str) -> list[Entry]:
        if folder not in self._listed:
            self._context.job.check()
            self._listed[folder] = list(system(folder).data_files(folder))
        return self._listed[folder]

    def _scan(self, step: p.Scan, filters: list[Expr]) -> FileScan:
        context, table = self._context, step.table.source
        chosen = (
            self._partitions(step, filters) if table.partition_columns else {"": table.location}
        )
        files = [
            file._replace(partition=at)
            for at, folder in enumerate(chosen.values())
            for file in self._files(folder)
        ]
        if (
            not files
            and not table.partition_columns
            and not system(table.location).exists(table.location)
        ):
            self._warn(f"{table} has no rows, because its folder {table.location} does not exist.")
        constants = partitions.typed_values(table, list(chosen), context.values())
        return FileScan(
            context,
            f"Reading {table}",
            open_serde(table),
            step.columns,
            files,
            constants,
            header_lines(table),
        )

    def _partitions(self, step: p.Scan, filters: list[Expr]) -> dict[str, str]:
        table: Table = step.table.source
        values = self._context.values()
        known = self._context.catalogue.partitions(table)
        strays = partitions.unregistered(table, known, values)
        names = [*known, *(name for name, _ in strays if name)]
        used = [c for c in step.columns if any(c.name == f.name for f in table.partition_columns)]
        kept = set(partitions.prune(table, names, used, filters, values))
        passed = [place for name, place in strays if name in kept or not name]
        if passed := [place for place in passed if next(system(place).data_files(place), None)]:
            self._warn(
                f"Reading {table}: unregistered partition folders were passed over: "
                f"{len(passed):,}, such as {passed[0]}. MSCK REPAIR TABLE {table} adds them."
            )
        return {name: folder for name, folder in known.items() if name in kept}

    def _transform(self, step: p.Transform) -> FileScan:
        context = self._context
        key = step.command, _fingerprint(step.input)
        if key not in self._outputs:
            batches, folder = self.run(step.input).batches, Path(context.scratch())
            self._outputs[key] = run_script(
                context, step.command, step.input.columns, batches, folder
            )
        fields = [p.Field(column.name, column.type) for column in step.columns]
        serde = Delimited(fields, {"field.delim": "\t", LAST_TAKES_REST: str(step.keyed)})
        doing = f"Reading the output of {step.command!r}"
        return FileScan(context, doing, serde, step.columns, [self._outputs[key]], {})


def _fingerprint(plan: p.Plan) -> str:
    return to_sql(
        plan,
        lambda s: f"{s.command!r}({_fingerprint(s.input)})" if isinstance(s, p.Transform) else None,
    )


def _progress(sources: list[FileScan]) -> Progress:
    unfinished = [each for each in sources if each.read_bytes < each.total_bytes]
    if not unfinished:
        return Progress("Running")
    current = max(unfinished, key=lambda each: each.read_bytes)
    total = sum(each.total_bytes for each in sources)
    return Progress(current.doing, sum(each.read_bytes for each in sources) / total)
