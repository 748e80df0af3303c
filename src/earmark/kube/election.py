"""One leader at a time, by a Lease. No two machines' clocks are ever compared.

A leader counts its term from before it asks to renew, and gives up at three quarters of the lease. A rival counts a
whole lease from after it saw the last change. The quarter between is for writes that are still on their way.
"""

import asyncio
import contextlib
import logging
import threading
import time
from collections.abc import Awaitable, Coroutine
from datetime import UTC, datetime
from typing import Self, TypeVar

from earmark.api.base import Json
from earmark.kube import apis
from earmark.kube.apis import Key
from earmark.kube.client import Client
from earmark.kube.errors import ApiError, KubeError
from earmark.kube.kubeconfig import Kubeconfig

log = logging.getLogger(__name__)

T = TypeVar("T")

_TERM, _RENEW_EVERY, _LOOK_EVERY = 3 / 4, 1 / 6, 1 / 12
_RELEASE_SECONDS = 2


def _holder(lease: Json | None) -> str:
    return str((lease or {}).get("spec", {}).get("holderIdentity") or "")


class Election:
    """It has a thread and connections of its own, so that no backlog of work can cost the lead."""

    def __init__(self, config: Kubeconfig, key: Key, identity: str, seconds: int) -> None:
        self._config, self._key, self.identity, self._seconds = config, key, identity, seconds
        self._loop = asyncio.new_event_loop()
        self._term_ends = 0.0
        self._seen: Json | None = None
        self._free_at = 0.0

    def leads(self) -> bool:
        return time.monotonic() < self._term_ends

    async def __aenter__(self) -> Self:
        async def connect() -> Client:
            return Client(self._config)

        threading.Thread(target=self._loop.run_forever, name="election", daemon=True).start()
        self._client = await self._aside(connect())
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._aside(self._resign())
        await self._aside(self._client.close())
        self._loop.call_soon_threadsafe(self._loop.stop)

    def _aside(self, work: Coroutine[None, None, T]) -> Awaitable[T]:
        return asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, self._loop))

    async def win(self) -> Awaitable[None]:
        """Gives what finishes when the lead is lost."""
        await self._aside(self._win())
        return self._aside(self._keep())

    async def _win(self) -> None:
        said = ""
        while True:
            try:
                async with asyncio.timeout(self._seconds):
                    if await self._claim() and self.leads():
                        return
            except (KubeError, TimeoutError) as error:
                if said != (said := str(error)):
                    log.warning("lease cannot be read or taken error=%s", said or "no answer")
            await asyncio.sleep(self._seconds * _LOOK_EVERY)

    async def _keep(self) -> None:
        """A term that has run out is never taken up again."""
        pause = _RENEW_EVERY
        while self.leads():
            with contextlib.suppress(KubeError, TimeoutError):
                async with asyncio.timeout_at(self._term_ends):
                    await asyncio.sleep(self._seconds * pause)
                    pause = _LOOK_EVERY
                    if self.leads() and await self._claim():
                        pause = _RENEW_EVERY

    async def _resign(self) -> None:
        """Lets the next leader start after a second, where it would wait out the lease."""
        for each in asyncio.all_tasks() - {asyncio.current_task()}:
            each.cancel()
        led, self._term_ends = self.leads(), 0.0
        with contextlib.suppress(KubeError, TimeoutError):
            async with asyncio.timeout(_RELEASE_SECONDS):
                if led and _holder(lease := await self._client.get(apis.LEASES, self._key)) == self.identity:
                    await self._write(lease, 1)

    async def _claim(self) -> bool:
        lease = await self._client.get(apis.LEASES, self._key)
        if lease != self._seen:
            last, self._seen = lease or self._seen or {}, lease  # Its holder may not know yet that it was deleted.
            wait = last.get("spec", {}).get("leaseDurationSeconds", self._seconds) * (_holder(last) != self.identity)
            self._free_at = time.monotonic() + wait
        if (asked := time.monotonic()) < self._free_at:
            self._term_ends = 0.0
            return False
        try:
            self._seen = await self._write(lease, self._seconds)
        except ApiError as error:
            if error.is_conflict:
                return False
            raise
        self._term_ends = asked + self._seconds * _TERM
        return True

    async def _write(self, lease: Json | None, seconds: int) -> Json:
        now, spec = f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%S.%fZ}", (lease or {}).get("spec", {})
        if _holder(lease) != self.identity:
            spec = {
                "holderIdentity": self.identity,
                "acquireTime": now,
                "leaseTransitions": spec.get("leaseTransitions", -1) + 1,
            }
        document = (lease or apis.LEASES.new(self._key)) | {
            "spec": spec | {"renewTime": now, "leaseDurationSeconds": seconds}
        }
        if lease is None:
            return await self._client.request("POST", apis.LEASES.path(self._key[0]), document)
        return await self._client.request("PUT", apis.LEASES.path(*self._key), document)
