"""`pystorm token`, and starting the UI for the commands that serve it."""

import logging
import sys
import tempfile
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from secrets import token_hex
from typing import TYPE_CHECKING, Any

import click

from pystorm.cli.options import Config, with_config
from pystorm.cluster.keys import Keys, secret_file, store_secret
from pystorm.cluster.network import LOOPBACK, is_one_host
from pystorm.cluster.tickets import FULL, READ_ONLY, sign_in_link, site_url
from pystorm.topology.settings import Settings, read_settings

if TYPE_CHECKING:
    from pystorm.cluster.control import Control

logger = logging.getLogger("pystorm")

_USUAL_PORT = 8080


@click.command()
@click.option("--read-only", is_flag=True, help="One that can look, and change nothing.")
@click.option("--link", is_flag=True, help="Print a link that signs a browser in, once.")
@click.option("--url", help="Where the browser finds the UI, if not where it listens.")
@with_config
def token(read_only: bool, link: bool, url: str | None, config: Config) -> None:
    """Print the token that every HTTP request needs, as `Authorization: Bearer TOKEN`."""
    role = READ_ONLY if read_only else FULL
    if url and not (link and url.startswith(("http://", "https://"))):
        raise click.UsageError("--url goes with --link, as in --link --url https://HOST:PORT.")
    if link:
        url = url.rstrip("/") if url else _find_ui(read_settings(config))
        click.echo(sign_in_link(Keys(), url, role, time.time()))
    else:
        click.echo(Keys().token(role))


def serve_cluster_ui(
    config: Mapping[str, Any], nimbus: Mapping[str, Any], stack: ExitStack, any_port: bool = False
) -> None:
    from pystorm.cluster.client import Client

    keys, client = Keys(), stack.enter_context(Client(nimbus, config_file=None))
    url = _serve(config, client, keys, stack, any_port)
    logger.info("The UI is listening on %s. To sign in, run: pystorm token --link", url)
    # A link must stay out of logs, which people with less access can read.
    if sys.stderr.isatty():
        _print_link(keys, url)


def serve_local_ui(config: Mapping[str, Any], cluster: "Control", stack: ExitStack) -> None:
    if secret_file().exists() or is_one_host(read_settings(config)):
        if not secret_file().exists():
            store_secret()
        keys = Keys()
    else:
        # A secret kept here would be taken for that of the cluster in the settings.
        with tempfile.NamedTemporaryFile("w") as file:
            print(token_hex(32), file=file, flush=True)
            keys = Keys(Path(file.name))
    _print_link(keys, _serve(config, cluster, keys, stack, any_port=True))


def _serve(
    config: Mapping[str, Any], control: "Control", keys: Keys, stack: ExitStack, any_port: bool
) -> str:
    from pystorm.cli.drill_pages import add_drill_pages
    from pystorm.ui.application import application
    from pystorm.ui.serving import HTTPServer, tls_context
    from pystorm.ui.source import Source

    settings, app = read_settings(config), application(Source(control), keys)
    add_drill_pages(app, config)
    server = HTTPServer(
        app,
        settings.ui_host or LOOPBACK,
        [settings.ui_port] if settings.ui_port else [_USUAL_PORT, *[0] * any_port],
        "ui.port and ui.host",
        tls_context(settings),
    )
    stack.callback(server.close)
    url = _url(settings, server.port)
    if not settings.ui_port and server.port != _USUAL_PORT:
        with suppress(OSError):
            settings.local_folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            _note(settings).write_text(url)
            stack.callback(_note(settings).unlink, missing_ok=True)
    elif not settings.ui_port:
        with suppress(OSError):
            _note(settings).unlink()
    return url


def _note(settings: Settings) -> Path:
    """It tells where the latest UI went that found the usual port taken."""
    return settings.local_folder / "ui-url"


def _find_ui(settings: Settings) -> str:
    if not settings.ui_port:
        with suppress(OSError):
            return _note(settings).read_text()
    return _url(settings, settings.ui_port or _USUAL_PORT)


def _url(settings: Settings, port: int) -> str:
    host = settings.ui_host or LOOPBACK
    if host == "0.0.0.0":
        host = settings.hostname or LOOPBACK
    return site_url(host, port, bool(settings.ui_certificate))


def _print_link(keys: Keys, url: str) -> None:
    click.echo(f"Open the UI: {sign_in_link(keys, url, FULL, time.time())}", err=True)
