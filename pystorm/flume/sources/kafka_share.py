"""The partitions that a Kafka source has at present, and how they change hands in its group."""

import asyncio
import logging
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from time import monotonic

from pystorm.connectors.kafka.cluster import Cluster, Partition, patiently
from pystorm.connectors.kafka.config import ClientConfig
from pystorm.connectors.kafka.group import Group
from pystorm.connectors.kafka.loop import Loop
from pystorm.connectors.kafka.membership import JOIN_MS, Membership
from pystorm.connectors.kafka.reader import Reader
from pystorm.connectors.kafka.records import Records
from pystorm.connectors.kafka.topics import Topics
from pystorm.topology.errors import PystormError

HAND_OVER_SECS = 10.0
_BEAT_SECS = 1.0
_LOOK_SECS = 5.0
_SETTLE_SECS = 0.1
_LEAVE_SECS = 2.0

Offsets = dict[Partition, int]


@dataclass
class Place:
    """Offsets in one partition. The records between the two are on their way to a sink."""

    safe: int
    read: int
    topic_id: int | None


class _Assigned(Reader):
    partitions: set[Partition]

    def owns(self, partition: Partition) -> bool:
        return partition in self.partitions


class Share:
    """It works on a loop of its own, as Kafka may be down while the other sources go on."""

    def __init__(
        self,
        client: ClientConfig,
        topics: Topics,
        group: str,
        start: int,
        logger: logging.Logger,
        wake: Callable[[], None],
        report_stall: Callable[[str | None], None],
    ) -> None:
        self._client, self._topics, self._start = client, topics, start
        self._logger, self._wake, self._report_stall = logger, wake, report_stall
        self._cluster = Cluster(client)
        self._patient = Cluster(client.but(request_timeout_ms=JOIN_MS))
        self._member = Membership(self._cluster, self._patient, group, topics)
        self._group = Group(self._cluster, group, self._safe_offsets, logger)
        self._places: dict[Partition, Place] = {}
        self._mine: set[Partition] = set()
        self._reader: Reader | None = None
        self._taking = threading.Lock()
        self._trouble: str | None = None
        self._loop = Loop()
        self._task = self._loop.run(self._begin())

    def take(self, most: int) -> tuple[Records, Place] | None:
        if self._task.done():
            self._task.result()
        with self._taking:
            if not self._reader or (records := self._reader.take(most)) is None:
                return None
            place = self._places[records.partition]
            place.read = records.next_offset
            return records, place

    def close(self) -> None:
        self._loop.run(self._end())
        self._loop.close(self._cluster.close, self._patient.close)
        self._report_stall(None)

    async def _begin(self) -> asyncio.Task[None]:
        return asyncio.create_task(self._attend())

    async def _end(self) -> None:
        self._task.cancel()
        await self._stop_reading()
        if self._mine:
            await self._group.commit_last()
        with suppress(TimeoutError):
            await asyncio.wait_for(self._member.leave(), _LEAVE_SECS)

    async def _attend(self) -> None:
        while True:
            try:
                given, earlier = await patiently(self._join)
            except (ConnectionError, PystormError) as error:
                self._tell(str(error))
                await asyncio.sleep(_BEAT_SECS)
            else:
                await self._stay(given, earlier)
                await self._hand_over()

    async def _join(self) -> tuple[set[Partition], Offsets]:
        """Returns its partitions, and the offsets of the group's past."""
        # Asked first: once all have joined, the others' first commits would look like a past run.
        earlier = await self._group.offsets()
        self._mine, mine = set(), await self._member.join()
        self._group.member = self._member.generation, self._member.id
        self._logger.info("It reads %d of its group's partitions.", len(mine))
        return mine, earlier

    async def _start_reading(self, mine: set[Partition], earlier: Offsets) -> None:
        topics = Topics([topic for topic, _ in mine])
        reader = _Assigned(
            self._client,
            topics,
            start=self._start,
            accept_gaps=True,
            on_fetched=self._wake,
            loop=self._loop,
        )
        reader.partitions = mine
        try:
            starts, beginnings = await reader.locate()
            if starts.keys() != mine:
                raise ConnectionError("Kafka's brokers do not agree yet on the partitions.")
            starts |= self._topics.resume(earlier, beginnings)
            saved = await self._group.offsets()
        except BaseException:
            await reader.stop()
            raise
        for partition, start in starts.items():
            # What it has read before is still in its channel, and must not be read again.
            was, topic_id = self._places.get(partition), reader.ids.get(partition[0])
            if not was or was.topic_id != topic_id or was.read < saved.get(partition, 0):
                offset = saved.get(partition, start)
                self._places[partition] = Place(offset, offset, topic_id)
        reader.begin({partition: self._places[partition].read for partition in mine})
        self._mine, self._reader = mine, reader

    async def _stay(self, given: set[Partition], earlier: Offsets) -> None:
        """Until the partitions are to be shared anew. An outage is no reason to stop reading."""
        look_at = 0.0
        while True:
            try:
                if not await self._member.is_current():
                    return
                if (missing := self._missing()) or monotonic() >= look_at:
                    look_at = monotonic() + _LOOK_SECS
                    if await self._member.partitions_changed():
                        return
                # Tried again from here, as to join anew would interrupt the whole group.
                if given and not self._reader:
                    await patiently(partial(self._start_reading, given, earlier))
                if self._mine:
                    await self._group.commit()
                self._tell(missing or (self._reader.trouble if self._reader else None))
            except (ConnectionError, PystormError) as error:
                self._tell(str(error))
            await asyncio.sleep(_BEAT_SECS)

    async def _hand_over(self) -> None:
        """The next owner starts at what is committed, so first let what was read become safe."""
        await self._stop_reading()
        until, places = monotonic() + HAND_OVER_SECS, [self._places[each] for each in self._mine]
        while monotonic() < until and any(place.safe != place.read for place in places):
            await asyncio.sleep(_SETTLE_SECS)
            with suppress(ConnectionError, PystormError):
                await self._member.is_current()
        if places:
            await self._group.commit()

    async def _stop_reading(self) -> None:
        with self._taking:
            reader, self._reader = self._reader, None
        if reader:
            await reader.stop()

    def _safe_offsets(self) -> Offsets:
        return {partition: self._places[partition].safe for partition in self._mine}

    def _missing(self) -> str | None:
        if names := set(self._topics.names or ()) - self._member.topics:
            return f"Kafka has no topic {min(names)!r}. Check the name, or create it."
        if not self._member.topics:
            return f"No Kafka topic's whole name matches {self._topics.pattern}."
        return None

    def _tell(self, trouble: str | None) -> None:
        if trouble and trouble != self._trouble:
            self._logger.warning("%s It goes on trying.", trouble)
        self._trouble = trouble
        self._report_stall(trouble)
