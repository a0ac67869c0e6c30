"""`pystorm sql`."""

import gc
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import click

from pystorm.cli.jar import ship, with_shipping
from pystorm.cli.local import run_locally, with_run_options
from pystorm.cli.options import Config, with_config, with_start
from pystorm.cluster.bundle import find_project
from pystorm.worker.allocation import tune_allocation

_BRIEF_BYTES = 32 << 20
_ONLY_LOCAL = "ui", "debug", "local_ttl"
_ONLY_CLUSTER = "requirements", "replace", "wait_secs"


@click.command()
@click.argument("file", type=click.Path(path_type=Path))
@click.argument("name", required=False)
@click.option("--explain", is_flag=True, help="Print each statement's plan, and run nothing.")
@click.option("--local", is_flag=True, help="Run on this machine, as `pystorm local` does.")
@click.option("--artifacts", "--jars", "--jar", "java", multiple=True, metavar="X", help="Ignored.")
@with_run_options
@with_shipping
@with_start
@with_config
def sql(
    file: Path,
    name: str | None,
    explain: bool,
    local: bool,
    java: tuple[str, ...],
    workers: int | None,
    start: dict[str, Any],
    config: Config,
    **options: Any,
) -> None:
    """Run a Storm SQL script's INSERTs as one topology: on the cluster, unless with --local.

    It resumes from the last checkpoint under NAME.
    """
    # Loading the libraries is most of a small script's time, and leaves nothing to collect.
    tune_allocation()
    from pystorm.sql.storm.script import Script

    gc.freeze()
    if not (name or explain or local):
        raise click.UsageError("Give the topology a NAME, or add --local or --explain.")
    for parameter in click.get_current_context().command.params:
        misplaced = parameter.name in (_ONLY_CLUSTER if local else _ONLY_LOCAL)
        if misplaced and options[str(parameter.name)]:
            raise click.UsageError(
                f"{parameter.opts[-1]} goes {'without' if local else 'with'} --local."
            )
    if java:
        click.echo("Notice: --artifacts and --jars are ignored, as no Java is needed.", err=True)
    if workers:
        config["topology.workers"] = config.overrides["topology.workers"] = workers
    script = Script(file, config)
    if explain:
        click.echo("\n\n".join(f"query> {text}\n{plan}" for text, plan in script.explanation))
        return
    topology = script.topology()
    for topic in script.missing_topics():
        click.echo(
            f"Notice: Kafka has no topic {topic!r} yet, and is asked to create it.", err=True
        )
    own = {key: options[key] for key in (_ONLY_LOCAL if local else _ONLY_CLUSTER)}
    if local:
        brief = script.input_bytes() < _BRIEF_BYTES and not script.environment.functions
        run_locally(topology, file, name, workers, start=start, config=config, brief=brief, **own)
        return
    with TemporaryDirectory(prefix="pystorm-") as empty:
        # With no Python to ship, the files beside a script are most likely its data.
        project = find_project(file.parent) if script.environment.functions else Path(empty)
        ship(topology, project, str(name), start=start, config=config, **own)
