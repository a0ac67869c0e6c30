"""How a component says which keys of a flume.conf stand for its constructor's arguments.

    class NetcatSource(Source):
        keys = Keys(port=Key("port", port), max_line_length="max-line-length", unsupported="ssl")

        def __init__(self, port: int, max_line_length: int = 512) -> None: ...

Types and defaults are the constructor's, so they are written once: an argument without a default
is a required key. A constructor opens nothing, because checking a configuration calls it.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from pystorm.topology.errors import InvalidTopology

Reader = Callable[[str], Any]
"""Makes an argument of a key's text, or raises `ValueError("must be ...")`."""


class BadArgument(InvalidTopology):
    """A constructor's refusal of one argument. In a configuration it names that key's line.

    `member` says which key of a family is meant.
    """

    def __init__(self, argument: str, problem: str, member: str | None = None) -> None:
        super().__init__(argument, problem, member)
        self.argument, self.problem, self.member = argument, problem, member

    def __str__(self) -> str:
        which = f"[{self.member!r}]" if self.member else ""
        return f"{self.argument}{which} {self.problem}"


@contextmanager
def checking(argument: str) -> Iterator[None]:
    """Blames an argument for what goes wrong. The error's text must go on from its name."""
    try:
        yield
    except (ValueError, OSError) as error:
        raise BadArgument(argument, str(error)) from None


@dataclass(frozen=True)
class Key:
    """One key; or, with a final `.*`, a family of keys, which is read into a dictionary.

    `read` is needed only where the argument's annotation does not say enough. `also` lists
    other spellings. The value of a `regex` key keeps its single backslashes.
    """

    name: str
    read: Reader | None = None
    also: str = ""
    regex: bool = False


class Keys:
    """A component's keys, by the name of the argument that each one sets.

    `tuning` lists keys that have no effect here, and only warn. `unsupported` lists features that
    we lack: an error, unless the value is `false`. Both are separated by spaces and may hold `*`.
    """

    def __init__(self, *, tuning: str = "", unsupported: str = "", **arguments: str | Key) -> None:
        self.tuning = tuning.split()
        self.unsupported = unsupported.split()
        self.arguments = {
            argument: Key(key) if isinstance(key, str) else key
            for argument, key in arguments.items()
        }


def whole(least: int = 0, most: int = 2**63 - 1) -> Callable[[str], int]:
    def read(text: str) -> int:
        if text.isascii() and text.removeprefix("-").isdigit() and least <= int(text) <= most:
            return int(text)
        span = f"from {least} to {most}" if most < 2**63 - 1 else f"{least} or more"
        raise ValueError(f"must be a whole number, {span}")

    return read


positive = whole(1)
port = whole(0, 65535)


def millis(text: str) -> float:
    """Milliseconds in the file; seconds in Python."""
    return whole()(text) / 1000


def boolean(text: str) -> bool:
    return one_of(["true", "false"])(text) == "true"


def utf8(text: str) -> str:
    """For a key that names a character set: bytes are never re-encoded."""
    if text.lower().replace("-", "") != "utf8":
        raise ValueError("can only be UTF-8, because bytes pass through unchanged")
    return text


def one_of(choices: Sequence[str]) -> Callable[[str], str]:
    def read(text: str) -> str:
        for choice in choices:
            if choice.lower() == text.lower():
                return choice
        raise ValueError(f"must be one of {', '.join(choices)}")

    return read


def reader_of(annotation: Any) -> Reader:
    """The reader that an annotation implies. Of a union, the first member counts."""
    origin, members = get_origin(annotation), get_args(annotation)
    if origin in (Union, UnionType):
        return reader_of(next(member for member in members if member is not NoneType))
    if origin is Literal:
        return one_of(members)
    if origin in (dict, Mapping):
        return reader_of(members[1])
    if origin in (list, tuple, Sequence):
        return str.split
    readers: dict[Any, Reader] = {bool: boolean, int: whole(), float: whole(), str: str}
    return readers[annotation]
