"""Lets a row with an Arrow value that Python has no form for be routed, replayed and kept."""

from collections.abc import Iterable
from typing import Any

from pystorm.topology.retry import Reject


class StandIn:
    """Takes the place of such a value, as of a date after the year 9999. No bolt is given one."""

    exists = False
    """Until this process has made or received one, no value need be looked at."""

    def __init__(self, text: str) -> None:
        self.text, StandIn.exists = text, True

    def __repr__(self) -> str:
        return f"<{self.text}>"


def refusal(values: Iterable[Any]) -> Reject | None:
    found = next((value for value in values if type(value) is StandIn), None)
    return Reject(f"An Arrow value has no Python form: {found.text}") if found else None
