"""Starts a topology's checkpoints, commits them, and begins a new generation after a loss.

It runs in the worker of the first task, so it needs neither Nimbus nor ZooKeeper. All that it knows
is in the store: its successor starts as it does after any loss.
"""

import logging
import os
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, TypeVar

from msgspec.structs import replace

from pystorm.cluster.messages import Checkpointing
from pystorm.engine.checkpoints import Commit, Kept
from pystorm.engine.frames import Notice, Say
from pystorm.engine.rounds import Rounds
from pystorm.state.checkpoints import Checkpoints, Superseded
from pystorm.state.dead_letters import FileName
from pystorm.worker.emitter import LOSS
from pystorm.worker.errors import describe
from pystorm.worker.host import Host, Stopping
from pystorm.worker.patience import patiently

T = TypeVar("T")

ADDRESS = 1
CAREFUL_SECS = 60.0
"""How long a component stays careful after a call has raised and left a trace."""
# One death is noticed several times over, and each would restore the state again.
_SETTLE_SECS = 0.1

logger = logging.getLogger("pystorm")


class Coordinator:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._monotonic = host.clock.monotonic
        self._store = Checkpoints(host.state, host.launch.name)
        self._mail = deque[Any]()
        self._rounds: Rounds | None = None
        self._last: Commit | None = None
        self._begin_at = self._monotonic() + _SETTLE_SECS * host.launch.resumed
        self._careful_until: dict[str, float] = {}
        self._savepoint: str | None = None
        self.status = Checkpointing()
        self.bell = host.clock.bell()
        self.thread = host.clock.thread("coordinator", self._run, self.bell)

    def deliver(self, mail: Any) -> None:
        self._mail.append(mail)
        self.bell.ring()

    def hurry(self) -> None:
        self.deliver(Notice(Say.HURRY, ADDRESS, ADDRESS, self.status.generation))

    def roll_back(self) -> None:
        self.deliver(Notice(Say.ROLL_BACK, ADDRESS, ADDRESS, self.status.generation))

    def _run(self) -> None:
        try:
            while not self._host.stopping:
                if (secs := self._step() - self._monotonic()) > 0 and not self._mail:
                    self.bell.wait(secs)
        except Stopping:
            pass
        except Superseded:
            self._complain("Another worker has taken this one's place.")
        except Exception as error:
            described = describe(error)
            self._host.fail(described.error, described.traceback)

    def _step(self) -> float:
        while self._mail:
            self._read(self._mail.popleft())
        if self._rounds is None:
            if self._monotonic() < self._begin_at:
                return self._begin_at
            self._rounds = self._begin_generation()
        rounds, host = self._rounds, self._host
        if host.savepoint not in (None, self._savepoint, self.status.savepoint):
            rounds.hurry()
        if (now := self._monotonic()) >= rounds.due_at:
            self._savepoint = host.savepoint
            spouts = (
                task
                for task, owner in host.plan.owners.items()
                if owner.is_spout or owner.id in host.plan.transient
            )
            self._tell(spouts, Say.BARRIER, rounds.generation, rounds.begin(now))
        return rounds.due_at

    def _read(self, mail: Any) -> None:
        rounds, now = self._rounds, self._monotonic()
        if mail is LOSS:
            self._rounds, self._begin_at = None, now + _SETTLE_SECS
            return
        if mail.say is Say.BE_CAREFUL:
            self._careful_until[self._host.plan.owners[mail.source].id] = now + CAREFUL_SECS
        if rounds is None or mail.generation != rounds.generation:
            return
        if mail.say is Say.HURRY:
            rounds.hurry()
        elif mail.say is not Say.SAVED:
            self._rounds, self._begin_at = None, now
        elif components := rounds.saved(mail.source, mail.part):
            self._commit(rounds, components)

    def _begin_generation(self) -> Rounds:
        host, now = self._host, self._monotonic()
        careful = [id for id, until in self._careful_until.items() if until > now]
        draft = Commit(
            0, 0, 0, 0.0, os.urandom(8).hex(), [], host.version, host.launch.place.id, {}, careful
        )
        draft.floor = int(host.clock.time() * 1000)
        commit = self._patiently(
            lambda: self._store.take_over(draft, host.launch.start, host.plan, self._publish)
        )
        if self._last is None:
            found = {"resumed_from": commit.checkpoint, "resumed_at": commit.at}
            self.status = replace(self.status, resumed=commit.holdings(), **found)
        else:
            self.status = replace(self.status, rollbacks=self.status.rollbacks + 1)
            logger.info("%r rolls back to checkpoint %d.", host.launch.name, commit.checkpoint)
        self._note(commit)
        host.changed()
        self._tell(host.plan.owners, Say.BEGIN, commit.generation)
        self._patiently(lambda: self._remove_leftovers(commit))
        return Rounds(host.plan, commit.generation, host.settings.checkpoint_ms / 1000)

    def _commit(self, rounds: Rounds, components: dict[str, Kept]) -> None:
        host, before, number = self._host, self._last, rounds.number
        assert before is not None
        commit = replace(
            before,
            number=number,
            checkpoint=number,
            at=host.clock.time(),
            version=host.version,
            components=components,
        )
        # A task that has ended the topology may have left a call half done.
        if host.failure or not self._patiently(lambda: self._store.commit(commit)):
            self._rounds, self._begin_at = None, self._monotonic() + _SETTLE_SECS
            return
        self._tell(host.plan.owners, Say.COMMITTED, commit.generation, number, rounds.caught_up)
        secs = self._monotonic() - rounds.began_at
        self._patiently(lambda: self._publish(commit))
        if (id := self._savepoint) not in (None, self.status.savepoint):
            self._patiently(lambda: self._store.keep(id or "", commit))
            self.status = replace(self.status, savepoint=id)
            host.changed()
        with suppress(OSError):  # The next generation removes what is left.
            self._store.remove_replaced(before, commit)
        old = before.files()
        tables = (table for part in commit.parts() for table in part.tables.values())
        written = sum(each.size for table in tables for each in table if each.name not in old)
        self.status = replace(self.status, secs=secs, written=written)
        self._note(commit)
        if rounds.finished:
            self._tell(host.plan.owners, Say.FINISHED, commit.generation)

    def _note(self, commit: Commit) -> None:
        self._last = commit
        self.status = replace(
            self.status,
            generation=commit.generation,
            number=commit.checkpoint,
            at=commit.at,
            holdings=commit.holdings(),
        )

    def _publish(self, commit: Commit) -> None:
        for part in commit.parts():
            self._host.dead_letters.publish(part.letters, part.replayed)

    def _remove_leftovers(self, commit: Commit) -> None:
        self._store.remove_leftovers(commit)
        staged = self._host.dead_letters.staged
        staged.remove_old_drafts()
        for name in filter(None, map(FileName.parse, staged.names())):
            if name.generation < commit.generation:
                staged.delete(str(name))

    def _tell(self, tasks: Iterable[int], say: Say, *facts: Any) -> None:
        self._host.post([Notice(say, ADDRESS, task, *facts) for task in tasks])

    def _patiently(self, action: Callable[[], T]) -> T:
        return patiently(self._host, action, self._complain, self._pause)

    def _complain(self, problem: str | None) -> None:
        self.status = replace(self.status, problem=problem)

    def _pause(self, secs: float) -> None:
        self.bell.wait(secs)
        if self._host.stopping:
            raise Stopping
