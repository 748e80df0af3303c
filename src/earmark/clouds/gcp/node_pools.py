"""Node pools. Their machines are added and removed on the pool's instance group, as GKE's own autoscaler does."""

import re
from dataclasses import dataclass

from earmark.api.base import Json
from earmark.api.inference_class import InferenceClass
from earmark.api.node_group import NodeGroup
from earmark.clouds.cloud import CloudError, Instance
from earmark.clouds.gcp import pool
from earmark.clouds.gcp.failures import sort
from earmark.clouds.gcp.operations import Operations
from earmark.clouds.gcp.reservations import consumed_by
from earmark.clouds.gcp.site import CLUSTERS, Site, troubles
from earmark.clouds.ownership import GROUP_TAG, is_ours, owned_name, require_ours, tags_of
from earmark.inventory.compute_engine import last

_MANAGERS = "compute.instanceGroupManagers"
_LEAVING = ("DELETING", "ABANDONING")


def _errors(managed: Json) -> list[Json]:
    """Why a machine that does not exist could not be launched."""
    return [] if managed.get("instanceStatus") else managed.get("lastAttempt", {}).get("errors", {}).get("errors", [])


@dataclass(frozen=True)
class NodePool:
    site: Site
    operations: Operations
    group: NodeGroup

    @property
    def _name(self) -> str:
        return owned_name(self.site.cluster, self.group.name, limit=39)

    @property
    def _path(self) -> str:
        return f"{self.site.path}/nodePools/{self._name}"

    async def _describe(self) -> Json | None:
        return await self.site.google.find(f"{CLUSTERS}.nodePools.get", name=self._path)

    async def _start(self, verb: str, **params: object) -> None:
        await self.operations.start(self.site, self._path, f"nodePools.{verb}", **params)

    async def ensure(self, of_class: InferenceClass) -> bool:
        if (found := await self._describe()) is None:
            reservation, tags = await self._reservation(), tags_of(self.site.cluster, self.group)
            body = pool.node_pool(self._name, await self._zone(), self.group, of_class, reservation, tags)
            await self._start("create", parent=self.site.path, body={"nodePool": body})
            return False
        require_ours(self.site.cluster, f"node pool {self._name}", found["config"].get("resourceLabels"))
        if found["status"] == "ERROR" and not await self.instances():
            await self._start("delete", name=self._path)
            raise CloudError(sort(troubles(found)), f"node pool {self._name} failed: {troubles(found)}")
        if found["status"] == "RUNNING" and (change := pool.change(found, self.group, of_class)):
            await self._start("update", name=self._path, body=change)
        return found["status"] not in ("PROVISIONING", "STOPPING")

    async def _reservation(self) -> Json | None:
        if not self.group.spec.reservation:
            return None
        *owner, zone, name = self.group.spec.reservation.id.split("/")
        project = owner[0] if owner else self.site.project
        return await self.site.google.call("compute.reservations.get", project=project, zone=zone, reservation=name)

    async def _zone(self) -> str:
        """Only one, since a pool's size counts in each of its zones."""
        site, spec = self.site, self.group.spec
        if spec.zone:
            return spec.zone
        offered = await site.google.in_region(
            "machineTypes", site.project, site.region, filter=f'name="{spec.instance_type}"'
        )
        if not offered:
            raise CloudError("Refused", f"no zone of {site.region} offers {spec.instance_type}")
        return min(last(each["zone"]) for each in offered)

    async def _managed(self) -> tuple[Json, list[Json]] | None:
        """How to name its instance group in a call, and the machines that it has or is trying to launch."""
        found = await self._describe()
        if not (found and found.get("instanceGroupUrls")):
            return None
        ((project, zone, name),) = re.findall(
            r"projects/([^/]+)/zones/([^/]+)/[^/]+/([^/]+)", found["instanceGroupUrls"][0]
        )
        which = {"project": project, "zone": zone, "instanceGroupManager": name}
        managed = await self.site.google.every(f"{_MANAGERS}.listManagedInstances", "managedInstances", **which)
        return which, [each for each in managed if each.get("currentAction") not in _LEAVING]

    async def instances(self) -> list[Instance]:
        if not (found := await self._managed()) or not found[1]:
            return []
        (which, managed), labelled = found, f'labels.{GROUP_TAG}="{self.group.name}"'
        place = {"project": which["project"], "zone": which["zone"]}
        listed = await self.site.google.every("compute.instances.list", "items", **place, filter=labelled)
        names = {last(each["instance"]) for each in managed}
        return [Instance(each["name"], each["name"], self._sits_in(each)) for each in listed if each["name"] in names]

    def _sits_in(self, instance: Json) -> str | None:
        if (place := consumed_by(instance)) is None:
            return None
        targeted = self.group.spec.reservation
        if targeted and targeted.id.split("/")[-2:] == [place.zone, place.name]:
            return targeted.id
        return "/".join(place[1:] if place.project == self.site.project or place.project.isdecimal() else place)

    async def resize(self, size: int) -> None:
        if (found := await self._managed()) is None:
            if size:
                raise CloudError("Gone", f"node group {self.group.name} does not exist")
            return
        which, managed = found
        failing = [each for each in managed if _errors(each)]
        if size > len(managed):
            # Machines that it is about to launch may not be listed yet, and a lower target would remove some.
            if size > (await self.site.google.call(f"{_MANAGERS}.get", **which))["targetSize"]:
                await self.site.google.call(f"{_MANAGERS}.resize", **which, size=size)
        elif withdrawn := failing[: len(managed) - size]:
            await self._delete(which, withdrawn)
        if failing and size > len(managed) - len(failing):
            text = "; ".join(f"{each.get('code')}: {each.get('message')}" for each in _errors(failing[0]))
            raise CloudError(sort(text), text)

    async def remove(self, instance: Instance) -> None:
        which, managed = await self._managed() or ({}, [])
        if chosen := [each for each in managed if last(each["instance"]) == instance.id]:
            await self._delete(which, chosen)

    async def _delete(self, which: Json, managed: list[Json]) -> None:
        """It lowers the group's size too."""
        names = [f"zones/{which['zone']}/instances/{last(each['instance'])}" for each in managed]
        body = {"instances": names, "skipInstancesOnValidationError": True}
        await self.site.google.call(f"{_MANAGERS}.deleteInstances", **which, body=body)

    async def delete(self) -> bool:
        found = await self._describe()
        if found is None or not is_ours(self.site.cluster, found["config"].get("resourceLabels")):
            return True
        if found["status"] != "STOPPING":
            await self._start("delete", name=self._path)
        return False
