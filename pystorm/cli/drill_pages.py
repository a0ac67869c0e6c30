"""Drill's REST endpoints, and its query and storage pages, as additions to the UI."""

import asyncio
import json
import time
import uuid
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache
from importlib.resources import files
from typing import Any

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from pystorm.cluster.tickets import FULL
from pystorm.sql.drill.plugins import NoPlugin, Plugin, Plugins, parse_json
from pystorm.sql.drill.service import Answer, QueryService, Question
from pystorm.topology.errors import PystormError
from pystorm.ui.rendering import LINKS, render, template_from, url
from pystorm.ui.security import LOOKING, ROLE
from pystorm.ui.serving import error_response, refusal

MOST_RUNNING = 4
PAGE_ROWS = 1000
_MOST_PAGE_CELLS = 50_000
_SUCCESS = {"result": "Success"}
_template = cache(
    lambda name: template_from(
        (files("pystorm.cli") / "templates" / f"{name}.html").read_text("utf-8")
    )
)


def add_drill_pages(app: web.Application, config: Mapping[str, Any]) -> None:
    queries, storage = _Queries(config), _Storage()
    app[LINKS] = {"/query": "Query", "/storage": "Storage"}
    app[LOOKING] = frozenset({"/query", "/query.json"})
    app.on_shutdown.append(queries.stop)
    app.on_cleanup.append(queries.stop)
    app.add_routes(
        [
            web.get("/query", queries.page),
            web.post("/query", queries.page),
            web.post("/query.json", queries.rest),
            web.get("/storage", storage.handler(storage.overview)),
            web.get("/storage.json", storage.handler(storage.listing)),
            web.get("/storage/{name}.json", storage.handler(storage.document)),
            web.post("/storage/{name}.json", storage.handler(storage.put)),
            web.delete("/storage/{name}.json", storage.handler(storage.delete)),
            web.get("/storage/{name}", storage.handler(storage.editor)),
            web.post("/storage/{name}", storage.handler(storage.editor)),
            web.post("/storage/{name}/enable/{on:true|false}", storage.handler(storage.enable)),
            web.post("/storage/{name}/delete", storage.handler(storage.delete)),
        ]
    )


class _Queries:
    def __init__(self, config: Mapping[str, Any]) -> None:
        self._service = QueryService(config)
        self._turn = asyncio.Semaphore(MOST_RUNNING)
        self._stopping = False

    async def stop(self, app: web.Application) -> None:
        self._stopping = True
        self._service.close()

    async def rest(self, request: web.Request) -> web.Response:
        try:
            question = msgspec.json.decode(await request.read(), type=Question)
            if question.query_type.upper() != "SQL":
                raise ValueError("queryType must be SQL")
            limit = question.limit
        except (ValueError, RecursionError, PystormError) as error:
            return error_response(400, "BAD_REQUEST", f"The request is not valid: {error}")
        body: dict[str, Any] = {"queryId": str(uuid.uuid4())}
        try:
            answer = await self._run(request, question, for_page=False)
        except PystormError as error:
            body |= {"errorMessage": str(error), "queryState": "FAILED"}
        else:
            body |= {
                "columns": answer.columns,
                "metadata": answer.types,
                "attemptedAutoLimit": limit or 0,
                "rows": msgspec.Raw(answer.rows),
                "warnings": answer.remarks,
                "queryState": "COMPLETED",
            }
        return web.Response(body=msgspec.json.encode(body), content_type="application/json")

    async def page(self, request: web.Request) -> web.Response:
        """A GET only fills the form in, so that a link cannot run anything."""
        given = await request.post() if request.method == "POST" else request.query
        form = {key: str(given.get(key, "")) for key in ("query", "schema", "limit")}
        values: dict[str, Any] = {"form": form, "answer": None, "problem": None, "most": PAGE_ROWS}
        if request.method == "POST":
            question = Question(form["query"], "SQL", form["limit"], form["schema"])
            began = time.monotonic()
            try:
                # One more row shows whether there are others.
                values["limit"] = limit = min(question.limit or PAGE_ROWS, PAGE_ROWS)
                question.auto_limit = limit + 1
                values["answer"] = await self._run(request, question, for_page=True)
            except PystormError as error:
                values["problem"] = str(error)
            values["secs"] = time.monotonic() - began
        return await asyncio.to_thread(_query_page, request, values)

    async def _run(self, request: web.Request, question: Question, for_page: bool) -> Answer:
        def abandoned() -> bool:
            return self._stopping or request.transport is None

        async with self._turn:
            if abandoned():
                raise PystormError("The query was cancelled.")
            read_only = request[ROLE] != FULL
            return await asyncio.to_thread(
                self._service.run, question, read_only, for_page, abandoned
            )


def _query_page(request: web.Request, values: dict[str, Any]) -> web.Response:
    if answer := values["answer"]:
        rows = msgspec.json.decode(answer.rows, type=list[msgspec.Raw])
        shown = rows[: min(values["limit"], _MOST_PAGE_CELLS // len(answer.columns))]
        values |= {"rows": list(map(msgspec.json.decode, shown)), "cut": len(shown) < len(rows)}
    schemas = [each["name"] for each in _listed() if each.get("config", {}).get("enabled")]
    return render(request, _template("query"), schemas=schemas, **values)


def _listed() -> list[dict[str, Any]]:
    """One broken file does not hide the other plugins."""
    plugins, found = Plugins(), []
    for name in plugins.names():
        try:
            found.append({"name": name, "config": plugins[name].config()})
        except PystormError as error:
            found.append({"name": name, "error": str(error)})
    return found


class _Storage:
    """A method takes the request and its body, and returns a response or what to send as JSON."""

    def __init__(self) -> None:
        self._plugins, self._turn = Plugins(), asyncio.Lock()

    def handler(self, act: Callable[[web.Request, Any], Any]) -> Handler:
        async def handle(request: web.Request) -> web.Response:
            is_json = request.path.endswith(".json")
            body = await (request.read() if is_json else request.post())
            wants_page = not is_json and "text/html" in request.headers.get("Accept", "")
            try:
                async with self._turn:
                    result = await asyncio.to_thread(act, request, body)
            except (PystormError, OSError) as error:
                if wants_page:
                    raise PystormError(str(error)) from None
                if isinstance(error, NoPlugin):
                    return error_response(404, "NOT_FOUND", str(error))
                return refusal(PystormError(str(error)))
            if isinstance(result, web.Response):
                return result
            return _go_to("/storage") if wants_page else web.json_response(result)

        return handle

    def overview(self, request: web.Request, _: Any) -> web.Response:
        if name := request.query.get("name"):
            return _go_to(url("storage", Plugin.example(name).name))
        return render(request, _template("storage"), plugins=_listed())

    def listing(self, request: web.Request, _: Any) -> Any:
        return _listed()

    def document(self, request: web.Request, _: Any) -> Any:
        plugin = self._plugins[request.match_info["name"]]
        return {"name": plugin.name, "config": plugin.config()}

    def put(self, request: web.Request, body: bytes) -> Any:
        name, given = request.match_info["name"], parse_json(body)
        if not isinstance(given, dict) or str(given.get("name", name)).lower() != name.lower():
            raise PystormError(f'Send {{"name": "{name}", "config": {{...}}}}.')
        self._plugins.save_from_afar(Plugin.parse(name, given.get("config", given)))
        return _SUCCESS

    def enable(self, request: web.Request, _: Any) -> Any:
        plugin = self._plugins[request.match_info["name"]]
        self._plugins.save(replace(plugin, enabled=request.match_info["on"] == "true"))
        return _SUCCESS

    def delete(self, request: web.Request, _: Any) -> Any:
        self._plugins.delete(request.match_info["name"])
        return _SUCCESS

    def editor(self, request: web.Request, form: Mapping[str, Any]) -> web.Response:
        example = Plugin.example(request.match_info["name"])
        name, text, problem = example.name, str(form.get("config", "")), None
        exists = name in self._plugins.names()
        try:
            if request.method == "POST":
                self._plugins.save_from_afar(Plugin.parse(name, parse_json(text)))
                return _go_to("/storage")
            text = json.dumps((self._plugins[name] if exists else example).config(), indent=2)
        except PystormError as error:
            problem = str(error)
        values = {"name": name, "text": text, "problem": problem, "exists": exists}
        return render(request, _template("plugin"), 400 if problem else 200, **values)


def _go_to(address: str) -> web.Response:
    return web.Response(status=303, headers={"Location": address})
