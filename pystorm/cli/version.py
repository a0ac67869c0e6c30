"""`pystorm version`."""

import platform
from importlib import metadata
from typing import Any

import click

from pystorm.cli.options import with_config


@click.command()
@with_config
def version(config: dict[str, Any]) -> None:
    """Print the versions of pystorm and Python."""
    click.echo(f"pystorm {metadata.version('pystorm')} on Python {platform.python_version()}")
