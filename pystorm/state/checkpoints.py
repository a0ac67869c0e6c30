"""One topology's checkpoints in a store.

A checkpoint commits by creating `commits/<n>`, and a new generation does the same before it
restores. So whoever holds the next number is the one owner, and all others are fenced. Only the
latest commit is kept: going back to an older one would repeat output that is already published.
"""

import os
import re
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import msgspec
from msgspec.structs import replace
from xxhash import xxh3_64_digest

from pystorm.engine.checkpoints import Commit, Start, check_fit, savepoint_before
from pystorm.storage.store import Store
from pystorm.topology.errors import Halt, PystormError, did_you_mean
from pystorm.topology.plan import Plan
from pystorm.topology.validation import check_name

FORMAT = 1
"""Every file is this byte, the XXH3 digest of the rest, and msgpack."""
_HEADER_BYTES = 9
_RUNS_KEPT = 50
_AUTOMATIC_SAVEPOINTS_KEPT = 5
_WAY_OUT = "Put it back from a backup, or start with --from-savepoint or --fresh."


class Superseded(Exception):
    """The caller's place has been given to another worker."""


def seal(content: Any) -> bytes:
    body = msgspec.msgpack.encode(content)
    return bytes([FORMAT]) + xxh3_64_digest(body) + body


def new_file_name(generation: int) -> str:
    return f"{generation}-{os.urandom(8).hex()}"


def new_savepoint_id(now: float) -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime(now))}-{os.urandom(3).hex()}"


def generation_of(file_name: str) -> float:
    match = re.match(r"\d+(?=-)", file_name)
    return int(match[0]) if match else float("inf")


class Checkpoints:
    def __init__(self, state: Store, topology: str) -> None:
        check_name(topology)
        self._topology = topology
        self._folder = state.child(topology).child("checkpoints")
        self.url = self._folder.url
        self.data = self._folder.child("data")
        self._commits = self._folder.child("commits")
        self._savepoints = self._folder.child("savepoints")
        self._saved_files: dict[str, set[str]] = {}

    def latest_number(self) -> int:
        return max(self._numbers(), default=0)

    def latest(self) -> Commit | None:
        while number := self.latest_number():
            with suppress(FileNotFoundError):  # A later one has just taken its place.
                return self.read_commit(number)
        return None

    def read_commit(self, number: int) -> Commit:
        return _read(self._commits, str(number), Commit)  # type: ignore[no-any-return]

    def read_data(self, name: str, kind: Any) -> Any:
        return _read(self.data, name, kind)

    def missing(self, error: FileNotFoundError) -> Halt:
        return Halt(f"A file of the checkpoint in {self.url} is missing ({error}). {_WAY_OUT}")

    def commit(self, commit: Commit) -> bool:
        """Returns false if another generation has begun."""
        # The number may be free only because its commit is long past, and was removed.
        return (
            self._commits.create(str(commit.number), seal(commit))
            and self.latest_number() == commit.number
        )

    def take_over(
        self, draft: Commit, start: Start, plan: Plan, finish: Callable[[Commit], None]
    ) -> Commit:
        """Begin a generation. `finish` is given the commit that it follows, before it does."""
        while True:
            number, latest = self._predecessor(start)
            if latest and start.run in latest.runs[:-1]:
                raise Halt(f"Another run of {self._topology!r} has taken over its state.")
            going_on = latest is not None and latest.runs[-1] == start.run
            if (
                latest
                and going_on
                and latest.version > draft.version
                and latest.place != draft.place
            ):
                raise Superseded
            source = latest if going_on else self._source(latest, start)
            anew = (id for id, each in plan.components.items() if not each.resumes)
            drop = () if going_on else (*start.drop, *anew)
            check_fit(source.holdings() if source else {}, plan, drop)
            if latest:
                finish(latest)
                if start.replaces and not going_on:
                    self._keep_automatically(start, latest)
            runs = latest.runs[-_RUNS_KEPT:] if latest else []
            number = max(number + 1, latest.floor if latest else 0)
            commit = replace(
                draft,
                number=number,
                generation=number,
                floor=0 if latest else draft.floor,
                runs=runs if going_on else [*runs, start.run],
            )
            if source:
                commit.checkpoint, commit.at = source.checkpoint, source.at
                commit.state_id = source.state_id
                kept = source.components.keys() & plan.components.keys() - set(drop)
                commit.components = {id: source.components[id] for id in sorted(kept)}
            if self.commit(commit) and commit.floor <= number:
                return commit

    def remove_leftovers(self, commit: Commit) -> None:
        """Later generations' files stay, as the caller may have been fenced by now."""
        self._saved_files = {}
        for folder in (self.data, self._commits, self._savepoints):
            folder.remove_old_drafts()
        old = (name for name in self.data.names() if generation_of(name) < commit.generation)
        self._remove(old, commit, (each for each in self._numbers() if each < commit.number))

    def remove_replaced(self, before: Commit, commit: Commit) -> None:
        self._remove(before.files(), commit, [before.number])

    def savepoints(self) -> list[str]:
        return self._savepoints.names()

    def read_savepoint(self, id: str) -> Commit:
        return _read(self._savepoints, self._known(id), Commit)  # type: ignore[no-any-return]

    def keep(self, id: str, commit: Commit) -> None:
        self._savepoints.create(id, seal(commit))

    def keep_latest(self) -> str | None:
        """Make a savepoint, if there is a checkpoint. This is safe beside a running owner."""
        commit = self.latest()
        while commit and commit.checkpoint:
            self.keep(id := new_savepoint_id(time.time()), commit)
            # The owner looks for savepoints after each commit, before it removes any file.
            kept, commit = commit, self.latest()
            if commit and kept.files() <= commit.files():
                return id
            self._savepoints.delete(id)
        return None

    def source_of(self, start: Start) -> Commit | None:
        """What a new run would begin with."""
        return self._source(self._predecessor(start)[1], start)

    def delete_savepoint(self, id: str) -> None:
        """Files that only it needed go when the topology next starts."""
        self._savepoints.delete(self._known(id))

    def remove_all(self) -> None:
        self._folder.remove_all()

    def _known(self, id: str) -> str:
        if id not in (known := self.savepoints()):
            hint = did_you_mean(id, known) or f" It has: {', '.join(known) or 'none'}."
            raise PystormError(f"{self._topology!r} has no savepoint {id!r}.{hint}")
        return id

    def _numbers(self) -> list[int]:
        return [int(name) for name in self._commits.names() if name.isdecimal()]

    def _predecessor(self, start: Start) -> tuple[int, Commit | None]:
        dispensable = start.fresh or start.savepoint or start.undoes
        try:
            if latest := self.latest():
                return latest.number, latest
        except Halt:
            if dispensable:
                return self.latest_number(), None
            raise
        used = [generation_of(name) for name in self.data.names()]
        if used and not dispensable:
            raise Halt(f"{self.url} has state, but the commit that lists it is gone. {_WAY_OUT}")
        return 0, None

    def _source(self, latest: Commit | None, start: Start) -> Commit | None:
        if start.fresh:
            return None
        if start.savepoint:
            return self.read_savepoint(start.savepoint)
        # A run that never began has changed nothing.
        if start.undoes and (latest is None or start.undoes in latest.runs):
            id = savepoint_before(start.undoes)
            first = latest is None or latest.runs[0] == start.undoes
            return None if first and id not in self.savepoints() else self.read_savepoint(id)
        return latest

    def _keep_automatically(self, start: Start, commit: Commit) -> None:
        id = savepoint_before(start.run)
        self._savepoints.write(id, seal(commit))
        automatic = [each for each in self.savepoints() if each.startswith(savepoint_before(""))]
        for old in sorted(set(automatic) - {id})[: 1 - _AUTOMATIC_SAVEPOINTS_KEPT]:
            if old != savepoint_before(start.spares or ""):
                self._savepoints.delete(old)

    def _remove(self, files: Iterable[str], commit: Commit, numbers: Iterable[int]) -> None:
        for number in numbers:
            self._commits.delete(str(number))
        if unused := set(files) - commit.files():
            for name in unused.difference(*self._files_of_savepoints()):
                self.data.delete(name)

    def _files_of_savepoints(self) -> Iterable[set[str]]:
        known, self._saved_files = self._saved_files, {}
        for id in self.savepoints():
            with suppress(Halt, FileNotFoundError):
                files = known[id] if id in known else _read(self._savepoints, id, Commit).files()
                self._saved_files[id] = files
        return self._saved_files.values()


def _read(folder: Store, name: str, kind: Any) -> Any:
    data = memoryview(folder.read(name))
    body = data[_HEADER_BYTES:]
    if xxh3_64_digest(body) != data[1:_HEADER_BYTES]:
        raise Halt(f"The checkpoint's file {folder.url}/{name} is damaged. {_WAY_OUT}")
    if data[0] != FORMAT:
        raise Halt(f"{folder.url}/{name} has format {data[0]}, which needs a later pystorm.")
    return msgspec.msgpack.decode(body, type=kind)
