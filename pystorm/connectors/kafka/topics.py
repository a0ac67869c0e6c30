"""Which partitions a source reads, which task has each, and where in them it starts."""

import re
from collections.abc import Collection, Mapping, Sequence
from datetime import datetime
from typing import Protocol, runtime_checkable
from zlib import crc32

from pystorm.connectors.kafka.cluster import EARLIEST, LATEST, Partition
from pystorm.topology.errors import InvalidTopology

_NAME = re.compile(r"[A-Za-z0-9._-]{1,249}")
_YEAR_5000_SECS = 1e11


def check_name(topic: object, hint: str = "") -> str:
    if not isinstance(topic, str) or not _NAME.fullmatch(topic):
        raise InvalidTopology(
            f"{topic!r} is not a Kafka topic's name, which has only letters, digits, "
            f"'.', '_' and '-'.{hint}"
        )
    return topic


@runtime_checkable
class Pattern(Protocol):
    def fullmatch(self, text: str, /) -> object: ...


class Topics:
    """Some topics by name, or all whose whole name matches a pattern."""

    def __init__(self, given: str | Sequence[str] | Pattern) -> None:
        self.pattern = given if isinstance(given, Pattern) else None
        self.names: list[str] | None = None
        if self.pattern is None:
            several = given and isinstance(given, Collection) and not isinstance(given, str)
            listed: Collection[object] = given if several else [given]  # type: ignore[assignment]
            hint = " Give several as a list, and a pattern as re.compile(...)."
            self.names = sorted({check_name(topic, hint) for topic in listed})

    def __contains__(self, topic: str) -> bool:
        return bool(self.pattern.fullmatch(topic)) if self.pattern else topic in (self.names or ())

    def owner(self, partition: Partition, task_count: int) -> int:
        """It depends on no other partition, so tasks that learn of new ones at different times
        still agree, and none ever changes hands."""
        topic, index = partition
        return (index + (self.names.index(topic) if self.names else crc32(topic.encode()))) % (
            task_count
        )

    def resume(
        self, saved: Mapping[Partition, int], beginnings: Mapping[Partition, int]
    ) -> dict[Partition, int]:
        """The positions that follow from what an earlier run has saved.

        A partition that has appeared since is read from its beginning: to start it at "latest"
        would skip what was written meanwhile.
        """
        followed = {topic for topic, _ in saved if topic in self}
        return {
            partition: saved.get(partition, beginning)
            for partition, beginning in beginnings.items()
            if partition[0] in followed or (followed and self.pattern)
        }


def parse_start(start: object) -> int:
    """EARLIEST, LATEST or epoch milliseconds."""
    if start in ("earliest", "latest"):
        return EARLIEST if start == "earliest" else LATEST
    try:
        at = datetime.fromisoformat(start) if isinstance(start, str) else start
    except ValueError:
        at = None
    if isinstance(at, datetime) and at.tzinfo:
        at = at.timestamp()
    if isinstance(at, bool) or not isinstance(at, int | float) or not 0 <= at < _YEAR_5000_SECS:
        raise InvalidTopology(
            'start must be "earliest", "latest", epoch seconds, or a datetime or ISO 8601 text '
            f"with its time zone, not {start!r}."
        )
    return round(at * 1000)
