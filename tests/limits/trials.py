"""A job for each limit, at any size. It checks its result, or else raises the refusal.

`python -m limits.trials NAME SIZE` runs one under its caps, in the current folder.
"""

import json
import os
import resource
import sys
import time
from collections.abc import Callable
from functools import reduce
from pathlib import Path
from typing import NamedTuple

from pystorm import Bolt, LocalCluster, PystormError, Retry, Spout, TopologyBuilder
from pystorm.connectors.files import FileSink, FileSpout
from pystorm.testing import run
from support import Collect, Feeder, Pass, Rows, Shared, chain, finish, wait_for

MIB = 1 << 20
REFUSED = 3


class Trial(NamedTuple):
    job: Callable[[int], None]
    below: int
    above: int
    refusal: str
    secs: int
    """Of the processor, so that a busy machine fails nothing."""
    mib: int
    slow: bool


TRIALS = {}


def trial(below, refusal, above=None, secs=10, mib=300, slow=False):
    def register(job):
        TRIALS[job.__name__] = Trial(job, below, above or below + 1, refusal, secs, mib, slow)
        return job

    return register


def nested(depth, wrap):
    return reduce(lambda inner, _: wrap(inner), range(depth), 0)


class Made(Spout):
    outputs = ["value"]

    def __init__(self, make):
        self.make = make

    def next_tuple(self):
        self.emit([self.make()], tup_id=0)
        self.finish()


def arrival(make):
    """What a bolt in another worker gets of the value."""
    with LocalCluster() as cluster:
        finish(cluster, chain(Made(make), Pass(), sink := Collect()), workers=2)
    [value] = sink.values
    return value


def depth_of(value):
    depth = 0
    while value:
        value, depth = value[0], depth + 1
    return depth


def completed(topology):
    """A dead letter counts as a refusal."""
    result = run(topology, raise_errors=False)
    for error in [*result.errors, *(letter.error for letter in result.dead_letters)]:
        raise PystormError(str(error))
    return result


def output(spout, *bolts):
    """The spout's rows."""
    return completed(chain(spout, *bolts))["source"]


@trial(16 * MIB, "the limit is 16 MiB", mib=400)
def tuple_bytes(size):
    assert len(arrival(lambda: b"x" * size)) == size


@trial(16 * MIB - 8, "the limit is 16,777,216", above=16 * MIB + 1, mib=400)
def arrow_row_bytes(size):
    class Wide(Spout):
        outputs = ["value"]

        def next_tuple(self):
            self.emit_arrow({"value": [b"x" * size]})
            self.finish()

    assert len(output(Wide(), Pass())[0].value) == size


@trial(50_000, "the limit is 50,000")
def fields(count):
    spout = Rows([list(range(count))], [f"field{n}" for n in range(count)])
    with LocalCluster() as cluster:
        finish(cluster, chain(spout, sink := Collect()), workers=2)
    assert sink.values == [0]


@trial(1000, "nested too deeply", above=1025)
def nested_lists(depth):
    assert depth_of(arrival(lambda: nested(depth, lambda inner: [inner]))) == depth


@trial(64, "nested too deeply")
def nested_tuples(depth):
    assert depth_of(arrival(lambda: nested(depth, lambda inner: (inner,)))) == depth


@trial(1_000_000, "left 1,000,000 tuples unacked", secs=60, mib=1000, slow=True)
def held_tuples(count):
    class Many(Spout):
        outputs = ["value"]

        def next_tuple(self):
            self.emit_columns([range(count)])
            self.finish()

    class Hold(Bolt):
        auto_ack = False

        def initialize(self, conf, context):
            self.held = []

        def process(self, tup):
            self.held.append(tup)

        def end_of_input(self):
            for tup in self.held:
                self.ack(tup)

    with LocalCluster() as cluster:
        topology = chain(Many(), Hold(), config={"topology.guarantee": "exactly-once"})
        assert finish(cluster, topology)["components"]["bolt1"]["acked"] == count


@trial(32 * MIB - 2048, "over 32 MiB", above=32 * MIB)
def back_edge_bytes(size):
    """So much is waiting, with a few hundred bytes for each frame, when one more tuple is sent."""

    class Flood(Bolt):
        outputs = ["value"]
        retry = Retry(1)
        seen = Shared()

        def process(self, tup):
            if tup.component != "source":
                self.seen.append(len(tup.values.value))
                return
            for length in lengths:
                self.emit([bytes(length)])
                self.keep_alive()  # It sends what has been emitted.

    lengths, builder = [size // 4] * 4 + [1], TopologyBuilder()
    builder.set_spout("source", Rows([[0]]))
    builder.set_bolt("flood", Flood()).shuffle_grouping("source").shuffle_grouping("flood")
    completed(builder.create_topology())
    assert Flood.seen == lengths


@trial(64 * MIB, "over 64 MiB", above=65 * MIB, mib=450)
def multilang_message_bytes(size):
    from pystorm.multilang import wire

    reader, messages = wire.Reader(wire.Message), []
    data = b'{"command": "log", "msg": "%b"}' % (b"x" * (size - 29)) + wire.END
    for at in range(0, len(data), 65_536):
        messages += reader.feed(data[at : at + 65_536])
        if reader.garbage:
            raise PystormError(str(reader.garbage))
    assert len(messages[0].msg) == size - 29


@trial(65_535, "the limit is 65,535")
def declared_tasks(count):
    assert len(chain(Rows(), Pass(), parallelism=count - 1).plan().owners) == count


@trial(5000, "at most 5,000", secs=60, slow=True)
def tasks_in_a_worker(count):
    builder = TopologyBuilder()
    builder.set_spout("source", Rows([[n] for n in range(1000)]))
    builder.set_bolt("sink", sink := Collect(), tasks=count - 1).fields_grouping("source", "value")
    with LocalCluster() as cluster:
        cluster.submit("test", builder.create_topology())
        cluster.wait("test")
    assert len(sink.seen) == 1000


@trial(256, "limited to 256")
def local_workers(count):
    """Only two start, as there are two executors."""
    with LocalCluster() as cluster:
        finish(cluster, chain(Rows([[1]]), sink := Collect()), workers=count)
    assert sink.values == [1]


@trial(100, "1 to 100 characters")
def topology_name(length):
    with LocalCluster() as cluster:
        topology = chain(Rows([[1]]), Pass(), config={"topology.guarantee": "exactly-once"})
        assert finish(cluster, topology, name="n" * length)["components"]["bolt1"]["acked"] == 1


@trial(100, "1 to 100 characters")
def component_name(length):
    """Its dead letters and its state are in files, whose names have a limit of their own."""
    from pystorm import Reject, StatefulBolt

    class Picky(StatefulBolt):
        def process(self, tup):
            if tup.values.value:
                raise Reject("no")
            self.state["seen"] = True

    builder = TopologyBuilder()
    builder.set_spout("source", Rows([[0], [1]]))
    builder.set_bolt("語" * length, Picky()).shuffle_grouping("source")
    with LocalCluster() as cluster:
        assert finish(cluster, builder.create_topology())["dead_letters"]["count"] == 1


@trial(100_000, "100,000 windows", secs=30)
def windows_of_a_tuple(count):
    from pystorm import EventTime
    from pystorm.streams import StreamBuilder
    from pystorm.windows import Sliding

    streams = StreamBuilder(parallelism=1)
    times = streams.new_stream(Rows([[1e6]]), EventTime("value"))
    times.window(Sliding(count, 1)).count().name("counts")
    assert len(run(streams.build())["counts"]) == count


@trial(199 * MIB, "limit is 200 MiB", above=200 * MIB + 1, secs=30, mib=800, slow=True)
def bundle_bytes(size):
    Path("data").write_bytes(os.urandom(size))
    assert (shipped() / "data").stat().st_size == size


@trial(50_000, "50,000 files", secs=60, slow=True)
def bundle_files(count):
    for number in range(count):
        Path(f"{number}.txt").touch()
    assert len(list(shipped().glob("*.txt"))) == count


def shipped():
    from pystorm.cluster import bundle

    bundle.unpack(bundle.pack(chain(Rows()), Path.cwd(), None), Path("unpacked"))
    return Path("unpacked/project")


@trial(16 * MIB - 1, "limit of 16 MiB", above=16 * MIB + 1, mib=400)
def line_bytes(size):
    Path("in").write_bytes(b"first\n" + b"x" * size + b"\nlast\n")
    assert [len(row.line) for row in output(FileSpout("in"), Pass())] == [5, size, 4]


@trial(15 * MIB, "limit of 16 MiB|quote", above=17 * MIB, secs=30, mib=600, slow=True)
def csv_cell_bytes(size):
    Path("in").write_bytes(b'a\nfirst\n"' + b"seven..\n" * (size // 8) + b'"\n')
    assert [len(row.a) for row in output(FileSpout("in", format="csv"))] == [5, size]


@trial(10, "header=")
def csv_title_lines(count):
    Path("in").write_text("Report\n" * count + "a,b\n1,2\n3,4\n")
    assert output(FileSpout("in", format="csv")) == [("1", "2"), ("3", "4")]


@trial(999, "line 2, is nested more than 1,000 deep")
def json_nesting(depth):
    Path("in").write_text('{"a": 0}\n{"a": %s}\n' % ("[" * depth + "0" + "]" * depth))
    assert depth_of(output(FileSpout("in", format="jsonl"))[1].a) == depth


@trial(20, "more than 20 deep")
def parquet_nesting(depth):
    import pyarrow.parquet

    output(Rows([[nested(depth, lambda inner: [inner])]]), FileSink("out", format="parquet"))
    assert depth_of(pyarrow.parquet.read_table("out")["value"][0].as_py()) == depth


def answer(argument, times=1, **config):
    from pystorm import DRPCSpout, ReturnResults

    class Repeat(Bolt):
        outputs = ["result", "return-info"]

        def process(self, tup):
            self.emit([tup.values[0] * times, tup.values[1]])

    with LocalCluster(config=config) as cluster:
        cluster.submit("test", chain(DRPCSpout("repeat"), Repeat(), ReturnResults()))
        return cluster.drpc("repeat", argument)


@trial(8 * MIB, "over 8,388,608 bytes")
def drpc_argument_bytes(size):
    assert len(answer("x" * size, **{"drpc.max_buffer_size": 8 * MIB})) == size


@trial(16 * MIB - 1024, "the limit is 16 MiB", above=16 * MIB + 1, mib=400)
def drpc_result_bytes(size):
    assert len(answer("x", size)) == size


@trial(65_536, "limited to 65,536 bytes")
def signal_bytes(size):
    class Listener(Collect):
        def on_signal(self, payload):
            self.seen.append((0, payload))

    with LocalCluster() as cluster:
        cluster.submit("test", chain(Feeder(), bolt := Listener()))
        cluster.signal("test", "bolt1", b"x" * size)
        assert len(wait_for(lambda: bolt.values)[0]) == size


def large_log():
    from pystorm.cluster.log_folder import LogFolder

    Path("nimbus.log").write_bytes(b"a line\n" * (4 * MIB))
    return LogFolder(Path.cwd())


@trial(4 * MIB, "1 to 4194304 bytes")
def log_page_bytes(size):
    assert len(large_log().log_page("nimbus.log", 0, size).text) == size


@trial(1000, "1 to 1000 matches")
def log_matches(count):
    assert len(large_log().search_log("nimbus.log", "line", 0, count).matches) == count


def selected(query):
    import pyarrow

    from planning import rows
    from pystorm.sql.dialects import STORM

    return rows(STORM, query, t=pyarrow.table({"k": [1]}))


@trial(1_000_000, "the limit is 1,000,000", secs=120, mib=1600, slow=True)
def sql_characters(length):
    start = "SELECT k FROM t WHERE k IN (1"
    values = "".join(f",{n}" for n in range(100_000, 100_000 + (length - len(start) - 1) // 7))
    assert selected((start + values).ljust(length - 1) + ")") == [(1,)]


@trial(400, "400 SELECTs and tables", secs=30, slow=True)
def sql_selects(count):
    assert len(selected(" UNION ALL ".join(["SELECT 1"] * count))) == count


@trial(1000, "over 1,000 queries")
def sql_queries_written_out(count):
    """A view of 99 queries is used nine times. Each SELECT, UNION and WITH is a query."""
    view = " UNION ALL ".join(["SELECT 1 AS k"] * 50)
    singles, odd = divmod(count - 9 * 101, 2)
    parts = ["SELECT k FROM v"] * 9 + ["SELECT 1"] * (singles - 1)
    parts.append("SELECT k FROM (SELECT 1 AS k) AS one" if odd else "SELECT 1")
    assert selected(f"WITH v AS ({view}) {' UNION ALL '.join(parts)}") == [(1,)] * (450 + singles)


@trial(300_000, "over 300,000 columns and terms", secs=120, mib=2700, slow=True)
def sql_terms_written_out(count):
    """A view is used ten times. Beside the lists' values, there are 105 columns and terms."""

    def listing(values):
        return f"SELECT k FROM t WHERE k IN ({','.join(map(str, range(values)))})"

    uses = " UNION ALL ".join(["SELECT k FROM v"] * 10)
    query = f"WITH v AS ({listing(29_000)}) {uses} UNION ALL {listing(count - 290_105)}"
    assert selected(query) == [(1,)] * 11


@trial(240, "250 steps deep|nested too deeply", above=251)
def sql_expression_depth(depth):
    assert selected(f"SELECT {' + '.join('k' * depth)} FROM t") == [(depth,)]


@trial(10_000_000, "limit of 10,000,000")
def sql_built_characters(length):
    assert selected(f"SELECT CHAR_LENGTH(REPEAT('x', k * {length})) FROM t") == [(length,)]


@trial(10_000, "at most 10,000 windows")
def sql_hop_windows(count):
    moment = "WITH m AS (SELECT TIMESTAMP '2024-01-01 00:00:00' AS ts FROM t)"
    hop = f"HOP(TABLE m, DESCRIPTOR(ts), INTERVAL '1' SECOND, INTERVAL '{count}' SECOND)"
    assert selected(f"{moment} SELECT COUNT(*) FROM TABLE({hop})") == [(count,)]


def declared(columns, tasks):
    from pystorm.sql.storm import compile_script

    names = ", ".join(f"C{n} INT" for n in range(columns))
    return compile_script(f"""
        CREATE EXTERNAL TABLE A ({names}) LOCATION 'file://{Path.cwd()}/a' PARALLELISM {tasks}
        CREATE EXTERNAL TABLE B ({names}) LOCATION 'file://{Path.cwd()}/b'
        INSERT INTO B SELECT * FROM A""")


@trial(1000, "up to 1000 columns", secs=30)
def sql_table_columns(count):
    Path("a").write_text('{"C0": 7}\n')
    run(declared(count, 1))
    [row] = (json.loads(path.read_text()) for path in Path("b").glob("[!._]*"))
    assert (len(row), row["C0"]) == (count, 7)


@trial(1000, "from 1 to 1000")
def sql_parallelism(count):
    assert declared(1, count).plan().components["A"].task_count == count


@trial(38, "precision is 1 to 38")
def sql_decimal_digits(count):
    nines = "9" * count
    assert selected(f"SELECT CAST('{nines}' AS DECIMAL({count}, 0)) FROM t") == [(int(nines),)]


def matches(pattern, text):
    from pystorm.formats.java_regex import JavaRegex

    return JavaRegex(pattern).search(text)


@trial(50_000, "longer than 50,000 characters")
def regex_characters(length):
    assert matches("|".join(f"w{n}x" for n in range(10_000))[:length], "w5000x")


@trial(50, "more than 50 deep")
def regex_nesting(depth):
    assert matches("(" * depth + "a" + ")" * depth, "a")


@trial(100_000, "100,000")
def regex_repeats(count):
    assert matches(f"^a{{{count}}}$", "a" * count)


@trial(4 * MIB, "over 4 MB")
def flume_configuration_bytes(size):
    from pystorm.flume.config import read_config

    keys = "channels=c sinks=k channels.c.type=memory sinks.k.type=null sinks.k.channel=c"
    text = "".join(f"a.{line}\n" for line in keys.split())
    others = "".join(f"other{n}.sources = {'r' * 70}\n" for n in range(size // 100))
    Path("flume.conf").write_text((text + others).ljust(size, "#"))
    assert read_config("flume.conf", "a")


@trial(64 * MIB, "64 MiB|67,108,864", above=1024 * MIB, mib=400)
def inflated_avro_frame_bytes(size):
    import struct
    import zlib

    from pystorm.flume.avro.frames import Framer

    framer, deflater, count = Framer(1), zlib.compressobj(1), size // MIB
    pieces = [struct.pack(">ii", 1, count), *[struct.pack(">i", MIB) + bytes(MIB)] * count]
    for piece in pieces:
        framer.feed(deflater.compress(piece) + deflater.flush(zlib.Z_SYNC_FLUSH))
        frame = framer.take(id)
    assert len(frame[1]) == size


@trial(131_072, "131,073 buffers")
def avro_frame_buffers(count):
    import struct

    from pystorm.flume.avro.frames import Framer

    (framer := Framer(None)).feed(struct.pack(">ii", 1, count) + b"\0\0\0\1x" * count)
    assert framer.take(id) == (1, b"x" * count)


def main(name, size):
    chosen = TRIALS[name]
    resource.setrlimit(resource.RLIMIT_CPU, (chosen.secs, chosen.secs))
    # Threads' stacks and allocators' reserves count here, so this only stops a runaway.
    resource.setrlimit(resource.RLIMIT_DATA, (chosen.mib * MIB + (2 << 30),) * 2)
    try:
        chosen.job(int(size))
    except (PystormError, ConnectionError) as refusal:
        print(refusal)
        sys.exit(REFUSED)
    finally:
        # `ru_maxrss` would have the peak of the process that started this one.
        status = Path("/proc/self/status").read_text()
        mib = int(status.split("VmHWM:")[1].split()[0]) >> 10
        print(f"{name} {size}: {time.process_time():.1f} s, {mib} MiB", file=sys.stderr)
        assert mib <= chosen.mib


if __name__ == "__main__":
    main(*sys.argv[1:])
