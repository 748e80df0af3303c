"""Copies the Secrets and ConfigMaps that a team's pods name, from its namespace to its own on the cluster."""

from collections.abc import Iterator

from earmark.api import labels
from earmark.api.base import Json
from earmark.api.core import labels_of
from earmark.api.inference_cluster import InferenceCluster
from earmark.api.kinds import Stored, Unreadable
from earmark.api.model_cache import ModelCache
from earmark.api.model_replica import ModelReplica
from earmark.controllers.runtime.connections import Connections
from earmark.controllers.runtime.controller import RECHECK_SECONDS, Controller
from earmark.controllers.runtime.store import Store
from earmark.kube import apis
from earmark.kube.apis import Api, Key, key_of
from earmark.workloads.engines import namespace_for


def _named_by(replica: ModelReplica) -> Iterator[tuple[Api, str]]:
    for spec in (member.template.spec for engine in replica.spec.engines for member in engine.members):
        yield from ((apis.SECRETS, each.name) for each in spec.image_pull_secrets or ())
        for source in (each.value_from for container in spec.containers for each in container.env or ()):
            if source and source.secret_key_ref:
                yield apis.SECRETS, source.secret_key_ref.name
            if source and source.config_map_key_ref:
                yield apis.CONFIG_MAPS, source.config_map_key_ref.name


def _copy(source: Json) -> Json:
    namespace, name = key_of(source)
    marks = {labels.MANAGED: "true", labels.COPIED_FROM: namespace}
    content = {each: source[each] for each in ("apiVersion", "kind", "type", "data", "binaryData") if each in source}
    return content | {"metadata": {"name": name, "namespace": labels.workload_namespace(namespace), "labels": marks}}


class Mirrors(Controller):
    """By cluster and namespace."""

    name = "Mirrors"

    def __init__(self, store: Store, connections: Connections) -> None:
        super().__init__()
        self.store = store
        self.connections = connections
        self._wanted: dict[Key, set[tuple[Api, str]]] = {}
        self.store.on([ModelReplica, ModelCache], self._user_changed)
        for each in (self.store.secrets, self.store.config_maps):
            each.on_object(self._source_changed)
        self.connections.on([apis.SECRETS, apis.CONFIG_MAPS], self._copy_changed)

    def _user_changed(self, user: Stored) -> None:
        if isinstance(user, ModelReplica) and any(_named_by(user)):
            self.queue.add((user.spec.cluster_name, user.namespace))
        for each in user.status.clusters if isinstance(user, ModelCache) else ():
            self.queue.add((each.name, user.namespace))

    def _source_changed(self, source: Json) -> None:
        for key, wanted in self._wanted.items():
            if key[1] == key_of(source)[0] and (apis.api_for(source), key_of(source)[1]) in wanted:
                self.queue.add(key)

    def _copy_changed(self, cluster: str, copy: Json) -> None:
        if namespace := labels_of(copy).get(labels.COPIED_FROM):
            self.queue.add((cluster, namespace))

    def worker_pool(self, key: Key) -> str:
        return key[0]

    async def reconcile(self, key: Key) -> float | None:
        cluster, namespace = key
        if (connection := self.connections.get(cluster)) is None:
            return RECHECK_SECONDS if self.store.stored(InferenceCluster, cluster) else None
        users = [*self.store.labelled(ModelReplica, labels.CLUSTER, cluster), *self.store.everything(ModelCache)]
        users, wanted = [each for each in users if each.namespace == namespace], set[tuple[Api, str]]()
        for each in users:
            wanted.update(_named_by(each) if isinstance(each, ModelReplica) else ())
            source = each.spec.hugging_face if isinstance(each, ModelCache) and each.phase_on(cluster) else None
            wanted.update([(apis.SECRETS, source.auth_secret.name)] if source and source.auth_secret else ())
        self._wanted[key] = wanted
        sources = {apis.SECRETS: self.store.secrets, apis.CONFIG_MAPS: self.store.config_maps}
        copies = [_copy(found) for api, name in wanted if (found := sources[api].objects.get((namespace, name)))]
        if not any(isinstance(each, Unreadable) for each in users):  # It may be the one that needs a copy.
            kept = {(each["kind"], key_of(each), each.get("type")) for each in copies}
            present = (each for api in sources for each in connection.labelled(api, labels.COPIED_FROM, namespace))
            await connection.delete([e for e in present if (e["kind"], key_of(e), e.get("type")) not in kept])
        await connection.apply([namespace_for(namespace), *copies] if copies else [])
        return None
