"""Requests whose bodies reach a gateway slowly, or in chosen pieces."""

import asyncio

from earmark.processes import LOOPBACK
from tests.driving import until
from tests.gateway.path import CHAT


async def begin_upload(path, length, content_type="application/json"):
    reader, writer = await asyncio.open_connection(LOOPBACK, path.gateway_port)
    # The callback holds the writer itself, since one that is garbage-collected closes its connection.
    path.stack.callback(lambda: writer.transport.abort())
    head = f"POST {CHAT} HTTP/1.1\r\nhost: x\r\ncontent-type: {content_type}\r\ncontent-length: {length}"
    writer.write(f"{head}\r\n\r\n".encode())
    return reader, writer


async def bytes_received(path):
    [count] = (await path.gateway.stats("http.proxy.downstream_cx_rx_bytes_total")).values()
    return count


async def post_in_pieces(path, body, size, **options):
    """Send each piece once the gateway has read the one before, so that each is a chunk of its own."""
    before = await bytes_received(path)
    reader, writer = await begin_upload(path, len(body), **options)
    before = await until(lambda: bytes_received(path), lambda count: count > before)
    for at in range(0, len(body), size):
        while await bytes_received(path) < before + at:
            pass
        writer.write(body[at : at + size])
    return int((await reader.readline()).split()[1])
