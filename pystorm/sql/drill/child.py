"""Another Python process, which runs generators for this one and never outlives it.

multiprocessing would either fork a process that has threads, or run the user's main script again.
"""

import gc
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from pystorm.topology.errors import PystormError

T = TypeVar("T")


class Child:
    def __init__(self, descriptors: Sequence[int] = ()) -> None:
        """It shares the open files of the `descriptors`."""
        ours, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                stdin=subprocess.PIPE,
                stdout=2,
                pass_fds=[theirs.fileno(), *descriptors],
                env=os.environ
                | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
                | {"OPENBLAS_NUM_THREADS": "1"},
                # Ctrl-C is for the parent to act on.
                start_new_session=True,
            )
        self._link = Connection(ours.detach())

    def run(self, generator: Callable[..., Iterator[T]], *arguments: Any) -> Iterator[T]:
        """Yields what it yields there, and raises what it raises."""
        while True:
            try:
                if arguments:
                    self._link.send((generator, arguments))
                more, item = self._link.recv()
            except (EOFError, OSError):
                raise PystormError(
                    f"A process of the query has ended with code {self.process.wait()}. "
                    "Is the machine out of memory?"
                ) from None
            if not more:
                break
            arguments = ()
            yield item
        if item:
            raise item

    def close(self) -> None:
        with self.process:
            self.process.kill()
        self._link.close()


def _serve(link: Connection) -> None:
    while True:
        generator, arguments = link.recv()
        gc.freeze()
        try:
            for item in generator(*arguments):
                link.send((True, item))
        except (PystormError, ConnectionError) as error:
            link.send((False, PystormError(str(error))))
        else:
            link.send((False, None))


def _end_with_parent() -> None:
    os.read(0, 1)
    os._exit(0)


if __name__ == "__main__":
    threading.Thread(target=_end_with_parent, daemon=True).start()
    gc.set_threshold(50_000, 20, 100)
    try:
        _serve(Connection(int(sys.argv[1])))
    except (EOFError, BrokenPipeError):
        os._exit(0)
