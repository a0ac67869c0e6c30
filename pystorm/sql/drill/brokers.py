"""What a statement asks a plugin's brokers before it reads: its topics, and their offsets."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import cache
from typing import TypeVar

from pystorm.connectors.kafka.cluster import EARLIEST, LATEST, Cluster, patiently
from pystorm.connectors.kafka.loop import Loop
from pystorm.connectors.kafka.topics import check_name
from pystorm.sql.drill.plugins import Plugin
from pystorm.sql.errors import SqlError
from pystorm.sql.session import Job
from pystorm.topology.errors import InvalidTopology, did_you_mean

T = TypeVar("T")
_CHECK_SECS = 0.1


class Brokers:
    """They are connected to for as long as the job lasts."""

    def __init__(self, plugin: Plugin, job: Job) -> None:
        self.name, self._job = plugin.name, job
        self.cluster, self._loop = Cluster(plugin.client()), Loop()
        job.callback(self._loop.close, self.cluster.close)

    def topics(self) -> list[str]:
        return sorted({topic for topic, _ in self.ask(lambda: self.cluster.leaders(None))})

    def ask(self, attempt: Callable[[], Awaitable[T]]) -> T:
        async def until_cancelled() -> T:
            task = asyncio.ensure_future(patiently(attempt))
            while not task.done():
                self._job.check()
                await asyncio.wait([task], timeout=_CHECK_SECS)
            return task.result()

        try:
            return self._loop.run(until_cancelled())
        except ConnectionError as error:
            raise SqlError(
                f"{error} Check bootstrap.servers in the storage plugin {self.name!r}."
            ) from None


class Snapshot:
    """A topic's offsets, by partition, as they were when the statement first named it."""

    def __init__(self, brokers: Brokers, topic: str) -> None:
        self.brokers, self.topic = brokers, topic
        self._committed = brokers.cluster.config["isolation_level"] == "read_committed"
        self.ranges = brokers.ask(self._locate)
        self.first_at = cache(self._first_at)
        if not self.ranges:
            hint = did_you_mean(topic, brokers.topics())
            raise SqlError(f"Table '{topic}' does not exist in schema [{brokers.name}].{hint}")

    async def _locate(self) -> dict[int, range]:
        cluster = self.brokers.cluster
        try:
            self.leaders = await cluster.leaders([check_name(self.topic)])
        except InvalidTopology:
            return {}
        ends = await cluster.offsets(self.leaders, LATEST, self._committed)
        starts = await cluster.offsets(self.leaders, EARLIEST)
        return {each[1]: range(starts[each], ends[each]) for each in sorted(ends)}

    def _first_at(self, millis: int) -> dict[int, int]:
        """The first offset with that time or a later one, or else the end."""
        cluster = self.brokers.cluster
        found = self.brokers.ask(lambda: cluster.offsets(self.leaders, millis, self._committed))
        return {
            index: self.ranges[index].stop if offset < 0 else offset
            for (_, index), offset in found.items()
        }
