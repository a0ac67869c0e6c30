"""Takes a task's emits, checks them and keeps them until they are sent.

Any thread may call in, with no lock, while another takes rows out: each row lands by appends, and
`take` removes only whole rows from the front. Swapping the list for a new one instead would lose a
row whose emit had already looked up the old list.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from msgspec import Raw

from pystorm.engine.blocks import Block, Entry, Lent, Packed, blocks_of
from pystorm.engine.lanes import Lanes
from pystorm.engine.values import SHALLOW_BYTES, pack, pack_column, pack_each
from pystorm.topology.components import DEFAULT_STREAM
from pystorm.topology.errors import EmitError, did_you_mean
from pystorm.topology.groupings import GroupingKind
from pystorm.topology.limits import MAX_TUPLE_BYTES
from pystorm.topology.plan import Plan, StreamPlan
from pystorm.topology.vouched import Vouched

FIXED = frozenset([int, float, bool, type(None)])
"""Types whose values cannot change and are small."""
TEXT = frozenset([str, bytes])
SHORT = 1024
"""Text from this length up is weighed, so that buffers are bounded in bytes too."""
_FEW = 8
_MOST_PACKED_BYTES = MAX_TUPLE_BYTES // 4
"""A column that is packed whole counts, against the limit of a tuple, as if it were one value."""
_PLAIN = FIXED | TEXT
CONTAINERS = frozenset([list, tuple, dict])


class OutStream:
    """One declared stream, and its waiting rows as one flat list: values, root, values, root."""

    def __init__(self, name: str, declared: StreamPlan) -> None:
        self.name = name
        self.fields = declared.fields
        self.width = len(declared.fields)
        self.direct = declared.direct
        self.flat: list[Any] = []
        self.addressed = declared.direct
        """Targets are chosen during each emit."""
        self.logged = declared.direct
        """Rows go to the task's log instead of `flat`."""


class Capture:
    def __init__(self, plan: Plan, component: str) -> None:
        self._component = component
        declared = plan.components[component].streams
        self.streams = {name: OutStream(name, stream) for name, stream in declared.items()}
        self.log: list[Entry] = []
        """Rows of other threads, addressed rows, and rows whose order across streams matters."""
        self.lanes: Lanes | None = None
        """Rows of the default stream that are later than any in its flat list."""
        self.blocks: list[Block] = []
        """Rows that were emitted as columns, and are earlier than any in a flat list."""
        self._flats: list[list[Any]] = [self.blocks, *(each.flat for each in self.streams.values())]
        self._all: list[list[Any]] = [*self._flats, self.log]
        self.weight = 0
        """About how many bytes of large values are waiting."""
        subscriptions = plan.subscribers(component)
        bolts = [bolt.id for bolt, _ in subscriptions]
        for bolt, edge in subscriptions:
            stream = self.streams[edge.stream]
            stream.addressed |= edge.grouping is GroupingKind.CUSTOM
            stream.logged |= stream.addressed or bolts.count(bolt.id) > 1
        # A column that has to be divided, or kept for a replay, is better off encoded.
        forwards = [edge.grouping for _, edge in subscriptions] == [GroupingKind.FORWARD]
        self._lends = forwards and plan.checkpointed

    def stream(self, name: str | None) -> OutStream:
        try:
            return self.streams[DEFAULT_STREAM if name is None else name]
        except (KeyError, TypeError):
            name = DEFAULT_STREAM if name is None else name
            raise EmitError(
                f"{self._component!r} emitted on stream {name!r}, but declares "
                f"{list(self.streams) or 'no outputs'}. Add the stream's fields to its `outputs`."
                f"{did_you_mean(name, self.streams)}"
            ) from None

    def freeze(self, stream: OutStream, values: Any) -> list[Any]:
        """A copy of the row that no later change to `values` can reach."""
        if not isinstance(values, list | tuple) or len(values) != stream.width:
            raise self._misfit(stream, values)
        row = list(values)
        weight = 0
        for index, value in enumerate(row):
            kind = type(value)
            if kind in TEXT:
                if len(value) >= SHORT:
                    weight += _text_weight(value)
            elif kind not in FIXED:
                try:
                    data = pack(value)
                except EmitError as error:
                    raise self._bad_field(stream, index, str(error)) from None
                row[index] = Raw(data)
                weight += len(data)
            if weight > MAX_TUPLE_BYTES:
                raise self._bad_field(
                    stream,
                    index,
                    f"it takes the tuple to {weight:,} bytes, and the limit is "
                    f"{MAX_TUPLE_BYTES >> 20} MiB. Split it, or store it and emit its address",
                )
        self.weight += weight
        return row

    def may_skip_log(self, stream: OutStream) -> bool:
        """Flat rows leave before logged ones, so the order holds while only one stream has any."""
        waiting = (rows for rows in self._all if rows is not stream.flat)
        return not stream.addressed and not any(waiting)

    def add_rows(self, stream: OutStream, rows: Sequence[Any], roots: Iterable[Any]) -> bool:
        """Add rows a column at a time. If one may be at fault, add none and say so."""
        if not all(issubclass(kind, list | tuple) for kind in set(map(type, rows))):
            return False
        if set(map(len, rows)) != {stream.width}:
            return False
        columns = self.freeze_columns([[row[n] for row in rows] for n in range(stream.width)])
        if columns is None:
            return False
        stride = stream.width + 1
        flat = [None] * (len(rows) * stride)
        for index, column in enumerate(columns):
            flat[index::stride] = column
        flat[stream.width :: stride] = roots
        stream.flat += flat
        return True

    def freeze_columns(self, columns: Iterable[list[Any]]) -> list[Sequence[Any]] | None:
        """None if a value may be at fault."""
        frozen, weight, widest = [], 0, 0
        for column in columns:
            try:
                values, sizes = self._on_trust(column) or _freeze_column(column)
            except EmitError:
                return None
            frozen.append(values)
            weight += sum(sizes)
            widest += max(sizes, default=0)
        if widest > MAX_TUPLE_BYTES:
            return None
        self.weight += weight
        return frozen

    def _on_trust(self, column: list[Any]) -> tuple[Sequence[Any], list[int]] | None:
        if type(column) is not Vouched or len(column) <= _FEW or column.size > _MOST_PACKED_BYTES:
            return None
        if column.texts is None:
            return column, [column.size]
        return (Lent(column), [column.size]) if self._lends and _is_shallow(column) else None

    def __bool__(self) -> bool:
        return any(self._all) or bool(self.lanes and self.lanes.cells())

    def cells(self) -> int:
        return (
            sum(map(len, self._all))
            + sum(map(len, self.blocks))
            + (self.lanes.cells() if self.lanes else 0)
        )

    def take(self, emitter_is_paused: bool) -> list[Block]:
        self.weight = 0
        blocks = self.blocks[:]
        del self.blocks[: len(blocks)]
        for stream in self.streams.values():
            flat, stride = stream.flat, stream.width + 1
            if size := len(flat) // stride * stride:
                *columns, roots = [flat[index:size:stride] for index in range(stride)]
                del flat[:size]
                blocks.append(Block(stream.name, columns, roots))
        if self.lanes and self.lanes.marks:
            blocks += self.lanes.take(emitter_is_paused)
        if entries := self.log[:]:
            del self.log[: len(entries)]
            blocks += blocks_of(entries)
        return blocks

    def take_back(self) -> None:
        """Drop the blocks and flat lists, to which only the task's own thread adds."""
        for rows in self._flats:
            rows.clear()

    def _misfit(self, stream: OutStream, values: Any) -> EmitError:
        where = f"stream {stream.name!r} has the fields {list(stream.fields)}"
        if not isinstance(values, list | tuple):
            return EmitError(
                f"{self._component!r} emitted a {type(values).__name__}, but {where}. "
                f"Pass a list with one value for each, as in emit([{', '.join(stream.fields)}])."
            )
        return EmitError(
            f"{self._component!r} emitted {len(values)} value{'s' * (len(values) != 1)}, but "
            f"{where}. Emit one value for each, or change its `outputs`."
        )

    def _bad_field(self, stream: OutStream, index: int, problem: str) -> EmitError:
        return EmitError(
            f"{self._component!r} cannot emit field {stream.fields[index]!r} on stream "
            f"{stream.name!r}: {problem}."
        )


def _freeze_column(column: list[Any]) -> tuple[Sequence[Any], list[int]]:
    """The values as `Capture.freeze` would keep them, and the sizes of those that it weighs."""
    kinds = set(map(type, column))
    if kinds <= FIXED:
        return column, []
    if kinds <= _PLAIN:
        texts = column if kinds <= TEXT else [value for value in column if type(value) in TEXT]
        if max(map(len, texts)) < SHORT:
            return column, []
        return column, [_text_weight(text) for text in texts if len(text) >= SHORT]
    if len(kinds) == 1 and kinds <= CONTAINERS and not any(column):
        return [Raw(pack(column[0]))] * len(column), []
    if len(column) > _FEW and (data := pack_column(column)) and len(data) <= _MOST_PACKED_BYTES:
        return Packed(data, len(column)), [len(data)]
    packed = pack_each(column)
    if kinds.isdisjoint(_PLAIN):
        return list(map(Raw, packed)), list(map(len, packed))
    pairs = zip(column, packed, strict=True)
    frozen = [value if type(value) in _PLAIN else Raw(data) for value, data in pairs]
    return frozen, list(map(len, packed))


def _is_shallow(column: Vouched) -> bool:
    """False if a value may be nested too deeply for a tuple."""
    texts = column.texts or ()
    return (
        not column.size
        or max(map(len, texts)) < 2 * SHALLOW_BYTES
        or all(text.count(b"[") + text.count(b"{") < SHALLOW_BYTES for text in texts)
    )


def _text_weight(text: str | bytes) -> int:
    return len(text) if type(text) is bytes or text.isascii() else len(pack(text))
