"""`pystorm local`."""

import logging
import os
import re
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import click

from pystorm.cli import local_runs
from pystorm.cli.loader import load_topology
from pystorm.cli.options import Config, WithFileArguments, with_config, with_start
from pystorm.cli.signals import catch_signals
from pystorm.local.cluster import LocalCluster
from pystorm.state.dead_letters import DeadLetters
from pystorm.topology.builder import Topology
from pystorm.topology.errors import NotAlive, PystormError
from pystorm.topology.settings import read_settings

logger = logging.getLogger("pystorm")

_LOOK_SECS = 0.1
_INTERRUPTED = 130


def with_run_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Adds the options that `run_locally` takes by their names."""
    secs = click.FloatRange(min=0)
    for option in (
        click.option("--local-ttl", type=secs, metavar="SECS", help="Drain after this."),
        click.option(
            "--debug", is_flag=True, help="One process and no timeouts, so breakpoint() works."
        ),
        click.option("--ui", is_flag=True, help="Serve the web UI, and print a link to it."),
        click.option(
            "--workers", type=click.IntRange(min=1), help="Processes. Default: one per core."
        ),
    ):
        command = option(command)
    return command


@click.command(cls=WithFileArguments)
@click.argument("file", type=click.Path(path_type=Path))
@click.argument("name", required=False)
@with_run_options
@with_start
@with_config
def local(file: Path, **options: Any) -> None:
    """Run a topology on this machine until it ends or is stopped.

    Arguments after -- reach FILE as sys.argv[1:]. A run resumes from the last checkpoint of the
    same NAME, and shares its dead letters.
    """
    topology = load_topology(file, click.get_current_context().meta["file_arguments"])
    run_locally(topology, file, **options)


def run_locally(
    topology: Topology,
    file: Path,
    name: str | None,
    workers: int | None,
    ui: bool,
    debug: bool,
    local_ttl: float | None,
    start: dict[str, Any],
    config: Config,
    brief: bool = False,
) -> None:
    """A `brief` run stays in this process, as it would take longer to start another."""
    if name is None and (start["from_savepoint"] is not None or start["drop_state"]):
        raise PystormError("A run with no NAME starts empty. Give the name whose state is meant.")
    overrides = config.overrides | ({"topology.workers": workers} if workers else {})
    if brief := brief and "topology.workers" not in overrides:
        overrides |= {"topology.workers": 1}
    if debug:
        overrides |= {"topology.workers": 1, "topology.enable.message.timeouts": False}
    topology = topology.with_config({"topology.workers": cores(), **config}, overrides)
    settings = read_settings(topology.config)
    logging.getLogger().setLevel(settings.log_level.upper())
    if name:
        # So that `dead-letters` can tell a run that left none from a mistyped name.
        DeadLetters(settings.state_store, name).create()
    stem = re.sub(r"[^A-Za-z0-9_-]", "_", file.stem)[:40]
    with ExitStack() as stack:
        if name:
            stack.enter_context(local_runs.named(name))
        else:
            name = f"{stem}-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
            if topology.plan().checkpointed:
                stack.enter_context(local_runs.unnamed(name, settings.state_url_in_full))
        view = None
        if sys.stderr.isatty() and not (debug or brief):
            from pystorm.cli.live import LiveView

            view = stack.enter_context(LiveView())
        output = view.worker_output if view else None
        cluster = stack.enter_context(LocalCluster(processes=not (debug or brief), _output=output))
        if ui:
            from pystorm.cli.ui import serve_local_ui

            serve_local_ui(config, cluster, stack)
        signals = catch_signals()
        cluster.submit(name, topology, **start)
        outcome = _watch(cluster, name, signals, local_ttl, view.show if view else None)
    if signals and outcome["finite"] and outcome["status"] != "FINISHED":
        logger.warning("Stopped before the end of the input.")
        sys.exit(_INTERRUPTED)


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _watch(
    cluster: LocalCluster,
    name: str,
    signals: list[int],
    ttl_secs: float | None,
    show: Callable[[dict[str, Any]], None] | None,
) -> dict[str, Any]:
    stop_at = time.monotonic() + (float("inf") if ttl_secs is None else ttl_secs)
    obeyed = 0
    while True:
        with suppress(TimeoutError):
            outcome = cluster.wait(name, _LOOK_SECS)
            if show:
                show(outcome)
            return outcome
        with suppress(NotAlive):
            if (asked := len(signals) + (time.monotonic() >= stop_at)) > obeyed:
                obeyed = asked
                logger.info(
                    "Draining. Press Ctrl-C to stop at once." if asked == 1 else "Stopping."
                )
                cluster.kill(name, wait_secs=None if asked == 1 else 0, block=False)
            if show:
                show(cluster.call("describe", name=name))  # This does not wait on the store.
