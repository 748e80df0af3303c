"""Opens a real cloud's driver. Its SDK is an extra, and is imported on first need."""

import asyncio
from collections.abc import Mapping

from earmark.clouds.cloud import CloudError, Driver

_EXTRAS = {"EKS": "aws", "GKE": "gcp"}


def _open(provider: str, secret: Mapping[str, bytes] | None, poll_seconds: float) -> Driver:
    try:
        if provider == "EKS":
            from earmark.clouds.aws.driver import Aws

            return Aws(secret, poll_seconds)
        from earmark.clouds.gcp.driver import Google

        return Google(secret, poll_seconds)
    except ModuleNotFoundError as error:
        cure = f"install Earmark with its extra, as in `pip install '.[{_EXTRAS[provider]}]'`"
        raise CloudError("DriverNotInstalled", f"the {provider} driver needs {error.name}: {cure}") from None


async def open_driver(provider: str, secret: Mapping[str, bytes] | None = None, poll_seconds: float = 15) -> Driver:
    """With the data of a Secret, or else the SDK's own credential chain."""
    return await asyncio.to_thread(_open, provider, secret, poll_seconds)
