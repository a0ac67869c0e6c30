"""Makes a statement's changes to files and to the catalogue all happen, or none.

New files are written to a hidden *staging* folder beside their target. The commit only renames:
old files into the staging folder, new ones out of it. Each round of renames is in the journal
before it starts, and one SQLite transaction both changes the catalogue and takes the rounds out
of the journal. Until then a failure undoes them; after a crash, so does the next statement that
uses the table, before it looks at any file.

Each table has two locks, which the system releases however a process ends. Its writers take
turns on the first for a whole statement. Readers share the second, and a commit takes it alone.
Locks are taken all at once or not at all, and no reader waits holding one, so none deadlock.
"""

import fcntl
import os
import time
from collections.abc import Callable, Collection, Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from itertools import count

from pystorm.sql.hive.catalogue import Catalogue
from pystorm.sql.hive.files import is_clutter, is_skipped, is_within, system
from pystorm.sql.session import Job, Progress

_POLL_SECS = 0.02
Move = tuple[str, str]


@dataclass
class _Record:
    tables: list[str]
    staging: list[str] = field(default_factory=list)
    rounds: list[list[Move]] = field(default_factory=list)
    """No target of a round existed when the round was noted."""


class Transaction:
    """It lasts until the job ends. `reads` and `writes` are tables' names."""

    def __init__(
        self, catalogue: Catalogue, job: Job, reads: Collection[str], writes: Collection[str] = ()
    ) -> None:
        self._catalogue, self._job = catalogue, job
        self._id = os.urandom(8).hex()
        self._record = _Record(sorted(writes))
        self._numbers = count()
        self._taken: list[Move] = []
        self._removed: list[Move] = []
        self._cleared: dict[str, str] = {}
        self._added: dict[str, list[Move]] = {}
        job.push(self._lock([f"{name}.writer" for name in set(writes)], fcntl.LOCK_EX))
        self._used = {*reads, *writes}
        self._reading = job.enter_context(self._lock(self._used, fcntl.LOCK_SH))
        if self._abandoned():
            with self._lock(["recovery"], fcntl.LOCK_EX):
                for id, record in self._abandoned().items():
                    self._settle(id, record)
        self._committing = job.enter_context(ExitStack())
        job.callback(self._finish)

    def scratch(self, root: str) -> str:
        """A free place in the staging folder of `root`, from which a rename can reach it."""
        staging = f"{root}/.pystorm-{self._id}"
        if staging not in self._record.staging:
            self._record.staging.append(staging)
            self._catalogue.note(self._id, vars(self._record))
            system(staging).make_folder(staging)
        return f"{staging}/{next(self._numbers)}"

    def take(self, place: str, root: str) -> str:
        """Move a file to where `add` can use it, at the commit."""
        self._taken.append((place, staged := self.scratch(root)))
        return staged

    def remove(self, place: str) -> None:
        if system(place).exists(place):
            self._removed.append((place, self.scratch(os.path.dirname(place))))

    def clear(self, folder: str, root: str) -> None:
        """Remove all that queries read in the folder. What is still being written stays."""
        self._cleared[folder] = root

    def add(self, staged: str, folder: str, name: str) -> None:
        """If the name is taken, the file gets one like `name_copy_1`."""
        self._added.setdefault(folder, []).append((staged, name))

    def commit(self, change: Callable[[], object] = lambda: None) -> None:
        """`change` makes the changes to the catalogue."""
        self._reading.close()
        self._committing.push(self._lock(self._record.tables, fcntl.LOCK_EX))
        self._job.progress = lambda: Progress("Committing")
        self._rename(self._taken)
        for folder, root in self._cleared.items():
            self._removed += [(each, self.scratch(root)) for each in _finished(folder)[0]]
        self._rename(self._removed)
        self._rename([move for each in self._added.items() for move in _arrivals(*each)])
        self._job.check()
        with self._catalogue.change():
            change()
            if self._record.staging:
                self._catalogue.note(self._id, vars(self._record) | {"rounds": []})

    def _rename(self, moves: list[Move]) -> None:
        if moves:
            self._record.rounds.append(moves)
            self._catalogue.note(self._id, vars(self._record))
            for source, target in moves:
                self._job.check()
                system(source).rename(source, target)
            _sync(moves)

    def _finish(self) -> None:
        # Only the journal knows whether a commit that was interrupted took effect.
        if self._record.staging and (stored := self._catalogue.journal().get(self._id)):
            try:
                self._settle(self._id, _Record(**stored))
            except OSError as error:
                self._job.warn(f"The next statement on this table will finish tidying up: {error}")

    def _settle(self, id: str, record: _Record) -> None:
        """Undo what was not committed, and delete the staging folders. It can be repeated."""
        while record.rounds:
            moves = record.rounds.pop()
            for source, target in moves:
                files = system(source)
                staged = any(is_within(source, each) for each in record.staging)
                if files.exists(target) and not (staged and files.exists(source)):
                    files.rename(target, _free(source, files.exists))
            _sync(moves)
            self._catalogue.note(id, vars(record))
        for staging in record.staging:
            system(staging).remove(staging)
        self._catalogue.forget(id)

    def _abandoned(self) -> dict[str, _Record]:
        """Those whose owner, if it lived, would hold a lock that we hold."""
        records = {id: _Record(**stored) for id, stored in self._catalogue.journal().items()}
        return {
            id: record
            for id, record in records.items()
            if set(record.tables) & (self._used if record.rounds else set(self._record.tables))
        }

    def _lock(self, names: Collection[str], mode: int) -> ExitStack:
        folder = self._catalogue.folder / "locks"
        folder.mkdir(exist_ok=True)
        while True:
            with suppress(BlockingIOError), ExitStack() as held:
                for name in names:
                    file = held.enter_context(open(folder / name, "a"))
                    fcntl.flock(file, mode | fcntl.LOCK_NB)
                return held.pop_all()
            self._job.progress = lambda: Progress("Waiting for another session's statement")
            self._job.check()
            time.sleep(_POLL_SECS)


def _finished(folder: str) -> tuple[list[str], bool]:
    """What queries read in it, and whether that is all. A link is not followed."""
    found, whole = [], True
    for entry in system(folder).entries(folder):
        if is_skipped(entry.name):
            whole &= is_clutter(entry)
        elif entry.is_folder and not os.path.islink(entry.place):
            inner, all_of_it = _finished(entry.place)
            found += [entry.place] if all_of_it else inner
            whole &= all_of_it
        else:
            found.append(entry.place)
    return found, whole


def _arrivals(folder: str, files: Iterable[Move]) -> Iterable[Move]:
    system(folder).make_folder(folder)
    taken = {entry.place for entry in system(folder).entries(folder)}
    for staged, name in files:
        taken.add(target := _free(f"{folder}/{name}", taken.__contains__))
        yield staged, target


def _free(place: str, is_taken: Callable[[str], bool]) -> str:
    stem, extension = os.path.splitext(place)
    names = (f"{stem}_copy_{number}{extension}" if number else place for number in count())
    return next(name for name in names if not is_taken(name))


def _sync(moves: list[Move]) -> None:
    for folder in {os.path.dirname(place) for move in moves for place in move}:
        system(folder).sync(folder)
