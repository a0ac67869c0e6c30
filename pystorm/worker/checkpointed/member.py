"""What spouts and bolts share in checkpointed mode: their part in each checkpoint."""

from abc import abstractmethod
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, Generic, Self, TypeVar

from pystorm.engine.checkpoints import Commit, Part
from pystorm.engine.frames import Kind, Notice, Say
from pystorm.engine.values import unpack
from pystorm.state.checkpoints import Checkpoints, new_file_name
from pystorm.state.dead_letters import DeadLetter, FileName, Owner, encode_letters
from pystorm.topology.context import Context
from pystorm.worker.checkpointed.coordinator import ADDRESS
from pystorm.worker.checkpointed.writer import Writer
from pystorm.worker.host import Stopping
from pystorm.worker.letterbox import Replay
from pystorm.worker.patience import patiently
from pystorm.worker.task import Task

T = TypeVar("T")

_INLINE_BYTES = 4 << 10


class Uncommitted(Generic[T]):
    """Things that wait for the checkpoint whose barrier follows them."""

    def __init__(self) -> None:
        self.open: list[T] = []
        self._closed = deque[tuple[int, list[T]]]()

    def __bool__(self) -> bool:
        return bool(self.open) or any(items for _, items in self._closed)

    def barrier(self, number: int) -> None:
        self._closed.append((number, self.open))
        self.open = []

    def committed(self, number: int) -> list[T]:
        items = []
        while self._closed and self._closed[0][0] <= number:
            items += self._closed.popleft()[1]
        return items

    def abandon(self) -> list[T]:
        items = [*(item for _, items in self._closed for item in items), *self.open]
        self._closed.clear()
        self.open = []
        return items


class Member(Task):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        # Until the coordinator has begun a generation there is nothing to restore.
        self.retired = not self.generation
        self.store = Checkpoints(self.host.state, self.host.launch.name)
        self.writer = Writer(self)
        self.timed = self.me.id in self.host.plan.timed
        self.transient = self.me.id in self.host.plan.transient
        self.notices = deque[Notice]()
        self.settled = self._untold = False
        self._joined = 0
        self._commit: Commit
        self.old_parts: list[Part] = []
        """Of every task that the component had in the checkpoint."""
        self._staged_letters: list[str] = []
        self._replayed: list[str] = []
        self._observed = Uncommitted[Callable[[], None]]()

    @abstractmethod
    def _restore(self) -> None:
        """Take in `old_parts`."""

    def _rejoined(self) -> None:
        """What the task does from here on belongs to the new generation."""

    @abstractmethod
    def _heed(self, notice: Notice) -> None: ...

    @property
    def started(self) -> bool:
        return self._joined == self.generation and super().started

    @property
    def own_parts(self) -> list[Part]:
        """This task's part, or after a rescale all of them. Tasks differ in how far they were."""
        parts = self.old_parts
        return [parts[self.index]] if len(parts) == self.me.task_count else parts

    def successor(self, generation: int) -> Self:
        heir = super().successor(generation)
        heir._observed = self._observed
        return heir

    def start(self) -> None:
        if self._joined != (generation := self.generation):
            self._commit = self.read(partial(self.host.commit_of, self.store, generation))
            kept = self._commit.components.get(self.me.id)
            self.old_parts = kept.parts if kept else []
            self.settled = bool(kept) and all(part.settled for part in self.own_parts)
            self._untold = any(part.untold for part in self.own_parts)
            self._committed(self._commit.checkpoint)
            self._observed.abandon()
            self._staged_letters, self._replayed = [], []
            self._restore()
            self._joined = generation
            self._rejoined()
        if self.component is None:
            super().start()

    def stop(self) -> None:
        self.writer.close()
        super().stop()

    def deliver(self, mail: Any) -> None:
        if type(mail) is Notice:
            self.notices.append(mail)
            self.bell.ring()
        else:
            super().deliver(mail)

    def send_end(self, complete: bool, *more: Any) -> None:
        """Also says whether there has been anything new since the last end."""
        super().send_end(complete, self._untold or not self.settled)
        self.settled |= complete
        self._untold = False
        # Requests are answered after the end too.
        self.refuse_emits(
            not any(edge.source in self.host.plan.transient for edge in self.me.inputs)
        )
        self.say(Say.HURRY)

    def set_done(self, done: bool) -> None:
        """A task is done only when the coordinator says that all is committed."""

    def say(self, say: Say, number: int = 0, part: Part | None = None) -> None:
        self.host.post([self._notice(say, number, part)])

    def read(self, action: Callable[[], T]) -> T:
        """Read from the checkpoint that this generation began with."""

        def attempt() -> T:
            try:
                return action()
            except FileNotFoundError as error:
                if self.store.latest_number() > generation:
                    raise Stopping from None  # This generation is past, and a later one will call.
                raise self.store.missing(error) from None

        generation = self.generation
        return patiently(self.host, attempt, partial(self.stalls.__setitem__, "store"), self.pause)

    def extras_of(self, part: Part) -> Any:
        if part.extras_file:
            return unpack(self.read(partial(self.store.read_data, part.extras_file, bytes)))
        return unpack(part.extras) if part.extras else None

    def write_data(self, content: Any, size: int) -> str:
        name = new_file_name(self._joined or self.generation)
        self.writer.write_sealed(self.store.data, name, content, size)
        return name

    def _initialize(self, component: Any, context: Context) -> None:
        context.state_id, context.generation = self._commit.state_id, self._commit.generation
        super()._initialize(component, context)

    def _read_notices(self) -> None:
        # A spout that outlives a generation may have notices of the next before it has joined it.
        while self.notices and self.notices[0].generation <= self._joined:
            if (notice := self.notices.popleft()).generation < self._joined:
                continue
            if notice.say is Say.COMMITTED:
                self._committed(notice.number)
            elif notice.say is Say.FINISHED:
                super().set_done(True)
            self._heed(notice)

    def _committed(self, number: int) -> None:
        for tell in self._observed.committed(number):
            tell()

    def _pass_barrier(self, number: int) -> None:
        """The lock is held."""
        self.seal()
        if not self.transient:
            self.outbox.mark(Kind.BARRIER, (number,))
        self._observed.barrier(number)
        self.flush()

    def _save(self, number: int, part: Part, extras: bytes) -> None:
        self.write_letters()
        part.letters, self._staged_letters = self._staged_letters, []
        part.replayed, self._replayed = self._replayed, []
        part.settled, part.untold, part.ended = self.settled, self._untold, self.end_sent
        part.ended |= self.transient and not self.me.is_spout
        if len(extras) <= _INLINE_BYTES:
            part.extras = extras
        else:
            part.extras_file = self.write_data(extras, len(extras))
        if self.stopping:
            raise Stopping
        self.writer.then(partial(self.host.post, [self._notice(Say.SAVED, number, part)]))

    def _notice(self, say: Say, number: int, part: Part | None) -> Notice:
        return Notice(say, self.id, ADDRESS, self._joined or self.generation, number, part=part)

    def _observe(self, tell: Callable[[], None]) -> None:
        self._observed.open.append(tell)

    def _store_letters(self, owner: Owner, letters: list[DeadLetter]) -> None:
        if not self.stopping:
            for name, data in encode_letters(owner, letters, self._joined):
                self.writer.write(self.host.dead_letters.staged, str(name), data)
                self._staged_letters.append(str(name))

    def _begin_replay(self, name: FileName, letters: int) -> Replay:
        """The next checkpoint has the letters, as results or as unfinished tuples."""
        self._replayed.append(str(name))
        return Replay(letters, lambda: None)
