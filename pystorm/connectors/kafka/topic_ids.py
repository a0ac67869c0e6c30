"""Version 10 of the metadata request, the first that tells topics' ids. aiokafka stops at 5."""

from collections.abc import Collection
from typing import Any

from aiokafka.protocol.api import Request, RequestStruct, Response
from aiokafka.protocol.types import (
    Boolean,
    CompactArray,
    CompactString,
    Int16,
    Int32,
    Int64,
    Schema,
)

from pystorm.connectors.kafka.cluster import Cluster

_TEXT, _NODES = CompactString("utf-8"), CompactArray(Int32)
_ID = ("id_high", Int64), ("id_low", Int64)


def _list_of(*fields: tuple[str, Any]) -> Any:
    return CompactArray(*fields, tagged_fields=())


class _Answer(Response):  # type: ignore[misc]
    API_KEY, API_VERSION = 3, 10
    _BROKERS = _list_of(("node", Int32), ("host", _TEXT), ("port", Int32), ("rack", _TEXT))
    _PARTITIONS = _list_of(
        ("error_code", Int16),
        *((name, Int32) for name in ("index", "leader", "epoch")),
        *((name, _NODES) for name in ("replicas", "in_sync", "offline")),
    )
    _TOPICS = _list_of(
        ("error_code", Int16),
        ("name", _TEXT),
        *_ID,
        ("internal", Boolean),
        ("partitions", _PARTITIONS),
        ("operations", Int32),
    )
    SCHEMA = Schema(
        ("throttle_ms", Int32),
        ("brokers", _BROKERS),
        ("cluster", _TEXT),
        ("controller", Int32),
        ("topics", _TOPICS),
        ("operations", Int32),
        tagged_fields=(),
    )


class _Question(RequestStruct):  # type: ignore[misc]
    API_KEY, API_VERSION, RESPONSE_TYPE = 3, 10, _Answer
    SCHEMA = Schema(
        ("topics", _list_of(*_ID, ("name", _TEXT))),
        *((name, Boolean) for name in ("create", "cluster_operations", "topic_operations")),
        tagged_fields=(),
    )


class _Request(Request[_Question]):  # type: ignore[misc]
    API_KEY = 3

    def __init__(self, topics: Collection[str]) -> None:
        self._topics = topics

    def build(self, kind: Any) -> Any:
        return kind([(0, 0, topic) for topic in self._topics], False, False, False)


async def topic_ids(cluster: Cluster, topics: Collection[str]) -> dict[str, int]:
    """Half of each id, which is enough to tell a topic from an earlier one of its name."""
    try:
        answer = await cluster.ask_any(_Request(topics))
    except NotImplementedError:  # Before Kafka 2.8, topics have none.
        return {}
    return {name: low for code, name, _, low, *_ in answer.topics if low and not code}
