"""`pystorm flume`."""

import logging
from collections.abc import Sequence
from pathlib import Path

import click

from pystorm.cli.options import Config, with_config
from pystorm.flume.config import read_config
from pystorm.flume.plan import AgentPlan
from pystorm.topology.errors import PystormError
from pystorm.topology.validation import check_name

logger = logging.getLogger("pystorm.flume")

_FILE = click.Path(path_type=Path)


class _Refusal(click.ClickException):
    exit_code = 2


class _FlumeCommand(click.Command):
    """Here `-c` is also Flume's: it is that unless its value is KEY=VALUE."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        following = [*args[1:], "="]
        named = [
            "--conf" if word == "-c" and "=" not in value else word
            for word, value in zip(args, following, strict=False)
        ]
        return super().parse_args(ctx, named)


@click.command(cls=_FlumeCommand)
@click.argument("action", type=click.Choice(["agent", "check"]), default="agent")
@click.option("-n", "--name", required=True, help="The agent to run. A file may hold several.")
@click.option("-f", "--conf-file", type=_FILE, help="A Flume configuration.")
@click.option("--spec", type=_FILE, help="Instead: dataflows in the form of Flume 0.9.")
@click.option(
    "-i",
    "--poll-interval",
    type=click.FloatRange(min=0, min_open=True),
    default=30,
    metavar="SECS",
    help="How often to look for changes in the file. Default: 30.",
)
@click.option("--no-reload-conf", is_flag=True, help="Never reload the file.")
@click.option("-D", "properties", multiple=True, metavar="KEY=VALUE", help="For ${sys:KEY}.")
@click.option("--strict", is_flag=True, help="Make an error of each mistake that is repaired.")
@click.option("--ui", is_flag=True, help="Serve the web UI and /metrics, and print a link.")
@click.option("--conf", multiple=True, hidden=True)
@click.option("-X", "jvm", multiple=True, hidden=True)
@click.option("-C", "--classpath", multiple=True, hidden=True)
@click.option("--plugins-path", multiple=True, hidden=True)
@click.option(
    "-z", "--zkConnString", "-p", "--zkBasePath", "-u", "--conf-uri", "elsewhere", hidden=True
)
@with_config
def flume(
    action: str,
    name: str,
    conf_file: Path | None,
    spec: Path | None,
    poll_interval: float,
    no_reload_conf: bool,
    properties: Sequence[str],
    strict: bool,
    ui: bool,
    conf: Sequence[str],
    jvm: Sequence[str],
    classpath: Sequence[str],
    plugins_path: Sequence[str],
    elsewhere: str | None,
    config: Config,
) -> None:
    """Run an agent of an Apache Flume configuration, or check one and print it as repaired.

    Flume's --conf (-c), -X, -C and --plugins-path are accepted, and have no effect.
    """
    if elsewhere is not None:
        raise _Refusal(
            "A configuration cannot come from ZooKeeper or a URI (-z, -p, -u). Put it in a file, "
            "and name that with -f."
        )
    if (file := conf_file or spec) is None or (conf_file and spec):
        raise click.UsageError("Give either -f FILE or --spec FILE.")
    ignored = {"--conf ": conf, "-X": jvm, "-C ": classpath, "--plugins-path ": plugins_path}
    for flag, values in ignored.items():
        for value in values:
            logger.info("%s%s is for Java, and is ignored.", flag, value)
    system = {key: value for key, _, value in (pair.partition("=") for pair in properties)}

    def read() -> AgentPlan:
        if spec:
            from pystorm.flume.dataflow import read_spec

            return read_spec(spec, name, strict=strict)
        return read_config(file, name, properties=system, strict=strict)

    try:
        check_name(name)
        plan = read()
    except PystormError as error:
        raise _Refusal(str(error)) from None
    for warning in plan.warnings:
        logger.warning("%s", warning)
    if action == "check":
        click.echo(plan.text, nl=False)
    else:
        from pystorm.cli.flume_run import run_agent

        run_agent(plan, file, read, None if no_reload_conf else poll_interval, ui, config)
