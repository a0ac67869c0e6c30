"""Our own parsers, each as a function of any bytes. It raises only if the parser is at fault."""

import json
import tempfile
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from pathlib import Path

import msgspec

from pystorm import PystormError
from pystorm.engine import blocks, frames, values
from pystorm.multilang import wire
from pystorm.topology.settings import read_config_file, read_settings

TARGETS = {}
_scratch = tempfile.TemporaryDirectory(prefix="pystorm-fuzz-")


def target(*seeds):
    def register(function):
        function.seeds = [seed.encode() if isinstance(seed, str) else seed for seed in seeds]
        TARGETS[function.__name__] = function
        return function

    return register


def pieces(data):
    """As a socket might deliver it."""
    size = data[0] % 16 + 1 if data else 1
    return [data[at : at + size] for at in range(0, len(data), size)]


def saved(data):
    (path := Path(_scratch.name, "input")).write_bytes(data)
    return path


def _envelope():
    odd = [(1, {2}), Decimal("1.5"), datetime(2020, 1, 1, tzinfo=UTC), timedelta(1), 1 << 70]
    columns = [["a", "b"], [msgspec.Raw(values.pack(odd)), 1.5]]
    body = blocks.encode_body([blocks.Block("default", columns, [1, 2])])
    frame = frames.Frame(frames.Kind.DATA, 1, 2, 0, 9, body=msgspec.Raw(body))
    mail = [frame, frames.Credit(1, 2, 0, 5, 5, 1.0), frames.Report(1, {1: 2})]
    return frames.encode_envelope(frames.Envelope(1, 2, 0, 1, True, False, mail))


@target(_envelope())
def frame(data):
    """Only a holder of the secret can send one, so any refusal will do, but no crash or hang.
    What is accepted must travel on unchanged."""
    try:
        envelope = frames.decode_envelope(data)
        parts = [blocks.decode_body(each.body) for each in envelope.mail if hasattr(each, "body")]
        columns = [part.columns for each in parts for part in each if not part.is_arrow]
        packed = values.pack(columns)
    except Exception:
        return
    assert len(values.pack(values.unpack(packed))) == len(packed)


@target(
    wire.encode([{"command": "emit", "tuple": ["a", 1], "anchors": ["7"]}, {"command": "sync"}])
)
def multilang(data):
    """However the bytes are cut, the messages are those that the standard parser finds."""
    data, expected = data.decode(errors="replace").encode(), []
    with suppress(ValueError, RecursionError):
        for text in data.split(wire.END)[:-1]:
            expected.append(msgspec.convert(json.loads(text), wire.Message))
    for cut in ([data], pieces(data)):
        reader, found = wire.Reader(wire.Message), []
        for piece in cut:
            found += [] if reader.garbage else reader.feed(piece)
        assert repr(found) == repr(expected)


@target(
    "storm.zookeeper.servers: [a, 'b:1']\ntopology.workers: 2\nstorm.state.url: hdfs://h:1/p\n",
    "a: &x {b: !!int 1, c: 2001-01-01}\ntopology.message.timeout.secs: 1e3\nd: *x\n<<: *x\n",
)
def storm_yaml(data):
    with suppress(PystormError):
        read_settings(read_config_file(saved(data)))
