"""Opens the drivers of real clouds, with the credentials that are stored on the control plane."""

import base64
from typing import NamedTuple

from earmark.api import labels
from earmark.api.base import Json
from earmark.api.inference_cluster import DEFAULT_CREDENTIALS
from earmark.clouds.cloud import Cloud, CloudError
from earmark.clouds.drivers import open_driver
from earmark.clouds.recent import Recent
from earmark.kube import apis
from earmark.kube.client import Client

_REREAD_SECONDS = 10


class _Opened(NamedTuple):
    secret_data: Json | None
    """None if the driver uses the process's own credentials."""
    driver: Cloud


class Drivers:
    """A function from a provider and a Secret's name to a driver, which is made again when that Secret changes."""

    def __init__(self, client: Client, poll_seconds: float) -> None:
        self._client = client
        self._poll_seconds = poll_seconds
        self._recent = Recent[Cloud](_REREAD_SECONDS)
        self._opened: dict[tuple[str, str], _Opened] = {}

    async def __call__(self, provider: str, credentials: str) -> Cloud:
        return await self._recent.get((provider, credentials), lambda: self._current(provider, credentials))

    async def _current(self, provider: str, name: str) -> Cloud:
        where = f"Secret {labels.SYSTEM_NAMESPACE}/{name}"
        secret = await self._client.get(apis.SECRETS, (labels.SYSTEM_NAMESPACE, name))
        if secret is None and name != DEFAULT_CREDENTIALS:
            raise CloudError("NoCredentials", f"{where}, which credentials.name names, does not exist")
        data = secret.get("data", {}) if secret else None
        opened = self._opened.get((provider, name))
        if opened and opened.secret_data == data:
            return opened.driver
        decoded = None if data is None else {key: base64.b64decode(value) for key, value in data.items()}
        try:
            driver = await open_driver(provider, decoded, self._poll_seconds)
        except CloudError as error:
            if error.kind == "NoCredentials":
                raise CloudError(error.kind, f"{where}: {error}") from None
            raise
        self._opened[provider, name] = _Opened(data, driver)
        return driver
