"""Where daemons listen, and how they are reached."""

import ipaddress

from pystorm.topology.errors import PystormError
from pystorm.topology.settings import Settings

LOOPBACK = "127.0.0.1"


def with_port(host: str, port: int) -> str:
    """`host:port`, unless the host already has one."""
    name, _, given = host.partition(":")
    return f"{LOOPBACK if name == 'localhost' else name}:{given or port}"


def is_loopback(address: str) -> bool:
    host = address.partition(":")[0]
    return host == "localhost" or (_is_number(host) and ipaddress.ip_address(host).is_loopback)


def is_one_host(settings: Settings) -> bool:
    return all(map(is_loopback, (*settings.zookeeper_servers, *settings.seeds)))


def advertised_host(settings: Settings) -> str:
    if settings.hostname is None and not is_one_host(settings):
        raise PystormError(
            "The cluster is on other hosts, and this daemon would listen only on loopback. Set "
            "storm.local.hostname to the name or IPv4 address by which they reach this host."
        )
    return LOOPBACK if settings.hostname in (None, "localhost") else str(settings.hostname)


def bind_address(settings: Settings) -> str:
    """A host's own name often resolves to loopback there, so a name means every interface."""
    host = advertised_host(settings)
    return settings.bind_address or (host if _is_number(host) else "0.0.0.0")


def _is_number(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True
