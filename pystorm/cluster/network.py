"""Where daemons listen, and how they are reached."""

import ipaddress
import re

from pystorm.topology.errors import PystormError
from pystorm.topology.settings import Settings

LOOPBACK = "127.0.0.1"
_HOST = r"[\w.-]+"


def with_port(host: str, port: int) -> str:
    """`host:port`, unless the host already has one."""
    name, _, given = host.partition(":")
    if not re.fullmatch(rf"{_HOST}(:[0-9]+)?", host) or not 0 < int(given or port) < 1 << 16:
        raise PystormError(
            f"{host!r} is not an address. In nimbus.seeds and storm.zookeeper.servers, give names "
            "or IPv4 addresses, as HOST or HOST:PORT."
        )
    return f"{LOOPBACK if name == 'localhost' else name}:{given or port}"


def is_loopback(address: str) -> bool:
    host = address.partition(":")[0]
    return host == "localhost" or (_is_number(host) and ipaddress.ip_address(host).is_loopback)


def is_one_host(settings: Settings) -> bool:
    return all(map(is_loopback, (*settings.zookeeper_servers, *settings.seeds)))


def advertised_host(settings: Settings) -> str:
    host = settings.hostname
    if not host and not is_one_host(settings):
        raise PystormError(
            "The cluster is on other hosts, and this daemon would listen only on loopback. Set "
            "storm.local.hostname to the name or IPv4 address by which they reach this host."
        )
    if host and (host == "0.0.0.0" or not re.fullmatch(_HOST, host)):
        raise PystormError(
            f"storm.local.hostname is {host!r}. It must be the name or IPv4 address by which "
            "others reach this host, with no port. pystorm.bind.address sets where daemons listen."
        )
    return host if host and host != "localhost" else LOOPBACK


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
