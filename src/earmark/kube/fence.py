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
    """A write was withheld, because this controller does not lead."""


@contextlib.contextmanager
def only_while(may_write: Callable[[], bool]) -> Iterator[None]:
    """Allow writes only while `may_write` holds, in the block and in the tasks that it starts."""
    token = _may_write.set(may_write)
    try:
        yield
    finally:
        _may_write.reset(token)


def before_write() -> None:
    """Raise FencedError unless this task may write."""
    if not _may_write.get()():
        raise FencedError("this controller does not lead, so it changes nothing")


class FencedBody(BytesPayload):
    """A request body that checks the fence as it is sent, since a request can wait a long time for a connection."""

    async def write_with_length(self, writer: AbstractStreamWriter, content_length: int | None) -> None:
        before_write()
        await super().write_with_length(writer, content_length)
