"""The two ends of a test of one Flume component: a sink that keeps events, and plain clients."""

import socket
from contextlib import contextmanager, suppress

from flume_agents import running
from pystorm.flume.sink import Sink
from support import Shared, wait_for


class Kept(Sink):
    """Keeps `(headers, body)` in `events`. While `stalls` has anything, it fails."""

    batch_size = 10_000

    def __init__(self, stalled=False):
        self.events, self.stalls = Shared(), Shared([True] * stalled)

    def deliver(self, events):
        if self.stalls:
            raise ConnectionError("It is stalled.")
        self.events += [(dict(headers), body) for headers, body in events]

    @property
    def bodies(self):
        return [body for _, body in self.events]

    def awaited(self, count):
        wait_for(lambda: len(self.events) >= count)
        return self.bodies


def agent_keys(source, channel=None, sink=None):
    """For source r, channel c and sink k, from each one's keys."""
    parts = {
        "sources.r": source | {"channels": "c"},
        "channels.c": {"type": "memory"} | (channel or {}),
        "sinks.k": (sink or {"type": "null"}) | {"channel": "c"},
    }
    lines = [f"{part}.{key} = {value}" for part in parts for key, value in parts[part].items()]
    return "\n".join(["sources = r", "channels = c", "sinks = k", *lines])


@contextmanager
def collecting(folder, source, channel=None, stalled=False):
    """An agent in this process, with a source of these keys. Gives its `Kept`."""
    kept = Kept(stalled)
    text = agent_keys(source, channel)
    with running(folder / "flume.conf", text, drain=not stalled, k=kept) as kept.runner:
        yield kept


def connect(port):
    return socket.create_connection(("127.0.0.1", port), timeout=20)


def rest_of(client):
    """What the server says until it closes."""
    said = b""
    with suppress(ConnectionResetError):
        while more := client.recv(1 << 16):
            said += more
    return said
