"""Serves the page and its one JSON document."""

import asyncio
import contextlib
import hashlib
import ipaddress
from collections.abc import AsyncIterator, Sequence
from importlib import resources
from typing import Protocol

import orjson
from aiohttp import web
from aiohttp.typedefs import Handler

from earmark import http_server
from earmark.api.base import Json

_ASSETS = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


class Source(Protocol):
    """Something that the dashboard shows: a running fleet, or files."""

    def version(self) -> object:
        """Return a value that stays equal for as long as the view does."""

    async def view(self) -> Json:
        """Return its `pages`, and the `problems` that kept anything from being shown."""


class _View:
    """Serves the views of all sources as one document, and computes each again only when its version changes."""

    def __init__(self, sources: Sequence[Source]) -> None:
        self._sources, self._lock = sources, asyncio.Lock()
        self._versions: dict[int, object] = {}
        self._views: dict[int, Json] = {}
        self._body = b""

    async def get(self, request: web.Request) -> web.Response:
        async with self._lock:
            for index, source in enumerate(self._sources):
                version = source.version()
                if self._versions.get(index) != version:
                    self._views[index] = await source.view()
                    self._versions[index], self._body = version, b""
            if not self._body:
                pages = [page for view in self._views.values() for page in view["pages"]]
                problems = [problem for view in self._views.values() for problem in view["problems"]]
                self._body = orjson.dumps({"pages": pages, "problems": problems})
        tag = {"ETag": f'"{hashlib.sha256(self._body).hexdigest()[:16]}"'}
        if request.headers.get("If-None-Match") == tag["ETag"]:
            return web.Response(status=304, headers=tag)
        return web.Response(body=self._body, content_type="application/json", headers=tag)


def _asset(name: str) -> Handler:
    body = resources.files("earmark.web").joinpath("static", name).read_bytes()

    async def get(_: web.Request) -> web.Response:
        return web.Response(body=body, content_type=_ASSETS[name.rpartition(".")[2]], charset="utf-8")

    return get


def _is_loopback(host: str | None) -> bool:
    with contextlib.suppress(ValueError):
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    return False


@contextlib.asynccontextmanager
async def running_dashboard(sources: Sequence[Source], address: tuple[str, int]) -> AsyncIterator[None]:
    """Serve the dashboard on the address for as long as the context lasts."""

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        # Without this check any site could read it, by pointing a name of its own at this machine.
        if _is_loopback(address[0]) and not _is_loopback(request.url.host):
            raise web.HTTPMisdirectedRequest(text="This dashboard answers only as localhost.")
        response = await handler(request)
        response.headers.update(_HEADERS)
        return response

    app = web.Application(middlewares=[guard])
    app.router.add_get("/view.json", _View(sources).get)
    for asset in resources.files("earmark.web").joinpath("static").iterdir():
        app.router.add_get("/" if asset.name == "index.html" else f"/{asset.name}", _asset(asset.name))
    async with http_server.listening(app, address):
        yield
