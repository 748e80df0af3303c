"""ModelCaches: staged on every cluster that they select, and kept for as long as a replica uses them."""

import asyncio
import contextlib
from operator import attrgetter

from earmark.api import labels
from earmark.api.base import Json, condition
from earmark.api.core import annotations_of, is_deleting, labels_of
from earmark.api.inference_cluster import InferenceCluster
from earmark.api.kinds import Stored, only
from earmark.api.model_cache import CacheOnCluster, CachePhase, ModelCache
from earmark.api.model_replica import ModelReplica
from earmark.clouds.cloud import CloudError
from earmark.controllers.runtime.clouds import Clouds
from earmark.controllers.runtime.conditions import with_ready
from earmark.controllers.runtime.connections import Connection, Connections
from earmark.controllers.runtime.controller import RECHECK_SECONDS, Controller
from earmark.controllers.runtime.in_use import deletion_blocked
from earmark.controllers.runtime.store import Store
from earmark.kube import apis
from earmark.kube.apis import Key, key_of
from earmark.kube.errors import KubeError
from earmark.planner.refusals import plural
from earmark.workloads import caches
from earmark.workloads.engines import namespace_for
from earmark.workloads.proxies import ProxySettings


class Caches(Controller):
    name = "Caches"

    def __init__(self, store: Store, connections: Connections, clouds: Clouds, proxy_settings: ProxySettings) -> None:
        super().__init__()
        self.store = store
        self.connections = connections
        self.clouds = clouds
        self.proxy_settings = proxy_settings
        self.store.on([ModelCache], lambda each: self.queue.add(each.key))
        self.store.on([InferenceCluster], lambda _: self._add_all())
        self.store.on([ModelReplica], self._user_changed)
        self.store.secrets.on_object(lambda each: self._add_all(key_of(each)[0]))
        self.connections.on([apis.JOBS, apis.VOLUME_CLAIMS, apis.PODS], self._part_changed)

    def _add_all(self, namespace: str | None = None) -> None:
        for each in self.store.everything(ModelCache):
            if namespace in (None, each.namespace):
                self.queue.add(each.key)

    def _user_changed(self, replica: Stored) -> None:
        if isinstance(replica, ModelReplica) and replica.spec.model_cache_ref:
            self.queue.add((replica.namespace, replica.spec.model_cache_ref.name))

    def _part_changed(self, _: str, document: Json) -> None:
        if labels.CACHE in labels_of(document):
            self.queue.add(
                (labels_of(document).get(labels.NAMESPACE, ""), annotations_of(document).get(labels.OWNER, ""))
            )

    async def reconcile(self, key: Key) -> float | None:
        if (cache := self.store.get(ModelCache, key)) is None:
            return None
        await self.store.add_finalizer(cache)
        replicas = only(
            ModelReplica, (each for each in self.store.everything(ModelReplica) if each.namespace == key[0])
        )
        users = [
            each for each in replicas if each.spec.model_cache_ref and each.spec.model_cache_ref.name == cache.name
        ]
        auth = cache.spec.hugging_face.auth_secret if cache.spec.hugging_face else None
        token = (self.store.secret(cache.namespace, auth.name) or {}).get(auth.key) if auth else None
        missing = f"Secret {auth.name} with key {auth.key} is not in this namespace" if auth and not token else None
        used, clusters = (
            {each.spec.cluster_name for each in users},
            sorted(self.store.all(InferenceCluster), key=attrgetter("name")),
        )
        outcomes = await asyncio.gather(
            *(self._on(cache, each, each.name in used, token, missing) for each in clusters)
        )
        found = [
            CacheOnCluster(name=cluster.name, phase=outcome[0], message=outcome[1] or None)
            for cluster, outcome in zip(clusters, outcomes, strict=True)
            if outcome
        ]
        if cache.deleting and not users and not found:
            await self.store.remove_finalizer(cache)
            return None
        await self._report(cache, found, missing, len(users))
        return RECHECK_SECONDS * 5 if any(each.phase == "Pending" for each in found) else None

    async def _on(
        self, cache: ModelCache, cluster: InferenceCluster, is_used: bool, token: str | None, missing: str | None
    ) -> tuple[CachePhase, str] | None:
        """None if it is not on the cluster, and is not to be."""
        connection = self.connections.get(cluster.name)
        if is_used or (cache.selects(cluster) and not (cache.deleting or cluster.deleting)):
            return await self._stage(cache, cluster, connection, token, missing)
        if connection:
            with contextlib.suppress(KubeError):
                await self._remove(cache, connection, keep=None)
                return None
        is_left = cache.phase_on(cluster.name) and not cluster.deleting
        return ("Pending", "to be removed once it is reached") if is_left else None

    async def _stage(
        self,
        cache: ModelCache,
        cluster: InferenceCluster,
        connection: Connection | None,
        token: str | None,
        missing: str | None,
    ) -> tuple[CachePhase, str]:
        if connection is None:
            return cache.phase_on(cluster.name) or "Pending", "the cluster cannot be reached"
        namespace, name = labels.workload_namespace(cache.namespace), caches.job_name(cache, token)
        jobs = self._parts(cache, connection, apis.JOBS)
        same = (each for each in jobs if annotations_of(each).get(labels.REVISION) == caches.job_name(cache, None))
        # Weights that are there need no token, and no second download when it changes.
        job = next((each for each in same if key_of(each)[1] == name or caches.progress(each, [])[0] == "Ready"), None)
        claim = connection.get(apis.VOLUME_CLAIMS, (namespace, caches.claim_name(cache.name)))
        if job and claim and not is_deleting(claim):
            pods = connection.labelled(apis.PODS, "batch.kubernetes.io/controller-uid", job["metadata"]["uid"])
            return caches.progress(job, pods)
        if missing:
            return "Pending", missing
        try:
            await self._remove(cache, connection, keep=claim or {})
            if job or (claim and is_deleting(claim)):
                return "Pending", "its claim was deleted, and will be made again"
            if not claim and (storage_class := await self._storage_class(cluster, connection)) is None:
                return "Pending", "the cluster's storage is being set up"
            document = caches.job(cache, name, self.proxy_settings.image)
            document["metadata"]["annotations"] = annotations_of(document) | {
                labels.REVISION: caches.job_name(cache, None)
            }
            made = [] if claim else [caches.claim(cache, storage_class or "")]
            await connection.apply(
                [namespace_for(cache.namespace), *made, *caches.permissions(*cache.key, name), document]
            )
        except (CloudError, KubeError) as error:
            return "Pending", str(error)
        return "Pending", "its Job is starting"

    async def _storage_class(self, cluster: InferenceCluster, connection: Connection) -> str | None:
        cloud = await self.clouds.of_cluster(cluster)
        if cluster.own_storage_class or cloud is None:
            return cluster.own_storage_class
        if (driver := await cloud.ensure_storage(cluster)) is None:
            return None
        await connection.apply([caches.storage_class(driver)])
        return caches.STORAGE_CLASS

    def _parts(self, cache: ModelCache, connection: Connection, api: apis.Api) -> list[Json]:
        found = connection.labelled(api, labels.CACHE, caches.claim_name(cache.name))
        return [each for each in found if key_of(each)[0] == labels.workload_namespace(cache.namespace)]

    async def _remove(self, cache: ModelCache, connection: Connection, *, keep: Json | None) -> None:
        """Its Jobs, and unless there is a claim to keep, everything else."""
        parts = self._parts(cache, connection, apis.JOBS)
        if keep is None and (claims := self._parts(cache, connection, apis.VOLUME_CLAIMS)):
            parts += [*caches.permissions(*cache.key, ""), *claims]
        await connection.delete(each for each in parts if not is_deleting(each))

    async def _report(self, cache: ModelCache, found: list[CacheOnCluster], missing: str | None, users: int) -> None:
        ready = sum(each.phase == "Ready" for each in found)
        behind = next(
            (each for phase in ("Failed", "Hydrating", "Pending") for each in found if each.phase == phase), None
        )
        if behind is None:
            staged = condition("ArtifactReady", bool(found), "Staged" if found else "NoClusters")
        elif missing:
            staged = condition("ArtifactReady", False, "AuthSecretMissing", missing)
        else:
            reason = "Failed" if behind.phase == "Failed" else "Partial" if ready else "Hydrating"
            staged = condition(
                "ArtifactReady", False, reason, f"on cluster {behind.name}: {behind.message or behind.phase}"
            )
        none = "it selects no cluster that has cache storage; an existing or adopted one needs cache.storageClassName"
        matched = condition("ClustersMatched", bool(found), *(("Matched", "") if found else ("NoClusters", none)))
        blocked = [deletion_blocked([plural(users, "ModelReplica")])] if cache.deleting and users else []
        fields = {"summary": {"ready": f"{ready}/{len(found)}"}, "clusters": [each.dump() for each in found]}
        await self.store.report(cache, with_ready(matched, staged) + blocked, fields)
