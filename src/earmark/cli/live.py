"""Reading a running control plane: the local fleet's, or the one that a kubeconfig names."""

import asyncio
from pathlib import Path
from typing import NamedTuple

from earmark.api.kinds import KINDS, Stored, parse_stored
from earmark.errors import EarmarkError
from earmark.kube import kubeconfig
from earmark.kube.apis import api_of
from earmark.kube.client import Client
from earmark.kube.errors import ApiError
from earmark.kube.newer_kinds import INSTALL_CRDS, left_out_warning
from earmark.local.home import Home
from earmark.local.lifecycle import control_plane


def config_of(path: Path | None) -> kubeconfig.Kubeconfig:
    """Return the kubeconfig at the path, or without a path the local fleet's."""
    return kubeconfig.load(path) if path else control_plane(Home.default())


class Listing(NamedTuple):
    """A control plane's objects, and a warning for each kind that had to be left out."""

    objects: list[Stored]
    warnings: list[str]


def read_control_plane(path: Path | None) -> Listing:
    """Return every object of Earmark's kinds that the control plane serves to this user."""
    try:
        return asyncio.run(_list_all(config_of(path)))
    except ApiError as error:
        if error.code != 404:
            raise
        raise EarmarkError(f"the CRDs are not installed; {INSTALL_CRDS}") from None


def read_objects(path: Path | None) -> list[Stored]:
    """Return the objects alone, for a control plane that is known to serve every kind."""
    return read_control_plane(path).objects


async def _list_all(config: kubeconfig.Kubeconfig) -> Listing:
    listing = Listing([], [])
    async with Client(config) as client:
        for kind in KINDS:
            try:
                documents, _ = await client.list(api_of(kind))
            except ApiError as error:
                if not (warning := left_out_warning(kind, error.code)):
                    raise
                listing.warnings.append(warning)
            else:
                listing.objects.extend(parse_stored(kind, document) for document in documents)
    return listing
