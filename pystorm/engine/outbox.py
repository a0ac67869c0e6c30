"""Turns one task's emitted rows into frames, and holds each until its channel has credit."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

from msgspec import Raw

from pystorm.engine.blocks import Block, Entry, Lineage, blocks_of, encode_body
from pystorm.engine.credits import Sender
from pystorm.engine.frames import Credit, Frame, Kind
from pystorm.engine.loans import Loan
from pystorm.engine.roots import UNTRACKED, batches_of
from pystorm.engine.routing import Fields, Router, Shares, make_router, split_addressed
from pystorm.engine.tally import Tally
from pystorm.topology.plan import Edge, Plan

BACK_EDGE_BYTES = 32 << 20
"""How far the back edge of a cycle, which never waits, may run ahead of its receiver."""
_FIRST_BATCH_ROWS = 8


class Outbox:
    def __init__(
        self,
        plan: Plan,
        task: int,
        generation: int,
        *,
        nearby: Collection[int],
        new_edge: Callable[[], int],
        exact_shuffle: bool = False,
        custom: Callable[[str, Edge], Any] = lambda bolt, edge: None,
    ) -> None:
        """`nearby` are the tasks of this worker; `custom` gives a subscription's own grouping."""
        me = plan.owners[task]
        self._new_edge, self._nearby = new_edge, nearby
        self._lineage = Lineage.ROOT
        if plan.checkpointed:
            self._lineage = Lineage.TIME if me.id in plan.timed else Lineage.NOTHING
        self._senders: dict[int, Sender] = {}
        self._routers: dict[str, list[Router]] = {stream: [] for stream in me.streams}
        for bolt, edge in plan.subscribers(me.id):
            is_back = plan.is_back_edge(me.id, bolt.id)
            for target in bolt.tasks:
                self._senders.setdefault(target, Sender(task, target, generation, is_back))
            router = make_router(
                edge,
                me.streams[edge.stream].fields,
                task,
                bolt.tasks,
                index=task - me.first_task,
                nearby=[target for target in bolt.tasks if target in nearby],
                senders=self._senders,
                exact_shuffle=exact_shuffle,
                custom=custom(bolt.id, edge),
            )
            self._routers[edge.stream].append(router)
        self._backlog: dict[int, Sender] = {}
        self._last_marks: dict[int, tuple[Kind, tuple[Any, ...]]] = {}
        self._probes: list[Frame] = []
        self._narrowest: int | None = None
        self._latest: Collection[int] = ()
        """The tasks that the last rows went to."""
        self.row_bytes = 32.0
        self.transferred = dict.fromkeys(me.streams, 0)
        self.sent_untracked = False

    @property
    def blocked(self) -> bool:
        return bool(self._backlog)

    def welcome_rows(self) -> int:
        """A batch size that the slowest receiver clears in a fraction of what its credit covers."""
        if self._narrowest is None:
            # A task whose keys do not come gets no chance to widen its window.
            unused = {
                target
                for routers in self._routers.values()
                for router in routers
                if isinstance(router, Fields) and any(t in self._latest for t in router.targets)
                for target in router.targets
                if target not in self._latest
            }
            windows = [
                sender.limit - sender.consumed
                for target, sender in self._senders.items()
                if sender.bytes_per_sec and target not in unused
            ]
            self._narrowest = min(windows, default=0 if self._senders else 1 << 20)
        return (
            int(self._narrowest / 2 / self.row_bytes) + 1 if self._narrowest else _FIRST_BATCH_ROWS
        )

    def choose(self, stream: str, row: Sequence[Any], direct_task: int | None) -> list[int]:
        """The tasks that one captured row goes to."""
        routers = self._routers[stream]
        if direct_task is not None:
            return [direct_task] * any(direct_task in router.targets for router in routers)
        (block,) = blocks_of([Entry(stream, row, UNTRACKED)])
        return [task for task, _ in self._route(block)]

    def dispatch(
        self, blocks: Sequence[Block], known: tuple[int, ...], tally: Tally, now: float
    ) -> list[tuple[int, Block]]:
        """Frame the rows, and note each frame's edge. Returns what overflowed a back edge.

        `known` is empty, or promises that every row has one root, in one of these batches. A frame
        may then hold a batch open that it has no row of, which is safe.
        """
        shares: dict[int, list[Block]] = {}
        for block in blocks:
            for target, share in self._route(block):
                shares.setdefault(target, []).append(share)
        overflow: list[tuple[int, Block]] = []
        rows = size = 0
        for target, parts in shares.items():
            sender = self._senders[target]
            if sender.is_back_edge and sender.position - sender.consumed > BACK_EDGE_BYTES:
                overflow += [(target, part) for part in parts]
                continue
            size += self._frame(target, parts, known, tally, now)
            for part in parts:
                rows += (count := len(part))
                self.transferred[part.stream] += count
        if rows:
            self._latest = set(shares)
            self.row_bytes = size / rows
        return overflow

    def _route(self, block: Block) -> Shares:
        if block.target is not None:
            return [(block.target, block)]
        if block.targets is not None:
            return split_addressed(block)
        routers = self._routers[block.stream]
        return [share for router in routers for share in router.split(block, self.row_bytes)]

    def _frame(
        self, target: int, parts: list[Block], known: tuple[int, ...], tally: Tally, now: float
    ) -> int:
        shared: Sequence[frozenset[int]] = ()
        untracked = False
        batches = known
        if self._lineage is not Lineage.ROOT:
            batches = ()
        elif not known:
            roots = set().union(*(part.roots for part in parts))
            untracked = UNTRACKED in roots
            shared = [root for root in roots if type(root) is frozenset]
            batches = tuple(batches_of(roots))
        lends = self._lineage is not Lineage.ROOT and target in self._nearby and Loan.suits(parts)
        body: Any = (
            Loan(parts, self._lineage) if lends else Raw(encode_body(parts, shared, self._lineage))
        )
        sender = self._backlog[target] = self._senders[target]
        frame = sender.push(Kind.DATA, len(body))
        frame.body, frame.batches, frame.sent_at = body, batches, now
        frame.mixed = untracked or bool(shared)
        self.sent_untracked |= untracked
        # Each destination has an edge of its own: two equal ones would cancel out.
        frame.edge = self._new_edge()
        tally.toggle_edge(frame.edge, batches)
        return len(body)

    def mark(self, kind: Kind, marks: tuple[Any, ...], only: Collection[int] | None = None) -> None:
        """Queue a frame that is not data on every channel, or on those to `only` these tasks."""
        for target in self._senders if only is None else only:
            self._last_marks[target] = kind, marks
            self._backlog[target] = self._senders[target]
            self._senders[target].push(kind, marks=marks)

    def resync(self) -> None:
        """After a loss: ask every receiver for credit, and repeat what it may have missed."""
        self._probes = [sender.probe() for sender in self._senders.values()]
        for target, (kind, marks) in self._last_marks.items():
            self.mark(kind, marks, [target])

    def grant(self, credit: Credit) -> None:
        self._senders[credit.source].grant(credit)
        self._narrowest = None

    def release(self) -> list[Frame]:
        frames, self._probes = self._probes, []
        for target, sender in list(self._backlog.items()):
            frames += sender.release()
            if not sender.waiting:
                del self._backlog[target]
        return frames
