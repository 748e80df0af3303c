"""The controller's HTTP port: probes, metrics, and what an observer would do."""

from collections.abc import Callable, Iterator, Sequence

import orjson
from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, PROCESS_COLLECTOR, Metric, generate_latest

from earmark.controllers.reporting.metrics import metrics
from earmark.controllers.runtime.context import Context
from earmark.controllers.runtime.controller import Controller


class Monitor:
    """The web application on that port. It is also the Prometheus collector that `/metrics` reads."""

    def __init__(self, context: Context, leads: Callable[[], bool]) -> None:
        self._context = context
        self._leads = leads
        self._controllers: Sequence[Controller] = ()

    def show(self, context: Context, loops: Sequence[Controller]) -> None:
        """Report on this context and these controllers from now on. Each term as leader has new ones."""
        self._context, self._controllers = context, loops

    def app(self) -> web.Application:
        routes = {"/healthz": self._alive, "/readyz": self._ready, "/metrics": self._metrics, "/plan": self._plan}
        app = web.Application()
        app.add_routes(web.get(path, handler) for path, handler in routes.items())
        return app

    def collect(self) -> Iterator[Metric]:
        yield from PROCESS_COLLECTOR.collect()
        yield from metrics(self._context, self._controllers, leads=self._leads())

    async def _alive(self, _: web.Request) -> web.Response:
        return web.Response(text="ok")

    async def _ready(self, _: web.Request) -> web.Response:
        """Answer that it is ready once its caches are synced. A standby is ready too, or no rollout would finish."""
        for cache in self._context.store.caches:
            if not cache.synced.is_set():
                return web.Response(
                    status=503, text=f"cannot list {cache.api.plural}: {cache.error or 'no answer yet'}"
                )
        return web.Response(text="ok")

    async def _metrics(self, _: web.Request) -> web.Response:
        return web.Response(body=generate_latest(self), headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def _plan(self, _: web.Request) -> web.Response:
        if (preview := self._context.latest_preview.value) is None:
            return web.Response(status=404, text="only with --observe-only, and once it has planned")
        return web.Response(body=orjson.dumps(preview), content_type="application/json")
