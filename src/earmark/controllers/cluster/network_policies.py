"""Keeps a NetworkPolicy for each replica that runs on a cluster.

The policies are not watched, because a cache that cannot be filled makes the whole cluster untrusted, and Earmark may
lack the right to read them. They are listed when a connection is new, and then once a minute.
"""

import logging
from typing import NamedTuple

import orjson

from earmark.api import labels
from earmark.api.base import Condition, Json
from earmark.api.core import annotations_of, labels_of
from earmark.api.inference_cluster import InferenceCluster
from earmark.api.model_replica import ModelReplica
from earmark.api.reasons import ConditionReason
from earmark.controllers.model.replica_workloads import POD_OWNER_KINDS
from earmark.controllers.nodegroup.survey import replica_key
from earmark.controllers.runtime.conditions import unmet
from earmark.controllers.runtime.connections import Connection
from earmark.controllers.runtime.store import Store
from earmark.kube import apis
from earmark.kube.apis import Key, key_of
from earmark.kube.errors import ApiError
from earmark.planner.refusals import plural
from earmark.workloads.network_policies import network_policy

log = logging.getLogger(__name__)

_APPLIED = "NetworkPoliciesApplied"
"""The type of a cluster's condition that is present, and false, only while the cluster refuses policies."""
_CURE = "Let Earmark list, create, patch and delete networkpolicies there; the controller's log has the cluster's words"


class _Policy(NamedTuple):
    """What is needed to compare a stored policy and to delete it. Its spec takes a tenth of the room as text."""

    owner: str
    spec: bytes


class NetworkPolicies:
    """The policies on one cluster, as far as one connection to it has seen them."""

    def __init__(self, store: Store, connection: Connection) -> None:
        self.store = store
        self.connection = connection
        self._stored: dict[Key, _Policy] | None = None
        """The cluster's policies, or None if they could not be listed."""
        self._last_inputs: object = None
        """What the last complete pass was made from. Most events, such as a pod turning ready, change none of it."""
        self._is_complete = False
        """Whether that pass left one policy for each replica's workloads, and no other."""
        self._refusing_namespaces: set[str] = set()
        """Those that have refused a write since the last list. Nothing more is sent to them until the next."""

    async def ensure(self, cluster: InferenceCluster, *, verify: bool) -> None:
        """Write the policies that are missing or differ, delete those that are not needed, and record any refusal.

        With `verify`, the cluster is asked what it has, and what it refused is tried again.
        """
        kinds = (api for api in POD_OWNER_KINDS if api in self.connection.informers)
        workloads = [workload for api in kinds for workload in self.connection.all(api)]
        inputs = cluster.spec.network_policy, {annotations_of(workload).get(labels.DIGEST) for workload in workloads}
        if verify or self._last_inputs is None:
            before = self._stored
            await self._list(cluster)
            if self._is_complete and (inputs, self._stored) == (self._last_inputs, before):
                return
        elif inputs == self._last_inputs:
            return
        self._is_complete = False
        places = {(owner, key_of(workload)[0]) for workload in workloads if (owner := replica_key(workload))}
        wanted = self._wanted(cluster, places)
        if self._stored is None:
            refused = len(wanted)
        else:
            refused = await self._write(cluster, wanted, self._stored)
            self._is_complete = not refused and len(self._stored) == len(wanted) == len(places)
        if refused:
            self.connection.policy_conditions[_APPLIED] = _refusal(cluster, refused)
        else:
            self.connection.policy_conditions.pop(_APPLIED, None)
        self._last_inputs = inputs

    async def _list(self, cluster: InferenceCluster) -> None:
        try:
            listed = await _listed(self.connection)
        except ApiError as error:
            if cluster.restricts_engines:
                log.warning("network policies cannot be listed cluster=%s error=%s", cluster.name, error)
            self._stored = None
        else:
            self._stored = {key_of(policy): _trimmed(policy) for policy in listed}
        self._refusing_namespaces.clear()

    def _wanted(self, cluster: InferenceCluster, places: set[tuple[Key, str]]) -> dict[Key, Json]:
        """Return a policy for each replica that has a workload on the cluster, and that can be read."""
        if not cluster.restricts_engines:
            return {}
        scrapers = cluster.spec.network_policy.scrapers if cluster.spec.network_policy else None
        policies = (
            network_policy(replica, namespace, scrapers or ())
            for key, namespace in places
            if (replica := self.store.get(ModelReplica, key))
        )
        return {key_of(policy): policy for policy in policies}

    async def _write(self, cluster: InferenceCluster, wanted: dict[Key, Json], stored: dict[Key, _Policy]) -> int:
        """Bring the cluster's policies into line, and return how many writes were refused."""
        refused = 0
        for key, policy in wanted.items():
            if key not in stored or stored[key].spec != _trimmed(policy).spec:
                if await self._attempt(cluster, policy, delete=False):
                    stored[key] = _trimmed(policy)
                else:
                    refused += 1
        for key in stored.keys() - wanted.keys():
            if not (cluster.restricts_engines and self._is_in_use(key[0], stored[key].owner)):
                if await self._attempt(cluster, apis.NETWORK_POLICIES.new(key), delete=True):
                    del stored[key]
                else:
                    refused += 1
        return refused

    def _is_in_use(self, namespace: str, owner: str) -> bool:
        """Return whether a policy still has pods to protect, as it has while they stop or their replica is lost."""
        kinds = (apis.PODS, *POD_OWNER_KINDS)
        labelled = (found for api in kinds for found in self.connection.labelled(api, labels.MODEL_REPLICA, owner))
        return any(key_of(found)[0] == namespace for found in labelled)

    async def _attempt(self, cluster: InferenceCluster, policy: Json, *, delete: bool) -> bool:
        """Apply or delete a policy, and return False if its namespace refuses that."""
        namespace, _ = key_of(policy)
        if namespace in self._refusing_namespaces:
            return False
        try:
            await (self.connection.delete([policy]) if delete else self.connection.client.apply(policy))
        except ApiError as error:
            log.warning("network policy refused cluster=%s namespace=%s error=%s", cluster.name, namespace, error)
            self._refusing_namespaces.add(namespace)
            return False
        return True


async def remove_network_policies(connection: Connection) -> None:
    """Delete the policies of a cluster that is being deleted. Without the right to, Earmark has made none."""
    try:
        await connection.delete(await _listed(connection))
    except ApiError as error:
        if error.code != 403:
            raise


async def _listed(connection: Connection) -> list[Json]:
    """Return the policies that Earmark made."""
    labelled, _ = await connection.client.list(apis.NETWORK_POLICIES, labelSelector=labels.MODEL_REPLICA)
    return [policy for policy in labelled if replica_key(policy)]


def _trimmed(policy: Json) -> _Policy:
    # orjson's own result keeps a buffer of several kilobytes, so it is copied.
    spec = bytes(memoryview(orjson.dumps(policy["spec"], option=orjson.OPT_SORT_KEYS)))
    return _Policy(labels_of(policy)[labels.MODEL_REPLICA], spec)


def _refusal(cluster: InferenceCluster, replicas: int) -> Condition:
    """Return the condition. Replicas are counted and not named, and the cluster's words would name their namespace."""
    if cluster.restricts_engines:
        effect = f"write the NetworkPolicy of {plural(replicas, 'replica')}, which other pods may be able to call"
    else:
        effect = f"delete the NetworkPolicy of {plural(replicas, 'replica')}"
    return unmet(_APPLIED, ConditionReason.POLICY_REFUSED, f"the cluster does not let Earmark {effect}. {_CURE}")
