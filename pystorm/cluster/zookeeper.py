"""The store on ZooKeeper."""

import logging
import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from kazoo import exceptions as errors
from kazoo.client import KazooClient, KazooState
from kazoo.handlers.threading import KazooTimeoutError, SequentialThreadingHandler
from kazoo.security import make_acl, make_digest_acl

from pystorm.cluster.keys import Keys, WrongSecret
from pystorm.cluster.network import is_loopback, with_port
from pystorm.cluster.store import Change, Check, Conflict, Node, Store, Unavailable
from pystorm.cluster.tables import TABLES
from pystorm.topology.errors import PystormError
from pystorm.topology.settings import Settings

_CALL_SECS = 5.0
_CONNECT_SECS = 1.5
_CACHE_SECS = 10.0
_SEAL_FORMAT = b"\x01"
_NONCE_BYTES = 12
_USER = "pystorm"
_CONFLICTS = errors.BadVersionError, errors.NodeExistsError, errors.NoNodeError


class _Handler(SequentialThreadingHandler):  # type: ignore[misc]
    """Gets kazoo away from a server whose host has gone silent."""

    _socket: socket.socket | None = None

    def create_connection(self, *arguments: Any, **options: Any) -> Any:
        # Its own timeout is the whole session, which one dead server would use up.
        self._socket = super().create_connection(*arguments, **options | {"timeout": _CONNECT_SECS})
        return self._socket

    def hang_up(self) -> None:
        """Only a ping can time out in kazoo, and every request puts the next ping off."""
        if self._socket:
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)


class _Seal:
    """ZooKeeper's login crosses the network in the clear, so ACLs alone keep nothing private."""

    def __init__(self, key: bytes) -> None:
        self._cipher = AESGCM(key)

    def close(self, path: str, data: bytes) -> bytes:
        nonce = os.urandom(_NONCE_BYTES)
        return _SEAL_FORMAT + nonce + self._cipher.encrypt(nonce, data, path.encode())

    def open(self, path: str, sealed: bytes) -> bytes:
        nonce, rest = sealed[1 : 1 + _NONCE_BYTES], sealed[1 + _NONCE_BYTES :]
        with suppress(InvalidTag, ValueError):
            return self._cipher.decrypt(nonce, rest, path.encode())
        raise PystormError(
            f"ZooKeeper's record {path} was not written with the cluster's secret. Find out who "
            "changed it, and delete it."
        )


class ZooKeeperStore(Store):
    """Reads are cached until a watch fires, so an idle cluster asks ZooKeeper next to nothing."""

    def __init__(
        self, settings: Settings, keys: Keys | None, wait_secs: float = _CALL_SECS
    ) -> None:
        logging.getLogger("kazoo").setLevel(logging.CRITICAL)
        self.servers = [
            with_port(host, settings.zookeeper_port) for host in settings.zookeeper_servers
        ]
        # Beneath the root, so that Apache Storm can share it while its topologies move over.
        self._root = f"/{settings.zookeeper_root.strip('/')}/pystorm".replace("//", "/")
        self._cache: dict[tuple[str, str], Any] = {}
        self._cached_at = time.monotonic()
        self._changes = 0
        self._lock = threading.Lock()
        self._watchers: list[Callable[[], None]] = []
        password = keys.zookeeper_password if keys else ""
        self._seal = _Seal(keys.record_key if keys else os.urandom(32))
        self._acl = [make_digest_acl(_USER, password, all=True)]
        self._client = KazooClient(
            ",".join(self.servers),
            timeout=settings.session_ms / 1000,
            auth_data=[("digest", f"{_USER}:{password}")],
            default_acl=self._acl,
            handler=_Handler(),
            connection_retry={"max_tries": -1, "max_delay": 0.5},
        )
        self._client.add_listener(self._forget)
        # Unlike start(), this goes on trying after the wait.
        if not self._client.start_async().wait(wait_secs):
            self.close()
            raise self._unreachable()

    def has_cluster(self) -> bool:
        try:
            return self._call(self._client.exists_async, self._root) is not None
        except WrongSecret:
            return True

    def prepare(self) -> None:
        """Make the tables. Only this secret's holders can read or change them."""
        parts = self._root.split("/")
        for depth in range(2, len(parts)):
            with suppress(errors.NodeExistsError):
                shared = "/".join(parts[:depth])
                if not self._call(self._client.exists_async, shared):
                    self._call(self._client.create_async, shared, acl=self._parent_acl())
        for path in (self._root, *(f"{self._root}/{table}" for table in TABLES)):
            with suppress(errors.NodeExistsError):
                self._call(self._client.create_async, path)

    def get(self, path: str) -> Node | None:
        return self._cached("get", path, self._fetch)  # type: ignore[no-any-return]

    def children(self, path: str) -> list[str]:
        return self._cached("children", path, self._list)  # type: ignore[no-any-return]

    def watch(self, wake: Callable[[], None]) -> None:
        self._watchers.append(wake)

    def close(self) -> None:
        self._client.stop()
        self._client.close()

    def _commit(self, *steps: Change | Check) -> None:
        transaction = self._client.transaction()
        for step in steps:
            path = self._root + step.path
            if isinstance(step, Check):
                transaction.check(path, step.version)
                continue
            sealed = self._seal.close(step.path, step.data or b"")
            if step.version is None:
                transaction.create(path, sealed, ephemeral=step.ephemeral)
                # ZooKeeper has no other way to check that a node is missing.
                if step.data is None:
                    transaction.delete(path)
            elif step.data is None:
                transaction.delete(path, step.version)
            else:
                transaction.set_data(path, sealed, step.version)
        try:
            self._carry_out(transaction)
        except Exception:
            # Waking the loops would have them repeat a lasting failure as fast as they can.
            self._forget(wake=False)
            raise
        # The watches may fire after the caller's next read.
        written = {step.path for step in steps if isinstance(step, Change)}
        self._drop(written | {path.rpartition("/")[0] for path in written})

    def _carry_out(self, transaction: Any) -> None:
        results = self._call(transaction.commit_async)
        # A transaction returns its errors, and the cause stands among those of rolled-back steps.
        for operation, result in zip(transaction.operations, results, strict=True):
            if isinstance(result, _CONFLICTS):
                raise Conflict(operation.path.removeprefix(self._root))
            if isinstance(result, errors.NoAuthError):
                raise self._refused()
        if failed := [result for result in results if isinstance(result, Exception)]:
            raise Unavailable(f"ZooKeeper refused a change: {failed!r}")

    def _parent_acl(self) -> Any:
        """Other clusters may make their own roots beside this one, but not delete it."""
        return [*self._acl, make_acl("world", "anyone", read=True, create=True)]

    def _cached(self, kind: str, path: str, read: Callable[[str], Any]) -> Any:
        if time.monotonic() - self._cached_at > _CACHE_SECS:
            self._forget(wake=False)
        with self._lock:
            if (kind, path) in self._cache:
                return self._cache[kind, path]
            changes = self._changes
        value = read(self._root + path)
        with self._lock:
            # Otherwise a watch fired meanwhile, and this may be the value from before it.
            if changes == self._changes:
                self._cache[kind, path] = value
        return value

    def _fetch(self, path: str) -> Node | None:
        try:
            data, stat = self._call(self._client.get_async, path, self._changed)
        except errors.NoNodeError:
            # A missing node takes no watch on its data, but its table takes one on its children.
            self._list(path.rpartition("/")[0])
            return self._fetch(path) if self._call(self._client.exists_async, path) else None
        return Node(self._seal.open(path.removeprefix(self._root), data or b""), stat.version)

    def _list(self, path: str) -> list[str]:
        try:
            return sorted(self._call(self._client.get_children_async, path, self._changed))
        except errors.NoNodeError:
            return []

    def _changed(self, event: Any) -> None:
        self._drop({(event.path or "").removeprefix(self._root)})

    def _drop(self, paths: set[str]) -> None:
        with self._lock:
            self._changes += 1
            for (kind, path), value in list(self._cache.items()):
                if path in paths or (value is None and path.rpartition("/")[0] in paths):
                    del self._cache[kind, path]
        for wake in self._watchers:
            wake()

    def _forget(self, state: object = None, wake: bool = True) -> None:
        with self._lock:
            self._changes += 1
            self._cache.clear()
            self._cached_at = time.monotonic()
        for watcher in self._watchers if wake else ():
            watcher()

    def _call(self, request: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        # A suspended client queues requests without limit, and a leader must stop leading.
        if self._client.state != KazooState.CONNECTED:
            raise self._unreachable()
        try:
            return request(*arguments, **options).get(timeout=_CALL_SECS)
        except errors.NoAuthError:
            raise self._refused() from None
        except KazooTimeoutError:
            self._client.handler.hang_up()
            raise self._unreachable() from None
        except (errors.ConnectionLoss, errors.SessionExpiredError, errors.SessionMovedError):
            raise self._unreachable() from None

    def _unreachable(self) -> Unavailable:
        how = ", as with `pystorm dev-zookeeper`" * all(map(is_loopback, self.servers))
        return Unavailable(
            f"ZooKeeper does not answer at {', '.join(self.servers)}. Start it{how}, or correct "
            "storm.zookeeper.servers."
        )

    def _refused(self) -> WrongSecret:
        return WrongSecret(f"ZooKeeper's {self._root}")
