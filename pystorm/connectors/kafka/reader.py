"""Reads a share of some topics' partitions, ahead of need, as undecoded records in columns.

Fetches run on the loop's thread, and the caller's thread takes what they bring. Nothing here knows
of tuples, formats or acks.
"""

import asyncio
import logging
import math
import random
from collections import deque
from collections.abc import Callable, Coroutine, Mapping
from time import monotonic
from typing import Any

from aiokafka.errors import OffsetOutOfRangeError
from aiokafka.protocol.fetch import FetchRequest

from pystorm.connectors.kafka.cluster import (
    EARLIEST,
    FETCHES,
    LATEST,
    Cluster,
    Leaders,
    Partition,
    by_topic,
    check,
    describe,
)
from pystorm.connectors.kafka.config import Address, ClientConfig
from pystorm.connectors.kafka.loop import Loop
from pystorm.connectors.kafka.records import Fetched, Records
from pystorm.connectors.kafka.topic_ids import topic_ids
from pystorm.connectors.kafka.topics import Topics
from pystorm.topology.errors import Halt, PystormError

ACCEPT_GAPS = "kafka.accept.gaps"
_AHEAD_BYTES = 4 << 20
_FETCH_WAIT_MS = 500
_REFRESH_SECS = 2.0
_RETRY_SECS = 0.25
_logger = logging.getLogger("pystorm.kafka")


class Reader:
    def __init__(
        self,
        config: ClientConfig,
        topics: Topics,
        task_index: int = 0,
        task_count: int = 1,
        *,
        start: int = EARLIEST,
        until_end: bool = False,
        accept_gaps: bool = False,
        on_fetched: Callable[[], None] = lambda: None,
        loop: Loop | None = None,
    ) -> None:
        self.cluster = Cluster(config)
        self.loop = loop or Loop()
        self.ends: dict[Partition, int] = {}
        """How far each partition that exists is known to reach. It is replaced, never resized."""
        self.ids: dict[str, int] = {}
        """Of the topics, likewise."""
        self._topics = topics
        self._share = task_index, task_count
        self._start = start
        self._until_end = until_end
        self._accept_gaps = accept_gaps
        self._on_fetched = on_fetched
        self._committed = config["isolation_level"] == "read_committed"
        self._leaders: dict[Partition, Address | None] = {}
        self._wanted: dict[Partition, int] = {}
        self._fetching: set[Address] = set()
        self._tasks: set[asyncio.Task[None]] = set()
        self._troubles: dict[object, str] = {}
        self._failure: BaseException | None = None
        self._fetched = deque[Fetched]()
        self._bytes_in = self._bytes_out = 0
        self._room = asyncio.Event()

    def owns(self, partition: Partition) -> bool:
        index, count = self._share
        return partition[0] in self._topics and self._topics.owner(partition, count) == index

    async def locate(self) -> tuple[dict[Partition, int], dict[Partition, int]]:
        """For each partition of this share: where `start` is, and where to begin if it is new."""
        if self._topics.names:
            found = await self.cluster.existing(self._topics.names)
        else:
            found = await self.cluster.leaders(None)
            if not any(topic in self._topics for topic, _ in found):
                message = f"No Kafka topic's whole name matches {self._topics.pattern}."
                if self._until_end:
                    raise PystormError(message)
                _logger.warning("%s Waiting for one.", message)
        leaders = self._leaders = {each: found[each] for each in found if self.owns(each)}
        self.ids = await topic_ids(self.cluster, {topic for topic, _ in leaders})
        # A bounded read waits for open transactions, as committed records may lie behind them.
        committed = self._committed and not self._until_end
        self.ends = await self.cluster.offsets(leaders, LATEST, committed)
        beginnings = await self._beginnings(leaders)
        if self._start == LATEST:
            return await self.cluster.offsets(leaders, LATEST, self._committed), beginnings
        return dict(beginnings), beginnings

    def made_anew(self, others: Mapping[str, int]) -> set[str]:
        """The topics whose ids differ from those of another time. Their offsets mean nothing."""
        found = {topic for topic, id in self.ids.items() if others.get(topic, id) != id}
        for topic in sorted(found):
            self._accept(
                f"The topic {topic!r} was made anew, and the old one may have had more.",
                "its beginning",
            )
        return found

    def begin(self, positions: Mapping[Partition, int]) -> None:
        """After `locate`: start to fetch."""
        self._wanted = dict(positions)
        self.loop.call_soon(lambda: self.spawn(self._tend()))

    def take(self, most: int, bare: bool = False) -> Records | None:
        """The first news of a new partition, and a skipped gap, come as `Records` with none."""
        if not self._fetched:
            if self._failure:
                raise self._failure
            return None
        records = self._fetched[0].take(most, bare)
        if self._fetched[0].exhausted:
            self._bytes_out += self._fetched.popleft().size
            if not self._room.is_set():
                self.loop.call_soon(self._room.set)
        return records

    @property
    def at_end(self) -> bool:
        """With `until_end`: everything has been taken."""
        return all(self._wanted[each] == end for each, end in self.ends.items()) and not (
            self._fetched
        )

    @property
    def trouble(self) -> str | None:
        """Why some partition cannot be read at present."""
        return next(iter(self._troubles.copy().values()), None)

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        """On the loop's thread. If `work` raises, so does `take`."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._ended)

    async def stop(self) -> None:
        """Instead of `close`, on a loop that goes on."""
        await asyncio.sleep(0)  # So that what `begin` has asked for is among the tasks.
        while self._tasks:
            for task in self._tasks:
                task.cancel()
            await asyncio.wait(self._tasks, timeout=0.01)
        await self.cluster.close()

    def close(self) -> None:
        self.loop.close(self.cluster.close)

    def _ended(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self._failure = error if isinstance(error, Halt) else Halt(f"Reading failed: {error!r}")

    async def _beginnings(self, leaders: Leaders) -> dict[Partition, int]:
        if self._start < 0:
            return await self.cluster.offsets(leaders, EARLIEST)
        # The ends come first, so that no record can slip in between the two answers.
        ends = await self.cluster.offsets(leaders, LATEST, self._committed)
        found = await self.cluster.offsets(leaders, self._start, self._committed)
        return {each: ends[each] if found[each] < 0 else found[each] for each in leaders}

    async def _attempt(self, subject: object, work: Coroutine[Any, Any, None]) -> bool:
        """Once running, even a refusal is waited out: passwords and permissions get repaired."""
        try:
            await work
        except Halt:
            raise
        except (ConnectionError, PystormError) as error:
            self._troubles[subject] = str(error)
            return False
        self._troubles.pop(subject, None)
        return True

    async def _tend(self) -> None:
        refreshed_at = monotonic()
        while True:
            for leader in set(self._leaders.values()) - self._fetching:
                if leader and self._led_by(leader):
                    self._fetching.add(leader)
                    self.spawn(self._follow(leader))
            await asyncio.sleep(_RETRY_SECS)
            lost = self._troubles or None in self._leaders.values()
            if lost or monotonic() > refreshed_at + _REFRESH_SECS:
                refreshed_at = monotonic()
                await self._attempt(None, self._refresh())

    async def _refresh(self) -> None:
        found = await self.cluster.leaders(self._topics.names)
        known = self.ends.__contains__ if self._until_end else self.owns
        leaders = self._leaders = {each: found[each] for each in found if known(each)}
        await self._rewind_new_topics()
        for gone in self._troubles.keys() & (self._wanted.keys() - leaders.keys()):
            del self._troubles[gone]
        if not self._until_end:
            # A topic that was deleted holds no watermark back. Its positions are kept, in case
            # it was only this broker that had not heard of it.
            self.ends = {each: self.ends.get(each, 0) for each in leaders}
            new = {each: at for each, at in leaders.items() if at and each not in self._wanted}
            for partition, offset in (await self._beginnings(new)).items():
                _logger.info("Found %s.", describe(partition))
                self._add(Fetched(partition, offset, b""))
        # Fetches tell the ends too, but they pause while the topology is behind or inactive.
        ends = await self.cluster.offsets(leaders, LATEST, self._committed)
        if not self._until_end:
            self.ends = ends
        needed = {topic for topic, _ in self.ends} | set(self._topics.names or ())
        if missing := needed - {topic for topic, _ in found}:
            raise ConnectionError(f"Kafka no longer has the topic {min(missing)!r}.")

    async def _rewind_new_topics(self) -> None:
        leaders = self._leaders
        ids = await topic_ids(self.cluster, {topic for topic, _ in leaders})
        changed = {
            each: at for each, at in leaders.items() if ids.get(each[0]) != self.ids.get(each[0])
        }
        firsts = await self.cluster.offsets(changed if ids else {}, EARLIEST)
        # With no await from here on, as two callers must not both rewind.
        anew, self.ids = self.made_anew(ids), self.ids | ids
        for partition in firsts:
            if partition[0] in anew:
                self._add(Fetched(partition, firsts[partition], b""))

    def _led_by(self, leader: Address) -> list[Partition]:
        return [
            partition
            for partition, offset in self._wanted.items()
            if self._leaders.get(partition) == leader
            and not (self._until_end and offset == self.ends[partition])
        ]

    async def _follow(self, leader: Address) -> None:
        while partitions := self._led_by(leader):
            if self._bytes_in - self._bytes_out >= _AHEAD_BYTES:
                # What held the last fetch up no longer does, and the next one will tell.
                for subject in (leader, *partitions):
                    self._troubles.pop(subject, None)
                self._room.clear()
                # The other thread may have taken something just before the flag was cleared.
                if self._bytes_in - self._bytes_out >= _AHEAD_BYTES:
                    await self._room.wait()
            elif not await self._attempt(leader, self._fetch(leader, partitions)):
                await asyncio.sleep(_RETRY_SECS)
        self._troubles.pop(leader, None)
        self._fetching.discard(leader)

    async def _fetch(self, leader: Address, partitions: list[Partition]) -> None:
        # The broker fills its answer in this order, so the last would starve if it were fixed.
        random.SystemRandom().shuffle(partitions)
        asked = {partition: self._wanted[partition] for partition in partitions}
        config = self.cluster.config
        each = config["max_partition_fetch_bytes"]
        wanted = by_topic(
            (part[0], (part[1], at, min(each, self._bytes_left(part))))
            for part, at in asked.items()
        )
        wait_ms = min(_FETCH_WAIT_MS, config["request_timeout_ms"] // 2)
        request = FetchRequest(wait_ms, 1, max(_AHEAD_BYTES, each), int(self._committed), wanted)
        answer = await self.cluster.ask(leader, request, FETCHES)
        check(answer.error_code, "a fetch")
        for topic, parts in answer.topics:
            for index, *part in parts:
                partition = topic, index
                # After a change of leader, two fetches may be out for one partition.
                if self._wanted[partition] == asked[partition] and not await self._attempt(
                    partition, self._receive(partition, leader, part)
                ):
                    self._leaders[partition] = None

    def _bytes_left(self, partition: Partition) -> float:
        """A guess at how much more of it will be wanted."""
        return math.inf

    async def _receive(self, partition: Partition, leader: Address, part: list[Any]) -> None:
        code, high, stable, _, aborted, *_, data = part
        offset = self._wanted[partition]
        if code == OffsetOutOfRangeError.errno:
            await self._cross_gap(partition, leader, offset)
            return
        check(code, describe(partition))
        stop = self.ends[partition] if self._until_end else None
        if stop is None and partition in self.ends:
            self.ends[partition] = stable if self._committed else high
        if stop is not None and offset > stop:
            # The position is sound, as the broker accepts it, and there is nothing left to read.
            self.ends[partition] = offset
        elif data:
            self._add(Fetched(partition, offset, data, aborted or (), stop))

    async def _cross_gap(self, partition: Partition, leader: Address, offset: int) -> None:
        await self._rewind_new_topics()
        if self._wanted[partition] != offset:
            return
        [first] = (await self.cluster.offsets({partition: leader}, EARLIEST)).values()
        [end] = (await self.cluster.offsets({partition: leader}, LATEST)).values()
        if offset < first:
            gap = f"Kafka has removed offsets {offset} to {first - 1} of {describe(partition)}"
            gap += " before they were read."
        elif offset > end:
            gap = f"The next offset to read in {describe(partition)} is {offset}, but it ends at"
            gap += f" {end}: the topic was made anew, or has lost records."
        else:
            raise ConnectionError(f"Kafka cannot serve {describe(partition)} at present.")
        self._accept(gap, f"offset {first}")
        if self._wanted[partition] == offset:
            self._add(Fetched(partition, first, b""))

    def _accept(self, gap: str, place: str) -> None:
        if not self._accept_gaps:
            raise Halt(f"{gap} To go on from {place}, run with -c {ACCEPT_GAPS}=true.")
        _logger.warning("%s Going on from %s.", gap, place)

    def _add(self, fetched: Fetched) -> None:
        self._bytes_in += fetched.size
        self._fetched.append(fetched)
        self._wanted[fetched.partition] = fetched.next_offset
        self._on_fetched()
