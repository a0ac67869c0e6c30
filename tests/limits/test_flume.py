"""The limits of Flume's listening sources, from both sides."""

from daemons import free_port
from flume_ends import collecting, connect, rest_of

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
