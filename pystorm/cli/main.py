"""The entry point. A command's module is imported only when it runs."""

import sys
from importlib import import_module

import click

from pystorm.topology.errors import PystormError

_MODULES = {
    "calls": ["drpc-client", "signal"],
    "control": ["activate", "deactivate", "kill", "rebalance", "set-log-level"],
    "daemons": ["dev-cluster", "drpc", "logviewer", "nimbus", "supervisor", "ui"],
    "dead_letters": ["dead-letters"],
    "dev_zookeeper": ["dev-zookeeper"],
    "flume": ["flume"],
    "inspection": ["describe", "get-errors", "list", "logs", "monitor"],
    "jar": ["jar"],
    "local": ["local"],
    "new": ["new"],
    "queries": ["drill", "hive"],
    "secret": ["secret"],
    "sql": ["sql"],
    "ui": ["token"],
    "upgrades": ["rollback", "savepoint"],
    "settings": ["localconfvalue", "remoteconfvalue", "version"],
}
_COMMANDS = {command: module for module, commands in _MODULES.items() for command in commands}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        name = cmd_name.replace("_", "-")
        if name not in _COMMANDS:
            return None
        members = vars(import_module(f"pystorm.cli.{_COMMANDS[name]}")).values()
        return next(
            each for each in members if isinstance(each, click.Command) and each.name == name
        )


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="pystorm")
def cli() -> None:
    """Stream processing with spouts and bolts, in pure Python."""


def main() -> None:
    try:
        cli(prog_name="pystorm")
    except (PystormError, OSError) as error:
        sys.exit(str(error) if str(error).startswith("Traceback") else f"Error: {error}")
