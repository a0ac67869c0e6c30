"""Everything that one task says to another, and the envelope that carries it between workers.

Frames are ordered on their channel, the path from one task to another. Reports and credits are not
frames, so they overtake: behind data that waits for credit they would deadlock.
"""

from enum import IntEnum
from typing import Any

import msgspec
from msgspec import Raw, Struct

from pystorm.engine.checkpoints import Part

EMPTY = Raw(b"\xc0")


class Kind(IntEnum):
    DATA = 0
    BARRIER = 1
    WATERMARK = 2
    END = 3
    ROUND = 4
    """A step of the vote by which the bolts of a cycle find that it has gone quiet."""
    PROBE = 5
    """Restates the channel's position after a loss, so that lost frames leak no credit."""


class Frame(Struct, array_like=True, tag=0):
    kind: Kind
    source: int
    target: int
    generation: int
    """Which life of the sender this is. Positions count from zero in each."""
    position: int
    """The frame's number: the bytes sent on the channel, up to and including it."""
    marks: tuple[Any, ...] = ()
    """What a frame other than DATA has to say."""
    edge: int = 0
    """Random. The sender and the receiver each XOR it into the ledger entry of all `batches`."""
    batches: tuple[int, ...] = ()
    mixed: bool = False
    """Some row has no root, or several."""
    sent_at: float = 0.0
    body: Raw = EMPTY
    """Encoded even within one worker: queued objects go cold in the cache, which costs more.
    The one exception is a `Loan`."""


class Credit(Struct, array_like=True, tag=1):
    source: int
    target: int
    generation: int
    limit: int
    """The sender may send one more frame while its position is below this."""
    consumed: int
    bytes_per_sec: float


class Cause(Struct, frozen=True):
    """Why a tuple failed, and what the failing bolt's policy wants done about it."""

    component: str
    error: str
    traceback: str = ""
    values: str = ""
    attempts: int | None = None
    """None if the tuple is not to blame: it is retried for ever."""
    backoff_secs: float = 0.0
    halt: bool = False
    among: int = 1
    """How many roots failed together, if the bolt cannot tell which of them is at fault."""


class Report(Struct, array_like=True, tag=2):
    """All that one task has to tell one spout task. It takes effect at once or not at all."""

    target: int
    edges: dict[int, int] = {}
    holds: dict[int, int] = {}
    parks: bool = False
    """The holder may be waiting for the end of input."""
    failures: list[tuple[int, Cause]] = []
    resets: list[int] = []
    awaits_end: bool = False
    """The sender's `end_of_input` is still to return, so parked tuples are not forgotten."""


class Say(IntEnum):
    BEGIN = 0
    """There is a new generation."""
    BARRIER = 1
    COMMITTED = 2
    FINISHED = 3
    SAVED = 4
    HURRY = 5
    ROLL_BACK = 6
    BE_CAREFUL = 7
    """Roll back, and then stage the calls of the sender's component."""


class Notice(Struct, array_like=True, tag=3):
    """Between a task and the coordinator of checkpoints."""

    say: Say
    source: int
    target: int
    generation: int
    number: int = 0
    caught_up: bool = False
    part: Part | None = None

    @property
    def is_for_coordinator(self) -> bool:
        return self.say >= Say.SAVED


Mail = Frame | Credit | Report | Notice


class Envelope(Struct, array_like=True):
    """One ZeroMQ message. With no mail it is a heartbeat."""

    sender: int
    receiver: int
    """Ids of places in an assignment. A port may have passed to another topology's worker."""
    generation: int
    number: int
    ready: bool
    """Every task of the sender is initialized."""
    loss: bool
    """The sender has noticed that messages were lost."""
    mail: list[Mail]
    orders: bytes | None = None
    """From Nimbus, for a worker that has lost its supervisor."""
    call: bytes | None = None
    """A DRPC request or a signal."""


encode_envelope = msgspec.msgpack.Encoder().encode
decode_envelope: Any = msgspec.msgpack.Decoder(Envelope).decode
