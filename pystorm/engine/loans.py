"""A column of values that were parsed from JSON travels as that JSON, which takes no encoding.

The objects are lent beside it. The first to decode the column in the same process takes them, and
any other parses the text again: another worker, or a retry after a call has changed them.
"""

import os
from typing import Any
from weakref import WeakValueDictionary

import msgspec

from pystorm.topology.parsed import Parsed

_open: "WeakValueDictionary[bytes, Loan]" = WeakValueDictionary()


class Loan:
    """It stays open for as long as the lender holds on to it."""

    def __init__(self, column: Parsed) -> None:
        self.id = os.urandom(16)
        self.values = list(column)
        _open[self.id] = self


def redeem(id: bytes, text: bytes) -> Any:
    if (loan := _open.pop(id, None)) is None:
        return msgspec.json.decode(text)
    values, loan.values = loan.values, []
    return values
