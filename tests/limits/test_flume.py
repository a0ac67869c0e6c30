"""The limits of Flume's listening sources and of its sinks' paths, from both sides."""

import resource
from contextlib import ExitStack

import pytest

from daemons import free_port, require
from flume_agents import AgentProcess
from flume_ends import agent_keys, collecting, connect, rest_of
from pystorm.flume.events import Events
from pystorm.flume.sinks.hdfs import HdfsSink
from support import wait_for

MIB = 1 << 20


def test_a_syslog_message_over_tcp(tmp_path):
    port, message = free_port(), b"<14>".ljust(MIB, b"x")
    with collecting(tmp_path, {"type": "syslogtcp", "port": port}) as kept, connect(port) as client:
        client.sendall(b"%d %b" % (MIB, message))
        assert kept.awaited(1) == [message]

        client.sendall(b"%d <14>" % (MIB + 1))
        assert rest_of(client) == b""


def test_a_request_to_the_http_source(tmp_path):
    head = b"POST / HTTP/1.1\r\nContent-Length: %d\r\n\r\n"
    with collecting(tmp_path, {"type": "http", "port": (port := free_port())}) as kept:
        with connect(port) as client:
            client.sendall(head % (16 * MIB) + b'[{"body": "x"}]'.ljust(16 * MIB))
            assert client.recv(1000).startswith(b"HTTP/1.1 200")
        with connect(port) as client:
            client.sendall(head % (16 * MIB + 1))
            assert client.recv(1000).startswith(b"HTTP/1.1 413")

    assert kept.bodies == [b"x"]


@pytest.fixture
def many_files():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    require(hard == resource.RLIM_INFINITY or hard >= 9000, "A hard limit of 9,000 open files")
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 9000), hard))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


@pytest.mark.parametrize(
    ("files", "most"), [(400, 200), pytest.param(9000, 4096, marks=pytest.mark.slow)]
)
def test_the_clients_of_a_source(tmp_path, many_files, files, most):
    def answered(client):
        client.sendall(b"a line\n")
        assert client.recv(100) == b"OK\n"
        return client

    source = {"type": "netcat", "bind": "127.0.0.1", "port": (port := free_port())}
    agent = AgentProcess(tmp_path, "a", agent_keys(source, {"capacity": 10_000}))
    agent.command[:0] = ["sh", "-c", f'ulimit -n {files} && exec "$@"', "sh"]
    with agent, ExitStack() as stack:
        clients = [answered(stack.enter_context(connect(port))) for _ in range(most)]
        longest_silent = answered(clients.pop())
        # Twice, as a client is noted as heard only after it has been answered.
        for client in clients * 2:
            answered(client)

        answered(stack.enter_context(connect(port)))

        assert rest_of(longest_silent) == b""
        for client in clients:
            answered(client)
        wait_for(lambda: f"There may be {most:,} clients" in agent.output())


def text_of(size):
    """Of so many bytes, and fewer characters."""
    return "é" * (size // 2) + "x" * (size % 2)


@pytest.mark.parametrize(
    ("most", "path_of"),
    [
        pytest.param(2000, lambda n: f"{text_of(189)}/" * 10 + text_of(n - 1900), id="bytes"),
        pytest.param(100, lambda n: "a/" * n + "prefix", id="folders"),
        pytest.param(255, lambda n: f"{text_of(n)}/prefix", id="folder"),
        pytest.param(180, text_of, id="prefix"),
    ],
)
def test_what_escapes_add_to_a_path(tmp_path, most, path_of):
    sink = HdfsSink(str(tmp_path), file_prefix="%{path}", file_type="DataStream")
    events = [({"path": path_of(most)}, b"inside"), ({"path": path_of(most + 1)}, b"past")]

    sink.open()
    [((_, refused), reason)] = sink.transact(Events.of(events))
    sink.close()

    [file] = (path for path in tmp_path.rglob("*") if path.is_file())
    assert file.with_suffix("") == tmp_path / path_of(most)
    assert (file.read_bytes(), refused) == (b"inside\n", b"past")
    assert "too long" in reason
