"""Puts a scenario's objects into a workload cluster, and reads what the scheduler has made of its pods."""

import asyncio

from earmark.api.core import condition_of
from earmark.kube import apis
from earmark.kube.apis import key_of
from earmark.local.nodes import SYSTEM_NODE, device_class
from tests.driving import until
from tests.fleet.differential.scenarios import GPU_DRIVER


def name_of(document):
    return document["metadata"]["name"]


def refusal_of(pod):
    """Return why the scheduler could not bind a pod, or None if it has bound it or has not tried."""
    scheduled = condition_of(pod, "PodScheduled")
    return scheduled["message"] if scheduled.get("reason") == "Unschedulable" else None


class Cluster:
    """A workload cluster that holds one scenario at a time."""

    def __init__(self, client):
        self.client = client

    async def items(self, api, *fields):
        """List the objects that match the field selectors, apart from Earmark's own."""
        fields += ("metadata.namespace!=modelplane-system",) if api in (apis.PODS, apis.DAEMON_SETS) else ()
        return (await self.client.list(api, fieldSelector=",".join(fields)))[0]

    async def nodes(self):
        return {name_of(node): node for node in await self.items(apis.NODES) if name_of(node) != SYSTEM_NODE}

    async def create(self, documents):
        return [await self.client.create(document) for document in documents]

    async def delete(self, api, documents):
        await asyncio.gather(*(self.client.delete(api, key_of(found), gracePeriodSeconds=0) for found in documents))

    async def prepare(self, scenario):
        """Create what the pods refer to, and wait until the cluster's controllers have acted on it."""
        await self.client.apply(device_class(GPU_DRIVER, GPU_DRIVER))
        claims = [found for found in scenario.referenced if found["kind"] == "PersistentVolumeClaim"]
        await self.create([*scenario.namespaces, *(found for found in scenario.referenced if found not in claims)])
        # A claim that the volume controller sees before its volume waits for the next resync, which takes 15 seconds.
        await self._until_none(apis.VOLUMES, lambda volume: volume["status"]["phase"] == "Pending")
        await self.create(claims)
        await self._until_none(
            apis.VOLUME_CLAIMS, lambda claim: "volumeName" in claim["spec"] and claim["status"]["phase"] == "Pending"
        )
        for namespace in map(name_of, scenario.namespaces):
            await until(
                lambda namespace=namespace: self.client.get(apis.SERVICE_ACCOUNTS, (namespace, "default")), bool
            )

    async def _until_none(self, api, is_waiting):
        await until(lambda: self.items(api), lambda found: not any(map(is_waiting, found)))

    async def tried(self):
        """Wait until the scheduler has tried every pod, and return those that it has not bound."""
        return await until(lambda: self.items(apis.PODS, "spec.nodeName="), lambda pods: all(map(refusal_of, pods)))

    async def clear(self):
        """Delete every DaemonSet and pod, and wait until the Nodes have gone too."""
        await self.delete(apis.DAEMON_SETS, await self.items(apis.DAEMON_SETS))

        async def left():
            await self.delete(apis.PODS, pods := await self.items(apis.PODS))
            return list(map(name_of, pods)) or list(await self.nodes())

        await until(left, lambda names: not names)
