"""The entry point. A command's module is imported only when it runs."""

import os
import sys
from importlib import import_module

import click

from pystorm.topology.errors import PystormError

_COMMANDS = {
    "dead-letters": "dead_letters:dead_letters",
    "local": "local:local",
    "new": "new:new",
    "version": "version:version",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        module, name = _COMMANDS[cmd_name].split(":")
        return getattr(import_module(f"pystorm.cli.{module}"), name)  # type: ignore[no-any-return]


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="pystorm")
def cli() -> None:
    """Stream processing with spouts and bolts, in pure Python."""


def main() -> None:
    if os.name != "posix":
        sys.exit("pystorm runs on Linux and macOS. On Windows, use WSL.")
    try:
        cli(prog_name="pystorm")
    except PystormError as error:
        sys.exit(str(error) if str(error).startswith("Traceback") else f"Error: {error}")
