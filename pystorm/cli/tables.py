"""Tables for a terminal. Users' text goes in as text, never as markup or control codes."""

from collections.abc import Iterable
from typing import Any

from rich import box, filesize
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text


def printable(text: str) -> str:
    return "".join(c if c.isprintable() or c in "\n\t" else repr(c)[1:-1] for c in text)


def plain(value: Any, style: str = "") -> Text:
    return Text(printable(str(value)), style)


def show(*parts: RenderableType) -> None:
    """Print with a line between the parts. Into a pipe, nothing is folded."""
    console = Console()
    console.width = console.width if console.is_terminal else 2000
    for index, part in enumerate(parts):
        console.line(min(index, 1))
        console.print(part)


def make_table(columns: Iterable[str], rows: Iterable[Iterable[Any]]) -> Table:
    """A column whose name starts with `>` is aligned to the right."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, padding=(0, 1, 0, 0))
    for name in columns:
        table.add_column(
            name.lstrip(">"), justify="right" if name[0] == ">" else "left", overflow="fold"
        )
    for row in rows:
        table.add_row(*(cell if isinstance(cell, Text) else plain(cell) for cell in row))
    return table


def byte_count(size: int) -> str:
    return filesize.decimal(size)
