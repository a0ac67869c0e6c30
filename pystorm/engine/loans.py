"""Rows with a column that was parsed from JSON reach a bolt of the same worker without encoding.

The first to read them gets the very objects. Any later one, such as a retry after a call has
changed them, gets them parsed again from their text.
"""

from collections.abc import Sequence
from typing import Any

from pystorm.engine.blocks import Block, Lent, Lineage, Part, decoded, encode_values
from pystorm.topology.vouched import Vouched

_VALUE_BYTES = 8


class Loan:
    """Stands in for the body of a frame in a checkpointed topology."""

    def __init__(self, blocks: Sequence[Block], kind: Lineage) -> None:
        self._blocks, self._kind = blocks, kind
        self._size = sum(_size(column) for block in blocks for column in block.columns)

    @staticmethod
    def suits(blocks: Sequence[Block]) -> bool:
        return all(Lent in map(type, block.columns) for block in blocks)

    def __len__(self) -> int:
        return self._size

    def parts(self) -> list[Part]:
        return [
            Part(
                block.stream,
                len(block),
                [list(decoded(column)) for column in block.columns],
                None,
                (list(block.roots), None),
                self._kind,
            )
            for block in self._blocks
        ]


def _size(column: Sequence[Any]) -> int:
    if isinstance(column, Lent | Vouched):
        return column.size + _VALUE_BYTES * len(column)
    return len(encode_values(column))
