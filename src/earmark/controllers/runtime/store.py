"""The control plane's objects with its Secrets, and the few ways in which controllers change them."""

import base64
from collections.abc import Iterable

from earmark.api import labels
from earmark.api.base import Condition, Json, Resource
from earmark.api.inference_cluster import InferenceCluster
from earmark.api.kinds import Stored, kind_of
from earmark.controllers.runtime.clock import SYSTEM_CLOCK, Clock
from earmark.kube import apis
from earmark.kube.client import Client
from earmark.kube.informer import Informer
from earmark.kube.objects import Objects

_NOT_FOR_PODS = "type!=helm.sh/release.v1,type!=kubernetes.io/service-account-token"


class Store(Objects):
    def __init__(self, client: Client, clock: Clock = SYSTEM_CLOCK) -> None:
        super().__init__(client)
        self.clock = clock
        self.secrets = Informer(client, apis.SECRETS, fieldSelector=_NOT_FOR_PODS)
        self.config_maps = Informer(client, apis.CONFIG_MAPS)

    @property
    def caches(self) -> list[Informer]:
        return [*self.informers.values(), self.secrets, self.config_maps]

    def secret(self, namespace: str, name: str) -> dict[str, str] | None:
        """Its values as text."""
        found = self.secrets.objects.get((namespace, name))
        return found and {
            key: base64.b64decode(each).decode(errors="replace") for key, each in (found.get("data") or {}).items()
        }

    def clusters_in(self, provider: str, region: str | None) -> list[InferenceCluster]:
        here = (each for each in self.all(InferenceCluster) if each.spec.cluster.source == provider)
        return sorted((each for each in here if each.spec.cluster.region == region), key=lambda each: each.name)

    async def apply(self, kind: type[Resource], document: Json) -> None:
        self.informers[kind].remember(await self.client.apply(document))

    async def patch(self, stored: Stored, patch: object, subresource: str = "") -> None:
        informer = self.informers[kind_of(stored)]
        informer.remember(await self.client.patch(informer.api, stored.key, patch, subresource))

    async def delete(self, stored: Stored) -> None:
        informer = self.informers[kind_of(stored)]
        if not stored.deleting:
            informer.remember(await self.client.delete(informer.api, stored.key, stored.uid))

    async def add_finalizer(self, stored: Stored) -> None:
        """Make its deletion wait for `remove_finalizer`."""
        if not stored.deleting:
            await self._set_finalizer(stored, held=True)

    async def remove_finalizer(self, stored: Stored) -> None:
        await self._set_finalizer(stored, held=False)

    async def _set_finalizer(self, stored: Stored, *, held: bool) -> None:
        if (document := self.document(stored)) is None:
            return
        metadata = document["metadata"]
        if (labels.FINALIZER in metadata.get("finalizers", [])) != held:
            others = [each for each in metadata.get("finalizers", []) if each != labels.FINALIZER]
            finalizers = [*others, labels.FINALIZER] if held else others
            await self.patch(
                stored, {"metadata": {"finalizers": finalizers, "resourceVersion": metadata["resourceVersion"]}}
            )

    async def report(self, stored: Stored, conditions: Iterable[Condition], fields: Json | None = None) -> None:
        """Write the status if it differs. Without `fields`, only the conditions given change."""
        if (document := self.document(stored)) is None:
            return
        old = document.get("status", {})
        before = {each.get("type"): each for each in old.get("conditions", [])}
        now = f"{self.clock.now():%Y-%m-%dT%H:%M:%SZ}"
        merged = dict(before) if fields is None else {}
        for each in conditions:
            previous = before.get(each.type, {})
            since = previous.get("lastTransitionTime", now) if previous.get("status") == each.status else now
            merged[each.type] = each.dump() | {"lastTransitionTime": since, "observedGeneration": stored.generation}
        status = (old if fields is None else fields) | {"conditions": list(merged.values())}
        if status != old:
            same_object = {"op": "test", "path": "/metadata/uid", "value": stored.uid}
            await self.patch(stored, [same_object, {"op": "add", "path": "/status", "value": status}], "status")
