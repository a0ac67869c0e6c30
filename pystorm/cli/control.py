"""The commands that change a running topology."""

import re

import click

from pystorm.cli.keeper import keeper_of
from pystorm.cli.options import Config, drain_time, of_local_run, with_config
from pystorm.topology.errors import PystormError


@click.command()
@click.argument("name")
@drain_time
@click.option(
    "--purge", is_flag=True, help="Delete its state, savepoints and dead letters, even if stopped."
)
@of_local_run
@with_config
def kill(name: str, wait_secs: float | None, purge: bool, local: bool, config: Config) -> None:
    """Drain and stop a topology. Its state and dead letters stay."""
    if local and not purge:
        raise PystormError("--local goes with --purge. To stop a local run, press Ctrl-C in it.")
    with keeper_of(name, config, local, to_purge=True) if purge else config.client() as cluster:
        cluster.kill(name, wait_secs, purge=purge, state_url=config.own_state_url)
    click.echo(
        f"Deleted the state, savepoints and dead letters of {name}." if purge else f"Killed {name}."
    )


@click.command()
@click.argument("name")
@with_config
def activate(name: str, config: Config) -> None:
    """Resume a paused topology, or start a halted one again."""
    with config.client() as client:
        client.activate(name)
    click.echo(f"Activated {name}.")


@click.command()
@click.argument("name")
@with_config
def deactivate(name: str, config: Config) -> None:
    """Pause a topology's spouts."""
    with config.client() as client:
        client.deactivate(name)
    click.echo(f"Deactivated {name}.")


@click.command()
@click.argument("name")
@click.option("-n", "--num-workers", "workers", type=int, help="The new number of workers.")
@click.option("-e", "--executor", "executors", multiple=True, metavar="COMPONENT=N")
@drain_time
@with_config
def rebalance(
    name: str,
    workers: int | None,
    executors: tuple[str, ...],
    wait_secs: float | None,
    config: Config,
) -> None:
    """Drain a topology, and start it on other numbers of workers and executors.

    With checkpoints, more executors than a component has tasks make more tasks, and its state is
    dealt to them.
    """
    counts = {}
    for pair in executors:
        if not (match := re.fullmatch(r"(.+)=(-?\d+)", pair)):
            raise PystormError(f"-e takes COMPONENT=N, as in -e split=4, not {pair!r}.")
        counts[match[1]] = int(match[2])
    with config.client() as client:
        client.rebalance(name, workers, counts, wait_secs)
        described = client.describe(name)
    for id, count in counts.items():
        if (
            count > (tasks := described["components"][id]["tasks"])
            and not described["checkpointed"]
        ):
            click.echo(
                f"{id!r} gets {tasks} executors, as it has that many tasks. Tasks are fixed."
            )
    click.echo(f"Rebalancing {name}.")


@click.command("set-log-level")
@click.argument("name")
@click.option("-l", "--level", "levels", multiple=True, metavar="LOGGER=LEVEL[:SECS]")
@click.option("-r", "--remove-level", "removals", multiple=True, metavar="LOGGER")
@with_config
def set_log_level(
    name: str, levels: tuple[str, ...], removals: tuple[str, ...], config: Config
) -> None:
    """Change loggers' levels in running workers. ROOT is the root logger."""
    changes: dict[str, tuple[str | None, float | None]] = dict.fromkeys(removals, (None, None))
    for each in levels:
        if not (match := re.fullmatch(r"(.+)=(\w+)(?::(\d+(?:\.\d+)?))?", each)):
            raise PystormError(
                f"-l takes LOGGER=LEVEL[:SECS], as in -l ROOT=DEBUG:60, not {each!r}."
            )
        changes[match[1]] = match[2], float(match[3]) if match[3] else None
    if not changes:
        raise PystormError("Give -l LOGGER=LEVEL[:SECS] or -r LOGGER.")
    with config.client() as client:
        client.call("set_log_levels", name=name, levels=changes)
    click.echo(f"Set the log levels of {name}.")
