"""Single questions to the brokers, over aiokafka's connections and message types.

Its consumer and admin client hide the answers that matter here: they create a topic that is named,
report no offset while a coordinator loads, and say nothing of an outage or a wrong password. Each
call below is one attempt, with a deadline. It raises `ConnectionError` if waiting may help, and
`PystormError` if it will not.
"""

import asyncio
import os
import ssl
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping
from contextlib import suppress
from time import monotonic
from typing import Any, TypeVar

from aiokafka import errors
from aiokafka.conn import create_conn
from aiokafka.protocol.admin import DescribeConfigsRequest
from aiokafka.protocol.commit import OffsetCommitRequest, OffsetFetchRequest
from aiokafka.protocol.coordination import FindCoordinatorRequest
from aiokafka.protocol.metadata import MetadataRequest
from aiokafka.protocol.offset import OffsetRequest

from pystorm.connectors.kafka.bulk import BulkConnection
from pystorm.connectors.kafka.config import Address, ClientConfig
from pystorm.topology.errors import PystormError, did_you_mean

T = TypeVar("T")
Partition = tuple[str, int]
Leaders = Mapping[Partition, Address | None]

LATEST, EARLIEST = -1, -2
OUTSIDER = -1, ""
FETCHES = "fetch"
"""The lane for large answers."""
_TOPIC_RESOURCE = 2
_CREATION_SECS = 5
_REFUSALS = (
    errors.SaslAuthenticationFailed,
    errors.UnsupportedSaslMechanismError,
    errors.IllegalSaslStateError,
    errors.IncompatibleBrokerVersion,
    ssl.SSLCertVerificationError,
)


class NotReady(ConnectionError):
    """A broker answered, and will know better soon: it is electing a leader, or loading."""


class Cluster:
    def __init__(self, config: ClientConfig) -> None:
        self.config = config
        self._brokers = config.addresses()
        self._connections: dict[tuple[Address, str], Any] = {}

    async def ask(self, broker: Address, request: Any, lane: str = "") -> Any:
        """A broker answers a connection's requests in turn, so slow ones take another `lane`."""
        key, where = (broker, lane), "Kafka at {}:{}".format(*broker)
        reused = key in self._connections
        try:
            if (connection := self._connections.get(key)) is None:
                connect = BulkConnection.open if lane == FETCHES else create_conn
                made = await connect(*broker, **self.config.connection())
                if (connection := self._connections.setdefault(key, made)) is not made:
                    made.close()
            return await connection.send(request)
        except _REFUSALS as error:
            raise PystormError(
                f"{where} cannot be used: {error}. Check the security settings in client_config."
            ) from None
        except (OSError, errors.KafkaError) as error:
            if broken := self._connections.pop(key, None):
                broken.close()
            # Brokers close connections that have been idle.
            if reused and not isinstance(error, TimeoutError):
                return await self.ask(broker, request, lane)
            raise ConnectionError(f"{where} cannot be reached: {_reason(error)}.") from None

    async def ask_any(self, request: Any) -> Any:
        for broker in self._brokers:
            try:
                return await self.ask(broker, request)
            except ConnectionError as error:
                failure = error
                self._brokers = [*(each for each in self._brokers if each != broker), broker]
        raise failure

    async def leaders(self, topics: Collection[str] | None, create: bool = False) -> Leaders:
        """Every partition of those topics that exist. None asks for all but Kafka's own."""
        answer = await self.ask_any(MetadataRequest(topics and list(topics), create))
        brokers = {node: (host, port) for node, host, port, _ in answer.brokers}
        known = {*brokers.values(), *self.config.addresses()}
        self._brokers = sorted(known, key=lambda broker: broker != self._brokers[0])
        found: dict[Partition, Address | None] = {}
        for code, topic, internal, partitions in answer.topics:
            if not errors.for_code(code).retriable:
                check(code, f"topic {topic!r}")
            if topics or not internal:
                found |= {(topic, index): brokers.get(node) for _, index, node, *_ in partitions}
        return found

    async def existing(self, topics: Collection[str], create: bool = False) -> Leaders:
        """As `leaders`, but a missing topic is an error. A new one takes a moment to be known."""
        deadline = monotonic() + (_CREATION_SECS if create else 1)
        while True:
            found = await self.leaders(topics, create)
            missing = set(topics) - {topic for topic, _ in found}
            if not missing:
                return found
            if monotonic() > deadline:
                others = {topic for topic, _ in await self.leaders(None)}
                hint = did_you_mean(min(missing), others) or " Check the name, or create it."
                raise PystormError(f"Kafka has no topic {min(missing)!r}.{hint}")
            await asyncio.sleep(0.1)

    async def offsets(
        self, leaders: Leaders, at: int, committed: bool = False
    ) -> dict[Partition, int]:
        """`at` is EARLIEST, LATEST or epoch milliseconds; a time after every record gives -1.

        With `committed`, a partition ends where its oldest open transaction begins.
        """
        found = {}
        for leader in set(leaders.values()):
            led = [partition for partition in leaders if leaders[partition] == leader]
            if leader is None:
                raise NotReady(f"Kafka has no leader for {describe(led[0])}.")
            asked = by_topic((topic, (index, at)) for topic, index in led)
            answer = await self.ask(leader, OffsetRequest(-1, int(committed), asked))
            for topic, partitions in answer.topics:
                for index, code, _, offset in partitions:
                    check(code, describe((topic, index)))
                    found[topic, index] = offset
        return found

    async def group_offsets(self, group: str, unless: str | None = None) -> dict[Partition, int]:
        """Without those that were committed with the note `unless`."""
        answer = await self.ask_coordinator(group, OffsetFetchRequest(group, None))
        check(answer.error_code, f"group {group!r}")
        found = {}
        for topic, partitions in answer.topics:
            for index, offset, note, code in partitions:
                check(code, f"group {group!r}")
                if offset >= 0 and (unless is None or note != unless):
                    found[topic, index] = offset
        return found

    async def commit(
        self, group: str, offsets: Mapping[Partition, int], member: tuple[int, str], note: str
    ) -> None:
        """`member` is a generation and an id. An outsider may commit only to an empty group."""
        asked = by_topic((topic, (index, at, note)) for (topic, index), at in offsets.items())
        answer = await self.ask_coordinator(group, OffsetCommitRequest(group, *member, -1, asked))
        for _, partitions in answer.topics:
            for _, code in partitions:
                if code == errors.UnknownMemberIdError.errno and member == OUTSIDER:
                    raise PystormError(f"Other consumers use group {group!r}. Set group_id.")
                if code != errors.UnknownTopicOrPartitionError.errno:
                    check(code, f"group {group!r}")

    async def topic_settings(self, topic: str, *names: str) -> dict[str, str]:
        """Empty if this client is not allowed to see them."""
        answer = await self.ask_any(DescribeConfigsRequest([(_TOPIC_RESOURCE, topic, names)]))
        [(code, *_, entries)] = answer.resources
        if code != errors.TopicAuthorizationFailedError.errno:
            check(code, f"topic {topic!r}")
        return {name: value for name, value, *_ in entries}

    async def close(self) -> None:
        await asyncio.gather(*(each.close() for each in self._connections.values()))

    async def ask_coordinator(self, group: str, request: Any) -> Any:
        found = await self.ask_any(FindCoordinatorRequest(group, 0))
        check(found.error_code, f"group {group!r}")
        return await self.ask((found.host, found.port), request)


async def patiently(attempt: Callable[[], Awaitable[T]]) -> T:
    """New topics and a cluster's first groups take a moment, which is not worth an error."""
    deadline = monotonic() + _CREATION_SECS
    while monotonic() < deadline:
        with suppress(NotReady):
            return await attempt()
        await asyncio.sleep(0.05)
    return await attempt()


def check(code: int, subject: str) -> None:
    if code:
        kind = errors.for_code(code)
        name = f"error {code}" if kind is errors.UnknownError else kind.message
        if kind.retriable or kind is errors.UnknownError:
            raise NotReady(f"Kafka cannot serve {subject} at present: {name}.")
        raise PystormError(f"Kafka refuses the use of {subject}: {name}.")


def describe(partition: Partition) -> str:
    return f"partition {partition[1]} of topic {partition[0]!r}"


def by_topic(items: Iterable[tuple[str, Any]]) -> list[tuple[str, list[Any]]]:
    grouped: dict[str, list[Any]] = {}
    for topic, item in items:
        grouped.setdefault(topic, []).append(item)
    return list(grouped.items())


def _reason(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return "it did not answer in time"
    if isinstance(error, ConnectionRefusedError) and error.errno:
        return os.strerror(error.errno)
    if isinstance(error, errors.KafkaError | ConnectionResetError):
        return "it closed the connection, as it also does if security_protocol is wrong"
    return str(error)
