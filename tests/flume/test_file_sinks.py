"""The sinks that write files, on a local folder and on a real HDFS."""

import gzip
import itertools
import json
import logging
import os
import random
import re
import resource
import signal
import subprocess
import sys
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import pytest
from hdfs_native import Client

from daemons import free_port
from flume_agents import AgentProcess
from pystorm.flume.dataflow import read_spec
from pystorm.flume.events import Events
from pystorm.flume.sinks.escapes import Places, zone_named
from pystorm.flume.sinks.hdfs import HdfsSink
from pystorm.flume.sinks.layouts import CODECS, WHOLE, SequenceFile, Text
from pystorm.flume.sinks.rolling import CollectorSink, FileRollSink
from pystorm.flume.sinks.simple import LoggerSink
from pystorm.testing import run
from pystorm.topology.errors import PystormError
from support import PYSTORM, ROOT, Rows, chain, wait_for

NOW = 1340459193234
STAMPED = {"timestamp": str(NOW), "host": "web1"}
PLAIN = {"file_type": "DataStream", "roll_secs": 0, "roll_size": 0, "roll_count": 0}


@pytest.fixture(params=["folder", "hdfs"])
def url(request, tmp_path):
    if request.param == "folder":
        return str(tmp_path / "out")
    return f"{request.getfixturevalue('hdfs').url}/{os.urandom(4).hex()}/out"


def files(url):
    """Contents by path below the folder, in name order. An open file on HDFS reads as empty."""
    if not str(url).startswith("hdfs://"):
        paths = sorted(path for path in Path(url).rglob("*") if path.is_file())
        return {str(path.relative_to(url)): path.read_bytes() for path in paths}
    address, root = re.fullmatch("(hdfs://[^/]*)(.*)", url).groups()
    client = Client(address)
    paths = sorted(each.path for each in client.list_status(root, True) if not each.isdir)
    return {path[len(root) + 1 :]: client.read(path).read() for path in paths}


def hdfs_sink(url, **options):
    return HdfsSink(str(url), **PLAIN | options)


@contextmanager
def opened(sink, now=NOW):
    sink.now = lambda: now / 1000
    sink.open()
    try:
        yield sink
    finally:
        sink.close()


def write(sink, *batches):
    with opened(sink):
        return [letter for batch in batches for letter in sink.transact(batch)]


def ticking(sink, condition):
    def ticked():
        sink.tick()
        try:
            return condition()
        except FileNotFoundError:  # It was renamed while we looked.
            return False

    return wait_for(ticked)


@pytest.mark.parametrize("rule", [{"roll_count": 100}, {"roll_size": 300}])
def test_files_roll_by_count_and_by_size(url, rule):
    with opened(hdfs_sink(url, file_suffix=".log", **rule)) as sink:
        sink.transact(Events([b"foo"] * 70))
        assert list(files(url)) == [f"_FlumeData.{NOW + 1}.log.tmp"]
        for count in (30, 1, 899):
            sink.transact(Events([b"foo"] * count))

    assert files(url) == {f"FlumeData.{NOW + n}.log": b"foo\n" * 100 for n in range(1, 11)}


def test_rolling_does_not_depend_on_the_batches(tmp_path):
    rng = random.Random(1)
    for round in range(15):
        count, size = rng.choice([0, 1, 7]), rng.choice([0, 1, 40])
        events = [({"h": rng.choice("abc")}, b"x" * rng.randrange(12)) for _ in range(40)]
        expected = {}
        for headers, body in events:
            rolled = expected.setdefault(headers["h"], [[]])
            if 0 < count <= len(rolled[-1]) or 0 < size <= sum(map(len, rolled[-1])):
                rolled.append([])
            rolled[-1].append(body)
        cuts = itertools.pairwise([0, *sorted(rng.sample(range(1, 40), 4)), 40])
        sink = hdfs_sink(tmp_path / f"{round}/%{{h}}", roll_count=count, roll_size=size)

        write(sink, *(Events.of(events[start:end]) for start, end in cuts))

        assert files(tmp_path / str(round)) == {
            f"{folder}/FlumeData.{NOW + n}": b"".join(body + b"\n" for body in bodies)
            for folder, rolled in expected.items()
            for n, bodies in enumerate(rolled, 1)
        }


@pytest.mark.parametrize("rule", ["roll_secs", "idle_secs"])
def test_time_closes_a_file_while_nothing_arrives(tmp_path, rule):
    with opened(hdfs_sink(tmp_path, **{rule: 0.2})) as sink:
        sink.transact(Events([b"a"]))
        assert 0 < sink.tick() <= 0.2
        ticking(sink, lambda: files(tmp_path) == {f"FlumeData.{NOW + 1}": b"a\n"})
        wait_for(lambda: sink.tick() is None)


def test_the_least_recently_used_file_is_closed(tmp_path):
    with opened(hdfs_sink(tmp_path / "%{h}", max_open_files=2)) as sink:
        for folder in "abac":
            sink.transact(Events([b"x"], {"h": folder}))
        ticking(sink, lambda: f"b/FlumeData.{NOW + 1}" in files(tmp_path))
        assert [name[0] for name in files(tmp_path) if name.endswith(".tmp")] == ["a", "c"]


def test_one_batch_may_reach_more_files_than_can_be_open(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 150, limits[1]))
    try:
        write(hdfs_sink(tmp_path / "%{h}"), Events.of(({"h": str(n)}, b"x") for n in range(400)))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert list(files(tmp_path).values()) == [b"x\n"] * 400


def test_a_taken_name_moves_to_the_next_number(url):
    write(hdfs_sink(url), Events([b"first"]))
    with opened(hdfs_sink(url)) as rival:
        rival.transact(Events([b"second"]))
        write(hdfs_sink(url), Events([b"third"]))
        rival.transact(Events([b"undisturbed"]))

    assert files(url) == {
        f"FlumeData.{NOW + 1}": b"first\n",
        f"FlumeData.{NOW + 2}": b"second\nundisturbed\n",
        f"FlumeData.{NOW + 3}": b"third\n",
    }


@pytest.mark.parametrize(
    ("pattern", "rounding", "zone", "expected"),
    [
        ("%Y-%m-%d/%H%M%S", (1, "second"), "UTC", "2012-06-23/134633"),
        ("%n-%e-%l-%j", (1, "second"), "UTC", "6-23-1-175"),
        ("%{host}/x%{absent}y", (1, "second"), "UTC", "web1/xy"),
        ("%c", (12, "hour"), "UTC", "Sat Jun 23 12:00:00 2012"),
        ("%s", (5, "minute"), "UTC", "1340459100"),
        ("%s", (5, "second"), "UTC", "1340459190"),
        ("%t %k%M %z", (1, "hour"), "Asia/Kolkata", f"{NOW} 1900 +0530"),
        (
            "%y %I%p %a %A %b %B %D %%",
            (1, "second"),
            "GMT-8",
            "12 05AM Sat Saturday Jun June 06/23/12 %",
        ),
    ],
)
def test_escapes(pattern, rounding, zone, expected):
    places = Places(pattern, zone_named(zone), rounding)
    assert list(places.sort(Events([b"x"], STAMPED), now_millis=0)) == [expected]


def test_no_timestamp_means_the_clock_and_a_malformed_one_a_dead_letter(tmp_path):
    stamps = [{}, {"timestamp": "0"}, {"timestamp": "noon"}, {"timestamp": "9" * 15}]
    events = Events([b"none", b"zero", b"word", b"far"], stamps)

    letters = write(hdfs_sink(tmp_path / "a/%Y", time_zone="UTC"), events)
    assert write(hdfs_sink(tmp_path / "b/%Y", use_local_time=True), events) == []

    assert [body for (_, body), reason in letters if "timestamp" in reason] == [b"word", b"far"]
    assert {name[:6]: data for name, data in files(tmp_path).items()} == {
        "a/1970": b"zero\n",
        "a/2012": b"none\n",
        "b/2012": b"none\nzero\nword\nfar\n",
    }


def test_no_header_leads_out_of_the_folder_or_blocks_the_sink(url):
    pairs = [("..", ""), (".", "."), ("/../../x", ""), ("a\0\n", "\udc80"), ("c:d", "#?"), ("", "")]
    pairs += [(".snapshot", ""), ("é" * 200, ""), ("a/" * 200, "")]
    events = Events.of(({"a": a, "b": b}, b"x") for a, b in pairs)
    onto_a_file = Events([b"x", b"x"], [{"a": f"f.{NOW + 1}/deeper"}, {"a": "fine"}])
    pattern = f"{url}/%{{a}}%{{b}}"

    letters = write(hdfs_sink(pattern, file_prefix="f"), events)
    letters += write(hdfs_sink(pattern, file_prefix="f"), onto_a_file)

    colon = "c_d#?" if url.startswith("hdfs:") else "c:d#?"
    folders = ["", "/__", "/__/__/x", "/a___", f"/{colon}", "/_snapshot", "/fine"]
    found = files(url.removesuffix("/out"))
    assert {name.split("/f.")[0] for name in found} == {f"out{each}" for each in folders}
    assert b"".join(found.values()) == b"x\n" * 8
    assert len(letters) == 3


def test_a_bare_path_follows_hadoops_default(tmp_path, monkeypatch):
    (tmp_path / "core-site.xml").write_text(
        "<configuration><property><name>fs.defaultFS</name>"
        "<value>hdfs://127.0.0.1:1/</value></property></configuration>"
    )
    assert HdfsSink("/logs/%Y").root == "/logs"
    monkeypatch.setenv("HADOOP_CONF_DIR", str(tmp_path))
    monkeypatch.setenv("HADOOP_USER_NAME", "ann")
    assert [HdfsSink(path).root for path in ("/a/b%Y", "hdfs:///a", "a", "file:/a")] == [
        "hdfs://127.0.0.1:1/a",
        "hdfs://127.0.0.1:1/a",
        "hdfs://127.0.0.1:1/user/ann/a",
        "/a",
    ]


READER = """
import java.util.*;
import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.fs.Path;
import org.apache.hadoop.io.*;
import org.apache.hadoop.io.compress.*;

public class Read {
    public static void main(String[] paths) throws Exception {
        Configuration conf = new Configuration();
        for (String each : paths) {
            Path path = new Path(each);
            StringBuilder out = new StringBuilder();
            if (each.contains("/text")) {
                var codec = new CompressionCodecFactory(conf).getCodec(path);
                var in = codec.createInputStream(path.getFileSystem(conf).open(path));
                out.append(HexFormat.of().formatHex(in.readAllBytes()));
            } else {
                var reader = new SequenceFile.Reader(conf, SequenceFile.Reader.file(path));
                var key = new LongWritable();
                Class<?> type = reader.getValueClass();
                var value = (BinaryComparable) type.getConstructor().newInstance();
                out.append(type.getSimpleName() + reader.getCompressionType());
                while (reader.next(key, (Writable) value)) {
                    out.append(" " + key + ":");
                    out.append(HexFormat.of().formatHex(value.getBytes(), 0, value.getLength()));
                }
            }
            System.out.println(out);
        }
    }
}
"""


def test_hadoops_own_readers_open_every_kind_of_file(hdfs, tmp_path):
    url = f"{hdfs.url}/kinds"
    batches = [
        Events([b"", b"caf\xe9", b"x" * 127, b"y" * 128, b"z" * 70_000], {"timestamp": "7"}),
        Events([b"%d" % n for n in range(4100)]),
    ]
    events = [event for batch in batches for event in batch]
    records = [f"{headers.get('timestamp', NOW)}:{body.hex()}" for headers, body in events]
    expected = {}
    for codec in [None, *CODECS]:
        for format, value in (("Writable", "BytesWritable"), ("Text", "Text")):
            options = {"file_type": "SequenceFile", "write_format": format, "codec": codec}
            write(hdfs_sink(url, file_prefix=f"{value}-{codec}", **options), *batches)
            expected[f"{value}-{codec}"] = [value + ("BLOCK" if codec else "NONE"), *records]
        if codec:
            options = {"file_type": "CompressedStream", "codec": codec}
            write(hdfs_sink(url, file_prefix=f"text-{codec}", **options), *batches)
            expected[f"text-{codec}"] = [b"".join(body + b"\n" for _, body in events).hex()]
    names = list(files(url))
    (tmp_path / "Read.java").write_text(READER)
    java = [*hdfs.command[: hdfs.command.index("Hdfs.java")], "Read.java"]

    read = subprocess.check_output([*java, *(f"{url}/{n}" for n in names)], cwd=tmp_path, text=True)

    lines = zip(names, read.splitlines(), strict=True)
    assert {name.split(".")[0]: line.split() for name, line in lines} == expected


@pytest.mark.parametrize(
    "layout",
    [
        *(Text(codec=codec) for codec in (None, *CODECS)),
        *(SequenceFile(text, codec) for text in (False, True) for codec in (None, "gzip")),
    ],
)
def test_a_file_cut_anywhere_keeps_exactly_its_whole_records(layout):
    rng = random.Random(1)
    bodies = [rng.randbytes(size).hex().encode() for size in (0, 3, 100, 1)]
    pieces = [layout.encode(Events([body]), NOW) for body in bodies]
    data = layout.header + b"".join(pieces)
    ends = [0, *(len(layout.header) + end for end in itertools.accumulate(map(len, pieces)))]
    for size in range(len(data) + 1):
        step = rng.choice([1, 7, 1000])
        chunks = [data[at : min(at + step, size)] for at in range(0, size, step)]
        assert WHOLE[layout.framing](chunks) == max(end for end in ends if end <= size)
    assert WHOLE[layout.framing]([data, bytes(100)]) == len(data)


CRASH = """
import os, signal, sys
from pystorm.flume.events import Events
from pystorm.flume.sinks.hdfs import HdfsSink

sinks = [HdfsSink(f"{sys.argv[1]}/{n}", **options) for n, options in enumerate(eval(sys.argv[2]))]
for sink in sinks:
    sink.open()
    sink.transact(Events([b"one", b"two"]))
    if "torn" in sink._pattern:
        (bucket,) = sink._buckets.values()
        bucket.file.growing.append(sink.layout.encode(Events([b"three"]), 0)[:-2])
os.kill(os.getpid(), signal.SIGKILL)
"""


def test_the_next_start_publishes_the_whole_records_that_a_kill_left(url, home):
    kinds = [
        {},
        {"file_prefix": "torn"},
        {"file_prefix": "torn", "empty_in_use_suffix": True},
        {"file_prefix": "torn", "file_type": "CompressedStream", "codec": "gzip"},
    ]
    code = [sys.executable, "-c", CRASH, url, repr([PLAIN | kind for kind in kinds])]
    with opened(hdfs_sink(f"{url}/live")) as live:
        live.transact(Events([b"one"]))
        assert subprocess.run(code).returncode == -signal.SIGKILL

        write(hdfs_sink(f"{url}/0"))
        live.transact(Events([b"two"]))

    found = files(url)
    assert all(re.fullmatch(r"\w+/[a-zA-Z]+\.\d{13}(\.gz)?", name) for name in found), found
    texts = [gzip.decompress(data) if ".gz" in name else data for name, data in found.items()]
    assert texts == [b"one\ntwo\n"] * 5
    assert list((home / "flume/.in-use").iterdir()) == []


def test_the_record_of_names_is_read_at_its_version_only(tmp_path, home):
    with opened(hdfs_sink(tmp_path)):
        (own,) = (home / "flume/.in-use").iterdir()
    own.mkdir()
    (tmp_path / "_a.1.tmp").write_bytes(b"whole\nto")
    names = [[str(tmp_path), "_a.1.tmp", "a.", 1, "", "lines"]]

    (own / "names").write_text(json.dumps({"version": 2, "names": names}))
    with pytest.raises(PystormError, match="later pystorm"):
        hdfs_sink(tmp_path).open()
    (own / "names").write_text(json.dumps({"version": 1, "names": names}))
    write(hdfs_sink(tmp_path))

    assert files(tmp_path) == {"a.1": b"whole\n"}


@pytest.mark.parametrize("limit", [10, 3000])
def test_a_full_disk_tears_nothing_and_repeats_nothing(tmp_path, limit):
    """At 10 bytes not even the names can be recorded."""
    batch = Events([b"fits", b"x" * 4000, b"new"], [{"h": "a"}, {"h": "b"}, {"h": "c"}])
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    with opened(hdfs_sink(tmp_path / "%{h}")) as sink:
        sink.transact(Events([b"a", b"b"], [{"h": "a"}, {"h": "b"}]))
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, before[1]))
        try:
            for _ in range(3):
                with pytest.raises(OSError, match="too large"):
                    sink.transact(batch)
                sink.tick()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)
        sink.transact(batch)

    found = files(tmp_path)
    assert list(found.values()) == [b"a\n", b"fits\n", b"b\n", b"x" * 4000 + b"\n", b"new\n"]
    assert not any("_" in name for name in found)


def test_a_call_to_a_frozen_hdfs_ends_at_its_timeout(hdfs):
    url = f"{hdfs.url}/flume-frozen"
    write(hdfs_sink(f"{url}-warm"), Events([b"warm"]))
    with opened(hdfs_sink(url, call_secs=1.5, retry_secs=0.1)) as sink:
        sink.transact(Events([b"one"]))
        hdfs.send(signal.SIGSTOP)
        try:
            with pytest.raises(TimeoutError, match="did not answer within 2 s"):
                sink.transact(Events([b"two"]))
        finally:
            hdfs.send(signal.SIGCONT)
        sink.transact(Events([b"two"]))
        ticking(sink, lambda: files(url).get(f"FlumeData.{NOW + 1}"))

    assert list(files(url).values()) == [b"one\n", b"two\n"]


def test_hdfs_goes_away_and_comes_back(hdfs, tmp_path):
    url, port = f"{hdfs.url}/flume-outage", free_port()
    text = f"""
        sources = r
        channels = memory
        sinks = k
        sources.r.type = http
        sources.r.port = {port}
        sinks.k.type = hdfs
        sinks.k.path = {url}
        sinks.k.rollInterval = 600
        sinks.k.retryInterval = 1
    """

    def post(*bodies):
        data = json.dumps([{"body": body} for body in bodies]).encode()
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        assert direct.open(f"http://127.0.0.1:{port}", data).status == 200

    def sizes():
        try:
            return sorted(each.length for each in Client(hdfs.url).list_status("/flume-outage"))
        except FileNotFoundError:
            return []

    with AgentProcess(tmp_path, "a", text) as agent:
        post("e1", "e2")
        wait_for(lambda: sizes() == [6], pause=0.1)
        hdfs.stop()
        try:
            post("e3")
            wait_for(lambda: "is not closed yet" in agent.output(), 60)
        finally:
            hdfs.start()
        wait_for(lambda: sizes() == [3, 6], 60, pause=0.1)
        agent.finish()

    found = files(url)
    assert list(found.values()) == [b"e1\ne2\n", b"e3\n"]
    assert all(re.fullmatch(r"FlumeData\.\d{13}", name) for name in found)


def test_file_roll_numbers_its_files_and_makes_no_empty_one(tmp_path):
    sink = FileRollSink(str(tmp_path), roll_secs=0.01, prefix="100%-", extension="log")
    with opened(sink):
        for body in (b"caf\xe9\r", b""):
            sink.transact(Events([body]))
            wait_for(lambda: sink.tick() is None)

    assert files(tmp_path) == {f"100%-{NOW}-1.log": b"caf\xe9\r\n", f"100%-{NOW}-2.log": b"\n"}


@pytest.mark.parametrize(("format", "body"), [("json", "é\udcff"), ("avrojson", "Ã©ÿ")])
def test_the_collector_sink_wraps_lines_when_asked(tmp_path, format, body):
    sink = CollectorSink(f"{tmp_path}/%{{host}}", "log", format=format)
    write(sink, Events([b"hi", b"\xc3\xa9\xff"], STAMPED))

    ((name, data),) = files(tmp_path).items()
    assert re.fullmatch(r"web1/log2012062\d-\d{4}33234[+-]\d{4}\.\d+\.\d+", name)
    first, second = data.decode().splitlines()
    rest = f'"timestamp":{NOW},"pri":"INFO","nanos":0,"host":"web1","fields":{{}}}}'
    assert first == '{"body":"hi",' + rest and json.loads(second)["body"] == body


def test_a_dataflow_copies_a_log(tmp_path):
    (tmp_path / "app.log").write_bytes(lines := b'{"a":1}\ncaf\xe9\n')
    (tmp_path / "flow").write_text(
        'web1 : tail("app.log") | collectorSink("out", "log", 300, "raw");'
    )
    agent = AgentProcess(tmp_path, "web1")
    agent.command = [*PYSTORM, "flume", "-n", "web1", "--spec", "flow"]
    with agent:
        wait_for(lambda: list(tmp_path.glob("out/log*")))
        agent.finish()
    assert list(files(tmp_path / "out").values()) == [lines]


def test_the_manuals_examples_run(tmp_path):
    page = (ROOT / "docs/flume.md").read_text()
    # The first block of each language.
    blocks = dict(reversed(re.findall(r"```(\w+)\n(.*?)```", page, re.DOTALL)))
    scrub = "web.sources.log.interceptors"
    more = f"{scrub} = i\n{scrub}.i.type = python\n{scrub}.i.function = mine.py:scrub\n"
    (tmp_path / "flume.conf").write_text(blocks["properties"] + more)
    (tmp_path / "mine.py").write_text(blocks["python"])
    (tmp_path / "flow").write_text(blocks["text"])
    (tmp_path / "logs").mkdir()
    (tmp_path / "logs/app.log").write_text("GET /health\nGET /\n")

    with AgentProcess(tmp_path, "web", None, "--strict") as agent:
        wait_for(lambda: list(tmp_path.glob("collected/day=*/_*")))
        agent.finish()

    assert list(files(tmp_path / "collected").values()) == [b"GET /\n"]
    assert all(read_spec(tmp_path / "flow", node, strict=True).sinks for node in ("web1", "store"))


def test_a_sink_is_an_ordinary_bolt(tmp_path):
    rows = Rows([[{"h": "a"}, b"one"], [{"h": "b"}, "twö"]], ["headers", "body"])
    run(chain(rows, hdfs_sink(tmp_path / "%{h}", append_newline=False)))
    assert list(files(tmp_path).values()) == [b"one", "twö".encode()]


def test_the_logger_shows_the_start_of_each_body(caplog):
    sink = LoggerSink(max_bytes=4)
    sink.logger = logging.getLogger("events")
    with caplog.at_level(logging.INFO):
        sink.transact(Events([b"hi\xff\nmore"], {"k": "v\n"}))
    assert (
        " ".join(caplog.messages[0].split()) == "Event: { headers:{k=v.} body: 68 69 FF 0A hi.. }"
    )
