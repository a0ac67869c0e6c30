"""A column for `emit_columns` that need be neither checked nor copied."""

from collections.abc import Iterable, Sequence
from typing import Any


class Vouched(list[Any]):
    """Values that their emitter will not touch again, and that take about `size` bytes.

    They are numbers, text, bytes and None, or else `texts` has the JSON of each.
    """

    def __init__(
        self, values: Iterable[Any], size: int = 0, texts: Sequence[bytes] | None = None
    ) -> None:
        super().__init__(values)
        self.size, self.texts = size, texts
