"""The netcat, syslog and HTTP sources, and the server that they share."""

import http.client
import json
import random
import socket
from contextlib import ExitStack, closing
from datetime import UTC, datetime, timedelta, timezone

import pytest

from daemons import free_port
from flume_ends import collecting, connect, rest_of
from pystorm import PystormError
from pystorm.flume.sources import server
from pystorm.flume.sources.syslog_format import FIELDS, SyslogParser


@pytest.fixture
def port():
    return free_port()


def talk(port, *pieces):
    with connect(port) as client:
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        for piece in pieces:
            client.sendall(piece)
        client.shutdown(socket.SHUT_WR)
        return rest_of(client)


def post(port, body, **headers):
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=20)) as client:
        client.request("POST", "/", body, {k.replace("_", "-"): v for k, v in headers.items()})
        return client.getresponse().status


def events(*bodies):
    return json.dumps([{"headers": {}, "body": body} for body in bodies])


def test_netcats_limit_counts_characters_and_the_newline(tmp_path, port):
    source = {"type": "netcat", "port": port, "max-line-length": 10}
    refusal = b"FAILED: Event exceeds the maximum length (10 chars, including newline)\n"
    with collecting(tmp_path, source) as kept:
        with connect(port) as client:
            client.sendall(b"123456789\n")
            assert client.recv(100) == b"OK\n"
            client.sendall(b"1234567890\n")
            assert rest_of(client) == refusal
        with connect(port) as client:
            client.sendall("ééééééééé\n".encode() + b"x" * 1_000_000)
            assert rest_of(client) == b"OK\n" + refusal

    assert kept.bodies == [b"123456789", "ééééééééé".encode()]


def test_netcat_passes_bytes_unchanged_and_more_lines_than_a_transaction(tmp_path, port):
    lines = [b"cr\r", b"", b"\xff\0", *(b"%d" % n for n in range(1000)), b"no newline"]
    with collecting(tmp_path, {"type": "netcat", "port": port}) as kept:
        assert talk(port, b"\n".join(lines)) == b"OK\n" * len(lines)

    assert kept.bodies == lines


def test_netcat_says_why_a_line_is_refused(tmp_path, port):
    channel = {"capacity": 1, "transactionCapacity": 1, "keep-alive": 0}
    with collecting(tmp_path, {"type": "netcat", "port": port}, channel, stalled=True):
        first, second = talk(port, b"a\nb\n").splitlines()

    assert first == b"OK" and second.startswith(b"FAILED: ") and b"full" in second


def test_lines_that_got_no_answer_outlast_a_full_channel_and_a_stop(tmp_path, port):
    source = {"type": "netcat", "port": port, "ack-every-event": "false"}
    lines = [b"%d" % n for n in range(5000)]
    with collecting(tmp_path, source, stalled=True):
        client = connect(port)
        client.sendall(b"\n".join([*lines, b"torn"]))
    with client:
        assert rest_of(client) == b""

    with collecting(tmp_path, source) as kept:
        kept.awaited(len(lines))
    assert kept.bodies == lines


def test_what_many_waiting_clients_have_sent_outlasts_a_stop(tmp_path, port):
    source, lines = {"type": "syslogtcp", "port": port}, b"<14>1 - - %0200d\n" % 0 * 100
    with ExitStack() as stack, collecting(tmp_path, source, stalled=True):
        for _ in range(300):
            stack.enter_context(connect(port)).sendall(lines)

    with collecting(tmp_path, source, {"capacity": 50_000, "transactionCapacity": 10_000}) as kept:
        kept.awaited(30_000)
    assert kept.bodies == [b"0" * 200] * 30_000


def test_silent_clients_make_way_for_those_that_send(tmp_path, port, monkeypatch):
    monkeypatch.setattr(server, "MAX_CONNECTIONS", 20)
    with collecting(tmp_path, {"type": "netcat", "port": port}), ExitStack() as stack:
        regular = stack.enter_context(connect(port))
        for _ in range(2):
            regular.sendall(b"regular\n")
            assert regular.recv(100) == b"OK\n"
        silent = [stack.enter_context(connect(port)) for _ in range(60)]

        assert talk(port, b"new\n") == b"OK\n"
        assert rest_of(silent[0]) == b""
        regular.sendall(b"regular\n")
        assert regular.recv(100) == b"OK\n"


def test_a_request_that_stalls_is_dropped_but_an_idle_client_is_not(tmp_path, port, monkeypatch):
    monkeypatch.setattr(server, "STALL_SECS", 0.2)
    with (
        collecting(tmp_path, {"type": "http", "port": port}),
        connect(port) as idle,
        connect(port) as slow,
    ):
        slow.sendall(b"POST / HTTP/1.1\r\nContent-Length: 9\r\n\r\n[")
        assert rest_of(slow) == b""
        idle.sendall(b"POST / HTTP/1.0\r\nContent-Length: 2\r\n\r\n[]")
        assert rest_of(idle).startswith(b"HTTP/1.1 200")


def test_a_port_that_is_taken_stops_the_start(tmp_path, port):
    with (
        socket.create_server(("127.0.0.1", port)),
        pytest.raises(PystormError, match=f"Cannot listen on 127.0.0.1:{port}: Address already"),
        collecting(tmp_path, {"type": "netcat", "port": port}),
    ):
        pass


def test_a_post_is_one_transaction(tmp_path, port):
    channel = {"capacity": 5, "transactionCapacity": 3, "keep-alive": 0}
    with collecting(tmp_path, {"type": "http", "port": port}, channel, stalled=True) as kept:
        bodies = events(*"abc"), events(*"def"), "[{", events(*"de")
        assert [post(port, body) for body in bodies] == [200, 503, 400, 200]
        kept.stalls.clear()
        assert b"".join(kept.awaited(5)) == b"abcde"


def test_posts_as_clients_send_them(tmp_path, port):
    text = '[{"headers": {"timestamp": 17, "ok": true, "k": "ü"}, "body": "€\\n", "more": 1}]'
    with collecting(tmp_path, {"type": "http", "port": port}) as kept:
        assert post(port, text.encode("utf-8-sig")) == 200
        assert post(port, text.encode("utf-16"), Content_Type="text/json; charset=UTF-16") == 200
        assert post(port, iter([text[:9].encode(), text[9:].encode()])) == 200
        with connect(port) as client:
            head = b"POST / HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: 14\r\n\r\n"
            for _ in range(2):
                client.sendall(head)
                assert client.recv(1000).startswith(b"HTTP/1.1 100")
                client.sendall(b'[{"body":"x"}]')
                assert client.recv(1000).startswith(b"HTTP/1.1 200")

    sent = {"timestamp": "17", "ok": "true", "k": "ü"}, "€\n".encode()
    assert kept.events == [sent] * 3 + [({}, b"x")] * 2


def test_bad_requests_are_refused_with_their_status(tmp_path, port):
    bodies = "", "{}", "[1]", '[{"body": 1}]', b'[{"body": "\xff"}]', '[{"body": "\\ud800"}]'
    bodies += ('[{"body": "", "x": ' + "[" * 100_000,)
    requests = {
        b"Content-Length: 99999999999\r\n\r\n": 413,
        b"Content-Length: -1\r\n\r\n": 400,
        b"Content-Length: 2\r\nContent-Length: 3\r\n\r\n[] ": 400,
        b"Content-Length: 9\r\n\r\n[]": 400,
        b"Transfer-Encoding: chunked\r\n\r\nfffffffff\r\n": 413,
        b"Transfer-Encoding: chunked\r\n\r\n-2\r\n[]": 400,
        b"X: " + b"x" * 100_000: 431,
    }
    with collecting(tmp_path, {"type": "http", "port": port}) as kept:
        assert {post(port, body) for body in bodies} == {400}
        for request, status in requests.items():
            assert talk(port, b"POST / HTTP/1.1\r\n" + request).split()[1] == b"%d" % status
        assert talk(port, b"GET / HTTP/1.1\r\n\r\n").split()[1] == b"501"
        assert talk(port, b"nonsense\r\n").split()[1] == b"400"
        assert post(port, events("good")) == 200

    assert kept.bodies == [b"good"]


RFC_5424 = b"<165>1 2003-08-24T05:14:15.000003-07:00 web1.example app 8710 - - caf\xe9"


@pytest.mark.parametrize("seed", range(30))
def test_syslog_headers_are_what_was_written(seed):
    rng = random.Random(seed)
    now = datetime(2024, 1, 1) + timedelta(days=rng.choice([0, 60, 200, 365]))
    parser, written, expected = SyslogParser(clock=now.timestamp), [], []
    for _ in range(50):
        priority, host = rng.randrange(192), rng.choice(["a", "web-1.example", "2001:db8::1"])
        at = now + timedelta(seconds=rng.randrange(-300 * 86_400, 20 * 86_400))
        headers = {"Facility": priority // 8, "Severity": priority % 8, "priority": priority}
        if rng.random() < 0.5:
            head = f"<{priority}>{at:%b} {at.day:2} {at:%T}"
        else:
            zone = rng.choice([UTC, timezone(timedelta(minutes=-330))])
            at = at.replace(microsecond=rng.choice([0, 1000, 999_999]), tzinfo=zone)
            head, headers["version"] = f"<{priority}>1 {at.isoformat()}".replace("+00:00", "Z"), 1
        millis = int(at.replace(microsecond=0).timestamp()) * 1000 + at.microsecond // 1000
        headers |= {"timestamp": millis, "host": host}
        written.append(f"{head} {host} ".encode() + (body := rng.randbytes(rng.randrange(30))))
        expected.append(({name: str(value) for name, value in headers.items()}, body))

    assert list(parser.parse(written)) == expected
    damaged = [each[: rng.randrange(40)] + rng.randbytes(1) + each[12:] for each in written]
    assert SyslogParser(FIELDS).parse(damaged).bodies == damaged


@pytest.mark.parametrize(
    ("message", "body", "more"),
    [
        (b"<14>just text", b"<14>just text", {}),
        (b"<14>1 - - app - - - hi", b"app - - - hi", {"version": "1"}),
        (b"<14>Feb 30 10:00:00 h hi", b"hi", {"host": "h"}),
        (b"<14>Feb  3 10:00:00 su: no host", b"<14>Feb  3 10:00:00 su: no host", {}),
    ],
)
def test_syslog_messages_with_parts_missing(message, body, more):
    headers = {"Facility": "1", "Severity": "6", "priority": "14"} | more

    assert list(SyslogParser().parse([message])) == [(headers, body)]


def test_syslog_over_tcp_by_lines_or_by_counts(tmp_path, port):
    source = {"type": "syslogtcp", "port": port, "keepFields": "hostname priority"}
    long = b"<14>" + b"x" * 100_000 + b"\nsecond line"
    counted = b"".join(b"%d %b" % (len(each), each) for each in (RFC_5424, long))
    with collecting(tmp_path, source) as kept:
        talk(port, b"12 monkeys\n\n" + RFC_5424 + b"\n")
        talk(port, counted[:1], counted[1:3], counted[3:])
        for bad in b"99999999 <1>", b"3 <1>junk", b"x" * (2 << 20):
            with connect(port) as client:
                client.sendall(bad)
                assert rest_of(client) == b""

    body = b"<165>web1.example app 8710 - - caf\xe9"
    assert kept.bodies == [b"12 monkeys", body, body, long, b"<1>"]
    assert kept.events[0][0]["flume.syslog.status"] == "Invalid"
    assert kept.events[1][0]["timestamp"] == "1061727255000"


def test_syslog_over_udp(tmp_path, port):
    with (
        collecting(tmp_path, {"type": "syslogudp", "port": port, "keepFields": "all"}) as kept,
        socket.socket(type=socket.SOCK_DGRAM) as client,
    ):
        for message in RFC_5424 + b"\n", b"", b"<14>two\nlines":
            client.sendto(message, ("127.0.0.1", port))

    assert kept.bodies == [RFC_5424, b"<14>two\nlines"]
