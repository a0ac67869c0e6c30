"""The three tables of a stateful bolt's task: restoring them, rescaled if need be, and saving."""

from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from functools import partial
from itertools import groupby
from operator import attrgetter, itemgetter
from typing import TYPE_CHECKING, Any, NoReturn

from pystorm.engine.checkpoints import Held, Part
from pystorm.engine.key_forms import FORMS, NESTED, KeyForms
from pystorm.state.chain import Chain, Chunk
from pystorm.state.mapping import State
from pystorm.state.table import GONE, Table
from pystorm.state.timers import Timers
from pystorm.topology.event_time import seconds
from pystorm.topology.groupings import GroupingKind
from pystorm.topology.tuples import Tuple
from pystorm.worker.batches import Batch
from pystorm.worker.errors import shorten
from pystorm.worker.host import Stopping

if TYPE_CHECKING:
    from pystorm.worker.checkpointed.guarded import GuardedBolt

KEYED, TIMERS, BROADCAST = "keyed", "timers", "broadcast"
# Up to 16 tasks own whole 256ths of the keys, so their ranges are off by up to that.
_RANGE_SLACK = 1 / 128
_ORIGIN, _VALUES = attrgetter("_origin"), attrgetter("values")


class Tables:
    def __init__(self, task: "GuardedBolt", template: Any) -> None:
        self._task = task
        ttl, promised = template.state_ttl, template.keys_start_with_group
        self._all_forms = [NESTED] if promised else FORMS
        self._expires = ttl is not None
        self._chains = {name: Chain(self._write) for name in (KEYED, TIMERS, BROADCAST)}
        memory_bytes = task.settings.state_memory_mb * 2**20
        ttls = {KEYED: None if ttl is None else seconds(ttl, "state_ttl")}
        self._states = {
            name: State(
                Table(chain, memory_bytes, ttls.get(name), self._fatal), task.cursor, task.now
            )
            for name, chain in self._chains.items()
        }
        self.all = list(self._states.values())
        self.keyed, self.broadcast = self._states[KEYED], self._states[BROADCAST]
        widths = set(map(len, task.me.keyed_by))
        self._width = widths.pop() if len(widths) == 1 else 0
        self._key_of = {
            (edge.source, edge.stream): itemgetter(*map(fields.index, edge.fields))
            for edge in task.me.inputs
            if edge.grouping is GroupingKind.FIELDS and self._width
            for fields in [task.host.plan.components[edge.source].streams[edge.stream].fields]
        }
        self._forms = KeyForms(self._width, self._all_forms)
        self._pinned = ""
        self._inputs: Sequence[Tuple] | Batch = ()
        self._timer_keys: Sequence[Any] = ()
        self._restore(task.old_parts)
        has_watermark = task.timed or task.host.plan.finite
        self.timers = Timers(self._states[TIMERS], has_watermark, self._fatal)
        if not promised:
            self.keyed.vet = partial(self._vet, KEYED)
            self._states[TIMERS].vet = partial(self._vet, TIMERS)

    def enter(self, inputs: Sequence[Tuple] | Batch = (), timer_keys: Sequence[Any] = ()) -> None:
        """Calls for these are about to be made."""
        self._inputs, self._timer_keys = inputs, timer_keys
        if self._expires:
            self.keyed.table.expire(self._task.now())

    def leave(self) -> tuple[Any, ...]:
        """Returns what was entered with."""
        if self._task.under_way():
            # Those calls may yet change the values that they have read.
            self.vet()
        else:
            for state in self.all:
                state.after_calls()
        if self._expires:
            self.keyed.fold()
        at_hand = self._inputs, self._timer_keys
        self._inputs = self._timer_keys = ()
        return at_hand

    def vet(self) -> None:
        for state in self.all:
            state.vet_new()

    def is_full(self) -> bool:
        return any(state.is_full() for state in self.all)

    def key_of(self, tup: Tuple) -> Hashable:
        """Its grouping key, in a tuple; or None."""
        key_of = self._key_of.get((tup.component, tup.stream))
        key = key_of and (_frozen(key_of(tup.values)),)
        return key if _is_hashable(key) else repr(key)

    def refuse_shortcuts(self, bolt: Any) -> None:
        """After `initialize`, where it is natural to make one."""
        names = {
            id(value): name for name, value in vars(bolt).items() if not isinstance(value, Hashable)
        }
        for state in (self.keyed, self.broadcast):
            state.fold()
            for key, value in state.table.changed.items():
                if name := names.get(id(value)):
                    self._fatal(
                        f"self.{name} is its state under the key {key!r}, and changes through it "
                        "would not be saved. Look the key up in each call, or keep a copy"
                    )

    def save(self, part: Part) -> None:
        bolt = self._task.component
        for name in ("state", "broadcast_state"):
            # Any other mapping is taken for a view of the real one, as windows have.
            if isinstance(state := getattr(bolt, name), dict) or not isinstance(state, Mapping):
                self._fatal(
                    f"it assigned to self.{name}, and what it keeps there would not be saved. "
                    "Change it in place, as with update() and clear()"
                )
        self.enter()
        for name, state in self._states.items():
            state.fold()
            if segments := state.table.checkpoint():
                part.tables[name] = segments
        if KEYED not in part.tables and TIMERS not in part.tables:
            self._forms, self._pinned = KeyForms(self._width, self._all_forms), ""
        part.holds += [Held.STATE] * bool(part.tables)
        part.key_forms, part.pinned = self._forms.forms, self._pinned

    def close(self) -> None:
        self.timers.close()
        for state in self.all:
            state.undo()
            state.table.close()

    def _restore(self, parts: Sequence[Part]) -> None:
        me, index = self._task.me, self._task.index
        if not parts:
            return
        self._load(BROADCAST, parts[index % len(parts)], lambda chunk: chunk, adopt=True)
        if len(parts) == me.task_count:
            sources, self._pinned = [parts[index]], parts[index].pinned
        else:
            sources = [
                part
                for old, part in enumerate(parts)
                if old / len(parts) - _RANGE_SLACK < (index + 1) / me.task_count
                and index / me.task_count < (old + 1) / len(parts) + _RANGE_SLACK
            ]
        forms = set(self._all_forms)
        for part in sources:
            forms &= set(part.key_forms or FORMS)
            theirs = KeyForms(self._width, part.key_forms or FORMS)
            for name in (KEYED, TIMERS):
                adopt = len(parts) == me.task_count
                self._load(name, part, partial(self._share, name, theirs), adopt)
        if forms:
            self._forms = KeyForms(self._width, forms)
        else:
            self._pinned = "its keys start with the grouping key in two different ways"
        for state in self.all:
            state.table.loaded()

    def _load(self, name: str, part: Part, share: Callable[[Chunk], Chunk], adopt: bool) -> None:
        """Files that are `adopt`ed stay the table's. Of others, its share is written anew."""
        task, table = self._task, self._states[name].table
        for data in self._chunks(part, name):
            chunk = Chunk.decode(data)
            if adopt:
                table.load(chunk, len(data), task.now())
            elif (chunk := share(chunk)).keys or chunk.gone:
                table.load(chunk, None, task.now())
        if adopt:
            self._chains[name].segments = list(part.tables.get(name, ()))

    def _chunks(self, part: Part, name: str) -> Iterator[bytes]:
        task = self._task
        for segment in part.tables.get(name, ()):
            for data in task.read(partial(task.store.read_data, segment.name, list[bytes])):
                if task.stopping:
                    raise Stopping
                yield data

    def _share(self, name: str, forms: KeyForms, chunk: Chunk) -> Chunk:
        def places(keys: Sequence[Any]) -> list[int]:
            return forms.share(_users_keys(name, keys), self._task.index, self._task.me.task_count)

        def pick(column: Sequence[Any], rows: list[int]) -> list[Any]:
            return list(map(column.__getitem__, rows))

        rows = places(chunk.keys)
        stamps = chunk.stamps and pick(chunk.stamps, rows)
        gone = pick(chunk.gone, places(chunk.gone))
        return Chunk(pick(chunk.keys, rows), pick(chunk.values, rows), stamps, gone)

    def _vet(self, name: str, keys: list[Any]) -> None:
        if self._pinned:
            return
        owners = self._owners_at_hand()

        def allowed(form: str) -> Collection[Any]:
            timers = self._timer_keys
            return {*self._forms.owners(timers, form)} if timers and self._width else owners

        if strays := self._forms.strays(_users_keys(name, keys), allowed):
            # Some may only have been on disk, and were vetted when they were new.
            table = self._states[name].table
            keys = [key for key in keys if table.get(key) is GONE]
            strays = self._forms.strays(_users_keys(name, keys), allowed)
        if strays:
            self._pinned = (
                f"the key {shorten(repr(strays[0]), 100)} is not the grouping key of a tuple that "
                "it was set for, nor a tuple that starts with that"
                if self._width
                else "its inputs have no common fields grouping to deal its keys by"
            )
            self.keyed.vet = self._states[TIMERS].vet = None

    def _owners_at_hand(self) -> set[Any]:
        inputs, owners = self._inputs, set()
        rows: dict[tuple[str, str], list[Any]] = {}
        if isinstance(inputs, Batch):
            rows[inputs.component, inputs.stream] = list(zip(*inputs.columns(), strict=True))
        else:
            for origin, tuples in groupby([*inputs, *self._task.under_way()], _ORIGIN):
                rows.setdefault((origin.component, origin.stream), []).extend(map(_VALUES, tuples))
        for stream in rows.keys() & self._key_of.keys():
            keys = list(map(self._key_of[stream], rows[stream]))
            try:
                owners.update(keys)
            except TypeError:
                owners.update(filter(_is_hashable, map(_frozen, keys)))
        return owners

    def _write(self, chunks: list[bytes]) -> str:
        return self._task.write_data(chunks, sum(map(len, chunks)))

    def _fatal(self, problem: str) -> NoReturn:
        self._task.host.fail(f"Bolt {self._task.me.id!r} cannot go on: {problem}.")
        raise Stopping


def _users_keys(table: str, keys: Sequence[Any]) -> Sequence[Any]:
    return [key[0] for key in keys] if table == TIMERS else keys


def _frozen(key: Any) -> Any:
    """A list is routed as the tuple of its items is."""
    return tuple(map(_frozen, key)) if isinstance(key, list | tuple) else key


def _is_hashable(key: Any) -> bool:
    try:
        hash(key)
    except TypeError:
        return False
    return True
