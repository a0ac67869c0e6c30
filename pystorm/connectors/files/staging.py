"""A FileSink's drafts: what they are called, and who deals with those that a crash has left.

They are in one hidden folder, so that finding them never lists the output. A draft's name says
whose it is. In acked mode, it is for any sink to salvage once its writer is gone. In checkpointed
mode only a checkpoint can say how much of it counts, so it is for its own sink alone.
"""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from xxhash import xxh3_64_hexdigest

from pystorm.connectors.files.rolling import Staged, publish, salvage
from pystorm.formats.encoders import DRAFTS
from pystorm.storage.volume import Volume, original

FOLDER = "_staging"
ACKED, CHECKPOINTED = "_acked", "_checkpointed"
_MARK = "_folder-"
_GRACE_SECS = 60
"""How long after a draft should have been published its writer is taken for dead."""


class Draft(NamedTuple):
    mode: str
    sink: str
    task_index: int
    turn: int
    """In acked mode, the epoch second when it is due. Otherwise its writer's generation."""
    format: str
    stem: str

    @classmethod
    def parse(cls, name: str) -> "Draft | None":
        try:
            mode, sink, index, turn, format, stem = original(name).split(".")
            return cls(mode, sink, int(index), int(turn), format, stem)
        except ValueError:
            return None

    @property
    def path(self) -> str:
        return f"{FOLDER}/{'.'.join(map(str, self))}"

    @property
    def file(self) -> str:
        return f"{self.stem}{DRAFTS[self.format]().suffix}"


def sink_id(*parts: str) -> str:
    return xxh3_64_hexdigest(repr(parts).encode())


def new_stem(task_index: int) -> str:
    """Unique, and in the order of writing."""
    secs, nanos = divmod(time.time_ns(), 10**9)
    stamp = time.strftime("%Y%m%dT%H%M%S", time.gmtime(secs))
    return f"part-{stamp}-{nanos:09}-{task_index}-{os.urandom(3).hex()}"


def folder_mark(volume: Volume) -> str:
    """A file that stays for good. Where it is missing, drafts are lost rather than published."""
    for name in volume.names(FOLDER):
        if name.startswith(_MARK) and name == original(name):
            return f"{FOLDER}/{name}"
    mark = f"{FOLDER}/{_MARK}{os.urandom(8).hex()}"
    volume.put(mark, [], mark)
    return mark


def publish_once(volume: Volume, file: Staged, format: str) -> bool:
    """Returns False if there is neither the draft nor its file."""
    with _unless_published(volume, file.draft):
        return publish(volume, file, DRAFTS[format]()) or volume.exists(file.name)
    return True


def salvage_abandoned(volume: Volume, successor: tuple[str, int, int] | None) -> None:
    """`successor` is the sink, index and task count of a task that has not written yet."""
    for path, draft in _drafts(volume, ACKED):
        if (in_use := volume.in_use(draft.path)) is None:
            inherited = successor and (draft.sink, draft.task_index % successor[2]) == successor[:2]
            in_use = not inherited and time.time() < draft.turn + _GRACE_SECS
        if not in_use and draft.format in DRAFTS:
            with _unless_published(volume, draft.path):
                salvage(volume, draft.path, draft.file, DRAFTS[draft.format]())
            volume.discard(path)


def remove_older(volume: Volume, me: Draft, task_count: int) -> None:
    """Each task removes its share of what earlier generations wrote and never committed."""
    for path, draft in _drafts(volume, CHECKPOINTED):
        mine = (draft.sink, draft.task_index % task_count) == (me.sink, me.task_index)
        if mine and draft.turn < me.turn:
            volume.discard(path)


def _drafts(volume: Volume, mode: str) -> Iterator[tuple[str, Draft]]:
    """With the copies of them that were being published."""
    for name in volume.names(FOLDER):
        if (draft := Draft.parse(name)) and draft.mode == mode:
            yield f"{FOLDER}/{name}", draft


@contextmanager
def _unless_published(volume: Volume, draft: str) -> Iterator[None]:
    try:
        yield
    except FileExistsError:
        volume.discard(draft)
