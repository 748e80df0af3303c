"""Resolves outside backends' names, and drops the addresses that a team must not reach through the gateway."""

import asyncio
import logging
import socket
import ssl
import time
from typing import NamedTuple

import certifi

from earmark.api.origins import why_forbidden_address
from earmark.api.route_table import RouteTable

log = logging.getLogger(__name__)

_FRESH_SECONDS, _RETRY_SECONDS, _WAIT_SECONDS = 30, 5, 1


def trust_file() -> str:
    """Return the path of the system's certificate authorities, or of those in SSL_CERT_FILE."""
    return ssl.get_default_verify_paths().cafile or certifi.where()


async def _look_up(host: str) -> list[str]:
    found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return [str(socket_address[0]) for *_, socket_address in found]


class _Lookup(NamedTuple):
    started: float
    task: asyncio.Task[None]


class Resolver:
    """A cache of the addresses of outside backends, which it refreshes in the background."""

    def __init__(self) -> None:
        self._addresses: dict[str, list[str]] = {}
        self._lookups: dict[str, _Lookup] = {}

    async def addresses(self, table: RouteTable) -> dict[str, list[str]]:
        """Return one address for each outside host in the table, which stays the same for as long as it is valid.

        Only a host's first lookup is waited for, and only briefly, so a slow name holds up no other.
        """
        backends = (backend for model in table.models for entry in model.entries for backend in entry.backends)
        hosts = {backend.host for backend in backends if backend.outside}
        self._lookups = {host: lookup for host, lookup in self._lookups.items() if host in hosts}
        self._addresses = {host: addresses for host, addresses in self._addresses.items() if host in hosts}
        first_lookups = []
        for host in hosts:
            is_new = host not in self._lookups
            if is_new or self._is_due(host):
                task = asyncio.create_task(self._resolve(host, table.allows_loopback))
                self._lookups[host] = _Lookup(time.monotonic(), task)
                if is_new:
                    first_lookups.append(task)
        if first_lookups:
            await asyncio.wait(first_lookups, timeout=_WAIT_SECONDS)
        return dict(self._addresses)

    def _is_due(self, host: str) -> bool:
        lookup = self._lookups[host]
        interval = _FRESH_SECONDS if self._addresses.get(host) else _RETRY_SECONDS
        return lookup.task.done() and time.monotonic() - lookup.started > interval

    async def _resolve(self, host: str, allows_loopback: bool) -> None:
        try:
            found = await _look_up(host)
        except (OSError, UnicodeError) as error:  # The last answer stays.
            log.warning("name does not resolve host=%s error=%s", host, error)
            return
        allowed = [address for address in found if _is_allowed(address, allows_loopback)]
        if not allowed:
            log.warning("name resolves only to forbidden addresses host=%s", host)
        still_valid = [address for address in self._addresses.get(host, []) if address in allowed]
        ipv4_first = sorted(allowed, key=lambda address: ":" in address)
        self._addresses[host] = still_valid or ipv4_first[:1]


def _is_allowed(address: str, allows_loopback: bool) -> bool:
    without_scope = address.partition("%")[0]
    return not why_forbidden_address(without_scope, allows_loopback=allows_loopback)
