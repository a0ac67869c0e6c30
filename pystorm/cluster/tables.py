"""Typed access to the records in a store."""

import zlib
from typing import Generic, TypeVar
from urllib.parse import quote, unquote

import msgspec

from pystorm.cluster.records import (
    Assignment,
    History,
    NimbusRecord,
    Retired,
    SupervisorRecord,
    TopologyRecord,
)
from pystorm.cluster.store import Change, Store
from pystorm.topology.errors import PystormError

T = TypeVar("T")

FORMAT = 1
"""A record is this byte and then compressed JSON. Readers skip fields that they do not know."""
TABLES = ("topologies", "assignments", "retired", "history", "supervisors", "nimbuses", "election")


class Table(Generic[T]):
    """The records of one kind, by name. A change succeeds only on the version last read."""

    def __init__(self, store: Store, table: str, kind: type[T], ephemeral: bool = False) -> None:
        self._store = store
        self._table = f"/{table}"
        self._ephemeral = ephemeral
        self._decode = msgspec.json.Decoder(kind).decode
        self._seen: dict[str, tuple[bytes, int, T]] = {}

    def get(self, name: str) -> T | None:
        node = self._store.get(self.path(name))
        if node is None:
            self._seen.pop(name, None)
            return None
        seen = self._seen.get(name)
        if seen and seen[0] == node.data:
            record = seen[2]
        elif node.data[:1] == bytes([FORMAT]):
            record = self._decode(zlib.decompress(node.data[1:]))
        else:
            raise PystormError(f"The record {self.path(name)} was written by a later pystorm.")
        self._seen[name] = node.data, node.version, record
        return record

    def all(self) -> dict[str, T]:
        names = list(map(unquote, self._store.children(self._table)))
        self._seen = {name: self._seen[name] for name in names if name in self._seen}
        return {name: record for name in names if (record := self.get(name)) is not None}

    def version(self, name: str) -> int | None:
        return self._seen[name][1] if name in self._seen else None

    def put(self, name: str, record: T | None) -> Change:
        """The change that writes the record, or deletes it if it is None."""
        data = None if record is None else bytes([FORMAT]) + zlib.compress(self._encode(record))
        return Change(self.path(name), data, self.version(name), self._ephemeral)

    def claim(self, name: str, record: T) -> list[Change]:
        """The changes that make an ephemeral record this session's, whoever had it."""
        fresh = self.put(name, record)._replace(version=None)
        return [fresh] if self.get(name) is None else [self.put(name, None), fresh]

    def path(self, name: str) -> str:
        return f"{self._table}/{quote(name, safe='')}"

    def _encode(self, record: T) -> bytes:
        """One record that cannot be read would stop every daemon, and nobody could delete it."""
        text = msgspec.json.encode(record)
        try:
            self._decode(text)
        except msgspec.ValidationError as error:
            raise PystormError(
                f"The record cannot be stored: {error}. Is a setting infinite or NaN?"
            ) from None
        return text


class Tables:
    """One thread's view of the store. A topology's records go by its name."""

    def __init__(self, store: Store) -> None:
        self.commit = store.commit
        self.topologies = Table(store, "topologies", TopologyRecord)
        self.assignments = Table(store, "assignments", Assignment)
        self.retired = Table(store, "retired", Retired)
        self.history = Table(store, "history", History)
        self.supervisors = Table(store, "supervisors", SupervisorRecord, ephemeral=True)
        self.nimbuses = Table(store, "nimbuses", NimbusRecord, ephemeral=True)
        self.leader = Table(store, "election", NimbusRecord, ephemeral=True)

    def assigned(self) -> dict[str, tuple[TopologyRecord, Assignment]]:
        """The two are read apart, so an assignment may be of a topology that has been replaced."""
        topologies, assignments = self.topologies.all(), self.assignments.all()
        return {
            name: (topologies[name], assignment)
            for name, assignment in assignments.items()
            if name in topologies and topologies[name].id == assignment.topology_id
        }

    def codes(self) -> set[str]:
        """Those that run, and those that an upgrade or a rollback may call for."""
        return {
            each.code for record in self.topologies.all().values() for each in record.versions()
        }


LEADER = "leader"
EPOCH_PATH = "/election/epoch"
