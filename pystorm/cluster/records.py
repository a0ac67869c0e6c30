"""The records in the store: what should run, and where."""

from enum import StrEnum
from typing import Generic, TypeVar

import msgspec
from msgspec import Struct

from pystorm.cluster.store import Change, Store
from pystorm.topology.plan import Plan

T = TypeVar("T")

Executor = tuple[int, int]
"""Its first and last task."""


class Status(StrEnum):
    ACTIVE = "ACTIVE"
    INACTIVE = "INACTIVE"
    REBALANCING = "REBALANCING"
    KILLED = "KILLED"
    FINISHED = "FINISHED"
    FAILED = "FAILED"


class Failure(Struct, frozen=True):
    """Why a topology cannot go on."""

    message: str
    traceback: str = ""


class Rebalance(Struct, frozen=True):
    workers: int
    parallelism: dict[str, int]
    then: Status


class TopologyRecord(Struct, frozen=True):
    name: str
    id: str
    status: Status
    plan: Plan
    workers: int
    timeout_secs: float
    submitted_at: float
    drain_until: float | None = None
    rebalance: Rebalance | None = None
    failure: Failure | None = None
    assignments_made: int = 0


class Slot(Struct, frozen=True, order=True):
    supervisor: str
    port: int


class Placement(Struct, frozen=True):
    slot: Slot
    executors: tuple[Executor, ...]


class Assignment(Struct, frozen=True):
    topology_id: str
    version: int
    workers: tuple[Placement, ...]


class SupervisorRecord(Struct, frozen=True):
    id: str
    host: str
    ports: tuple[int, ...]


class Table(Generic[T]):
    """The records of one kind, by name. A change succeeds only on the version last read."""

    def __init__(self, store: Store, path: str, kind: type[T]) -> None:
        self._store = store
        self._path = path
        self._decode = msgspec.json.Decoder(kind).decode
        self._seen: dict[str, tuple[bytes, int, T]] = {}

    def get(self, name: str) -> T | None:
        node = self._store.get(f"{self._path}/{name}")
        if node is None:
            self._seen.pop(name, None)
            return None
        seen = self._seen.get(name)
        record = seen[2] if seen and seen[0] == node.data else self._decode(node.data)
        self._seen[name] = node.data, node.version, record
        return record

    def all(self) -> dict[str, T]:
        names = self._store.children(self._path)
        self._seen = {name: self._seen[name] for name in names if name in self._seen}
        return {name: record for name in names if (record := self.get(name)) is not None}

    def put(self, name: str, record: T | None) -> Change:
        """The change that writes the record, or deletes it if it is None."""
        seen = self._seen.get(name)
        data = None if record is None else msgspec.json.encode(record)
        return Change(f"{self._path}/{name}", data, seen[1] if seen else None)


class Records:
    """One reader's view of the store. Topologies and their assignments go by topology name."""

    def __init__(self, store: Store) -> None:
        self.commit = store.commit
        self.topologies = Table(store, "/topologies", TopologyRecord)
        self.assignments = Table(store, "/assignments", Assignment)
        self.supervisors = Table(store, "/supervisors", SupervisorRecord)
