"""What the Kafka source and sink share: Java's client settings, as the connector's."""

from collections.abc import Mapping
from typing import Any, Literal

from pystorm.connectors.kafka.config import ClientConfig
from pystorm.connectors.kafka.properties import client_settings
from pystorm.connectors.kafka.topics import check_name
from pystorm.flume.keys import BadArgument
from pystorm.topology.errors import InvalidTopology

SecurityProtocol = Literal["PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL"]

_MECHANISMS = "PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"
_AS_IT_IS = {
    "ssl.truststore.type": "PEM",
    "ssl.keystore.type": "PEM",
    "ssl.endpoint.identification.algorithm": "HTTPS",
}


def client(servers: str, given: Mapping[str, Any] | None, **settings: Any) -> ClientConfig:
    try:
        ClientConfig(servers)
    except InvalidTopology:
        raise BadArgument("servers", "must be host:port, or several with commas.") from None
    return ClientConfig(servers, {**settings, **(given or {})})


def security(
    protocol: SecurityProtocol, ssl: Mapping[str, str] | None, sasl: Mapping[str, str] | None
) -> dict[str, Any]:
    """`ssl` and `sasl` hold Java's properties, less those prefixes. None may go unused."""
    settings: dict[str, Any] = {"security_protocol": protocol}
    for family, members in ("ssl", ssl or {}), ("sasl", sasl or {}):
        for member, value in members.items():
            name = f"{family}.{member}"
            if family.upper() not in protocol:
                problem = f"needs a security.protocol with {family.upper()} in its name. Set one."
                raise BadArgument(family, problem, member)
            try:
                found, unused = client_settings({name: value})
            except InvalidTopology as error:
                raise BadArgument(family, str(error).removeprefix(f"{name} "), member) from None
            if name == "sasl.mechanism" and value not in _MECHANISMS:
                raise BadArgument(family, f"must be one of {', '.join(_MECHANISMS)}.", member)
            if name in _AS_IT_IS and value.upper() != _AS_IT_IS[name]:
                raise BadArgument(family, f"can only be {_AS_IT_IS[name]}.", member)
            if (unused and name not in _AS_IT_IS) or "kerberos" in name:
                raise BadArgument(family, "is not supported. Remove it to go without.", member)
            settings |= found
    if "SASL" in protocol and not {"sasl_plain_username", "sasl_plain_password"} <= settings.keys():
        raise BadArgument(
            "security_protocol", "needs sasl.jaas.config beside it, with a username and a password."
        )
    return settings


def topic_name(argument: str, name: str) -> str:
    try:
        return check_name(name)
    except InvalidTopology as error:
        raise BadArgument(argument, f"is wrong: {error}") from None
