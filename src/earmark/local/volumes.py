"""The node agent's third job: a folder for each claim of the simulated storage class."""

import shutil
from pathlib import Path

from earmark import processes
from earmark.api.base import Json
from earmark.clouds.simulated import PROVISIONER
from earmark.kube import apis
from earmark.kube.apis import Key, key_of
from earmark.kube.client import Client
from earmark.kube.informer import Informer
from earmark.kube.queue import WorkQueue
from earmark.local.kubernetes import Site


def folder_of(site: Site, claim: Key) -> Path:
    """Return the folder that holds the claim's files."""
    return site.folder / "volumes" / "_".join(claim)


async def provide_volumes(client: Client, site: Site) -> None:
    """Give each claim a folder and a PersistentVolume, and delete the folder with the claim, until cancelled."""
    claims = Informer(client, apis.VOLUME_CLAIMS)
    queue = WorkQueue[Key]("volumes")
    claims.on_object(lambda claim: queue.add(key_of(claim)))

    async def reconcile(key: Key) -> None:
        if (claim := claims.objects.get(key)) is None:
            shutil.rmtree(folder_of(site, key), ignore_errors=True)
        elif PROVISIONER in claim["metadata"].get("annotations", {}).values() and not claim["spec"].get("volumeName"):
            folder_of(site, key).mkdir(parents=True, exist_ok=True)
            await client.apply(_volume(claim, folder_of(site, key)))

    async with processes.background(claims.run()):
        await queue.run(reconcile)


def _volume(claim: Json, folder: Path) -> Json:
    spec = {field: claim["spec"][field] for field in ("accessModes", "storageClassName")}
    spec |= {"capacity": claim["spec"]["resources"]["requests"], "hostPath": {"path": str(folder)}}
    spec["claimRef"] = {field: claim["metadata"][field] for field in ("namespace", "name", "uid")}
    return apis.VOLUMES.new(("", f"volume-{claim['metadata']['uid']}"), spec=spec)
