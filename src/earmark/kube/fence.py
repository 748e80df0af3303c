"""Whether this task may still change anything. Every write to a cluster or a cloud asks just before it is sent.

Cancelling a deposed leader's tasks is not enough: after a long pause they run before the one that would cancel them.
"""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar

from aiohttp import BytesPayload
from aiohttp.abc import AbstractStreamWriter

from earmark.kube.errors import KubeError

_may_write = ContextVar[Callable[[], bool]]("may_write", default=lambda: True)


class FencedError(KubeError):
    pass


@contextlib.contextmanager
def only_while(may_write: Callable[[], bool]) -> Iterator[None]:
    """For the block, and for the tasks that it starts."""
    token = _may_write.set(may_write)
    try:
        yield
    finally:
        _may_write.reset(token)


def before_write() -> None:
    if not _may_write.get()():
        raise FencedError("this controller does not lead, so it changes nothing")


class FencedBody(BytesPayload):
    """Asks as it goes onto the socket, since a request can wait a long time for a connection."""

    async def write_with_length(self, writer: AbstractStreamWriter, content_length: int | None) -> None:
        before_write()
        await super().write_with_length(writer, content_length)
