"""`pystorm jar`."""

from pathlib import Path

import click

from pystorm.cli.loader import load_topology
from pystorm.cli.options import Config, WithFileArguments, with_config
from pystorm.cluster.bundle import find_project
from pystorm.topology.errors import TopologyFailed


@click.command(cls=WithFileArguments)
@click.argument("file", type=click.Path(path_type=Path))
@click.argument("name")
@click.option("--requirements", metavar="FILE", help="Default: the project's requirements.txt.")
@with_config
def jar(file: Path, name: str, requirements: str | None, config: Config) -> None:
    """Ship a topology and its project to the cluster, and return once it runs.

    Arguments after -- reach FILE as sys.argv[1:].
    """
    topology = load_topology(file, click.get_current_context().meta["file_arguments"])
    with config.client() as client:
        project = find_project(file.parent)
        id = client.submit(
            name, topology, config.overrides, project=project, requirements=requirements
        )
        described = client.describe(name)
    if failure := described["failure"]:
        raise TopologyFailed("{traceback}{message}".format_map(failure))
    workers = ", ".join(f"{each['host']}:{each['port']}" for each in described["workers"])
    click.echo(
        f"{id} is running on {workers}."
        if workers
        else f"{id} has run, and is {described['status']}."
    )
