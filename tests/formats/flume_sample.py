"""An agent that has read a log into a file channel, and delivered a part. Each `flume-<version>`
folder beside this file is what `write` left, after `relocate` to `STORED_ROOT`."""

from flume_agents import Keeper, numbered, running
from flume_ends import agent_keys
from pystorm.flume.channels.file import FileChannel
from pystorm.flume.events import Events
from support import wait_for

STORED_ROOT = "/sample"
ODD = [({"name": "\udcff"}, bytes(range(256))), ({}, b"")]
"""Headers that differ, and one that is not Unicode, are stored in other forms."""


def agent(folder, sink, drain=True):
    source = {
        "type": "TAILDIR",
        "filegroups": "g",
        "filegroups.g": folder / "app.txt",
        "headers.g.from": "app",
        "positionFile": folder / "positions.json",
    }
    channel = {"type": "file", "checkpointDir": folder / "checkpoint", "dataDirs": folder / "data"}
    return running(folder / "flume.conf", agent_keys(source, channel), drain, k=sink)


def log(folder, lines):
    with open(folder / "app.txt", "ab") as file:
        file.writelines(line + b"\n" for line in lines)


def write(folder):
    folder.mkdir()
    log(folder, numbered(10))
    with agent(folder, sink := Keeper(batch_size=2, limit=4), drain=False):
        wait_for(lambda: sink.failed)
    channel = FileChannel(checkpoint_dir=f"{folder}/checkpoint", data_dirs=f"{folder}/data")
    channel.open("a", "c")
    channel.put(Events.of(ODD), 0)
    channel.close()
    (folder / "flume.conf").unlink()


def relocate(folder, old, new):
    """Positions have absolute paths."""
    path = folder / "positions.json"
    path.write_text(path.read_text().replace(str(old), str(new)))
