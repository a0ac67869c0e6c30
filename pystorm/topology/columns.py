"""What `emit_columns` takes, wherever the component runs."""

from collections.abc import Mapping, Sequence
from typing import Any

from pystorm.topology.errors import EmitError
from pystorm.topology.vouched import Vouched


def checked_columns(who: str, columns: Any, stream: str, fields: Sequence[str] | None) -> list[Any]:
    """A list for each field, all of one length. Another host may not have told the `fields`."""
    given = list(columns)
    named = "that it declares" if fields is None else list(fields)
    if isinstance(columns, Mapping) or any(isinstance(each, str | bytes) for each in given):
        raise EmitError(
            f"{who!r} emitted a dict or text as columns. Pass a list that holds a list of values "
            f"for each of {'its fields' if fields is None else named}."
        )
    lists = [column if type(column) is Vouched else list(column) for column in given]
    if (fields is not None and len(lists) != len(fields)) or len(set(map(len, lists))) != 1:
        raise EmitError(
            f"{who!r} emitted columns of {list(map(len, lists))} values, but stream "
            f"{stream!r} has the fields {named}. Give one each, of one length."
        )
    return lists
