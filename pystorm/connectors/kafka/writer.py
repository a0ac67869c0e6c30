"""Writes encoded records to one topic, plainly or in transactions. It knows nothing of tuples.

A transaction cannot be resumed after a crash. So each carries a *marker*, its txid, committed as
an offset of a private group; whoever finds the marker at or past a txid knows that it is written.

Invariants:
    * A producer is never used again after any failure: the outcome of its last request is unknown.
    * The marker is read only after this producer has fenced all earlier ones of its name, which
      also ends their transactions. Read sooner, it could still change.
"""

import asyncio
from collections.abc import Awaitable, Coroutine, Iterable, Iterator
from itertools import chain, count, repeat, starmap, takewhile
from time import monotonic, time
from typing import Any, TypeVar

from aiokafka import AIOKafkaProducer, TopicPartition, errors

from pystorm.connectors.kafka.cluster import Cluster, Leaders, NotReady, patiently
from pystorm.connectors.kafka.config import ClientConfig
from pystorm.connectors.kafka.loop import Loop
from pystorm.connectors.kafka.partitioning import Column as Column
from pystorm.connectors.kafka.partitioning import shares
from pystorm.topology.errors import PystormError

T = TypeVar("T")
Run = tuple[Column, Column]
"""The keys and the values of some records."""

_OVERHEAD_BYTES = 100
"""What a batch adds to its only record."""
_WAVE_BYTES = 16 << 20
"""Sent before waiting. One request takes a batch of every partition, and brokers limit its size."""
_MOST_RECORDS = 1 << 30
"""A producer's sequence numbers wrap round at twice this, and brokers then refuse them."""
_REFRESH_SECS = 5.0
_PROBE_SECS = 1.0
_REFUSALS = (
    errors.TopicAuthorizationFailedError,
    errors.GroupAuthorizationFailedError,
    errors.ClusterAuthorizationFailedError,
    errors.TransactionalIdAuthorizationFailed,
    errors.InvalidTransactionTimeout,
)


class TooLarge(ConnectionError):
    """The broker refused a batch. The writer has lowered its limits, so try again at once."""


class Writer:
    def __init__(
        self, config: ClientConfig, topic: str, name: str | None = None, acks: int = -1
    ) -> None:
        """With a `name` it writes in transactions, and takes over from any writer of that name.
        `acks` is how many replicas must confirm a record: 0, 1, or -1 for all."""
        self.topic = topic
        self.name = name
        self.marker: int | None = None
        """While open: the last txid that was written under this name, if Kafka knows of any."""
        self._config = config
        self._acks = acks
        self._loop: Loop | None = None
        self._producer: Any = None
        self._leaders: Leaders = {}
        self._settings: dict[str, str] = {}
        self._refused_record = self._refused_batch = 1 << 31
        self._refreshed_at = self._moved_at = 0.0
        self._written = 0
        self._turns = count(hash(name or self))

    def open(self) -> None:
        """Make sure of a producer, and of what is known about the topic."""
        if self._written > _MOST_RECORDS:
            self.close()
        if self._loop is None:
            self._cluster, self._loop, self._written = Cluster(self._config), Loop(), 0
            self._run(self._start())
        elif monotonic() > self._refreshed_at + _REFRESH_SECS:
            self._run(self._refresh())

    def takes_any(self, size: int) -> bool:
        """Whether it is sure to take every record of up to this size."""
        return not self._compacted and size <= self._most

    def refusals(self, keys: Column, values: Column) -> dict[int, str]:
        """The records that the topic would not take, by their index, each with the reason."""
        found = {}
        if self._compacted and None in keys:
            reason = f"Topic {self.topic!r} is compacted, so a record needs a key."
            found = {at: reason for at, key in enumerate(keys) if key is None}
        most = self._most
        if _longest(keys) + _longest(values) > most:
            for at, (key, value) in enumerate(zip(keys, values, strict=True)):
                if (size := len(key or b"") + len(value or b"")) > most:
                    found[at] = (
                        f"A record of {size:,} bytes is too large for topic {self.topic!r}. "
                        "Raise the topic's max.message.bytes, or write less."
                    )
        return found

    def write(self, runs: Iterable[Run], txid: int | None = None) -> None:
        """After `open`. It returns once every record is safe; with a `txid`, all or none are."""
        if txid is None:
            self._run(self._watched(self._send(runs)))
        else:
            self._run(self._watched(self._transact(runs, txid)))
            self.marker = txid

    def close(self) -> None:
        loop, producer = self._loop, self._producer
        self._loop = self._producer = self.marker = None
        if loop:
            loop.close(self._cluster.close, *([producer.stop] if producer else []))

    @property
    def _limit(self) -> int:
        return int(self._settings.get("max.message.bytes", 1 << 31))

    @property
    def _most(self) -> int:
        return min(self._limit - _OVERHEAD_BYTES, self._refused_record - 1)

    @property
    def _compacted(self) -> bool:
        return "compact" in self._settings.get("cleanup.policy", "")

    def _run(self, work: Coroutine[Any, Any, None]) -> None:
        assert self._loop is not None
        try:
            self._loop.run(work)
        except BaseException as error:
            self.close()
            if isinstance(error, _REFUSALS):
                raise PystormError(f"Kafka refuses writes to {self.topic!r}: {error}") from None
            if isinstance(error, errors.KafkaError):
                raise ConnectionError(f"Writing to {self.topic!r} failed: {error}") from None
            raise

    async def _start(self) -> None:
        await self._cluster.existing([self.topic], create=True)
        await patiently(self._refresh)
        config = self._config
        self._producer = AIOKafkaProducer(
            bootstrap_servers=[
                f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
                for host, port in config.addresses()
            ],
            acks=self._acks,
            enable_idempotence=self._acks == -1,
            transactional_id=self.name,
            transaction_timeout_ms=config["transaction_timeout_ms"],
            compression_type=config["compression_type"],
            max_batch_size=min(
                config["max_batch_size"], self._limit * 3 // 4, self._refused_batch // 2
            ),
            retry_backoff_ms=20,
            **config.connection(),
        )
        await self._watched(self._producer.start())
        await self._watched(self._producer.partitions_for(self.topic))
        if name := self.name:
            offsets = await patiently(lambda: self._cluster.group_offsets(name))
            self.marker = offsets.get((self.topic, 0))

    async def _refresh(self) -> None:
        leaders = await self._cluster.leaders([self.topic])
        if not any(leaders.values()):
            raise NotReady(f"Kafka has no leader for topic {self.topic!r}.")
        if self._producer and len(leaders) != len(self._leaders):
            await self._watched(self._producer.client.force_metadata_update())
        # Keys would move if a broker that lags were believed to have fewer partitions.
        if not self._producer or len(leaders) >= len(self._leaders):
            self._leaders = leaders
        settings = await self._cluster.topic_settings(
            self.topic, "max.message.bytes", "cleanup.policy"
        )
        if settings != self._settings:
            self._settings, self._refused_record, self._refused_batch = settings, 1 << 31, 1 << 31
        self._refreshed_at = monotonic()

    async def _transact(self, runs: Iterable[Run], txid: int) -> None:
        producer, marker = self._producer, {TopicPartition(self.topic, 0): txid}
        await producer.begin_transaction()
        await producer.send_offsets_to_transaction(marker, self.name)
        await self._send(runs)
        await producer.commit_transaction()

    async def _send(self, runs: Iterable[Run]) -> None:
        wave: list[tuple[int, Any]] = []
        size = 0
        for partition, batch in chain.from_iterable(starmap(self._batches, runs)):
            self._written += batch.record_count()
            wave.append((partition, batch))
            size += batch.size()
            if size >= _WAVE_BYTES:
                await self._deliver(wave)
                wave, size = [], 0
        await self._deliver(wave)

    async def _deliver(self, wave: list[tuple[int, Any]]) -> None:
        # Only the futures tell of a refused batch: a transaction would commit without it.
        deliveries = []
        for partition, batch in wave:
            batch.close()
            size, self._moved_at = batch.size(), monotonic()
            delivery = await self._producer.send_batch(batch, self.topic, partition=partition)
            deliveries.append((delivery, batch.record_count(), size))
        for delivery, records, size in deliveries:
            try:
                await delivery
                self._moved_at = monotonic()
            except (errors.MessageSizeTooLargeError, errors.RecordListTooLargeError) as error:
                if records > 1:
                    self._refused_batch = size
                else:
                    self._refused_record = max(size - _OVERHEAD_BYTES, 1)
                raise TooLarge(str(error)) from None

    def _batches(self, keys: Column, values: Column) -> Iterator[tuple[int, Any]]:
        """Keys go where Kafka's Java client sends them. Keyless batches take turns."""
        served = [index for (_, index), leader in self._leaders.items() if leader]
        for index, records in shares(keys, values, len(self._leaders)).items():
            for batch in self._filled(*records):
                yield served[next(self._turns) % len(served)] if index is None else index, batch

    def _filled(self, keys: Column, values: Column) -> Iterator[Any]:
        """The batch's own `append` takes four times as long as the builder that it wraps."""
        now_ms, done = repeat(int(time() * 1000)), 0
        rest = iter(keys), iter(values)
        while done < len(values):
            batch = self._producer.create_batch()
            # The record that did not fit has been drawn already. An empty batch takes any.
            own = (
                chain([column[done]], more) if done else more
                for column, more in zip((keys, values), rest, strict=True)
            )
            added = map(batch._builder.append, count(), now_ms, *own, repeat([]))
            batch._relative_offset = len(list(takewhile(bool, added)))
            done += batch.record_count()
            yield batch

    async def _watched(self, work: Awaitable[T]) -> T:
        """The producer waits an outage out in silence, so ask the brokers what is wrong."""
        task, self._moved_at = asyncio.ensure_future(work), monotonic()
        while not task.done():
            await asyncio.wait([task], timeout=_PROBE_SECS)
            if not task.done():
                await self._cluster.leaders([self.topic])
            if not task.done() and monotonic() > self._moved_at + self._config.timeout_secs:
                raise ConnectionError(f"Kafka has not confirmed a write to {self.topic!r} in time.")
        return task.result()


def _longest(column: Column) -> int:
    return max(map(len, filter(None, column)), default=0)
