"""What all pages share: templates, addresses, reading a request, and showing what went wrong."""

import asyncio
import re
import time
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import quote, urlencode

import jinja2
from aiohttp import web
from aiohttp.typedefs import Handler

from pystorm.cluster.store import Unavailable
from pystorm.cluster.tickets import FULL
from pystorm.topology.errors import NotAlive, PystormError
from pystorm.ui import display, verdicts
from pystorm.ui.security import ROLE

TOPOLOGY = "/topology/{id:[^/]+}"
"""The route. By default a part of a path could hold no braces."""
LINKS = web.AppKey("links", dict[str, str])
"""The paths and labels of pages that have been added to the UI."""


def url(*path: object, **query: object) -> str:
    given = {key: value for key, value in query.items() if value is not None}
    parts = "/".join(quote(str(part), safe="", errors="replace") for part in path)
    return f"/{parts}{'?' * bool(given)}{urlencode(given, errors='replace')}"


_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("pystorm.ui"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_templates.filters |= display.FILTERS
_templates.globals |= {"url": url, "verdicts": verdicts}


def template_from(text: str) -> jinja2.Template:
    """For a page that another package brings. It can extend and import those of the UI."""
    return _templates.from_string(text)


def render(
    request: web.Request, template: str | jinja2.Template, status: int = 200, /, **values: Any
) -> web.Response:
    shared = {"request": request, "may_act": request[ROLE] == FULL, "now": time.time()}
    shared |= {"reading": None, "more_links": request.app.get(LINKS, {})}
    found = _templates.get_template(f"{template}.html" if isinstance(template, str) else template)
    text = found.render(shared | values)
    body = text.encode(errors="replace")
    return web.Response(body=body, status=status, content_type="text/html", charset="utf-8")


def page(path: str, show: Callable[[web.Request], web.Response]) -> web.RouteDef:
    """`show` runs on a thread, and so may block."""

    async def handle(request: web.Request) -> web.Response:
        return await asyncio.to_thread(show, request)

    return web.get(path, handle)


def topology_name(request: web.Request) -> str:
    """From a name or an id. The address of an earlier version leads to the one that runs."""
    return re.sub(r"(?<=.)-\d+-\d{10}$", "", request.match_info["id"])


def text(given: Mapping[str, Any], key: str) -> str:
    if not isinstance(value := given.get(key), str) or not value:
        raise PystormError(f"The request needs a value for {key!r}.")
    return value.encode(errors="replace").decode()


def whole_number(given: Mapping[str, Any], key: str) -> int | None:
    if given.get(key, "") == "":
        return None
    if not re.fullmatch("[0-9]{1,15}", value := text(given, key)):
        raise PystormError(f"{key!r} must be a whole number from 0 up, not {value!r}.")
    return int(value)


@web.middleware
async def explain_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    if request.path.startswith(("/api/", "/metrics")):
        return await handler(request)
    try:
        return await handler(request)
    except web.HTTPNotFound:
        status, title, message = 404, "Not found", "There is no such page."
    except NotAlive as error:
        status, title, message = 404, "Not found", str(error)
    except Unavailable as error:
        status, title, message = 503, "No answer", str(error)
    except PystormError as error:
        status, title, message = 400, "That did not work", str(error)
    return render(request, "problem", status, title=title, message=message)
