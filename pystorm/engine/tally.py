"""What a task owes the spouts' ledgers, gathered until it next sends."""

from collections.abc import Iterable

from pystorm.engine.frames import Cause, Report
from pystorm.engine.roots import INDEX_BITS, batch_id, members, spout_of
from pystorm.topology.tuples import Root


class Tally:
    """An input's edge and the edges of what came of it must leave in one `take`.

    Sent apart, the first could bring a ledger entry to zero while its children are in flight.
    """

    def __init__(self, parks: bool = False) -> None:
        self._parks = parks
        self._reports: dict[int, Report] = {}

    def __bool__(self) -> bool:
        return bool(self._reports)

    def toggle_edge(self, edge: int, batches: Iterable[int]) -> None:
        """Once when a frame is made, and once when it has been processed."""
        for batch in batches:
            edges = self._report(batch).edges
            edges[batch] = edges.get(batch, 0) ^ edge

    def toggle_hold(self, root: Root, hold: int) -> None:
        """Once when a tuple outlives its frame unacked, and once when it is acked."""
        for member in members(root):
            holds = self._report(member >> INDEX_BITS).holds
            holds[member] = holds.get(member, 0) ^ hold

    def fail(self, root: Root, cause: Cause) -> None:
        for member in members(root):
            self._report(member >> INDEX_BITS).failures.append((member, cause))

    def reset_timeout(self, root: Root) -> None:
        for member in members(root):
            self._report(member >> INDEX_BITS).resets.append(member)

    def await_end(self, spouts: Iterable[int]) -> None:
        for spout in spouts:
            self._report(batch_id(0, spout, False)).awaits_end = True

    def take(self) -> list[Report]:
        reports = list(self._reports.values())
        self._reports.clear()
        return reports

    def _report(self, batch: int) -> Report:
        spout = spout_of(batch)
        report = self._reports.get(spout)
        if report is None:
            report = self._reports[spout] = Report(spout, parks=self._parks)
        return report
