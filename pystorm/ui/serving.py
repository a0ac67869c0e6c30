"""What every HTTP server has: the check of the token, errors in Storm's form, and a thread."""

import asyncio
import hmac
import os
import ssl
import threading
from collections.abc import Callable, Coroutine, Iterable
from pathlib import Path
from typing import Any, TypeVar

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from pystorm.cluster.keys import Keys
from pystorm.cluster.store import Unavailable
from pystorm.cluster.tickets import FULL, READ_ONLY, site_url
from pystorm.topology.errors import NotAlive, PystormError
from pystorm.topology.settings import Settings, home

T = TypeVar("T")

READ_ONLY_REFUSAL = "That needs full access. Run `pystorm token` without --read-only."
_SHUTDOWN_SECS = 2.0


def error_response(status: int, error: str, message: str, **headers: str) -> web.Response:
    body = {"error": error, "errorMessage": message}
    return web.json_response(body, status=status, headers=headers)


def refusal(error: PystormError) -> web.Response:
    if isinstance(error, NotAlive):
        return error_response(404, "NOT_FOUND", str(error))
    if isinstance(error, Unavailable):
        return error_response(503, "UNAVAILABLE", str(error))
    return error_response(400, "BAD_REQUEST", str(error))


def bearer_roles(keys: Keys) -> Callable[[web.Request], str | None]:
    """Returns a function that gives the role of a request's token, if it has a valid one."""
    tokens = {role: keys.token(role).encode() for role in (FULL, READ_ONLY)}

    def role_of(request: web.Request) -> str | None:
        scheme, _, text = request.headers.get("Authorization", "").partition(" ")
        given = text.strip().encode(errors="replace") if scheme.lower() == "bearer" else b""
        return next((role for role in tokens if hmac.compare_digest(given, tokens[role])), None)

    return role_of


def unauthorized() -> web.Response:
    message = "Send what `pystorm token` prints, as `Authorization: Bearer TOKEN`."
    return error_response(401, "UNAUTHORIZED", message, **{"WWW-Authenticate": "Bearer"})


def require_token(keys: Keys) -> Middleware:
    """Admits the full token alone."""
    role_of = bearer_roles(keys)

    @web.middleware
    async def check(request: web.Request, handler: Handler) -> web.StreamResponse:
        if (role := role_of(request)) == READ_ONLY:
            return error_response(403, "FORBIDDEN", READ_ONLY_REFUSAL)
        return await handler(request) if role else unauthorized()

    return check


def tls_context(settings: Settings) -> ssl.SSLContext | None:
    if not (settings.ui_certificate or settings.ui_key):
        return None
    if not settings.ui_certificate:
        raise PystormError("ui.https.key.path is set, so set ui.https.certificate.path too.")

    def refuse_password() -> str:
        raise PystormError("The key for HTTPS has a passphrase. Give one that has none.")

    files = [
        home() / Path(each).expanduser()
        for each in (settings.ui_certificate, settings.ui_key)
        if each
    ]
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(files[0], files[-1], refuse_password)
    except OSError as error:
        raise PystormError(
            f"HTTPS cannot use {' and '.join(map(str, files))}: {error.strerror}. Point "
            "ui.https.certificate.path and ui.https.key.path at a PEM certificate and its key."
        ) from None
    return context


class HTTPServer:
    """Serves on a thread of its own, on the first of the `ports` that is free. Port 0 is any."""

    def __init__(
        self,
        app: web.Application,
        host: str,
        ports: Iterable[int],
        keys: str,
        tls: ssl.SSLContext | None = None,
    ) -> None:
        """`keys` names the settings to check if it cannot listen."""
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="http", daemon=True)
        self._thread.start()
        # Paths hold users' data, so they are not logged.
        self._runner = web.AppRunner(app, access_log=None, shutdown_timeout=_SHUTDOWN_SECS)
        self._run(self._runner.setup())
        for port in ports:
            try:
                self._run(
                    web.TCPSite(self._runner, host, port, backlog=1024, ssl_context=tls).start()
                )
                break
            except OSError as error:
                why = (
                    os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
                )
                problem = f"Cannot listen on {host}:{port}: {why}."
        else:
            self.close()
            raise PystormError(f"{problem} Is another daemon running? Check {keys}.")
        self.port: int = self._runner.addresses[0][1]
        self.url = site_url(host, self.port, bool(tls))

    def close(self) -> None:
        self._run(self._runner.cleanup())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _run(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()
