"""Resolves outside backends' names, and drops the addresses that a team must not reach through the gateway."""

import asyncio
import logging
import socket
import ssl
import time

import certifi

from earmark.api.origins import why_forbidden_address
from earmark.api.route_table import RouteTable

log = logging.getLogger(__name__)

_FRESH_SECONDS, _RETRY_SECONDS, _WAIT_SECONDS = 30, 5, 1


def trust_file() -> str:
    """The system's authorities, or those in SSL_CERT_FILE."""
    return ssl.get_default_verify_paths().cafile or certifi.where()


async def _look_up(host: str) -> list[str]:
    found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return [str(each[4][0]) for each in found]


class Resolver:
    def __init__(self) -> None:
        self._known: dict[str, list[str]] = {}
        self._asked: dict[str, tuple[float, asyncio.Task[None]]] = {}

    async def addresses(self, table: RouteTable) -> dict[str, list[str]]:
        """One address for each, kept for as long as it is valid. A slow name holds up no other."""
        hosts = {
            each.host for model in table.models for entry in model.entries for each in entry.backends if each.outside
        }
        self._asked = {host: each for host, each in self._asked.items() if host in hosts}
        self._known = {host: each for host, each in self._known.items() if host in hosts}
        new = []
        for host in hosts:
            at, task = self._asked.get(host, (0.0, None))
            if not task or (
                task.done() and time.monotonic() - at > (_FRESH_SECONDS if self._known.get(host) else _RETRY_SECONDS)
            ):
                self._asked[host] = time.monotonic(), asyncio.create_task(self._resolve(host, table.allows_loopback))
                new += [] if task else [self._asked[host][1]]
        if new:
            await asyncio.wait(new, timeout=_WAIT_SECONDS)
        return dict(self._known)

    async def _resolve(self, host: str, allows_loopback: bool) -> None:
        try:
            found = await _look_up(host)
        except (OSError, UnicodeError) as error:  # The last answer stays.
            log.warning("name does not resolve host=%s error=%s", host, error)
            return
        allowed = [
            each for each in found if not why_forbidden_address(each.partition("%")[0], allows_loopback=allows_loopback)
        ]
        if not allowed:
            log.warning("name resolves only to forbidden addresses host=%s", host)
        kept = [each for each in self._known.get(host, []) if each in allowed]
        self._known[host] = kept or sorted(allowed, key=lambda each: ":" in each)[:1]
