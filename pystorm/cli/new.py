"""`pystorm new`."""

import shlex
from importlib.resources import files
from pathlib import Path

import click

from pystorm.cli.options import Config, with_config
from pystorm.topology.errors import PystormError


@click.command()
@click.argument("folder", type=click.Path(path_type=Path))
@with_config
def new(folder: Path, config: Config) -> None:
    """Make a starter project: a topology and its test."""
    starter = {
        folder / each.name.removesuffix(".txt"): each.read_bytes()
        for each in files("pystorm.cli").joinpath("starter").iterdir()
    }
    if taken := sorted(path.name for path in starter if path.exists()):
        raise PystormError(f"{folder} already has {', '.join(taken)}. Choose a new folder.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for path, content in starter.items():
            path.write_bytes(content)
    except OSError as error:
        raise PystormError(f"{folder} cannot be written: {error.strerror}.") from None
    click.echo(
        f"Made {folder}. Next:\n\n  cd {shlex.quote(str(folder))}\n"
        "  pystorm local topology.py\n  pip install pytest && pytest"
    )
