"""Stream processing with spouts and bolts, in pure Python."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from pystorm import _platform  # noqa: F401 (first, as it says why the rest could not be imported)
from pystorm.topology.builder import Topology, TopologyBuilder
from pystorm.topology.components import ArrowBolt, Bolt, Component, Spout, StatefulBolt, Stream
from pystorm.topology.context import Context
from pystorm.topology.errors import (
    AlreadyAlive,
    DRPCError,
    EmitError,
    Halt,
    InvalidTopology,
    NotAlive,
    PystormError,
    TopologyFailed,
)
from pystorm.topology.event_time import EventTime
from pystorm.topology.groupings import CustomGrouping
from pystorm.topology.retry import Reject, Retry
from pystorm.topology.secret import Secret
from pystorm.topology.serializers import register_serializer

if TYPE_CHECKING:
    from pystorm.bolt import BatchingBolt, JavaBolt, ShellBolt, TicklessBatchingBolt
    from pystorm.cluster.client import Client
    from pystorm.component import StormHandler
    from pystorm.drpc import DRPCSpout, ReturnResults
    from pystorm.dsl import Grouping
    from pystorm.local.cluster import LocalCluster
    from pystorm.spout import JavaSpout, ReliableSpout, ShellSpout
    from pystorm.topology.tuples import Tuple
    from pystorm.windows import JoinBolt, WindowedBolt

__all__ = [
    "AlreadyAlive",
    "ArrowBolt",
    "BatchingBolt",
    "Bolt",
    "Client",
    "Component",
    "Context",
    "CustomGrouping",
    "DRPCError",
    "DRPCSpout",
    "EmitError",
    "EventTime",
    "Grouping",
    "Halt",
    "InvalidTopology",
    "JavaBolt",
    "JavaSpout",
    "JoinBolt",
    "LocalCluster",
    "NotAlive",
    "PystormError",
    "Reject",
    "ReliableSpout",
    "Retry",
    "ReturnResults",
    "Secret",
    "ShellBolt",
    "ShellSpout",
    "Spout",
    "StatefulBolt",
    "StormHandler",
    "Stream",
    "TicklessBatchingBolt",
    "Topology",
    "TopologyBuilder",
    "TopologyFailed",
    "Tuple",
    "WindowedBolt",
    "register_serializer",
]


_LAZY = {
    **dict.fromkeys(["BatchingBolt", "TicklessBatchingBolt"], "pystorm.topology.batching"),
    **dict.fromkeys(["JavaBolt", "ShellBolt"], "pystorm.bolt"),
    **dict.fromkeys(["JavaSpout", "ReliableSpout", "ShellSpout"], "pystorm.spout"),
    "Grouping": "pystorm.dsl",
    "StormHandler": "pystorm.component",
    "Tuple": "pystorm.topology.public_tuple",
    "Client": "pystorm.cluster.client",
    "LocalCluster": "pystorm.local.cluster",
    "DRPCSpout": "pystorm.drpc",
    "ReturnResults": "pystorm.drpc",
    "JoinBolt": "pystorm.windows",
    "WindowedBolt": "pystorm.windows",
}


def __getattr__(name: str) -> Any:
    if name in ("bolt", "component", "dsl", "exceptions", "spout", "storm"):
        return import_module(f"pystorm.{name}")
    if name not in _LAZY:
        raise AttributeError(f"module 'pystorm' has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)
