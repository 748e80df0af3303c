"""An HTTP server for as long as a block runs."""

import contextlib
import os
from collections.abc import AsyncIterator
from ssl import SSLContext

from aiohttp import web

from earmark.errors import EarmarkError


@contextlib.asynccontextmanager
async def listening(
    app: web.Application, address: tuple[str, int], tls: SSLContext | None = None
) -> AsyncIterator[None]:
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, *address, ssl_context=tls).start()
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
            raise EarmarkError(f"cannot listen on {address[0]}:{address[1]}: {cause}") from None
        yield
    finally:
        await runner.cleanup()
