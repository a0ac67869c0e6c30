"""The bolts that prepare rows for an operator, and that join them to a finite table."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pystorm.sql.errors import EvaluationError
from pystorm.sql.expr import quote_name
from pystorm.sql.storm.buckets import BUCKET, with_buckets
from pystorm.sql.storm.clocks import BEGINNING, WATERMARK, in_micros, lateness
from pystorm.sql.storm.operator import BATCH_WAIT, INPUT
from pystorm.sql.storm.select import BadRow, Environment, Expr, Select
from pystorm.sql.storm.select_bolt import SelectBolt
from pystorm.sql.storm.shelves import DUE
from pystorm.topology.arrow_values import to_columns
from pystorm.topology.components import Spout, StatefulBolt
from pystorm.topology.context import Context

ROWS = "rows"
"""What the queries of these bolts call the batch."""
_PLACE = "$place"


def _shown(batch: Any) -> Any:
    return batch.select([name for name in batch.schema.names if name != WATERMARK])


class Feed(SelectBolt):
    """After its steps it takes out late rows, combines the others, and gives each its bucket."""

    batch_wait = BATCH_WAIT

    def __init__(
        self,
        selects: Sequence[Select],
        environment: Environment,
        schema: Any,
        *,
        fields: Sequence[str],
        keys: Sequence[str],
        shelf: int,
        timed: bool,
        combine: str | None,
    ) -> None:
        super().__init__(selects, environment, schema)
        self.outputs = [*fields, BUCKET, INPUT]
        self._keys, self._shelf, self._timed, self._combine = keys, shelf, timed, combine

    def process_arrow(self, batch: Any) -> None:
        table, bad = self._evaluator.run(self._selects, batch)
        if pc.any(unfit := self._unfit(table)).as_py():
            bad += self._letters(batch)
            table = table.filter(pc.invert(unfit))
        if self._combine and len(table):
            table = self._evaluator.database.again(self._combine, ROWS, table)
        for values, reason in bad:
            self.dead_letter(values, reason)
        if len(table):
            table = with_buckets(table.select(self.outputs[:-2]), self._keys)
            self.emit_arrow(table.append_column(INPUT, pa.repeat(np.int8(self._shelf), len(table))))

    def _reached(self, table: pa.Table) -> Any:
        reached = pa.scalar(in_micros(self.watermark) if self._timed else BEGINNING)
        if self._timed and WATERMARK in table.column_names:
            return pc.max_element_wise(table[WATERMARK], reached)
        return pa.repeat(reached, len(table))

    def _unfit(self, table: pa.Table) -> Any:
        return pc.less_equal(table[DUE], self._reached(table)).fill_null(True)

    def _letters(self, batch: Any) -> list[tuple[Sequence[Any], str]]:
        """The steps are run again with the rows numbered, so that a letter has its whole row."""
        place = {_PLACE: Expr(quote_name(_PLACE), "")}
        selects = [each._replace(columns={**each.columns, **place}) for each in self._selects]
        numbered = batch.append_column(_PLACE, pa.array(np.arange(len(batch))))
        table, _ = self._evaluator.run(selects, numbered)
        table = table.filter(self._unfit(table))
        rows = to_columns(_shown(batch).take(table[_PLACE].combine_chunks()))
        reasons = [
            lateness(reached) if timed else "Its time is NULL, so it is in no window or interval."
            for reached, timed in zip(
                self._reached(table).to_pylist(), table[DUE].is_valid().to_pylist(), strict=True
            )
        ]
        return list(zip(zip(*rows, strict=True), reasons, strict=True))


class Query(SelectBolt):
    """After its steps it runs a query that may make several rows of one."""

    def __init__(
        self,
        selects: Sequence[Select],
        environment: Environment,
        schema: Any,
        *,
        sql: str,
        fields: Sequence[str],
        fails: bool = False,
    ) -> None:
        """`fails` says that a row can fail `sql`, so that nothing is emitted before its end."""
        super().__init__(selects, environment, schema)
        self._sql, self.outputs, self._fails = sql, fields, fails

    def process_arrow(self, batch: Any) -> None:
        results, bad = self._apart(batch) if self._fails else self._results(batch)
        for rows in results:
            self.emit_arrow(rows)
        for values, reason in bad:
            self.dead_letter(values, reason)

    def _results(self, batch: Any) -> tuple[Iterable[Any], list[BadRow]]:
        table, bad = self._evaluator.run(self._selects, batch)
        self._evaluator.database.register(ROWS, table)
        return self._evaluator.database.batches(self._sql), bad

    def _apart(self, batch: Any) -> tuple[list[Any], list[BadRow]]:
        """Halves the batch until each row that fails the query is alone."""
        try:
            results, bad = self._results(batch)
            with self._evaluator.raising_outages():
                return list(results), bad
        except EvaluationError as error:
            if len(batch) == 1:
                [values] = zip(*to_columns(_shown(batch)), strict=True)
                return [], [(values, f"Its join or sub-query fails: {error}")]
        half = len(batch) // 2
        (first, bad), (second, more) = self._apart(batch[:half]), self._apart(batch[half:])
        return first + second, bad + more


class Lookup(Query, StatefulBolt):
    """The same, with whole tables to read. They arrive before the first row of the stream."""

    resumes = False
    # Each call builds the join's hash table anew.
    batch_wait = 0.02

    def __init__(self, *arguments: Any, tables: Mapping[str, pa.Schema], **named: Any) -> None:
        super().__init__(*arguments, **named)
        self._tables = tables
        # The tables' batches are of other shapes.
        self._stream_schema, self.schema = self.schema, None

    def initialize(self, conf: Mapping[str, Any], context: Context) -> None:
        super().initialize(conf, context)
        self._loaded = False

    def process_arrow(self, batch: Any) -> None:
        if (name := batch.schema.names[0]) in self._tables:
            data = batch.cast(self._tables[name]).serialize().to_pybytes()
            self.broadcast_state[name, len(self.broadcast_state)] = data
            self._loaded = False
            return
        if not self._loaded:
            self._load()
        super().process_arrow(batch.cast(self._stream_schema) if self._stream_schema else batch)

    def _load(self) -> None:
        for name, schema in self._tables.items():
            keys = [key for key in self.broadcast_state if key[0] == name]
            batches = [pa.ipc.read_record_batch(self.broadcast_state[key], schema) for key in keys]
            table = pa.Table.from_batches(batches, schema).combine_chunks()
            self._evaluator.database.register(name, table)
        self._loaded = True


class Once(Spout):
    """One row, for a result that needs no input."""

    outputs = ["once"]

    def initialize(self, conf: Mapping[str, Any], context: Context) -> None:
        self._done = False

    def next_tuple(self) -> None:
        if not self._done:
            self.emit_arrow({"once": [True]})
        self._done = True
        self.finish()

    def snapshot(self) -> Mapping[Any, Any]:
        return {"done": self._done}

    def restore(self, positions: Mapping[Any, Any]) -> None:
        self._done = positions["done"]
