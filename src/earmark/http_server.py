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
    """Serve the application while the block runs. Raise EarmarkError if the address cannot be bound."""
    host, port = address
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host, port, ssl_context=tls).start()
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
            raise EarmarkError(f"cannot listen on {host}:{port}: {cause}") from None
        yield
    finally:
        await runner.cleanup()
