"""The Avro source and sink, over sockets: against fixed bytes, each other and real Flume."""

import re
import select
import signal
import socket
import struct
import zlib
from contextlib import closing, suppress
from hashlib import md5

import psutil
import pytest

from daemons import free_port
from flume_agents import AgentProcess, Script, agent_text, numbered, running
from flume_ends import agent_keys, collecting, connect, rest_of
from flume_peer import Flume
from pystorm.flume.avro.binary import Reader, long, sized
from pystorm.flume.avro.calls import HASH, PROTOCOL, Responder
from pystorm.flume.avro.frames import Framer
from pystorm.flume.events import Events
from pystorm.flume.sinks import avro as sink_module
from pystorm.flume.sinks.avro import AvroSink
from pystorm.flume.sources import server
from support import wait_for

BATCH = bytes.fromhex("00 16 617070656e644261746368 02 02 026b 0276 00 04 6869 00")
GREETING = HASH + b"\0" + HASH + b"\0"
LOG = (
    b'{"fieldA":"string data","fieldB":400,"fieldC":0.99}\n'
    b'{"fieldA":"more data","fieldB":100}\n'
    b'{"fieldA":"last","fieldB":7,"fieldC":0.5,"fieldD":true}\n'
)


def frame(payload, serial=1):
    return struct.pack(">iii", serial, 1, len(payload)) + payload


def read_frame(file):
    serial, count = struct.unpack(">ii", file.read(8))
    return serial, b"".join(file.read(int.from_bytes(file.read(4))) for _ in range(count))


def sending(port, *bodies, **options):
    with closing(AvroSink("127.0.0.1", port, **options)) as sink:
        return sink.transact(Events(list(bodies)))


def test_the_source_answers_as_flume_does(tmp_path):
    port, unknown = free_port(), b"H" * 16
    ours = b"\2" + sized(PROTOCOL) + b"\2" + md5(PROTOCOL).digest() + b"\0"
    with collecting(tmp_path, {"type": "avro", "port": port}) as kept, connect(port) as client:
        replies = client.makefile("rb")
        client.sendall(frame(unknown + b"\0" + unknown + b"\2\0" + BATCH, 1))
        assert read_frame(replies) == (1, b"\4" + ours)
        client.sendall(frame(unknown + b"\2" + sized(PROTOCOL) + unknown + b"\2\0" + BATCH, 2))
        assert read_frame(replies) == (2, b"\2" + ours + b"\0\0\0")
        javas = "00000003 00000002 00000008 000c617070656e64 00000009 02026b027600046869"
        client.sendall(bytes.fromhex(javas))
        assert read_frame(replies) == (3, b"\0\0\0")

    assert kept.events == [({"k": "v"}, b"hi")] * 2


def test_the_sink_outlasts_its_collector(tmp_path, caplog):
    port, batches = free_port(), []
    (tmp_path / "in").write_text("".join(f"e{n}\n" for n in range(10)))
    source = {"type": "TAILDIR", "filegroups": "g", "filegroups.g": tmp_path / "in"}
    sink = {"type": "avro", "hostname": "127.0.0.1", "port": port, "batch-size": 2}

    def answer(connection, status, count):
        requests = connection.makefile("rb")
        for number in range(count):
            serial, payload = read_frame(requests)
            array = payload.rpartition(b"\x16appendBatch")[2]
            batches.append(Reader(array, lambda size: None).event_array().bodies)
            head = b"\0" if number else b"\0\0\0\0\0"
            # As Java does it, with an empty buffer first.
            buffers = struct.pack(">iiii", serial, 3, 0, len(head)) + head
            connection.sendall(buffers + b"\0\0\0\2\0" + status)

    with running(tmp_path / "flume.conf", agent_keys(source, sink=sink)) as runner:
        wait_for(lambda: "Connection refused" in caplog.text)
        with socket.create_server(("127.0.0.1", port)) as listener:
            for status, count in (b"\2", 1), (b"\0", 5):
                with listener.accept()[0] as connection:
                    answer(connection, status, count)
        wait_for(lambda: runner.agent.channels["c"].size == 0)

    assert batches == [[b"e%d" % n, b"e%d" % (n + 1)] for n in (0, 0, 2, 4, 6, 8)]


@pytest.mark.parametrize("kind", ["memory", "file"])
@pytest.mark.parametrize("compression", ["none", "deflate"])
def test_a_batch_that_is_encoded_ahead_overtakes_no_refused_one(tmp_path, kind, compression):
    port, batches = free_port(), []
    sink = {"type": "avro", "hostname": "127.0.0.1", "port": port, "batch-size": 2}
    sink["compression-type"] = compression
    keys = agent_keys({"type": "avro", "port": 1}, {"type": kind}, sink)

    def serve(connection, *answers):
        framer, answers = Framer(1 if compression == "deflate" else None), list(answers)

        def commit(events):
            batches.append(events.bodies)
            if not answers[0]:
                wait_for(lambda: runner.agent._inlets["k"]._ahead)
            return answers.pop(0)

        responder = Responder(set(), commit, lambda size: None)
        while answers and (data := connection.recv(1 << 16)):
            framer.feed(data)
            if request := framer.take(lambda size: None):
                connection.sendall(framer.pack(request[0], responder.answer(request[1])))
        assert framer.held == 0

    with running(tmp_path / "flume.conf", keys, r=Script(numbered(12))) as runner:
        wait_for(lambda: runner.agent.channels["c"].size == 12)
        with socket.create_server(("127.0.0.1", port)) as listener:
            with listener.accept()[0] as connection:
                serve(connection, True, True, False)
                assert rest_of(connection) == b""
            with listener.accept()[0] as connection:
                serve(connection, *[True] * 4)
        wait_for(lambda: runner.agent.channels["c"].size == 0)

    assert batches == [numbered(n, n + 2) for n in (0, 2, 4, 4, 6, 8, 10)]


def test_ok_means_committed_and_a_refused_put_is_failed(tmp_path):
    port = free_port()
    channel = {"capacity": 3, "transactionCapacity": 2, "keep-alive": 0}
    with collecting(tmp_path, {"type": "avro", "port": port}, channel, stalled=True) as kept:
        sending(port, b"a", b"b")
        for bodies in [b"c", b"d"], [b"c", b"d", b"e"]:
            with pytest.raises(ConnectionError, match="answered FAILED"):
                sending(port, *bodies)
        assert kept.runner.agent.channels["c"].size == 2


def test_the_sink_gives_up_on_a_silent_server():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        with pytest.raises(ConnectionError, match=f"127.0.0.1:{port} failed: timed out"):
            sending(port, b"a", request_timeout=0.05)


def test_a_batch_too_large_for_a_frame_is_split(tmp_path, monkeypatch):
    monkeypatch.setattr(sink_module, "MAX_FRAME_BYTES", 2000)
    port, bodies = free_port(), [b"a" * 900, b"b" * 900, b"c" * 3000, b"d" * 900]
    with collecting(tmp_path, {"type": "avro", "port": port}) as kept:
        [(letter, reason)] = sending(port, *bodies)

    assert kept.bodies == [*bodies[:2], bodies[3]]
    assert letter == [{}, bodies[2]] and "frame" in reason


@pytest.mark.parametrize("ends", [("none", "deflate"), ("deflate", "none")])
def test_ends_that_differ_in_compression_both_say_so(tmp_path, caplog, ends):
    port = free_port()
    with collecting(tmp_path, {"type": "avro", "port": port, "compression-type": ends[0]}):
        with pytest.raises(ConnectionError, match="compression-type"):
            sending(port, b"a", compression_type=ends[1])
        wait_for(lambda: "same compression-type" in caplog.text)


def test_malformed_requests_close_only_their_own_connections(tmp_path):
    port, call = free_port(), GREETING + b"\0\x16appendBatch"
    requests = [
        b"GET / HTTP/1.1\r\n\r\n",
        struct.pack(">iii", 1, 1, 65 << 20),
        frame(b""),
        frame(call + long(1 << 60)),
        frame(call + b"\2\0" + long(1 << 40)),
        frame(call + b"\2" + long(1 << 40)),
        frame(call + b"\xff" * 20),
        frame(call + long(8 << 20) + bytes(16 << 20) + b"\0"),
        frame(GREETING + BATCH + b"more"),
    ]
    with (
        collecting(tmp_path, {"type": "avro", "port": port}) as kept,
        closing(AvroSink("127.0.0.1", port)) as good,
    ):
        for request in requests:
            with connect(port) as client:
                client.sendall(request)
                assert rest_of(client) == b""
            good.transact(Events([b"good"]))

    assert kept.bodies == [b"good"] * len(requests)


def test_deflate_bombs_share_one_budget_and_a_good_client_goes_on(tmp_path):
    port, deflater = free_port(), zlib.compressobj(1)
    bomb = deflater.compress(struct.pack(">iii", 1, 1, 64 << 20) + bytes(60 << 20))
    bomb += deflater.flush(zlib.Z_SYNC_FLUSH)
    keys = agent_keys({"type": "avro", "port": port, "compression-type": "deflate"})
    with AgentProcess(tmp_path, "a", keys) as agent:
        clients, process, sizes = [connect(port) for _ in range(30)], agent.process.pid, []
        for client in clients:
            with suppress(ConnectionError):
                client.sendall(bomb)

        def still_open():
            sending(port, b"good", compression_type="deflate")
            sizes.append(psutil.Process(process).memory_info().rss)
            return len(clients) - len(select.select(clients, [], [], 0.01)[0])

        wait_for(lambda: still_open() <= 4)
        for client in clients:
            client.close()

    assert max(sizes) < 2 * server.MAX_HELD_BYTES


@pytest.mark.parametrize("ours", ["app", "store"])
def test_real_flume_is_the_other_end_plain_and_deflated(tmp_path, ours):
    """Both agents have several flows, to start Java only once."""
    (tmp_path / "json.log").write_bytes(LOG)
    (tmp_path / "big.log").write_bytes(big := b"".join(b"%0200d\n" % n for n in range(3000)))
    flows = {
        "none": (free_port(), "json.log", LOG),
        "deflate": (free_port(), "json.log", LOG),
        "big": (free_port(), "big.log", big),
    }
    texts = {"app": [], "store": []}
    for name, (port, log, _) in flows.items():
        hop = {"type": "avro", "port": port}
        hop["compression-type"] = "none" if name == "none" else "deflate"
        tail = {"type": "exec", "command": f"tail -n +1 -F {tmp_path / log}"}
        tail |= {"batchTimeout": 50, "interceptors": "i", "interceptors.i.type": "static"}
        tail |= {"interceptors.i.key": "flow", "interceptors.i.value": name}
        files = {"type": "hdfs", "hdfs.path": f"file://{tmp_path}/out/%{{flow}}"}
        files |= {"hdfs.fileType": "DataStream", "hdfs.inUsePrefix": "_", "hdfs.rollInterval": 1}
        files |= {"hdfs.rollSize": 0, "hdfs.rollCount": 0}
        bind = {} if ours == "store" else {"bind": "127.0.0.1"}
        ends = {"app": (tail, hop | {"hostname": "127.0.0.1"}), "store": (hop | bind, files)}
        for agent, (source, sink) in ends.items():
            lines = agent_keys(source, {"capacity": 10_000}, sink).splitlines()[3:]
            own = (re.sub(r"^(\w+)\.\w\.", rf"\1.{name}.", line) for line in lines)
            texts[agent] += [re.sub(r"= c$", f"= {name}", line) for line in own]
    lists = [f"{kind} = {' '.join(flows)}" for kind in ("sources", "channels", "sinks")]
    app, store = (
        AgentProcess(tmp_path / name, name, "\n".join(lists + lines))
        if name == ours
        else Flume(tmp_path / name, name, agent_text(name, "\n".join(lists + lines)))
        for name, lines in texts.items()
    )

    def stored(name):
        return b"".join(p.read_bytes() for p in sorted(tmp_path.glob(f"out/{name}/FlumeData*")))

    with store, app:
        try:
            wait_for(lambda: all(stored(name) == flows[name][2] for name in flows))
        finally:
            app.stop(signal.SIGTERM)
        if ours == "store":
            sockets = psutil.Process(store.process.pid).net_connections()
            assert {each.laddr.ip for each in sockets if each.status == "LISTEN"} == {"127.0.0.1"}
            assert f"127.0.0.1:{flows['none'][0]} only" in store.output()
