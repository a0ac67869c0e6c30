"""Each source and sink as an ordinary spout or bolt."""

import socket
from urllib.request import urlopen

import pytest

from daemons import free_port
from flume_ends import Kept, collecting, connect
from pystorm import InvalidTopology, TopologyBuilder
from pystorm.flume.sinks.avro import AvroSink
from pystorm.flume.sources.avro import AvroSource
from pystorm.flume.sources.exec import ExecSource
from pystorm.flume.sources.http import HttpSource
from pystorm.flume.sources.netcat import NetcatSource
from pystorm.flume.sources.spooldir import SpoolDirSource
from pystorm.flume.sources.syslog import SyslogTcpSource, SyslogUdpSource
from pystorm.flume.sources.taildir import TaildirSource
from support import ROOT, Keep, chain, wait_for


def test_every_source_feeds_an_avro_hop(tmp_path, cluster):
    ports = {name: free_port() for name in ("netcat", "http", "tcp", "udp", "avro")}
    (tmp_path / "spool").mkdir()
    (tmp_path / "spool/a").write_text("spooldir\n")
    (tmp_path / "app.log").write_text("taildir\n")
    sources = {
        "exec": ExecSource(["echo", "exec"]),
        "taildir": TaildirSource(["g"], {"g": f"{tmp_path}/app.log"}),
        "spooldir": SpoolDirSource(str(tmp_path / "spool")),
        "netcat": NetcatSource(ports["netcat"]),
        "http": HttpSource(ports["http"]),
        "tcp": SyslogTcpSource(ports["tcp"]),
        "udp": SyslogUdpSource(ports["udp"]),
    }
    builder, kept = TopologyBuilder(), Kept()
    inputs = builder.set_bolt("forward", AvroSink("127.0.0.1", ports["avro"]))
    for name, source in sources.items():
        builder.set_spout(name, source)
        inputs.shuffle_grouping(name)
    cluster.submit("store", chain(AvroSource(ports["avro"]), kept), {"topology.workers": 1})
    cluster.submit("app", builder.create_topology(), {"topology.workers": 1})
    kept.awaited(2)

    with connect(ports["netcat"]) as client:
        client.sendall(b"netcat\n")
        assert client.recv(10) == b"OK\n"
        assert b"netcat" in kept.bodies
    urlopen(f"http://127.0.0.1:{ports['http']}", b'[{"headers":{"k":"v"},"body":"http"}]').close()
    with connect(ports["tcp"]) as client, socket.socket(type=socket.SOCK_DGRAM) as datagrams:
        client.sendall(b"<14>1 - - tcp\n")
        datagrams.sendto(b"<14>1 - - udp", ("127.0.0.1", ports["udp"]))

    assert sorted(kept.awaited(len(sources))) == sorted(map(str.encode, sources))
    assert ({"k": "v"}, b"http") in kept.events
    wait_for((tmp_path / "spool/a.COMPLETED").exists)


def test_a_client_is_answered_only_when_its_tuples_are_acked(cluster):
    port, keep = free_port(), Keep()
    cluster.submit("test", chain(NetcatSource(port), keep), {"topology.workers": 1})
    with wait_for(lambda: connected(port)) as client:
        client.sendall(b"a\n")
        [(bolt, tup)] = wait_for(lambda: keep.kept)
        client.settimeout(0.05)
        with pytest.raises(TimeoutError):
            client.recv(10)
        bolt.ack(tup)
        client.settimeout(20)
        assert client.recv(10) == b"OK\n"


def test_a_source_that_cannot_be_shared_out_has_one_task():
    builder = TopologyBuilder()
    builder.set_spout("lines", ExecSource("true"), parallelism=2)
    builder.set_bolt("keep", Kept()).shuffle_grouping("lines")

    with pytest.raises(InvalidTopology, match="one task"):
        builder.create_topology()


def connected(port):
    try:
        return connect(port)
    except ConnectionRefusedError:
        return None


def test_the_manuals_configuration_runs(tmp_path, monkeypatch):
    page = (ROOT / "docs/flume-components.md").read_text()
    lines = page.partition("```properties\n")[2].partition("```")[0].splitlines()
    monkeypatch.chdir(tmp_path)
    (tmp_path / "logs").mkdir()
    (tmp_path / "logs/access-1.log").write_text("GET /\n")

    keys = dict(line.removeprefix("a.sources.logs.").split(" = ") for line in lines)
    with collecting(tmp_path, keys) as kept:
        kept.awaited(1)

    assert kept.events == [({"app": "shop"}, b"GET /")]
