"""What this machine is called in headers and paths."""

import socket
from functools import cache


@cache
def address() -> str:
    try:
        return socket.gethostbyname(socket.gethostname())
    except OSError:
        return "127.0.0.1"


name = cache(socket.gethostname)
full_name = cache(socket.getfqdn)
