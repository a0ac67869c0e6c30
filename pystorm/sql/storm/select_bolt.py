"""The bolts that keep no state."""

from collections.abc import Mapping, Sequence
from typing import Any

from pystorm.sql.storm.select import Environment, Evaluator, Select
from pystorm.topology.components import ArrowBolt
from pystorm.topology.context import Context


class SelectBolt(ArrowBolt):
    """A run of filters and projections."""

    # Rows carry their time in a column, so there is no need to cut batches by the engine's.
    keeps_timestamps = True

    def __init__(self, selects: Sequence[Select], environment: Environment, schema: Any) -> None:
        self._selects, self._environment, self.schema = selects, environment, schema
        self.outputs = list(selects[-1].columns)

    def initialize(self, conf: Mapping[str, Any], context: Context) -> None:
        self._evaluator = Evaluator(self._environment)

    def process_arrow(self, batch: Any) -> None:
        table, bad = self._evaluator.run(self._selects, batch)
        for values, reason in bad:
            self.dead_letter(values, reason)
        self.emit_arrow(table)

    def cleanup(self) -> None:
        self._evaluator.close()


class Relay(ArrowBolt):
    """Stands in for a sink in a test."""

    keeps_timestamps = True

    def __init__(self, outputs: list[str]) -> None:
        self.outputs = outputs

    def process_arrow(self, batch: Any) -> None:
        self.emit_arrow(batch.select(self.outputs))
