"""The structure of a regular expression, as far as a simple matcher can follow it."""

from dataclasses import dataclass

from pystorm.formats.java_charsets import Ranges


@dataclass(frozen=True)
class Chars:
    """One character of a set."""

    ranges: Ranges


@dataclass(frozen=True)
class Series:
    items: "tuple[Node, ...]"


@dataclass(frozen=True)
class Choice:
    branches: "tuple[Node, ...]"


@dataclass(frozen=True)
class Group:
    number: int
    item: "Node"


@dataclass(frozen=True)
class Repeat:
    item: "Node"
    least: int
    most: int | None
    manner: str
    """Empty if it is greedy, `?` if lazy and `+` if possessive."""


@dataclass(frozen=True)
class Edge:
    """A plain `^`, or else `$`."""

    start: bool


Node = Chars | Series | Choice | Group | Repeat | Edge | None
"""None stands for anything else, such as look-around."""
