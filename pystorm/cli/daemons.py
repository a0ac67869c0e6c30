"""The commands that run until they are stopped."""

import logging
import signal
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from logging.handlers import RotatingFileHandler
from typing import Any

import click

from pystorm.cli.options import Config, with_config
from pystorm.cli.ui import serve_cluster_ui
from pystorm.cluster.daemon import join_zookeeper
from pystorm.cluster.keys import Keys, secret_file, store_secret
from pystorm.cluster.network import advertised_host, is_one_host
from pystorm.cluster.store import EmbeddedStore
from pystorm.topology.errors import PystormError
from pystorm.topology.settings import Settings, read_settings
from pystorm.worker.logs import log_to

logger = logging.getLogger("pystorm")

_DEV_SLOTS = range(6700, 6716)
_SECRET_POLL_SECS = 0.1


@click.command()
@with_config
def nimbus(config: Config) -> None:
    """Run a Nimbus. One leads, and any others stand by."""
    from pystorm_nimbus.daemon import Nimbus

    def start(settings: Settings, stack: ExitStack) -> None:
        daemon = Nimbus(config, *join_zookeeper(settings, may_found=True))
        stack.callback(daemon.close)
        logger.info("Nimbus is listening on %s.", daemon.address)

    _run("nimbus", config, start)


@click.command()
@with_config
def supervisor(config: Config) -> None:
    """Run this host's workers. They keep running when it stops, and it adopts them again."""
    from pystorm_supervisor.daemon import SupervisorDaemon

    def start(settings: Settings, stack: ExitStack) -> None:
        stack.callback(SupervisorDaemon(config, *join_zookeeper(settings, may_found=False)).close)

    _run("supervisor", config, start)


@click.command()
@with_config
def drpc(config: Config) -> None:
    """Take DRPC requests over HTTP. Each needs the token that `pystorm token` prints."""

    def start(settings: Settings, stack: ExitStack) -> None:
        _await_secret(settings)
        _serve_drpc(settings, config, stack)

    _run("drpc", config, start)


@click.command()
@with_config
def logviewer(config: Config) -> None:
    """Serve this host's logs over HTTP, with the UI's tokens and TLS settings."""
    from pystorm.ui.logviewer import logviewer_application
    from pystorm.ui.serving import HTTPServer, tls_context

    def start(settings: Settings, stack: ExitStack) -> None:
        _await_secret(settings)
        server = HTTPServer(
            logviewer_application(settings.log_folder, Keys()),
            settings.logviewer_host,
            [settings.logviewer_port],
            "logviewer.port and logviewer.host",
            tls_context(settings),
        )
        stack.callback(server.close)
        logger.info("The log viewer is listening on %s.", server.url)

    _run("logviewer", config, start)


@click.command()
@with_config
def ui(config: Config) -> None:
    """Serve the web UI, the REST API and /metrics. `pystorm token --link` signs a browser in."""

    def start(settings: Settings, stack: ExitStack) -> None:
        _await_secret(settings)
        serve_cluster_ui(config, config, stack)

    _run("ui", config, start)


@click.command("dev-cluster")
@with_config
def dev_cluster(config: Config) -> None:
    """Run Nimbus, a supervisor, DRPC and the UI, with no ZooKeeper. Topologies outlast restarts."""
    from pystorm_nimbus.daemon import Nimbus
    from pystorm_supervisor.daemon import SupervisorDaemon

    def start(settings: Settings, stack: ExitStack) -> None:
        if not secret_file().exists():
            store_secret()
        keys, store = Keys(), EmbeddedStore(settings.local_folder / "dev-cluster" / "store")
        own = {"supervisor.slots.ports": tuple(_DEV_SLOTS)} | config
        # The supervisor comes first, as its lock keeps a second dev-cluster away from the store.
        workers = SupervisorDaemon(own, store.another_session(), keys, tied=True)
        stack.callback(workers.close)
        workers.joined.wait()
        master = Nimbus(own, store, keys)
        stack.callback(master.close)
        _serve_drpc(settings, {"nimbus.seeds": [master.address]}, stack, any_port=True)
        serve_cluster_ui(config, {"nimbus.seeds": [master.address]}, stack, any_port=True)
        logger.info("The cluster is ready on %s. Try: pystorm jar FILE NAME", master.address)

    _run("dev-cluster", config, start)


def _await_secret(settings: Settings) -> None:
    if not secret_file().exists() and is_one_host(settings):
        logger.info("Waiting for Nimbus to make the secret, %s.", secret_file())
        while not secret_file().exists():
            time.sleep(_SECRET_POLL_SECS)


def _serve_drpc(
    settings: Settings, nimbus: Mapping[str, Any], stack: ExitStack, any_port: bool = False
) -> None:
    from pystorm.cluster.client import Client
    from pystorm.ui.drpc import DRPCServer

    server = DRPCServer(settings, stack.enter_context(Client(nimbus, config_file=None)), any_port)
    stack.callback(server.close)
    logger.info("DRPC is listening on %s/drpc.", server.url)


def _run(name: str, config: Config, start: Callable[[Settings, ExitStack], None]) -> None:
    settings = read_settings(config)
    advertised_host(settings)
    log_to(logging.StreamHandler(), settings.log_level, dated=True)
    try:
        settings.log_folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        path = settings.log_folder / f"{name}.log"
        file = RotatingFileHandler(path, "a", settings.log_max_bytes, settings.log_backups, "utf-8")
    except OSError as error:
        raise PystormError(f"{error.filename} cannot be written: {error.strerror}.") from None
    log_to(file, settings.log_level, dated=True, keep=True)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    with ExitStack() as stack:
        try:
            start(settings, stack)
            threading.Event().wait()
        except KeyboardInterrupt:
            logger.info("Stopping.")
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, signal.SIG_DFL)
