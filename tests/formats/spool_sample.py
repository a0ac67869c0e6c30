"""An agent that has delivered a part of a spooled file. Each `spool-<version>` folder beside this
file is what `write` left."""

import os
from unittest.mock import patch

from flume_agents import Keeper, numbered, running
from flume_ends import agent_keys
from formats.flume_sample import log
from pystorm.flume.sources import spooldir
from support import wait_for

STORED_ROOT = None
_MTIME_NS = 1_700_000_000 * 10**9


def agent(folder, sink):
    return running(
        folder / "flume.conf", agent_keys({"type": "spooldir", "spoolDir": folder / "in"}), k=sink
    )


def write(folder):
    (folder / "in").mkdir(parents=True)
    log(folder / "in", numbered(10))
    relocate(folder)
    read = spooldir.SpoolDirSource.read
    with (
        patch.object(spooldir, "_READ_BYTES", 10),
        patch.object(spooldir.SpoolDirSource, "read", lambda it: None if it._reading else read(it)),
        agent(folder, sink := Keeper()),
    ):
        wait_for(lambda: sink.bodies == numbered(4))
    (folder / "flume.conf").unlink()


def relocate(folder, *roots):
    """The tracker knows a file by its time, which git does not keep."""
    os.utime(folder / "in/app.txt", ns=(_MTIME_NS, _MTIME_NS))
