"""`pystorm jar`."""

import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from pystorm.cli.loader import load_topology
from pystorm.cli.options import Config, WithFileArguments, drain_time, with_config, with_start
from pystorm.cluster.bundle import find_project
from pystorm.cluster.describe import name_start
from pystorm.storage.store import local_path
from pystorm.topology.builder import Topology
from pystorm.topology.errors import TopologyFailed


def with_shipping(command: Callable[..., Any]) -> Callable[..., Any]:
    """Adds the options that `ship` takes by their names."""
    command = drain_time(command)
    command = click.option(
        "--replace",
        is_flag=True,
        help="Upgrade the topology of that name, which hands over its state.",
    )(command)
    return click.option(
        "--requirements", metavar="FILE", help="Default: the project's requirements.txt."
    )(command)


@click.command(cls=WithFileArguments)
@click.argument("file", type=click.Path(path_type=Path))
@click.argument("name")
@with_shipping
@with_start
@with_config
def jar(file: Path, **options: Any) -> None:
    """Ship a topology and its project to the cluster, and return once it runs.

    It resumes from the last checkpoint under NAME. Arguments after -- reach FILE as sys.argv[1:].
    """
    topology = load_topology(file, click.get_current_context().meta["file_arguments"])
    ship(topology, find_project(file.parent), **options)


def ship(
    topology: Topology,
    project: Path,
    name: str,
    requirements: str | None,
    replace: bool,
    wait_secs: float | None,
    start: dict[str, Any],
    config: Config,
) -> None:
    with config.client() as client:
        known = replace and any(each["name"] == name for each in client.list())
        before = client.describe(name) if known else None
        client.submit(
            name,
            topology,
            config.overrides,
            project=project,
            requirements=requirements,
            replace=replace,
            wait_secs=wait_secs,
            **start,
        )
        described = client.describe(name)
    tell_start(described)
    if before and described["workers"] and (undone := _scaled_down(before, described)):
        click.echo(
            f"It runs at the size that its file gives, which is less than before. To go back: "
            f"pystorm rebalance {shlex.join([name, *undone])}"
        )


def _scaled_down(before: dict[str, Any], after: dict[str, Any]) -> list[str]:
    """The options of `rebalance` that would bring back the numbers that have fallen."""
    workers = len(before["workers"])
    options = ["-n", str(workers)] if workers > len(after["workers"]) else []
    for id, old in before["components"].items():
        if old["executors"] > after["components"].get(id, old)["executors"]:
            options += ["-e", f"{id}={old['executors']}"]
    return options


def tell_start(described: dict[str, Any]) -> None:
    id, state, upgrade = described["id"], described["state"], described["upgrade"]
    if described["resumed"]:
        click.echo(name_start(described["name"], described["resumed"]))
    if failure := described["failure"]:
        raise TopologyFailed("{traceback}{message}".format_map(failure))
    workers = ", ".join(f"{each['host']}:{each['port']}" for each in described["workers"])
    click.echo(
        f"{id} is running on {workers}."
        if workers
        else f"{id} has run, and is {described['status']}."
    )
    if upgrade and upgrade["pause_secs"] is not None:
        click.echo(f"The pause was {upgrade['pause_secs']:.1f} s.")
    if state and local_path(state["url"]) and len(state["hosts"]) == 1:
        click.echo(
            f"Its state is in {state['url']}, which only {state['hosts'][0]} sees. So it runs only "
            "there, and waits while that host is down. For more hosts, set storm.state.url to a "
            "shared folder, HDFS or S3."
        )
