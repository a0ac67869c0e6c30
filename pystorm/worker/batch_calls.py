"""Gathers frames into batches, calls a bolt with them, and finds the rows at fault if it raises."""

from collections.abc import Iterator
from itertools import groupby
from math import inf
from operator import itemgetter
from typing import TYPE_CHECKING, Any

from pystorm.engine.blocks import Part, decode_body
from pystorm.engine.frames import Frame
from pystorm.engine.roots import INDEX_BITS, UNTRACKED, is_retry
from pystorm.engine.values import pack, unpack
from pystorm.topology.components import SET_ASIDE_STREAM
from pystorm.topology.event_time import seconds
from pystorm.topology.hooks import defines
from pystorm.topology.tuples import Tuple
from pystorm.worker.batches import AnyBatch, Batch, Piece, Shape, TupleBatch, Whole, sized
from pystorm.worker.originals import Originals

if TYPE_CHECKING:
    from pystorm.worker.bolt_caller import BoltCaller

_MOST_BYTES = 32 << 20
_ACKED_BYTES = 1 << 20
"""Without checkpoints, a sink waits for its disk or its server in each call."""
_CACHED_BYTES = 128 << 10
"""As objects, more than this has left the processor's cache by the time of the call."""


class BatchCalls:
    def __init__(self, task: "BoltCaller", bolt: Any) -> None:
        self._task = task
        self._shapes = [shape for shape in Shape if defines(bolt, shape.value)]
        self.size = bolt.batch_size or 1 << 62
        self._wait_secs = seconds(bolt.batch_wait, "batch_wait", zero=True)
        usual = _CACHED_BYTES if task.host.plan.checkpointed else _ACKED_BYTES
        self._most_bytes = _MOST_BYTES if bolt.batch_size else usual
        self._schema = getattr(bolt, "schema", None) if Shape.ARROW in self._shapes else None
        self._last_schemas: dict[tuple[str, str], Any] = {}
        self._pieces: list[tuple[tuple[Any, ...], Piece]] = []
        self._rows = self._bytes = 0
        self.frames: list[Frame] = []
        self.due_at = inf
        self.current: AnyBatch | None = None

    def add(self, frame: Frame, now: float) -> bool:
        """Returns whether there is enough for a call."""
        task = self._task
        source = task.host.plan.owners[frame.source].id
        retried = any(is_retry(id << INDEX_BITS) for id in frame.batches)
        parts = decode_body(frame.body)
        before = self._rows
        for piece in _pieces(frame, parts):
            part = piece.part
            if frame.mixed and not task.touched_untracked:
                task.touched_untracked = UNTRACKED in part.roots()
            kind = part.arrow.schema if part.is_arrow else None
            self._pieces.append(((source, part.stream, retried, kind), piece))
            self._rows += len(piece.rows)
        self._bytes += len(frame.body)
        self.frames.append(frame)
        self.due_at = min(self.due_at, now + self._wait_secs)
        # A call costs an Arrow bolt much, so it is spared a second for the end of the next frame.
        ahead = self._rows - before - 1 if parts[0].is_arrow else 0
        return self._rows + ahead >= self.size or self._bytes >= self._most_bytes

    def take(self) -> Iterator[tuple[Batch, bool]]:
        """Each batch, and whether its spout is narrowing down which of its tuples is at fault."""
        pieces, self._pieces, self.frames = self._pieces, [], []
        self._rows, self._bytes, self.due_at = 0, 0, inf
        for (source, stream, retried, _), same in groupby(pieces, itemgetter(0)):
            named = self._task.inputs.named[source, stream]
            whole = Batch(source, stream, named, [piece for _, piece in same])
            for batch in sized([whole], self.size):
                yield batch, retried

    def attempt(self, batch: AnyBatch) -> Exception | None:
        """If the call raises, what it emitted is taken back."""
        task, unused = self._task, [batch]

        def call() -> None:
            fresh = unused.pop() if unused else batch.again()
            self.current = fresh
            task.cursor.tup = Tuple((), 0, Whole(fresh, task.times_of))
            self._call(fresh)

        with task.lock:
            task.seal()
            seals, task.holding_back = task.seals, True
        try:
            task.guard(call, alone=batch.count == 1)
        except Exception as error:
            with task.lock:
                if seals == task.seals:
                    task.capture.take_back()
            return error
        finally:
            self.current, task.holding_back = None, False
        return None

    def process(self, tuples: list[Tuple], error: Exception | None = None) -> bool:
        """A call that raises is repeated on each half, until the rows at fault stand alone.

        `error` is from a call that has been made with these already. Returns whether any raised.
        """
        task = self._task
        if len(tuples) > 1 and tuples[0].stream == SET_ASIDE_STREAM:
            return sum(self.process([tup]) for tup in tuples) > 0
        if error is None and (error := self.attempt(TupleBatch(tuples))) is None:
            return False
        half = len(tuples) // 2
        if not half or task.is_outage(error):
            for tup in tuples:
                task.raised(tup, error)
        elif not any([self.process(tuples[:half]), self.process(tuples[half:])]):
            # No row is at fault, but the rows were processed twice and this is the only sign.
            task.report(error)
        return True

    def _call(self, batch: AnyBatch) -> None:
        task, shapes = self._task, self._shapes
        if isinstance(batch, TupleBatch) and batch.stream == SET_ASIDE_STREAM:
            values = unpack(pack(list(batch.tuples()[0].values)))
            task.call(task.component.process_set_aside)(values)
            return
        shape = Shape.ARROW if Shape.ARROW in shapes and batch.is_arrow else shapes[0]
        if shape is Shape.ARROW:
            argument = self._as_arrow(batch)
        else:
            argument = batch.rows() if shape is Shape.ROWS else batch.named(batch.columns())
        task.hooks[shape.value](argument)

    def _as_arrow(self, batch: AnyBatch) -> Any:
        """Rows that are tried again get the types that their stream last had."""
        from pystorm.engine.arrow import conform

        stream = batch.component, batch.stream
        made = batch.arrow(self._last_schemas.get(stream))
        if batch.is_arrow:
            self._last_schemas[stream] = made.schema
        return made if self._schema is None else conform(made, self._schema)


def _pieces(frame: Frame, parts: list[Part]) -> Iterator[Piece]:
    """In the order of their emits."""
    places = []
    originals = Originals.of_frame(frame.body)
    for index, part in enumerate(parts):
        if part.order is None:
            yield Piece(frame, index, part, range(part.count), originals)
        else:
            places += [(place, index, row) for row, place in enumerate(part.order)]
    for index, run in groupby(sorted(places), itemgetter(1)):
        rows = [row for _, _, row in run]
        yield Piece(frame, index, parts[index], range(rows[0], rows[-1] + 1), originals)
