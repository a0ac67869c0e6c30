"""The one stateful bolt of Storm SQL. Windows, aggregates and joins are programs for it.

Rows wait on shelves. A *step* gives those whose turn has come to a few DuckDB queries, whose
results are emitted or go back on a shelf. Sinks publish at checkpoints, so that is when steps run,
or sooner if much has arrived. No query here evaluates a user's expression, so no row can fail one.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from math import inf
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from pystorm.sql.database import Database
from pystorm.sql.storm.clocks import BEGINNING, MICROS, in_micros, lateness
from pystorm.sql.storm.shelves import DUE, END, PART_BYTES, Chunk, Layout, Shelf, parts
from pystorm.streams.folds import settle_layout
from pystorm.topology.arrow_values import to_columns
from pystorm.topology.components import StatefulBolt
from pystorm.topology.context import Context
from pystorm.topology.errors import Halt

INPUT = "$input"
"""A field of what is sent to an operator: the number of the shelf that the row goes on."""
NOW = "$now"
"""In a rule: the watermark of the step."""
BATCH_WAIT = 0.2
"""Results wait for a checkpoint anyway, and that cuts this short."""

_FORMAT = 1
_MEMORY_LIMIT = "512MB"
_REST = 3
"""A checkpoint has a step only if the last ended this many times its own duration ago."""
_QUICK_SECS = 0.1


class Rule(NamedTuple):
    sql: str
    """It reads shelves by their names."""
    into: str | None = None
    """The shelf for its rows. Without one they are emitted."""


@dataclass(frozen=True)
class Program:
    kind: str
    meaning: str
    """What its state stands for. State of another meaning is not taken over."""
    shelves: Sequence[Layout]
    """Those of the inputs come first."""
    rules: Sequence[Rule]
    fields: Sequence[str]
    timed: bool
    """Rows fall due by the watermark, and not only at the end of the input."""
    reach: int | None = 0
    """The end of the input makes results final up to this long after the last row's due time.
    With None, a later run may add to them."""
    swelling: int = 1
    """How many rows a query may make of one."""


class Operator(StatefulBolt):
    keeps_timestamps = keys_start_with_group = True
    batch_size, batch_wait = 65_536, BATCH_WAIT

    def __init__(self, program: Program) -> None:
        self._program, self.outputs = program, program.fields

    def initialize(self, conf: Mapping[str, Any], context: Context) -> None:
        program = self._program
        types = [", ".join(map(str, each.schema.types)) for each in program.shelves]
        settle_layout(self, f"{program.meaning} (format {_FORMAT}: {'; '.join(types)})")
        self._scratch = TemporaryDirectory(prefix="pystorm-sql-")
        self._database = Database(1, _MEMORY_LIMIT, self._scratch.name)
        self._shelves = {
            each.name: Shelf(each, self.state, self._database) for each in program.shelves
        }
        self._closed = self._stepped = BEGINNING
        """How far an earlier run's end of input has closed windows; the last step's watermark."""
        self._rested_at = -inf
        for key in sorted(self.state):
            if len(key) == 1:
                self._closed = max(self._closed, self.state[key])
            else:
                chunk = Chunk(*key)
                self._shelves[chunk.shelf].adopt(chunk)
        self._hold()

    def process_arrow(self, batch: Any) -> None:
        with self._halting():
            shelves = list(self._shelves.values())
            shelf = shelves[batch[INPUT][0].as_py()]
            shelf.add(self._on_time(pa.table(batch).select(shelf.layout.schema.names)))
            if shelf.loose_bytes > PART_BYTES:
                self._step_if_rested()
                self._save(beyond=PART_BYTES // 2)
            self._hold()

    def emit_gathered(self) -> None:
        if self._program.timed and self.input_ended:
            self.end_of_input()
            return
        with self._halting():
            self._step_if_rested()
            self._save(beyond=0)
            self._hold()

    def end_of_input(self) -> None:
        with self._halting():
            effects = [at for shelf in self._shelves.values() for at in shelf.last_effects()]
            buckets = self._step(END)
            if effects and self._program.reach is not None:
                self._closed = max(self._closed, max(effects) + self._program.reach)
                self.state.update({(bucket,): self._closed for bucket in buckets})
            self._save(beyond=0)
            self._hold()

    def cleanup(self) -> None:
        self._database.close()
        self._scratch.cleanup()

    def _now(self) -> int:
        return in_micros(self.watermark) if self._program.timed else BEGINNING

    def _on_time(self, rows: pa.Table) -> pa.Table:
        """Feeds have taken out late rows, but for those of an idle source or of a resumed run."""
        if self._closed >= END:
            raise Halt(
                "Its input had ended and its results are written, and now there are more rows. "
                "Start with --fresh to compute them anew."
            )
        reached = max(self._now(), self._closed)
        if not pc.any(late := pc.less_equal(rows[DUE], reached)).as_py():
            return rows
        for values in zip(*to_columns(rows.filter(late)), strict=True):
            self.dead_letter(values[:-2], lateness(reached))
        return rows.filter(pc.invert(late))

    def _step_if_rested(self) -> None:
        """A step's cost grows with the state, so costly ones are made rarer, and take more rows."""
        if (began := self.now()) >= self._rested_at:
            self._step(self._now())
            secs = self.now() - began
            self._rested_at = began + secs + _REST * max(secs - _QUICK_SECS, 0)

    def _step(self, watermark: int) -> set[int]:
        shelves = self._shelves
        ready = set().union(*(shelf.ready(watermark) for shelf in shelves.values()))
        sizes = {b: sum(shelf.size(b, watermark) for shelf in shelves.values()) for b in ready}
        for part in parts(sizes, PART_BYTES // self._program.swelling):
            self._apply(
                {name: shelf.give(part, watermark) for name, shelf in shelves.items()}, watermark
            )
            self._save(beyond=2 * PART_BYTES)
        for shelf in shelves.values() if watermark < END else ():
            shelf.expire(watermark)
        self._stepped = watermark
        return ready

    def _apply(self, tables: Mapping[str, pa.Table], watermark: int) -> None:
        for name, table in tables.items():
            self._database.register(name, table)
        for sql, into in self._program.rules:
            for rows in self._database.batches(sql.replace(NOW, f"({watermark})")):
                if into:
                    self._shelves[into].add(pa.table(rows))
                else:
                    self.emit_arrow(rows)
        for name in tables:
            self._database.connection.unregister(name)

    def _save(self, beyond: int) -> None:
        for shelf in self._shelves.values():
            if shelf.loose_bytes >= beyond:
                shelf.save()

    def _hold(self) -> None:
        due = min(shelf.first_due() for shelf in self._shelves.values())
        self.hold_watermark(inf if due >= END else max(due - 1, self._stepped) / MICROS)

    @contextmanager
    def _halting(self) -> Iterator[None]:
        """A second attempt would not find the loose rows that the first had taken."""
        try:
            yield
        except Halt:
            raise
        except Exception as error:
            raise Halt(f"The {self._program.kind} cannot go on: {error}") from error
