"""The commands that tell how things are set up."""

import json
import platform
from collections.abc import Mapping
from typing import Any

import click

from pystorm.cli.options import Config, with_config
from pystorm.topology.errors import PystormError, did_you_mean
from pystorm.topology.settings import KNOWN_KEYS, with_defaults


@click.command()
@click.argument("key")
@with_config
def localconfvalue(key: str, config: Config) -> None:
    """Print a setting as this machine has it."""
    _print(key, config)


@click.command()
@click.argument("key")
@with_config
def remoteconfvalue(key: str, config: Config) -> None:
    """Print a setting as Nimbus has it."""
    with config.client() as client:
        _print(key, client.call("configuration"))


@click.command()
@with_config
def version(config: Config) -> None:
    """Print the versions of pystorm and Python."""
    from importlib import metadata

    click.echo(f"pystorm {metadata.version('pystorm')} on Python {platform.python_version()}")


def _print(key: str, config: Mapping[str, Any]) -> None:
    values = dict.fromkeys(KNOWN_KEYS) | with_defaults(config)
    if key not in values:
        raise PystormError(f"{key!r} is not set.{did_you_mean(key, values)}")
    value = values[key]
    click.echo(f"{key}: {value if isinstance(value, str) else json.dumps(value, default=str)}")
