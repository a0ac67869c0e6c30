"""Our own parsers, each as a function of any bytes. It raises only if the parser is at fault."""

import json
import tempfile
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from pathlib import Path
from types import SimpleNamespace

import msgspec

from planning import plan_of
from pystorm import PystormError
from pystorm.engine import blocks, frames, values
from pystorm.flume.avro import binary, calls
from pystorm.flume.avro.frames import Framer, ProtocolError
from pystorm.flume.config import read_config
from pystorm.flume.dataflow import read_spec
from pystorm.flume.events import Events
from pystorm.flume.sources.syslog import SyslogTcpSource
from pystorm.flume.sources.syslog_format import SyslogParser
from pystorm.multilang import wire
from pystorm.sql.dialects import DRILL, HIVE, STORM
from pystorm.sql.errors import SqlError
from pystorm.sql.lowering import to_sql
from pystorm.sql.recursion import deep_recursion
from pystorm.sql.script import statements
from pystorm.topology.settings import read_config_file, read_settings
from sql_samples import TABLE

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


def _flume_conf(*lines):
    usual = "sources = r", "channels = c", "sinks = k", "channels.c.type = memory"
    return "".join(f"a.{line}\n" for line in (*usual, *lines))


@target(
    _flume_conf(
        *(
            f"sources.r.{key}"
            for key in ("type=TAILDIR", "filegroups g", r"filegroups.g:/x/.*\\.log")
        ),
        "sources.r.interceptors = i",
        *(f"sources.r.interceptors.i.{key}" for key in ("type=regex_filter", r"regex=^\d+(a|b)")),
        *(f"sinks.k.{key}" for key in ("type=hdfs", "path=/%Y/%{h}", "hdfs.timeZone=UTC")),
    ),
    _flume_conf(
        *(f"sources.r.{key}" for key in ("type=exec", "command=tail \\\n -F ${sys:f}\\u00e9")),
        *(f"sources.r.selector.{key}" for key in ("type=multiplexing", "header=h", "default=c")),
        *(f"sinks.k.{key}" for key in ("type=avro", "hostname=127.0.0.1", "port=1")),
        *("sinkgroups = g", "sinkgroups.g.sinks = k", "sinkgroups.g.processor.type = failover"),
    ),
)
def flume_conf(data):
    """It is refused, or what `flume check` prints of it is a configuration that means the same."""
    try:
        plan = read_config(saved(data), "a", properties={"f": "x.log"})
    except PystormError:
        return
    if "[secret]" in plan.text:
        return
    again = read_config(saved(plan.text.encode()), "a", properties={"f": "x.log"})
    assert (again.sources, again.channels, again.sinks) == (plan.sources, plan.channels, plan.sinks)


@target(
    'a : tail("x.log", true) | agentSink("127.0.0.1", 1);',
    'a : collectorSource(1) | collectorSink("/%Y", "p", 30, "json"); b : tail("y") | agentSink;',
)
def flume_spec(data):
    with suppress(PystormError):
        read_spec(saved(data), "a")


def _avro_requests():
    events = Events.of([({}, b"a"), ({"k": "v"}, b"b" * 70), ({"k": "v"}, b"")])
    greeting = calls.HASH + b"\2\4{}" + calls.HASH + b"\2\0"
    payloads = greeting + b"\0\x16appendBatch" + binary.event_array(events), b"\0\x0cappend\0\2x"
    for level in None, 1:
        framer = Framer(level)
        yield bytes([bool(level)]) + b"".join(framer.pack(1, each) for each in payloads)


@target(*_avro_requests(), b"\0" + Framer().pack(1, b"\0\0\0\0\0\1\0\4no"))
def avro_rpc(data):
    """As a request and as a reply, it is understood or refused, however it is cut."""

    def hold(size):
        if size > 1 << 22:
            raise ProtocolError

    def outcome(parts):
        framer, taken = Framer(1 if data[:1] == b"\1" else None), []
        responder = calls.Responder(set(), taken.append, hold)
        with suppress(ProtocolError):
            for part in parts:
                framer.feed(part)
                while found := framer.take(hold):
                    with suppress(ProtocolError):
                        calls.Requester().status(found[1], hold)
                    responder.answer(found[1])
        return [event for events in taken for event in events]

    events, whole = outcome(pieces(data[1:])), outcome([data[1:]])
    # Damage to a zlib stream also takes what came with it.
    assert whole == (events[: len(whole)] if data[:1] == b"\1" else events)
    assert list(binary.Reader(binary.event_array(Events.of(events)), id).event_array()) == events


@target(
    "<34>Oct 11 22:14:15 host su: no\n<165>1 2003-08-24T05:14:15.003-07:00 ::1 app - hi\n",
    "13 <14>1 - - one14 <14>1 - - two\n",
)
def syslog(data):
    """However a connection is cut, it has the same messages, and each body ends its message."""

    def outcome(parts):
        source, messages, rest = SyslogTcpSource(0), [], iter(parts)
        source._post = messages.extend
        stream = SimpleNamespace(receive_lines=lambda: next(rest, b""), held=0, hold=id, done=id)
        with suppress(ConnectionError):
            source.serve(stream)
        return messages

    messages = outcome(pieces(data))
    assert messages == outcome([data])
    for message, (headers, body) in zip(messages, SyslogParser().parse(messages), strict=True):
        assert message.endswith(body) and all(map(str.isascii, headers.values()))


@target(
    "0SELECT STREAM {fn UCASE(s)}, ts + INTERVAL '1' DAY FROM t WHERE s SIMILAR TO '[a-c]%'",
    "1WITH q AS (SELECT j, sum(m) x FROM t GROUP BY 1) SELECT * FROM q JOIN t USING (j) LIMIT 2",
    "2FROM t LATERAL VIEW explode(split(s, '\\\\s')) v AS w SELECT from_unixtime(b, 'yy-M')",
)
@deep_recursion()
def sql(data):
    """A statement of any dialect becomes DuckDB's SQL, or is refused with a place."""
    dialect = (STORM, DRILL, HIVE)[data[0] % 3 if data else 0]
    for statement in statements(data[1:].decode(errors="surrogateescape"), dialect):
        try:
            to_sql(plan_of(dialect, statement.text, t=TABLE))
        except SqlError as error:
            assert error.line or "script" in error.message
