"""Rows in columns: the form in which they are routed, sent and kept for replay."""

from collections.abc import Iterable, Iterator, Sequence
from enum import IntEnum
from functools import cached_property
from itertools import chain, islice, repeat
from operator import attrgetter, itemgetter, sub
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw, Struct

from pystorm.engine.values import pack, unpack, unpack_much
from pystorm.topology.tuples import Root
from pystorm.topology.vouched import Vouched

_split = msgspec.msgpack.Decoder(list[Raw]).decode


class Packed(Sequence[Any]):
    """A column that was captured by encoding it whole. Mostly it is sent so, and never divided."""

    def __init__(self, data: bytes, count: int) -> None:
        self.whole = Raw(data)
        self._count = count

    @cached_property
    def values(self) -> list[Raw]:
        return _split(self.whole)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> Any:
        return self.values[index]

    def __iter__(self) -> Iterator[Raw]:
        return iter(self.values)


class Lent(Packed):
    """A column that was captured by keeping the JSON of its values. It is encoded only at need."""

    def __init__(self, column: Vouched) -> None:
        self.objects: list[Any] | None = column
        """Until they are taken."""
        self._texts, self._count, self.size = column.texts or (), len(column), column.size

    @cached_property
    def whole(self) -> Raw:  # type: ignore[override]
        return Raw(pack(list(self.take())))

    def take(self) -> list[Any]:
        """Values that are the caller's alone."""
        objects, self.objects = self.objects, None
        return objects or list(map(msgspec.json.decode, self._texts))


_encode = msgspec.msgpack.Encoder(enc_hook=attrgetter("whole")).encode


class Lineage(IntEnum):
    """What stands in the place of a row's root."""

    ROOT = 0
    TIME = 1
    """Checkpoints need no roots, and an event time passes from input to output as a root does."""
    NOTHING = 2


class Entry(NamedTuple):
    """One captured row. Values that could change later are already encoded, as `Raw`."""

    stream: str
    values: Sequence[Any]
    root: Any
    """In a spout, until the row joins a batch, its `tup_id`."""
    targets: Sequence[int] | None = None


class Block(Struct, gc=False):
    """Rows of one stream."""

    stream: str
    columns: Sequence[Sequence[Any]]
    roots: Sequence[Any]
    order: Sequence[int] | None = None
    """Each row's place among the rows of other streams, where one task receives several."""
    targets: Sequence[Sequence[int]] | None = None
    """Each row's tasks, if they were chosen when it was emitted."""
    target: int | None = None
    """The one task of all the rows, if it was chosen when they were emitted."""
    runs: tuple[Sequence[int], int, int] | None = None
    """If `roots` has one item for each run of rows: the cell at which each run starts, and those
    at which this block starts and ends. Such a block has a `target`, and is never divided."""
    arrow: Any = None
    """A record batch, in place of `columns`."""
    one_root: bool = False
    """`roots` has one item, for all the rows."""

    def __len__(self) -> int:
        if self.arrow is not None:
            return len(self.arrow)
        return len(self.columns[0] if self.columns else self.roots)

    def select(self, rows: Sequence[int] | slice) -> "Block":
        if not isinstance(rows, slice) and len(rows) == 1:
            rows = slice(rows[0], rows[0] + 1)
        pick: Any = itemgetter(rows) if isinstance(rows, slice) else itemgetter(*rows)
        return Block(
            self.stream,
            [pick(each.values if isinstance(each, Packed) else each) for each in self.columns],
            self.roots if self.one_root else pick(self.roots),
            self.order and pick(self.order),
            self.targets and pick(self.targets),
            arrow=None if self.arrow is None else _arrow().select(self.arrow, rows),
            one_root=self.one_root,
        )

    def head(self, rows: int) -> "Block":
        """To be read, and not sent."""
        arrow = None if self.arrow is None else self.arrow.slice(0, rows)
        roots = range(min(rows, len(self)))
        return Block(self.stream, [each[:rows] for each in self.columns], roots, arrow=arrow)

    def with_roots(self, roots: Sequence[Any]) -> "Block":
        return Block(self.stream, self.columns, roots, self.order, self.targets, arrow=self.arrow)

    def all_roots(self) -> Sequence[Any]:
        return [self.roots[0]] * len(self) if self.one_root else self.roots

    def column(self, index: int) -> Sequence[Any]:
        if self.arrow is None:
            return self.columns[index]
        return _arrow().to_columns(self.arrow.select([index]))[0]  # type: ignore[no-any-return]

    def entry(self, row: int, root: Any) -> Entry:
        [values] = (
            self.select([row]).rows()
            if self.arrow is not None
            else [[c[row] for c in self.columns]]
        )
        return Entry(self.stream, values, root, self.targets[row] if self.targets else None)

    def rows(self) -> Iterator[tuple[Any, ...]]:
        """Of captured values."""
        if self.arrow is None:
            return _rows(self.columns, len(self))
        columns = [list(map(Raw, map(pack, each))) for each in _arrow().to_columns(self.arrow)]
        return _rows(columns, len(self))

    def values(self) -> Iterator[tuple[Any, ...]]:
        """The rows as the user emitted them."""
        if self.arrow is None:
            return _rows(list(map(decoded, self.columns)), len(self))
        return _rows(_arrow().to_columns(self.arrow), len(self))


def decoded(column: Sequence[Any]) -> Sequence[Any]:
    """The values of a captured column."""
    if isinstance(column, Lent):
        return column.take()
    if type(column) is Vouched:
        return column
    if isinstance(column, Packed) or Raw in set(map(type, column)):
        return unpack_much(encode_values(column))  # type: ignore[no-any-return]
    return column


def _arrow() -> Any:
    from pystorm.engine import arrow

    return arrow


def blocks_of(entries: Sequence[Entry]) -> list[Block]:
    groups: dict[tuple[str, bool], list[int]] = {}
    for index, entry in enumerate(entries):
        groups.setdefault((entry.stream, entry.targets is None), []).append(index)
    blocks = []
    for (stream, unaddressed), order in groups.items():
        _, rows, roots, targets = zip(*map(entries.__getitem__, order), strict=True)
        columns = list(zip(*rows, strict=True))
        place = order if len(groups) > 1 else None
        blocks.append(Block(stream, columns, roots, place, None if unaddressed else targets))
    return blocks


def encode_values(values: Iterable[Any]) -> bytes:
    """Encode nested sequences of captured values."""
    try:
        return _encode(values)
    except (OverflowError, UnicodeEncodeError):
        # Huge integers and lone surrogates are too rare to look for in every emit.
        return _encode(_spelled_out(values))


def _spelled_out(item: Any) -> Any:
    if isinstance(item, list | tuple | Packed):
        return [_spelled_out(inner) for inner in item]
    return item if isinstance(item, Raw | memoryview) else Raw(pack(item))


def encode_body(
    blocks: Sequence[Block], shared: Sequence[frozenset[int]] = (), kind: Lineage = Lineage.ROOT
) -> bytes:
    """Each of the `shared` roots is written once, and rows refer to it by a negative number."""
    numbers = {root: ~index for index, root in enumerate(shared)}
    parts = []
    for block in blocks:
        roots = list(map(numbers.get, block.roots, block.roots)) if shared else block.roots
        lineage = (
            b""
            if kind is Lineage.NOTHING
            else _encode((roots, block.runs, list(map(tuple, shared))))
        )
        columns = block.columns if block.arrow is None else _arrow().encode(block.arrow)
        parts.append((block.stream, len(block), columns, block.order, lineage, kind))
    return encode_values(parts)


class Part:
    """A block as it arrives. Its roots are decoded only if needed: most last bolts never ask."""

    __slots__ = ("_arrow", "_columns", "_lineage", "_roots", "count", "kind", "order", "stream")

    def __init__(
        self,
        stream: str,
        count: int,
        columns: Any,
        order: Sequence[int] | None,
        lineage: bytes | tuple[list[Any], None],
        kind: int,
    ) -> None:
        """`columns` are lists, or an Arrow batch, which may be encoded."""
        self.stream = stream
        self.count = count
        self.order = order
        self.kind = kind
        self._arrow: Any = None if type(columns) is list else columns
        self._columns: Any = columns if self._arrow is None else None
        self._lineage: Any = lineage
        self._roots: list[Any] | None = None

    @property
    def is_arrow(self) -> bool:
        return self._arrow is not None

    @property
    def arrow(self) -> Any:
        if type(self._arrow) is bytes:
            self._arrow = _arrow().decode(self._arrow)
        return self._arrow

    @property
    def columns(self) -> list[list[Any]]:
        if self._columns is None:
            self._columns = _arrow().to_columns(self.arrow)
        return self._columns  # type: ignore[no-any-return]

    def rows(self) -> Iterator[tuple[Any, ...]]:
        return _rows(self.columns, self.count)

    def only_root(self) -> Any:
        """The root of all its rows, if it is known that they have the same; or else None."""
        roots, _ = self._decoded_lineage()
        return roots[0] if len(roots) == 1 else None

    def roots(self) -> list[Any]:
        """Or times: see `kind`."""
        if self._roots is None:
            roots, runs = self._decoded_lineage()
            if len(roots) == 1:
                self._roots = roots * self.count
            else:
                self._roots = _per_row(roots, runs, len(self.columns)) if runs else roots
        return self._roots

    def _decoded_lineage(self) -> tuple[list[Any], Any]:
        if type(self._lineage) is bytes:
            roots, runs, shared = unpack(self._lineage)
            if shared:
                groups = {~index: frozenset(root) for index, root in enumerate(shared)}
                roots = list(map(groups.get, roots, roots))
            self._lineage = roots, runs
        return self._lineage  # type: ignore[no-any-return]


def decode_body(body: Any) -> list[Part]:
    """It is encoded, or else a `Loan`."""
    return [Part(*part) for part in unpack_much(body)] if type(body) is Raw else body.parts()


def _rows(columns: Sequence[Sequence[Any]], count: int) -> Iterator[tuple[Any, ...]]:
    return zip(*columns, strict=False) if columns else repeat((), count)


def _per_row(roots: list[Root], runs: tuple[list[int], int, int], width: int) -> list[Root]:
    starts, first, end = runs
    lengths = map(sub, [*starts[1:], max(end, starts[-1])], starts)
    return list(islice(chain.from_iterable(map(repeat, roots, lengths)), first, end, width))
