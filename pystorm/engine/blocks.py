"""Rows in columns: the form in which they are routed, sent and kept for replay."""

from collections.abc import Iterable, Iterator, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw, Struct

from pystorm.engine.values import pack, unpack

_SAMPLE_ROWS = 8
_encode = msgspec.msgpack.Encoder().encode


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
    light: bool = False
    """Every value is small and immutable, so tasks of one worker can share it."""

    def __len__(self) -> int:
        return len(self.roots)

    def select(self, rows: Sequence[int] | slice) -> "Block":
        if not isinstance(rows, slice) and len(rows) == 1:
            rows = slice(rows[0], rows[0] + 1)
        pick: Any = itemgetter(rows) if isinstance(rows, slice) else itemgetter(*rows)
        return Block(
            self.stream,
            [pick(column) for column in self.columns],
            pick(self.roots),
            self.order and pick(self.order),
            self.targets and pick(self.targets),
            self.light,
        )

    def entry(self, row: int, root: Any) -> Entry:
        values = [column[row] for column in self.columns]
        return Entry(self.stream, values, root, self.targets[row] if self.targets else None)

    def rows(self) -> Iterator[tuple[Any, ...]]:
        return zip(*self.columns, strict=False) if self.columns else iter([()] * len(self))

    def thawed(self) -> "Block":
        """With its values as the user emitted them."""
        if self.light:
            return self
        return Block(self.stream, unpack(encode_values(self.columns)), self.roots, self.order)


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
    if isinstance(item, list | tuple):
        return [_spelled_out(inner) for inner in item]
    return item if isinstance(item, Raw) else Raw(pack(item))


def encode_body(blocks: Sequence[Block], shared: Sequence[frozenset[int]] = ()) -> bytes:
    """Each of the `shared` roots is written once, and rows refer to it by a negative number."""
    numbers = {root: ~index for index, root in enumerate(shared)}
    parts = [
        (
            b.stream,
            b.columns,
            list(map(numbers.get, b.roots, b.roots)) if shared else b.roots,
            b.order,
        )
        for b in blocks
    ]
    return encode_values([parts, [list(root) for root in shared]])


def decode_body(body: Any) -> Sequence[Block]:
    if not isinstance(body, Raw):
        return body  # type: ignore[no-any-return]
    parts, shared = unpack(body)
    blocks = [Block(*part) for part in parts]
    if shared:
        roots = {~index: frozenset(root) for index, root in enumerate(shared)}
        for block in blocks:
            block.roots = list(map(roots.get, block.roots, block.roots))
    return blocks


def estimate_size(block: Block) -> int:
    """About what a light block would take to encode, roots included."""
    rows = len(block.roots)
    step = rows // _SAMPLE_ROWS + 1
    sample = len(encode_values([column[::step] for column in block.columns]))
    return sample * step + 9 * rows
