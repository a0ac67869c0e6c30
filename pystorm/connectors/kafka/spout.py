"""A spout that reads Kafka topics."""

import asyncio
import re
from bisect import bisect_left
from collections.abc import Hashable, Mapping, Sequence
from datetime import datetime
from itertools import repeat
from operator import add
from time import monotonic
from typing import Any

from pystorm.connectors.kafka.cluster import Partition, describe, patiently
from pystorm.connectors.kafka.config import ClientConfig, Servers, read_setting
from pystorm.connectors.kafka.group import Group
from pystorm.connectors.kafka.reader import ACCEPT_GAPS, Reader
from pystorm.connectors.kafka.records import Records
from pystorm.connectors.kafka.topics import Topics, parse_start
from pystorm.formats.messages import RecordFormat, Schema, Undecodable
from pystorm.topology.components import Spout
from pystorm.topology.context import Context
from pystorm.topology.errors import EmitError, InvalidTopology
from pystorm.topology.hooks import defines
from pystorm.topology.limits import MAX_TUPLE_BYTES
from pystorm.topology.secret import Secret
from pystorm.topology.vouched import Vouched

_WATCH_SECS = 0.25
_REGISTRY_PAUSE_SECS = 1.0
_MOST_ROWS = 4096
_OFFSET_BITS = 63
_ID = -1
"""In a snapshot, this partition of a topic has the topic's id."""


class KafkaSpout(Spout):
    """Emits the records of some topics, or of those that match a `re.compile(...)` pattern.

    It goes on from its checkpoint, or else from its group's offsets, or else from `start`.
    """

    outputs = ["topic", "partition", "offset", "timestamp", "key", "value", "headers"]
    partitioned = True

    def __init__(
        self,
        topics: str | Sequence[str] | re.Pattern[str],
        bootstrap_servers: Servers,
        group_id: str | None = None,
        format: str = "text",
        start: str | float | datetime = "earliest",
        until_end: bool = False,
        client_config: Mapping[str, Any] | None = None,
        *,
        key_format: str | None = None,
        schema: Schema | None = None,
        key_schema: Schema | None = None,
        schema_registry: str | Secret | None = None,
    ) -> None:
        if group_id is not None and not (isinstance(group_id, str) and group_id):
            raise InvalidTopology(f"KafkaSpout's group_id must be a name, not {group_id!r}.")
        if defines(self, "fail"):
            raise InvalidTopology(
                "A KafkaSpout's failed tuples are replayed for it, which defining fail() turns "
                "off. Remove it, and set the bolts' `retry` instead."
            )
        self.finite = bool(until_end)
        self._topics = Topics(topics)
        self._client = ClientConfig(bootstrap_servers, client_config)
        self._group_id = group_id
        self._format = RecordFormat(format, key_format, schema, key_schema, schema_registry)
        self._start = parse_start(start)

    def initialize(self, conf: Mapping[str, Any], context: Context) -> None:
        self._decode = self._format.decoder()
        self._arrow_types = self._format.arrow_types if context.wants_arrow() else None
        self._checkpointed = context.checkpointed
        self._begun = False
        self._held: Records | None = None
        self._resume_at = 0.0
        self._registry_trouble: str | None = None
        self._durable: Mapping[Partition, int] = {}
        self._unacked: set[int] = set()
        """A tuple's id is its partition's number and then its offset: a pair would cost more."""
        self._numbers: dict[Partition, int] = {}
        reader = self._reader = Reader(
            self._client,
            self._topics,
            context.task_index,
            context.task_count,
            start=self._start,
            until_end=bool(self.finite),
            accept_gaps=read_setting(conf, ACCEPT_GAPS, ["true", "false"]) == "true",
            on_fetched=self.wake,
        )
        name = self._group_id or f"{conf['topology.name']}-{context['componentid']}"
        mirrors = self._checkpointed and not (self._group_id and self.resumes)
        self._group = Group(reader.cluster, name, self._done, self.logger, mirrors)
        try:
            self._positions, self._beginnings = reader.loop.run(patiently(reader.locate))
            saved = reader.loop.run(self._group.offsets())
        except BaseException as error:
            self.report_stall(str(error) if isinstance(error, ConnectionError) else None)
            reader.close()
            raise
        self.report_stall(None)
        self._positions |= self._topics.resume(saved, self._beginnings)
        self._first = dict(self._positions)

    def restore(self, positions: Mapping[Partition, int]) -> None:
        ids = {topic: id for (topic, index), id in positions.items() if index == _ID}
        anew = self._reader.made_anew(ids)
        positions = {each: at for each, at in _offsets(positions).items() if each[0] not in anew}
        positions |= {each: at for each, at in self._beginnings.items() if each[0] in anew}
        self._positions |= self._topics.resume(positions, self._beginnings)
        self._first = dict(self._positions)
        self._positions |= {each: at for each, at in positions.items() if self._reader.owns(each)}

    def snapshot(self) -> dict[Partition, int]:
        return self._positions | {(topic, _ID): id for topic, id in self._reader.ids.items()}

    def describe_snapshot(self, positions: Mapping[Partition, int]) -> str:
        return ", ".join(
            f"{topic}[{index}] {at}" for (topic, index), at in sorted(_offsets(positions).items())
        )

    def committed(self, positions: Mapping[Partition, int]) -> None:
        self._durable = _offsets(positions)

    def next_tuple(self) -> None:
        if not self._begun:
            self._begin()
        if self._held and monotonic() < self._resume_at:
            return
        records = self._held or self._reader.take(min(self.demand(), _MOST_ROWS))
        if records is None:
            if self.finite and self._reader.at_end:
                self.finish()
            return
        self._held = records
        if not (self._arrow_types and self._emit_arrow(records, self._arrow_types)):
            try:
                keys, values, undecodable = self._decode(records.keys, records.values)
            except ConnectionError as error:
                self._registry_trouble = str(error)
                self._resume_at = monotonic() + _REGISTRY_PAUSE_SECS
                return
            self._emit(records, keys, values, undecodable)
        self._held = self._registry_trouble = None
        self._positions[records.partition] = records.next_offset

    def ack(self, tup_id: int) -> None:
        self._unacked.discard(tup_id)

    def backlog(self) -> dict[Hashable, bool]:
        troubled, positions = self._reader.trouble is not None, self._positions
        return {
            partition: positions.get(partition, -1) < end or (troubled and not self.finite)
            for partition, end in self._reader.ends.items()
        }

    def progress(self) -> tuple[float, float] | None:
        if not self.finite:
            return None
        total = sum(max(end - self._first[each], 0) for each, end in self._reader.ends.items())
        return max(total - self._lag(), 0), total

    def cleanup(self) -> None:
        if self._begun:
            self._reader.loop.run(self._group.commit_last())
        self._reader.close()
        self.report_stall(None)

    def _begin(self) -> None:
        """Not before every task has read the group's offsets: one that found another's first
        commit there would take its own partitions for new ones."""
        self._begun, reader = True, self._reader
        reader.begin(self._positions)
        reader.loop.call_soon(lambda: reader.spawn(self._group.keep_committing()))
        reader.loop.call_soon(lambda: reader.spawn(self._watch()))
        for partition, offset in sorted(self._first.items()):
            self.logger.info("Reading %s from offset %d.", describe(partition), offset)

    def _track(self, records: Records) -> list[int] | None:
        """Before they are emitted. Returns their ids."""
        self.set_partition(partition := records.partition)
        if self._checkpointed:
            return None
        number = self._numbers.setdefault(partition, len(self._numbers))
        ids = list(map(add, records.offsets, repeat(number << _OFFSET_BITS)))
        self._unacked.update(ids)
        return ids

    def _emit_arrow(self, records: Records, types: tuple[str, str]) -> bool:
        """Emits none, and says so, if one of them is not UTF-8 or is too large for a tuple."""
        from pystorm.connectors.kafka.batches import as_batch

        if (batch := as_batch(records, self.outputs, types)) is None:
            return False
        try:
            self.emit_arrow(batch, self._track(records))
        except EmitError:
            return False
        return True

    def _emit(
        self, records: Records, keys: list[Any], values: list[Any], undecodable: Undecodable
    ) -> None:
        partition, offsets, ids = records.partition, records.offsets, self._track(records)
        count, headers = len(offsets), records.headers
        columns: list[list[Any]] = [Vouched([part] * count) for part in partition]
        columns += Vouched(offsets), Vouched(records.timestamps), keys, values
        columns.append(headers if any(headers) else Vouched(headers, texts=[b"[]"] * count))
        if not undecodable:
            try:
                self.emit_columns(columns, ids)
                return
            except EmitError:
                pass  # None was emitted. One of them is too large or too deep for a tuple.
        for at, row in enumerate(zip(*columns, strict=True)):
            tup_id, reason = ids[at] if ids else None, undecodable.get(at)
            try:
                if reason is None:
                    self.emit(row, tup_id)
                    continue
            except EmitError as error:
                reason = str(error)
            raw = [
                data and data[: MAX_TUPLE_BYTES // 4]
                for data in (records.keys[at], records.values[at])
            ]
            where = f"Offset {offsets[at]} in {describe(partition)}"
            self.dead_letter([*row[:4], *raw], f"{where}: {reason}", tup_id)

    def _lag(self) -> int:
        positions, ends = self._positions, self._reader.ends
        return sum(max(end - positions.get(each, 0), 0) for each, end in ends.items())

    def _done(self) -> Mapping[Partition, int]:
        if self._checkpointed:
            return self._durable
        # The spout's thread notes offsets as unacked before it moves the position past them,
        # and this reads the two in the other order.
        done, unacked = self._positions.copy(), sorted(self._unacked.copy())
        for partition, number in self._numbers.copy().items():
            at = bisect_left(unacked, first := number << _OFFSET_BITS)
            if partition in done and at < len(unacked) and unacked[at] >> _OFFSET_BITS == number:
                done[partition] = unacked[at] - first
        return done

    async def _watch(self) -> None:
        """On the loop's thread, which goes on while the topology is paused or behind."""
        lag = self.metrics.gauge("lag")
        while True:
            lag.set(self._lag())
            self.report_stall(self._reader.trouble or self._registry_trouble)
            await asyncio.sleep(_WATCH_SECS)


def _offsets(snapshot: Mapping[Partition, int]) -> dict[Partition, int]:
    return {partition: at for partition, at in snapshot.items() if partition[1] != _ID}
