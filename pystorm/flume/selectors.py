"""Which of its channels a source's events go to."""

import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, NamedTuple, Protocol

from pystorm.flume.events import Events
from pystorm.flume.keys import Keys


class Route(NamedTuple):
    channel: str | None
    """None for events that have nowhere to go."""
    events: Events
    required: bool = True


class Selector(Protocol):
    def routes(self, events: Events, channels: Sequence[str]) -> Iterator[Route]: ...


class Replicating:
    keys = Keys(optional="optional")

    def __init__(self, optional: Sequence[str] = ()) -> None:
        self._optional = optional

    def routes(self, events: Events, channels: Sequence[str]) -> Iterator[Route]:
        return (Route(channel, events, channel not in self._optional) for channel in channels)


class Multiplexing:
    keys = Keys(header="header", mapping="mapping.*", optional="optional.*", default="default")

    def __init__(
        self,
        header: str = "flume.selector.header",
        mapping: Mapping[str, Sequence[str]] | None = None,
        optional: Mapping[str, Sequence[str]] | None = None,
        default: Sequence[str] = (),
    ) -> None:
        self._header = header
        self._mapping, self._optional, self._default = mapping or {}, optional or {}, default

    def routes(self, events: Events, channels: Sequence[str]) -> Iterator[Route]:
        headers = events.headers if isinstance(events.headers, list) else [events.headers]
        values = [each.get(self._header, "") for each in headers]
        wanted: dict[tuple[str | None, bool], set[str]] = {}
        for value in (present := set(values)):
            targets: dict[str | None, bool] = dict.fromkeys(self._optional.get(value, ()), False)
            targets |= dict.fromkeys(self._mapping.get(value, self._default), True)
            for target in targets.items() or [(None, True)]:
                wanted.setdefault(target, set()).add(value)
        for channel in (*channels, None):
            for required in (True, False):
                if own := wanted.get((channel, required)):
                    whole = own == present
                    chosen = events if whole else events.where([each in own for each in values])
                    yield Route(channel, chosen, required)


class LoadBalancing:
    """Events are dealt out one by one, as in Flume."""

    keys = Keys(policy="policy")

    def __init__(self, policy: Literal["round_robin", "random"] = "round_robin") -> None:
        self._random = policy == "random"
        self._turn = 0

    def routes(self, events: Events, channels: Sequence[str]) -> Iterator[Route]:
        width, turn = len(channels), self._turn
        self._turn = (turn + len(events)) % width
        order = (
            random.sample(channels, width) if self._random else [*channels[turn:], *channels[:turn]]
        )
        for index, channel in enumerate(order[: len(events)]):
            yield Route(channel, events[index::width])
