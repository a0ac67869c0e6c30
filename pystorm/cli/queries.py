"""`pystorm drill` and `pystorm hive`."""

import gc
import os
import signal
import sys
from collections.abc import Callable, Iterable
from contextlib import redirect_stdout
from typing import TYPE_CHECKING, Any, BinaryIO

import click

from pystorm.cli.options import Config, with_config
from pystorm.topology.errors import PystormError

if TYPE_CHECKING:
    from pystorm.sql.dialects import Dialect
    from pystorm.sql.session import Session

_OPTIONS: list[Callable[..., Any]] = [
    click.option("-e", "--execute", "texts", multiple=True, metavar="SQL", help="Run this."),
    click.option("-f", "--file", type=click.File("rb"), help="Run this script."),
    click.option(
        "--format",
        type=click.Choice(["table", "csv", "tsv", "jsonl", "spreadsheet"], case_sensitive=False),
        default="table",
        help="How rows are written. `spreadsheet` is CSV in which no text is a formula.",
    ),
    with_config,
]


def _query_command(function: Callable[..., None]) -> click.Command:
    for option in reversed(_OPTIONS):
        function = option(function)
    return click.command()(function)


@_query_command
def drill(config: Config, **given: Any) -> None:
    """Query Kafka topics. Without -e or -f, read stdin or open a shell."""
    _prepare()
    from pystorm.sql.dialects import DRILL
    from pystorm.sql.drill import DrillSession

    # A record reader may be a module in the current folder.
    sys.path.append(os.getcwd())
    _run(DrillSession(config), DRILL, **given)


@_query_command
@click.option("--hiveconf", multiple=True, metavar="KEY=VALUE", help="As SET KEY=VALUE.")
@click.option(
    "-d",
    "--define",
    "--hivevar",
    "variables",
    multiple=True,
    metavar="NAME=VALUE",
    help="Give ${NAME} a value.",
)
def hive(config: Config, hiveconf: Iterable[str], variables: Iterable[str], **given: Any) -> None:
    """Query files. Without -e or -f, read stdin or open a shell."""
    _prepare()
    from pystorm.sql.dialects import HIVE
    from pystorm.sql.hive import HiveSession

    for prefix, pairs in (("", hiveconf), ("hivevar:", variables)):
        for key, equals, value in (pair.partition("=") for pair in pairs):
            if not equals:
                raise click.UsageError(f"Write {key}=VALUE.")
            config[prefix + key] = value
    _run(HiveSession(config), HIVE, **given)


def _prepare() -> None:
    """Collections during the imports, and NumPy's idle threads, would slow a small query."""
    gc.set_threshold(200_000, 20, 100)
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def _run(
    session: "Session",
    dialect: "Dialect",
    texts: tuple[str, ...],
    file: BinaryIO | None,
    format: str,
) -> None:
    from pystorm.sql.session import Cancelled
    from pystorm.sql.terminal import Terminal

    gc.freeze()
    if texts and file:
        raise click.UsageError("Give either -e or -f.")
    terminal = Terminal(session, format, sys.stdout.buffer)
    with session:
        if not (texts or file) and sys.stdin.isatty():
            from pystorm.sql.shell import run_shell

            run_shell(terminal, dialect)
            return
        scripts = texts or [_text(file or sys.stdin.buffer)]
        try:
            with redirect_stdout(sys.stderr):
                for statement in [each for text in scripts for each in session.statements(text)]:
                    terminal.run(statement)
        except Cancelled as error:
            terminal.say(str(error))
            sys.exit(128 + signal.SIGINT)


def _text(file: BinaryIO) -> str:
    try:
        return file.read().decode()
    except UnicodeDecodeError as error:
        raise PystormError(
            f"{file.name} is not UTF-8 text ({error.reason}). Save it as UTF-8."
        ) from None
