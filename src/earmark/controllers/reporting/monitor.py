"""The controller's HTTP port: probes, metrics, and what an observer would do."""

from collections.abc import Callable, Iterator, Sequence

import orjson
from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, PROCESS_COLLECTOR, Metric, generate_latest

from earmark.controllers.reporting.metrics import metrics
from earmark.controllers.runtime.context import Context
from earmark.controllers.runtime.controller import Controller


class Monitor:
    def __init__(self, context: Context, leads: Callable[[], bool]) -> None:
        self._context, self._leads = context, leads
        self._loops: Sequence[Controller] = ()

    def show(self, context: Context, loops: Sequence[Controller]) -> None:
        self._context, self._loops = context, loops

    def app(self) -> web.Application:
        routes = {"/healthz": self._alive, "/readyz": self._ready, "/metrics": self._metrics, "/plan": self._plan}
        app = web.Application()
        app.add_routes(web.get(path, handler) for path, handler in routes.items())
        return app

    def collect(self) -> Iterator[Metric]:
        yield from PROCESS_COLLECTOR.collect()
        yield from metrics(self._context, self._loops, leads=self._leads())

    async def _alive(self, _: web.Request) -> web.Response:
        return web.Response(text="ok")

    async def _ready(self, _: web.Request) -> web.Response:
        """A standby is ready too, or a rollout would never finish."""
        if behind := next((each for each in self._context.store.caches if not each.synced.is_set()), None):
            return web.Response(status=503, text=f"cannot list {behind.api.plural}: {behind.error or 'no answer yet'}")
        return web.Response(text="ok")

    async def _metrics(self, _: web.Request) -> web.Response:
        return web.Response(body=generate_latest(self), headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def _plan(self, _: web.Request) -> web.Response:
        if self._context.preview is None:
            return web.Response(status=404, text="only with --observe-only, and once it has planned")
        return web.Response(body=orjson.dumps(self._context.preview), content_type="application/json")
