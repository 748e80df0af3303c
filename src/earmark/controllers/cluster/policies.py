"""The admission policies on each workload cluster."""

from earmark.api import labels
from earmark.api.base import condition
from earmark.api.capacity_reservation import CapacityReservation
from earmark.api.inference_cluster import InferenceCluster
from earmark.api.kinds import Unreadable
from earmark.api.node_group import NodeGroup
from earmark.controllers.runtime.connections import Connection, Connections
from earmark.controllers.runtime.controller import Controller
from earmark.controllers.runtime.store import Store
from earmark.kube import apis
from earmark.kube.apis import Key
from earmark.kube.errors import ApiError
from earmark.planner.supply.reservations import namespaces_allowed
from earmark.workloads.access import access_policy
from earmark.workloads.runtime_policy import VERSIONS, runtime_policy

_RETRY_SECONDS = 30.0
_RUNTIME, _ACCESS = "RuntimePolicyEnforced", "AccessEnforced"
_NOT_SERVED = (
    f"the cluster does not serve MutatingAdmissionPolicy, so its scheduler ignores {labels.RUNTIME_POLICY}; Earmark"
    " honours it only when it adds nodes. Write the node affinity into the pods, or upgrade the cluster"
)


async def remove_policies(connection: Connection) -> None:
    await connection.delete([*access_policy({}), *(each for version in VERSIONS for each in runtime_policy(version))])


async def ensure_runtime_policy(connection: Connection) -> None:
    """One that the cluster does not serve is tried again when the controller next connects."""
    if _RUNTIME in connection.policy_conditions and connection.policy_conditions[_RUNTIME].reason != "PolicyRefused":
        return
    outcome = condition(_RUNTIME, False, "Unsupported", _NOT_SERVED)
    for version in VERSIONS:
        try:
            await connection.apply(runtime_policy(version))
            outcome = condition(_RUNTIME, True, "PolicyInstalled")
            break
        except ApiError as error:
            outcome = outcome if error.code == 404 else condition(_RUNTIME, False, "PolicyRefused", str(error))
    connection.policy_conditions[_RUNTIME] = outcome


class Policies(Controller):
    name = "Policies"

    def __init__(self, store: Store, connections: Connections) -> None:
        super().__init__()
        self.store = store
        self.connections = connections
        self.store.on([InferenceCluster], lambda each: self.queue.add(each.key))
        self.store.on([NodeGroup], lambda each: self.queue.add(("", each.labels.get(labels.CLUSTER, ""))))
        self.connections.on([apis.NODES], lambda cluster, _: self.queue.add(("", cluster)))
        self.store.on([CapacityReservation], lambda _: self._add_all())

    def _add_all(self) -> None:
        for each in self.store.everything(InferenceCluster):
            self.queue.add(each.key)

    async def reconcile(self, key: Key) -> float | None:
        cluster, connection = self.store.get(InferenceCluster, key), self.connections.get(key[1])
        if cluster is None or connection is None or cluster.deleting:
            return None
        if (restricted := self._restricted(cluster, connection)) is None:
            return None
        documents, outcome = access_policy(restricted), condition(_ACCESS, True, "PolicyInstalled")
        try:
            if connection.restricted != restricted:
                await (connection.apply(documents) if restricted else connection.delete(documents))
                connection.restricted = restricted
        except ApiError as error:
            outcome = condition(_ACCESS, False, "PolicyRefused", str(error))
        connection.policy_conditions.pop(_ACCESS, None)
        connection.policy_conditions |= {_ACCESS: outcome} if restricted else {}
        return None if outcome.holds else _RETRY_SECONDS

    def _restricted(
        self, cluster: InferenceCluster, connection: Connection
    ) -> dict[str, tuple[set[str], set[str]]] | None:
        """None while something that it depends on cannot be read, so that the last policy stays."""
        restricted: dict[str, tuple[set[str], set[str]]] = {}
        for group in self.store.labelled(NodeGroup, labels.CLUSTER, cluster.name):
            if isinstance(group, Unreadable):
                return None
            assert isinstance(group, NodeGroup)
            if group.spec.reservation and (nodes := connection.labelled(apis.NODES, labels.NODE_GROUP, group.name)):
                if (reservation := self.store.get(CapacityReservation, group.spec.reservation.name)) is None:
                    return None
                aliases = (each for each in self.store.all(CapacityReservation) if each.place == reservation.place)
                if (allowed := namespaces_allowed(aliases)) is not None:
                    names = restricted.setdefault(reservation.name, (set(), allowed))[0]
                    names.update(each["metadata"]["name"] for each in nodes)
        return restricted
