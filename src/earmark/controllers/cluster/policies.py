"""The policies on each workload cluster.

The runtime policy turns a pod's annotation into node affinity. The access policy keeps other namespaces off the nodes
of a restricted reservation. Those two are admission policies, as is the pinning policy that
`other_autoscalers.py` asks for. The NetworkPolicies are in `network_policies.py`.
"""

from collections.abc import Callable

from earmark.api import labels
from earmark.api.base import Json
from earmark.api.capacity_reservation import CapacityReservation
from earmark.api.inference_cluster import InferenceCluster
from earmark.api.node_group import NodeGroup
from earmark.api.provisioning import PodProvisioning
from earmark.api.reasons import ConditionReason, Problem
from earmark.controllers.cluster.network_policies import NetworkPolicies, remove_network_policies
from earmark.controllers.model.namespaces import belongs_to_another
from earmark.controllers.model.replica_workloads import POD_OWNER_KINDS
from earmark.controllers.runtime.clock import Clock
from earmark.controllers.runtime.conditions import met, unmet
from earmark.controllers.runtime.connections import Connection, Connections
from earmark.controllers.runtime.controller import Controller
from earmark.controllers.runtime.store import Store
from earmark.kube import apis
from earmark.kube.apis import Key, api_for, key_of
from earmark.kube.errors import ApiError
from earmark.planner.supply.reservations import namespaces_allowed
from earmark.workloads.access import access_policy
from earmark.workloads.pinning import pinning_policy
from earmark.workloads.runtime_policy import VERSIONS, runtime_policy

_RETRY_SECONDS = 30.0
_VERIFY_SECONDS = 60.0
"""Policies are not watched, so this is how long one can be missing after a restore of its cluster, or a deletion."""
_RUNTIME, _ACCESS = "RuntimePolicyEnforced", "AccessEnforced"
_NOT_SERVED = (
    f"the cluster does not serve MutatingAdmissionPolicy, so its scheduler ignores {labels.RUNTIME_POLICY}; Earmark"
    " honours it only when it adds nodes. Write the node affinity into the pods, or upgrade the cluster"
)

_Restrictions = dict[str, tuple[set[str], set[str]]]
"""By reservation: the names of its Nodes, and the namespaces that may use them."""


async def remove_policies(connection: Connection) -> None:
    runtime_documents = [document for version in VERSIONS for document in runtime_policy(version)]
    await connection.delete([*access_policy({}), *runtime_documents])
    await remove_network_policies(connection)


async def ensure_runtime_policy(connection: Connection) -> None:
    """Install the runtime policy, and record the outcome.

    A policy that was refused is tried again at once. One that is not served is tried again on the next connection.
    """
    last = connection.policy_conditions.get(_RUNTIME)
    if last and last.reason != ConditionReason.POLICY_REFUSED:
        return
    problem = await install_mutating_policy(connection, runtime_policy, _NOT_SERVED)
    connection.policy_conditions[_RUNTIME] = unmet(_RUNTIME, *problem) if problem else met(_RUNTIME, "PolicyInstalled")


async def install_mutating_policy(
    connection: Connection, documents_in: Callable[[str], list[Json]], not_served: str
) -> Problem | None:
    """Apply a MutatingAdmissionPolicy in the first API version that the cluster serves. Return why not, if it fails."""
    problem = Problem(ConditionReason.UNSUPPORTED, not_served)
    for version in VERSIONS:
        try:
            await connection.apply(documents_in(version))
        except ApiError as error:
            if error.code != 404:
                problem = Problem(ConditionReason.POLICY_REFUSED, str(error))
        else:
            return None
    return problem


async def is_installed(connection: Connection, documents_in: Callable[[str], list[Json]]) -> bool:
    """Ask the cluster whether it has a MutatingAdmissionPolicy as it should be, in any API version."""
    for version in VERSIONS:
        if await connection.confirm_applied(documents_in(version)):
            return True
    return False


async def remove_pinning_policy(connection: Connection) -> None:
    await connection.delete(document for version in VERSIONS for document in pinning_policy(version, PodProvisioning()))


class Policies(Controller):
    """The controller that keeps each cluster's access and network policies current, and puts back a missing policy."""

    name = "Policies"

    def __init__(self, store: Store, connections: Connections, clock: Clock) -> None:
        super().__init__()
        self.store = store
        self.connections = connections
        self.clock = clock
        self._verify_at: dict[str, float] = {}
        """By cluster."""
        self._network_policies: dict[str, NetworkPolicies] = {}
        """By cluster."""
        store.on([InferenceCluster], lambda cluster: self.queue.add(cluster.key))
        store.on([NodeGroup], lambda group: self.queue.add(("", group.labels.get(labels.CLUSTER, ""))))
        store.on([CapacityReservation], lambda _: self._enqueue_all())
        connections.on([apis.NODES, *POD_OWNER_KINDS], lambda cluster, _: self.queue.add(("", cluster)))

    def _enqueue_all(self) -> None:
        for cluster in self.store.everything(InferenceCluster):
            self.queue.add(cluster.key)

    async def reconcile(self, key: Key) -> float | None:
        _, name = key
        cluster = self.store.get(InferenceCluster, name)
        if cluster is None or cluster.deleting:
            self._verify_at.pop(name, None)
            self._network_policies.pop(name, None)
            return None
        if (connection := self.connections.get(name)) is None:
            return _VERIFY_SECONDS
        now = self.clock.monotonic()
        is_verification_due = now >= self._verify_at.setdefault(name, now + _VERIFY_SECONDS)
        restrictions = self._restrictions(cluster, connection)
        is_enforced = restrictions is None or await _ensure_access_policy(
            connection, restrictions, verify=is_verification_due
        )
        await self._network_policies_on(name, connection).ensure(cluster, verify=is_verification_due)
        if is_verification_due:
            await _verify_runtime_policy(connection)
            self._verify_at[name] = now + _VERIFY_SECONDS
        return self._verify_at[name] - now if is_enforced else _RETRY_SECONDS

    def _network_policies_on(self, cluster: str, connection: Connection) -> NetworkPolicies:
        known = self._network_policies.get(cluster)
        if known is None or known.connection is not connection:
            known = self._network_policies[cluster] = NetworkPolicies(self.store, connection)
        return known

    def _restrictions(self, cluster: InferenceCluster, connection: Connection) -> _Restrictions | None:
        """Return what the access policy must enforce. While an input cannot be read, None keeps the last policy."""
        restrictions: _Restrictions = {}
        # Only the objects that have an access list bear on who may use a reservation.
        restricted = [other for other in self.store.all(CapacityReservation) if other.spec.access]
        for group in self.store.labelled(NodeGroup, labels.CLUSTER, cluster.name):
            if not isinstance(group, NodeGroup):
                return None
            nodes = connection.labelled(apis.NODES, labels.NODE_GROUP, group.name) if group.spec.reservation else []
            if not (group.spec.reservation and nodes):
                continue
            if (reservation := self.store.get(CapacityReservation, group.spec.reservation.name)) is None:
                return None
            aliases = [other for other in restricted if other.place == reservation.place]
            if (allowed := namespaces_allowed(aliases)) is not None:
                node_names, _ = restrictions.setdefault(reservation.name, (set(), allowed))
                node_names.update(node["metadata"]["name"] for node in nodes)
        return restrictions


async def _ensure_access_policy(connection: Connection, restrictions: _Restrictions, *, verify: bool) -> bool:
    """Write or delete the access policy if it should change, record the outcome, and return whether it is in force.

    With `verify`, the cluster is asked what it has. Otherwise the last write is taken to hold.
    """
    teams = {team for _, allowed in restrictions.values() for team in allowed}
    lost = {team for team in teams if belongs_to_another(connection, team, labels.workload_namespace(team))}
    documents = access_policy(restrictions, lost)
    outcome = met(_ACCESS, "PolicyInstalled")
    try:
        is_current = connection.restricted == (restrictions, lost)
        if is_current and verify:
            is_current = await (
                connection.confirm_applied(documents) if restrictions else _absent(connection, documents)
            )
        if not is_current:
            connection.restricted = None
            await (connection.apply(documents) if restrictions else connection.delete(documents))
            connection.restricted = restrictions, lost
    except ApiError as error:
        outcome = unmet(_ACCESS, ConditionReason.POLICY_REFUSED, str(error))
    if restrictions:
        connection.policy_conditions[_ACCESS] = outcome
    else:
        connection.policy_conditions.pop(_ACCESS, None)
    return outcome.holds


async def _absent(connection: Connection, documents: list[Json]) -> bool:
    return not any([await connection.client.get(api_for(document), key_of(document)) for document in documents])


async def _verify_runtime_policy(connection: Connection) -> None:
    """Install the runtime policy again if it was installed and the cluster no longer has it."""
    last = connection.policy_conditions.get(_RUNTIME)
    if last is None or not last.holds:
        return
    if not await is_installed(connection, runtime_policy):
        connection.policy_conditions.pop(_RUNTIME, None)
        await ensure_runtime_policy(connection)
