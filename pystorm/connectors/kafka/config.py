"""Where the brokers are and how to talk to them: checked when built, revealed on the worker."""

import logging
import os
import ssl
from collections.abc import Mapping, Sequence
from typing import Any

from aiokafka.conn import collect_hosts

from pystorm.topology.errors import InvalidTopology, PystormError, did_you_mean
from pystorm.topology.secret import Secret

Servers = str | Secret | Sequence[str]
Address = tuple[str, int]

_CONNECTION: dict[str, Any] = {
    "client_id": "pystorm",
    "request_timeout_ms": 10_000,
    "security_protocol": "PLAINTEXT",
    "sasl_mechanism": "PLAIN",
    "sasl_plain_username": None,
    "sasl_plain_password": None,
    "sasl_kerberos_service_name": "kafka",
    "sasl_kerberos_domain_name": None,
    "sasl_oauth_token_provider": None,
}
_DEFAULTS = _CONNECTION | {
    "ssl_cafile": None,
    "ssl_certfile": None,
    "ssl_keyfile": None,
    "ssl_password": None,
    "isolation_level": "read_committed",
    "max_partition_fetch_bytes": 1 << 20,
    "compression_type": "zstd",
    "max_batch_size": 256 << 10,
    "transaction_timeout_ms": 60_000,
}
_CHOICES: dict[str, list[str | None]] = {
    "security_protocol": ["PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL"],
    "sasl_mechanism": ["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "GSSAPI", "OAUTHBEARER"],
    "isolation_level": ["read_committed", "read_uncommitted"],
    "compression_type": ["zstd", "lz4", "snappy", "gzip", None],
}


def _is_not_a_login(record: logging.LogRecord) -> bool:
    return not any(type(each).__name__.startswith("SaslAuth") for each in record.args or ())


# At the debug level aiokafka logs every request, and so the password.
logging.getLogger("aiokafka.conn").addFilter(_is_not_a_login)


class ClientConfig:
    def __init__(self, servers: Servers, given: Mapping[str, Any] | None = None) -> None:
        self._servers = servers
        self._given = dict(given or {})
        if not isinstance(servers, Secret):
            self.addresses()
        for key in self._given:
            if key not in _DEFAULTS:
                hint = did_you_mean(key, _DEFAULTS) or f" It takes {', '.join(_DEFAULTS)}."
                raise InvalidTopology(f"client_config has no setting {key!r}.{hint}")
            if not isinstance(self._given[key], Secret):
                self[key]
        if not any(isinstance(self._given.get(key), Secret) for key in _CHOICES):
            self._check_security()

    def __getitem__(self, key: str) -> Any:
        value: Any = self._given.get(key, _DEFAULTS[key])
        if isinstance(value, Secret):
            value = value.reveal()
        if key in _CHOICES and value not in _CHOICES[key]:
            raise InvalidTopology(f"client_config's {key} must be one of {_CHOICES[key]}.")
        if isinstance(_DEFAULTS[key], int):
            if not str(value).isdecimal() or not 0 < int(value) < 1 << 31:
                raise InvalidTopology(f"client_config's {key} must be a whole number from 1 up.")
            return int(value)
        return value

    def but(self, **changed: Any) -> "ClientConfig":
        return ClientConfig(self._servers, self._given | changed)

    @property
    def timeout_secs(self) -> float:
        return float(self["request_timeout_ms"]) / 1000

    def addresses(self) -> list[Address]:
        servers = self._servers.reveal() if isinstance(self._servers, Secret) else self._servers
        try:
            names = servers.split(",") if isinstance(servers, str) else list(servers)
            found = [(host, port) for host, port, _ in collect_hosts(names)]
        except (AttributeError, TypeError, ValueError):
            found = []
        if not found or not all(host and "/" not in host and 0 < p < 65536 for host, p in found):
            raise InvalidTopology(
                'bootstrap_servers must be "host:port", or several of those, with no scheme.'
            )
        return found

    def connection(self) -> dict[str, Any]:
        """Arguments for aiokafka. Secrets and certificates are read anew, as they may rotate."""
        self._check_security()
        secure = self["security_protocol"].endswith("SSL")
        options = {key: self[key] for key in _CONNECTION}
        return options | {"ssl_context": self._tls() if secure else None}

    def _check_security(self) -> None:
        protocol = self["security_protocol"]
        for key in self._given:
            kind = key.partition("_")[0].upper()
            if kind in ("SSL", "SASL") and kind not in protocol:
                raise InvalidTopology(
                    f"client_config has {key}, which its security_protocol {protocol} would "
                    f"ignore. Set one with {kind} in its name."
                )
        needs = {"GSSAPI": [], "OAUTHBEARER": ["sasl_oauth_token_provider"]}.get(
            self["sasl_mechanism"], ["sasl_plain_username", "sasl_plain_password"]
        )
        if "SASL" in protocol and not all(map(self._given.get, needs)):
            raise InvalidTopology(f"client_config needs {' and '.join(needs)} for {protocol}.")

    def _tls(self) -> ssl.SSLContext:
        authority, certificate, key = (
            self[name] and os.path.expanduser(self[name])
            for name in ("ssl_cafile", "ssl_certfile", "ssl_keyfile")
        )
        reading = "ssl_cafile"
        try:
            context = ssl.create_default_context(cafile=authority)
            if certificate:
                reading = "ssl_certfile and ssl_keyfile, with its ssl_password,"
                # Given no password at all, OpenSSL would ask for one on the terminal.
                context.load_cert_chain(certificate, key, self["ssl_password"] or "")
        except OSError as error:
            raise PystormError(
                f"client_config's {reading} cannot be loaded as PEM: {error.strerror}."
            ) from None
        return context


def read_setting(conf: Mapping[str, Any], key: str, choices: Sequence[str]) -> str | None:
    """A setting of the topology, which `-c` can give with no change to the code."""
    value = conf.get(key)
    if value is None:
        return None
    text = (value.reveal() if isinstance(value, Secret) else str(value)).lower()
    if text not in choices:
        raise InvalidTopology(f"Setting {key!r} must be {' or '.join(choices)}, not {value!r}.")
    return text
