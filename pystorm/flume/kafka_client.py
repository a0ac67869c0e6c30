"""What the Kafka source and sink share: Java's client settings, as the connector's."""

from collections.abc import Mapping
from typing import Any

from pystorm.connectors.kafka.config import ClientConfig
from pystorm.connectors.kafka.topics import check_name
from pystorm.flume.keys import BadArgument
from pystorm.topology.errors import InvalidTopology


def security_keys(role: str) -> str:
    return f"kafka.{role}.ssl.* kafka.{role}.sasl.*"


def client(servers: str, given: Mapping[str, Any] | None, **settings: Any) -> ClientConfig:
    try:
        ClientConfig(servers)
    except InvalidTopology:
        raise BadArgument("servers", "must be host:port, or several with commas.") from None
    return ClientConfig(servers, {**settings, **(given or {})})


def topic_name(argument: str, name: str) -> str:
    try:
        return check_name(name)
    except InvalidTopology as error:
        raise BadArgument(argument, f"is wrong: {error}") from None
