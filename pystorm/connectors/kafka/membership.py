"""A seat in a consumer group, whose members share the partitions of their topics.

It speaks Kafka's classic protocol, in which every member gives up all its partitions whenever one
comes or goes, so Java's consumers can be in the same group.
"""

from collections.abc import Collection, Mapping
from contextlib import suppress
from itertools import groupby

from aiokafka import errors
from aiokafka.coordinator.protocol import ConsumerProtocolMemberAssignment as Assignment
from aiokafka.coordinator.protocol import ConsumerProtocolMemberMetadata as Subscription
from aiokafka.protocol.group import (
    HeartbeatRequest,
    JoinGroupRequest,
    LeaveGroupRequest,
    SyncGroupRequest,
)

from pystorm.connectors.kafka.cluster import Cluster, Partition, by_topic, check
from pystorm.connectors.kafka.topics import Topics
from pystorm.topology.errors import PystormError

SESSION_MS = 10_000
JOIN_MS = 60_000
_OUTDATED = {
    kind.errno
    for kind in (
        errors.UnknownMemberIdError,
        errors.IllegalGenerationError,
        errors.RebalanceInProgressError,
        errors.MemberIdRequired,
    )
}


class Membership:
    def __init__(self, cluster: Cluster, patient: Cluster, group: str, topics: Topics) -> None:
        """`patient` waits `JOIN_MS` for an answer, as a join is answered once all have joined."""
        self._cluster, self._patient, self._group, self._topics = cluster, patient, group, topics
        self.generation, self.id = -1, ""
        self.topics: set[str] = set()
        """Those that it wants, and that exist."""
        self._others: set[str] = set()
        self._known: set[Partition] = set()

    async def join(self) -> set[Partition]:
        """Returns its share."""
        while (share := await self._join()) is None:
            pass
        return share

    async def is_current(self) -> bool:
        """A heartbeat. False means that it must join again."""
        request = HeartbeatRequest(self._group, self.generation, self.id)
        return self._accepted(
            (await self._cluster.ask_coordinator(self._group, request)).error_code
        )

    async def partitions_changed(self) -> bool:
        return await self._partitions() != self._known

    async def leave(self) -> None:
        """Otherwise the others wait out its session."""
        with suppress(ConnectionError, PystormError):
            if self.id:
                request = LeaveGroupRequest(self._group, self.id)
                await self._cluster.ask_coordinator(self._group, request)

    async def _join(self) -> set[Partition] | None:
        self._others = set()
        self._known = await self._partitions()
        self.topics = {topic for topic, _ in self._known}
        wanted = [("range", Subscription(0, sorted(self.topics), b"").encode())]
        request = JoinGroupRequest(
            self._group, SESSION_MS, JOIN_MS // 2, self.id, None, "consumer", wanted
        )
        joined = await self._patient.ask_coordinator(self._group, request)
        self.id = joined.member_id or self.id
        if not self._accepted(joined.error_code):
            return None
        self.generation, plan = joined.generation_id, []
        # Only the leader is told of the members.
        if asked := {m[0]: Subscription.decode(m[-1]).subscription for m in joined.members}:
            self._others = {topic for topics in asked.values() for topic in topics}
            self._known = await self._partitions()
            for member, share in shares(self._known, asked).items():
                plan.append((member, Assignment(0, by_topic(share), b"").encode()))
        request = SyncGroupRequest(self._group, self.generation, self.id, None, plan)
        synced = await self._patient.ask_coordinator(self._group, request)
        if not self._accepted(synced.error_code):
            return None
        given = synced.member_assignment
        return set(map(tuple, Assignment.decode(given).partitions())) if given else set()

    async def _partitions(self) -> set[Partition]:
        names = self._topics.names
        found = await self._cluster.leaders(names and {*names, *self._others})
        return {each for each in found if each[0] in self._topics or each[0] in self._others}

    def _accepted(self, code: int) -> bool:
        if code == errors.UnknownMemberIdError.errno:
            self.id = ""
        if code not in _OUTDATED:
            check(code, f"group {self._group!r}")
        return not code


def shares(
    partitions: Collection[Partition], asked: Mapping[str, Collection[str]]
) -> dict[str, list[Partition]]:
    """Each partition goes to whoever has the fewest, of those who have asked for its topic."""
    given: dict[str, list[Partition]] = {member: [] for member in sorted(asked)}
    for topic, some in groupby(sorted(partitions), key=lambda partition: partition[0]):
        takers = [share for member, share in given.items() if topic in asked[member]]
        for partition in some if takers else ():
            min(takers, key=len).append(partition)
    return given
