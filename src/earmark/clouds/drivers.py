"""Opens a real cloud's driver. Its SDK is an extra, and is imported on first need."""

import asyncio
import pkgutil
from collections.abc import Mapping

from earmark.api.providers import PROVIDERS, CloudProvider
from earmark.clouds.cloud import CloudError, Driver


def _open(provider: CloudProvider, secret: Mapping[str, bytes] | None, poll_seconds: float) -> Driver:
    try:
        driver: Driver = pkgutil.resolve_name(provider.driver)(secret, poll_seconds)
    except ModuleNotFoundError as error:
        cure = f"install Earmark with its extra, as in `pip install '.[{provider.cloud}]'`"
        raise CloudError("DriverNotInstalled", f"the {provider.name} driver needs {error.name}: {cure}") from None
    return driver


async def open_driver(provider: str, secret: Mapping[str, bytes] | None = None, poll_seconds: float = 15) -> Driver:
    """Return the provider's driver. It signs in with the data of a Secret, or else by the SDK's own credentials."""
    return await asyncio.to_thread(_open, PROVIDERS[provider], secret, poll_seconds)
