"""`pystorm flume` as users run it, and the example from a log file to a Hive table."""

import re
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack

import psutil
import pytest
from hdfs_native import Client

from daemons import Daemon, free_port
from flume_agents import AgentProcess, agent_text
from support import PYSTORM, ROOT, pystorm, wait_for
from ui_site import ask

EXAMPLE = ROOT / "examples/log_collection"
LOG = (EXAMPLE / "json.log").read_bytes()
FAULTY = """\
web.sources = follow
web.channels = memoryChannel
web.sinks = send
web.sources.follow.type = exec
web.sources.follow.command = tail -f json.log
web.sources.send.type = avro
web.sources.send.hostname = 127.0.0.1
web.sources.send.port = PORT
hub.sources= receive
hub.sinks = keep
hub.channels= memoryChannel
hub.sources.receive.type = avro
hub.sources.receive.bind = 127.0.0.1
hub.sources.receive.port = PORT
hub.sinks.keep.type = hdfs
hub.sinks.keep.path = file://DIR
hub.sinks.keep.rollInterval = 1
"""


def netcat(port, *more, sink="file_roll"):
    lines = ["sources = r", "channels = c", "sinks = k", "sources.r.type = netcat"]
    lines += [f"sources.r.port = {port}", "sources.r.channels = c", "sinks.k.channel = c"]
    lines += ["channels.c.type = memory", f"sinks.k.type = {sink}"]
    return "\n".join([*lines, *(more or ["sinks.k.sink.directory = out"])])


def unreachable(port):
    return netcat(
        port, "sinks.k.hostname = 127.0.0.1", f"sinks.k.port = {free_port()}", sink="avro"
    )


def send(port, line):
    with socket.create_connection(("127.0.0.1", port), 30) as connection:
        connection.sendall(line + b"\n")
        assert connection.recv(100) == b"OK\n"


def written(folder):
    return b"".join(path.read_bytes() for path in sorted(folder.glob("[!_]*")))


@pytest.mark.parametrize("source", ["TAILDIR", "exec"])
def test_the_example_takes_a_log_to_a_table_on_hdfs(tmp_path, hdfs, source):
    table = f"/{source}/tail_table"
    changes = {
        "hdfs://127.0.0.1:8020/user/demo/tail_table": hdfs.url + table,
        "= 10000": f"= {free_port()}",
        "rollInterval = 30": "rollInterval = 1",
    }
    if source == "exec":
        changes |= {"= TAILDIR": "= exec", "filegroups = log": "command = tail -n +1 -F json.log"}
        changes |= {"app.sources.tail.filegroups.log": "#", "type = file": "type = memory"}
    for path in EXAMPLE.iterdir():
        text = path.read_text()
        for old, new in changes.items():
            text = text.replace(old, new)
        (tmp_path / path.name).write_text(text)
    client = Client(hdfs.url)
    client.mkdirs(table, create_parent=True)

    def names():
        return [each.path.rpartition("/")[2] for each in client.list_status(table)]

    with ExitStack() as stack:
        order = ["store", "app"][:: 1 if source == "exec" else -1]
        agents = [stack.enter_context(AgentProcess(tmp_path, name)) for name in order]
        (name,) = wait_for(lambda: [each for each in names() if each[0] != "_"], 60)
        query = pystorm("hive", "-f", "table.sql", "--format", "csv", cwd=tmp_path)
        for agent in agents:
            agent.finish()

    assert re.fullmatch(r"FlumeData\.\d{13}", name) and names() == [name]
    assert client.read(f"{table}/{name}").read() == LOG and len(LOG) == 144
    rows = query.stdout.splitlines()[1:]
    assert rows == ["string data,400,0.99", "more data,100,", "last,7,0.5"], query.stderr


def test_case_1_a_faulty_configuration_is_repaired_aloud(tmp_path):
    shutil.copy(EXAMPLE / "json.log", tmp_path)
    text = FAULTY.replace("PORT", str(free_port())).replace("DIR", str(tmp_path / "out"))
    (tmp_path / "flume.conf").write_text(text)

    with AgentProcess(tmp_path, "hub") as hub, AgentProcess(tmp_path, "web") as web:
        wait_for(lambda: written(tmp_path / "out") == LOG, 20)

    assert all(re.fullmatch(r"FlumeData\.\d{13}", each.name) for each in tmp_path.glob("out/*"))
    assert re.search(r"line 6: .*web\.sinks\.send\.type", web.output())
    assert re.search(r"line 2: .*web\.channels\.memoryChannel\.type = memory", web.output())
    assert re.search(r"line 16: .*hub\.sinks\.keep\.hdfs\.path", hub.output())
    for name in ("hub", "web"):
        strict = pystorm("flume", "-n", name, "-f", "flume.conf", "--strict", cwd=tmp_path)
        assert strict.returncode == 2 and "Listening" not in strict.stderr


def test_check_takes_flumes_flags_and_prints_only_the_configuration(tmp_path):
    (tmp_path / "conf").write_text(agent_text("a", netcat("${sys:port}")))
    flags = "-c /etc/flume --conf x -Xmx1g -C a.jar --plugins-path p -Dport=7 -Dlog=INFO,console"

    done = pystorm(
        *f"flume check --name a --conf-file conf -c ui.port=9 -i 5 {flags}".split(), cwd=tmp_path
    )

    assert done.returncode == 0 and done.stderr.count("is ignored") == 5
    assert all(line.startswith("a.") for line in done.stdout.splitlines() if line)
    assert "a.sources.r.type = netcat" in done.stdout


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("agent -n b -f conf", "b"),
        ("-n a -f missing", "missing"),
        ("check -n a -f conf", "line 5"),
        ("-n a", "-f FILE or --spec FILE"),
        ("-n a -z 127.0.0.1:1 -p /flume", "ZooKeeper"),
    ],
)
def test_a_mistake_exits_2_before_anything_starts(tmp_path, home, flags, words):
    (tmp_path / "conf").write_text(agent_text("a", netcat("many")))

    done = pystorm("flume", *flags.split(), cwd=tmp_path)

    assert done.returncode == 2 and words in done.stderr and "Traceback" not in done.stderr
    assert not list(home.iterdir())


def test_the_file_is_reloaded_unless_that_cannot_work(tmp_path):
    first, second = free_port(), free_port()

    def rewrite(text, awaited):
        before = agent.output().count(awaited)
        (tmp_path / "new").write_text(agent_text("a", text))
        (tmp_path / "new").replace(agent.file)
        wait_for(lambda: agent.output().count(awaited) > before)

    with AgentProcess(tmp_path, "a", unreachable(first), "-i", "0.05") as agent:
        send(first, b"one")
        rewrite(netcat("many"), "is not reloaded")
        send(first, b"two")
        with socket.create_server(("127.0.0.1", second)):
            rewrite(unreachable(second), "has started")
        send(first, b"three")
        rewrite(netcat(second), "has started")
        send(second, b"four")
        agent.finish()

    assert written(tmp_path / "out") == b"one\ntwo\nthree\nfour\n"


@pytest.mark.parametrize("then", [signal.SIGTERM, signal.SIGKILL])
def test_a_stop_that_is_cut_short_keeps_the_events_for_the_next_start(tmp_path, then):
    port = free_port()
    with AgentProcess(tmp_path, "a", unreachable(port)) as agent:
        send(port, b"kept")
        agent.send(signal.SIGTERM)
        wait_for(lambda: "Delivering 1 events" in agent.output())
        agent.stop(then)
        assert agent.process.returncode == (0 if then == signal.SIGTERM else -then)

    for _ in range(2):
        with AgentProcess(tmp_path, "a", netcat(port)) as agent:
            agent.finish()
    assert written(tmp_path / "out") == b"kept\n"


def test_a_signal_during_the_start_is_a_clean_stop(tmp_path):
    (tmp_path / "conf").write_text(agent_text("a", netcat(free_port())))
    agent = Daemon([*PYSTORM, "flume", "-n", "a", "-f", "conf"], tmp_path / "log").start()
    try:
        wait_for(lambda: "Listening" in agent.output(), pause=0.0005)
        agent.stop(signal.SIGTERM)
    finally:
        agent.stop()

    assert agent.process.returncode == 0, agent.output()


def test_an_agent_opens_no_port_of_its_own_and_stays_small(tmp_path):
    with AgentProcess(tmp_path, "a", netcat(port := free_port())) as agent:
        process = psutil.Process(agent.process.pid)

        assert [each.laddr.port for each in process.net_connections()] == [port]
        assert process.memory_info().rss < 80e6


def test_the_ui_shows_a_channels_fill_and_can_stop_the_agent(tmp_path):
    port, ui_port = free_port(), free_port()
    with AgentProcess(tmp_path, "a", unreachable(port), "--ui", f"-cui.port={ui_port}") as agent:
        url = f"http://127.0.0.1:{ui_port}"
        bearer = {"Authorization": f"Bearer {pystorm('token').stdout.strip()}"}
        send(port, b"one"), send(port, b"two")

        wanted = (
            'pystorm_user_gauge{component="c",name="channel_fill_percent",topology="a"} 2.0',
            'pystorm_emitted_total{component="r",topology="a"} 2.0',
        )
        wait_for(lambda: all(line in ask(f"{url}/metrics", **bearer).text for line in wanted))
        assert ask(f"{url}/metrics").status == 401
        assert ask(f"{url}/api/v1/topology/a/kill/0", "POST", **bearer).status == 200
        wait_for(lambda: "Delivering 2 events" in agent.output())
        agent.finish()


def test_the_benchmark_runs():
    options = "file channel to", "hop, default", "--no-peers", "--repeat=1", "--scale=0.002"
    command = [sys.executable, ROOT / "benchmarks/flume.py", *options]

    assert subprocess.check_output(command, text=True).count("| An agent, 1 sink |") == 2
