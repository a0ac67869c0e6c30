"""The properties of Kafka's Java clients, as a `client_config`."""

import re
from collections.abc import Mapping
from typing import Any

from pystorm.topology.errors import InvalidTopology
from pystorm.topology.secret import Secret

_NAMES = {
    name: name.replace(".", "_")
    for name in (
        "client.id",
        "request.timeout.ms",
        "security.protocol",
        "sasl.mechanism",
        "sasl.kerberos.service.name",
        "isolation.level",
        "max.partition.fetch.bytes",
        "compression.type",
        "transaction.timeout.ms",
    )
} | {
    "batch.size": "max_batch_size",
    "ssl.truststore.location": "ssl_cafile",
    "ssl.keystore.location": "ssl_certfile",
    "ssl.key.password": "ssl_password",
    # These are librdkafka's names. They let a password be given alone.
    "sasl.username": "sasl_plain_username",
    "sasl.password": "sasl_plain_password",
    "ssl.ca.location": "ssl_cafile",
    "ssl.certificate.location": "ssl_certfile",
    "ssl.key.location": "ssl_keyfile",
}
_JAAS = "sasl.jaas.config"
_JAAS_OPTION = re.compile(r"""(\w+)\s*=\s*(?:"((?:[^"\\]|\\.)*)"|'([^']*)'|([^\s;]+))""")
_REFERENCE = re.compile(r"\$\{env:([^}]+)\}")


def with_secret(value: Any) -> Any:
    """`${env:NAME}`, as a whole value, is a `Secret`."""
    if not isinstance(value, str) or "${env:" not in value:
        return value
    if found := _REFERENCE.fullmatch(value):
        return Secret.env(found[1])
    raise InvalidTopology("${env:NAME} must be a whole value, with no other text around it.")


def client_settings(properties: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Also returns the properties that were not used, `bootstrap.servers` among them."""
    settings = {_NAMES[key]: with_secret(properties[key]) for key in properties if key in _NAMES}
    if _JAAS in properties:
        settings = _login(str(properties[_JAAS])) | settings
    for store in ("ssl.truststore", "ssl.keystore"):
        path = str(properties.get(f"{store}.location", "")).lower()
        kind = str(properties.get(f"{store}.type", "PEM")).upper()
        if path and (kind != "PEM" or path.endswith((".jks", ".p12", ".pfx"))):
            raise InvalidTopology(
                f"{store}.location must name a PEM file. Convert the store with keytool or openssl."
            )
    if isinstance(protocol := settings.get("security_protocol"), str):
        settings["security_protocol"] = protocol.upper()
    if settings.get("compression_type") == "none":
        settings["compression_type"] = None
    return settings, [key for key in properties if key not in _NAMES and key != _JAAS]


def _login(jaas: str) -> dict[str, Any]:
    if _REFERENCE.fullmatch(jaas):
        raise InvalidTopology(
            f'{_JAAS} cannot be a secret as a whole. Write password="${{env:NAME}}" inside it.'
        )
    return {
        f"sasl_plain_{name}": with_secret(re.sub(r"\\(.)", r"\1", quoted) or single or bare)
        for name, quoted, single, bare in _JAAS_OPTION.findall(jaas)
        if name in ("username", "password")
    }
