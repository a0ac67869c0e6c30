"""Makes sure that a program, and whatever it starts, ends no later than this process."""

import os
import signal
import subprocess
from contextlib import suppress

_SCRIPT = "trap '' TERM; read line; kill -s KILL 0"


class Keeper:
    """Leads a process group, and kills all of it when its stdin closes. That happens however this
    process ends, even by SIGKILL. Start the program with `process_group=keeper.group`."""

    def __init__(self) -> None:
        command = ["/bin/sh", "-c", _SCRIPT]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, process_group=0)
        self.group = self._process.pid

    def send(self, number: int) -> None:
        """To the whole group."""
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.group, number)

    def close(self) -> None:
        # Not left to the script, as a fork of this process may hold its pipe open.
        self.send(signal.SIGKILL)
        self._process.communicate()
