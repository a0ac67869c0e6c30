"""Storm's logviewer paths, over one host's log folder. It needs no Nimbus."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler

from pystorm.cluster.keys import Keys
from pystorm.cluster.log_folder import LogFolder
from pystorm.cluster.views import LogSearch
from pystorm.topology.errors import PystormError
from pystorm.ui.downloads import send_log
from pystorm.ui.rendering import page, text, whole_number
from pystorm.ui.security import guarded_application
from pystorm.ui.serving import refusal
from pystorm.ui.source import PAGE_BYTES

_WORKERS = "workers-artifacts/"


def logviewer_application(folder: Path, keys: Keys) -> web.Application:
    @web.middleware
    async def explain(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            return await handler(request)
        except PystormError as error:
            return refusal(error)

    def as_json(path: str, answer: Callable[[Mapping[str, str]], Any]) -> web.RouteDef:
        return page(
            path, lambda asked: web.json_response(answer({**asked.query, **asked.match_info}))
        )

    async def download(request: web.Request) -> web.StreamResponse:
        return await send_log(request, _file(request.query), logs.log_bytes)

    logs, app = _Viewer(folder), guarded_application(keys)
    app.middlewares.append(explain)
    app.add_routes(
        [
            # A browser that has signed in is sent here.
            as_json("/", logs.listing),
            as_json("/api/v1/listLogs", logs.listing),
            as_json("/api/v1/search", logs.search),
            as_json("/api/v1/deepSearch/{topoId:[^/]+}", logs.deep_search),
            page("/api/v1/{path:log|daemonlog}", logs.read),
            web.get("/api/v1/{path:download|daemondownload}", download),
        ]
    )
    return app


class _Viewer(LogFolder):
    def listing(self, given: Mapping[str, str]) -> list[str]:
        """Workers' files, each as TOPOLOGY-ID/PORT/NAME."""
        found = (each.name.split("/")[1:] for each in self.log_files())
        return [
            "/".join(parts)
            for parts in found
            if parts
            and given.get("topoId", parts[0]) == parts[0]
            and given.get("port", "") in ("", "*", parts[1])
        ]

    def read(self, request: web.Request) -> web.Response:
        given = request.query
        start, length = whole_number(given, "start"), _number(given, "length", PAGE_BYTES)
        lines = self.log_page(_file(given), start, length).text.splitlines(True)
        return web.Response(text="".join(each for each in lines if given.get("grep", "") in each))

    def search(self, given: Mapping[str, str]) -> dict[str, Any]:
        wanted, start = text(given, "search-string"), _number(given, "start-byte-offset", 0)
        found = self.search_log(_file(given), wanted, start, _number(given, "num-matches", 10))
        return _found(wanted, start, found)

    def deep_search(self, given: Mapping[str, str]) -> Any:
        """As in Storm: a list with a result for each port, or the result of the port asked for."""
        wanted, limit = text(given, "search-string"), _number(given, "num-matches", 1)
        ports: dict[str, list[str]] = {}
        for name in sorted(self.listing(given), key=lambda name: (len(name), name)):
            if name.endswith(".log") or given.get("search-archived") in ("true", "on", "yes"):
                ports.setdefault(name.split("/")[1], []).append(name)
        if given.get("port", "") in ("", "*"):
            return [self._search_files(files, wanted, limit, 0, 0) for files in ports.values()]
        at = _number(given, "start-file-offset", 0), _number(given, "start-byte-offset", 0)
        return self._search_files(ports[given["port"]], wanted, limit, *at) if ports else []

    def _search_files(
        self, files: list[str], wanted: str, limit: int, index: int, start: int
    ) -> dict[str, Any]:
        results = []
        for name in files[index:]:
            found = self.search_log(_WORKERS + name, wanted, start, limit)
            while found.next is not None and (room := limit - len(found.matches)):
                more = self.search_log(_WORKERS + name, wanted, found.next, room)
                found = LogSearch(found.matches + more.matches, more.next)
            if found.matches:
                place = {"fileName": name, "port": name.split("/")[1]}
                results.append(_found(wanted, start, found) | place)
            if not (limit := limit - len(found.matches)):
                break
            index, start = index + 1, 0
        return {"fileOffset": index, "searchString": wanted, "matches": results}


def _file(given: Mapping[str, str]) -> str:
    file = text(given, "file")
    return _WORKERS + file if "/" in file else file


def _number(given: Mapping[str, str], key: str, default: int) -> int:
    number = whole_number(given, key)
    return default if number is None else number


def _found(wanted: str, start: int, found: LogSearch) -> dict[str, Any]:
    matches = [
        {"byteOffset": each.offset, "matchString": each.match}
        | {"beforeString": each.before, "afterString": each.after}
        for each in found.matches
    ]
    more = {} if found.next is None else {"nextByteOffset": found.next}
    return {"searchString": wanted, "startByteOffset": start, "matches": matches} | more
