"""A small tree of versioned records: the part of ZooKeeper that the cluster relies on."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple


class Conflict(Exception):
    """A record was not at the version that a transaction expected. Nothing was changed."""


class Node(NamedTuple):
    data: bytes
    version: int


class Change(NamedTuple):
    path: str
    data: bytes | None
    """None deletes the record."""
    version: int | None
    """The version that the record must have; None if it must not exist."""


class Store(ABC):
    @abstractmethod
    def get(self, path: str) -> Node | None: ...

    @abstractmethod
    def children(self, path: str) -> list[str]: ...

    @abstractmethod
    def commit(self, *changes: Change) -> None:
        """Make all the changes, or raise `Conflict` and make none."""

    @abstractmethod
    def watch(self, wake: Callable[[], None]) -> None:
        """Call `wake` when anything may have changed. Readers must also look on a timer."""


class EmbeddedStore(Store):
    """A store in this process's memory."""

    def __init__(self) -> None:
        self._nodes: dict[str, Node] = {}
        self._lock = threading.Lock()
        self._watchers: list[Callable[[], None]] = []

    def get(self, path: str) -> Node | None:
        with self._lock:
            return self._nodes.get(path)

    def children(self, path: str) -> list[str]:
        with self._lock:
            parts = [known.rpartition("/") for known in self._nodes]
        return sorted(name for parent, _, name in parts if parent == path)

    def commit(self, *changes: Change) -> None:
        with self._lock:
            for path, _, version in changes:
                node = self._nodes.get(path)
                if version != (node and node.version):
                    raise Conflict(path)
            for path, data, version in changes:
                if data is None:
                    self._nodes.pop(path, None)
                else:
                    self._nodes[path] = Node(data, 0 if version is None else version + 1)
        for wake in self._watchers:
            wake()

    def watch(self, wake: Callable[[], None]) -> None:
        self._watchers.append(wake)
