"""Who gets in to a daemon or a worker, and what becomes of requests that make no sense."""

import signal
import socket
import threading
import time
from contextlib import closing, contextmanager

import msgspec
import pytest
import zmq
from zmq.utils.monitor import recv_monitor_message

from daemons import free_port
from pystorm import PystormError
from pystorm.cluster.keys import Keys, WrongSecret, store_secret
from pystorm.cluster.messages import Orders, Phase
from pystorm.cluster.records import Placement
from pystorm.cluster.rpc import Connection, Server, Unreachable, dial, hang_up
from pystorm.cluster.store import Unavailable
from pystorm.engine.frames import Envelope, encode_envelope
from pystorm.topology.errors import NotAlive
from support import ROOT, pystorm, wait_for

encode = msgspec.msgpack.encode


class Notes:
    def __init__(self):
        self.taken = []
        self.release = threading.Event()

    def note(self, text: str) -> int:
        self.taken.append(text)
        return len(self.taken)

    def refuse(self) -> None:
        raise NotAlive("No such thing.")

    def crash(self) -> None:
        raise TypeError("a bug")

    def hold(self) -> str:
        self.release.wait(30)
        return "late"

    def interrupt(self) -> str:
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        return self.hold()

    def _private(self) -> None:
        self.taken.append("private")


@pytest.fixture
def keys():
    store_secret()
    return Keys()


@pytest.fixture
def notes(keys):
    service, server = Notes(), Server(keys, "127.0.0.1", [0])
    service.address = f"127.0.0.1:{server.port}"
    thread = threading.Thread(target=server.serve, args=(service,))
    thread.start()
    yield service
    service.release.set()
    server.close()
    thread.join()


@pytest.fixture
def connection(keys, notes):
    with Connection(keys, notes.address) as opened:
        yield opened


@contextmanager
def stranger(keys, address, kind, message):
    """Sends with the server's public key and a client key of its own, until it is refused."""
    with zmq.Context() as context, context.socket(kind) as client:
        client.linger = 0
        keys.as_client(client)
        client.curve_publickey, client.curve_secretkey = zmq.curve_keypair()
        outcomes = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_HANDSHAKE_FAILED_AUTH
        with client.get_monitor_socket(outcomes) as monitor:
            client.connect(f"tcp://{address}")
            client.send(message)
            assert monitor.poll(30_000)
            assert recv_monitor_message(monitor)["event"] == zmq.EVENT_HANDSHAKE_FAILED_AUTH
            client.disable_monitor()
        yield


def test_a_wrong_secret_is_refused_without_waiting_for_a_timeout(notes):
    store_secret(replace=True)
    began = time.monotonic()
    with Connection(Keys(), notes.address) as other, pytest.raises(WrongSecret, match="wrong sec"):
        other.call("note", text="in", timeout=60)
    assert time.monotonic() - began < 5
    assert notes.taken == []


def test_a_daemon_that_dies_in_the_handshake_is_not_blamed_on_the_secret(keys):
    def die(listener):
        with closing(listener.accept()[0]) as accepted:
            accepted.recv(1)
            listener.close()

    with socket.create_server(("127.0.0.1", free_port())) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
        threading.Thread(target=die, args=(listener,)).start()
        with pytest.raises(Unreachable):
            dial(keys, address, zmq.DEALER, secs=30)


def test_the_servers_public_key_does_not_open_a_daemon(keys, notes, connection):
    request = encode({"method": "note", "arguments": {"text": "stranger"}})
    with stranger(keys, notes.address, zmq.DEALER, request):
        connection.call("note", text="member")
    assert notes.taken == ["member"]


def test_only_the_secret_opens_a_worker_or_serves_a_command(dev):
    dev.dev_cluster()
    done = pystorm("jar", ROOT / "examples/exclamation.py", "test", *dev.options())
    assert done.returncode == 0, done.stderr
    launch = next(dev.folder.glob("*/supervisor/workers/*/launch.json"))
    place = msgspec.convert(msgspec.json.decode(launch.read_bytes())["place"], Placement)
    keys, address = Keys(), f"{place.host}:{place.slot.port}"
    orders = encode(Orders(0, Phase.STOP, None))
    stop = encode_envelope(Envelope(0, place.id, 0, 0, False, False, [], orders))

    with dev.client() as client:

        def acked():
            return client.describe("test")["components"]["words"]["acked"]

        with stranger(keys, address, zmq.PUSH, stop):
            before = acked()
            wait_for(lambda: acked() > before + 10)
        assert client.describe("test")["running"] == 2

        # The same message does stop the worker when it comes with the right key.
        sockets = dial(keys, address, zmq.PUSH, secs=30)
        sockets[0].send(stop)
        wait_for(lambda: client.describe("test")["running"] == 1)
        hang_up(*sockets)

    store_secret(replace=True)
    done = pystorm("list", *dev.options(), timeout=10)
    assert done.returncode and "wrong secret" in done.stderr


MALFORMED = {
    "empty": [b""],
    "not msgpack": [b"\xc1"],
    "cut short": [encode({"method": "note", "arguments": {}})[:-3]],
    "not a request": [encode([1, 2])],
    "not text": [b"\x82\xa6method\xa2\xff\xfe\xa9arguments\x80"],
    "too deep": [b"\x82\xa6method\xa4note\xa9arguments\x81\xa4text" + b"\x91" * 100_000 + b"\x00"],
    "several frames": [b"", b"a", b"b"],
    "unknown method": [encode({"method": "other", "arguments": {}})],
    "private method": [encode({"method": "_private", "arguments": {}})],
    "not a method": [encode({"method": "taken", "arguments": {}})],
    "missing argument": [encode({"method": "note", "arguments": {}})],
    "unknown argument": [encode({"method": "note", "arguments": {"text": "", "return": 1}})],
    "wrong type": [encode({"method": "note", "arguments": {"text": 1}})],
}


@pytest.mark.parametrize("kind", MALFORMED)
def test_a_malformed_request_gets_an_error_and_disturbs_nobody(
    keys, notes, connection, kind, caplog
):
    assert connection.call("note", text="before") == 1
    sockets = dial(keys, notes.address, zmq.DEALER)
    try:
        sockets[0].send_multipart(MALFORMED[kind])
        assert sockets[0].poll(30_000)
        assert "cannot read the request" in msgspec.msgpack.decode(sockets[0].recv())["error"][1]
    finally:
        hang_up(*sockets)
    assert connection.call("note", text="after") == 2
    assert not caplog.records


def test_errors_keep_their_kind_and_a_bug_is_logged(connection, caplog):
    with pytest.raises(NotAlive, match="No such thing"):
        connection.call("refuse")
    with pytest.raises(PystormError, match=r"daemon failed.*a bug"):
        connection.call("crash")
    assert "a bug" in caplog.text


def test_a_slow_call_holds_up_no_other_and_its_late_answer_is_dropped(notes, connection):
    with pytest.raises(Unavailable, match="did not answer"):
        connection.call("hold", timeout=0.05)
    assert connection.call("note", text="meanwhile") == 1
    notes.release.set()
    assert connection.call("note", text="after") == 2


def test_the_answer_to_an_interrupted_call_is_not_taken_for_the_next(notes, connection):
    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            connection.call("interrupt", timeout=1)
    finally:
        signal.signal(signal.SIGUSR1, before)
    notes.release.set()
    assert [connection.call("note", text="after") for _ in range(20)] == list(range(1, 21))
