"""`pystorm dead-letters`."""

import json
from itertools import islice
from typing import Any

import click
import msgspec

from pystorm.cli.options import Config, as_json, with_config
from pystorm.cli.remote_letters import remote_shelves
from pystorm.cluster.describe import clock
from pystorm.engine.values import unpack
from pystorm.state.collection import Collection, HostOf
from pystorm.state.dead_letters import DeadLetter, DeadLetters
from pystorm.topology.errors import NotAlive, did_you_mean
from pystorm.topology.settings import read_settings

_TABLE_ROWS = 50
_CELL_CHARS = 300


@click.group("dead-letters")
def dead_letters() -> None:
    """Inspect, replay or delete the tuples that could not be processed."""


@dead_letters.command("list")
@click.argument("name")
@click.option(
    "--limit", type=click.IntRange(min=1), help=f"Default: {_TABLE_ROWS}; all with --json."
)
@as_json
@with_config
def list_letters(name: str, limit: int | None, as_json: bool, config: Config) -> None:
    """Show a topology's dead letters, oldest first. --json adds the tracebacks."""
    store, where, _ = _open(name, config)
    letters = islice(store.read_all(), limit or (None if as_json else _TABLE_ROWS))
    if as_json:
        click.echo("[", nl=False)
        for index, (letter, queued) in enumerate(letters):
            click.echo("," * bool(index) + "\n" + json.dumps(_as_dict(letter, queued)), nl=False)
        click.echo("\n]")
        return
    from pystorm.cli.tables import make_table, show

    rows = [
        (
            clock(letter.time),
            letter.component,
            letter.shown[:_CELL_CHARS],
            letter.error[:_CELL_CHARS] + " (to be replayed)" * queued,
        )
        for letter, queued in letters
    ]
    if rows:
        show(make_table(("time", "failed in", "values", "error"), rows))
    total = store.count()
    more = f" The first {len(rows)} are shown: see --limit and --json." * (total > len(rows))
    click.echo(f"{_letters(total)} in {where}.{more}")


@dead_letters.command()
@click.argument("name")
@with_config
def replay(name: str, config: Config) -> None:
    """Hand the dead letters back to the running topology, or to the next run of that name."""
    store, _, host_of = _open(name, config)
    moved = store.request_replay(host_of)
    click.echo(
        f"{_letters(moved)} will be replayed: at once if {name!r} is running, "
        "and otherwise when it next runs or is activated."
    )
    if stay := store.count() - moved:
        click.echo(f"That leaves {_letters(stay)}, such as records that never were tuples.")


@dead_letters.command()
@click.argument("name")
@with_config
def purge(name: str, config: Config) -> None:
    """Delete the dead letters."""
    click.echo(f"{_letters(_open(name, config)[0].purge())} deleted.")


def _open(name: str, config: Config) -> tuple[Collection, str, HostOf]:
    """This machine's letters and, if a cluster answers, those of its supervisors."""
    state = read_settings(config).state_store
    own = DeadLetters(state, name)
    remote, host_of = remote_shelves(name, config, required=not own.exists())
    if not remote and not own.exists():
        known = state.names()
        raise NotAlive(
            f"No topology named {name!r} has dead letters or state.{did_you_mean(name, known)}"
        )
    places = [own.url] * own.exists() + ["the cluster"] * bool(remote)
    return Collection([own, *remote]), " and ".join(places), host_of


def _letters(count: int) -> str:
    return f"{count:,} dead letter{'s' * (count != 1)}"


def _as_dict(letter: DeadLetter, queued: bool) -> dict[str, Any]:
    try:
        values = json.loads(msgspec.json.encode(unpack(letter.values)))
    except Exception:
        # JSON has no form for them, or they are of the topology's own classes.
        values = letter.shown
    fields = msgspec.structs.asdict(letter) | {"values": values, "replay_requested": queued}
    return {key: value for key, value in fields.items() if key not in ("shown", "direct_to")}
