"""The operations. Each adds a node to the graph, and nothing runs before it is built."""

import sys
from collections.abc import Awaitable, Callable, Hashable, Iterable, Sequence
from datetime import timedelta
from functools import partial
from inspect import isgeneratorfunction
from operator import attrgetter, itemgetter
from typing import TYPE_CHECKING, Any, Generic, Literal, Self, TypeVar

from pystorm.streams import aggregations
from pystorm.streams.aggregations import Aggregation
from pystorm.streams.folding import Folding
from pystorm.streams.graph import Graph, Node, make_step
from pystorm.streams.items import PAIR, VALUE, WindowResult
from pystorm.streams.joins import KEPT_UNMATCHED
from pystorm.streams.outlets import no_key
from pystorm.streams.steps import Step
from pystorm.topology import validation
from pystorm.topology.components import DEFAULT_STREAM, Bolt
from pystorm.topology.errors import InvalidTopology
from pystorm.topology.event_time import seconds
from pystorm.windows.kinds import Kind, Sliding, Tumbling

T = TypeVar("T")
U = TypeVar("U")
K = TypeVar("K", bound=Hashable)
V = TypeVar("V")
Duration = float | timedelta


class _Handle:
    _for_other_operations = "Call key_by on it first."

    def __init__(self, graph: Graph, node: Node) -> None:
        self._graph, self._node = graph, node

    def name(self, id: str) -> Self:
        """Name the last operation. State is known by that name from one version to the next."""
        validation.check_id("Step", id)
        self._node.name = self._node.step.label = id
        return self

    def parallelism(self, n: int) -> Self:
        """How many tasks run the last operation, and the steps that are fused with it."""
        validation.check_count(self._node.step.label, "parallelism", n)
        self._node.parallelism = n
        return self

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            known = name[0] != "_" and (hasattr(DataStream, name) or hasattr(KeyedStream, name))
            fix = f" {self._for_other_operations}" if known else ""
            raise AttributeError(f"A {type(self).__name__} has no {name}.{fix}")


class _Tabling(_Handle, Folding[T, "Table[K, Any]"], Generic[K, T]):
    _key: Callable[[Any], Any] = staticmethod(no_key)

    def fold(self, aggregation: Aggregation) -> "Table[K, Any]":
        fields = VALUE if self._key is no_key else PAIR
        node = self._add("table", self._key, fields, aggregation=aggregation)
        node.step.label = aggregation.kind
        return Table(self._graph, node)

    if TYPE_CHECKING:

        def count(self) -> "Table[K, int]": ...

        def reduce(self, function: Callable[[T, T], T]) -> "Table[K, T]": ...

        def aggregate(
            self,
            initial: V | Callable[[], V],
            add: Callable[[V, T], V | None],
            merge: Callable[[V, V], V | None] | None = None,
        ) -> "Table[K, V]": ...

    def persistent_aggregate(
        self,
        initial: V | Callable[[], V],
        add: Callable[[V, T], V | None],
        merge: Callable[[V, V], V | None] | None = None,
        into: Bolt | None = None,
    ) -> "Table[K, V]":
        """`aggregate`, which is always persistent here. Its updates also go `into` that sink."""
        table = self.aggregate(initial, add, merge)
        if into is not None:
            table.updates().to(into)
        return table

    def window(self, w: Kind) -> "WindowedStream[K, T]":
        if not isinstance(w, Kind):
            raise InvalidTopology(
                f"window takes a Tumbling, Sliding, Session or CountWindow, not {w!r}."
            )
        return WindowedStream(self, w)

    @property
    def _source(self) -> Node:
        return self._node

    def _add(self, kind: str, *arguments: Any, beside: Sequence[Node] = (), **options: Any) -> Node:
        node = self._graph.add(kind, [self._source, *beside], *arguments, **options)
        if self._node.kind == "key_by":
            node.parallelism = self._node.parallelism
        return node

    def _to(self, bolt: Bolt, key: Step | None) -> "DataStream[Any]":
        label = type(bolt).__name__
        validation.check_bolt(label if isinstance(bolt, Bolt) else "to's argument", bolt)
        stream = validation.declared_streams(label, bolt.declare_outputs()).get(DEFAULT_STREAM)
        node = self._add("to", fields=stream.fields if stream else (), bolt=bolt, key=key)
        node.step.label = label
        return DataStream(self._graph, node)

    def _usual_value(self) -> Callable[[Any], Any] | None:
        fields = self._source.fields
        return itemgetter(-1) if len(fields) > 1 and fields[-1] == "value" else None


class DataStream(_Tabling[None, T]):
    """Items of any kind. Its aggregates are over all of them."""

    def map(self, function: Callable[[T], U]) -> "DataStream[U]":
        if isgeneratorfunction(function):
            raise InvalidTopology(f"{function.__name__} uses yield. Give it to flat_map, not map.")
        return self._then("map", function)

    def filter(self, predicate: Callable[[T], Any]) -> "DataStream[T]":
        return self._passing("filter", predicate)

    def flat_map(self, function: Callable[[T], Iterable[U]]) -> "DataStream[U]":
        return self._then("flat_map", function)

    def peek(self, function: Callable[[T], Any]) -> "DataStream[T]":
        """Call it for its effect, which a crash can repeat."""
        return self._passing("peek", function)

    def print(self) -> "DataStream[T]":
        return self._passing("print", _print)

    def project(self, *fields: str) -> "DataStream[Any]":
        """Named tuples of these fields: of a dict's keys, an object's attributes, or in order."""
        return self._then("project", fields=_checked_fields(fields))

    def map_arrow(
        self, function: Callable[[Any], Any], fields: Sequence[str] | None = None
    ) -> "DataStream[Any]":
        """From a `pyarrow.RecordBatch` to another, whose rows become dicts or have `fields`."""
        named = None if fields is None else _checked_fields(fields)
        return self._then("map_arrow", function, named or VALUE, named=named)

    def map_async(
        self,
        function: Callable[[T], Awaitable[U]],
        concurrency: int = 64,
        ordered: bool = True,
        timeout: Duration | None = None,
    ) -> "DataStream[U]":
        return self._then("map_async", function, limits=(concurrency, ordered, timeout))

    def branch(self, *predicates: Callable[[T], Any]) -> list["DataStream[T]"]:
        """A stream for each predicate. An item goes to the first that is true of it, if any."""
        if not predicates:
            raise InvalidTopology("branch takes a function for each branch.")
        for predicate in predicates:
            make_step("branch", predicate)
        fork = self._passing("branch", partial(_first_true, predicates), count=len(predicates))
        return [fork._passing("arm", number=n) for n in range(len(predicates))]

    def merge(self, *others: "DataStream[T]") -> "DataStream[T]":
        nodes = [self._node, *(_checked(each, DataStream, "merge")._node for each in others)]
        fields = {node.fields for node in nodes}
        node = self._graph.add("merge", nodes, fields=fields.pop() if len(fields) == 1 else VALUE)
        return DataStream(self._graph, node)

    def repartition(
        self, by: Callable[[T], Hashable] | Literal["shuffle", "broadcast", "global"] = "shuffle"
    ) -> "DataStream[T]":
        """Deal the items to the next operation's tasks: evenly, to all, to one, or by a key."""
        if callable(by):
            return self._passing("repartition", by, grouping="fields")
        if by not in (groupings := {"shuffle": "shuffle", "broadcast": "all", "global": "global"}):
            raise InvalidTopology(f"repartition takes a function or one of {list(groupings)}.")
        return self._passing("repartition", grouping=groupings[by])

    def key_by(self, key: Callable[[T], K]) -> "KeyedStream[K, T]":
        node = self._graph.add("key_by", [], key)
        return KeyedStream(self._graph, node, self._node)

    def state_query(
        self, table: "Table[Any, V]", key: Callable[[T], Hashable] | None = None
    ) -> "DataStream[tuple[T, V | None]]":
        """Pair each item with what the table has now under its key, which is by default itself."""
        inputs = [self._node, _checked(table, Table, "state_query")._node]
        node = self._graph.add("state_query", inputs, key or table.key_of, ("item", "value"))
        return DataStream(self._graph, node)

    def top(self, n: int, by: Callable[[T], Any] | None = None) -> "DataStream[T]":
        """The `n` largest, the largest first: of each window, or at the end of the input."""
        best = aggregations.top(n, by or self._usual_value())
        window = self._node.options.get("window")
        if window is None:
            return self.fold(best).final().flat_map(list)._shaped(self._node.fields)
        if not isinstance(window, Sliding) or window.processing_time:
            raise InvalidTopology(
                f"top needs windows that close together, by event time, and {window} do not. "
                "Use Tumbling or Sliding, with an event_time."
            )
        ranked = self.key_by(attrgetter("end")).window(Tumbling(window.slide)).fold(best)
        return ranked.flat_map(attrgetter("value"))._shaped(WindowResult._fields)

    def to(self, bolt: Bolt, fields: Sequence[str] | None = None) -> "DataStream[Any]":
        """Send the items to any bolt, and go on with what it emits.

        A table's pairs, and a source's or a window's named tuples, arrive as their fields. What a
        step has made is the one field `value`, unless `fields` takes it apart.
        """
        source = self if fields is None else self.project(*_checked_fields(fields))
        return source._to(bolt, None)

    def _passing(self, kind: str, function: Any = bool, **options: Any) -> "DataStream[T]":
        """An operation whose items are still what they were."""
        window = self._node.options.get("window")
        return self._then(kind, function, self._node.fields, window=window, **options)

    def _then(self, kind: str, *arguments: Any, **options: Any) -> "DataStream[Any]":
        return DataStream(self._graph, self._graph.add(kind, [self._node], *arguments, **options))

    def _shaped(self, fields: tuple[str, ...]) -> Self:
        self._node.fields = fields
        return self


class KeyedStream(_Tabling[K, T]):
    """Items with a key. Its aggregates are per key."""

    _for_other_operations = "Put it before key_by, or after an aggregate."

    def __init__(self, graph: Graph, node: Node, source: Node) -> None:
        super().__init__(graph, node)
        self._key, self._of = node.step.function, source

    def top(self, n: int, by: Callable[[T], Any] | None = None) -> "Table[K, list[T]]":
        return self.fold(aggregations.top(n, by or self._usual_value()))

    def join(
        self,
        other: "KeyedStream[K, U]",
        within: tuple[Duration, Duration] | None = None,
        how: Literal["inner", "left", "right", "outer"] = "inner",
        processing_time: bool = False,
    ) -> DataStream[tuple[T, U]]:
        """Pairs `(left, right)` of one key, where right is from `before` left to `after` it."""
        other = _checked(other, KeyedStream, "join")
        if how not in KEPT_UNMATCHED:
            raise InvalidTopology(f"join's how must be one of {list(KEPT_UNMATCHED)}, not {how!r}.")
        if within is not None and not (isinstance(within, tuple | list) and len(within) == 2):
            raise InvalidTopology(f"join's within must be (before, after), not {within!r}.")
        reach = within and tuple(
            seconds(each, "Each of join's within", zero=True) for each in within
        )
        node = self._add(
            "join",
            beside=[other._source],
            fields=("left", "right"),
            keys=[self._node.step, other._node.step],
            rule=(reach, how, processing_time),
        )
        return DataStream(self._graph, node)

    def to(self, bolt: Bolt) -> DataStream[Any]:
        """Send `key` and `value` to any bolt, grouped by key."""
        return self._to(bolt, self._node.step)

    @property
    def _source(self) -> Node:
        return self._of


class WindowedStream(Folding[T, DataStream[WindowResult[K, Any]]], Generic[K, T]):
    """Its aggregates give a result for each key and window, when that closes."""

    def __init__(self, of: _Tabling[K, T], window: Kind) -> None:
        self._of, self._window = of, window

    def fold(self, aggregation: Aggregation) -> DataStream[WindowResult[K, Any]]:
        of = self._of
        options: dict[str, Any] = {"aggregation": aggregation, "window": self._window}
        node = of._add("window", of._key, WindowResult._fields, **options)
        node.step.label = f"window-{aggregation.kind}"
        return DataStream(of._graph, node)

    if TYPE_CHECKING:

        def count(self) -> "DataStream[WindowResult[K, int]]": ...

        def reduce(self, function: Callable[[T, T], T]) -> "DataStream[WindowResult[K, T]]": ...

        def aggregate(
            self,
            initial: V | Callable[[], V],
            add: Callable[[V, T], V | None],
            merge: Callable[[V, V], V | None] | None = None,
        ) -> "DataStream[WindowResult[K, V]]": ...

    def top(self, n: int, by: Callable[[T], Any] | None = None) -> DataStream[WindowResult[K, Any]]:
        return self.fold(aggregations.top(n, by or self._usual_value()))

    def _usual_value(self) -> Callable[[Any], Any] | None:
        return self._of._usual_value()


class Table(_Handle, Generic[K, V]):
    """A value for each key, in state. Its results are pairs or, if it has no key, bare values."""

    _for_other_operations = "Take its final() or updates() first."

    def updates(self) -> DataStream[Any]:
        """A key's new value, soon after it changes. Changes in quick succession make one."""
        return self._results("updates")

    def final(self) -> DataStream[Any]:
        """Each key's value at the end of a finite input."""
        return self._results("final")

    def top(self, n: int) -> DataStream[Any]:
        return self.final().top(n)

    @property
    def key_of(self) -> Callable[[Any], Any]:
        """The key that an item asks for, unless its query says otherwise."""
        return _itself if self._node.fields == PAIR else no_key

    def _results(self, kind: str) -> DataStream[Any]:
        node = self._graph.add(kind, [self._node], fields=self._node.fields)
        return DataStream(self._graph, node)


def _checked(given: Any, kind: type[U], operation: str) -> U:
    if not isinstance(given, kind):
        fix = {KeyedStream: " Call key_by on it.", DataStream: " Take its final() or updates()."}
        raise InvalidTopology(
            f"{operation} takes a {kind.__name__}, not a {type(given).__name__}.{fix.get(kind, '')}"
        )
    return given


def _checked_fields(fields: Sequence[str]) -> tuple[str, ...]:
    if isinstance(fields, str) or not fields:
        raise InvalidTopology(f"The fields must be a list of names, not {fields!r}.")
    return validation.declared_streams("a step", list(fields))[DEFAULT_STREAM].fields


def _first_true(predicates: Sequence[Callable[[Any], Any]], item: Any) -> int | None:
    return next((number for number, predicate in enumerate(predicates) if predicate(item)), None)


def _itself(item: Any) -> Any:
    return item


def _print(item: Any) -> None:
    # One write, so that the lines of several tasks do not run into each other.
    sys.stdout.write(f"{tuple(item) if type(item).__name__ == 'Values' else item}\n")
