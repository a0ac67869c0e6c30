"""The dead letters that supervisors keep, reached through Nimbus."""

from functools import partial
from typing import Any

import click

from pystorm.cli.options import Config
from pystorm.cluster.keys import secret_file
from pystorm.cluster.network import is_one_host
from pystorm.state.collection import HostOf, RemoteShelf
from pystorm.state.dead_letters import FileName, Shelf
from pystorm.topology.errors import NotAlive, PystormError
from pystorm.topology.settings import read_settings


def remote_shelves(name: str, config: Config, required: bool) -> tuple[list[Shelf], HostOf]:
    """None, if there is no cluster or it knows nothing of the name. Unless the cluster is
    `required`, not reaching it is only a warning."""
    elsewhere = not is_one_host(read_settings(config))
    try:
        client = config.client()
        click.get_current_context().call_on_close(client.close)
        supervisors = client.supervisors()
    except PystormError as error:
        if elsewhere or secret_file().exists():
            if required:
                raise
            click.echo(f"The cluster's dead letters are left out. {error}", err=True)
        return [], lambda file: None
    try:
        topology = client.describe(name)
    except NotAlive:
        topology = None
    state_url = topology["state_url"] if topology else config.own_state_url
    if not topology and not state_url and (past := client.call("past", name=name)):
        state_url = past["state_url"]

    def ask(supervisor: str, method: str, **arguments: Any) -> Any:
        return client.call("relay", supervisor=supervisor, method=method, arguments=arguments)

    shelves = {each.id: RemoteShelf(partial(ask, each.id), name, state_url) for each in supervisors}

    def host_of(file: FileName) -> Shelf | None:
        if not topology:
            return None
        return shelves.get(client.call("replaying_supervisor", name=name, file=str(file)))

    return [shelf for shelf in shelves.values() if topology or shelf.files()], host_of
