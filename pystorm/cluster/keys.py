"""The cluster's secret, and everything that derives from it."""

import hmac
import os
import re
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

import zmq
from zmq.utils import z85

from pystorm.topology.errors import PystormError
from pystorm.topology.settings import home

_DOMAIN = b"pystorm"
_COPY = "Pipe `pystorm secret export` on a host of the cluster to `pystorm secret import` here."


class WrongSecret(PystormError):
    def __init__(self, what: str) -> None:
        super().__init__(
            f"{what} refused the secret in {secret_file()}: it is a wrong secret for that cluster, "
            f"or that is no pystorm daemon. {_COPY}"
        )


class NoSecret(PystormError):
    def __init__(self) -> None:
        super().__init__(f"There is no cluster secret in {secret_file()}. {_COPY}")


def secret_file() -> Path:
    return home() / "secret"


def store_secret(secret: str | None = None, replace: bool = False) -> None:
    """Write the given secret, or a new one. One that is there stays, unless `replace`."""
    path = secret_file()
    try:
        _write(path, secret or os.urandom(32).hex(), replace)
    except OSError as error:
        raise PystormError(f"{path} cannot be written: {error.strerror}.") from None


def _write(path: Path, secret: str, replace: bool) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    draft = path.with_name(f".secret-{os.getpid()}")
    with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as file:
        file.write(secret + "\n")
        file.flush()
        os.fsync(file.fileno())
    # Two daemons may start at once, and must end up with the same one.
    with suppress(FileExistsError):
        (os.replace if replace else os.link)(draft, path)
    draft.unlink(missing_ok=True)


def parse_secret(text: str, where: str) -> str:
    secret = text.strip().removeprefix("\ufeff").lower()
    if not re.fullmatch("[0-9a-f]{64}", secret):
        raise PystormError(f"{where} is not a cluster secret, which is 64 hexadecimal digits.")
    return secret


class Keys:
    """All holders of the secret are equals: each is both the one server and the one client."""

    def __init__(self, path: Path | None = None) -> None:
        path = path or secret_file()
        try:
            self.secret = parse_secret(path.read_text(errors="replace"), str(path))
        except FileNotFoundError:
            raise NoSecret from None
        except OSError as error:
            raise PystormError(f"{path} cannot be read: {error.strerror}.") from None
        self.zookeeper_password = self._derive("zookeeper").hex()
        self.record_key = self._derive("records")
        self._server, self._client = (
            z85.encode(self._derive(role)) for role in ("server", "client")
        )
        self._server_public, self._client_public = map(
            zmq.curve_public, (self._server, self._client)
        )

    def _derive(self, purpose: str) -> bytes:
        return hmac.digest(bytes.fromhex(self.secret), purpose.encode(), "sha256")

    def token(self, role: str = "full") -> str:
        """For HTTP. It reveals neither the secret nor another role's token."""
        return self._derive(f"token for {role}").hex()

    def sign(self, text: str) -> str:
        return self._derive(f"signature of {text}")[:12].hex()

    def as_client(self, socket: zmq.Socket[bytes]) -> None:
        socket.curve_serverkey = self._server_public
        socket.curve_publickey = self._client_public
        socket.curve_secretkey = self._client
        _notice_dead_peers(socket)

    def as_server(self, socket: zmq.Socket[bytes]) -> None:
        """Applies to later binds. Its context needs `guard`, without which nobody gets in."""
        socket.curve_secretkey = self._server
        socket.curve_server = True
        socket.zap_domain = _DOMAIN
        socket.setsockopt(zmq.ZAP_ENFORCE_DOMAIN, 1)
        _notice_dead_peers(socket)

    def guard(self, context: zmq.Context[zmq.Socket[bytes]]) -> None:
        """Admit only the cluster's client key, until the context ends. CURVE alone admits any."""
        socket = context.socket(zmq.REP)
        socket.linger = 0
        socket.bind("inproc://zeromq.zap.01")
        threading.Thread(target=self._answer, args=(socket,), name="guard", daemon=True).start()

    def _answer(self, socket: Any) -> None:
        known = z85.decode(self._client_public)
        with socket, suppress(zmq.ContextTerminated):
            while True:
                version, request, _, _, _, mechanism, *keys = socket.recv_multipart()
                admitted = mechanism == b"CURVE" and hmac.compare_digest(keys[0], known)
                socket.send_multipart(
                    [version, request, b"200" if admitted else b"400", b"", b"", b""]
                )


def _notice_dead_peers(socket: zmq.Socket[bytes]) -> None:
    """After a cut, TCP's own retries would back off for minutes."""
    socket.heartbeat_ivl = 1000
    socket.heartbeat_timeout = 10_000
    socket.connect_timeout = 1000
