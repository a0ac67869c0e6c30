"""Who may see and do what: tokens, sign-in links, cookies, origins and the browser's policies."""

import base64
import hashlib
import time

from aiohttp import web
from aiohttp.typedefs import Handler

from pystorm.cluster.keys import Keys
from pystorm.cluster.tickets import FULL, LINK_SECS, SESSION_SECS, Ticket, Tickets
from pystorm.ui.serving import READ_ONLY_REFUSAL, bearer_roles, error_response, unauthorized

ROLE = web.RequestKey("role", str)
LOOKING = web.AppKey("looking", frozenset[str])
"""Paths to which read-only access may POST too."""
HEALTH_PATH = "/health"
_READING = ("GET", "HEAD")
# The style sheet needs the cookie too, so the pages at the door carry their own.
_STYLE = "body{font:1.05rem/1.6 system-ui,sans-serif;max-width:36rem;margin:15vh auto;padding:1rem}"
_DOOR = (
    '<!doctype html><html lang="en"><meta name="color-scheme" content="light dark">'
    '<meta name="viewport" content="width=device-width"><title>{title} · pystorm</title>'
    "{head}<style>{style}</style><main><h1>{title}</h1>{body}</main>"
)
_HOW = (
    "<p>Run this on a machine that has the cluster's secret, and open the link that it prints:</p>"
    "<pre>pystorm token --link</pre>"
)
_STYLE_HASH = base64.b64encode(hashlib.sha256(_STYLE.encode()).digest()).decode()
_HEADERS = {
    "Content-Security-Policy": (
        f"default-src 'none'; script-src 'self'; style-src 'self' 'sha256-{_STYLE_HASH}'; "
        "img-src 'self'; connect-src 'self'; form-action 'self'; base-uri 'none'; "
        "frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "no-store",
}


def guarded_application(keys: Keys) -> web.Application:
    """An application on which every route, also one added later, needs the token or the cookie."""
    gate = _Gate(keys)

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        refusal = gate.refusal(request)
        return await handler(request) if refusal is None else refusal

    async def add_headers(request: web.Request, response: web.StreamResponse) -> None:
        for name, value in _HEADERS.items():
            response.headers.setdefault(name, value)

    async def health(request: web.Request) -> web.Response:
        return web.json_response({"status": "ok"})

    app = web.Application(middlewares=[guard])
    app.on_response_prepare.append(add_headers)
    app.router.add_get(HEALTH_PATH, health)
    # A link checker's HEAD must not spend the link.
    app.router.add_get("/login", gate.sign_in, allow_head=False)
    app.router.add_post("/logout", gate.sign_out)
    return app


class _Gate:
    def __init__(self, keys: Keys) -> None:
        self._role_of_bearer = bearer_roles(keys)
        self._links = Tickets(keys, "link", LINK_SECS, since=time.time())
        self._sessions = Tickets(keys, "session", SESSION_SECS)

    def refusal(self, request: web.Request) -> web.Response | None:
        if request.method in _READING and request.path in (HEALTH_PATH, "/login"):
            return None
        by_token = "Authorization" in request.headers
        session = None if by_token else self._session(request)
        role = session.role if session else self._role_of_bearer(request)
        if role is None:
            wants_page = "text/html" in request.headers.get("Accept", "")
            return _door(401, "Sign in", _HOW) if wants_page else unauthorized()
        request[ROLE] = role
        if request.method in _READING:
            return None
        if not _is_own_origin(request, must_tell=not by_token):
            return error_response(403, "FORBIDDEN", "Actions from another origin are refused.")
        if role != FULL and request.path not in ("/logout", *request.app.get(LOOKING, ())):
            return error_response(403, "FORBIDDEN", READ_ONLY_REFUSAL)
        return None

    async def sign_in(self, request: web.Request) -> web.Response:
        now = time.time()
        link = self._links.check(request.query.get("key", ""), now)
        if link is None and self._session(request) is None:
            why = f"<p>A link works once, for {LINK_SECS // 60} minutes or until the UI stops.</p>"
            return _door(401, "This link does not work", why + _HOW)
        if request.headers.get("Sec-Fetch-Site") == "cross-site":
            # A browser withholds a strict cookie from a redirect that began on another site.
            onward = '<meta http-equiv="refresh" content="0; url=/">'
            response = _door(200, "Signed in", '<a href="/">Continue</a>', onward)
        else:
            response = web.Response(status=303, headers={"Location": "/"})
        if link:
            self._links.spend(link, now)
            response.set_cookie(
                _cookie_name(request),
                self._sessions.issue(link.role, now),
                max_age=SESSION_SECS,
                httponly=True,
                samesite="Strict",
                secure=request.secure or request.headers.get("X-Forwarded-Proto") == "https",
            )
        return response

    async def sign_out(self, request: web.Request) -> web.Response:
        if session := self._session(request):
            self._sessions.spend(session, time.time())
        response = _door(200, "Signed out", _HOW)
        response.del_cookie(_cookie_name(request))
        return response

    def _session(self, request: web.Request) -> Ticket | None:
        return self._sessions.check(request.cookies.get(_cookie_name(request), ""), time.time())


def _cookie_name(request: web.Request) -> str:
    """Cookies ignore ports, and two UIs on one host must not sign each other out."""
    return f"pystorm-{hashlib.sha256(request.host.encode(errors='replace')).hexdigest()[:8]}"


def _is_own_origin(request: web.Request, must_tell: bool) -> bool:
    """A script with the token names no origin. A browser, which sends cookies unasked, has to."""
    if request.headers.get("Sec-Fetch-Site", "same-origin") != "same-origin":
        return False
    origin = request.headers.get("Origin")
    if origin is None:
        return not must_tell
    # Behind a proxy that ends TLS, the browser's scheme is not ours.
    return origin in (f"{request.scheme}://{request.host}", f"https://{request.host}")


def _door(status: int, title: str, body: str, head: str = "") -> web.Response:
    text = _DOOR.format(title=title, body=body, head=head, style=_STYLE)
    headers = {"WWW-Authenticate": "Bearer"} if status == 401 else None
    return web.Response(status=status, text=text, content_type="text/html", headers=headers)
