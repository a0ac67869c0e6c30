"""What a checkpoint consists of, and whether a topology can take one over."""

from collections.abc import Collection, Iterator, Mapping
from enum import StrEnum
from math import inf

from msgspec import Struct

from pystorm.topology.errors import InvalidTopology, did_you_mean
from pystorm.topology.plan import ComponentPlan, Plan


class Start(Struct, frozen=True):
    """How one submission comes by its state. This applies once, however often workers restart."""

    run: str = ""
    """Unique to the submission, and greater for a later one."""
    fresh: bool = False
    savepoint: str | None = None
    drop: tuple[str, ...] = ()
    """Components that start without their state."""
    replaces: bool = False
    """Keep what is found as a savepoint."""
    undoes: str | None = None
    """Go back to what this run found when it replaced another."""
    spares: str | None = None
    """A run that may yet be undone, so what it found stays however old it is."""


def savepoint_before(run: str) -> str:
    return f"before-{run}"


class Held(StrEnum):
    STATE = "state"
    POSITIONS = "positions"
    COMMITS = "output to commit"
    TUPLES = "unfinished tuples"


class Segment(Struct, frozen=True, array_like=True):
    """A file of changes to one table."""

    name: str
    entries: int
    size: int


class Part(Struct, omit_defaults=True):
    """One task's share of a checkpoint."""

    holds: list[Held] = []
    tables: dict[str, list[Segment]] = {}
    key_forms: list[str] = []
    pinned: str = ""
    """Why its state cannot be dealt to another number of tasks."""
    extras: bytes = b""
    """A spout's positions, or a bolt's output to commit and unfinished tuples."""
    extras_file: str = ""
    """Where those are instead, if they are large."""
    shown: str = ""
    """A spout's positions, in short."""
    watermark: float = -inf
    furthest: float = -inf
    """The highest watermark that any of its keys had on another task, before a rescale."""
    settled: bool = False
    """It has seen the end of a finite input, and nothing new since."""
    untold: bool = False
    """It has given new totals, and its end frame has yet to say so."""
    finished_in: str = ""
    """The run in which a spout finished."""
    volatile: bool = False
    """The result needs something that is only in this task's memory."""
    letters: list[str] = []
    """Staged files of dead letters, which the commit makes visible."""
    replayed: list[str] = []
    """Files of dead letters that this checkpoint has taken in."""
    ended: bool = False
    caught_up: bool = False

    def files(self) -> Iterator[str]:
        yield from (segment.name for table in self.tables.values() for segment in table)
        if self.extras_file:
            yield self.extras_file


class Holding(Struct, frozen=True):
    """What a checkpoint has of one component, in brief."""

    tasks: int
    holds: frozenset[Held]
    keyed_by: tuple[tuple[str, ...], ...]
    pinned: str
    size: int
    shown: str
    likeness: str = ""


class Kept(Struct):
    """What a checkpoint has of one component."""

    keyed_by: tuple[tuple[str, ...], ...]
    parts: list[Part]
    likeness: str = ""

    def holding(self) -> Holding:
        parts = self.parts
        return Holding(
            len(parts),
            frozenset(held for part in parts for held in part.holds),
            self.keyed_by,
            next((part.pinned for part in parts if part.pinned), ""),
            sum(each.size for part in parts for table in part.tables.values() for each in table),
            "; ".join([part.shown for part in parts if part.shown][:4]),
            self.likeness,
        )


class Commit(Struct):
    """The content of `commits/<number>`: a checkpoint, or a new generation's copy of the last."""

    number: int
    generation: int
    checkpoint: int
    """The number under which `components` was first committed; 0 if there is nothing yet."""
    at: float
    state_id: str
    runs: list[str]
    """The latest runs that have had this state, its owner last."""
    version: int
    place: int
    """These two are of the coordinator's assignment, and tell it from one that it replaced."""
    components: dict[str, Kept] = {}
    careful: list[str] = []
    floor: int = 0
    """In a store's first commit: the next one's number, from the clock. So `txid` still grows
    after a purge, and a sink that remembers the last one skips nothing. The first cannot have
    that number itself, as all who would follow one commit must contend for the same."""

    def parts(self) -> Iterator[Part]:
        return (part for kept in self.components.values() for part in kept.parts)

    def files(self) -> set[str]:
        return {name for part in self.parts() for name in part.files()}

    def holdings(self) -> dict[str, Holding]:
        return {id: each for id, kept in self.components.items() if (each := kept.holding()).holds}


def check_fit(holdings: Mapping[str, Holding], plan: Plan, drop: Collection[str] = ()) -> None:
    """Raise if the plan would lose or misplace something that is held."""
    known = [*holdings, *plan.components]
    for id in drop:
        if id not in known:
            raise InvalidTopology(
                f"There is no component {id!r} whose state could be dropped."
                f"{did_you_mean(id, known)}"
            )
    for id, holding in holdings.items():
        if id not in drop and (problem := misfit(holding, plan, plan.components.get(id))):
            raise InvalidTopology(
                f"The checkpoint has {' and '.join(sorted(holding.holds))} of {id!r}, {problem}. "
                f"To go on without that, pass --drop-state {id}."
            )


def misfit(holding: Holding, plan: Plan, component: ComponentPlan | None) -> str | None:
    if component is None:
        return "and no component has that name now"
    if holding.likeness and component.likeness not in ("", holding.likeness):
        for other in plan.components.values():
            if other.likeness == holding.likeness:
                return (
                    f"which has moved to the place of {other.id!r}: give it .name({component.id!r})"
                )
    claims = {
        Held.STATE: component.stateful,
        Held.POSITIONS: component.rewinds,
        Held.COMMITS: component.commits,
        Held.TUPLES: not component.is_spout,
    }
    if not plan.checkpointed or not all(claims[held] for held in holding.holds):
        return "which no longer keeps any"
    if Held.STATE not in holding.holds:
        return None
    if component.task_count != holding.tasks and holding.pinned:
        tasks = f"{holding.tasks} task{'s' * (holding.tasks != 1)}"
        return f"which must keep its {tasks}: {holding.pinned}"
    before, after = set(holding.keyed_by), set(component.keyed_by)
    if max(holding.tasks, component.task_count) > 1 and before != after and not before & after:
        return f"which was grouped on {_fields(before)} and now is on {_fields(after)}"
    return None


def _fields(keyed_by: Collection[tuple[str, ...]]) -> str:
    return " or ".join(sorted(str(list(fields)) for fields in keyed_by)) or "no field"
