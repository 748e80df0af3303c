"""The node agent's third job: a folder for each claim of the simulated storage class."""

import shutil
from pathlib import Path

from earmark import processes
from earmark.api import labels
from earmark.api.base import Json
from earmark.api.core import annotations_of, labels_of
from earmark.clouds.simulated import PROVISIONER
from earmark.kube import apis
from earmark.kube.apis import Key, key_of
from earmark.kube.client import Client
from earmark.kube.informer import Informer
from earmark.kube.queue import WorkQueue
from earmark.local.kubernetes import Site

_SELECTED_NODE = "volume.kubernetes.io/selected-node"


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
        elif PROVISIONER in annotations_of(claim).values() and not claim["spec"].get("volumeName"):
            folder_of(site, key).mkdir(parents=True, exist_ok=True)
            await client.apply(_volume(claim, folder_of(site, key), await _zone_for(client, claim)))

    async with processes.background(claims.run()):
        await queue.run(reconcile)


async def _zone_for(client: Client, claim: Json) -> str | None:
    """Return the zone of a disk, which is that of the node that the scheduler chose. A shared filesystem has none."""
    node_name = annotations_of(claim).get(_SELECTED_NODE)
    if not node_name or "ReadWriteMany" in claim["spec"]["accessModes"]:
        return None
    node = await client.get(apis.NODES, ("", node_name))
    return labels_of(node).get(labels.ZONE) if node else None


def _volume(claim: Json, folder: Path, zone: str | None) -> Json:
    spec = {field: claim["spec"][field] for field in ("accessModes", "storageClassName")}
    spec |= {"capacity": claim["spec"]["resources"]["requests"], "hostPath": {"path": str(folder)}}
    spec["claimRef"] = {field: claim["metadata"][field] for field in ("namespace", "name", "uid")}
    if zone:
        in_zone = {"matchExpressions": [{"key": labels.ZONE, "operator": "In", "values": [zone]}]}
        spec["nodeAffinity"] = {"required": {"nodeSelectorTerms": [in_zone]}}
    return apis.VOLUMES.new(("", f"volume-{claim['metadata']['uid']}"), spec=spec)
