"""A bolt's input in batches, with no object per row, for the hooks that take many rows at once."""

from collections.abc import Callable, Iterator, Sequence
from enum import Enum
from functools import reduce
from itertools import chain, groupby
from operator import iconcat
from typing import Any, NamedTuple

from pystorm.engine.blocks import Lineage, Part, decode_body
from pystorm.engine.frames import Frame
from pystorm.engine.roots import UNTRACKED, union
from pystorm.engine.values import pack, unpack
from pystorm.topology.errors import EmitError
from pystorm.topology.stand_in import StandIn, refusal
from pystorm.topology.tuples import Root, Tuple, Values
from pystorm.worker.acking import Delivery
from pystorm.worker.originals import Originals, copy_of


class Shape(Enum):
    """Each is named by the hook that takes it."""

    ROWS = "process_rows"
    COLUMNS = "process_columns"
    ARROW = "process_arrow"


class Piece(NamedTuple):
    frame: Frame
    place: int
    """Of the part in the frame's body."""
    part: Part
    rows: range
    originals: Originals

    def column(self, values: list[Any]) -> list[Any]:
        whole = len(self.rows) == self.part.count
        return values if whole else values[self.rows.start : self.rows.stop]


class Batch:
    """Consecutive rows of one stream."""

    def __init__(self, component: str, stream: str, named: type[Values], pieces: list[Piece]):
        self.component = component
        self.stream = stream
        self.named = named
        self.pieces = pieces
        self.count = sum(len(piece.rows) for piece in pieces)

    @property
    def is_arrow(self) -> bool:
        return self.pieces[0].part.is_arrow

    def columns(self) -> list[list[Any]]:
        each = [list(map(piece.column, piece.part.columns)) for piece in self.pieces]
        if len(each) == 1:
            return _usable(each[0])
        return _usable([reduce(iconcat, parts, []) for parts in zip(*each, strict=True)])

    def rows(self) -> list[Values]:
        return _rows(self)

    def arrow(self, like: Any) -> Any:
        from pystorm.engine import arrow

        if not self.is_arrow:
            return arrow.from_columns(self.columns(), self.named._fields, like)
        return arrow.join(
            [piece.part.arrow.slice(piece.rows.start, len(piece.rows)) for piece in self.pieces]
        )

    def root(self) -> Root:
        if self.pieces[0].part.kind != Lineage.ROOT:
            return UNTRACKED
        each = list(map(_distinct_roots, self.pieces))
        if all(not piece.frame.mixed for piece in self.pieces):
            # Every row has one root, so there is no need to look at each.
            single: Any = frozenset(chain.from_iterable(each))
            return frozenset(single) if len(single) > 1 else union(single)
        return union(chain.from_iterable(each))

    def times(self) -> list[float]:
        """Each row's event time or, if it has none, when it was sent."""
        times: list[float] = []
        for piece in self.pieces:
            timed = piece.part.kind == Lineage.TIME
            times += (
                piece.column(piece.part.roots())
                if timed
                else [piece.frame.sent_at] * len(piece.rows)
            )
        return times

    def as_arrived(self, row: int) -> Values:
        [piece, *_] = self.split(row)[1].pieces
        return self.named(map(copy_of, piece.originals.parts[piece.place][piece.rows.start]))

    def split(self, count: int) -> tuple["Batch", "Batch"]:
        first, rest = [], []
        for piece in self.pieces:
            if head := piece.rows[: max(count, 0)]:
                first.append(piece._replace(rows=head))
            if tail := piece.rows[max(count, 0) :]:
                rest.append(piece._replace(rows=tail))
            count -= len(piece.rows)
        return self.with_pieces(first), self.with_pieces(rest)

    def with_pieces(self, pieces: list[Piece]) -> "Batch":
        return Batch(self.component, self.stream, self.named, pieces)

    def again(self) -> "TupleBatch":
        return TupleBatch(self.tuples())

    def tuples(self) -> list[Tuple]:
        """Decoded afresh, as a call that raised may have changed the values."""
        tuples: list[Tuple] = []
        for frame, index, _, rows, _ in self.pieces:
            delivery = Delivery(self.component, self.stream, frame.source, frame.sent_at)
            part = delivery.part = decode_body(frame.body)[index]
            delivery.rows = slice(rows.start, rows.stop)
            values = list(part.rows())[delivery.rows]
            tuples += [Tuple(self.named(row), n, delivery) for n, row in enumerate(values)]
        return tuples


class TupleBatch:
    """The same, of tuples: the slow way, for rows that have failed or that are tried again."""

    def __init__(self, tuples: list[Tuple]) -> None:
        self._tuples = tuples
        self.component, self.stream = tuples[0].component, tuples[0].stream
        self.named = type(tuples[0].values)
        self.count = len(tuples)

    @property
    def is_arrow(self) -> bool:
        parts = (origin.part for origin in self._origins())
        return all(part and part.is_arrow for part in parts)

    def columns(self) -> list[list[Any]]:
        """Copies, as the next attempt must not see what this one changes."""
        columns = [list(each) for each in zip(*(t.values for t in self._tuples), strict=True)]
        _usable(columns)
        try:
            return unpack(pack(columns))  # type: ignore[no-any-return]
        except EmitError:
            return columns

    def rows(self) -> list[Values]:
        return _rows(self)

    def as_arrived(self, row: int) -> Any:
        return self.named(map(copy_of, self._tuples[row].values))

    def again(self) -> "TupleBatch":
        return self

    def tuples(self) -> list[Tuple]:
        return self._tuples

    def arrow(self, like: Any) -> Any:
        from pystorm.engine import arrow

        if not self.is_arrow:
            return arrow.from_columns(self.columns(), self.named._fields, like)
        slices = []
        for origin, tuples in groupby(self._tuples, lambda tup: tup._origin):
            delivery: Any = origin
            rows = [delivery.rows.start + tup._index for tup in tuples]
            slices.append(arrow.select(delivery.part.arrow, rows))
        return arrow.join(slices)

    def root(self) -> Root:
        return union([tup._root for tup in self._tuples])

    def times(self) -> list[float]:
        return [tup.timestamp for tup in self._tuples]

    def _origins(self) -> set[Any]:
        return {tup._origin for tup in self._tuples}


AnyBatch = Batch | TupleBatch


class Whole(Delivery):
    """Stands for a batch as the input that emits are anchored to. Sinks never ask for its root."""

    __slots__ = ("_batch", "_time_of")

    def __init__(self, batch: AnyBatch, time_of: Callable[[AnyBatch], list[float]]) -> None:
        super().__init__("", "", -1, 0.0)
        self._batch = batch
        self._time_of = time_of

    def load_times(self) -> list[float]:
        self.times = [max(self._time_of(self._batch))]
        return self.times

    def load_roots(self) -> list[Root]:
        self.roots = [self._batch.root()]
        return self.roots


def sized(batches: Sequence[Batch], most: int) -> Iterator[Batch]:
    for batch in batches:
        while batch.count > most:
            first, batch = batch.split(most)
            yield first
        yield batch


def _usable(columns: list[list[Any]]) -> list[list[Any]]:
    if StandIn.exists and (error := refusal(chain.from_iterable(columns))):
        raise error
    return columns


def _rows(batch: AnyBatch) -> list[Values]:
    if not batch.named._fields:
        return [batch.named()] * batch.count
    return list(map(batch.named, zip(*batch.columns(), strict=True)))


def _distinct_roots(piece: Piece) -> Sequence[Root]:
    part = piece.part
    one = part.only_root()
    return piece.column(part.roots()) if one is None else [one]
