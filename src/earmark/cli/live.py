"""Reading a running control plane: the local fleet's, or the one that a kubeconfig names."""

import asyncio
from pathlib import Path

from earmark.api.capacity_quota import CapacityQuota
from earmark.api.kinds import KINDS, Stored, parse_stored
from earmark.errors import EarmarkError
from earmark.kube import kubeconfig
from earmark.kube.apis import api_of
from earmark.kube.client import Client
from earmark.kube.errors import ApiError
from earmark.local.home import Home
from earmark.local.lifecycle import control_plane


def config_of(path: Path | None) -> kubeconfig.Kubeconfig:
    """Return the kubeconfig at the path, or without a path the local fleet's."""
    return kubeconfig.load(path) if path else control_plane(Home.default())


def read_objects(path: Path | None) -> list[Stored]:
    """Return every object of Earmark's kinds on the control plane."""
    try:
        return asyncio.run(_list_all(config_of(path)))
    except ApiError as error:
        if error.code != 404:
            raise
        raise EarmarkError(
            "the CRDs are not installed; run `earmark crds | kubectl apply --server-side -f -`"
        ) from None


async def _list_all(config: kubeconfig.Kubeconfig) -> list[Stored]:
    objects: list[Stored] = []
    async with Client(config) as client:
        for kind in KINDS:
            if kind is CapacityQuota and not await client.serves(api_of(kind)):  # It runs an earlier release.
                continue
            documents, _ = await client.list(api_of(kind))
            objects += [parse_stored(kind, document) for document in documents]
    return objects
