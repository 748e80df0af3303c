"""A cloud driver for each set of credentials, made again when their Secret changes."""

import base64

from earmark.api import labels
from earmark.api.base import Json
from earmark.api.inference_cluster import DEFAULT_CREDENTIALS
from earmark.clouds.cloud import Cloud, CloudError
from earmark.clouds.drivers import open_driver
from earmark.clouds.recent import Recent
from earmark.kube import apis
from earmark.kube.client import Client

_REREAD_SECONDS = 10


class Drivers:
    def __init__(self, client: Client, poll_seconds: float) -> None:
        self._client, self._poll_seconds = client, poll_seconds
        self._recent = Recent[Cloud](_REREAD_SECONDS)
        self._open: dict[tuple[str, str], tuple[Json | None, Cloud]] = {}

    async def __call__(self, provider: str, credentials: str) -> Cloud:
        return await self._recent.get((provider, credentials), lambda: self._current(provider, credentials))

    async def _current(self, provider: str, name: str) -> Cloud:
        where = f"Secret {labels.SYSTEM_NAMESPACE}/{name}"
        secret = await self._client.get(apis.SECRETS, (labels.SYSTEM_NAMESPACE, name))
        if secret is None and name != DEFAULT_CREDENTIALS:
            raise CloudError("NoCredentials", f"{where}, which credentials.name names, does not exist")
        data = secret and secret.get("data", {})
        if (provider, name) not in self._open or self._open[provider, name][0] != data:
            decoded = None if data is None else {key: base64.b64decode(value) for key, value in data.items()}
            try:
                self._open[provider, name] = data, await open_driver(provider, decoded, self._poll_seconds)
            except CloudError as error:
                raise CloudError(error.kind, f"{where}: {error}") if error.kind == "NoCredentials" else error from None
        return self._open[provider, name][1]
