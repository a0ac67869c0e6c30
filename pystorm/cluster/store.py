"""A small tree of versioned records: the part of ZooKeeper that the cluster relies on."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import msgspec

from pystorm.storage.folder import Folder
from pystorm.topology.errors import PystormError

MAX_TRANSACTION_BYTES = 1_000_000
"""ZooKeeper refuses requests of 1 MiB, and does it by dropping the connection."""


class Conflict(Exception):
    """A record was not at the version that a transaction expected. Nothing was changed."""


class Unavailable(PystormError):
    """The store, or a daemon, cannot be reached. A change may or may not have been made."""


class Node(NamedTuple):
    data: bytes
    version: int


class Change(NamedTuple):
    path: str
    data: bytes | None
    """None deletes the record."""
    version: int | None
    """The version that the record must have; None if it must not exist."""
    ephemeral: bool = False
    """A new record lasts only as long as the session that made it."""


class Check(NamedTuple):
    path: str
    version: int


def check_size(steps: Iterable[Change | Check], limit: int) -> None:
    size = sum(len(s.path) + len(s.data or b"") + 100 for s in steps if isinstance(s, Change))
    if size > limit:
        raise PystormError(
            f"The topology's records take {size:,} bytes in ZooKeeper, and the limit is {limit:,}. "
            "Use fewer components, executors or workers."
        )


class Store(ABC):
    """One session. Paths are `/table/name`."""

    @abstractmethod
    def get(self, path: str) -> Node | None: ...

    @abstractmethod
    def children(self, path: str) -> list[str]: ...

    def commit(self, *steps: Change | Check) -> None:
        """Make all the changes, or raise `Conflict` and make none."""
        check_size(steps, MAX_TRANSACTION_BYTES)
        self._commit(*steps)

    @abstractmethod
    def _commit(self, *steps: Change | Check) -> None: ...

    @abstractmethod
    def watch(self, wake: Callable[[], None]) -> None:
        """Call `wake` when what was read may have changed. Readers must also look on a timer."""

    @abstractmethod
    def close(self) -> None: ...


class _Tree:
    def __init__(self, file: Path | None) -> None:
        self.file = file
        self.nodes: dict[str, Node] = {}
        self.owners: dict[str, Store] = {}
        self.lock = threading.Lock()
        self.watchers: list[Callable[[], None]] = []
        if file:
            try:
                self.nodes = msgspec.msgpack.decode(file.read_bytes(), type=dict[str, Node])
            except FileNotFoundError:
                pass
            except msgspec.DecodeError:
                raise PystormError(
                    f"{file} is damaged. Remove it, and submit the topologies again."
                ) from None


class EmbeddedStore(Store):
    """A store in this process's memory and, if given a file, on disk."""

    def __init__(self, file: Path | None = None) -> None:
        self._tree = _Tree(file)

    def another_session(self) -> "EmbeddedStore":
        other = EmbeddedStore()
        other._tree = self._tree
        return other

    def get(self, path: str) -> Node | None:
        with self._tree.lock:
            return self._tree.nodes.get(path)

    def children(self, path: str) -> list[str]:
        with self._tree.lock:
            parts = [known.rpartition("/") for known in self._tree.nodes]
        return sorted(name for parent, _, name in parts if parent == path)

    def _commit(self, *steps: Change | Check) -> None:
        tree = self._tree
        with tree.lock:
            nodes, owners = dict(tree.nodes), dict(tree.owners)
            for step in steps:
                node = nodes.get(step.path)
                if step.version != (node.version if node else None):
                    raise Conflict(step.path)
                if isinstance(step, Check):
                    continue
                if step.data is None:
                    nodes.pop(step.path, None)
                    owners.pop(step.path, None)
                else:
                    nodes[step.path] = Node(step.data, node.version + 1 if node else 0)
                    if step.ephemeral and not node:
                        owners[step.path] = self
            if tree.file:
                lasting = {path: node for path, node in nodes.items() if path not in owners}
                Folder(tree.file.parent).write(tree.file.name, msgspec.msgpack.encode(lasting))
            tree.nodes, tree.owners = nodes, owners
        for wake in tree.watchers:
            wake()

    def watch(self, wake: Callable[[], None]) -> None:
        self._tree.watchers.append(wake)

    def close(self) -> None:
        tree = self._tree
        with tree.lock:
            own = [path for path, owner in tree.owners.items() if owner is self]
            changes = [Change(path, None, tree.nodes[path].version) for path in own]
        self._commit(*changes)
