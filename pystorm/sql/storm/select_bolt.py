"""The bolts that keep no state."""

from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa

from pystorm.sql.storm.clocks import BEGINNING, WATERMARK
from pystorm.sql.storm.select import BadRow, Environment, Evaluator, Select
from pystorm.topology.arrow_values import to_columns
from pystorm.topology.components import ArrowBolt
from pystorm.topology.context import Context
from pystorm.topology.retry import Reject


class SelectBolt(ArrowBolt):
    """A run of filters and projections."""

    # Under load, sources send large batches anyway.
    batch_wait: float = 0
    # Rows carry their time and watermark in columns, so there is no need to cut batches by these.
    keeps_timestamps = watermarks_wait = True

    def __init__(self, selects: Sequence[Select], environment: Environment, schema: Any) -> None:
        self._selects, self._environment, self.schema = selects, environment, schema
        self.outputs = list(selects[-1].columns)

    def initialize(self, conf: Mapping[str, Any], context: Context) -> None:
        self._evaluator = Evaluator(self._environment)

    def process_arrow(self, batch: Any) -> None:
        table, bad = self._evaluator.run(self._selects, batch)
        self.keep(bad)
        self.emit_arrow(table)

    def keep(self, bad: Sequence[BadRow]) -> None:
        """As dead letters. A table's rows can be replayed, once the script is mended."""
        width = len(self._declared())
        for values, reason in bad:
            if width:
                self.keep_aside(values[:width], reason)
            else:
                self.dead_letter(values, reason)

    def process_set_aside(self, values: Sequence[Any]) -> None:
        try:
            row = dict(zip(self._declared(), values, strict=True)) | {WATERMARK: BEGINNING}
            batch = pa.RecordBatch.from_pylist([row], self.schema)
            # Arrow would cut a fraction off without a word.
            fits = str(to_columns(batch)[: len(values)]) == str([[value] for value in values])
        except (ValueError, TypeError, OverflowError):
            fits = False
        if not fits:
            raise Reject("Its table has other columns now.")
        self.process_arrow(batch)

    def _declared(self) -> list[str]:
        return [name for name in self.schema.names if name != WATERMARK] if self.schema else []

    def cleanup(self) -> None:
        self._evaluator.close()


class Relay(ArrowBolt):
    """Stands in for a sink in a test."""

    keeps_timestamps = True

    def __init__(self, outputs: list[str]) -> None:
        self.outputs = outputs

    def process_arrow(self, batch: Any) -> None:
        self.emit_arrow(batch.select(self.outputs))
