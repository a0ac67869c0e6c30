"""The streams that a windowed bolt subscribes to, and the keys of their tuples."""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

from pystorm.topology.context import Context
from pystorm.topology.retry import Reject

PLAIN_KEYS = frozenset([str, int, bytes, type(None)])


class Input(NamedTuple):
    component: str
    stream: str
    fields: list[str]
    grouping: str
    key_fields: list[str]

    def key_getter(self) -> Callable[[Any], Any]:
        if not self.key_fields:
            return lambda values: None
        return itemgetter(*map(self.fields.index, self.key_fields))


def inputs_of(context: Context) -> list[Input]:
    return sorted(
        Input(
            component,
            stream,
            context["source->stream->fields"][component][stream],
            grouping["type"].lower(),
            grouping["fields"] if grouping["type"] == "FIELDS" else [],
        )
        for component, streams in context["source->stream->grouping"].items()
        for stream, grouping in streams.items()
    )


def check_keys(keys: Sequence[Any]) -> None:
    """State and timers under a NaN would never be found again."""
    if not PLAIN_KEYS.issuperset(map(type, keys)):
        as_key(keys)


def as_key(value: Any) -> Any:
    """The form in which a value is found again in a mapping, and is routed as it was."""
    if isinstance(value, list | tuple):
        return tuple(map(as_key, value))
    try:
        hash(value)
    except TypeError:
        raise Reject(
            f"A {type(value).__name__} cannot be a key. Use text, numbers, or lists of them."
        ) from None
    if value != value:
        raise Reject(f"{value!r} cannot be a key, as it does not equal itself. Use None.")
    return value
