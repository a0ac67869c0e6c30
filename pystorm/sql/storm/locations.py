"""What a table's LOCATION and TBLPROPERTIES say, and the spout and the sink that follow from it."""

import codecs
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import inf
from typing import Any, Protocol
from urllib.parse import unquote

import pyarrow as pa

from pystorm.formats.typed import Column
from pystorm.formats.typed_formats import Format
from pystorm.sql.errors import SqlError, warn
from pystorm.storage.store import local_path
from pystorm.topology.components import Bolt, Spout
from pystorm.topology.errors import PystormError, did_you_mean

DELETED = "$deleted"
"""The last field of upserts that can be withdrawn. It is true when the row's key has no value."""

_ASKING_SECS = 2
_FETCH_BYTES = 2 << 20
_NEW_FORM = "'kafka://topic?bootstrap-servers=host:9092'"
_URL = re.compile(r"([a-z][a-z0-9+.-]*)://(.*?)(?:\?([\w.-]+=[^/]*))?", re.IGNORECASE | re.DOTALL)
_KEY_TYPES = {
    "Short": ("int16", "SMALLINT"),
    "Int": ("int32", "INT"),
    "Integer": ("int32", "INT"),
    "Long": ("int64", "BIGINT"),
    "Float": ("float", "REAL"),
    "Double": ("double", "DOUBLE"),
    "String": ("string", "VARCHAR"),
    "ByteArray": ("binary", "VARBINARY"),
    "ByteBuffer": ("binary", "VARBINARY"),
    "Bytes": ("binary", "VARBINARY"),
}
_ALWAYS_SAFER = {"acks", "retries", "enable.idempotence", "enable.auto.commit"}
_USED_HERE = {"bootstrap.servers", "group.id", "auto.offset.reset"}


class Location(Protocol):
    @property
    def finite(self) -> bool: ...

    def spout_class(self) -> Any: ...

    def spout_options(self) -> dict[str, Any]:
        """For that class, after the columns and the format."""

    def sink(self, columns: Sequence[Column], format: Format, key: str | None) -> Bolt: ...


@dataclass(frozen=True)
class Url:
    scheme: str
    path: str
    options: Mapping[str, str]

    @classmethod
    def parse(cls, text: str) -> "Url":
        if not (found := _URL.fullmatch(text.strip())):
            raise SqlError(f"A LOCATION is a URL, such as {_NEW_FORM} or 'file:///data/orders'.")
        scheme, schemes = found[1].lower(), ("kafka", "file", "hdfs")
        if scheme not in schemes:
            hint = did_you_mean(scheme, schemes) or " Use kafka://, file:// or hdfs://."
            raise SqlError(f"The scheme {scheme!r} is unknown.{hint}")
        pairs = (pair.partition("=") for pair in (found[3] or "").split("&") if pair)
        return cls(scheme, unquote(found[2]), {key: unquote(value) for key, _, value in pairs})

    @property
    def zookeeper(self) -> str | None:
        """Storm 1 named its address in the place of the topic."""
        is_old = self.scheme == "kafka" and "topic" in self.options
        return self.path.partition("/")[0] if is_old else None

    def check_options(self, *known: str) -> None:
        for name in self.options.keys() - known:
            hint = did_you_mean(name, known) or f" It takes {', '.join(known)}."
            raise SqlError(f"A {self.scheme}:// LOCATION has no option {name!r}.{hint}")

    def flag(self, name: str, default: bool) -> bool:
        if (value := self.options.get(name, str(default)).lower()) not in ("true", "false"):
            raise SqlError(f"The LOCATION's {name} must be true or false, not {value!r}.")
        return value == "true"


class Files:
    def __init__(self, url: Url) -> None:
        url.check_options("follow", "header", "encoding", "roll-secs")
        self.finite = not url.flag("follow", False)
        if not url.path:
            raise SqlError("The LOCATION has no path.")
        self.follows_lines = not self.finite and url.scheme == "file"
        if url.scheme == "hdfs":
            self.path = f"hdfs://{url.path}"
        else:
            self.path = str(local_path(re.sub("^localhost/", "/", url.path)))
        try:
            name = url.options.get("encoding", "utf-8").strip('"')
            self._encoding = codecs.lookup(name).name.removesuffix("-sig")
        except LookupError:
            raise SqlError(f"The LOCATION's encoding {name!r} is unknown.") from None
        if self._encoding != "utf-8" and self.follows_lines:
            raise SqlError("Only UTF-8 files can be followed.")
        roll = url.options.get("roll-secs", "60")
        if not re.fullmatch(r"\d*\.?\d+", roll, re.ASCII) or not float(roll):
            raise SqlError(f"The LOCATION's roll-secs must be a number above 0, not {roll!r}.")
        self._roll_secs = float(roll)

    def size(self) -> float:
        """Infinite if there is no telling, as of a pipe or of what is compressed."""
        from pystorm.connectors.files.content import is_compressed
        from pystorm.connectors.files.listing import list_files

        if not self.finite or self.path.startswith("hdfs://"):
            return inf
        try:
            sizes = (
                path.stat().st_size if path.is_file() and not is_compressed(path) else inf
                for path in list_files(self.path)
            )
            return sum(sizes)
        except OSError:
            return inf

    def spout_class(self) -> type[Spout]:
        from pystorm.connectors.files.tables import FileTableSpout

        return FileTableSpout

    def spout_options(self) -> dict[str, Any]:
        return {"pattern": self.path, "follow": not self.finite, "encoding": self._encoding}

    def sink(self, columns: Sequence[Column], format: Format, key: str | None) -> Bolt:
        from pystorm.connectors.files.tables import FileTableSink

        if re.search(r"[*?]", self.path):
            raise SqlError(f"A sink is a folder, and {self.path!r} is a pattern.")
        if self._encoding != "utf-8":
            raise SqlError("A sink writes UTF-8. Take the encoding out of its LOCATION.")
        return FileTableSink(self.path, columns, format, self._roll_secs)


class Topic:
    def __init__(
        self, url: Url, properties: Mapping[str, Any], known_servers: Mapping[str | None, Any]
    ) -> None:
        """`known_servers` are those that the script's tables give for each ZooKeeper."""
        from pystorm.connectors.kafka.config import ClientConfig
        from pystorm.connectors.kafka.properties import client_settings, with_secret
        from pystorm.connectors.kafka.topics import check_name

        url.check_options("bootstrap-servers", "bootstrap-hosts", "topic", "follow")
        self.finite = not url.flag("follow", True)
        self.topic = url.options["topic"] if url.zookeeper else url.path.rstrip("/")
        self._producer, self._consumer = (properties.get(k, {}) for k in ("producer", "consumer"))
        servers = (
            url.options.get("bootstrap-servers")
            or url.options.get("bootstrap-hosts")
            or servers_in(properties)
            or (url.zookeeper and known_servers.get(url.zookeeper))
        )
        if not servers:
            raise SqlError(
                "The LOCATION names no broker. Write it as "
                f"'kafka://{self.topic}?bootstrap-servers=host:9092'."
            )
        check_name(self.topic)
        self.servers, self.clients = with_secret(servers), {}
        for role, given in ("producer", self._producer), ("consumer", self._consumer):
            self.clients[role], ignored = client_settings(given)
            ClientConfig(self.servers, self.clients[role])
            quiet = _ALWAYS_SAFER | _USED_HERE
            if ignored := [k for k in ignored if k not in quiet and not k.endswith("serializer")]:
                warn(f"The {role} properties {ignored} of topic {self.topic!r} have no effect.")
        self._start = self._consumer.get("auto.offset.reset", "earliest")
        if self._start not in ("earliest", "latest"):
            raise SqlError("auto.offset.reset must be earliest or latest.")
        self._serializer = _serializer(self._producer.get("key.serializer"))

    def is_missing(self) -> bool:
        """False if there is no telling from here: workers may have another network, or secrets."""
        import asyncio

        from pystorm.connectors.kafka.cluster import Cluster
        from pystorm.connectors.kafka.config import ClientConfig

        async def ask() -> bool:
            cluster = Cluster(ClientConfig(self.servers, self.clients["producer"]))
            try:
                return not await asyncio.wait_for(cluster.leaders([self.topic]), _ASKING_SECS)
            finally:
                await cluster.close()

        try:
            return asyncio.run(ask())
        except (OSError, PystormError):
            return False

    def spout_class(self) -> type[Spout]:
        from pystorm.connectors.kafka.tables import TopicSpout

        return TopicSpout

    def spout_options(self) -> dict[str, Any]:
        return {
            "topics": self.topic,
            "bootstrap_servers": self.servers,
            "group_id": self._consumer.get("group.id"),
            "start": self._start,
            "until_end": self.finite,
            "client_config": {"max_partition_fetch_bytes": _FETCH_BYTES} | self.clients["consumer"],
        }

    def sink(self, columns: Sequence[Column], format: Format, key: str | None) -> Bolt:
        from pystorm.connectors.kafka.tables import Key, TopicSink

        [column] = (each for each in columns if each.name == key)
        alias, label = _KEY_TYPES[self._serializer or _usual_serializer(column.type)]
        written_as = Column(column.name, pa.type_for_alias(alias), f"a key of type {label}")
        return TopicSink(
            *(columns, format, Key(column, written_as), DELETED),
            topic=self.topic,
            bootstrap_servers=self.servers,
            client_config=self.clients["producer"],
        )


def servers_in(properties: Mapping[str, Any]) -> Any:
    given = (properties.get(role, {}).get("bootstrap.servers") for role in ("producer", "consumer"))
    return next(filter(None, given), None)


def _serializer(label: object) -> str | None:
    if label is None:
        return None
    name, known = str(label).rpartition(".")[2], [f"{each}Serializer" for each in _KEY_TYPES]
    if name not in known:
        hint = did_you_mean(name, known) or f" These are: {', '.join(known)}."
        raise SqlError(f"The key.serializer {name!r} is not supported.{hint}")
    return name.removesuffix("Serializer")


def _usual_serializer(kind: Any) -> str:
    if pa.types.is_integer(kind):
        return "Long" if kind == pa.int64() else "Int"
    return {pa.float32(): "Float", pa.float64(): "Double", pa.binary(): "Bytes"}.get(kind, "String")
