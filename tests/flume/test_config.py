"""Reading a flume.conf and a 0.9 spec: what is repaired, what is refused, and what is said."""

import random
import re
import subprocess
import sys

import javaproperties
import pytest

from flume_agents import agent_text
from pystorm.flume.catalog import TYPES, class_of
from pystorm.flume.config import read_config
from pystorm.flume.dataflow import read_spec
from pystorm.flume.properties import Setting, parse
from pystorm.topology.errors import InvalidTopology

FAULTY = """\
web.sources = follow
web.channels = memoryChannel
web.sinks = send
web.sources.follow.type = exec
web.sources.follow.command = tail -f json.log
web.sources.send.type = avro
web.sources.send.hostname = 127.0.0.1
web.sources.send.port = 4141
hub.sources= receive
hub.sinks = keep
hub.channels= memoryChannel
hub.sources.receive.type = avro
hub.sources.receive.bind = 127.0.0.1
hub.sources.receive.port = 4141
hub.sinks.keep.type = hdfs
hub.sinks.keep.path = file:///srv/out
hub.sinks.keep.rollInterval = 2
"""
SOUND = """
sources = r
channels = c
sinks = k
sources.r.type = netcat
sources.r.port = 4141
sources.r.channels = c
channels.c.type = memory
sinks.k.type = hdfs
sinks.k.channel = c
sinks.k.hdfs.path = /srv/out
sinks.k.hdfs.fileType = DataStream
"""
ADDED = 12
FILTER = "sources.r.interceptors = i\nsources.r.interceptors.i.type = regex_filter\n"


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(text, name="a", reader=read_config, **options):
        (tmp_path / "flume.conf").write_bytes(text.encode() if type(text) is str else text)
        return reader("flume.conf", name, **options)

    return read


def changed(lines):
    """The sound configuration with further lines, from line `ADDED` on. Its own are commented."""
    keys = {line.split()[0] for line in lines.splitlines()}
    kept = ["#" if line.split()[0] in keys else f"a.{line}" for line in SOUND.split("\n")[1:-1]]
    return "\n".join(kept) + "\n" + agent_text("a", lines)


def refusal(read, *arguments, **options):
    with pytest.raises(InvalidTopology) as error:
        read(*arguments, **options)
    return str(error.value)


def said(messages, line, *words):
    start = f"flume.conf, line {line}: "
    return any(each.startswith(start) and all(word in each for word in words) for each in messages)


def test_the_usual_mistakes_are_repaired_aloud(read):
    web, hub = read(FAULTY, "web"), read(FAULTY, "hub")

    assert said(web.warnings, 6, "web.sinks.send.type = avro")
    assert said(web.warnings, 2, "web.channels.memoryChannel.type = memory")
    assert said(web.warnings, 1, "web.sources.follow.channels = memoryChannel")
    assert said(web.warnings, 5, "TAILDIR")
    assert web.sources["follow"].source.arguments["filegroups"] == {"file": r"json\.log"}
    assert web.sinks["send"].sink.arguments == {"hostname": "127.0.0.1", "port": 4141}
    assert said(hub.warnings, 16, "hub.sinks.keep.hdfs.path = file:///srv/out")
    assert hub.sinks["keep"].sink.arguments == {
        "path": "file:///srv/out",
        "file_type": "DataStream",
        "roll_secs": 2,
        "roll_size": 0,
        "roll_count": 0,
    }


@pytest.mark.parametrize("name", ["web", "hub"])
def test_strict_refuses_each_repair_and_accepts_the_repaired_text(read, name):
    plan = read(FAULTY, name)

    errors = refusal(read, FAULTY, name, strict=True).splitlines()
    again = read(plan.text, name, strict=True)

    assert errors == [each.replace("Read as:", "Write:") for each in plan.warnings]
    assert again == plan and again.warnings == []


def test_a_sink_that_ran_under_flume_keeps_its_defaults(read):
    plan = read(changed("sinks.k.hdfs.fileType =\nsinks.k.rollInterval = 5"))

    assert plan.sinks["k"].sink.arguments.keys() == {"path", "roll_secs"}
    assert said(plan.warnings, 10, "SequenceFile", "fileType = DataStream")
    assert said(plan.warnings, 13, "rollCount = 0")


@pytest.mark.parametrize(
    "command",
    ["tail -n +1 -F a.log", "tail -F a.log b.log", "tail -f a.log | grep x", "tail -F $A"],
)
def test_any_other_tail_stays_a_command(read, command):
    source = f"sources.r.type = exec\nsources.r.shell = sh -c\nsources.r.command = {command}"
    assert read(changed(f"{source}\nsources.r.port =")).sources["r"].source.type == "exec"


@pytest.mark.parametrize(
    ("lines", "words"),
    [
        ("sources.r.port = http", "whole number"),
        ("sources.r.port = 70000", "65535"),
        ("sources.r.port = 4141 # netcat", "only at the start of a line"),
        ("sources.r.Port = 1", "Write a.sources.r.port"),
        ("sources.r.prot = 1", "Write a.sources.r.port"),
        ("sources.r.maxLineLength = 1", "Write a.sources.r.max-line-length"),
        ("sources.r.type = netcta", "Did you mean 'netcat'"),
        ("sources.r.type = thrift", "no such source"),
        ("sources.r.channels = c d", "d is not in a.channels"),
        ("sources.r.interceptor = i", "Write a.sources.r.interceptors"),
        ("sources.r.interceptors = i", "a.sources.r.interceptors.i.type is missing"),
        ("sources.r.interceptors.i.key = k", "i is not in a.sources.r.interceptors"),
        (f"sources.r.interceptors.i.regex = (a\n{FILTER}", "never closed"),
        ("sources.r.selector.mapping.x = c", "type = multiplexing"),
        ("sources.r.selector.optional = d", "d is not in a.sources.r.channels"),
        ("sources.r.ssl = true\nsources.r.type = avro", "not supported"),
        ("source.r.bind = x", "Write a.sources.r.bind"),
        ("sources = r, s", "Write: a.sources = r s"),
        ("sources.c.capacity = 5", "Did you mean a.channels.c?"),
        ("sinks.kk.hdfs.rollSize = 0", "Did you mean 'k'"),
        ("sinks.k.channels = c\nsinks.k.channel =", "Write a.sinks.k.channel"),
        ("sinks.k.hdfs.rollIntervall = 1", "Write a.sinks.k.hdfs.rollInterval"),
        ("sinks.k.hfds.rollInterval = 1", "Write a.sinks.k.hdfs.rollInterval"),
        ("sinks.k.hdfs.codec = gzip", "Write a.sinks.k.hdfs.codeC"),
        ("sinks.k.path = /other", "differs from a.sinks.k.hdfs.path, on line 10"),
        ("sinks.k.hdfs.batchSize = 101", "transactionCapacity of c"),
        ("sinks.k.hdfs.kerberosPrincipal = me", "not supported"),
        ("sinks.k.hdfs.codeC = gzip", "CompressedStream"),
        ("sinks.k.hdfs.codeC = snappy", "gzip, bzip2, deflate"),
        ("sinks.k.hdfs.round = yes", "true, false"),
        ("sinks.k.hdfs.roundValue = 61\nsinks.k.hdfs.round = true", "1 to 60"),
        ("sinks.k.hdfs.timeZone = Mars", "Europe/Paris"),
        ("sinks.k.hdfs.path = webhdfs://127.0.0.1/a", "hdfs://"),
        ("sinks.k.hdfs.path = hdfs://%{host}/a", "hdfs://HOST:PORT/"),
        ("sinks.k.hdfs.path = file://srv/out", "file:///srv/out"),
        ('sinks.k.hdfs.path = "/a"', "Write: a.sinks.k.hdfs.path = /a"),
        ("sinks.k.hdfs.path = /a/%Q", "%Q"),
        (r"sinks.k.hdfs.path = C:\users\me", r"C:\\users\\me"),
        ("sinks.k.hdfs.path = /${env:NOT_SET}", "Export NOT_SET"),
        ("sinks.k.hdfs.path = /${sys:dir}", "-Ddir="),
        ("channels.c.transactionCapacity = 101", "at most capacity"),
        ("channels = c d", "a.channels.d.type is missing"),
        ("sinkgroups.g.sinks = k j\nsinkgroups = g", "j is not in a.sinks"),
        ("sinkgroups.h.sinks = k\nsinkgroups.g.sinks = k\nsinkgroups = g h", "in g already"),
    ],
)
def test_a_fault_names_its_line_and_its_fix(read, lines, words):
    errors = refusal(read, changed(lines)).splitlines()
    assert said(errors, ADDED, words), errors


@pytest.mark.parametrize(
    ("lines", "words"),
    [
        ("sinks.k.hdfs.threadsPoolSize = 5", "no effect"),
        ("sinks.k.colour = red", "is ignored"),
        ("sinks.old.type = logger", "does not run"),
        ("sinks.k.hdfs.filePrefix = a # b", "all of the line"),
        (f"sources.r.interceptors.i.regex = \\d+\\.\n{FILTER}", r"regex = \\d+\\."),
    ],
)
def test_nothing_is_dropped_in_silence(read, lines, words):
    (warning,) = read(changed(lines)).warnings
    assert said([warning], ADDED, words)


def test_all_faults_are_reported_at_once(read):
    lines = "sources.r.port =\nsinks.k.hdfs.rollSize = big\nchannels.c.capacity = 0"
    assert re.findall(r"line (\d+)", refusal(read, changed(lines))) == ["4", "13", "14"]


def test_with_several_channels_none_is_guessed(read):
    text = changed("channels = c d\nchannels.d.type = memory\nsinks.k.channel =")
    assert said([refusal(read, text)], 3, "a.sinks.k.channel is missing", "c, d")


def test_the_last_duplicate_wins_and_says_so(read):
    plan = read(agent_text("a", f"{SOUND}sources.r.port = 5"))
    assert plan.sources["r"].source.arguments["port"] == 5
    assert said(plan.warnings, ADDED, "overrides line 5")


def test_an_unknown_agent_is_told_the_known_ones(read):
    assert "web, hub. Did you mean 'web'?" in refusal(read, FAULTY, "wbe")


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", " \t\r").replace(" = ", ":"),
        lambda text: text.replace(" = ", " = \\\r\n    ").rstrip(),
        lambda text: "! title\n\n" + text.replace(" = ", "\t").replace("memory", "MEMORY"),
        lambda text: text.replace("= hdfs", "= org.apache.flume.sink.hdfs.HDFSEventSink"),
        lambda text: text.replace("DataStream", "datastream"),
    ],
)
def test_however_it_was_saved_it_means_the_same(read, saved):
    text = changed("sinks.k.hdfs.filePrefix = journée")
    plan = read(saved(text))
    assert plan == read(text) and plan.warnings == []


@pytest.mark.parametrize(("encoding", "line"), [("latin-1", ADDED), ("utf-16", 1)])
def test_other_encodings_are_refused_by_line(read, encoding, line):
    text = changed("sinks.k.hdfs.filePrefix = journée").replace("\n", "\r\n")
    assert said([refusal(read, text.encode(encoding))], line, "UTF-8")


def test_variables_are_filled_in_but_no_secret_is_shown(read, monkeypatch):
    monkeypatch.setenv("WORD", "hunter1")
    lines = """
        sources.r.type = exec
        sources.r.port =
        sources.r.command = ${sys:tool} ${env:WORD} ${x} --password hunter2 ftp://me:hunter3@here
        sources.r.password = hunter4
        sources.r.kafka.sasl.jaas.config = Login required user="me" key="hunter5";
    """
    text = changed(re.sub(r"\n +", "\n", lines).strip()) + "hunter6\n"

    plan = read(text, properties={"tool": "fetch"})

    assert plan.sources["r"].source.arguments["command"].startswith("fetch hunter1 ${x} ")
    assert "${env:WORD}" in plan.text and len(plan.warnings) == 3
    assert "hunter" not in plan.text + "".join(plan.warnings)
    assert "hunter" not in refusal(read, changed("sources.r.port = ${env:WORD}"))


def test_only_the_types_in_use_are_imported(read, tmp_path):
    read(changed(""))
    code = "import pystorm.flume.config as c; c.read_config('flume.conf', 'a')"
    code += "; import sys; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"aiokafka", "aiohttp", "pyarrow", "numpy", "hdfs_native", "regex"} & set(loaded)


def test_every_key_of_every_type_takes_any_value_or_refuses_it(read):
    wiring = {
        "source": "sources.r",
        "sink": "sinks.k",
        "channel": "channels.c",
        "selector": "sources.r.selector",
        "interceptor": "sources.r.interceptors.i",
        "processor": "sinkgroups.g.processor",
    }
    more = {
        "interceptor": "sources.r.interceptors = i",
        "processor": "sinkgroups = g\nsinkgroups.g.sinks = k",
    }
    rng, tried = random.Random(3), 0
    for kind, prefix in wiring.items():
        for type in TYPES[kind]:
            keys = [
                key.name.replace("*", "c") for key in class_of(kind, type).keys.arguments.values()
            ]
            values = ["1", "1", "true", "c", "-1", "9" * 5000, "²", "(", "%", "/", "\\u0000", "~x/"]
            for _ in range(12):
                lines = [f"{prefix}.type = {type}", *more.get(kind, "").splitlines()]
                chosen = rng.sample(keys, rng.randint(0, min(len(keys), 3)))
                lines += [f"{prefix}.{key} = {rng.choice(values)}" for key in chosen]
                try:
                    read(changed("\n".join(lines)))
                except InvalidTopology as error:
                    assert str(error).startswith("flume.conf, line ")
                    tried += 1
    assert tried > 100


def test_properties_are_read_as_java_reads_them():
    rng = random.Random(1)
    pieces = [*"ab é=:#!\t\n\n", "\\\n", "\\\\", "\\ ", "\\=", "\\t", "\\n", "\\u00e9", "\\#"]
    for _ in range(2000):
        text = "".join(rng.choices(pieces, k=rng.randint(0, 20)))
        settings = parse(text)
        java = javaproperties.loads(text, object_pairs_hook=list)
        assert [(s.key, s.value) for s in settings] == [(k, v.strip(" \t\n")) for k, v in java]
        for setting in settings:
            rest = "\n".join(text.split("\n")[setting.line - 1 :])
            assert parse(rest)[0] == Setting(setting.key, setting.value, 1)
            (shown,) = parse(f"k{setting}")
            assert (shown.key, shown.value) == (f"k{setting.key}", setting.value)


@pytest.mark.parametrize("reader", [read_config, read_spec])
def test_a_damaged_file_is_read_or_refused_by_name(read, reader):
    rng, outcomes = random.Random(2), set()
    for _ in range(300):
        chars = list(FAULTY if reader is read_config else SPEC)
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(chars))
            chars[at : at + rng.choice([0, 1, 8])] = rng.choices('.=\\ \n#"(),;|a${}', k=1)
        try:
            outcomes.add(read("".join(chars), rng.choice(["web", "hub"]), reader).name)
        except InvalidTopology as error:
            outcomes.add(str(error)[:10])
    assert outcomes == {"web", "hub", "flume.conf"}


SPEC = """\
# From the web server to the store.
web : tail("/var/log/app (1).log", true) | agentSink("127.0.0.1");
hub : collectorSource(35853)
    | collectorSink("/srv/%Y", "logdata", 30);
"""


def test_a_dataflow_becomes_an_agent(read):
    web, hub = (read("\ufeff" + SPEC.replace("\n", "\r\n"), n, read_spec) for n in ("web", "hub"))

    tail = web.sources["tail"].source.arguments
    assert tail["filegroups"] == {"file": r"/var/log/app\ \(1\)\.log"} and tail["skip_to_end"]
    assert tail["headers"] == {"file.tailSrcFile": "app (1).log"}
    assert web.channels["log"].type == hub.channels["log"].type == "file"
    assert web.sinks["agentSink"].sink.arguments["port"] == 35853
    sink = hub.sinks["collectorSink"].sink.arguments
    assert (sink["roll_secs"], sink["format"]) == (30, "raw")
    assert said(hub.warnings, 4, 'collectorSink("/srv/%Y", "logdata", 30000, "raw")')
    assert len(refusal(read, SPEC, "hub", read_spec, strict=True).splitlines()) == 2
    assert read(hub.text, "hub") == hub and read(web.text, "web") == web


@pytest.mark.parametrize(
    ("flow", "words"),
    [
        ('tial("a") | null;', "Did you mean 'tail'"),
        ("tail() | null;", "tail(file, [startFromEnd])"),
        ("tail('a') | null;", "double quotes"),
        ('tail("a") null;', "a |"),
        ('tail("a") | { batch(5) => null };', "decorators"),
        ('tail("a") | collectorSink("d", "p", 500, "xml");', "raw, json, avrojson"),
        ('tail("a") | agentSink("127.0.0.1", 0);', "65535"),
    ],
)
def test_a_wrong_dataflow_names_its_line_and_its_fix(read, flow, words):
    assert said([refusal(read, f"\nweb : {flow}", "web", read_spec)], 2, words)


@pytest.mark.parametrize(("more", "warned"), [("", 1), ("a.sinks.k.allowTopicOverride=false", 0)])
def test_a_kafka_sink_that_would_feed_its_own_source_is_pointed_out(read, more, warned):
    lines = ["sources = r", "channels = c", "sinks = k", "channels.c.type = memory"]
    lines += ["sources.r.kafka.topics = in", "sinks.k.kafka.topic = out"]
    for part in "sources.r", "sinks.k":
        lines += [f"{part}.type = kafka", f"{part}.kafka.bootstrap.servers = 127.0.0.1:1"]

    plan = read("".join(f"a.{line}\n" for line in lines) + more, "a")

    assert sum("allowTopicOverride = false" in each for each in plan.warnings) == warned
