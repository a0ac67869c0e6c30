"""DRPC requests and signals on their way to a task, and the answers on their way back.

A call goes to the socket on which its worker hears other workers. Its ticket says where the caller
listens, so a task in any worker can answer it directly.
"""

from enum import IntEnum
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from pystorm.topology.errors import DRPCError, PystormError
from pystorm.topology.limits import MAX_NAME_LENGTH, MAX_REQUEST_BYTES, MAX_SIGNAL_BYTES

if TYPE_CHECKING:
    from pystorm.cluster.keys import Keys

TICKET_PREFIX = "drpc/"

Addressee = str | tuple[str, str, int]
"""A DRPC function; or, for a signal, a topology's id, a component and a task's index."""


class Target(Struct, frozen=True):
    """A task, and the worker that it is assigned to."""

    place: int
    host: str
    port: int
    task: int


class Route(Struct, frozen=True):
    """With neither targets nor a refusal, the tasks are between two workers."""

    targets: tuple[Target, ...] = ()
    refusal: tuple[str, str] | None = None
    """The arguments of a `DRPCError`."""


class Call(Struct, array_like=True):
    ticket: str
    task: int
    payload: Any
    """Text is a DRPC argument, bytes are a signal, and None is a greeting to the worker."""
    secs: float
    """How much longer the caller waits."""


class Verdict(IntEnum):
    DONE = 0
    FAILED = 1
    NOT_HERE = 2
    """No task has seen it, so it may be sent again."""
    LOST = 3
    """Nor will any earlier call to the same task be answered."""
    LEFT = 4
    """The worker has stopped listening, and no task has seen any later call to it."""
    HERE = 5
    """To a greeting. The worker now knows the caller, and will say when it has left."""


class Answer(Struct, array_like=True):
    ticket: str
    verdict: Verdict
    text: str = ""
    target: tuple[int, int] | None = None
    """With `LOST`, the place and the task: the ticket's own call may have been answered."""
    place: int = 0
    """With `LEFT` and `HERE`, the worker's."""


def make_origin(address: str, nonce: str, keys: "Keys | None") -> str:
    """What one caller's tickets start with. It is signed, or any text that passed for a ticket
    could make a worker connect to an address of its choosing."""
    signature = keys.sign(f"{address}/{nonce}") if keys else ""
    return f"{TICKET_PREFIX}{address}/{nonce}/{signature}"


def origin_of(ticket: str) -> str:
    return ticket.rpartition("/")[0]


def address_of(origin: str, keys: "Keys | None") -> str | None:
    """None unless the origin is one that `make_origin` gave."""
    match origin.split("/"):
        case [_, address, nonce, _] if origin.isascii():
            from hmac import compare_digest

            if compare_digest(origin, make_origin(address, nonce, keys)):
                return address
    return None


def local_answers(sockets: str) -> str:
    """Local mode has one caller, in a folder that only its owner may enter."""
    return f"ipc://{sockets}/answers"


def check_request(function: str, argument: str, timeout: float | None, max_bytes: int) -> None:
    if not isinstance(function, str) or not isinstance(argument, str):
        raise PystormError(
            "A DRPC function's name and its argument are strings, not "
            f"{type(function).__name__} and {type(argument).__name__}. Try json.dumps(argument)."
        )
    if timeout is not None:
        check_timeout(timeout)
    if len(function) > MAX_NAME_LENGTH or not function.isprintable():
        message = f"No function can have the name {function[:MAX_NAME_LENGTH]!r}."
        raise DRPCError(DRPCError.UNKNOWN_FUNCTION, message)
    try:
        size = len(argument.encode())
    except UnicodeEncodeError:
        raise DRPCError(DRPCError.FAILED_REQUEST, "The argument is not valid Unicode.") from None
    if size > max_bytes:
        raise too_large(max_bytes)


def too_large(max_bytes: int) -> DRPCError:
    return DRPCError(
        DRPCError.REQUEST_TOO_LARGE,
        f"The argument is over {max_bytes:,} bytes. drpc.max_buffer_size sets the limit, up to "
        f"{MAX_REQUEST_BYTES:,}.",
    )


def check_timeout(timeout: float) -> None:
    if not (isinstance(timeout, int | float) and timeout > 0):
        raise PystormError(f"A timeout is a number of seconds above 0, not {timeout!r}.")


def signal_bytes(payload: bytes | str) -> bytes:
    if isinstance(payload, str):
        payload = payload.encode(errors="surrogateescape")
    if not isinstance(payload, bytes | bytearray | memoryview):
        raise PystormError(f"A signal's payload is bytes or text, not {type(payload).__name__}.")
    if len(payload := bytes(payload)) > MAX_SIGNAL_BYTES:
        raise PystormError(
            f"A signal's payload is limited to {MAX_SIGNAL_BYTES:,} bytes, and this has "
            f"{len(payload):,}. Send the path or URL of the data instead."
        )
    return payload


def shut_down() -> DRPCError:
    return DRPCError(DRPCError.SERVER_SHUTDOWN, "The server has been shut down.")
