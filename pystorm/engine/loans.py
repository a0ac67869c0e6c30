"""Rows that reach a bolt of the same worker without being encoded.

An Arrow batch cannot change. Of a column that was parsed from JSON, the first reader gets the very
objects. Any later one, such as a retry after a call has changed them, gets them parsed again.
"""

from collections.abc import Sequence
from typing import Any

from pystorm.engine.blocks import Block, Lent, Lineage, Part, decoded, encode_values
from pystorm.topology.vouched import Vouched

_VALUE_BYTES = 8
_ARRAY_BYTES = 256
"""What an Arrow column costs beside its buffers, of which it may have none."""


class Loan:
    """Stands in for the body of a frame in a checkpointed topology."""

    def __init__(self, blocks: Sequence[Block], kind: Lineage) -> None:
        self._blocks, self._kind = blocks, kind
        self._size = sum(_block_size(each) + _VALUE_BYTES * len(each.roots) for each in blocks)

    @staticmethod
    def suits(blocks: Sequence[Block]) -> bool:
        return all(block.arrow is not None or Lent in map(type, block.columns) for block in blocks)

    def __len__(self) -> int:
        return self._size

    def parts(self) -> list[Part]:
        return [
            Part(b.stream, len(b), _columns(b), b.order, (list(b.roots), None), self._kind)
            for b in self._blocks
        ]


def _columns(block: Block) -> Any:
    return [list(decoded(each)) for each in block.columns] if block.arrow is None else block.arrow


def _block_size(block: Block) -> int:
    if block.arrow is None:
        return sum(map(_size, block.columns))
    return int(block.arrow.nbytes + _ARRAY_BYTES * block.arrow.num_columns)


def _size(column: Sequence[Any]) -> int:
    if isinstance(column, Lent | Vouched):
        return column.size + _VALUE_BYTES * len(column)
    return len(encode_values(column))
