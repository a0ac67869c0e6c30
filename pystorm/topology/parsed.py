"""A column for `emit_columns` that need not be encoded."""

from collections.abc import Sequence
from typing import Any


class Parsed(list[Any]):
    """Values that their emitter will not touch again, with the JSON text of each."""

    def __init__(self, values: Sequence[Any], texts: Sequence[bytes]) -> None:
        super().__init__(values)
        self.texts = texts
