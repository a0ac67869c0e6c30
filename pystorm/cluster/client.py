"""Talks to a cluster, from one of its hosts or from a laptop that has its secret."""

import builtins
import getpass
import os
import socket
import sys
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from copy import copy
from pathlib import Path
from typing import Any, Self

import msgspec

from pystorm.cluster.control import Control, draft_record, patience
from pystorm.cluster.keys import Keys, NoSecret, secret_file
from pystorm.cluster.network import is_one_host, with_port
from pystorm.cluster.records import PYTHON, Failure, Status, SupervisorRecord
from pystorm.cluster.rpc import Connection, NotLeader, Unreachable
from pystorm.cluster.store import Unavailable
from pystorm.storage.store import local_path
from pystorm.topology.builder import Topology, check_topology
from pystorm.topology.errors import DRPCError, InvalidTopology, PystormError, TopologyFailed
from pystorm.topology.secret import Secret
from pystorm.topology.settings import check_config, for_topologies, read_config_file, read_settings
from pystorm.topology.validation import check_name

_POLL_SECS = 0.05
_ELECTION_SECS = 5.0


class Client(Control):
    """`config` is laid over the user's storm.yaml, or over `config_file`: None is no file."""

    def __init__(
        self,
        config: Mapping[str, Any] | None = None,
        config_file: str | os.PathLike[str] | None = "",
    ) -> None:
        from_file = {} if config_file is None else read_config_file(config_file)
        self._config = from_file | check_config(config, "the client's settings")
        self._settings = read_settings(self._config)
        if not secret_file().exists() and is_one_host(self._settings):
            raise Unreachable(
                f"{NoSecret()} If there is no cluster yet, start one with `pystorm dev-cluster`."
            )
        self._keys = Keys()
        self._outage_secs = 2 * self._settings.session_ms / 1000
        self._leader: Connection | None = None
        self._lock = threading.Lock()
        self._spares = deque[Client]()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._hang_up()
        while self._spares:
            self._spares.pop().close()

    def _hang_up(self) -> None:
        if self._leader:
            self._leader.close()
        self._leader = None

    def submit(
        self,
        name: str,
        topology: Topology | type[Topology],
        config: Mapping[str, Any] | None = None,
        *,
        project: str | os.PathLike[str] | None = None,
        requirements: str | os.PathLike[str] | None = None,
        timeout: float = 900,
        replace: bool = False,
        wait_secs: float | None = None,
        fresh: bool = False,
        from_savepoint: str | None = None,
        drop_state: Iterable[str] = (),
    ) -> str:
        """Ship the topology and its project, and return its id once it runs.

        If it cannot start, it is removed and `TopologyFailed` gives the remote error. The project
        is by default the one around the program's main file. With `replace`, a topology of that
        name drains for at most `wait_secs` and hands over its state, or stays if this one fails.
        """
        from pystorm.cluster import bundle

        check_name(name)
        above = check_config(config, "the submitted configuration") | {"topology.name": name}
        below = for_topologies(self.call("configuration")) | for_topologies(self._config)
        topology = check_topology(topology).with_config(below, above)
        waits = patience(wait_secs, timeout)
        draft = draft_record(name, topology, fresh, from_savepoint, drop_state)
        _check_for_cluster(topology, draft.plan.checkpointed)
        main = Path(getattr(sys.modules["__main__"], "__file__", "main")).absolute()
        installed = main.is_relative_to(sys.prefix)
        root = (
            Path(project)
            if project
            else bundle.find_project(Path.cwd() if installed else main.parent)
        )
        packed = bundle.pack(topology, root, Path(requirements) if requirements else None)
        draft = msgspec.structs.replace(draft, python=PYTHON)
        note = "from " + socket.gethostname()
        with suppress(KeyError, OSError):
            note += f", by {getpass.getuser()}"
        id, upgrades = self.call(
            "ship",
            timeout=300,
            draft=draft,
            bundle=packed,
            replicas=read_settings(topology.config, reveal=False).replicas,
            note=note,
            replace=waits if replace else None,
        )
        if upgrades:
            self._await_upgrade(name, id)
        elif problem := self._await_start(name, waits.start_secs):
            self.kill(name, wait_secs=0)
            raise TopologyFailed(problem)
        return str(id)

    def wait(self, name: str, timeout: float | None = None) -> dict[str, Any]:
        """Describe the topology once it has finished, or raise `TopologyFailed`."""
        for described in self._watch(name, timeout):
            if failure := described["failure"]:
                raise TopologyFailed(str(Failure(**failure)))
            if described["status"] == Status.FINISHED and not described["running"]:
                return described
        raise TimeoutError(f"Topology {name!r} is still running after {timeout} s.")

    def supervisors(self) -> builtins.list[SupervisorRecord]:
        return self.call("supervisors", builtins.list[SupervisorRecord])  # type: ignore[no-any-return]

    def call(self, method: str, result: Any = Any, /, **arguments: Any) -> Any:
        """Ask the leader. A call is made again only if it is known not to have been carried out."""
        with self._lock:
            began = named_at = time.monotonic()
            while True:
                try:
                    return self._try_each(method, result, arguments)
                except NotLeader as error:
                    # A standby that names a dead leader takes over once that one's session ends.
                    named_at = time.monotonic() if str(error) else named_at
                    named_secs = min(named_at - began, self._settings.session_ms / 1000)
                    if time.monotonic() - began > named_secs + _ELECTION_SECS:
                        raise Unavailable(
                            "Nimbus is running, but no instance leads. Check ZooKeeper."
                        ) from None
                    time.sleep(_POLL_SECS)

    def call_aside(
        self, method: str, result: Any, timeout: float | None, /, **arguments: Any
    ) -> Any:
        """Each thread that is waiting has a connection of its own."""
        try:
            spare = self._spares.pop()
        except IndexError:
            spare = copy(self)
            spare._leader, spare._lock, spare._spares = None, threading.Lock(), deque()
        try:
            return spare.call(method, result, timeout=timeout, **arguments)
        finally:
            self._spares.append(spare)

    def _call_tasks(self, method: str, secs: float | None, **arguments: Any) -> Any:
        if secs is None and "drpc.request.timeout.secs" in self._config:
            secs = self._settings.drpc_timeout_secs
        try:
            # Nimbus keeps the time, and its death cuts the connection.
            return self.call_aside(method, Any, None, secs=secs, **arguments)
        except Unavailable as error:
            if method == "drpc":
                raise DRPCError(DRPCError.SERVER_SHUTDOWN, str(error)) from None
            raise

    def _try_each(self, method: str, result: Any, arguments: Mapping[str, Any]) -> Any:
        tried: builtins.list[str] = []
        standby: Unavailable | None = None
        for first in self._addresses():
            address: str | None = first
            while address and address not in tried:
                tried.append(address)
                if self._leader is None or self._leader.address != address:
                    self._hang_up()
                    self._leader = Connection(self._keys, address)
                try:
                    return self._leader.call(method, result, **arguments)
                except NotLeader as error:
                    standby, address = error, str(error)
                except Unreachable:
                    address = None
        self._hang_up()
        raise standby or Unreachable(
            f"No Nimbus answers at {', '.join(tried) or 'the address in ZooKeeper'}. Start one, as "
            "with `pystorm dev-cluster`, or correct nimbus.seeds or storm.zookeeper.servers."
        )

    def _addresses(self) -> Iterator[str]:
        """The last leader, the seeds, and whom ZooKeeper names: of the two, only what is set."""
        settings, keys = self._settings, self._config.keys()
        by_zookeeper = bool(keys & {"storm.zookeeper.servers", "storm.zookeeper.port"})
        if self._leader:
            yield self._leader.address
        if not by_zookeeper or keys & {"nimbus.seeds", "nimbus.thrift.port"}:
            yield from (with_port(seed, settings.nimbus_port) for seed in settings.seeds)
        if by_zookeeper:
            from pystorm.cluster.tables import Tables
            from pystorm.cluster.zookeeper import ZooKeeperStore

            store = ZooKeeperStore(settings, self._keys, wait_secs=2)
            try:
                instances = Tables(store).nimbuses.all()
            finally:
                store.close()
            yield from instances


def _check_for_cluster(topology: Topology, checkpointed: bool) -> None:
    state = topology.config.get("storm.state.url")
    if checkpointed and isinstance(state, Secret):
        raise InvalidTopology(
            "Nimbus must know storm.state.url to place a topology with its state, so it cannot be "
            "a Secret. Give the store's credentials in the supervisors' environment."
        )
    if (
        isinstance(state, str)
        and local_path(state)
        and not state.startswith(("/", "~", "file:///"))
    ):
        raise InvalidTopology("On a cluster, storm.state.url must be an absolute path.")
    for id, declared in topology.declarations.items():
        try:
            declared.template.check_for_cluster()
        except PystormError as error:
            raise InvalidTopology(f"{id!r}: {error}") from None
