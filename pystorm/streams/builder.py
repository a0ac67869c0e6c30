"""Where streams begin, and where they become a topology."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from pystorm.streams.compiler import Compiler
from pystorm.streams.graph import Graph
from pystorm.streams.requests import Operation, RequestStream
from pystorm.streams.stream import DataStream
from pystorm.topology import validation
from pystorm.topology.builder import Topology
from pystorm.topology.components import DEFAULT_STREAM, Spout
from pystorm.topology.errors import InvalidTopology
from pystorm.topology.event_time import EventTime
from pystorm.topology.guarantee import EXACTLY_ONCE
from pystorm.topology.hooks import is_finite
from pystorm.topology.retry import Retry


class StreamBuilder:
    def __init__(self, parallelism: int | None = None, retry: Retry | None = None) -> None:
        """`parallelism` is for the operations that can use it; by default one task for each core.

        `retry` is for items on which a step raises.
        """
        self._parallelism = os.cpu_count() or 1 if parallelism is None else parallelism
        validation.check_count("the streams", "parallelism", self._parallelism)
        self._retry = retry or Retry()
        self._graph = Graph()
        self._functions: dict[str, Sequence[Operation] | None] = {}

    def new_stream(
        self, spout: Spout, event_time: EventTime | None = None, stream: str = DEFAULT_STREAM
    ) -> DataStream[Any]:
        """A tuple of one field enters as its value, and a wider one as a named tuple."""
        label = type(spout).__name__
        validation.check_spout(
            label if isinstance(spout, Spout) else "new_stream's argument", spout, event_time
        )
        declared = validation.declared_streams(label, spout.declare_outputs())
        if stream not in declared or not declared[stream].fields:
            raise InvalidTopology(f"{label} declares no fields for a stream {stream!r}.")
        options: dict[str, Any] = {"spout": spout, "event_time": event_time, "stream": stream}
        node = self._graph.add(
            "source", [], fields=declared[stream].fields, endless=not is_finite(spout), **options
        )
        node.step.label = label
        return DataStream(self._graph, node)

    def new_drpc_stream(self, function: str) -> RequestStream[str]:
        if function in self._functions:
            raise InvalidTopology(f"There are two DRPC streams for {function!r}. Rename one.")
        self._functions[function] = None

        def replied(operations: Sequence[Operation]) -> None:
            if self._functions[function] is not None:
                raise InvalidTopology(f"The DRPC stream {function!r} replies twice.")
            self._functions[function] = operations

        return RequestStream(replied)

    def build(self, config: Mapping[str, Any] | None = None) -> Topology:
        replies = {name: each for name, each in self._functions.items() if each is not None}
        for function in self._functions.keys() - replies.keys():
            raise InvalidTopology(f"The DRPC stream {function!r} never replies. End it in reply().")
        if not self._graph.nodes and not replies:
            raise InvalidTopology("There is no stream. Begin one with new_stream.")
        builder = Compiler(self._graph, replies, self._parallelism, self._retry).compile()
        usual = {"topology.guarantee": EXACTLY_ONCE} if self._graph.nodes else {}
        return builder.create_topology({**usual, **(config or {})})
