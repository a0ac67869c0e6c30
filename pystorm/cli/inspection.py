"""The commands that look at a cluster."""

import json
import time
from contextlib import suppress
from itertools import count
from typing import Any

import click

from pystorm.cli.options import Config, as_json, with_config
from pystorm.cluster.describe import clock
from pystorm.cluster.messages import LogPiece
from pystorm.cluster.store import Unavailable
from pystorm.topology.errors import NotAlive, did_you_mean
from pystorm.ui.display import duration

_FOLLOW_SECS = 0.3
_EVENTS_SHOWN = 15


@click.command("list")
@as_json
@with_config
def list_topologies(as_json: bool, config: Config) -> None:
    """List the topologies, with their health."""
    with config.client() as client:
        topologies = client.list()
    if as_json:
        click.echo(json.dumps(topologies, indent=2))
    elif topologies:
        from pystorm.cli.tables import make_table, show

        columns = "name", "status", "health", ">tasks", ">workers", ">uptime_secs", "id"
        show(
            make_table(
                columns, ([each[name.lstrip(">")] for name in columns] for each in topologies)
            )
        )
    else:
        click.echo("No topologies running.")


@click.command()
@click.argument("name")
@as_json
@with_config
def describe(name: str, as_json: bool, config: Config) -> None:
    """Show a topology's health, checkpoints, components, workers, errors and history."""
    with config.client() as client:
        try:
            topology = client.describe(name)
        except NotAlive:
            if past := client.call("past", name=name):
                _show_past(past, as_json)
            raise
    if as_json:
        click.echo(json.dumps(topology, indent=2))
        return
    from pystorm.cli.tables import make_table, plain, show

    components, counts = topology["components"], ("emitted", "acked", "failed", "dead_letters")
    show(
        plain(
            "{id}  {status}, {health}, {guarantee}, up {uptime_secs} s".format_map(topology), "bold"
        ),
        *[plain(topology["cause"])] * bool(topology["cause"]),
        _checkpoints(topology),
        make_table(
            ("component", ">executors", ">tasks", *(f">{name}" for name in counts), ">p99"),
            (
                [
                    id,
                    each["executors"],
                    each["tasks"],
                    *(f"{each[name]:,}" for name in counts),
                    duration(each["latency_secs"]["p99"]),
                ]
                for id, each in components.items()
            ),
        ),
        make_table(
            ("worker", ">pid", "executors"),
            (
                [
                    f"{each['host']}:{each['port']}",
                    each["pid"] or "-",
                    " ".join(map(_executor, each["executors"])),
                ]
                for each in topology["workers"]
            ),
        ),
        *(
            plain(
                f"{id}, {error['count']:,} times, last at {clock(error['at'])}: {error['error']}",
                "red",
            )
            for id, each in components.items()
            for error in each["errors"][-3:]
        ),
        _history_table(topology["history"]),
    )


def _history_table(events: list[dict[str, Any]]) -> Any:
    from pystorm.cli.tables import make_table

    rows = ([clock(each["at"]), each["what"], each["detail"]] for each in events[-_EVENTS_SHOWN:])
    return make_table(("time", "event", "detail"), rows)


def _show_past(past: dict[str, Any], as_json: bool) -> None:
    from pystorm.cli.tables import show

    if as_json:
        click.echo(json.dumps(past, indent=2))
    else:
        show(
            *([_checkpoints(past)] if "guarantee" in past else []), _history_table(past["history"])
        )


def _checkpoints(topology: dict[str, Any]) -> Any:
    from pystorm.cli.tables import byte_count, plain

    lines = ["Guarantee: {guarantee}. {guarantee_reason}".format_map(topology)]
    if latest := topology["checkpoint"]:
        took = f", took {duration(latest['secs'])}" if latest["secs"] else ""
        size, age = byte_count(latest["size"]), f"{latest['age_secs']:,.1f} s old"
        lines.append(f"Checkpoint: {latest['number']}, {age}{took}, {size}")
        lines += [f"  {id!r} is at {shown}" for id, shown in latest["positions"].items()]
    if topology["checkpointed"]:
        lines += ["Checkpoint: none yet"] * (not latest) + [f"Rollbacks: {topology['rollbacks']}"]
    if state := topology.get("state"):
        lines.append(f"State: {state['url']}, seen by {', '.join(state['hosts']) or 'no host'}")
    lines += [f"Watermark of {id!r}: {clock(at)}" for id, at in topology["watermarks"].items()]
    return plain("\n".join(lines))


@click.command("get-errors")
@click.argument("name")
@as_json
@with_config
def get_errors(name: str, as_json: bool, config: Config) -> None:
    """Print each component's latest error, always as JSON."""
    with config.client() as client:
        topology = client.describe(name)
    latest = {
        id: error["traceback"] + error["error"]
        for id, each in topology["components"].items()
        for error in each["errors"][-1:]
    }
    report = {"Topology Name": name, "Comp-Errors": latest}
    if failure := topology["failure"]:
        report["Failure"] = failure["traceback"] + failure["message"]
    click.echo(json.dumps(report, indent=2))


@click.command()
@click.argument("name")
@click.option(
    "-i", "--interval", type=click.FloatRange(min=0.1), default=4, metavar="SECS", show_default=True
)
@click.option("-m", "--component", help="Only this one.")
@click.option("-w", "--watch", type=click.Choice(["emitted", "transferred"]), default="emitted")
@click.option("-n", "--times", type=click.IntRange(min=1), help="Stop after this many intervals.")
@as_json
@with_config
def monitor(
    name: str,
    interval: float,
    component: str | None,
    watch: str,
    times: int | None,
    as_json: bool,
    config: Config,
) -> None:
    """Print components' throughput at intervals. --json gives one object to a line."""
    from pystorm.cli.tables import make_table, show

    with config.client() as client, suppress(KeyboardInterrupt):
        before, then = client.describe(name)["components"], time.monotonic()
        if component is not None and component not in before:
            raise NotAlive(
                f"{name!r} has no component {component!r}.{did_you_mean(component, before)}"
            )
        for _ in range(times) if times else count():
            time.sleep(interval)
            after, now = client.describe(name)["components"], time.monotonic()
            rows = [
                {
                    "topology": name,
                    "component": id,
                    "parallelism": each["executors"],
                    watch: each[watch],
                    "per_sec": round(
                        max(each[watch] - before.get(id, each)[watch], 0) / (now - then)
                    ),
                }
                for id, each in after.items()
                if component in (None, id)
            ]
            before, then = after, now
            if as_json:
                click.echo("\n".join(map(json.dumps, rows)))
            else:
                columns = "topology", "component", ">parallelism", f">{watch}", ">per_sec"
                show(make_table(columns, (row.values() for row in rows)))


@click.command()
@click.argument("name")
@click.option("-f", "--follow", is_flag=True, help="Go on printing new lines.")
@click.option(
    "-n", "--lines", type=click.IntRange(min=1), default=100, help="How many of each worker's."
)
@with_config
def logs(name: str, follow: bool, lines: int, config: Config) -> None:
    """Print the logs of a topology's workers, from every host. They outlast the topology."""
    from pystorm.cli.tables import printable

    positions: dict[str, dict[int, tuple[int, int]]] = {}
    with config.client() as client, suppress(KeyboardInterrupt):
        while True:
            pieces = []
            for supervisor in client.supervisors():
                arguments = {
                    "name": name,
                    "lines": lines,
                    "positions": positions.get(supervisor.id, {}),
                }
                try:
                    found = client.call(
                        "relay",
                        list[LogPiece],
                        supervisor=supervisor.id,
                        method="read_logs",
                        arguments=arguments,
                    )
                except Unavailable as error:
                    click.echo(f"{supervisor.host}: {error}", err=True)
                    continue
                positions[supervisor.id] = {piece.port: piece.position for piece in found}
                pieces += [(supervisor.host, piece) for piece in found]
            if not pieces:
                client.describe(name)
            latest = max((piece.run for _, piece in pieces), default=None)
            for host, piece in pieces:
                for line in piece.text.splitlines() if piece.run == latest else ():
                    click.echo(f"{host}:{piece.port} | {printable(line)}")
            if not follow:
                return
            time.sleep(_FOLLOW_SECS)


def _executor(executor: dict[str, Any]) -> str:
    first, last = executor["tasks"][0], executor["tasks"][-1]
    return f"{executor['component']}[{first}{f'-{last}' * (last != first)}]"
