"""Keeps a consumer group's offsets up to date, for the next run and for monitoring tools."""

import asyncio
import logging
from collections.abc import Callable, Mapping
from time import monotonic

from pystorm.connectors.kafka.cluster import OUTSIDER, Cluster, Partition, patiently
from pystorm.topology.errors import PystormError

_INTERVAL_SECS = 1.0
_RENEW_SECS = 60
_LAST_COMMIT_SECS = 2.0
_MIRRORED = "pystorm-checkpoint"


class Group:
    def __init__(
        self,
        cluster: Cluster,
        name: str,
        done: Callable[[], Mapping[Partition, int]],
        logger: logging.Logger,
        mirrors: bool = False,
    ) -> None:
        """`done` says how far each partition is processed. It is called on the loop's thread.

        A group that only `mirrors` a checkpoint is not gone on from: with that checkpoint gone,
        totals would begin halfway. Offsets that anyone else has committed still count.
        """
        self._note = _MIRRORED if mirrors else ""
        self._cluster = cluster
        self._name = name
        self.member = OUTSIDER
        self._done = done
        self._logger = logger
        self._committed: Mapping[Partition, int] = {}
        self._committed_at = 0.0
        self._complaint: str | None = None
        self._turn = asyncio.Lock()

    async def offsets(self) -> dict[Partition, int]:
        return await patiently(lambda: self._cluster.group_offsets(self._name, self._note or None))

    async def keep_committing(self) -> None:
        while True:
            await self.commit()
            await asyncio.sleep(_INTERVAL_SECS)

    async def commit_last(self) -> None:
        try:
            await asyncio.wait_for(self.commit(), _LAST_COMMIT_SECS)
        except TimeoutError:
            self._complain("Kafka did not answer in time.")

    async def commit(self) -> None:
        async with self._turn:
            offsets = self._done()
            # Kafka forgets an offset that is not committed again within days.
            if offsets == self._committed and monotonic() < self._committed_at + _RENEW_SECS:
                return
            try:
                await self._cluster.commit(self._name, offsets, self.member, self._note)
            except (ConnectionError, PystormError) as error:
                self._complain(str(error))
            else:
                self._committed, self._committed_at, self._complaint = offsets, monotonic(), None

    def _complain(self, why: str) -> None:
        if why != self._complaint:
            self._complaint = why
            self._logger.warning("Offsets were not committed to group %r. %s", self._name, why)
