"""The ids of the components that streams compile to."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from operator import attrgetter, itemgetter, methodcaller
from pathlib import PurePath
from re import Pattern
from types import BuiltinMethodType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any
from zlib import crc32

from pystorm.streams.graph import Node

_HOLD_STATE = "source", "table", "window", "join", "to"
_DEPTH = 5
_MOST_ITEMS = 50
_SPELLED = str, bytes, int, float, PurePath, itemgetter, attrgetter, methodcaller, Pattern


class Names:
    def __init__(self, nodes: Sequence[Node]) -> None:
        self.lasting = _lasting_ids(nodes)
        numbered = [node for node, id in self.lasting.items() if id != node.step.label]
        self.likenesses = _likenesses({self.lasting[node]: node for node in numbered})
        self._taken = {*self.lasting.values(), *(node.name for node in nodes)}

    def new(self, wanted: str) -> str:
        id, number = wanted, 1
        while id in self._taken:
            number += 1
            id = f"{wanted}-{number}"
        self._taken.add(id)
        return id


def _lasting_ids(nodes: Sequence[Node]) -> dict[Node, str]:
    """For the nodes that may have state. Stateless steps play no part, so they change freely.

    Unnamed ones of a kind say how many they are. If one is added, none of the old names is left,
    and the upgrade is refused instead of giving one's state to another.
    """
    holders = [node for node in nodes if node.kind in _HOLD_STATE]
    ids = {}
    for node in holders:
        same = [each for each in holders if not each.name and each.step.label == node.step.label]
        ids[node] = node.step.label
        if node in same and len(same) > 1:
            ids[node] += f"-{same.index(node) + 1}of{len(same)}"
    return ids


def _likenesses(numbered: dict[str, Node]) -> dict[str, str]:
    """By these an upgrade notices that two have changed places. Lookalikes get none."""
    found = {}
    for id, node in numbered.items():
        steps = (
            [each.kind, each.step.function, *each.options.values()] for each in node.upstream()
        )
        found[id] = f"{crc32(ascii(sorted(map(_traits, steps))).encode()):x}"
    counts = Counter(found.values())
    return {id: likeness for id, likeness in found.items() if counts[likeness] == 1}


def _traits(value: Any, depth: int = _DEPTH) -> str:
    """What a function or a component is like, wherever in the file it is written."""
    if isinstance(value, FunctionType):
        parts: Any = [value.__code__, value.__defaults__, *(value.__closure__ or ())]
    elif isinstance(value, CodeType):
        parts = [value.co_code, value.co_names, value.co_consts]
    elif isinstance(value, CellType):
        with suppress(ValueError):
            return _traits(value.cell_contents, depth)
        parts = []
    elif isinstance(value, partial):
        parts = [value.func, value.args, value.keywords]
    elif isinstance(value, MethodType | BuiltinMethodType):
        parts = [value.__self__]
    elif isinstance(value, list | tuple | dict):
        parts = islice(value.items() if isinstance(value, dict) else value, _MOST_ITEMS)
    elif isinstance(value, set | frozenset):
        parts = sorted(each for each in value if type(each) is str)[:_MOST_ITEMS]
    elif isinstance(value, _SPELLED):
        return repr(value)
    else:
        opaque = isinstance(value, Node | type | ModuleType)
        parts = [] if opaque else list(getattr(value, "__dict__", {}).values())[:_MOST_ITEMS]
    inner = ",".join(_traits(part, depth - 1) for part in parts) if depth else ""
    return f"{getattr(value, '__name__', type(value).__name__)}({inner})"
