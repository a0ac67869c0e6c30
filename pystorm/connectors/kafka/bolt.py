"""A bolt that writes to a Kafka topic."""

from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from time import monotonic
from typing import Any

import msgspec

from pystorm.connectors.kafka.config import ClientConfig, Servers, read_setting
from pystorm.connectors.kafka.topics import check_name
from pystorm.connectors.kafka.writer import Column, Run, TooLarge, Writer
from pystorm.formats.messages import RecordFormat, Schema
from pystorm.topology.components import Bolt
from pystorm.topology.context import Context
from pystorm.topology.errors import Halt, InvalidTopology, PystormError
from pystorm.topology.limits import MAX_TUPLE_BYTES
from pystorm.topology.retry import Reject
from pystorm.topology.secret import Secret

MISSING_MARKER = "kafka.missing.marker"
_RENEW_MARKER_SECS = 60
_ENOUGH_BYTES = 16 << 20
"""A checkpoint makes several copies of what waits for it, so past this it is asked for early."""
_RUN_BYTES = 2 << 20
_pack, _unpack = msgspec.msgpack.encode, msgspec.msgpack.decode


class KafkaBolt(Bolt):
    """Writes the fields `value` and, if there is one, `key`.

    A tuple is acked once the brokers have it. In a checkpointed topology the records wait in the
    checkpoint instead, and are then written in one transaction, exactly once.
    """

    works_without_checkpoints = True
    partitioned = True

    def __init__(
        self,
        topic: str,
        bootstrap_servers: Servers,
        format: str = "text",
        client_config: Mapping[str, Any] | None = None,
        *,
        key_format: str | None = None,
        schema: Schema | None = None,
        key_schema: Schema | None = None,
        schema_registry: str | Secret | None = None,
    ) -> None:
        self._topic = check_name(topic)
        self._client = ClientConfig(bootstrap_servers, client_config)
        self._format = RecordFormat(format, key_format, schema, key_schema, schema_registry)

    def initialize(self, conf: Mapping[str, Any], context: Context) -> None:
        for source, streams in context["source->stream->fields"].items():
            for fields in streams.values():
                if "value" not in fields:
                    raise InvalidTopology(
                        f"KafkaBolt writes the field 'value', and 'key' if there is one, but "
                        f"{source!r} emits {fields}. Rename the field in its `outputs`."
                    )
        self._open(conf, context)

    def _open(self, conf: Mapping[str, Any], context: Context) -> None:
        self._if_missing = read_setting(conf, MISSING_MARKER, ["write", "skip"])
        self._waiting: list[bytes] = []
        """Runs of records, each packed: as objects they would take several times the memory."""
        self._waiting_bytes = 0
        self._marked_at = float("-inf")
        # Named by the state's id: under the topology's name, a run that began afresh would find
        # its predecessor's marker and take its own first checkpoints for written.
        name = f"pystorm-{context.state_id}-{context['componentid']}-{context.task_index}"
        self._writer = Writer(self._client, self._topic, name if context.checkpointed else None)
        with self._stalling(starting=True):
            self._encode = self._format.encoder(self._topic)
            self._writer.open()

    def process_columns(self, columns: Any) -> None:
        self._write(columns.key if "key" in columns._fields else None, columns.value)

    def process_arrow(self, batch: Any) -> None:
        self._write(batch["key"] if "key" in batch.schema.names else None, batch["value"])

    def _write(self, keys: Any, values: Any) -> None:
        self._write_encoded(*self._encode([None] * len(values) if keys is None else keys, values))

    def _write_encoded(self, keys: Column, values: Column) -> None:
        if self._writer.name:
            packed = _pack((keys, values))
            if not self._writer.takes_any(len(packed)):
                self._reject_unfit(keys, values)
            self._waiting.append(packed)
            before = self._waiting_bytes
            self._waiting_bytes += len(packed)
            if before < _ENOUGH_BYTES <= self._waiting_bytes:
                self.request_commit()
            return
        with self._stalling():
            while True:
                self._writer.open()
                self._reject_unfit(keys, values)
                with suppress(TooLarge):
                    self._writer.write([(keys, values)])
                    return

    def prepare_commit(self, txid: int) -> list[Any]:
        if self._waiting and self._writer.marker is None:
            # Once records are in a checkpoint, no marker would mean that theirs has expired.
            with self._stalling():
                self._publish(self._writer, txid - 1, [])
        waiting, self._waiting, self._waiting_bytes = self._waiting, [], 0
        return [self._writer.name, self._topic, waiting]

    def commit(self, txid: int, data: list[Any]) -> None:
        name, topic, runs = data
        with self._stalling():
            if (name, topic) == (self._writer.name, self._topic):
                self._publish(self._writer, txid, runs)
            elif runs:
                # From before a rescale or an upgrade. Only its own writer's marker can tell.
                if name == self._writer.name:
                    self._writer.close()
                with closing(Writer(self._client, topic, name)) as writer:
                    self._publish(writer, txid, runs)

    def cleanup(self) -> None:
        self._writer.close()
        self.report_stall(None)

    def _publish(self, writer: Writer, txid: int, runs: list[bytes]) -> None:
        while True:
            # Even with nothing to write there must be a marker, young enough not to expire.
            fresh = monotonic() < self._marked_at + _RENEW_MARKER_SECS
            if not runs and writer.marker is not None and fresh:
                return
            writer.open()
            if writer.marker is not None and writer.marker >= txid:
                return
            if writer.marker is None and runs and not self._writes_unmarked(writer, txid, runs):
                runs = []
            runs = [self._without_unfit(writer, run) for run in runs]
            with suppress(TooLarge):
                writer.write(_joined(runs), txid)
                self._marked_at = monotonic()
                return

    def _writes_unmarked(self, writer: Writer, txid: int, runs: list[bytes]) -> bool:
        count = sum(len(values) for _, values in map(_unpack, runs))
        doubt = (
            f"Checkpoint {txid} holds {count:,} records for topic {writer.topic!r}, and "
            f"Kafka no longer knows whether they were written: the offset of group {writer.name!r} "
            "has expired, or was deleted with the group or the topic."
        )
        if self._if_missing is None:
            raise Halt(
                f"{doubt} Run with -c {MISSING_MARKER}=write to write them, perhaps twice, or with "
                f"-c {MISSING_MARKER}=skip to leave them out, which is right after an orderly stop."
            )
        self.logger.warning("%s Going on, as %s is %r.", doubt, MISSING_MARKER, self._if_missing)
        return self._if_missing == "write"

    def _reject_unfit(self, keys: Column, values: Column) -> None:
        for reason in self._writer.refusals(keys, values).values():
            raise Reject(reason)

    def _without_unfit(self, writer: Writer, run: bytes) -> bytes:
        """The topic's limits may have changed since the tuples came, or have been unknown. The
        letters are written ahead of the transaction: after it, a crash would lose them."""
        if writer.takes_any(len(run)):
            return run
        keys, values = _unpack(run)
        if not (refused := writer.refusals(keys, values)):
            return run
        for at, reason in refused.items():
            record = [data and data[: MAX_TUPLE_BYTES // 2] for data in (keys[at], values[at])]
            self.dead_letter(record, reason)
        kept = [at for at in range(len(values)) if at not in refused]
        return _pack([[column[at] for at in kept] for column in (keys, values)])

    @contextmanager
    def _stalling(self, starting: bool = False) -> Iterator[None]:
        """Once running, even a refusal is an outage: no tuple is to blame for a password."""
        try:
            yield
        except (ConnectionError, PystormError) as error:
            if isinstance(error, PystormError if starting else Halt):
                raise
            self.report_stall(str(error))
            raise ConnectionError(str(error)) from None
        self.report_stall(None)


def _joined(runs: list[bytes]) -> Iterator[Run]:
    """Unpacked a few at a time. Each alone would make small batches, and many requests."""
    keys: list[bytes | None] = []
    values: list[bytes | None] = []
    size = 0
    for run in runs:
        more_keys, more_values = _unpack(run)
        keys += more_keys
        values += more_values
        if (size := size + len(run)) >= _RUN_BYTES:
            yield keys, values
            keys, values, size = [], [], 0
    yield keys, values
