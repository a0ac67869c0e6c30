"""Events, as they travel: in batches."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, compress, groupby, repeat

Headers = Mapping[str, str]


@dataclass(slots=True, eq=False)
class Events:
    """Bodies, with one mapping of headers for them all or a list that has one for each.

    Channels share a batch and events share mappings, so nothing in it is ever changed in place.
    """

    bodies: list[bytes]
    headers: Headers | list[Headers] = field(default_factory=dict)

    @classmethod
    def of(cls, events: Iterable[tuple[Headers, bytes]]) -> "Events":
        pairs = list(events)
        return cls([body for _, body in pairs], [headers for headers, _ in pairs])

    @classmethod
    def joined(cls, batches: Sequence["Events"]) -> "Events":
        if len(batches) == 1:
            return batches[0]
        bodies = list(chain.from_iterable(batch.bodies for batch in batches))
        first = batches[0].headers if batches else {}
        if not isinstance(first, list) and all(batch.headers == first for batch in batches):
            return cls(bodies, first)
        return cls(bodies, list(chain.from_iterable(batch.each_headers() for batch in batches)))

    def __len__(self) -> int:
        return len(self.bodies)

    def __iter__(self) -> Iterator[tuple[Headers, bytes]]:
        return zip(self.each_headers(), self.bodies, strict=True)

    def __getitem__(self, part: slice) -> "Events":
        headers = self.headers
        return Events(self.bodies[part], headers[part] if isinstance(headers, list) else headers)

    def each_headers(self) -> Iterable[Headers]:
        headers = self.headers
        return headers if isinstance(headers, list) else repeat(headers, len(self))

    def runs(self) -> Iterator[tuple[Headers, list[bytes]]]:
        """Neighbours with equal headers, so that headers need be looked at only once a run."""
        if not isinstance(self.headers, list):
            if self.bodies:
                yield self.headers, self.bodies
            return
        end = 0
        for headers, run in groupby(self.headers):
            start, end = end, end + len(list(run))
            yield headers, self.bodies[start:end]

    def where(self, keep: Sequence[object]) -> "Events":
        """The events at whose places `keep` is true."""
        headers = self.headers
        kept = list(compress(headers, keep)) if isinstance(headers, list) else headers
        return Events(list(compress(self.bodies, keep)), kept)

    def with_headers(self, added: Headers, preserve: bool = False) -> "Events":
        """The same headers added to each event. With `preserve`, its own values stay."""

        def merged(own: Headers) -> Headers:
            return {**added, **own} if preserve else {**own, **added}

        if not isinstance(self.headers, list):
            return Events(self.bodies, merged(self.headers))
        headers: list[Headers] = []
        for own, run in groupby(self.headers):
            headers += repeat(merged(own), len(list(run)))
        return Events(self.bodies, headers)
