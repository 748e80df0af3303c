"""Requests to one API server. Objects are plain JSON; failures become KubeError."""

import asyncio
import contextlib
import random
import re
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Self

import aiohttp
import orjson

from earmark.api.base import Json
from earmark.kube import fence
from earmark.kube.apis import Api, Key, api_for, key_of
from earmark.kube.credentials import Credentials
from earmark.kube.errors import ApiError, ThrottledError, UnreachableError
from earmark.kube.kubeconfig import Kubeconfig

_REQUEST_TIMEOUT = aiohttp.ClientTimeout(total=30, sock_connect=10)
_WATCH_SECONDS = (300, 600)
"""Each watch lasts a random time in this range, or those of a hundred clusters would all be opened again at once."""
_WATCH_TIMEOUT = aiohttp.ClientTimeout(total=max(_WATCH_SECONDS) + 30, sock_connect=10, sock_read=90)
"""Silence may be a connection that died unannounced. Most servers send a bookmark each minute, but none has to."""
_THROTTLED_SECONDS = 10.0
_RETRY_AFTER_SECONDS, _LONGEST_RETRY_AFTER_SECONDS = 1.0, 120.0
"""The wait after a 429 that names none, and the longest that is believed."""
_NOT_YAML = re.compile("[\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]")


class Client:
    """A connection pool to one API server, with the verbs that Earmark uses.

    A request that gets 429 is sent again after the wait that the server asks for, while the waits fit in
    `throttled_seconds`. After that, and at once for a watch, the caller gets a ThrottledError.
    """

    def __init__(
        self, config: Kubeconfig, field_manager: str = "earmark", *, throttled_seconds: float = _THROTTLED_SECONDS
    ) -> None:
        self.config = config
        self._throttled_seconds = throttled_seconds
        self._field_manager = field_manager
        self._credentials = Credentials(config)
        self._session = aiohttp.ClientSession()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._session.close()

    @contextlib.asynccontextmanager
    async def _send(
        self,
        method: str,
        path: str,
        params: dict[str, str] | None = None,
        body: object = None,
        content_type: str = "application/json",
        timeout: aiohttp.ClientTimeout = _REQUEST_TIMEOUT,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        if self._session.closed:
            raise UnreachableError(f"the connection to {self.config.server} was closed")
        credential = await self._credentials.get()
        try:
            for may_renew in (True, False):
                if method != "GET":
                    fence.before_write()
                authorization = {"Authorization": f"Bearer {credential.token}"} if credential.token else {}
                async with self._session.request(
                    method,
                    self.config.server + path,
                    params=params,
                    data=None if body is None else fence.FencedBody(_encoded(body)),
                    headers={"Content-Type": content_type, "User-Agent": self._field_manager} | authorization,
                    ssl=credential.tls,
                    server_hostname=self.config.server_name,
                    proxy=self.config.proxy,
                    timeout=timeout,
                    allow_redirects=False,
                ) as response:
                    if response.status == 401 and may_renew:
                        credential = await self._credentials.get(rejected=credential)
                        continue
                    if response.status >= 300:
                        raise _error(
                            response.status, _status(await response.read()), response.headers.get("Retry-After")
                        )
                    yield response
                    return
        except (aiohttp.ClientError, OSError, orjson.JSONDecodeError) as error:
            _drop_tracebacks(error)
            # Only the cause: aiohttp's own text can hold a request's headers.
            cause = (
                getattr(error, "certificate_error", None) or getattr(error, "strerror", None) or type(error).__name__
            )
            raise UnreachableError(f"cannot reach {self.config.server}: {cause}") from None

    async def request(
        self,
        method: str,
        path: str,
        body: object = None,
        params: dict[str, str] | None = None,
        content_type: str = "application/json",
    ) -> Json:
        seconds_left = self._throttled_seconds
        while True:
            try:
                async with self._send(method, path, params, body, content_type) as response:
                    return dict(orjson.loads(await response.read()))
            except ThrottledError as error:
                seconds_left -= error.retry_after
                if seconds_left < 0:
                    raise
                await asyncio.sleep(error.retry_after)

    async def ping(self) -> None:
        """Raise unless the server is up. One that answers 429 is up, and only busy."""
        with contextlib.suppress(ThrottledError):
            async with self._send("GET", "/readyz", timeout=aiohttp.ClientTimeout(total=10)) as response:
                await response.read()

    async def serves(self, api: Api) -> bool:
        """Return whether the server has this kind."""
        listed = await self._unless_missing("GET", api.path().rpartition("/")[0]) or {}
        return any(resource["name"] == api.plural for resource in listed.get("resources", []))

    async def get(self, api: Api, key: Key) -> Json | None:
        return await self._unless_missing("GET", api.path(*key))

    async def pages(self, api: Api, namespace: str = "", **selectors: str) -> AsyncIterator[tuple[list[Json], str]]:
        """Yield a list page by page, each with the resource version of the whole list."""
        params = selectors | {"limit": "250"}
        type_meta = {"apiVersion": api.api_version, "kind": api.kind}  # A list's items come without it.
        while True:
            page = await self.request("GET", api.path(namespace), params=params)
            yield [type_meta | item for item in page["items"] or []], page["metadata"]["resourceVersion"]
            if not page["metadata"].get("continue"):
                return
            params["continue"] = page["metadata"]["continue"]

    async def list(self, api: Api, namespace: str = "", **selectors: str) -> tuple[list[Json], str]:
        """Return every object, and the resource version to watch from."""
        pages = [page async for page in self.pages(api, namespace, **selectors)]
        return [item for items, _ in pages for item in items], pages[0][1]

    async def current_version(self, api: Api, namespace: str = "", **selectors: str) -> int:
        """Return the resource version that a list would have now, without reading the whole list."""
        page = await self.request("GET", api.path(namespace), params=selectors | {"limit": "1"})
        return int(page["metadata"]["resourceVersion"])

    async def watch(self, api: Api, version: str, namespace: str = "", **selectors: str) -> AsyncGenerator[Json]:
        """Yield the events after a resource version.

        It ends without an error when the server closes it or falls silent. The caller opens the next.
        """
        seconds = random.randint(*_WATCH_SECONDS)
        options = {"watch": "1", "allowWatchBookmarks": "true", "timeoutSeconds": str(seconds)}
        params = selectors | options | {"resourceVersion": version}
        async with contextlib.AsyncExitStack() as stack:
            opening = self._send("GET", api.path(namespace), params, timeout=_WATCH_TIMEOUT)
            try:
                async with asyncio.timeout(_REQUEST_TIMEOUT.total):
                    response = await stack.enter_async_context(opening)
            except TimeoutError:
                raise UnreachableError(f"cannot reach {self.config.server}: a watch was not answered") from None
            stack.enter_context(contextlib.suppress(aiohttp.SocketTimeoutError))
            pending = b""
            # Split bytes, not text: an annotation may hold characters that text routines take for line breaks.
            async for chunk in response.content.iter_any():
                *lines, pending = (pending + chunk).split(b"\n")
                for line in lines:
                    event = orjson.loads(line)
                    if event["type"] == "ERROR":
                        raise _error(event["object"].get("code", 500), event["object"])
                    yield event

    async def create(self, document: Json, *, dry_run: bool = False) -> Json:
        """Store a new object. One of the same name makes this a conflict."""
        namespace = document["metadata"].get("namespace", "")
        params = {"fieldManager": self._field_manager, "fieldValidation": "Strict"}
        params |= {"dryRun": "All"} if dry_run else {}
        return await self.request("POST", api_for(document).path(namespace), document, params)

    async def apply(self, document: Json, subresource: str = "", *, dry_run: bool = False) -> Json:
        """Apply a manifest on the server, taking over any field that another manager set."""
        path = api_for(document).path(*key_of(document), subresource)
        params = {"fieldManager": self._field_manager, "force": "true"} | ({"dryRun": "All"} if dry_run else {})
        return await self.request("PATCH", path, document, params, "application/apply-patch+yaml")

    async def patch(self, api: Api, key: Key, patch: object, subresource: str = "") -> Json | None:
        """Return the patched object, or None if it is gone. A mapping is a merge patch, and a list a JSON patch."""
        content_type = "application/merge-patch+json" if isinstance(patch, dict) else "application/json-patch+json"
        return await self._unless_missing("PATCH", api.path(*key, subresource), patch, content_type)

    async def delete(self, api: Api, key: Key, uid: str | None = None, **options: object) -> Json | None:
        """Delete an object, or return None if it is already gone. With a uid, a newer one of that name is safe."""
        preconditions = {"preconditions": {"uid": uid}} if uid else {}
        return await self._unless_missing("DELETE", api.path(*key), options | preconditions)

    async def _unless_missing(
        self, method: str, path: str, body: object = None, content_type: str = "application/json"
    ) -> Json | None:
        try:
            return await self.request(method, path, body, content_type=content_type)
        except ApiError as error:
            if error.code != 404:
                raise
            return None


def _drop_tracebacks(error: BaseException | None) -> None:
    """Free a failed connection now. Its error's frames hold it in a cycle, with its TLS buffers, for many minutes."""
    while error:
        error.__traceback__ = None
        error = error.__context__


def _encoded(body: object) -> bytes:
    """Encode a body as JSON that is also YAML, as which an apply is read. YAML refuses or folds some characters."""
    return _NOT_YAML.sub(lambda match: f"\\u{ord(match[0]):04x}", orjson.dumps(body).decode()).encode()


def _status(body: bytes) -> Json:
    """Return the Status object in the body of a failure. It is empty if a proxy wrote the body."""
    with contextlib.suppress(ValueError):
        if isinstance(status := orjson.loads(body), dict):
            return status
    return {}


def _error(code: int, status: Json, retry_after: str | None = None) -> ApiError:
    """Return the error for an HTTP status, given the Status object and the Retry-After header that came with it."""
    message = str(status.get("message", f"the API server answered {code}"))
    details = status["details"] if isinstance(status.get("details"), dict) else {}
    # An eviction that a PodDisruptionBudget refuses also gets 429, and that is an answer.
    if code != 429 or any(cause.get("reason") == "DisruptionBudget" for cause in details.get("causes", ())):
        return ApiError(code, message)
    asked = retry_after or str(details.get("retryAfterSeconds", ""))
    seconds = float(asked) if asked.isdecimal() else 0
    return ThrottledError(message, min(seconds or _RETRY_AFTER_SECONDS, _LONGEST_RETRY_AFTER_SECONDS))
